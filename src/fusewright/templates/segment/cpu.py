"""A segmented reduction on the CPU. A block takes some consecutive segments, with SIMD lanes along the columns."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir import index as ix
from fusewright.ir.code import KernelCode
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Accumulator
from fusewright.ir.scatter import identity
from fusewright.ir.target import Target
from fusewright.kernel.builder import Builder
from fusewright.templates.epilogue import store_element
from fusewright.templates.interface import Configured
from fusewright.templates.scalars import hoisted, scalars_of, with_scalars
from fusewright.templates.segment.problem import Problem, rows_by_level

#: The totals of this many columns stay in the L1 cache.
_TILE = 2048
#: A block visits about this many elements, which outweighs the cost of handing it out.
_BLOCK_ELEMENTS = 1 << 15


@dataclass(frozen=True)
class SegmentKernel(Configured):
    problem: Problem

    @property
    def pattern(self) -> str:
        return "segmented reduction"

    def build(self, name: str) -> KernelCode:
        problem, guards = self.problem, self.problem.guards
        kb, dtype = Builder(self.target, problem.wide_index), problem.levels[0].dtype
        visited = guards.value(problem.columns) * (1 + guards.value(problem.rows) // guards.value(problem.segments))
        step = 1 << max(0, (_BLOCK_ELEMENTS // visited).bit_length() - 1)
        row_blocks = ix.ceil_div(problem.segments, step)
        blocks = kb.parameter("row_blocks", row_blocks, least=1)
        segments, columns = kb.parameter("segments", problem.segments), kb.parameter("columns", problem.columns)
        totals = kb.registers("totals", dtype, _TILE)
        kb.define("outer", kb.block // blocks)
        first = kb.let("first", kb.block % blocks * step)
        for segment in kb.stepping("next", first, kb.let("stop", kb.minimum(first + step, segments)), 1):
            kb.define("segment", segment)
            start, end = kb.let("start", problem.bounds[0]), kb.let("end", problem.bounds[1])
            for left in kb.stepping("left", 0, columns, _TILE):
                width = kb.let("width", kb.minimum(columns - left, _TILE))
                for lane in kb.vector(width):
                    kb.store(totals[lane], identity(problem.mode, dtype))
                for level, rows in enumerate(rows_by_level(kb, problem, start, end)):
                    for number in kb.stepping("number", 0, rows.count, 1):
                        kb.define("row", rows.row(kb, number))
                        (value,) = hoisted(kb, [problem.levels[level]], "column")
                        for lane in kb.vector(width):
                            kb.define("column", left + lane)
                            kb.update(totals[lane], problem.mode, value)
                total = Accumulator((), (), dtype, 0)
                outputs = with_scalars(problem.outputs, hoisted(kb, scalars_of(problem.outputs), "column"))
                for lane in kb.vector(width):
                    kb.define("column", left + lane)
                    store_element(kb, outputs, dict[Node, Node]({total: totals[lane]}))
        return code_generator(self.target).generate(kb.program(problem.outer * row_blocks), name)


def configurations(problem: Problem, target: Target) -> list[SegmentKernel]:
    return [SegmentKernel(problem, target)]
