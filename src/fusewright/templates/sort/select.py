"""A GPU's radix select. A block finds the key of its row's k-th element digit by digit, and then lists the first k."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.ir import dtypes as dt
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.sorting import Select
from fusewright.ir.target import MOST_THREADS, Target
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Program
from fusewright.kernel.logic import all_of, any_of, at_most, equal, less
from fusewright.ops.casts import cast
from fusewright.ops.keys import field_of, key_dtype, key_of, with_constant
from fusewright.ops.pointwise import mapped
from fusewright.templates.sort.problem import Problem
from fusewright.templates.sort.radix import THREADS, block_sums

#: The elements that a thread loads at a time.
_ITEMS = 4
#: A tile's two counts share a word, one in each half.
_HALF = 1 << 16


class _Select:
    """It takes each key whose leading bits are below `prefix`, and the first `wanted` whose bits equal it."""

    def __init__(self, problem: Problem, target: Target) -> None:
        assert isinstance(problem.op, Select)
        self.problem, self.order, guards = problem, problem.op.order, problem.guards
        threads = THREADS
        if guards.prefers(problem.rows, 2 * target.sm_count):  # few rows cannot fill the SMs, so each gets more threads
            threads = min(max(threads, 1 << (guards.value(problem.before.length) // _ITEMS).bit_length()), MOST_THREADS)
        self.kb = kb = Builder(target, problem.wide_index, threads)
        self.row, self.length = (
            kb.let("row_number", kb.block, problem.rows),
            kb.parameter("length", problem.before.length),
        )
        self.prefix = kb.registers("prefix", key_dtype(self.order), 1)[0]
        kb.store(self.prefix, 0)
        self.shift = kb.variable("shift", self.order.digits * self.order.digit_bits)  # the bits that follow the prefix
        self.wanted = kb.variable("wanted", kb.parameter("count", problem.after.length))

    def _leading(self, first: Index, step: int) -> Iterator[tuple[Index, Node, Node]]:
        """Loads a thread's items. Then it yields each one's column, its key's leading bits, and whether it exists."""
        kb = self.kb
        values = kb.registers("values", self.problem.op.args[0].dtype, _ITEMS)
        for i in kb.unroll("i", _ITEMS):
            column = kb.let("position", kb.minimum(first + i * step, self.length - 1), self.problem.before.length)
            kb.store(values[i], self.problem.operand(kb, 0, self.row, column))
        shift = cast(with_constant("bitwise_and", kb.scalar(self.shift), self.prefix.dtype.bits - 1), self.prefix.dtype)
        for i in range(_ITEMS):
            leading = kb.value("leading", mapped("bitwise_right_shift", key_of(values[i], self.order), shift))
            yield first + i * step, leading, less(first + i * step, self.length)

    def _find_prefix(self) -> None:
        """Adds digits until every element with the prefix is wanted, or the key is whole."""
        kb, bits, radix = self.kb, self.order.digit_bits, self.order.radix
        counts, chosen = kb.shared("counts", dt.int32, radix), kb.shared("chosen", dt.int32, 3)
        with kb.loop(less(0, self.shift)):
            kb.assign(self.shift, self.shift - bits)
            kb.store(counts[kb.thread], 0, less(kb.thread, radix))
            kb.barrier()
            for first in kb.stepping("first", kb.thread, self.length, kb.threads * _ITEMS):
                for _, leading, exists in self._leading(first, kb.threads):
                    matches = mapped("equal", with_constant("bitwise_right_shift", leading, bits), self.prefix)
                    with kb.when(all_of(exists, matches)):
                        counter = counts[kb.let("digit", field_of(leading, 0, bits))]
                        kb.value("old", kb.apply(intrinsics.FETCH_ADD, counter, 1))
            kb.barrier()
            count = kb.variable("in_bin", 0)
            with kb.when(less(kb.thread, radix)):
                kb.assign(count, counts[kb.thread])
            before, _ = block_sums(kb, count)
            with kb.when(all_of(less(before, self.wanted), at_most(self.wanted, before + count))):
                for place, number in enumerate((kb.thread, self.wanted - before, count)):
                    kb.store(chosen[place], kb.scalar(number))
            kb.barrier()
            longer = with_constant("bitwise_left_shift", self.prefix, bits)
            kb.store(self.prefix, mapped("bitwise_or", longer, cast(chosen[0], self.prefix.dtype)))
            kb.assign(self.wanted, chosen[1])
            kb.break_if(equal(self.wanted, kb.let("with_prefix", chosen[2])))

    def program(self) -> Program:
        kb, problem = self.kb, self.problem
        self._find_prefix()
        below, ties = kb.variable("below", 0), kb.variable("ties", 0)  # among the earlier tiles' elements
        for tile in kb.stepping("tile", 0, self.length, kb.threads * _ITEMS):
            marks: dict[Index, Index] = {}
            for column, leading, exists in self._leading(tile + kb.thread * _ITEMS, 1):
                is_below, is_tie = (all_of(exists, mapped(test, leading, self.prefix)) for test in ("less", "equal"))
                marks[column] = kb.let("mark", kb.select(is_below, 1, kb.select(is_tie, _HALF, 0)))
            before, total = block_sums(kb, sum(marks.values()))
            for column, mark in marks.items():
                earlier = kb.let("earlier", before, _HALF * _HALF)
                with kb.when(any_of(equal(mark, 1), all_of(less(1, mark), less(ties + earlier // _HALF, self.wanted)))):
                    taken_ties = kb.let("taken_ties", kb.minimum(ties + earlier // _HALF, self.wanted))
                    place = kb.let("place", below + earlier % _HALF + taken_ties, problem.after.length)
                    problem.store(kb, self.row, place, problem.known(kb.scalar(column), None))
                before = earlier + mark
            total = kb.let("in_tile", total, _HALF * _HALF)
            kb.assign_all([below, ties], [below + total % _HALF, ties + total // _HALF])
            kb.barrier()
        return kb.program(problem.rows, resident=MOST_THREADS // kb.threads)


def select_program(problem: Problem, target: Target) -> Program:
    return _Select(problem, target).program()
