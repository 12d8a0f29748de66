"""What a later compile takes from an earlier one: through AOTAutograd's cache, cache artifacts and `aot_compile`."""

import contextlib
import io
import json
import os
import pickletools
import subprocess
import sys
import zlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusewright as fw
from fusewright.plan import cache as plan_cache
from fusewright.system import cache
from fusewright.torch import aot
from tests.torch.support import assert_alike, observe, trained

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    """The folder of AOTAutograd's entries, which starts empty."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "torch"))
    return tmp_path / "torch" / "aotautograd"


@pytest.fixture
def programs(monkeypatch):
    """Each program that is built from a graph, and not loaded."""
    found, program = [], aot.Program
    monkeypatch.setattr(aot, "Program", lambda *args: found.append(None) or program(*args))
    return found


def anew(function, **settings):
    """The function as another process would compile it."""
    torch.compiler.reset()
    counters.clear()
    return torch.compile(function, backend="fusewright", **settings)


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def randn(*shape, device="cpu", grad=True):
    return torch.randn(*shape, device=device, requires_grad=grad)


def block(x, w):
    return (x @ w).sin().softmax(-1) * torch.tensor([0.3, -7.0, 2.0, 1.5], device=x.device), x.sum(0).sqrt()


def test_a_hit_builds_nothing_and_skips_the_outputs_without_a_gradient(hardware, programs):
    """The square root of a negative sum would make every gradient NaN."""
    for used in ([0, 1], [0], [0]):
        ours, before = anew(block), len(programs)
        x, w = (-randn(5, 3, device=hardware).detach().abs()).requires_grad_(), randn(3, 4, device=hardware)
        found = [torch.autograd.grad(sum(f(x, w)[at].square().sum() for at in used), (x, w)) for f in (ours, block)]
        torch.testing.assert_close(*found, equal_nan=True, rtol=1e-4, atol=1e-5)
        assert bool(found[0][0].isnan().any()) == (1 in used)
    assert hits() == 1 and len(programs) == before


def test_a_graph_with_dynamic_sizes_is_a_hit_for_other_sizes(hardware):
    def function(x):
        return x.softmax(1).tanh() + x[:, :6].reshape(-1).sum()

    for expected, lengths in enumerate([(8,), (12, 300, 4)]):
        ours = anew(function, dynamic=True)
        for length in lengths:
            args = [randn(3, length, device=hardware)]
            assert_alike(observe(ours, args), observe(function, args))
        assert hits() == expected


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "world",
    [
        lambda: torch.autocast("cpu", torch.float16),
        lambda: default_dtype(torch.float64),
        lambda: sdpa_kernel(SDPBackend.MATH),
        torch.no_grad,
    ],
)
def test_another_setting_is_a_miss(world):
    def function(x):
        return F.scaled_dot_product_attention(x, x, x), torch.arange(3) / 2

    args = [randn(1, 1, 4, 8)]
    anew(function)(*args)
    with world():
        got, want = anew(function)(*args), function(*args)
    torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-2)
    assert not hits() and got[0].requires_grad == want[0].requires_grad


def test_other_constants_options_layouts_and_versions_are_misses(monkeypatch):
    def check(x, zero=0.0, **settings):
        torch.testing.assert_close(anew(lambda x: 1 / (x.abs() * zero), **settings)(x), 1 / (x.abs() * zero))
        return hits()

    x = torch.randn(9)
    assert [check(x[:8]), check(x[:8]), check(x[:8], -0.0), check(x[1:]), check(x[:8].double())] == [0, 1, 0, 0, 0]
    assert not check(x[:8], options={"batch_invariant": True})
    monkeypatch.setattr(plan_cache, "_package_digest", lambda: "a later one")
    assert not check(x[:8])


@pytest.mark.parametrize("grad", [False, True])
def test_a_hit_still_checks_the_inputs_that_it_writes(grad, fresh_torch):
    def function(a, b, w):
        a.mul_(2)
        return (a + b) * w

    def check(ours, overlaps):
        x, w = torch.randn(16), randn(8, grad=grad)
        found = [(f(y[:8], y[4:12] if overlaps else y[8:].clone(), w), y) for f, y in ((ours, +x * 1), (function, x))]
        torch.testing.assert_close(*found)

    check(anew(function), False)
    check(ours := anew(function), False)
    assert hits() == 1 and not fresh_torch
    check(ours, True)
    assert len(fresh_torch) == 1
    fresh_torch.clear()
    for _ in range(2):
        check(anew(function), True)
        assert not hits()


def test_a_hit_is_replayed_too(hardware, programs, replays):
    def step(x, position):
        return (x + position).float().sin(), position + 1

    x = torch.arange(6, device=hardware)
    for _ in range(2):
        ours, before = anew(step, mode="reduce-overhead", dynamic=True), len(replays)
        for position in (5, 6, 7, 8, 9):
            torch.testing.assert_close(ours(x, position), step(x, position))
        assert len(replays) > before
    assert hits() == 1 and len(programs) == 1


def test_a_compiled_optimizer_is_a_hit_for_other_parameters(hardware):
    for expected in (0, 1):
        ours = [nn.Parameter(torch.randn(5, device=hardware)) for _ in range(2)]
        theirs = [nn.Parameter(x.detach().clone()) for x in ours]
        steps = anew(torch.optim.AdamW(ours, lr=0.1).step), torch.optim.AdamW(theirs, lr=0.1).step
        for _ in range(2):
            for x, y in zip(ours, theirs, strict=True):
                x.grad = y.grad = torch.randn_like(x)
            for step in steps:
                step()
        torch.testing.assert_close(ours, theirs)
        assert hits() == expected, dict(counters)


def test_a_custom_op_s_new_derivative_and_a_new_jit_function_are_used():
    x = randn(4)
    for slope in (2.0, 3.0):
        op = torch.library.custom_op("warm::same", lambda x: x.clone(), mutates_args=(), schema="(Tensor x) -> Tensor")
        op.register_fake(torch.empty_like)
        op.register_autograd(lambda _, grad, slope=slope: grad * slope)
        for function in (op, fw.jit(lambda x, slope=slope: x * slope)):
            (gradient,) = torch.autograd.grad(anew(lambda x, f=function: f(x).sum())(x), x)
            assert gradient.tolist() == [slope] * 4


def test_bodies_and_sizes_that_depend_on_values_survive_the_loss_of_their_programs():
    def function(x):
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y * 2, (x,)), x[x > 0].cos()

    for expected in (0, 1, 1):
        ours = anew(function, fullgraph=True)
        for x in (randn(7).detach().abs(), -randn(7).detach().abs(), randn(7).detach()):
            args = [x.requires_grad_()]
            assert_alike(observe(ours, args), observe(function, args))
        assert hits() == expected
        for entry in cache.entries() if expected else ():
            if entry.path.suffix == ".program":
                entry.path.unlink()


def ours_within(entry):
    """The compressed documents in one of AOTAutograd's pickles."""
    return [x for _, x, _ in pickletools.genops(io.BytesIO(entry)) if isinstance(x, bytes) and x.startswith(b"x\x01")]


def test_entries_are_data_and_a_damaged_one_is_a_miss(entries):
    args = [randn(5, 3), randn(3, 4)]
    observe(anew(block), args)
    (path,) = entries.glob("*/*")
    whole, documents = path.read_bytes(), ours_within(path.read_bytes())
    stored = [x.path.read_bytes() for x in cache.entries() if x.path.suffix in (".plan", ".program")]
    assert len(documents) == 4 and stored
    for document in (*documents, *stored):
        assert json.loads(zlib.decompressobj().decompress(document))["format"] == "fusewright cache"
    for document in documents[:2]:
        for other in entries.glob("*/*"):
            other.unlink()
        path.write_bytes(whole.replace(document, document[:50] + bytes([document[50] ^ 1]) + document[51:]))
        assert_alike(observe(anew(block), args), observe(block, args))
        assert not hits()


def precompiled(function, *args, **settings):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        return anew(function, fullgraph=True, **settings).aot_compile((args, {}))


def update(a, b):
    a.mul_(2)
    return a + b


def test_a_loaded_function_refuses_what_only_eager_could_run(tmp_path):
    precompiled(update, torch.randn(4), torch.randn(4)).save_compiled_function(tmp_path / "f")
    with open(tmp_path / "f", "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    args, x = [torch.randn(4), torch.randn(4)], torch.randn(6)
    assert_alike(observe(loaded, args), observe(update, args))
    with pytest.raises(fw.ArgumentError, match="shares memory"):
        loaded(x[:4], x[2:])
    merged = precompiled(update, x[:4], x[2:])
    with pytest.raises(fw.ArgumentError, match="cannot be saved, since an input that it writes shares memory"):
        merged.save_compiled_function(tmp_path / "g")


def test_a_float_that_cannot_stay_dynamic_is_refused_with_the_way_out():
    def function(x, eps):
        return F.layer_norm(x, [4], eps=eps)

    x = torch.randn(3, 4)
    with pytest.raises(fw.ArgumentError, match="specialize_float"):
        precompiled(function, x, 0.5, dynamic=True)
    with torch._dynamo.config.patch(specialize_float=True):
        ours = precompiled(function, x, 0.5, dynamic=True)
    torch.testing.assert_close(ours(x.repeat(2, 1), 0.5), function(x.repeat(2, 1), 0.5))


def model_on(device):
    return trained(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU())).to(device)


def run_each(device, loaded):
    """Compares training and inference, with static and dynamic sizes, on new parameters."""
    model = model_on(device)
    for grad, dynamic in ((True, False), (False, True)):
        ours, x = torch.compile(model, backend="fusewright", dynamic=dynamic), randn(5, 8, device=device)
        with torch.set_grad_enabled(grad):
            assert_alike(observe(ours, [x]), observe(model, [x]), 1e-4)
    args = [randn(6, 3, device=device), randn(3, 4, device=device)]
    assert_alike(observe(loaded, args), observe(block, args), 1e-4)


SECOND_PROCESS = """
import sys, torch, traceback
device, folder = sys.argv[1:]
assert torch.compiler.load_cache_artifacts(open(f"{folder}/artifacts", "rb").read())
assert "fusewright" not in sys.modules

from fusewright.api import specializations
from fusewright.backends.cpu import compiler
from fusewright.backends.cuda import nvrtc
from fusewright.torch import aot
from tests.torch import test_warm_starts as tests


def compiles(*args):
    raise SystemExit("".join(traceback.format_stack()))


compiler.compiler()
aot.Program = specializations.build_plan = compiler._link = nvrtc.compile_source = compiles
torch.manual_seed(1)
tests.run_each(device, torch.compiler.load_compiled_function(open(f"{folder}/function", "rb")))
assert tests.hits() == 2
"""


def test_a_process_with_empty_caches_compiles_nothing_that_was_saved_for_it(hardware, tmp_path):
    manager = torch.compiler._cache.CacheArtifactManager
    with manager.with_fresh_cache():
        function = precompiled(block, randn(6, 3, device=hardware), randn(3, 4, device=hardware))
        function.save_compiled_function(tmp_path / "function")
        function(randn(6, 3, device=hardware), randn(3, 4, device=hardware))[0].sum().backward()
    with manager.with_fresh_cache():
        run_each(hardware, block)
        (tmp_path / "artifacts").write_bytes(torch.compiler.save_cache_artifacts()[0])
    caches = {f"{name}_CACHE_DIR": str(tmp_path / name) for name in ("FUSEWRIGHT", "TORCHINDUCTOR")}
    caches["TORCH_COMPILE_CACHE_KEY_TAG"] = torch.compiler.config.cache_key_tag
    command = [sys.executable, "-c", SECOND_PROCESS, hardware, str(tmp_path)]
    done = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "PyTorch instead" not in done.stderr, done.stderr


@pytest.mark.gpu
def test_a_hit_follows_a_later_change_of_tf32():
    def function(x, w):
        return F.conv2d(x, w).relu()

    args, settings = (
        [randn(4, 64, 16, 16, device="cuda"), randn(64, 64, 3, 3, device="cuda")],
        torch.backends.cudnn.conv,
    )
    want, errors, old = function(*(x.double() for x in args)), [], settings.fp32_precision
    anew(function, options={"library_calls": False})(*args)
    ours = anew(function, options={"library_calls": False})
    try:
        for precision in (old, "ieee"):
            settings.fp32_precision = precision
            errors.append(float((ours(*args) - want).detach().abs().max()))
    finally:
        settings.fp32_precision = old
    assert hits() == 1 and errors[1] < 1e-3 < errors[0]
