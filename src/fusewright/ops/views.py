"""Ops that rearrange elements without computing on them."""

from collections.abc import Sequence
from typing import Any

from fusewright.ir import index as ix
from fusewright.ir.errors import ArgumentError, ShapeError
from fusewright.ir.graph import constant, filled
from fusewright.ir.index import Index
from fusewright.ir.nodes import Broadcast, Pad, Permute, Reshape, Slice
from fusewright.ops import casts, number
from fusewright.ops.array import Array, as_array, described, normalize_axes, normalize_axis
from fusewright.ops.trace import differentiated, guards, operation

__all__ = [
    "broadcast_arrays", "broadcast_to", "concat", "expand_dims", "flip", "matrix_transpose", "moveaxis",
    "permute_dims", "repeat", "reshape", "roll", "squeeze", "stack", "tile", "unstack",
]  # fmt: skip


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def as_extents(shape: Any) -> tuple[Index, ...]:
    lengths = [number.as_index(length, "a length") for length in as_tuple(shape)]
    if not all(guards().at_most(0, length) for length in lengths):
        raise ShapeError(f"shape {described(lengths)} has a negative length.")
    return tuple(map(guards().extent, lengths))


def same_extents(a: Sequence[Index], b: Sequence[Index]) -> bool:
    return len(a) == len(b) and all(map(guards().equal, a, b))


def with_item(items: Sequence[Index], position: int, item: Index) -> tuple[Index, ...]:
    return (*items[:position], item, *items[position + 1 :])


def reshaped(x: Array, shape: Sequence[Index]) -> Array:
    return x if tuple(shape) == x.extents else x.viewed(Reshape((x.node,), tuple(shape), x.node.dtype))


def sliced(x: Array, axis: int, start: Index, length: Index, step: int = 1) -> Array:
    """A slice along one axis. The caller has made sure that it lies inside the axis."""
    length = guards().extent(length)
    if step == 1 and length == x.extents[axis]:
        return x
    starts = with_item([0] * x.ndim, axis, guards().offset(start))
    steps = tuple(step if other == axis else 1 for other in range(x.ndim))
    return x.viewed(Slice((x.node,), with_item(x.extents, axis, length), x.node.dtype, starts, steps))


def expanded(x: Array, shape: Sequence[Index], op: str = "broadcast_to") -> Array:
    own = (1,) * (len(shape) - x.ndim) + x.extents
    if len(own) > len(shape) or not all(a == 1 or guards().equal(a, b) for a, b in zip(own, shape, strict=True)):
        raise ShapeError(
            f"{op} cannot broadcast shape {described(x.extents)} to {described(shape)}: "
            "counting from the last axis, each length must match or be 1."
        )
    x, shape = reshaped(x, tuple(map(guards().resolve, own))), tuple(map(guards().resolve, shape))
    return x if x.extents == shape else x.viewed(Broadcast((x.node,), shape, x.node.dtype))


def padded(x: Array, starts: Sequence[Index], around: Array) -> Array:
    """`around`, with x in it from `starts` on. The caller has made sure that x fits."""
    if 0 in x.extents:
        return around
    if x.extents == around.extents:
        return Array(x.node)
    return Array(Pad((x.node, around.node), around.extents, x.dtype, tuple(map(guards().offset, starts))))


def framed(x: Array, axis: int, start: int, length: Index) -> Array:
    """An axis of `length` zeros, with as much of x in it as fits from `start` on. That may be negative."""
    first, own = max(0, start), x.extents[axis] + min(0, start)
    kept = own if guards().at_most(first + own, length) else length - first
    shape = with_item(x.extents, axis, guards().extent(length))
    around = Array(filled(constant(0, x.dtype), shape))
    if guards().at_most(kept, 0):
        return around
    x = sliced(x, axis, first - start, kept)
    return x if x.extents == shape and not first else padded(x, with_item([0] * x.ndim, axis, first), around)


def spaced(x: Array, axis: int, gap: int) -> Array:
    """x with zeros between its elements, so that they lie `gap` apart."""
    length = x.extents[axis]
    if gap == 1 or length == 1:
        return x
    rows = framed(expand_dims(x, axis + 1), axis + 1, 0, gap)
    return sliced(reshaped(rows, with_item(x.extents, axis, length * gap)), axis, 0, (length - 1) * gap + 1)


def broadcast_together(arrays: Sequence[Array], op: str) -> list[Array]:
    rank = max((x.ndim for x in arrays), default=0)
    columns = zip(*((1,) * (rank - x.ndim) + x.extents for x in arrays), strict=True)
    shape = [next((length for length in column if length != 1), 1) for column in columns]
    return [expanded(x, shape, op) for x in arrays]


@operation
def broadcast_to(x: Any, /, shape: Any) -> Array:
    """A read-only view in which axes of length 1 repeat."""
    return expanded(as_array(x), as_extents(shape))


@operation
def broadcast_arrays(*arrays: Any) -> tuple[Array, ...]:
    """The arrays broadcast against each other."""
    return tuple(broadcast_together([as_array(x) for x in arrays], "broadcast_arrays"))


@operation
def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Array:
    """The same elements, in row-major order, in another shape. One length may be -1."""
    x = as_array(x)
    lengths = [number.as_index(length, "a length") for length in as_tuple(shape)]
    free = [
        axis for axis, length in enumerate(lengths) if not guards().at_most(0, length) and guards().equal(length, -1)
    ]
    extents = as_extents([1 if axis in free else length for axis, length in enumerate(lengths)])
    size = ix.product(x.extents)
    if len(free) == 1 and 0 not in extents:
        extents = with_item(extents, free[0], guards().extent(guards().quotient(size, ix.product(extents))))
    elif free:
        raise ShapeError(f"reshape cannot infer shape {described(lengths)}: give every length but one, and none as 0.")
    if not guards().equal(size, ix.product(extents)):
        raise ShapeError(
            f"cannot reshape {described(x.extents)} to {described(lengths)}: the number of elements must stay the same."
        )
    result = reshaped(x, tuple(map(guards().resolve, extents)))
    return result.copy() if copy else result


@operation
def permute_dims(x: Any, /, axes: Any) -> Array:
    """A view whose axis i is x's axis axes[i]."""
    array = as_array(x)
    order, extents = normalize_axes(as_tuple(axes), array.ndim), array.extents
    if len(order) != array.ndim:
        raise ShapeError(f"permute_dims got axes {order} for {array.ndim} dimensions; name each axis once.")
    if order == tuple(sorted(order)):
        return array
    return array.viewed(Permute((array.node,), tuple(extents[axis] for axis in order), array.node.dtype, order))


@operation
def moveaxis(x: Any, source: Any, destination: Any, /) -> Array:
    """A view with some axes moved and the others in their order."""
    x = as_array(x)
    moved, places = normalize_axes(as_tuple(source), x.ndim), normalize_axes(as_tuple(destination), x.ndim)
    if len(moved) != len(places):
        raise ShapeError(f"moveaxis got {len(moved)} sources and {len(places)} destinations; they must pair up.")
    order = [axis for axis in range(x.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


@operation
def matrix_transpose(x: Any, /) -> Array:
    """A view with the last two axes swapped."""
    return moveaxis(x, -1, -2)


@operation
def expand_dims(x: Any, /, axis: Any = 0) -> Array:
    """A view with new axes of length 1 at these places of the result."""
    x = as_array(x)
    shape = list(x.extents)
    for place in sorted(normalize_axes(as_tuple(axis), x.ndim + len(as_tuple(axis)))):
        shape.insert(place, 1)
    return reshaped(x, shape)


@operation
def squeeze(x: Any, /, axis: Any) -> Array:
    """A view without these axes, which must have length 1."""
    x = as_array(x)
    axes = normalize_axes(as_tuple(axis), x.ndim)
    if any(x.extents[axis] != 1 for axis in axes):
        raise ShapeError(f"cannot squeeze axes {axes} of shape {described(x.extents)}: they must have length 1.")
    return reshaped(x, [length for axis, length in enumerate(x.extents) if axis not in axes])


@operation
def flip(x: Any, /, *, axis: Any = None) -> Array:
    """A view with these axes (all, by default) reversed."""
    result = as_array(x)
    for position in normalize_axes(axis, result.ndim):
        if (length := result.extents[position]) not in (0, 1):
            result = sliced(result, position, length - 1, length, -1)
    return result


@operation
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Array, ...]:
    """A view of each slice along an axis."""
    return tuple(moveaxis(x, axis, 0))


@operation
def concat(arrays: Sequence[Any], /, *, axis: int | None = 0) -> Array:
    """Join along an existing axis; with axis=None, flatten first."""
    if not isinstance(arrays, tuple | list) or not arrays:
        raise ArgumentError("concat needs a list or tuple of at least one array.")
    parts = [as_array(x) if axis is not None else reshape(x, -1) for x in arrays]
    position = normalize_axis(0 if axis is None else axis, parts[0].ndim)
    dtype = casts.result_type(*parts)
    first, *others = (part.extents for part in parts)
    for other in others:
        if len(other) != len(first) or not same_extents(with_item(other, position, 0), with_item(first, position, 0)):
            raise ShapeError(
                f"cannot join shapes {described(first)} and {described(other)} along axis {position}: "
                "the other axes must match."
            )
    shape = with_item(first, position, guards().extent(sum(part.extents[position] for part in parts)))
    result = filled(constant(0, dtype), shape)
    start: Index = 0
    pieces: list[Array] = []
    spans: list[tuple[Index, Index]] = []
    for part in parts:
        if 0 not in part.extents:
            pieces.append(Array(casts.cast(part.node, dtype)))
            spans.append((start, part.extents[position]))
            result = Pad((pieces[-1].node, result), shape, dtype, with_item([0] * len(shape), position, start))
        start = start + part.extents[position]
        if len(ix.terms(start)) > 2:  # long sums are slow to reason about
            start = guards().extent(start)
    if len(pieces) == 1 and pieces[0].extents == shape:
        return pieces[0]
    if pieces:  # the pads' own derivative would take each piece's cotangent through the pads of all later pieces
        differentiated([Array(result)], pieces, lambda g: [sliced(g, position, *span) for span in spans])
    return Array(result)


@operation
def stack(arrays: Sequence[Any], /, *, axis: int = 0) -> Array:
    """Join along a new axis."""
    return concat([expand_dims(x, axis) for x in arrays], axis=axis)


@operation
def roll(x: Any, /, shift: Any, *, axis: Any = None) -> Array:
    """Shift elements along axes, with those that leave one end entering at the other."""
    result = as_array(x)
    if axis is None:
        return reshaped(roll(reshape(result, -1), shift, axis=0), result.extents).copy()
    axes = [normalize_axis(position, result.ndim) for position in as_tuple(axis)]
    shifts = as_tuple(shift) if isinstance(shift, tuple | list) else (shift,) * len(axes)
    if len(shifts) != len(axes):
        raise ShapeError(f"roll got {len(shifts)} shifts for {len(axes)} axes; they must pair up.")
    for position, amount in zip(axes, shifts, strict=True):
        if (length := result.extents[position]) != 0:
            wrapped = guards().extent(number.as_index(amount % number.wrap(length)))
            result = _rotated(result, position, length - wrapped, is_alone=len(axes) == 1)
    return result.copy()


def _rotated(x: Array, axis: int, start: Index, is_alone: bool = False) -> Array:
    """The axis from `start` to its end, and then from its beginning.

    The last axis, or one that is rolled alone, is joined from two slices, whose elements stay consecutive for vectors.
    Any other is one view, whose index is a remainder, so that several axes do not multiply the loads.
    """
    length = x.extents[axis]
    is_static = isinstance(start, int) and isinstance(length, int) and 0 not in x.extents
    if is_alone or axis == x.ndim - 1 or not is_static:
        return concat([sliced(x, axis, start, length - start), sliced(x, axis, 0, start)], axis=axis)
    if start == length:
        return x
    rotated = sliced(_repeated(x, axis, 2, whole=True), axis, start, length)
    differentiated([rotated], [x], lambda g: [_rotated(g, axis, length - start)])
    return rotated


def repeated_view(x: Array, axis: int, count: Any, whole: bool) -> Array:
    """A view that repeats the whole axis, or each of its elements."""
    (times,), spare = as_extents(count), axis if whole else axis + 1
    spread = expand_dims(x, spare)
    spread = expanded(spread, with_item(spread.extents, spare, times))
    return reshaped(spread, with_item(x.extents, axis, x.extents[axis] * times))


def _repeated(x: Array, axis: int, count: Any, whole: bool) -> Array:
    return repeated_view(x, axis, count, whole).copy()


@operation
def repeat(x: Any, repeats: int, /, *, axis: int | None = None) -> Array:
    """Repeat each element along an axis; with axis=None, flatten first. `repeats` is one int."""
    x = as_array(x) if axis is not None else reshape(x, -1)
    return _repeated(x, normalize_axis(0 if axis is None else axis, x.ndim), (repeats,), whole=False)


@operation
def tile(x: Any, repetitions: Sequence[int], /) -> Array:
    """Repeat the whole array along each of its last axes."""
    result, counts = as_array(x), as_tuple(repetitions)
    result = reshaped(result, (1,) * (len(counts) - result.ndim) + result.extents).copy()
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        result = _repeated(result, axis, (count,), whole=True)
    return result
