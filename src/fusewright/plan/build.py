"""The planner's steps, in order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fusewright.autoschedule import autoschedule
from fusewright.codegen import generate
from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import VIEWS, Graph, Node, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.lower import lower
from fusewright.plan.byhand import Scheduler, verify_by_hand, whole
from fusewright.plan.partition import Group, Partition, fusion_of
from fusewright.plan.plan import Kernel, Plan
from fusewright.plan.prepare import resolve_extents, split_reductions
from fusewright.plan.storage import Storage, assign_storage
from fusewright.runtime.executable import Executable, Launch, Signature
from fusewright.schedule import Fusion, Schedule, Verified


class _Piece(NamedTuple):
    """A fusion with its schedule. Only one written by hand may have several kernels."""

    schedule: Schedule
    kernels: Sequence[Verified]
    pattern: str
    boundaries: tuple[str, ...] = ()
    number: int | None = None  # among the pieces of the automatic partition


def _traffic(fusion: Fusion, guards: Guards) -> int:
    """Each element that the kernel touches, read once or written once."""

    def size(node: Node) -> int:
        return guards.value(ix.product(node.shape))

    touched = dict.fromkeys(fusion.nodes, 0)
    for node in reversed(fusion.nodes):
        touched[node] = size(node) if node in fusion.writes else min(touched[node], size(node))
        if node in fusion.reads:
            continue
        if node.op == "scatter":  # it leaves the rest of its destination alone
            touched[node] = size(node.args[1])
        for arg in node.args[1:] if node.op == "scatter" else node.args:
            touched[arg] += size(arg) if node.op == "reduce" else touched[node]
    return sum(touched[node] * node.dtype.itemsize for node in (*fusion.reads, *fusion.writes))


def _boundaries(group: Group, partition: Partition, earlier: Sequence[Group]) -> tuple[str, ...]:
    reasons = {partition.group_of[root]: reason for root, reason in group.apart.items()}
    reasons = dict.fromkeys(partition.before(group), "it must have finished first.") | reasons
    found = tuple(
        f"apart from kernel {earlier.index(other)}: {why}" for other, why in reasons.items() if other in earlier
    )
    return found or (("apart from the earlier kernels: they share no data.",) if earlier else ())


def _by_hand(fusion: Fusion, guards: Guards, target: Target, scheduler: Scheduler) -> _Piece:
    draft = Schedule(fusion, guards.fork())
    scheduler(draft)
    return _Piece(*verify_by_hand(draft, target), "hand-written")


def _partitioned(storage: Storage, guards: Guards, target: Target, schedulers: Mapping[int, Scheduler]) -> list[_Piece]:
    partition = Partition(storage, guards, target)
    groups, pieces = partition.groups(), []
    if groups and (missing := schedulers.keys() - range(len(groups))):
        raise ScheduleError(
            f"there is a schedule for kernel {min(missing)}, but the automatic plan for this call has {len(groups)}, "
            "counted from 0. Print that plan to see them."
        )
    for number, group in enumerate(groups):
        fusion = fusion_of(storage, group.roots)
        if number in schedulers:
            piece = _by_hand(fusion, guards, target, schedulers[number])
        else:
            schedule, verified, pattern = group.scheduled or autoschedule(fusion, guards, target)
            piece = _Piece(schedule, [verified], pattern)
        boundaries = _boundaries(group, partition, groups[:number])
        pieces.append(piece._replace(boundaries=boundaries, number=number if len(groups) > 1 else None))
    return pieces


def _kernels(piece: _Piece) -> Iterator[tuple[Kernel, Launch]]:
    schedule, boundaries = piece.schedule, piece.boundaries
    fusion, guards, is_alone = schedule.fusion, schedule.guards, len(piece.kernels) == 1
    for verified in piece.kernels:
        stages = list(verified.memories)
        nodes = fusion.nodes if is_alone else [n for stage in stages for n in (*schedule.inlined(stage), stage.node)]
        inner = [node for node in nodes if node not in fusion.reads and node.args and node.op not in VIEWS]
        ops = tuple(dict.fromkeys(fusion.labels[node] for node in inner if node in fusion.labels)) or ("copy",)
        code = generate(lower(verified), "_".join(["fused", *ops[:4]]))
        work = max((ix.product(stage.axes.values()) for stage in stages), key=guards.value)
        every_byte = (guards.value(buffer.size) * buffer.dtype.itemsize for buffer in code.buffers)
        moved = _traffic(fusion, guards) if is_alone else sum(every_byte)
        yield (
            Kernel(code.name, code.source, ops, moved, piece.pattern, boundaries, code, schedule, piece.number),
            Launch(code, work),
        )
        boundaries = ("apart from the kernel before: it runs over other blocks, or needs what they make.",)


def build_plan(
    graph: Graph,
    guards: Guards,
    target: Target,
    signature: Signature,
    row_major: bool = False,
    by_hand: Scheduler | Mapping[int, Scheduler] | None = None,
) -> Plan:
    """`guards` gains what the plan assumes. With `row_major`, every output is laid out so.

    `by_hand` schedules the whole graph, or those kernels of the automatic plan that it names.
    """
    graph = resolve_extents(graph, guards)
    # The CPU raises, so there nothing of the caller's is written until the checks have passed.
    checks_first = bool(graph.writes) and not target.is_gpu
    if not callable(by_hand):
        storage = assign_storage(split_reductions(graph, guards, target), guards, row_major, checks_first)
        pieces = _partitioned(storage, guards, target, by_hand or {})
    else:
        checks = tuple(node for node in toposort(graph.results) if node.op == "check" and checks_first)
        early = split_reductions(Graph(graph.inputs, checks, labels=graph.labels), guards, target)
        pieces = _partitioned(assign_storage(early, guards, prefix="check"), guards, target, {})
        storage, fusion = whole(graph, guards, row_major)
        pieces += [_by_hand(fusion, guards, target, by_hand)] if fusion.writes else []
    built = [kernel for piece in pieces for kernel in _kernels(piece)]
    for piece in pieces:
        guards.adopt(piece.schedule.guards)
    launches = tuple(launch for _, launch in built)
    used = dict.fromkeys(buffer for launch in launches for buffer in launch.code.buffers)
    temporaries = tuple(buffer for buffer in used if buffer not in (*graph.inputs, *storage.outputs))
    executable = Executable(guards, signature, graph.inputs, storage.outputs, temporaries, launches)
    return Plan(tuple(kernel for kernel, _ in built), graph, target, executable)
