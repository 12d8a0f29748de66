"""The producer warpgroup's loads of one pipeline stage: by TMA, by async copies, or computed by its threads."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import replaced, with_replacements
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read
from fusewright.ir.target import LINE_BYTES
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, read_at, reads_in, varying
from fusewright.kernel.layout import SharedMatrix
from fusewright.kernel.logic import all_of, at_most, equal, less, negated
from fusewright.kernel.mma import WARPGROUP_WARPS, SharedOperand
from fusewright.kernel.tma import copy_box
from fusewright.ops.pointwise import mapped
from fusewright.templates.epilogue import held, loads_in
from fusewright.templates.matmul.dequantizing import Dequantizer
from fusewright.templates.matmul.loaders import Loader
from fusewright.templates.matmul.scheduler import Tile, TileScheduler
from fusewright.templates.scalars import with_host_addresses

#: A thread loads this many vectors before it computes on any, and prefetches this many stages ahead.
_IN_FLIGHT, _STAGES_AHEAD = 8, 4
#: Up to this many async copies of a thread are unrolled, so that each can keep its address in registers.
_MOST_UNROLLED = 4 * _IN_FLIGHT


class Operand(NamedTuple):
    """An operand has `size` of its matrix's rows or columns, from `first` on. Number 0 is A.

    The `sharing` blocks of a cluster take turns to multicast its boxes.
    """

    number: int
    loader: Loader
    matrix: SharedMatrix
    first: int
    size: int
    sharing: int

    def at(self, stage: Index, mn: Index, k: Index) -> Element:
        return SharedOperand(self.matrix, stage, self.loader.transposed).at(self.first + mn, k)

    def start(self, tile: Tile) -> Index:
        return tile.column if self.number else tile.row


def arrivals(kb: Builder, loaders: Sequence[Loader]) -> int:
    """The number of mbarrier arrivals that complete one pipeline stage."""
    threads = WARPGROUP_WARPS * kb.target.warp_size
    kinds = {"computed" if loader.tile else loader.kind for loader in loaders}
    return sum(1 if kind == "tma" else threads for kind in kinds)


class Producer:
    def __init__(
        self, scheduler: TileScheduler, operands: Sequence[Operand], cluster: int, fences: bool, elects: bool
    ) -> None:
        """It `fences` if an async MMA reads what its threads store, and the consumers have no fence of their own.

        It `elects` a thread to start TMA, unless only one thread runs it anyway.
        """
        self.kb, self.scheduler, self.problem = scheduler.kb, scheduler, scheduler.problem
        self.operands, self.cluster, self.fences, self.elects = operands, cluster, fences, elects
        self.is_ragged = self.problem.spec.grouped == "terms"
        self.lookups: list[dict[Element, Buffer]] = []  # for each operand, its indices and masks in the current step
        self.dequantizers: list[tuple[Operand, Dequantizer]] = []
        self.threads, self.k_step = WARPGROUP_WARPS * self.kb.target.warp_size, operands[0].matrix.block_width
        self.thread = self.kb.let("producer_thread", self.kb.thread, bound=self.threads)

    def steps_by_channels(self, tile: Tile, channels: Index) -> Iterator[Index]:
        """Loops over a convolution's taps within each block of channels, so that their pixels stay in L2."""
        kb, channels = self.kb, self.kb.parameter("channels", channels)
        for first in kb.stepping("first_channel", 0, channels, self.k_step):
            yield from kb.stepping("k_first", first, tile.k_end, channels)

    def steps(self, tile: Tile) -> Iterator[Index]:
        """Loops over the first K of each step. In a group along K, the first step is the short one, not the last.

        A gather's indices are loaded once for the tile, or one step ahead if they vary along K.
        """
        kb, first = self.kb, tile.k_begin
        if self.is_ragged:
            length = kb.let("group_depth", kb.maximum(0, tile.k_end - tile.k_begin))
            first = tile.k_end - ix.ceil_div(length, self.k_step) * self.k_step
        ahead = [self._lookup_registers(operand) for operand in self.operands]
        for operand, lookups in zip(self.operands, ahead, strict=True):
            self._look_up(operand, tile, first, lookups)
        self.dequantizers = [(x, self._dequantizer(x, tile)) for x in self.operands if x.loader.tile]
        self._load_words(tile, first)
        for k in kb.stepping("k_first", first, tile.k_end, self.k_step):
            for _, dequantizer in self.dequantizers:
                dequantizer.advance()
            self._load_words(tile, k + self.k_step)
            self.lookups = list(ahead)
            for operand, lookups in zip(self.operands, ahead, strict=True):
                if varying(list(lookups), "k"):
                    current = self.lookups[operand.number] = self._lookup_registers(operand)
                    for read, registers in lookups.items():
                        kb.copy(current[read], registers)
                    self._look_up(operand, tile, k + self.k_step, lookups)
            yield k

    def _dequantizer(self, operand: Operand, tile: Tile) -> Dequantizer:
        assert operand.loader.tile
        lines = operand.size, operand.start(tile), self._length(operand)
        return Dequantizer(self.kb, operand.loader.tile, self.thread, self.threads, *lines)

    def _load_words(self, tile: Tile, k: Index) -> None:
        for _, dequantizer in self.dequantizers:
            with self.kb.scope():
                self.scheduler.define_batch(tile)
                dequantizer.load(k, self.scheduler.depth)

    def _lines(self, operand: Operand) -> int:
        """A thread's vectors lie in this many rows of the operand, which they take in turn."""
        if not operand.loader.transposed:
            return self._vectors(operand)
        return max(1, self.k_step**2 // (self.threads * operand.loader.width))

    def _lookup_registers(self, operand: Operand) -> dict[Element, Buffer]:
        """Registers for each read of an index or a mask, of which a gather has one for each row."""
        kb, loader = self.kb, operand.loader
        if loader.kind != "async copy" or self._vectors(operand) > _MOST_UNROLLED:
            return {}
        read, wanted = with_host_addresses(kb, [loader.value, loader.wanted])
        direct = (x for x in reads_in([*read.args, wanted]) if not x.args and not varying([x], "vector"))
        return {x: kb.registers("looked_up", x.dtype, self._lines(operand)) for x in direct}

    def _look_up(self, operand: Operand, tile: Tile, k: Index, lookups: dict[Element, Buffer]) -> None:
        for number in self.kb.unroll("line", self._lines(operand)) if lookups else ():
            self.scheduler.define_batch(tile)
            self._vector(operand, tile, k, 0, number)
            for read, registers in lookups.items():
                self.kb.store(registers[number], read)

    def load(self, tile: Tile, k: Index, stage: Index, barrier: Element) -> None:
        kb = self.kb
        by_tma, copied, computed = (
            [x for x in self.operands if x.loader.kind == kind] for kind in ("tma", "async copy", "computed")
        )
        self.scheduler.define_batch(tile)
        if by_tma:
            with kb.elected(self.elects):
                lines = sum(self._tma_lines(operand, tile) for operand in by_tma)
                kb.call(intrinsics.MBARRIER_EXPECT_BYTES, barrier, lines * LINE_BYTES)
                for operand in by_tma:
                    (self._by_boxes if operand.loader.boxes else self._by_tma)(operand, tile, k, stage, barrier)
        for operand in copied:
            self._by_async_copies(operand, tile, k, stage)
        for operand in computed:
            self._by_computing(operand, tile, k, stage)
        for operand, dequantizer in self.dequantizers:
            dequantizer.store(k, functools.partial(operand.at, stage))
        if copied:
            kb.call(intrinsics.MBARRIER_ARRIVE_AFTER_COPIES, barrier)
        if computed and self.fences:
            kb.call(intrinsics.PROXY_FENCE)
        if computed or self.dequantizers:
            kb.call(intrinsics.MBARRIER_ARRIVE, barrier)

    def _length(self, operand: Operand) -> Index:
        return self.scheduler.columns if operand.number else self.scheduler.rows

    def _is_trimmed(self, operand: Operand) -> bool:
        """TMA is slow to make zeros, so a box at the edge is only as high as what is there.

        The lines that it leaves alone reach only results that are never stored.
        """
        is_plain = not operand.loader.transposed and not operand.loader.boxes
        return is_plain and bool(operand.number or not self.problem.group_end)

    def _tma_lines(self, operand: Operand, tile: Tile) -> Index:
        if not self._is_trimmed(operand):
            return operand.size
        kb, left = self.kb, self._length(operand) - operand.start(tile)
        return kb.let("lines", kb.maximum(0, kb.minimum(left, operand.size)))

    def _box_lines(self, operand: Operand) -> tuple[int, int]:
        """The height of the operand's boxes, and the number of blocks that take turns to multicast them."""
        sharing, boxes = operand.sharing, operand.loader.boxes
        if operand.loader.transposed or (boxes and boxes.is_square):
            return self.k_step, sharing
        return operand.size * min(len(self.problem.b) if operand.number else 1, sharing) // sharing, sharing

    def _by_boxes(self, operand: Operand, tile: Tile, k: Index, stage: Index, barrier: Element) -> None:
        """A box that starts beyond the operand repeats its first one. A box of zeros starts beyond the last axis."""
        kb, boxes, (height, sharing) = self.kb, operand.loader.boxes, self._box_lines(operand)
        assert boxes
        tensor_map, (last, beyond) = (
            boxes.array.tensor_map(height, self.problem.spec.tf32),
            [*boxes.array.shape.items()][-1],
        )
        for box in range(0, operand.size, height):
            with kb.when(equal(ix.variable("cx", sharing), (operand.first + box) // height % sharing)):
                start = operand.start(tile) + box
                kb.define("mn", kb.select(less(start, self._length(operand)), start, 0))
                kb.define("k", k)
                is_inside = all_of(*(less(x, 0) for x in boxes.when))
                origin: dict[str, Index | Node] = {
                    **boxes.origin,
                    last: kb.select(is_inside, boxes.origin[last], beyond),
                }
                dest = operand.at(stage, box, 0)
                copy_box(kb, dest, boxes.array, tensor_map, origin, barrier, sharing, offsets=boxes.offsets)

    def _by_tma(self, operand: Operand, tile: Tile, k: Index, stage: Index, barrier: Element) -> None:
        kb, array, (height, sharing) = self.kb, operand.loader.array, self._box_lines(operand)
        assert array
        last_height = ((self.problem.columns if operand.number else self.problem.rows) - 1) % height + 1
        along_k = {"k": k}
        if self.is_ragged:
            first = kb.let("k_in_group", kb.maximum(k, tile.k_begin))
            along_k = {"k": first, "in_step": k - first}
        for box in range(0, operand.size, height):
            start, rank = operand.start(tile) + box, (operand.first + box) // height % sharing
            left, is_trimmed = self._length(operand) - start, self._is_trimmed(operand)
            origin = {name: ix.open_variable(name) for name in array.shape} | {"mn": start} | along_k
            is_mine = equal(ix.variable("cx", sharing), rank)
            may_be_outside = is_trimmed and (box > 0 or sharing < self.cluster)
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
        kb.define("k", kb.minimum(kb.maximum(k + in_k, 0) if self.is_ragged else k + in_k, self.scheduler.depth - 1))
        kb.define("vector", ix.open_variable("mn" if transposed else "k") // width)
        left = k + in_k - tile.k_begin + 1 if self.is_ragged else tile.k_end - k - in_k
        if self.problem.spec.grouped == "rows" and not operand.number:  # the next group's rows are not worth loading
            left = kb.let("left", kb.select(less(tile.row + mn, tile.row_end), left, 0))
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
        scalars, size = with_host_addresses(kb, [loader.value, loader.wanted]), loader.value.dtype.itemsize
        for number in kb.serial("copy", count, unrolled_by=count if count <= _MOST_UNROLLED else _IN_FLIGHT):
            dest, left = self._vector(operand, tile, k, stage, number)
            line = number % self._lines(operand)
            known: dict[Node, Node] = {x: registers[line] for x, registers in self.lookups[operand.number].items()}
            read, wanted = with_replacements(scalars, known)
            assert isinstance(read, Read)
            read = read_at(read, {"lane": 0})
            wanted = all_of(less(0, left), wanted, *self._in_bounds(read, loader.transposed))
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
