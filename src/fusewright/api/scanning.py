"""`fw.associative_scan`, whose operands are nested as a compiled function's arguments are."""

from collections.abc import Callable, Sequence
from typing import Any

from fusewright.api import trees
from fusewright.ir.errors import ArgumentError, ShapeError
from fusewright.ir.graph import is_zero
from fusewright.ir.scan import Scan
from fusewright.ops import casts, scan_gradient, scans, views
from fusewright.ops.array import Array, as_array, described, normalize_axis
from fusewright.ops.gradients import pull_back
from fusewright.ops.trace import ACTIVE, Trace, differentiated, operation, resuming


def _form(tree: Any) -> Any:
    """What two nests must share. Tuples and lists count as alike, and a dict's order does not count."""
    children = trees.items(tree)
    return None if children is None else {key: _form(child) for key, child in children}


def _leaves_like(like: Any, tree: Any) -> list[Any]:
    children = trees.items(like)
    return [tree] if children is None else [x for key, child in children for x in _leaves_like(child, tree[key])]


def _nested(like: Any, leaves: Sequence[Array]) -> Any:
    each = iter(leaves)
    return trees.map_leaves(lambda _: next(each), like)


def _differentiate_together(results: Sequence[Array], node: Scan) -> None:
    """One backward scan serves the cotangents of all the results, where each would otherwise get its own."""
    floats = {at: result for at, result in enumerate(results) if result.dtype.kind == "f"}

    def rule(*cotangents: Array) -> Sequence[Array | None]:
        given = {at: g for at, g in zip(floats, cotangents, strict=True) if not is_zero(g.node)}
        return scan_gradient.pulled(node, given, pull_back) if given else []

    differentiated(list(floats.values()), list(map(Array, node.args)), rule)


def _scan_leaves(*leaves: Any, combine: scans.Combine, axis: int, reverse: bool) -> tuple[Array, ...]:
    first, *_ = arrays = [as_array(x) for x in leaves]
    if other := next((x.extents for x in arrays if not views.same_extents(x.extents, first.extents)), None):
        raise ShapeError(
            f"associative_scan got arrays of shapes {described(first.extents)} and {described(other)}, which must be "
            "equal. Use fw.broadcast_arrays first."
        )
    members = list(map(casts.widen, arrays))
    results = scans.scan(combine, members, normalize_axis(axis, first.ndim), reverse)
    if isinstance(results[0].node, Scan) and results[0].node is not members[0].node:
        _differentiate_together(results, results[0].node)
    return tuple(casts.convert(result, x.dtype) for result, x in zip(results, arrays, strict=True))


_scan_leaves.__name__ = "associative_scan"  # the label of its nodes
_scan_op = operation(_scan_leaves)


@resuming
def associative_scan(fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """Scans with an associative function: element i of the result is fn(fn(elems[0], elems[1]), ... elems[i]).

    `elems` is an array, or tuples, lists and dicts of arrays of one shape. `fn` takes two of those, the earlier one
    first, and gives one. It sees single elements, with narrow floats as float32, and may use any elementwise op.
    With `reverse`, the scan starts from the end.
    """
    if not callable(fn) or not trees.arrays(elems):
        raise ArgumentError("associative_scan takes a function, and then an array or a nest of arrays.")
    if ACTIVE.get() is None:
        return Trace.run_alone(associative_scan, fn=fn, elems=elems, reverse=reverse, axis=axis)

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Any]:
        try:
            result = fn(_nested(elems, left), _nested(elems, right))
        except (ShapeError, IndexError) as error:
            raise scans.not_elementwise(f"on 0-d arrays it failed: {error}") from error
        if _form(result) != _form(elems):
            raise ArgumentError("associative_scan's function must give its result the form that its arguments have.")
        return _leaves_like(elems, result)

    return _nested(elems, _scan_op(*trees.leaves(elems), combine=combine, axis=axis, reverse=bool(reverse)))
