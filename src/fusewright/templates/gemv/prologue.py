"""A GPU block's own copy of x: it reduces the rows' statistics, and computes x into shared memory a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.graph import with_replacements
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Accumulator, Read
from fusewright.ir.target import LINE_BYTES
from fusewright.kernel import intrinsics
from fusewright.kernel.allreduce import combined, warp_reduce
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import read_at, reads_in
from fusewright.kernel.logic import TRUE, all_of, equal, less
from fusewright.kernel.passes.vectorize import access_width
from fusewright.templates.epilogue import store_vector
from fusewright.templates.gemv.config import MMA_ROWS, Tiling
from fusewright.templates.gemv.problem import Problem, Statistic
from fusewright.templates.scalars import in_vectors, scalars_of, with_scalars

#: The vectors of x that a thread has in flight.
_BATCH = 8


class Prologue:
    """A team of adjacent threads computes each row. Where x takes several chunks, it is double-buffered."""

    def __init__(self, kb: Builder, problem: Problem, rows: int, tiling: Tiling, first_k: Index) -> None:
        self.first_k = first_k  # of the block's share
        self.kb, self.problem, self.rows, self.tile = kb, problem, rows, tiling.tile
        dtype = problem.x.dtype
        self.width, self.chunk_depth = VECTOR_BYTES // dtype.itemsize, tiling.chunk_depth
        self.piece = min(self.width, self.tile.run)  # the values of k that a lane loads at a time
        self.teams = min(rows, MMA_ROWS)
        self.team_size = kb.threads // self.teams
        self.team, self.member = ix.divide(kb.thread, self.team_size)
        # Padding puts the pieces that a warp loads together into different banks. Lanes with long runs need some
        # after each line. Async copies would be several times slower if they had to reorder a line.
        self.line, run = LINE_BYTES // dtype.itemsize, self.tile.run
        self.line_padding = 2 * self.width if run * self.tile.k_lanes > self.line else 0
        row_shift = self.width if run > self.width else max(self.width, run * self.tile.k_lanes)
        length = ix.content(self._padded(self.chunk_depth))
        self.shared = kb.shared("x", dtype, min(2, tiling.chunks), rows, length + (row_shift - length) % self.line)
        self._known: dict[Node, Node] = {}

    def _padded(self, k: Index) -> Index:
        return k + k // self.line * self.line_padding

    def address(self, chunk: Index, row: Index, k: Index) -> Index:
        """Where an element of a chunk lies in shared memory."""
        return self.shared.address((chunk % 2, row, self._padded(k)))

    def _by_lane(self, scalar: Node) -> Node:
        (scalar,) = in_vectors([scalar], "k", self.problem.depth, self.width, self.problem.guards)
        return with_replacements([scalar], self._known)[0]

    def _vectors(self, row: Index, first: Index, count: int) -> Iterator[tuple[Index, Node]]:
        """The thread's vectors among `count` of a row, each with whether it exists. The others repeat the last one."""
        kb, last = self.kb, self.problem.depth // self.width - 1
        for turn in kb.serial("turn", -(-count // self.team_size), _BATCH):
            vector = turn * self.team_size + self.member
            is_inside = ix.nonnegative(last - first - vector)
            kb.define("row", kb.minimum(row, self.problem.rows - 1))
            kb.define("vector", first + vector if is_inside else kb.minimum(first + vector, last))
            yield vector, less(vector, count)

    def prefetch(self) -> None:
        """Starts to bring what all rows share, such as a norm's weight, into L2. No other block has read it yet."""
        if not self.problem.statistics:
            return
        reads = reads_in([self._by_lane(self.problem.x)])
        reduced = {read.source for read in reads_in(one.term for one in self.problem.statistics)}
        shared = [read for read in reads if read.source not in reduced and not read.args]
        at = {"row": 0, "lane": 0, "vector": self.kb.thread * (LINE_BYTES // VECTOR_BYTES)}
        with self.kb.when(less(at["vector"], self.problem.depth // self.width)):
            for read in shared:
                self.kb.call(intrinsics.PREFETCH_ANYWHERE, read_at(read, at))

    def _reduced(self, statistic: Statistic) -> Node:
        kb, (reduction, term), warp = self.kb, statistic, self.kb.target.warp_size
        total, value = kb.registers("statistic", term.dtype, 1)[0], self._by_lane(term)
        kb.store(total, reduction.identity)
        for _, exists in self._vectors(self.team, 0, self.problem.depth // self.width):
            terms = kb.registers("terms", term.dtype, self.width)
            for lane in kb.vector(self.width):
                kb.store(terms[lane], value)
            for lane in kb.unroll("term", self.width):
                kb.store(total, combined(reduction, total, terms[lane]), exists)
        kb.emit(*warp_reduce(reduction.combine, total, range(min(warp, self.team_size).bit_length() - 1)))
        if self.team_size > warp:
            count = self.team_size // warp
            partials = kb.shared("partials", term.dtype, self.teams * count)
            with kb.when(equal(kb.lane, 0)):
                kb.store(partials[kb.warp], total)
            kb.barrier()
            kb.store(total, partials[self.team * count])
            for other in kb.unroll("other", count - 1):
                kb.store(total, combined(reduction, total, partials[self.team * count + other + 1]))
        return total

    def reduce_statistics(self) -> None:
        for number, statistic in enumerate(self.problem.statistics):
            self._known[Accumulator((), (), statistic.term.dtype, number)] = self._reduced(statistic)

    def store_outputs(self, block: Index, blocks: int) -> None:
        """Stores one block's share of the prologue's outputs. With few rows, only the first blocks have one."""
        kb, problem, count = self.kb, self.problem, self.problem.depth // self.width
        scalars = in_vectors(scalars_of(problem.prologue_outputs), "k", problem.depth, self.width, problem.guards)
        outputs = with_scalars(problem.prologue_outputs, scalars)
        for turn in kb.serial("turn", -(-count // (blocks * self.team_size))):
            vector = (turn * blocks + block) * self.team_size + self.member
            with kb.when(all_of(less(self.team, problem.rows), less(vector, count))):
                kb.define("row", self.team)
                kb.define("vector", vector)
                store_vector(kb, outputs, self.width, self._known)

    def stage(self, chunk: Index) -> None:
        """Starts to store a chunk of x. Rows past the last, and values of k past the last, get copies of real ones."""
        kb, value, count = self.kb, self._by_lane(self.problem.x), self.chunk_depth // self.width
        first = (self.first_k + chunk * self.chunk_depth) // self.width
        for batch in kb.serial("row_batch", self.rows // self.teams, max(1, _BATCH * self.team_size // count)):
            row = batch * self.teams + self.team
            for vector, exists in self._vectors(row, first, count):
                start = self.address(chunk, row, vector * self.width)
                if isinstance(value, Read) and not value.when and access_width(value, "lane", self.width) == self.width:
                    with kb.when(exists):
                        source = read_at(value, {"lane": 0})
                        kb.call(intrinsics.ASYNC_COPY, VECTOR_BYTES, self.shared[start], source, TRUE)
                    continue
                values = kb.fragment("x_lanes", value.dtype, self.width)
                for lane in kb.vector(self.width):
                    kb.store(values[lane], value)
                with kb.when(exists):
                    for lane in kb.vector(self.width):
                        kb.store(self.shared[start + lane], values[lane])
