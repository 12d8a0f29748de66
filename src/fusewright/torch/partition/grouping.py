"""Which of our nodes run together, in each gap between PyTorch's."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from torch import fx

from fusewright.torch.metadata import TensorMetadata
from fusewright.torch.partition.operator_support import OperatorSupport, Role
from fusewright.torch.partition.segments import assign_segments, dependencies, fixed_segments, sources_of

#: About as many as one launch has room for.
_MOST_ALIKE = 48


def has_no_tensor_inputs(node: fx.Node, support: OperatorSupport) -> bool:
    """Whether it is made of numbers alone, so that each kernel can make it again."""
    return support.roles[node] is Role.KERNEL and not any(
        isinstance(support.metadata(arg), TensorMetadata | list) for arg in node.all_input_nodes
    )


def _with_their_like(groups: Iterable[list[fx.Node]], support: OperatorSupport) -> list[list[fx.Node]]:
    """On a GPU, groups of the same ops become one, so that their kernels can share a launch, as an optimizer's do."""
    alike: dict[object, list[list[fx.Node]]] = collections.defaultdict(list)
    for group in groups:
        device = support.device(group[0])
        alike[group[0] if device.type == "cpu" else (device, *(node.target for node in group))].append(group)
    return [
        sorted(node for group in found[start : start + _MOST_ALIKE] for node in group)
        for found in alike.values()
        for start in range(0, len(found), _MOST_ALIKE)
    ]


def place(graph: fx.Graph, support: OperatorSupport) -> list[fx.Node | list[fx.Node]]:
    """PyTorch's nodes and groups of ours, in running order. A group's nodes feed each other, or read one tensor."""
    nodes = [node for node in graph.nodes if node.op != "output"]
    needs = dependencies(nodes, support)
    fixed, made_by = fixed_segments(nodes, support)
    segments = assign_segments(nodes, needs, support, fixed, made_by)
    leaders: dict[object, object] = {}

    def leader(item: object) -> object:
        while leaders.setdefault(item, item) != item:
            leaders[item] = leaders[leaders[item]]
            item = leaders[item]
        return item

    for node, segment in segments.items():
        for source in sources_of(needs[node], support):
            if segments.get(source) == segment:
                joins = support.device(source) == support.device(node)
            else:  # sharing a read is worth it, unless that is a single number or no read at all
                joins = support.roles[node] is Role.KERNEL and bool(getattr(support.metadata(source), "shape", ()))
                joins = joins and not has_no_tensor_inputs(source, support)
            if joins:
                mine, other = leader((segment, node)), leader((segment, source))
                leaders[mine] = other
    groups: dict[int, dict[object, list[fx.Node]]] = collections.defaultdict(dict)
    for node, segment in segments.items():
        groups[segment].setdefault(leader((segment, node)), []).append(node)
    theirs = {segment: node for node, segment in fixed.items() if support.roles[node] is Role.FALLBACK}
    steps: list[fx.Node | list[fx.Node]] = []
    for segment in sorted({*groups, *theirs}):
        # A GPU's kernel may take a number that the CPU's made, and never the reverse.
        steps += sorted(
            _with_their_like(groups[segment].values(), support), key=lambda x: support.device(x[0]).type != "cpu"
        )
        steps += [theirs[segment]] if segment in theirs else []
    return steps
