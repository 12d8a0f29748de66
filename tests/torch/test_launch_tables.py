"""By default, repeated calls run from a launch table. They give eager's results, whatever changes between calls."""

import contextlib
import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusewright.runtime.adapters import torch as torch_adapter
from fusewright.torch.runtime import native, region
from tests.torch.support import POISONED, assert_alike, observe, trained

pytestmark = pytest.mark.usefixtures("fresh_torch")


def compiled(function, **settings):
    return torch.compile(function, backend="fusewright", options={"library_calls": False}, fullgraph=True, **settings)


@pytest.fixture
def place(device, request):
    """PyTorch's device, on which the emulator may stand for a GPU."""
    if device == "emulator":
        request.getfixturevalue("emulated_torch")
    return "cuda" if device == "cuda" else "cpu"


def layers(x, w):
    """Three regions, with small and large temporaries between them."""
    for _ in range(2):
        x = (x @ w).softmax(-1) + x
    return x.cumsum(0)


def test_training_keeps_each_step_s_own_tensors(place, tables):
    parts = nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 64)
    model = trained(nn.Sequential(*parts)).to(place)
    twin, ours, kept = copy.deepcopy(model), compiled(model), []
    for count in (1, 1, 3):  # forward passes that wait for their backward passes
        inputs = torch.randn(count, 16, 64, device=place)
        for module, run in ((model, ours), (twin, twin)):
            outputs = [run(x) for x in inputs]
            loss = sum(y.square().mean() for y in outputs)
            kept.append([outputs, [torch.autograd.grad(loss, module.parameters(), retain_graph=True) for _ in "ab"]])
        for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            theirs.data = theirs.data + 0.1 * torch.randn_like(theirs)
            mine.data = theirs.data.clone()
    torch.testing.assert_close((kept[::2], model.state_dict()), (kept[1::2], twin.state_dict()), rtol=1e-3, atol=1e-4)
    assert len(tables) >= 11


def test_tensor_maps_and_scratch_follow_new_addresses(place, tables):
    def function(x, w, row):
        return (x[:, 64:] @ w).relu() @ w.t(), row.cumsum(0)

    ours, kept = compiled(function), []
    for _ in range(4):
        x, w = (torch.randint(-1, 2, shape, device=place).bfloat16() for shape in [(128, 128), (64, 64)])
        kept.append(args := (x, w, torch.randint(9, (40_000,), device=place)))
        torch.testing.assert_close(ours(*args), function(*args))
    assert len(tables) == 2


def test_other_strides_alignments_and_signs_get_other_tables(place, tables):
    x, w = torch.randn(2, 200, device=place)
    ours = compiled(layers)
    for start in (0, 0, 0, 1, 1, 4, 5):
        args = x.normal_()[start : start + 128].view(16, 8), w[:64].view(8, 8)
        torch.testing.assert_close(ours(*args), layers(*args))
    assert len(tables) == 4

    y = ours(*(args := (args[0].detach().requires_grad_(), args[1])))  # nothing guards a backward pass's tangents
    plain = torch.randn_like(y)
    for tangent in (plain, plain, plain, plain.t().contiguous().t(), torch._neg_view(plain), plain[:1].expand(16, 8)):
        got, want = (torch.autograd.grad(z, args[0], tangent, retain_graph=True) for z in (y, layers(*args)))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_batched_tangents_have_no_addresses(hardware, fresh_torch):
    x, tangents = torch.randn(8, device=hardware, requires_grad=True), torch.randn(3, 8, device=hardware)
    y = compiled(torch.sin)(x)
    for is_batched in (True, True, False, False, False, True):
        tangent = tangents if is_batched else tangents[0]
        (got,) = torch.autograd.grad(y, x, tangent, retain_graph=True, is_grads_batched=is_batched)
        torch.testing.assert_close(got, tangent * x.cos())
    assert "ran in PyTorch" in fresh_torch.pop()[0]


def test_a_region_may_have_no_inputs(hardware, tables):
    ours = compiled(lambda x: (torch.arange(5, device=hardware) * 2, x))
    assert all(ours(torch.ones(1))[0].tolist() == [0, 2, 4, 6, 8] for _ in range(3)) and tables


def test_sizes_and_numbers_may_change(hardware, tables):
    def function(x, w, shift):
        return layers(x + shift, w).view(-1)[: x.shape[0]] * x.shape[0]

    ours, w = compiled(function, dynamic=True), torch.randn(8, 8, device=hardware)
    for _ in range(6):
        for rows, shift in [(5, 2), (9, 2), (9, 3)]:
            x = torch.randn(rows, 8, device=hardware)
            torch.testing.assert_close(ours(x, w, shift), function(x, w, shift))
    assert len(set(tables)) >= 3


def test_a_float_may_change_on_every_call(hardware, tables):
    def function(x, w, scale):
        return layers(layers(x, w) * scale, w)

    ours, w = compiled(function, dynamic=True), torch.randn(8, 8, device=hardware)
    for scale in (0.5, 0.5, 0.5, 0.5, 0.25, -0.5):
        x = torch.randn(5, 8, device=hardware)
        torch.testing.assert_close(ours(x, w, scale), function(x, w, scale))
    assert tables


def test_pytorch_s_ops_may_come_between_tables(hardware, tables):
    def function(x, w):
        y = layers(x, w)
        return layers(torch.fft.irfft(torch.fft.rfft(y)), w) + y

    ours = compiled(function)
    for _ in range(4):
        args = torch.randn(16, 8, device=hardware), torch.randn(8, 8, device=hardware)
        torch.testing.assert_close(ours(*args), function(*args), rtol=1e-4, atol=1e-4)
    assert len(set(tables)) >= 2


def test_results_that_are_views_keep_their_layouts_and_aliases(hardware, tables):
    def function(x, w):
        y, z = (x @ w).sin(), x.cos()
        whole = (y @ w).t(), y.view(4, 4, 8).permute(2, 0, 1), x.exp().sum(0).expand(3, 8)
        return *whole, (x + 1)[:3], (x + 2)[1:], z, z.t(), torch.fft.rfft(x.tanh().t()).abs()

    ours = compiled(function)
    for _ in range(4):
        args = [torch.randn(rows, 8, device=hardware).double().requires_grad_() for rows in (16, 8)]
        for with_gradients in (False, True):
            with torch.set_grad_enabled(with_gradients):
                assert_alike(observe(ours, args), observe(function, args), 1e-8)
    assert len(tables) >= 6


def test_empty_tensors_and_one_tensor_twice(hardware, tables):
    def function(x, y, none):
        return (x + y) @ x.t(), x + y, none * 2

    ours = compiled(function)
    for _ in range(4):
        args = [torch.randn(rows, 8, device=hardware, requires_grad=True) for rows in (8, 8, 0)]
        tangent = torch.randn(8, 8, device=hardware)
        got, want = (torch.autograd.grad(run(*args), args, (tangent, tangent, args[2])) for run in (ours, function))
        torch.testing.assert_close(got, want)
    assert len(tables) >= 4


def test_a_written_input_may_come_to_overlap_another(hardware, tables, fresh_torch):
    def function(dest, source):
        dest.add_(source.flip(0))
        return dest.cumsum(0)

    ours = compiled(function)
    for start in (16, 16, 16, 32, 4, 16):
        mine = torch.randn(48, device=hardware)
        theirs, version = mine.clone(), mine._version
        own = [torch.from_dlpack(mine[at : at + 16]) for at in (0, start)]  # which share no storage
        torch.testing.assert_close((ours(*own), mine), (function(theirs[:16], theirs[start:][:16]), theirs))
        assert own[0]._version > version
    assert len(tables) == 3 and "whole graph" in fresh_torch.pop()[0]


def looking_up(x, w, index, total):
    y = layers(x, w)
    z = (y[index] @ w).sum(0) + y
    total += z.sum()
    return z @ w


def test_a_failed_check_raises_eager_s_error_and_writes_nothing(tables):
    ours, totals = compiled(looking_up), torch.zeros(2)
    for last in (1, 2, 3, 16, 4):
        args = torch.randn(16, 8), torch.randn(8, 8), torch.tensor([0, 5, last])
        got, want = (observe(run, (*args, total), False) for run, total in zip((ours, looking_up), totals, strict=True))
        if last == 16:
            assert_alike(got, want)
        else:
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert len(tables) == 2


def test_python_finishes_a_call_that_only_our_kernel_refuses(monkeypatch, fresh_torch):
    def function(x, w, index):
        y = layers(x, w)
        return (y[index] @ w).sum(0) @ w + y.sum(0) + x, y.t()

    def lenient(self, *args):
        return eagerly(self, *(x if x.is_floating_point() else x % 16 for x in args))

    eagerly, ours = region.Region.run_eagerly, compiled(function)
    monkeypatch.setattr(region.Region, "run_eagerly", lenient)
    for last in (1, 17, 3, 4, 18, 5):  # a call that is being recorded may fail too
        x, w, index = torch.randn(16, 8), torch.randn(8, 8), torch.tensor([0, 5, last])
        torch.testing.assert_close(ours(x, w, index), function(x, w, index % 16), rtol=1e-4, atol=1e-3)
    assert "ran in PyTorch" in fresh_torch.pop()[0]


class Allocations:
    """Counts the bytes of our live tensors, and can run out of memory."""

    def __init__(self, monkeypatch):
        self.live, self.peak, self.limit = 0, 0, float("inf")
        monkeypatch.setattr(torch_adapter, "_ALLOCATORS", {"cpu": self})

    def __call__(self, *layout):
        x = POISONED["cpu"](*layout)
        if self.live + x.nbytes > self.limit:
            raise torch.OutOfMemoryError
        self.change(x.nbytes)
        weakref.finalize(x.untyped_storage(), self.change, -x.nbytes)
        return x

    def change(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def test_a_table_frees_as_early_as_python_and_survives_a_lack_of_memory(monkeypatch, tables):
    def deep(x, w):
        for _ in range(6):
            x = (x @ w).tanh()
        return x.sum()

    memory, ours, peaks = Allocations(monkeypatch), compiled(deep), []
    x, w = torch.randn(40_000, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    for is_short in (False, False, False, True, False):
        memory.peak, memory.limit = 0, 3 * x.nbytes if is_short else float("inf")
        with pytest.raises(torch.OutOfMemoryError) if is_short else contextlib.nullcontext():
            got, want = (torch.autograd.grad(run(x, w), x) for run in (ours, deep))
            torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-2)
            peaks.append(memory.peak)
        got = None
        assert memory.live == 0
    assert max(peaks) <= 1.01 * peaks[0] and len(tables) == 4


def test_threads_and_streams_share_a_table(hardware, tables):
    def work(inputs):
        stream = torch.cuda.Stream() if hardware == "cuda" else None
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            return [ours(x.to(hardware), w).cpu() for x in inputs]

    ours, inputs, w = compiled(layers), torch.randn(4, 30, 16, 8), torch.randn(8, 8, device=hardware)
    for x in inputs[0, :2]:
        ours(x.to(hardware), w)
    with ThreadPoolExecutor(4) as pool:
        for got, given in zip(pool.map(work, inputs), inputs, strict=True):
            torch.testing.assert_close(got, [layers(x, w.cpu()) for x in given], rtol=1e-4, atol=1e-4)
    assert len(tables) == 120 and len(set(tables)) == 1


def test_dropout_is_fresh_in_each_call_and_follows_the_seed(hardware, tables):
    ours, x = compiled(lambda x: F.dropout(x.exp(), 0.5)), torch.randn(4096, device=hardware)

    def masks():
        torch.manual_seed(7)
        return torch.stack([ours(x) != 0 for _ in range(5)])

    first = masks()
    assert len(first.unique(dim=0)) == 5 and torch.equal(first, masks()) and len(tables) == 8


def test_python_launches_the_kernels_if_there_is_no_native_library(monkeypatch, tables):
    monkeypatch.setattr(native, "library", lambda: None)
    ours = compiled(layers)
    for _ in range(3):
        args = torch.randn(16, 8), torch.randn(8, 8)
        torch.testing.assert_close(ours(*args), layers(*args))
    assert not tables


@pytest.mark.gpu
def test_the_user_may_capture_a_table_s_launches(tables):
    ours, x, w = compiled(layers), torch.randn(16, 8, device="cuda"), torch.randn(8, 8, device="cuda")
    for _ in range(2):
        ours(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours(x, w)
    for _ in range(2):
        x.normal_()
        other = ours(-x, w)
        graph.replay()
        torch.testing.assert_close((y, other), (layers(x, w), layers(-x, w)))
    assert len(tables) == 3
