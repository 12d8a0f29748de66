"""The shared memory through which a GPU's producer warp hands tiles and steps to its consumers.

There is a pipeline for the stationary operands, one for the first streamed operand, and one for the second. With the
stationary operands comes the tile's description. With the first streamed one come the step's description, the values
that are hoisted for each column, and any staged arrays. So the consumers need to know nothing else.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from fusewright.ir import dtypes as dt
from fusewright.ir.nodes import Node
from fusewright.kernel.builder import Builder
from fusewright.kernel.pipeline import Cursor, Pipeline
from fusewright.kernel.tma import LEAST_BOX_LINES, StridedArray
from fusewright.templates.attention.config import TileConfig, padded_size, uses_async_mma
from fusewright.templates.attention.problem import Problem
from fusewright.templates.attention.scheduler import Tile

#: A step's flags. It is partial if some of its scores may be masked. The chained head is counted in units of HEAD.
IS_PARTIAL, ENDS_TILE, ENDS_ALL, HEAD = 1, 2, 4, 8
#: A tile's description outlives its operands, until its results are stored.
DESCRIPTIONS = 4
_SLOT_NAMES = (("q", "do", "k", "v"), ("k", "v", "q", "do"))


class Pipelines:
    def __init__(self, kb: Builder, problem: Problem, config: TileConfig, staged: Mapping[Node, StridedArray]) -> None:
        self.problem, self.config, self.target, self.staged_arrays = problem, config, kb.target, staged
        self.is_async, names = uses_async_mma(problem, kb.target), _SLOT_NAMES[problem.spec.side]
        self.matrices = {}
        for slot in problem.operands:
            stages, size = config.stages_of(slot), padded_size(problem, slot)
            name = f"{names[slot]}_tiles"
            self.matrices[slot] = kb.shared_matrix(name, problem.dtype, stages, self.lines(slot), size)
        # A staged array has a line for each query.
        shape = (config.step, config.rows) if problem.spec.side else (config.rows, config.step)
        self.staged = {read: kb.shared_matrix("staged_tiles", read.dtype, config.stages, *shape) for read in staged}
        self.columns = [kb.shared("columns", x.dtype, config.stages, config.step) for x in problem.hoisted["column"]]
        self.tiles = kb.shared("tile_descriptions", dt.int32, DESCRIPTIONS, len(Tile._fields) + 2)
        self.steps = kb.shared("step_descriptions", dt.int32, config.stages, 2)

        def pipeline(slot: int, stages: int) -> Pipeline:
            readers = config.warps * (kb.target.warp_size if self.threads_read(slot) else 1)
            return Pipeline(kb, names[slot], stages, kb.target.warp_size, readers)

        self.stationary = pipeline(0, config.stationary_stages)
        self.streamed = {slot: pipeline(slot, config.stages_of(slot)) for slot in problem.operands if slot >= 2}

    def at(self, slot: int, cursor: Cursor) -> Cursor:
        """A slot's position. A single buffer changes its phase whenever the double-buffered operand changes stage."""
        return cursor._replace(stage=0, phase=cursor.stage) if slot == 3 and self.config.single_buffers_dp else cursor

    def lines(self, slot: int) -> int:
        return self.config.rows if slot < 2 else self.config.step

    def box_lines(self, slot: int) -> int:
        """The height of an operand's TMA boxes, or 0 if threads copy every row."""
        problem, lines = self.problem, self.lines(slot)
        if slot not in problem.operands or not self.target.has_tma or (slot < 2 and problem.packed_heads > 1):
            return 0
        lines = math.gcd(lines, problem.page_size(slot)) if problem.is_paged(slot) else lines
        return lines if lines >= LEAST_BOX_LINES else 0

    def is_trimmed(self, slot: int) -> bool:
        """Whether the rows beyond a sequence's length must not be read."""
        problem, spec = self.problem, self.problem.spec
        if problem.is_paged(slot) or spec.own_start(problem.operands[slot]):
            return True
        return slot >= 2 and bool(spec.lengths[1 - spec.side])

    def is_copied(self, *slots: int) -> bool:
        """Whether async copies may bring one of these operands."""
        return any(x in self.problem.operands and (not self.box_lines(x) or self.is_trimmed(x)) for x in slots)

    @property
    def has_step_data(self) -> bool:
        return bool(self.columns or self.staged)

    def threads_read(self, slot: int) -> bool:
        """Whether each consumer thread reads the stages of this slot's pipeline itself."""
        return not self.is_async or slot == 0 or (slot == 2 and self.has_step_data)

    def threads_read_tma(self, slot: int) -> bool:
        """Whether they read a part of those stages that TMA fills."""
        if self.is_async:
            return slot == 2 and bool(self.staged)
        return bool(self.box_lines(slot) or (slot == 0 and self.box_lines(1)))
