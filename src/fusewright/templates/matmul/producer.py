"""The producer warpgroup's loads of one pipeline stage: by TMA, by async copies, or computed by its threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.graph import replaced
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read
from fusewright.ir.target import LINE_BYTES
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, read_at
from fusewright.kernel.layout import SharedMatrix
from fusewright.kernel.logic import all_of, at_most, equal, less, negated
from fusewright.kernel.mma import WARPGROUP_WARPS, SharedOperand
from fusewright.kernel.tma import copy_box
from fusewright.ops.pointwise import mapped
from fusewright.templates.epilogue import held, loads_in
from fusewright.templates.matmul.loaders import Loader
from fusewright.templates.matmul.scheduler import Tile, TileScheduler
from fusewright.templates.scalars import with_host_addresses

#: A thread loads this many vectors before it computes on any, and prefetches this many stages ahead.
_IN_FLIGHT, _STAGES_AHEAD = 8, 4


class Operand(NamedTuple):
    """An operand has `size` of its matrix's rows or columns, from `first` on. Number 0 is A."""

    number: int
    loader: Loader
    matrix: SharedMatrix
    first: int
    size: int

    def at(self, stage: Index, mn: Index, k: Index) -> Element:
        return SharedOperand(self.matrix, stage, self.loader.transposed).at(self.first + mn, k)

    def start(self, tile: Tile) -> Index:
        return tile.column if self.number else tile.row


def arrivals(kb: Builder, loaders: Sequence[Loader]) -> int:
    """The number of mbarrier arrivals that complete one pipeline stage."""
    threads = WARPGROUP_WARPS * kb.target.warp_size
    return sum(1 if kind == "tma" else threads for kind in {loader.kind for loader in loaders})


class Producer:
    def __init__(self, scheduler: TileScheduler, operands: Sequence[Operand], cluster: int, fences: bool) -> None:
        """It `fences` if an async MMA reads what its threads store, and the consumers have no fence of their own."""
        self.kb, self.scheduler, self.problem = scheduler.kb, scheduler, scheduler.problem
        self.operands, self.cluster, self.fences = operands, cluster, fences
        self.threads, self.k_step = WARPGROUP_WARPS * self.kb.target.warp_size, operands[0].matrix.block_width
        self.thread = self.kb.let("producer_thread", self.kb.thread, bound=self.threads)

    def load(self, tile: Tile, k: Index, stage: Index, barrier: Element) -> None:
        kb = self.kb
        by_tma, copied, computed = (
            [x for x in self.operands if x.loader.kind == kind] for kind in ("tma", "async copy", "computed")
        )
        self.scheduler.define_batch(tile)
        if by_tma:
            with kb.elected(bool(copied or computed)):
                lines = sum(self._tma_lines(operand, tile) for operand in by_tma)
                kb.call(intrinsics.MBARRIER_EXPECT_BYTES, barrier, lines * LINE_BYTES)
                for operand in by_tma:
                    self._by_tma(operand, tile, k, stage, barrier)
        for operand in copied:
            self._by_async_copies(operand, tile, k, stage)
        for operand in computed:
            self._by_computing(operand, tile, k, stage)
        if copied:
            kb.call(intrinsics.MBARRIER_ARRIVE_AFTER_COPIES, barrier)
        if computed and self.fences:
            kb.call(intrinsics.PROXY_FENCE)
        if computed:
            kb.call(intrinsics.MBARRIER_ARRIVE, barrier)

    def _length(self, operand: Operand) -> Index:
        return self.scheduler.columns if operand.number else self.scheduler.rows

    def _is_trimmed(self, operand: Operand) -> bool:
        """TMA is slow to make zeros, so a box at the edge is only as high as what is there.

        The lines that it leaves alone reach only results that are never stored.
        """
        return not operand.loader.transposed and bool(operand.number or not self.problem.group_end)

    def _tma_lines(self, operand: Operand, tile: Tile) -> Index:
        if not self._is_trimmed(operand):
            return operand.size
        kb, left = self.kb, self._length(operand) - operand.start(tile)
        return kb.let("lines", kb.maximum(0, kb.minimum(left, operand.size)))

    def _by_tma(self, operand: Operand, tile: Tile, k: Index, stage: Index, barrier: Element) -> None:
        """The blocks of a cluster take turns to multicast the boxes of B."""
        kb, array, sharing = self.kb, operand.loader.array, self.cluster if operand.number else 1
        assert array
        height = operand.size * min(len(self.problem.b), sharing) // sharing
        height = self.k_step if operand.loader.transposed else height
        last_height = ((self.problem.columns if operand.number else self.problem.rows) - 1) % height + 1
        for box in range(0, operand.size, height):
            start, rank = operand.start(tile) + box, (operand.first + box) // height % sharing
            left, is_trimmed = self._length(operand) - start, self._is_trimmed(operand)
            origin = {"mn": start, "k": k} | {name: ix.open_variable(name) for name in list(array.shape)[2:]}
            is_mine = equal(ix.variable("cx", sharing), rank)
            may_be_outside = is_trimmed and (box > 0 or (not operand.number and self.cluster > 1))
            with kb.when(all_of(is_mine, not may_be_outside or less(0, left))):
                whole, last = (array.tensor_map(n, self.problem.spec.tf32) for n in (height, last_height))
                edge = (at_most(left, height), last) if is_trimmed and last != whole else None
                copy_box(kb, operand.at(stage, box, 0), array, whole, origin, barrier, sharing, edge)

    def _is_whole(self, operand: Operand) -> bool:
        """Whether the last vector along the contiguous axis is."""
        mn = self.problem.columns if operand.number else self.problem.rows
        extent = self.problem.guards.resolve(mn if operand.loader.transposed else self.problem.depth)
        return ix.content(extent) % operand.loader.width == 0

    def _vector(self, operand: Operand, tile: Tile, k: Index, stage: Index, number: Index) -> tuple[Element, Index]:
        """Defines the variables of one of the thread's vectors, which stay inside the operand.

        Gives the vector's place in the stage, and how many of its elements exist, which may be negative.
        """
        kb, width, transposed = self.kb, operand.loader.width, operand.loader.transposed
        line, in_line = ix.divide(number * self.threads + self.thread, self.k_step // width)
        mn, in_k = line, in_line * width
        if transposed:
            mn, in_k = line // self.k_step * self.k_step + in_k, line % self.k_step
        kb.define("mn", kb.minimum(operand.start(tile) + mn, self._length(operand) - 1))
        kb.define("k", kb.minimum(k + in_k, self.scheduler.depth - 1))
        kb.define("vector", ix.open_variable("mn" if transposed else "k") // width)
        left = tile.k_end - k - in_k
        if transposed and not self._is_whole(operand):
            along_mn = self._length(operand) - ix.open_variable("vector") * width
            left = kb.let("left", kb.select(less(0, left), along_mn, 0))
        lane = ix.variable("lane", width)
        return operand.at(stage, mn + lane, in_k) if transposed else operand.at(stage, mn, in_k + lane), left

    def _regrouped(self, x: Index, read: Element, transposed: bool) -> Node:
        """The index as what is the same in all of a tile's steps, which the compiler then hoists, plus the rest."""
        kb, moving = self.kb, "k" if transposed else "vector"
        fixed = ix.polynomial(term for term in ix.terms(x) if moving not in ix.variables(ix.polynomial([term])))
        return mapped("add", *(kb.apply(intrinsics.OPAQUE, kb.offset(part, read.args)) for part in (fixed, x - fixed)))

    def _in_bounds(self, read: Element, transposed: bool) -> list[Node]:
        """The read's masks as tests with no branch. One unsigned comparison serves both ends of a range."""
        kb, left, tests = self.kb, list(read.when), list[Node]()
        while left:
            low = left.pop(0)
            high = next((x for x in left if not ix.varies(low + x) and ix.nonnegative(-1 - low - x)), None)
            if high is None:
                operands = self._regrouped(low, read, transposed), kb.offset(0)
                tests.append(mapped("less", *operands))
            else:
                left.remove(high)
                operands = self._regrouped(-1 - low, read, transposed), kb.offset(-1 - low - high)
                tests.append(kb.apply(intrinsics.IS_BELOW, *operands, dtype=dt.bool_))
        return tests

    def _vectors(self, operand: Operand) -> int:
        """The number that each thread loads."""
        return operand.size * self.k_step // (self.threads * operand.loader.width)

    def _by_async_copies(self, operand: Operand, tile: Tile, k: Index, stage: Index) -> None:
        kb, loader, count = self.kb, operand.loader, self._vectors(operand)
        read = with_host_addresses(kb, [loader.value])[0]
        assert isinstance(read, Read)
        read, size = read_at(read, {"lane": 0}), read.dtype.itemsize
        for number in kb.serial("copy", count, unrolled_by=count if count <= 4 * _IN_FLIGHT else _IN_FLIGHT):
            dest, left = self._vector(operand, tile, k, stage, number)
            wanted = all_of(less(0, left), *self._in_bounds(read, loader.transposed))
            offset, wanted = kb.evaluate("source", [self._regrouped(read.at[0], read, loader.transposed), wanted])
            dest, source = read_at(dest, {"lane": 0}), read.source[kb.let("source_offset", offset)]
            if self._is_whole(operand):
                kb.call(intrinsics.ASYNC_COPY, loader.width * size, dest, source, wanted)
            else:
                live_bytes = kb.select(wanted, kb.minimum(left * size, loader.width * size), 0)
                kb.call(intrinsics.ASYNC_COPY_PREFIX, loader.width * size, dest, source, live_bytes)

    def _by_computing(self, operand: Operand, tile: Tile, k: Index, stage: Index) -> None:
        kb, loader, count = self.kb, operand.loader, self._vectors(operand)
        value = with_host_addresses(kb, [loader.value])[0]
        loads = loads_in([value], loader.width)
        together = math.gcd(count, _IN_FLIGHT // (2 if sum(load.words for load in loads) > 4 else 1))
        for batch in kb.serial("load_batch", count // together):
            registers = {load: load.registers(kb, together) for load in loads}
            for number in kb.unroll("load", together):
                self._vector(operand, tile, k, stage, batch * together + number)
                for load in loads:
                    load.issue(kb, registers[load], number)
                    if load.lanes > 1 and not loader.transposed:  # the pipeline cannot hide this loader's waits
                        ahead = read_at(load.read, {"lane": _STAGES_AHEAD * self.k_step})
                        kb.call(intrinsics.PREFETCH_ANYWHERE, ahead)
            for number in kb.unroll("load", together):
                dest, left = self._vector(operand, tile, k, stage, batch * together + number)
                computed = kb.fragment("computed", value.dtype, loader.width)
                for lane in kb.vector(loader.width):
                    kb.store(computed[lane], replaced([value], held(registers, number))[value])
                with kb.when(negated(less(0, left))):
                    kb.fill(kb.words(computed), 0)
                for lane in kb.vector(loader.width):
                    kb.store(dest, computed[lane])
