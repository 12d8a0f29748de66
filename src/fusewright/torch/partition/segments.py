"""When each of our nodes runs, between PyTorch's.

PyTorch's nodes keep their order, so collectives, random numbers and effects do too. So do our products. A gap is the
time between two of PyTorch's nodes, or from one product to the next, so that repeated layers make the same groups.
What narrows a product's result runs in its gap. Any other node of ours waits for the gap where it is needed, so that
it fuses with its users. One that nothing waits for runs as soon as it can, which frees what it reads.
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
#: So many products share a gap if their factors may be computed or copied for them.
_MOST_PRODUCTS = 4

_Dependencies: TypeAlias = dict[fx.Node, list[fx.Node]]


def dependencies(nodes: Sequence[fx.Node], support: OperatorSupport) -> _Dependencies:
    """A write also comes after every reader of what it overwrites."""
    needs = {node: list(node.all_input_nodes) for node in nodes}
    for node in nodes:
        if support.roles[node] is Role.WRITE:
            needs[node] += (user for alias in aliases(node.args[0]) for user in alias.users if user < node)
    return needs


def fixed_segments(nodes: Sequence[fx.Node], support: OperatorSupport) -> tuple[dict[fx.Node, int], dict[fx.Node, int]]:
    """Each product's gap, and the one before each of PyTorch's nodes; and the gaps by which factors must be made."""
    fixed, made_by, segment, products = {}, dict[fx.Node, int](), 0, list[fx.Node]()
    for node in nodes:
        if support.roles[node] is Role.FALLBACK:
            fixed[node], segment, products = segment, segment + 1, []
        elif support.roles[node] is Role.KERNEL and uses_template(node):
            lefts = [support.fusibility.base_of(operands(x)[0]) for x in (*products[-1:], node)]
            is_twin = len(lefts) == 2 and lefts[0] is lefts[1]
            if not is_twin and (len(products) >= _MOST_PRODUCTS or matmul_cost.loads_directly(node, support.metadata)):
                for factor in sources_of(operands(node), support):
                    made_by.setdefault(factor, segment)
                segment, products = segment + 1, []
            fixed[node] = segment
            products.append(node)
    return fixed, made_by


def _latest(nodes: Sequence[fx.Node], needs: _Dependencies, limits: Mapping[fx.Node, float]) -> dict[fx.Node, float]:
    latest = dict.fromkeys(nodes, math.inf) | dict(limits)
    for node in reversed(nodes):
        for need in needs[node]:
            latest[need] = min(latest[need], latest[node])
    return latest


def _earliest(
    nodes: Sequence[fx.Node], needs: _Dependencies, support: OperatorSupport, given: Mapping[fx.Node, float]
) -> dict[fx.Node, float]:
    """The first gap that can have each result. Nothing moves across one of PyTorch's writes."""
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
    """Whether it makes a view's new value from its old one. It then runs with the write, and needs no memory."""
    return any(user.target is custom_ops.WRITE and user.args[1:] == (*node.args[:1], node) for user in node.users)


def _followers(
    nodes: Sequence[fx.Node], needs: _Dependencies, support: OperatorSupport, fixed: Mapping[fx.Node, int]
) -> dict[fx.Node, float]:
    """The nodes that run in a product's gap, since fewer bytes then pass through memory."""
    ready = _earliest(nodes, needs, support, fixed)
    near: _Dependencies = {node: [] for node in fixed if support.roles[node] is Role.KERNEL}  # each with what it reads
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

    def writing(node: fx.Node) -> int:
        """The bytes that a later reader adds by making it go to memory."""
        users = (user for alias in aliases(node) for user in alias.users)
        return 0 if node not in near or any(user in fixed or user.op == "output" for user in users) else size(node)

    def gains(node: fx.Node) -> bool:
        read = sum(map(size, near[node]))
        return size(node) <= 2 * read and 2 * writing(node) < read + sum(map(writing, near[node]))

    return {node: ready[node] for node in near if node not in fixed and gains(node)}


def assign_segments(
    nodes: Sequence[fx.Node],
    needs: _Dependencies,
    support: OperatorSupport,
    fixed: Mapping[fx.Node, int],
    made_by: Mapping[fx.Node, int],
) -> dict[fx.Node, int]:
    roles = support.roles
    latest = _latest(nodes, needs, {**made_by, **_followers(nodes, needs, support, fixed), **fixed})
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
    """The nodes, or what they are views of."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if support.roles[node] is Role.INLINE:
            waiting += node.all_input_nodes
        else:
            yield node
