"""Combines the online softmaxes of a block's warps, and then of a cluster's blocks, in a fixed order."""

from __future__ import annotations

import math
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Barrier
from fusewright.kernel.logic import equal, less, where
from fusewright.ops import casts
from fusewright.ops.pointwise import mapped
from fusewright.templates.attention.scheduler import Tile, TileScheduler
from fusewright.templates.attention.scores import MINUS_INFINITY, ZERO, finite_max, scaled_exp2
from fusewright.templates.epilogue import store_vector
from fusewright.templates.scalars import in_vectors, outputs_for, scalars_of, with_scalars

FLOATS_A_VECTOR = VECTOR_BYTES // dt.float32.itemsize


class Partials(NamedTuple):
    """What each part of the keys gives for each row: its max and its sum, and its unnormalised result."""

    statistics: Buffer
    sums: Buffer


def _partials(kb: Builder, parts: int, rows: int, columns: int) -> Partials:
    statistics = kb.shared("statistics", dt.float32, parts, rows, 2)
    return Partials(statistics, kb.shared("partial_sums", dt.float32, parts, rows, columns))


class Combiner:
    """A thread takes one vector of a row at a time. The blocks of a cluster each finish an equal share of them."""

    def __init__(self, scheduler: TileScheduler, warps: int, cluster: int, rank: Index) -> None:
        """Waits until the cluster's blocks have all started, which is free before the wait for earlier kernels."""
        kb, problem = scheduler.kb, scheduler.problem
        self.kb, self.scheduler, self.cluster, self.rank = kb, scheduler, cluster, rank
        self._size = problem.head_size(3) if problem.weighted else 1
        self._width = math.gcd(self._size, FLOATS_A_VECTOR)
        self._vectors = scheduler.rows * self._size // self._width
        self._share = -(-self._vectors // cluster)
        # One more vector puts the rows that a warp stores together into different banks.
        pitch = self._size + -self._size % FLOATS_A_VECTOR + FLOATS_A_VECTOR
        self.of_warps = _partials(kb, warps, scheduler.rows, pitch)
        if cluster == 1:
            return
        self._of_blocks = _partials(kb, cluster, self._share, self._width)
        self._arrived = kb.shared("arrived", dt.uint64, 1)[0]
        self._owned = kb.let("owned", kb.maximum(0, kb.minimum(self._share, self._vectors - rank * self._share)))
        with kb.when(equal(kb.thread, 0)):
            kb.call(intrinsics.MBARRIER_INIT, self._arrived, 1)
        kb.call(intrinsics.MBARRIER_INIT_FENCE)
        kb.emit(Barrier(cluster=True, publishes=False))

    def run(self, tile: Tile, scale: Node) -> None:
        """Each warp must have stored its partial results in `of_warps`."""
        kb, width, across = self.kb, self._width, self._size // self._width
        kb.barrier()
        if self.cluster > 1:
            with kb.when(equal(kb.thread, 0)):
                expected = self._owned * self.cluster * (2 + width) * dt.float32.itemsize
                kb.call(intrinsics.MBARRIER_EXPECT_BYTES, self._arrived, expected)
        for number in kb.stepping("number", kb.thread, self._vectors, kb.threads):
            number = kb.let("own_vector", number, bound=self._vectors)
            row, vector = ix.divide(number, across)
            combined = self._combined(self.of_warps, row, vector * width, scale)
            if self.cluster == 1:
                self._finish(tile, row, vector, combined)
                continue
            owner, slot = ix.divide(number, self._share)
            for shared, values in zip(self._of_blocks, combined, strict=True):
                kb.call(intrinsics.STORE_REMOTE, values.size, shared[self.rank, slot, 0], values, owner, self._arrived)
        for slot in kb.stepping("slot", kb.thread, self._owned, kb.threads) if self.cluster > 1 else ():
            row, vector = ix.divide(kb.let("own_vector", self.rank * self._share + slot, bound=self._vectors), across)
            kb.call(intrinsics.MBARRIER_WAIT, self._arrived, 0)
            self._finish(tile, row, vector, self._combined(self._of_blocks, slot, 0, scale))

    def _combined(self, partials: Partials, row: Index, column: Index, scale: Node) -> Partials:
        """One vector of a row over all of the parts, in registers."""
        kb, (statistics, sums), parts = self.kb, partials, ix.content(partials.sums.shape[0])
        whole = Partials(kb.registers("whole", dt.float32, 2), kb.registers("whole_sums", dt.float32, self._width))
        row_max, row_sum = whole.statistics[0], whole.statistics[1]
        kb.store(row_max, MINUS_INFINITY)
        kb.store(row_sum, ZERO)
        kb.fill(whole.sums, ZERO)
        for part in kb.unroll("part", parts):
            kb.update(row_max, "maximum", statistics[part, row, 0])
        base = kb.value("base", finite_max(row_max))
        for part in kb.unroll("part", parts):
            rescale = kb.value("rescale", scaled_exp2(statistics[part, row, 0], base, scale))
            kb.store(row_sum, mapped("fma", statistics[part, row, 1], rescale, row_sum))
            for lane in kb.vector(self._width if self.scheduler.problem.weighted else 0):
                kb.store(whole.sums[lane], mapped("fma", sums[part, row, column + lane], rescale, whole.sums[lane]))
        return whole

    def _finish(self, tile: Tile, row: Index, vector: Index, whole: Partials) -> None:
        kb, scheduler, maths, problem = self.kb, self.scheduler, self.scheduler.maths, self.scheduler.problem
        place = scheduler.coordinates(tile, row)
        with kb.when(less(place.stationary, tile.room)):
            scheduler.define_result_row(tile, place)
            kept = kb.value("kept", less(place.stationary, tile.length))
            scales = maths.finish_row(place, kept, equal(vector, 0), whole.statistics[0], whole.statistics[1], [])
            for slot, which in problem.weighted.items():
                outputs, result = problem.outputs[which], maths.accumulator(which)
                cut = in_vectors(scalars_of(outputs), "column", self._size, self._width, problem.guards)
                total = whole.sums[ix.variable("lane", self._width)]
                value = where(kept, mapped("multiply", total, scales[slot]), ZERO)
                kb.define("vector", vector)
                stores = outputs_for(kb, with_scalars(outputs, cut))
                store_vector(kb, stores, self._width, {result: casts.cast(value, result.dtype)})
