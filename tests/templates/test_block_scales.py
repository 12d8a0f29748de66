"""Matmuls whose scales vary along K, against NumPy in float64."""

import itertools

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.templates.matmul import cost
from tests.support import bfloat16, call, check, cuda_plan, e4m3, e5m2, name_of, normal
from tests.templates.matmul_support import WITH_TMA, assert_product, laid_out, multiplied, operand, wide

#: The rows of A, and the columns of B, that share a scale. None is an operand without scales.
BLOCKS = [(1, 128), (1, 1), (128, 1), (128, 128), (None, 128), (1, None)]


def scales(x, lines, seed):
    """Scales for x[..., M, K], which differ by large factors, and x times them."""
    if lines is None:
        return None, wide(x)
    shape = (*x.shape[:-2], -(-x.shape[-2] // lines), -(-x.shape[-1] // 128))
    scale = np.exp(normal(*shape, seed=seed) * 2) * np.sign(normal(*shape, seed=seed + 1))
    return scale, wide(x) * scale.repeat(lines, -2).repeat(128, -1)[..., : x.shape[-2], : x.shape[-1]]


def linear(x, w, of_x, of_w):
    return fw.matmul(x, w.mT, scale_a=of_x, scale_b=None if of_w is None else of_w.mT, dtype=fw.float32)


def assert_right(machine, x, w, blocks, function=linear, layout="row", **checks):
    (of_x, left), (of_w, right) = scales(x, blocks[0], 1), scales(w, blocks[1], 3)
    given = [scale if scale is None else laid_out(scale, layout) for scale in (of_x, of_w)]
    got = multiplied(machine, function, x, w, *given, **checks)
    assert_product(got, left @ right.mT, np.abs(left) @ np.abs(right.mT), coarse=x.dtype in (e4m3, e5m2))


@pytest.mark.parametrize("blocks", BLOCKS, ids=str)
@pytest.mark.sampled(2)
def test_every_kind_of_block(machine, blocks):
    """No length is a whole number of blocks, and what lies around the scales is NaN."""
    function = fw.jit(linear)
    for (m, n, k), layout in (((150, 272, 400), "row padded"), ((131, 140, 272), "column padded")):
        x, w = operand(m, k, dtype=e4m3, seed=m), operand(n, k, dtype=e5m2, seed=n)
        assert_right(machine, x, w, blocks, function, layout)


@pytest.mark.parametrize("machine", WITH_TMA, indirect=True)
@pytest.mark.parametrize("blocks", BLOCKS[:2], ids=str)
def test_every_tile(machine, blocks, thorough, monkeypatch):
    seen, ranked = [], cost.ranked
    monkeypatch.setattr(cost, "split_k_for", lambda *_: 1 + number % 2)
    monkeypatch.setattr(cost, "ranked", lambda *args: seen.append(sorted(ranked(*args))) or [seen[-1][number]])
    x, w = operand(300, 528, dtype=e4m3), operand(272, 528, dtype=e4m3, seed=1)
    for number in itertools.count() if thorough or machine == "cuda" else [-1]:
        assert_right(machine, x, w, blocks, fw.jit(linear), compiles=True)
        if number + 2 >= min(map(len, seen)):
            break


@pytest.mark.parametrize("batches", [((3,), ()), ((2,), (2,)), ((), (2,))], ids=str)
@pytest.mark.sampled(1)
def test_batches(machine, batches):
    x, w = operand(*batches[0], 70, 256, dtype=e4m3), operand(*batches[1], 144, 256, dtype=e4m3, seed=1)
    assert_right(machine, x, w, (1, 128))


@pytest.mark.parametrize("dtype", [e4m3, np.int8, bfloat16], ids=name_of)
@pytest.mark.parametrize("rows", [1, 5, 40])
def test_few_rows_and_other_dtypes(hardware, dtype, rows):
    assert_right(hardware, operand(rows, 384, dtype=dtype), operand(256, 384, dtype=dtype, seed=1), (1, 128))


def quantized(x):
    blocks = fw.reshape(fw.astype(x, fw.float32), (x.shape[0], -1, 128))
    scale = fw.max(fw.abs(blocks), -1, keepdims=True) / 448
    return fw.reshape(fw.astype(blocks / scale, fw.float8_e4m3fn), x.shape), scale[..., 0]


def gated(x, w, of_w):
    x, of_x = quantized(x)
    both = fw.astype(linear(x, w, of_x, of_w), fw.bfloat16)
    return fw.silu(both[:, :128]) * both[:, 128:]


def test_computed_scales_and_an_epilogue_over_two_halves(machine):
    check(machine, gated, normal(70, 256, dtype=bfloat16), operand(256, 256, dtype=e4m3), normal(2, 2, scale=0.1))


def test_tensor_cores_take_the_float8_arrays_and_the_epilogue_is_fused():
    x, w = operand(512, 512, dtype=e4m3), operand(16384, 512, dtype=e4m3)
    args = x, w, scales(x, 1, 1)[0], scales(w, 128, 3)[0]
    (kernel,) = cuda_plan(lambda *args: fw.relu(linear(*args)), *args).kernels
    assert "e4m3.e4m3" in kernel.source


def test_gradients_of_the_scales():
    x, w = operand(20, 200, dtype=e4m3), operand(130, 200, dtype=e4m3, seed=1)
    of_x, of_w, cotangent = scales(x, 1, 1)[0], scales(w, 128, 3)[0], normal(20, 130)
    got = call(
        "cpu", lambda x, w, g, *both: fw.vjp(lambda *s: linear(x, w, *s), *both)[1](g), x, w, cotangent, of_x, of_w
    )
    leaves = [torch.tensor(wide(scale), requires_grad=True) for scale in (of_x, of_w)]
    left = torch.tensor(wide(x)) * leaves[0].repeat_interleave(128, 1)[:, :200]
    right = torch.tensor(wide(w)) * leaves[1].repeat_interleave(128, 0).repeat_interleave(128, 1)[:130, :200]
    for ours, theirs in zip(
        got, torch.autograd.grad(left @ right.T, leaves, torch.tensor(wide(cotangent))), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * float(theirs.abs().max()))


@pytest.mark.parametrize("shape", [(3,), (3, 2), (2, 3), (3, 384), (1, 3, 3)], ids=str)
def test_other_shapes_are_refused(shape):
    x = operand(3, 384, dtype=e4m3)
    with pytest.raises(fw.ShapeError, match=r"scale_a has shape .* one for each 128 elements"):
        call("cpu", lambda x, scale: fw.matmul(x, x.T, scale_a=scale), x, normal(*shape))
