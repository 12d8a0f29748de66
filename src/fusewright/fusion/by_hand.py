"""Schedules that a user wrote."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from fusewright.fusion.partition import fusion_of
from fusewright.fusion.storage import Storage, assign_storage
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import Graph
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Conv, TemplateOp
from fusewright.ir.target import Target
from fusewright.schedule import Fusion, Schedule, Verified, verify
from fusewright.schedule.frames import Frame

#: A function that applies scheduling primitives to the schedule that it is given.
Scheduler: TypeAlias = Callable[[Schedule], object]


def whole(graph: Graph, guards: Guards) -> tuple[Storage, Fusion]:
    """All of a graph as one fusion."""
    storage = assign_storage(graph, guards)
    return storage, fusion_of(storage, list(storage.reads))


def require_no_template(fusion: Fusion) -> None:
    if any(isinstance(node, TemplateOp | Conv) for node in fusion.computed):
        raise ScheduleError(
            "a matmul, a convolution, an attention, a long scan, a sort or a scatter with a reduction has a template, "
            "and cannot be scheduled by hand. "
            "Schedule the other kernels of the automatic plan by their numbers, as in schedule={1: function}."
        )


def _indices(frame: Frame) -> Iterator[Index]:
    """The addresses in global memory, and the conditions on them."""
    yield from frame.masks
    for read in frame.body.reads:
        if isinstance(read.source, Buffer):
            yield frame.from_axes(read.source.address(read.at))
        yield from map(frame.from_axes, read.when)


def _assume_whole_vectors(schedule: Schedule) -> None:
    """Guards whatever divisibility this call has, so that a vector's lanes can share a mask and an aligned address."""
    guards = schedule.guards
    for stage in schedule.stages:
        for lanes in (loop for loop in Frame(stage).loops if loop.binding == "vector"):
            width = guards.value(lanes.extent)
            for atom in {atom: None for x in _indices(Frame(stage)) for atom in ix.atoms(x)}:
                if atom.op == "%" and ix.slope(atom.args[0], lanes.name) == 1:
                    guards.assume_multiple(atom.args[1], width)
            for x in _indices(Frame(stage)):
                if ix.slope(x, lanes.name) in (1, -1):
                    guards.assume_multiple(ix.substitute(x, {lanes.name: 0}), width)


def verify_by_hand(draft: Schedule, target: Target) -> tuple[Schedule, tuple[Verified, ...]]:
    if not target.is_gpu:
        with contextlib.suppress(ScheduleError):  # a refusal must speak of the stages and loops that the user has
            schedule = draft.completed(thread_accumulators=True)
            return schedule, verify(schedule, target)
    schedule = draft.completed()
    if target.is_gpu:
        _assume_whole_vectors(schedule)
    return schedule, verify(schedule, target)
