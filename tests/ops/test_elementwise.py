import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import scipy.special
import torch

import fusewright as fw
from tests.support import FLOATS, INTEGERS, assert_close, assert_same, bfloat16, e4m3, e5m2, name_of, normal, run

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, 0.1, 1e-3, 1e-42, 88.5, -103, 1e30, np.inf, -np.inf, np.nan]
EXACT_UNARY = "abs ceil floor isfinite isinf isnan logical_not negative positive round sign square trunc real conj"
COMPARISONS = "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor"
LIBRARY = "acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10 sin sinh tan tanh"


def floats(dtype):
    return np.concatenate([SPECIAL, normal(40, scale=4)]).astype(dtype)


def whole_numbers(dtype):
    info = np.iinfo(dtype)
    edges = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, info.max, info.max - 1, info.min, info.min + 1]
    edges += [-1, -2, -7] if info.min else []
    return np.concatenate([np.array(edges, dtype), np.random.default_rng(0).integers(info.min, info.max, 20, dtype)])


def apply_all(device, names, *args):
    return run(device, lambda *xs: {name: getattr(fw, name)(*xs) for name in names.split()}, *args)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64], ids=name_of)
@pytest.mark.shared
def test_exact_float_ops_match_numpy_to_the_bit(device, dtype):
    x = floats(dtype)
    wide = x if x.itemsize > 2 else x.astype(np.float32)
    unary = f"{EXACT_UNARY} sqrt reciprocal"
    binary = f"{COMPARISONS} add subtract multiply divide remainder floor_divide fmod"
    for names, args, wide_args in ((unary, [x], [wide]), (binary, [x[:, None], x], [wide[:, None], wide])):
        for name, got in apply_all(device, names, *args).items():
            want = getattr(np, name)(*wide_args)
            assert_same(got, want if want.dtype == bool else want.astype(dtype), note=name)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64], ids=name_of)
@pytest.mark.sampled(2)
def test_ops_on_signs_and_neighbours(device, dtype):
    x = floats(dtype)
    signed = x[~np.isnan(x)]
    got = apply_all(device, "maximum minimum nextafter", x[:, None], x)
    for name, result in got.items():
        assert_same(result, getattr(np, name)(x[:, None], x), signed_zeros=False, note=name)
    assert np.signbit(got["maximum"][:2, :2]).tolist() == [[False, False], [False, True]]
    assert np.signbit(got["minimum"][:2, :2]).tolist() == [[False, True], [True, True]]
    copied, bits = run(device, lambda a, b: (fw.copysign(a, b), fw.signbit(b)), x[:, None], signed)
    assert_same(copied, np.copysign(x[:, None], signed))
    assert_same(bits, np.signbit(signed))


@pytest.mark.parametrize("dtype", [bfloat16, np.float32, np.float64], ids=name_of)
def test_library_functions_stay_within_their_documented_error(device, dtype):
    x = np.concatenate([floats(dtype), normal(3000, dtype=dtype), normal(3000, dtype=dtype, scale=40)])
    wide, ulps = x.astype(np.float64), 1 if dtype is bfloat16 else 4
    oracles = {name: getattr(np, name) for name in LIBRARY.split()}
    oracles |= {"erf": scipy.special.erf, "rsqrt": lambda v: 1 / np.sqrt(v)}
    for name, got in apply_all(device, " ".join(oracles), x).items():
        assert_close(got, oracles[name](wide), ulps, note=name)
    x, wide = x[:200], wide[:200]
    oracles = {"atan2": np.atan2, "hypot": np.hypot, "pow": np.float_power, "logaddexp": np.logaddexp}
    for name, got in apply_all(device, " ".join(oracles), x[:, None], x).items():
        assert_close(got, oracles[name](wide[:, None], wide), ulps, floor=name == "logaddexp", note=name)


def test_float32_functions_over_the_whole_range(device):
    x = np.arange(0, 2**32, 1021, dtype=np.uint64).astype(np.uint32).view(np.float32)
    oracles = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": scipy.special.erf}
    for name, got in apply_all(device, " ".join(oracles), x).items():
        assert_close(got, oracles[name](x.astype(np.float64)), 2, note=name)


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
@pytest.mark.shared
@pytest.mark.sampled(3)
def test_integer_ops_wrap_as_numpy_does(device, dtype):
    x = whole_numbers(dtype)
    bitwise = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
    cases = {
        f"{EXACT_UNARY} bitwise_invert": [x],
        f"{COMPARISONS} {bitwise} add subtract multiply maximum minimum": [x[:, None], x],
        "floor_divide remainder fmod": [x[:, None], x[x != 0]],
        "pow": [x[:, None], x[x >= 0]],
    }
    for names, args in cases.items():
        for name, got in apply_all(device, names, *args).items():
            assert_same(got, getattr(np, name)(*args), note=name)


def test_integer_to_a_negative_power_matches_torch(device):
    base, exponent = np.arange(-3, 4)[:, None], np.arange(-3, 0)
    assert_same(run(device, fw.pow, base, exponent), torch.pow(torch.tensor(base), torch.tensor(exponent)).numpy())


def test_bool_ops_treat_any_nonzero_byte_as_true(device):
    x = np.array([0, 1, 2, 255] * 8, np.uint8).view(bool)
    clean = x.view(np.uint8) != 0
    names = f"{COMPARISONS} add multiply maximum bitwise_and bitwise_or bitwise_xor"
    for name, got in apply_all(device, names, x[:, None], x).items():
        assert_same(got.view(np.uint8), getattr(np, name)(clean[:, None], clean).view(np.uint8), note=name)
    assert_same(run(device, lambda v: ~v, x), ~clean)


@pytest.mark.parametrize("dtype", [e4m3, e5m2, np.float16, bfloat16], ids=name_of)
def test_narrow_floats_convert_exactly_and_round_to_even(device, dtype):
    size = np.dtype(dtype).itemsize
    every = np.arange(256**size).astype(f"u{size}").view(dtype)
    assert_same(run(device, lambda x: fw.astype(x, fw.float32), every), every.astype(np.float32))
    steps = np.unique(every.astype(np.float64))
    ties = ((steps[1:] + steps[:-1]) / 2).astype(np.float32)
    x = np.concatenate(
        [
            every.astype(np.float32),
            ties,
            np.nextafter(ties, np.inf),
            np.nextafter(ties, -np.inf),
            np.float32([65519, 65520, 3.4e38, -1e9, 1e-45]),
        ]
    )
    greatest = float(ml_dtypes.finfo(dtype).max) if size == 1 else np.inf  # only float8 saturates
    want = np.clip(x, -greatest, greatest).astype(dtype)
    stored, fused = run(device, lambda v: (v.astype(dtype), v.astype(dtype).astype(fw.float32)), x)
    assert_same(stored, want)
    assert_same(fused, want.astype(np.float32))


@pytest.mark.parametrize("source", [bool, *INTEGERS, *FLOATS], ids=name_of)
@pytest.mark.shared
@pytest.mark.sampled(3)
def test_every_cast(device, source):
    x, targets = np.array([0, 1, 2, 5.5, 24, 112] * 6).astype(source), [bool, *INTEGERS, *FLOATS]
    for got, target in zip(run(device, lambda v: [fw.astype(v, t) for t in targets], x), targets, strict=True):
        assert_same(got, x.astype(np.float64).astype(target), note=name_of(target))


@pytest.mark.parametrize("source", [np.float32, np.float64], ids=name_of)
def test_floats_saturate_into_integers(device, source):
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 300.7, -300.7, -0.9, 2**31, 2**63, -(2**63), 2**64], source)
    for got, target in zip(run(device, lambda v: [fw.astype(v, t) for t in INTEGERS], x), INTEGERS, strict=True):
        info = np.iinfo(target)
        assert got.tolist() == [0 if math.isnan(v) else int(min(max(v, info.min), info.max)) for v in x.tolist()]


def test_each_op_rounds_as_the_unfused_one_does(device):
    a, b, c = (normal(4099, seed=seed) for seed in range(3))
    assert_same(run(device, lambda a, b, c: a * b + c, a, b, c), a * b + c)  # no contraction to an fma
    a, b, c = (x.astype(bfloat16) for x in (a, b, c))
    assert_same(run(device, lambda a, b, c: (a * b + c) * a - b, a, b, c), (a * b + c) * a - b)
    assert_same(run(device, lambda x: (x + 0.0) * 1.0, np.float32([-0.0])), np.float32([0.0]))
    assert_same(run(device, lambda x: x * 0.0, np.float32([np.inf, -1.0])), np.float32([np.nan, -0.0]))


def test_fma_rounds_once(device):
    a, b = normal(999), normal(999, seed=1)
    product = a.astype(np.float64) * b  # exact, and so is its distance from the float32 product
    assert_same(run(device, fw.fma, a, b, -(a * b)), (product - a * b).astype(np.float32))


def test_python_numbers_act_as_in_torch(device):
    x = normal(500, dtype=bfloat16)
    x[0] = 0.1
    tensor = torch.tensor(x.astype(np.float32)).bfloat16()
    for function in (lambda v, s: v * s, lambda v, s: v == s, lambda v, s: v**2 * 3):
        assert_same(run(device, function, x, 0.1).astype(np.float32), function(tensor, 0.1).float().numpy())


def test_promotion_matches_torch():
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    for a, b in itertools.product(names, names):
        assert f"torch.{fw.result_type(a, b)}" == str(torch.promote_types(getattr(torch, a), getattr(torch, b)))
    for name, other in itertools.product(names, (True, 2, 2.5)):
        x = torch.ones(2, dtype=getattr(torch, name))
        assert f"torch.{fw.result_type(x, other)}" == str(torch.result_type(x, other))
    assert fw.result_type(torch.ones(2).bfloat16(), torch.ones(())) is fw.bfloat16
    assert fw.result_type(np.ones(2, np.float32), np.ones(())) is fw.float64  # the standard decides this one
    assert fw.result_type(fw.uint32, fw.int8) is fw.int64


def test_numpy_s_integers_give_float64_in_float_ops(device):
    x = np.arange(1, 9, dtype=np.int32)
    quotient, root, clipped = run(device, lambda v: (v / 3, fw.sqrt(v), fw.clip(v, 2, 5)), x)
    assert_same(quotient, x / 3)
    assert_same(root, np.sqrt(x))
    assert_same(clipped, np.clip(x, 2, 5))


@pytest.mark.parametrize(
    ("function", "args", "error", "words"),
    [
        (fw.add, (np.ones(2, np.complex64), 1), fw.DTypeError, "complex64 is not supported"),
        (lambda x: x * 1j, (np.ones(2),), fw.DTypeError, "complex128 is not supported"),
        (lambda x: x.astype(np.complex64), (np.ones(2),), fw.DTypeError, "complex64"),
        (fw.abs, (torch.ones(2, dtype=torch.complex128),), fw.DTypeError, "complex128"),
        (fw.add, (np.ones(2, np.uint64), np.ones(2, np.int8)), fw.DTypeError, "no common dtype"),
        (fw.add, (np.ones(2, e4m3), np.ones(2, np.float32)), fw.DTypeError, "float8 never promotes"),
        (fw.subtract, (np.ones(2, bool), np.ones(2, bool)), fw.DTypeError, "subtract does not take bool"),
        (fw.bitwise_and, (np.ones(2), 1), fw.DTypeError, "does not take float64"),
        (fw.add, (np.ones(2, np.int8), 300), fw.ArgumentError, "300 does not fit int8"),
        (fw.add, (np.ones((2, 3)), np.ones(4)), fw.ShapeError, r"add cannot broadcast shape \(4,\) to \(2, 3\)"),
        (fw.where, (np.ones(2), 1, 2), fw.DTypeError, "bool condition"),
        (fw.floor_divide, (np.ones(70, int), np.arange(70)), ZeroDivisionError, "divided an integer by zero"),
        (lambda x: x % 0, (np.ones(3, int),), fw.DivisionError, "remainder"),
        (fw.exp, (np.array(["a"]),), fw.DTypeError, "not supported"),
    ],
)
def test_refusals(function, args, error, words):
    with pytest.raises(error, match=words):
        fw.jit(function)(*args)
