"""A model of a GPU matmul's time, which chooses its tile, its split-K and whether to copy an operand.

The constants for async MMAs are a fit to the times of many tiles on random shapes. Cycles are those of a full GPU.
"""

from __future__ import annotations

import functools
import math

from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.target import LINE_BYTES, SECTOR_BYTES, Target
from fusewright.kernel.mma import WARPGROUP_ROWS
from fusewright.templates.matmul import config
from fusewright.templates.matmul.config import LoadKind, Shape, TileConfig

_MEGAHERTZ, _BYTES_A_MICROSECOND, _LAUNCH_MICROSECONDS = 1700, 2.9e6, 2.2
#: The accumulator elements for which MMAs finish a stage in each cycle.
_ASYNC_RATE = 32
_SYNC_RATE, _FLOAT64_RATE, _WIDENED_RATE, _SIMT_RATE = 20, 8, 4, 3
#: The weight of a warp's own loads of its fragments, and that of TF32's when it loads one element at a time.
_FRAGMENT_LOADS, _TRANSPOSED_TF32_LOADS = 12, 24
#: The cycles in which the producer's threads load one line of 128 bytes.
_LINE_CYCLES = {"async copy": 2.7, "dequantized": 4.5, "computed": 14}
#: A producer thread has registers for the addresses of this many async copies.
_MOST_COPIES = 16
#: MMAs take longer with one consumer. Three read more shared memory, which costs clock rate after a few waves.
_ONE_CONSUMER, _THREE_CONSUMERS = 1.16, 1.048
#: A consumer that works alone has no other's MMAs to overlap with its arrivals at another block's mbarriers.
_ALONE_IN_CLUSTER = 1.12
#: The larger operand comes from DRAM, so its lines take longer than those that stay in L2.
_STREAMED = 3.5
#: Three consumers have more warps to hide the latency of an epilogue's instructions.
_EPILOGUE_OF_THREE = 0.74
#: About how many windows contain each of a convolution's inputs.
_WINDOW_OVERLAP = 5
#: Each part of a split K has at least this many steps.
_LEAST_SPLIT_STEPS = 4


def _either(*times: float) -> float:
    """The time of several things that nearly overlap."""
    return math.sqrt(math.hypot(*(time * time for time in times)))


def _tma_line_cycles(alignment: int, is_streamed: bool, share: float) -> float:
    """L2 serves all SMs, and is slow for a line that straddles two of its own, or that starts inside a sector."""
    misaligned = 13 if alignment < SECTOR_BYTES else 4.5 if alignment < LINE_BYTES else 0
    return (0.014 + 0.27 * share) * (misaligned + (_STREAMED if is_streamed else 1))


def _loading_cycles(shape: Shape, tile: TileConfig, share: float) -> float:
    (below, beside), (of_a, of_b), columns = tile.cluster_shape, shape.alignments, config.loaded_columns(shape, tile)
    if columns != tile.columns < shape.columns:  # every other tile starts in the middle of a line
        of_b = min(of_b, LINE_BYTES // 2)
    sides = (tile.rows, shape.rows, beside, of_a), (columns, shape.columns * shape.matmuls, below, of_b)
    larger = max(sides, key=lambda side: (side[1] - 1).bit_length())  # coarse, so that close sizes share a kernel
    cycles = copies = 0.0
    for kind, size, side in zip(shape.loaders, shape.copied_bytes, sides, strict=True):
        lines, length, sharing, alignment = side
        if kind == "tma":
            cycles += min(lines, length) / sharing * _tma_line_cycles(alignment, side is larger, share)
        else:
            cycles += _LINE_CYCLES[kind] * lines * VECTOR_BYTES / size
            copies += lines / size * (kind == "async copy")
    spills = shape.mma == "async" and copies > _MOST_COPIES
    return (0 if "computed" in shape.loaders else 176) + cycles * (4 if spills else 1)


def _warp_rate(shape: Shape) -> float:
    if shape.mma == "simt" or shape.is_widened:
        return _WIDENED_RATE if shape.is_widened else _SIMT_RATE
    return _FLOAT64_RATE if shape.dtype is dt.float64 else _SYNC_RATE


def _step_cycles(shape: Shape, tile: TileConfig, waves: float, share: float, target: Target) -> float:
    """The cycles for one stage. `share` of the SMs are busy, which lowers the clock."""
    area, loading = tile.rows * tile.columns, _loading_cycles(shape, tile, share)
    if shape.mma != "async":
        is_tf32 = shape.dtype is dt.float32 and shape.mma == "sync" and not shape.is_widened
        loads = _TRANSPOSED_TF32_LOADS if is_tf32 and shape.transposes else _FRAGMENT_LOADS
        overhead = (1 + loads * (1 / tile.width + 1 / (16 * tile.blocks))) * (1 if tile.consumers > 1 else 1.25)
        return _either(area / _warp_rate(shape) * overhead, loading)
    multiplying = area / _ASYNC_RATE * (0.58 + 0.28 * share) * (_ONE_CONSUMER if tile.consumers == 1 else 1)
    if tile.cluster > 1 and (tile.consumers == 1 or (tile.is_ping_pong and waves == 1)):
        multiplying *= _ALONE_IN_CLUSTER
    if tile.consumers == 3:
        multiplying *= _THREE_CONSUMERS ** min(1, (waves - 1) / 4)
    shared_lines = tile.blocks * tile.sharers * (WARPGROUP_ROWS + tile.width)
    multiplying += 0.29 * (tile.rows + config.loaded_columns(shape, tile)) + 0.158 * shared_lines * share
    latency = 1180 / (config.stage_count(shape, tile, target) - 1)
    if shape.is_promoted:  # a consumer waits for each block's MMAs, and for the next step's scales
        latency = max(tile.blocks * (3 * tile.width + 170), 900 if shape.columns_per_scale else 0)
    return _either(multiplying, 0.75 * shared_lines, loading, latency)


def _tile_cycles(shape: Shape, tile: TileConfig, main: float, target: Target) -> tuple[float, float]:
    """The cycles of one epilogue, and those from one tile's start to the next one's.

    MMAs keep the register file busy, so an epilogue hides little behind them. Only ping-pong hides its loads.
    """
    elements, stored = min(tile.rows, shape.rows) * tile.columns / shape.matmuls, shape.stored_bytes
    arithmetic = 0.0067 * shape.epilogue_instructions + 0.033 * shape.exchanged_bytes
    arithmetic *= _EPILOGUE_OF_THREE if tile.sharers == 3 else 1
    end = elements * (arithmetic + 0.042 * stored + 0.031 * shape.loaded_bytes)
    if tile.is_ping_pong:
        return end, max(main + 0.69 * end, (main + end) / 2)
    exposed = 0.75 * end if config.is_deferred(shape, tile, target) else end
    return end, main + exposed + 0.022 * elements * shape.loaded_bytes + 250


def microseconds(shape: Shape, tile: TileConfig, target: Target) -> float:
    count = config.tile_count(shape, tile)
    waves: float = math.ceil(count / target.sm_count)
    if shape.grouped:  # blocks take uneven tiles as they become free, so they end about half a tile apart
        waves = max(1, count / target.sm_count + 0.5)
    steps = shape.density * math.ceil(shape.steps / shape.split_k)
    main = steps * _step_cycles(shape, tile, waves, count / waves / target.sm_count, target)
    end, period = _tile_cycles(shape, tile, main, target)
    results = shape.batch * shape.rows * shape.columns * shape.split_k
    short, long = sorted((shape.rows, shape.columns * shape.matmuls))
    lines = short + long / (_WINDOW_OVERLAP if shape.has_windows else 1)
    operands = shape.batch * lines * shape.depth * shape.dtype.itemsize * shape.density
    memory = (operands + results * (shape.stored_bytes + shape.loaded_bytes)) / _BYTES_A_MICROSECOND
    finishing = (shape.split_k > 1) * (1.44 + 0.42e-6 * results)
    running = _either(((waves - 1) * period + main + end) / _MEGAHERTZ, memory)
    return running + _LAUNCH_MICROSECONDS + 0.48 * (tile.cluster > 1) + finishing


def ranked(shape: Shape, target: Target) -> list[TileConfig]:
    return sorted(config.candidates(shape, target), key=lambda tile: microseconds(shape, tile, target))


def split(shape: Shape, count: int) -> Shape:
    """The matmul that stores the partial sums of this many parts of K."""
    return shape._replace(split_k=count, staged_bytes=4, stored_bytes=4) if count > 1 else shape


@functools.lru_cache(maxsize=4096)
def _fastest(shape: Shape, target: Target) -> tuple[float, int]:
    """The least time, and its split-K. Where tiles are too few for the SMs, each takes only a part of K."""
    options = [(microseconds(shape, tile, target), 1) for tile in config.candidates(shape, target)]
    for tile in () if shape.grouped else config.candidates(split(shape, 2), target):
        count = min(target.sm_count // config.tile_count(shape, tile), shape.steps // _LEAST_SPLIT_STEPS)
        if count > 1:
            options.append((microseconds(split(shape, count), tile, target), count))
    return min(options)


def split_k_for(shape: Shape, target: Target) -> int:
    return _fastest(shape, target)[1]


def best_microseconds(shape: Shape, target: Target) -> float:
    """The time with the best tile and the best split-K."""
    return _fastest(shape, target)[0]


def copy_microseconds(moved_bytes: float) -> float:
    return _LAUNCH_MICROSECONDS + moved_bytes / _BYTES_A_MICROSECOND


def is_worth_dequantizing(shape: Shape, is_b: bool, moved_bytes: int, target: Target) -> bool:
    """Whether dequantising an operand for each tile is faster than a kernel that moves these bytes to do so once."""

    def best(kind: LoadKind) -> float:
        loaders = (shape.loaders[0], kind) if is_b else (kind, shape.loaders[1])
        return best_microseconds(shape._replace(loaders=loaders), target)

    return best("dequantized") < best("tma") + copy_microseconds(moved_bytes)
