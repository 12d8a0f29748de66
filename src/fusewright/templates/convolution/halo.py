"""What the kernels for narrow groups share: a tile and its halo in shared memory, which MMAs read.

Each input is loaded once for all taps. An MMA's operand is gathered from the tile in vectors of one pixel's channels,
so strides and dilations only change addresses. The first vector of each tile is zeros, which stand in for whatever an
MMA reaches beyond the real terms, so that no infinity is multiplied that the convolution would not multiply.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import Target
from fusewright.kernel import intrinsics, ir
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element
from fusewright.kernel.layout import SharedMatrix
from fusewright.kernel.logic import holds, less
from fusewright.kernel.mma import WARP_ROWS, WARPGROUP_ROWS, SharedOperand
from fusewright.kernel.passes.vectorize import access_width
from fusewright.templates.convolution.grouped_config import (
    GroupedTile,
    HaloLayout,
    atom_for,
    pitch,
)
from fusewright.templates.convolution.images import Image, Place, placed_read, within
from fusewright.templates.convolution.problem import Problem, require_few
from fusewright.templates.convolution.strips import Phase, nth
from fusewright.templates.scalars import LONGEST, Output

#: A thread that computes an operand has this many vectors in flight.
_BATCH = 4


def gathered(tile: Buffer, address: Callable[[Index, Index], Index]) -> SharedOperand:
    """An operand whose element at (mn, k) has this address. Its atoms along M follow each other without gaps."""

    class Gathered(SharedOperand):
        def at(self, mn: Index, k: Index) -> Element:
            return tile[address(mn, k)]

    return Gathered(SharedMatrix(tile), 0)  # type: ignore[arg-type]


def without_gaps(row: Index) -> Index:
    return row // WARPGROUP_ROWS * WARP_ROWS


class Origin(NamedTuple):
    """A tile's first image, and its first steps down the rows and along them."""

    image: Index
    top: Index
    left: Index


class Tiled(NamedTuple):
    """An image, and a thread's share in moving its tiles. The thread always has the same vector of channels."""

    image: Image
    is_input: bool
    pixels: int  # in a tile
    pitch: int  # of an operand's pixels in shared memory
    at_once: int  # the pixels that the block takes side by side
    first_pixel: Index
    vector: Index  # among the block's channels
    own_vector: Index  # among all channels
    vectors: Index  # in all channels
    is_active: Node


class HaloKernel(abc.ABC):
    """A block has a few adjacent groups, and loops over tiles of pixels."""

    def __init__(self, problem: Problem, target: Target, tile: GroupedTile) -> None:
        self.problem, self.spec, self.tile, self.guards = problem, problem.spec, tile, problem.guards
        self.kb, self.atom = Builder(target, problem.wide_index, tile.threads), atom_for(problem.shape, target)
        self.halo = HaloLayout.of(problem.shape, tile)
        self.down, self.along = self.halo.down, self.halo.along
        self.dtype, self.width = problem.x.dtype, VECTOR_BYTES // problem.x.dtype.itemsize
        self.x_shape, self.y_shape = problem.x_shape, problem.y_shape
        self.parts = problem.parts or tile.parts
        self.columns = ix.rounded_up(self.spec.filters, self.atom.accumulator.extent("column"))

    def program(self) -> ir.Program:
        kb, tile, spec = self.kb, self.tile, self.spec
        self.group_count = kb.parameter("groups", self.y_shape[1] // spec.filters, least=1)
        side_by_side = ix.ceil_div(self.y_shape[1] // spec.filters, tile.groups) * tile.slices
        part, beside = ix.divide(kb.block, kb.parameter("side_by_side", side_by_side, least=1))
        self.part = kb.let("own_part", part, bound=LONGEST)
        self.slice = kb.let("slice", beside % tile.slices, bound=tile.slices)
        self.first_group = kb.let("first_group", beside // tile.slices * tile.groups, bound=LONGEST)
        self.counts = [ix.ceil_div(self.y_shape[0], tile.images), self.down.covering(self.y_shape[2])]
        self.counts.append(self.along.covering(self.y_shape[3]))
        require_few(ix.product(self.counts), self.guards)
        self.tiles = kb.parameter("tiles", ix.product(self.counts))
        self.counts = [kb.parameter("tile_count", count, least=1) for count in self.counts]
        self.x = self.share_of(self.problem.x, is_input=True)
        self.x_tile = self.tile_with_zeros("x_tile", tile.stages * tile.images * self.halo.image)
        self.compute()
        return kb.program(side_by_side * self.parts, resident=tile.resident_blocks)

    @abc.abstractmethod
    def compute(self) -> None: ...

    def tile_with_zeros(self, name: str, size: int) -> Buffer:
        kb = self.kb
        tile = kb.shared(name, self.dtype, self.width + size)
        with kb.when(less(kb.thread, self.width)):
            kb.store(tile[kb.thread], 0.0)
        return tile

    def _origin(self, number: Index) -> Origin:
        kb = self.kb
        rest, along = ix.divide(kb.let("tile", number, bound=LONGEST), self.counts[2])
        image, down = ix.divide(kb.let("rest", rest, bound=LONGEST), self.counts[1])
        starts = image * self.tile.images, self.down.origin(down), self.along.origin(along)
        return Origin(*(kb.let("start", x, bound=LONGEST) for x in starts))

    def share_of(self, given: Node | Sequence[Output], is_input: bool) -> Tiled:
        kb, tile, spec = self.kb, self.tile, self.spec
        shape, per_group = (self.x_shape, spec.terms) if is_input else (self.y_shape, spec.filters)
        image = Image(kb, given, "channel", shape[1], self.width, self.guards)
        pixels = tile.images * self.down.slots * self.along.slots if is_input else tile.pixels
        in_group = per_group // self.width
        at_once = kb.threads // (tile.groups * in_group)
        in_row = self.along.slots if is_input else self.along.steps
        if in_row <= at_once and at_once % in_row <= at_once // 3:  # then a thread stays in its column
            at_once -= at_once % in_row
        if image.is_channels_first:
            vector, pixel = ix.divide(kb.thread, at_once)
        else:
            pixel, vector = ix.divide(kb.thread, tile.groups * in_group)
        pixel = kb.let("first_pixel", kb.minimum(pixel, at_once - 1), bound=at_once)
        own, vectors = self.first_group * in_group + vector, self.group_count * in_group
        image.load_invariants({"vector": kb.let("own_vector", kb.minimum(own, vectors - 1), bound=LONGEST)})
        is_active = less(kb.thread, at_once * tile.groups * in_group)
        line = pitch(tile.groups * per_group, self.dtype.itemsize)
        return Tiled(image, is_input, pixels, line, at_once, pixel, vector, own, vectors, is_active)

    def each_batch(self, tiled: Tiled, pixels: int, most: int) -> Iterator[tuple[Index, int]]:
        """A thread's loop over batches of its pixels. It gives each one's first pixel, and its length."""
        turns = math.ceil(pixels / tiled.at_once)
        batch = math.ceil(turns / math.ceil(turns / most))
        with self.kb.when(tiled.is_active):
            for turn in self.kb.serial("turn", math.ceil(turns / batch)):
                yield tiled.first_pixel + turn * batch * tiled.at_once, batch

    def in_batch(self, tiled: Tiled, first: Index, length: int) -> Iterator[tuple[Index, Index]]:
        return ((i, first + i * tiled.at_once) for i in self.kb.unroll("i", length))

    def coordinates(self, pixel: Index, is_input: bool = False) -> tuple[Index, Index, Index]:
        """A pixel's image in the tile, and its slots or its steps. Those of a pixel past the last mean nothing."""
        rows, columns = (strip.slots if is_input else strip.steps for strip in (self.down, self.along))
        rest, j = (0, pixel) if rows == self.tile.images == 1 else ix.divide(pixel, columns)
        image, i = (0, rest) if self.tile.images == 1 else ix.divide(rest, rows)
        return image, i, j

    def place_of(self, tiled: Tiled, origin: Origin, pixel: Index, phase: Index = 0) -> Place:
        """Where the thread's vector of one of a tile's pixels lies."""
        down, along, shape = self.down, self.along, self.x_shape if tiled.is_input else self.y_shape
        image, i, j = self.coordinates(pixel, tiled.is_input)
        if tiled.is_input:
            row, column = down.input(origin.top, i), along.input(origin.left, j)
        else:
            row = down.output(origin.top, i * down.period + phase // along.period)
            column = along.output(origin.left, j * along.period + phase % along.period)
        bound = None if tiled.is_input else LONGEST
        row, column = (self.kb.let("at", x, bound) for x in (row, column))
        image = self.kb.let("at", origin.image + image, LONGEST)
        inside = within((image, shape[0]), (row, shape[2]), (column, shape[3]), (tiled.own_vector, tiled.vectors))
        at = {"image": image, "vector": tiled.own_vector, "row": row, "column": column}
        return Place(at, ix.conditions((*inside, pixel - tiled.pixels)))

    def _input_address(self, pixel: Index, stage: Index) -> Index:
        image, i, j = self.coordinates(pixel, is_input=True)
        return (stage * self.tile.images + image) * self.halo.image + self.halo.of_slots(i, j)

    def load_tile(self, tiled: Tiled, origin: Origin, tile: Buffer, pixels: int, stage: Index) -> None:
        """Starts to bring an operand into shared memory, with zeros outside the image."""
        kb, image = self.kb, tiled.image
        is_copied = image.is_plain and access_width(image.reads[0], "lane", self.width) == self.width
        for batch in self.each_batch(tiled, pixels, _BATCH):
            if not is_copied:
                image.allocate(_BATCH)
                for i, pixel in self.in_batch(tiled, *batch):
                    image.issue(i, self.place_of(tiled, origin, pixel))
            for i, pixel in self.in_batch(tiled, *batch):
                place = self.place_of(tiled, origin, pixel)
                line = self._input_address(pixel, stage) if tiled.is_input else (stage * pixels + pixel) * tiled.pitch
                first = line + (tiled.vector + 1) * self.width
                with kb.when(less(pixel, pixels)):
                    if is_copied:
                        self.copy_async(tile[first], image.reads[0], place)
                        continue
                    for lane in kb.vector(self.width):
                        kb.store(tile[first + lane], image.value(i, place))

    def copy_async(self, dest: Element, read: Element, place: Place) -> None:
        read = placed_read(read, place._replace(at={**place.at, "lane": 0}))
        self.kb.call(intrinsics.ASYNC_COPY, VECTOR_BYTES, dest, read.source[read.at[0]], holds(*read.when))

    def each_tile(self, load: Callable[[Origin, Index], None], multiply: Callable[[Index], None]) -> Iterator[Origin]:
        """The block's loop over its tiles, which gives each one after its MMAs. Both functions take a stage.

        With two stages the next tile is loaded during the MMAs, and with one during what follows them. The first turn
        only loads.
        """
        kb, stages = self.kb, self.tile.stages
        stride, turn = kb.parameter("tile_stride", self.parts), kb.variable("turns", 0)
        for counter in kb.stepping("counter", self.part - stride, self.tiles, stride):
            has_tile, number = less(-1, counter), kb.let("own_turn", turn, bound=LONGEST)

            def load_next() -> None:
                with kb.when(less(counter + stride, self.tiles)):  # noqa: B023
                    load(self._origin(counter + stride), (number + 1) % stages)  # noqa: B023

            with kb.when(has_tile):
                kb.call(intrinsics.WAIT_FOR_COPIES)
                kb.barrier()
            if stages > 1:
                load_next()
            with kb.when(has_tile):
                multiply(number % stages)
                if stages == 1 or not self.spec.is_weight_gradient:
                    kb.barrier()
            if stages == 1:
                load_next()
            with kb.when(has_tile):
                yield self._origin(counter)
            kb.assign(turn, turn + 1)

    def window_address(self, pixel: Index, group: Index, stage: Index) -> Index:
        """The address in the tile of a group's first channel, in slot 0 of a pixel's window."""
        image, i, j = self.coordinates(pixel)
        first = (stage * self.tile.images + image) * self.halo.image + i * self.halo.row + j * self.halo.pixel
        return self.width + first + group * self.spec.terms

    def tap_offset(self, rows: Phase, columns: Phase, k: Index) -> Index:
        """The address in a window of the k-th of a phase's terms."""
        tap, term = ix.divide(k, self.spec.terms)
        i, j = ix.divide(tap, len(columns.taps))
        return self.halo.of_slots(nth(rows.slots, i), nth(columns.slots, j)) + term

    def new_accumulator(self) -> Buffer:
        size = self.atom.accumulator.size * self.columns // self.atom.accumulator.extent("column")
        accumulator = self.kb.registers("accumulator", dt.float32, self.tile.atoms, size)
        self.kb.fill(accumulator, 0.0)
        return accumulator

    def each_result(self, accumulator: Buffer) -> Iterator[tuple[Index, Index, Callable[[Index], Node]]]:
        """The loop over a thread's runs of adjacent filters: their row, the first filter, and their values."""
        kb, atom = self.kb, self.atom.accumulator
        layout, run = atom.repeated("column", self.columns // atom.extent("column")), atom.run("column")
        for m, i, j in kb.unroll_nest(m=self.tile.atoms, i=layout.count("row"), j=layout.count("column") // run):
            row, column = (
                m * WARP_ROWS + layout.position("row", kb.lane, i),
                layout.position("column", kb.lane, j * run),
            )
            with kb.when(less(column, self.spec.filters)):
                yield row, column, lambda lane: accumulator[m, layout.register(i, j * run + lane)]  # noqa: B023
