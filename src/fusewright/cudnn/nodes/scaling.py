"""Quantisation with a scale for each block."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.cudnn import strides
from fusewright.cudnn.description import Link
from fusewright.cudnn.enums import moe_grouped_matmul_mode, tensor_reordering
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.cudnn.formats import Format
from fusewright.cudnn.nodes.operands import Groups
from fusewright.cudnn.registry import node
from fusewright.cudnn.storage import TILE_ROWS, Blocks
from fusewright.cudnn.strides import listed
from fusewright.cudnn.translate import Call, Output
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import OutOfRangeError
from fusewright.ir.nodes import Failure
from fusewright.ops import casts, indexing, reductions, views
from fusewright.ops.array import Array, described, normalize_axis
from fusewright.ops.elementwise import where
from fusewright.ops.pointwise import checked
from fusewright.ops.trace import guards


def _rounded_up(x: Array, format: Format) -> Array:
    """Rounds a non-negative x up to the format. The next larger float is the one whose bits are greater by 1."""
    if format.dtype.kind != "f" or (format.code and format.code.bits < 8):
        raise GraphError("the scale's data type must be a float of 8 bits or more.")
    near = format.rounded(x)
    if format.code:
        return near
    back = casts.convert(near, x.dtype)
    step = casts.convert((back < x) & (back < format.greatest), dt.unsigned(near.dtype.bits))
    return casts.bitcast(casts.bitcast(near, step.dtype) + step, near.dtype)


@node("::Y", "::scale")
def block_scale_quantize(
    call: Call, input: Array, block_size: int, axis: int | None = None, transpose: bool = False
) -> list[Output]:
    """scale is each block's amax over the largest value that Y can hold, rounded up. Y is input / scale.

    Blocks lie along `axis`, or the last one. With `transpose`, that is the innermost axis of both outputs.
    """
    axis = normalize_axis(-1 if axis is None else axis, input.ndim)
    if block_size < 1 or guards().assume_multiple(input.extents[axis], block_size) != block_size:
        raise GraphError(
            f"block_size {block_size} must divide the length {described(input.extents)[axis]} of axis {axis}."
        )
    dim = input.extents
    blocks = views.reshaped(call.wide(input), (*dim[:axis], dim[axis] // block_size, block_size, *dim[axis + 1 :]))
    amax = reductions.max(abs(blocks), axis + 1, keepdims=True)
    scale = _rounded_up(amax / call.format(call.output()).greatest, call.format(call.output(1)))
    y = views.reshaped(where(call.wide(scale) == 0, 0, blocks / call.wide(scale)), dim)
    scale, order = views.squeeze(scale, axis + 1), call.form(call.operand("input")).order
    cut = order.index(axis) + 1 if transpose else 0
    order = order[cut:] + order[:cut]
    return [
        Output(y, strides.dense(dim, order).stride) if transpose else call.like(y, "input"),
        Output(scale, strides.dense(scale.extents, order).stride, Blocks(axis)),
    ]


def block_scales(
    call: Call,
    name: str,
    link: Link,
    x: Array,
    sizes: Sequence[int],
    joins_batch: bool = False,
    rows: Array | None = None,
) -> Array:
    """Reads one scale for each block of x, whose last axes have blocks of these sizes. The tensor may be padded.

    `rows` says which of the tensor's rows belongs to each of x's, if that is not the one in the same place.
    """
    sizes = [1] * (x.ndim - len(sizes)) + list(sizes)
    if len(sizes) != x.ndim or min(sizes, default=0) < 1:
        raise GraphError(f"block sizes {sizes} must be positive, with at most one for each of {x.ndim} axes.")
    along = max(reversed(range(x.ndim)), key=lambda axis: sizes[axis])
    scales = call.read(link.index, Blocks(along, joins_batch))
    wanted = [ix.ceil_div(guards().resolve(length), size) for length, size in zip(x.extents, sizes, strict=True)]
    fits = scales.ndim == x.ndim and all(
        own == 1 or (guards().equal(own, count) if axis < x.ndim - 2 else guards().at_most(count, own))
        for axis, (own, count) in enumerate(zip(scales.extents, wanted, strict=True))
    )
    if not fits:
        raise GraphError(
            f"{name} has dim {listed(scales)}, and blocks of {sizes} in {listed(x)} need {listed(wanted)}."
        )
    if rows is not None:
        rule = f"{name} has too few rows. In F8_128x4, each group of tokens starts on a new tile of {TILE_ROWS} rows."
        is_there = checked(rows < scales.shape[-2], Failure(OutOfRangeError, rule))
        scales = indexing.take(scales, where(is_there, rows, 0), axis=-2)
    for axis, count in enumerate(wanted):
        scales = scales if scales.extents[axis] == 1 else views.sliced(scales, axis, 0, count)
    return scales


def repeated_scales(scales: Array, x: Array, sizes: Sequence[int]) -> Array:
    """Repeats the scales of x's blocks, so that they broadcast to x."""
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        if size > 1 and scales.extents[axis] != 1:
            scales = views.sliced(views.repeat(scales, size, axis=axis), axis, 0, x.extents[axis])
    return scales


def _rows_of_grouped_tokens(call: Call, x: Array, descale: Link, sizes: Sequence[int]) -> Array | None:
    """If x holds a grouped matmul's tokens and its scales are tiled, the row of the scales for each token."""
    is_tiled = call.attrs(descale.index).reordering is tensor_reordering.F8_128x4
    if not is_tiled or x.ndim != 3 or math.prod(sizes[:-1]) != 1:
        return None
    offsets = {
        op.arguments["first_token_offset"].index
        for op in call.description.nodes
        if op.kind == "moe_grouped_matmul"
        and op.arguments["token"].index == call.output()
        and op.arguments["mode"] is not moe_grouped_matmul_mode.GATHER
    }
    if len(offsets) > 1:
        raise cudnnGraphNotSupportedError(
            "the layout of its descale depends on the groups of tokens, and its output is grouped in several ways. "
            "Give each moe_grouped_matmul the same first_token_offset."
        )
    if not offsets:
        return None
    return Groups("first_token_offset", call.read(offsets.pop()), x.extents[1]).padded_rows(TILE_ROWS)


@node("::Y")
def block_scale_dequantize(
    call: Call, input: Array, descale: Link, block_size: list[int] | int, is_negative_scale: bool = False
) -> Output:
    """input times its blocks' descales, which may be negative in any case. The output must be virtual.

    `block_size` is for the last axes. A single one is for the last axis along which descale is shorter.
    Where the output is the tokens of a `moe_grouped_matmul`, each group's descales in F8_128x4 start on a new tile.
    """
    if not call.attrs(call.output()).is_virtual:
        raise GraphError("its output must be virtual. Pass it through identity to store it.")
    sizes = [block_size] if isinstance(block_size, int) else list(block_size)
    if len(sizes) == 1:
        own = call.declared(descale.index)[0] or call.form(descale.index).dim
        pairs = enumerate(zip(reversed(own), reversed(input.extents), strict=False))
        sizes += [1] * next((back for back, (few, all) in pairs if not guards().at_most(all, few)), 0)
    if not sizes:
        raise GraphError("block_size is empty. Give one for each of the last axes.")
    for axis, size in zip(reversed(range(input.ndim)), reversed(sizes), strict=False):
        guards().assume_multiple(input.extents[axis], max(size, 1))
    rows = _rows_of_grouped_tokens(call, input, descale, sizes)
    scales = call.wide(block_scales(call, "descale", descale, input, sizes, rows=rows))
    return call.like(call.wide(input) * repeated_scales(scales, input, sizes), "input")
