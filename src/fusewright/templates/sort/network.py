"""A GPU's sort or top-k of short rows, by sorting networks in registers.

Each thread sorts runs of its elements, and keeps the first half of each merge. Then the row's threads merge their runs
by bitonic steps, and drop the second half of any run that is longer than the result. The network is not stable, so
it sorts each key together with its index. Shared memory holds the row meanwhile, and then the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import constant, with_replacements
from fusewright.ir.index import Index
from fusewright.ir.nodes import Map, Node, Primitive
from fusewright.ir.sorting import Sort
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.kernel import intrinsics
from fusewright.kernel.allreduce import warp_reduce
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, Program, scalars_at
from fusewright.kernel.logic import FALSE, TRUE, all_of, any_of, at_most, equal, less, where
from fusewright.ops import keys
from fusewright.ops.casts import cast
from fusewright.ops.keys import with_constant
from fusewright.ops.pointwise import PRIMITIVES, mapped
from fusewright.schedule.auto.tiling import power_of_two
from fusewright.templates.epilogue import held, issue_all, loads_in, store_vector
from fusewright.templates.scalars import in_vectors, scalars_of, values_of, with_host_addresses, with_scalars
from fusewright.templates.sort.problem import Problem, RowPass

#: An item is a key and perhaps an index, in one or two unsigned words. The first word is the more significant.
Item: TypeAlias = Sequence[Node]

#: A thread's run is at least a vector. A longer one than the second would take too long to compile.
_VECTOR, _LONGEST_RUN = 4, 16
#: A thread that drops most of its elements takes this many, since steps between threads cost twice as much.
_MOST_ELEMENTS = 32
#: A block has at least this many threads, which is a warp for each of an SM's schedulers.
_BLOCK_THREADS = 128
#: A row has the first number of threads if each gets two vectors, so that they load whole sectors, and at most the
#: second, beyond which the exchanges between warps cost more than they gain. So many threads also share an SM.
_COALESCING_THREADS, _MOST_ROW_THREADS = 4, 512
_WORD_BITS = 32


def _odd_even_merge_sort(size: int) -> Iterator[tuple[int, int]]:
    """The comparators of Batcher's network for a power of two."""
    for half in (1 << level for level in range(size.bit_length() - 1)):
        for stride in (half >> level for level in range(half.bit_length())):
            for i in range(size - stride):
                is_in_step = (i - stride % half) // stride % 2 == 0
                if is_in_step and i // (2 * half) == (i + stride) // (2 * half):
                    yield i, i + stride


def _bitonic_merge(size: int) -> Iterator[tuple[int, int]]:
    for stride in (size >> level for level in range(1, size.bit_length())):
        yield from ((i, i + stride) for i in range(size) if not i & stride)


def _joined(item: Item) -> Node:
    """Two 32-bit words as one number, which takes the fewest instructions to compare."""
    high, low = (cast(word, dt.uint64) for word in item)
    return mapped("bitwise_or", with_constant("bitwise_left_shift", high, _WORD_BITS), low)


def _precedes(a: Item, b: Item) -> Node:
    if len(a) == 1:
        return mapped("less", a[0], b[0])
    if a[0].dtype is dt.uint64:
        return where(mapped("equal", a[0], b[0]), mapped("less", a[1], b[1]), mapped("less", a[0], b[0]))
    return mapped("less", _joined(a), _joined(b))


def _chosen(a: Item, b: Item, wants_first: Node) -> list[Node]:
    """The item that comes first if that is wanted, and else the other."""
    if len(a) == 1 and a[0].dtype is dt.uint32:
        return [where(wants_first, mapped("minimum", a[0], b[0]), mapped("maximum", a[0], b[0]))]
    keeps = mapped("equal", _precedes(a, b), wants_first)
    return [where(keeps, x, y) for x, y in zip(a, b, strict=True)]


class _Run:
    """A thread's items."""

    def __init__(self, kb: Builder, dtypes: Sequence[dt.DType], size: int) -> None:
        self.kb, self.size, self.words = kb, size, [kb.registers("items", dtype, size) for dtype in dtypes]

    def __getitem__(self, i: Index) -> list[Element]:
        return [words[i] for words in self.words]

    def assign(self, items: Mapping[Index, Item]) -> None:
        """Computes all of the items before it stores any."""
        computed = self.kb.evaluate("word", [word for item in items.values() for word in item])
        for dest, word in zip((dest for i in items for dest in self[i]), computed, strict=True):
            self.kb.store(dest, word)

    def compare(self, comparators: Iterator[tuple[int, int]]) -> None:
        for i, j in comparators:
            self.assign({i: _chosen(self[i], self[j], TRUE), j: _chosen(self[i], self[j], FALSE)})


class _Tile(NamedTuple):
    """A row has `threads`, and each takes `runs` runs of `run` elements. The first `kept` elements end in order."""

    threads: int
    runs: int
    run: int
    kept: int


def _tile_for(problem: Problem, target: Target) -> _Tile:
    guards, length = problem.guards, problem.before.length
    room, kept = guards.room(length), max(power_of_two(guards.value(problem.after.length)), _VECTOR)
    each = _MOST_ELEMENTS if kept < _LONGEST_RUN else _LONGEST_RUN
    # Few rows get more threads each, unless that would make the order of their sums depend on their number.
    may_spread = not (problem.before.reductions or problem.after.reductions)
    while may_spread and each > _VECTOR and room < each * _MOST_ROW_THREADS:
        if not guards.prefers(problem.rows * length, each * _BLOCK_THREADS * target.sm_count):
            break
        each //= 2
    coalescing = min(_COALESCING_THREADS, power_of_two(room) // (2 * _VECTOR))
    threads = max(power_of_two(room / each), coalescing)
    run = min(kept, max(power_of_two(room / threads), _VECTOR))
    runs = -(-room // (threads * run))
    guards.at_most(problem.after.length, kept)
    guards.at_most(length, threads * runs * run)
    guards.prefers(length, threads * runs * run // 2)
    return _Tile(threads, runs, run, kept)


class _Kernel:
    def __init__(self, problem: Problem, target: Target) -> None:
        assert isinstance(problem.op, Sort)
        self.problem, self.order, self.dtype = problem, problem.op.order, problem.op.args[0].dtype
        self.threads, self.runs, self.run, self.kept = _tile_for(problem, target)
        self.capacity = self.threads * self.runs * self.run
        self.is_packed = self.capacity << self.order.bits <= 1 << _WORD_BITS  # whether a key and an index fit a word
        self.kb = kb = Builder(target, problem.wide_index, max(self.threads, _BLOCK_THREADS))
        self.block_rows = kb.threads // self.threads
        self.slot, self.thread = ix.divide(kb.thread, self.threads)
        number, rows = kb.block * self.block_rows + self.slot, kb.parameter("rows", problem.rows)
        self.row, self.has_row = kb.let("row_number", kb.minimum(number, rows - 1), problem.rows), less(number, rows)
        self.values = self._shared_rows("values", self.dtype, self.capacity)
        self.length = self._limit(problem.before.length, self.capacity)
        self.totals: dict[Node, Node] = {}

    def _shared_rows(self, name: str, dtype: dt.DType, length: int) -> Buffer:
        """The padding puts the vectors of neighbouring rows in different banks."""
        padding = self.threads * _VECTOR % (LINE_BYTES // dtype.itemsize)
        return self.kb.shared(name, dtype, self.block_rows, length + padding)

    def _limit(self, length: Index, capacity: int) -> Index:
        """A row's length. If it is fixed and fills the capacity, it is a constant, so that masks fold."""
        guards = self.problem.guards
        is_full = guards.value(length) == capacity and not guards.is_varying(guards.resolve(length))
        return guards.fix(length) if is_full else self.kb.parameter("length", length)

    def _all_reduce(self, combine: Primitive, total: Element, threads: int) -> None:
        """Combines the totals of each group of so many threads."""
        kb, width = self.kb, self.kb.target.warp_size
        kb.emit(*warp_reduce(combine, total, range(min(threads, width).bit_length() - 1)))
        if threads > width:
            parts, warps = kb.shared("parts", total.dtype, kb.threads // width), threads // width
            kb.store(parts[kb.warp], total, equal(kb.lane, 0))
            kb.barrier()
            first = kb.warp // warps * warps
            kb.store(total, parts[first])
            for i in kb.unroll("i", warps - 1):
                kb.store(total, Map((total, parts[first + i + 1]), (), total.dtype, combine))

    def _visit(
        self, work: RowPass, capacity: int, given: Callable[[Index], dict[Node, Node]], roots: Sequence[Node] = ()
    ) -> Iterator[tuple[Index, int, list[Node]]]:
        """Runs the work on a row. For each vector, it then yields the first column, the width, and the roots."""
        kb, guards, limit = self.kb, self.problem.guards, self._limit(work.length, capacity)
        span = math.gcd(_VECTOR, max(1, capacity // self.threads))  # a thread's adjacent columns, however it loads them
        width, count = guards.assume_multiple(work.length, span), len(work.reductions)
        steps = -(-capacity // (self.threads * width))
        scalars = [*(one.term for one in work.reductions), *roots, *scalars_of(work.outputs)]
        scalars = with_host_addresses(kb, in_vectors(scalars, "column", work.length, width, guards))
        scalars = scalars_at(scalars, {"row": self.row})
        outputs = with_scalars(work.outputs, scalars[count + len(roots) :])
        needed = [*scalars[: count + len(roots)], *values_of(outputs)]
        loads = {load: load.registers(kb, steps) for load in loads_in(needed, width)}

        def vectors() -> Iterator[tuple[Index, Index, dict[Node, Node]]]:
            """A vector past the row's end repeats the last one."""
            for step in kb.unroll("step", steps):
                outer, inner = ix.divide(step, span // width)
                own = (outer * self.threads + self.thread) * (span // width) + inner
                inside = own if less(own * width, limit) is TRUE else kb.minimum(own, limit // width - 1)
                kb.define("vector", inside)
                column = ix.variable("vector", -(-capacity // width)) * width + ix.variable("lane", width)
                yield step, own * width, {**held(loads, step), **self.totals, **given(column)}

        for step, _, _ in vectors():
            issue_all(kb, loads, step)
        for (result, reduction, _), term in zip(work.reductions, scalars, strict=False):
            total = kb.registers("total", result.dtype, 1)[0]
            kb.store(total, reduction.identity)
            for _, first, known in vectors():
                value = where(less(first, limit), with_replacements([term], known)[0], reduction.identity)
                for _ in kb.vector(width):
                    kb.store(total, Map((total, kb.value("term", value)), (), total.dtype, reduction.combine))
            self._all_reduce(reduction.combine, total, self.threads)
            self.totals[result] = total
        for _, first, known in vectors():
            store_vector(kb, outputs, width, known, all_of(self.has_row, less(first, limit)))
            yield first, width, with_replacements(scalars[count : count + len(roots)], known)

    def _item(self, value: Node, column: Index, has_index: bool) -> list[Node]:
        key = keys.key_of(value, self.order)
        key = where(less(column, self.length), key, constant((1 << self.order.bits) - 1, key.dtype))
        index = cast(self.kb.scalar(column), dt.uint32)
        if not has_index or not self.is_packed:
            return [key, index] if has_index else [key]
        return [mapped("bitwise_or", with_constant("bitwise_left_shift", key, _WORD_BITS - self.order.bits), index)]

    def _sorted_run(self, number: Index, has_index: bool) -> _Run:
        kb, dtypes = self.kb, [word.dtype for word in self._item(self.values[0], 0, has_index)]
        run, vectors = _Run(kb, dtypes, self.run), self.run // _VECTOR
        for step in kb.unroll("step", vectors):
            loaded = kb.fragment("loaded", self.dtype, _VECTOR)
            first = ((number * vectors + step) * self.threads + self.thread) * _VECTOR
            for lane in kb.vector(_VECTOR):
                kb.store(loaded[lane], self.values[self.slot, first + lane])
            for i in kb.unroll("i", _VECTOR):
                run.assign({step * _VECTOR + i: self._item(loaded[i], first + i, has_index)})
        run.compare(_odd_even_merge_sort(self.run))
        return run

    def _exchange(self, run: _Run, mask: Index, is_mirrored: bool, wants_first: Node) -> None:
        """Compares each item with one of the thread whose number differs in the mask's bits."""
        kb, width = self.kb, self.kb.target.warp_size
        partner = kb.let("partner", mapped("bitwise_xor", kb.scalar(kb.thread), kb.scalar(mask)), kb.threads)
        theirs = _Run(kb, [words.dtype for words in run.words], run.size)
        for is_in_warp in kb.either(any_of(self.threads <= width, less(mask, width))):
            if is_in_warp:
                for i in kb.unroll("i", run.size):
                    theirs.assign({i: [kb.apply(intrinsics.FROM_LANE, word, partner % width) for word in run[i]]})
                continue
            kb.shared_bytes = self.spare
            buffers = [kb.shared("exchanged", words.dtype, run.size, kb.threads) for words in run.words]
            kb.barrier()
            for i in kb.unroll("i", run.size):
                for buffer, word in zip(buffers, run[i], strict=True):
                    kb.store(buffer[i, kb.thread], word)
            kb.barrier()
            for i in kb.unroll("i", run.size):
                theirs.assign({i: [buffer[i, partner] for buffer in buffers]})
        wants_first = kb.value("wants_first", wants_first)
        for i in kb.unroll("i", run.size):
            run.assign({i: _chosen(run[i], theirs[run.size - 1 - i if is_mirrored else i], wants_first)})

    def _sorted(self, has_index: bool) -> _Run:
        """The row's first threads end with its first items, in order."""
        kb, sharing = self.kb, self.kept // self.run  # the threads that one sorted run spans
        best = self._sorted_run(0, has_index)
        for number in kb.serial("run", self.runs - 1):
            other = self._sorted_run(number + 1, has_index)
            for i in kb.unroll("i", self.run):
                best.assign({i: _chosen(best[i], other[self.run - 1 - i], TRUE)})
            best.compare(_bitonic_merge(self.run))

        def is_lower(bit: Index) -> Node:
            return with_constant("equal", mapped("bitwise_and", kb.scalar(kb.thread), kb.scalar(bit)), 0)

        half = kb.variable("half", 1)
        with kb.loop(all_of(self.threads > 1, less(half, self.threads))):
            self._exchange(best, 2 * half - 1, True, any_of(sharing == 1, at_most(sharing, half), is_lower(half)))
            stride = kb.variable("stride", kb.minimum(half // 2, sharing // 2))
            with kb.loop(all_of(sharing > 1, less(0, stride))):
                self._exchange(best, stride, False, is_lower(stride))
                kb.assign(stride, stride // 2)
            best.compare(_bitonic_merge(self.run))
            kb.assign(half, 2 * half)
        return best

    def _publish(self, best: _Run, has_index: bool) -> None:
        """Replaces the row in shared memory by the result."""
        kb, problem = self.kb, self.problem
        values, indices = kb.registers("sorted", self.dtype, self.run), kb.registers("places", dt.int32, self.run)
        has_results = less(self.thread * self.run, self.kept)
        for i in kb.unroll("i", self.run):
            if has_index:
                index = keys.bit_field(best[i][-1], 0, (self.capacity - 1).bit_length())
                kb.store(indices[i], index)
                kb.store(values[i], self.values[self.slot, kb.let("source", index)])
            else:
                kb.store(values[i], keys.element_of(best[i][0], self.dtype, self.order))
        kb.barrier()
        pairs = (problem.values, self.values, values), (problem.indices, self.indices, indices)
        with kb.when(has_results):
            for dest, source in ((dest, source) for is_used, dest, source in pairs if is_used):
                for step in kb.unroll("step", self.run // _VECTOR):
                    for lane in kb.vector(_VECTOR):
                        i = step * _VECTOR + lane
                        kb.store(dest[self.slot, self.thread * self.run + i], source[i])

    def program(self) -> Program:
        kb, problem = self.kb, self.problem
        # Without indices, keys alone are sorted, unless the block has a float whose key does not keep its bits.
        is_float = self.dtype.kind == "f"
        is_decided = bool(problem.indices) or not is_float or self.is_packed
        has_lost = kb.registers("has_lost", dt.bool_, 1)[0]
        kb.store(has_lost, FALSE)
        for first, width, (value,) in self._visit(problem.before, self.capacity, lambda _: {}, problem.operands):
            vector = kb.registers("computed", self.dtype, width)
            for lane in kb.vector(width):
                kb.store(vector[lane], kb.value("element", value))
                if not is_decided:
                    kb.update(has_lost, "bitwise_or", keys.is_lost(vector[lane], self.order))
            for lane in kb.vector(width):
                kb.store(self.values[self.slot, first + lane], vector[lane])
        if is_decided:
            kb.barrier()
        else:
            self._all_reduce(PRIMITIVES["bitwise_or"], has_lost, kb.threads)
        self.spare = kb.shared_bytes  # what follows serves the exchanges between warps first, and then the indices
        self.indices = self._shared_rows("indices", dt.int32, self.kept)
        end = kb.shared_bytes
        for has_index in kb.either(constant(bool(problem.indices) or is_float, dt.bool_) if is_decided else has_lost):
            self._publish(self._sorted(has_index), has_index)
        kb.shared_bytes = max(kb.shared_bytes, end)
        kb.barrier()

        def results(column: Index) -> dict[Node, Node]:
            return problem.known(self.values[self.slot, column], self.indices[self.slot, column])

        for _ in self._visit(problem.after, self.kept, results):
            pass
        return kb.program(ix.ceil_div(problem.rows, self.block_rows), resident=_MOST_ROW_THREADS // kb.threads)


def network_program(problem: Problem, target: Target) -> Program:
    return _Kernel(problem, target).program()
