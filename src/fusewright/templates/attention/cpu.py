"""A CPU's attention.

A tile's rows lie along the SIMD lanes, a panel's worth at a time. So a streamed row is used just as it is, and the
online softmax needs nothing from another lane. Each step is converted to float32 once, and stays in the cache while
the panels pass by.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import ANY_KEPT, DP, KEPT, MASK_BLOCK, PARTIAL, SCORE, WEIGHT
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import KernelCode
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import Target
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, Program
from fusewright.kernel.logic import FALSE, TRUE, all_of, any_of, at_most, equal, less, where
from fusewright.ops import casts
from fusewright.ops.pointwise import mapped
from fusewright.templates import microkernel as micro
from fusewright.templates.attention.outputs import AXES
from fusewright.templates.attention.problem import Problem, operand_element
from fusewright.templates.attention.scheduler import Span, TileScheduler, has_bit
from fusewright.templates.attention.scores import MINUS_INFINITY, ZERO, Coordinates, ScoreMaths, finite_max, scaled_exp2
from fusewright.templates.epilogue import store_element
from fusewright.templates.interface import Configured
from fusewright.templates.scalars import with_host_addresses

_STEP = MASK_BLOCK
#: A sum's rounding error grows with its length, so Q K^T sums this many terms at a time. Fewer would be slower.
_HEAD_PIECE = 64


@dataclass(frozen=True)
class CpuAttention(Configured):
    problem: Problem
    rows: int

    @property
    def pattern(self) -> str:
        return f"{self.rows}x{_STEP} attention"

    def build(self, name: str) -> KernelCode:
        return code_generator(self.target).generate(_Kernel(self).program(), name)


def configurations(problem: Problem, target: Target) -> list[CpuAttention]:
    """A tile's operands and sums take at most 256 kB of a worker's stack."""
    return [CpuAttention(problem, target, 128 if max(map(problem.head_size, (0, 1))) <= 128 else 64)]


class _Kernel:
    def __init__(self, attention: CpuAttention) -> None:
        problem, rows, kb = attention.problem, attention.rows, Builder(attention.target, True)
        self.problem, self.kb, self.maths = problem, kb, ScoreMaths(kb, problem)
        self.scheduler = TileScheduler(self.maths, rows, _STEP)
        self.tile = self.scheduler.locate(kb.block)
        self.lanes = kb.let("panel_columns", kb.apply(micro.PANEL_COLUMNS, 4))
        self.queue, self.scale = micro.prefetch_queue(kb), self.maths.log2_scale()

        def floats(name: str, *shape: int) -> Buffer:
            return kb.registers(name, dt.float32, *shape)

        self.stationary = {slot: floats("stationary", rows * problem.head_size(slot)) for slot in problem.score_matmuls}
        streamed = (slot for slot in problem.operands if slot >= 2)
        self.streamed = {slot: floats("streamed", _STEP, problem.head_size(slot) + 16) for slot in streamed}
        self.sums = {slot: floats("sums", rows * problem.head_size(slot)) for slot in problem.weighted}
        # S, and dP. The weights of slot 3 then take the place of the first, and those of slot 2 of the second.
        self.scores = [floats(name, _STEP * micro.MOST_PANEL_COLUMNS) for name in ("s", "dp")]
        self.row_max, self.row_sum = floats("row_max", rows), floats("row_sum", rows)
        self.reductions = [floats("reduced", rows) for _ in problem.reductions]
        self.hoisted = {
            scope: [kb.registers(f"{scope}_values", node.dtype, count) for node in problem.hoisted[scope]]
            for scope, count in (("tile", 1), ("row", rows), ("column", _STEP))
        }

    def program(self) -> Program:
        kb, problem, tile, scheduler = self.kb, self.problem, self.tile, self.scheduler
        span = scheduler.span(tile)
        rows_left = tile.room * problem.packed_heads - tile.number * scheduler.rows
        rows = kb.let("rows", kb.maximum(0, kb.minimum(scheduler.rows, rows_left)))
        panels = kb.let("panels", kb.divide(rows + self.lanes - 1, self.lanes))
        self.maths.hoist("tile", Coordinates(tile.b, tile.h), [x[0] for x in self.hoisted["tile"]])
        for panel in kb.serial("panel", panels):
            self._begin_panel(panel * self.lanes)
        for head in kb.serial("chained_head", problem.chained_heads):
            for step in (span.begin + number for number in kb.serial("step", span.end - span.begin)):
                bits = kb.value("bits", scheduler.block_mask(tile, span, head, step))
                with kb.when(has_bit(bits, ANY_KEPT)):
                    self._step(head, step, panels, has_bit(bits, PARTIAL))
        for panel in kb.serial("panel", panels):
            for lane in kb.serial("in_panel", kb.let("panel_rows", kb.minimum(self.lanes, rows - panel * self.lanes))):
                self._finish_row(panel * self.lanes, lane)
        return kb.program(scheduler.count)

    def _in_panel(self, buffer: Buffer, slot: int, top: Index, column: Index, lane: Index) -> Element:
        """An element of an array that has a head's columns for each of the tile's rows."""
        return buffer[top * self.problem.head_size(slot) + column * self.lanes + lane]

    def _load_row(self, slot: int, place: Coordinates, is_live: Node, dest: Element) -> None:
        """Converts an operand's row to float32, or stores zeros. `dest` has the variable `column`."""
        kb, problem = self.kb, self.problem
        value = casts.cast(operand_element(problem.scalars, problem.args[problem.operands[slot]]), dt.float32)
        for loads in kb.either(is_live):
            if loads:
                self.maths.define_axes([*self.scheduler.in_memory(slot, place).values()])
            for lane in kb.vector(problem.head_size(slot)):
                kb.define(AXES[3], lane)
                kb.store(dest, with_host_addresses(kb, [value])[0] if loads else ZERO)

    def _begin_panel(self, top: Index) -> None:
        kb, column = self.kb, ix.open_variable(AXES[3])
        for slot, sums in self.sums.items():
            for lane in kb.vector(self.problem.head_size(slot) * self.lanes):
                kb.store(self._in_panel(sums, slot, top, 0, lane), ZERO)
        for lane in kb.serial("in_panel", self.lanes):
            place = self.scheduler.coordinates(self.tile, top + lane)
            is_live = less(place.stationary, self.tile.length)
            for buffer in (self.row_max, self.row_sum, *self.reductions):
                kb.store(buffer[top + lane], MINUS_INFINITY if buffer is self.row_max else ZERO)
            self.maths.hoist("row", place, [x[top + lane] for x in self.hoisted["row"]], is_live)
            for slot, buffer in self.stationary.items():
                self._load_row(slot, place, is_live, self._in_panel(buffer, slot, top, column, lane))

    def _step(self, head: Index, step: Index, panels: Index, is_partial: Node) -> None:
        kb, problem, tile, scheduler = self.kb, self.problem, self.tile, self.scheduler
        first = kb.let("first", step * _STEP)
        end = tile.streamed_length if problem.skips else scheduler.streamed
        count = kb.let("count", kb.minimum(_STEP, end - first))
        for j in kb.serial("j", count):
            place, is_live = Coordinates(tile.b, tile.h + head, 0, first + j), less(first + j, tile.streamed_length)
            self.maths.hoist("column", place, [x[j] for x in self.hoisted["column"]], is_live)
            for slot, buffer in self.streamed.items():
                self._load_row(slot, place, is_live, buffer[j, ix.open_variable(AXES[3])])
        for panel in kb.serial("panel", panels):
            top, (low, high) = kb.let("top", panel * self.lanes), problem.window
            span = Span(*(scheduler.coordinates(tile, top + row).stationary for row in (0, self.lanes - 1)))
            after_low = any_of(not low, less(span.top + tile.low, first + count))
            before_high = any_of(not high, at_most(first, span.bottom + tile.high))
            with kb.when(any_of(not problem.skips, all_of(after_low, before_high))):
                self._panel_step(top, head, first, count, any_of(is_partial, scheduler.is_cut(tile, span, step)))

    def _multiply_scores(self, slot: int, top: Index, count: Index) -> None:
        """Computes a panel of S or of dP."""
        rows, size = self.streamed[2 + slot], self.problem.head_size(slot)
        for first in range(0, size, _HEAD_PIECE):
            operands = rows[0, first], self._in_panel(self.stationary[slot], slot, top, first, 0)
            shape, result = (count, min(_HEAD_PIECE, size - first)), (self.scores[slot][0], self.lanes, equal(first, 0))
            self.kb.call(micro.MULTIPLY_PANEL, *rows.strides, *operands, *shape, *result, self.queue)

    def _multiply_weights(self, slot: int, top: Index, count: Index) -> None:
        rows, sums = self.streamed[slot], self._in_panel(self.sums[slot], slot, top, 0, 0)
        operands, shape = (rows[0], self.scores[3 - slot][0]), (self.problem.head_size(slot), count)
        self.kb.call(micro.MULTIPLY_PANEL, *rows.strides[::-1], *operands, *shape, sums, self.lanes, FALSE, self.queue)

    def _panel_step(self, top: Index, head: Index, first: Index, count: Index, is_cut: Node) -> None:
        kb, maths, logit = self.kb, self.maths, self.problem.spec.logit
        each_score = functools.partial(self._each_score, top, head, first, count)
        for slot in self.stationary:
            self._multiply_scores(slot, top, count)
        if logit:
            for tests in kb.either(any_of(is_cut, KEPT in maths.uses([logit]))):
                for j, lane, place, known in each_score(tests) if tests or logit is not SCORE else ():
                    (value,) = maths.per_score("logit", [logit], place, known)
                    kb.store(self._score(0, j, lane), where(known[KEPT], value, MINUS_INFINITY))
            self._online_softmax(top, count)
        is_plain = maths.value_roots == [WEIGHT] and 3 in self.sums
        tests_weights = any_of(KEPT in maths.uses(maths.value_roots), all_of(not logit, is_cut))
        for tests in kb.either(tests_weights) if not is_plain else ():
            for j, lane, place, known in each_score(tests):
                for slot, weight in maths.weights(place, known, [x[top + lane] for x in self.reductions]).items():
                    kb.store(self._score(3 - slot, j, lane), where(known[KEPT], weight, ZERO))
        for slot in self.sums:
            self._multiply_weights(slot, top, count)

    def _score(self, which: int, j: Index, lane: Index) -> Element:
        return self.scores[which][j * self.lanes + lane]

    def _each_score(
        self, top: Index, head: Index, first: Index, count: Index, tests: bool
    ) -> Iterator[tuple[Index, Index, Coordinates, dict[Node, Node]]]:
        kb, maths, end = self.kb, self.maths, self.scheduler.common.length
        for j in kb.serial("j", count):
            for lane in kb.vector(self.lanes):
                place = self.scheduler.coordinates(self.tile, top + lane, head, first + j)
                # g++ vectorises a masked load across rows, as of a bias, only if its index is not affine in the lane.
                place = place._replace(stationary=kb.let("position", kb.minimum(place.stationary, end)))
                known: dict[Node, Node] = {SCORE: self._score(0, j, lane), WEIGHT: self._score(0, j, lane), KEPT: TRUE}
                known[DP] = self._score(1, j, lane)
                for scope, index in (("tile", 0), ("row", top + lane), ("column", j)):
                    known |= maths.hoisted(scope, [x[index] for x in self.hoisted[scope]])
                if tests:
                    is_in_range = self.scheduler.is_in_range(self.tile, place.stationary, first, j)
                    known[KEPT] = kb.value("kept", all_of(maths.mask(place, known), is_in_range))
                yield j, lane, place, known

    def _online_softmax(self, top: Index, count: Index) -> None:
        """Turns a step's logits into weights, and rescales the older sums."""
        kb = self.kb
        names = "bases", "rescales", "step_sums"
        bases, rescales, sums = (kb.registers(name, dt.float32, micro.MOST_PANEL_COLUMNS) for name in names)
        for lane in kb.vector(self.lanes):
            kb.store(bases[lane], self.row_max[top + lane])
            kb.store(sums[lane], ZERO)
        for j in kb.serial("j", count):
            for lane in kb.vector(self.lanes):
                # A NaN need not win here, since its weight makes the row's sum NaN anyway.
                old, score = bases[lane], self._score(0, j, lane)
                kb.store(old, where(mapped("less", score, old), old, score))
        for lane in kb.vector(self.lanes):
            base, row_max = bases[lane], self.row_max[top + lane]
            kb.store(rescales[lane], scaled_exp2(row_max, finite_max(base), self.scale))
            kb.store(row_max, base)
            kb.store(base, finite_max(base))
        for j in kb.serial("j", count):
            for lane in kb.vector(self.lanes):
                kb.store(self._score(0, j, lane), scaled_exp2(self._score(0, j, lane), bases[lane], self.scale))
            for lane in kb.vector(self.lanes):
                kb.update(sums[lane], "add", self._score(0, j, lane))
        for lane in kb.vector(self.lanes):
            row_sum = self.row_sum[top + lane]
            kb.store(row_sum, mapped("add", mapped("multiply", row_sum, rescales[lane]), sums[lane]))
        for slot, buffer in self.sums.items():
            for column in kb.serial("head_column", self.problem.head_size(slot)):
                for lane in kb.vector(self.lanes):
                    kb.update(self._in_panel(buffer, slot, top, column, lane), "multiply", rescales[lane])

    def _finish_row(self, top: Index, lane: Index) -> None:
        kb, maths, place = self.kb, self.maths, self.scheduler.coordinates(self.tile, top + lane)
        self.scheduler.define_result_row(self.tile, place)
        kept = kb.value("kept", less(place.stationary, self.tile.length))
        row_max, row_sum, *reductions = (x[top + lane] for x in (self.row_max, self.row_sum, *self.reductions))
        for slot, scale in maths.finish_row(place, kept, TRUE, row_max, row_sum, reductions).items():
            which = self.problem.weighted[slot]
            for column in kb.vector(self.problem.head_size(slot)):
                kb.define(AXES[3], column)
                total = self._in_panel(self.sums[slot], slot, top, column, lane)
                value = where(kept, mapped("multiply", total, scale), ZERO)
                result = maths.accumulator(which)
                store_element(kb, maths.outputs[which], {result: casts.cast(value, result.dtype)})
