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
from fusewright.ir.scalars import Read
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
#: A block takes up to this many bytes of weights, to make up for its prologue and epilogue, if each SM still gets two.
_BLOCK_BYTES = 128 * 1024
#: Every block loads all of x, so a block takes more weight rows when x has more rows. It takes about `_REUSE` rows of a
#: 16-bit weight for each row of x, and up to twice as many of a packed weight. The other two numbers cap the total.
_REUSE, _MOST_16_BIT_ROWS, _MOST_BLOCK_ROWS = 8, 64, 256
#: The registers that a thread spends on weights that are in flight, and the most that it spends on its accumulators.
_LOAD_REGISTERS = _ACCUMULATOR_REGISTERS = 64
#: The shared memory for each row of x, and the bounds on the total. Less is faster, because it leaves more of L1 for
#: loads in flight. If a prologue computes x, the lower bound doubles, since only a copy can overlap the main loop.
_X_ROW_BYTES, _LEAST_X_BYTES, _MOST_X_BYTES = 1024, 16 * 1024, 64 * 1024
#: A weight whose K is above this and whose N is below it gives few blocks, each of which runs for a long time.
_LONG_K = 8192
THREADS, _MOST_TILES = 256, 2


class Grid(NamedTuple):
    """What all parts of a kernel have in common."""

    rows: int  # of x, with padding
    block_rows: int  # of the weights
    cluster: int
    x_bytes: int

    @property
    def resident(self) -> int:
        """Two blocks share an SM, so that the next kernel's can start beside this one's, unless x has many rows."""
        return 2 if self.rows <= 2 * MMA_ROWS else 1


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

    The runs are interleaved across lanes. The tile's scalars have the variables `step`, `k_lane`, and for each group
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
        """The loads that are issued in every step."""
        return [x for x in self._all_loads if self.steps == 1 or "step" in ix.names(*x.first.at, *x.first.when)]

    @property
    def fixed_loads(self) -> list[Load]:
        """The loads that are the same in every step, such as a column's scale or a table of shifts."""
        return [load for load in self._all_loads if load not in self.loads]

    @property
    def weight_bytes(self) -> float:
        """The bytes that are loaded for each weight, including its share of the scales."""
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
        """The steps that one block takes."""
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
    """The tile whose loads are widest, within the limits on a warp's weight rows, a thread's, and a step's depth."""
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
        problem.depth % (depth * k_lanes)
        or depth * k_lanes > most_depth
        or depth * width * len(part.weights) > _MOST_WEIGHTS
    ):
        depth //= 2
    run = depth if vector.run == vector.depth else min(vector.run, depth)
    return ThreadTile(part, atom, problem.depth, width, depth, run)


def _x_depth(problem: Problem, rows: int, size: float) -> int:
    """The values of k for which x takes this many bytes."""
    return int(size) // (rows * problem.x.dtype.itemsize)


def _most_x_depth(problem: Problem, rows: int, target: Target) -> int:
    return _x_depth(problem, rows, min(_MOST_X_BYTES, target.shared_bytes / 2))


def _tiles(problem: Problem, rows: int, block_rows: int, target: Target) -> list[ThreadTile]:
    """Shared memory has room for at least two chunks of one of their steps."""
    atom, step_depth = atom_for(problem.x.dtype, rows, target), _most_x_depth(problem, rows, target) // 2
    most_held = _ACCUMULATOR_REGISTERS * 4 // rows  # four lanes share the sums of each weight row
    return [_thread_tile(problem, part, atom, block_rows, most_held, step_depth) for part in problem.parts]


def _tiling(problem: Problem, tile: ThreadTile, grid: Grid, target: Target) -> Tiling:
    """Shares a block's weight rows among its warps, and has the warps that are left over split K."""
    warps, block_steps = THREADS // target.warp_size, tile.steps // grid.cluster
    room = _most_x_depth(problem, grid.rows, target) // (2 * tile.step_depth)  # the steps in each of two chunks
    most_k_warps = _power_below(min(block_steps, room / 2))
    count = max(grid.block_rows // (tile.column_lanes * len(tile.rows)), 1)
    sums = len(tile.rows) * tile.column_lanes * max(grid.rows, 8) // target.warp_size
    sums *= tile.k_lanes if tile.atom.kind == "simt" else 1
    fixed = registers_of(tile.fixed_loads)
    loaded = 2 * tile.registers + fixed  # two stages at least
    fitting = min(_ACCUMULATOR_REGISTERS / sums, _LOAD_REGISTERS / loaded, _MOST_COLUMNS / tile.width)
    tiles = min(_MOST_TILES, _power_below(min(fitting, count * most_k_warps / warps, count)))
    column_warps = min(max(count // tiles, warps // most_k_warps), warps)
    k_warps = warps // column_warps
    steps = -(-block_steps // k_warps)
    wanted = _x_depth(problem, grid.rows, grid.x_bytes) // tile.step_depth
    is_whole = block_steps <= wanted  # otherwise x is double-buffered in chunks
    chunk_steps = steps if is_whole else max(1, min(max(2, wanted // (2 * k_warps)), room // k_warps))
    rounds = -(-steps // max(1, min((_LOAD_REGISTERS // tiles - fixed) // tile.registers, chunk_steps)))
    stages = -(-steps // rounds)
    chunk_rounds = rounds if is_whole else chunk_steps // stages
    return Tiling(tile, tiles, column_warps, k_warps, grid.cluster, stages, chunk_rounds)


def tilings_for(problem: Problem, grid: Grid, target: Target) -> tuple[Tiling, ...]:
    """A tiling for each part. The cluster is the largest, up to the grid's, whose blocks get equal shares of K."""
    tiles = _tiles(problem, grid.rows, grid.block_rows, target)
    grid = grid._replace(cluster=math.gcd(grid.cluster, *(tile.steps for tile in tiles)))
    return tuple(_tiling(problem, tile, grid, target) for tile in tiles)


def is_long_and_narrow(columns: int, depth: int) -> bool:
    """Whether a weight is shaped like the down projection of a large model's MLP."""
    return columns < _LONG_K < depth


def grid_for(problem: Problem, rows: int, target: Target) -> Grid:
    """Each block takes enough weight rows to pay for its loads of x. Clusters then split K to keep the SMs busy."""
    tiles = _tiles(problem, rows, _MOST_BLOCK_ROWS, target)
    most_cluster = math.gcd(MOST_BLOCKS_IN_CLUSTER if target.has_clusters else 1, *(tile.steps for tile in tiles))
    packing = 2 / min(tiles[0].weight_bytes, 2)
    for_x = _power_below(1.5 * packing * min(_REUSE * rows, _MOST_16_BIT_ROWS))
    block_rows, cluster = min(for_x, 2 * _REUSE * rows, _MOST_BLOCK_ROWS), 1
    rows_for_each_sm = problem.weight_rows / (_ENOUGH_BLOCKS * target.sm_count)
    while cluster < most_cluster and block_rows > rows_for_each_sm * cluster:
        cluster *= 2
    for_launch = min(_BLOCK_BYTES / (tiles[0].weight_bytes * problem.depth), rows_for_each_sm / 2, _MOST_BLOCK_ROWS)
    block_rows = min(max(block_rows, _power_below(1.1 * for_launch)), _power_below(rows_for_each_sm * cluster))
    least_x_bytes = _LEAST_X_BYTES if isinstance(problem.x, Read) else 2 * _LEAST_X_BYTES
    x_bytes = min(max(rows * _X_ROW_BYTES, least_x_bytes), _MOST_X_BYTES, target.shared_bytes // 2)
    grid = Grid(rows, block_rows, cluster, x_bytes)
    can_split_in_two = grid.resident == 2 and cluster <= 2 <= most_cluster
    if can_split_in_two and is_long_and_narrow(problem.weight_rows, problem.depth):
        # Clusters of two blocks split K. Each takes the fewest weight rows for which the grid is still a single wave.
        return grid._replace(block_rows=1 << (problem.weight_rows // target.sm_count).bit_length(), cluster=2)
    return grid
