"""fw.vjp, and fw.jit functions under PyTorch's autograd and torch.compile. The oracle is PyTorch's autograd."""

import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ir import dtypes
from fusewright.ops.pointwise import DERIVATIVES, PRIMITIVES, apply
from tests.support import call, integers, normal, run
from tests.torch.support import assert_alike, observe

pytestmark = pytest.mark.usefixtures("fresh_torch")


def assert_gradients(device, ours, theirs, *args):
    """In float64, with forward and backward fused in one plan."""
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in args]
    results = theirs(*tensors)
    results = results if isinstance(results, tuple | list) else [results]
    seeds = [normal(*y.shape, dtype=np.float64, seed=9 + i) for i, y in enumerate(results)]
    floats = [x for x in tensors if x.requires_grad]
    want = torch.autograd.grad(results, floats, list(map(torch.tensor, seeds)), materialize_grads=True)

    def both(args, seeds):
        result, pullback = fw.vjp(ours, *args)
        return [g for g in pullback(seeds if isinstance(result, tuple | list) else seeds[0]) if g is not None]

    for got, expected in zip(call(device, both, args, seeds), want, strict=True):
        np.testing.assert_allclose(got, expected.numpy(), rtol=1e-9, atol=1e-11)


def test_every_primitive_on_floats_has_a_derivative():
    on_floats = {name for name, primitive in PRIMITIVES.items() if ("cpu", dtypes.float32.name) in primitive.spellings}
    others = {"equal", "not_equal", "less", "less_equal", "truncated_quotient"}
    assert {name for name in on_floats - others if not name.startswith("bitwise")} == DERIVATIVES.keys()


UNARY = [
    "abs", "acos", "asin", "asinh", "atan", "atanh", "cos", "cosh", "erf", "exp", "expm1", "log", "log1p", "log2",
    "log10", "negative", "reciprocal", "rsqrt", "sigmoid", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh",
    "floor",
]  # fmt: skip
BINARY = [
    "add", "subtract", "multiply", "divide", "pow", "atan2", "hypot", "maximum", "minimum", "logaddexp", "fmod",
    "remainder", "copysign",
]  # fmt: skip


def test_pointwise_functions(hardware):
    x, y = (np.random.default_rng(seed).uniform(0.1, 0.9, shape) for seed, shape in enumerate([(5, 7), (7,)]))
    ours, theirs = (
        lambda x, y, m=m: [
            *(getattr(m, name)(x) for name in UNARY),
            *(getattr(m, name)(x, y) for name in BINARY),
            m.acosh(x + 1),
        ]
        for m in (fw, torch)
    )
    assert_gradients(hardware, ours, theirs, x, y)


def test_exp2_which_only_composite_ops_use(hardware):
    x = normal(5, 7, dtype=np.float64)
    assert_gradients(hardware, lambda x: apply(PRIMITIVES["exp2"], [x], fw.float64), torch.exp2, x)


def test_activations_at_their_kinks_and_far_out(hardware):
    names = ["relu", "leaky_relu", "elu", "silu", "sigmoid", "gelu", "mish"]
    ours, theirs = (lambda x, m=m: [getattr(m, name)(x) for name in names] for m in (fw, F))
    x = np.array([0.0, -800, 800, -1, 1, 0.3, 15])
    assert_gradients(hardware, ours, theirs, x)
    assert_gradients(
        hardware,
        lambda x: (fw.clip(x, -1, 1), fw.softplus(x)),
        lambda x: (x.where(x.abs() <= 1, x.sign()), F.softplus(x)),
        x,
    )


PROGRAMS = {
    "layer_norm": (lambda x, w: fw.layer_norm(x, w, w * w), lambda x, w: F.layer_norm(x, [6], w, w * w)),
    "rms_norm": (lambda x, w: fw.rms_norm(x, w), lambda x, w: F.rms_norm(x, [6], w, 1e-6)),
    "softmax": (
        lambda x, w: (fw.softmax(x * w, 0), fw.log_softmax(x) + x.max(1, keepdims=True)),
        lambda x, w: ((x * w).softmax(0), x.log_softmax(1) + x.amax(1, True)),
    ),
    "an array for a setting": (lambda x, w: fw.elu(x, w), lambda x, w: torch.where(x > 0, x, x.expm1() * w)),
    "moments": (
        lambda x, w: (*fw.var_mean(x, 0, correction=1), fw.std(x * w), fw.mean(x, 1)),
        lambda x, w: (*torch.var_mean(x, 0), (x * w).std(correction=0), x.mean(1)),
    ),
    "ties and zeros": (
        lambda x, w: (fw.min(fw.round(x * 0.6) + x * 0, 0), fw.prod(fw.relu(x), 1), fw.max(fw.clip(x, max=0.2) * w[0])),
        lambda x, w: ((torch.round(x * 0.6) + x * 0).amin(0), x.relu().prod(1), (x.clamp(max=0.2) * w[0]).amax()),
    ),
    "views": (
        lambda x, w: (x.T.reshape(3, -1)[::2, 1::3], x[::-2, 4:0:-3] * w[2], fw.tile(w, (2, 2)), fw.roll(x, 2, axis=1)),
        lambda x, w: (x.T.reshape(3, -1)[::2, 1::3], x[[8, 6, 4, 2, 0]][:, [4, 1]] * w[2], w.tile(2, 2), x.roll(2, 1)),
    ),
    "concat": (lambda x, w: fw.concat([x, w[None], x * x]), lambda x, w: torch.cat([x, w[None], x * x])),
    "scans": (
        lambda x, w: (fw.cumulative_sum(x, 0), fw.cumulative_prod(x * w, 0)),
        lambda x, w: (x.cumsum(0), (x * w).cumprod(0)),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.shared
@pytest.mark.sampled(2)
def test_reductions_and_views(name, device):
    assert_gradients(device, *PROGRAMS[name], normal(9, 6, dtype=np.float64), normal(6, dtype=np.float64))


def test_indexing_with_repeats(device):
    def function(x, rows, v, copy):
        y = copy(x * x)
        y[rows[:1], 1:] = v
        y[2, ::2] += x[rows[3], :3]
        return x[rows] * x[rows, rows % 5][:, None], y

    args = normal(7, 5, dtype=np.float64), integers(40, low=-7, high=7), normal(4, dtype=np.float64)
    assert_gradients(device, lambda *a: function(*a, fw.Array.copy), lambda *a: function(*a, torch.clone), *args)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_gathered_gradient_has_each_term_once_whatever_its_size(dtype, device):
    rows = np.concatenate([integers(3000, low=0, high=4), [4, 4, 5, 5, 6, 6, 7, 7, 8]])
    tiny = np.finfo(dtype).smallest_subnormal
    g = np.concatenate(
        [integers(3000, seed=1) * 2.0**60, [np.inf, 1, np.inf, -np.inf, np.nan, 1, tiny, tiny * 2, -np.inf]]
    )
    g = g.astype(dtype)
    got = run(device, lambda x, rows, g: fw.vjp(lambda x: x[rows], x)[1](g)[0], np.zeros(10, dtype), rows, g)
    want = np.array([math.fsum(g[rows == row]) if row != 5 else np.nan for row in range(10)])
    np.testing.assert_array_equal(got, want.astype(dtype))


def test_vjp_outside_a_trace_takes_any_tree():
    def function(p, x, gain, *, shift):
        return {"y": fw.tanh(x * p["w"]) * gain + shift, "n": p["n"] + 1}

    x, w, g = normal(4, 3), normal(3), normal(4, 3, seed=1)
    result, pullback = fw.vjp(function, {"w": w, "n": np.arange(3)}, x, 2.0, shift=x)
    p, dx, none = pullback({"y": g, "n": None})
    slope = 2 * g / np.cosh(x.astype(np.float64) * w) ** 2
    np.testing.assert_allclose(result["y"], np.tanh(x * w) * 2 + x, atol=1e-6)
    np.testing.assert_allclose(dx, slope * w, atol=1e-5)
    np.testing.assert_allclose(p["w"], (slope * x).sum(0), atol=1e-5)
    assert p["n"] is None and none is None
    with pytest.raises(fw.ShapeError, match="cotangent of that shape"):
        pullback({"y": g[0], "n": None})
    with pytest.raises(fw.ArgumentError, match="form of the function's result"):
        pullback(g)
    for differentiate in (fw.vjp, lambda f, x: fw.jit(lambda x: fw.vjp(f, x)[0])(x)):
        with pytest.raises(fw.ArgumentError, match="writes"):
            differentiate(lambda x: x.__iadd__(1), x)


@fw.jit
def gated(x, w, gain=1.0, *, square=False):
    y = fw.layer_norm(x, w) * fw.sigmoid(x * gain)
    return {"y": y * y if square else y, "top": (fw.argmax(y, -1), x[:, : x.shape[1] // 2].sum(0))}


def eager_gated(x, w, gain=1.0, *, square=False):
    y = F.layer_norm(x, w.shape, w) * torch.sigmoid(x * gain)
    return {"y": y * y if square else y, "top": (y.argmax(-1), x[:, : x.shape[1] // 2].sum(0))}


def tensors(device, rows=5, columns=8):
    return [torch.randn(shape, device=device).double().requires_grad_() for shape in [(rows, columns), (columns,)]]


def test_autograd_to_the_second_order(hardware):
    args = tensors(hardware)
    assert_alike(observe(gated, [*args, 0.5]), observe(eager_gated, [*args, 0.5]))
    assert torch.autograd.gradgradcheck(lambda *args: gated(*args)["y"], tensors(hardware, 2, 3))
    y = gated(args[0] * 1, args[1])["y"]
    with torch.no_grad():
        args[1].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


class Scaled(torch.nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.weight, self.eps, self.fused = torch.nn.Parameter(torch.linspace(1, 2, 8).double()), 0.1, fused

    @fw.jit
    def norm(self, x):
        return fw.rms_norm(x, self.weight, self.eps)

    def forward(self, x):
        return self.norm(x) if self.fused else F.rms_norm(x, [8], self.weight, self.eps)


@pytest.mark.parametrize("backend", [None, "eager", "fusewright"])
def test_a_module_s_own_parameters_get_gradients(backend):
    ours, theirs, (x, _) = Scaled(True), Scaled(False), tensors("cpu")
    function = torch.compile(ours, backend=backend, fullgraph=torch.__version__ >= "2.13") if backend else ours
    for eps in (0.1, 0.7):
        ours.eps = theirs.eps = eps
        ours.weight, theirs.weight = (torch.nn.Parameter(torch.linspace(eps, 2, 8).double()) for _ in range(2))
        assert_alike(observe(function, [x]), observe(theirs, [x]))
        torch.testing.assert_close(ours.weight.grad, theirs.weight.grad)


def test_a_gradient_is_that_of_the_forward_pass_whatever_has_changed_since():
    (x, _), gradients = tensors("cpu"), []
    for module in (Scaled(True), Scaled(False)):
        y = module(x)
        module.eps = 5.0
        gradients.append(torch.autograd.grad(y.sum(), [x, module.weight]))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_write_is_differentiated_as_eager_s_is(backend):
    def store(cache, k):
        cache[1] = k * cache[0]
        return cache.sum(0)

    def eager_store(cache, k):
        cache[1] = k * cache[0].clone()
        return cache.sum(0)

    def program(store):
        return lambda cache, k: (store(y := cache * 2, k), y)

    ours, args = program(fw.jit(store)), tensors("cpu")
    ours = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    want = observe(program(eager_store), args)
    assert_alike(observe(ours, args), want)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        fw.jit(store)(*args)


@pytest.mark.parametrize("way", ["autograd", "vjp", "nested", "compiled"])
def test_a_supplied_backward(way):
    rounded = fw.jit(lambda x, step: fw.round(x / step) * step, backward=fw.jit(lambda g, x, step: (g * x, None)))
    x, g = torch.randn(6, requires_grad=way != "vjp"), torch.randn(6)
    if way == "vjp":
        got = fw.vjp(rounded, x, 0.5)[1](g)[0]
    else:
        outer = {"autograd": lambda f: f, "nested": fw.jit}.get(
            way, torch.compile(backend="fusewright", fullgraph=True)
        )
        (got,) = torch.autograd.grad(outer(lambda x: rounded(x, 0.5) + 1)(x), x, g)
    torch.testing.assert_close(got, g * x)


def test_a_faulty_backward_is_named():
    x = torch.randn(3, requires_grad=True)
    for backward, message in [(lambda g, x, y: g, "each of 2"), (lambda g, x, y: (g[:2], None), "argument's shape")]:
        with pytest.raises(fw.ArgumentError, match=message):
            fw.jit(lambda x, y: x * y, backward=backward)(x, x).sum().backward()
    with pytest.raises(fw.ArgumentError, match="only for positional"):
        fw.jit(lambda v: v * x, backward=lambda g, v: g)(x)
    scaled = fw.jit(lambda v, *, by: v * by, backward=lambda g, v, by: g * by)
    with pytest.raises(fw.ArgumentError, match="only for positional"):
        fw.jit(lambda v, w: scaled(v, by=w))(x, x + 1).sum().backward()
    got = torch.autograd.grad(fw.jit(lambda v, w: scaled(v, by=w))(x, x.detach() + 1).sum(), x)[0]
    torch.testing.assert_close(got, x + 1)


def test_under_torch_compile_a_written_tensor_is_no_other_argument():
    def shift(a, b):
        a += 1
        b *= a

    shift, x = fw.jit(shift), torch.ones(2, 3)
    torch.compile(lambda x: shift(x[0], x[1]), backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(x, torch.full((2, 3), 2.0))
    with pytest.raises(Exception, match="takes twice"):
        torch.compile(lambda x: shift(x, x), backend="aot_eager", fullgraph=True)(x)


def test_vjp_takes_jax_arrays():
    jax = pytest.importorskip("jax")
    x, g = (jax.numpy.asarray(normal(3, 5, seed=seed)) for seed in (0, 1))
    (got,), (want,) = fw.vjp(fw.softmax, x)[1](g), jax.vjp(jax.nn.softmax, x)[1](g)
    assert isinstance(got, jax.Array)
    np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor", "fusewright"])
@pytest.mark.sampled(3)
def test_inside_torch_compile(backend, dynamic, hardware):
    def program(function):
        def outer(x, w, gain):
            found = function(x.cos(), w, gain, square=True)
            return found["y"] + 1, *found["top"]

        return outer

    ours = torch.compile(program(gated), backend=backend, fullgraph=True, dynamic=dynamic)
    for rows, columns, gain in [(5, 8, 0.5), (7, 11, 2.0)][: 1 + (backend != "inductor" or dynamic)]:
        args = [*tensors(hardware, rows, columns), gain]
        assert_alike(observe(ours, args), observe(program(eager_gated), args))


def test_a_new_import_does_not_recompile(monkeypatch):
    graphs, args = [], tensors("cpu")
    ours = torch.compile(lambda x, w: gated(x, w)["y"], backend=lambda graph, _: graphs.append(graph) or graph)
    ours(*args)
    monkeypatch.setitem(sys.modules, "a_later_module", math)
    torch.testing.assert_close(ours(*args), eager_gated(*args)["y"])
    assert len(graphs) == 1


def test_the_custom_op_passes_opcheck(hardware):
    calls, args = [], tensors(hardware)

    def backend(graph, _):
        calls.extend(node for node in graph.graph.nodes if "fusewright" in str(node.target))
        return graph

    torch.compile(lambda x, w: gated(x, w, 3), backend=backend, fullgraph=True)(*args)
    (node,) = calls
    assert set(torch.library.opcheck(node.target, (node.args[0], args, [3], [True, True])).values()) == {"SUCCESS"}
