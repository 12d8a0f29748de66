"""Attention on float8, against its definition in NumPy's float64."""

import numpy as np
import pytest
import scipy.special

import fusewright as fw
from tests.support import call, e4m3, e5m2, normal

SHAPES = [(2, 4, 70, 64), (2, 2, 96, 64), (2, 2, 96, 64), (2, 4, 70, 64)]
KEPT = np.tri(70, 96, dtype=bool)


def rounded(x, dtype):
    return np.clip(x, -fw.finfo(dtype).max, fw.finfo(dtype).max).astype(dtype).astype(np.float64)


def defined(q, k, v, g, of_weights=lambda x: x, of_slopes=lambda x: x, of_out=lambda x: x):
    """Of arrays that are already dequantised, with the three roundings."""
    k, v = np.repeat(k, 2, 1), np.repeat(v, 2, 1)
    scores = np.where(KEPT, q @ k.mT / 8, -np.inf)
    weights = scipy.special.softmax(scores, -1)
    out = of_weights(weights) @ v
    slopes = weights * (g @ v.mT - (g * of_out(out)).sum(-1, keepdims=True)) / 8
    shared = (x.reshape(2, 2, 2, 96, 64).sum(2) for x in (of_slopes(slopes).mT @ q, of_weights(weights).mT @ g))
    return out, scipy.special.logsumexp(scores, -1), weights, slopes, (of_slopes(slopes) @ k, *shared)


def error(got, want):
    return np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)


@pytest.mark.sampled(2)
def test_scales_descales_and_amaxes(device):
    """A float32 sum may fall on the other side of a rounding to float8, but seldom does."""
    arrays = [normal(*shape, seed=at, scale=30, dtype=e5m2 if at == 3 else e4m3) for at, shape in enumerate(SHAPES)]
    descales = [0.03, np.full((1, 1, 1, 1), 0.05, np.float32), 0.02, 0.01]
    out, lse, weights, slopes, gradients = defined(
        *(x.astype(np.float64) * descale for x, descale in zip(arrays, descales, strict=True)),
        lambda x: rounded(x * 420, e4m3) / 420,
        lambda x: rounded(x * 1e4, e5m2) / 1e4,
        lambda x: rounded(x * 100, e4m3) / 100,
    )

    def both(q, k, v, g, descales, out):
        shared = dict(zip(("descale_q", "descale_k", "descale_v"), descales, strict=False), scale_s=420, causal=True)
        forward = fw.attention_fp8(q, k, v, scale_o=100, **shared)
        scales = {"scale_dp": 1e4, "descale_dp": 1e-4, "scale_dq": 10, "scale_dk": 20, "scale_dv": 30}
        return forward, fw.attention_fp8_backward(
            q, k, v, out, forward[1], g, descale_o=0.01, descale_do=descales[3], **scales, **shared
        )

    forward, backward = call(device, both, *arrays, descales, rounded(out * 100, e4m3).astype(e4m3))
    assert [x.dtype for x in (forward[0], *backward[:3])] == [e4m3, e5m2, e5m2, e5m2]
    assert (forward[0] != rounded(out * 100, e4m3)).mean() < 1e-3 and error(forward[1], lse) < 1e-6
    for got, want, scale in zip(backward, gradients, (10, 20, 30), strict=False):
        assert (got != rounded(want * scale, e5m2)).mean() < 1e-2 and error(got, rounded(want * scale, e5m2)) < 5e-3
    amaxes = [np.abs(x).max() for x in (weights, out, *gradients, slopes)]
    np.testing.assert_allclose([*forward[2:], *backward[3:]], amaxes, rtol=1e-4)


def test_mxfp8_is_dequantised_exactly(device):
    """Each 32 elements share an exponent: along the head for q, k and the cotangent, and along the keys for v."""
    arrays, exponents, exact = [], [], []
    for at, shape in enumerate(SHAPES):
        axis = 2 if at == 2 else 3
        arrays.append(normal(*shape, seed=at, scale=16, dtype=e4m3))
        blocks = [n // 32 if own == axis else n for own, n in enumerate(shape)]
        exponents.append(np.random.default_rng(at).integers(121, 125, blocks).astype(np.uint8))
        exact.append(arrays[-1].astype(np.float64) * np.repeat(2.0 ** (exponents[-1] - 127.0), 32, axis))

    def both(q, k, v, g, exponents):
        shared = dict(
            zip(("descale_q", "descale_k", "descale_v"), exponents, strict=False), causal=True, dtype=fw.float32
        )
        out, lse, _, amax = fw.attention_fp8(q, k, v, **shared)
        return out, lse, amax, fw.attention_fp8_backward(q, k, v, out, lse, g, descale_do=exponents[3], **shared)[:3]

    out, lse, _, _, gradients = defined(*exact)
    got = call(device, both, *arrays, exponents)
    assert error(got[1], lse) < 1e-6 and got[2] == np.abs(got[0]).max()
    assert max(map(error, (got[0], *got[3]), (out, *gradients))) < 2**-8  # a GPU rounds the weights to bfloat16


def test_refusals():
    x = normal(1, 2, 40, 64, dtype=e4m3)
    with pytest.raises(fw.DTypeError, match="float8 operands"):
        fw.attention_fp8(x, x, x.astype(np.float16))
    with pytest.raises(fw.DTypeError, match="attention_fp8"):
        fw.attention(x, x, x)
    with pytest.raises(fw.ShapeError, match="one for each 32"):
        fw.attention_fp8(x, x, x, descale_k=normal(1, 2, 40, 4))
    with pytest.raises(fw.ShapeError, match="scale_s must be one number"):
        fw.attention_fp8(x, x, x, scale_s=normal(2))
