"""A GPU's radix sort of long rows: one kernel counts all digits, and one kernel for each digit moves the elements."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.sorting import MOST_DIGIT_BITS, DigitCounts, Order, RadixPass
from fusewright.ir.target import Target
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Program
from fusewright.kernel.logic import all_of, any_of, at_most, equal, less
from fusewright.ops.casts import cast
from fusewright.ops.keys import bit_field, key_of, with_constant
from fusewright.ops.pointwise import mapped
from fusewright.templates.sort.problem import Problem

#: There is one for each value of a digit.
THREADS = 1 << MOST_DIGIT_BITS
#: The elements that a thread holds. With fewer, the work for each value of the digit would outweigh theirs.
_ITEMS = 16
#: The look-back loads the statuses of this many tiles at a time.
_WINDOW = 4
#: The blocks that share an SM. Its registers hold one fewer with indices, and one fewer with 64-bit elements.
_RESIDENT = 4


def _digit(value: Node, order: Order, digit: Node) -> Node:
    key = key_of(value, order)
    shift = with_constant("multiply", digit, order.digit_bits)
    shift = with_constant("bitwise_and", shift, key.dtype.bits - 1)  # which spares a test for too great a shift
    return bit_field(mapped("bitwise_right_shift", key, cast(shift, key.dtype)), 0, order.digit_bits)


def lanes_in(kb: Builder, mask: Node) -> Index:
    return kb.let("count", kb.apply(intrinsics.POPCOUNT, mask, dtype=dt.int32))


def lanes_before(kb: Builder, mask: Node) -> Index:
    """How many of the mask's lanes come before this one."""
    ones = constant(dt.limits(mask.dtype)[1], mask.dtype)
    later = mapped("bitwise_left_shift", ones, cast(kb.scalar(kb.lane), mask.dtype))
    return lanes_in(kb, mapped("bitwise_and", mask, mapped("bitwise_invert", later)))


def sum_before(kb: Builder, count: Index) -> Index:
    """The sum of the earlier threads' counts. Before it runs again, the block must pass a barrier."""
    width, warps = kb.target.warp_size, kb.threads // kb.target.warp_size

    def running(own: Index | Node, lanes: int) -> Index:
        total = kb.variable("total", own)
        for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
            other = kb.let("other", kb.apply(intrinsics.FROM_LANE, total, kb.maximum(kb.lane - distance, 0)))
            kb.assign(total, kb.select(at_most(distance, kb.lane), total + other, total))
        return total

    in_warp, of_warps = running(count, width), kb.shared("of_warps", dt.int32, warps)
    kb.store(of_warps[kb.warp], kb.scalar(in_warp), equal(kb.lane, width - 1))
    kb.barrier()
    totals = running(of_warps[kb.lane % warps], warps)
    through_warp = kb.let("through_warp", kb.apply(intrinsics.FROM_LANE, totals, kb.warp))
    return kb.let("sum_before", through_warp - kb.let("own", of_warps[kb.warp]) + in_warp - count)


def counting_program(problem: Problem, target: Target) -> Program:
    """Each block counts one part of a row in shared memory."""
    op, length = problem.op, problem.before.length
    assert isinstance(op, DigitCounts)
    kb, order, tile = Builder(target, problem.wide_index, THREADS), op.order, THREADS * _ITEMS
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
            column = kb.let("position", kb.minimum(first + i * THREADS, end - 1), length)
            kb.store(values[i], problem.operand(kb, 0, row, column))
        for i in kb.unroll("i", _ITEMS):
            with kb.when(less(first + i * THREADS, end)):
                for digit in range(order.digits):
                    found = kb.let("bin", _digit(values[i], order, kb.scalar(digit)), order.radix)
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
        self.kb = kb = Builder(target, problem.wide_index, THREADS)
        self.warps, self.size = THREADS // target.warp_size, THREADS * _ITEMS
        self.tiles = problem.rows * ix.ceil_div(problem.before.length, self.size)
        self.status = kb.scratch(dt.int32, self.tiles * self.radix + 1)
        self.counts = kb.shared("counts", dt.int32, self.warps, self.radix)
        self.length, self.rows = kb.parameter("length", problem.before.length), kb.parameter("rows", problem.rows)
        self.digit = kb.parameter("digit_number", self.op.digit, least=0)  # so that the passes share a binary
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

    def _loads(self, position: int, dest: Buffer, is_full: bool) -> None:
        """Loads an argument's items. Those past the row's end repeat its last."""
        kb, length = self.kb, self.problem.before.length
        first = kb.let("first", self.tile * self.size + self._slot(0), length)
        for i in kb.unroll("i", _ITEMS):
            column = first + i * kb.target.warp_size
            column = column if is_full else kb.let("position", kb.minimum(column, self.length - 1), length)
            is_given = position < len(self.op.args)
            kb.store(dest[i], self.problem.operand(kb, position, self.row, column) if is_given else kb.scalar(column))

    def _rank_in_warp(self, digit: Index) -> Index:
        """How many of the warp's earlier elements have this digit. It counts the present ones too."""
        kb, lanes = self.kb, dt.unsigned(self.kb.target.warp_size)
        peers = kb.value("peers", kb.apply(intrinsics.MATCH, self.op.order.digit_bits, digit, dtype=lanes))
        rank, seen = lanes_before(kb, peers), kb.let("seen", self.counts[kb.warp, digit])
        kb.call(intrinsics.WARP_BARRIER)
        kb.store(self.counts[kb.warp, digit], kb.scalar(seen + lanes_in(kb, peers)), equal(rank, 0))
        kb.call(intrinsics.WARP_BARRIER)
        return seen + rank

    def _status(self, tiles_back: Index = 0) -> Node:
        return self.status[(self.number - tiles_back * self.rows) * self.radix + self.kb.thread]

    def _digit_start(self) -> Index:
        """Where the digit's run starts in the whole row."""
        kb, bins = self.kb, self.op.order.digits * self.radix
        total = kb.variable("in_row", 0)
        with kb.when(self.has_digit):
            for part in kb.unroll("part", ix.content(self.op.args[1].shape[-1]) // bins):
                count = self.problem.operand(kb, 1, self.row, part * bins + self.digit * self.radix + kb.thread)
                kb.assign(total, total + kb.let("count", count))
        return sum_before(kb, total)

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
        values = kb.registers("values", dtype, _ITEMS)
        digits, ranks, indices = (kb.registers(name, dt.int32, _ITEMS) for name in ("digits", "ranks", "indices"))
        fills_tile = at_most(self.size, self.live)
        for is_full in kb.either(fills_tile):
            self._loads(0, values, is_full)
            for i in kb.unroll("i", _ITEMS):  # the last digit keeps what lies past the row's end at the tile's end
                found = _digit(values[i], self.op.order, kb.scalar(self.digit))
                kb.store(digits[i], kb.select(any_of(is_full, less(self._slot(i), self.live)), found, self.radix - 1))
        for i in kb.unroll("i", _ITEMS):
            digit = kb.let("digit", digits[i], self.radix)
            kb.store(ranks[i], kb.apply(intrinsics.OPAQUE, self._rank_in_warp(digit) * self.radix + digit))
        for is_full in kb.either(fills_tile) if problem.indices else ():
            self._loads(2, indices, is_full)
        kb.barrier()

        count, start = kb.variable("in_tile", 0), kb.variable("start", 0)
        for warp in self._each_warp():
            kb.assign(count, count + kb.let("count", self.counts[warp, kb.thread]))
        for is_first in kb.either(equal(self.tile, 0)):
            if is_first:
                kb.assign(start, self._digit_start())
            with kb.when(self.has_digit):
                kb.call(intrinsics.STORE_RELAXED, self._status(), -1 - start - count if is_first else count + 1)
        in_tile = sum_before(kb, count)
        running = kb.variable("running", in_tile)
        for warp in self._each_warp():
            own = kb.let("count", self.counts[warp, kb.thread])
            kb.store(self.counts[warp, kb.thread], kb.scalar(running))
            kb.assign(running, running + own)
        kb.barrier()

        staged, staged_digits = kb.shared("staged", dtype, self.size), kb.shared("staged_digits", dt.uint8, self.size)
        staged_indices = kb.shared("staged_indices", dt.int32, self.size if problem.indices else 1)
        for i in kb.unroll("i", _ITEMS):
            rank, digit = ix.divide(kb.let("rank", ranks[i], self.size * self.radix), self.radix)
            place = kb.let("place", self.counts[kb.warp, digit]) + rank
            kb.store(staged[place], values[i])
            kb.store(staged_digits[place], cast(kb.scalar(digit), dt.uint8))
            if problem.indices:
                kb.store(staged_indices[place], indices[i])
        offsets = kb.shared("offsets", dt.int32, self.radix)
        with kb.when(self.has_digit):
            self._look_back(start)
            kb.call(intrinsics.STORE_RELAXED, self._status(), -1 - start - count)
            kb.store(offsets[kb.thread], kb.scalar(start - in_tile))
        kb.barrier()

        for is_full in kb.either(fills_tile):
            for i in kb.serial("i", _ITEMS, unrolled_by=_ITEMS if is_full else 1):
                slot = i * THREADS + kb.thread
                with kb.when(any_of(is_full, less(slot, self.live))):
                    offset = kb.let("offset", offsets[kb.let("digit", cast(staged_digits[slot], dt.int32))])
                    column = kb.let("place", offset + slot, problem.after.length)
                    problem.store(kb, self.row, column, problem.known(staged[slot], staged_indices[slot]))
        return kb.program(self.tiles, resident=_RESIDENT - bool(problem.indices) - (dtype.bits == 64))


def pass_program(problem: Problem, target: Target) -> Program:
    return _Pass(problem, target).program()
