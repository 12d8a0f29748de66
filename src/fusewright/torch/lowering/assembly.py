"""Ops that cut, pad and join tensors, and that are compositions of the simpler views."""

from collections.abc import Sequence

from fusewright.ir.errors import ShapeError
from fusewright.ops import views
from fusewright.ops.array import Array
from fusewright.ops.creation import zeros
from fusewright.torch.lowering.registry import Op, Result, axis_of, converted, lowers
from fusewright.torch.lowering.views import along


@lowers("narrow_copy")
def _narrow(_: Op, x: Array, dim: int, start: int, length: int) -> Result:
    start = start + x.shape[dim] if start < 0 else start
    if start < 0 or length < 0 or start + length > x.shape[dim]:
        raise ShapeError("the slice does not lie inside the tensor.")
    return x[along(x, dim, slice(start, start + length))]


@lowers("block_diag")
def _block_diagonal(op: Op, parts: Sequence[Array]) -> Result:
    blocks = [converted(x, op.dtype)[(None,) * (2 - x.ndim)] for x in parts]
    result = zeros([sum(block.shape[axis] for block in blocks) for axis in (0, 1)], dtype=op.dtype)
    corner = views.as_extents((0, 0))
    for block in blocks:
        result = views.padded(block, corner, result)
        corner = tuple(start + length for start, length in zip(corner, block.extents, strict=True))
    return result


@lowers("_chunk_cat")
def _chunk_cat(_: Op, parts: Sequence[Array], dim: int, count: int) -> Result:
    """Pads each tensor so that it splits into `count` equal chunks along `dim`. Row i joins every tensor's chunk i."""
    axis, rows = axis_of(parts[0], dim), []
    for x in parts:
        length = (x.shape[axis] + count - 1) // count * count
        around = zeros((*x.shape[:axis], length, *x.shape[axis + 1 :]), dtype=x.dtype)
        rows.append(views.reshape(views.padded(x, [0] * x.ndim, around), (*x.shape[:axis], count, -1)))
    return views.concat(rows, axis=-1)
