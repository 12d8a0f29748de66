"""Automatic schedules: one short function for each pattern, written with the scheduling primitives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.choices import Choices
from fusewright.ir.errors import ScheduleError
from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.schedule import Fusion, Schedule, Verified, verify
from fusewright.schedule.auto import cpu, gpu
from fusewright.schedule.auto.domain import Domain
from fusewright.schedule.placed import in_order


class Scheduled(NamedTuple):
    schedule: Schedule  # its guards are a trial, which holds what it assumes
    kernels: Sequence[Verified]  # a second kernel finishes any reductions that are split across blocks
    pattern: str


def _require_static_registers(kernel: Verified) -> None:
    """Refuses a private array with a run-time index. That would be correct, but would spill to local memory."""
    for placed in in_order(kernel.stages):
        unrolled = {loop.name for loop in placed.loops if loop.binding in ("unroll", "vector")}
        for read in placed.reads:
            if read.source.space == "local" and not ix.names(*read.at) <= unrolled:
                raise ScheduleError(f"the {placed.stage} would index registers at run time.")


def autoschedule(fusion: Fusion, guards: Guards, target: Target, choices: Choices) -> Scheduled:
    """Schedules the fusion by the pattern that fits it. Raises ScheduleError, with the reason, if none does."""

    def attempt(domain: Domain) -> Scheduled:
        pattern = (gpu if target.is_gpu else cpu).schedule(domain)
        kernels = verify(domain.schedule, target, single=True)
        for kernel in kernels if target.is_gpu else ():
            _require_static_registers(kernel)
        return Scheduled(domain.schedule, kernels, pattern)

    domain = Domain(Schedule(fusion, guards.trial()), target, choices, caching=True)
    try:
        return attempt(domain)
    except ScheduleError:  # a value that its readers need at different indices can still be recomputed
        if len(domain.digits) == len(domain.bodies):
            raise
    return attempt(Domain(Schedule(fusion, guards.trial()), target, choices, caching=False))
