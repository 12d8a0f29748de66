"""Chooses the tile of the grouped kernel, within the shared memory that lets several blocks share an SM."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.index import Index
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.kernel.mma import WARP_ROWS, MmaAtom, MmaRequest, simt_atom
from fusewright.templates.convolution.problem import Shape
from fusewright.templates.convolution.strips import Strip, strip_of

_THREADS, _MOST_ACCUMULATOR_REGISTERS, _MOST_PIXELS = 256, 64, 512
#: An SM has the registers for this many blocks, if their accumulators are small.
_MOST_RESIDENT, _FEW_ACCUMULATOR_REGISTERS = 3, 24
#: How many tiles tuning may try.
_RANKS = 6
#: The cycles that a block waits for a tile's first bytes.
_LATENCY = 1500


class GroupedTile(NamedTuple):
    """A block has `groups` adjacent groups, and loops over tiles of `images`, `rows` and `columns` steps."""

    groups: int
    images: int
    rows: int
    columns: int
    stages: int = 1  # the tiles that shared memory holds
    atoms: int = 1  # that a warp's accumulator has along M: the pixels, or in a weight gradient the taps and terms
    warps_in_group: int = 1  # in a weight gradient, those of a block that share a group
    slices: int = 1  # in a weight gradient, the blocks that share a group's taps and terms
    threads: int = _THREADS
    resident_blocks: int = _MOST_RESIDENT
    parts: int = 1  # the blocks that share the same groups

    @property
    def pixels(self) -> int:
        return self.images * self.rows * self.columns


def atom_for(shape: Shape, target: Target) -> MmaAtom:
    if shape.dtype is dt.float32 and not shape.spec.tf32:
        return simt_atom(target.warp_size)
    request = MmaRequest("sync", (shape.dtype, shape.dtype), WARP_ROWS, tf32=shape.spec.tf32)
    return code_generator(target).mma_atom(request, target)


def strips_of(shape: Shape, tile: GroupedTile) -> tuple[Strip, Strip]:
    return strip_of(shape.spec.rows, tile.rows), strip_of(shape.spec.columns, tile.columns)


def pitch(elements: int, itemsize: int) -> int:
    """An odd number of vectors, so that the same vector of eight adjacent lines lies in different banks."""
    width = VECTOR_BYTES // itemsize
    return (math.ceil(elements / width) | 1) * width


class HaloLayout(NamedTuple):
    """Where a tile's inputs lie in shared memory, in elements.

    One tap's inputs for any eight consecutive pixels of the tile lie in different banks. For that, each axis is sorted
    by the phase of its stride, and rows and images are padded so that the next goes on in the next bank.
    """

    down: Strip
    along: Strip
    pixel: int
    row: int
    image: int

    @classmethod
    def of(cls, shape: Shape, tile: GroupedTile) -> HaloLayout:
        (down, along), size = strips_of(shape, tile), shape.dtype.itemsize
        pixel, banks = pitch(tile.groups * shape.spec.terms, size), LINE_BYTES // size
        row = ix.rounded_up(along.slots, along.advance) * pixel
        row += (along.steps * pixel - row) % banks
        image = ix.rounded_up(down.slots, down.advance) * row
        image += (down.steps * row - image) % banks
        return cls(down, along, pixel, row, image)

    def of_slots(self, i: Index, j: Index) -> Index:
        """The address of the input in these slots of an image. Each step moves it on by one row or one pixel."""

        def position(strip: Strip, slot: Index) -> Index:
            return slot % strip.advance * math.ceil(strip.slots / strip.advance) + slot // strip.advance

        return position(self.down, i) * self.row + position(self.along, j) * self.pixel


def _shared_bytes(shape: Shape, tile: GroupedTile, staged_size: int) -> int:
    spec, size, (down, along) = shape.spec, shape.dtype.itemsize, strips_of(shape, tile)
    x = tile.stages * tile.images * HaloLayout.of(shape, tile).image * size + VECTOR_BYTES
    filters = tile.groups * spec.filters
    if spec.is_weight_gradient:
        return x + tile.stages * ix.rounded_up(tile.pixels, WARP_ROWS) * (pitch(filters, size) * size + 4)
    weights = (filters + 1) * pitch(spec.rows.taps * spec.columns.taps * spec.terms, size) * size
    return x + weights + down.period * along.period * tile.pixels * pitch(filters, staged_size) * staged_size


def _even_cuts(length: int, most: int) -> list[int]:
    """The lengths of pieces that cut an axis with little left over."""
    fewest = math.ceil(length / most)
    counts = {*range(fewest, fewest + 4), *(fewest << doublings for doublings in range(10))}
    return sorted({math.ceil(length / count) for count in counts})


def _with_warps(shape: Shape, tile: GroupedTile, target: Target) -> GroupedTile:
    spec, warps = shape.spec, _THREADS // target.warp_size
    registers = ix.rounded_up(spec.filters, WARP_ROWS) * WARP_ROWS // target.warp_size
    most = max(1, _MOST_ACCUMULATOR_REGISTERS // registers)
    if spec.is_weight_gradient:
        atoms = math.ceil(spec.rows.taps * spec.columns.taps * spec.terms / WARP_ROWS)
        sharing = max(1, min(warps // tile.groups, atoms))
        slices = math.ceil(atoms / (sharing * (most + most // 4)))
        each = math.ceil(atoms / (sharing * slices))
        sharing = math.ceil(atoms / (each * slices))
        threads = max(_THREADS, sharing * tile.groups * target.warp_size)
        return tile._replace(atoms=each, warps_in_group=sharing, slices=slices, threads=threads)

    def time(each: int) -> float:
        jobs = tile.groups * math.ceil(tile.pixels / (each * WARP_ROWS))
        return math.ceil(jobs / warps) * (each + 1)

    return tile._replace(atoms=min(range(min(most, 4), 0, -1), key=time))


def _timed(shape: Shape, tile: GroupedTile, staged_size: int, target: Target) -> tuple[float, GroupedTile] | None:
    """The tile with its grid, and about the time that it takes. None if it does not fit in shared memory."""
    spec, size, (down, along) = shape.spec, shape.dtype.itemsize, strips_of(shape, tile)
    resident = min(_MOST_RESIDENT, target.shared_bytes // (_shared_bytes(shape, tile, staged_size) + 1024))
    if not resident:
        return None
    tile, warps = _with_warps(shape, tile, target), _THREADS // target.warp_size
    held = spec.fused.per_channel * VECTOR_BYTES // size
    if tile.atoms * spec.filters * WARP_ROWS // target.warp_size + held > _FEW_ACCUMULATOR_REGISTERS:
        resident = min(resident, 2)
    counts = math.ceil(shape.images / tile.images), down.covering(shape.rows), along.covering(shape.columns)
    tiles = math.prod(map(ix.content, counts))
    side_by_side = math.ceil(shape.channels / (spec.filters * tile.groups)) * tile.slices
    resident = min(resident, tile.resident_blocks)
    rounds = math.ceil(tiles / max(1, target.sm_count * resident // side_by_side))
    parts = math.ceil(tiles / rounds)
    # These are cycles of one SM.
    depth, columns = spec.rows.taps * spec.columns.taps * spec.terms, math.ceil(spec.filters / WARP_ROWS)
    run = tile.groups * spec.terms * size
    loads = tile.images * down.slots * along.slots * (run + LINE_BYTES / 4) / 40
    stores = tile.pixels * down.period * along.period * (tile.groups * spec.filters * size + LINE_BYTES / 4) / 24
    if spec.is_weight_gradient:
        jobs, steps = tile.groups * tile.warps_in_group, math.ceil(tile.pixels / WARP_ROWS)
    else:
        jobs, steps = tile.groups * math.ceil(tile.pixels / (tile.atoms * WARP_ROWS)), math.ceil(depth / WARP_ROWS)
    multiplies = (jobs + ix.rounded_up(jobs, warps)) / 2 * steps * (tile.atoms + columns) * 2 * size
    once = tile.groups * spec.filters * depth * (8 / tile.slices if spec.is_weight_gradient else size) / 24
    sharing = min(resident, math.ceil(parts * side_by_side / target.sm_count))
    waves = math.ceil(parts * side_by_side / (target.sm_count * resident))
    one_tile = (loads + stores + multiplies) * (sharing + 1 / tile.stages**2) + _LATENCY / tile.stages**2
    time = waves * (rounds * one_tile + once * sharing + (tile.stages - 1) * _LATENCY)
    return time, tile._replace(resident_blocks=resident, parts=parts)


@functools.lru_cache(maxsize=256)
def grouped_tiles(shape: Shape, target: Target, staged_size: int) -> list[GroupedTile]:
    """The tiles that fit, the likeliest to be fastest first. Results wait in shared memory in `staged_size` bytes."""
    spec, groups = shape.spec, shape.channels // shape.spec.filters
    most_groups = max(
        1, min(groups, _THREADS // target.warp_size, 2 * LINE_BYTES // (spec.terms * shape.dtype.itemsize))
    )
    down, along = strip_of(spec.rows, 1), strip_of(spec.columns, 1)
    rows, columns = (math.ceil(n / (x.period * x.spacing)) for n, x in ((shape.rows, down), (shape.columns, along)))
    sizes = [(1, *pair) for pair in itertools.product(_even_cuts(rows, 64), _even_cuts(columns, 256))]
    sizes += ((images, rows, columns) for images in (2, 3, 4, 6, 8, 16) if images <= shape.images)
    sizes = [size for size in sizes if math.prod(size) <= _MOST_PIXELS]
    counts = _even_cuts(groups, most_groups)
    # A second stage pays only for async copies, and only where no epilogue runs beside them.
    stages = (1, 2) if spec.is_weight_gradient and spec.channels_last and not spec.fused.in_prologue else (1,)
    for least in (2 * WARP_ROWS, 0):
        choices = itertools.product(counts, sizes, stages)
        tiles = (GroupedTile(count, *size, depth) for count, size, depth in choices if math.prod(size) >= least)
        if spec.is_weight_gradient:  # fewer blocks leave fewer partial sums
            tiles = (x._replace(resident_blocks=n) for x in tiles for n in (1, _MOST_RESIDENT))
        if found := sorted(filter(None, (_timed(shape, tile, staged_size, target) for tile in tiles))):
            return [tile for _, tile in found[:_RANKS]]
    return []
