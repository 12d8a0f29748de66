"""Kernels of binary searches: `Search` itself, and the merge that ranks each element among sorted runs."""

from __future__ import annotations

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.sorting import Merge, Search
from fusewright.ir.target import Target
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Program
from fusewright.kernel.logic import all_of, any_of, equal, less, negated
from fusewright.ops.casts import cast
from fusewright.ops.keys import key_of
from fusewright.ops.pointwise import mapped
from fusewright.templates.scalars import LONGEST
from fusewright.templates.sort.problem import Problem

#: Searches wait for memory, so four large blocks fill an SM. A merge has few elements, which small blocks spread out.
_SEARCH_THREADS, _MERGE_THREADS = 512, 128
#: Each probe waits for the one before it, so a thread interleaves this many searches.
_GPU_SEARCHES, _CPU_SEARCHES, _MERGE_SEARCHES = 2, 16, 16
#: A CPU's block takes this many turns, so that drawing a block costs little.
_CPU_TURNS = 64


def search_program(problem: Problem, target: Target) -> Program:
    """It probes where the textbook search does, so it agrees with other libraries even on rows that are not sorted."""
    op, queries = problem.op, problem.rows * problem.after.length
    assert isinstance(op, Search)
    threads, searches, turns = (_SEARCH_THREADS, _GPU_SEARCHES, 1) if target.is_gpu else (1, _CPU_SEARCHES, _CPU_TURNS)
    kb = Builder(target, problem.wide_index, threads)
    length, count = kb.parameter("length", problem.before.length), kb.parameter("queries", queries)

    def place(turn: Index, search: Index) -> tuple[Index, Index, Node]:
        number = kb.let("number", ((kb.block * turns + turn) * searches + search) * threads + kb.thread)
        row, column = ix.divide(kb.let("query", kb.minimum(number, count - 1), queries), problem.after.length)
        return row, column, less(number, count)

    for turn in kb.serial("turn", turns):
        kb.break_if(all_of(turns > 1, negated(place(turn, 0)[2])))
        wanted = kb.registers("wanted", op.args[1].dtype, searches)
        rows, low, counts = (kb.registers(name, dt.int32, searches) for name in ("rows", "low", "counts"))
        kb.fill(low, 0)
        kb.fill(counts, kb.scalar(length))
        for i in kb.unroll("i", searches):
            row, column, _ = place(turn, i)
            kb.store(rows[i], kb.scalar(row))
            kb.store(wanted[i], problem.operand(kb, 1, row, column))
        left = kb.variable("left", length)  # the most elements that any search has left
        with kb.loop(less(0, left)):
            for i in kb.unroll("i", searches):
                begin, size = kb.let("begin", low[i]), kb.let("size", counts[i], LONGEST)
                middle = kb.let("middle", kb.minimum(begin + size // 2, length - 1), problem.before.length)
                probe = problem.operand(kb, 0, kb.let("row_number", rows[i], problem.rows), middle)
                is_beyond = mapped("less" if op.right else "less_equal", wanted[i], probe)
                # It is a number, since a branch on it could not be predicted.
                right = kb.let("goes_right", cast(all_of(negated(is_beyond), less(0, size)), dt.int32), 2)
                kb.store(low[i], kb.scalar(begin + right * (size // 2 + 1)))
                kb.store(counts[i], kb.scalar((size - right) // 2))
            kb.assign(left, left // 2)
        for i in kb.unroll("i", searches):
            row, column, live = place(turn, i)
            problem.store(kb, row, column, problem.known(low[i], None), live)
    return kb.program(ix.ceil_div(queries, threads * searches * turns), resident=4)


def merge_program(problem: Problem, target: Target) -> Program:
    """An element's place is its place in its own run, plus the number that precede it in each other run."""
    op, length = problem.op, problem.after.length
    assert isinstance(op, Merge)
    kb, padded = Builder(target, problem.wide_index, _MERGE_THREADS), problem.before.length
    tiles, runs = ix.ceil_div(padded, _MERGE_THREADS), kb.parameter("runs", padded // op.run)
    per_row = kb.parameter("tiles", tiles)
    row = kb.let("row_number", kb.divide(kb.block, per_row), problem.rows)
    column = kb.let("position", (kb.block - row * per_row) * _MERGE_THREADS + kb.thread, padded)
    value, own = kb.value("value", problem.operand(kb, 0, row, column)), kb.let("own_run", column // op.run)
    key, rank = kb.value("key", key_of(value, op.order)), kb.variable("rank", column % op.run)
    index = problem.indices and mapped("add", kb.scalar(own * op.run), problem.operand(kb, 1, row, column))
    for first in kb.stepping("first_run", 0, runs, _MERGE_SEARCHES):
        found = kb.registers("found", dt.int32, _MERGE_SEARCHES)
        for i in kb.unroll("i", _MERGE_SEARCHES):
            kb.store(found[i], mapped("multiply", kb.minimum(first + i, runs - 1), kb.scalar(op.run)))
        left = kb.variable("left", op.run)  # the steps halve, and the last one comes twice
        with kb.loop(less(0, left)):
            step = kb.let("step", kb.maximum(left // 2, 1))
            for i in kb.unroll("i", _MERGE_SEARCHES):
                start = kb.let("start", found[i])
                other = key_of(problem.operand(kb, 0, row, kb.let("probe", start + step - 1, padded)), op.order)
                wins_tie = all_of(less(first + i, own), mapped("equal", other, key))
                kb.store(found[i], kb.select(any_of(mapped("less", other, key), wins_tie), start + step, start))
            kb.assign(left, left // 2)
        for i in kb.unroll("i", _MERGE_SEARCHES):
            counts = all_of(less(first + i, runs), negated(equal(first + i, own)))
            kb.assign(rank, kb.select(counts, rank + kb.let("end", found[i]) - (first + i) * op.run, rank))
    with kb.when(less(rank, kb.parameter("length", length))):  # the padding comes last
        problem.store(kb, row, kb.let("place", rank, length), problem.known(value, index))
    return kb.program(problem.rows * tiles, resident=2)
