"""Which tile a GPU's matmul gets, and in how many parts its terms are summed. A model of its time decides."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.dtypes import DType
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import MatmulSpec
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.ops.linalg import accumulator

#: What multiplies: the tensor cores for a whole warpgroup or for each warp, or each thread's own arithmetic.
Engine: TypeAlias = Literal["warpgroups", "warps", "threads"]

WARPGROUP = 128  # threads
#: Each consumer warp has this much for its epilogue.
PARKING_BYTES, BARRIER_BYTES = 4096, 512
_MOST_STAGES = 16
#: A loading thread has registers for the addresses of so many.
_MOST_COPIES = 16
_LINE_CYCLES = {"boxes": 0.77, "copies": 2.7, "values": 14}
_MEGAHERTZ, _BYTES_A_MICROSECOND = 1700, 2.9e6
#: What an engine and an epilogue need beside the totals and the early loads.
_WORKING_REGISTERS = {"warpgroups": 44, "warps": 88, "threads": 88}
#: From here on, a length no longer changes which tile is best.
_LONG = 16384


def engine_for(dtype: DType, tf32: bool, target: Target) -> Engine:
    if dtype is dt.float32 and not tf32:
        return "threads"
    return "warpgroups" if target.has_async_mma and dtype is not dt.float64 else "warps"


def can_turn(dtype: DType, engine: Engine) -> bool:
    """Tensor cores transpose only 16-bit elements."""
    return dtype.bits in (16, 64) or engine == "threads"


class Tile(NamedTuple):
    """A consumer warpgroup has `blocks` of 64 rows, and `width` columns over all products. Two of them lie one
    "below" or "beside" the other, or take "turns". A cluster's blocks lie below each other."""

    blocks: int
    width: int
    second: Literal["", "below", "beside", "turns"] = ""
    cluster: int = 1

    @property
    def consumers(self) -> int:
        return 2 if self.second else 1

    @property
    def rows(self) -> int:
        return 64 * self.blocks * (2 if self.second == "below" else 1)

    @property
    def columns(self) -> int:
        return self.width * (2 if self.second == "beside" else 1)

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * LINE_BYTES

    def stages(self, target: Target) -> int:
        room = target.shared_bytes - 4 * self.consumers * PARKING_BYTES - BARRIER_BYTES
        return min(_MOST_STAGES, room // self.stage_bytes)


_HOPPER = (
    Tile(1, 256, "below"), Tile(2, 128, "below"), Tile(1, 192, "below"), Tile(1, 128, "below"),
    Tile(2, 64, "below"), Tile(1, 96, "below"), Tile(1, 64, "below"), Tile(1, 32, "below"), Tile(1, 256, "turns"),
    Tile(2, 128, "turns"), Tile(1, 128), Tile(1, 64), Tile(1, 32),
)  # fmt: skip
_PLAIN = (
    Tile(4, 64, "beside"), Tile(2, 128, "below"), Tile(2, 64, "beside"), Tile(4, 32, "beside"), Tile(2, 32, "beside"),
    Tile(1, 64, "below"), Tile(1, 64, "beside"), Tile(1, 32, "beside"), Tile(1, 32),
)  # fmt: skip


class Work(NamedTuple):
    """A matmul at its typical sizes. `columns` are one product's."""

    batch: int
    rows: int
    columns: int
    terms: int
    dtype: DType
    engine: Engine
    products: int = 1
    parts: int = 1
    right_turned: bool = False
    by_rows: bool = False  # whether groups of rows have right factors of their own
    loaders: tuple[str, str] = ("boxes", "boxes")  # their kinds, on the left and on the right
    vectors: tuple[int, int] = (VECTOR_BYTES, VECTOR_BYTES)  # the bytes of their copies
    held_bytes: int = 2  # of a total, as its epilogue takes it
    epilogue: float = 4  # instructions for each element
    moved: float = 2  # bytes that the epilogue loads and stores for each element

    @property
    def threads_load(self) -> bool:
        return self.loaders != ("boxes", "boxes")

    @property
    def steps(self) -> int:
        return math.ceil(self.terms * self.dtype.itemsize / LINE_BYTES)

    @property
    def is_float8(self) -> bool:
        """Then a step's sums have registers of their own."""
        return self.dtype.kind == "f" and self.dtype.bits == 8


def sized(x: Index, guards: Guards) -> int:
    """The typical length. Calls whose length is of another power of two, beyond the slack, get their own plan."""
    low = min(1 << (guards.value(x) - 1).bit_length() >> 1, _LONG)
    guards.at_most(low // guards.slack ** (1 + guards.is_varying(x)) + 1, x, for_speed=True)
    if low < _LONG:
        guards.at_most(x, (2 * low or 1) * guards.slack, for_speed=True)
    return guards.value(x)


def work_of(how: MatmulSpec, dtype: DType, lengths: Sequence[Index], guards: Guards, target: Target) -> Work:
    """`lengths` are the batch, rows, columns and terms. Groups are taken to be of one length."""
    batch, rows, columns, terms = (sized(length, guards) for length in lengths)
    rows, terms = (math.ceil(n / batch) if how.grouped == name else n for name, n in (("rows", rows), ("terms", terms)))
    engine = engine_for(dtype, how.tf32, target)
    return Work(batch, rows, columns, terms, dtype, engine, parts=how.split_k, by_rows=how.grouped == "rows")


def candidates(work: Work, target: Target) -> Iterator[Tile]:
    grain = max(32, LINE_BYTES // work.dtype.itemsize * work.right_turned)
    can_share = work.engine == "warpgroups" and work.loaders[1] == "boxes" and not work.by_rows
    for tile in _HOPPER if work.engine == "warpgroups" else _PLAIN:
        divides = tile.width % (32 * work.products) == 0 and tile.columns % (grain * work.products) == 0
        if divides and tile.stages(target) >= 2 and spare_registers(work, tile, target, False) >= 0:
            yield tile
            if can_share and tile.columns >= 128 and tile.columns // grain % 2 == 0:
                yield tile._replace(cluster=2)


def budgets(work: Work, tile: Tile, target: Target) -> tuple[int, int]:
    """The registers of a loading thread and of a consuming one; zeros where all have the same."""
    return (0, 0) if not target.has_async_mma or tile.consumers == 1 else (88, 208) if work.threads_load else (40, 232)


def spare_registers(work: Work, tile: Tile, target: Target, deferred: bool) -> int:
    """What a consumer has left for the epilogue's early loads."""
    count, size = tile.blocks * tile.width // 2, accumulator(work.dtype).itemsize
    totals = count * size // 4 * (1 + work.is_float8)
    held = max(0, count // 2 - PARKING_BYTES // 128) * deferred
    budget = budgets(work, tile, target)[1] or (168 if tile.consumers > 1 else 240)
    return budget - totals - held - _WORKING_REGISTERS[work.engine]


def is_deferred(work: Work, tile: Tile, target: Target) -> bool:
    """Whether a tile's epilogue runs among the next one's steps. Only rounded totals can be held meanwhile."""
    can_wait = work.engine == "warpgroups" and tile.second != "turns" and work.held_bytes == 2
    return can_wait and spare_registers(work, tile, target, True) >= 0


def tile_count(work: Work, tile: Tile) -> int:
    """Of blocks' tiles."""
    down = math.ceil(work.rows / (tile.rows * tile.cluster)) * tile.cluster
    return work.batch * work.parts * down * math.ceil(work.columns * work.products / tile.columns)


def _loading_cycles(work: Work, tile: Tile) -> float:
    rows = min(work.rows, tile.rows) if work.loaders[0] == "boxes" else tile.rows
    sides = list(zip(work.loaders, (rows, tile.columns / tile.cluster), work.vectors, strict=True))
    cycles = sum(_LINE_CYCLES[kind] * lines * VECTOR_BYTES / size for kind, lines, size in sides)
    copies = sum(lines / size for kind, lines, size in sides if kind == "copies")
    spills = work.engine == "warpgroups" and copies > _MOST_COPIES
    return 164 * ("values" not in work.loaders) + cycles * (4 if spills else 1)


def _step_cycles(work: Work, tile: Tile, share: float) -> float:
    """With that share of the processors busy, which lowers the clock."""
    area, lines = tile.rows * tile.columns, tile.rows + tile.columns
    if work.engine == "warpgroups":
        multiplying = area / 32 * (0.75 + 0.25 * share) * (1 if tile.second else 1.05) + 0.28 * lines
    else:  # a warp's own loads of its operands weigh on it
        rate = 3 if work.engine == "threads" else 8 if work.dtype is dt.float64 else 20
        multiplying = area / rate * (1 + 12 * (1 / tile.width + 1 / (16 * tile.blocks))) * (1 if tile.second else 1.25)
    waiting = 1.07 if tile.cluster > 1 and tile.second != "below" else 1  # for a neighbour to free a stage
    return _either(multiplying, _loading_cycles(work, tile)) * waiting


def _either(a: float, b: float) -> float:
    """The time of two things that nearly overlap."""
    return math.sqrt(math.hypot(a * a, b * b))


def microseconds(work: Work, tile: Tile, target: Target) -> float:
    """The constants are a fit to the better tiles' times on 240 shapes, on an H100."""
    count = tile_count(work, tile)
    steps, waves = math.ceil(work.steps / work.parts), math.ceil(count / target.sm_count)
    main = steps * _step_cycles(work, tile, count / waves / target.sm_count)
    elements, is_alone = min(tile.rows, work.rows) * tile.columns / work.products, tile.second in ("", "turns")
    end = elements * (0.0031 * work.epilogue + 0.066 * work.moved) * (1.4 if is_alone else 1)
    hidden = 0.03 * elements * is_deferred(work, tile, target)
    wave = max(main + 0.55 * end, (main + end) / 2) if tile.second == "turns" else main + end - hidden
    results = work.batch * work.rows * work.columns * work.parts
    factors = work.batch * (work.rows + work.columns * work.products) * work.terms * work.dtype.itemsize
    # Threads mostly copy windows, which overlap.
    memory = (factors / (5 if "copies" in work.loaders else 1) + results * work.moved) / _BYTES_A_MICROSECOND
    finishing = (work.parts > 1) * (1.3 + results / _BYTES_A_MICROSECOND)
    return _either(((waves - 1) * wave + main + end) / _MEGAHERTZ, memory) + 2.6 + 1.1 * tile.cluster + finishing


def ranked(work: Work, target: Target) -> list[Tile]:
    return sorted(candidates(work, target), key=lambda tile: microseconds(work, tile, target))


def least_microseconds(work: Work, target: Target) -> float:
    return min(microseconds(work, tile, target) for tile in candidates(work, target))


def parts_for(work: Work, target: Target) -> int:
    """Where tiles are too few for the processors, each also has only a part of the terms."""
    counts = {target.sm_count // tile_count(work, tile) for tile in candidates(work, target)}
    options = sorted({min(count, work.steps // 4) for count in counts})
    split = [work._replace(parts=parts, held_bytes=4, moved=4) for parts in options if parts > 1]
    return min([work, *split], key=lambda option: least_microseconds(option, target)).parts
