"""From a verified schedule to loop IR."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.lower.banks import spread_over_banks
from fusewright.lower.barriers import place_barriers
from fusewright.lower.branches import remove_branches
from fusewright.lower.lookahead import prefetch_next_block
from fusewright.lower.loops import Program
from fusewright.lower.prefetch import prefetch_while_waiting
from fusewright.lower.roundings import fuse_roundings
from fusewright.lower.stages import build_loops
from fusewright.lower.staging import stage_lanes
from fusewright.lower.tails import peel_tails
from fusewright.lower.turns import turn_tiles
from fusewright.lower.vectors import widen_accesses
from fusewright.schedule import Verified

__all__ = ["Program", "lower"]

# Barriers go before tails, which must not give threads different paths to one.
# Tails go before staging and vectors: only a vector loop that has lost its mask can use wide accesses.
# Banks go last, since conflicts depend on each access's width.
PASSES: tuple[Callable[[Program], Program], ...] = (
    fuse_roundings,
    place_barriers,
    prefetch_while_waiting,
    prefetch_next_block,
    turn_tiles,
    peel_tails,
    stage_lanes,
    widen_accesses,
    remove_branches,
    spread_over_banks,
)


def lower(schedule: Verified) -> Program:
    program = build_loops(schedule)
    for run_pass in PASSES:
        program = run_pass(program)
    return program
