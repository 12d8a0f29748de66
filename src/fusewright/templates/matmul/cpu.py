"""A CPU's matmul: each thread packs a tile's operands into panels for the microkernel.

For each step along K, B is packed once and stays in the L2 cache, while strips of A pass through the L1 cache. A
strip's epilogue follows its last step at once. The packing is our own, since a BLAS cannot pack from a convolution's
windows, multiply bytes, or give a row the same bits in any batch.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.code import KernelCode
from fusewright.ir.graph import rewritten
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Accumulator
from fusewright.ir.target import CPU_LINE_BYTES, Target
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, Program, reads_in, varying
from fusewright.kernel.logic import at_most, equal, less
from fusewright.ops import casts
from fusewright.schedule.inline import map_indices
from fusewright.templates import microkernel as micro
from fusewright.templates.dot_products import SIGNED_BYTES, DotProducts, format_of
from fusewright.templates.epilogue import store_element
from fusewright.templates.gemv.weights import distance, elements_at
from fusewright.templates.interface import Configured
from fusewright.templates.matmul.config import sized
from fusewright.templates.matmul.dequantizing import packed_words
from fusewright.templates.matmul.loaders import is_mn_major
from fusewright.templates.matmul.problem import Problem
from fusewright.templates.matmul.scheduler import TileScheduler
from fusewright.templates.scalars import hoisted, outputs_for, scalars_of, with_host_addresses, with_scalars

#: This much of K is packed at a time. A float32 sum of this many products of bytes is exact.
_K_STEP = 256
#: A tile's accumulator and its packed columns take less than a worker's stack and a core's L2 cache.
_HEIGHT, _ROW_BYTES = 516, 1024
#: The stride of a packed row of K, which avoids cache-set conflicts, and the rows of an M-major A packed at once.
_LINE, _GROUP = _K_STEP + 16, 48
#: Dot products are so quick that a narrower tile than this would spend much of its time on packing A again.
_NARROWEST_FOR_DOTS = 128
#: A packed weight's loop is unrolled over a word's fields, if their number is one of these.
_FIELDS = (2, 4, 8, 16)


@dataclass(frozen=True)
class CpuMatmul(Configured):
    problem: Problem
    height: int
    width: int

    @property
    def pattern(self) -> str:
        return f"{self.height}x{self.width} matmul"

    def build(self, name: str) -> KernelCode:
        return code_generator(self.target).generate(_Kernel(self).program(), name)


def _widest(problem: Problem) -> int:
    return _ROW_BYTES // (len(problem.b) * problem.accumulator_dtype.itemsize)


def _dot_format(problem: Problem) -> int | None:
    return format_of([x.dtype for x in (problem.a, *problem.b)])


def configurations(problem: Problem, target: Target) -> list[CpuMatmul]:
    """The largest tiles of which each core gets a few. No result depends on them."""
    lengths = (ix.product(problem.batch), problem.rows, problem.columns)
    batch, rows, columns = (sized(length, problem.guards) for length in lengths)
    height, cores = _HEIGHT, os.cpu_count() or 1
    least_rows, least_columns = micro.MOST_PANEL_ROWS, micro.MOST_PANEL_COLUMNS
    # With few rows the kernel waits for memory, which is faster when it touches few pages.
    narrowest = _NARROWEST_FOR_DOTS if _dot_format(problem) else least_columns
    width = min(_widest(problem), max(narrowest, 1 << rows.bit_length()))
    while batch * math.ceil(rows / height) * math.ceil(columns / width) < 4 * cores - 3 and height > 8 * least_rows:
        if width > least_columns and 2 * width > min(rows, height):
            width //= 2
        else:
            height //= 2
    even = math.ceil(rows / math.ceil(rows / height))
    return [CpuMatmul(problem, target, math.ceil(even / least_rows) * least_rows, width)]


def _period(values: Sequence[Node], name: str, guards: Guards) -> Index | None:
    """After how many steps of the variable the accesses first wrap around, as they do in a convolution."""
    waiting, periods = [x for read in reads_in(values) for x in (*read.at, *read.when)], []
    while waiting:
        for dividend, divisor in (atom.args for atom in ix.atoms(waiting.pop()) if atom.args):
            if ix.lone_symbol(dividend) == name:
                periods.append(divisor)
            waiting.append(dividend)
    return min(periods, key=guards.value, default=None)


def _by_fields(value: Node, name: str, extent: Index, guards: Guards) -> list[Node]:
    """A packed weight's scalar for each field of a word, in which the variable counts words and shifts are constant."""
    values = [value]
    while isinstance(count := _period(values, name, guards), int) and count * len(values) in _FIELDS:
        if ix.content(extent) % (count * len(values)):
            break
        count *= len(values)
        word = ix.variable(name, extent // count)
        values = elements_at((value, {name: word * count + field}) for field in range(count))
    return values


def _runs_along_columns(words: Element, guards: Guards) -> bool:
    """Whether the next word of a packed weight is that of later columns, and not that of a later k."""
    along_mn, along_k = (abs(guards.value(distance(words, name, max(_FIELDS)))) for name in ("mn", "k"))
    return 0 < along_mn < along_k


class _Runs:
    """Loops over a run of one variable of some scalars, with the other variable of the matrix fixed.

    Each step of the variable covers `fields` elements of the matrix.
    """

    def __init__(
        self, kb: Builder, values: Sequence[Node], fixed: str, name: str, extent: Index, guards: Guards, fields: int = 1
    ) -> None:
        self.kb, self.fixed, self.fields, self.period = kb, fixed, fields, _period(values, name, guards)
        position = ix.open_variable("in_run")
        if self.period is not None:  # the inner loop stays within what does not wrap, so that it vectorises
            run = ix.variable("run", ix.ceil_div(extent, self.period))
            position = run * self.period + ix.variable("in_run", self.period)
        self.values = rewritten(values, lambda node: map_indices(node, lambda x: ix.substitute(x, {name: position})))
        self.in_loop = self.values  # inside `each`: the same, with a packed weight's scales computed ahead of the loop

    def each(self, fixed: Index, first: Index, count: Index, step: int = 1) -> Iterator[Index]:
        """Gives each step's distance from `first`, in steps."""
        kb = self.kb
        with kb.scope():
            kb.define(self.fixed, fixed)
            first, count = kb.let("first", first // self.fields), kb.let("count", count // self.fields)
            if self.period is None:
                yield from self._inner(first, count, step)
                return
            run = kb.variable("next_run", first // self.period)
            with kb.loop(less(run * self.period, first + count)):
                kb.define("run", run)
                low = kb.let("low", kb.maximum(0, first - run * self.period))
                end = kb.let("end", kb.minimum(self.period, first + count - run * self.period))
                yield from (run * self.period + low - first + i for i in self._inner(low, end - low, step))
                kb.assign(run, run + 1)

    def _inner(self, low: Index, count: Index, step: int) -> Iterator[Index]:
        kb = self.kb
        self.in_loop = hoisted(kb, self.values, "in_run") if self.fields > 1 and step == 1 else self.values
        for i in kb.vector(count) if step == 1 else kb.serial("line", kb.let("lines", (count + step - 1) // step)):
            kb.define("in_run", low + i * step)
            yield i * step


class _Kernel:
    def __init__(self, matmul: CpuMatmul) -> None:
        problem = self.problem = matmul.problem
        kb = self.kb = Builder(matmul.target, True)
        self.scheduler = TileScheduler(kb, problem, matmul.height, matmul.width, _K_STEP, 1)
        tile = self.tile = self.scheduler.locate(kb.block)
        self.scheduler.define_batch(tile)
        self.dtype = dt.float32 if problem.accumulator_dtype is dt.int32 else problem.accumulator_dtype
        self.panel_rows = kb.let("panel_rows", kb.apply(micro.PANEL_ROWS, dtype=dt.int32))
        self.panel_columns = kb.let("panel_columns", kb.apply(micro.PANEL_COLUMNS, self.dtype.itemsize))
        self.rows = kb.let("height", kb.minimum(self.scheduler.height, tile.row_end - tile.row))
        self.columns = kb.let("width", kb.minimum(self.scheduler.width, self.scheduler.columns - tile.column))
        self.panels = kb.let("panels", kb.divide(self.columns + self.panel_columns - 1, self.panel_columns))
        self.queue, self.widest = micro.prefetch_queue(kb), _widest(problem)
        self.strips = kb.registers("strips", self.dtype, _GROUP * _LINE)
        self.packed = kb.registers("packed_b", self.dtype, len(problem.b) * self.widest * _K_STEP)
        row_length = len(problem.b) * self.widest + 16
        self.accumulator = kb.registers("accumulator", problem.accumulator_dtype, _HEIGHT, row_length)
        dot_format = _dot_format(problem)
        self.dots = DotProducts(kb, dot_format) if dot_format else None
        #: Where the rows of an operand go, if K is contiguous in it.
        self.lines = self.strips
        if dot_format == SIGNED_BYTES:
            self.lines = kb.registers("bytes", dt.int8, micro.TRANSPOSED_ROWS * _LINE)
        self.a_transposed, self.b_transposed = (is_mn_major(x, problem.guards) for x in (problem.a, problem.b[0]))
        words = packed_words(problem.b[0], problem.guards) if problem.spec.grouped != "terms" else None
        if words:
            self.b_transposed = _runs_along_columns(words, problem.guards)
        self.a = self._operand(problem.a, self.a_transposed, problem.rows, False)
        self.b = [self._operand(b, self.b_transposed, problem.columns, bool(words)) for b in problem.b]

    def _operand(self, value: Node, transposed: bool, extent: Index, is_packed: bool) -> _Runs:
        dtype, guards = self.dtype if transposed else self.lines.dtype, self.problem.guards
        value = casts.cast(with_host_addresses(self.kb, [value])[0], dtype)
        fixed, name, extent = ("k", "mn", extent) if transposed else ("mn", "k", self.problem.depth)
        values = _by_fields(value, name, extent, guards) if is_packed else [value]
        return _Runs(self.kb, values, fixed, name, extent // len(values), guards, len(values))

    def program(self) -> Program:
        kb, tile = self.kb, self.tile
        k = kb.variable("k_first", tile.k_begin)
        with kb.when(less(0, self.rows)), kb.loop():
            depth = kb.let("k_count", kb.maximum(0, kb.minimum(_K_STEP, tile.k_end - k)))
            later = kb.let("k_count_next", kb.maximum(0, kb.minimum(_K_STEP, tile.k_end - k - _K_STEP)))
            kb.call(micro.QUEUE_CLEAR, self.queue)
            if self.dots:
                self.dots.begin(is_a=False)
            for which in range(len(self.b)):
                self._pack_b(which, k, depth)
                self._finish_b(which, depth)
            for top in kb.stepping("top", 0, self.rows, self.panel_rows):
                self._strip(top, kb.let("strip", kb.minimum(self.panel_rows, self.rows - top)), k, depth, later)
            kb.assign(k, k + _K_STEP)
            kb.break_if(at_most(tile.k_end, k))
        return kb.program(self.scheduler.count)

    def _pack(self, operand: _Runs, fixed: Index, first: Index, count: Index, start: Index) -> None:
        dest = self.lines if operand.fixed == "mn" else self.strips
        for i in operand.each(fixed, first, count):
            values = self.kb.evaluate("field", operand.in_loop) if operand.fields > 1 else operand.values
            for field, value in enumerate(values):
                self.kb.store(dest[start + i * operand.fields + field], value)

    def _queue(self, runs: _Runs, fixed: Index, first: Index, count: Index, only: Sequence[Node] | None = None) -> None:
        """Queues a prefetch for each cache line that a run will touch: in all of its reads, or `only` in these."""
        touched = reads_in(runs.values if only is None else only)
        reads = [x for x in touched if not x.args and ix.slope(x.at[0], "in_run") == 1]
        step = CPU_LINE_BYTES // max((read.dtype.itemsize for read in reads), default=1)
        for _ in runs.each(fixed, first, count, step) if reads else ():
            for read in reads:
                self.kb.call(micro.QUEUE_PREFETCH, self.queue, read)

    def _in_panel(self, which: int, panel: Index, k: Index, column: Index = 0) -> Element:
        return self.packed[which * self.widest * _K_STEP + (panel * _K_STEP + k) * self.panel_columns + column]

    def _pack_b(self, which: int, k: Index, depth: Index) -> None:
        kb, tile, b, size = self.kb, self.tile, self.b[which], self.panel_columns

        def prefetch(fixed: Index, first: Index, count: Index) -> None:
            with kb.when(equal(k, tile.k_begin)):  # later steps are prefetched by the microkernel
                self._queue(b, fixed, first, count)
                kb.call(micro.QUEUE_FLUSH, self.queue)

        with kb.when(less(self.columns, self.panels * size)):
            for lane in kb.vector(depth * size):
                kb.store(self._in_panel(which, self.panels - 1, 0, lane), 0)
        if self.b_transposed:
            whole = kb.let("whole_panels", kb.divide(self.columns, size))
            for row in kb.serial("k_in_step", depth):
                prefetch(k + row + 8, tile.column, self.columns)
                self._pack(b, k + row, tile.column, self.columns, 0)
                for panel in kb.serial("panel", whole):
                    for lane in kb.vector(size):
                        kb.store(self._in_panel(which, panel, row, lane), self.strips[panel * size + lane])
                for lane in kb.vector(self.columns - whole * size):
                    kb.store(self._in_panel(which, whole, row, lane), self.strips[whole * size + lane])
            return
        together = kb.let("together", kb.minimum(size, micro.TRANSPOSED_ROWS))
        for column in kb.stepping("first_column", 0, self.columns, together):
            for i in kb.serial("i", together):
                prefetch(tile.column + column + i + 8, k, depth)
                clamped = kb.let("clamped", kb.minimum(column + i, self.columns - 1))
                self._pack(b, tile.column + clamped, k, depth, i * _LINE)
            panel = kb.let("panel", kb.divide(column, size))
            dest = self._in_panel(which, panel, 0, column - panel * size)
            if self.dots:
                self.dots.group_rows(False, _LINE, self.strips[0], self.lines[0], together, depth)
            kb.call(micro.TRANSPOSE_INTO_PANEL, _LINE, dest, self.strips[0], self._steps(depth))

    def _steps(self, depth: Index) -> Index:
        """How many steps the microkernel takes for so much of K."""
        return self.dots.words(depth) if self.dots else depth

    def _finish_b(self, which: int, depth: Index) -> None:
        if not self.dots:
            return
        for panel in self.kb.serial("panel", self.panels):
            if self.b_transposed:
                self.dots.group_columns(False, 0, self._in_panel(which, panel, 0), self.panel_columns, depth)
            self.dots.finish_panel(self._in_panel(which, panel, 0), depth)

    def _pack_a(self, top: Index, strip: Index, k: Index, depth: Index) -> None:
        kb, first, dots = self.kb, self.tile.row + top, self.dots
        if self.a_transposed:
            with kb.when(equal(top % _GROUP, 0)):
                count = kb.let("group_rows", kb.minimum(_GROUP, self.rows - top))
                for i in kb.serial("i", depth):
                    self._pack(self.a, k + i, first, count, i * _GROUP)
                if dots:
                    dots.begin(is_a=True)
                    dots.group_columns(True, _GROUP, self.strips[0], count, depth)
            return
        for i in kb.serial("i", strip):
            self._pack(self.a, first + i, k, depth, i * _LINE)
        if dots:
            dots.begin(is_a=True)
            dots.group_rows(True, _LINE, self.strips[0], self.lines[0], strip, depth)

    def _share(self, count: Index, first: Index, end: Index, total: Index) -> Iterator[Index]:
        """Loops over the part of `count` things that falls to the rows from `first` up to `end`, of `total`."""
        low, high = (self.kb.let("share", self.kb.divide(x * count, total)) for x in (first, end))
        return (low + i for i in self.kb.serial("i", high - low))

    def _queue_operands(self, top: Index, strip: Index, k: Index, depth: Index, later: Index) -> None:
        """Queues the next strip of A, and this strip's share of the next step's B."""
        kb, tile = self.kb, self.tile
        if self.a_transposed:
            in_group = top % _GROUP
            for i in self._share(depth, in_group, in_group + strip, _GROUP):
                self._queue(self.a, k + i, tile.row + top - in_group + _GROUP, _GROUP)
        else:
            for i in kb.serial("i", strip):
                self._queue(self.a, tile.row + top + i + strip, k, depth)
        with kb.when(less(0, later)):
            for i in self._share(later if self.b_transposed else self.columns, top, top + strip, self.rows):
                for b in self.b:
                    if self.b_transposed:
                        self._queue(b, k + _K_STEP + i, tile.column, self.columns)
                    else:
                        self._queue(b, tile.column + i, k + _K_STEP, later)

    def _strip(self, top: Index, strip: Index, k: Index, depth: Index, later: Index) -> None:
        kb, tile, problem = self.kb, self.tile, self.problem
        self._pack_a(top, strip, k, depth)
        outputs = outputs_for(kb, problem.outputs)
        runs = _Runs(kb, scalars_of(outputs), "row", "column", problem.columns, problem.guards)
        outputs = with_scalars(outputs, runs.values)
        kb.call(micro.QUEUE_CLEAR, self.queue)
        with kb.when(equal(later, 0)):
            by_rows = [x for x in reads_in(runs.values) if varying([x], "row")]  # the others stay in the cache
            for i in kb.serial("i", strip):
                self._queue(runs, tile.row + top + i, tile.column, self.columns, only=by_rows)
        self._queue_operands(top, strip, k, depth, later)
        kb.call(micro.QUEUE_SPREAD, self.queue, len(self.b) * self.panels * self._steps(depth))
        strides, a = (1, _GROUP) if self.a_transposed else (_LINE, 1), top % _GROUP if self.a_transposed else 0
        for which in range(len(self.b)):
            for panel in kb.serial("panel", self.panels):
                first = self.accumulator[top, which * self.widest + panel * self.panel_columns]
                operands = self.strips[a], self._in_panel(which, panel, 0), strip, depth
                results = first, self.accumulator.strides[0], equal(k, tile.k_begin)
                multiply = self.dots.multiply if self.dots else functools.partial(kb.call, micro.MULTIPLY_PANEL)
                multiply(*strides, *operands, *results, self.queue)
        with kb.when(equal(later, 0)):
            for i in kb.serial("i", strip):
                for j in runs.each(tile.row + top + i, tile.column, self.columns):
                    sums = [self.accumulator[top + i, which * self.widest + j] for which in range(len(self.b))]
                    store_element(kb, outputs, {Accumulator((), (), x.dtype, n): x for n, x in enumerate(sums)})
