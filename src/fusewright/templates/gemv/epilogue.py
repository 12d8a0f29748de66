"""The end of a GPU block's GEMV: the sums of the warps that split K meet in shared memory, and the epilogue runs."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Accumulator
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Barrier, Element, reads_in, varying
from fusewright.kernel.logic import all_of, equal, less
from fusewright.schedule.nest import PARALLEL
from fusewright.templates.epilogue import store_element
from fusewright.templates.gemv.config import Tiling
from fusewright.templates.gemv.problem import Problem
from fusewright.templates.scalars import values_of

#: A thread with at most this many results loads what their epilogue reads ahead of the main loop.
_FEW_RESULTS = 2
#: The results whose sums a thread loads together.
_BATCH = 4
#: Up to this many rows, a cluster's sums have shared memory of their own, which saves a barrier.
_MOST_ROWS_APART = 16


class Epilogue:
    """Each block of a cluster finishes an equal share of its columns, and the others send it their sums for those.

    It must be made before anything else takes shared memory, since x may then take the same place as the sums.
    """

    def __init__(self, kb: Builder, problem: Problem, rows: int, tiling: Tiling, first_column: Index) -> None:
        self.kb, self.problem, self.rows, self.tiling, self.part = kb, problem, rows, tiling, tiling.tile.part
        self.rank, self.share = ix.variable(PARALLEL["cluster"], tiling.cluster), tiling.block_columns // tiling.cluster
        self.first_column = first_column + self.rank * self.share
        self.count = -(-rows * self.share // kb.threads)  # the thread's results
        #: The adjacent rows whose sums a thread stores together. One more such run moves a column to other banks.
        self.run = min(rows, 2)
        shape = (tiling.cluster * tiling.k_warps, len(self.part.weights), self.share)
        self._arrived = kb.shared("arrived", dt.uint64, 1)[0]
        self.sums = kb.shared("sums", dt.float32, *shape, rows + self.run if rows > self.run else rows)
        self._loaded: dict[Element, Buffer] = {}
        self._replaces_x = tiling.cluster == 1 or rows > _MOST_ROWS_APART
        if self._replaces_x:
            kb.shared_bytes = self.sums.start

    def _place(self, result: Index) -> tuple[Index, Index]:
        """The row of one of the thread's results, and its column within the block's share."""
        return ix.divide(result * self.kb.threads + self.kb.thread, self.share)

    def _results(self, count: int, first: Index = 0) -> Iterator[Index]:
        """Defines `row` and `column` for each of so many of the thread's results that exists."""
        kb = self.kb
        for result in kb.unroll("result", count):
            row, column = self._place(first + result)
            with kb.when(all_of(less(row, self.problem.rows), less(self.first_column + column, self.part.columns))):
                kb.define("row", row)
                kb.define("column", self.first_column + column)
                yield result

    @functools.cached_property
    def _inputs(self) -> dict[Element, int]:
        """What a thread loads ahead of the main loop, each with its number of values. Its results share a column."""
        shares_column = self.kb.threads % self.share == 0
        direct = (read for read in reads_in(values_of(self.part.outputs)) if not read.args)
        counts = {read: 1 if shares_column and not varying([read], "row") else self.count for read in direct}
        return {read: count for read, count in counts.items() if count <= _FEW_RESULTS}

    def prefetch(self) -> None:
        """A scale or a bias is not in L2 yet, and a warp's later loads would wait for it."""
        by_column = [read for read in self._inputs if ix.variables(read.at[0]) == {"column"}]
        for _ in self._results(1) if by_column else ():
            for read in by_column:
                self.kb.call(intrinsics.PREFETCH_ANYWHERE, read)

    def open(self) -> None:
        """No block may send its sums before the others have started, and expect them."""
        kb = self.kb
        if self.tiling.cluster > 1:
            with kb.when(equal(kb.thread, 0)):
                kb.call(intrinsics.MBARRIER_INIT, self._arrived, 1)
                expected = ix.product(self.sums.shape[:-1]) * self.rows * dt.float32.itemsize
                kb.call(intrinsics.MBARRIER_EXPECT_BYTES, self._arrived, expected)
            kb.call(intrinsics.MBARRIER_INIT_FENCE)
            kb.emit(Barrier(cluster=True, publishes=False))

    def load_inputs(self) -> None:
        self._loaded = {read: self.kb.registers("early", read.dtype, count) for read, count in self._inputs.items()}
        for count in sorted(set(self._inputs.values())):
            for result in self._results(count):
                for read in (read for read, registers in self._loaded.items() if registers.size == count):
                    self.kb.store(self._loaded[read][result], read)

    def begin_sums(self) -> None:
        """Waits until no warp reads the memory that the sums go to."""
        if self._replaces_x:
            is_alone = self.tiling.cluster == 1
            self.kb.emit(Barrier(cluster=not is_alone, publishes=is_alone))

    def put(self, k_warp: Index, weight: int, row: Index, column: Index, values: Buffer) -> None:
        """Stores a warp's sums for a run of rows, in one of the cluster's columns."""
        kb, (owner, place) = self.kb, ix.divide(column, self.share)
        start = self.sums.address((self.rank * self.tiling.k_warps + k_warp, weight, place, row))
        if self.tiling.cluster > 1:
            kb.call(intrinsics.STORE_REMOTE, self.run, self.sums[start], values, owner, self._arrived)
            return
        for i in kb.unroll("i", self.run):
            kb.store(self.sums[start + i], values[i])

    def _totals(self, count: int, first: Index) -> Buffer:
        """Adds up the warps' sums for a batch of results. With no branch between them, the loads overlap."""
        kb, (warps, weights) = self.kb, map(ix.content, self.sums.shape[:2])
        totals = kb.registers("totals", dt.float32, count, weights)
        kb.fill(totals, -0.0)
        for result, weight, warp in kb.unroll_nest(result=count, weight=weights, k_warp=warps):
            row, column = self._place(first + result)
            kb.update(totals[result, weight], "add", self.sums[warp, weight, column, row % self.rows])
        return totals

    def finish(self) -> None:
        kb, count = self.kb, min(self.count, _BATCH)
        if self.tiling.cluster > 1:
            kb.call(intrinsics.MBARRIER_WAIT, self._arrived, 0)
        else:
            kb.barrier()
        for batch in kb.serial("batch", -(-self.count // count)):
            totals = self._totals(count, batch * count)
            for result in self._results(count, batch * count):
                known: dict[Node, Node] = {read: x[result if x.size != 1 else 0] for read, x in self._loaded.items()}
                for weight in range(len(self.part.weights)):
                    known[Accumulator((), (), dt.float32, weight)] = totals[result, weight]
                store_element(kb, self.part.outputs, known)
