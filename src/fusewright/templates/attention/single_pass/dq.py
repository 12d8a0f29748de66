"""The ordered sums of dQ, and the warps that carry their terms from shared to global memory.

Each tile of dQ has a float32 sum in the scratch buffer, laid out as the consumers' registers are, and a flag that names
the last tile of keys that added to it. The first term is stored, so nothing needs zeroing. The last term never goes
there: its consumers are given the sum so far, and run the epilogue. Later layers reuse the memory, which therefore
stays in the cache.
"""

from __future__ import annotations

from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import ANY_KEPT, MAX_SEQUENCE_LENGTH, PARTIAL
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import LINE_BYTES
from fusewright.kernel import intrinsics
from fusewright.kernel.logic import TRUE, all_of, at_most, equal, less, negated
from fusewright.kernel.pipeline import Cursor, Pipeline
from fusewright.ops.pointwise import mapped
from fusewright.templates.attention.config import TileConfig, dq_columns
from fusewright.templates.attention.producer import ballot
from fusewright.templates.attention.scheduler import Tile, TileScheduler, has_bit

#: What the consumers do with a step's term: leave it in the stage, or finish dQ with it, perhaps adding the stage.
LEAVES, FINISHES, ADDS_AND_FINISHES = range(3)
#: A step's bits besides those of the block mask: all is masked; the tile of keys before or after takes it too.
EMPTY, NEIGHBOURS = 4, {-1: 8, 1: 16}
#: The words of the scratch buffer before the flags, and those of a cache line.
_HEADER, _LINE = 2, LINE_BYTES // 8


class WorkItem(NamedTuple):
    """Which term is coming. The step lies beyond the last if its tile has nothing to do, and is negative at the end."""

    b: Index = 0
    h: Index = 0
    number: Index = 0  # of the tile of keys
    step: Index = 0
    neighbours: Index = 0  # the bits of those that are known to take the step


class DqSums:
    def __init__(self, scheduler: TileScheduler, config: TileConfig) -> None:
        kb, problem = scheduler.kb, scheduler.problem
        self.kb, self.scheduler, self.config, self.heads = kb, scheduler, config, problem.chained_heads
        threads, stages = config.warps * kb.target.warp_size, config.dq_stages
        self.columns = dq_columns(problem, config.step)
        self.may_be_empty = problem.skips and any((problem.spec.mask, *problem.window))
        self._size = config.rows * self.columns
        self.tiles = kb.shared("dq_tiles", dt.float32, stages, self._size // (4 * threads), threads, 4)
        self.ds = kb.shared_matrix("ds_tiles", problem.dtype, 1, config.rows, config.step)
        self.ds_pipeline = Pipeline(kb, "ds", 1, threads, config.warps)
        self.actions = kb.shared("dq_actions", dt.int32, stages, 2)  # each with its step
        self.pipeline = Pipeline(kb, "dq", stages, 1, threads)
        self._items = kb.shared("dq_work_items", dt.int32, 3 * stages, len(WorkItem._fields))
        self.queue = Pipeline(kb, "queue", 3 * stages, 1, kb.target.warp_size)

        steps = ix.ceil_div(problem.spec.grid[2], config.step)
        layers = scheduler.together
        count = layers * self.heads * steps
        zeroed = ix.ceil_div(_HEADER + count, _LINE) * _LINE
        self._scratch = kb.scratch(dt.int64, zeroed, spare=count * self._size // 2)
        self.counter, self.failure_flag = self._scratch[0], self._scratch[1]
        self.steps, self._layers = kb.parameter("steps", steps, 1), kb.parameter("summed_layers", layers, 1)
        self._first_sum = kb.parameter("first_sum", zeroed // _LINE) * _LINE

    def visit(self, tile: Tile, head: Index, step: Index) -> Node:
        """The bits ANY_KEPT, if a tile of keys takes this step, and PARTIAL.

        The tile on the diagonal takes even an EMPTY step, which is all masked, so that every tile of dQ has a term.
        """
        kb, scheduler = self.kb, self.scheduler
        bits, span = kb.registers("visit", dt.int32, 1)[0], scheduler.whole_span(tile)
        kb.store(bits, PARTIAL)
        with kb.when(all_of(at_most(span.begin, step), less(step, span.end))):
            kb.store(bits, scheduler.block_mask(tile, span, head, step))
        diagonal = kb.let("diagonal", kb.minimum(step // (self.config.rows // self.config.step), scheduler.down - 1))
        with kb.when(all_of(self.may_be_empty, equal(tile.number, diagonal), negated(has_bit(bits, ANY_KEPT)))):
            kb.store(bits, ANY_KEPT | PARTIAL | EMPTY)
        return bits

    def enqueue(self, cursor: Cursor, item: WorkItem) -> None:
        """The producer hands a work item to the next stage's warp."""
        kb = self.kb
        with kb.when(equal(kb.lane, 0)):
            barrier = self.queue.acquire(cursor)
            for position, value in enumerate(item):
                kb.store(self._items[cursor.stage, position], kb.scalar(value))
            kb.call(intrinsics.MBARRIER_ARRIVE, barrier)
        cursor.advance()

    def _distance(self, tile: Tile, item: WorkItem, direction: int) -> Index:
        """How far it is to the nearest tile of keys in this direction that takes the step too, or 0 if none does."""
        kb, lanes, down = self.kb, self.kb.target.warp_size, self.scheduler.down
        found = kb.variable("distance", item.neighbours // NEIGHBOURS[direction] % 2)
        beyond = down - 1 - tile.number if direction > 0 else tile.number
        others = kb.let("others", kb.select(less(0, found), 0, beyond))
        for first in kb.stepping("nearest", 0, others, lanes):
            takes = kb.registers("takes_step", dt.bool_, 1)[0]
            kb.store(takes, False)
            with kb.when(less(first + kb.lane, others)):
                number = kb.let("other_tile", tile.number + direction * (first + kb.lane + 1), down)
                kb.store(takes, has_bit(self.visit(tile._replace(number=number), 0, item.step), ANY_KEPT))
            takers = kb.value("takers", ballot(kb, takes))
            with kb.when(mapped("not_equal", takers, constant(0, takers.dtype))):
                to_lowest = mapped("bitwise_xor", takers, mapped("subtract", takers, constant(1, takers.dtype)))
                kb.assign(found, first + kb.let("lanes", kb.apply(intrinsics.POPCOUNT, to_lowest, dtype=dt.int32)))
                kb.break_if(TRUE)
        return found

    def accumulate(self, stage: Index) -> None:
        """The loop of the warp that empties this stage."""
        kb, pipeline = self.kb, self.pipeline
        cursor, phase = self.queue.cursor(), kb.variable("dq_phase", 0)
        cursor.skip(stage)
        with kb.loop():
            self.queue.wait(cursor)
            fields = [kb.let("queued", self._items[cursor.stage, at]) for at in range(len(WorkItem._fields))]
            self.queue.release(cursor.stage, True, False)
            cursor.skip(self.config.dq_stages)
            kb.break_if(less(WorkItem(*fields).step, 0))
            item = WorkItem(*(kb.let("term", x, MAX_SEQUENCE_LENGTH) for x in fields))
            with kb.when(equal(kb.lane, 0)):
                kb.store(self.actions[stage, 1], kb.scalar(item.step))
            for exists in kb.either(less(item.step, self.steps)):
                if exists:
                    self._add_term(item, stage, phase)
                    continue
                with kb.when(equal(kb.lane, 0)):  # the one step of a tile with nothing to do, which has no rows
                    kb.store(self.actions[stage, 0], FINISHES)
                    kb.call(intrinsics.MBARRIER_ARRIVE, pipeline.full(stage))
            with kb.when(equal(kb.lane, 0)):
                kb.call(intrinsics.MBARRIER_WAIT, pipeline.empty(stage), phase)
            kb.call(intrinsics.WARP_BARRIER)
            kb.assign(phase, 1 - phase)

    def _add_term(self, item: WorkItem, stage: Index, phase: Index) -> None:
        """A flag counts tiles of keys, through all the layers that have used its sum. Each use is a generation."""
        kb, down, size = self.kb, self.scheduler.down, self._size * dt.float32.itemsize
        tile, step = self.scheduler.sequence(item.b)._replace(h=item.h, number=item.number), item.step
        before, after = (self._distance(tile, item, direction) for direction in NEIGHBOURS)
        generation, layer = (kb.let("in_generations", x) for x in ix.divide(self.scheduler.layer(tile), self._layers))
        which = kb.let("sum_number", (layer * self.steps + step) * self.heads + tile.h % self.heads)
        flag, total = self._scratch[_HEADER + which], self._scratch[self._first_sum + which * self._size // 2]
        follows, own = less(0, before), generation * down + tile.number + 1
        awaited = kb.let("awaited", kb.select(follows, own - before, generation * down))
        staged, ready = self.tiles[stage, 0, 0, 0], self.pipeline.full(stage)
        with kb.when(equal(kb.lane, 0)):
            action = kb.select(less(0, after), LEAVES, kb.select(follows, ADDS_AND_FINISHES, FINISHES))
            kb.store(self.actions[stage, 0], action)
            for fetches in kb.either(all_of(follows, equal(after, 0))):
                if fetches:
                    kb.call(intrinsics.WAIT_FOR_FLAG, flag, awaited)
                    kb.call(intrinsics.MBARRIER_EXPECT_BYTES, ready, size)
                    kb.call(intrinsics.BULK_LOAD, size, staged, total, ready)
                    kb.call(intrinsics.MBARRIER_WAIT, ready, phase)
                else:
                    kb.call(intrinsics.MBARRIER_ARRIVE, ready)
                    kb.call(intrinsics.WAIT_FOR_FLAG, flag, awaited)
            with kb.when(less(0, after)):
                kb.call(intrinsics.MBARRIER_WAIT, self.pipeline.empty(stage), phase)
                kb.call(intrinsics.BULK_ACCUMULATE, size, total, staged, follows)
            kb.call(intrinsics.SET_FLAG, flag, kb.select(less(0, after), own, (generation + 1) * down))
