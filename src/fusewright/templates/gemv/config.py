"""How a GPU's blocks, warps and threads divide each part of a GEMV."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.dtypes import DType
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import MOST_BLOCKS_IN_CLUSTER, SECTOR_BYTES, Target
from fusewright.kernel.layout import Layout, Mode
from fusewright.kernel.mma import MmaAtom, MmaRequest
from fusewright.templates.gemv.loads import Load, loads_of, registers_of, vector_of
from fusewright.templates.gemv.problem import Part, Problem
from fusewright.templates.gemv.weights import elements_at

#: The rows of x that one MMA takes. More rows are padded to a multiple of this, and fewer to a power of two.
MMA_ROWS = 16
#: A thread has at most this many adjacent columns, and this many weights, in one tile of one step.
_MOST_COLUMNS, _MOST_WEIGHTS = 8, 64
#: A grid with this share of a block for each SM still saturates the memory.
_ENOUGH_BLOCKS = 0.9
#: A block has at least this many bytes of weights, to make up for its prologue and epilogue. With more than twice as
#: many, the grid should have two blocks for each SM.
_BLOCK_BYTES = 128 * 1024
#: Every block loads x. So it takes as many bytes of weights as this many 16-bit rows of the weight for each row of x,
#: up to a limit, and at most twice that number of packed rows.
_REUSE, _MOST_16_BIT_ROWS, _MOST_BLOCK_ROWS = 8, 64, 256
#: Two blocks share an SM, so that the next kernel's can start beside them, unless x has more rows than this.
_MOST_ROWS_FOR_TWO = 32
#: The registers that a thread spends on weights that are in flight, and the most that it spends on its accumulators.
_LOAD_REGISTERS = _ACCUMULATOR_REGISTERS = 64
#: Shared memory for each row of x, and its limits. What it leaves of L1 holds the loads in flight, so less is faster.
_X_ROW_BYTES, _LEAST_X_BYTES, _MOST_X_BYTES = 1024, 32 * 1024, 64 * 1024
_THREADS, _MOST_TILES = 256, 2


class Grid(NamedTuple):
    """What all parts of a kernel have in common."""

    rows: int  # of x, with padding
    block_rows: int  # of the weights
    cluster: int
    resident: int  # the blocks that share an SM
    x_bytes: int
    threads: int = _THREADS
    load_registers: int = _LOAD_REGISTERS
    least_steps: int = 4  # that shared memory has room for


def padded_rows(rows: int) -> int:
    return 1 << (rows - 1).bit_length() if rows <= MMA_ROWS else -(-rows // MMA_ROWS) * MMA_ROWS


def atom_for(dtype: DType, rows: int, target: Target) -> MmaAtom:
    """The weights are A and x is B. For float32, four lanes split K, and each keeps its own sums."""
    if dtype is not dt.float32:
        return code_generator(target).mma_atom(MmaRequest("sync", (dtype, dtype), MMA_ROWS), target)
    down, rows, k = target.warp_size // 4, min(rows, MMA_ROWS), Mode(4, "column", 1)
    a = Layout((Mode(4, "column", 4), Mode(down, "row", 1)), (k, Mode(2, "row", down)))
    b = Layout((Mode(4, "column", 4), Mode(down, "row", 0)), (k, Mode(rows, "row", 1)))
    sums = Layout((Mode(4, "column", 0), Mode(down, "row", 1)), (Mode(rows, "column", 1), Mode(2, "row", down)))
    return MmaAtom("simt", "simt", 16, sums, a, b)


class WeightRow(NamedTuple):
    """One of a thread's rows of the MMA's A operand: a column of one of the part's weights."""

    weight: int
    group: int  # of adjacent columns
    column: int  # in that group


@dataclass(frozen=True)
class ThreadTile:
    """A thread's weights in one step: groups of `width` adjacent columns, by `depth` values of k in runs of `run`.

    The lanes along K take turns at the runs. Its scalars have the variables `step`, `k_lane`, and for each group
    `group0` or `group1`, which counts in units of `width`.
    """

    part: Part
    atom: MmaAtom
    whole_depth: int
    width: int
    depth: int
    run: int

    @property
    def layout(self) -> Layout:
        assert self.atom.a
        return self.atom.a

    @property
    def k_lanes(self) -> int:
        return 1 << len(self.layout.lane_bits("column"))

    @property
    def column_lanes(self) -> int:
        return 1 << len(self.layout.lane_bits("row"))

    @property
    def groups(self) -> int:
        return -(-self.layout.count("row") // (self.width * len(self.part.weights)))

    @property
    def rows(self) -> list[WeightRow]:
        places = ((group, column) for group in range(self.groups) for column in range(self.width))
        return [WeightRow(weight, *place) for place in places for weight in range(len(self.part.weights))]

    @property
    def warp_columns(self) -> int:
        return self.column_lanes * self.groups * self.width

    @property
    def step_depth(self) -> int:
        """The values of k that a warp takes in one step."""
        return self.depth * self.k_lanes

    @property
    def steps(self) -> int:
        return self.whole_depth // self.step_depth

    def k_of(self, k_lane: Index, number: int) -> Index:
        """Where in a step a lane's value of k with this number lies."""
        return (number // self.run * self.k_lanes + k_lane) * self.run + number % self.run

    @functools.cached_property
    def scalars(self) -> list[list[Node]]:
        """For each of the thread's rows, its weight at each of its values of k."""
        first_k, k_lane = ix.variable("step", self.steps) * self.step_depth, ix.variable("k_lane", self.k_lanes)
        groups = [ix.variable(f"group{group}", self.part.columns // self.width) for group in range(self.groups)]
        found = elements_at(
            (
                self.part.weights[weight],
                {"column": groups[group] * self.width + offset, "k": first_k + self.k_of(k_lane, i)},
            )
            for weight, group, offset in self.rows
            for i in range(self.depth)
        )
        return [found[start : start + self.depth] for start in range(0, len(found), self.depth)]

    @functools.cached_property
    def _all_loads(self) -> list[Load]:
        return loads_of([scalar for row in self.scalars for scalar in row])

    @functools.cached_property
    def loads(self) -> list[Load]:
        """Those of each step."""
        return [x for x in self._all_loads if self.steps == 1 or "step" in ix.names(*x.first.at, *x.first.when)]

    @property
    def fixed_loads(self) -> list[Load]:
        """Those that are the same in every step, such as a column's scale or a table of shifts."""
        return [load for load in self._all_loads if load not in self.loads]

    @property
    def weight_bytes(self) -> float:
        """Those that are loaded for each weight, with its share of the scales."""
        return max(1, sum(load.bytes for load in self.loads)) / (self.depth * len(self.rows))

    @property
    def registers(self) -> int:
        return max(1, registers_of(self.loads))


class Tiling(NamedTuple):
    """A block has `column_warps` by `k_warps` warps, and each warp has `tiles` thread tiles side by side.

    The blocks of a `cluster` split K. A warp has the loads of `stages` steps in flight. A round takes all warps through
    that many steps, and x goes to shared memory in chunks of `chunk_rounds`.
    """

    tile: ThreadTile
    tiles: int
    column_warps: int
    k_warps: int
    cluster: int
    stages: int
    chunk_rounds: int

    @property
    def block_columns(self) -> int:
        return self.column_warps * self.tiles * self.tile.warp_columns

    @property
    def clusters(self) -> int:
        return -(-self.tile.part.columns // self.block_columns)

    @property
    def steps(self) -> int:
        """Those of one block."""
        return self.tile.steps // self.cluster

    @property
    def rounds(self) -> int:
        return -(-self.steps // (self.k_warps * self.stages))

    @property
    def chunks(self) -> int:
        return -(-self.rounds // self.chunk_rounds)

    @property
    def chunk_depth(self) -> int:
        return min(self.chunk_rounds * self.stages * self.k_warps, self.steps) * self.tile.step_depth


def _power_below(n: float) -> int:
    return 1 << max(0, int(n).bit_length() - 1)


def _thread_tile(
    problem: Problem, part: Part, atom: MmaAtom, most_rows: int, most_held: int, most_depth: int
) -> ThreadTile:
    """The tile whose loads are widest, within the limits on a warp's weight rows, and a thread's rows and depth."""
    assert atom.a
    vector = vector_of(part.weights[0], problem.guards)
    column_lanes, k_lanes = (1 << len(atom.a.lane_bits(axis)) for axis in ("row", "column"))
    width, fewest = min(vector.columns, _MOST_COLUMNS), vector.columns * SECTOR_BYTES // (VECTOR_BYTES * column_lanes)
    if vector.columns > 1 and vector.depth > 1:  # words along K, as GPTQ's: more columns share a word of zero points
        width = _MOST_COLUMNS
    width = min(width, _power_below(most_held / len(part.weights)))
    while part.columns % width or (width > max(1, fewest) and width * column_lanes * len(part.weights) > most_rows):
        width //= 2
    least = atom.a.count("column")
    depth = max(vector.depth, VECTOR_BYTES // problem.x.dtype.itemsize)
    while depth > least and (
        problem.depth % (depth * k_lanes) or depth > most_depth or depth * width * len(part.weights) > _MOST_WEIGHTS
    ):
        depth //= 2
    run = depth if vector.run == vector.depth else min(vector.run, depth)
    return ThreadTile(part, atom, problem.depth, width, depth, run)


def _x_depth(problem: Problem, grid: Grid) -> int:
    """The values of k that shared memory has room for."""
    return grid.x_bytes // (grid.rows * problem.x.dtype.itemsize)


def _tiles(problem: Problem, grid: Grid, target: Target) -> list[ThreadTile]:
    atom, depth = atom_for(problem.x.dtype, grid.rows, target), _x_depth(problem, grid) // grid.least_steps
    most_held = _ACCUMULATOR_REGISTERS * 4 // grid.rows  # four lanes share the sums of each weight row
    return [_thread_tile(problem, part, atom, grid.block_rows, most_held, depth) for part in problem.parts]


def _tiling(tile: ThreadTile, grid: Grid, x_depth: int, target: Target) -> Tiling:
    """Shares a block's weight rows among its warps, and has the warps that are left over split K."""
    warps, block_steps = grid.threads // target.warp_size, tile.steps // grid.cluster
    most_k_warps = _power_below(min(block_steps, x_depth / (2 * tile.step_depth)))
    count = max(grid.block_rows // (tile.column_lanes * len(tile.rows)), warps // most_k_warps, 1)
    sums = len(tile.rows) * tile.column_lanes * max(grid.rows, 8) // target.warp_size
    sums *= tile.k_lanes if tile.atom.kind == "simt" else 1
    fixed = registers_of(tile.fixed_loads)
    loaded = 2 * tile.registers + fixed  # two stages at least
    fitting = min(_ACCUMULATOR_REGISTERS / sums, grid.load_registers / loaded, _MOST_COLUMNS / tile.width)
    tiles = min(count, _MOST_TILES, _power_below(fitting))
    column_warps = min(count // tiles, warps)
    k_warps = warps // column_warps
    is_whole = block_steps * tile.step_depth <= x_depth  # or else two chunks of x take turns
    chunk_steps = block_steps if is_whole else max(1, x_depth // (2 * k_warps * tile.step_depth))
    steps = -(-block_steps // k_warps)
    rounds = -(-steps // max(1, min((grid.load_registers // tiles - fixed) // tile.registers, chunk_steps)))
    stages = -(-steps // rounds)
    chunk_rounds = rounds if is_whole else chunk_steps // stages
    return Tiling(tile, tiles, column_warps, k_warps, grid.cluster, stages, chunk_rounds)


def tilings_for(problem: Problem, grid: Grid, target: Target) -> tuple[Tiling, ...]:
    """A tiling for each part. The cluster is the largest, up to the grid's, whose blocks get equal shares of K."""
    tiles = _tiles(problem, grid, target)
    grid = grid._replace(cluster=math.gcd(grid.cluster, *(tile.steps for tile in tiles)))
    return tuple(_tiling(tile, grid, _x_depth(problem, grid), target) for tile in tiles)


def grid_for(problem: Problem, rows: int, target: Target) -> Grid:
    """Each block takes enough weight rows to pay for its loads of x. Clusters then split K to keep the SMs busy."""
    x_bytes = min(max(rows * _X_ROW_BYTES, _LEAST_X_BYTES), _MOST_X_BYTES, target.shared_bytes // 2)
    grid = Grid(rows, _MOST_BLOCK_ROWS, 1, 2 if rows <= _MOST_ROWS_FOR_TWO else 1, x_bytes)
    tiles = _tiles(problem, grid, target)
    most_cluster = math.gcd(MOST_BLOCKS_IN_CLUSTER if target.has_clusters else 1, *(tile.steps for tile in tiles))
    for_x = min(_REUSE * rows, _MOST_16_BIT_ROWS) * 2 / min(tiles[0].weight_bytes, 2)
    block_rows, cluster = min(_power_below(1.5 * for_x), 2 * _REUSE * rows, _MOST_BLOCK_ROWS), 1
    row_bytes = tiles[0].weight_bytes * problem.depth
    is_large = problem.weight_rows * row_bytes > _BLOCK_BYTES * target.sm_count
    most_rows = problem.weight_rows / (_ENOUGH_BLOCKS * target.sm_count)
    for_two = problem.weight_rows / (_ENOUGH_BLOCKS**2 * target.sm_count * grid.resident)
    while cluster < most_cluster and block_rows > most_rows * cluster:
        cluster *= 2
    if is_large and cluster > 1 and block_rows > for_two * cluster:
        cluster, block_rows = (2 * cluster, block_rows) if cluster < most_cluster else (cluster, block_rows // 2)
    if cluster == 1:
        block_rows = max(block_rows, _power_below(min(1.1 * _BLOCK_BYTES / row_bytes, for_two, _MOST_BLOCK_ROWS)))
    return grid._replace(block_rows=min(block_rows, _power_below(most_rows * cluster)), cluster=cluster)
