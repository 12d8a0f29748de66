"""Assigns each of our nodes to a segment of the graph, and groups each segment's nodes into regions.

PyTorch's nodes keep their order, so collectives, random numbers and effects do too. So do our matmuls, convolutions and
attentions, which are all called matmuls here. A segment ends at each of PyTorch's nodes, and before a matmul, so that
repeated layers give the same regions.

An epilogue that reduces memory traffic runs in its matmul's segment. Any other node runs in the last segment that it
can, so that it fuses with its users. A node that only the outputs need runs as early as it can, which frees its inputs.

GEMVs compute their left operand, norm included. So their segments begin where a residual branches off, and a decoder
layer has two: its attention with the projections around it, and its MLP. A residual that follows a norm is computed
with the GEMV after it.
"""

import collections
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import fx

from fusewright.fusion.ordering import reached, walk
from fusewright.torch import custom_ops
from fusewright.torch.aliasing import alias_users, mutates
from fusewright.torch.fx_utils import packet
from fusewright.torch.metadata import TensorMetadata, device_of, stored_bytes
from fusewright.torch.partition import decode
from fusewright.torch.partition.matmul_ops import loads_directly, operands, stored_operands, uses_template
from fusewright.torch.partition.operator_support import RUNTIME_ASSERTIONS, OperatorSupport, Role

_OURS = (Role.KERNEL, Role.WRITE)
#: Up to this many matmuls share a segment, if the planner may fuse or copy their operands.
_MOST_MATMULS = 4
#: And up to this many, if they are GEMVs.
_MOST_GEMVS = 8
#: About as many groups as horizontal fusion can put into one launch.
_MOST_MERGED_GROUPS = 48
#: A sum may move to an earlier segment if its operand is at least this many times larger.
_SHRINKAGE = 8

_Dependencies: TypeAlias = dict[fx.Node, list[fx.Node]]
_Segments: TypeAlias = dict[fx.Node, int]


def _sources_of(nodes: Sequence[fx.Node], support: OperatorSupport) -> set[fx.Node]:
    """The nodes, with each view or allocation replaced by its inputs."""
    found = reached(nodes, lambda node: node.all_input_nodes if support.roles[node] is Role.INLINE else ())
    return {node for node in found if support.roles[node] is not Role.INLINE}


def _dependencies(nodes: Sequence[fx.Node], support: OperatorSupport) -> _Dependencies:
    """The nodes that each node must follow: its inputs and, for a write, every reader of what it overwrites."""
    needs = {node: list(node.all_input_nodes) for node in nodes}
    for node in nodes:
        if support.roles[node] is Role.WRITE:
            needs[node] += (user for user in alias_users(node.args[0]) if user < node)
    return needs


class _Boundaries:
    """Where the segments end. A fallback runs at the end of its segment."""

    def __init__(self, nodes: Sequence[fx.Node], support: OperatorSupport) -> None:
        self.fixed: _Segments = {}  # the segment of each matmul and fallback
        self.deadlines: _Segments = {}  # the last segment that may compute each of the matmuls' operands
        self.prologues: set[fx.Node] = set()  # what the first GEMV of a segment should compute itself
        self.of_gemvs: set[int] = set()  # the segments that begin with a GEMV
        self.last = 0
        self._support, self._matmuls = support, list[fx.Node]()
        for node in nodes:
            if support.roles[node] is Role.FALLBACK:
                self.fixed[node] = self.last
                self._end_segment(())
            elif support.roles[node] is Role.KERNEL and uses_template(node):
                if not self._shares_left(node):
                    (self._before_gemv if decode.runs_as_gemv(node, support) else self._before)(node)
                self.fixed[node] = self.last
                self._matmuls.append(node)

    def _end_segment(self, computed: Iterable[fx.Node]) -> None:
        for node in computed:
            self.deadlines.setdefault(node, self.last)
        self.last, self._matmuls = self.last + 1, []

    def _shares_left(self, matmul: fx.Node) -> bool:
        """GEMVs share a kernel even with others between them, as the branches of a parallel block have."""
        earlier = self._matmuls if self.last in self.of_gemvs else self._matmuls[-1:]
        own, *others = (self._support.fusibility.base_of(operands(x)[0]) for x in (matmul, *earlier))
        return own in others

    @property
    def _has_room(self) -> bool:
        return self.last in self.of_gemvs and len(self._matmuls) < _MOST_GEMVS

    def _before(self, matmul: fx.Node) -> None:
        if matmul.target in custom_ops.ATTENTIONS and self._has_room:
            return
        if len(self._matmuls) >= _MOST_MATMULS or loads_directly(matmul, self._support.metadata):
            self._end_segment(_sources_of(stored_operands(matmul, self._support.metadata), self._support))

    def _shared_inputs(self, gemv: fx.Node, prologue: set[fx.Node]) -> list[fx.Node]:
        """The values that both a GEMV's prologue and other nodes read, such as a residual."""
        support = self._support
        read = [*operands(gemv)[:1], *(x for node in prologue for x in node.all_input_nodes)]
        computed = (x for x in _sources_of(read, support) - prologue if support.roles[x] is Role.KERNEL)
        return [x for x in computed if not uses_template(x) and not has_no_tensor_inputs(x, support)]

    def _before_gemv(self, matmul: fx.Node) -> None:
        prologue = decode.prologue_of(matmul, self._support)
        shared = self._shared_inputs(matmul, prologue)
        if shared or not self._has_room:
            unplaced = (x for x in shared if x not in self.deadlines and x not in self.prologues)
            prologue = prologue.union(*(decode.post_norm_of(x, self._support) for x in unplaced))
            self._end_segment(self._shared_inputs(matmul, prologue))
            self.prologues |= prologue
            self.of_gemvs.add(self.last)


def _earliest(
    nodes: Sequence[fx.Node], needs: _Dependencies, support: OperatorSupport, given: Mapping[fx.Node, float]
) -> dict[fx.Node, float]:
    """The first segment in which each result is available.

    Nothing moves across an in-place op that PyTorch runs, or ahead of a runtime assertion.
    """
    ready: dict[fx.Node, float] = {}
    floor = 0.0
    for node in nodes:
        if support.roles[node] is Role.FALLBACK:
            ready[node] = given[node] + 1
            floor = ready[node] if mutates(node) or packet(node) in RUNTIME_ASSERTIONS else floor
        else:
            ready[node] = given[node] if node in given else max([floor, *(ready[need] for need in needs[node])])
    return ready


def _updates_in_place(node: fx.Node) -> bool:
    """Whether the node makes a view's new value from its old one. It then runs with the write, and needs no buffer."""
    return any(user.target is custom_ops.WRITE and user.args[1:] == (*node.args[:1], node) for user in node.users)


def _size(node: fx.Node, support: OperatorSupport) -> int:
    return stored_bytes(support.metadata(node))


def _epilogues(
    nodes: Sequence[fx.Node], needs: _Dependencies, support: OperatorSupport, boundaries: _Boundaries
) -> dict[fx.Node, float]:
    """The nodes that run in a matmul's segment, because fewer bytes then pass through memory."""
    fixed = boundaries.fixed
    ready = _earliest(nodes, needs, support, fixed)
    near = {node: set[fx.Node]() for node in fixed if support.roles[node] is Role.KERNEL}  # each with its sources
    normed = set[fx.Node]()  # a norm's sum in a GEMV's prologue, and what follows it: no epilogue can compute these
    for node in nodes:
        if node not in fixed and support.roles[node] is Role.KERNEL and not _updates_in_place(node):
            sources = _sources_of(needs[node], support)
            in_segment = {source for source in sources if ready[source] == ready[node]}
            if node in boundaries.prologues and (decode.has_sum(node, support) or in_segment & normed):
                normed.add(node)
            elif in_segment & near.keys():
                near[node] = sources

    size = functools.partial(_size, support=support)

    def bytes_written(node: fx.Node) -> int:
        """The bytes that must be stored only because a reader of the node runs in a later segment."""
        is_free = node not in near or any(user in fixed or user.op == "output" for user in alias_users(node))
        return 0 if is_free else size(node)

    def gains(node: fx.Node) -> bool:
        if node in boundaries.prologues:
            # The next GEMV computes it, unless it joins two activations, as a residual's addition does.
            return sum(source in near and size(source) == size(node) for source in near[node]) > 1
        read = sum(map(size, near[node]))
        return size(node) <= 2 * read and 2 * bytes_written(node) < read + sum(map(bytes_written, near[node]))

    return {node: ready[node] for node in near if node not in fixed and gains(node)}


def _early_reductions(support: OperatorSupport, latest: Mapping[fx.Node, float], fixed: _Segments) -> set[fx.Node]:
    """The sums that run as early as they can, because a large operand would otherwise be stored only for them.

    Each comes with the nodes that nothing else reads. The gradient of an expert's routing weights is such a sum.
    """

    def is_movable(node: fx.Node) -> bool:
        return support.roles[node] in (Role.KERNEL, Role.INLINE) and node not in fixed

    def is_kept_for(source: fx.Node, members: Sequence[fx.Node]) -> bool:
        others = {latest.get(user, math.inf) for user in source.users if user not in members}
        is_large = _size(source, support) >= _SHRINKAGE * _size(members[0], support)
        return is_large and others == {latest[source]} and latest[source] < latest[members[0]]

    found: set[fx.Node] = set()
    for node in (node for node in latest if packet(node) is torch.ops.aten.sum and is_movable(node)):
        members = list(walk([node], lambda x: [y for y in x.all_input_nodes if is_movable(y) and len(y.users) == 1]))
        sources = {x for member in members for x in member.all_input_nodes if x not in members and is_movable(x)}
        if any(support.roles[source] is Role.KERNEL and is_kept_for(source, members) for source in sources):
            found.update(members)
    return found


def _shared_by_layers(
    nodes: Sequence[fx.Node],
    needs: _Dependencies,
    support: OperatorSupport,
    boundaries: _Boundaries,
    latest: Mapping[fx.Node, float],
) -> dict[fx.Node, float]:
    """The values, such as a mask, that run as early as they can, since several segments of GEMVs read them.

    The first layer then has the same regions as the others.
    """
    ready = _earliest(nodes, needs, support, boundaries.fixed)
    movable = (x for x in nodes if support.roles[x] is Role.KERNEL and ready[x] < latest[x])
    return {
        node: ready[node]
        for node in movable
        if latest[node] in boundaries.of_gemvs
        and node not in boundaries.prologues
        and not has_no_tensor_inputs(node, support)
        and any(latest[node] < latest.get(user, math.inf) < math.inf for user in alias_users(node))
    }


def _follow_users(nodes: Sequence[fx.Node], needs: _Dependencies, latest: dict[fx.Node, float]) -> None:
    for node in reversed(nodes):
        for need in needs[node]:
            latest[need] = min(latest[need], latest[node])


def _assign_segments(nodes: Sequence[fx.Node], needs: _Dependencies, support: OperatorSupport) -> _Segments:
    """The segment of each of our nodes, and of each fallback."""
    roles, boundaries = support.roles, _Boundaries(nodes, support)
    fixed, epilogues = boundaries.fixed, _epilogues(nodes, needs, support, boundaries)
    latest = {**dict.fromkeys(nodes, math.inf), **boundaries.deadlines, **epilogues, **fixed}
    _follow_users(nodes, needs, latest)
    latest |= _shared_by_layers(nodes, needs, support, boundaries, latest)
    _follow_users(nodes, needs, latest)
    early = _early_reductions(support, latest, fixed) - boundaries.prologues
    latest |= dict.fromkeys(early, math.inf)
    awaited = {node: segment for node, segment in latest.items() if roles[node] in _OURS and segment < math.inf}
    ready = _earliest(nodes, needs, support, {**awaited, **fixed})
    ready |= dict.fromkeys(decode.counter_updates(nodes, support), boundaries.last + 1)  # so that they share a launch
    ceiling = math.inf
    for node in reversed(nodes):
        if roles[node] in _OURS:
            latest[node] = min(ready[node] if latest[node] == math.inf or node in early else latest[node], ceiling)
        elif roles[node] is Role.FALLBACK and mutates(node):
            ceiling = fixed[node]
        for need in needs[node]:
            latest[need] = min(latest[need], latest[node])
    wholes = {node: node.args[0] if node.target is operator.getitem else node for node in nodes if roles[node] in _OURS}
    fallbacks = {node: segment for node, segment in fixed.items() if roles[node] is Role.FALLBACK}
    return {node: int(latest[whole]) for node, whole in wholes.items()} | fallbacks


def has_no_tensor_inputs(node: fx.Node, support: OperatorSupport) -> bool:
    """Whether the node depends only on numbers, as `arange` does, so that each kernel can recompute it."""
    operands = map(support.metadata, node.all_input_nodes)
    return support.roles[node] is Role.KERNEL and not any(isinstance(x, TensorMetadata | list) for x in operands)


def _merge_alike(groups: Iterable[list[fx.Node]], support: OperatorSupport, has_gemvs: bool) -> list[list[fx.Node]]:
    """On a GPU, merges groups that have the same ops, such as an optimizer's, so that they can fuse horizontally.

    Beside GEMVs, all small groups merge on any device, since a call takes longer than their work.
    """
    alike: dict[object, list[list[fx.Node]]] = collections.defaultdict(list)
    for group in groups:
        device = support.device(group[0])
        if has_gemvs and decode.is_small(group, support):
            alike[device].append(group)
        else:
            alike[(device, *(node.target for node in group)) if device_of(device).target.is_gpu else group[0]].append(
                group
            )
    return [
        sorted(node for group in found[start : start + _MOST_MERGED_GROUPS] for node in group)
        for found in alike.values()
        for start in range(0, len(found), _MOST_MERGED_GROUPS)
    ]


def group_nodes(graph: fx.Graph, support: OperatorSupport) -> list[fx.Node | list[fx.Node]]:
    """PyTorch's nodes and groups of ours, in running order. A group's nodes feed each other, or read one tensor."""
    nodes = [node for node in graph.nodes if node.op != "output"]
    needs = _dependencies(nodes, support)
    segments = _assign_segments(nodes, needs, support)
    has_gemvs = any(decode.runs_as_gemv(node, support) for node in nodes)
    fallbacks = {segments.pop(node): node for node in nodes if support.roles[node] is Role.FALLBACK}
    parents: dict[object, object] = {}

    def root(item: object) -> object:
        while parents.setdefault(item, item) != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for node, segment in segments.items():
        for source in _sources_of(needs[node], support):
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
    steps: list[fx.Node | list[fx.Node]] = []
    for segment in sorted({*groups, *fallbacks}):
        # CPU groups go first: a GPU kernel may take a scalar that a CPU kernel computed, but never the reverse.
        merged = _merge_alike(groups[segment].values(), support, has_gemvs)
        steps += sorted(merged, key=lambda group: support.device(group[0]).type != "cpu")
        steps += [fallbacks[segment]] if segment in fallbacks else []
    return steps
