"""A GPU's radix select. A block holds a row's keys in registers, and finds the k-th digit by digit."""

from __future__ import annotations

from fusewright.ir import dtypes as dt
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.sorting import Select
from fusewright.ir.target import MOST_THREADS, Target
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Program
from fusewright.kernel.logic import all_of, any_of, at_most, equal, less, where
from fusewright.ops.casts import cast
from fusewright.ops.keys import key_dtype, key_of, with_constant
from fusewright.ops.pointwise import mapped
from fusewright.schedule.auto.tiling import power_of_two
from fusewright.templates.sort.problem import Problem
from fusewright.templates.sort.radix import THREADS, lanes_before, lanes_in, sum_before

#: The keys that a thread holds if the block has enough threads. Few rows cannot fill the SMs, so they take the second.
_ITEMS, _FEW_ITEMS = 16, 4


class _Select:
    """It takes each key whose leading bits are below `prefix`, and the first `wanted` whose bits equal it."""

    def __init__(self, problem: Problem, target: Target) -> None:
        assert isinstance(problem.op, Select)
        self.problem, self.order, guards = problem, problem.op.order, problem.guards
        room = guards.room(problem.before.length)
        each = _FEW_ITEMS if guards.prefers(problem.rows, target.sm_count) else _ITEMS
        threads = min(max(THREADS, power_of_two(room / each)), MOST_THREADS)
        self.items = -(-room // threads)
        guards.at_most(problem.before.length, self.items * threads)
        guards.prefers(problem.before.length, self.items * threads // 2)
        self.kb = kb = Builder(target, problem.wide_index, threads)
        self.row = kb.let("row_number", kb.block, problem.rows)
        self.keys = kb.registers("keys", key_dtype(self.order), self.items)
        self.prefix = kb.registers("prefix", self.keys.dtype, 1)[0]
        kb.store(self.prefix, 0)
        self.shift = kb.variable("shift", self.order.digits * self.order.digit_bits)  # the bits that follow the prefix
        self.wanted = kb.variable("wanted", kb.parameter("count", problem.after.length))

    def _column(self, i: Index) -> Index:
        """Each warp has consecutive elements."""
        return (self.kb.warp * self.items + i) * self.kb.target.warp_size + self.kb.lane

    def _load(self) -> None:
        """Past the row's end the keys are the greatest, so none of those is taken."""
        kb, length = self.kb, self.kb.parameter("length", self.problem.before.length)
        greatest = constant((1 << self.order.bits) - 1, self.keys.dtype)
        for i in kb.unroll("i", self.items):
            column = kb.let("position", kb.minimum(self._column(i), length - 1), self.problem.before.length)
            key = key_of(self.problem.operand(kb, 0, self.row, column), self.order)
            kb.store(self.keys[i], where(less(self._column(i), length), key, greatest))

    def _leading(self, i: Index) -> Node:
        shift = with_constant("bitwise_and", self.kb.scalar(self.shift), self.keys.dtype.bits - 1)
        return mapped("bitwise_right_shift", self.keys[i], cast(shift, self.keys.dtype))

    def _find_prefix(self) -> None:
        """Adds digits until every key with the prefix is wanted, or the prefix is a whole key."""
        kb, bits, radix = self.kb, self.order.digit_bits, self.order.radix
        counts, chosen = kb.shared("counts", dt.int32, radix), kb.shared("chosen", dt.int32, 3)
        with kb.loop(less(0, self.shift)):
            kb.assign(self.shift, self.shift - bits)
            kb.store(counts[kb.thread], 0, less(kb.thread, radix))
            kb.store(self.prefix, with_constant("bitwise_left_shift", self.prefix, bits))
            kb.barrier()
            for i in kb.unroll("i", self.items):
                digit = kb.value("digit", mapped("bitwise_xor", self._leading(i), self.prefix))
                with kb.when(with_constant("less", digit, radix)):
                    kb.value("old", kb.apply(intrinsics.FETCH_ADD, counts[kb.let("bin", cast(digit, dt.int32))], 1))
            kb.barrier()
            count = kb.variable("in_bin", 0)
            with kb.when(less(kb.thread, radix)):
                kb.assign(count, counts[kb.thread])
            before = sum_before(kb, count)
            with kb.when(all_of(less(before, self.wanted), at_most(self.wanted, before + count))):
                for place, number in enumerate((kb.thread, self.wanted - before, count)):
                    kb.store(chosen[place], kb.scalar(number))
            kb.barrier()
            kb.update(self.prefix, "bitwise_or", cast(chosen[0], self.prefix.dtype))
            kb.assign(self.wanted, chosen[1])
            kb.break_if(equal(self.wanted, kb.let("with_prefix", chosen[2])))

    def _in_earlier_warps(self, test: str) -> Index:
        """A variable with the number of their keys whose leading bits compare so with the prefix."""
        kb, count = self.kb, self.kb.variable("count", 0)
        for i in kb.unroll("i", self.items):
            kb.assign(count, kb.select(mapped(test, self.keys[i], self.prefix), count + 1, count))
        return kb.variable("earlier", kb.apply(intrinsics.FROM_LANE, sum_before(kb, count), 0))

    def program(self) -> Program:
        kb, problem, lanes = self.kb, self.problem, dt.unsigned(self.kb.target.warp_size)
        self._load()
        self._find_prefix()
        for i in kb.unroll("i", self.items):
            kb.store(self.keys[i], self._leading(i))
        below, ties = self._in_earlier_warps("less"), self._in_earlier_warps("equal")
        for i in kb.unroll("i", self.items):
            is_below, is_tie = (mapped(test, self.keys[i], self.prefix) for test in ("less", "equal"))
            of_below = kb.value("of_below", kb.apply(intrinsics.BALLOT, is_below, dtype=lanes))
            of_ties = kb.value("of_ties", kb.apply(intrinsics.BALLOT, is_tie, dtype=lanes))
            with kb.when(with_constant("not_equal", mapped("bitwise_or", of_below, of_ties), 0)):
                earlier_ties = ties + lanes_before(kb, of_ties)
                taken = below + lanes_before(kb, of_below) + kb.let("taken", kb.minimum(earlier_ties, self.wanted))
                with kb.when(any_of(is_below, all_of(is_tie, less(earlier_ties, self.wanted)))):
                    place = kb.let("place", taken, problem.after.length)
                    problem.store(kb, self.row, place, problem.known(kb.scalar(self._column(i)), None))
                kb.assign_all([below, ties], [below + lanes_in(kb, of_below), ties + lanes_in(kb, of_ties)])
        return kb.program(problem.rows, resident=MOST_THREADS // kb.threads)


def select_program(problem: Problem, target: Target) -> Program:
    return _Select(problem, target).program()
