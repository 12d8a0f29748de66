"""Which of our nodes run together, and between which of PyTorch's.

PyTorch's nodes keep their order, so collectives, random numbers and effects do too. Gap k is the time just
before its k-th. A node of ours waits for the gap where it is needed, so that it fuses with its users. One
that nothing waits for runs as soon as it can, which frees what it reads.
"""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Iterable, Iterator, Sequence

from torch import fx

from fusewright.torch.facts import Facts
from fusewright.torch.survey import Role, Survey, aliases, mutates

_OURS = (Role.KERNEL, Role.WRITE)
#: About as many as one launch has room for.
_MOST_ALIKE = 48


def _needs(nodes: Sequence[fx.Node], survey: Survey) -> dict[fx.Node, list[fx.Node]]:
    """A write also comes after every reader of what it overwrites."""
    needs = {node: list(node.all_input_nodes) for node in nodes}
    for node in nodes:
        if survey.roles[node] is Role.WRITE:
            needs[node] += (user for alias in aliases(node.args[0]) for user in alias.users if user < node)
    return needs


def _gaps(nodes: Sequence[fx.Node], needs: dict[fx.Node, list[fx.Node]], survey: Survey) -> dict[fx.Node, int]:
    roles = survey.roles
    number = {node: k for k, node in enumerate(node for node in nodes if roles[node] is Role.TORCH)}
    latest: dict[fx.Node, float] = dict.fromkeys(nodes, math.inf)
    for node in reversed(nodes):
        for need in needs[node]:
            latest[need] = min(latest[need], number.get(node, latest[node]))
    # Nothing moves across one of PyTorch's writes.
    ready: dict[fx.Node, float] = {}
    floor = 0
    for node in nodes:
        if node in number:
            ready[node] = number[node] + 1
            floor = number[node] + 1 if mutates(node) else floor
        elif roles[node] in _OURS and latest[node] < math.inf:
            ready[node] = latest[node]
        else:
            ready[node] = max([floor, *(ready[need] for need in needs[node])])
    ceiling = len(number)
    for node in reversed(nodes):
        if node in number:
            ceiling = number[node] if mutates(node) else ceiling
            continue
        if roles[node] in _OURS:
            latest[node] = min(ready[node] if latest[node] == math.inf else latest[node], ceiling)
        for need in needs[node]:
            latest[need] = min(latest[need], latest[node])
    wholes = {node: node.args[0] if node.target is operator.getitem else node for node in nodes if roles[node] in _OURS}
    return {node: int(latest[whole]) for node, whole in wholes.items()}


def _sources(nodes: Sequence[fx.Node], survey: Survey) -> Iterator[fx.Node]:
    """The nodes, or what they are views of."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if survey.roles[node] is Role.EITHER:
            waiting += node.all_input_nodes
        else:
            yield node


def is_sourceless(node: fx.Node, survey: Survey) -> bool:
    """Whether it is made of numbers alone, so that each kernel can make it again."""
    return survey.roles[node] is Role.KERNEL and not any(
        isinstance(survey.facts(arg), Facts | list) for arg in node.all_input_nodes
    )


def _with_their_like(groups: Iterable[list[fx.Node]], survey: Survey) -> list[list[fx.Node]]:
    """On a GPU, groups of the same ops become one, so that their kernels can share a launch, as an optimizer's do."""
    alike: dict[object, list[list[fx.Node]]] = collections.defaultdict(list)
    for group in groups:
        device = survey.device(group[0])
        alike[group[0] if device.type == "cpu" else (device, *(node.target for node in group))].append(group)
    return [
        sorted(node for group in found[start : start + _MOST_ALIKE] for node in group)
        for found in alike.values()
        for start in range(0, len(found), _MOST_ALIKE)
    ]


def place(graph: fx.Graph, survey: Survey) -> dict[int, list[list[fx.Node]]]:
    """Each gap's groups, in an order that can run. A group's nodes feed each other or read the same tensors."""
    nodes = [node for node in graph.nodes if node.op != "output"]
    needs = _needs(nodes, survey)
    gaps = _gaps(nodes, needs, survey)
    leaders: dict[object, object] = {}

    def leader(item: object) -> object:
        while leaders.setdefault(item, item) != item:
            leaders[item] = leaders[leaders[item]]
            item = leaders[item]
        return item

    for node, gap in gaps.items():
        for source in _sources(needs[node], survey):
            if gaps.get(source) == gap:
                joins = survey.device(source) == survey.device(node)
            else:  # sharing a read is worth it, unless that is a single number or no read at all
                joins = survey.roles[node] is Role.KERNEL and bool(getattr(survey.facts(source), "shape", ()))
                joins = joins and not is_sourceless(source, survey)
            if joins:
                mine, theirs = leader((gap, node)), leader((gap, source))
                leaders[mine] = theirs
    groups: dict[int, dict[object, list[fx.Node]]] = collections.defaultdict(dict)
    for node, gap in gaps.items():
        groups[gap].setdefault(leader((gap, node)), []).append(node)
    # A GPU's kernel may take a number that the CPU's made, and never the reverse.
    return {
        gap: sorted(_with_their_like(found.values(), survey), key=lambda group: survey.device(group[0]).type != "cpu")
        for gap, found in groups.items()
    }
