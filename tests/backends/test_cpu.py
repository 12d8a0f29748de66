"""Ragged ends, joined pieces, float16 and streamed results, with each set of instructions that this CPU has."""

import ctypes
import itertools
import mmap
import re

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cpu import compiler
from tests.support import assert_same, bfloat16, integers, name_of, normal

#: Each takes away the instructions that its macro stands for, and all later ones.
NARROWER = {"native": "", "__AVX512F__": "-mno-avx512f", "__AVX__": "-mno-avx"}


@pytest.fixture(params=NARROWER, autouse=True)
def instructions(request, monkeypatch):
    """Where results can be streamed, even small ones are."""
    found, macro = compiler.compiler(), request.param
    if macro != "native" and macro not in found.macros:
        pytest.skip(f"this CPU lacks {macro}")
    streams = "__AVX__" in found.macros and macro != "__AVX__"
    flags = [*NARROWER[macro].split(), "-USTREAM_BYTES", *["-DSTREAM_BYTES=768"] * streams]
    asked = []
    monkeypatch.setattr(
        compiler, "compiler", lambda: asked.append(1) or found._replace(command=(*found.command, *flags))
    )
    yield
    assert asked


def beside_a_hole(x, first):
    """A copy between pages that cannot be touched. Its first byte borders one, or else its last."""
    page = mmap.PAGESIZE
    end = page + -(-x.nbytes // page) * page
    pages = np.frombuffer(mmap.mmap(-1, end + page), np.uint8)
    for hole in (0, end):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + hole), page, 0) == 0
    copy = pages[page if first else end - x.nbytes :][: x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def before_a_hole(x):
    return beside_a_hole(x, first=False)


def assign(out, value):
    out[...] = value


@pytest.mark.parametrize("dtype", [np.int8, np.float16, bfloat16, np.float32, np.float64], ids=name_of)
@pytest.mark.sampled(3)
def test_a_ragged_end_touches_nothing_beyond_it(dtype):
    @fw.jit
    def function(x, w, out):
        out[...] = x * w - fw.max(x, axis=1, keepdims=True)
        return fw.sum(fw.astype(x, np.float32), axis=1)

    for length in (19, 65, 96, 127, 203):
        x, w = (before_a_hole(integers(*shape, length, dtype=dtype)) for shape in ((5,), ()))
        padded = before_a_hole(np.full((5, length + 3), 99, dtype))
        sums = function(x, w, padded[:, 3:])
        np.testing.assert_array_equal(padded[:, 3:], x * w - x.max(1, keepdims=True))
        np.testing.assert_array_equal(padded[:, :3], dtype(99))
        np.testing.assert_array_equal(sums, x.astype(np.float32).sum(1))


@pytest.mark.parametrize("dtype", [np.int8, np.float16, bfloat16, np.float32], ids=name_of)
@pytest.mark.sampled(3)
def test_joined_pieces_touch_nothing_beside_them(dtype):
    def function(xp, a, b, c):
        joined = xp.concat([a, -b, xp.roll(c, 5, axis=1)], axis=1)
        return joined * 2, xp.concat([joined[:2], -joined, joined[1:]], axis=0), xp.max(joined, axis=1)

    compiled = fw.jit(lambda *args: function(fw, *args))
    for first, widths in itertools.product([True, False], [(70, 3, 130), (11, 131, 62)]):
        args = [beside_a_hole(integers(7, n, dtype=dtype, seed=n), first) for n in widths]
        for got, want in zip(compiled(*args), function(np, *args), strict=True):
            np.testing.assert_array_equal(got, want)


def test_narrow_pieces_are_loaded_as_whole_vectors():
    function = fw.jit(lambda a, b, w: fw.concat([a, b], axis=1) * w)
    a, b, w = (normal(*shape, dtype=bfloat16, seed=shape[-1]) for shape in ((9, 77), (9, 100), (177,)))
    np.testing.assert_array_equal(function(a, b, w), np.concatenate([a, b], axis=1) * w)
    assert not re.search(r"\? p\d+\[", function.plan(a, b, w).kernels[0].source)


def test_only_a_pieces_own_lanes_are_checked_and_looked_up():
    table, indices = normal(50, dtype=np.float16), integers(3, 70, dtype=np.int8, low=0)
    surrounded = np.full((3, 200), 127, np.int8)
    surrounded[:, 60:130] = indices
    x = normal(3, 41, dtype=np.float16)
    got = fw.jit(lambda x, table, at: fw.concat([x, table[at], x], axis=1))(x, table, surrounded[:, 60:130])
    np.testing.assert_array_equal(got, np.concatenate([x, table[indices], x], axis=1))


def test_lanes_past_the_end_neither_divide_by_zero_nor_fail_a_check():
    a, b = (before_a_hole(integers(77, dtype=np.int32, seed=seed, low=1)) for seed in (1, 2))
    np.testing.assert_array_equal(fw.jit(lambda a, b: a // b + a % b)(a, b), a // b + a % b)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_float16_converts_exactly_and_rounds_to_even():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    exact = every.astype(np.float32)
    np.testing.assert_array_equal(fw.jit(lambda x: fw.astype(x, np.float32))(every[:-3]), exact[:-3])
    ties = exact[:-1] + np.where(np.isinf(exact[1:]), np.copysign(16, exact[1:]), np.diff(exact) / 2)
    ties = ties.astype(np.float32)
    x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), 1e30 * exact, 1e-30 * exact])
    want = x.astype(np.float16)
    narrowed = fw.jit(lambda x: fw.astype(x, np.float16))(x)
    rounded = fw.jit(lambda x: fw.astype(fw.astype(x, np.float16), np.float32))(x)
    for got in (narrowed, rounded):
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got)[want == 0], np.signbit(want)[want == 0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("length", [8, 16, 48, 1001])
def test_bfloat16_converts_exactly_and_keeps_subnormal_numbers(length):
    """In order, whole vectors are subnormal or NaN. Shuffled, most have no such lane, and some have one."""
    every = np.arange(2**16, dtype=np.uint32) << 16
    bits = np.concatenate([every + low for low in (0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF)])
    bits = np.concatenate([bits, np.random.default_rng(length).permutation(bits)])
    x = np.resize(bits, (len(bits) // length + 1, length + 1)).view(np.float32)[:, :length]
    want, is_nan = x.astype(bfloat16), np.isnan(x)
    got = fw.jit(lambda x: fw.astype(x, bfloat16))(x)
    np.testing.assert_array_equal(np.isnan(got), is_nan)
    np.testing.assert_array_equal(got.view(np.uint16)[~is_nan], want.view(np.uint16)[~is_nan])
    np.testing.assert_array_equal(fw.jit(lambda x: fw.astype(x, np.float32))(want), want.astype(np.float32))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float16, bfloat16], ids=name_of)
def test_each_op_of_a_chain_rounds_any_bits(dtype):
    """A float32 NaN with all of its low bits set would become a zero if it were rounded without a check."""

    def function(xp, x, y, scales, wide):
        rounded = xp.astype(xp.astype(x, xp.float32) * wide, x.dtype)
        return (x * y - abs(-x)) / (y + x) * scales, rounded + y

    rng = np.random.default_rng(0)
    x, y = (rng.permutation(2**16).astype(np.uint16).view(dtype).reshape(256, 256)[:, :203] for _ in range(2))
    scales, wide = normal(256, 1, dtype=dtype), normal(203)
    wide.view(np.uint32)[::7] = 0x7FFFFFFF
    compiled = fw.jit(lambda *args: function(fw, *args))
    for got, want in zip(compiled(x, y, scales, wide), function(np, x, y, scales, wide), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("widths", [(32, 32), (48, 48), (16, 32, 9), (16, 16, 16, 16), (96, 35)], ids=str)
@pytest.mark.sampled(2)
def test_pieces_that_meet_at_a_whole_register(widths):
    def function(xp, w, *pieces):
        return xp.concat([-x if at % 2 else x for at, x in enumerate(pieces)], axis=1) * w

    compiled = fw.jit(lambda *args: function(fw, *args))
    for first in (True, False):
        pieces = [beside_a_hole(normal(9, n, dtype=bfloat16, seed=at), first) for at, n in enumerate(widths)]
        w = beside_a_hole(normal(sum(widths), dtype=bfloat16), first)
        assert_same(compiled(w, *pieces), function(np, w, *pieces))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((3, 70_001), (1,)), ((229, 3, 169), (0, 2)), ((1003, 77), (0,)), ((41, 2, 1999), (0, 2))],
    ids=str,
)
@pytest.mark.sampled(2)
def test_a_long_sum_of_16_bit_floats_counts_each_term_once_and_does_not_drift(shape, axes):
    function = fw.jit(lambda x, w: fw.sum(fw.astype(x, np.float32) * w, axis=axes))
    whole = integers(*shape, dtype=np.float16)
    np.testing.assert_array_equal(function(whole, np.ones(1, np.float32)), whole.sum(axes, np.float64))
    x, w = np.full(shape, 1.1, np.float16), np.full(1, 0.3, np.float32)
    np.testing.assert_allclose(function(x, w), (x.astype(np.float32) * w).sum(axes, np.float64), rtol=5e-7)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32], ids=name_of)
@pytest.mark.sampled(2)
def test_interleaved_values_touch_nothing_beside_them(dtype):
    def function(xp, x, w):
        even, odd = x[:, 0::2], x[:, 1::2]
        pairs = xp.stack([even * w - odd, odd * w + even], axis=-1)
        fours = xp.stack([w, -w, w * w, w + w], axis=-1)
        sums = xp.sum(xp.astype(xp.repeat(w, 2, axis=1) * x, np.float32), axis=1)
        return pairs, sums, xp.reshape(xp.stack([-odd, even], axis=-1), x.shape) * x, fours, xp.repeat(w, 2, axis=1) + x

    compiled = fw.jit(lambda *args: function(fw, *args))
    for first, half in ((True, 32), (False, 40), (False, 77), (False, 300)):
        x, w = (beside_a_hole(integers(11, n, dtype=dtype), first) for n in (2 * half, half))
        for got, want in zip(compiled(x, w), function(np, x, w), strict=True):
            assert_same(got, want)


@pytest.mark.parametrize("length", [320, 1001])
def test_stages_share_a_loop_unless_one_needs_the_others_total(length):
    def function(x, y):
        weights = fw.exp(x - fw.max(x, axis=-1, keepdims=True))
        return fw.sum(x * y, axis=-1), weights / fw.sum(weights, axis=-1, keepdims=True), fw.sum(y, axis=-1)

    x, y = normal(37, length), normal(37, length, seed=1)
    weights = np.exp(x.astype(np.float64))
    wanted = (x.astype(np.float64) * y).sum(-1), weights / weights.sum(-1, keepdims=True), y.sum(-1, np.float64)
    for got, want in zip(fw.jit(function)(x, y), wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-4 * np.abs(want).mean())
    (kernel,) = fw.jit(function).plan(x, y).kernels
    steps = re.split(r"for \((?:idx i\d = 0)?; i\d", kernel.source)
    assert any(re.search(r"(?s)float exp_\d+ = .*sum_acc\d+\[v0\] = add", step) for step in steps)


def test_a_stage_of_shorter_rows_does_not_end_the_others():
    function = fw.jit(lambda x, n: (x - fw.mean(x, axis=-1, keepdims=True), fw.sum(x[:, :n], axis=0)))
    for length, n in ((11, 5), (100, 97), (300, 260), (300, 7)):
        x = normal(21, length)
        centred, sums = function(x, n)
        np.testing.assert_allclose(centred, x - x.mean(-1, keepdims=True), atol=1e-5)
        np.testing.assert_allclose(sums, x[:, :n].sum(0), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32], ids=name_of)
def test_a_streamed_result_is_whole_at_any_alignment(dtype):
    function = fw.jit(lambda x, w, out: assign(out, x + w))
    for length in (512, 520, 333):
        x, w = normal(96, length, dtype=dtype), normal(length, dtype=dtype)
        out = before_a_hole(np.full_like(x, np.nan))
        assert "fw_stream<" in function.plan(x, w, out).kernels[0].source
        function(x, w, out)
        np.testing.assert_array_equal(out, x + w)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16], ids=name_of)
def test_extremes_of_narrow_integers_under_a_mask(dtype):
    a, b = (integers(10, 99, dtype=dtype, seed=seed, low=0) for seed in (1, 2))
    got = fw.jit(lambda a, b: (fw.where(a % 3 == 0, fw.minimum(a, b), b), fw.max(a, axis=1), fw.min(b, axis=0)))(a, b)
    for mine, want in zip(got, (np.where(a % 3 == 0, np.minimum(a, b), b), a.max(1), b.min(0)), strict=True):
        np.testing.assert_array_equal(mine, want)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.float64])
@pytest.mark.parametrize(
    "index",
    [lambda xp, x: xp.astype(x > 0, xp.int64), lambda xp, x: xp.minimum(xp.astype(abs(x), xp.uint32), 1)],
    ids=["comparison", "clamped"],
)
def test_a_gather_whose_index_is_0_or_1(dtype, index):
    """g++ 12.2 takes the comparison's mask for the offsets, if it sees that the index is one."""
    rng = np.random.default_rng(0)
    table, x = rng.integers(1, 1000, 2).astype(dtype), rng.standard_normal(4096, np.float32)
    assert np.array_equal(fw.jit(lambda table, x: table[index(fw, x)])(table, x), table[index(np, x)])
