"""Scatters with a reduction, histograms, and the backward pass of an embedding."""

import math
from collections.abc import Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import OutOfRangeError, ShapeError
from fusewright.ir.nodes import Failure
from fusewright.ops import casts, grouping, indexing, reductions, scatter, views
from fusewright.ops.array import Array
from fusewright.ops.creation import zeros
from fusewright.ops.elementwise import clip, isfinite, maximum, minimum, where
from fusewright.ops.pointwise import checked
from fusewright.torch.lowering.indexing import at_least_1d, element_places, slices_at
from fusewright.torch.lowering.registry import Op, Result, Unsupported, axis_of, converted, lowers, operand

_REDUCTIONS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}
_INFINITE_RANGE = Failure(OutOfRangeError, "the range of histc's elements is not finite.")


def _reduced(x: Array, values: Array, to_targets: scatter.Scatterer, reduce: str, include_self: bool) -> Array:
    if x.dtype is dt.bool_ and reduce == "mean":
        raise Unsupported("it takes a mean of bools.")
    result = scatter.reduced_into(at_least_1d(x), values, to_targets, _REDUCTIONS.get(reduce, reduce), include_self)
    return views.reshaped(result, x.extents)


@lowers("index_reduce")
def _index_reduce(_: Op, x: Array, dim: int, index: Array, values: Array, reduce: str, *, include_self: bool) -> Result:
    base, values = at_least_1d(x), at_least_1d(values)
    selection = slices_at(base, axis_of(x, dim), at_least_1d(index))
    if index.ndim > 1 or not views.same_extents(values.extents, selection.shape):
        raise ShapeError("the source does not have one slice for each index.")
    return _reduced(x, values, scatter.at(selection.coordinates(base.ndim)), reduce, include_self)


@lowers("index_add")
def _index_add(op: Op, x: Array, dim: int, index: Array, values: Array, *, alpha: Any) -> Result:
    if type(alpha) is not int or alpha != 1:
        values = scatter.widened(values) * scatter.widened(operand(alpha, op.dtype))
    return _index_reduce(op, x, dim, index, values, "sum", include_self=True)


@lowers("scatter_add", "scatter_reduce.two", "scatter.reduce", "scatter.value_reduce")
def _scatter_reduce(
    op: Op, x: Array, dim: int, index: Array, values: Any, reduce: str = "sum", *, include_self: bool = True
) -> Result:
    if 0 in index.extents:
        return x
    index, is_number, values = at_least_1d(index), not isinstance(values, Array), converted(values, op.dtype)
    values = views.expanded(values, index.extents) if is_number else at_least_1d(values)[tuple(map(slice, index.shape))]
    if not views.same_extents(values.extents, index.extents):
        raise ShapeError("the index is larger than the source.")
    places = element_places(at_least_1d(x), axis_of(x, dim), index)
    return _reduced(x, values, scatter.at(places), reduce, include_self)


@lowers("put")
def _put(_: Op, x: Array, index: Array, values: Array, accumulate: bool) -> Result:
    flat, index, values = (views.reshape(item, (item.size,)).copy() for item in (x, index, values))
    if not views.same_extents(index.extents, values.extents):
        raise ShapeError("the index and the source have different numbers of elements.")
    result = grouping.added_at(flat, (index,), values) if accumulate else indexing.setitem(flat, index, values)
    return views.reshaped(result, x.extents)


@lowers("max_unpool2d", "max_unpool3d")
def _max_unpool(_: Op, x: Array, indices: Array, sizes: Sequence[int], *__: Any) -> Result:
    """Each index is a position in its own channel's flattened result."""
    if not views.same_extents(x.extents, indices.extents):
        raise ShapeError("the indices do not have the tensor's shape.")
    outer = x.shape[: -len(sizes)]
    result = zeros((math.prod(outer), math.prod(sizes)), dtype=x.dtype)
    x, indices = (views.reshape(part, (result.shape[0], math.prod(x.shape[len(outer) :]))) for part in (x, indices))
    places = dict(enumerate(element_places(result, 1, indices)))
    selection = indexing.select(result, places, 0, strict=False, wraps=False)
    return views.reshape(indexing.assign(result, selection, x), (*outer, *sizes))


def _clamped(x: Array, indices: Sequence[Array | None]) -> tuple[Any, ...]:
    """A key with each index moved into range. A negative one still counts from the end."""
    if any(index is not None and index.dtype.kind != "i" for index in indices):
        raise Unsupported("an index is not a signed integer.")
    pairs = zip(indices, x.shape, strict=False)
    return tuple(slice(None) if index is None else clip(index, -length, length - 1) for index, length in pairs)


lowers("_unsafe_masked_index")(
    lambda op, x, mask, indices, fill: where(mask, x[_clamped(x, indices)], converted(fill, op.dtype))
)


@lowers("_unsafe_masked_index_put_accumulate")
def _masked_accumulate(_: Op, x: Array, mask: Array, indices: Sequence[Array | None], values: Array) -> Result:
    return x if 0 in x.extents else grouping.added_at(x, _clamped(x, indices), where(mask, values, False))


@lowers("fusewright::sort_index")
def _sort_index(_: Op, index: Array, length: Any, wraps: bool) -> Result:
    (count,) = views.as_extents((length,))
    return scatter.grouped(indexing.in_range(index, count, wraps=wraps)[0], count, count)[1:]


@lowers("fusewright::sorted_index_reduce")
def _sorted_index_reduce(
    _: Op, x: Array, dim: int, order: Array, offsets: Array, values: Array, reduce: str, include_self: bool
) -> Result:
    return _reduced(x, values, scatter.by_offsets(dim, order, offsets), reduce, include_self)


def table_gradient(rows: Array, ids: Array, count: Any, padding: int, by_frequency: bool) -> Array:
    """The gradient of a table with `count` rows, from that of each row that was looked up."""
    table = zeros((count, rows.shape[-1]), dtype=rows.dtype)
    if not views.same_extents(rows.extents[:-1], ids.extents):
        raise ShapeError("the gradient does not have one row for each index.")
    selection = slices_at(table, 0, ids)
    is_kept = True if padding < 0 else selection.spread(ids != padding)
    to_rows = scatter.at(selection.coordinates(2), is_kept)
    return scatter.reduced_into(table, rows, to_rows, "mean" if by_frequency else "sum", not by_frequency)


lowers("embedding_dense_backward")(lambda _, *args: table_gradient(*args))


@lowers("histc")
def _histc(_: Op, x: Array, bins: int, low: Any, high: Any) -> Result:
    """If the limits are equal, the range is that of the elements, and if those are equal too, 1 more on each side."""
    if dt.is_narrow(x.dtype):
        raise Unsupported(f"eager rounds its positions and its counts to {x.dtype}.")
    x = x if x.dtype.kind == "f" else casts.convert(x, dt.int64)
    start, end = converted(low, x.dtype), converted(high, x.dtype)
    if low == high and 0 not in x.extents:
        start, end = reductions.min(x), reductions.max(x)
        if x.dtype.kind == "f":
            start = where(checked(isfinite(start) & isfinite(end), _INFINITE_RANGE), start, 0)
    start, end = where(start == end, start - 1, start), where(start == end, end + 1, end)
    scaled = (x - start) * bins
    position = casts.convert(scaled / (end - start) if x.dtype.kind == "f" else scaled // (end - start), dt.int32)
    position = where((x >= start) & (x <= end), minimum(maximum(position, 0), bins - 1), -1)
    return grouping.counted(position, views.as_extents((bins,))[0])
