"""Chooses the tile of the sliding-window kernel, by counting instructions and registers."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.direct_conv import Fused
from fusewright.ir.target import LINE_BYTES, MOST_THREADS, SECTOR_BYTES, Target
from fusewright.templates.convolution.problem import Shape
from fusewright.templates.convolution.strips import Strip, strip_of

_SM_REGISTERS, _MOST_REGISTERS, _SPARE_REGISTERS = 64 * 1024, 244, 32
_MOST_THREADS, _MOST_STEPS = 256, 16
#: A filter stays in registers if a strip of this many steps fits beside it.
_FEWEST_STEPS = 5
#: An SM issues this many instructions of single threads while a byte moves. It reaches half of that rate of bytes with
#: the second number of them in flight.
_SLOTS_FOR_BYTE, _HALF_RATE_BYTES = 8, 10 * 1024
#: A block's weights take at most this much shared memory.
_WEIGHT_BYTES = 48 * 1024
#: The loop over rows is unrolled up to this many multiply-adds.
_UNROLLED_FMAS = 1000
#: A thread with a window in registers makes at most this many values of a row. More were never faster.
_MOST_VALUES = 16
#: This many of the best tiles for a thread are compared by how well their blocks fill the GPU.
_FINALISTS = 10


class SlidingTile(NamedTuple):
    """A thread has `channels` adjacent channels and a strip of `steps` along a row, and moves down the rows.

    A block has `lanes` threads along the channels, and `strip_threads` that take other strips of the same channels.
    """

    channels: int
    steps: int
    is_resident: bool  # whether the whole filter and its window stay in registers, or else one row of each at a time
    ahead: int = 1  # the steps down the rows whose loads are in flight
    unrolled: int = 1  # the steps down the rows in one turn of the loop; `ahead` divides it
    prefetched: int = 0  # the further steps that are on their way to the cache
    lanes: int = 1
    strip_threads: int = 1
    threads: int = 1
    resident_blocks: int = 1
    chunks: int = 1  # the pieces that an image's rows are cut into
    parts: int = 1  # the blocks that share the same channels


def vector_width(shape: Shape, outputs: int) -> int:
    """The most adjacent columns in a channels-first strip of this length that one access could take."""
    return 1 if shape.spec.channels_last else math.gcd(outputs, VECTOR_BYTES // shape.dtype.itemsize)


def strips_of(shape: Shape, steps: int, width: int = 1) -> tuple[Strip, Strip]:
    """One step down the rows, and a thread's strip along them."""
    spec = shape.spec
    return strip_of(spec.rows, 1, slides=True), strip_of(spec.columns, steps, width, not spec.channels_last)


def slices_of(shape: Shape, is_resident: bool) -> int:
    """The pieces of a filter that have blocks of their own, in a weight gradient."""
    spec = shape.spec
    return spec.terms * (1 if is_resident else spec.rows.taps) if spec.is_weight_gradient else 1


def _fmas(shape: Shape, tile: SlidingTile) -> int:
    """The multiply-adds for one window."""
    spec = shape.spec
    return tile.channels * tile.steps * spec.columns.taps * (spec.rows.taps if tile.is_resident else 1)


def _weight_bytes(shape: Shape, channels: int) -> int:
    """The shared memory that the filters of this many channels take. A weight gradient has none."""
    spec = shape.spec
    size = spec.rows.taps * spec.columns.taps * spec.terms * channels * shape.dtype.itemsize
    return 0 if spec.is_weight_gradient else size


def _registers(shape: Shape, tile: SlidingTile) -> int:
    down, along = strips_of(shape, tile.steps)
    words = math.ceil(tile.channels * shape.dtype.itemsize / 4)
    rows, fresh = (down.slots, min(down.slots, down.advance)) if tile.is_resident else (1, 0)
    held = _fmas(shape, tile) // tile.steps + tile.channels * (rows * along.slots + along.outputs)
    held += tile.channels * shape.spec.fused.per_channel
    beside = shape.spec.is_weight_gradient + shape.spec.fused.arrays
    in_flight = fresh * along.slots + beside * down.period * along.outputs
    held += max(0, rows - 5) * 6  # for the moves of a tall window, whose loop is not fully unrolled
    return held + tile.ahead * in_flight * words + _SPARE_REGISTERS


def _resident_threads(shape: Shape, tile: SlidingTile) -> int:
    registers, step = min(_MOST_REGISTERS, _registers(shape, tile)), _MOST_THREADS // 2
    return min(_SM_REGISTERS // ix.rounded_up(registers, 8), MOST_THREADS) // step * step


def _instructions(shape: Shape, tile: SlidingTile, target: Target) -> float:
    """About the issue slots that one step of a thread takes."""
    spec, size = shape.spec, shape.dtype.itemsize
    along = strips_of(shape, tile.steps)[1]
    x_width = math.gcd(vector_width(shape, along.steps * along.advance), shape.x_columns)
    y_width = math.gcd(vector_width(shape, along.outputs), shape.columns)
    down, along = strips_of(shape, tile.steps, x_width)
    load = store = 3.0
    if (
        not spec.channels_last
    ):  # the cache takes a cycle for each line that a warp touches, and more for part of a sector
        in_line = LINE_BYTES / (max(along.outputs, tile.steps * along.advance) * size)
        lines = target.warp_size / min(in_line, ix.content(along.covering(shape.columns)))
        is_whole = spec.is_weight_gradient or y_width == along.outputs
        load, store = (2 + 3 * lines) / x_width, (2 + (3 if is_whole else 8) * lines) / y_width
    rows = min(down.slots, down.advance) if tile.is_resident else 1
    step = _fmas(shape, tile) + rows * along.slots * (load + tile.channels * (1 + 2 * spec.fused.in_prologue)) + 25
    if not tile.is_resident:
        return (step + 2 * tile.channels * spec.columns.taps) * spec.rows.taps
    moves = 0 if tile.unrolled * down.advance % down.slots == 0 else (down.slots - rows) * along.slots / tile.unrolled
    return (
        step
        + moves * tile.channels
        + down.period * along.outputs * (store + tile.channels * (1 + 2 * spec.fused.in_epilogue))
    )


def _time(shape: Shape, target: Target, tile: SlidingTile) -> float:
    """About the time for one channel of a row. Instructions and memory overlap, but not fully."""
    spec, (down, along), threads = shape.spec, strips_of(shape, tile.steps), _resident_threads(shape, tile)
    computing = _instructions(shape, tile, target) * (1 + 180 / threads) * (1.06 if tile.ahead > 1 else 1)
    vector_bytes, strips = tile.channels * shape.dtype.itemsize, ix.content(along.covering(shape.columns))
    inputs, outputs = tile.steps * down.advance * along.advance, down.period * along.outputs
    loaded = inputs + outputs * (spec.is_weight_gradient + spec.fused.arrays)
    in_flight = threads * loaded * vector_bytes * (tile.ahead + tile.prefetched / 2)
    moved = (inputs + outputs * (1 + spec.fused.arrays)) * vector_bytes * _SLOTS_FOR_BYTE
    moving = moved * (1 + _HALF_RATE_BYTES / in_flight * loaded / (inputs + outputs))
    if spec.channels_last and shape.columns % (along.outputs * along.spacing):  # each column then has its own mask
        computing *= 1.2 if spec.is_weight_gradient else 1.08
    return math.hypot(computing, moving) * strips / tile.channels


def _pipelines(shape: Shape, tile: SlidingTile) -> list[SlidingTile]:
    """The loop is unrolled until the window's registers need no moves, if the code stays small."""
    if not tile.is_resident:
        return [tile]
    down = strips_of(shape, tile.steps)[0]
    turn = max(2, down.slots // math.gcd(down.slots, down.advance))
    unrolled = turn if turn * _fmas(shape, tile) <= _UNROLLED_FMAS else 2
    depths = (ahead for ahead in (1, 2, 3) if unrolled % ahead == 0)
    # Prefetches only slow a kernel that loads a second array.
    prefetched = 0 if shape.spec.is_weight_gradient or shape.spec.fused.arrays else 2
    return [tile._replace(ahead=x, unrolled=unrolled, prefetched=prefetched if x == 1 else 0) for x in depths]


def _thread_tiles(shape: Shape) -> list[SlidingTile]:
    """The tiles that fit in registers. Whether they are resident depends on neither the batch nor what is fused."""
    spec = shape.spec
    widths = [n for n in (1, 2, 4) if shape.channels % n == 0 and (spec.channels_last or n == 1)]
    if _weight_bytes(shape, widths[-1]) > _WEIGHT_BYTES:
        return []
    bare = shape._replace(spec=spec._replace(fused=Fused()))
    is_resident = _registers(bare, SlidingTile(1, _FEWEST_STEPS, True)) <= _MOST_REGISTERS
    is_resident = is_resident and (spec.is_weight_gradient or spec.terms == 1)
    most = max(_MOST_VALUES // strips_of(shape, 1)[1].period, 1) if is_resident else _MOST_STEPS * widths[-1]
    sizes = (size for size in itertools.product(widths, range(1, _MOST_STEPS + 1)) if math.prod(size) <= most)
    tiles = [tile for size in sizes for tile in _pipelines(shape, SlidingTile(*size, is_resident))]
    fitting = [tile for tile in tiles if _registers(shape, tile) <= _MOST_REGISTERS]
    return fitting or [tile for tile in tiles[:1] if _registers(bare, tile) <= _MOST_REGISTERS]


def _in_block(shape: Shape, tile: SlidingTile) -> tuple[float, SlidingTile]:
    """Shapes a block so that few threads idle, and a warp's accesses are long runs. Its efficiency comes first."""
    spec, (down, along) = shape.spec, strips_of(shape, tile.steps)
    vectors, vector_bytes = shape.channels // tile.channels, tile.channels * shape.dtype.itemsize
    most_lanes = min(vectors, _MOST_THREADS // 2, _WEIGHT_BYTES // max(1, _weight_bytes(shape, tile.channels)))
    items = shape.images * ix.content(along.covering(shape.columns)) * max(down.spacing, shape.rows // 8)
    resident = _resident_threads(shape, tile)

    def efficiency(block: tuple[int, int]) -> float:
        lanes, threads = block
        busy = vectors / math.ceil(vectors / lanes) * min(threads // lanes, items) / threads
        if not spec.channels_last:
            return busy / (1 + lanes / 64)
        run = lanes * vector_bytes
        is_aligned = run % SECTOR_BYTES == 0 or lanes == vectors
        return busy * (1 if is_aligned else 0.85) * run / (run + 12) * (1 - 0.1 / (threads // lanes))

    sizes = (size for size in (_MOST_THREADS // 2, _MOST_THREADS) if resident % size == 0 and resident > size)
    lanes, threads = best = max(((n, size) for size in sizes for n in range(1, most_lanes + 1)), key=efficiency)
    found = tile._replace(
        lanes=lanes, strip_threads=threads // lanes, threads=threads, resident_blocks=resident // threads
    )
    return efficiency(best), found


def _in_grid(shape: Shape, tile: SlidingTile, target: Target) -> tuple[float, SlidingTile]:
    """Cuts the rows into chunks, so that one wave of blocks has equal shares. Its efficiency comes first."""
    down, along = strips_of(shape, tile.steps)
    steps = math.ceil(shape.rows / (down.period * down.spacing))
    strips = shape.images * down.spacing * ix.content(along.covering(shape.columns))
    side_by_side = math.ceil(shape.channels / (tile.channels * tile.lanes)) * slices_of(shape, tile.is_resident)
    slots = target.sm_count * tile.resident_blocks
    most_parts = max(1, slots // side_by_side)
    start_up = 2 + 0.3 * (down.slots - 1) if tile.is_resident else 0.25  # in steps

    def grid(chunks: int) -> tuple[float, int, int]:
        shares = math.ceil(strips * chunks / tile.strip_threads)
        rounds = math.ceil(shares / most_parts)
        return rounds * (math.ceil(steps / chunks) + start_up), chunks, math.ceil(shares / rounds)

    counts = {math.ceil(steps / length) for length in range(1, min(steps, 256) + 1)}
    time, chunks, parts = min(map(grid, {*counts, *range(1, min(steps, 16) + 1)}))
    least = strips * steps * side_by_side / (tile.strip_threads * max(slots, side_by_side))
    return least / time, tile._replace(chunks=chunks, parts=parts)


@functools.lru_cache(maxsize=256)
def sliding_tiles(shape: Shape, target: Target) -> list[SlidingTile]:
    """The likeliest to be fastest first. There is none if the filter is too wide."""
    found = []
    for time, tile in sorted((_time(shape, target, tile), tile) for tile in _thread_tiles(shape))[:_FINALISTS]:
        of_block, tile = _in_block(shape, tile)
        of_grid, tile = _in_grid(shape, tile, target)
        found.append((time / of_block / math.sqrt(of_grid), tile))  # the other blocks gain from an idle one's share
    return [tile for _, tile in sorted(found)]
