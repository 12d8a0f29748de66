"""A segmented reduction on the CPU. A block takes some consecutive segments, with SIMD lanes along the columns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.backends.generate import code_generator
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import KernelCode
from fusewright.ir.graph import rewritten
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Accumulator
from fusewright.ir.scatter import identity
from fusewright.ir.target import CPU_LINE_BYTES, Target
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, reads_in
from fusewright.kernel.logic import at_most
from fusewright.schedule.inline import map_indices
from fusewright.templates.epilogue import store_element
from fusewright.templates.interface import Configured
from fusewright.templates.scalars import hoisted, scalars_of, with_scalars
from fusewright.templates.scatter.cpu import for_lanes
from fusewright.templates.segment.problem import Problem, Rows, rows_by_level

#: The totals of this many columns stay in the L1 cache.
_TILE = 2048
#: A block visits about this many elements, which outweighs the cost of handing it out.
_BLOCK_ELEMENTS = 1 << 17
#: The totals are loaded and stored once for this many rows.
_BATCH = 4
#: Rows that are gathered from an array larger than the L2 cache are prefetched this far ahead.
_CACHED_BYTES, _AHEAD = 1 << 20, 16
#: The prefetches for a row of up to this many cache lines need no loop.
_UNROLLED_LINES = 8


class _Tile(NamedTuple):
    """Some columns of one segment."""

    totals: Buffer
    left: Index
    width: Index

    def each(self, kb: Builder) -> Iterator[Element]:
        """A SIMD loop that defines `column`, and gives its total."""
        for lane in kb.vector(self.width):
            kb.define("column", self.left + lane)
            yield self.totals[lane]


def _at_row(kb: Builder, value: Node, row: Node) -> Node:
    """The value in one row, with all that its columns share computed here."""
    given = {"row": kb.let("own_row", row)}
    return hoisted(kb, rewritten([value], lambda x: map_indices(x, lambda i: ix.substitute(i, given))), "column")[0]


@dataclass(frozen=True)
class SegmentKernel(Configured):
    problem: Problem

    @property
    def pattern(self) -> str:
        return "segmented reduction"

    def _prefetch(self, kb: Builder, value: Node, row: Index, tile: _Tile) -> None:
        for read in reads_in([value]):
            is_large = self.problem.guards.value(read.source.size) * read.dtype.itemsize > _CACHED_BYTES
            if is_large and read.args and ix.slope(read.at[0], "column") == 1:
                ahead = _at_row(kb, read, kb.minimum(row + _AHEAD, self.problem.rows - 1))
                step = CPU_LINE_BYTES // read.dtype.itemsize
                for line in kb.serial("line", ix.ceil_div(tile.width, step), _UNROLLED_LINES):
                    kb.define("column", tile.left + line * step)
                    kb.call(intrinsics.PREFETCH, ahead)

    def _accumulate(self, kb: Builder, value: Node, rows: Rows, tile: _Tile, batches: tuple[int, ...]) -> None:
        done = kb.variable("done", 0)
        for batch in batches:
            with kb.loop(at_most(done + batch, rows.count)):
                values = []
                for step in range(batch):
                    row = kb.let("own_row", rows.row(kb, done + step))
                    self._prefetch(kb, value, row, tile)
                    values.append(_at_row(kb, value, kb.scalar(row)))
                for total in tile.each(kb):
                    for term in values:
                        kb.update(total, self.problem.mode, for_lanes(kb, self.problem.mode, term))
                kb.assign(done, done + batch)

    def _reduce(self, kb: Builder, tile: _Tile, start: Index, end: Index) -> None:
        for total in tile.each(kb):
            kb.store(total, identity(self.problem.mode, total.dtype))
        for level, rows in enumerate(rows_by_level(kb, self.problem, start, end)):
            self._accumulate(kb, self.problem.levels[level], rows, tile, (1,) if level else (_BATCH, 1))

    def build(self, name: str) -> KernelCode:
        problem, guards, columns = self.problem, self.problem.guards, self.problem.columns
        kb, dtype = Builder(self.target, problem.wide_index), problem.levels[0].dtype
        visited = guards.value(columns) * (1 + guards.value(problem.rows) // guards.value(problem.segments))
        step = 1 << max(0, (_BLOCK_ELEMENTS // visited).bit_length() - 1)
        row_blocks = ix.ceil_div(problem.segments, step)
        blocks, segments = kb.parameter("row_blocks", row_blocks, least=1), kb.parameter("segments", problem.segments)
        is_whole = isinstance(columns, int) and columns <= _TILE  # the compiler then knows each loop's length
        totals = kb.registers("totals", dtype, _TILE)
        kb.define("outer", kb.block // blocks)
        first = kb.let("first", kb.block % blocks * step)
        for segment in kb.stepping("next", first, kb.let("stop", kb.minimum(first + step, segments)), 1):
            kb.define("segment", segment)
            start, end = kb.let("start", problem.bounds[0]), kb.let("end", problem.bounds[1])
            for left in kb.stepping("left", 0, columns, _TILE):
                tile = _Tile(totals, left, columns if is_whole else kb.let("width", kb.minimum(columns - left, _TILE)))
                for is_empty in kb.either(at_most(end, start)):
                    if not is_empty:
                        self._reduce(kb, tile, start, end)
                    outputs = with_scalars(problem.outputs, hoisted(kb, scalars_of(problem.outputs), "column"))
                    for total in tile.each(kb):
                        result = identity(problem.mode, dtype) if is_empty else total
                        store_element(kb, outputs, {Accumulator((), (), dtype, 0): result})
        return code_generator(self.target).generate(kb.program(problem.outer * row_blocks), name)


def configurations(problem: Problem, target: Target) -> list[SegmentKernel]:
    return [SegmentKernel(problem, target)]
