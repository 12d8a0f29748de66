"""A fusion around one segmented reduction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scatter import SegmentReduce
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import reads_in
from fusewright.kernel.logic import at_most, less
from fusewright.schedule import Fusion
from fusewright.templates.interface import Work
from fusewright.templates.scalars import (
    LONGEST,
    Output,
    Placement,
    Scalars,
    epilogue_placements,
    require_safe_overwrites,
)


@dataclass(frozen=True)
class Problem:
    """The scalars in `levels` are a value and then its partial results, with the variables `outer`, `row` and `column`.

    The bounds have the variable `segment`, and the outputs have that in place of `row`.
    """

    mode: str
    chunk: int
    is_serial: bool
    outer: Index
    rows: Index
    segments: Index
    columns: Index
    bounds: tuple[Node, Node]
    levels: tuple[Node, ...]
    outputs: tuple[Output, ...]
    guards: Guards
    wide_index: bool

    @property
    def work(self) -> Work:
        return Work(elements=self.outer * (self.rows + self.segments) * self.columns)


def reductions_in(fusion: Fusion) -> list[SegmentReduce]:
    return [node for node in fusion.computed if isinstance(node, SegmentReduce)]


def _place(node: Node, middle: str) -> tuple[Index, ...]:
    return tuple(map(ix.variable, ("outer", middle, "column"), node.shape))


def problem_of(fusion: Fusion, guards: Guards) -> Problem:
    """Raises ScheduleError, with the reason, unless one kernel can compute the fusion."""
    node, *others = reductions_in(fusion)
    if others:
        raise ScheduleError("a kernel has one segmented reduction.")
    values, starts, ends, *partials = node.args
    place, op = _place(node, "segment"), "segmented reduction"
    placements = epilogue_placements(fusion, {node: Placement(place)}, op)
    scalars = Scalars(fusion.reads, fusion.writes, guards, [node])
    outputs = tuple(scalars.output(x, buffer, placements[x]) for x, buffer in fusion.writes.items())
    bounds = scalars.of(starts, place[1:2]), scalars.of(ends, place[1:2])
    levels = tuple(scalars.of(x, _place(x, "row")) for x in (values, *partials))
    require_safe_overwrites((read.source for read in reads_in([*bounds, *levels])), outputs, op)
    outer, rows, columns, segments = lengths = tuple(map(guards.resolve, (*values.shape, *starts.shape)))
    if not all(guards.allows(length, LONGEST) for length in lengths):
        raise ScheduleError(f"a {op}'s lengths must be at most {LONGEST}. Reduce it in pieces.")
    wide = not all(guards.allows(size, LONGEST) for size in fusion.index_bounds(guards))
    spec = node.mode, node.chunk, node.is_serial
    return Problem(*spec, outer, rows, segments, columns, bounds, levels, outputs, guards, wide)


@dataclass(frozen=True)
class Rows:
    """The `count` rows that a segment reads from one level. They skip `gap` rows at `hole`, for the next level."""

    start: Index
    count: Index
    hole: Index = 0
    gap: Index = 0

    def row(self, kb: Builder, number: Index) -> Node:
        row = self.start + number
        return kb.scalar(row) if self.gap == 0 else kb.select(at_most(self.hole, row), row + self.gap, row)


def rows_by_level(kb: Builder, problem: Problem, start: Index, end: Index) -> Iterator[Rows]:
    """Builds a body for each level, which runs only if the segment has rows there."""
    chunk = problem.chunk
    for _ in problem.levels[1:]:
        first = kb.let("first_chunk", (start + chunk - 1) // chunk)
        last = kb.let("last_chunk", kb.maximum(end // chunk, first))
        gap = kb.let("gap", (last - first) * chunk)
        with kb.when(less(start, end)):
            yield Rows(start, kb.let("count", end - start - gap), first * chunk, gap)
        start, end = first, last
    with kb.when(less(start, end)):
        yield Rows(start, kb.let("count", end - start))
