"""The end of a GPU block's GEMV: it adds up the sums of its warps and its cluster, and computes the outputs."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Accumulator, Read
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Barrier, Element, reads_in, varying
from fusewright.kernel.logic import all_of, less
from fusewright.templates.epilogue import store_element
from fusewright.templates.gemv.config import Tiling
from fusewright.templates.gemv.problem import Problem
from fusewright.templates.scalars import values_of

#: A thread with at most this many results loads what their epilogue reads ahead of the main loop.
_FEW_RESULTS = 2
#: The results whose sums a thread loads together.
_BATCH = 4


class Epilogue:
    """The threads of a cluster share its results. `number` is the cluster's within its part, and `rank` the block's."""

    def __init__(self, kb: Builder, problem: Problem, rows: int, tiling: Tiling, number: Index, rank: Index) -> None:
        self.kb, self.problem, self.rows, self.tiling = kb, problem, rows, tiling
        self.part, self.number, self.rank = tiling.tile.part, number, rank

    @property
    def _results_per_thread(self) -> int:
        return -(-self.rows * self.tiling.block_columns // (self.kb.threads * self.tiling.cluster))

    def _place(self, result: Index) -> tuple[Index, Index]:
        """The row of one of the thread's results, and its column within the block."""
        number = (result * self.tiling.cluster + self.rank) * self.kb.threads + self.kb.thread
        return ix.divide(number, self.tiling.block_columns)

    def _results(self, count: int, first: Index = 0) -> Iterator[Index]:
        """Defines `row` and `column` for each of so many of the thread's results that exists."""
        kb = self.kb
        for result in kb.unroll("result", count):
            row, column = self._place(first + result)
            column += self.number * self.tiling.block_columns
            with kb.when(all_of(less(row, self.problem.rows), less(column, self.part.columns))):
                kb.define("row", row)
                kb.define("column", column)
                yield result

    @functools.cached_property
    def _inputs(self) -> dict[Element, int]:
        """What a thread loads ahead of the main loop, each with its number of values. Its results share a column."""
        count, shares_column = self._results_per_thread, self.kb.threads % self.tiling.block_columns == 0
        direct = (read for read in reads_in(values_of(self.part.outputs)) if not read.args)
        counts = {read: 1 if shares_column and not varying([read], "row") else count for read in direct}
        return {read: count for read, count in counts.items() if count <= _FEW_RESULTS}

    def prefetch(self) -> None:
        """A scale or a bias is not in L2 yet, and a warp's later loads would wait for it."""
        by_column = [read for read in self._inputs if ix.variables(read.at[0]) == {"column"}]
        for _ in self._results(1) if by_column else ():
            for read in by_column:
                self.kb.call(intrinsics.PREFETCH_ANYWHERE, read)

    def load_inputs(self) -> dict[Element, Buffer]:
        loaded = {read: self.kb.registers("early", read.dtype, count) for read, count in self._inputs.items()}
        for count in sorted(set(self._inputs.values())):
            for result in self._results(count):
                for read in (read for read, registers in loaded.items() if registers.size == count):
                    self.kb.store(loaded[read][result], read)
        return loaded

    def _totals(self, sums: Buffer, count: int, first: Index) -> Buffer:
        """Adds up the warps' sums for a batch of results. With no branch between them, the loads overlap."""
        kb, cluster, weights = self.kb, self.tiling.cluster, len(self.part.weights)
        totals = kb.registers("totals", dt.float32, count, weights)
        kb.fill(totals, -0.0)
        terms = kb.unroll_nest(result=count, weight=weights, rank=cluster, k_warp=self.tiling.k_warps)
        for result, weight, rank, k_warp in terms:
            row, column = self._place(first + result)
            own = sums[k_warp, weight, row % self.rows, column]
            term = own if cluster == 1 else Read((), (), own.dtype, sums, (*own.at, rank), ())
            kb.update(totals[result, weight], "add", term)
        return totals

    def store(self, sums: Buffer, loaded: dict[Element, Buffer]) -> None:
        kb, cluster, count = self.kb, self.tiling.cluster, min(self._results_per_thread, _BATCH)
        for batch in kb.serial("batch", -(-self._results_per_thread // count)):
            totals = self._totals(sums, count, batch * count)
            for result in self._results(count, batch * count):
                known: dict[Node, Node] = {read: x[result if x.size != 1 else 0] for read, x in loaded.items()}
                for weight in range(len(self.part.weights)):
                    known[Accumulator((), (), dt.float32, weight)] = totals[result, weight]
                store_element(kb, self.part.outputs, known)
        if cluster > 1:  # a block's sums must outlive the others' reads
            kb.emit(Barrier(cluster=True, publishes=False))
