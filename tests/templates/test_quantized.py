"""The formats of tests/quantized.py as `fw.jit` functions, on every machine, against float64."""

import numpy as np
import pytest
import torch

import fusewright as fw
from fusewright.ops.trace import operation
from fusewright.templates.matmul import cost
from fusewright.torch.lowering.packed_matmul import int4_matmul_for_gpu
from tests import quantized
from tests.support import assert_same, bfloat16, call, compile_for_cuda, e4m3, integers, normal, plan

K, GROUP = 256, 128


def grouped(codes, scales):
    """Codes of shape [N, K], times a scale for each group along K."""
    return (fw.astype(codes, scales.dtype).reshape(*scales.shape, -1) * scales[..., None]).reshape(codes.shape)


def int8(x, codes, scales):
    return x @ fw.astype(codes, x.dtype).T * scales


def int4(x, pairs, scales):
    return x @ grouped(fw.astype(fw.bitcast(pairs, fw.uint4), fw.int8) - 8, scales).T


@operation
def int4_op(x, words, scales_and_zeros):
    return int4_matmul_for_gpu(None, x, words, GROUP, scales_and_zeros)


def gptq(x, words, zeros, scales, shifts, groups, by_index=False):
    codes = fw.astype((words[:, None] >> shifts[:, None]) & 15, fw.int8).reshape(x.shape[1], -1)
    zeros = fw.astype((zeros[..., None] >> shifts) & 15, fw.int8).reshape(scales.shape) + 1
    zeros, scales = (y[groups] if by_index else fw.repeat(y, GROUP, axis=0) for y in (zeros, scales))
    return x @ ((codes - zeros) * scales)


def awq(x, words, zeros, scales):
    order = fw.arange(scales.shape[1]).reshape(-1, 8)[:, quantized.AWQ_INVERSE].reshape(-1)
    codes, zeros = (fw.astype(fw.bitcast(y, fw.uint4), fw.int8)[:, order] for y in (words, zeros))
    return x @ ((codes - fw.repeat(zeros, GROUP, axis=0)) * fw.repeat(scales, GROUP, axis=0))


def mxfp4(x, blocks, exponents):
    scales = fw.astype(fw.bitcast(exponents, fw.float8_e8m0fnu), x.dtype)
    return x @ grouped(fw.bitcast(blocks, fw.float4_e2m1fn).reshape(blocks.shape[0], -1), scales).T


def mxfp4_by_table(x, blocks, exponents):
    table, values = fw.asarray(quantized.FLOAT4, dtype=x.dtype), fw.zeros((*exponents.shape, 32), dtype=x.dtype)
    values[..., 0::2], values[..., 1::2] = table[blocks & 15], table[blocks >> 4]
    scales = fw.astype(fw.bitcast(exponents, fw.float8_e8m0fnu), x.dtype)
    return x @ (values * scales[..., None]).reshape(blocks.shape[0], -1).T


def nf4(x, pairs, table, scales):
    values = table[fw.stack([pairs >> 4, pairs & 15], axis=-1)].reshape(scales.shape[0], -1)
    return x @ fw.astype(values * scales[:, None], x.dtype).reshape(-1, x.shape[1]).T


def fp8_blocks(x, values, scales):
    scales = fw.repeat(fw.repeat(scales, GROUP, axis=0), GROUP, axis=1)[: values.shape[0]]
    return x @ fw.astype(fw.astype(values, fw.float32) * scales, x.dtype).T


LINEARS = {
    "int8": int8,
    "int4": int4,
    "int4 op": int4_op,
    "gptq": gptq,
    "gptq act-order": lambda *args: gptq(*args, by_index=True),
    "awq": awq,
    "mxfp4": mxfp4,
    "mxfp4, by table": mxfp4_by_table,
    "nf4": nf4,
    "fp8 blocks": fp8_blocks,
}


def as_numpy(tensor):
    dtype = {torch.bfloat16: bfloat16, torch.float8_e4m3fn: e4m3}.get(tensor.dtype)
    return tensor.float().numpy().astype(dtype) if dtype else tensor.numpy()


def layer(name, n, k, dtype=torch.bfloat16):
    torch.manual_seed(n)
    made = quantized.FORMATS[name.partition(",")[0]](n, k, dtype, **{"on_gpu": True} if name == "int4 op" else {})
    return list(map(as_numpy, made.tensors)), made.weight.numpy()


@pytest.mark.sampled(13)
@pytest.mark.parametrize("name", LINEARS)
@pytest.mark.parametrize("rows", [1, 5, 16, 128, 300])
def test_each_format_is_near_float64(name, rows, machine):
    """Rounding the weight and the result to bfloat16 each errs by at most 2**-8 of the sum of the terms' sizes."""
    (arrays, weight), x = layer(name, 136, K), normal(rows, K, dtype=bfloat16)
    function = fw.jit(LINEARS[name])
    got, want = call(machine, function, x, *arrays).astype(float), x.astype(float) @ weight.T
    assert (np.abs(got - want) <= 2**-7 * (np.abs(x.astype(float)) @ np.abs(weight.T))).all()
    assert np.linalg.norm(got - want) < 2**-8 * np.linalg.norm(want)
    if rows <= 128:
        kernels = plan(machine, function, x, *arrays).kernels
        assert len(kernels) == 1 + ("split-K" in kernels[0]._pattern)


@pytest.mark.sampled(9)
@pytest.mark.parametrize("name", LINEARS)
@pytest.mark.parametrize("rows", [64, K])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_weight_is_rounded_once(name, rows, dtype, device):
    arrays, weight = layer(name, 136, K, dtype)
    x = as_numpy(torch.eye(K, dtype=dtype))[:rows]
    want = weight.T[:rows].astype(np.float32).astype(x.dtype)
    assert_same(call(device, LINEARS[name], x, *arrays), want, signed_zeros=False)


@pytest.mark.sampled(11)
@pytest.mark.parametrize("name", LINEARS)
@pytest.mark.parametrize("rows", [16, 300])
def test_no_kernel_spills(name, rows):
    compile_for_cuda(LINEARS[name], normal(rows, 1024, dtype=bfloat16), *layer(name, 4096, 1024)[0], both=False)


def gated(x, codes, scales):
    return fw.relu(x @ grouped(codes[:72], scales[:72]).T) * (x @ grouped(codes[72:], scales[72:]).T)


def by_experts(x, codes, scales):
    return fw.grouped_matmul(x, grouped(codes, scales).reshape(3, 48, -1).mT, fw.asarray([70, 70, 190]))


def by_experts_oracle(x, w):
    return np.concatenate([x[:70] @ w[:48].T, x[70:190] @ w[96:].T, np.zeros((len(x) - 190, 48))])


#: Each has its function, its oracle of x and the weight, and its K.
MANY_ROWS = {
    "gate": (gated, lambda x, w: np.maximum(x @ w[:72].T, 0) * (x @ w[72:].T), 256),
    "weight first": (lambda x, *w: grouped(*w) @ x.T, lambda x, w: w @ x.T, 128),
    "long": (lambda x, *w: x @ grouped(*w)[:24].T, lambda x, w: x @ w[:24].T, 4096),
    "transposed": (lambda x, *w: x[:, :128] @ grouped(*w)[:128], lambda x, w: x[:, :128] @ w[:128], 256),
    "both packed": (lambda _, *w: grouped(*w) @ grouped(*w).T, lambda _, w: w @ w.T, 128),
    "experts": (by_experts, by_experts_oracle, 128),
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", MANY_ROWS)
def test_matmuls_of_many_rows_dequantise_their_weights(name, machine, monkeypatch):
    """Small integers and powers of two make every sum exact."""
    monkeypatch.setattr(cost, "is_worth_dequantizing", lambda *_: True)
    function, oracle, k = MANY_ROWS[name]
    codes, scales = integers(144, k, dtype=np.int8, low=-2, high=3), 2.0 ** integers(144, k // 64, low=-1, high=1)
    function, weight = fw.jit(function), codes * np.repeat(scales, 64, axis=1)
    for rows in (200, 193):
        args = integers(rows, k, dtype=np.float16, low=-1, high=2), codes, scales.astype(np.float16)
        assert_same(call(machine, function, *args), oracle(args[0].astype(float), weight).astype(np.float16), False)
    assert machine == "cpu" or any("dequantized" in kernel.source for kernel in plan(machine, function, *args).kernels)


#: Views of a [64, 64] array of zeros that are assigned in turn. The last of them are left as scatters.
ASSIGNED = {
    "columns": (lambda w: w[:, 1::4], lambda w: w[:, 0::2]),
    "rows and columns": (lambda w: w[1::2, ::2], lambda w: w[8:40], lambda w: w[:, 5]),
    "transposed": (lambda w: w.T[::2], lambda w: w[:32][1::2, 3:]),
    "reversed and ragged": (lambda w: w[::2], lambda w: w[::-1, :9], lambda w: w[:, 2::3]),
}


@pytest.mark.shared
@pytest.mark.parametrize("name", ASSIGNED)
def test_a_weight_may_be_assembled_from_slices(name, device):
    def linear(xp, x, *parts):
        weight = xp.zeros((64, 64), dtype=x.dtype)
        for view, part in zip(ASSIGNED[name], parts, strict=True):
            view(weight)[...] = part
        return x @ weight

    parts = [integers(*view(np.zeros((64, 64))).shape, dtype=np.int8, seed=i) for i, view in enumerate(ASSIGNED[name])]
    function, args = fw.jit(lambda *args: linear(fw, *args)), (integers(5, 64, dtype=np.float32), *parts)
    assert_same(call(device, function, *args), linear(np, *args), signed_zeros=False)
    assert (len(plan(device, function, *args).kernels) == 1) == (name != "reversed and ragged")
