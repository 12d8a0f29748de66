"""A scatter with a reduction on the CPU, in memory. Each target has one thread, which combines its values in order.

Threads share an axis along which the targets differ. Where whole rows are scattered, each thread instead reads all the
keys, and takes the rows for its own range of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.code import KernelCode
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Node
from fusewright.ir.scalars import Read
from fusewright.ir.target import CPU_LINE_BYTES, Target
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import varying
from fusewright.kernel.logic import TRUE, all_of, at_most, less
from fusewright.ops.pointwise import mapped
from fusewright.templates.epilogue import store_element
from fusewright.templates.interface import Configured
from fusewright.templates.scalars import hoisted, scalars_of, with_scalars
from fusewright.templates.scatter.problem import Updates

#: A block makes about this many updates, which outweighs the cost of handing it out.
_BLOCK_ELEMENTS = 1 << 14
#: A block has at least this many neighbouring columns, so that threads seldom share a cache line.
_FEWEST_COLUMNS = 64
#: With more threads than this, reading all the keys would be most of each one's work.
_MOST_OWNERS = 16
#: Single elements are updated this many to a step of the loop.
_UNROLLED = 4


def for_lanes(kb: Builder, mode: str, value: Node) -> Node:
    """The value, as an operand that SIMD lanes can combine.

    If a select may make a maximum's operand a constant, g++ branches around the test for NaN, and vectorises nothing.
    A factor of 1 that only the host knows hides the constant.
    """
    if value.dtype.kind != "f" or mode not in ("maximum", "minimum") or isinstance(value, Read):
        return value
    return mapped("multiply", value, Cast((kb.scalar(kb.parameter("one", 1)),), (), value.dtype))


@dataclass(frozen=True)
class UpdateKernel(Configured):
    problem: Updates
    by_keys: bool  # whether each thread has a range of the keys

    @property
    def pattern(self) -> str:
        return "scatter, in order"

    def _loops(self, kb: Builder, spans: Sequence[tuple[Index, Index]], keys: Sequence[Index], axis: int = 0) -> None:
        """The loops from this axis inwards, each with a start and a length. `keys` is the block's range, if any."""
        problem, (start, length) = self.problem, spans[axis]
        if axis < len(spans) - 1:
            for step in kb.serial("i", length):
                kb.define(f"axis{axis}", start + step)
                self._loops(kb, spans, keys, axis + 1)
            return
        key = kb.let("key", problem.key) if keys else 0
        with kb.when(all_of(at_most(keys[0], key), less(key, keys[1])) if keys else TRUE):
            (update,) = with_scalars([problem.update], hoisted(kb, scalars_of([problem.update]), f"axis{axis}"))
            for step in kb.vector(length) if axis in problem.own else kb.serial("i", length, _UNROLLED):
                kb.define(f"axis{axis}", start + step)
                total = mapped(problem.mode, update.dest, for_lanes(kb, problem.mode, update.value))
                store_element(kb, [update._replace(value=total)], {})

    def build(self, name: str) -> KernelCode:
        problem, kb = self.problem, Builder(self.target, wide_index=True)
        spans: list[tuple[Index, Index]] = [(0, length) for length in problem.lengths or (1,)]
        blocks: Index = 1
        keys: tuple[Index, ...] = ()
        if self.by_keys:
            owners = kb.let("owners", kb.minimum(kb.apply(intrinsics.THREAD_COUNT, dtype=dt.int32), _MOST_OWNERS))
            share = kb.let("share", kb.divide(problem.targets - 1, owners)) + 1
            blocks, keys = _MOST_OWNERS, (kb.block * share, (kb.block + 1) * share)
        elif problem.own:
            axis, value = problem.own[0], problem.guards.value
            length = problem.lengths[axis]
            step = 1 << (_BLOCK_ELEMENTS * value(length) // value(problem.work.elements)).bit_length()
            step = max(step, _FEWEST_COLUMNS) if axis == len(spans) - 1 else step
            blocks = ix.ceil_div(length, step)
            spans[axis] = kb.block * step, kb.let("length", kb.minimum(length - kb.block * step, step))
        with kb.when(less(kb.block, owners) if self.by_keys else TRUE):
            self._loops(kb, spans, keys)
        return code_generator(self.target).generate(kb.program(blocks), name)


def configurations(problem: Updates, target: Target) -> list[UpdateKernel]:
    last = len(problem.lengths) - 1
    has_rows = problem.own[:1] == (last,) and not varying([problem.key], f"axis{last}")
    row_bytes = problem.guards.value(problem.lengths[-1]) * problem.update.value.dtype.itemsize if has_rows else 0
    return [UpdateKernel(problem, target, by_keys=row_bytes >= CPU_LINE_BYTES)]
