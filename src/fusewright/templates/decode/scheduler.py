"""Which tile a block has, and which of its steps along the keys the mask leaves live."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import KEPT, H, I, J, givens_in
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import reads_in
from fusewright.kernel.logic import FALSE, all_of
from fusewright.templates.attention.config import is_outlined
from fusewright.templates.attention.problem import COORDINATES
from fusewright.templates.attention.scheduler import Span, Tile, TileScheduler
from fusewright.templates.attention.scores import Coordinates, ScoreMaths
from fusewright.templates.decode.problem import Problem

#: The mask is scanned this many keys at a time, which is one load of a boolean array.
SCANNED = VECTOR_BYTES


class DecodeScheduler(TileScheduler):
    """Splits take the steps in turn, so that each gets an equal share of the live keys, wherever those lie."""

    def __init__(self, kb: Builder, problem: Problem, step: int) -> None:
        self._outlines = kb.target.is_gpu and is_outlined(problem)
        _assume_aligned_mask(problem)
        super().__init__(ScoreMaths(kb, problem, self._outlines), problem.rows, step)

    def place(self) -> Tile:
        """The block's tile, without the fields that must be loaded. The tiles that read the same keys are adjacent."""
        kb, rest, digits = self.kb, self.kb.block, []
        splits = self._splits if self.spec.split_kv > 1 else 1
        is_one_tile = self.spec.grid[2] == 1 and self.rows == self.spec.group
        for extent in (1 if is_one_tile else self.down, splits, self._heads):
            rest, digit = (kb.let("of_block", x, bound=2**31) for x in ix.divide(rest, extent))
            digits.append(digit)
        number, split, head = digits
        return self.common._replace(b=rest, h=head * self.spec.group, split=split, number=number)

    def with_sequence(self, tile: Tile) -> Tile:
        return self.sequence(tile.b)._replace(h=tile.h, split=tile.split, number=tile.number)

    def mask_runs(self, tile: Tile, span: Span, step: Index, is_whole: bool = False) -> Iterator[Buffer]:
        """Loops over the mask of a step's scores, in runs of SCANNED keys. Rows that must have one mask count once.

        A step `is_whole` if all of its keys lie within the grid, so that no load needs a bounds check.
        """
        kb, mask = self.kb, self.spec.mask
        assert mask
        uses = givens_in([mask])
        queries = kb.let("tile_queries", span.bottom - span.top + 1) if I in uses and self.spec.grid[2] != 1 else 1
        for query in kb.serial("query", queries):
            for head in kb.serial("in_group", self.spec.group if H in uses else 1):
                for run in kb.unroll("run", self.step // SCANNED):
                    flags = kb.fragment("mask_run", dt.bool_, SCANNED)
                    kb.fill(flags, FALSE)
                    for lane in kb.serial("key", SCANNED) if self._outlines else kb.vector(SCANNED):
                        key = step * self.step + run * SCANNED + lane
                        at = Coordinates(tile.b, tile.h + head, span.top + query, key)
                        kb.store(flags[lane], self.maths.placed([mask], at, per_score=not is_whole)[0])
                    yield flags

    def is_kept(self, tile: Tile, at: Coordinates, first: Index, is_whole: bool = False) -> Node:
        """Whether a score counts. `first` is a key from which its own is a constant away."""
        mask = self.spec.mask
        is_unmasked = self.maths.placed([mask], at)[0] if mask and is_whole else self.maths.mask(at, {})
        return all_of(is_unmasked, self.is_in_range(tile, at.stationary, first, at.streamed - first))

    def score_value(self, root: Node, at: Coordinates, given: Node, value: Node, kept: Node) -> Node:
        """Evaluates a logit or a weight from the value of the one given that it starts with."""
        return self.maths.per_score("of_score", [root], at, {given: value, KEPT: kept})[0]


def _assume_aligned_mask(problem: Problem) -> None:
    """Guards the alignment that lets the scan load an array of masks in whole vectors."""
    mask, name = problem.spec.mask, COORDINATES[J]
    reads = reads_in(problem.inlined([mask], per_score=True)) if mask else []
    runs = [read for read in reads if ix.slope(read.at[0], name) == 1]
    for index in (index for read in runs for index in (*read.at, *read.when) if name in ix.names(index)):
        problem.guards.assume_multiple(ix.substitute(index, {name: 0}), SCANNED)
