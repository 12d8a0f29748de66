"""The tile scheduler: from a tile's number to its rows, columns and range of K. GPUs and CPUs share it."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.index import Index
from fusewright.kernel.builder import Builder
from fusewright.kernel.logic import all_of, any_of, at_most, equal, less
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
        down = problem.rows // height + groups + 1 if by_rows else ix.ceil_div(problem.rows, height)
        across = ix.ceil_div(problem.columns, width)
        self.count = down * across * splits * (1 if by_rows else groups)
        self.depth = kb.parameter("depth", problem.depth)
        size = functools.partial(kb.parameter, least=1)
        self.rows, self.columns = size("rows", problem.rows), size("columns", problem.columns)
        self._down, self._across = size("tiles_down", down), size("tiles_across", across)
        self._groups, self._splits = size("groups", groups), size("splits", splits)
        self._split_depth = kb.parameter("split_depth", ix.ceil_div(problem.depth, k_step * splits) * k_step)
        # A CPU's code does not depend on its tile's size.
        self.height = height if kb.target.is_gpu else size("tile_height", height)
        self.width = width if kb.target.is_gpu else size("tile_width", width)

    def locate(self, number: Index) -> Tile:
        kb, per_layer = self.kb, self._down * self._across
        layer = kb.let("layer", number // per_layer)
        within = kb.let("in_layer", number - layer * per_layer)
        top = kb.let("band_top", within // (self._band * self._across) * self._band)
        rest = kb.let("in_band", within - top * self._across)
        height = kb.let("band_height", kb.minimum(self._band, self._down - top))
        across = kb.let("band_column", kb.divide(rest, height))
        row = kb.let("tile_row", (top + rest - across * height) * self.height)
        tile = Tile(layer, 0, row, self.rows, kb.let("tile_column", across * self.width), 0, self.depth)
        if self.problem.spec.split_k > 1:
            batch = kb.let("tile_batch", layer // self._splits)
            split = kb.let("tile_split", layer - batch * self._splits)
            k_end = kb.let("k_end", kb.minimum((split + 1) * self._split_depth, self.depth))
            return tile._replace(batch=batch, split=split, k_begin=split * self._split_depth, k_end=k_end)
        if self.problem.spec.grouped == "rows":
            return self._in_group_of_rows(tile)
        if self.problem.spec.grouped:
            k_begin, k_end = (self._group_start(layer + offset, self.depth) for offset in (0, 1))
            return tile._replace(k_begin=k_begin, k_end=k_end)
        return tile if ix.product(self.problem.batch) != 1 else tile._replace(batch=0)

    def _group_start(self, group: Index, length: Index) -> Index:
        """Whatever the array of ends holds, the result lies in [0, length]."""
        kb, end = self.kb, self.problem.group_end
        assert end
        start = kb.variable("group_start", kb.select(equal(group, 0), 0, length))
        with kb.when(all_of(less(0, group), at_most(group, self._groups))):
            kb.define("batch0", group - 1)
            given = kb.value("group_end", casts.cast(with_host_addresses(kb, [end])[0], dt.int32))
            kb.assign(start, kb.maximum(0, kb.minimum(given, length)))
        return start

    def _in_group_of_rows(self, tile: Tile) -> Tile:
        """Group g has the tile rows from start // height + g on, which are always enough.

        The rows that are left after the last group count as one more group, whose K is empty.
        """
        kb = self.kb
        slot = kb.let("slot", tile.row // self.height)
        group = kb.last_where(
            "group", self._groups + 1, lambda g: at_most(self._group_start(g, self.rows) // self.height + g, slot)
        )
        start, row_end = (self._group_start(group + offset, self.rows) for offset in (0, 1))
        row = kb.let("group_row", start + (slot - start // self.height - group) * self.height)
        is_empty = any_of(equal(group, self._groups), at_most(row_end, row))
        k_end = kb.let("k_end", kb.select(is_empty, 0, self.depth))
        batch = kb.let("tile_batch", kb.minimum(group, self._groups - 1))
        return tile._replace(batch=batch, row=row, row_end=row_end, k_end=k_end)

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
