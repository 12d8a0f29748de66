"""The ops that reduce values by the index that they share: scatters, segments, histograms and embedding bags."""

from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import ArgumentError, OutOfRangeError, ShapeError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Failure
from fusewright.ops import casts, indexing, number, reductions, scatter, views
from fusewright.ops.array import Array, as_array, described, normalize_axis
from fusewright.ops.creation import asarray, full, iota
from fusewright.ops.elementwise import clip, maximum, where
from fusewright.ops.pointwise import checked
from fusewright.ops.trace import guards, operation

__all__ = [
    "bincount", "embedding_bag", "histogram", "scatter_add", "scatter_reduce", "segment_max", "segment_min",
    "segment_prod", "segment_sum",
]  # fmt: skip


def added_at(x: Array, key: tuple[Any, ...], values: Array) -> Array:
    """x with the values added to x[key], once for each time that an index occurs. The key's slices are whole."""
    _, selection = indexing.locate(x, indexing.parse(key))
    assert selection is not None
    while values.ndim > len(selection.shape) and values.extents[0] == 1:
        values = views.squeeze(values, 0)
    return scatter.at(selection.coordinates(x.ndim))(x, views.expanded(values, selection.shape, "a scatter"), "add")


@operation
def scatter_reduce(
    x: Any, indices: Any, values: Any, /, reduce: str, *, axis: int = 0, include_self: bool = True, mode: str = "raise"
) -> Array:
    """A copy of x in which each value is reduced into the element that `take_along_axis` would read for its index.

    `reduce` is "sum", "prod", "max", "min" or "mean". Unless `include_self`, an element that gets any value leaves out
    its old one. The indices and the values broadcast. mode="drop" skips the indices that are out of range.
    """
    x, indices = as_array(x), as_array(indices)
    casts.require_kind(values if number.is_number(values) else asarray(values), x.dtype, "a scattered value")
    position, values = normalize_axis(axis, x.ndim), asarray(values, dtype=x.dtype)
    if mode not in ("raise", "drop"):
        raise ArgumentError(f"mode must be 'raise' or 'drop', got {mode!r}.")
    if indices.ndim != x.ndim:
        raise ShapeError(f"a scatter needs indices with x's {x.ndim} dimensions, got {indices.ndim}.")
    chosen, is_valid = indexing.in_range(indices, x.extents[position], strict=mode == "raise")
    count = views.broadcast_together([chosen, values], "a scatter")[0].extents[position - x.ndim]
    shape = views.with_item(x.extents, position, count)
    chosen, values = (views.expanded(operand, shape, "a scatter") for operand in (chosen, values))
    to_targets = scatter.at(indexing.along_axis(chosen, position), True if mode == "raise" else is_valid)
    return scatter.reduced_into(x, values, to_targets, reduce, include_self)


@operation
def scatter_add(x: Any, indices: Any, values: Any, /, *, axis: int = 0, mode: str = "raise") -> Array:
    """`scatter_reduce` with a sum."""
    return scatter_reduce(x, indices, values, "sum", axis=axis, mode=mode)


def _segments(data: Any, segment_ids: Any, num_segments: Any, mode: str) -> Array:
    data, ids = as_array(data), as_array(segment_ids)
    if not views.same_extents(ids.extents, data.extents[: ids.ndim]):
        raise ShapeError(
            f"the ids have shape {described(ids.extents)} and the data {described(data.extents)}: "
            "the data's first axes must match the ids."
        )
    shape = (*views.as_extents((num_segments,)), *data.extents[ids.ndim :])
    least, greatest = dt.limits(data.dtype)
    empty = full(shape, {"add": 0, "multiply": 1, "maximum": least, "minimum": greatest}[mode], dtype=data.dtype)
    selection = indexing.select(empty, {0: ids}, 0, strict=False, wraps=False)
    return scatter.at(selection.coordinates(empty.ndim), selection.spread(selection.valid))(empty, data, mode)


@operation
def segment_sum(data: Any, segment_ids: Any, /, num_segments: int) -> Array:
    """For each id below `num_segments`, the sum of the slices of `data` that have it. Other ids are dropped.

    The result has the data's dtype, except that bools are counted as int64.
    """
    data = as_array(data)
    return _segments(
        casts.convert(data, dt.int64) if data.dtype is dt.bool_ else data, segment_ids, num_segments, "add"
    )


@operation
def segment_prod(data: Any, segment_ids: Any, /, num_segments: int) -> Array:
    """As `segment_sum`, with a product."""
    return _segments(data, segment_ids, num_segments, "multiply")


@operation
def segment_max(data: Any, segment_ids: Any, /, num_segments: int) -> Array:
    """As `segment_sum`, with the greatest element. An empty segment gives the dtype's least value, or -inf."""
    return _segments(data, segment_ids, num_segments, "maximum")


@operation
def segment_min(data: Any, segment_ids: Any, /, num_segments: int) -> Array:
    """As `segment_sum`, with the least element. An empty segment gives the dtype's greatest value, or inf."""
    return _segments(data, segment_ids, num_segments, "minimum")


def counted(ids: Array, length: Index, weights: Array | None = None) -> Array:
    """How often each id below `length` occurs, or the sum of its weights."""
    if weights is not None:
        return _segments(casts.convert(weights, reductions.total_dtype(weights, None)), ids, number.wrap(length), "add")
    dtype = dt.int32 if guards().allows(number.as_index(ids.size), dt.limits(dt.int32)[1]) else dt.int64
    return casts.convert(_segments(full(ids.extents, 1, dtype=dtype), ids, number.wrap(length), "add"), dt.int64)


@operation
def bincount(x: Any, /, weights: Any = None, *, length: int) -> Array:
    """How often each integer below `length` occurs in x, as int64. Others are dropped.

    With `weights`, it is the sum of each integer's weights, with the dtypes of `sum`.
    """
    x, weights = as_array(x), None if weights is None else as_array(weights)
    if weights is not None and not views.same_extents(weights.extents, x.extents):
        raise ShapeError(f"the weights have shape {described(weights.extents)}, but x has {described(x.extents)}.")
    x = casts.convert(x, dt.uint8) if x.dtype is dt.bool_ else x
    return counted(x, views.as_extents((length,))[0], weights)


@operation
def histogram(x: Any, /, bins: int, range: tuple[float, float], *, weights: Any = None) -> Array:
    """How many elements fall in each of `bins` equal parts of the range, or the sum of their weights.

    As in NumPy, a bin includes its lower edge, and the last bin also its upper edge. The edges have x's dtype, or
    float32 or float64 if that is a narrow float or an integer.
    """
    if not number.is_integer(bins) or bins < 1:
        raise ArgumentError("histogram's bins must be a count of at least 1. For unequal bins, use fw.searchsorted.")
    is_pair = isinstance(range, tuple | list) and len(range) == 2 and all(map(number.is_number, range))
    if not is_pair or not 0 < range[1] - range[0] < float("inf"):
        raise ArgumentError("histogram's range must be two finite numbers, of which the second is the greater.")
    x, (low, high) = casts.widen(as_array(x)), range
    x = x if x.dtype.kind == "f" else casts.convert(x, dt.float64)

    def edge(position: Array) -> Array:
        return casts.convert(casts.convert(position, dt.float64) * ((high - low) / bins) + low, x.dtype)

    guess = clip(casts.convert((x - low) * (bins / (high - low)), dt.int32), 0, bins - 1)
    position = where(x < edge(guess), guess - 1, where((x >= edge(guess + 1)) & (guess < bins - 1), guess + 1, guess))
    return bincount(where((x >= low) & (x <= high), position, -1), weights, length=bins)


def bag_bounds(offsets: Array, count: Index) -> tuple[Array, Array]:
    """Where each bag starts and ends among `count` indices."""
    total = number.wrap(count)
    starts = casts.convert(offsets, dt.int64)
    ends = views.padded(starts[1:], [0], full(starts.extents, total, dtype=dt.int64))
    is_first = iota(starts.extents, 0) == 0
    is_valid = where(is_first, starts == 0, starts >= 0) & (starts <= ends) & (ends <= total)
    message = "a bag's offsets are not valid: they must start at 0, never decrease, and not pass the last index."
    is_valid = checked(is_valid, Failure(OutOfRangeError, message))
    starts, ends = (casts.convert(where(is_valid, bound, 0), dt.int32) for bound in (starts, ends))
    return starts, ends


def bag_sizes(starts: Array, ends: Array, is_kept: Array | None) -> Array:
    """How many of each bag's indices count."""
    if is_kept is None:
        return ends - starts
    return scatter.segment_reduced(casts.convert(is_kept, dt.int32), 0, starts, ends, "add")


def bags_of(rows: Array, starts: Array, ends: Array, reduce: str, is_kept: Array | None) -> Array:
    """The "sum", "mean" or "max" of each bag's rows, unrounded. An empty bag gives zeros."""
    mode = "maximum" if reduce == "max" else "add"
    if is_kept is not None:
        rows = where(is_kept[:, None], rows, scatter.identities(mode, rows.dtype, ()))
    totals = scatter.segment_reduced(rows, 0, starts, ends, mode)
    if reduce == "sum":
        return totals + 0  # which turns an empty bag's -0.0 into 0.0
    sizes = bag_sizes(starts, ends, is_kept)[:, None]
    if reduce == "max":
        return where(sizes > 0, totals, 0)
    return (totals + 0) / casts.convert(maximum(sizes, 1), rows.dtype)


@operation
def embedding_bag(
    table: Any, indices: Any, offsets: Any = None, /, *, reduce: str = "sum", weights: Any = None, padding: Any = None
) -> Array:
    """The "sum", "mean" or "max" of each bag's rows of the table. The rows are never written to memory.

    A bag is a row of `indices`, or with `offsets`, the part of a vector of them from its offset to the next one.
    `weights` multiply the rows, and the index `padding` counts as absent. An empty bag gives zeros.
    """
    table, indices = reductions.require_floats(table, "embedding_bag"), as_array(indices)
    if reduce not in ("sum", "mean", "max"):
        raise ArgumentError(f"reduce must be 'sum', 'mean' or 'max', got {reduce!r}.")
    if weights is not None and not views.same_extents(as_array(weights).extents, indices.extents):
        raise ShapeError(f"embedding_bag needs weights of the indices' shape, {described(indices.extents)}.")
    offsets = iota(indices.extents[:1], 0) * indices.shape[1] if offsets is None and indices.ndim == 2 else offsets
    if offsets is None or table.ndim != 2 or as_array(offsets).ndim != 1 or as_array(offsets).dtype.kind not in "iu":
        raise ShapeError(
            "embedding_bag takes a matrix, and either a matrix of indices or vectors of indices and offsets."
        )
    flat = views.reshape(indices, (indices.size,))
    is_kept = None if padding is None else flat != padding
    chosen = flat if is_kept is None else where(is_kept, flat, 0)
    rows = casts.widen(indexing.take(table, chosen, axis=0))
    if weights is not None:
        rows = rows * casts.convert(views.reshape(weights, (indices.size, 1)), rows.dtype)
    starts, ends = bag_bounds(as_array(offsets), flat.extents[0])
    return casts.convert(bags_of(rows, starts, ends, reduce, is_kept), table.dtype)
