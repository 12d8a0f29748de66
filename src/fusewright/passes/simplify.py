"""Small rewrites of the whole graph."""

from typing import TypeGuard

from fusewright.fusion.layouts import Layouts
from fusewright.fusion.storage import WRITTEN_OUT
from fusewright.ir import index as ix
from fusewright.ir.graph import Graph, constant, filled, is_map, is_zero, replaced, toposort
from fusewright.ir.nodes import Broadcast, Cast, Copy, Elementwise, Iota, Node, Primitive, Reduce, Reshape, Slice
from fusewright.ops.pointwise import PRIMITIVES, mapped
from fusewright.ops.quick import ROUGH, unrounded, with_rough_forms
from fusewright.ops.views import with_item
from fusewright.passes.rewriting import Context
from fusewright.schedule.auto.domain import SMALL

#: A broadcast is materialised along a contiguous run of at most 63 elements, if more than 31 runs then share it.
#: Longer runs fill SIMD vectors by themselves, and a kernel that keeps them in the cache is then faster.
_SHORT_RUN, _FEW_RUNS = 63, 31


def is_reduction(node: Node, name: str) -> TypeGuard[Reduce]:
    return isinstance(node, Reduce) and node.reduction.combine is PRIMITIVES[name]


def _repeated(node: Node, axis: int) -> Node | None:
    """The node with length 1 along an axis, if it is a broadcast along it."""
    if not isinstance(node, Broadcast) or node.args[0].shape[axis] != 1:
        return None
    return Broadcast(node.args, with_item(node.shape, axis, 1), node.dtype)


def _one_term(total: Node) -> Node:
    """The only term of a one-hot sum, or the node itself if it is no such sum."""
    if not is_reduction(total, "add") or len(total.reduction.axes) != 1:
        return total
    (term,), (axis,), casts = total.args, total.reduction.axes, []
    while isinstance(term, Cast):
        casts.append(term.dtype)
        (term,) = term.args
    if not is_map(term, "where") or not is_map(term.args[0], "equal"):
        return total
    (steps, chosen), value, other = term.args[0].args, _repeated(term.args[1], axis), term.args[2]
    place = _repeated(chosen, axis)
    if not isinstance(steps, Iota) or steps.axis != axis or not is_zero(other) or not (place and value):
        return total
    for dtype in reversed(casts):
        value = Cast((value,), value.shape, dtype)
    starts = with_item([0] * len(steps.shape), axis, steps.shape[axis] - 1)
    last = Slice((steps,), place.shape, steps.dtype, starts, (1,) * len(place.shape))
    zero, first = (filled(constant(0, x.dtype), x.shape) for x in (value, place))
    inside = mapped("bitwise_and", mapped("less_equal", first, place), mapped("less_equal", place, last))
    return Reshape((mapped("where", inside, mapped("add", zero, value), zero),), total.shape, total.dtype)


def remove_one_hot_sums(graph: Graph, _: Context) -> Graph:
    """Replaces sum(where(iota == i, v, 0)) by its one term, which spares a cross-entropy's gradient a pass."""
    return graph.rewritten(_one_term)


def materialize_short_broadcasts(graph: Graph, context: Context) -> Graph:
    """On the CPU, materialises a broadcast along a short contiguous run, if many runs then share the result.

    SIMD lanes can then continue from one run into the next, as across the groups of a channels-last group norm.
    """
    if context.target.is_gpu or context.choices.batch_invariant:
        return graph
    guards = context.guards
    layouts, new = Layouts(graph, guards, regrouping=True), dict[Node, Node]()

    def materialized(arg: Node, user: Node) -> Node:
        if not isinstance(user, Elementwise) or not isinstance(arg, Broadcast):
            return new[arg]
        source, order = new[arg].args[0], [axis for axis in layouts.order(user) if arg.shape[axis] != 1]
        if len(order) < 3 or source.shape[order[-1]] != 1 or source.shape[order[-2]] == 1:
            return new[arg]
        run, sharing = order[-1], ix.product(arg.shape[axis] for axis in order[:-1] if source.shape[axis] == 1)
        if guards.prefers(sharing, _FEW_RUNS) or not guards.prefers(arg.shape[run], _SHORT_RUN):
            return new[arg]
        if guards.prefers(ix.product(arg.shape), SMALL):
            return new[arg]
        shape = with_item(source.shape, run, arg.shape[run])
        stored = Copy((Broadcast((source,), shape, arg.dtype),), shape, arg.dtype, WRITTEN_OUT)
        return arg.with_args([stored])

    for node in toposort(graph.results):
        new[node] = node.with_args([materialized(arg, node) for arg in node.args])
    return graph.with_nodes(new)


def with_rough_maths(graph: Graph) -> Graph:
    """Inside composite ops, uses a GPU's approximate instructions for values that are only seen as narrow floats."""
    shown = unrounded(graph.results)
    rough: dict[Node, Primitive] = {
        node: ROUGH[node.primitive] for node in with_rough_forms(graph.results) if node not in shown
    }
    return graph.with_nodes(replaced(graph.results, {}, rough))
