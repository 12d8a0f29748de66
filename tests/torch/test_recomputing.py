"""A value that the backward pass computes again has the bits that it had in the forward pass."""

import contextlib
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusewright as fw
from fusewright.ir import dtypes as dt
from fusewright.ir.graph import Graph, toposort
from fusewright.ir.nodes import Input, Map
from fusewright.ops.array import Array
from fusewright.ops.trace import Trace
from fusewright.passes.simplify import with_rough_maths
from fusewright.torch.lowering import registry
from fusewright.torch.partition import library, matmul_ops
from tests.support import fuzz_seeds, to_device, to_host
from tests.torch.support import agrees, assert_alike, compiled, observe

pytestmark = [pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore::UserWarning")]

# Each keeps the shape of x, which is (N, C, H, W). w and b have C elements, u and v have W, and m is W by W.
SUMS = [
    "F.batch_norm(x, mean, variance, w, b, True)", "F.batch_norm(x, mean, variance, None, b, True)",
    "F.batch_norm(x, None, None, w, None, True)", "F.batch_norm(x, mean, variance, w, b)",
    "F.group_norm(x, 2, w, b)", "F.group_norm(x, 3, w)", "F.group_norm(x, 1, None, b.detach())",
    "F.instance_norm(x, weight=w)",
    "F.layer_norm(x, u.shape, u, v)", "F.layer_norm(x, x.shape[2:])", "F.rms_norm(x, u.shape, u)",
    "x.softmax(-1) * 9", "x.softmax(1)", "x.log_softmax(2)", "x - x.mean(-1, True)", "x * x.sum(2, True)",
    "x / (x.std(0, keepdim=True) + 1)", "x - x.logsumexp(1, True)", "F.normalize(x, dim=-1)", "x.cumsum(-1)",
    "x * torch.var_mean(x, 1, keepdim=True)[0]",
    "x @ m", "F.linear(x, m, v)", "x + (x @ u)[..., None]", "F.conv2d(x, k, b, padding=1)", "F.avg_pool2d(x, 7, 1, 3)",
]  # fmt: skip
POINTWISE = [
    "F.silu(x)", "F.gelu(x)", "x.sigmoid() * u", "x.tanh() + v", "torch.addcmul(v, x, u)",
    "x.float().sin().to(x.dtype)", "x.relu() + x", "torch.lerp(x, u, 0.3)", "x.add(u, alpha=0.7)", "x / 3",
]  # fmt: skip
NAMES = "x, w, b, u, v, m, k, mean, variance"


def block(steps):
    scope = {"torch": torch, "F": F}
    exec("\n    ".join([f"def block({NAMES}):", *(f"x = {step}" for step in steps), "return x"]), scope)
    return scope["block"]


def arguments(device, dtype=torch.float32, shape=(4, 6, 5, 40), order=(0, 1, 2, 3)):
    _, channels, _, width = shape
    x = torch.empty_permuted(shape, order).normal_(0.5, 2)
    vectors = [torch.randn(length) for length in (channels, channels, width, width)]
    trained = [x, *vectors, torch.randn(width, width) / 4, torch.randn(channels, channels, 3, 3) / 4]
    statistics = [torch.randn(channels), torch.rand(channels) + 0.5]
    return [x.to(device, dtype).requires_grad_() for x in trained] + [x.to(device, dtype) for x in statistics]


def assert_same_bits(function, args, how, **settings):
    """With a probe of ones, the result of `y * probe` is the forward pass's y, and its gradient is the backward's."""

    def probed(probe, *args):
        return function(*args) * probe

    def checkpointed(*args):
        return checkpoint(probed, *args, use_reentrant=False)

    torch.compiler.reset()
    ours, explanation = compiled(checkpointed if how == "checkpoint" else probed, fullgraph=True, **settings)
    probe = torch.ones_like(args[0]).requires_grad_()
    budget = torch._functorch.config.patch(activation_memory_budget=0.1)
    with budget if how == "budget" else contextlib.nullcontext():
        y = ours(probe, *args)
        y.backward(torch.ones_like(y))
    assert y.isfinite().all()
    torch.testing.assert_close(probe.grad, y.detach(), rtol=0, atol=0)
    return explanation


def test_random_programs(hardware, request):
    for seed in fuzz_seeds(request, request.config.getoption("--examples") // 8):
        rng = random.Random(seed)
        steps = [rng.choice(kind) for kind in (POINTWISE, SUMS, POINTWISE + SUMS)]
        dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16])
        shape = rng.choice([2, 3]), 6, rng.choice([3, 9]), rng.choice([7, 32, 100])
        order = rng.choice([(0, 1, 2, 3), (0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)])
        how = rng.choice(["minimum cut", "checkpoint", "checkpoint", "budget"])
        settings = {"options": {"library_calls": rng.random() < 0.5}, "dynamic": rng.random() < 0.15}
        torch.manual_seed(seed)
        try:
            assert_same_bits(block(steps), arguments(hardware, dtype, shape, order), how, **settings)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {steps}, {dtype}, {shape}, {order}, {how}, {settings}") from error


def test_a_short_variance_is_saved_and_stays_in_our_kernels():
    def function(x):
        variance, mean = torch.var_mean(x, -1, keepdim=True)
        return (x - mean) * (variance + 1)

    agrees(function, torch.randn(64, 2, requires_grad=True))


@pytest.mark.parametrize("step", [SUMS[0], SUMS[4]], ids=["batch", "group"])
def test_a_maximum_after_a_trained_norm(hardware, step):
    function = block([step, "x.amax(-1)"])
    agrees(function, *arguments(hardware), tolerance=1e-4)


@pytest.mark.parametrize("step", [SUMS[2], SUMS[8], SUMS[10], SUMS[11], SUMS[13]])
@pytest.mark.sampled(2)
def test_a_checkpoint_keeps_only_statistics_and_stays_in_our_kernels(hardware, step):
    inner = block(["x.sin()", step, "x.amax(-1)"])

    def function(*args):
        return checkpoint(inner, *args, use_reentrant=False)

    args, saved = arguments(hardware, torch.float64, (4, 6, 16, 40)), []
    agrees(function, *args)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(function)[0](*args)
    assert [x.data_ptr() for x in saved if x.numel() > args[0].numel() / 8] == [args[0].data_ptr()]


@pytest.mark.parametrize("where", ["process", "region"])
def test_a_memory_budget(hardware, where):
    inner = block(["torch.lerp(x, u, 0.3)", SUMS[8], "x.softmax(-1)", "x.amax(-1)"])
    if where == "region" and not hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        pytest.skip("this PyTorch has no budgets for regions")

    def function(*args):
        with torch.autograd.graph.region_activation_memory_budget(0.1):
            return inner(*args)

    ours, args = compiled(inner if where == "process" else function)[0], arguments(hardware, torch.float64)
    with torch._functorch.config.patch(activation_memory_budget=0.1 if where == "process" else 1.0):
        assert_alike(observe(ours, args), observe(inner, args))


def test_a_recomputed_matmul_is_ours_in_both_passes_or_in_neither(hardware, monkeypatch):
    choices = iter([None])  # the forward pass's matmul is ours, and the library wins every later choice

    def why_library(node, *_):
        return next(choices, "it is faster.") if matmul_ops.uses_template(node) else None

    monkeypatch.setattr(library, "why_library", why_library)
    explanation = assert_same_bits(block(["x @ m"]), arguments(hardware, shape=(2, 6, 9, 100)), "checkpoint")
    assert sum("mm" in kernel.ops for kernel in explanation.kernels) == 2


@pytest.mark.parametrize("dtype", [dt.float32, dt.bfloat16])
def test_a_gpu_s_choice_of_exp_does_not_depend_on_who_uses_a_recomputed_result(dtype):
    def c_templates(is_recomputed, only_narrowed):
        with Trace().active():
            x = Array(Input((), (8,), dtype, 0))
            ops = [registry.Op((one,), on_gpu=True, is_recomputed=is_recomputed) for one in (dtype, dt.float32)]
            (y,) = registry.lower(torch.ops.aten.silu.default, ops[0], [x], {})
            (wide,) = registry.lower(torch.ops.aten.sigmoid.default, ops[1], [x], {})
            results = [y.astype(dt.bfloat16).node] + ([] if only_narrowed else [wide.node])
        planned = with_rough_maths(Graph((), tuple(results))).outputs[0]
        return [node.primitive.spellings for node in toposort([planned]) if isinstance(node, Map)]

    assert c_templates(False, True) != c_templates(False, False)
    assert c_templates(True, True) == c_templates(True, False)


MAKERS = {
    "layer_norm": (lambda x, w, b: fw.layer_norm(x, w[0], b), lambda x, w, b: F.layer_norm(x, b.shape, w[0], b)),
    "softmax": (lambda x, w, b: fw.softmax(x * b, axis=0), lambda x, w, b: (x * b).softmax(0)),
    "matmul": (lambda x, w, b: fw.silu(x @ w + b), lambda x, w, b: F.silu(x @ w + b)),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_derived_backward_pass_finds_the_maximum_that_it_recomputes(name, device):
    ours, theirs = MAKERS[name]

    @fw.jit
    def gradients(g, *args):
        return fw.vjp(lambda *args: fw.max(ours(*args), axis=-1), *args)[1](g)

    g, *args = (torch.randn(shape) for shape in [(70,), (70, 136), (136, 136), (136,)])
    got = gradients(*(to_device(x.numpy(), device) for x in (g, *args)))
    wide = [x.double().requires_grad_() for x in args]
    want = torch.autograd.grad(theirs(*wide).amax(-1), wide, g.double(), materialize_grads=True)
    torch.testing.assert_close([torch.from_numpy(to_host(x)).double() for x in got], want, rtol=1e-4, atol=1e-4)
