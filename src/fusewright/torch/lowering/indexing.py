"""Reading and writing by index. Only Python-style indexing, `take` and `index_fill` accept negative indices."""

from collections.abc import Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import ShapeError
from fusewright.ir.graph import viewed
from fusewright.ir.nodes import Broadcast, Input, Node, Scatter, Slice
from fusewright.ops import grouping, indexing, views
from fusewright.ops.array import Array
from fusewright.ops.creation import asarray, iota, zeros
from fusewright.ops.elementwise import where
from fusewright.ops.trace import guards
from fusewright.torch.lowering.registry import Op, Result, Unsupported, axis_of, converted, lowers
from fusewright.torch.lowering.views import along, into_zeros


def at_least_1d(x: Array) -> Array:
    """A copy with at least one axis."""
    return x.copy() if x.ndim else views.expand_dims(x.copy(), 0)


def slices_at(x: Array, axis: int, index: Array, wraps: bool = False) -> indexing.Selection:
    return indexing.select(x, {axis: index}, axis, wraps=wraps)


lowers("embedding")(lambda _, table, ids, *__: slices_at(table, 0, ids).read(table))
lowers("take")(lambda _, x, index: views.reshape(x, (x.size,))[index])


@lowers("index_select")
def _index_select(_: Op, x: Array, dim: int, index: Array) -> Result:
    taken = slices_at(at_least_1d(x), axis_of(x, dim), at_least_1d(index)).read(at_least_1d(x))
    return taken if x.ndim else views.reshape(taken, ())


def element_places(x: Array, axis: int, index: Array) -> list[Array]:
    """The coordinates in x that `gather` and `scatter` use: the index along `axis`, and its own position elsewhere."""
    sides = enumerate(zip(index.extents, x.extents, strict=True))
    if not all(other == axis or guards().at_most(own, length) for other, (own, length) in sides):
        raise ShapeError("the index is larger than the tensor.")
    distinct = Array(index.node.args[0]) if isinstance(index.node, Broadcast) else index  # each is checked once
    chosen, _ = indexing.in_range(distinct, x.extents[axis], wraps=False)
    return indexing.along_axis(views.expanded(chosen, index.extents), axis)


@lowers("gather")
def _gather(_: Op, x: Array, dim: int, index: Array, *, sparse_grad: bool) -> Result:
    if 0 in index.extents:
        return zeros(index.extents)
    places = element_places(at_least_1d(x), axis_of(x, dim), at_least_1d(index))
    return views.reshaped(indexing.gather(at_least_1d(x), places, places[0].extents), index.extents)


@lowers("scatter.src", "scatter.value")
def _scatter(op: Op, x: Array, dim: int, index: Array, values: Any) -> Result:
    if 0 in index.extents:
        return x
    base, axis, index = at_least_1d(x), axis_of(x, dim), at_least_1d(index)
    places, values = element_places(base, axis, index), converted(values, op.dtype)
    if values.ndim and index.extents[axis] != 1:  # only then can two values have the same destination
        selection = indexing.select(base, dict(enumerate(places)), 0, strict=False, wraps=False)
        result = indexing.assign(base, selection, values[tuple(map(slice, index.shape))])
    else:
        values = values[tuple(map(slice, index.shape))] if values.ndim else views.expanded(values, index.extents)
        result = Array(indexing.scatter(base, values, asarray(True), places))
    return views.reshaped(result, x.extents)


def _key(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype in (dt.bool_, dt.uint8) for index in indices):
        raise Unsupported("the number of elements that a mask selects depends on its values.")
    return tuple(slice(None) if index is None else index for index in indices)


lowers("index.Tensor", "_unsafe_index.Tensor")(lambda _, x, indices: x[_key(indices)])


@lowers("index_put", "_unsafe_index_put")
def _index_put(op: Op, x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Result:
    *skipped, mask = indices
    if mask is not None and mask.dtype is dt.bool_ and values.ndim == 0 and all(index is None for index in skipped):
        if not views.same_extents(mask.extents, x.extents[len(skipped) :][: mask.ndim]):
            raise ShapeError("the mask does not have the tensor's shape.")
        mask = views.reshaped(mask, mask.extents + (1,) * (x.ndim - len(skipped) - mask.ndim))
        return where(mask, x + values if accumulate else values, x)
    if accumulate:
        return grouping.added_at(x, _key(indices), values)
    return indexing.setitem(x.copy(), _key(indices), values)


@lowers("index_copy")
def _index_copy(_: Op, x: Array, dim: int, index: Array, values: Array, wraps: bool = False) -> Result:
    base = at_least_1d(x)
    selection = slices_at(base, axis_of(x, dim), at_least_1d(index), wraps)
    return views.reshaped(indexing.assign(base, selection, values), x.extents)


@lowers("index_fill")
def _index_fill(op: Op, x: Array, dim: int, index: Array, value: Any) -> Result:
    return _index_copy(op, x, dim, index, converted(value, op.dtype), wraps=True)


def _is_stored(x: Array) -> bool:
    return isinstance(viewed(x.node), Input | Scatter)


@lowers("slice_scatter")
def _slice_scatter(_: Op, x: Array, values: Array, dim: int, start: Any, end: Any, step: int) -> Result:
    """A tensor in memory gets a scatter, which may then work in place. Any other becomes a pad, which fuses."""
    base = x.copy()
    part, values = base[along(x, dim, slice(start, end, step))], converted(values, x.dtype)
    if not views.same_extents(part.extents, values.extents):
        raise ShapeError("the values do not have the slice's shape.")
    view = part.views[-1] if part.views else None
    if _is_stored(x) or step != 1 or not isinstance(view, Slice):
        return indexing.assign(part, None, values)
    return views.padded(values, view.starts, x)


@lowers("select_scatter")
def _select_scatter(op: Op, x: Array, values: Array, dim: int, index: int) -> Result:
    if _is_stored(x):
        return indexing.setitem(x.copy(), along(x, dim, index), converted(values, x.dtype))
    start = index + x.shape[dim] if index < 0 else index
    return _slice_scatter(op, x, views.expand_dims(values, axis_of(x, dim)), dim, start, start + 1, 1)


lowers("slice_backward")(into_zeros(_slice_scatter))
lowers("select_backward")(into_zeros(_select_scatter))


def _coordinates(view: Node, base: Node, axis: int) -> Array:
    """For each element of a view, its index along one axis of the base. A diagonal is lowered as a gather."""
    chain = []
    while view is not base:
        chain.append(view)
        view = view.args[0]
    node = iota(base.shape, axis).node
    for step in reversed(chain):
        node = step.rebuilt((node, *step.args[1:]), step.shape, node.dtype)
    return Array(node)


def write(base: Array, view: Array, new: Array) -> Array:
    """The base, with a new value in one of its views. Scatters into the view become scatters into the base."""
    if 0 in view.extents or new.node is view.node:
        return base
    if view.node is base.node:
        return new
    places = [_coordinates(view.node, base.node, axis) for axis in range(base.ndim)]
    scatters = indexing.scatters_between(view, new)
    if not scatters:
        return Array(indexing.scatter(base, new, asarray(True), places))
    for scatter in scatters:
        base = Array(indexing.redirected(scatter, base.node, places))
    return base
