"""Rewrites a matmul's operand that is assembled by slice assignments, so that it is computed and never stored.

Code that unpacks weights often writes `w[:, 0::2] = low` and `w[:, 1::2] = high` into a new array. Each assignment is a
scatter, which needs memory. Here it becomes a pad, as in `stack`.
"""

from collections.abc import Sequence

from fusewright.fusion.ordering import reached
from fusewright.ir.dtypes import bool_
from fusewright.ir.graph import Graph, constant, is_zero, toposort, viewed
from fusewright.ir.index import Index
from fusewright.ir.nodes import Anchor, Iota, Matmul, Node, Permute, Reshape, Scatter, Slice
from fusewright.ops import views
from fusewright.ops.array import Array
from fusewright.ops.trace import guards
from fusewright.passes.rewriting import Context, Rewriter


def _assigned_view(scatter: Scatter) -> list[Node] | None:
    """If the scatter assigns to all of a view of its base, the steps of that view on an iota, first to last."""
    _, _, mask, *coordinates = scatter.args
    if scatter.mode != "set" or viewed(mask) is not constant(True, bool_) or not coordinates:
        return None
    chains = []
    for axis, node in enumerate(coordinates):
        chains.append(list[Node]())
        while isinstance(node, Slice | Reshape | Permute):
            chains[-1].insert(0, node)
            node = node.args[0]
        if not isinstance(node, Iota) or node.axis != axis or not views.same_extents(node.shape, scatter.shape):
            return None
    kinds = {tuple((type(step), step.shape, step.parameters) for step in chain) for chain in chains}
    return chains[0] if len(kinds) == 1 else None


def _with_slice(whole: Array, view: Slice, part: Array) -> Array | None:
    """`whole`, with `part` in a slice. An axis with a step is split in two, and the slice must run along all of it."""
    outer, inner, starts = list[Index](), list[Index](), list[Index]()
    for length, count, start, step in zip(whole.extents, part.extents, view.starts, view.steps, strict=True):
        if step == 1:
            outer, inner, starts = [*outer, length], [*inner, count], [*starts, start]
        elif step > 1 and guards().equal(length, count * step):
            outer, inner, starts = [*outer, count, step], [*inner, count, 1], [*starts, 0, start]
        else:
            return None
    padded = views.padded(views.reshaped(part, inner), starts, views.reshaped(whole, outer))
    return views.reshaped(padded, whole.extents)


def _with_view(whole: Array, steps: Sequence[Node], value: Array) -> Array | None:
    """`whole`, with `value` in the view that these steps lead to."""
    if not steps:
        return value
    first = steps[0]
    part = _with_view(Array(first.rebuilt([whole.node], first.shape, whole.dtype)), steps[1:], value)
    if part is None:
        return None
    if isinstance(first, Slice):
        return _with_slice(whole, first, part)
    if isinstance(first, Permute):
        return views.permute_dims(part, [first.axes.index(axis) for axis in range(whole.ndim)])
    return views.reshaped(part, whole.extents)


def interleave_operands(graph: Graph, context: Context) -> Graph:
    def sources(node: Node) -> Sequence[Node]:
        return node.args if type(node) is Scatter or not isinstance(node, Anchor) else ()

    operands = [arg for node in toposort(graph.results) if isinstance(node, Matmul) for arg in node.args[:2]]
    scatters = {node for node in reached(operands, sources) if type(node) is Scatter}
    assembled: set[Node] = set()

    def rule(node: Scatter, rewriter: Rewriter) -> Array | None:
        base, value = node.args[:2]
        is_new = is_zero(base) or base in assembled
        steps = _assigned_view(node) if is_new and rewriter.originals[node] in scatters else None
        result = None if steps is None else _with_view(Array(base), steps, Array(value))
        if result is not None:
            assembled.add(result.node)
        return result

    return Rewriter(graph, context).apply(Scatter, rule) if scatters else graph
