"""Prepares scans for their template, and writes out those that are too short to deserve a kernel."""

from fusewright.ir.graph import Graph, toposort
from fusewright.ir.scan import Scan, bound
from fusewright.ops import scans, views
from fusewright.ops.array import Array
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import where
from fusewright.passes.rewriting import Context, Rewriter

#: Along an axis this short, a function this cheap becomes pointwise ops, which fuse with reductions and matmuls too.
_SHORT_AXIS, _CHEAP = 8, 3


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


def _prepared(node: Scan, rewriter: Rewriter) -> Array:
    if node.spec.cost <= _CHEAP and rewriter.guards.at_most(node.shape[node.spec.axis], _SHORT_AXIS):
        return _written_out(node, rewriter)
    spec = node.spec._replace(batch_invariant=rewriter.choices.batch_invariant)
    return Array(Scan(node.args, node.shape, node.dtype, spec, node.result))


def prepare_scans(graph: Graph, context: Context) -> Graph:
    has_scan = any(isinstance(node, Scan) for node in toposort(graph.results))
    return Rewriter(graph, context).apply(Scan, _prepared) if has_scan else graph
