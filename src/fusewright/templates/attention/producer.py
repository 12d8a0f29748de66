"""A GPU attention's producer warp: it finds the tiles and their steps, and loads them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import ANY_KEPT, KEPT, PARTIAL
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Node
from fusewright.ir.target import LINE_BYTES
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element
from fusewright.kernel.logic import FALSE, TRUE, all_of, any_of, at_most, equal, less, negated
from fusewright.kernel.pipeline import Cursor
from fusewright.kernel.tma import StridedArray, copy_box
from fusewright.ops.pointwise import mapped
from fusewright.templates.attention.pipelines import DESCRIPTIONS, ENDS_ALL, ENDS_TILE, HEAD, IS_PARTIAL, Pipelines
from fusewright.templates.attention.problem import COORDINATES
from fusewright.templates.attention.scheduler import Span, Tile, TileScheduler, has_bit
from fusewright.templates.attention.scores import Coordinates

#: The coordinates of one of an operand's rows in a stage, and whether that row is within its sequence.
Rows = Callable[[Index], tuple[Coordinates, Node]]
_LANES_A_LINE = LINE_BYTES // VECTOR_BYTES


def ballot(kb: Builder, test: Node) -> Node:
    return kb.apply(intrinsics.BALLOT, test, dtype=dt.unsigned(kb.target.warp_size))


def from_bit(kb: Builder, lanes: Node, lane: Index) -> Node:
    """A ballot's bits from this lane's on."""
    return mapped("bitwise_right_shift", lanes, Cast((kb.scalar(lane),), (), lanes.dtype))


class Steps:
    """Walks a tile's steps that the block mask does not rule out. Each lane looks up one step at a time."""

    _BITS: tuple[int, ...] = (ANY_KEPT, PARTIAL)

    def __init__(self, scheduler: TileScheduler, tile: Tile, span: Span) -> None:
        kb = self.kb = scheduler.kb
        self.scheduler, self.tile, self.span, self.lanes = scheduler, tile, span, kb.target.warp_size
        self.head = kb.variable("chained_head", 0)
        self.step, self._base = kb.variable("step", span.begin - 1), kb.variable("looked_up", -self.lanes)
        self._found = kb.variable("has_step", 1)
        self.exists = less(0, self._found)
        self._ballots = kb.registers("ballots", dt.unsigned(self.lanes), len(self._BITS))
        kb.fill(self._ballots, 0)

    def advance(self) -> None:
        kb, span, step, base = self.kb, self.span, self.step, self._base
        with kb.loop(self.exists):
            kb.assign(step, step + 1)
            with kb.when(at_most(span.end, step)):
                kb.assign(self.head, self.head + 1)
                chained = self.scheduler.problem.chained_heads
                with kb.when(any_of(chained == 1, at_most(span.end, span.begin), equal(self.head, chained))):
                    kb.assign(self._found, 0)
                    kb.break_if(TRUE)
                kb.assign(step, span.begin)
                kb.assign(base, -self.lanes)
            if not self.scheduler.has_block_mask:
                kb.break_if(TRUE)
                return
            with kb.when(at_most(self.lanes, step - base)):
                kb.assign(base, step)
                own = step + kb.lane
                self._look_up(less(own, span.end), lambda: self.scheduler.block_mask(self.tile, span, self.head, own))
            coming = kb.value("coming", from_bit(kb, self._ballots[0], step - base))
            kb.break_if(has_bit(coming, 1))
            with kb.when(mapped("equal", coming, constant(0, coming.dtype))):
                kb.assign(step, base + self.lanes - 1)

    def _look_up(self, exists: Node, flags: Callable[[], Node]) -> None:
        """Gathers the flags of each lane's step."""
        kb = self.kb
        bits = kb.registers("step_bits", dt.int32, 1)[0]
        kb.store(bits, 0)
        with kb.when(exists):
            kb.store(bits, flags())
        for which, bit in enumerate(self._BITS):
            kb.store(self._ballots[which], ballot(kb, has_bit(bits, bit)))

    @property
    def is_empty(self) -> Node:
        """Whether the step is taken although all of it is masked. The consumers then get one beyond the length."""
        return FALSE

    @property
    def is_partial(self) -> Node:
        scheduler = self.scheduler
        masked = TRUE if scheduler.spec.mask else FALSE
        if scheduler.has_block_mask:
            masked = has_bit(from_bit(self.kb, self._ballots[1], self.step - self._base), 1)
        return any_of(negated(self.exists), masked, scheduler.is_cut(self.tile, self.span, self.step))


class Producer:
    def __init__(self, scheduler: TileScheduler, pipelines: Pipelines, arrays: Mapping[int, StridedArray]) -> None:
        self.kb, self.scheduler, self.problem = scheduler.kb, scheduler, scheduler.problem
        self.pipelines, self.arrays = pipelines, arrays

    def run(self, first: Index, assigned: Index, counter: Element | None) -> None:
        """After the `assigned` tiles, blocks draw theirs from a `counter` if there is one. No result depends on it."""
        kb, pipelines = self.kb, self.pipelines
        tiles, assigned = kb.parameter("tiles", self.scheduler.count), kb.parameter("blocks", assigned)
        number, count = kb.variable("tile_number", first), kb.variable("tiles_begun", 0)
        stationary, cursor = pipelines.stationary.cursor(), pipelines.streamed[2].cursor()
        # A tile's first step can be loaded while the tile before it still holds the only stationary stage.
        is_late = pipelines.config.stationary_stages == 1 and self.problem.shared is not None
        with kb.loop(less(number, tiles)):
            tile = self.scheduler.locate(number)
            span = self.scheduler.span(tile)
            if not is_late:
                self._load_stationary(tile, stationary, count)
            is_due = kb.variable("stationary_is_due", 1)
            steps = self._steps(tile, span)
            steps.advance()
            with kb.loop():  # a tile with nothing to do still takes one step, which lies beyond the length
                beyond = ix.ceil_div(tile.streamed_length, self.scheduler.step)
                step = kb.let("step", kb.select(all_of(steps.exists, negated(steps.is_empty)), steps.step, beyond))
                has_head = all_of(self.problem.chained_heads > 1, steps.exists)
                head = kb.let("step_head", kb.select(has_head, steps.head, 0))
                flags = kb.variable("flags", kb.select(steps.is_partial, head * HEAD + IS_PARTIAL, head * HEAD))
                self._begin_step(steps)
                steps.advance()
                is_last = negated(steps.exists)
                with kb.when(all_of(bool(counter), is_last, equal(kb.lane, 0))):
                    kb.assign(number, 0)
                    with kb.when(less(assigned, tiles)):
                        kb.assign(number, kb.apply(intrinsics.ATOMIC_INCREMENT, counter or 0, dtype=dt.int32))
                rows = self._streamed_rows(tile, head, step)
                barrier, expected = self._load_first_streamed(rows, cursor, less(0, flags % 2))
                with kb.when(is_last):
                    drawn = kb.let("drawn", kb.apply(intrinsics.FROM_LANE, number, 0)) if counter else number
                    kb.assign(number, drawn + assigned)
                    kb.assign(flags, kb.select(less(number, tiles), flags + ENDS_TILE, flags + ENDS_TILE + ENDS_ALL))
                with kb.when(equal(kb.lane, 0)):
                    for position, value in enumerate((step, flags)):
                        kb.store(pipelines.steps[cursor.stage, position], kb.scalar(value))
                self._announce(barrier, expected)
                if 3 in pipelines.streamed:
                    barrier = pipelines.streamed[3].acquire(pipelines.at(3, cursor))
                    self._announce(barrier, self._load(3, rows, pipelines.at(3, cursor).stage, barrier))
                if is_late:
                    with kb.when(less(0, is_due)):
                        self._load_stationary(tile, stationary, count)
                    kb.assign(is_due, 0)
                cursor.advance()
                kb.break_if(is_last)
            stationary.advance()
            kb.assign(count, count + 1)
        kb.launch_dependents()
        kb.call(intrinsics.WAIT_FOR_COPIES)

    def _steps(self, tile: Tile, span: Span) -> Steps:
        return Steps(self.scheduler, tile, span)

    def _begin_step(self, steps: Steps) -> None:
        """What precedes a step's loads."""

    def _announce(self, barrier: Element, tma_bytes: Index) -> None:
        kb = self.kb
        for expects in kb.either(all_of(tma_bytes != 0, equal(kb.lane, 0))):
            if expects:
                kb.call(intrinsics.MBARRIER_EXPECT_BYTES, barrier, tma_bytes)
            else:
                kb.call(intrinsics.MBARRIER_ARRIVE, barrier)

    def _load_stationary(self, tile: Tile, cursor: Cursor, count: Index) -> None:
        kb, barrier = self.kb, self.pipelines.stationary.acquire(cursor)

        def rows(row: Index) -> tuple[Coordinates, Node]:
            place = self.scheduler.coordinates(tile, row)
            return place, less(place.stationary, tile.length)

        expected = sum(self._load(slot, rows, cursor.stage, barrier) for slot in self.problem.score_matmuls)
        with kb.when(equal(kb.lane, 0)):
            for position, name in enumerate(self.scheduler.varying):
                kb.store(self.pipelines.tiles[count % DESCRIPTIONS, position], kb.scalar(getattr(tile, name)))
        self._announce(barrier, expected)

    def _streamed_rows(self, tile: Tile, head: Index, step: Index) -> Rows:
        def rows(row: Index) -> tuple[Coordinates, Node]:
            position = step * self.scheduler.step + row
            return self.scheduler.coordinates(tile, 0, head, position), less(position, tile.streamed_length)

        return rows

    def _load_first_streamed(self, rows: Rows, cursor: Cursor, is_partial: Node) -> tuple[Element, Index]:
        """The columns' values are computed before the stage is free, so that their loads overlap the wait."""
        kb, pipelines, step, lanes = self.kb, self.pipelines, self.scheduler.step, self.kb.target.warp_size
        each = -(-step // lanes)
        values = [kb.registers("column_values", tile.dtype, each) for tile in pipelines.columns]
        for i in kb.unroll("i", each) if values else ():
            # Opaque, so that the compiler keeps no address for each i in a register across the loop.
            place, _ = rows(0)
            lane = kb.let("own_column", kb.apply(intrinsics.OPAQUE, place.streamed + kb.lane)) - place.streamed
            place, is_live = rows(lane + i * lanes)
            self.scheduler.maths.hoist("column", place, [x[i] for x in values], is_live)
        barrier = pipelines.streamed[2].acquire(cursor)
        expected = self._load(2, rows, cursor.stage, barrier)
        for i in kb.unroll("i", each):
            with kb.when(less(i * lanes + kb.lane, step)):
                for tile, own in zip(pipelines.columns, values, strict=True):
                    kb.store(tile[cursor.stage, i * lanes + kb.lane], own[i])
        for read in pipelines.staged:
            expected += self._load_staged(read, rows, cursor.stage, barrier, is_partial)
        return barrier, expected

    def _load_staged(self, read: Node, rows: Rows, stage: Index, barrier: Element, is_partial: Node) -> Index:
        """Gives the bytes that TMA will bring. An array that only the mask reads is needed only in partial steps."""
        kb, maths, spec = self.kb, self.scheduler.maths, self.problem.spec
        matrix, array = self.pipelines.staged[read], self.pipelines.staged_arrays[read]
        _, blocks, lines, width = map(ix.content, matrix.tile.shape)
        always_used = maths.uses([*maths.value_roots, *([spec.logit] if spec.logit else [])])
        is_needed = any_of(read in always_used or KEPT in always_used, is_partial)
        with kb.when(is_needed), kb.when(kb.elect()):
            origin = dict(zip(COORDINATES.values(), maths.in_order(rows(0)[0]), strict=True))
            for key in range(0, blocks * width, width):
                box = origin | {"j": origin["j"] + key}
                copy_box(kb, matrix.at(stage, 0, key), array, array.tensor_map(lines), box, barrier)
        return kb.let("staged_bytes", kb.select(is_needed, blocks * lines * LINE_BYTES, 0))

    def _load(self, slot: int, rows: Rows, stage: Index, barrier: Element) -> Index:
        """Starts to load an operand's tile, and gives the bytes that TMA will bring.

        Where a sequence ends inside the tile, threads copy its rows instead, and put zeros after them.
        """
        kb, pipelines, array = self.kb, self.pipelines, self.arrays[slot]
        matrix, height, is_trimmed = pipelines.matrices[slot], pipelines.box_lines(slot), pipelines.is_trimmed(slot)
        _, blocks, lines, width = map(ix.content, matrix.tile.shape)
        by_tma = all_of(bool(height), not is_trimmed or rows(lines - 1)[1])
        for is_by_tma in kb.either(by_tma):
            if not is_by_tma:
                self._copy_rows(slot, rows, stage, is_only_way=not height)
                kb.call(intrinsics.MBARRIER_TRACK_COPIES, barrier)
                continue
            with kb.when(less(kb.lane, lines // height) if lines > height else kb.elect()):
                line = kb.lane * height if lines > height else 0
                origin = self.scheduler.in_memory(slot, rows(line)[0])
                for column in range(0, blocks * width, width):
                    box = origin | {"column": column}
                    copy_box(kb, matrix.at(stage, line, column), array, array.tensor_map(height), box, barrier)
        return kb.let("tma_bytes", kb.select(by_tma, blocks * lines * LINE_BYTES, 0))

    def _copy_rows(self, slot: int, rows: Rows, stage: Index, is_only_way: bool) -> None:
        """Each lane looks up a row. If no TMA can help, all rows are looked up first, and many copies start at once."""
        kb, array, lanes, lines = self.kb, self.arrays[slot], self.kb.target.warp_size, self.pipelines.lines(slot)
        ahead = -(-lines // lanes) if is_only_way and slot >= 2 else 1
        address = kb.with_host_terms(array.offset + ix.dot(map(ix.open_variable, array.shape), array.strides))
        for batch in kb.serial("row_batch", -(-lines // (lanes * ahead))):
            offsets, kept = kb.registers("offsets", kb.offset(0).dtype, ahead), kb.registers("kept", dt.bool_, ahead)
            for i in kb.unroll("i", ahead):
                row = (batch * ahead + i) * lanes + kb.lane
                place, is_live = rows(row)
                kb.store(kept[i], all_of(less(row, lines), is_live))
                kb.store(offsets[i], kb.offset(0))
                with kb.when(kept[i]):
                    origin = self.scheduler.in_memory(slot, place) | {"column": 0}
                    kb.store(offsets[i], kb.offset(ix.substitute(address, origin)))
            for i in kb.unroll("i", ahead):
                live = kb.value("live_rows", ballot(kb, kept[i]))
                # What a stationary row beyond the length holds reaches no result.
                with kb.when(any_of(slot >= 2, mapped("not_equal", live, constant(0, live.dtype)))):
                    at_once = lanes // _LANES_A_LINE
                    for group in kb.serial("row_group", min(lines, lanes) // at_once, 8 if ahead > 1 else 2):
                        row = group * at_once + kb.lane // _LANES_A_LINE
                        offset = kb.let("row_offset", kb.apply(intrinsics.FROM_LANE, offsets[i], row))
                        is_live = kb.value("is_live", has_bit(from_bit(kb, live, row), 1))
                        self._copy_row(slot, stage, (batch * ahead + i) * lanes + row, offset, is_live)

    def _copy_row(self, slot: int, stage: Index, line: Index, offset: Index, is_live: Node) -> None:
        """Eight lanes copy each block of 128 bytes. Zeros pad the head to a whole MMA."""
        kb, matrix, size = self.kb, self.pipelines.matrices[slot], self.problem.dtype.itemsize
        head_size, vector = self.problem.head_size(slot), VECTOR_BYTES // size
        for first in range(0, head_size, matrix.block_width):
            column = first + kb.lane % _LANES_A_LINE * vector
            dest, source = matrix.at(stage, line, column), self.arrays[slot].buffer[offset + column]
            if first + matrix.block_width <= head_size:
                kb.call(intrinsics.ASYNC_COPY, VECTOR_BYTES, dest, source, is_live)
                continue
            with kb.when(less(column, ix.rounded_up(head_size, 16))):
                live_bytes = kb.maximum(0, kb.minimum(VECTOR_BYTES, (head_size - column) * size))
                kb.call(intrinsics.ASYNC_COPY_PREFIX, VECTOR_BYTES, dest, source, kb.select(is_live, live_bytes, 0))
