"""How the warps of a persistent block learn which tiles are theirs.

A dense matmul's tiles take equally long, so each block takes every n-th one. A grouped matmul's tiles do not, so a
block takes its next one from a counter when it is ready for it. Which block computes a tile changes no result.
"""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.index import Index
from fusewright.kernel import intrinsics
from fusewright.kernel.logic import equal, less
from fusewright.kernel.pipeline import Cursor, Pipeline
from fusewright.templates.matmul.scheduler import GroupSearch, Tile, TileScheduler

#: A consumer reads its next tile while the producer may already be finding the one after that.
_QUEUED_TILES = 2


class StridedTiles:
    """The blocks of a cluster divide a tile, and lie these numbers of rows and columns `apart`."""

    def __init__(self, scheduler: TileScheduler, blocks: int, cluster: int, apart: tuple[int, int]) -> None:
        self.kb, self.scheduler = scheduler.kb, scheduler
        self.count = self.kb.parameter("tiles", scheduler.count)
        self.stride = self.kb.parameter("tile_stride", blocks // cluster)
        self._down, self._across = (ix.variable("cx", cluster) * distance for distance in apart)

    def locate(self, number: Index) -> Tile:
        tile = self.scheduler.locate(number)
        return tile._replace(row=tile.row + self._down, column=tile.column + self._across)

    def for_producer(self) -> Iterator[Tile]:
        for number in self.kb.stepping("tile_number", self.kb.block, self.count, self.stride):
            yield self.locate(number)

    def for_consumer(self) -> StridedReader:
        return StridedReader(self)


class StridedReader:
    """A consumer's position. `look_ahead` puts the next tile in `upcoming`, and `advance` then moves to it.

    Once `has_tile` is false, `upcoming` still lies inside the matmul.
    """

    def __init__(self, tiles: StridedTiles) -> None:
        self._kb, self._tiles = tiles.kb, tiles
        self._number = self._kb.variable("tile_number", self._kb.block)
        self.has_tile = less(self._number, tiles.count)
        self.upcoming = Tile(*self._kb.variables("next", self._located(self._number)))

    def _located(self, number: Index) -> Tile:
        return self._tiles.locate(self._kb.let("clamped", self._kb.minimum(number, self._tiles.count - 1)))

    def look_ahead(self) -> None:
        self._kb.assign_all(self.upcoming, self._located(self._number + self._tiles.stride))

    def advance(self) -> None:
        self._kb.assign(self._number, self._number + self._tiles.stride)


class TileQueue:
    """The first producer warp finds each tile, and passes it to the block's `readers` through shared memory.

    A tile whose `row_end` is 0 comes last.
    """

    def __init__(self, scheduler: TileScheduler, blocks: int, readers: int) -> None:
        kb = self.kb = scheduler.kb
        self._scheduler, self._counter = scheduler, kb.scratch(dt.int32, 1)
        self._count, self._blocks = kb.parameter("tiles", scheduler.count), kb.parameter("blocks", blocks)
        self._slots = kb.shared("tile_queue", dt.int32, _QUEUED_TILES, len(Tile._fields))
        self._pipeline = Pipeline(kb, "tile", _QUEUED_TILES, 1, readers)
        self._is_by_rows = scheduler.problem.spec.grouped == "rows"
        self._constant = {"split": 0, "k_begin": 0} if self._is_by_rows else {"split": 0}

    def cursor(self) -> Cursor:
        return self._pipeline.cursor()

    def _locate(self, number: Index, search: GroupSearch | None) -> Tile:
        if search:
            return search.locate(number)
        kb = self.kb
        tile = self._scheduler.locate(kb.let("clamped", kb.minimum(number, self._count - 1)))
        return tile._replace(row_end=kb.let("row_end", kb.select(less(number, self._count), tile.row_end, 0)))

    def _write(self, tile: Tile, cursor: Cursor) -> None:
        kb = self.kb
        with kb.when(equal(kb.lane, 0)):
            barrier = self._pipeline.acquire(cursor)
            for position, (name, value) in enumerate(tile._asdict().items()):
                if name not in self._constant:
                    kb.store(self._slots[cursor.stage, position], kb.scalar(value))
            kb.call(intrinsics.MBARRIER_ARRIVE, barrier)
        kb.call(intrinsics.WARP_BARRIER)

    def read(self, cursor: Cursor) -> Tile:
        kb, fields = self.kb, dict[str, Index](self._constant)
        self._pipeline.wait(cursor)
        for position, name in enumerate(Tile._fields):
            if name not in fields:
                fields[name] = kb.let(
                    f"queued_{name}", kb.apply(intrinsics.UNIFORM, self._slots[cursor.stage, position])
                )
        self._pipeline.release(cursor.stage, by_each_thread=True, after_reading_tma=False)
        cursor.advance()
        return Tile(**fields)

    def for_producer(self) -> Iterator[Tile]:
        """A block's first tile has the block's own number, so that its loads need not wait for the counter."""
        kb, cursor = self.kb, self.cursor()
        number = kb.variable("tile_number", kb.block)
        search = GroupSearch(self._scheduler) if self._is_by_rows else None
        with kb.loop():
            with kb.when(equal(kb.warp, 0)):
                self._write(self._locate(kb.let("drawn", kb.apply(intrinsics.FROM_LANE, number, 0)), search), cursor)
            tile = self.read(cursor)
            kb.break_if(equal(tile.row_end, 0))
            yield tile
            with kb.when(equal(kb.thread, 0)):
                kb.assign(number, self._blocks + kb.let("taken", kb.apply(intrinsics.FETCH_ADD, self._counter[0], 1)))

    def for_consumer(self) -> QueueReader:
        return QueueReader(self)


class QueueReader:
    """As `StridedReader`."""

    def __init__(self, queue: TileQueue) -> None:
        self._kb, self._queue, self._cursor = queue.kb, queue, queue.cursor()
        self.upcoming = Tile(*self._kb.variables("next", queue.read(self._cursor)))
        self._row_end = self._kb.variable("current_row_end", self.upcoming.row_end)
        self.has_tile = less(0, self._row_end)

    def look_ahead(self) -> None:
        with self._kb.when(self.has_tile):
            self._kb.assign_all(self.upcoming, self._queue.read(self._cursor))

    def advance(self) -> None:
        self._kb.assign(self._row_end, self.upcoming.row_end)
