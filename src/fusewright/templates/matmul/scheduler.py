"""The tile scheduler: from a tile's number to its rows, columns and range of K. GPUs and CPUs share it."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.index import Index
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.logic import all_of, at_most, equal, less
from fusewright.ops import casts
from fusewright.templates.matmul.problem import Problem
from fusewright.templates.scalars import with_host_addresses


class Tile(NamedTuple):
    """It has the rows from `row` up to at most `row_end`."""

    batch: Index
    split: Index
    row: Index
    row_end: Index
    column: Index
    k_begin: Index
    k_end: Index


class TileScheduler:
    """Consecutive tiles take a `band` of tile rows column by column, so that they share what they load."""

    def __init__(self, kb: Builder, problem: Problem, height: int, width: int, k_step: int, band: int) -> None:
        self.kb, self.problem, self._band = kb, problem, band
        groups, splits, by_rows = ix.product(problem.batch), problem.spec.split_k, problem.spec.grouped == "rows"
        # Groups of rows have at most this many rows of tiles. Only the device knows how many.
        down = problem.rows // height + groups + 1 if by_rows else ix.ceil_div(problem.rows, height)
        across = ix.ceil_div(problem.columns, width)
        self.count = down * across * splits * (1 if by_rows else groups)
        self.depth = kb.parameter("depth", problem.depth)
        size = functools.partial(kb.parameter, least=1)
        self.rows, self.columns = size("rows", problem.rows), size("columns", problem.columns)
        self._down, self.across = size("tiles_down", down), size("tiles_across", across)
        self.groups, self._splits = size("groups", groups), size("splits", splits)
        self._split_depth = kb.parameter("split_depth", ix.ceil_div(problem.depth, k_step * splits) * k_step)
        # A CPU's code does not depend on its tile's size.
        self.height = height if kb.target.is_gpu else size("tile_height", height)
        self.width = width if kb.target.is_gpu else size("tile_width", width)

    def in_bands(self, number: Index, down: Index) -> tuple[Index, Index]:
        """The first row and column of a tile, in a matrix that has `down` rows of tiles."""
        kb = self.kb
        top = kb.let("band_top", number // (self._band * self.across) * self._band)
        rest = kb.let("in_band", number - top * self.across)
        height = kb.let("band_height", kb.minimum(self._band, down - top))
        across = kb.let("band_column", kb.divide(rest, height))
        row = kb.let("tile_row", (top + rest - across * height) * self.height)
        return row, kb.let("tile_column", across * self.width)

    def locate(self, number: Index) -> Tile:
        if self.problem.spec.grouped == "rows":
            return GroupSearch(self).locate(number)
        kb, per_layer = self.kb, self._down * self.across
        layer = kb.let("layer", number // per_layer)
        row, column = self.in_bands(kb.let("in_layer", number - layer * per_layer), self._down)
        tile = Tile(layer, 0, row, self.rows, column, 0, self.depth)
        if self.problem.spec.split_k > 1:
            batch = kb.let("tile_batch", layer // self._splits)
            split = kb.let("tile_split", layer - batch * self._splits)
            k_end = kb.let("k_end", kb.minimum((split + 1) * self._split_depth, self.depth))
            return tile._replace(batch=batch, split=split, k_begin=split * self._split_depth, k_end=k_end)
        if self.problem.spec.grouped:
            k_begin, k_end = (self.group_start(layer + offset, self.depth) for offset in (0, 1))
            return tile._replace(k_begin=k_begin, k_end=k_end)
        return tile if ix.product(self.problem.batch) != 1 else tile._replace(batch=0)

    def group_start(self, group: Index, length: Index) -> Index:
        """Whatever the array of ends holds, the result lies in [0, length]."""
        kb, end = self.kb, self.problem.group_end
        assert end
        start = kb.variable("group_start", kb.select(equal(group, 0), 0, length))
        with kb.when(all_of(less(0, group), at_most(group, self.groups))):
            kb.define("batch0", group - 1)
            given = kb.value("group_end", casts.cast(with_host_addresses(kb, [end])[0], dt.int32))
            kb.assign(start, kb.maximum(0, kb.minimum(given, length)))
        return start

    def batch_coordinates(self, tile: Tile) -> dict[str, Index]:
        axes = {f"batch{axis}": extent for axis, extent in enumerate(self.problem.batch) if extent != 1}
        rest, found = tile.batch, {}
        for name in reversed(axes):
            rest, found[name] = (0, rest) if name == next(iter(axes)) else ix.divide(rest, axes[name])
        return found

    def define_batch(self, tile: Tile) -> None:
        """Defines the batch's variables and `split`, which the problem's scalars use."""
        for name, value in self.batch_coordinates(tile).items():
            self.kb.define(name, value)
        if self.problem.spec.split_k > 1:
            self.kb.define("split", tile.split)


class GroupSearch:
    """Finds the tiles of groups of rows, which are numbered group by group. The numbers asked for must not decrease.

    Each lane of a warp holds one group, and the warp moves on to the next groups when a number lies beyond these. The
    rows after the last group count as one more group, whose K is empty.
    """

    def __init__(self, scheduler: TileScheduler) -> None:
        kb = self.kb = scheduler.kb
        self._scheduler, self._lanes = scheduler, kb.target.warp_size
        self._start, self._end, self._first_tile = (kb.variable(f"own_{x}", 0) for x in ("start", "end", "first_tile"))
        self._groups_seen, self._tiles_seen = kb.variable("groups_seen", 0), kb.variable("tiles_seen", 0)

    def _from_lane(self, value: Index, lane: Index) -> Index:
        return self.kb.let("shuffled", self.kb.apply(intrinsics.FROM_LANE, value, lane)) if self._lanes > 1 else value

    def _tiles_down(self, start: Index, end: Index) -> Index:
        kb, height = self.kb, self._scheduler.height
        return kb.let("group_down", kb.divide(kb.let("group_rows", kb.maximum(0, end - start)) + height - 1, height))

    def _load_groups(self) -> None:
        kb, scheduler = self.kb, self._scheduler
        for offset, bound in enumerate((self._start, self._end)):
            kb.assign(bound, scheduler.group_start(self._groups_seen + kb.lane + offset, scheduler.rows))
        own = kb.let("own_tiles", self._tiles_down(self._start, self._end) * scheduler.across)
        total = kb.variable("prefix_sum", own)
        for distance in (1 << bit for bit in range(self._lanes.bit_length() - 1)):
            earlier = self._from_lane(total, (kb.lane + self._lanes - distance) % self._lanes)
            kb.assign(total, kb.select(less(kb.lane, distance), total, total + earlier))
        kb.assign(self._first_tile, self._tiles_seen + total - own)
        kb.assign(self._tiles_seen, self._tiles_seen + self._from_lane(total, self._lanes - 1))
        kb.assign(self._groups_seen, self._groups_seen + self._lanes)

    def locate(self, number: Index) -> Tile:
        """A number beyond the last tile gives a tile whose `row_end` is 0."""
        kb, scheduler, groups = self.kb, self._scheduler, self._scheduler.groups
        with kb.loop(all_of(at_most(self._tiles_seen, number), at_most(self._groups_seen, groups))):
            self._load_groups()
        tile = Tile(*(kb.variable(f"found_{name}", 0) for name in Tile._fields))._replace(split=0, k_begin=0)
        with kb.when(less(number, self._tiles_seen)):
            lane = kb.last_where("owner", self._lanes, lambda i: at_most(self._from_lane(self._first_tile, i), number))
            start, end, first = (self._from_lane(x, lane) for x in (self._start, self._end, self._first_tile))
            group = kb.let("group", self._groups_seen - self._lanes + lane)
            row, column = scheduler.in_bands(kb.let("in_group", number - first), self._tiles_down(start, end))
            batch = kb.let("tile_batch", kb.minimum(group, groups - 1))
            k_end = kb.let("k_end", kb.select(less(group, groups), scheduler.depth, 0))
            kb.assign_all(tile, Tile(batch, 0, start + row, end, column, 0, k_end))
        return tile
