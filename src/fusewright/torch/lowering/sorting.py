"""Sorts, selections and binary searches. Where eager leaves the order of equal elements open, ours is stable."""

from typing import Any

from fusewright.ir.errors import ShapeError
from fusewright.ops import casts, indexing, number, reductions, sorting, views
from fusewright.ops.array import Array
from fusewright.ops.elementwise import isnan, minimum, where
from fusewright.torch.lowering.pointwise import promoted
from fusewright.torch.lowering.registry import Op, Result, Unsupported, axis_of, converted, lowers, operand

#: On a GPU, eager selects with a block for each row. With so many rows of this length, that beats our radix sort.
_MANY_ROWS, _LONG_ROW = 128, 32768
#: Up to this many members, `isin` compares with each of them. With more, it sorts them and searches.
_FEW_MEMBERS = 64


def _sorted(x: Array, dim: int, descending: bool, count: Any = None) -> list[Array]:
    rows = x if x.ndim else views.expand_dims(x, 0)
    count = None if count is None else number.as_index(count)
    found = sorting.sorted_along(rows, axis_of(x, dim), descending, count)
    return [part if x.ndim else views.reshape(part, ()) for part in found]


lowers("sort.default")(lambda _, x, dim, descending: _sorted(x, dim, descending))
lowers("sort.stable")(lambda _, x, *, dim, descending, stable=None: _sorted(x, dim, descending))
lowers("topk")(lambda _, x, k, dim, largest, __: _sorted(x, dim, largest, k))


def _last(parts: list[Array], axis: int, keepdim: bool) -> list[Array]:
    if not parts[0].ndim:
        return parts
    last = [views.sliced(part, axis, part.extents[axis] - 1, 1) for part in parts]
    return [part if keepdim else views.squeeze(part, axis) for part in last]


@lowers("kthvalue")
def _kthvalue(op: Op, x: Array, k: Any, dim: int, keepdim: bool) -> Result:
    if k < 1:
        raise ShapeError("k must be at least 1.")
    length = x.shape[dim] if x.ndim else 1
    if op.on_gpu and length > _LONG_ROW and k > _LONG_ROW // 8 and x.size >= _MANY_ROWS * length:
        raise Unsupported("in many long rows, PyTorch's selection is faster than a sort.")
    return _last(_sorted(x, dim, False, k), axis_of(x, dim), keepdim)


@lowers("median.dim")
def _median(op: Op, x: Array, dim: int, keepdim: bool) -> Result:
    """The lower of two middle elements, or the first NaN."""
    values, indices = _kthvalue(op, x, (x.shape[dim] + 1) // 2 if x.ndim else 1, dim, keepdim)
    if x.dtype.kind != "f" or not x.ndim:
        return values, indices
    has_nan = reductions.any(isnan(x), dim, keepdims=keepdim)
    return where(has_nan, float("nan"), values), where(has_nan, reductions.argmax(x, dim, keepdims=keepdim), indices)


@lowers("nanmedian.dim")
def _nanmedian(op: Op, x: Array, dim: int, keepdim: bool) -> Result:
    """NaN sorts last, so the median of the others lies before it."""
    if x.dtype.kind != "f" or not x.ndim:
        return _median(op, x, dim, keepdim)
    axis = axis_of(x, dim)
    if x.extents[axis] == 0:
        raise ShapeError("the axis is empty.")
    counts = reductions.count_nonzero(~isnan(x), axis, keepdims=True)
    middle = indexing.along_axis((where(counts == 0, x.shape[axis], counts) - 1) >> 1, axis)
    return _last([indexing.gather(part, middle, counts.extents) for part in _sorted(x, dim, False)], axis, keepdim)


lowers("median.default")(lambda op, x: _median(op, views.reshape(x, -1), 0, False)[0])
lowers("nanmedian.default")(lambda op, x: _nanmedian(op, views.reshape(x, -1), 0, False)[0])


@lowers("isin.Tensor_Tensor", "isin.Tensor_Scalar")
def _isin(_: Op, x: Array, members: Any, *, assume_unique: bool, invert: bool) -> Result:
    if not isinstance(members, Array):
        found = operand(x, promoted(x, members)) == operand(members, promoted(x, members))
        return ~found if invert else found
    members = views.reshape(members, (members.size,))
    x, members = (operand(y, promoted(x[None], members)) for y in (x, members))
    if members.size <= _FEW_MEMBERS:
        found = reductions.any(x[..., None] == members, -1)
    else:
        members = sorting.sort(members)
        places = minimum(sorting.searchsorted(members, x), members.size - 1)
        found = indexing.gather(members, [places], x.extents) == x
    return ~found if invert else found


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def _searchsorted(
    op: Op, rows: Array, queries: Any, *, out_int32: bool, right: bool, side: Any = None, sorter: Any = None
) -> Result:
    """Eager compares the elements themselves, and not keys, so its search goes right of every NaN."""
    if sorter is not None:
        if not views.same_extents(sorter.extents, rows.extents):
            raise ShapeError("the sorter does not have the tensor's shape.")
        places, _ = indexing.in_range(sorter, rows.extents[-1], wraps=False)
        rows = indexing.gather(rows, indexing.along_axis(places, rows.ndim - 1), rows.extents)
    is_scalar = not isinstance(queries, Array) or not queries.ndim
    own = casts.result_type(queries)
    is_weak = is_scalar and casts.KIND_ORDER[own.kind] <= casts.KIND_ORDER[rows.dtype.kind]
    if not is_weak and number.is_number(queries) and own.kind == "f":
        raise Unsupported("eager compares integers with a float in the default dtype, which may change.")
    dtype = rows.dtype if is_weak else casts.promote(rows.dtype, own)
    return sorting.search(converted(rows, dtype), converted(queries, dtype), right or side == "right")


@lowers("bucketize.Tensor", "bucketize.Scalar")
def _bucketize(op: Op, queries: Any, boundaries: Array, **options: Any) -> Result:
    return _searchsorted(op, boundaries, queries, **options)


@lowers("fusewright::scatter_distinct")
def _scatter_distinct(_: Op, x: Array, dim: int, index: Array, values: Array) -> Result:
    index = views.reshaped(index, index.extents + (1,) * (x.ndim - index.ndim))
    return sorting.with_values_at(x, dim, views.expanded(index, values.extents), values)
