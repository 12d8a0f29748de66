"""The dtypes that have no arithmetic, such as int4, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch

import fusewright as fw
from tests.support import assert_same, bfloat16, call, check, integers, name_of, normal, run

float4, e8m0 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
WIDTHS = {ml_dtypes.int2: 2, ml_dtypes.uint2: 2, ml_dtypes.int4: 4, ml_dtypes.uint4: 4, float4: 4, e8m0: 8}


def assert_same_codes(got, want):
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got.view(np.uint8), want.view(np.uint8))


@pytest.mark.shared
@pytest.mark.parametrize("dtype", WIDTHS, ids=name_of)
def test_every_code_has_its_value(dtype, device):
    x = np.arange(2 ** WIDTHS[dtype], dtype=np.uint8).view(dtype)
    wide = (np.float32, bfloat16, np.float16, np.float64)
    for got, to in zip(run(device, lambda x: [fw.astype(x, y) for y in wide], x), wide, strict=True):
        with np.errstate(over="ignore"):
            assert_same(got, x.astype(np.float32).astype(to))


@pytest.mark.parametrize("dtype", [float4, e8m0], ids=name_of)
def test_floats_round_as_in_ml_dtypes(dtype, device):
    ties = np.ldexp(np.arange(-32, 33, dtype=np.float32)[:, None] / 8, [-120, -1, 0, 1, 90, 125]).ravel()
    edges = np.array([np.inf, -np.inf, np.nan, -0.0, 2.0**-127, 1e-44, 3e38], np.float32)
    x = np.concatenate([ties, np.nextafter(ties, 99), np.nextafter(ties, -99), edges, normal(999, scale=3)])
    assert_same_codes(run(device, lambda x: fw.astype(x, dtype), x), x.astype(dtype))


@pytest.mark.shared
@pytest.mark.parametrize("dtype", list(WIDTHS)[:4], ids=name_of)
def test_integers_wrap_and_floats_truncate_and_saturate(dtype, device):
    whole, x, info = integers(200, low=-999, high=999), normal(200, scale=9), ml_dtypes.iinfo(dtype)
    x[:3] = np.nan, np.inf, -1e9
    wrapped, saturated = run(device, lambda *both: [fw.astype(x, dtype) for x in both], whole, x)
    assert_same_codes(wrapped, whole.astype(dtype))
    assert_same_codes(saturated, np.clip(np.nan_to_num(x), info.min, info.max).astype(np.int8).astype(dtype))


@pytest.mark.shared
@pytest.mark.parametrize("word", [np.uint8, np.int32, np.int64], ids=name_of)
@pytest.mark.parametrize("dtype", [ml_dtypes.int2, ml_dtypes.int4, float4, e8m0], ids=name_of)
def test_words_unpack_from_their_low_bits_and_pack_back(dtype, word, device):
    words = integers(3, 40, dtype=np.uint8, low=0, high=256).view(word)
    bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little").reshape(3, -1, WIDTHS[dtype])
    want = np.packbits(bits, axis=2, bitorder="little")[..., 0].view(dtype)
    unpacked, packed = run(device, lambda w, x: (fw.bitcast(w, dtype), fw.bitcast(x, word)), words, want)
    assert_same_codes(unpacked, want)
    assert_same(packed, words)


def test_bitcast_is_numpys_view_for_whole_bytes(device):
    x, dtypes = normal(5, 6), (np.int32, np.uint8, np.int16, np.uint64)
    for got, dtype in zip(run(device, lambda x: [fw.bitcast(x, to) for to in dtypes], x), dtypes, strict=True):
        assert_same(got, x.view(dtype))


def test_bits_above_the_width_are_ignored(device):
    raw = integers(64, dtype=np.uint8, low=0, high=256)
    values, packed = run(device, lambda x: (fw.astype(x, np.int8), fw.bitcast(x, np.uint8)), raw.view(ml_dtypes.int4))
    assert_same(values, (raw << 4).view(np.int8) >> 4)
    assert_same(packed, raw[::2] & 15 | raw[1::2] << 4)


def test_codes_are_moved_and_selected(device):
    def moved(x, i):
        x[0] = 1.5
        return fw.concat([fw.where(i[:, None] > 1, x[i], x[:4]), fw.full((1, 6), -3, dtype=x.dtype)]).T

    x, i = normal(5, 6, scale=3).astype(float4), np.array([4, 0, 2, 3])
    check(device, moved, x.copy(), i)
    got = call(device, moved, x, i)
    assert (x[0] == 1.5).all()
    assert_same_codes(got, np.concatenate([np.where(i[:, None] > 1, x[i], x[:4]), np.full((1, 6), -3, float4)]).T)


def test_pytorchs_packed_dtypes_go_in_and_out(hardware):
    @fw.jit
    def halved(pairs, scales):
        x = fw.astype(fw.bitcast(pairs, fw.float4_e2m1fn), fw.float32)
        codes = fw.astype(x / 2, fw.float4_e2m1fn)
        return x * fw.astype(scales, fw.float32), fw.bitcast(codes, pairs.dtype), scales[::2]

    values, scales = normal(4, 32, scale=3).astype(float4), (2.0 ** integers(4, 1)).astype(e8m0)
    pairs, halves = (x.view(np.uint8) for x in (values, (values.astype(np.float32) / 2).astype(float4)))
    tensors = (torch.tensor(x, device=hardware) for x in (pairs[:, ::2] | pairs[:, 1::2] << 4, scales.view(np.uint8)))
    got = halved(next(tensors).view(torch.float4_e2m1fn_x2), next(tensors).view(torch.float8_e8m0fnu))
    assert [x.dtype for x in got] == [torch.float32, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu]
    assert_same(got[0].cpu().numpy(), values.astype(np.float32) * scales.astype(np.float32))
    assert_same(got[1].view(torch.uint8).cpu().numpy(), halves[:, ::2] | halves[:, 1::2] << 4)


def test_a_saved_plan_takes_and_gives_codes(tmp_path):
    function = fw.jit(lambda x, s: fw.astype(fw.astype(x, fw.float32) * fw.astype(s, fw.float32), fw.int4))
    x, scales = normal(7, 9, scale=3).astype(float4), (2.0 ** integers(7, 1, low=-2, high=1)).astype(e8m0)
    function.plan(x, scales).save(tmp_path / "plan")
    want = (x.astype(np.float32) * scales.astype(np.float32)).astype(np.int8).astype(ml_dtypes.int4)
    assert_same_codes(fw.load(tmp_path / "plan")(x, scales), want)


def test_limits():
    assert fw.iinfo(fw.int4)[:3] == (4, 7, -8) and fw.iinfo(fw.uint2)[:3] == (2, 3, 0)
    assert fw.finfo(fw.float4_e2m1fn)[:4] == (4, 0.5, 6, -6) and fw.finfo(fw.float8_e8m0fnu).max == 2.0**127


REFUSED = {
    "arithmetic": (lambda x: x + 1, fw.DTypeError),
    "comparison": (lambda x: x == x, fw.DTypeError),
    "function": (fw.exp, fw.DTypeError),
    "reduction": (lambda x: x.sum(), fw.DTypeError),
    "matmul": (lambda x: fw.ones((2, 4)) @ x, fw.DTypeError),
    "sort": (fw.sort, fw.DTypeError),
    "result": (lambda x: fw.sum(fw.astype(x, fw.int8), dtype=fw.int4), fw.DTypeError),
    "promotion": (lambda x: fw.concat([x, fw.astype(x, fw.int8)]), fw.DTypeError),
    "fraction": (lambda x: fw.where(fw.ones(6) > 0, x, 2.5), fw.DTypeError),
    "index": (lambda x: fw.ones(16)[x], fw.DTypeError),
    "pairs": (lambda x: fw.astype(x, fw.float4_e2m1fn_x2), fw.DTypeError),
    "bool": (lambda x: fw.bitcast(x, fw.bool), fw.DTypeError),
    "part of a word": (lambda x: fw.bitcast(x, fw.int32), fw.ShapeError),
    "no axis": (lambda x: fw.bitcast(x[0, 0], fw.int2), fw.ShapeError),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals(name):
    function, error = REFUSED[name]
    with pytest.raises(error):
        fw.jit(lambda x: function(x))(np.ones((4, 6), ml_dtypes.int4))


def test_a_result_that_pytorch_has_no_dtype_for_is_refused():
    with pytest.raises(fw.DTypeError, match="bitcast"):
        fw.astype(torch.ones(4), fw.float4_e2m1fn)


@pytest.mark.parametrize(("dtype", "literal"), [(ml_dtypes.int4, 8), (ml_dtypes.uint4, -1), (ml_dtypes.uint2, 4)])
def test_a_literal_that_does_not_fit_is_refused(dtype, literal):
    with pytest.raises(fw.ArgumentError, match="does not fit"):
        fw.where(np.array([False]), np.ones(1, dtype), literal)


@pytest.mark.parametrize("dtype", [float4, e8m0, ml_dtypes.int4])
@pytest.mark.parametrize("is_traced", [False, True])
def test_codes_have_no_gradient_and_later_arguments_keep_theirs(dtype, is_traced):
    def gradients(codes, x, g):
        return fw.vjp(lambda codes, x: fw.astype(codes, fw.float32) * x, codes, x)[1](g)

    codes, x, g = np.array([1, 2, 4]).astype(dtype), normal(3), normal(3, seed=1)
    of_codes, of_x = (fw.jit(gradients) if is_traced else gradients)(codes, x, g)
    assert of_codes is None
    assert_same(of_x, codes.astype(np.float32) * g)


def test_our_dtypes_are_arguments_under_torch_compile():
    reinterpreted, words = fw.jit(lambda x, dtype: fw.bitcast(x, dtype)), torch.randint(256, (4, 8), dtype=torch.uint8)
    compiled = torch.compile(lambda x, dtype: reinterpreted(x, dtype) + 1, backend="eager", fullgraph=True)
    for ours, theirs in ((fw.int32, torch.int32), (fw.int16, torch.int16)):
        assert torch.equal(compiled(words, ours), words.view(theirs) + 1)
