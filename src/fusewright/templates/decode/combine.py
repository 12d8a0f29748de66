"""Combines the online softmaxes of a block's warps, and then of a cluster's blocks, in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer, Space, dense_strides
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Barrier, Element
from fusewright.kernel.logic import equal, less, where
from fusewright.ops import casts
from fusewright.ops.pointwise import mapped
from fusewright.templates.attention.scheduler import Tile, TileScheduler
from fusewright.templates.attention.scores import MINUS_INFINITY, ZERO, finite_max, scaled_exp2
from fusewright.templates.epilogue import store_vector
from fusewright.templates.scalars import in_vectors, outputs_for, scalars_of, with_scalars

FLOATS_A_VECTOR = VECTOR_BYTES // dt.float32.itemsize


class Partial(NamedTuple):
    """What some of the keys give for one row: its max, its sum, and its unnormalised result by column."""

    row_max: Element
    row_sum: Element
    sums: Callable[[Index], Element]


class Partials:
    """Partial results in shared memory."""

    def __init__(self, kb: Builder, space: Space, parts: int, rows: int, columns: int) -> None:
        def floats(name: str, length: int) -> Buffer:
            shape = parts, rows, length
            return Buffer(kb.fresh(name), dt.float32, shape, dense_strides(shape), space=space)

        self.parts, self._statistics, self._sums = parts, floats("statistics", 2), floats("partial_sums", columns)

    def at(self, part: Index, row: Index) -> Partial:
        return Partial(
            self._statistics[part, row, 0], self._statistics[part, row, 1], lambda x: self._sums[part, row, x]
        )


def _in_block(element: Element, rank: Index) -> Element:
    return Read((), (), element.dtype, element.source, (*element.at, rank), ())


class Combiner:
    """A thread takes one vector of a row at a time. The blocks of a cluster each finish an equal share of them."""

    def __init__(self, scheduler: TileScheduler, scale: Node, warps: int, cluster: int, rank: Index) -> None:
        kb, problem = scheduler.kb, scheduler.problem
        self.kb, self.scheduler, self.scale, self.cluster, self.rank = kb, scheduler, scale, cluster, rank
        self._size = problem.head_size(3) if problem.weighted else 1
        self._width = math.gcd(self._size, FLOATS_A_VECTOR)
        # One more vector puts the rows that a warp stores together into different banks.
        pitch = self._size + -self._size % FLOATS_A_VECTOR + FLOATS_A_VECTOR
        self.of_warps = Partials(kb, "shared", warps, scheduler.rows, pitch)

    def run(self, tile: Tile) -> None:
        """Each warp must have stored its partial results in `of_warps`."""
        kb, width, across = self.kb, self._width, self._size // self._width
        vectors = self.scheduler.rows * across
        share = -(-vectors // self.cluster)
        of_blocks = Partials(kb, "cluster", self.cluster, share, width)
        kb.barrier()
        for number in kb.stepping("number", kb.thread, vectors, kb.threads):
            number = kb.let("own_vector", number, bound=vectors)
            row, vector = ix.divide(number, across)
            combined = self._combined(self.of_warps, row, vector * width)
            if self.cluster == 1:
                self._finish(tile, row, vector, combined)
                continue
            owner, slot = ix.divide(number, share)
            dest = of_blocks.at(self.rank, slot)
            kb.store(_in_block(dest.row_max, owner), combined.row_max)
            kb.store(_in_block(dest.row_sum, owner), combined.row_sum)
            for column in kb.unroll("in_vector", width if self.scheduler.problem.weighted else 0):
                kb.store(_in_block(dest.sums(column), owner), combined.sums(column))
        if self.cluster == 1:
            return
        kb.emit(Barrier(cluster=True))
        owned = kb.let("owned", kb.minimum(share, vectors - self.rank * share))
        for slot in kb.stepping("slot", kb.thread, owned, kb.threads):
            row, vector = ix.divide(kb.let("own_vector", self.rank * share + slot, bound=vectors), across)
            self._finish(tile, row, vector, self._combined(of_blocks, slot, 0))

    def _combined(self, partials: Partials, row: Index, column: Index) -> Partial:
        kb = self.kb
        row_max, row_sum = (kb.registers(name, dt.float32, 1)[0] for name in ("whole_max", "whole_sum"))
        sums = kb.registers("whole_sums", dt.float32, self._width)
        kb.store(row_max, MINUS_INFINITY)
        kb.store(row_sum, ZERO)
        kb.fill(sums, ZERO)
        for part in kb.unroll("part", partials.parts):
            kb.update(row_max, "maximum", partials.at(part, row).row_max)
        base = kb.value("base", finite_max(row_max))
        for part in kb.unroll("part", partials.parts):
            own = partials.at(part, row)
            rescale = kb.value("rescale", scaled_exp2(own.row_max, base, self.scale))
            kb.store(row_sum, mapped("fma", own.row_sum, rescale, row_sum))
            for lane in kb.vector(self._width if self.scheduler.problem.weighted else 0):
                kb.store(sums[lane], mapped("fma", own.sums(column + lane), rescale, sums[lane]))
        return Partial(row_max, row_sum, sums.__getitem__)

    def _finish(self, tile: Tile, row: Index, vector: Index, whole: Partial) -> None:
        kb, scheduler, maths, problem = self.kb, self.scheduler, self.scheduler.maths, self.scheduler.problem
        place = scheduler.coordinates(tile, row)
        with kb.when(less(place.stationary, tile.room)):
            scheduler.define_result_row(tile, place)
            kept = kb.value("kept", less(place.stationary, tile.length))
            scales = maths.finish_row(place, kept, equal(vector, 0), whole.row_max, whole.row_sum, [])
            for slot, which in problem.weighted.items():
                outputs, result = problem.outputs[which], maths.accumulator(which)
                cut = in_vectors(scalars_of(outputs), "column", self._size, self._width, problem.guards)
                value = where(
                    kept, mapped("multiply", whole.sums(ix.variable("lane", self._width)), scales[slot]), ZERO
                )
                kb.define("vector", vector)
                stores = outputs_for(kb, with_scalars(outputs, cut))
                store_vector(kb, stores, self._width, {result: casts.cast(value, result.dtype)})
