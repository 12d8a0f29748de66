"""Prepares scans for their template, and writes out those that are too short to deserve a kernel."""

from collections.abc import Callable

from fusewright.ir import index as ix
from fusewright.ir.graph import Graph, toposort
from fusewright.ir.nodes import Reduce
from fusewright.ir.scan import Scan, bound
from fusewright.ops import scans, views
from fusewright.ops.array import Array
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import where
from fusewright.passes.rewriting import Context, Rewriter
from fusewright.schedule.auto.domain import SMALL

#: Along an axis this short, a function this cheap becomes pointwise ops, which fuse with reductions and matmuls too.
_SHORT_AXIS, _CHEAP = 8, 3
#: Each result then reads the whole axis. In a large array, that is cheap only if its elements are this near each other.
_NEAR = 16


def _written_out(node: Scan, rewriter: Rewriter) -> Array:
    """Each element combines all those up to itself."""
    spec, guards = node.spec, rewriter.guards
    axis, length = spec.axis, node.shape[spec.axis]

    def oriented(x: Array) -> Array:
        return views.flip(x, axis=axis) if spec.reverse else x

    def elements(step: int) -> list[Array]:
        start = guards.minimum(step, length - 1)
        return [views.expanded(views.sliced(oriented(Array(x)), axis, start, 1), node.shape) for x in node.args]

    results, place = elements(0), oriented(iota(node.shape, axis))
    for step in range(1, length if isinstance(length, int) else _SHORT_AXIS):
        combined = scans.on_arrays(spec.combine, bound(spec, results, elements(step)))
        results = [where(place >= step, new, old) for new, old in zip(combined, results, strict=True)]
    return results[node.result]


def _is_short(node: Scan, rewriter: Rewriter) -> bool:
    return node.spec.cost <= _CHEAP and rewriter.guards.at_most(node.shape[node.spec.axis], _SHORT_AXIS)


def _gains_written_out(node: Scan, rewriter: Rewriter) -> bool:
    """A CPU's template is faster than the pointwise ops, unless those may share a kernel with a reduction."""
    order, guards = rewriter.layouts.order(node), rewriter.guards
    if guards.prefers(ix.product(node.shape), SMALL):
        return True
    if not rewriter.target.is_gpu and not any(isinstance(x, Reduce) for x in toposort(rewriter.graph.results)):
        return False
    return guards.prefers(ix.product(node.shape[axis] for axis in order[order.index(node.spec.axis) + 1 :]), _NEAR)


def _prepared(node: Scan, rewriter: Rewriter) -> Array:
    is_invariant = rewriter.choices.batch_invariant
    if _is_short(node, rewriter) and (is_invariant or _gains_written_out(node, rewriter)):
        return _written_out(node, rewriter)
    return Array(Scan(node.args, node.shape, node.dtype, node.spec._replace(batch_invariant=is_invariant), node.result))


def _rewritten(graph: Graph, context: Context, rule: Callable[[Scan, Rewriter], Array | None]) -> Graph:
    has_scan = any(isinstance(node, Scan) for node in toposort(graph.results))
    return Rewriter(graph, context).apply(Scan, rule) if has_scan else graph


def prepare_scans(graph: Graph, context: Context) -> Graph:
    return _rewritten(graph, context, _prepared)


def write_out_short_scans(graph: Graph, context: Context) -> Graph:
    """For a hand-written schedule, which can take a scan only as pointwise ops."""
    return _rewritten(graph, context, lambda node, at: _written_out(node, at) if _is_short(node, at) else None)
