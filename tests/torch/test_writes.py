"""A write into part of an input, as into a paged KV cache, moves only what it writes."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import fusewright as fw
from tests.support import fuzz_seeds
from tests.torch.support import agrees, assert_alike, compiled, left, observe

pytestmark = [pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore::UserWarning")]


@torch.library.custom_op("fusewright_tests::store", mutates_args=["keys", "values"])
def store(keys: torch.Tensor, values: torch.Tensor | None, slots: torch.Tensor, new: torch.Tensor) -> None:
    keys.view(-1, 64)[slots] = new
    if values is not None:
        values.view(-1, 64)[slots] = -new


@torch.library.custom_op("fusewright_tests::assign", mutates_args=["target"])
def assign(target: torch.Tensor, value: torch.Tensor) -> None:
    target.copy_(value)


def test_a_custom_op_s_parameters_may_have_any_names():
    agrees(lambda x, y: assign(x, y * 2), torch.randn(5), torch.randn(5), theirs=["fusewright_tests.assign"])


@torch.library.custom_op("fusewright_tests::exchange", mutates_args=["caches", "old"])
def exchange(slots: torch.Tensor, caches: list[torch.Tensor], old: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    for cache in caches:
        cache[slots], old[:] = old, cache[slots]
    return old * 2, old + 1


exchange.register_fake(lambda slots, caches, old: (torch.empty_like(old), torch.empty_like(old)))

# `cache` has shape (2, blocks, 16, 64), for keys and values. `slots` has 8 different numbers, and `new` is 8 by 64.
OURS = {
    "view": "cache.view(-1, 64)[slots] = new",
    "reshape": "cache.reshape(-1, 64)[slots] += new",
    "pair": "k, v = cache.unbind(); k.flatten(0, 1)[slots] = new; v.view(-1, 64).index_copy_(0, slots, new * 2)",
    "block and offset": "cache[1][slots // 16, slots % 16] = new",
    "transposed": "cache[1].transpose(0, 2)[:, 3, slots] = new.T",
    "slice": "cache.view(-1, 64)[3:11].copy_(new); cache.flatten(1, 2)[1, 20:36:2].mul_(new)",
    "chunk": "cache.chunk(2, -1)[1][0].permute(1, 0, 2)[5].index_fill_(0, slots, 2.5)",
    "scatter": "cache.view(-1, 64).scatter_(0, slots[:, None].expand(8, 64), new)",
    "diagonal": "cache[0, 1].diagonal().add_(new[0, :16])",
    "stored back": "cache[1] = cache[1].view(-1, 64).index_copy_(0, slots, new).view(-1, 16, 64)",
    "moved rows": "rows = cache.view(-1, 64); rows[slots + 200] = rows[:8].clone(); rows[slots] = rows[slots.flip(0)]",
    "old rows": "rows = cache.view(-1, 64); old = rows[slots]; rows[slots] = new; new = old * rows[slots + 1]",
    "after a matmul": "cache[0].view(-1, 64)[slots] = (new @ new.T @ new).tanh()",
    "index_add": "cache.view(-1, 64).index_add_(0, slots // 2, new, alpha=2)",
    "index_add on the input": "cache.index_add_(1, slots[:1], new[:2, None, None].expand(2, 1, 16, 64))",
    "accumulate": "cache[1].view(-1, 64).index_put_((slots // 2,), new, accumulate=True)",
    "scatter_add": "cache.flatten(0, 2).scatter_add_(0, slots[:, None].expand(8, 64), new)",
    "scatter_reduce": "cache[0, :, 2].scatter_reduce_(0, slots[:, None].expand(8, 64), new, 'amax')",
}
THEIRS = {
    "without the old value": "cache.view(-1, 64).index_reduce_(0, slots // 2, new, 'amax', include_self=False)",
    "a long scatter": "cache.view(-1, 256).scatter_(0, slots[:, None].expand(8, 256), new.repeat(1, 4))",
    "bits": "cache.view(torch.int32).view(-1, 64)[slots] = new.view(torch.int32)",
    "a place in a tensor": "at = slots[0].item(); torch._check(at >= 0); torch._check(at < 100); "
    "cache.view(-1, 64).narrow(0, at, 8).copy_(new)",
    "strided": "cache.as_strided((8, 64), (128, 1), 640).copy_(new)",
    "custom op": "store(cache, None, slots, new)",
    "custom op on a pair": "store(cache[0], cache[1], slots, new)",
    "custom op on a slice": "store(cache[1:], None, slots, new)",
    "custom op with results": "new = new * 3; a, b = exchange(slots, list(cache[:, :, 4]), new); new = new + a * b",
    "both kinds": "cache[0, slots, 1] = new; old = cache[0, slots, 1] * 2; store(*cache, slots * 16 + 1, new + 1); "
    "cache[1, slots, 1] += old; cache[0, :, 1].index_add_(0, slots, old)",
}


def step_of(*lines):
    scope = {"torch": torch, "store": store, "exchange": exchange}
    end = "return new.sin() + cache[0, slots, 1] * cache.flatten(1, 2)[1, slots]"
    exec("\n    ".join(["def step(cache, slots, new):", *lines, end]), scope)
    return scope["step"]


def arguments(device, blocks=256):
    slots = torch.randperm(100, device=device)[:8]
    return [torch.randn(2, blocks, 16, 64, device=device), slots, torch.randn(8, 64, device=device)]


def allocated(function, *args):
    """The bytes of all the tensors that a call makes."""
    if args[0].is_cuda:
        before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
        function(*args)
        return torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        function(*args)
    return sum(max(event.self_cpu_memory_usage, 0) for event in record.events())


def assert_moves_little(step, device, sizes=(256, 256), **settings):
    torch.compiler.reset()
    ours, explanation = compiled(step, fullgraph=True, **settings)
    for blocks in sizes:
        args = arguments(device, blocks)
        assert_alike(observe(ours, args), observe(step, args), 1e-4)
        assert allocated(ours, *args) < args[0].nbytes / 20
    assert sum(kernel.bytes_moved for kernel in explanation.kernels) < args[0].nbytes / 20, explanation
    return explanation


@pytest.mark.parametrize("name", OURS)
@pytest.mark.sampled(5)
def test_our_kernels_write_through_views(name, hardware):
    assert not left(assert_moves_little(step_of(OURS[name]), hardware, options={"library_calls": False}))


@pytest.mark.parametrize("name", THEIRS)
@pytest.mark.sampled(6)
def test_pytorch_s_ops_write_in_place(name, hardware):
    assert_moves_little(step_of(THEIRS[name]), hardware)


@pytest.mark.parametrize(
    "name", ["view", "slice", "chunk", "a long scatter", "index_add", "custom op on a pair", "custom op on a slice"]
)
@pytest.mark.sampled(2)
def test_sizes_may_vary(name, hardware):
    explanation = assert_moves_little(step_of((OURS | THEIRS)[name]), hardware, (256, 300), dynamic=True)
    assert len(explanation._graphs) == 1


@pytest.mark.parametrize("name", [name for name in THEIRS if "custom" in name])
@pytest.mark.sampled(2)
def test_the_first_form_of_a_functionalized_custom_op(name, hardware):
    with torch._inductor.config.patch(enable_auto_functionalized_v2=False):
        assert_moves_little(step_of(THEIRS[name]), hardware)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ["custom op on a pair", "custom op on a slice"])
@pytest.mark.sampled(2)
def test_a_custom_op_writes_to_a_cache_wherever_it_lies_in_its_storage(name, dynamic, hardware):
    step, (_, slots, new) = step_of(THEIRS[name]), arguments(hardware)
    for order in ((0, 2, 1), (1, 0, 2)):
        torch.compiler.reset()
        ours, got = compiled(step, dynamic=dynamic)[0], torch.randn(3, 2, 128, 16, 64, device=hardware)
        want = got.clone()
        for layer in order:
            torch.testing.assert_close((ours(got[layer], slots, new), got), (step(want[layer], slots, new), want))


class Decoder(nn.Module):
    """Its layers share one cache, and each reads its part after writing to it."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(3))
        self.register_buffer("cache", torch.randn(3, 2, 256, 16, 64))
        self.register_buffer("counts", torch.rand(100_000))

    def forward(self, x, slots):
        for layer, (keys, values) in zip(self.layers, self.cache, strict=True):
            h = layer(x)
            keys.view(-1, 64)[slots] = h.tanh()
            values.view(-1, 64).index_copy_(0, slots, h)
            self.counts.index_add_(0, slots, h[:, 0])
            x = (x @ keys[:7].flatten(0, 1).T).softmax(-1) @ values[:7].flatten(0, 1)
        return x


@pytest.mark.parametrize("library_calls", [True, False])
def test_layers_write_to_buffers_and_read_them(hardware, library_calls):
    eager = Decoder().to(hardware)
    model = copy.deepcopy(eager)
    ours, explanation = compiled(model, {"library_calls": library_calls}, fullgraph=True)
    with torch.inference_mode():
        for _ in range(3):
            _, slots, x = arguments(hardware, 1)
            got, want = (ours(x, slots), *model.buffers()), (eager(x, slots), *eager.buffers())
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        assert allocated(ours, x, slots) < model.counts.nbytes / 2
    assert sum(kernel.bytes_moved for kernel in explanation.kernels) < model.cache.nbytes / 10


def test_a_buffer_is_written_in_place_while_a_model_trains(hardware):
    def step(cache, slots, new):
        y = (cache.view(-1, 64)[slots] + 1).cos() * new
        cache.view(-1, 64).index_add_(0, slots, y.detach())
        return y * cache[0, slots, 1] @ cache[0, :4].flatten(0, 1).T

    cache, slots, new = arguments(hardware)
    torch._dynamo.mark_static_address(cache, guard=False)
    ours, args = compiled(step)[0], [cache, slots, new.requires_grad_()]
    ours(*args)
    assert_alike(observe(ours, args), observe(step, args), 1e-3)
    assert allocated(ours, *args) < cache.nbytes / 20


STILL_NEEDED = {
    "a copy": "old = cache.clone(); {write}; new = new + (cache - old).sum((0, 1, 2))",
    "an equal update": "other = cache.view(-1, 64).index_add(0, slots, new); {write}; {write}; new = other[slots]",
    "a returned copy": "{write}; old = cache * 1; {write}; return old, cache[1], cache",
    "its own rows": "cache.copy_(cache.slice_scatter(cache[:, :8], 1, 1, 9)); {write}",
    "another place": "torch.index_add(cache[0].view(-1, 64), 0, slots, new, out=cache[1].view(-1, 64)); {write}",
}


@pytest.mark.parametrize("name", STILL_NEEDED)
@pytest.mark.parametrize("write", [OURS["view"], "cache.view(-1, 64).index_add_(0, slots, new)", THEIRS["custom op"]])
@pytest.mark.sampled(4)
def test_an_old_value_that_is_still_needed_stays_right(name, write, hardware):
    step = step_of(STILL_NEEDED[name].format(write=write))
    agrees(step, *arguments(hardware, 100), theirs=None, tolerance=1e-4)


def test_a_bad_slot_raises_as_in_eager():
    step, (cache, slots, new) = step_of(OURS["pair"]), arguments("cpu")
    ours, before = compiled(step)[0], cache.clone()
    with pytest.raises(IndexError):
        ours(cache, slots + 256 * 16, new)
    assert torch.equal(cache, before)


def test_random_sequences_of_writes(hardware, request):
    reads = [
        "new = new + cache[0, slots, 1]",
        "new = cache[1, :8, 3].cos()",
        "new = torch.special.bessel_j0(new.cos())",
        "slots = slots + 1",
    ]
    for seed in fuzz_seeds(request, request.config.getoption("--examples") // 20):
        rng = random.Random(seed)
        lines = [rng.choice(rng.choice([[*OURS.values()], [*THEIRS.values()], reads])) for _ in range(5)]
        try:
            assert_moves_little(step_of(*lines), hardware, [1024], dynamic=seed % 5 == 4)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {lines}") from error


@pytest.mark.parametrize("reads_old_rows", [False, True])
def test_fw_jit_moves_only_what_it_writes(hardware, reads_old_rows):
    def step(cache, slots, new):
        rows = cache.reshape(-1, 64)
        old = rows[slots] if reads_old_rows else new
        rows[slots] = new
        return old * rows[slots + 1]

    ours, args = fw.jit(step), arguments(hardware)
    assert_alike(observe(ours, args), observe(step, args))
    assert sum(kernel.bytes_moved for kernel in ours.plan(*args).kernels) < args[0].nbytes / 20


#: Each has a layout, and a write whose out-of-place form gives other strides.
RESTRIDED = {
    "gaps": (lambda: torch.randn(4, 10)[:, :4], lambda x, other: x.add_(other)),
    "transposed": (lambda: torch.randn(4, 4).T, lambda x, other: x.masked_fill_(other > 0, 2)),
    "out": (lambda: torch.randn(4, 4), lambda x, other: torch.add(other.T, 1, out=x)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", RESTRIDED)
def test_a_written_tensor_is_viewed_or_copied_as_in_eager(name, dynamic, fresh_torch):
    new, write = RESTRIDED[name]
    takes = (lambda x: x[:].contiguous(), lambda x: x.T.contiguous(), lambda x: x[:].reshape(-1), lambda x: x.T.ravel())
    for take in takes:

        def function(x, other, take=take):
            write(x, other)
            taken = take(x)
            taken += 1
            return taken.clone(memory_format=torch.contiguous_format)  # `observe` compares x too

        torch.compiler.reset()
        args = [new(), torch.randn(4, 4)]
        assert_alike(observe(compiled(function, dynamic=dynamic)[0], args), observe(function, args))
    assert len(fresh_torch) <= 1  # the one reshape that is a view only in eager runs there
    fresh_torch.clear()
