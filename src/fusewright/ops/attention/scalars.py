"""Functions of one score: turns a user's traced function into scalars, and scalars back into whole arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir import nodes
from fusewright.ir.attention import PLACES, ZERO, Element, Given
from fusewright.ir.errors import ArgumentError, ShapeError, TracingError
from fusewright.ir.graph import constant, toposort, viewed
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ops import casts, indexing, number, views
from fusewright.ops.array import Array, as_array, described
from fusewright.ops.elementwise import minimum
from fusewright.ops.pointwise import depending_on
from fusewright.ops.trace import Derivative, current, guards


def element(x: Array, *coordinates: Array) -> Array:
    """One element of x. The caller has made sure that the coordinates are in range wherever a kernel reads it."""
    return Array(_element(x.node, [item.node for item in coordinates]))


def _element(x: Node, coordinates: Sequence[Node]) -> Node:
    def bare(item: Node) -> Node:
        is_widened = isinstance(item, nodes.Cast) and item.dtype is dt.int64
        return item.args[0] if is_widened and item.args[0] in PLACES else item

    if 0 in x.shape:
        return constant(0, x.dtype)
    at = [ZERO if length == 1 else bare(item) for item, length in zip(coordinates, x.shape, strict=True)]
    return Element(tuple(at), (), x.dtype, x)


def _under_view(node: Node, at: Sequence[Node]) -> Sequence[Node] | None:
    """Where a view's element lies in its argument; None for a reshape that regroups axes."""
    shape = node.args[0].shape
    if isinstance(node, nodes.Permute):
        return [at[node.axes.index(axis)] for axis in range(len(at))]
    if isinstance(node, nodes.Slice):
        runs = zip(at, node.starts, node.steps, node.shape, strict=True)
        return [
            item if (start, step) == (0, 1) else (clamped(Array(item), length) * step + number.wrap(start)).node
            for item, start, step, length in runs
        ]
    if not isinstance(node, nodes.Reshape):
        return at
    if not views.same_extents(*([n for n in lengths if n != 1] for lengths in (shape, node.shape))):
        return None
    moved = (item for item, length in zip(at, node.shape, strict=True) if length != 1)
    return [ZERO if length == 1 else next(moved) for length in shape]


def _wide(node: Node) -> Array:
    return casts.convert(Array(node), dt.int64)


def _with_index_checks(value: Node, coordinates: Sequence[Node]) -> Node:
    """An element does not depend on an index into an axis of length 1, but that index must still be checked."""
    for coordinate in coordinates:
        if coordinate not in toposort([value]):
            value = depending_on(value, coordinate)
    return value


def flattened(root: Node, what: str = "a gradient") -> Node:
    """The same 0-d value, as scalars only: each gather from an array, through any views, becomes an `Element`."""
    order = toposort([root])
    uniform: set[Node] = set()  # what reads no array
    varying: set[Node] = set()  # what depends on a score
    checked: set[Node] = set()  # what depends on a check
    for node in order:
        if isinstance(node, nodes.Check) or not checked.isdisjoint(node.args):
            checked.add(node)
        is_view = isinstance(node, nodes.View) and not isinstance(node, nodes.Copy)  # a copy may have a gradient
        is_free = is_view or (isinstance(node, nodes.Elementwise) and not node.shape)
        if isinstance(node, nodes.Constant | nodes.Scalar) or (is_free and uniform.issuperset(node.args)):
            uniform.add(node)
        if isinstance(node, Given | Element) or not varying.isdisjoint(node.args):
            varying.add(node)
    known: dict[tuple[Node, tuple[Node, ...]], Node] = {}

    def scalar(node: Node, at: Sequence[Node]) -> Node:
        key = node, tuple(ZERO if length == 1 else item for item, length in zip(at, node.shape, strict=True))
        if key not in known:
            known[key] = made(*key)
        return known[key]

    def made(node: Node, at: tuple[Node, ...]) -> Node:
        if isinstance(node, Given | Element | nodes.Constant | nodes.Scalar):
            return node
        if node not in varying and node not in uniform:
            return _wide(at[node.axis]).node if isinstance(node, nodes.Iota) else _element(node, at)
        if isinstance(node, nodes.Elementwise):
            return node.rebuilt([scalar(arg, at) for arg in node.args], ())
        if isinstance(node, nodes.Gather):
            coordinates = {arg: scalar(arg, at) for arg in node.args[1:]}
            value = scalar(node.args[0], [coordinates[arg] for arg in node.args[1:]])
            return _with_index_checks(value, [item for arg, item in coordinates.items() if arg in checked])
        if isinstance(node, nodes.View) and not viewed(node).shape:
            return scalar(viewed(node), ())
        if isinstance(node, nodes.View) and (under := _under_view(node, at)) is not None:
            return scalar(node.args[0], under)
        raise TracingError(
            f"{what} works on one score at a time: it may index arrays and use elementwise ops, and a {node.op} of "
            "what depends on its arguments is neither. Compute that for all positions beforehand, and index the result."
        )

    derivatives = current().derivatives
    for node in (node for node in order if node in varying and not node.shape):  # in order, so recursion is shallow
        new, custom = scalar(node, ()), derivatives.get(node)
        if custom and new is not node and not any(x.shape for x in (*custom.results, *custom.args)):
            results, args = (tuple(scalar(x, ()) for x in group) for group in (custom.results, custom.args))
            derivatives[new] = Derivative(results, args, custom.rule, broadcasts=custom.broadcasts)
    return scalar(root, ())


def traced(what: str, function: Callable[..., Any], grid: Sequence[Index], *first: Array) -> Array:
    """Traces a user's function on `first` and (b, h, i, j). Those need no check to index a long enough axis."""
    if not callable(function):
        raise ArgumentError(f"{what} must be a function, got {type(function).__name__}.")
    trace = current()
    before, trace.ranges = trace.ranges, dict(zip(PLACES, grid, strict=True))
    try:
        result = function(*(x.copy() for x in first), *map(Array, PLACES))
    finally:
        trace.ranges = before
    if result is None or isinstance(result, tuple | list):
        raise ArgumentError(f"{what} must return one value, got {type(result).__name__}.")
    value = as_array(result)
    if value.ndim:
        raise ShapeError(
            f"{what} must return one value for one score, got shape {described(value.extents)}. "
            "Index each array down to an element, as in bias[h, i, j]."
        )
    return Array(flattened(value.node, what))


def clamped(coordinate: Array, length: Index) -> Array:
    """The coordinate, clamped into range. Where it was out of range, the element that it selects is not used."""
    bits = 32 if coordinate.dtype.bits <= 32 and guards().allows(length, 2**31) else 64
    return casts.convert(minimum(casts.convert(coordinate, dt.unsigned(bits)), number.wrap(length - 1)), dt.int64)


def on_grid(scalar: Node, givens: Mapping[Node, Array], checks: bool = True) -> Array:
    """Evaluates the scalar with arrays for its givens. The result has length 1 wherever it does not vary."""
    arrays: dict[Node, Array] = {}
    for node in toposort([scalar]):
        args = views.broadcast_together([arrays[arg] for arg in node.args], "attention")
        if isinstance(node, Given):
            arrays[node] = givens[node]
        elif isinstance(node, Element):
            x = Array(node.source)
            at = list(map(clamped, args, x.extents))
            arrays[node] = indexing.gather(x, at, at[0].extents) if at else x
        elif isinstance(node, nodes.Check) and not checks:
            arrays[node] = args[0]
        else:
            shape = args[0].extents if args else ()
            arrays[node] = Array(node.rebuilt([x.node for x in args], shape))
    return arrays[scalar]
