"""Epilogues over the two halves of an array, as in a gated MLP whose gate and up projections are one weight.

A matmul whose halves meet in its epilogue runs as a pair of matmuls, each with half of B. Its gradient joins two
values into one array. In both cases one element of a tile stands for two of that array, so its placement has the
variable `half`, and is stored once for each of that variable's values.
"""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.nodes import Node, Pad, Slice
from fusewright.ir.scalars import Read
from fusewright.templates.scalars import Placement, Scalars, follow

HALF = ix.variable("half", 2)


class HalvedScalars(Scalars):
    """The halves of its one result's columns are accumulators 0 and 1."""

    def accumulator(self, read: Read[Node]) -> int:
        in_second = read.at[-1] - read.source.shape[-1] // 2
        if not ix.nonnegative(in_second) and not ix.nonnegative(-1 - in_second):
            raise ScheduleError("the matmul's epilogue cannot tell which half of the columns it reads.")
        return int(ix.nonnegative(in_second))


def has_halves(placement: Placement) -> bool:
    return "half" in ix.names(*placement.at, *placement.when)


def each_half(placement: Placement) -> list[Placement]:
    """The placement for each half that it reaches, or the placement itself if it has no halves."""
    if not has_halves(placement):
        return [placement]
    found = []
    for half in ({"half": 0}, {"half": 1}):
        at = tuple(ix.substitute(i, half) for i in placement.at)
        when = ix.conditions(ix.substitute(condition, half) for condition in placement.when)
        if not any(map(ix.nonnegative, when)):
            found.append(Placement(at, when))
    return found


def _widened(pad: Pad, placements: Mapping[Node, Placement]) -> Placement | None:
    """The placement of a pad that puts a value in one half of its last axis."""
    inner, other = pad.args
    own, (*rest, length) = placements.get(inner), inner.shape
    if own is None or own.when or has_halves(own) or pad.shape != (*rest, 2 * length):
        return None
    both = Placement((*own.at[:-1], HALF * length + own.at[-1]))
    return both if pad.starts[-1] in (0, length) and placements.get(other, both) == both else None


def follow_halves(node: Node, placements: Mapping[Node, Placement]) -> Placement | None:
    """As `follow`, but also through a slice that takes one half, and a pad that fills one."""
    if isinstance(node, Pad):
        return _widened(node, placements)
    found = follow(node, placements)
    reached = each_half(found) if found and isinstance(node, Slice) else []
    return reached[0] if len(reached) == 1 else found
