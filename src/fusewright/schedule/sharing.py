"""Nests that stages have in common: compute_at, compute_with, propagate, and stores that follow their maker."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from fusewright.ir.errors import ScheduleError
from fusewright.ir.nodes import Node
from fusewright.schedule.axes import imitation, matches, separable
from fusewright.schedule.nest import FOREIGN, Nest

if TYPE_CHECKING:
    from fusewright.schedule.stage import Stage


def inside(stage: Stage) -> Iterator[Stage]:
    """The stages that are computed in a stage's loops, at any depth."""
    for guest in stage.guests:
        yield guest
        yield from inside(guest)


def common_depth(guest: Stage, host: Stage) -> int:
    """How many of a stage's loops are those of `host`, directly or through others."""
    depth = len(guest.nest.loops)
    while guest is not host and guest.host:
        depth, guest = min(depth, guest.depth), guest.host
    return depth if guest is host else 0


def chain(stage: Stage | None) -> Iterator[Stage]:
    """A reduction, then the partial reductions before it."""
    while stage:
        yield stage
        stage = stage.partial


def require_unaligned(*stages: Stage) -> None:
    for stage in (stage for stage in stages if stage.is_aligned):
        raise ScheduleError(
            f"the {stage} is aligned, so its loops cannot be divided or copied. Give each stage its loops, then align."
        )


def _reduced(stage: Stage) -> set[str]:
    return stage.axes.keys() - set(stage.result_axes)


def _imitate(stage: Stage, model: Nest, same: Mapping[str, str], shared: int = 0, foreign: str = "") -> None:
    stage.nest = imitation(stage.nest, Nest.over(stage.axes, _reduced(stage)), model, same, shared, foreign)
    stage.is_scheduled = True


def _same_axes(model: Stage, found: Mapping[int, int], names: Sequence[str]) -> dict[str, str]:
    """From the model's axes to the `names` of a matched node's. A finishing reduction walks only its result's."""
    return {f"a{origin}": names[axis] for axis, origin in found.items() if f"a{origin}" in model.walked}


def _read_axes(stage: Stage, host: Stage) -> tuple[Nest, dict[str, str]]:
    """The host's nest, and its axes that index the stage."""
    if host.partial:
        return host.walk, {axis: axis for axis in host.walked}
    found = matches(host.source, host.schedule.inlined(host), upwards=False).get(stage.node, {})
    return host.walk, _same_axes(host, found, stage.result_axes)


def _attach(stage: Stage, host: Stage, depth: int) -> None:
    require_unaligned(stage, host)
    model, same = _read_axes(stage, host)
    for position, loop in enumerate(model.loops[:depth]):
        if stage.role == "reduce" and loop.kind != "broadcast" and not same.keys() >= (model.axes_of(loop) or {""}):
            way_out = f"Compute it at loop {position - 1} or further out" if position else "Leave it where it is"
            raise ScheduleError(
                f"cannot compute_at past a reduction: every step of loop {position} of the {host} needs the same "
                f"finished result of the {stage}. {way_out}."
            )
    # A guest keeps its place among the loops that reduce, since those stay as they are.
    inner = {guest: len(stage.nest.loops) - guest.depth for guest in stage.guests}
    for guest in inner:
        if guest.is_sibling:
            raise ScheduleError(
                f"the {stage} cannot take the loops of the {host} while it shares its own with the {guest}. "
                "Call compute_at before compute_with."
            )
        if any(loop.kind != "reduction" for loop in stage.nest.loops[guest.depth :]):
            raise ScheduleError(
                f"the {stage} cannot take the loops of the {host} while the {guest} is computed at one of its own. "
                "Call compute_at from the outputs back to the inputs."
            )
    _imitate(stage, model, same, depth, f"{host.name}{FOREIGN}")
    stage.schedule.place(stage, host, depth)
    stage.is_sibling = False
    for guest, count in inner.items():
        _attach(guest, stage, max(0, len(stage.nest.loops) - count))
    if stage.partial and stage.partial not in inner:
        _attach(stage.partial, stage, depth)


def compute_at(stage: Stage, host: Stage, depth: int) -> None:
    """The stages between the two come along, as they need the one and are needed by the other."""
    schedule = stage.schedule
    if host.role == "cache":
        schedule.kept[host.node] = host
    makers = schedule.makers()
    above, below = {stage}, {host}
    for other in makers:
        if above.intersection(makers[other]):
            above.add(other)
    for other in reversed(makers):
        if other in below:
            below.update(makers[other])
    if stage is host or stage not in below:
        way_out = "Call cache() for a stage that keeps its value" if stage.role == "store" else "Name a consumer"
        raise ScheduleError(f"cannot compute the {stage} at the {host}, which does not read it. {way_out}.")
    placed = [host]
    for other in reversed(makers):
        if other in above and other in below and other is not host:
            if other is stage or common_depth(other, host) < depth:
                _attach(other, next(reader for reader in placed if other in makers[reader]), depth)
            placed.append(other)


def compute_with(stage: Stage, host: Stage, depth: int) -> None:
    refusal, resolve = f"cannot compute the {stage} with the {host}", stage.schedule.guards.resolve
    if stage.host or stage is host or host in inside(stage):
        raise ScheduleError(f"{refusal}: it shares those loops already. Name two stages with loops of their own.")
    for position, theirs in enumerate(host.nest.loops[:depth]):
        mine = stage.nest.loops[position : position + 1]
        outlines = [(resolve(loop.extent), loop.binding, loop.kind == "broadcast") for loop in (theirs, *mine)]
        if outlines[:1] != outlines[1:]:
            raise ScheduleError(
                f"{refusal}: loop {position} is {mine[0] if mine else 'missing'} in the one and {theirs} in the "
                "other. Split and bind both alike first."
            )
    if host.role == "cache":
        stage.schedule.kept[host.node] = host
    stage.schedule.place(stage, host, depth)
    stage.is_sibling = stage.is_scheduled = host.is_scheduled = True


def _copy_nest(model: Stage, stage: Stage, found: Mapping[Node, Mapping[int, int]]) -> None:
    require_unaligned(model, stage)
    if stage in chain(model) or model in chain(stage):
        nest, same = model.nest, {axis: axis for axis in model.axes}
    else:
        names = [f"a{axis}" for axis in range(len(stage.source.shape))]
        nest, same = model.walk, _same_axes(model, found.get(stage.source, {}), names)
    if same := separable(nest, {axis: own for axis, own in same.items() if own in stage.axes}, _reduced(stage)):
        _imitate(stage, nest, same)


def propagate(model: Stage, stages: Sequence[Stage] | None) -> None:
    """By default to every stage that shares no loops."""
    schedule = model.schedule
    if model.host:
        raise ScheduleError(f"the {model} has the loops of the {model.host}. Propagate from there.")
    for stage in stages or ():
        if stage.host or stage.guests:
            raise ScheduleError(
                f"cannot propagate to the {stage}, which shares its loops. Propagate before compute_at."
            )
        if stage.role == "cache":
            schedule.kept[stage.node] = stage
    inner = [node for node in schedule.fusion.nodes if node not in schedule.fusion.reads]
    found = matches(model.source, inner, upwards=True)
    parts = schedule.stages if stages is None else [part for stage in stages for part in chain(stage)]
    for stage in parts:
        if stage is not model and not stage.host and not stage.guests:
            _copy_nest(model, stage, found)


def follow_maker(store: Stage) -> None:
    """Give a store the loops of the stage whose results it writes, and write each as it is finished."""
    schedule = store.schedule
    makers = schedule.makers()
    found = matches(store.source, schedule.inlined(store), upwards=False)
    for stage in sorted(makers[store], key=lambda maker: maker.role != "reduce"):
        same = {stage.result_axes[axis]: f"a{origin}" for axis, origin in found.get(stage.node, {}).items()}
        ranks = {sum(extent != 1 for extent in node.shape) for node in (stage.node, store.source)}
        if (
            same
            and ranks == {len(same)}
            and not stage.is_aligned
            and not any(loop.is_foreign for loop in stage.nest.loops)
        ):
            break
    else:
        return
    is_sole = not stage.host and all(stage not in makers[other] for other in makers if other is not store)
    shared = len(stage.nest.leading) if is_sole else min(stage.depth, len(stage.nest.leading))
    _imitate(store, stage.nest, same, shared)
    if stage.host and shared == stage.depth:
        schedule.place(store, stage.host, shared)
    for part in chain(stage) if is_sole else ():
        if part.host is None and _outline(part, shared) == _outline(stage, shared):
            schedule.place(part, store, shared)


def _outline(stage: Stage, count: int) -> list[object]:
    return [replace(loop, name="") for loop in stage.nest.loops[:count]]
