"""A CPU's decode attention. A head's columns lie along the SIMD lanes, since a tile has too few rows to fill them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import SCORE, WEIGHT
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import KernelCode
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import Target
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Program
from fusewright.kernel.logic import FALSE, TRUE, any_of, at_most, less, where
from fusewright.ops import casts
from fusewright.ops.pointwise import mapped
from fusewright.templates.attention.outputs import AXES
from fusewright.templates.attention.problem import operand_element
from fusewright.templates.attention.scheduler import Span
from fusewright.templates.attention.scores import MINUS_INFINITY, ZERO, Coordinates, finite_max, scaled_exp2
from fusewright.templates.decode.problem import Problem
from fusewright.templates.decode.scheduler import SCANNED, DecodeScheduler
from fusewright.templates.epilogue import store_element
from fusewright.templates.interface import Configured
from fusewright.templates.scalars import with_host_addresses

#: A step's keys and values stay in the L1 cache, as float32, while the tile's rows pass by.
_STEP = 32
#: A dot product has this many partial sums, side by side in the SIMD lanes.
_LANES = 8
#: This many keys' weights stay in registers while their values are summed.
_KEYS_AT_ONCE = 8


@dataclass(frozen=True)
class CpuDecode(Configured):
    problem: Problem

    @property
    def pattern(self) -> str:
        return f"{self.problem.rows}x{_STEP} split-KV {self.problem.spec.split_kv} decode attention"

    def build(self, name: str) -> KernelCode:
        return code_generator(self.target).generate(_Kernel(self).program(), name)


def configurations(problem: Problem, target: Target) -> list[CpuDecode]:
    return [CpuDecode(problem, target)]


def _dot(left: Sequence[Node], right: Sequence[Node]) -> Node:
    total = mapped("multiply", left[0], right[0])
    for a, b in zip(left[1:], right[1:], strict=True):
        total = mapped("fma", a, b, total)
    return total


class _Kernel:
    def __init__(self, config: CpuDecode) -> None:
        problem, kb = config.problem, Builder(config.target, True)
        self.problem, self.kb, self.scheduler = problem, kb, DecodeScheduler(kb, problem, _STEP)
        self.maths, self.tile = self.scheduler.maths, self.scheduler.with_sequence(self.scheduler.place())
        self.scale, rows = self.maths.log2_scale(), problem.rows
        self.depth = problem.head_size(0) + -problem.head_size(0) % _LANES
        self.operands = {0: self._floats("q", rows, self.depth), 2: self._floats("k", _STEP, self.depth)}
        self.operands |= {slot: self._floats("v", _STEP, problem.head_size(slot)) for slot in problem.weighted}
        self.sums = self._floats("sums", rows, problem.head_size(3))
        self.row_max, self.row_sum = self._floats("row_max", rows), self._floats("row_sum", rows)

    def _floats(self, name: str, *shape: int) -> Buffer:
        return self.kb.registers(name, dt.float32, *shape)

    def program(self) -> Program:
        kb, tile, scheduler, spec = self.kb, self.tile, self.scheduler, self.problem.spec
        span = scheduler.whole_span(tile)
        rows = kb.let("rows", kb.minimum(scheduler.rows, tile.room * spec.group - tile.number * scheduler.rows))
        for lane in kb.vector(self.sums.size):
            kb.store(self.sums[lane], ZERO)
        for row in kb.serial("in_tile", rows):
            kb.store(self.row_max[row], MINUS_INFINITY)
            kb.store(self.row_sum[row], ZERO)
            place = scheduler.coordinates(tile, row)
            self._load(0, row, place, less(place.stationary, tile.length))
        for step in kb.stepping("next_step", span.begin + tile.split, span.end, spec.split_kv):
            step = kb.let("step", step, bound=2**31)
            with kb.when(self._is_live(span, step)):
                self._step(step, rows)
        for row in kb.serial("in_tile", rows):
            self._finish(row)
        return kb.program(scheduler.count)

    def _load(self, slot: int, line: Index, place: Coordinates, is_live: Node) -> None:
        """Converts a line of an operand to float32. Zeros stand for what is beyond the sequence or the head."""
        kb, problem, dest, size = self.kb, self.problem, self.operands[slot], self.problem.head_size(slot)
        element = operand_element(problem.scalars, problem.args[problem.operands[slot]])
        (value,) = with_host_addresses(kb, [casts.cast(element, dt.float32)])
        for loads in kb.either(is_live):
            if loads:
                self.maths.define_axes([*self.scheduler.in_memory(slot, place).values()])
            for lane in kb.vector(size if loads else 0):
                kb.define(AXES[3], lane)
                kb.store(dest[line, lane], value)
            first = size if loads else 0
            for lane in kb.vector(dest.shape[1] - first):
                kb.store(dest[line, first + lane], ZERO)

    def _reduced(self, values: Buffer, combiner: str) -> Node:
        """Combines the two halves of the values until one is left."""
        while (half := ix.content(values.size) // 2) > 0:
            halved = self.kb.registers("halved", values.dtype, half)
            for lane in self.kb.vector(half):
                self.kb.store(halved[lane], mapped(combiner, values[lane], values[half + lane]))
            values = halved
        return values[0]

    def _each_score(self, row: Index, first: Index) -> Iterator[tuple[Index, Coordinates]]:
        for lane in self.kb.vector(_STEP):
            yield lane, self.scheduler.coordinates(self.tile, row, 0, first + lane)

    def _whole_or_not(self, step: Index) -> Iterator[bool]:
        """Few CPUs can mask a load of bytes, so a mask's loads are masked only in a step that passes the last key."""
        return self.kb.either(any_of(not self.problem.spec.mask, at_most((step + 1) * _STEP, self.scheduler.streamed)))

    def _is_live(self, span: Span, step: Index) -> Node:
        if not self.problem.spec.mask:
            return TRUE
        kb, flags = self.kb, self.kb.registers("is_live", dt.bool_, SCANNED)
        kb.fill(flags, FALSE)
        for is_whole in self._whole_or_not(step):
            for run in self.scheduler.mask_runs(self.tile, span, step, is_whole):
                for lane in kb.vector(SCANNED):
                    kb.update(flags[lane], "bitwise_or", run[lane])
        return self._reduced(flags, "bitwise_or")

    def _step(self, step: Index, rows: Index) -> None:
        kb, tile, scheduler, logit = self.kb, self.tile, self.scheduler, self.problem.spec.logit
        assert logit
        first = step * _STEP
        for slot in (2, *self.problem.weighted):
            for j in kb.serial("j", _STEP):
                self._load(slot, j, Coordinates(tile.b, tile.h, 0, first + j), less(first + j, tile.streamed_length))
        for row in kb.serial("in_tile", rows):
            scores, kept = self._multiply_scores(row), kb.registers("is_kept", dt.bool_, _STEP)
            for is_whole in self._whole_or_not(step):
                for j, place in self._each_score(row, first):
                    kb.store(kept[j], scheduler.is_kept(tile, place, first, is_whole))
            for j, place in self._each_score(row, first):
                value = scheduler.score_value(logit, place, SCORE, scores[j], kept[j])
                kb.store(scores[j], where(kept[j], value, MINUS_INFINITY))
            rescale = self._online_softmax(row, scores)
            for root in self.maths.value_roots:
                for j, place in self._each_score(row, first) if root is not WEIGHT else ():
                    kb.store(scores[j], scheduler.score_value(root, place, WEIGHT, scores[j], kept[j]))
                self._multiply_weights(row, scores, rescale)

    def _multiply_scores(self, row: Index) -> Buffer:
        kb, k = self.kb, self.operands[2]
        q, partial = self._floats("query", self.depth), self._floats("partial", _STEP, _LANES)
        for lane in kb.vector(self.depth):  # a copy at a fixed address can stay in registers
            kb.store(q[lane], self.operands[0][row, lane])
        for j in kb.serial("j", _STEP):
            for lane in kb.vector(_LANES):
                columns = [first + lane for first in range(0, self.depth, _LANES)]
                kb.store(partial[j, lane], _dot([q[x] for x in columns], [k[j, x] for x in columns]))
        while partial.size != _STEP:
            pairs = self._floats("pairs", ix.content(partial.size) // 2)
            for lane in kb.vector(pairs.size):
                kb.store(pairs[lane], mapped("add", partial[2 * lane], partial[2 * lane + 1]))
            partial = pairs
        return partial

    def _online_softmax(self, row: Index, scores: Buffer) -> Node:
        """Turns a step's logits into weights, and gives the factor for the row's older sums."""
        kb, row_max, row_sum = self.kb, self.row_max[row], self.row_sum[row]
        new_max = kb.value("new_max", mapped("maximum", row_max, self._reduced(scores, "maximum")))
        base = kb.value("base", finite_max(new_max))
        rescale = kb.value("rescale", scaled_exp2(row_max, base, self.scale))
        for lane in kb.vector(_STEP):
            kb.store(scores[lane], scaled_exp2(scores[lane], base, self.scale))
        kb.store(row_max, new_max)
        kb.store(row_sum, mapped("fma", row_sum, rescale, self._reduced(scores, "add")))
        return rescale

    def _multiply_weights(self, row: Index, weights: Buffer, rescale: Node) -> None:
        kb, v, size = self.kb, self.operands[3], self.problem.head_size(3)
        for lane in kb.vector(size):
            kb.update(self.sums[row, lane], "multiply", rescale)
        for run in kb.serial("run", _STEP // _KEYS_AT_ONCE):
            keys = [run * _KEYS_AT_ONCE + j for j in range(_KEYS_AT_ONCE)]
            factors = kb.evaluate("factor", [weights[j] for j in keys])
            for lane in kb.vector(size):
                kb.update(self.sums[row, lane], "add", _dot(factors, [v[j, lane] for j in keys]))

    def _finish(self, row: Index) -> None:
        kb, maths, place = self.kb, self.maths, self.scheduler.coordinates(self.tile, row)
        self.scheduler.define_result_row(self.tile, place)
        kept = kb.value("kept", less(place.stationary, self.tile.length))
        for slot, scale in maths.finish_row(place, kept, TRUE, self.row_max[row], self.row_sum[row], []).items():
            which = self.problem.weighted[slot]
            result = maths.accumulator(which)
            for column in kb.vector(self.problem.head_size(slot)):
                kb.define(AXES[3], column)
                value = where(kept, mapped("multiply", self.sums[row, column], scale), ZERO)
                store_element(kb, maths.outputs[which], {result: casts.cast(value, result.dtype)})
