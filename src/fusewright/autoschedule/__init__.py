"""Automatic schedules: one short function for each pattern, written with the scheduling primitives."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.autoschedule import cpu, gpu
from fusewright.autoschedule.domain import Domain
from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.schedule import Fusion, Schedule, Verified, verify

__all__ = ["Scheduled", "autoschedule"]


class Scheduled(NamedTuple):
    schedule: Schedule  # its guards are a fork, with what it assumes
    verified: Verified
    pattern: str


def _require_static_registers(kernel: Verified) -> None:
    """An array that is indexed at run time is correct, but lives in slow memory."""
    for placed in kernel.stages:
        unrolled = {loop.name for loop in placed.loops if loop.binding in ("unroll", "vector")}
        for access in (read.attr for read in placed.reads):
            if access.source.space == "local" and not ix.names(*access.at) <= unrolled:
                raise ScheduleError(f"the {placed.stage} would index registers at run time.")


def autoschedule(fusion: Fusion, guards: Guards, target: Target) -> Scheduled:
    """Raises ScheduleError, with the reason, if no pattern makes one kernel of the fusion."""

    def attempt(caching: bool) -> Scheduled:
        domain = Domain(Schedule(fusion, guards.fork()), target, caching)
        family = gpu if target.is_gpu else cpu
        (family.rows if domain.pattern == "rows" else family.columns)(domain)
        (verified,) = verify(domain.schedule, target, single=True)
        if target.is_gpu:
            _require_static_registers(verified)
        return Scheduled(domain.schedule, verified, domain.pattern)

    try:
        return attempt(caching=True)
    except ScheduleError:  # a value that its readers want at different places can still be recomputed
        return attempt(caching=False)
