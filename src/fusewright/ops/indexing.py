"""Reading and writing by index. Ints and slices give views; arrays of indices gather and scatter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import dense_strides
from fusewright.ir.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError, TracingError
from fusewright.ir.graph import is_map, viewed
from fusewright.ir.index import Index
from fusewright.ir.nodes import Broadcast, Failure, Gather, Iota, Node, Reshape, Scatter
from fusewright.ir.scatter import is_sparse
from fusewright.ops import casts, number, reductions, views
from fusewright.ops.array import Array, as_array, described, normalize_axis
from fusewright.ops.creation import asarray, full, iota, zeros
from fusewright.ops.elementwise import where
from fusewright.ops.pointwise import checked
from fusewright.ops.ranges import value_range
from fusewright.ops.trace import current, guards, operation

__all__ = ["put", "take", "take_along_axis"]

#: Up to this many indices, comparing every pair finds repeats faster than a table of all slots does.
_PAIRWISE_LIMIT = 1024


class Selection(NamedTuple):
    """Elements of an array, chosen by arrays of indices."""

    shape: tuple[Index, ...]
    place: int  # where the indices' axes begin in `shape`
    indices: dict[int, Array]  # by axis, in range, all of one shape
    valid: Array  # where the given indices were in range
    is_distinct: bool = False  # whether no two valid indices can choose the same element

    def spread(self, x: Array) -> Array:
        """Broadcasts an array from the indices' shape to the whole selection's."""
        trailing = len(self.shape) - self.place - self.valid.ndim
        return views.expanded(views.reshaped(x, x.extents + (1,) * trailing), self.shape)

    def coordinates(self, rank: int) -> list[Array]:
        free = iter(axis for axis in range(len(self.shape)) if not 0 <= axis - self.place < self.valid.ndim)
        return [
            self.spread(self.indices[a]) if a in self.indices else iota(self.shape, next(free)) for a in range(rank)
        ]

    def read(self, x: Array) -> Array:
        return gather(x, self.coordinates(x.ndim), self.shape)


@dataclass(frozen=True, eq=False)
class ScalarIndex:
    """A 0-d index that gives a view, as an int does. NumPy's scalars and PyTorch's 0-d tensors are such."""

    index: Array


def _slice(x: Array, axis: int, key: slice) -> Array:
    length, at_most = x.extents[axis], guards().at_most
    step = 1 if key.step is None else guards().fix(number.as_index(key.step))
    if step == 0:
        raise ArgumentError("a slice's step cannot be 0.")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(bound: Any, default: Index) -> Index:
        if bound is None:
            return default
        value = number.as_index(bound, "a slice's bound")
        if at_most(0, value):
            return value if at_most(value, high) else high
        return value + length if at_most(low, value + length) else low

    start, stop = clamped(key.start, low if step > 0 else high), clamped(key.stop, high if step > 0 else low)
    distance = stop - start if step > 0 else start - stop
    if at_most(distance, 0):
        return views.sliced(x, axis, 0, 0)
    if guards().value(distance) % step == 0 and not guards().is_unknown(distance):
        guards().assume_multiple(distance, abs(step))
    return views.sliced(x, axis, start, ix.ceil_div(guards().resolve(distance), abs(step)), step)


def _element(x: Array, axis: int, key: Any) -> Array:
    length, position = x.extents[axis], number.as_index(key)
    if not (guards().at_most(-length, position) and guards().at_most(position, length - 1)):
        raise OutOfRangeError(
            f"index {guards().value(position)} is out of range for an axis of length {guards().value(length)}."
        )
    start = position % length if isinstance(position, ix.Expr) else position + length * (position < 0)
    return views.squeeze(views.sliced(x, axis, start, 1), axis)


def _traced_element(x: Array, axis: int, index: Array) -> Array:
    safe, _ = in_range(index, x.extents[axis])
    shape = (*x.extents[:axis], *x.extents[axis + 1 :])
    if 0 in shape:
        return zeros(shape, dtype=x.dtype)
    coordinates = [iota(shape, other).node for other in range(len(shape))]
    coordinates.insert(axis, views.expanded(safe, shape).node)
    return x.viewed(Gather((x.node, *coordinates), shape, x.dtype))


def parse(key: Any) -> list[Any]:
    def parsed(item: Any) -> Any:
        if isinstance(item, bool | np.bool_ | float | str) or (number.is_number(item) and not number.is_integer(item)):
            raise ArgumentError(f"cannot index with {number.hint(item)!r}; use ints, slices, None, ... or arrays.")
        is_basic = item is None or item is ... or isinstance(item, slice | ScalarIndex) or number.is_integer(item)
        return item if is_basic else asarray(item)

    return [parsed(item) for item in (key if isinstance(key, tuple) else (key,))]


def locate(x: Array, items: list[Any]) -> tuple[Array, Selection | None]:
    """Applies the ints, slices and new axes as a view, and selects from that by the arrays."""
    used = sum(item is not None and item is not ... for item in items)
    if used > x.ndim or sum(item is ... for item in items) > 1:
        raise OutOfRangeError(
            f"too many indices for shape {described(x.extents)}: use at most one for each axis, and one ellipsis."
        )
    axis, indices, in_ellipsis = 0, {}, x.ndim - used
    for item in items:
        if item is ...:
            axis += in_ellipsis
        elif item is None:
            x, axis = views.expand_dims(x, axis), axis + 1
        elif isinstance(item, Array):
            indices[axis], axis = item, axis + 1
        elif isinstance(item, slice):
            x, axis = _slice(x, axis, item), axis + 1
        elif isinstance(item, ScalarIndex):
            x = _traced_element(x, axis, item.index)
        else:
            x = _element(x, axis, item)
    if not indices:
        return x, None
    first = min(indices)
    adjacent = max(indices) - first == len(indices) - 1
    picks = [
        place for place, item in enumerate(items) if isinstance(item, Array | ScalarIndex) or number.is_integer(item)
    ]
    if adjacent and first and picks[-1] - picks[0] >= len(picks) and any(i.ndim for i in indices.values()):
        raise ArgumentError(
            "NumPy and PyTorch order the axes differently when a slice separates an int from an array of indices. "
            "Index in two steps, as in x[0][:, indices]."
        )
    return x, select(x, indices, first if adjacent else 0)


def select(x: Array, indices: dict[int, Array], place: int, strict: bool = True, wraps: bool = True) -> Selection:
    valid, safe = asarray(True), []
    for axis, index in indices.items():
        index, ok = in_range(index, x.extents[axis], strict, wraps)
        valid = valid & ok
        safe.append(index)
    valid, *safe = views.broadcast_together([valid, *safe], "indexing")
    rest = [length for axis, length in enumerate(x.extents) if axis not in indices]
    shape = (*rest[:place], *valid.extents, *rest[place:])
    count = ix.product(valid.extents)
    runs = (axis for axis, index in indices.items() if ix.product(index.extents) == count and _counts_up(index.node))
    # A run that is longer than its axis could come to one element from both ends.
    is_distinct = count == 1 or any(not wraps or guards().at_most(count, x.extents[axis]) for axis in runs)
    return Selection(shape, place, dict(zip(indices, safe, strict=True)), valid, is_distinct)


def _is_uniform(node: Node) -> bool:
    return ix.product(viewed(node).shape) == 1


def _counts_up(node: Node) -> bool:
    """Whether the elements are consecutive integers, as a step's positions `arange(n) + start` are."""
    while node.dtype is dt.int64:
        varying = [arg for arg in node.args if not _is_uniform(arg)]
        if not (isinstance(node, Reshape) or is_map(node, "add")) or len(varying) != 1:
            return isinstance(node, Iota) and node.shape[node.axis] == ix.product(node.shape)
        (node,) = varying
    return False


def _is_always_within(index: Array, length: Index) -> bool:
    if index.node in current().ranges:
        return guards().at_most(current().ranges[index.node], length)
    low, high = value_range(index.node)
    room = length - 1 - high
    is_likely = ix.nonnegative(low) and not guards().is_unknown(room) and guards().value(room) >= 0
    return is_likely and guards().at_most(high + 1, length)


def in_range(index: Array, length: Index, strict: bool = True, wraps: bool = True) -> tuple[Array, Array]:
    """Indices that are safe to use, and where the given ones were. With `wraps`, negative ones count from the end."""
    if index.dtype is dt.bool_:
        raise TracingError("a bool index would give a shape that depends on values. Use fw.where instead.")
    if index.dtype.kind not in "iu":
        raise DTypeError(f"indices must be integers, got {index.dtype}. Convert with fw.astype first.")
    if strict and length == 0 and 0 not in index.extents:
        raise OutOfRangeError("every index is out of range for an axis of length 0.")
    size, wide = number.wrap(length), casts.convert(index, dt.int64)
    if _is_always_within(index, length):
        return wide, asarray(True)
    if index.dtype.kind == "i" and wraps:
        wide = where(wide < 0, wide + size, wide)
    ok = (wide >= 0) & (wide < size)
    if strict:
        rule = f"[{'-length' if wraps else 0}, length)"
        ok = checked(ok, Failure(OutOfRangeError, f"an index is out of range: it must lie in {rule}."))
    return where(ok, wide, 0), ok


def along_axis(chosen: Array, axis: int) -> list[Array]:
    """Coordinates that are `chosen` along one axis, and each element's own along the others."""
    return [chosen if other == axis else iota(chosen.extents, other) for other in range(chosen.ndim)]


def gather(x: Array, coordinates: Sequence[Array], shape: Sequence[Index]) -> Array:
    if 0 in x.extents or 0 in shape:
        return zeros(shape, dtype=x.dtype)
    return Array(Gather(tuple(item.node for item in (x, *coordinates)), tuple(shape), x.dtype))


def scatter(x: Array, value: Array, mask: Array, coordinates: Sequence[Array], mode: str = "set") -> Node:
    operands = [views.expanded(item, value.extents).node for item in (value, mask, *coordinates)]
    return Scatter((x.node, *operands), x.extents, x.dtype, mode)


def _last_writers(x: Array, selection: Selection) -> Array:
    """Which indices are valid and not repeated later. So the last one wins, on every run, as in NumPy."""
    count = ix.product(selection.valid.extents)
    if selection.is_distinct:
        return selection.valid
    lengths = [x.extents[axis] for axis in selection.indices]
    strides = map(number.wrap, dense_strides(lengths))
    slots = sum(index * stride for index, stride in zip(selection.indices.values(), strides, strict=True))
    slots, valid, order = views.reshape(slots, -1), views.reshape(selection.valid, -1), iota([count], 0)
    if guards().at_most(count, _PAIRWISE_LIMIT):
        last = reductions.max(where(valid & (slots[:, None] == slots), order, -1), axis=1)
    else:
        table = scatter(full((ix.product(lengths),), -1), order, valid, [slots], "max")
        last = gather(Array(table), [slots], [count])
    return views.reshaped(last == order, selection.valid.extents)


def scatters_between(old: Array, new: Array) -> list[Scatter]:
    """The scatters that lead from `old` to `new`, if nothing else does. One that reduces must have few values."""
    start, node, found = old.node, new.node, []
    while node is not start:
        if not isinstance(node, Scatter) or not (node.mode == "set" or is_sparse(node, guards())):
            return []
        found.append(node)
        node = node.args[0]
    return found[::-1]


def redirected(scatter: Scatter, base: Node, coordinates: Sequence[Array]) -> Node:
    """A scatter into a view as one into its base. `coordinates` has the place in the base of the view's elements."""
    _, value, mask, *chosen = scatter.args
    places = (gather(item, list(map(Array, chosen)), value.shape).node for item in coordinates)
    return scatter.rebuilt((base, value, mask, *places), base.shape)


def assign(target: Array, selection: Selection | None, value: Any) -> Array:
    if any(isinstance(view, Broadcast) for view in target.views):
        raise TracingError("cannot write through a broadcast, whose elements share memory. Copy it first.")
    target.require_true_view()
    current().require_writable(target)
    shape = target.extents if selection is None else selection.shape
    value = asarray(value, dtype=target.dtype)
    while value.ndim > len(shape) and value.extents[0] == 1:
        value = views.squeeze(value, 0)
    value = views.expanded(value, shape, "assignment")
    base = Array(target.storage.node)
    if 0 in shape or 0 in target.extents or (selection is None and value.node is target.node):
        return base
    # Seen through the target's views, the base's own coordinates say where each element belongs.
    coordinates = [Array(target.view_of(iota(base.node.shape, axis).node)) for axis in range(base.ndim)]
    if selection is not None:
        chosen = selection.coordinates(target.ndim)
        coordinates = [gather(item, chosen, shape) for item in coordinates]
        target.storage.node = scatter(base, value, selection.spread(_last_writers(target, selection)), coordinates)
    elif target.views and (updates := scatters_between(target, value)):  # only what they wrote has changed
        for step in updates:
            target.storage.node = redirected(step, target.storage.node, coordinates)
    else:
        target.storage.node = scatter(base, value, asarray(True), coordinates) if target.views else value.node
    return Array(target.storage.node)


@operation
def getitem(x: Array, key: Any) -> Array:
    x, selection = locate(x, parse(key))
    return x if selection is None else selection.read(x)


@operation
def setitem(x: Array, key: Any, value: Any) -> Array:
    """Returns the whole written array, so that the new nodes get their label."""
    items = parse(key)
    mask = items[0] if len(items) == 1 else None
    if not (isinstance(mask, Array) and mask.dtype is dt.bool_):
        return assign(*locate(x, items), value)
    value = asarray(value, dtype=x.dtype)
    if not views.same_extents(mask.extents, x.extents[: mask.ndim]) or value.ndim > x.ndim - mask.ndim:
        raise ShapeError(
            f"x[mask] = value got shapes {described(x.extents)}, {described(mask.extents)} and "
            f"{described(value.extents)}: the mask must match x's first axes, and the value fit the others."
        )
    return assign(x, None, where(views.reshaped(mask, mask.extents + (1,) * (x.ndim - mask.ndim)), value, x))


@operation
def update(x: Array, value: Array) -> Array:
    """Finishes an in-place operator such as +=."""
    if value.dtype.kind != x.dtype.kind and not {value.dtype.kind, x.dtype.kind} <= {"i", "u"}:
        raise DTypeError(f"an in-place operator cannot put {value.dtype} into {x.dtype}. Convert the operand first.")
    if not views.same_extents(value.extents, x.extents):
        raise ShapeError(
            f"an in-place operator cannot change shape {described(x.extents)} to {described(value.extents)}."
        )
    assign(x, None, value)
    return x


def _along(x: Array, indices: Any, axis: int | None, mode: str, lenient: str) -> Selection:
    if mode not in ("raise", lenient):
        raise ArgumentError(f"mode must be 'raise' or {lenient!r}, got {mode!r}.")
    if axis is None and x.ndim != 1:
        raise ShapeError(f"an array of shape {described(x.extents)} has several axes; choose one with axis=.")
    position = normalize_axis(0 if axis is None else axis, x.ndim)
    return select(x, {position: asarray(indices)}, position, strict=mode == "raise")


@operation
def take(x: Any, indices: Any, /, *, axis: int | None = None, mode: str = "raise", fill_value: Any = 0) -> Array:
    """The slices at `indices` along an axis. With mode="fill", those out of range give `fill_value`."""
    x = as_array(x)
    selection = _along(x, indices, axis, mode, "fill")
    taken = selection.read(x)
    if mode == "raise":
        return taken
    return where(selection.spread(selection.valid), taken, asarray(fill_value, dtype=x.dtype))


@operation
def put(x: Any, indices: Any, values: Any, /, *, axis: int | None = None, mode: str = "raise") -> Array:
    """Assign to the slices at `indices` along an axis, and return x. mode="drop" skips those out of range."""
    target = as_array(x)
    assign(target, _along(target, indices, axis, mode, "drop"), values)
    return target


@operation
def take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Array:
    """For each index, the element at it along `axis`; the other axes broadcast."""
    x, indices = as_array(x), as_array(indices)
    position = normalize_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ShapeError(f"take_along_axis needs indices with x's {x.ndim} dimensions, got {indices.ndim}.")
    chosen, _ = in_range(indices, x.extents[position])
    outline = views.with_item(x.extents, position, 1)
    parts = [chosen if axis == position else iota(outline, axis) for axis in range(x.ndim)]
    coordinates = views.broadcast_together(parts, "take_along_axis")
    return gather(x, coordinates, coordinates[0].extents)
