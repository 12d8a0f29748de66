"""Scatters with a reduction and segmented reductions as nodes, with their derivatives."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import ArgumentError
from fusewright.ir.graph import filled
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Node, View
from fusewright.ir.scatter import ScatterReduce, SegmentReduce, combined_dtype, identity
from fusewright.ops import casts, indexing, sorting, views
from fusewright.ops.array import Array
from fusewright.ops.creation import asarray, iota, ones_like, zeros
from fusewright.ops.elementwise import floor_divide, isnan, maximum, where
from fusewright.ops.pointwise import PRIMITIVES, apply

#: Combines an array with values in a mode, at places that the function knows.
Scatterer: TypeAlias = Callable[[Array, Array, str], Array]

_MODES = {"sum": "add", "mean": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def widened(x: Array) -> Array:
    return casts.convert(x, combined_dtype(x.dtype))


def identities(mode: str, dtype: dt.DType, shape: Sequence[Index]) -> Array:
    return Array(filled(identity(mode, dtype), shape))


def combined(x: Array, totals: Array, mode: str) -> Array:
    """Each element of x, combined with the total of its values and rounded."""
    return casts.convert(apply(PRIMITIVES[mode], [widened(x), totals], totals.dtype), x.dtype)


def at(coordinates: Sequence[Array], mask: Array | bool = True) -> Scatterer:
    """Scatters to coordinates that are in range, where the mask holds. Both broadcast to the values' shape."""

    def scatter(x: Array, values: Array, mode: str) -> Array:
        if 0 in x.extents or 0 in values.extents:
            return x.copy()
        operands = [views.expanded(item, values.extents) for item in (widened(values), asarray(mask), *coordinates)]
        return Array(ScatterReduce(tuple(item.node for item in (x, *operands)), x.extents, x.dtype, mode))

    return scatter


def scatter_add(shape: Sequence[Index], terms: Array, places: Sequence[Array]) -> Array:
    """Zeros of a shape, with each term added at its coordinates."""
    return at(places)(zeros(shape, dtype=terms.dtype), terms, "add")


def reduced_into(x: Array, values: Array, scatter: Scatterer, reduce: str, include_self: bool = True) -> Array:
    """x with each target replaced by the reduction of its values. An element that gets no value stays as it is."""
    if reduce not in _MODES:
        raise ArgumentError(f"reduce must be one of {', '.join(map(repr, _MODES))}, got {reduce!r}.")
    mode, wide = _MODES[reduce], widened(x)
    if include_self and reduce != "mean":
        return scatter(x, values, mode)
    if not include_self:
        wide = zeros(x.extents, dtype=wide.dtype) if mode == "add" else identities(mode, wide.dtype, x.extents)
    totals = scatter(wide, values, mode)
    counts = scatter(zeros(x.extents, dtype=dt.int32), ones_like(values, dtype=dt.int32), "add")
    if reduce == "mean":
        divisor = casts.convert(counts + 1 if include_self else maximum(counts, 1), wide.dtype)
        is_float = x.dtype.kind == "f"
        totals = totals / divisor if is_float else floor_divide(widened(casts.convert(totals, x.dtype)), divisor)
    return where(counts > 0, casts.convert(totals, x.dtype), x)


def rows_at(x: Array, rows: Array, axis: int = 0) -> Array:
    """The slices of x at a vector of indices that are in range."""
    shape = views.with_item(x.extents, axis, rows.extents[0])
    return indexing.Selection(shape, axis, {axis: rows}, rows).read(x)


def _only_value(x: Array) -> Array | None:
    """The one number that the array repeats, if it is a broadcast of one."""
    node: Node = x.node
    while isinstance(node, View | Cast):
        node = node.args[0]
    return None if node.shape else x[(0,) * x.ndim]


def segment_reduced(x: Array, axis: int, starts: Array, ends: Array, mode: str, order: Array | None = None) -> Array:
    """Combines each segment of an axis, and leaves the totals unrounded. With `order`, x is gathered by it first.

    The segments' bounds are int32 and in range. They are in order, and do not overlap.
    """
    x, shape = widened(x), views.with_item(x.extents, axis, starts.extents[0])
    nothing = identities(mode, x.dtype, shape)
    if 0 in x.extents or 0 in shape:
        return nothing
    if mode == "add" and (value := _only_value(x)) is not None:
        counts = views.reshaped(ends - starts, views.with_item([1] * x.ndim, axis, shape[axis]))
        return where(counts > 0, casts.convert(counts, x.dtype) * value, nothing)
    outer, inner = ix.product(shape[:axis]), ix.product(shape[axis + 1 :])
    rows = views.reshaped(x, (outer, x.extents[axis], inner))
    rows = rows if order is None else rows_at(rows, order, 1)
    totals = SegmentReduce((rows.node, starts.node, ends.node), (outer, shape[axis], inner), x.dtype, mode, 0, False)
    return views.reshaped(Array(totals), shape)


def grouped(keys: Array, count: Index, bound: Index) -> tuple[Array, Array, Array]:
    """Sorts a vector of keys below `bound`. Returns them, their order, and where each key up to `count` starts."""
    in_order, order = sorting.sort_by_index(casts.convert(keys, dt.int32), bound)
    return in_order, order, sorting.search(in_order, casts.convert(iota(views.as_extents(count + 1), 0), dt.int32))


def by_offsets(axis: int, order: Array, offsets: Array) -> Scatterer:
    """Scatters slices along an axis, at indices that are `grouped` already."""

    def scatter(x: Array, values: Array, mode: str) -> Array:
        return combined(x, segment_reduced(values, axis, offsets[:-1], offsets[1:], mode, order), mode)

    return scatter


def segment_of(rows: Array, starts: Array) -> Array:
    """The last segment that starts at or before each row, or else the first."""
    return maximum(sorting.search(starts, casts.convert(rows, dt.int32), right=True) - 1, 0)


def _cotangents(
    mode: str, g: Array, y: Array, x: Array, values: Array, mask: Array, places: list[Array]
) -> list[Array]:
    """Those of x and of the values, given those of their combination y. Values that tie for an extreme share it."""
    scatter, g, y, x = at(places, mask), widened(g), widened(y), widened(x)

    def spread(z: Array) -> Array:
        return indexing.gather(z, places, values.extents)

    def counted(of_x: Array, of_values: Array) -> Array:
        return scatter(casts.convert(of_x, dt.int32), casts.convert(of_values, dt.int32), "add")

    if mode == "add":
        of_x, of_values = g, spread(g)
    elif mode == "multiply":
        safe_x, safe_values = (where(z == 0, 1, z) for z in (x, values))
        scaled, zero_count = g * scatter(safe_x, safe_values, mode), counted(x == 0, values == 0)
        of_x = where(zero_count > where(x == 0, 1, 0), 0, scaled / safe_x)
        of_values = where(spread(zero_count) > where(values == 0, 1, 0), 0, spread(scaled) / safe_values)
    else:
        keeps_x, is_chosen = (x == y) | isnan(x), (values == spread(y)) | isnan(values)
        share = g / casts.convert(maximum(counted(keeps_x, is_chosen), 1), g.dtype)
        of_x, of_values = where(keeps_x, share, 0), where(is_chosen, spread(share), 0)
    return [of_x, where(mask, of_values, 0)]


def pulled(node: ScatterReduce | SegmentReduce, g: Array) -> list[Array]:
    """The cotangents of the node's first arguments."""
    if isinstance(node, ScatterReduce):
        x, values, mask, *places = map(Array, node.args)
        return _cotangents(node.mode, g, Array(node), x, values, mask, places)
    values, starts, ends = map(Array, node.args)
    rows = iota(values.extents[1:2], 0)
    segments = segment_of(rows, starts)
    is_inside = (rows_at(starts, segments) <= rows) & (rows < rows_at(ends, segments))
    selection = indexing.Selection(values.extents, 1, {1: segments}, is_inside)
    x, mask = identities(node.mode, node.dtype, node.shape), selection.spread(is_inside)
    return _cotangents(node.mode, g, Array(node), x, values, mask, selection.coordinates(3))[1:]
