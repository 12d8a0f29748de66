"""Linear layers with weights of few bits, in the layouts of published checkpoints.

Each maker draws codes and scales, packs them, and returns a `Layer`. The exact weight comes from the codes, so it does
not depend on the layer's own unpacking.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

aten = torch.ops.aten
FLOAT4 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
AWQ_ORDER, AWQ_INVERSE = [0, 2, 4, 6, 1, 3, 5, 7], [0, 4, 1, 5, 2, 6, 3, 7]


class Layer(NamedTuple):
    linear: Callable  # of x and the tensors
    tensors: tuple
    weight: torch.Tensor  # [N, K] in float64


def _scales(*shape, dtype):
    return (torch.rand(shape) * 0.02 + 0.01).to(dtype)


def _spread(x, size):
    """A number for each group along K, as one for each element, in float64."""
    return x.double().repeat_interleave(size, 1)


def packed(codes, dtype, bits=4):
    """Neighbours along the last axis in one word, the first in its lowest bits."""
    count = 8 * dtype.itemsize // bits
    return sum(codes[..., i::count].long() << bits * i for i in range(count)).to(dtype).contiguous()


def int8(n, k, dtype):
    codes, scales = torch.randint(-128, 128, (n, k), dtype=torch.int8), _scales(n, dtype=dtype)
    return Layer(lambda x, w, s: F.linear(x, w.to(x.dtype)) * s, (codes, scales), codes * scales.double()[:, None])


def int8_op(n, k, dtype):
    return int8(n, k, dtype)._replace(linear=lambda x, w, s: aten._weight_int8pack_mm(x, w, s))


def int4(n, k, dtype, group=128):
    def linear(x, pairs, scales):
        codes = torch.stack([pairs & 15, pairs >> 4], -1).view(*scales.shape, group)
        return F.linear(x, ((codes.to(x.dtype) - 8) * scales[..., None]).flatten(1))

    codes, scales = torch.randint(16, (n, k)), _scales(n, k // group, dtype=dtype)
    return Layer(linear, (packed(codes, torch.uint8), scales), (codes - 8) * _spread(scales, group))


def tile_packed(codes, k_tiles):
    """The layout of `_convert_weight_to_int4pack`, one field at a time."""
    n, k = codes.shape
    shape = (n // 8, k // (16 * k_tiles), 32, k_tiles // 2)
    tile, outer, lane, word = torch.meshgrid(*(torch.arange(length) for length in shape), indexing="ij")
    row, start = 8 * tile + lane // 4, 16 * (outer * k_tiles + 2 * word) + 2 * (lane % 4)
    offsets = [0, 8, 16, 24, 1, 9, 17, 25]
    return sum(codes[row, start + offset] << 4 * field for field, offset in enumerate(offsets)).int()


def int4_op(n, k, dtype, group=128, k_tiles=8, on_gpu=False):
    codes, scales = torch.randint(16, (n, k)), _scales(n, k // group, dtype=dtype)
    zeros = (torch.randn(n, k // group) * 0.02).to(dtype)
    both = torch.stack([scales.T, zeros.T], -1).contiguous()
    words = tile_packed(codes, k_tiles) if on_gpu else aten._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    op = aten._weight_int4pack_mm if on_gpu else aten._weight_int4pack_mm_for_cpu
    weight = (codes - 8) * _spread(scales, group) + _spread(zeros, group)
    return Layer(lambda x, w, s: op(x, w, group, s), (words, both), weight)


def gptq(n, k, dtype, group=128, bits=4, order="none"):
    """Words run along K. Zero points are packed along N, less one. `order` is how a row of K finds its group."""

    def linear(x, words, zeros, scales, shifts, groups):
        count, mask = 32 // bits, 2**bits - 1
        small = torch.int16 if bits == 8 else torch.int8
        zeros = (zeros[:, :, None].expand(-1, -1, count) >> shifts).to(small) & mask
        zeros = (zeros + 1).reshape(scales.shape)
        codes = (words[:, None].expand(-1, count, -1) >> shifts[:, None]).to(small) & mask
        if order == "none":
            weight = scales[:, None] * (codes.reshape(-1, group, n) - zeros[:, None])
        else:
            weight = scales[groups.long()] * (codes.reshape(k, n) - zeros[groups.long()])
        return x @ weight.reshape(k, n)

    codes, zeros = torch.randint(2**bits, (n, k)), torch.randint(2**bits - 1, (k // group, n))
    scales, groups = _scales(k // group, n, dtype=dtype), torch.arange(k) // group
    groups = groups[torch.randperm(k)] if order == "activations" else groups
    words, shifts = packed(codes, torch.int32, bits).T.contiguous(), torch.arange(0, 32, bits, dtype=torch.int32)
    weight = (codes - zeros[groups].T - 1) * scales[groups].T.double()
    return Layer(linear, (words, packed(zeros, torch.int32, bits), scales, shifts, groups.int()), weight)


def awq(n, k, dtype, group=128):
    """Words run along N, with the even columns in their lower halves."""

    def unpacked(words):
        shifts = torch.arange(0, 32, 4, device=words.device)
        codes = (words[:, :, None] >> shifts).to(torch.int8).view(len(words), -1)
        order = torch.arange(n, dtype=torch.int32, device=words.device).view(-1, 8)[:, AWQ_INVERSE]
        return codes[:, order.view(-1)] & 15

    def linear(x, words, zeros, scales):
        steps = unpacked(words) - unpacked(zeros).repeat_interleave(group, dim=0)
        return x @ (steps * scales.repeat_interleave(group, dim=0))

    def interleaved(codes):
        return packed(codes.view(len(codes), -1, 8)[..., AWQ_ORDER].flatten(1), torch.int32)

    codes, zeros = torch.randint(16, (k, n)), torch.randint(16, (k // group, n))
    scales = _scales(k // group, n, dtype=dtype)
    weight = (codes.T - _spread(zeros.T, group)) * _spread(scales.T, group)
    return Layer(linear, (interleaved(codes), interleaved(zeros), scales), weight)


def mxfp4(n, k, dtype):
    """Blocks of 32 float4 values share a power of two."""

    def linear(x, blocks, exponents):
        table = torch.tensor(FLOAT4, dtype=x.dtype, device=x.device)
        blocks, exponents = blocks.reshape(-1, 16), exponents.reshape(-1, 1).to(torch.int32) - 127
        weight = torch.empty(len(blocks), 32, dtype=x.dtype, device=x.device)
        weight[:, 0::2] = table[(blocks & 15).long()]
        weight[:, 1::2] = table[(blocks >> 4).long()]
        torch.ldexp(weight, exponents, out=weight)
        return F.linear(x, weight.view(n, k))

    codes, exponents = torch.randint(16, (n, k)), torch.randint(118, 124, (n, k // 32), dtype=torch.uint8)
    weight = torch.tensor(FLOAT4)[codes] * _spread(2 ** (exponents.double() - 127), 32)
    return Layer(linear, (packed(codes, torch.uint8).view(n, -1, 16), exponents), weight)


def nf4(n, k, dtype, block=64):
    """Codes index a table of a normal distribution's quantiles. The first of a pair is in the upper half."""

    def linear(x, pairs, table, scales):
        values = table[torch.stack([pairs >> 4, pairs & 15], -1).long()].view(-1, block)
        return F.linear(x, (values * scales[:, None]).to(x.dtype).view(n, k))

    table = torch.special.ndtri(torch.linspace(0.03, 0.97, 16))
    codes, scales = torch.randint(16, (n, k)), _scales(n * k // block, dtype=torch.float32)
    pairs = packed(codes.view(-1, 2).flip(1), torch.uint8).flatten()
    return Layer(linear, (pairs, table, scales), table[codes] * _spread(scales.view(n, -1), block))


def fp8_blocks(n, k, dtype, block=128):
    """Each square block has a scale, and those at the edges are cut short."""

    def linear(x, values, scales):
        scales = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:n, :k]
        return F.linear(x, (values.float() * scales).to(x.dtype))

    values, scales = (
        torch.randn(n, k).to(torch.float8_e4m3fn),
        _scales(-(-n // block), -(-k // block), dtype=torch.float32),
    )
    each = scales[torch.arange(n)[:, None] // block, torch.arange(k) // block]
    return Layer(linear, (values, scales), values.double() * each)


FORMATS = {
    "int8": int8,
    "int8 op": int8_op,
    "int4": int4,
    "int4 op": int4_op,
    "gptq": gptq,
    "gptq g_idx": functools.partial(gptq, order="sorted"),
    "gptq act-order": functools.partial(gptq, order="activations"),
    "awq": awq,
    "mxfp4": mxfp4,
    "nf4": nf4,
    "fp8 blocks": fp8_blocks,
}


def make(name, n, k, dtype, device):
    options = {"on_gpu": device == "cuda"} if name == "int4 op" else {}
    with torch.device(device):
        return FORMATS[name](n, k, dtype, **options)
