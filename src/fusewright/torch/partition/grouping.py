"""Groups our nodes into regions, within each segment of the graph."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from torch import fx

from fusewright.torch.metadata import TensorMetadata
from fusewright.torch.partition.operator_support import OperatorSupport, Role
from fusewright.torch.partition.segments import assign_segments, dependencies, fixed_segments, sources_of

#: About as many groups as horizontal fusion can put into one launch.
_MOST_MERGED_GROUPS = 48


def has_no_tensor_inputs(node: fx.Node, support: OperatorSupport) -> bool:
    """Whether the node depends only on numbers, as `arange` does, so that each kernel can recompute it."""
    operands = map(support.metadata, node.all_input_nodes)
    return support.roles[node] is Role.KERNEL and not any(isinstance(x, TensorMetadata | list) for x in operands)


def _merge_alike(groups: Iterable[list[fx.Node]], support: OperatorSupport) -> list[list[fx.Node]]:
    """On a GPU, merges groups that have the same ops, such as an optimizer's, so that they can fuse horizontally."""
    alike: dict[object, list[list[fx.Node]]] = collections.defaultdict(list)
    for group in groups:
        device = support.device(group[0])
        alike[group[0] if device.type == "cpu" else (device, *(node.target for node in group))].append(group)
    return [
        sorted(node for group in found[start : start + _MOST_MERGED_GROUPS] for node in group)
        for found in alike.values()
        for start in range(0, len(found), _MOST_MERGED_GROUPS)
    ]


def group_nodes(graph: fx.Graph, support: OperatorSupport) -> list[fx.Node | list[fx.Node]]:
    """PyTorch's nodes and groups of ours, in running order. A group's nodes feed each other, or read one tensor."""
    nodes = [node for node in graph.nodes if node.op != "output"]
    needs = dependencies(nodes, support)
    fixed, deadlines = fixed_segments(nodes, support)
    segments = assign_segments(nodes, needs, support, fixed, deadlines)
    parents: dict[object, object] = {}

    def root(item: object) -> object:
        while parents.setdefault(item, item) != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for node, segment in segments.items():
        for source in sources_of(needs[node], support):
            if segments.get(source) == segment:
                joins = support.device(source) == support.device(node)
            else:  # readers of one tensor share its loads, unless it is a scalar or is recomputed
                joins = support.roles[node] is Role.KERNEL and bool(getattr(support.metadata(source), "shape", ()))
                joins = joins and not has_no_tensor_inputs(source, support)
            if joins:
                mine, other = root((segment, node)), root((segment, source))
                parents[mine] = other
    groups: dict[int, dict[object, list[fx.Node]]] = collections.defaultdict(dict)
    for node, segment in segments.items():
        groups[segment].setdefault(root((segment, node)), []).append(node)
    fallbacks = {segment: node for node, segment in fixed.items() if support.roles[node] is Role.FALLBACK}
    steps: list[fx.Node | list[fx.Node]] = []
    for segment in sorted({*groups, *fallbacks}):
        # CPU groups go first: a GPU kernel may take a scalar that a CPU kernel computed, but never the reverse.
        merged = _merge_alike(groups[segment].values(), support)
        steps += sorted(merged, key=lambda group: support.device(group[0]).type != "cpu")
        steps += [fallbacks[segment]] if segment in fallbacks else []
    return steps
