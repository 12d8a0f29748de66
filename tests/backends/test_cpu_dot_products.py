"""Matmuls of int8 and bfloat16 give the same results with the CPU's dot-product instructions as without them."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cpu import compiler
from tests.support import assert_same, bfloat16, integers, normal

#: M, N and K. They leave part of a strip, of a panel, of a word and of a step along K.
SHAPES = [(61, 45, 259), (25, 130, 514)]
#: Whether each operand is stored transposed.
LAYOUTS = [(False, True), (True, False)]


def with_flags(monkeypatch, macro, *flags):
    found = compiler.compiler()
    if macro not in found.macros:
        pytest.skip(f"this CPU lacks {macro}")
    monkeypatch.setattr(compiler, "compiler", lambda: found._replace(command=(*found.command, *flags)))


def laid_out(x, is_transposed):
    return np.ascontiguousarray(x.T).T if is_transposed else x


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    "instructions", [("",), ("__AVXVNNI__", "-mno-avx512f"), ("__AVX__", "-mno-avx")], ids=["native", "avx-vnni", "sse"]
)
def test_int8_is_exact(instructions, layout, monkeypatch):
    with_flags(monkeypatch, *instructions)
    function = fw.jit(lambda a, b: fw.matmul(a, b))
    for m, n, k in SHAPES:
        a, b = (integers(*shape, dtype=np.int8, low=-128, high=128) for shape in ((m, k), (k, n)))
        a[0], a[1], b[:, 0], b[:, 1] = -128, 127, -128, 127
        operands = map(laid_out, (a, b), layout)
        assert_same(function(*operands), (a.astype(np.int64) @ b).astype(np.int32))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_bfloat16_has_the_bits_of_fmas_and_flushes_nothing(layout, monkeypatch):
    """One operand's row or column is scaled into the subnormal numbers, or so far that its products are."""
    cases = []
    for (m, n, k), scales in itertools.product(
        SHAPES, [(1, 1), (2.0**-130, 2.0**60), (2.0**60, 2.0**-130), (2.0**-68,) * 2]
    ):
        a, b = normal(m, k), normal(k, n)
        a[m - 1] *= scales[0]
        b[:, n - 1] *= scales[1]
        a[2, 5], a[3, k - 1], b[k - 1, 4] = np.inf, np.nan, 0
        cases.append([laid_out(x.astype(bfloat16), flag) for x, flag in zip((a, b), layout, strict=True)])

    def results():
        function = fw.jit(lambda a, b: fw.matmul(a, b, dtype=np.float32))
        return [function(a, b) for a, b in cases]

    native = results()
    for got, (a, b) in zip(native, cases, strict=True):
        a, b = a.astype(np.float64), b.astype(np.float64)
        want, size = a @ b, abs(a) @ abs(b)
        is_finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
        assert (abs(got - want) <= 1e-6 * size + len(b) * 2.0**-149)[is_finite].all()
    with_flags(monkeypatch, "__AVX512BF16__", "-mno-avx512bf16")
    for got, want in zip(native, results(), strict=True):
        assert_same(got, want)


def test_float8_and_two_weights_that_share_an_operand():
    x, gate, up = (
        normal(*shape, dtype=ml_dtypes.float8_e4m3fn, seed=n) for n, shape in enumerate([(50, 301)] + [(70, 301)] * 2)
    )
    got = fw.jit(lambda x, gate, up: fw.matmul(x, gate.T) * fw.matmul(x, up.T))(x, gate, up)
    x, gate, up = (one.astype(np.float64) for one in (x, gate, up))
    np.testing.assert_allclose(got, (x @ gate.T) * (x @ up.T), rtol=1e-5, atol=1e-3)
