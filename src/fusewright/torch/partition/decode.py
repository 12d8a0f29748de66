"""What the segments of a decode step need to know. Its kernels are so short that each launch counts."""

import math
import operator
from collections.abc import Callable, Sequence

from torch import fx

from fusewright.fusion.ordering import walk
from fusewright.torch import custom_ops
from fusewright.torch.metadata import TensorMetadata
from fusewright.torch.partition.matmul_ops import is_gemv, operands, uses_template
from fusewright.torch.partition.operator_support import OperatorSupport, Role

#: Counters and a step's positions have at most this many elements.
_TINY = 1024
#: An op with this many results takes about as long as its launch.
_SMALL = 2**16


def _elements(node: fx.Node, support: OperatorSupport) -> int | None:
    metadata = support.metadata(node)
    return math.prod(metadata.shape) if isinstance(metadata, TensorMetadata) else None


def runs_as_gemv(node: fx.Node, support: OperatorSupport) -> bool:
    return support.roles.get(node) is Role.KERNEL and is_gemv(node, support.metadata)


def is_small(group: Sequence[fx.Node], support: OperatorSupport) -> bool:
    return not any(runs_as_gemv(node, support) or (_elements(node, support) or 0) > _SMALL for node in group)


def _private_ancestors(
    root: fx.Node, support: OperatorSupport, may_read: Callable[[fx.Node, fx.Node], bool]
) -> set[fx.Node]:
    """The root and its ancestors that nothing else reads. `may_read(user, node)` allows a reader outside this set."""
    found, waiting = set[fx.Node](), [root]
    while waiting:  # a node is looked at again each time that one of its users joins
        node = waiting.pop()
        is_movable = support.roles[node] in (Role.KERNEL, Role.INLINE) and not uses_template(node)
        if node not in found and is_movable and all(user in found or may_read(user, node) for user in node.users):
            found.add(node)
            waiting += node.all_input_nodes
    return found


def prologue_of(gemv: fx.Node, support: OperatorSupport) -> set[fx.Node]:
    """The nodes, such as a norm's, that serve only as the left operand of this GEMV and of others."""

    def is_left_operand(user: fx.Node, node: fx.Node) -> bool:
        return runs_as_gemv(user, support) and operands(user)[0] is node

    return _private_ancestors(operands(gemv)[0], support, is_left_operand)


def has_sum(node: fx.Node, support: OperatorSupport) -> bool:
    return node in support.lowerings and support.lowerings[node].has_float_sum


def post_norm_of(residual: fx.Node, support: OperatorSupport) -> set[fx.Node]:
    """The residual and the nodes that serve only it, if they include a norm, as in `h + rms_norm(y)`.

    No GEMV's epilogue can compute those, but the next GEMV's prologue can, and it stores the residual too.
    """
    nodes = _private_ancestors(residual, support, lambda _, node: node is residual)
    read = {x for node in nodes for x in node.all_input_nodes}
    reads_nothing_larger = all((_elements(x, support) or 0) <= (_elements(residual, support) or 0) for x in read)
    return nodes if reads_nothing_larger and any(has_sum(node, support) for node in nodes) else set()


def _is_index_arithmetic(node: fx.Node, support: OperatorSupport) -> bool:
    """Whether the node is a tiny tensor of integers, which only tiny ops of ours compute from the graph's inputs."""

    def is_given(x: fx.Node) -> bool:
        return support.roles[x] in (Role.INPUT, Role.HOST) and x.target is not operator.getitem

    def is_tiny(x: fx.Node) -> bool:
        is_ours = support.roles[x] in (Role.KERNEL, Role.INLINE) and not uses_template(x)
        return is_ours and (_elements(x, support) or math.inf) <= _TINY

    if not is_tiny(node) or support.metadata(node).dtype.is_floating_point:
        return False
    return all(is_given(x) or is_tiny(x) for x in walk([node], lambda x: () if is_given(x) else x.all_input_nodes))


def counter_updates(nodes: Sequence[fx.Node], support: OperatorSupport) -> list[fx.Node]:
    """Writes such as each layer's `length += 1`, with their new values, if there are several and nothing reads them."""
    copies = (node for node in nodes if support.roles[node] is Role.WRITE and node.target is not custom_ops.WRITE)
    unread = (write for write in copies if not write.users and len(write.args[1].users) == 1)
    writes = [write for write in unread if _is_index_arithmetic(write.args[1], support)]
    return [node for write in writes for node in (write, write.args[1])] if len(writes) > 1 else []


def copy_write_indices(graph: fx.Graph, support: OperatorSupport) -> None:
    """Gives in-place updates their own copy of an index that other ops read too, so that they can compute it inline.

    The first layer's cache is written at the step's positions, and would otherwise need a plan of its own.
    """
    updates = {write.args[2] for write in graph.find_nodes(op="call_function", target=custom_ops.WRITE)}
    for index in sorted({x for update in updates for x in update.all_input_nodes[1:]}):
        if support.roles[index] is not Role.KERNEL or updates.issuperset(index.users):
            continue
        if _is_index_arithmetic(index, support):
            with graph.inserting_before(min(updates.intersection(index.users))):
                copy = graph.node_copy(index)
            support.add_copy(copy, index)
            index.replace_all_uses_with(copy, updates.__contains__)
