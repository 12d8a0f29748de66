"""The producer warp of the single-pass backward kernel."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.ir import index as ix
from fusewright.ir.attention import ANY_KEPT, MAX_SEQUENCE_LENGTH, PARTIAL
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.kernel.ir import Element
from fusewright.kernel.logic import all_of, any_of, at_most, less, negated
from fusewright.kernel.tma import StridedArray
from fusewright.ops.pointwise import mapped
from fusewright.templates.attention.pipelines import Pipelines
from fusewright.templates.attention.producer import Producer, Steps, from_bit
from fusewright.templates.attention.scheduler import Span, Tile, TileScheduler, has_bit
from fusewright.templates.attention.single_pass.dq import EMPTY, NEIGHBOURS, DqSums, WorkItem


class _DescendingSteps(Steps):
    """Walks from the last queries to the first, and through a group's heads at each.

    Under a causal mask all tiles of keys then start at the same tile of dQ, and stay as far apart as they started.
    """

    _BITS = (ANY_KEPT, PARTIAL, EMPTY, *NEIGHBOURS.values())

    def __init__(self, sums: DqSums, tile: Tile, span: Span) -> None:
        super().__init__(sums.scheduler, tile, span)
        self._sums, self._position = sums, self.kb.variable("position", -1)

    def _at(self, position: Index) -> tuple[Index, Index]:
        count, head = ix.divide(self.kb.let("place", position, MAX_SEQUENCE_LENGTH), self._sums.heads)
        return head, self.kb.let("its_step", self._sums.steps - 1 - count, MAX_SEQUENCE_LENGTH)

    def _flags(self, head: Index, step: Index) -> Node:
        """The neighbours are looked up here too, where one wait for the block mask serves many steps."""
        kb, tile, down = self.kb, self.tile, self.scheduler.down
        flags = self._sums.visit(tile, head, step)
        for direction, bit in NEIGHBOURS.items() if self.scheduler.has_block_mask else ():
            number = kb.let("neighbour", kb.minimum(kb.maximum(tile.number + direction, 0), down - 1), down)
            takes = has_bit(self._sums.visit(tile._replace(number=number), head, step), ANY_KEPT)
            is_there = less(0, tile.number) if direction < 0 else less(tile.number + 1, down)
            flags = mapped("bitwise_or", flags, kb.select(all_of(is_there, takes), bit, 0))
        return flags

    def advance(self) -> None:
        kb, position, base, count = self.kb, self._position, self._base, self._sums.steps * self._sums.heads
        with kb.loop(self.exists):
            kb.assign(position, position + 1)
            kb.assign(self._found, kb.select(less(position, count), 1, 0))
            kb.break_if(negated(self.exists))
            with kb.when(at_most(self.lanes, position - base)):
                kb.assign(base, position)
                own = position + kb.lane
                self._look_up(less(own, count), lambda: self._flags(*self._at(own)))
            coming = kb.value("coming", from_bit(kb, self._ballots[0], position - base))
            with kb.when(has_bit(coming, 1)):
                kb.assign_all((self.head, self.step), self._at(position))
                kb.break_if(self.exists)
            with kb.when(negated(has_bit(coming, 2**self.lanes - 1))):
                kb.assign(position, base + self.lanes - 1)

    def _has(self, bit: int) -> Node:
        return has_bit(from_bit(self.kb, self._ballots[self._BITS.index(bit)], self._position - self._base), 1)

    @property
    def neighbours(self) -> Index:
        if not self.scheduler.has_block_mask:
            return 0
        return sum(self.kb.let("is_beside", self.kb.select(self._has(bit), bit, 0)) for bit in NEIGHBOURS.values())

    @property
    def is_empty(self) -> Node:
        return all_of(self._sums.may_be_empty, self.exists, self._has(EMPTY))

    @property
    def is_partial(self) -> Node:
        """The rows beyond the last key are masked too, since they would reach dQ."""
        is_short = less(self.span.bottom, self.span.top + self.scheduler.rows - 1)
        is_cut = self.scheduler.is_cut(self.tile, self.span, self.step)
        return any_of(negated(self.exists), self._has(PARTIAL), is_short, is_cut)


class SinglePassProducer(Producer):
    def __init__(
        self, scheduler: TileScheduler, pipelines: Pipelines, arrays: Mapping[int, StridedArray], sums: DqSums
    ) -> None:
        super().__init__(scheduler, pipelines, arrays)
        self._sums, self._queue_cursor = sums, sums.queue.cursor()

    def run(self, first: Index, assigned: Index, counter: Element | None) -> None:
        super().run(first, assigned, counter)
        for _ in self.kb.serial("ended", self.pipelines.config.dq_stages):
            self._sums.enqueue(self._queue_cursor, WorkItem(step=-1))

    def _steps(self, tile: Tile, span: Span) -> Steps:
        return _DescendingSteps(self._sums, tile, span)

    def _begin_step(self, steps: Steps) -> None:
        assert isinstance(steps, _DescendingSteps)
        tile, step = steps.tile, self.kb.let("dq_step", self.kb.select(steps.exists, steps.step, self._sums.steps))
        item = WorkItem(tile.b, tile.h + steps.head, tile.number, step, steps.neighbours)
        self._sums.enqueue(self._queue_cursor, item)
