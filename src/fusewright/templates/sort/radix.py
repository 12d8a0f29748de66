"""A GPU's radix sort of long rows: one kernel counts all digits, and one kernel for each digit moves the elements."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.sorting import MOST_DIGIT_BITS, DigitCounts, Order, RadixPass
from fusewright.ir.target import Target
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Program
from fusewright.kernel.logic import all_of, at_most, equal, less, where
from fusewright.ops.casts import cast
from fusewright.ops.keys import field_of, key_of, with_constant
from fusewright.ops.pointwise import mapped
from fusewright.templates.sort.problem import Problem

_THREADS = 1 << MOST_DIGIT_BITS
#: The elements that a thread holds. With fewer, the work for each value of the digit would outweigh theirs.
_ITEMS = 16
#: The look-back loads the statuses of this many tiles at a time.
_WINDOW = 4


def _digit(value: Node, order: Order, digit: int) -> Node:
    return field_of(key_of(value, order), digit * order.digit_bits, order.digit_bits)


def counting_program(problem: Problem, target: Target) -> Program:
    """Each block counts one part of a row in shared memory."""
    op, length = problem.op, problem.before.length
    assert isinstance(op, DigitCounts)
    kb, order, tile = Builder(target, problem.wide_index, _THREADS), op.order, _THREADS * _ITEMS
    parts = ix.content(problem.after.length) // (order.digits * order.radix)
    row, part = kb.let("row_number", kb.block // parts, problem.rows), kb.let("part", kb.block % parts, parts)
    counts, end = kb.shared("counts", dt.int32, order.digits, order.radix), kb.parameter("length", length)

    def own_bins() -> Iterator[Index]:
        with kb.when(less(kb.thread, order.radix)):
            yield from (digit * order.radix + kb.thread for digit in kb.unroll("digit", order.digits))

    for number in own_bins():
        kb.store(counts[number], 0)
    kb.barrier()
    for tile_number in kb.stepping("tile", part, kb.parameter("tiles", ix.ceil_div(length, tile)), parts):
        values, first = kb.registers("values", op.args[0].dtype, _ITEMS), tile_number * tile + kb.thread
        for i in kb.unroll("i", _ITEMS):
            column = kb.let("position", kb.minimum(first + i * _THREADS, end - 1), length)
            kb.store(values[i], problem.operand(kb, 0, row, column))
        for i in kb.unroll("i", _ITEMS):
            with kb.when(less(first + i * _THREADS, end)):
                for digit in range(order.digits):
                    found = kb.let("bin", _digit(values[i], order, digit), order.radix)
                    kb.value("old", kb.apply(intrinsics.FETCH_ADD, counts[digit, found], 1))
    kb.barrier()
    for number in own_bins():
        problem.store(kb, row, part * order.digits * order.radix + number, problem.known(counts[number], None))
    return kb.program(problem.rows * parts, resident=2)


class _Pass:
    """A block sorts a tile by the digit in shared memory, and stores each digit's run after those of earlier tiles.

    Thread d finds where that is for the digit d, by decoupled look-back. A status is 0 until its tile has counted,
    then the tile's count plus 1, and at last the complement of the place where the tile's run ends.
    """

    def __init__(self, problem: Problem, target: Target) -> None:
        assert isinstance(problem.op, RadixPass)
        self.problem, self.op, self.radix = problem, problem.op, problem.op.order.radix
        self.kb = kb = Builder(target, problem.wide_index, _THREADS)
        self.warps, self.size = _THREADS // target.warp_size, _THREADS * _ITEMS
        self.tiles = problem.rows * ix.ceil_div(problem.before.length, self.size)
        self.status = kb.scratch(dt.int32, self.tiles * self.radix + 1)
        self.counts = kb.shared("counts", dt.int32, self.warps, self.radix)
        self.length, self.rows = kb.parameter("length", problem.before.length), kb.parameter("rows", problem.rows)
        self.has_digit = less(kb.thread, self.radix)
        # Tiles are drawn in order, so each that this one waits for has started. Rows take turns, so few wait at all.
        drawn = kb.shared("drawn", dt.int32, 1)
        with kb.when(equal(kb.thread, 0)):
            kb.store(drawn[0], kb.apply(intrinsics.FETCH_ADD, self.status[self.tiles * self.radix], 1))
        for warp in self._each_warp():
            kb.store(self.counts[warp, kb.thread], 0)
        kb.barrier()
        self.number = kb.let("number", drawn[0])
        self.tile = kb.let("tile", kb.divide(self.number, self.rows))
        self.row = kb.let("row_number", self.number - self.tile * self.rows, problem.rows)
        self.live = kb.let("live", self.length - self.tile * self.size)

    def _each_warp(self) -> Iterator[Index]:
        with self.kb.when(self.has_digit):
            yield from self.kb.unroll("w", self.warps)

    def _slot(self, i: Index) -> Index:
        """Where a thread's item lies in the tile. Each warp has consecutive elements."""
        return (self.kb.warp * _ITEMS + i) * self.kb.target.warp_size + self.kb.lane

    def _column(self, slot: Index) -> Index:
        column = self.kb.minimum(self.tile * self.size + slot, self.length - 1)
        return self.kb.let("position", column, self.problem.before.length)

    def _digit(self, value: Node, slot: Index) -> Index:
        """Elements past the row's end have the last digit, and so stay at the end of the tile."""
        digit = _digit(value, self.op.order, self.op.digit)
        return self.kb.let("digit", self.kb.select(less(slot, self.live), digit, self.radix - 1), self.radix)

    def _rank_in_warp(self, digit: Index) -> Node:
        """How many of the warp's earlier elements have this digit. It counts the present ones too."""
        kb, lanes = self.kb, dt.unsigned(self.kb.target.warp_size)
        zero, ones = constant(0, lanes), constant(dt.limits(lanes)[1], lanes)
        peers: Node = ones
        for bit in range(self.op.order.digit_bits):
            is_set = with_constant("not_equal", with_constant("bitwise_and", kb.scalar(digit), 1 << bit), 0)
            votes = kb.apply(intrinsics.BALLOT, is_set, dtype=lanes)
            peers = mapped("bitwise_and", peers, mapped("bitwise_xor", votes, where(is_set, zero, ones)))
        peers = kb.value("peers", peers)
        later_lanes = mapped("bitwise_left_shift", ones, cast(kb.scalar(kb.lane), lanes))
        earlier = mapped("bitwise_and", peers, mapped("bitwise_invert", later_lanes))
        rank = kb.let("rank", kb.apply(intrinsics.POPCOUNT, earlier, dtype=dt.int32))
        seen = kb.let("seen", self.counts[kb.warp, digit])
        kb.call(intrinsics.WARP_BARRIER)
        count = kb.let("count", kb.apply(intrinsics.POPCOUNT, peers, dtype=dt.int32))
        kb.store(self.counts[kb.warp, digit], kb.scalar(seen + count), equal(rank, 0))
        kb.call(intrinsics.WARP_BARRIER)
        return kb.scalar(seen + rank)

    def _sum_before(self, count: Index) -> Index:
        """The sum of the earlier threads' counts."""
        kb, width = self.kb, self.kb.target.warp_size
        total, of_warps = kb.variable("total", count), kb.shared("of_warps", dt.int32, self.warps)
        for distance in (1 << bit for bit in range(width.bit_length() - 1)):
            other = kb.let("other", kb.apply(intrinsics.FROM_LANE, total, kb.maximum(kb.lane - distance, 0)))
            kb.assign(total, kb.select(at_most(distance, kb.lane), total + other, total))
        kb.store(of_warps[kb.warp], kb.scalar(total), equal(kb.lane, width - 1))
        kb.barrier()
        for warp in kb.unroll("w", self.warps - 1):
            kb.assign(total, kb.select(less(warp, kb.warp), total + kb.let("other", of_warps[warp]), total))
        return kb.let("sum_before", total - count)

    def _status(self, tiles_back: Index = 0) -> Node:
        return self.status[(self.number - tiles_back * self.rows) * self.radix + self.kb.thread]

    def _digit_start(self) -> Index:
        """Where the digit's run starts in the whole row."""
        kb, bins = self.kb, self.op.order.digits * self.radix
        total = kb.variable("in_row", 0)
        with kb.when(self.has_digit):
            for part in kb.unroll("part", ix.content(self.op.args[1].shape[-1]) // bins):
                count = self.problem.operand(kb, 1, self.row, part * bins + self.op.digit * self.radix + kb.thread)
                kb.assign(total, total + kb.let("count", count))
        return self._sum_before(total)

    def _look_back(self, start: Index) -> None:
        kb = self.kb
        back = kb.variable("back", 1)  # the tile to add next; once the sum is whole, one before the row's first
        with kb.loop(at_most(back, self.tile)):
            statuses, first = kb.registers("statuses", dt.int32, _WINDOW), kb.let("first", back)
            for i in kb.unroll("i", _WINDOW):
                place = self._status(kb.let("distance", kb.minimum(first + i, self.tile)))
                kb.store(statuses[i], kb.apply(intrinsics.LOAD_RELAXED, place))
            for i in kb.unroll("i", _WINDOW):
                status = kb.let("status", statuses[i])
                with kb.when(all_of(equal(back, first + i), at_most(back, self.tile), less(0, status))):
                    kb.assign_all([start, back], [start + status - 1, back + 1])
                with kb.when(all_of(equal(back, first + i), at_most(back, self.tile), less(status, 0))):
                    kb.assign_all([start, back], [start - status - 1, self.tile + 1])
            with kb.when(equal(back, first)):
                kb.call(intrinsics.SPIN)

    def program(self) -> Program:
        kb, problem, dtype = self.kb, self.problem, self.op.args[0].dtype
        values, ranks = kb.registers("values", dtype, _ITEMS), kb.registers("ranks", dt.int32, _ITEMS)
        for i in kb.unroll("i", _ITEMS):
            kb.store(values[i], problem.operand(kb, 0, self.row, self._column(self._slot(i))))
        for i in kb.unroll("i", _ITEMS):
            kb.store(ranks[i], self._rank_in_warp(self._digit(values[i], self._slot(i))))
        kb.barrier()

        count, start = kb.variable("in_tile", 0), kb.variable("start", 0)
        for warp in self._each_warp():
            kb.assign(count, count + kb.let("count", self.counts[warp, kb.thread]))
        for is_first in kb.either(equal(self.tile, 0)):
            if is_first:
                kb.assign(start, self._digit_start())
            with kb.when(self.has_digit):
                kb.call(intrinsics.STORE_RELAXED, self._status(), -1 - start - count if is_first else count + 1)
        in_tile = self._sum_before(count)
        running = kb.variable("running", in_tile)
        for warp in self._each_warp():
            own = kb.let("count", self.counts[warp, kb.thread])
            kb.store(self.counts[warp, kb.thread], kb.scalar(running))
            kb.assign(running, running + own)
        kb.barrier()

        staged = kb.shared("staged", dtype, self.size)
        indices = kb.shared("indices", dt.int32, self.size if problem.indices else 1)
        for i in kb.unroll("i", _ITEMS):
            slot = self._slot(i)
            place = kb.let("place", mapped("add", self.counts[kb.warp, self._digit(values[i], slot)], ranks[i]))
            kb.store(staged[place], values[i])
            if problem.indices:
                column = self._column(slot)
                kb.store(
                    indices[place], problem.operand(kb, 2, self.row, column) if self.op.digit else kb.scalar(column)
                )
        offsets = kb.shared("offsets", dt.int32, self.radix)
        with kb.when(self.has_digit):
            self._look_back(start)
            kb.call(intrinsics.STORE_RELAXED, self._status(), -1 - start - count)
            kb.store(offsets[kb.thread], kb.scalar(start - in_tile))
        kb.barrier()

        for i in kb.unroll("i", _ITEMS):
            slot = i * _THREADS + kb.thread
            value = kb.value("value", staged[slot])
            offset = kb.let("offset", offsets[self._digit(value, slot)])
            column = kb.let("place", kb.minimum(offset + slot, self.length - 1), problem.after.length)
            known = problem.known(value, problem.indices and indices[slot])
            problem.store(kb, self.row, column, known, less(slot, self.live))
        return kb.program(self.tiles, resident=3 if dtype.bits < 64 else 2)


def pass_program(problem: Problem, target: Target) -> Program:
    return _Pass(problem, target).program()
