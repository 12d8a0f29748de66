"""The planner's steps, in order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusewright.fusion.by_hand import Scheduler, require_no_template, verify_by_hand, whole
from fusewright.fusion.partition import Group, Partition, fusion_of, partitioned
from fusewright.fusion.storage import Storage, assign_storage
from fusewright.ir.attention import Attention
from fusewright.ir.choices import Choices
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import Graph, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Check, PartialReduce
from fusewright.ir.target import Target
from fusewright.ir.verify import is_enabled, verify
from fusewright.passes.prepare import COMMON_PASSES, PASSES, run_passes
from fusewright.passes.rewriting import Context, resolve_extents
from fusewright.passes.scans import write_out_short_scans
from fusewright.plan.early_starts import with_early_starts
from fusewright.plan.kernels import Built, Piece, alone, build_kernels
from fusewright.plan.plan import Plan
from fusewright.runtime.executable import Executable, Signature
from fusewright.runtime.host_program import launch_steps
from fusewright.schedule import Fusion, Schedule
from fusewright.templates.interface import Configured


def _boundaries(group: Group, partition: Partition, earlier: Mapping[Group, int]) -> tuple[str, ...]:
    """Why the group's kernel was not fused into each earlier one that it depends on or tried to merge with."""
    reasons = dict.fromkeys(partition.before(group), "that kernel must finish before this one starts.")
    reasons |= partition.refusals(group)
    found = [f"not fused into kernel {earlier[other]}: {why}" for other, why in reasons.items() if other in earlier]
    return tuple(found) if found or not earlier else ("not fused into an earlier kernel: they share no data.",)


def _by_hand(fusion: Fusion, guards: Guards, target: Target, scheduler: Scheduler) -> Piece:
    require_no_template(fusion)
    draft = Schedule(fusion, guards.fork())
    scheduler(draft)
    return Piece(*verify_by_hand(draft, target), "hand-written")


def _explained(launches: Sequence[Built], groups: Mapping[Piece, Group], partition: Partition) -> list[Built]:
    earlier: dict[Group, int] = {}
    found = []
    for position, built in enumerate(launches):
        why = built.kernel._boundaries or _boundaries(groups[built.pieces[0]], partition, earlier)
        found.append(built.with_kernel(_boundaries=why))
        earlier |= {groups[piece]: position for piece in built.pieces}
    return found


def _pieces(partition: Partition) -> dict[Piece, Group]:
    """Each group's piece of work, in running order."""
    pieces: dict[Piece, Group] = {}
    depths: dict[Group, int] = {}
    floor = deepest = 0  # horizontal fusion moves nothing across a matmul, since its temporaries may be large
    for group in partition.groups():
        depths[group] = max([floor, *(depths[other] + 1 for other in partition.before(group))])
        deepest = max(deepest, depths[group])
        found = partition.scheduled(group)
        if isinstance(found, Configured):
            depths[group], floor = deepest, deepest + 1
            stages = Schedule(fusion_of(partition.storage, group.members), found.problem.guards)
            pieces[Piece(stages, (), found.pattern, deepest, found)] = group
        else:
            pieces[Piece(*found, depths[group])] = group
    return pieces


def _partitioned(
    storage: Storage, guards: Guards, target: Target, choices: Choices, schedulers: Mapping[int, Scheduler]
) -> list[Built]:
    """The automatic plan's launches, with `schedulers` in place of the automatic schedules at their positions."""
    partition = partitioned(storage, guards, target, choices)
    groups = _pieces(partition)
    launches = build_kernels(list(groups))
    if launches and (missing := schedulers.keys() - range(len(launches))):
        raise ScheduleError(
            f"there is a schedule for kernel {min(missing)}, but the automatic plan for this call has "
            f"{len(launches)}, counted from 0. Print that plan to see them."
        )
    numbers = {built.pieces[0]: number for number, built in reversed(list(enumerate(launches)))}
    chosen = {launches[number].pieces[0]: scheduler for number, scheduler in schedulers.items() if launches}
    final: list[Built] = []
    for position, built in enumerate(launches):
        first, *others = built.pieces
        parts = [built]
        if first in chosen:  # it replaces each kernel of a fusion, but only the first of a horizontal fusion
            piece = _by_hand(first.schedule.fusion, guards, target, chosen[first])
            groups[piece] = groups[first]
            parts = [*alone(piece), *build_kernels(others)] if position == numbers[first] else []
        final += (part.with_kernel(_number=numbers[first]) for part in parts)
    return _explained(final, groups, partition)


def _automatic(
    graph: Graph, context: Context, checks_first: bool, schedulers: Mapping[int, Scheduler]
) -> tuple[Storage, list[Built]]:
    """Runs the passes, and partitions the result. If a pass's speculation fails, it starts again without any."""
    guards, target, choices, is_speculative = context
    prepared = run_passes(PASSES, graph, context)
    storage = assign_storage(prepared, guards, checks_first)
    try:
        built = _partitioned(storage, guards, target, choices, schedulers)
    except ScheduleError:
        if not is_speculative or not any(isinstance(node, PartialReduce | Attention) for node in storage.reads):
            raise
        return _automatic(graph, context._replace(is_speculative=False), checks_first, schedulers)
    if prepared.results == graph.results and len({piece for one in built for piece in one.pieces}) == 1:
        # Its printed schedule is one for the whole function, and needs no kernel's number.
        built = [one.with_kernel(_number=None) for one in built]
    return storage, built


def build_plan(
    graph: Graph,
    guards: Guards,
    target: Target,
    signature: Signature,
    row_major: bool = False,
    by_hand: Scheduler | Mapping[int, Scheduler] | None = None,
    choices: Choices = Choices(),  # noqa: B008
) -> Plan:
    """Plans the graph's kernels and launches. `guards` gains what the plan assumes.

    With `row_major`, every output is row-major. `by_hand` schedules the whole graph, or those kernels of the automatic
    plan that it names.
    """
    context = Context(guards, target, choices)
    given = resolve_extents(graph, guards)
    if is_enabled():
        verify(given, guards, after="tracing")
    graph = run_passes(COMMON_PASSES, given, context)
    if row_major:
        graph = replace(graph, orders={i: range(len(node.shape)) for i, node in enumerate(graph.outputs)})
    # A failed check raises an exception on the CPU, so there the caller's arrays are written only after the checks.
    checks_first = bool(graph.writes) and not target.is_gpu
    if not callable(by_hand):
        storage, built = _automatic(graph, context, checks_first, by_hand or {})
    else:
        graph = write_out_short_scans(graph, context)
        storage, fusion = whole(graph, guards)
        require_no_template(fusion)
        checks = tuple(node for node in toposort(graph.results) if isinstance(node, Check) and checks_first)
        early = Graph(graph.inputs, checks, labels=graph.labels)
        built = _partitioned(assign_storage(early, guards, prefix="check"), guards, target, choices, {})
        built += alone(_by_hand(fusion, guards, target, by_hand)) if fusion.writes else ()
    for piece in dict.fromkeys(piece for one in built for piece in one.pieces):
        guards.adopt(piece.schedule.guards)
    launches, early_inputs = with_early_starts([one.launch for one in built], graph.inputs)
    used = dict.fromkeys(buffer for launch in launches for buffer in launch.code.buffers)
    given_names = {buffer.name for buffer in (*graph.inputs, *storage.outputs)}
    temporaries = tuple(buffer for buffer in used if buffer.name not in given_names)
    steps = tuple(launch_steps(graph.inputs, storage.outputs, temporaries, launches))
    executable = Executable(guards, signature, graph.inputs, storage.outputs, temporaries, steps, early_inputs)
    return Plan(tuple(one.kernel for one in built), given, target, executable)
