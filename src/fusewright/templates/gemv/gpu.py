"""GEMVs on a GPU. Each block streams a few columns' weights from memory straight into registers.

A block issues its first loads before it waits for the kernel before it, so memory stays busy between kernels. Its warps
dequantise the weights into MMA fragments, and take x from shared memory. They split K, and add up their sums last.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import KernelCode
from fusewright.ir.graph import with_replacements
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import MOST_BLOCKS_IN_CLUSTER, Target
from fusewright.kernel import intrinsics
from fusewright.kernel.allreduce import warp_reduce
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Barrier
from fusewright.kernel.logic import TRUE, all_of, equal, less
from fusewright.kernel.mma import Mma
from fusewright.ops.pointwise import PRIMITIVES, mapped
from fusewright.schedule.nest import PARALLEL
from fusewright.templates.gemv.config import MMA_ROWS, THREADS, Grid, Tiling, grid_for, padded_rows, tilings_for
from fusewright.templates.gemv.epilogue import Epilogue
from fusewright.templates.gemv.loads import with_gathered_vectors
from fusewright.templates.gemv.pairs import Pairs, without_conversions
from fusewright.templates.gemv.problem import Problem
from fusewright.templates.gemv.prologue import Prologue
from fusewright.templates.gemv.weights import largest_read
from fusewright.templates.interface import Configured


class _Block:
    """The code of the blocks that compute one part."""

    def __init__(self, kb: Builder, problem: Problem, rows: int, tiling: Tiling, number: Index) -> None:
        self.kb, self.problem, self.rows, self.tiling, self.number = kb, problem, rows, tiling, number
        self.tile, self.part, self.atom = tiling.tile, tiling.tile.part, tiling.tile.atom
        self.rank = ix.variable(PARALLEL["cluster"], tiling.cluster)
        self.column_warp, self.k_warp = ix.divide(kb.warp, tiling.k_warps)
        layout = self.tile.layout
        self.column_lane = layout.origin("row", kb.lane)
        self.k_lane = layout.origin("column", kb.lane) // layout.run("column")
        self.prologue = Prologue(kb, problem, rows, tiling, self.rank * tiling.steps * self.tile.step_depth)
        self.loaded = {load: load.registers(kb, tiling.stages * tiling.tiles) for load in self.tile.loads}
        self.fixed = {load: load.registers(kb, tiling.tiles) for load in self.tile.fixed_loads}
        self.mmas, self.row_blocks = len(self.tile.rows) // layout.count("row"), -(-rows // MMA_ROWS)
        shape = (tiling.tiles, self.mmas, self.row_blocks, self.atom.accumulator.size)
        self.accumulator = kb.registers("accumulator", dt.float32, *shape)

    def _group(self, tile: Index, group: int) -> Index:
        """The number, within the block, of one of the thread's groups of adjacent columns."""
        groups = (self.column_warp * self.tiling.tiles + tile) * self.tile.groups + group
        return groups * self.tile.column_lanes + self.column_lane

    def _tiles(self, step: Index) -> Iterator[Index]:
        """Defines the variables of each thread tile. Columns past the last repeat it, and are not stored."""
        kb, count = self.kb, self.part.columns // self.tile.width
        for tile in kb.unroll("tile", self.tiling.tiles):
            kb.define("step", self.rank * self.tiling.steps + step)
            kb.define("k_lane", self.k_lane)
            for group in range(self.tile.groups):
                number = self.number * (self.tiling.block_columns // self.tile.width) + self._group(tile, group)
                kb.define(f"group{group}", number if less(number, count) is TRUE else kb.minimum(number, count - 1))
            yield tile

    def _step(self, round_: Index, stage: Index) -> Index:
        return (round_ * self.tiling.stages + stage) * self.tiling.k_warps + self.k_warp

    def _issue(self, round_: Index, stage: Index) -> None:
        largest = (largest_read(weight, self.problem.guards) for weight in self.part.weights)
        streamed, step = {read.source for read in largest if read}, self._step(round_, stage)
        with self.kb.when(less(step, self.tiling.steps)):
            for tile in self._tiles(step):
                for load, registers in self.loaded.items():
                    load.issue(self.kb, registers, stage * self.tiling.tiles + tile, load.first.source in streamed)

    def _dequantise(self, fragments: Buffer, tile: Index, copy: Index, ks: range) -> None:
        """Fills the A operands of a tile's MMAs for these of the thread's values of k."""
        kb, layout, dtype = self.kb, self.tile.layout, self.problem.x.dtype
        held = {read: x for load, registers in self.loaded.items() for read, x in load.held(registers, copy).items()}
        held |= {read: x for load, registers in self.fixed.items() for read, x in load.held(registers, tile).items()}
        in_registers = with_replacements([row[k] for row in self.tile.scalars for k in ks], held)
        scalars = iter(with_gathered_vectors(kb, in_registers))
        placed: dict[Index, Node] = {}
        for row, k in itertools.product(range(len(self.tile.rows)), range(len(ks))):
            (mma, i), (k_block, j) = divmod(row, layout.count("row")), divmod(k, layout.count("column"))
            placed[fragments.address((tile, mma, k_block, layout.register(i, j)))] = next(scalars)
        if dtype is dt.float32:
            words = {fragments[at]: without_conversions(x) for at, x in placed.items()}
        else:
            pairs, lows = Pairs(dtype), list(placed)[::2]
            words = {kb.words(fragments)[at // 2]: pairs.word(placed[at], placed[at + 1]) for at in lows}
        for dest, word in zip(words, kb.evaluate("weights", list(words.values())), strict=True):
            kb.store(dest, word)

    def _x_fragments(self, chunk: Index, row_block: Index, step: Index, ks: range) -> Buffer:
        """The B operands for these of the thread's values of k. Rows that x does not have are left as zeros."""
        kb, layout, dtype = self.kb, self.atom.b, self.problem.x.dtype
        assert layout
        per_word, piece = 4 // dtype.itemsize, self.prologue.piece
        fragments = kb.fragment("x_fragment", dtype, len(ks) // layout.count("column"), layout.size)
        kb.fill(kb.words(fragments), 0)
        for i in (i for i in range(layout.count("row")) if less(layout.offset("row", i), self.rows) is TRUE):
            row = row_block * MMA_ROWS + layout.position("row", kb.lane, i)
            loaded = kb.fragment("x_row", dtype, len(ks))
            for first in range(0, len(ks), piece):
                k = step * self.tile.step_depth + self.tile.k_of(self.k_lane, ks[first])
                start = self.prologue.address(chunk, row % self.rows, k)
                for lane in kb.vector(piece):
                    kb.store(loaded[first + lane], self.prologue.shared[start + lane])
            for number in range(0, len(ks), per_word):
                k_block, j = divmod(number, layout.count("column"))
                at = fragments.address((k_block, layout.register(i, j)))
                kb.store(kb.words(fragments)[at // per_word], kb.words(loaded)[number // per_word])
        return fragments

    def _multiply(self, at: tuple[Index, ...], weights: Buffer, a: Index, x: Buffer, b: Index) -> None:
        """Adds one atom's product to the accumulator at this index. `a` and `b` are the operands' first elements."""
        kb, atom = self.kb, self.atom
        if atom.kind != "simt":
            kb.emit(Mma(atom, self.accumulator[(*at, 0)], weights[a], x[b], TRUE))
            return
        assert atom.a and atom.b
        for k, i, j in kb.unroll_nest(term=atom.a.count("column"), i=atom.a.count("row"), j=atom.b.count("row")):
            total = self.accumulator[(*at, atom.accumulator.register(i, j))]
            kb.store(total, mapped("fma", weights[a + atom.a.register(i, k)], x[b + atom.b.register(j, k)], total))

    def _consume(self, step: Index, chunk: Index, step_in_chunk: Index, stage: Index) -> None:
        kb, layout, tiles = self.kb, self.tile.layout, self.tiling.tiles
        piece = min(self.prologue.width, self.tile.depth)
        k_blocks = piece // layout.count("column")
        for first in range(0, self.tile.depth, piece):
            ks = range(first, first + piece)
            weights = kb.fragment("weight_fragment", self.problem.x.dtype, tiles, self.mmas, k_blocks, layout.size)
            for tile in self._tiles(step):
                self._dequantise(weights, tile, stage * tiles + tile, ks)
            for row_block in kb.unroll("row_block", self.row_blocks):
                x = self._x_fragments(chunk, row_block, step_in_chunk, ks)
                for k_block, tile, mma in kb.unroll_nest(k_block=k_blocks, tile=tiles, mma=self.mmas):
                    a, b = weights.address((tile, mma, k_block, 0)), x.address((k_block, 0))
                    self._multiply((tile, mma, row_block), weights, a, x, b)

    def _main_loop(self) -> None:
        """Each stage's registers are loaded again as soon as they are used."""
        kb, tiling = self.kb, self.tiling
        kb.fill(self.accumulator, 0.0)
        for chunk in kb.serial("chunk", tiling.chunks):
            kb.call(intrinsics.WAIT_FOR_COPIES)
            kb.barrier()
            with kb.when(less(chunk + 1, tiling.chunks)):
                self.prologue.stage(chunk + 1)
            for round_in_chunk in kb.serial("round", tiling.chunk_rounds):
                round_ = chunk * tiling.chunk_rounds + round_in_chunk
                for stage in kb.unroll("stage", tiling.stages):
                    step = self._step(round_, stage)
                    with kb.when(less(step, self.tiling.steps)):
                        self._consume(step, chunk, self._step(round_in_chunk, stage), stage)
                    self._issue(round_ + 1, stage)
                with kb.when(equal(round_, tiling.rounds - 2)):
                    kb.launch_dependents()

    def _publish(self) -> Buffer:
        """Stores each warp's sums in shared memory, where x was."""
        kb, tiling, layout = self.kb, self.tiling, self.atom.accumulator
        if self.atom.kind == "simt":
            for i in kb.unroll("i", ix.content(self.accumulator.size)):
                kb.emit(*warp_reduce(PRIMITIVES["add"], self.accumulator[i], self.tile.layout.lane_bits("column")))
        kb.barrier()
        kb.shared_bytes = 0
        # With four more columns, the lanes that hold different rows use different banks.
        sums = kb.shared(
            "sums", dt.float32, tiling.k_warps, len(self.part.weights), self.rows, tiling.block_columns + 4
        )
        for tile, row_block, j in kb.unroll_nest(
            tile=tiling.tiles, row_block=self.row_blocks, j=layout.count("column")
        ):
            row = row_block * MMA_ROWS + layout.position("column", kb.lane, j)
            is_first = equal(self.k_lane, 0) if self.atom.kind == "simt" else TRUE
            with kb.when(all_of(is_first, less(row, self.rows))):
                for number, (weight, group, offset) in enumerate(self.tile.rows):
                    mma, i = divmod(number, layout.count("row"))
                    column = self._group(tile, group) * self.tile.width + offset
                    total = self.accumulator[tile, mma, row_block, layout.register(i, j)]
                    kb.store(sums[self.k_warp, weight, row, column], total)
        kb.emit(Barrier(cluster=tiling.cluster > 1))
        return sums

    def build(self) -> None:
        kb, prologue = self.kb, self.prologue
        epilogue = Epilogue(kb, self.problem, self.rows, self.tiling, self.number, self.rank)
        prologue.prefetch()
        epilogue.prefetch()
        for stage in kb.unroll("stage", self.tiling.stages):
            self._issue(0, stage)
        for tile in self._tiles(0):
            for load, registers in self.fixed.items():
                load.issue(kb, registers, tile, is_streamed=False)
        if self.tiling.rounds == 1:  # the next kernel's loads should follow this one's last
            kb.launch_dependents()
        kb.wait_for_earlier_kernels()
        loaded = epilogue.load_inputs()
        prologue.reduce_statistics()
        prologue.stage(0)
        if self.problem.prologue_outputs and self.part is self.problem.parts[0]:
            cluster = self.tiling.cluster
            prologue.store_outputs(self.number * cluster + self.rank, self.tiling.clusters * cluster)
        self._main_loop()
        epilogue.store(self._publish(), loaded)


@dataclass(frozen=True)
class GemvKernel(Configured):
    problem: Problem
    grid: Grid

    @functools.cached_property
    def tilings(self) -> tuple[Tiling, ...]:
        return tilings_for(self.problem, self.grid, self.target)

    @property
    def pattern(self) -> str:
        first = self.tilings[0]
        return f"{self.grid.rows}x{first.block_columns * len(first.tile.part.weights)} GEMV"

    def _parts(self, kb: Builder, tilings: Sequence[Tiling], start: int) -> None:
        first, *others = tilings
        for is_first in kb.either(less(kb.block, start + first.clusters) if others else TRUE):
            if is_first:
                kb.shared_bytes = 0
                _Block(
                    kb, self.problem, self.grid.rows, first, kb.let("block", kb.block - start, first.clusters)
                ).build()
            else:
                self._parts(kb, others, start + first.clusters)

    def build(self, name: str) -> KernelCode:
        kb = Builder(self.target, self.problem.wide_index, THREADS)
        self._parts(kb, self.tilings, 0)
        program = kb.program(
            sum(tiling.clusters for tiling in self.tilings), self.tilings[0].cluster, resident=self.grid.resident
        )
        return code_generator(self.target).generate(program, name)


def configurations(problem: Problem, target: Target) -> list[GemvKernel]:
    rows = padded_rows(problem.guards.value(problem.rows))
    problem.guards.at_most(problem.rows, rows)
    problem.guards.at_most(problem.rows, rows // 2, for_speed=True)
    first = grid_for(problem, rows, target)
    grids = [first, *(first._replace(block_rows=n) for n in (2 * first.block_rows, first.block_rows // 2))]
    if target.has_clusters:
        grids += (
            first._replace(cluster=n)
            for n in (2 * first.cluster, first.cluster // 2)
            if 1 <= n <= MOST_BLOCKS_IN_CLUSTER
        )
    return [GemvKernel(problem, target, grid) for grid in grids]
