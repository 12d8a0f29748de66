"""The graph passes, in the order in which they run."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusewright.ir.graph import Graph
from fusewright.ir.verify import is_enabled, verify
from fusewright.passes.attention import prepare_attention
from fusewright.passes.contractions import sums_to_matmuls
from fusewright.passes.direct_conv import prepare_direct_convs
from fusewright.passes.gemv import find_gemvs
from fusewright.passes.interleaving import interleave_operands
from fusewright.passes.matmul import prepare_matmuls
from fusewright.passes.online import merge_online_reductions
from fusewright.passes.rewriting import Context
from fusewright.passes.scans import prepare_scans
from fusewright.passes.scatter import prepare_scatters
from fusewright.passes.simplify import materialize_short_broadcasts, remove_one_hot_sums, with_rough_maths
from fusewright.passes.sorting import split_sorts

Pass: TypeAlias = Callable[[Graph, Context], Graph]


def approximate_maths(graph: Graph, context: Context) -> Graph:
    return with_rough_maths(graph) if context.target.is_gpu else graph


#: These keep the graph's structure, so they may precede a hand-written schedule, which names the traced nodes.
#: `approximate_maths` goes first, so that the precision follows the user's own roundings and no later pass's.
COMMON_PASSES: tuple[Pass, ...] = (approximate_maths,)

#: These follow in an automatic plan.
PASSES: tuple[Pass, ...] = (
    # The later passes may fuse the pointwise ops that it makes of a short scan.
    prepare_scans,
    # It removes reductions that the later passes would otherwise make room for.
    remove_one_hot_sums,
    # It matches sum(exp(x - max(x))) as it was traced, so it precedes every pass that adds copies.
    merge_online_reductions,
    # It matches products of broadcasts, some of which the next pass would materialise.
    sums_to_matmuls,
    # It precedes the passes that decide which operands of matmuls are stored.
    interleave_operands,
    # It adds sorts, so it precedes the pass that splits them.
    prepare_scatters,
    materialize_short_broadcasts,
    # It follows every pass that makes sorts.
    split_sorts,
    # It adds copies of q, k and v, which may join the epilogues of the matmuls that produce them.
    prepare_attention,
    # It takes its matmuls before the next pass copies their operands.
    find_gemvs,
    # It takes its convolutions before the next pass makes implicit GEMMs of the others.
    prepare_direct_convs,
    # It goes last, because each epilogue claims nodes that no later pass may change.
    prepare_matmuls,
)


def run_passes(passes: Sequence[Pass], graph: Graph, context: Context) -> Graph:
    """Runs the passes in order. In tests, a pass that leaves an invalid graph is named in the error."""
    for run_pass in passes:
        before, graph = graph, run_pass(graph, context)
        if graph is not before and is_enabled():
            verify(graph, context.guards, after=run_pass.__name__)
    return graph
