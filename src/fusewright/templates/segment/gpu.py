"""A segmented reduction on a GPU. A team of lanes in one warp reduces one tile of a segment's columns.

Each thread has a batch of rows in flight. Where rows are narrower than a warp and segments are long, several rows go
side by side, and shuffles combine them at the end.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fusewright.backends.generate import code_generator
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.code import KernelCode
from fusewright.ir.errors import ScheduleError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Accumulator
from fusewright.ir.scatter import identity
from fusewright.ir.target import Target
from fusewright.kernel.allreduce import warp_reduce
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import reads_in, varying
from fusewright.kernel.logic import all_of, equal, less, where
from fusewright.ops.pointwise import PRIMITIVES, mapped
from fusewright.templates.epilogue import store_vector
from fusewright.templates.interface import Configured
from fusewright.templates.scalars import (
    LONGEST,
    in_vectors,
    outputs_for,
    scalars_of,
    with_host_addresses,
    with_scalars,
)
from fusewright.templates.segment.problem import Problem, Rows, rows_by_level

_THREADS = 128
#: The blocks that share an SM, which leaves each thread 64 registers.
_RESIDENT = 8
#: The rows that a thread has in flight.
_BATCH = 8
#: A thread has at most this many totals in registers. Where vectors must be narrow it takes several, up to the limit.
_WIDEST, _MOST_VECTORS = 8, 4
#: Segments of at most this many rows on average are short. They end with a batch of that size, and a team takes
#: several tiles, or starting blocks would take longer than running them.
_SHORT, _REPEATS = 2, 4
#: Rows go side by side only where each thread still gets this many batches.
_FEWEST_BATCHES = 4


@dataclass(frozen=True)
class SegmentKernel(Configured):
    """A team has `ways` rows of `lanes` threads. Each thread has `vectors` vectors of `width` columns."""

    problem: Problem
    width: int
    vectors: int
    lanes: int
    ways: int
    batches: tuple[int, ...]  # the last rows of a segment take the later, smaller sizes
    repeats: int  # the tiles that a team takes, one after another

    @property
    def pattern(self) -> str:
        return f"segmented reduction, {self.lanes * self.ways} threads for each segment"

    def _vectors(self, kb: Builder, first: Index, count: Index) -> Iterator[tuple[Index, Node]]:
        """Defines `vector` for each of the thread's. One past the end repeats the last, and is not live."""
        for number in kb.unroll("v", self.vectors):
            vector = first + number * self.lanes
            kb.define("vector", kb.minimum(vector, count - 1))
            yield number, less(vector, count)

    def _accumulate(
        self, kb: Builder, totals: Buffer, value: Node, rows: Rows, batches: Sequence[int], columns: tuple[Index, Index]
    ) -> None:
        """A batch has no branches, so that its loads overlap. Past the segment's end it loads the last row again."""
        done = kb.variable("done", kb.thread // self.lanes % self.ways)
        for batch, smaller in zip(batches, (*batches[1:], 0), strict=True):
            with kb.loop(less(done + smaller * self.ways, rows.count)):
                for step in kb.unroll("step", batch):
                    number = done + step * self.ways
                    kb.define("row", rows.row(kb, kb.let("number", kb.minimum(number, rows.count - 1))))
                    for vector, _ in self._vectors(kb, *columns):
                        for lane in kb.vector(self.width):
                            total = totals[vector, lane]
                            new = mapped(self.problem.mode, total, value)
                            kb.store(total, where(less(number, rows.count), new, total))
                kb.assign(done, done + batch * self.ways)

    def build(self, name: str) -> KernelCode:
        problem, guards, width = self.problem, self.problem.guards, self.width
        kb, team_size = Builder(self.target, problem.wide_index, _THREADS), self.lanes * self.ways
        roots = in_vectors([*problem.levels, *scalars_of(problem.outputs)], "column", problem.columns, width, guards)
        levels = with_host_addresses(kb, roots[: len(problem.levels)])
        outputs = outputs_for(kb, with_scalars(problem.outputs, roots[len(levels) :]))
        bounds, dtype = with_host_addresses(kb, problem.bounds), levels[0].dtype

        row_vectors, tile_vectors = guards.resolve(problem.columns) // width, self.lanes * self.vectors
        row_tiles = 1 if guards.at_most(row_vectors, tile_vectors) else ix.ceil_div(row_vectors, tile_vectors)
        all_tiles, teams = problem.outer * problem.segments * row_tiles, _THREADS // team_size
        if not guards.allows(all_tiles, LONGEST):
            raise ScheduleError(f"a segmented reduction has at most {LONGEST} tiles. Reduce it in pieces.")
        tiles = 1 if row_tiles == 1 else kb.parameter("row_tiles", row_tiles, least=1)
        segments, last = kb.parameter("segments", problem.segments, least=1), kb.parameter("last_tile", all_tiles - 1)
        vectors = 1 if row_vectors == 1 else kb.parameter("row_vectors", row_vectors, least=1)

        for repeat in kb.serial("repeat", self.repeats):
            wanted = kb.let("wanted", (kb.block * self.repeats + repeat) * teams + kb.thread // team_size)
            tile = kb.let("tile", kb.minimum(wanted, last), bound=LONGEST)
            kb.define("segment", tile // tiles if problem.outer == 1 else tile // tiles % segments)
            kb.define("outer", 0 if problem.outer == 1 else tile // tiles // segments)
            columns = kb.let("first_vector", tile % tiles * tile_vectors + kb.thread % self.lanes), vectors
            totals = kb.registers("totals", dtype, self.vectors, width)
            kb.fill(totals, identity(problem.mode, dtype))
            start, end = kb.let("start", bounds[0]), kb.let("end", bounds[1])
            for level, rows in enumerate(rows_by_level(kb, problem, start, end)):
                self._accumulate(kb, totals, levels[level], rows, self.batches[: 1 if level else None], columns)
            way_bits = range(self.lanes.bit_length() - 1, team_size.bit_length() - 1)
            for i in kb.unroll("i", self.vectors * width):
                kb.emit(*warp_reduce(PRIMITIVES[problem.mode], totals[i], way_bits))
            stores = all_of(less(wanted, last + 1), equal(kb.thread // self.lanes % self.ways, 0))
            for vector, is_live in self._vectors(kb, *columns):
                known: dict[Node, Node] = {Accumulator((), (), dtype, 0): totals[vector, ix.variable("lane", width)]}
                store_vector(kb, outputs, width, known, all_of(stores, is_live))
        program = kb.program(ix.ceil_div(all_tiles, teams * self.repeats), resident=_RESIDENT)
        return code_generator(self.target).generate(program, name)


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(least) - 1).bit_length()


def configurations(problem: Problem, target: Target) -> list[SegmentKernel]:
    guards, value = problem.guards, problem.levels[0]
    along_row = varying([value], "column")
    itemsize = min((read.dtype.itemsize for read in reads_in([value]) if read in along_row), default=4)
    widest = min(_WIDEST, VECTOR_BYTES // itemsize)
    width = guards.assume_multiple(problem.columns, widest)
    row_vectors = guards.value(problem.columns) // width
    lanes = min(target.warp_size, _power_of_two(row_vectors))
    vectors = min(widest // width, _MOST_VECTORS, math.ceil(row_vectors / lanes))
    length = guards.value(problem.rows) / guards.value(problem.segments)
    ways = 1 if problem.is_serial else min(target.warp_size // lanes, _power_of_two(length / _BATCH / _FEWEST_BATCHES))
    for_long = SegmentKernel(problem, target, width, vectors, lanes, ways, (_BATCH,), 1)
    for_short = replace(for_long, batches=(_BATCH, _SHORT), repeats=_REPEATS)
    return [for_short, for_long] if length <= _SHORT else [for_long, for_short]
