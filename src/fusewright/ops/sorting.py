"""Sorting, top-k, binary search, and sampling from the likeliest tokens."""

from __future__ import annotations

from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import ArgumentError, OutOfRangeError, ShapeError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Failure
from fusewright.ir.sorting import Order, Search, Sort
from fusewright.ops import casts, indexing, keys, nn, number, reductions, scans, views
from fusewright.ops.array import Array, as_array, described, normalize_axis
from fusewright.ops.creation import asarray, iota, zeros, zeros_like
from fusewright.ops.elementwise import where
from fusewright.ops.pointwise import checked
from fusewright.ops.trace import current, guards, operation

__all__ = ["argsort", "sample", "searchsorted", "sort", "top_k"]

#: Up to this many values in a row are placed by selects, which fuse with their consumers as a scatter cannot.
_FEW_INDICES = 8
_RULE_FOR_SAMPLES = "sample needs uniform numbers in [0, 1], and rows of logits whose greatest element is finite."


def first_in_order(x: Array, order: Order, count: Index) -> tuple[Array, Array]:
    """The first `count` elements of each row after a stable sort, and their indices as int32."""
    shape = (*x.extents[:-1], count)
    if 0 in shape or x.extents[-1] == 1:
        return views.sliced(x, x.ndim - 1, 0, count).copy(), zeros(shape, dtype=dt.int32)
    elements = casts.convert(x, dt.uint8 if x.dtype is dt.bool_ else x.dtype)
    values = Sort((elements.node,), shape, elements.dtype, order, "values")
    indices = values.sibling("indices")
    current().ranges[indices] = x.extents[-1]
    return casts.convert(Array(values), x.dtype), Array(indices)


def sorted_along(x: Array, axis: int, descending: bool, count: Index | None = None) -> tuple[Array, Array]:
    """As `first_in_order` along any axis, with int64 indices. By default it gives every element."""
    length, order = x.extents[axis], Order(bool(descending), 1 if x.dtype is dt.bool_ else x.dtype.bits)
    if count is not None and not (guards().at_most(0, count) and guards().at_most(count, length)):
        raise ArgumentError(f"k is {guards().shown(count)}, but it must lie in [0, {guards().shown(length)}].")
    found = first_in_order(views.moveaxis(x, axis, -1), order, length if count is None else guards().extent(count))
    values, indices = (views.moveaxis(part, -1, axis) for part in found)
    indices = casts.convert(indices, dt.int64)
    current().ranges[indices.node] = length
    return values.copy(), indices


def sort_by_index(x: Array, bound: Index) -> tuple[Array, Array]:
    """Sorts rows of integers in [0, bound) stably, by only the bits that they use. The indices are int32."""
    bound = guards().resolve(bound)
    bits = 31 if guards().is_unknown(bound) else max(1, (guards().value(bound) - 1).bit_length())
    guards().at_most(bound, 1 << bits)
    narrow = casts.convert(x, dt.int32 if bits < dt.int32.bits else dt.int64)
    values, indices = first_in_order(narrow, Order(False, bits), x.extents[-1])
    values = casts.convert(values, x.dtype)
    current().ranges[values.node] = bound
    return values, indices


def with_values_at(x: Array, axis: int, indices: Array, values: Array) -> Array:
    """x with the values at these indices along an axis. The indices of each row are distinct and in range."""
    if 0 in values.extents:
        return x
    if not guards().at_most(values.extents[axis], _FEW_INDICES):
        return Array(indexing.scatter(x, values, asarray(True), indexing.along_axis(indices, axis)))
    places = casts.convert(iota(x.extents, axis), dt.int32)
    for position in range(guards().fix(values.extents[axis])):
        index, value = (views.sliced(part, axis, position, 1) for part in (indices, values))
        x = where(places == casts.convert(index, dt.int32), value, x)
    return x


def sort_cotangent(node: Sort, g: Array) -> Array:
    return with_values_at(zeros_like(Array(node.args[0])), g.ndim - 1, Array(node.sibling("indices")), g)


def search(rows: Array, queries: Array, right: bool = False) -> Array:
    """A binary search of each sorted row for its queries, as int32. One row alone serves queries of any shape."""
    if not rows.ndim or (rows.ndim > 1 and not views.same_extents(rows.extents[:-1], queries.extents[:-1])):
        raise ShapeError(
            f"cannot search shape {described(rows.extents)} for shape {described(queries.extents)}: the sorted "
            "array must have one axis, or differ from the queries only in its last."
        )
    if 0 in rows.extents or 0 in queries.extents:
        return zeros(queries.extents, dtype=dt.int32)
    flat = views.reshaped(queries, (ix.product(queries.extents),)) if rows.ndim == 1 else queries
    dtype = dt.compute_dtype(casts.promote(rows.dtype, queries.dtype))
    args = tuple(casts.cast(x.node, dtype) for x in (rows, flat))
    return views.reshaped(Array(Search(args, flat.extents, dt.int32, bool(right))), queries.extents).copy()


@operation
def sort(x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """The elements in order along an axis. It is always stable, NaN is greatest, and the two zeros tie."""
    x = as_array(x)
    return sorted_along(x, normalize_axis(axis, x.ndim), descending)[0]


@operation
def argsort(x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """The indices that `sort` takes its elements from."""
    x = as_array(x)
    return sorted_along(x, normalize_axis(axis, x.ndim), descending)[1]


@operation
def top_k(x: Any, /, k: int, *, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    """The k greatest elements along an axis, greatest first, and their indices. Of equal ones, the earlier wins."""
    x = as_array(x)
    return sorted_along(x, normalize_axis(axis, x.ndim), largest, number.as_index(k, "k"))


@operation
def searchsorted(x1: Any, x2: Any, /, *, side: str = "left", sorter: Any = None) -> Array:
    """For each element of x2, the first place (or with side="right", the last) at which it keeps x1 in order."""
    if side not in ("left", "right"):
        raise ArgumentError(f"side must be 'left' or 'right', got {side!r}.")
    x1 = as_array(x1) if sorter is None else indexing.take_along_axis(x1, sorter)
    dtype = casts.result_type(x1, x2)
    rows, queries = (Array(keys.key_of(casts.convert(x, dtype).node, Order(False, dtype.bits))) for x in (x1, x2))
    return casts.convert(search(rows, queries, side == "right"), dt.int64)


@operation
def sample(logits: Any, uniform: Any, /, *, top_k: int | None = None, top_p: Any = None) -> Array:
    """Draws an index along the last axis with the probabilities softmax(logits), from a number in [0, 1) for each row.

    Only the `top_k` likeliest can be drawn, and of those, the fewest whose probabilities reach `top_p`.
    """
    logits = reductions.require_floats(logits, "sample")
    axis = normalize_axis(-1, logits.ndim)
    count = logits.extents[axis] if top_k is None else number.as_index(top_k, "top_k")
    if guards().at_most(count, 0) or logits.extents[axis] == 0:
        raise ArgumentError("sample needs at least one logit to draw from, and a top_k of at least 1.")
    values, indices = sorted_along(logits, axis, True, guards().minimum(count, logits.extents[axis]))
    weights = nn.softmax(casts.widen(values))
    totals = scans.cumulative_sum(weights, axis)
    places = iota(weights.extents, axis)

    def of_each_row(numbers: Any) -> Array:
        numbers = casts.convert(numbers, weights.dtype) if number.is_number(numbers) else as_array(numbers)
        return views.expand_dims(views.expanded(numbers, weights.extents[:-1], "sample"), axis)

    is_kept = weights > 0
    if top_p is not None:
        is_kept = is_kept & ((totals - weights < of_each_row(top_p)) | (places == 0))
    whole = reductions.max(where(is_kept, totals, 0), axis, keepdims=True)
    last = reductions.max(where(is_kept, places, 0), axis, keepdims=True)
    uniform = of_each_row(uniform)
    is_valid = checked((whole > 0) & (uniform >= 0) & (uniform <= 1), Failure(OutOfRangeError, _RULE_FOR_SAMPLES))
    threshold = where(is_valid, whole * uniform, 0)
    drawn = reductions.min(where(is_kept & (totals > threshold), places, last), axis, keepdims=True)
    return views.squeeze(indexing.gather(indices, indexing.along_axis(drawn, axis), drawn.extents), axis).copy()
