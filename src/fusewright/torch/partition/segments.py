"""Assigns each of our nodes to a segment of the graph. Only nodes of one segment can fuse.

PyTorch's nodes keep their order, so collectives, random numbers and effects do too. So do our matmuls, convolutions and
attentions, which are all called matmuls here. A segment ends at each of PyTorch's nodes, and before a matmul, so that
repeated layers give the same regions.

An epilogue that reduces memory traffic runs in its matmul's segment. Any other node runs in the last segment that it
can, so that it fuses with its users. A node that only the outputs need runs as early as it can, which frees its inputs.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from torch import fx

from fusewright.torch import custom_ops
from fusewright.torch.aliasing import aliases, mutates
from fusewright.torch.metadata import TensorMetadata, leaves
from fusewright.torch.partition import matmul_cost
from fusewright.torch.partition.matmul_ops import operands, uses_template
from fusewright.torch.partition.operator_support import OperatorSupport, Role

_OURS = (Role.KERNEL, Role.WRITE)
#: Up to this many matmuls share a segment, if the planner may fuse or copy their operands.
_MOST_MATMULS = 4

_Dependencies: TypeAlias = dict[fx.Node, list[fx.Node]]


def dependencies(nodes: Sequence[fx.Node], support: OperatorSupport) -> _Dependencies:
    """The nodes that each node must follow: its inputs and, for a write, every reader of what it overwrites."""
    needs = {node: list(node.all_input_nodes) for node in nodes}
    for node in nodes:
        if support.roles[node] is Role.WRITE:
            needs[node] += (user for alias in aliases(node.args[0]) for user in alias.users if user < node)
    return needs


def fixed_segments(nodes: Sequence[fx.Node], support: OperatorSupport) -> tuple[dict[fx.Node, int], dict[fx.Node, int]]:
    """The segment of each matmul and fallback, and for matmuls' operands the segment that must compute them.

    A fallback runs at the end of its segment.
    """
    fixed, deadlines, segment, matmuls = {}, dict[fx.Node, int](), 0, list[fx.Node]()
    for node in nodes:
        if support.roles[node] is Role.FALLBACK:
            fixed[node], segment, matmuls = segment, segment + 1, []
        elif support.roles[node] is Role.KERNEL and uses_template(node):
            lefts = [support.fusibility.base_of(operands(x)[0]) for x in (*matmuls[-1:], node)]
            shares_left = len(lefts) == 2 and lefts[0] is lefts[1]
            if not shares_left and (
                len(matmuls) >= _MOST_MATMULS or matmul_cost.loads_directly(node, support.metadata)
            ):
                for operand in sources_of(operands(node), support):
                    deadlines.setdefault(operand, segment)
                segment, matmuls = segment + 1, []
            fixed[node] = segment
            matmuls.append(node)
    return fixed, deadlines


def _latest(nodes: Sequence[fx.Node], needs: _Dependencies, limits: Mapping[fx.Node, float]) -> dict[fx.Node, float]:
    latest = dict.fromkeys(nodes, math.inf) | dict(limits)
    for node in reversed(nodes):
        for need in needs[node]:
            latest[need] = min(latest[need], latest[node])
    return latest


def _earliest(
    nodes: Sequence[fx.Node], needs: _Dependencies, support: OperatorSupport, given: Mapping[fx.Node, float]
) -> dict[fx.Node, float]:
    """The first segment in which each result is available. Nothing moves across an in-place op that PyTorch runs."""
    ready: dict[fx.Node, float] = {}
    floor = 0.0
    for node in nodes:
        if support.roles[node] is Role.FALLBACK:
            ready[node] = given[node] + 1
            floor = ready[node] if mutates(node) else floor
        else:
            ready[node] = given[node] if node in given else max([floor, *(ready[need] for need in needs[node])])
    return ready


def _updates_in_place(node: fx.Node) -> bool:
    """Whether the node makes a view's new value from its old one. It then runs with the write, and needs no buffer."""
    return any(user.target is custom_ops.WRITE and user.args[1:] == (*node.args[:1], node) for user in node.users)


def _epilogues(
    nodes: Sequence[fx.Node], needs: _Dependencies, support: OperatorSupport, fixed: Mapping[fx.Node, int]
) -> dict[fx.Node, float]:
    """The nodes that run in a matmul's segment, because fewer bytes then pass through memory."""
    ready = _earliest(nodes, needs, support, fixed)
    near: _Dependencies = {node: [] for node in fixed if support.roles[node] is Role.KERNEL}  # with their sources
    for node in nodes:
        if node not in fixed and support.roles[node] is Role.KERNEL:
            sources = list(dict.fromkeys(sources_of(needs[node], support)))
            if _updates_in_place(node):
                continue
            if any(source in near and ready[source] == ready[node] for source in sources):
                near[node] = sources

    def size(node: fx.Node) -> int:
        tensors = leaves(support.metadata(node), TensorMetadata)
        return sum(min(x.span, math.prod(x.shape)) * x.dtype.itemsize for x in tensors)

    def bytes_written(node: fx.Node) -> int:
        """The bytes that must be stored only because a reader of the node runs in a later segment."""
        users = (user for alias in aliases(node) for user in alias.users)
        return 0 if node not in near or any(user in fixed or user.op == "output" for user in users) else size(node)

    def gains(node: fx.Node) -> bool:
        read = sum(map(size, near[node]))
        return size(node) <= 2 * read and 2 * bytes_written(node) < read + sum(map(bytes_written, near[node]))

    return {node: ready[node] for node in near if node not in fixed and gains(node)}


def assign_segments(
    nodes: Sequence[fx.Node],
    needs: _Dependencies,
    support: OperatorSupport,
    fixed: Mapping[fx.Node, int],
    deadlines: Mapping[fx.Node, int],
) -> dict[fx.Node, int]:
    """The segment of each of our nodes. `fixed` and `deadlines` come from `fixed_segments`."""
    roles = support.roles
    latest = _latest(nodes, needs, {**deadlines, **_epilogues(nodes, needs, support, fixed), **fixed})
    awaited = {node: segment for node, segment in latest.items() if roles[node] in _OURS and segment < math.inf}
    ready = _earliest(nodes, needs, support, {**awaited, **fixed})
    ceiling = math.inf
    for node in reversed(nodes):
        if roles[node] in _OURS:
            latest[node] = min(ready[node] if latest[node] == math.inf else latest[node], ceiling)
        elif roles[node] is Role.FALLBACK and mutates(node):
            ceiling = fixed[node]
        for need in needs[node]:
            latest[need] = min(latest[need], latest[node])
    wholes = {node: node.args[0] if node.target is operator.getitem else node for node in nodes if roles[node] in _OURS}
    return {node: int(latest[whole]) for node, whole in wholes.items()}


def sources_of(nodes: Sequence[fx.Node], support: OperatorSupport) -> Iterator[fx.Node]:
    """Yields the nodes, with each view or allocation replaced by its inputs."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if support.roles[node] is Role.INLINE:
            waiting += node.all_input_nodes
        else:
            yield node
