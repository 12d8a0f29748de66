"""What eager computes, we compute; what it rejects, we reject."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fusewright.torch
from tests.torch import opinfo
from tests.torch.parity_cases import CASES, CPU_ONLY
from tests.torch.support import agrees, assert_alike, compiled, left, observe

pytestmark = [pytest.mark.usefixtures("fresh_torch"), pytest.mark.filterwarnings("ignore::UserWarning")]
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, -3.0, 6.0, 1e-30, 88.0, -104.0, 1e30, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("name", CASES)
def test_programs_on_which_compilers_have_departed_from_eager(name, hardware):
    if hardware != "cpu" and name in CPU_ONLY:
        pytest.skip("eager cannot judge this on a GPU")
    function, args = CASES[name](hardware)
    agrees(function, *args, theirs=None)


@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64, torch.complex128], ids=str)
def test_a_complex_layer_norm_is_rejected(dtype, hardware):
    model, x = torch.nn.LayerNorm([10], device=hardware), torch.randn(1, 1, 10, device=hardware).to(dtype)
    with torch.no_grad():
        want = observe(model, [x])
        assert isinstance(want, RuntimeError)
        assert_alike(observe(torch.compile(model, backend="fusewright"), [x]), want)

        graph = torch.fx.Graph()
        x_, weight, bias = (graph.placeholder(name) for name in ("x", "weight", "bias"))
        graph.output([graph.call_function(torch.ops.aten.native_layer_norm.default, (x_, [10], weight, bias, 1e-5))])
        args = [x, model.weight.detach(), model.bias.detach()]
        got = observe(fusewright.torch.backend(torch.fx.GraphModule({}, graph), args), args)
    assert (type(got), str(got)) == (type(want), str(want))


def test_an_aten_graph_is_compiled(hardware):
    def function(x, y):
        return [F.layer_norm(x.mul_(2), [8]) @ y]

    args = [torch.randn(3, 8, device=hardware), torch.randn(8, 2, device=hardware)]
    graph = make_fx(function)(*(x.clone() for x in args))
    args[1].requires_grad_()
    assert_alike(observe(fusewright.torch.backend(graph, args), args), observe(function, args))


REJECTED_DTYPES = {
    "mixed layer_norm": lambda x: F.layer_norm(x, x.shape[-1:], x[0].double()),
    "mixed matmul": lambda x: x.half() @ x.T,
    "integer softmax": lambda x: x.long().softmax(-1) + 1,
    "integer gelu": lambda x: F.gelu(x.int()),
    "bool argmax": lambda x: (x > 0).argmax(0),
    "float8 sum": lambda x: x.to(torch.float8_e4m3fn).sum(),
    "unsigned subtraction": lambda x: x.abs().to(torch.uint16) - 1,
    "an unused result": lambda x: (x.long().softmax(0), x + 1)[1],
}


@pytest.mark.parametrize("rows", [3, 700], ids=["small", "large"])
@pytest.mark.parametrize("name", REJECTED_DTYPES)
def test_a_rejected_dtype_has_eager_s_class_and_message(name, rows, hardware):
    function, x = REJECTED_DTYPES[name], torch.randn(rows, 100, device=hardware)
    want, got = observe(function, [x]), observe(torch.compile(function, backend="fusewright"), [x])
    assert isinstance(want, Exception)
    assert type(got) is type(want) and str(got) == str(want)


OVERLAPS = {
    "a shifted copy": lambda x: x[1:].copy_(x[:-1]),
    "a shifted update": lambda x: x[1:].add_(x[:-1]),
    "an expanded destination": lambda x: x[:1].expand(4, -1).mul_(2),
    "an out of another dtype": lambda x: torch.aminmax(x, out=(x.new_empty(()).double(), x.new_empty(()).double())),
}


@pytest.mark.parametrize("rows", [4, 3000], ids=["small", "large"])
@pytest.mark.parametrize("name", OVERLAPS)
def test_a_write_that_eager_rejects(name, rows, hardware):
    function, x = OVERLAPS[name], torch.randn(rows, 50, device=hardware)
    assert isinstance(observe(function, [x]), RuntimeError)
    assert_alike(observe(torch.compile(function, backend="fusewright"), [x]), observe(function, [x]))


def test_an_op_that_conjugates_lazily_is_right_at_its_first_call(hardware):
    agrees(
        lambda z: torch.linalg.pinv(z), torch.randn(3, 5, dtype=torch.cfloat, device=hardware), theirs={"linalg_pinv"}
    )


def test_the_two_zeros_are_different_constants_in_training_too(hardware):
    agrees(lambda x: (x * 0.0 + x * 0.0, x * -0.0 + x * -0.0), torch.rand(3, device=hardware, requires_grad=True))


def test_a_doubt_costs_only_the_first_call():
    function, _ = compiled(lambda x: torch.linalg.inv(x * 2 + 1))  # a matrix of ones has no inverse
    x = torch.randn(4, 4)
    for ran_in_eager in (True, False):
        with torch.profiler.profile() as profile:
            got = function(x)
        assert ("aten::mul" in {event.name for event in profile.events()}) == ran_in_eager
        torch.testing.assert_close(got, torch.linalg.inv(x * 2 + 1))


BAD_VALUES = {
    "embedding": lambda x, i: F.embedding(i, x) * 2,
    "index": lambda x, i: x[i * 9],
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "scatter": lambda x, i: x.scatter(1, i[:, None], 1.0),
    "index_put": lambda x, i: x.index_put_((i * 9,), x.new_ones(())),
    "index_copy": lambda x, i: x.index_copy_(0, i, x[:3] + 1),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:3], i),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(i.float(), x[0, :3].sigmoid()),
    "a sliced lookup": lambda x, i: F.embedding(i, x)[0] + 1,
    "an unused lookup": lambda x, i: (x.index_select(0, i), x + 1)[1],
    "floor division": lambda x, i: 7 // (i + 1),
    "truncating division": lambda x, i: torch.div(i, i + 1, rounding_mode="trunc"),
    "fmod": lambda x, i: i.fmod(i + 1).sum(),
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_raises_eager_s_error_in_a_warm_kernel(name):
    function, x = BAD_VALUES[name], torch.randn(5, 4)
    ours, explanation = compiled(function, fullgraph=True)
    for indices in ([0, 0, 0], [0, 0, -1], [0, 0, 0]):
        args = [x[:1].repeat(5, 1), torch.tensor(indices)]
        want, got = observe(function, args), observe(ours, args)
        assert isinstance(want, Exception) == (-1 in indices)
        assert_alike(got, want)
        assert not isinstance(want, Exception) or str(got) == str(want)
    assert not left(explanation)


UNARY = [
    "abs", "neg", "sign", "sqrt", "rsqrt", "reciprocal", "exp", "exp2", "expm1", "log", "log1p", "tanh", "erf", "erfc",
    "floor", "ceil", "round", "trunc", "frac", "sigmoid", "logit", "signbit", "isinf", "nan_to_num",
]  # fmt: skip
ACTIVATIONS = [
    "relu", "relu6", "leaky_relu", "elu", "selu", "celu", "silu", "mish", "softplus", "hardtanh", "hardsigmoid",
    "hardswish", "hardshrink", "logsigmoid",
]  # fmt: skip
BINARY = [
    "add", "sub", "mul", "div", "floor_divide", "remainder", "fmod", "pow", "atan2", "hypot", "copysign", "logaddexp",
    "xlogy", "nextafter", "heaviside", "eq", "lt", "ge", "logical_xor",
]  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.sampled(2)
def test_zeros_infinities_and_nans(dtype, hardware):
    x = torch.tensor(EDGES * 8, dtype=dtype, device=hardware)  # whole vectors, as eager's tails may differ
    for module, names in ((torch, UNARY), (F, ACTIVATIONS)):
        ops = [getattr(module, name) for name in names]
        agrees(lambda x, ops=ops: [op(x) for op in ops], x)
    agrees(lambda x: [x**power for power in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5)], x)
    pairs = torch.cartesian_prod(x[:16].where(x[:16] != x[12], 7), x[:16]).T.contiguous()  # no quotient overflows
    ops = [getattr(torch, name) for name in BINARY]
    agrees(lambda a, b: [op(a, b) for op in ops], *pairs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_arithmetic_with_numbers_rounds_as_eager_does_to_the_bit(dtype, hardware):
    def function(x, own, host):
        arithmetic = [y for c in (0.1, 70000.3, own, host) for y in (x + c, c - x, x * c, c * x, x / c)]
        return *arithmetic, x == 0.1, x < own, x.clamp(-0.1, 0.3), (x * x + x).float()

    x = torch.cat([torch.randn(511), torch.tensor([0.1])]).to(hardware, dtype)
    agrees(
        function, x, torch.tensor(1.2345678, device=hardware), torch.tensor(0.3333333, dtype=torch.double), tolerance=0
    )


def test_casts_and_integers_wrap_as_eager_s_do(hardware):
    def function(x, small):
        eights = [y.to(dtype).float() for y in (x, x * 200) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]
        return (
            *eights,
            small + 300,
            small * -3,
            small < 300,
            small == -1,
            small.sum(),
            small.cumsum(0, dtype=torch.int8),
        )

    x = torch.tensor([*EDGES, 448, 464, 465, -500, 307.2, 307.1], device=hardware)
    agrees(function, x, torch.arange(0, 256, 5, device=hardware).to(torch.uint8), tolerance=0)


@pytest.mark.parametrize("place", range(0, 700, 70))
@pytest.mark.sampled(4)
def test_a_slice_of_pytorch_s_op_database(place, hardware, request, fresh_torch):
    """`python -m tests.torch.opinfo` runs it all."""
    seed, names = request.config.getoption("--fuzz-seed"), list(opinfo.entries())
    samples = opinfo.run_entry(names[(place + seed + 7) % len(names)], hardware, seed=seed)
    assert not {name: detail for name, (outcome, detail) in samples.items() if outcome == "wrong"}
    fresh_torch.clear()  # an entry may be left to PyTorch in any way
