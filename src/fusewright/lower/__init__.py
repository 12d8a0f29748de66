"""From a verified schedule to loop IR."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.lower.barriers import place_barriers
from fusewright.lower.loops import Program
from fusewright.lower.roundings import fuse_roundings
from fusewright.lower.stages import build_loops
from fusewright.lower.tails import peel_tails
from fusewright.lower.vectors import widen_accesses
from fusewright.schedule import Verified

__all__ = ["Program", "lower"]

# Barriers go before tails, which must not give threads different paths to one.
# Tails go before vectors: only a vector loop that has lost its mask can use wide accesses.
PASSES: tuple[Callable[[Program], Program], ...] = (fuse_roundings, place_barriers, peel_tails, widen_accesses)


def lower(schedule: Verified) -> Program:
    program = build_loops(schedule)
    for run_pass in PASSES:
        program = run_pass(program)
    return program
