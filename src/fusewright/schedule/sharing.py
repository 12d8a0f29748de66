"""Loops that stages share: compute_at, compute_with, propagate, and stores that take their producer's loops."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusewright.ir.errors import ScheduleError
from fusewright.ir.nodes import Node
from fusewright.schedule.axes import copy_loops, matches, separable
from fusewright.schedule.nest import FOREIGN, Nest
from fusewright.schedule.stage import Stage


def shared_depths(stage: Stage) -> dict[Stage, int]:
    """The stage and all that are computed in its loops, each with the number of those loops that it shares."""
    found = {stage: len(stage.nest.loops)}
    for inner in stage.attached:
        found |= {other: min(depth, inner.depth) for other, depth in shared_depths(inner).items()}
    return found


def require_unaligned(*stages: Stage) -> None:
    for stage in (stage for stage in stages if stage.is_aligned):
        raise ScheduleError(
            f"the {stage} is aligned, so its loops cannot be divided or copied. Give each stage its loops, then align."
        )


def _reduced(stage: Stage) -> set[str]:
    return stage.axes.keys() - set(stage.result_axes)


def _take_loops(stage: Stage, model: Nest, same: Mapping[str, str], shared: int = 0, foreign: str = "") -> None:
    stage.nest = copy_loops(stage.nest, Nest.over(stage.axes, _reduced(stage)), model, same, shared, foreign)
    stage.is_scheduled = True


def _same_axes(model: Stage, found: Mapping[int, int], names: Sequence[str]) -> dict[str, str]:
    """Maps the model's axes to the `names` of a matched node's. After rfactor, only the result's axes match."""
    return {f"a{origin}": names[axis] for axis, origin in found.items() if f"a{origin}" in model.walked}


def _read_axes(stage: Stage, consumer: Stage) -> dict[str, str]:
    """Maps the consumer's axes that index the stage to the stage's own."""
    if consumer.partial:
        return {axis: axis for axis in consumer.walked}
    found = matches(consumer.source, consumer.schedule.inlined(consumer), upwards=False).get(stage.node, {})
    return _same_axes(consumer, found, stage.result_axes)


def _attach(stage: Stage, consumer: Stage, depth: int) -> None:
    require_unaligned(stage, consumer)
    model, same = consumer.walk, _read_axes(stage, consumer)
    for position, loop in enumerate(model.loops[:depth]):
        if stage.role == "reduce" and loop.kind != "broadcast" and not same.keys() >= (model.axes_of(loop) or {""}):
            way_out = f"Compute it at loop {position - 1} or further out" if position else "Leave it where it is"
            raise ScheduleError(
                f"cannot compute_at past a reduction: every iteration of loop {position} of the {consumer} needs "
                f"the same finished result of the {stage}. {way_out}."
            )
    # An attached stage keeps its place among the reduction loops, since those do not change.
    loops_inside = {inner: len(stage.nest.loops) - inner.depth for inner in stage.attached}
    for inner in loops_inside:
        if inner.is_sibling:
            raise ScheduleError(
                f"the {stage} cannot take the loops of the {consumer} while it shares its own with the {inner}. "
                "Call compute_at before compute_with."
            )
        if any(loop.kind != "reduction" for loop in stage.nest.loops[inner.depth :]):
            raise ScheduleError(
                f"the {stage} cannot take the loops of the {consumer} while the {inner} is computed at one of its own. "
                "Call compute_at from the outputs back to the inputs."
            )
    _take_loops(stage, model, same, depth, f"{consumer.name}{FOREIGN}")
    stage.consumer, stage.depth = consumer, depth
    stage.is_sibling = False
    for inner, count in loops_inside.items():
        _attach(inner, stage, max(0, len(stage.nest.loops) - count))
    if stage.partial and stage.partial not in loops_inside:
        _attach(stage.partial, stage, depth)


def compute_at(stage: Stage, consumer: Stage, depth: int) -> None:
    """The stages between the two move as well, since they read the one and are read by the other."""
    schedule = stage.schedule
    schedule.keep(consumer)
    producers = schedule.producers()
    above, below = {stage}, {consumer}
    for other in producers:
        if above.intersection(producers[other]):
            above.add(other)
    for other in reversed(producers):
        if other in below:
            below.update(producers[other])
    if stage is consumer or stage not in below:
        way_out = "Call cache() for a stage that keeps its value" if stage.role == "store" else "Name a consumer"
        raise ScheduleError(f"cannot compute the {stage} at the {consumer}, which does not read it. {way_out}.")
    placed = [consumer]
    for other in reversed(producers):
        if other in above and other in below and other is not consumer:
            if other is stage or shared_depths(consumer).get(other, 0) < depth:
                _attach(other, next(reader for reader in placed if other in producers[reader]), depth)
            placed.append(other)


def compute_with(stage: Stage, consumer: Stage, depth: int) -> None:
    refusal, resolve = f"cannot compute the {stage} with the {consumer}", stage.schedule.guards.resolve
    if stage.consumer or consumer in shared_depths(stage):
        raise ScheduleError(f"{refusal}: it shares those loops already. Name two stages with loops of their own.")
    for position, theirs in enumerate(consumer.nest.loops[:depth]):
        mine = stage.nest.loops[position : position + 1]
        outlines = [(resolve(loop.extent), loop.binding, loop.kind == "broadcast") for loop in (theirs, *mine)]
        if outlines[:1] != outlines[1:]:
            raise ScheduleError(
                f"{refusal}: loop {position} is {mine[0] if mine else 'missing'} in the one and {theirs} in the "
                "other. Split and bind both alike first."
            )
    stage.schedule.keep(consumer)
    stage.consumer, stage.depth = consumer, depth
    stage.is_sibling = stage.is_scheduled = consumer.is_scheduled = True


def _copy_nest(model: Stage, stage: Stage, found: Mapping[Node, Mapping[int, int]]) -> None:
    require_unaligned(model, stage)
    if stage in model.chain or model in stage.chain:
        nest, same = model.nest, {axis: axis for axis in model.axes}
    else:
        names = [f"a{axis}" for axis in range(len(stage.source.shape))]
        nest, same = model.walk, _same_axes(model, found.get(stage.source, {}), names)
    if same := separable(nest, {axis: own for axis, own in same.items() if own in stage.axes}, _reduced(stage)):
        _take_loops(stage, nest, same)


def propagate(model: Stage, stages: Sequence[Stage] | None) -> None:
    """Copies the model's loops to the stages, by default to every stage that shares no loops."""
    schedule = model.schedule
    if model.consumer:
        raise ScheduleError(f"the {model} has the loops of the {model.consumer}. Propagate from there.")
    for stage in stages or ():
        if stage.consumer or stage.attached:
            raise ScheduleError(
                f"cannot propagate to the {stage}, which shares its loops. Propagate before compute_at."
            )
        schedule.keep(stage)
    found = matches(model.source, schedule.fusion.computed, upwards=True)
    parts = schedule.stages if stages is None else [part for stage in stages for part in stage.chain]
    for stage in parts:
        if stage is not model and not stage.consumer and not stage.attached:
            _copy_nest(model, stage, found)


def follow_producer(store: Stage) -> None:
    """Gives a store the loops of the stage whose results it writes, so that it writes each one once it is finished."""
    schedule = store.schedule
    producers = schedule.producers()
    found = matches(store.source, schedule.inlined(store), upwards=False)
    for stage in sorted(producers[store], key=lambda producer: producer.role != "reduce"):
        same = {stage.result_axes[axis]: f"a{origin}" for axis, origin in found.get(stage.node, {}).items()}
        ranks = {sum(extent != 1 for extent in node.shape) for node in (stage.node, store.source)}
        is_free = not stage.is_aligned and not any(loop.is_foreign for loop in stage.nest.loops)
        if same and ranks == {len(same)} and is_free:
            break
    else:
        return
    is_sole = not stage.consumer and all(stage not in producers[other] for other in producers if other is not store)
    shared = len(stage.nest.leading) if is_sole else min(stage.depth, len(stage.nest.leading))
    _take_loops(store, stage.nest, same, shared)
    if stage.consumer and shared == stage.depth:
        store.consumer, store.depth = stage.consumer, shared
    for part in stage.chain if is_sole else ():
        if part.consumer is None and _outline(part, shared) == _outline(stage, shared):
            part.consumer, part.depth = store, shared


def _outline(stage: Stage, count: int) -> list[object]:
    return [replace(loop, name="") for loop in stage.nest.loops[:count]]
