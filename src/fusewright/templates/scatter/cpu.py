"""A scatter with a reduction on the CPU, in memory and in order. Threads share an axis along which targets differ."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir import index as ix
from fusewright.ir.code import KernelCode
from fusewright.ir.index import Index
from fusewright.ir.target import Target
from fusewright.kernel.builder import Builder
from fusewright.ops.pointwise import mapped
from fusewright.templates.epilogue import store_element
from fusewright.templates.interface import Configured
from fusewright.templates.scalars import Output, hoisted, scalars_of, with_scalars
from fusewright.templates.scatter.problem import Updates

#: A block makes about this many updates, which outweighs the cost of handing it out.
_BLOCK_ELEMENTS = 1 << 14
#: A block has at least this many neighbouring columns, so that threads seldom share a cache line.
_FEWEST_COLUMNS = 64


def _loops(kb: Builder, problem: Updates, update: Output, spans: list[tuple[Index, Index]], axis: int = 0) -> None:
    """The loops from this axis inwards. Each has a start and a length."""
    if axis == len(spans):
        store_element(kb, [update._replace(value=mapped(problem.mode, update.dest, update.value))], {})
        return
    (start, length), is_last = spans[axis], axis == len(spans) - 1
    if is_last:
        (update,) = with_scalars([update], hoisted(kb, scalars_of([update]), f"axis{axis}"))
    for step in kb.vector(length) if is_last and axis in problem.own else kb.serial("i", length):
        kb.define(f"axis{axis}", start + step)
        _loops(kb, problem, update, spans, axis + 1)


@dataclass(frozen=True)
class UpdateKernel(Configured):
    problem: Updates

    @property
    def pattern(self) -> str:
        return "scatter, in order"

    def build(self, name: str) -> KernelCode:
        problem, kb = self.problem, Builder(self.target, wide_index=True)
        spans: list[tuple[Index, Index]] = [(0, length) for length in problem.lengths]
        blocks: Index = 1
        for axis in problem.own[:1]:
            length, value = problem.lengths[axis], problem.guards.value
            step = 1 << (_BLOCK_ELEMENTS * value(length) // value(problem.work.elements)).bit_length()
            step = max(step, _FEWEST_COLUMNS) if axis == len(spans) - 1 else step
            blocks = ix.ceil_div(length, step)
            spans[axis] = kb.block * step, kb.let("length", kb.minimum(length - kb.block * step, step))
        _loops(kb, problem, problem.update, spans)
        return code_generator(self.target).generate(kb.program(blocks), name)


def configurations(problem: Updates, target: Target) -> list[UpdateKernel]:
    return [UpdateKernel(problem, target)]
