"""Which of our nodes run together, in each gap between PyTorch's."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from torch import fx

from fusewright.torch.facts import Facts
from fusewright.torch.gaps import fixed_gaps, gaps_of, needs_of, sources_of
from fusewright.torch.survey import Role, Survey

#: About as many as one launch has room for.
_MOST_ALIKE = 48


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


def place(graph: fx.Graph, survey: Survey) -> list[fx.Node | list[fx.Node]]:
    """PyTorch's nodes and groups of ours, in running order. A group's nodes feed each other, or read one tensor."""
    nodes = [node for node in graph.nodes if node.op != "output"]
    needs = needs_of(nodes, survey)
    fixed, made_by = fixed_gaps(nodes, survey)
    gaps = gaps_of(nodes, needs, survey, fixed, made_by)
    leaders: dict[object, object] = {}

    def leader(item: object) -> object:
        while leaders.setdefault(item, item) != item:
            leaders[item] = leaders[leaders[item]]
            item = leaders[item]
        return item

    for node, gap in gaps.items():
        for source in sources_of(needs[node], survey):
            if gaps.get(source) == gap:
                joins = survey.device(source) == survey.device(node)
            else:  # sharing a read is worth it, unless that is a single number or no read at all
                joins = survey.roles[node] is Role.KERNEL and bool(getattr(survey.facts(source), "shape", ()))
                joins = joins and not is_sourceless(source, survey)
            if joins:
                mine, other = leader((gap, node)), leader((gap, source))
                leaders[mine] = other
    groups: dict[int, dict[object, list[fx.Node]]] = collections.defaultdict(dict)
    for node, gap in gaps.items():
        groups[gap].setdefault(leader((gap, node)), []).append(node)
    theirs = {gap: node for node, gap in fixed.items() if survey.roles[node] is Role.TORCH}
    steps: list[fx.Node | list[fx.Node]] = []
    for gap in sorted({*groups, *theirs}):
        # A GPU's kernel may take a number that the CPU's made, and never the reverse.
        steps += sorted(_with_their_like(groups[gap].values(), survey), key=lambda x: survey.device(x[0]).type != "cpu")
        steps += [theirs[gap]] if gap in theirs else []
    return steps
