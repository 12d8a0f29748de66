"""Automatic schedules: one short function for each pattern, written with the scheduling primitives."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.autoschedule import cpu, gpu
from fusewright.autoschedule.domain import Domain
from fusewright.ir.errors import ScheduleError
from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.schedule import Fusion, Schedule, Verified, verify

__all__ = ["Scheduled", "autoschedule"]


class Scheduled(NamedTuple):
    verified: Verified
    guards: Guards  # a fork, with what the schedule assumes
    pattern: str


def autoschedule(fusion: Fusion, guards: Guards, target: Target) -> Scheduled:
    """Raises ScheduleError, with the reason, if no pattern makes one kernel of the fusion."""

    def attempt(caching: bool) -> Scheduled:
        domain = Domain(Schedule(fusion, guards.fork()), target, caching)
        family = gpu if target.is_gpu else cpu
        (family.rows if domain.pattern == "rows" else family.columns)(domain)
        return Scheduled(verify(domain.schedule, target), domain.guards, domain.pattern)

    try:
        return attempt(caching=True)
    except ScheduleError:  # a value that its readers want at different places can still be recomputed
        return attempt(caching=False)
