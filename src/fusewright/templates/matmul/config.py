"""Chooses a GPU matmul's tile and its split-K from a model of its time."""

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

#: The shared memory that each consumer warp has for its epilogue, and that the block has for its mbarriers.
STAGING_BYTES, _MBARRIER_BYTES = 4096, 512
_MOST_STAGES = 16
#: A consumer has a multiple of this many columns of each matmul.
LEAST_COLUMNS = 32
#: A producer thread has registers for the addresses of this many async copies.
_MOST_COPIES = 16
#: It has registers for the packed words of this many lines.
_MOST_DEQUANTIZED_LINES = 128
#: The cycles that it takes to load one line of 128 bytes.
_LINE_CYCLES = {"tma": 0.77, "async copy": 2.7, "dequantized": 4.5, "computed": 14}
#: The accumulator elements for which async MMAs finish a stage in each cycle.
_ASYNC_RATE = 32
_MEGAHERTZ, _BYTES_A_MICROSECOND, _LAUNCH_MICROSECONDS = 1700, 2.9e6, 2.6
#: The registers that the MMAs and an epilogue need beside the accumulator and the prefetched inputs.
_WORKING_REGISTERS = {"async": 44, "sync": 88, "simt": 88}
#: From here on, a length no longer changes which tile is best.
_LONG = 16384


def mma_kind(dtype: DType, tf32: bool, target: Target) -> MmaKind:
    if dtype is dt.float32 and not tf32:
        return "simt"
    return "async" if target.has_async_mma and dtype is not dt.float64 else "sync"


def can_transpose(dtype: DType, kind: MmaKind) -> bool:
    """Tensor cores transpose only 16-bit elements. Threads load float64 fragments themselves."""
    return dtype.bits in (16, 64) or kind == "simt"


class TileConfig(NamedTuple):
    """A consumer warpgroup has `blocks` of 64 rows, and `width` columns over all of the kernel's matmuls.

    A second consumer lies "below" or "beside" the first, or they take tiles in turn ("ping-pong").
    """

    blocks: int
    width: int
    second: Literal["", "below", "beside", "ping-pong"] = ""
    cluster: int = 1

    @property
    def consumers(self) -> int:
        return 2 if self.second else 1

    @property
    def rows(self) -> int:
        return WARPGROUP_ROWS * self.blocks * (2 if self.second == "below" else 1)

    @property
    def columns(self) -> int:
        return self.width * (2 if self.second == "beside" else 1)

    def stages(self, target: Target) -> int:
        room = target.shared_bytes - WARPGROUP_WARPS * self.consumers * STAGING_BYTES - _MBARRIER_BYTES
        return min(_MOST_STAGES, room // ((self.rows + self.columns) * LINE_BYTES))


_FOR_ASYNC_MMA = (
    (1, 256, "below"), (2, 128, "below"), (1, 192, "below"), (1, 128, "below"), (2, 64, "below"), (1, 96, "below"),
    (1, 64, "below"), (1, 32, "below"), (1, 256, "ping-pong"), (2, 128, "ping-pong"), (1, 128), (1, 64), (1, 32),
)  # fmt: skip
_FOR_OTHERS = (
    (4, 64, "beside"), (2, 128, "below"), (2, 64, "beside"), (4, 32, "beside"), (2, 32, "beside"), (1, 64, "below"),
    (1, 64, "beside"), (1, 32, "beside"), (1, 32),
)  # fmt: skip


class Shape(NamedTuple):
    """A matmul at its size hints, with all else that its time depends on. `columns` are those of one matmul."""

    batch: int
    rows: int
    columns: int
    depth: int
    dtype: DType
    mma: MmaKind
    matmuls: int = 1
    split_k: int = 1
    b_transposed: bool = False
    grouped: str = ""
    loaders: tuple[LoadKind, LoadKind] = ("tma", "tma")  # of A and of B
    copied_bytes: tuple[int, int] = (VECTOR_BYTES, VECTOR_BYTES)  # by each of their async copies
    staged_bytes: int = 2  # of an accumulator's element, as the epilogue stages it
    epilogue_instructions: float = 4  # for each element
    epilogue_bytes: float = 2  # that are loaded and stored for each element

    @property
    def steps(self) -> int:
        return math.ceil(self.depth * self.dtype.itemsize / LINE_BYTES)

    @property
    def is_float8(self) -> bool:
        """Then each step's sums have registers of their own."""
        return self.dtype.kind == "f" and self.dtype.bits == 8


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
    mma = mma_kind(dtype, spec.tf32, target)
    return Shape(batch, rows, columns, depth, dtype, mma, split_k=spec.split_k, grouped=spec.grouped)


def candidates(shape: Shape, target: Target) -> Iterator[TileConfig]:
    grain = max(LEAST_COLUMNS, LINE_BYTES // shape.dtype.itemsize * shape.b_transposed)
    can_share = shape.mma == "async" and shape.loaders[1] == "tma" and not shape.grouped
    for tile in itertools.starmap(TileConfig, _FOR_ASYNC_MMA if shape.mma == "async" else _FOR_OTHERS):
        divides = tile.width % (LEAST_COLUMNS * shape.matmuls) == 0 and tile.columns % (grain * shape.matmuls) == 0
        sides = zip(shape.loaders, (tile.rows, tile.columns), strict=True)
        if any(kind == "dequantized" and lines > _MOST_DEQUANTIZED_LINES for kind, lines in sides):
            continue
        if divides and tile.stages(target) >= 2 and spare_registers(shape, tile, target, False) >= 0:
            yield tile
            if can_share and tile.columns >= 128 and tile.columns // grain % 2 == 0:
                yield tile._replace(cluster=2)


def register_budgets(shape: Shape, tile: TileConfig, target: Target) -> tuple[int, int] | None:
    """The registers of a consumer thread and of a producer thread, unless all have the same."""
    if not target.has_async_mma or tile.consumers == 1:
        return None
    return (232, 40) if shape.loaders == ("tma", "tma") else (208, 88)


def spare_registers(shape: Shape, tile: TileConfig, target: Target, deferred: bool) -> int:
    """The registers that a consumer has left to prefetch the epilogue's inputs."""
    count, size = tile.blocks * tile.width * WARP_ROWS // target.warp_size, accumulator_dtype(shape.dtype).itemsize
    accumulators = count * size // 4 * (1 + shape.is_float8)
    held = max(0, count // 2 - STAGING_BYTES // (4 * target.warp_size)) * deferred
    budget, _ = register_budgets(shape, tile, target) or (168 if tile.consumers > 1 else 240, 0)
    return budget - accumulators - held - _WORKING_REGISTERS[shape.mma]


def is_deferred(shape: Shape, tile: TileConfig, target: Target) -> bool:
    """Whether a tile's epilogue runs among the next one's steps. Only a rounded accumulator can wait that long."""
    can_wait = shape.mma == "async" and tile.second != "ping-pong" and shape.staged_bytes == 2
    return can_wait and spare_registers(shape, tile, target, True) >= 0


def tile_count(shape: Shape, tile: TileConfig) -> int:
    """The number of tiles, where each block of a cluster has one."""
    across = math.ceil(shape.columns * shape.matmuls / tile.columns)
    if shape.grouped == "rows":  # on average, a group's last tile is half empty
        return math.ceil(shape.batch * max(1, shape.rows / tile.rows + 0.5)) * across
    down = math.ceil(shape.rows / (tile.rows * tile.cluster)) * tile.cluster
    return shape.batch * shape.split_k * down * across


def _loading_cycles(shape: Shape, tile: TileConfig) -> float:
    rows = min(shape.rows, tile.rows) if shape.loaders[0] == "tma" else tile.rows
    sides = list(zip(shape.loaders, (rows, tile.columns / tile.cluster), shape.copied_bytes, strict=True))
    cycles = sum(_LINE_CYCLES[kind] * lines * VECTOR_BYTES / size for kind, lines, size in sides)
    copies = sum(lines / size for kind, lines, size in sides if kind == "async copy")
    spills = shape.mma == "async" and copies > _MOST_COPIES
    return 164 * ("computed" not in shape.loaders) + cycles * (4 if spills else 1)


def _step_cycles(shape: Shape, tile: TileConfig, share: float) -> float:
    """The cycles for one stage. `share` of the SMs are busy, which lowers the clock."""
    area, lines = tile.rows * tile.columns, tile.rows + tile.columns
    if shape.mma == "async":
        multiplying = area / _ASYNC_RATE * (0.75 + 0.25 * share) * (1 if tile.second else 1.05) + 0.28 * lines
    else:  # a warp's own loads of its operands weigh on it
        rate = 3 if shape.mma == "simt" else 8 if shape.dtype is dt.float64 else 20
        multiplying = area / rate * (1 + 12 * (1 / tile.width + 1 / (16 * tile.blocks))) * (1 if tile.second else 1.25)
    waiting = 1.07 if tile.cluster > 1 and tile.second != "below" else 1  # for a neighbour to free a stage
    return _either(multiplying, _loading_cycles(shape, tile)) * waiting


def _either(a: float, b: float) -> float:
    """The time of two things that nearly overlap."""
    return math.sqrt(math.hypot(a * a, b * b))


def microseconds(shape: Shape, tile: TileConfig, target: Target) -> float:
    """The constants are a fit to the better tiles' times on 240 shapes, on a GPU with async MMAs."""
    count = tile_count(shape, tile)
    steps = math.ceil(shape.steps / shape.split_k)
    waves: float = math.ceil(count / target.sm_count)
    if shape.grouped:  # blocks take uneven tiles as they become free, so they end about half a tile apart
        waves = max(1, count / target.sm_count + 0.5)
    main = steps * _step_cycles(shape, tile, count / waves / target.sm_count)
    elements, is_alone = min(tile.rows, shape.rows) * tile.columns / shape.matmuls, tile.second in ("", "ping-pong")
    end = elements * (0.0031 * shape.epilogue_instructions + 0.066 * shape.epilogue_bytes) * (1.4 if is_alone else 1)
    hidden = 0.03 * elements * is_deferred(shape, tile, target)
    wave = max(main + 0.55 * end, (main + end) / 2) if tile.second == "ping-pong" else main + end - hidden
    results = shape.batch * shape.rows * shape.columns * shape.split_k
    operands = shape.batch * (shape.rows + shape.columns * shape.matmuls) * shape.depth * shape.dtype.itemsize
    overlap = 5 if "async copy" in shape.loaders else 1  # threads mostly copy a convolution's windows
    memory = (operands / overlap + results * shape.epilogue_bytes) / _BYTES_A_MICROSECOND
    finishing = (shape.split_k > 1) * (1.3 + results / _BYTES_A_MICROSECOND)
    return (
        _either(((waves - 1) * wave + main + end) / _MEGAHERTZ, memory)
        + _LAUNCH_MICROSECONDS
        + 1.1 * tile.cluster
        + finishing
    )


def ranked(shape: Shape, target: Target) -> list[TileConfig]:
    return sorted(candidates(shape, target), key=lambda tile: microseconds(shape, tile, target))


def least_microseconds(shape: Shape, target: Target) -> float:
    return min(microseconds(shape, tile, target) for tile in candidates(shape, target))


def is_worth_dequantizing(shape: Shape, is_b: bool, moved_bytes: int, target: Target) -> bool:
    """Whether dequantising an operand for each tile is faster than a kernel that moves these bytes to do so once."""

    def best(kind: LoadKind) -> float:
        option = shape._replace(loaders=(shape.loaders[0], kind) if is_b else (kind, shape.loaders[1]))
        return least_microseconds(option._replace(split_k=1 if shape.grouped else split_k_for(option, target)), target)

    return best("dequantized") < best("tma") + _LAUNCH_MICROSECONDS + moved_bytes / _BYTES_A_MICROSECOND


def split_k_for(shape: Shape, target: Target) -> int:
    """Where tiles are too few for the SMs, each also takes only a part of K."""
    counts = {target.sm_count // tile_count(shape, tile) for tile in candidates(shape, target)}
    options = sorted({min(count, shape.steps // 4) for count in counts})
    split = [shape._replace(split_k=count, staged_bytes=4, epilogue_bytes=4) for count in options if count > 1]
    return min([shape, *split], key=lambda option: least_microseconds(option, target)).split_k
