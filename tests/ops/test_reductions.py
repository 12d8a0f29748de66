import itertools

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F

import fusewright as fw
from tests.support import assert_close, assert_same, bfloat16, check, e4m3, integers, name_of, normal, plan, run

#: Around warp edges, vector tails, and each change of schedule.
ROW_LENGTHS = [1, 2, 5, 31, 32, 33, 128, 200, 1000, 1600, 4097, 8192, 20000, 40000, 70001]


def as_torch(x):
    return torch.tensor(x.astype(np.float64))


@pytest.mark.parametrize("axis", [None, 0, 1, -1, (0, 1), (0, 2), (1, 2), ()], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.shared
@pytest.mark.sampled(3)
def test_integer_reductions_over_any_axes(device, axis, transposed):
    x = integers(37, 6, 70, dtype=np.int16)
    x = x.transpose(2, 0, 1) if transposed else x
    names = ["sum", "prod", "max", "min", "all", "any", "count_nonzero"]
    got = run(device, lambda v: [getattr(fw, name)(v, axis=axis, keepdims=transposed) for name in names], x)
    for name, result in zip(names, got, strict=True):
        assert_same(result, getattr(np, name)(x, axis=axis, keepdims=transposed), note=name)


@pytest.mark.parametrize(
    "shape", [(3_000_001,), (3, 400_000), (70_001, 24), (600, 3), (40, 2), (5, 513, 40), (40, 700, 3)], ids=str
)
@pytest.mark.shared
@pytest.mark.sampled(2)
def test_long_reductions(device, shape):
    x, axis = integers(*shape, dtype=np.int32), int(np.argmax(shape))
    total, greatest, place = run(device, lambda v: (v.sum(axis), v.max(axis), v.argmin(axis)), x)
    assert_same(total, x.sum(axis))
    assert_same(greatest, x.max(axis))
    assert_same(place, x.argmin(axis))


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float32, np.float64], ids=name_of)
@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.shared
@pytest.mark.sampled(3)
def test_statistics_far_from_zero(device, dtype, axis):
    x = normal(900, 333, dtype=dtype, mean=100, scale=3)
    wide, ulps = x.astype(np.float64).astype(np.longdouble), 1 if x.itemsize == 2 else 8
    got = run(device, lambda v: (v.mean(axis), v.var(axis), fw.std(v, axis=axis, correction=1)), x)
    for result, want in zip(got, (wide.mean(axis), wide.var(axis), wide.std(axis, ddof=1)), strict=True):
        assert result.dtype == dtype
        assert_close(result, np.asarray(want, np.float64), ulps)


@pytest.mark.parametrize("columns", [2, 4])
def test_column_sums_of_a_fixed_shape_that_is_one_vector_wide(device, columns):
    x = integers(40 * columns, dtype=np.float32)
    assert_same(run(device, lambda v: v.reshape(-1, columns).sum(0), x), x.reshape(-1, columns).sum(0))


def test_a_long_sum_of_equal_values_does_not_drift(device):
    x = np.broadcast_to(np.float32(0.1), (50_000_000,))  # one running float32 total would stall at 2**21
    assert_close(run(device, fw.sum, x), np.array(float(x[0]) * x.size), ulps=32)


@pytest.mark.parametrize("shape", [(9, 2, 30000), (9, 20000, 3), (9, 1500, 40)], ids=str)
def test_nor_does_a_sum_over_axes_with_gaps(device, shape):
    x = np.full((*shape[:2], shape[2] + 1), 0.1, np.float32)[..., 1:]
    assert_close(run(device, lambda v: v.sum((1, 2)), x), x.astype(np.float64).sum((1, 2)), ulps=32)


def test_nan_and_ties(device):
    x = integers(50, 300, dtype=np.float32, low=1)
    x[::3, 77], x[::6, 5], x[1], x[2] = np.nan, np.nan, -np.inf, np.inf
    for axis in (0, 1, None):
        got = run(device, lambda v, axis=axis: [f(v, axis=axis) for f in (fw.max, fw.min, fw.argmax, fw.argmin)], x)
        for result, oracle in zip(got, (np.max, np.min, np.argmax, np.argmin), strict=True):
            assert_same(result, oracle(x, axis=axis))


def test_empty_and_single_axes(device):
    got = run(
        device,
        lambda v: (v.sum(0), v.prod(0), v.all(0), v.any(0), v.sum(1), v.mean(0), fw.softmax(v, 0)),
        np.ones((0, 3)),
    )
    wanted = (
        np.zeros(3),
        np.ones(3),
        np.ones(3, bool),
        np.zeros(3, bool),
        np.ones(0),
        np.full(3, np.nan),
        np.ones((0, 3)),
    )
    for result, want in zip(got, wanted, strict=True):
        assert_same(result, want)
    x = normal(4, 1, 5)
    expanded, variance = run(device, lambda v: (fw.broadcast_to(v, (4, 7, 5)).sum(1), v.var((1, 2))), x)
    assert_close(expanded, 7 * x[:, 0].astype(np.float64), 4)
    assert_close(variance, x.astype(np.float64).var((1, 2)), 4)
    assert_same(run(device, fw.sum, np.array(2.5)), np.array(2.5))
    with pytest.raises(fw.ShapeError, match="no maximum"):
        fw.max(np.ones((0, 3)), axis=0)


@pytest.mark.parametrize(
    ("columns", "dtype"),
    [*zip(ROW_LENGTHS, itertools.cycle([np.float32, bfloat16, np.float64])), (1600, bfloat16), (1024, np.float16)],
)
@pytest.mark.shared
@pytest.mark.sampled(3)
def test_masked_layer_norm(device, columns, dtype):
    x, w, b = (
        normal(11, columns, dtype=dtype, mean=2),
        normal(columns, dtype=dtype, seed=1),
        normal(columns, dtype=dtype, seed=2),
    )
    mask = (normal(11, columns, seed=3) < 1).astype(dtype) * dtype(1.1)
    got = run(device, lambda x, mask, w, b: fw.layer_norm(x * mask, w, b, eps=1e-3), x, mask, w, b)
    want = F.layer_norm(as_torch(x * mask), (columns,), as_torch(w), as_torch(b), 1e-3).numpy()
    assert got.dtype == dtype
    assert_close(got, want, 0.51 if x.itemsize == 2 else 8, floor=1 if x.itemsize == 2 else 8)


@pytest.mark.parametrize("columns", ROW_LENGTHS)
@pytest.mark.shared
@pytest.mark.sampled(3)
def test_softmax_survives_large_logits(device, columns, thorough):
    rows = 300 if columns == 40000 and (thorough or device != "emulator") else 5
    x = normal(rows, columns, mean=100, scale=3)  # exp overflows float32 near 89
    x[1, 1:] = -np.inf
    soft, logarithm = run(device, lambda v: (fw.softmax(v), fw.log_softmax(v)), x)
    assert_close(soft, scipy.special.softmax(x.astype(np.float64), -1), 16)
    assert_close(logarithm, scipy.special.log_softmax(x.astype(np.float64), -1), 8, floor=1)


@pytest.mark.parametrize("axis", [0, 1, (0, 2)], ids=str)
def test_softmax_over_other_axes(device, axis):
    x = normal(20, 33, 64, dtype=bfloat16)
    assert_close(
        run(device, lambda v: fw.softmax(v, axis=axis), x), scipy.special.softmax(x.astype(np.float64), axis), 0.51
    )


def test_norms_over_several_axes_and_without_parameters(device):
    x, w, b = normal(3, 5, 6, 16, dtype=bfloat16), normal(6, 16), normal(6, 16, seed=1)
    got = run(
        device,
        lambda x, w, b: (fw.layer_norm(x, w, b), fw.layer_norm(x), fw.layer_norm(x, None, b), fw.rms_norm(x, w)),
        x,
        w,
        b,
    )
    x, w, b = map(as_torch, (x, w, b))
    wanted = (
        F.layer_norm(x, (6, 16), w, b),
        F.layer_norm(x, (16,)),
        F.layer_norm(x, (6, 16), None, b),
        F.rms_norm(x, (6, 16), w, 1e-6),
    )
    for result, want in zip(got, wanted, strict=True):
        assert result.dtype == bfloat16
        assert_close(result, want.numpy(), 0.51, floor=0.1)


def test_norm_with_float8_quantisation_is_one_kernel(device):
    def quantise(x, w):
        y = fw.rms_norm(x.astype(fw.float32), w)
        scale = fw.max(abs(y), axis=-1, keepdims=True) / 448
        return (y / scale).astype(fw.float8_e4m3fn), scale

    x, w = normal(9, 768, dtype=bfloat16), normal(768, dtype=bfloat16)
    packed, scale = run(device, quantise, x, w)
    y = F.rms_norm(as_torch(x), (768,), as_torch(w), 1e-6).numpy()
    assert packed.dtype == e4m3 and len(plan(device, quantise, x, w).kernels) == 1
    assert_close(scale, np.abs(y).max(-1, keepdims=True) / 448, 4)
    assert_close(packed, y / scale, 0.51)


@pytest.mark.parametrize("dtype", [bfloat16, np.float32, np.float64], ids=name_of)
def test_activations_match_torch(device, dtype):
    x = np.concatenate([normal(999, scale=3), [0, 30, -30, 200, -200, np.nan]]).astype(dtype)
    names = ["relu", "leaky_relu", "elu", "sigmoid", "silu", "mish", "gelu"]
    got = run(
        device, lambda v: [*(getattr(fw, name)(v) for name in names), fw.gelu(v, approximate="tanh"), fw.softplus(v)], x
    )
    wanted = [
        *(getattr(F, name)(as_torch(x)) for name in names),
        F.gelu(as_torch(x), approximate="tanh"),
        F.softplus(as_torch(x), threshold=500),
    ]
    ulps, floor = (0.51, 0.01) if dtype is bfloat16 else (4, 1)
    for position, (result, want) in enumerate(zip(got, wanted, strict=True)):
        assert_close(result, want.numpy(), ulps, floor, note=position)


@pytest.mark.sampled(2)
def test_results_repeat_bit_for_bit(device):
    x, function = normal(700, 5000), fw.jit(lambda v: (v.sum(), v.sum(0), fw.softmax(v)))
    for first, second in zip(run(device, function, x), run(device, function, x), strict=True):
        assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: fw.sum(x, axis=2), fw.ShapeError, "axis 2 is out of range"),
        (lambda x: fw.sum(x, axis=(0, -2)), fw.ShapeError, "twice"),
        (lambda x: fw.softmax(x.astype(fw.int32)), fw.DTypeError, "softmax takes floats"),
        (lambda x: fw.layer_norm(x, x[:, 0]), fw.ShapeError, "last axes"),
        (lambda x: fw.gelu(x, approximate="fast"), fw.ArgumentError, "'none' or 'tanh'"),
    ],
)
def test_refusals(function, error, words):
    with pytest.raises(error, match=words):
        fw.jit(function)(normal(3, 4))


@pytest.mark.parametrize("dtype", [bfloat16, np.float32, np.float64], ids=name_of)
@pytest.mark.parametrize(("shape", "axis"), [((7, 1000), 1), ((600, 33), 0), ((3, 30_000), None), ((5, 1), 1)])
@pytest.mark.shared
@pytest.mark.sampled(3)
def test_var_mean_is_accurate_far_from_zero(device, dtype, shape, axis):
    x = normal(*shape, dtype=dtype, mean=50)
    variance, mean = run(device, lambda v: fw.var_mean(v, axis), x)
    wide = x.astype(np.float64).astype(np.longdouble)
    assert_close(mean, np.asarray(wide.mean(axis), np.float64), ulps=1 if dtype is bfloat16 else 8)
    assert_close(variance, np.asarray(wide.var(axis), np.float64), ulps=1 if dtype is bfloat16 else 200)
    check(device, lambda v: fw.var_mean(fw.tanh(v - 50), axis), x)


def test_var_mean_keeps_what_is_not_finite(device):
    x = normal(6, 70)
    x[0, 3], x[1, 69], x[2, :2], x[3, 40], x[4] = np.inf, -np.inf, (np.inf, -np.inf), np.nan, 3e38
    variance, mean = run(device, lambda v: fw.var_mean(v, 1), x)
    assert_same(mean[:5], np.float32([np.inf, -np.inf, np.nan, np.nan, 3e38]))
    assert_same(variance[:5], np.float32([np.nan] * 4 + [0]))
    check(device, lambda v: fw.var_mean(v, 1), x)
