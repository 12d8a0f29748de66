"""A derived backward pass sees the values of a fw.jit function's forward pass, bit for bit."""

import random

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.api.residuals import with_forward_bits
from fusewright.ir import dtypes as dt
from fusewright.ir.graph import Graph, toposort
from fusewright.ir.nodes import Cast, Input, Map
from fusewright.ops.array import Array
from fusewright.ops.trace import Trace
from fusewright.passes.simplify import with_rough_maths
from tests.support import fuzz_seeds, normal

pytestmark = pytest.mark.usefixtures("fresh_torch")

# Each keeps the shape of x, which is (N, H, W). u and v have W elements, m is W by W, and k is a convolution's weight.
SUMS = [
    "fw.layer_norm(x, u, v)", "fw.rms_norm(x, u)", "fw.softmax(x) * 9", "fw.softmax(x, axis=1)",
    "fw.log_softmax(x, axis=0)", "x - fw.mean(x, axis=(0, 2), keepdims=True)", "x * fw.sum(x, axis=1, keepdims=True)",
    "x / (fw.std(x, axis=0, keepdims=True) + 1)", "x * fw.var(x)", "fw.cumulative_sum(x, axis=-1)", "x @ m + v",
    "x + (x @ u)[..., None]", "fw.conv(x, k, padding=1)",
]  # fmt: skip
POINTWISE = ["fw.silu(x)", "fw.gelu(x)", "fw.sigmoid(x) * u", "fw.tanh(x) + v", "fw.relu(x) + x", "x / 3"]


def probed(steps):
    """With a probe of ones, the result is the forward pass's value, and the probe's gradient is the backward pass's."""
    scope = {"fw": fw}
    exec("\n    ".join(["def f(probe, x, u, v, m, k):", *(f"x = {step}" for step in steps), "return x * probe"]), scope)
    return fw.jit(scope["f"])


def arguments(device, shape, dtype, seed=0):
    _, height, width = shape
    shapes = [shape, (width,), (width,), (width, width), (height, height, 3)]
    arrays = [normal(*shape, seed=seed + at) / (1 + 3 * (at > 2)) for at, shape in enumerate(shapes)]
    return [torch.tensor(x).to(device, dtype) for x in (np.ones(shape), *arrays)]


def test_random_programs(hardware, request):
    for seed in fuzz_seeds(request, request.config.getoption("--examples") // 4):
        rng = random.Random(seed)
        steps = [rng.choice(kind) for kind in (POINTWISE, SUMS, POINTWISE + SUMS)]
        dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16])
        shape = rng.choice([2, 5]), rng.choice([3, 40]), rng.choice([7, 32, 100])
        args = arguments(hardware, shape, dtype, seed)
        y, pullback = fw.vjp(probed(steps), *args)
        assert torch.equal(pullback(args[0])[0], y), f"seed {seed}: {steps}, {dtype}"


@pytest.mark.parametrize("way", ["autograd", "create_graph", "compiled"])
def test_under_autograd(way, hardware):
    function = probed(["fw.layer_norm(x, u, v)", "fw.gelu(x @ m + v)", "fw.softmax(x, axis=1)"])
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if way == "compiled" else function
    for seed in range(2):
        args = [x.requires_grad_() for x in arguments(hardware, (5, 40, 100), torch.float32, seed)]
        y = function(*args)
        gradients = torch.autograd.grad(y, args[:5], torch.ones_like(y), create_graph=way == "create_graph")
        assert torch.equal(gradients[0], y)


def saved_by(function, *args):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*args)
    return [(x.dtype, x.numel()) for x in saved[len(args) :]]


def test_only_what_the_backward_pass_reads_is_saved(hardware):
    x, w, b = (torch.randn(shape, device=hardware).bfloat16().requires_grad_() for shape in [(6, 8), (8, 16), (16,)])
    assert saved_by(fw.jit(lambda x, w, b: x @ w + b), x, w, b) == []
    assert saved_by(fw.jit(lambda x, w, b: fw.gelu(x @ w + b)), x, w, b) == [(torch.bfloat16, 6 * 16)]
    assert {size for _, size in saved_by(fw.jit(lambda x: fw.layer_norm(x)), x)} == {6}
    assert saved_by(fw.jit(lambda x, w, b: fw.gelu(x @ w) + b), x.detach(), w.detach(), b) == []


def test_a_result_may_be_overwritten_before_the_backward_pass():
    function, (x, w) = fw.jit(lambda x, w: (y := x @ w, fw.sin(y))), (normal(4, 4, seed=seed) for seed in range(2))
    want = np.cos(x @ w) @ w.T
    (y, z), pullback = fw.vjp(function, x, w)
    y[...] = 0
    np.testing.assert_allclose(pullback((None, np.ones_like(z)))[0], want, atol=1e-5)
    y, z = function(leaf := torch.tensor(x, requires_grad=True), torch.tensor(w))
    y.zero_()
    np.testing.assert_allclose(torch.autograd.grad(z.sum(), leaf)[0], want, atol=1e-5)


def test_a_branch_on_a_number_is_taken_again_on_a_warm_call():
    def plain(x, gain, exp=fw.exp):
        return exp(x.sum()) if gain > 1 else exp(-x.sum())

    function, x = fw.jit(lambda x, gain: plain(x, gain)), torch.randn(5, requires_grad=True)
    for gain in (2.0, 2.0, 0.5, 3.0):
        got, want = (torch.autograd.grad(y, x)[0] for y in (function(x, gain), plain(x, gain, torch.exp)))
        torch.testing.assert_close(got, want)


def test_a_supplied_backward_does_not_run_in_the_forward_pass():
    def backward(g, x):
        raise RuntimeError("the backward function ran")

    inner, x = fw.jit(fw.round, backward=backward), torch.randn(5, requires_grad=True)
    y = fw.jit(lambda x: inner(x / x.sum()))(x)
    with pytest.raises(RuntimeError, match="the backward function ran"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [dt.float32, dt.bfloat16])
def test_a_gpu_uses_the_forward_pass_s_instructions_whatever_reads_the_value(dtype):
    with Trace().active():
        y = fw.sigmoid(Array(Input((), (8,), dtype, 0))).node
        inner = next(node for node in reversed(toposort([y])) if node.dtype is dt.float32)
        reader = Cast((inner,), y.shape, dt.float16 if dtype is dt.float32 else dt.float64)
        (again,) = with_forward_bits([y], [reader], {})

    def spellings(node):
        planned = toposort(with_rough_maths(Graph((), (node,))).outputs)
        return [node.primitive.spellings["cuda", "float32"] for node in planned if isinstance(node, Map)]

    assert spellings(again) == spellings(y) != spellings(reader)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_pullback_of_a_lazily_negated_tensor_in_any_grad_mode(mode):
    """The pullback reads a copy of the tensor, which is not negated."""
    x, function = torch.randn(5), fw.jit(lambda x: x * x)
    with mode():
        for given, values in ((torch._neg_view(x), -x), (x, x)):
            function(given)  # a call in this mode must not leave a trace without gradients
            _, pullback = fw.vjp(function, given)
            torch.testing.assert_close(pullback(torch.ones(5))[0], 2 * values)
