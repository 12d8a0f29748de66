"""Adds each step of a float8 matmul to its float32 accumulator, times the step's block scales if it has any.

Tensor cores keep only about 14 bits of a sum of float8 products. A step is one block of 128 elements of K.
"""

from __future__ import annotations

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import rewritten
from fusewright.ir.index import Index
from fusewright.ir.nodes import SCALE_BLOCK, Node
from fusewright.kernel import intrinsics
from fusewright.kernel.ir import varying
from fusewright.kernel.layout import Layout
from fusewright.ops.pointwise import mapped
from fusewright.schedule.inline import map_indices
from fusewright.templates.matmul.problem import Problem
from fusewright.templates.matmul.scheduler import Tile, TileScheduler
from fusewright.templates.scalars import with_host_addresses


def columns_per_scale(problem: Problem) -> int:
    """How many adjacent columns share one of B's scales, or 0 if there are none."""
    if not problem.scales:
        return 0
    cut = {"mn": SCALE_BLOCK * ix.open_variable("block") + ix.variable("in_block", SCALE_BLOCK)}
    scale = rewritten(problem.scales[1:], lambda x: map_indices(x, lambda i: ix.substitute(i, cut)))
    return 1 if varying(scale, "in_block") else SCALE_BLOCK


class Promotion:
    """A consumer thread holds its rows' scales, and a warp's lanes share out those of the columns.

    Each step's scales are loaded during the step before.
    """

    def __init__(self, scheduler: TileScheduler, layout: Layout, accumulator: Buffer, column_scales: int) -> None:
        """A lane holds `column_scales`. That is 0 if one scale serves all of the consumer's columns."""
        kb = self.kb = scheduler.kb
        self.scheduler, self.layout, self.accumulator = scheduler, layout, accumulator
        self.is_uniform = not column_scales
        self.scales = with_host_addresses(kb, scheduler.problem.scales)
        counts = (layout.count("row"), max(1, column_scales)) if self.scales else ()
        self.current, self.upcoming = (
            [kb.registers(name, accumulator.dtype, count) for count in counts] for name in ("scales", "next_scales")
        )

    def load(self, tile: Tile, top: Index, left: Index, step: Index) -> None:
        """Moves on to the scales that were loaded last, and starts to load this step's."""
        kb, scheduler = self.kb, self.scheduler
        for is_b, scale in enumerate(self.scales):
            current, upcoming = self.current[is_b], self.upcoming[is_b]
            for i in kb.unroll("i", ix.content(upcoming.size)):
                scheduler.define_batch(tile)
                kb.define("k", kb.minimum(tile.k_begin + step * SCALE_BLOCK, scheduler.depth - 1))
                if is_b:
                    kb.define("mn", kb.minimum(left + i * kb.target.warp_size + kb.lane, scheduler.columns - 1))
                else:
                    kb.define("mn", kb.minimum(top + self.layout.position("row", kb.lane, i), scheduler.rows - 1))
                kb.store(current[i], upcoming[i])
                kb.store(upcoming[i], scale)

    def _column_scale(self, number: Index) -> Node:
        """The scale of a thread's column of this number."""
        kb, held = self.kb, self.current[1]
        if self.is_uniform:
            return held[0]
        register, lane = ix.divide(self.layout.offset("column", number), kb.target.warp_size)
        lane += self.layout.origin("column", kb.lane)
        return kb.value("column_scale", kb.apply(intrinsics.FROM_LANE, held[register], lane, dtype=held.dtype))

    def add(self, first_block: int, sums: Buffer) -> None:
        """Adds one step's sums, which are those of the blocks of 64 rows from this one on."""
        kb, layout, (blocks, size) = self.kb, self.layout, map(ix.content, sums.shape)
        rows = layout.count("row") // ix.content(self.accumulator.shape[0])
        for j in kb.unroll("j", layout.count("column")):
            of_column = self._column_scale(j) if self.scales else None
            for i in kb.unroll("i", blocks * rows):
                register = layout.register(i, j)
                step_sum, total = sums[register], self.accumulator[first_block * size + register]
                if of_column:
                    scale = mapped("multiply", self.current[0][first_block * rows + i], of_column)
                    kb.store(total, mapped("fma", step_sum, scale, total))
                else:
                    kb.update(total, "add", step_sum)
