"""Each node but attention's, against PyTorch or NumPy."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F

from fusewright import cudnn
from tests.cudnn.support import (
    E4M3,
    INFERENCE,
    SURFACE,
    TRAINING,
    A,
    Host,
    Raw,
    T,
    close,
    declare,
    gradients,
    ints,
    kernels,
    new_graph,
    poison,
    randn,
    run,
    swizzled,
)

pytestmark = pytest.mark.shared

FORWARD = {
    "relu": F.relu,
    "elu": F.elu,
    "gelu": F.gelu,
    "gelu_approx_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "swish": F.silu,
    "tanh": torch.tanh,
}
PLAIN = ["abs", "neg", "ceil", "floor", "reciprocal", "sqrt", "rsqrt", "exp", "log", "erf", "sin", "cos", "tan"]


def backward(forward):
    return lambda loss, x: torch.func.vjp(forward, x.expand_as(loss))[1](loss)[0]


def leaky(x):
    return F.leaky_relu(x, 0.2)


def clipped(x):
    return x.clamp(-0.5, 1)


def swish2(x):
    return x * torch.sigmoid(2 * x)


#: (node, how many tensors it takes, its other arguments, the same in PyTorch)
POINTWISE = [
    *((name, 1, {}, oracle) for name, oracle in FORWARD.items()),
    *((f"{name}_backward", 2, {}, backward(oracle)) for name, oracle in FORWARD.items()),
    *((name, 1, {}, getattr(torch, name)) for name in PLAIN),
    *((name, 2, {}, getattr(torch, name)) for name in ("add", "sub", "mul", "div", "pow", "logical_and", "logical_or")),
    *(
        (f"cmp_{name}", 2, {}, getattr(torch, name.replace("neq", "ne")))
        for name in ("eq", "neq", "gt", "ge", "lt", "le")
    ),
    *((name, 2, {}, oracle) for name, oracle in (("bias", torch.add), ("scale", torch.mul), ("mod", torch.fmod))),
    ("max", 2, {}, torch.fmax),
    ("min", 2, {}, torch.fmin),
    ("add_square", 2, {}, lambda a, b: a + b * b),
    ("identity", 1, {}, torch.clone),
    ("logical_not", 1, {}, torch.logical_not),
    ("binary_select", 3, {}, lambda a, b, mask: torch.where(mask.trunc() != 0, a, b)),
    ("gen_index", 1, {"axis": 1}, lambda x: torch.arange(x.shape[1])[:, None].expand(x.shape)),
    ("leaky_relu", 1, {"negative_slope": 0.2}, leaky),
    ("leaky_relu_backward", 2, {"negative_slope": 0.2}, backward(leaky)),
    ("relu", 1, {"lower_clip": -0.5, "upper_clip": 1.0}, clipped),
    ("relu_backward", 2, {"lower_clip": -0.5, "upper_clip": 1.0}, backward(clipped)),
    ("swish", 1, {"swish_beta": 2.0}, swish2),
    ("swish_backward", 2, {"swish_beta": 2.0}, backward(swish2)),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_every_pointwise_node(device):
    assert {name for name, *_ in POINTWISE} == set(SURFACE["cpp_attribute_classes"]["Pointwise_attributes"])
    arrays = [torch.randn(2, 9, 24), torch.randn(2, 9, 1), torch.randint(2, (1, 9, 24)).float()]
    arrays[0][:, :, 0], arrays[0][0, 0, 1] = arrays[1][..., 0], 0
    got = run(
        device,
        lambda g, *x: [getattr(g, name)(*x[:count], **options) for name, count, options, _ in POINTWISE],
        *arrays,
    )
    for result, (name, count, _, oracle) in zip(got, POINTWISE, strict=True):
        want = oracle(*(x.double() for x in arrays[:count])).float()
        torch.testing.assert_close(result, want, equal_nan=True, msg=lambda text, name=name: f"{name}: {text}")


def test_values_that_cudnn_gave(device):
    """From cuDNN 9.19 on a GPU."""
    x = torch.tensor([-3, -1, -0.5, 0, 0.5, 1, 2, 3])
    halves = torch.tensor([0.5, 1.5, 2.5, -1.5, 0.7, 300, -300, math.nan])
    clips = {"negative_slope": 0.1, "lower_clip": -1.0, "upper_clip": 2.0}

    def describe(g, x, ones, halves, wide):
        rounded = [g.identity(halves).set_data_type(kind) for kind in (T.INT8, T.UINT8)]
        narrowed = g.identity(wide, T.INT32).set_data_type(T.INT8)
        return [g.relu(x, **clips), g.relu_backward(ones, x, **clips), *rounded, g.identity(halves, T.INT32), narrowed]

    wanted = [
        [-1.2, -1, -0.5, 0, 0.5, 1, 2, 2],
        [0.1, 0.1, 1, 1, 1, 1, 0, 0],
        [0, 2, 2, -2, 1, 127, -128, 0],
        [0, 2, 2, 0, 1, 255, 0, 0],
        [0, 2, 2, -2, 1, 300, -300, 0],
        [127, -128, 5],
    ]
    close(run(device, describe, x, torch.ones(8), halves, ints(300, -300, 5, rank=1)), list(map(torch.tensor, wanted)))


def test_integers_divide_toward_zero_and_scalars_need_no_pack(device):
    a, b, kinds = ints(7, -7, 7, -7, rank=2), ints(2, 2, -2, -2, rank=2), cudnn.scalar_type

    def describe(g, a, b):
        scalars = g.tensor_scalar(0.5, kinds.COMPILE_TIME_CONST), g.tensor_scalar(2**40, kinds.RUNTIME_PARAM)
        assert [(x.get_data_type(), x.get_has_compile_time_constant()) for x in scalars] == [
            (T.FLOAT, True),
            (T.INT64, False),
        ]
        return (
            g.div(a, b),
            g.mod(a, b),
            g.mul(a, scalars[0], T.FLOAT),
            g.add(a, scalars[1], T.INT64).set_data_type(T.INT64),
        )

    got = run(device, describe, a, b, compute=T.INT32)
    close(got, [a.div(b, rounding_mode="trunc"), a.fmod(b), a / 2, a.long() + 2**40])


@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 5, 24)])
def test_each_axis_of_one_element_is_broadcast(device, shape):
    x = randn(*shape)
    thin = [randn(*(1 if at == axis else n for at, n in enumerate(shape))) for axis in range(3)]
    close(run(device, lambda g, x, *thin: [g.add(x, y) for y in thin], x, *thin), [x + y for y in thin])


def test_padded_strides_are_honoured_and_their_gaps_left_alone(device):
    x, w = randn(2, 20, 40)[:, 1:17, 3:35], randn(2, 32, 30)[..., :24]
    whole = torch.full((2, 16, 28), 7.0)

    def describe(g, x, w):
        return g.relu(x), g.matmul(x, w).set_stride(whole.stride())

    y, z = run(device, describe, x, w, into={1: whole[..., :24]})
    assert y.stride() == x.stride()
    close([y, z], [x.relu(), x.double() @ w.double()])
    assert (z.as_strided(whole.shape, whole.stride())[..., 24:] == 7).all()


@pytest.mark.parametrize(("kind", "count"), [(T.INT8x4, 4), (T.INT8x32, 32)])
def test_an_int8_chain_in_a_packed_layout(device, kind, count):
    x, w = (torch.randint(-9, 10, shape, dtype=torch.int8) for shape in [(2, 64, 6, 5), (32, 64, 3, 3)])
    scale = torch.rand(1, 32, 1, 1) / 4

    def packed(x):
        vectors = x.unflatten(1, (-1, count)).movedim(2, -1).contiguous()
        return Raw(
            vectors, {"dim": vectors.shape[:4], "stride": [n // count for n in vectors.stride()[:4]], "data_type": kind}
        )

    def describe(g, x, w, scale):
        y = g.relu(g.scale(g.conv_fprop(x, w, [1, 1], [1, 1], [1, 1], compute_data_type=T.INT32), scale))
        return y.set_data_type(kind).set_stride([30 * 32 // count, 30, 5, 1])

    want = (F.conv2d(x.float(), w.float(), padding=1) * scale).relu().round().clamp(max=127).to(torch.int8)
    assert want.max() == 127
    got = run(device, describe, packed(x), packed(w), scale, into={0: poison(want.numel(), torch.int8)})
    assert torch.equal(got, packed(want).array.flatten())


@pytest.mark.parametrize(
    ("a", "b", "dtypes"),
    [
        ((3, 33, 70), (3, 70, 18), (torch.bfloat16, torch.bfloat16)),
        ((2, 4, 17, 24), (1, 2, 24, 40), (torch.float32, torch.float32)),
        ((40, 64), (64, 24), (torch.int8, torch.float16)),
        ((1, 40, 64), (2, 64, 24), (E4M3, torch.float8_e5m2)),
    ],
)
def test_matmul_with_an_epilogue(device, a, b, dtypes):
    a, b = ((torch.randn(shape) * 3).to(dtype) for shape, dtype in zip((a, b), dtypes, strict=True))
    bias = randn(*[1] * (a.ndim - 1), b.shape[-1])
    got = run(device, lambda g, a, b, bias: g.gelu(g.bias(g.matmul(a, b), bias)), a, b, bias)
    b = b.double().repeat_interleave(2, 1) if a.ndim == 4 else b.double()
    close(got, F.gelu(a.double() @ b + bias), 2e-3 if dtypes[0] is E4M3 else None)


def test_matmul_fp8_with_overrides(device):
    a, b, limits = randn(2, 20, 48, dtype=E4M3), randn(2, 48, 24, dtype=E4M3), [(20, 7), (9, 24), (48, 16)]
    a[1, :, 16:] = math.nan
    scales = [torch.tensor([[[x]]]) for x in (0.5, 3.0, 0.25)]
    c, amax = run(
        device, lambda g, *x: g.matmul_fp8(*x, padding=5.0), a, b, *scales, *(ints(*x, rank=3) for x in limits)
    )
    want, totals = torch.full((2, 20, 24), 5.0), []
    for at, (m, n, k) in enumerate(zip(*limits, strict=True)):
        totals.append(a[at, :m, :k].float() @ b[at, :k, :n].float() * 1.5)
        want[at, :m, :n] = totals[-1] * 0.25
    close([c, amax], [want, max(x.abs().max() for x in totals).view(1, 1, 1)], 2e-3)


@pytest.mark.parametrize(
    ("x", "w", "pre", "post", "stride", "dilation", "flips"),
    [
        ((2, 8, 11, 9), (12, 4, 3, 2), [1, 0], [2, 1], [2, 1], [1, 2], True),
        ((2, 6, 19), (6, 1, 4), [3], [0], [1], [1], False),
        ((1, 8, 5, 6, 4), (8, 8, 2, 3, 1), [0, 1, 0], [0, 1, 0], [1, 2, 1], [1, 1, 1], False),
    ],
)
def test_a_convolution_and_its_gradients(device, x, w, pre, post, stride, dilation, flips):
    x, w = (randn(*shape, dtype=torch.float16, last=True) for shape in (x, w))
    mode = cudnn.convolution_mode["CONVOLUTION" if flips else "CROSS_CORRELATION"]

    def conv(x, w):
        padded = F.pad(x, [side for pair in reversed(list(zip(pre, post, strict=True))) for side in pair])
        w = w.flip(list(range(2, w.ndim))) if flips else w
        return getattr(F, f"conv{x.ndim - 2}d")(padded, w, None, stride, 0, dilation, x.shape[1] // w.shape[1])

    def describe(g, X, W, G):
        options = pre, post, stride, dilation, mode
        return (
            g.conv_fprop(X, W, *options),
            g.conv_dgrad(G, W, *options).set_dim(x.shape),
            g.conv_wgrad(X, G, *options).set_dim(w.shape),
        )

    y = conv(x.double(), w.double())
    grad = randn(*y.shape, dtype=torch.float16, last=True)
    got = run(device, describe, x, w, grad)
    assert all(result.stride(1) == 1 for result in got)
    close(got, [y, *gradients(conv, grad, x, w)])


@pytest.mark.parametrize("mode", cudnn.moe_grouped_matmul_mode)
def test_moe_grouped_matmul(device, mode):
    token, weight = randn(1, 40, 32, dtype=torch.bfloat16), randn(3, 24, 32, dtype=torch.bfloat16).mT
    starts, order = [2, 2, 17, 20, 31, 39], torch.randperm(40)  # two batches
    index, ks = (x.int().view(1, 40, 1) for x in (order // 2, order % 2))
    rows = token[0, index.flatten()] if mode.name == "GATHER" else token[0]
    want = torch.zeros(40, 24, dtype=torch.float64)
    for group, (start, end) in enumerate(zip(starts, [*starts[1:], 40], strict=True)):
        want[start:end] = rows[start:end].double() @ weight[group % 3].double()
    want = want[order.argsort()] if mode.name == "SCATTER" else want
    arrays = token, weight, ints(*starts, rank=3), index, ks
    close(run(device, lambda g, *x: g.moe_grouped_matmul(*x, mode=mode, top_k=2), *arrays), want[None])


@pytest.mark.parametrize("mode", ["GATHER", "SCATTER"])
def test_moe_routing_is_in_the_matmuls_kernel(device, mode):
    graph, places = new_graph(device, T.BFLOAT16), ints(*range(400)).view(1, 400, 1)
    arrays = randn(1, 400, 64, dtype=torch.bfloat16), randn(2, 64, 64, dtype=torch.bfloat16), ints(0, 9, rank=3)
    tensors = [declare(graph, x) for x in (*arrays, places, places)]
    graph.moe_grouped_matmul(*tensors, mode=getattr(cudnn.moe_grouped_matmul_mode, mode), top_k=1).set_output(True)
    graph.build(A)
    large = [kernel for kernel in kernels(graph) if kernel.bytes_moved > arrays[0].nbytes / 2]
    assert len(large) == (2 if mode == "SCATTER" else 1) and "matmul" in large[0]._pattern, large


def test_moe_grouped_matmul_bwd(device):
    token, grad, edges = randn(1, 40, 32, dtype=torch.float16), randn(1, 40, 24, dtype=torch.float16), [3, 3, 20, 40]
    got = run(device, lambda g, *x: g.moe_grouped_matmul_bwd(*x), grad, token, ints(*edges[:3], rank=3))
    assert got.stride() == (32 * 24, 1, 32)
    close(
        got,
        torch.stack([token[0, a:b].double().T @ grad[0, a:b].double() for a, b in itertools.pairwise(edges)]),
    )


def normalised(x, scale, bias, axes, center=True):
    mean = x.mean(axes, keepdim=True) if center else 0
    inverse = ((x - mean).square().mean(axes, keepdim=True) + 0.01).rsqrt()
    return (x - mean) * inverse * scale + bias, *[mean] * center, inverse


#: The input's dim, the scale's, and the axes.
NORMS = {
    "layernorm": ((6, 5, 40), (1, 1, 40), (2,)),
    "adalayernorm": ((3, 7, 48), (3, 1, 48), (2,)),
    "rmsnorm": ((33, 24, 2, 1), (1, 24, 2, 1), (1, 2)),
    "instancenorm": ((3, 16, 7, 5), (1, 16, 1, 1), (2, 3)),
    "batchnorm": ((3, 16, 7, 5), (1, 16, 1, 1), (0, 2, 3)),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_and_its_gradients(device, name):
    shape, own, axes = NORMS[name]
    x, grad, scale, bias = randn(*shape, last=len(shape) == 4) + 3, randn(*shape), randn(*own), randn(*own)
    center = name != "rmsnorm"

    def describe(g, X, G, S, B, eps):
        if name == "batchnorm":
            y, *stats = g.batchnorm(X, S, B, None, None, eps, None)[:3]
        else:
            y, *stats = getattr(g, name)(TRAINING, X, S, B, eps)
        dx, *others = getattr(g, f"{name}_backward")(G, X, S, *stats, *[True] * (not center))
        return y, *stats, dx, *(item.set_dim(own) for item in others)

    got = run(device, describe, x, grad, scale, bias, Host(0.01))
    assert got[0].stride() == x.stride()
    pulled = gradients(lambda *x: normalised(*x, axes, center)[0], grad, x, scale, bias)
    close(got, [*normalised(x.double(), scale, bias, axes, center), *pulled])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pointwise_nodes_fuse_into_a_layernorm(device, dtype):
    x, mask, w, b = (randn(n, 1600, 1, 1, dtype=dtype, last=True) for n in (24, 24, 1, 1))

    def describe(g, X, M, W, B, eps):
        y, *stats = g.layernorm(TRAINING, g.mul(X, M), W, B, eps)
        return g.relu(y).set_data_type(dtype), *stats

    y, *stats = normalised(x.double() * mask, w, b, (1, 2, 3))
    close(run(device, describe, x, mask, w, b, Host(0.01), launches=1), [y.relu(), *stats])


@pytest.mark.parametrize("columns", [48, 13])
@pytest.mark.parametrize("in_bits", [True, False])
def test_a_norm_s_mask_has_bits_or_bytes_as_its_array_has(device, columns, in_bits):
    x, w, given = randn(5, columns), randn(1, columns), torch.rand(5, columns) < 0.5

    def held(mask):
        return torch.from_numpy(np.packbits(mask.numpy(), bitorder="little")) if in_bits else mask

    def describe(g, X, W, given, eps):
        y, _ = g.rmsnorm(INFERENCE, g.mul(X, given), W, None, eps)
        return g.cmp_gt(y, X).set_data_type(T.BOOLEAN)

    mask = Raw(held(given), {"dim": x.shape, "stride": x.stride(), "data_type": T.BOOLEAN})
    got = run(device, describe, x, w, mask, Host(0.01), into={0: held(torch.ones_like(given))})
    assert torch.equal(got, held(normalised(x * given, w, 0, 1, False)[0] > x))


def test_a_batch_norm_whole_and_in_pieces(device):
    x, grad = randn(4, 8, 5, 3, last=True) + 1, randn(4, 8, 5, 3, last=True)
    scale, bias, mean, variance = (torch.rand(1, 8, 1, 1) + 0.5 for _ in range(4))

    def describe(g, X, G, S, B, M, V, eps, momentum, count):
        whole = g.batchnorm(X, S, B, M, V, eps, momentum)
        slope, shift, *pieces = g.bn_finalize(*(sums := g.genstats(X)), S, B, eps, count, M, V, momentum)
        dscale, dbias, of_g, of_x, level = g.dbn_weight(G, X, *pieces[:2], S)
        dx = g.add(g.add(g.mul(G, of_g), g.mul(X, of_x)), level)
        again = g.batchnorm_inference(X, *whole[1:3], S, B)
        return *whole, g.add(g.mul(X, slope), shift), *pieces, again, *sums, dx, dscale, dbias

    running = [item.double().flatten() for item in (mean, variance)]
    y = F.batch_norm(x.double(), *running, scale.double().flatten(), bias.double().flatten(), True, 0.25, 0.01)
    whole = [y, *normalised(x.double(), 1, 0, (0, 2, 3))[1:], *(item.view(mean.shape) for item in running)]
    sums = [terms.sum((0, 2, 3), keepdim=True) for terms in (x.double(), x.double() ** 2)]
    pulled = gradients(lambda *x: normalised(*x, (0, 2, 3))[0], grad, x, scale, bias)
    got = run(device, describe, x, grad, scale, bias, mean, variance, Host(0.01), Host(0.25), Host(60, torch.int64))
    close(got, [*whole, *whole, y, *sums, *pulled])


def test_every_reduction(device):
    x = randn(3, 5, 4, 6) * (torch.rand(3, 5, 4, 6) < 0.9)
    rows = x.double().permute(0, 2, 1, 3).flatten(2)
    wanted = {
        "ADD": rows.sum(2), "MUL": rows.prod(2), "MIN": rows.amin(2), "MAX": rows.amax(2), "AMAX": rows.abs().amax(2),
        "AVG": rows.mean(2), "NORM1": rows.norm(1, 2), "NORM2": rows.norm(2, 2),
        "MUL_NO_ZEROS": rows.where(rows != 0, 1).prod(2),
    }  # fmt: skip
    got = run(
        device, lambda g, x: [g.reduction(x, cudnn.reduction_mode[name]).set_dim([3, 1, 4, 1]) for name in wanted], x
    )
    close(got, [want.view(3, 1, 4, 1) for want in wanted.values()])


def test_views_and_joins(device):
    x, y = randn(2, 6, 4, 5, last=True), randn(2, 3, 4, 5)

    def describe(g, x, y):
        return (
            g.slice(x, [slice(1, None), slice(None, None, 2), slice(-3, 9)]),
            g.transpose(x, [2, 0, 3, 1]),
            g.reshape(x, reshape_mode=cudnn.reshape_mode.LOGICAL).set_dim([4, 3, 20]),
            g.reshape(x).set_dim([8, 30]).set_stride([30, 1]),
            g.reshape(y).set_dim([2, 3, 20]),
            g.concatenate([x, y, g.neg(y)], 1, 0),
        )

    got = run(device, describe, x, y)
    wanted = x[1:, ::2, -3:], x.permute(2, 0, 3, 1), x.reshape(4, 3, 20), x.as_strided((8, 30), (30, 1))
    close(got, [*wanted, y.as_strided((2, 3, 20), (60, 1, 3)), torch.cat([x, y, -y], 1)])
    assert [got[at].stride() for at in (0, 1)] == [wanted[at].stride() for at in (0, 1)] and got[5].stride(1) == 1


@pytest.mark.parametrize("size", [0, 8])
def test_rope_and_its_gradient(device, size):
    x, grad, half = randn(2, 9, 3, 16).transpose(1, 2), randn(2, 3, 9, 16), (size or 16) // 2
    angles = torch.randn(11, 1, 1, half) * 5

    def turned(x):
        start = 16 - 2 * half
        pairs = torch.complex(x[..., start : start + half], x[..., start + half :]) * torch.exp(
            1j * angles[:9, 0, 0].double()
        )
        return torch.cat([x[..., :start], pairs.real, pairs.imag], 3) * 0.5

    got = run(
        device,
        lambda g, x, dy, f: (g.rope(x, f, 0.5, size), g.rope_backward(dy, f, 0.5, size)),
        x,
        grad,
        angles.repeat(1, 1, 1, 2),
    )
    close(got, [turned(x.double()), *gradients(turned, grad, x)])


def nibbles(codes):
    codes = torch.from_numpy(codes.view(np.uint8) & 15)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def test_mxfp8_there_and_back_in_tiles(device):
    x = randn(2, 130, 160) * torch.logspace(-20, 20, 130)[:, None]
    x[0, 0, :32] = 0
    blocks = x.double().view(2, 130, 5, 32)
    exponent = (blocks.abs().amax(3) / 448).log2().ceil().clamp(min=-127)
    values, tiles = (blocks / 2 ** exponent[..., None]).to(E4M3), swizzled((exponent + 127).to(torch.uint8))
    tiled = cudnn.tensor_reordering.F8_128x4

    def there(g, x):
        y, scale = g.block_scale_quantize(x, 32)
        return y.set_data_type(T.FP8_E4M3), scale.set_data_type(T.FP8_E8M0).set_reordering_type(tiled)

    y, scale = run(device, there, x, into={1: poison(tiles.numel(), torch.uint8)})
    assert torch.equal(y.float(), values.flatten(2).float()) and torch.equal(scale, tiles.flatten())
    declared = {"dim": [2, 8, 256], "stride": [2048, 1, 8], "data_type": T.FP8_E8M0, "reordering_type": tiled}
    got = run(device, lambda g, y, s: g.identity(g.block_scale_dequantize(y, s, [32, 1])), y.mT, Raw(tiles, declared))
    assert torch.equal(got.mT.double(), (values.double() * 2 ** exponent[..., None]).flatten(2))


def test_nvfp4_there_and_into_a_matmul(device):
    x, w = randn(1, 24, 64) * 5, randn(1, 64, 16)
    grid = torch.arange(127, dtype=torch.uint8).view(E4M3).float()
    scale = grid[torch.searchsorted(grid, x.view(1, 24, 4, 16).abs().amax(3) / 6)]
    values = (x / scale.repeat_interleave(16, 2)).numpy().astype(ml_dtypes.float4_e2m1fn)

    def describe(g, x, w):
        y, scale = g.block_scale_quantize(x, 16, axis=2)
        y.set_data_type(T.FP4_E2M1), scale.set_data_type(T.FP8_E4M3)
        return y, scale, g.matmul(g.block_scale_dequantize(y, scale, [16]), w)

    y, found, product = run(device, describe, x, w, into={0: poison(24 * 32, torch.uint8)})
    assert torch.equal(y, nibbles(values).flatten()) and torch.equal(found.float(), scale)
    close(product, torch.from_numpy(values.astype(np.float64)) * scale.repeat_interleave(16, 2) @ w.double())


def test_every_code_of_four_bits_and_a_transposed_quantisation(device):
    codes, x = np.arange(16, dtype=np.uint8), randn(1, 8, 6)
    inputs = [Raw(nibbles(codes), {"dim": [16], "stride": [1], "data_type": kind}) for kind in (T.FP4_E2M1, T.INT4)]
    steps = torch.arange(-40, 40) / 4

    def describe(g, fp4, int4, steps, x):
        y, scale = g.block_scale_quantize(x, 4, axis=1, transpose=True)
        rounded = (g.identity(steps).set_data_type(kind) for kind in (T.FP4_E2M1, T.INT4))
        return g.identity(fp4), g.identity(int4), *map(g.identity, rounded), y.set_data_type(T.INT8), scale

    got = run(device, describe, *inputs, steps, x)
    exact = [
        codes.view(ml_dtypes.float4_e2m1fn),
        codes.view(ml_dtypes.int4),
        steps.numpy().astype(ml_dtypes.float4_e2m1fn),
    ]
    scale = x.view(1, 2, 4, 6).abs().amax(2) / 127
    wanted = steps.round().clamp(-8, 7), (x / scale.repeat_interleave(4, 1)).round(), scale
    close(got, [*(torch.from_numpy(values.astype(np.float32)) for values in exact), *wanted])
    assert got[4].stride(1) == got[5].stride(1) == 1


def test_random_numbers(device):
    kinds, dim = cudnn.rng_distribution, [50, 201]

    def describe(g, seed, offset):
        return (
            g.rng(seed, offset, kinds.UNIFORM, dim=dim),
            g.rng(seed, offset, kinds.NORMAL).set_dim(dim),
            g.rng(seed, offset, kinds.BERNOULLI, 0.3, dim, [1, 50]),
            g.rng(5, 7, dim=dim),
            g.rng(5, 8, dim=dim),
            g.rng(5, 7, dim=dim).set_data_type(T.BFLOAT16),
        )

    uniform, normal, coins, same, other, narrow = run(
        device, describe, ints(5, dtype=torch.int64), Host(7, torch.int64)
    )
    for sample, name in ((uniform, "uniform"), (normal, "norm"), (other, "uniform")):
        assert scipy.stats.kstest(sample.flatten(), name).pvalue > 1e-3
    assert set(coins.unique().tolist()) == {0, 1} and abs(coins.mean() - 0.3) < 0.02 and coins.stride() == (1, 50)
    assert (
        torch.equal(uniform, same)
        and abs(np.corrcoef(same.flatten(), other.flatten())[0, 1]) < 0.04
        and narrow.max() < 1
    )


@pytest.mark.parametrize("window", [[3, 2], [5, 4]])
def test_pooling(device, window):
    x, modes, paddings = randn(2, 8, 11, 9, last=True), cudnn.resample_mode, cudnn.padding_mode
    geometry = window, [2, 1], [1, 1], [1, 1]

    def describe(g, x):
        peak, index = g.resample(x, modes.MAXPOOL, *geometry, generate_index=True)
        others = [
            (modes.MAXPOOL, paddings.ZERO_PAD),
            (modes.AVGPOOL_INCLUDE_PADDING, None),
            (modes.AVGPOOL_EXCLUDE_PADDING, None),
            (modes.AVGPOOL_INCLUDE_PADDING, paddings.EDGE_VAL_PAD),
        ]
        return (
            peak,
            index.set_data_type(T.INT8),
            *(g.resample(x, mode, *geometry, padding)[0] for mode, padding in others),
        )

    peak, index = F.pad(x, [1] * 4, value=-math.inf).unfold(2, window[0], 2).unfold(3, window[1], 1).flatten(4).max(4)
    averages = [F.avg_pool2d(x, *geometry[:3], count_include_pad=counts) for counts in (True, False)]
    edged = F.avg_pool2d(F.pad(x, [1] * 4, "replicate"), *geometry[:2])
    close(run(device, describe, x), [peak, index, F.max_pool2d(F.pad(x, [1] * 4), *geometry[:2]), *averages, edged])


def test_interpolation(device):
    x, ramp, modes, half = randn(2, 3, 5, 7), torch.arange(16.0).view(1, 1, 4, 4), cudnn.resample_mode, Fraction(1, 2)
    as_cudnn, as_torch = ([2, 2], [half] * 2, [half] * 2, [1, 1]), ([half] * 2, [half] * 2)

    def describe(g, x, ramp):
        cases = (x, modes.BILINEAR, *as_torch), (x, modes.NEAREST, *as_torch), (ramp, modes.BILINEAR, *as_cudnn)
        return [g.resample(*case)[0] for case in cases]

    linear, nearest, measured = run(device, describe, x, ramp)
    close([linear, nearest], [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("bilinear", "nearest")])
    assert measured[0, 0, :2].flatten().tolist() == [
        0,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        3,
        2,
        2.5,
        3,
        3.5,
        4,
        4.5,
        5,
        5,
    ]  # cuDNN's


def test_an_attention_that_is_written_out(device):
    q, pools, sink = randn(2, 3, 5, 8), [randn(7, 3, 4, 8) for _ in "kv"], randn(1, 3, 1, 1)
    table, lengths = torch.tensor([[6, 2, 0], [4, -1, 99]], dtype=torch.int32).view(2, 1, 3, 1), (10, 3)

    def describe(g, q, k, v, table, of_q, of_kv, sink):
        keys = g.paged_cache_load(k, of_kv, table).set_dim([2, 3, 8, 10])
        values = g.paged_cache_load(v, of_kv, table).set_dim([2, 3, 10, 8])
        s = g.diagonal_band_mask(
            g.matmul(q, keys), -math.inf, of_q, of_kv, comparison_mode=cudnn.comparison_mode.CMP_GE
        )
        s = g.diagonal_band_mask(s, -math.inf, of_q, of_kv, left_bound=4)
        weights, *rows = g.softmax(s, sink)
        return keys, g.matmul(weights, values), *rows, *g.softmax(s)[:2]

    kv, i, j = ints(*lengths), torch.arange(5)[:, None], torch.arange(10)
    k, v = (
        pool[table.flatten(1).clamp(0, 6)].transpose(1, 2).flatten(2, 3)[:, :, :10] * (j[:, None] < kv)
        for pool in pools
    )
    s = (q.double() @ k.mT.double()).masked_fill((j > i + kv - 5) | (j <= i + kv - 9), -math.inf)
    joined = torch.cat([s, sink.expand(2, 3, 5, 1)], 3)
    peak = joined.amax(3, keepdim=True)
    rows = joined.logsumexp(3, keepdim=True), peak, (joined - peak).exp().sum(3, keepdim=True)
    wanted = (
        k.mT,
        joined.softmax(3)[..., :10] @ v.double(),
        *rows,
        s.softmax(3).nan_to_num(),
        s.logsumexp(3, keepdim=True),
    )
    close(run(device, describe, q, *pools, table, ints(5, 5), kv, sink), wanted)


def test_max_min_and_binary_select_treat_nan_and_fractions_as_cudnn_does(device):
    values = torch.tensor([math.nan, -math.inf, -1.5, -0.5, 0, 0.5, 1, math.inf])
    a, b = (x.contiguous() for x in torch.meshgrid(values, values, indexing="ij"))
    got = run(device, lambda g, a, b: [g.max(a, b), g.min(a, b), g.binary_select(a, g.neg(a), b)], a, b)
    close(got, [a.fmax(b), a.fmin(b), a.where(b.nan_to_num(0).trunc() != 0, -a)])
