"""A CPU's sort. Each thread sorts whole rows: a short one by counting, and a long one by radix."""

from __future__ import annotations

import os
from collections.abc import Iterator

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.sorting import Search, Sort
from fusewright.ir.target import Target
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, Program
from fusewright.kernel.logic import less
from fusewright.ops import keys
from fusewright.ops.casts import cast
from fusewright.ops.keys import with_constant
from fusewright.ops.pointwise import mapped
from fusewright.schedule.auto.tiling import power_of_two
from fusewright.templates.sort.problem import Problem, SortKernel
from fusewright.templates.sort.search import search_program

#: Up to this length, comparing every pair in SIMD lanes is quicker than a radix sort's passes over its histograms.
_LONGEST_COUNTED = 192
#: The bytes of the keys that are ranked together, in a few registers.
_RANKED_BYTES = 128
#: A block sorts about this many elements, so that drawing it costs little.
_BLOCK_ELEMENTS = 4096
#: Two copies of a row of up to this length fit a worker's stack. A longer one is sorted in the scratch buffer.
_LONGEST_ON_STACK = 8192
#: The bits of a digit. The second saves a pass, once a row is long enough to repay its larger histogram.
_SHORT_DIGIT_BITS, _LONG_DIGIT_BITS = 8, 11
_WORD_BITS = 32


def _rows(kb: Builder, problem: Problem, each: Index) -> Iterator[Index]:
    """The block's share of the rows."""
    each = kb.parameter("block_rows", each)
    end = kb.let("end", kb.minimum((kb.block + 1) * each, kb.parameter("rows", problem.rows)))
    for row in kb.stepping("next_row", kb.block * each, end, 1):
        yield kb.let("row_number", row, problem.rows)


def _counting_program(problem: Problem, target: Target) -> Program:
    """An element's place is the number of elements that precede it."""
    assert isinstance(problem.op, Sort)
    kb, order, length = Builder(target, True), problem.op.order, problem.before.length
    each = max(1, _BLOCK_ELEMENTS // problem.guards.value(length))
    signed = dt.int32 if keys.key_dtype(order) is dt.uint32 else dt.int64  # SIMD units compare these best
    lanes = min(_RANKED_BYTES // signed.itemsize, power_of_two(problem.guards.value(length)))
    row_keys = kb.registers("keys", signed, _LONGEST_COUNTED)
    indices = kb.registers("indices", dt.int32, _LONGEST_COUNTED)
    kb.fill(row_keys, 0)

    def is_inverted(i: Index, j: Index) -> Node:
        """1 if element i comes before j, and has the greater key."""
        return mapped("bitwise_and", cast(less(i, j), signed), cast(mapped("less", row_keys[j], row_keys[i]), signed))

    for row in _rows(kb, problem, each):
        for column in kb.vector(length):
            key = keys.key_of(problem.operand(kb, 0, row, column), order)
            kb.store(row_keys[column], cast(with_constant("bitwise_xor", key, 1 << signed.bits - 1), signed))
        for first in kb.stepping("first", 0, length, lanes):
            ranks, end = kb.registers("ranks", signed, lanes), kb.let("end", kb.minimum(first + lanes, length))
            for lane in kb.vector(lanes):  # each starts at its own place, and moves past those that are out of order
                kb.store(ranks[lane], cast(kb.scalar(first + lane), signed))
            for other in kb.serial("earlier", end):
                for lane in kb.vector(lanes):
                    kb.update(ranks[lane], "subtract", is_inverted(other, first + lane))
            for other in kb.stepping("later", first, length, 1):
                for lane in kb.vector(lanes):
                    kb.update(ranks[lane], "add", is_inverted(first + lane, other))
            for i in kb.serial("i", end - first):
                kb.store(indices[kb.let("rank", cast(ranks[i], dt.int32))], kb.scalar(first + i))
        for column in kb.serial("place", problem.after.length):
            index = kb.let("source", indices[column], length)
            problem.store(kb, row, column, problem.known(problem.operand(kb, 0, row, index), kb.scalar(index)))
    return kb.program(ix.ceil_div(problem.rows, each))


class _RadixSort:
    """Items move between two copies of a row. An item is 32 bits of a key above an index, so wider keys take two
    rounds.
    """

    def __init__(self, problem: Problem, target: Target) -> None:
        assert isinstance(problem.op, Sort)
        self.problem, self.order, self.length = problem, problem.op.order, problem.before.length
        self.kb = kb = Builder(target, True)
        if problem.guards.at_most(self.length, _LONGEST_ON_STACK):
            self.each: Index = max(1, _BLOCK_ELEMENTS // problem.guards.value(self.length))
            self.blocks = ix.ceil_div(problem.rows, self.each)
            self.items = kb.registers("items", dt.uint64, 2 * _LONGEST_ON_STACK)
        else:
            self.blocks = problem.guards.minimum(problem.rows, os.cpu_count() or 1)
            self.each = ix.ceil_div(problem.rows, self.blocks)
            self.items = kb.scratch(dt.uint64, self.blocks * 2 * self.length)
        is_short = problem.guards.prefers(2 * self.length, 1 << _LONG_DIGIT_BITS)
        most_bits = _SHORT_DIGIT_BITS if is_short else _LONG_DIGIT_BITS
        bits = min(self.order.bits, _WORD_BITS)
        self.digits = -(-bits // most_bits)
        self.digit_bits = -(-bits // self.digits)
        self.counts = kb.registers("counts", dt.int32, self.digits, 1 << self.digit_bits)
        self.side = kb.variable("side", 0)  # the copy that has the items

    def _item(self, column: Index, is_other: bool = False) -> Element:
        first = 0 if self.items.space == "local" else 2 * self.kb.block
        return self.items[(first + (1 - self.side if is_other else self.side)) * self.length + column]

    def _index(self, column: Index) -> Index:
        return self.kb.let("source", cast(self._item(column), dt.int32), self.length)

    def _key(self, row: Index, column: Index) -> Node:
        return cast(keys.key_of(self.problem.operand(self.kb, 0, row, column), self.order), dt.uint64)

    def _set(self, column: Index, word: Node, index: Index) -> None:
        high, low = with_constant("bitwise_left_shift", word, _WORD_BITS), cast(self.kb.scalar(index), dt.uint64)
        self.kb.store(self._item(column), mapped("bitwise_or", high, low))

    def _count(self, item: Node, digit: int) -> Element:
        """The counter for one digit of an item."""
        value = keys.bit_field(item, _WORD_BITS + digit * self.digit_bits, self.digit_bits)
        return self.counts[digit, self.kb.let("value", value)]

    def _round(self) -> None:
        kb = self.kb
        for number in kb.vector(self.counts.size):
            kb.store(self.counts[number], 0)
        for column in kb.serial("position", self.length):
            item = kb.value("item", self._item(column))
            for digit in range(self.digits):
                kb.update(self._count(item, digit), "add", kb.scalar(1))
        for number in range(self.digits):
            alike = kb.let("alike", self._count(self._item(0), number))
            with kb.when(less(alike, self.length)):  # a digit that all items share takes no pass
                self._pass(number)

    def _pass(self, digit: int) -> None:
        kb, total = self.kb, self.kb.variable("total", 0)
        for value in kb.serial("bin", 1 << self.digit_bits, unrolled_by=4):
            count = kb.let("count", self.counts[digit, value])
            kb.store(self.counts[digit, value], kb.scalar(total))
            kb.assign(total, total + count)
        for column in kb.serial("position", self.length, unrolled_by=4):
            item = kb.value("item", self._item(column))
            counter = self._count(item, digit)
            place = kb.let("place", counter)
            kb.store(counter, kb.scalar(place + 1))
            kb.store(self._item(place, is_other=True), item)
        kb.assign(self.side, 1 - self.side)

    def _second_round(self, row: Index) -> None:
        """Sorts by the keys' high words, unless those are all equal."""
        kb = self.kb

        def high_word(column: Index) -> Node:
            return with_constant("bitwise_right_shift", self._key(row, column), _WORD_BITS)

        first, differing = kb.value("first", high_word(0)), kb.registers("differing", dt.uint64, 1)[0]
        kb.store(differing, 0)
        for column in kb.serial("position", self.length):
            kb.update(differing, "bitwise_or", mapped("bitwise_xor", high_word(column), first))
        with kb.when(with_constant("not_equal", differing, 0)):
            for column in kb.serial("position", self.length):
                index = self._index(column)
                self._set(column, high_word(index), index)
            self._round()

    def _store(self, row: Index) -> None:
        """An element is read again, unless its item has all of its bits."""
        kb, problem, dtype = self.kb, self.problem, self.problem.op.args[0].dtype
        for column in kb.serial("place", problem.after.length):
            index = self._index(column)
            if dtype.kind == "f" or self.order.bits > _WORD_BITS:
                value = problem.operand(kb, 0, row, index)
            else:
                key = cast(with_constant("bitwise_right_shift", self._item(column), _WORD_BITS), dt.uint32)
                value = keys.element_of(key, dtype, self.order)
            problem.store(kb, row, column, problem.known(value, kb.scalar(index)))

    def program(self) -> Program:
        kb, problem = self.kb, self.problem
        for row in _rows(kb, problem, self.each):
            for column in kb.vector(self.length):
                self._set(column, self._key(row, column), column)
            self._round()
            if self.order.bits > _WORD_BITS:
                self._second_round(row)
            self._store(row)
        return kb.program(self.blocks)


def configurations(problem: Problem, target: Target) -> list[SortKernel]:
    if isinstance(problem.op, Search):
        return [SortKernel(problem, target, "binary search", search_program)]
    if problem.before.reductions or problem.before.outputs or problem.after.reductions:
        raise ScheduleError("on the CPU, a sort fuses only with pointwise ops whose results it uses or makes.")
    is_wide = problem.op.args[0].dtype.bits > _WORD_BITS  # fewer such keys fit a vector, and compare more slowly
    if problem.guards.at_most(problem.before.length, _LONGEST_COUNTED // (3 if is_wide else 1)):
        return [SortKernel(problem, target, "rank sort", _counting_program)]
    return [SortKernel(problem, target, "radix sort", lambda *args: _RadixSort(*args).program())]
