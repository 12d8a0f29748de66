"""PyTorch's matmuls with int8 and int4 weights, as views, shifts and an ordinary matmul."""

import functools
from typing import Any

import torch

from fusewright.ir import dtypes as dt
from fusewright.ops import casts, linalg, packing, views
from fusewright.ops.array import Array
from fusewright.ops.elementwise import fma
from fusewright.torch.lowering.registry import Op, Result, lowers

#: A code of 4 bits stands for itself less this, before its scale and zero point apply.
_INT4_MIDPOINT = 8


@lowers("_weight_int8pack_mm")
def _int8_matmul(_: Op, x: Array, weight: Array, scales: Array) -> Result:
    return linalg.matmul(x, casts.convert(weight, x.dtype).mT, dtype=dt.float32) * casts.widen(scales)


def _dequantized(codes: Array, group_size: Any, scales_and_zeros: Array, dtype: dt.DType) -> Array:
    """The weight for codes of shape [N, K]. `scales_and_zeros` is [K / group_size, N, 2]."""
    n, k = codes.shape
    groups = views.reshape(codes, (n, k // group_size, group_size))
    steps = casts.convert(casts.convert(groups, dt.int32) - _INT4_MIDPOINT, dtype)
    scales, zeros = (casts.convert(scales_and_zeros[..., i].mT[..., None], dtype) for i in range(2))
    return views.reshape(fma(steps, scales, zeros), (n, k))


@lowers("_weight_int4pack_mm")
def int4_matmul_for_gpu(_: Op, x: Array, words: Array, group_size: Any, scales_and_zeros: Array) -> Result:
    """The words are in the order of mma.sync's B fragments: [N / 8, K / (32 * words_per_lane), 32, words_per_lane].

    Lane 4 * n + q has row n of its tile. Each of its words covers 32 values of K, of which it holds those at
    8 * j + 2 * q + h, for j below 4 and h below 2, in field 4 * h + j. Eager rounds the weight to bfloat16.
    """
    row_tiles, k_tiles, _lanes, words_per_lane = words.shape
    codes = views.reshape(packing.fields(words, 4), (row_tiles, k_tiles, 8, 4, words_per_lane, 2, 4))
    row_tile, k_tile, n, q, word, h, j = range(7)
    codes = views.reshape(views.permute_dims(codes, (row_tile, n, k_tile, word, j, q, h)), (8 * row_tiles, -1))
    return linalg.matmul(x, _dequantized(codes, group_size, scales_and_zeros, x.dtype).mT)


@functools.cache
def _cpu_layout() -> tuple[int, bool]:
    """How many rows of the weight form a block, and whether a byte pairs rows from its two halves or else neighbours.

    Both depend on the instruction set that PyTorch chose, so they are read from what it makes of a known weight.
    """
    codes = torch.zeros(256, 2, dtype=torch.int32, device="cpu")
    codes[:, 1], codes[1, 0] = 15, 1
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1).flatten().tolist()
    return 2 * packed.index(0xFF), packed[0] == 0


def _block_codes(packed: Array, block_rows: Any, pairs_halves: bool) -> Array:
    """The codes [N, K] of whole blocks. A block's bytes are [K, block_rows / 2]."""
    n, k = packed.shape[0], 2 * packed.shape[1]
    codes = packing.fields(views.reshape(packed, (n // block_rows, k, block_rows // 2)), 4)
    return views.reshape(views.permute_dims(codes, (0, 3, 2, 1) if pairs_halves else (0, 2, 3, 1)), (n, k))


@lowers("_weight_int4pack_mm_for_cpu")
def _int4_matmul_for_cpu(_: Op, x: Array, packed: Array, group_size: Any, scales_and_zeros: Array) -> Result:
    """Eager keeps the weight in float32. Rows that do not fill a block form a shorter one, which pairs neighbours."""
    block_rows, pairs_halves = _cpu_layout()
    n = packed.shape[0]
    tail = n % block_rows
    parts = []
    for rows, layout in ((slice(n - tail), (block_rows, pairs_halves)), (slice(n - tail, n), (tail, False))):
        if packed[rows].shape[0]:
            weight = _dequantized(
                _block_codes(packed[rows], *layout), group_size, scales_and_zeros[:, rows], dt.float32
            )
            parts.append(linalg.matmul(casts.widen(x), weight.mT))
    return parts[0] if len(parts) == 1 else views.concat(parts, axis=1)
