"""Ops that number the elements which a mask selects, by a prefix sum. No result's size depends on the values."""

import math
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import OutOfRangeError
from fusewright.ir.nodes import Broadcast, Failure
from fusewright.ops import casts, indexing, number, scans, views
from fusewright.ops.array import Array
from fusewright.ops.creation import full, iota
from fusewright.ops.elementwise import where
from fusewright.ops.pointwise import checked
from fusewright.ops.trace import guards
from fusewright.torch.lowering.registry import Op, Result, lowers

_SHORT_SOURCE = Failure(OutOfRangeError, "masked_scatter's source has fewer elements than its mask selects.")


def _ranks(mask: Array) -> Array:
    """For each true element, how many come before it. A mask that repeats along its last axes is scanned only once."""
    distinct = mask.node.args[0].shape if isinstance(mask.node, Broadcast) else mask.extents
    outer = max((axis + 1 for axis, length in enumerate(distinct) if length != 1), default=0)
    shape = ix.product(mask.extents[:outer]), ix.product(mask.extents[outer:])
    firsts = views.reshaped(mask[(..., *[0] * (mask.ndim - outer))], shape[:1])
    counts = scans.cumulative_sum(firsts, dtype=dt.int32 if guards().allows(shape[0], 2**31) else dt.int64)
    rows = casts.convert(counts, dt.int64) - 1
    return views.reshaped(rows[:, None] * number.wrap(shape[1]) + iota(shape, 1), mask.extents)


@lowers("masked_scatter")
def _masked_scatter(_: Op, x: Array, mask: Array, source: Array) -> Result:
    x, mask = views.broadcast_arrays(x, mask)
    if 0 in x.extents:
        return x
    ranks = _ranks(mask)
    is_taken = checked(~mask | (ranks < source.size), _SHORT_SOURCE) & mask
    taken = indexing.gather(views.reshape(source, (source.size,)), [where(is_taken, ranks, 0)], x.extents)
    return where(is_taken, taken, x)


def _compacted(x: Array, mask: Array, count: Any, fill: int) -> Array:
    """The first `count` of the elements that the mask selects, followed by `fill` if there are fewer."""
    x, mask = views.broadcast_arrays(x, mask)
    result = full((count,), fill, dtype=x.dtype)
    if 0 in (*x.extents, *result.extents):
        return result
    ranks = _ranks(mask)
    is_taken = mask & (ranks < count)
    return Array(indexing.scatter(result, x, is_taken, [where(is_taken, ranks, 0)]))


lowers("masked_scatter_backward")(
    lambda _, g, mask, shape: views.reshape(_compacted(g, mask, math.prod(shape), 0), shape)
)


@lowers("nonzero_static")
def _nonzero_static(_: Op, x: Array, *, size: int, fill_value: int) -> Result:
    if 0 in x.extents or not x.ndim:
        return full((size, x.ndim), fill_value)
    is_nonzero = views.reshape(casts.convert(x, dt.bool_), -1)
    places = _compacted(iota(is_nonzero.extents, 0), is_nonzero, size, -1)
    rest, coordinates = places, list[Array]()
    for length in reversed(x.shape[1:]):
        rest, coordinates = rest // length, [rest % length, *coordinates]
    return where((places >= 0)[:, None], views.stack([rest, *coordinates], axis=1), fill_value)
