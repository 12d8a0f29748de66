"""Groups the materialised nodes into kernels. Two groups that share data merge if they have a verified schedule."""

from __future__ import annotations

import graphlib
import heapq
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from fusewright.fusion.cost import typical_bytes
from fusewright.fusion.inlining import require_bounded_growth
from fusewright.fusion.materialize import MOST_NODES, MOST_OPERANDS, bulk
from fusewright.fusion.ordering import Spans, reached, walk
from fusewright.fusion.storage import Storage
from fusewright.ir import index as ix
from fusewright.ir.choices import Choices
from fusewright.ir.direct_conv import DirectConv
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import tag_of
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import (
    Elementwise,
    InOrder,
    Map,
    Matmul,
    Node,
    PartialReduce,
    Permute,
    Reduce,
    Scatter,
    TemplateOp,
)
from fusewright.ir.scatter import SegmentReduce
from fusewright.ir.target import Target
from fusewright.schedule import Fusion
from fusewright.schedule.auto import Scheduled, autoschedule
from fusewright.schedule.fusion import op_name
from fusewright.templates.interface import Configured
from fusewright.templates.registry import configured

#: How many of the latest kernels that read the same array a node tries to fuse with horizontally.
_SIBLINGS = 3
_MOST_STAGES, _SMALL_SHARE = 24, 16
#: A group with more than a few members is slow to schedule again for each node that joins it.
_FEW_MEMBERS, _MOST_MEMBERS = 4, 64
_BETWEEN = "another kernel must run between them."


def schedule(fusion: Fusion, guards: Guards, target: Target, choices: Choices) -> Scheduled | Configured:
    if template := configured(fusion, guards, target, choices):
        return template
    if any(isinstance(node, PartialReduce) for node in fusion.computed):
        raise ScheduleError("that partial reduction only exists in a matmul's epilogue.")
    return autoschedule(fusion, guards, target, choices)


@dataclass(eq=False)
class Group:
    """The materialised nodes that one kernel computes."""

    members: list[Node]
    scheduled: Scheduled | Configured | None = None
    refusals: list[tuple[Node, str]] = field(default_factory=list)  # a node of another group, and why they stay apart


def fusion_of(storage: Storage, members: list[Node]) -> Fusion:
    """The fusion that computes these nodes. It is the same, names included, in whichever order they come."""
    members, inside = sorted(members, key=storage.positions.__getitem__), set(members)
    reads = {node: storage.buffers[node] for member in members for node in storage.reads[member] if node not in inside}
    stored = (member for member in members if member in storage.kept or not inside.issuperset(storage.readers[member]))
    return Fusion(reads, {member: storage.buffers[member] for member in stored}, storage.labels)


def _outline(fusion: Fusion) -> Hashable:
    """A key for the fusion without its constants, offsets and names, which seldom decide whether it has a schedule."""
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
        """With `trusts`, a large group merges without being scheduled, if a group of its outline had a schedule."""
        self._trusts, self._outlines = trusts, set[Hashable]()
        self.storage, self.guards, self.target, self.choices = storage, guards, target, choices
        self.group_of = {member: Group([member]) for member in storage.reads}
        siblings = defaultdict[object, Group](lambda: Group([]))
        for result in (member for member in storage.reads if isinstance(member, TemplateOp)):
            self.group_of[result] = siblings[result.call]
            self.group_of[result].members.append(result)
        positions, self._spans = storage.positions, Spans(storage.positions)
        for member, others in storage.after.items():
            self._spans.tie([member, *(other for other in others if positions[other] > positions[member])])
        for group in siblings.values():
            self._spans.tie(group.members)
        whole = {member for members in self._components() if self._merge_all(members) for member in members}
        self._merge_greedily([member for member in storage.reads if member not in whole])

    def _components(self) -> Iterable[list[Node]]:
        """The sets of nodes that depend on each other or read the same arrays. A shared scalar does not count."""
        tied = {member: [member] for member in self.storage.reads}
        for member, reads in self.storage.reads.items():
            sharing = (self.storage.readers[node][0] for node in reads if node.shape)
            for other in (*self.storage.after[member], *sharing):
                if tied[other] is not tied[member]:
                    small, large = sorted((tied[other], tied[member]), key=len)
                    large += small
                    tied |= dict.fromkeys(small, large)
        return {id(members): members for members in tied.values()}.values()

    def _merge_all(self, members: list[Node]) -> bool:
        """Tries a small component as one kernel, which usually succeeds. Returns whether it did."""
        if not 2 < len(members) <= _MOST_STAGES:
            return False
        try:
            scheduled = self._schedule(members)
        except ScheduleError:
            return False
        self.group_of |= dict.fromkeys(members, Group(members, scheduled))
        self._spans.tie(members)
        return True

    def _merge_greedily(self, members: Sequence[Node]) -> None:
        seen: dict[Hashable, list[Node]] = defaultdict(list)
        for member in members:
            reads = self.storage.reads[member]
            producers = [node for node in reversed(reads) if node in self.group_of]
            producers.sort(key=self._last_matmul, reverse=True)  # the latest matmul has the first claim
            # To share a small read, a kernel does not keep several matmuls' results waiting for it.
            waiting = self._bytes(node for node in producers if self._last_matmul(node) >= 0)
            shared = (node for node in reads if self._bytes([node]) * _SMALL_SHARE >= waiting)
            siblings = [other for node in shared for other in seen[self._array(node)][-_SIBLINGS:]]
            tried = set()
            for other in producers + siblings:
                pair = self.group_of[other], self.group_of[member]
                if pair[0] is not pair[1] and pair not in tried:
                    tried.add(pair)
                    self._try_merge(*pair)
            for node in (node for node in reads if node.shape):
                seen[self._array(node)].append(member)

    def _array(self, node: Node) -> Hashable:
        """One matmul's partial results count as one array, so that one kernel finishes their reductions."""
        return (self._last_matmul(node), node.shape) if isinstance(node, PartialReduce) else node

    def _bytes(self, nodes: Iterable[Node]) -> int:
        return sum(typical_bytes(node, self.guards) for node in nodes)

    def _last_matmul(self, member: Node) -> int:
        matmuls = (other for other in self.group_of[member].members if isinstance(other, Matmul | DirectConv))
        return max(map(self.storage.positions.__getitem__, matmuls), default=-1)

    def scheduled(self, group: Group) -> Scheduled | Configured:
        """The group's schedule. A lone node, a template's results and a trusted group get theirs only here."""
        if group.scheduled is None:
            group.scheduled = schedule(fusion_of(self.storage, group.members), self.guards, self.target, self.choices)
        return group.scheduled

    def before(self, group: Group) -> list[Group]:
        found = (self.group_of[other] for member in group.members for other in self.storage.after[member])
        return [other for other in dict.fromkeys(found) if other is not group]

    def refusals(self, group: Group) -> dict[Group, str]:
        """The reason for each merge with this group that failed.

        A merge that failed because a third kernel had to run in between is left out, if that kernel has since been
        fused into one of the two.
        """
        tried = ((self.group_of[node], reason) for node, reason in group.refusals)
        return {other: reason for other, reason in tried if reason != _BETWEEN or self._has_between(other, group)}

    def _has_between(self, first: Group, second: Group) -> bool:
        positions, start = self.storage.positions, self._spans.start(first.members + second.members)

        def before(group: Group) -> list[Group]:
            """No group before `start` depends on either of the two, so a deep graph is not walked each time."""
            return [other for other in self.before(group) if positions[other.members[0]] >= start]

        orders = (first, second), (second, first)
        return any(early in walk((x for x in before(late) if x is not early), before) for early, late in orders)

    def _is_for_epilogue(self, node: Node, tiled: Node, members: Sequence[Node]) -> bool:
        """Whether only a matmul's epilogue reads the node, which has as many elements and so is computed once."""
        if not isinstance(tiled, Matmul) or not isinstance(node, Elementwise) or node in self.storage.kept:
            return False
        start: list[Node] = [node]
        later = reached(start, lambda x: [y for y in self.storage.readers[x] if y in members])
        return ix.product(node.shape) == ix.product(tiled.shape) and not any(isinstance(x, Matmul) for x in later)

    def _schedule(self, members: list[Node]) -> Scheduled | Configured | None:
        """Schedules the nodes as one kernel, or raises ScheduleError with the reason. A trusted group gives None."""
        if reason := next(filter(None, map(self.storage.alone.get, members)), None):
            raise ScheduleError(reason)
        for tiled in (member for member in members if type(member) in (Matmul, DirectConv, SegmentReduce)):
            for first in (member for member in members if set(members).isdisjoint(self.storage.reads[member])):
                if not isinstance(first, type(tiled)) and not self._is_for_epilogue(first, tiled, members):
                    label = self.storage.labels.get(first, op_name(first))
                    raise ScheduleError(f"each tile of the {tiled.op} would recompute `{label}`.")
        laid_out = (node for node in members if isinstance(tag_of(node), InOrder) and node in self.storage.stored)
        if any(reader in members for member in laid_out for reader in self.storage.readers[member]):
            raise ScheduleError("an operand is first copied to a layout that can be loaded as whole vectors.")
        fusion = fusion_of(self.storage, members)
        stages = len(fusion.writes) + sum(isinstance(node, Reduce) for node in fusion.computed)
        size = len(fusion.reads) + sum(map(bulk, fusion.computed))
        for what, count, most in (
            ("nodes", size, MOST_NODES),
            ("intermediate tensors", len(members), _MOST_MEMBERS),
            ("operands", len(fusion.reads), MOST_OPERANDS),
            ("results and reductions", stages, _MOST_STAGES),
        ):
            if count > most:
                raise ScheduleError(f"one kernel would be too large, with {count} {what}; the limit is {most}.")
        require_bounded_growth(fusion, self.storage.reads)
        outline = _outline(fusion) if self._trusts and len(members) > _FEW_MEMBERS else None
        if outline and outline in self._outlines:
            return None
        scheduled = schedule(fusion, self.guards, self.target, self.choices)
        self._outlines.add(outline)
        return scheduled

    def _try_merge(self, first: Group, second: Group) -> None:
        try:
            if self._has_between(first, second):
                raise ScheduleError(_BETWEEN)
            scheduled = self._schedule(first.members + second.members)
        except ScheduleError as refusal:
            first.refusals.append((second.members[0], str(refusal)))
            second.refusals.append((first.members[0], str(refusal)))
            return
        merged = Group(first.members + second.members, scheduled, first.refusals + second.refusals)
        self.group_of |= dict.fromkeys(merged.members, merged)
        self._spans.tie(merged.members)

    def _urgency(self, group: Group, done: Container[Group]) -> int:
        """0 if the group frees as much memory as it allocates, 2 if no later kernel reads its results, and else 1."""
        storage, fusion = self.storage, fusion_of(self.storage, group.members)

        def is_last(node: Node) -> bool:
            readers = map(self.group_of.__getitem__, storage.readers[node])
            return all(reader is group or reader in done for reader in readers)

        temporaries = (node for node in fusion.reads if node in self.group_of and node not in storage.kept)
        freed = self._bytes(filter(is_last, temporaries))
        taken = self._bytes(node for node in fusion.writes if not isinstance(node, Scatter))
        return 0 if freed >= max(taken, 1) else 2 if all(map(is_last, group.members)) else 1

    def groups(self) -> list[Group]:
        """The groups, in a running order that keeps few temporaries alive."""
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
    """Partitions the graph. If a trusted group turns out to have no schedule, it starts again and trusts none."""
    partition = Partition(storage, guards, target, choices, trusts=True)
    try:
        for group in dict.fromkeys(partition.group_of.values()):
            if len(group.members) > _FEW_MEMBERS:
                partition.scheduled(group)
    except ScheduleError:
        return Partition(storage, guards, target, choices, trusts=False)
    return partition
