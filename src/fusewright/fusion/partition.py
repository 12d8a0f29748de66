"""Which roots share a kernel. Two groups merge exactly when that has a verified schedule and saves traffic."""

from __future__ import annotations

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusewright.fusion.cost import typical_bytes
from fusewright.fusion.inlining import require_modest
from fusewright.fusion.materialize import MOST_NODES, MOST_OPERANDS, bulk
from fusewright.fusion.ordering import Spans, reaches
from fusewright.fusion.storage import Storage
from fusewright.ir.attention import Attention
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import tag_of
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import InOrder, Map, Matmul, Node, PartialReduce, Permute, Reduce, Scatter
from fusewright.ir.target import Target
from fusewright.schedule import Fusion
from fusewright.schedule.auto import Choices, Scheduled, autoschedule
from fusewright.templates import attention
from fusewright.templates.matmul import Template, has_product, template_for

#: How many of the latest kernels that read the same array a root tries to join.
_SIBLINGS = 3
_MOST_STAGES, _SMALL_SHARE = 24, 16
#: A group of more roots than this is slow to schedule again for each one that joins it, up to the most.
_FEW_ROOTS, _MOST_ROOTS = 4, 64


class Templated(NamedTuple):
    fusion: Fusion
    template: Template | attention.Template


def schedule(fusion: Fusion, guards: Guards, target: Target, choices: Choices) -> Scheduled | Templated:
    if any(isinstance(node, Attention) for node in fusion.writes):
        return Templated(fusion, attention.template_for(fusion, guards.trial(), target, choices))
    if has_product(fusion):
        return Templated(fusion, template_for(fusion, guards.trial(), target, choices))
    if any(isinstance(node, PartialReduce) and node not in fusion.reads for node in fusion.nodes):
        raise ScheduleError("only a matmul's kernel can begin that reduction.")
    return autoschedule(fusion, guards, target, choices)


@dataclass(eq=False)
class Group:
    roots: list[Node]
    scheduled: Scheduled | Templated | None = None
    apart: dict[Node, str] = field(default_factory=dict)  # why it did not merge with the group of a root
    is_trusted: bool = False  # whether it was merged with no attempt to schedule it


def fusion_of(storage: Storage, roots: list[Node]) -> Fusion:
    """The same, names included, in whichever order the roots come."""
    roots, inside = sorted(roots, key=storage.positions.__getitem__), set(roots)
    reads = {node: storage.buffers[node] for root in roots for node in storage.reads[root] if node not in inside}
    stored = (root for root in roots if root in storage.kept or not inside.issuperset(storage.readers[root]))
    return Fusion(reads, {root: storage.buffers[root] for root in stored}, storage.labels)


def _outline(fusion: Fusion) -> Hashable:
    """All but its constants, offsets and names, which seldom decide whether it has a schedule."""
    numbers = {node: number for number, node in enumerate(fusion.nodes)}
    names: dict[str, int] = {}

    def outlined(node: Node) -> tuple[object, ...]:
        buffer = fusion.reads.get(node) or fusion.writes.get(node)
        memory = buffer and (names.setdefault(buffer.name, len(names)), buffer.strides, buffer.alignment)
        parameters = node.parameters if isinstance(node, Map | Reduce | Permute | Matmul) else None
        work = None if node in fusion.reads else (type(node), parameters, *map(numbers.__getitem__, node.args))
        return node.shape, node.dtype, memory, work

    return tuple(map(outlined, fusion.nodes))


class Partition:
    def __init__(self, storage: Storage, guards: Guards, target: Target, choices: Choices, trusts: bool) -> None:
        """One that `trusts` merges a large group with no schedule yet, if a group of its outline had one."""
        self._trusts, self._outlines = trusts, set[Hashable]()
        self.storage, self.guards, self.target, self.choices = storage, guards, target, choices
        self.group_of = {root: Group([root]) for root in storage.reads}
        siblings = defaultdict[object, Group](lambda: Group([]))
        for result in (root for root in storage.reads if isinstance(root, Attention)):
            self.group_of[result] = siblings[result.args, result.spec]
            self.group_of[result].roots.append(result)
        self._spans = Spans(storage.positions)
        for root, others in storage.after.items():
            self._spans.tie([root, *(other for other in others if storage.positions[other] > storage.positions[root])])
        for group in siblings.values():
            self._spans.tie(group.roots)
        whole = {root for roots in self._components() if self._merge_all(roots) for root in roots}
        self._merge_greedily([root for root in storage.reads if root not in whole])

    def _components(self) -> Iterable[list[Node]]:
        """The roots that wait for each other or read the same arrays. Sharing a single number ties nothing."""
        tied = {root: [root] for root in self.storage.reads}
        for root, reads in self.storage.reads.items():
            sharing = (self.storage.readers[node][0] for node in reads if node.shape)
            for other in (*self.storage.after[root], *sharing):
                if tied[other] is not tied[root]:
                    small, large = sorted((tied[other], tied[root]), key=len)
                    large += small
                    tied |= dict.fromkeys(small, large)
        return {id(roots): roots for roots in tied.values()}.values()

    def _merge_all(self, roots: list[Node]) -> bool:
        """A few roots are usually one kernel, which one attempt finds."""
        if not 2 < len(roots) <= _MOST_STAGES:
            return False
        try:
            scheduled = self._schedule(roots)
        except ScheduleError:
            return False
        self.group_of |= dict.fromkeys(roots, Group(roots, scheduled, is_trusted=scheduled is None))
        self._spans.tie(roots)
        return True

    def _merge_greedily(self, roots: Sequence[Node]) -> None:
        seen: dict[Node, list[Node]] = defaultdict(list)
        for root in roots:
            reads = self.storage.reads[root]
            producers = [node for node in reversed(reads) if node in self.group_of]
            producers.sort(key=self._last_product, reverse=True)  # it has the first claim
            # To share a small read, a kernel does not keep several matmuls' results waiting for it.
            waiting = self._bytes(node for node in producers if self._last_product(node) >= 0)
            shared = (node for node in reads if self._bytes([node]) * _SMALL_SHARE >= waiting)
            siblings = [other for node in shared for other in seen[node][-_SIBLINGS:]]
            tried = set()
            for other in producers + siblings:
                pair = self.group_of[other], self.group_of[root]
                if pair[0] is not pair[1] and pair not in tried:
                    tried.add(pair)
                    self._try_merge(*pair)
            for node in (node for node in reads if node.shape):
                seen[node].append(root)

    def _bytes(self, nodes: Iterable[Node]) -> int:
        return sum(typical_bytes(node, self.guards) for node in nodes)

    def _last_product(self, root: Node) -> int:
        products = (other for other in self.group_of[root].roots if isinstance(other, Matmul))
        return max(map(self.storage.positions.__getitem__, products), default=-1)

    def scheduled(self, group: Group) -> Scheduled | Templated:
        """A lone root, an attention's results and a group that was trusted get their schedule only here."""
        if group.scheduled is None:
            group.scheduled = schedule(fusion_of(self.storage, group.roots), self.guards, self.target, self.choices)
        return group.scheduled

    def before(self, group: Group) -> list[Group]:
        found = (self.group_of[other] for root in group.roots for other in self.storage.after[root])
        return [other for other in dict.fromkeys(found) if other is not group]

    def _schedule_together(self, first: Group, second: Group) -> Scheduled | Templated | None:
        positions, start = self.storage.positions, self._spans.start(first.roots + second.roots)

        def before(group: Group) -> list[Group]:
            """Nothing ahead of the start waits for either of the two, so a deep graph is not walked each time."""
            return [other for other in self.before(group) if positions[other.roots[0]] >= start]

        for early, late in ((first, second), (second, first)):
            if reaches((group for group in before(late) if group is not early), early, before):
                raise ScheduleError("another kernel must run between them.")
        return self._schedule(first.roots + second.roots)

    def _schedule(self, roots: list[Node]) -> Scheduled | Templated | None:
        """Raises ScheduleError, with the reason, unless they can be one kernel. None is for a group that is trusted."""
        if reason := next(filter(None, map(self.storage.alone.get, roots)), None):
            raise ScheduleError(reason)
        starts = {isinstance(root, Matmul) for root in roots if set(roots).isdisjoint(self.storage.reads[root])}
        if False in starts and any(isinstance(root, Matmul) for root in roots):
            raise ScheduleError("many of a matmul's tiles would each compute it again.")
        laid_out = (root for root in roots if isinstance(tag_of(root), InOrder) and root in self.storage.stored)
        if any(reader in roots for root in laid_out for reader in self.storage.readers[root]):
            raise ScheduleError("it is copied first, so that it can be loaded by whole vectors.")
        fusion = fusion_of(self.storage, roots)
        stages = len(fusion.writes) + sum(
            isinstance(node, Reduce) and node not in fusion.reads for node in fusion.nodes
        )
        size = len(fusion.reads) + sum(bulk(node) for node in fusion.nodes if node not in fusion.reads)
        is_long = size > MOST_NODES or len(roots) > _MOST_ROOTS
        if is_long or len(fusion.reads) > MOST_OPERANDS or stages > _MOST_STAGES:
            raise ScheduleError("one kernel would be too large.")
        require_modest(fusion, self.storage.reads)
        outline = _outline(fusion) if self._trusts and len(roots) > _FEW_ROOTS else None
        if outline and outline in self._outlines:
            return None
        scheduled = schedule(fusion, self.guards, self.target, self.choices)
        self._outlines.add(outline)
        return scheduled

    def _try_merge(self, first: Group, second: Group) -> None:
        try:
            scheduled = self._schedule_together(first, second)
        except ScheduleError as refusal:
            first.apart[second.roots[0]] = second.apart[first.roots[0]] = str(refusal)
            return
        merged = Group(first.roots + second.roots, scheduled, first.apart | second.apart, scheduled is None)
        self.group_of |= dict.fromkeys(merged.roots, merged)
        self._spans.tie(merged.roots)

    def _urgency(self, group: Group, done: Container[Group]) -> int:
        """0 if it frees as much as it takes; 2 if no other kernel reads what it makes."""
        storage, fusion = self.storage, fusion_of(self.storage, group.roots)

        def is_last(node: Node) -> bool:
            return all(self.group_of[root] is group or self.group_of[root] in done for root in storage.readers[node])

        freed = self._bytes(
            node for node in fusion.reads if node in self.group_of and node not in storage.kept and is_last(node)
        )
        taken = self._bytes(node for node in fusion.writes if not isinstance(node, Scatter))
        return 0 if freed >= max(taken, 1) else 2 if all(map(is_last, group.roots)) else 1

    def groups(self) -> list[Group]:
        """In a running order that keeps few temporaries alive."""
        groups = list(dict.fromkeys(self.group_of.values()))
        sorter = graphlib.TopologicalSorter({group: self.before(group) for group in groups})
        sorter.prepare()
        places = {group: at for at, group in enumerate(groups)}
        ready: list[tuple[int, int]] = []
        done: dict[Group, None] = {}
        while sorter.is_active():
            for group in sorter.get_ready():
                heapq.heappush(ready, (self._urgency(group, done), places[group]))
            group = groups[heapq.heappop(ready)[1]]
            sorter.done(group)
            done[group] = None
        return list(done)


def partitioned(storage: Storage, guards: Guards, target: Target, choices: Choices) -> Partition:
    """If a group that was trusted turns out to have no schedule, every merge is tried in earnest."""
    partition = Partition(storage, guards, target, choices, trusts=True)
    try:
        for group in dict.fromkeys(partition.group_of.values()):
            if group.is_trusted:
                partition.scheduled(group)
    except ScheduleError:
        return Partition(storage, guards, target, choices, trusts=False)
    return partition
