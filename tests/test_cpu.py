"""Ragged ends, float16 and streamed results on the CPU, with each set of instructions that this one has."""

import ctypes
import mmap

import numpy as np
import pytest
from support import bfloat16, integers, name_of, normal

import fusewright as fw
from fusewright.runtime import cpu

#: Each takes away the instructions that its macro stands for, and all later ones.
NARROWER = {"native": "", "__AVX512F__": "-mno-avx512f", "__AVX__": "-mno-avx"}


@pytest.fixture(params=NARROWER, autouse=True)
def instructions(request, monkeypatch):
    """Where results can be streamed, even small ones are."""
    found, macro = cpu.compiler(), request.param
    if macro != "native" and macro not in found.macros:
        pytest.skip(f"this CPU lacks {macro}")
    streams = "__AVX__" in found.macros and macro != "__AVX__"
    flags = [*NARROWER[macro].split(), "-USTREAM_BYTES", *["-DSTREAM_BYTES=768"] * streams]
    asked = []
    monkeypatch.setattr(cpu, "compiler", lambda: asked.append(1) or found._replace(command=(*found.command, *flags)))
    yield
    assert asked


def before_a_hole(x):
    """A copy whose last byte is followed by a page that cannot be touched."""
    size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = pages[size - x.nbytes : size].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def assign(out, value):
    out[...] = value


@pytest.mark.parametrize("dtype", [np.int8, np.float16, bfloat16, np.float32, np.float64], ids=name_of)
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
