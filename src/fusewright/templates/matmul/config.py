"""The tiles that a GPU matmul can have, and the registers and shared memory that each needs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.dtypes import DType, accumulator_dtype
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import MatmulSpec
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.kernel.mma import WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_WARPS, MmaKind

#: TMA loads boxes of a strided array. Threads start async copies of vectors from any address, with zeros where a mask
#: fails. Or they load, compute and store the operand, which is faster for packed weights. The cheapest comes first.
LoadKind: TypeAlias = Literal["tma", "async copy", "dequantized", "computed"]
LOAD_KINDS: tuple[LoadKind, ...] = ("tma", "async copy", "dequantized", "computed")

#: The shared memory that each consumer warp usually has for its epilogue, and that the block has for its mbarriers.
STAGING_BYTES, _MBARRIER_BYTES = 4096, 512
#: The epilogue makes do with half of that if the pipeline would otherwise have too few stages.
_ENOUGH_STAGES, _MOST_STAGES = 4, 16
#: A consumer has a multiple of this many columns of each matmul.
LEAST_COLUMNS = 32
#: A warpgroup joins its warps' reductions of this many columns at a time.
JOINED_COLUMNS = 128
#: A narrower operand gains too little from multicast.
_LEAST_MULTICAST_LINES = 96
#: A producer thread has registers for the packed words of this many lines.
_MOST_DEQUANTIZED_LINES = 128
#: The registers that the MMAs and an epilogue need beside the accumulator and the prefetched inputs.
_WORKING_REGISTERS = {"async": 44, "sync": 88, "simt": 88}
#: A float8 matmul needs this many fewer working registers, since its epilogue reuses those of a step's sums.
_SAVED_BY_PROMOTION = 14
#: A consumer's and a producer's registers, by the number of consumers, and for two whose producer's threads load.
_REGISTERS_WITH_TMA, _REGISTERS_WITH_COPIES = {2: (232, 40), 3: (160, 32)}, (208, 88)
#: With more steps than this, three consumers lose if their MMAs wait for the epilogue's loads.
_FEW_STEPS = 6
#: From here on, a length no longer changes which tile is best.
_LONG = 16384


def is_widened(dtype: DType, tf32: bool, target: Target) -> bool:
    """Whether true float32 is multiplied as float64. Tensor cores then beat FMAs, whose registers' banks conflict."""
    return dtype is dt.float32 and not tf32 and target.has_fast_float64_mma


def mma_kind(dtype: DType, tf32: bool, target: Target, transposes: bool = False) -> MmaKind:
    """An async MMA `transposes` only 16-bit elements. For wider ones, threads must load the fragments themselves."""
    if dtype is dt.float32 and not tf32:
        return "sync" if is_widened(dtype, tf32, target) else "simt"
    is_async = dtype.bits <= 16 or (dtype is dt.float32 and not transposes)
    return "async" if target.has_async_mma and is_async else "sync"


def can_transpose(dtype: DType) -> bool:
    return dtype.bits >= 16


class TileConfig(NamedTuple):
    """Each consumer warpgroup has `blocks` of 64 rows, and `width` columns over all of the kernel's matmuls.

    The consumers lie "below" or "beside" each other, or take tiles in turn ("ping-pong"). The blocks of a cluster
    lie below each other and multicast B, or beside each other and multicast A.
    """

    blocks: int
    width: int
    consumers: int = 1
    arrangement: Literal["below", "beside", "ping-pong"] = "below"
    cluster: int = 1
    staging_bytes: int = STAGING_BYTES  # the shared memory that each consumer warp has for its epilogue
    multicasts_a: bool = False

    @property
    def is_ping_pong(self) -> bool:
        return self.arrangement == "ping-pong"

    @property
    def cluster_shape(self) -> tuple[int, int]:
        """The blocks of a cluster along M and along N."""
        return (1, self.cluster) if self.multicasts_a else (self.cluster, 1)

    @property
    def sharers(self) -> int:
        """The number of consumers that work on one tile."""
        return 1 if self.is_ping_pong else self.consumers

    @property
    def rows(self) -> int:
        return WARPGROUP_ROWS * self.blocks * (self.consumers if self.arrangement == "below" else 1)

    @property
    def columns(self) -> int:
        return self.width * (self.consumers if self.arrangement == "beside" else 1)


_FOR_ASYNC_MMA = (
    *((1, width, 2) for width in (256, 224, 192, 160, 128, 96, 64, 32)),
    *((2, width, 2) for width in (160, 128, 96, 64)),
    *((1, width, 3) for width in (192, 160, 128, 96, 64)),
    *((1, width, 2, "ping-pong") for width in (256, 192, 128, 64)), (2, 128, 2, "ping-pong"),
    (1, 128, 2, "beside"), (1, 64, 2, "beside"), *((1, width) for width in (192, 128, 96, 64, 32)),
)  # fmt: skip
_FOR_OTHERS = (
    (4, 64, 2, "beside"), (2, 128, 2), (2, 64, 2, "beside"), (4, 32, 2, "beside"), (2, 32, 2, "beside"), (1, 64, 2),
    (1, 64, 2, "beside"), (1, 32, 2, "beside"), (1, 32),
)  # fmt: skip


class Shape(NamedTuple):
    """A matmul at its size hints, with all else that its time depends on. `columns` are those of one matmul."""

    batch: int
    rows: int
    columns: int
    depth: int
    dtype: DType
    mma: MmaKind
    is_widened: bool = False
    matmuls: int = 1
    split_k: int = 1
    b_transposed: bool = False
    transposes: bool = False  # either operand
    grouped: str = ""
    loaders: tuple[LoadKind, LoadKind] = ("tma", "tma")  # of A and of B
    copied_bytes: tuple[int, int] = (VECTOR_BYTES, VECTOR_BYTES)  # by each of their async copies
    alignments: tuple[int, int] = (LINE_BYTES, LINE_BYTES)  # in bytes, of the lines that TMA loads
    square_boxes: tuple[bool, bool] = (False, False)  # whether tiles must start at multiples of a box's width
    has_windows: bool = False  # whether an operand repeats its array's elements
    density: float = 1  # the share of the steps that are not skipped
    staged_bytes: int = 2  # of an accumulator's element, as the epilogue stages it
    epilogue_instructions: float = 4  # for each element
    stored_bytes: int = 2  # by the epilogue, for each element
    loaded_bytes: int = 0
    exchanged_bytes: int = 0  # the shared memory in which a warp hands on each column of its reductions
    reduction_registers: int = 0
    is_promoted: bool = False  # whether each step's sums have registers of their own, as float8's usually do
    columns_per_scale: int = 0  # of a block-scaled B

    @property
    def steps(self) -> int:
        return math.ceil(self.depth * self.dtype.itemsize / LINE_BYTES)


def sized(x: Index, guards: Guards) -> int:
    """The size hint. A call whose length has another power of two, beyond the slack, gets a plan of its own."""
    low = min(1 << (guards.value(x) - 1).bit_length() >> 1, _LONG)
    guards.at_most(low // guards.slack ** (1 + guards.is_varying(x)) + 1, x, for_speed=True)
    if low < _LONG:
        guards.at_most(x, (2 * low or 1) * guards.slack, for_speed=True)
    return guards.value(x)


def shape_of(spec: MatmulSpec, dtype: DType, lengths: Sequence[Index], guards: Guards, target: Target) -> Shape:
    """`lengths` are the batch, M, N and K. A grouped matmul gets the average group's."""
    batch, rows, columns, depth = (sized(length, guards) for length in lengths)
    if spec.grouped == "rows":
        batch = min(batch, rows)  # the other groups are empty
        rows = math.ceil(rows / batch)
    elif spec.grouped:
        depth = math.ceil(depth / batch)
    mma, widens = mma_kind(dtype, spec.tf32, target), is_widened(dtype, spec.tf32, target)
    promotes = dt.is_float8(dtype) and (spec.block_scaled or not spec.fast_accumulation)
    shape = Shape(batch, rows, columns, depth, dtype, mma, widens, is_promoted=promotes)
    return shape._replace(split_k=spec.split_k, grouped=spec.grouped)


def loaded_columns(shape: Shape, tile: TileConfig) -> int:
    """A transposed B is loaded in whole lines of 128 bytes."""
    grain = LINE_BYTES // shape.dtype.itemsize if shape.b_transposed else 1
    return math.ceil(tile.columns / grain) * grain


def stage_count(shape: Shape, tile: TileConfig, target: Target) -> int:
    for_each_warp = tile.staging_bytes + min(JOINED_COLUMNS, tile.width) * shape.exchanged_bytes
    room = target.shared_bytes - WARPGROUP_WARPS * tile.consumers * for_each_warp - _MBARRIER_BYTES
    return min(_MOST_STAGES, room // ((tile.rows + loaded_columns(shape, tile)) * LINE_BYTES))


def _can_load(shape: Shape, tile: TileConfig) -> bool:
    line, columns = LINE_BYTES // shape.dtype.itemsize, tile.columns // shape.matmuls
    sides = zip(shape.loaders, (tile.rows, tile.columns), strict=True)
    if any(kind == "dequantized" and lines > _MOST_DEQUANTIZED_LINES for kind, lines in sides):
        return False
    if tile.consumers > 2 and (shape.loaders != ("tma", "tma") or shape.grouped):  # the producer has few registers
        return False
    if shape.mma == "async" and shape.matmuls > 1 and tile.arrangement == "beside":  # one MMA reads adjacent columns
        return False
    may_pad = shape.mma == "async" and shape.matmuls == 1 and shape.loaders[1] == "tma"
    in_lines = (shape.square_boxes[0], shape.square_boxes[1] or (shape.b_transposed and not may_pad))
    return not any(is_needed and n % line for is_needed, n in zip(in_lines, (tile.rows, columns), strict=True))


def candidates(shape: Shape, target: Target) -> Iterator[TileConfig]:
    can_share = shape.mma == "async" and shape.loaders[1] == "tma" and not shape.grouped
    for tile in itertools.starmap(TileConfig, _FOR_ASYNC_MMA if shape.mma == "async" else _FOR_OTHERS):
        if shape.mma == "async" and shape.matmuls * shape.staged_bytes <= 4:
            smaller = tile._replace(staging_bytes=STAGING_BYTES // 2)
            tile = max(tile, smaller, key=lambda option: min(_ENOUGH_STAGES, stage_count(shape, option, target)))
        fits = stage_count(shape, tile, target) >= 2 and spare_registers(shape, tile, target, False) >= 0
        if tile.consumers > 2:  # each has few registers, which must also hold a chunk of the epilogue's inputs
            in_chunk = shape.loaded_bytes * WARP_ROWS * LEAST_COLUMNS // (4 * target.warp_size)
            has_room = spare_registers(shape, tile, target, is_deferred(shape, tile, target)) >= in_chunk
            waits = shape.loaded_bytes and shape.steps > _FEW_STEPS and not is_deferred(shape, tile, target)
            fits = fits and has_room and not waits
        if shape.is_promoted and tile.is_ping_pong:  # no other consumer's MMAs would overlap the float32 adds
            continue
        if fits and tile.width % (LEAST_COLUMNS * shape.matmuls) == 0 and _can_load(shape, tile):
            yield tile
            if can_share and shape.rows > tile.rows and tile.columns >= _LEAST_MULTICAST_LINES:
                yield tile._replace(cluster=2)
            has_neighbour = shape.columns * shape.matmuls > tile.columns and shape.loaders[0] == "tma"
            if can_share and has_neighbour and tile.rows >= _LEAST_MULTICAST_LINES:
                yield tile._replace(cluster=2, multicasts_a=True)


def register_budgets(shape: Shape, tile: TileConfig, target: Target) -> tuple[int, int] | None:
    """The registers of a consumer thread and of a producer thread, unless all have the same."""
    if not target.has_async_mma or tile.consumers == 1:
        return None
    return _REGISTERS_WITH_TMA[tile.consumers] if shape.loaders == ("tma", "tma") else _REGISTERS_WITH_COPIES


def promoted_blocks(shape: Shape, tile: TileConfig) -> int:
    """The blocks of 64 rows whose sums of one step are held at once. Sync MMAs take all, to load B's fragments once."""
    return 1 if shape.mma == "async" else tile.blocks


def column_scales(shape: Shape, tile: TileConfig, target: Target) -> int:
    """How many of B's scales each lane holds in a step, or 0 if one serves all of its consumer's columns."""
    return 0 if shape.columns_per_scale % tile.width == 0 else math.ceil(tile.width / target.warp_size)


def spare_registers(shape: Shape, tile: TileConfig, target: Target, deferred: bool) -> int:
    """The registers that a consumer has left to prefetch the epilogue's inputs."""
    count, size = tile.blocks * tile.width * WARP_ROWS // target.warp_size, accumulator_dtype(shape.dtype).itemsize
    accumulators = count * size // 4 * (2 if shape.is_widened else 1)
    if shape.is_promoted:  # it also holds the scales of two steps
        scales = 2 * tile.blocks + max(1, column_scales(shape, tile, target)) if shape.columns_per_scale else 0
        accumulators += count // tile.blocks * promoted_blocks(shape, tile) + 2 * scales
        accumulators -= _SAVED_BY_PROMOTION if shape.mma == "async" and tile.consumers > 1 else 0
    held = max(0, count // 2 - tile.staging_bytes // (4 * target.warp_size)) * deferred
    budget, _ = register_budgets(shape, tile, target) or (168 if tile.consumers > 1 else 240, 0)
    return budget - accumulators - held - shape.reduction_registers // 2 - _WORKING_REGISTERS[shape.mma]


def is_deferred(shape: Shape, tile: TileConfig, target: Target) -> bool:
    """Whether a tile's epilogue runs among the next one's steps. Only a rounded accumulator can wait that long."""
    can_wait = shape.mma == "async" and not tile.is_ping_pong and shape.staged_bytes == 2
    return can_wait and spare_registers(shape, tile, target, True) >= 0


def tile_count(shape: Shape, tile: TileConfig) -> int:
    """The number of tiles, where each block of a cluster has one."""
    below, beside = tile.cluster_shape
    across = math.ceil(shape.columns * shape.matmuls / (tile.columns * beside)) * beside
    if shape.grouped == "rows":  # on average, a group's last tile is half empty
        return math.ceil(shape.batch * max(1, shape.rows / tile.rows + 0.5)) * across
    down = math.ceil(shape.rows / (tile.rows * below)) * below
    return shape.batch * shape.split_k * down * across
