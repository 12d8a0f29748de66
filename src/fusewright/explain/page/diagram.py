"""A plan as boxes and arrows: a box for each of the user's ops in each kernel, and none for views and casts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from fusewright.explain.summary import Computed, Kernel, PlanSummary
from fusewright.ir.buffer import Buffer
from fusewright.ir.nodes import Cast, Field, Node, Pack, Reduce, View

#: More arrays than this, with the same neighbours, are one box.
_MOST_ALIKE = 4


@dataclass(eq=False)
class Box:
    """An op or an array in the diagram. An "echo" stands for a box that is too far away for an arrow."""

    kind: Literal["op", "input", "output", "echo"]
    label: str
    note: str = ""
    kernel: int | None = None
    sources: dict[Box, None] = field(default_factory=dict)

    def take(self, sources: Iterable[Box]) -> None:
        self.sources |= dict.fromkeys(source for source in sources if source is not self)


def _shown(computed: Computed) -> tuple[dict[Node, list[Node]], dict[Node, list[Node]]]:
    """The nodes that are drawn, each with the drawn or read nodes that feed it; and those that each write stores."""
    fusion, own = computed.fusion, set(computed.nodes)
    feeds: dict[Node, list[Node]] = {}
    stands_for: dict[Node, list[Node]] = {}
    for node in fusion.nodes:
        if node in fusion.reads or node not in own:
            stands_for[node] = [node] if node in fusion.reads else []
            continue
        stands_for[node] = list(dict.fromkeys(source for arg in node.args for source in stands_for[arg]))
        is_work = isinstance(node, Reduce) or (not isinstance(node, View | Cast | Pack | Field) and stands_for[node])
        if (is_work and node in fusion.labels) or (node in fusion.writes and set(stands_for[node]).isdisjoint(feeds)):
            feeds[node], stands_for[node] = stands_for[node], [node]
    return feeds, {node: [x for x in stands_for[node] if x in feeds] for node in fusion.writes}


def _grouped(feeds: Mapping[Node, Sequence[Node]], labels: Mapping[Node, str]) -> dict[Node, Node]:
    """For each node, one that stands for its box.

    Neighbours with one label join only if as many other ops lie between each and the kernel's end, so no cycle forms.
    """
    depth, parent = dict.fromkeys(feeds, 0), {node: node for node in feeds}
    edges = [(source, node) for node in reversed(list(feeds)) for source in feeds[node] if source in feeds]

    def root(node: Node) -> Node:
        while parent[node] is not node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for source, node in edges:
        depth[source] = max(depth[source], depth[node] + (labels.get(source) != labels.get(node)))
    for source, node in edges:
        if depth[source] == depth[node]:
            parent[root(source)] = root(node)
    return {node: root(node) for node in feeds}


class _Builder:
    def __init__(self, plan: PlanSummary) -> None:
        self.plan, self.boxes = plan, list[Box]()
        self.inputs = {buffer.name: buffer for buffer in plan._executable.inputs}
        self.holders: dict[str, list[Box]] = {}  # what made the value that each buffer holds by now

    def held(self, name: str) -> list[Box]:
        if name not in self.holders and name in self.inputs:
            self.holders[name] = [self.array("input", name, self.inputs[name])]
        return self.holders.get(name, [])

    def array(self, kind: Literal["input", "output"], label: str, buffer: Buffer) -> Box:
        self.boxes.append(Box(kind, label, self.plan._type_of(buffer)))
        return self.boxes[-1]

    def kernel(self, number: int, kernel: Kernel) -> None:
        own: list[Box] = []
        stored: dict[str, list[Box]] = defaultdict(list)
        unexplained = dict.fromkeys(buffer.name for buffer in kernel._code.buffers)
        for computed in kernel._computed:
            fusion, (feeds, stores) = computed.fusion, _shown(computed)
            groups = _grouped(feeds, fusion.labels)
            labels = {root: fusion.labels.get(root, "copy") for root in groups.values()}
            boxes = {root: Box("op", label, kernel=number) for root, label in labels.items()}
            for node, sources in feeds.items():
                for source in sources:
                    name = fusion.reads[source].name if source in fusion.reads else ""
                    boxes[groups[node]].take(self.held(name) if name else [boxes[groups[source]]])
                    unexplained.pop(name, None)
            for node, makers in stores.items():
                stored[fusion.writes[node].name] += (boxes[groups[maker]] for maker in makers)
            own += boxes.values()
        own = own or [Box("op", ", ".join(kernel.ops), kernel=number)]
        # What no node accounts for, such as a split reduction's partial sums, enters first and leaves last.
        firsts = [box for box in own if all(source.kernel != number for source in box.sources)]
        written = {buffer.name for buffer in kernel._code.written}
        for name in (name for name in unexplained if name not in written or (name in self.holders and not stored)):
            for box in firsts:
                box.take(self.held(name))
        fed = {source for box in own for source in box.sources}
        kept = {box for name in written for box in stored[name]}
        lasts = [box for box in own if box not in fed]
        self.holders |= {name: stored[name] or [x for x in lasts if x not in kept] or lasts for name in written}
        self.boxes += own


def _with_alike_arrays_joined(boxes: Sequence[Box]) -> list[Box]:
    readers = defaultdict(list)
    for box in boxes:
        for source in box.sources:
            readers[source].append(box)
    alike = defaultdict(list)
    for box in (box for box in boxes if box.kernel is None):
        alike[box.kind, frozenset(readers[box] or box.sources)].append(box)
    gone: set[Box] = set()
    for first, *others in (group for group in alike.values() if len(group) > _MOST_ALIKE):
        first.label, first.note = f"{first.label} and {len(others)} more", ""
        gone.update(others)
    for box in boxes:
        box.sources = {source: None for source in box.sources if source not in gone}
    return [box for box in boxes if box not in gone]


def boxes_of(plan: PlanSummary) -> list[Box]:
    builder = _Builder(plan)
    for number, kernel in enumerate(plan.kernels):
        builder.kernel(number, kernel)
    written = plan._written_names()
    for buffer in (*plan._executable.outputs, *plan._executable.inputs):
        if buffer.name in written:
            label = f"{buffer.name}, updated" if buffer.name in builder.inputs else buffer.name
            builder.array("output", label, buffer).take(builder.held(buffer.name))
    return _with_alike_arrays_joined(builder.boxes)
