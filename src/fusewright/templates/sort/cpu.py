"""A CPU's sort. A thread finds a row's indices, by counting in a short row and by radix in a long one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.sorting import Search, Sort
from fusewright.ir.target import Target
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, Program
from fusewright.kernel.logic import less, where
from fusewright.ops import keys
from fusewright.ops.casts import cast
from fusewright.ops.keys import with_constant
from fusewright.ops.pointwise import mapped
from fusewright.templates.sort.problem import Problem, SortKernel
from fusewright.templates.sort.search import search_program

#: Up to this length, comparing every pair in SIMD lanes is quicker than a radix sort's passes over its histograms.
_LONGEST_COUNTED = 192
_LANES = 16
#: A block sorts about this many elements, so that drawing it costs little.
_BLOCK_ELEMENTS = 4096
#: Two copies of a row of up to this length fit a worker's stack. A longer one is sorted in the scratch buffer.
_LONGEST_ON_STACK = 16384
_DIGIT_BITS, _WORD_BITS = 8, 32


def _rows(kb: Builder, problem: Problem, each: Index) -> Iterator[Index]:
    each = kb.parameter("block_rows", each)
    end = kb.let("end", kb.minimum((kb.block + 1) * each, kb.parameter("rows", problem.rows)))
    for row in kb.stepping("next_row", kb.block * each, end, 1):
        yield kb.let("row_number", row, problem.rows)


def _store_row(kb: Builder, problem: Problem, row: Index, index_at: Callable[[Index], Node]) -> None:
    for column in kb.serial("place", problem.after.length):
        index = kb.let("source", index_at(column), problem.before.length)
        problem.store(kb, row, column, problem.known(problem.operand(kb, 0, row, index), kb.scalar(index)))


def _counting_program(problem: Problem, target: Target) -> Program:
    """An element's place is the number of elements that precede it."""
    assert isinstance(problem.op, Sort)
    kb, order, length = Builder(target, True), problem.op.order, problem.before.length
    each = max(1, _BLOCK_ELEMENTS // problem.guards.value(length))
    row_keys = kb.registers("keys", keys.key_dtype(order), _LONGEST_COUNTED)
    indices = kb.registers("indices", dt.int32, _LONGEST_COUNTED)
    kb.fill(row_keys, 0)
    for row in _rows(kb, problem, each):
        for column in kb.vector(length):
            kb.store(row_keys[column], keys.key_of(problem.operand(kb, 0, row, column), order))
        for first in kb.stepping("first", 0, length, _LANES):
            ranks = kb.registers("ranks", row_keys.dtype, _LANES)
            kb.fill(ranks, 0)
            end = kb.let("end", kb.minimum(first + _LANES, length))
            for begin, stop, ties in ((0, first, True), (first, end, None), (end, length, False)):
                for other in kb.stepping("other", begin, stop, 1):
                    for lane in kb.vector(_LANES):
                        pair = row_keys[other], row_keys[first + lane]
                        wins_tie = less(other, first + lane) if ties is None else constant(ties, dt.bool_)
                        precedes = where(wins_tie, mapped("less_equal", *pair), mapped("less", *pair))
                        kb.store(ranks[lane], where(precedes, with_constant("add", ranks[lane], 1), ranks[lane]))
            for i in kb.serial("i", end - first):
                kb.store(indices[kb.let("rank", cast(ranks[i], dt.int32))], kb.scalar(first + i))
        _store_row(kb, problem, row, indices.__getitem__)
    return kb.program(ix.ceil_div(problem.rows, each))


def _radix_program(problem: Problem, target: Target) -> Program:
    """An item is 32 bits of a key above its index, so wider keys take two rounds. It skips digits that never vary."""
    assert isinstance(problem.op, Sort)
    kb, order, length, guards = Builder(target, True), problem.op.order, problem.before.length, problem.guards
    if guards.at_most(length, _LONGEST_ON_STACK):
        each: Index = max(1, _BLOCK_ELEMENTS // guards.value(length))
        base: Index = 0
        blocks = ix.ceil_div(problem.rows, each)
        items = kb.registers("items", dt.uint64, 2 * _LONGEST_ON_STACK)
    else:
        blocks = guards.minimum(problem.rows, os.cpu_count() or 1)
        each, base = ix.ceil_div(problem.rows, blocks), kb.block * 2 * length
        items = kb.scratch(dt.uint64, blocks * 2 * length)
    places = kb.registers("places", dt.int32, 1 << _DIGIT_BITS)
    for row in _rows(kb, problem, each):
        side = kb.variable("side", 0)  # which of the two copies has the items

        def item(column: Index, side: Index = side) -> Element:
            return items[base + side * length + column]

        def key_at(column: Index, row: Index = row) -> Node:
            return cast(keys.key_of(problem.operand(kb, 0, row, column), order), dt.uint64)

        def packed(word: Node, index: Node) -> Node:
            return mapped("bitwise_or", with_constant("bitwise_left_shift", word, _WORD_BITS), cast(index, dt.uint64))

        differing, first_key = kb.registers("differing", dt.uint64, 1)[0], kb.value("first_key", key_at(0))
        kb.store(differing, 0)
        for column in kb.serial("position", length):
            key = kb.value("key", key_at(column))
            kb.store(item(column), packed(key, kb.scalar(column)))
            kb.update(differing, "bitwise_or", mapped("bitwise_xor", key, first_key))
        for word in range(0, order.bits, _WORD_BITS):
            if word:
                with kb.when(with_constant("not_equal", with_constant("bitwise_right_shift", differing, word), 0)):
                    for column in kb.serial("position", length):
                        index = kb.let("source", cast(item(column), dt.int32), length)
                        high = with_constant("bitwise_right_shift", key_at(index), word)
                        kb.store(item(column), packed(high, kb.scalar(index)))
            for shift in range(0, min(order.bits - word, _WORD_BITS), _DIGIT_BITS):
                with kb.when(with_constant("not_equal", keys.field_of(differing, word + shift, _DIGIT_BITS), 0)):
                    _radix_pass(kb, places, length, item, lambda place: item(place, 1 - side), _WORD_BITS + shift)  # noqa: B023
                    kb.assign(side, 1 - side)
        _store_row(kb, problem, row, lambda column: cast(item(column), dt.int32))
    return kb.program(blocks)


def _radix_pass(
    kb: Builder,
    places: Buffer,
    length: Index,
    source: Callable[[Index], Element],
    dest: Callable[[Index], Element],
    shift: int,
) -> None:
    def digits() -> Iterator[tuple[Node, Element]]:
        for column in kb.serial("position", length, unrolled_by=2):
            item = kb.value("item", source(column))
            yield item, places[kb.let("digit", keys.field_of(item, shift, _DIGIT_BITS))]

    for digit in kb.vector(1 << _DIGIT_BITS):
        kb.store(places[digit], 0)
    for _, counter in digits():
        kb.update(counter, "add", kb.scalar(1))
    total = kb.variable("total", 0)
    for digit in kb.serial("digit", 1 << _DIGIT_BITS, unrolled_by=4):
        count = kb.let("count", places[digit])
        kb.store(places[digit], kb.scalar(total))
        kb.assign(total, total + count)
    for item, next_place in digits():
        place = kb.let("place", next_place)
        kb.store(next_place, kb.scalar(place + 1))
        kb.store(dest(place), item)


def configurations(problem: Problem, target: Target) -> list[SortKernel]:
    if isinstance(problem.op, Search):
        return [SortKernel(problem, target, "binary search", search_program)]
    if problem.before.reductions or problem.before.outputs or problem.after.reductions:
        raise ScheduleError("on the CPU, a sort fuses only with pointwise ops whose results it uses or makes.")
    if problem.guards.at_most(problem.before.length, _LONGEST_COUNTED):
        return [SortKernel(problem, target, "rank sort", _counting_program)]
    return [SortKernel(problem, target, "radix sort", _radix_program)]
