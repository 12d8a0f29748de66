"""The rewrites of a joint graph or an inference graph, in their order."""

from torch import fx

from fusewright.torch.options import Options
from fusewright.torch.partition.associative_scan import lower_associative_scans
from fusewright.torch.partition.bodies import prepare_bodies
from fusewright.torch.partition.complex_numbers import use_real_arithmetic
from fusewright.torch.partition.distinct_indices import mark_distinct_scatters
from fusewright.torch.partition.literals import inline_literals
from fusewright.torch.partition.masks import index_by_positions
from fusewright.torch.partition.passes import bypass_empty_pads, eliminate_common_subexpressions
from fusewright.torch.partition.permutations import gather_by_inverses
from fusewright.torch.partition.sdpa import choose_attention
from fusewright.torch.partition.shared_sorts import share_sorts
from fusewright.torch.partition.strided_gradients import reshape_strided_gradients


def prepare(module: fx.GraphModule, graph: fx.Graph, options: Options) -> None:
    """Rewrites the graph in place. The module has its constants and its subgraphs."""
    use_real_arithmetic(graph)
    eliminate_common_subexpressions(graph)
    inline_literals(module, graph)
    index_by_positions(graph)
    bypass_empty_pads(graph)
    reshape_strided_gradients(graph)
    lower_associative_scans(module, graph)
    gather_by_inverses(graph)
    mark_distinct_scatters(graph)
    choose_attention(graph, options)
    share_sorts(graph)
    prepare_bodies(module, graph, lambda owner, body: prepare(owner, body, options))
