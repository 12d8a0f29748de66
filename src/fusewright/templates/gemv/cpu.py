"""GEMVs on the CPU. Each thread streams its share of the columns, and dequantises their weights in SIMD registers.

It computes its own copy of x, as float32. With more rows than the registers have sums for, a tile's weights also go to
the L1 cache, from where the later rows take them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import KernelCode
from fusewright.ir.graph import with_replacements
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Accumulator
from fusewright.ir.target import CPU_LINE_BYTES, Target
from fusewright.kernel import intrinsics
from fusewright.kernel.allreduce import combined
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, read_at, reads_in
from fusewright.kernel.logic import less
from fusewright.ops import casts
from fusewright.templates.epilogue import store_element
from fusewright.templates.gemv.cpu_lanes import Tables, for_lanes
from fusewright.templates.gemv.cpu_tile import VECTORS, Tile, tile_of
from fusewright.templates.gemv.problem import Part, Problem, Statistic
from fusewright.templates.gemv.weights import largest_read
from fusewright.templates.interface import Configured
from fusewright.templates.scalars import hoisted

#: The most threads that share a kernel, and the least weights that make up for a thread's own copy of x.
_MOST_THREADS, _THREAD_WEIGHTS = 64, 1 << 14
#: This many rows take a tile's weights from the L1 cache together. Their sums fill 12 of AVX2's 16 registers.
_ROWS = 3
#: The elements of a chunk of x, and of a block's sums for one weight, which stay in the L2 cache. Those of a tile's
#: dequantised weights stay in the L1 cache.
_X_ELEMENTS, _SUM_ELEMENTS, _KEPT_ELEMENTS = 1 << 16, 1 << 15, 1 << 12
#: A row-major weight is read this many rows at a time, and for at most this many columns, so that few pages are open.
_OPEN_ROWS, _BLOCK_COLUMNS = 8, 2048
#: A statistic has this many partial results, each of which is a serial sum.
_PARTIALS = 256


class _Range(NamedTuple):
    first: Index
    length: Index


class _Input:
    """A thread's copy of a chunk of x. Rows past the last repeat it."""

    def __init__(self, kb: Builder, problem: Problem, most_rows: int, most_depth: int) -> None:
        self.kb, self.problem, self.most_rows = kb, problem, most_rows
        #: The rows that take the weights as they are dequantised, and the groups of rows that follow.
        self.first_rows = (most_rows - 1) % _ROWS + 1
        later = kb.maximum(0, problem.rows - self.first_rows + _ROWS - 1)
        self.row_groups = kb.let("later_rows", later, most_rows + _ROWS) // _ROWS if most_rows > _ROWS else 0
        self.rows = self.first_rows + self.row_groups * _ROWS
        # With one more cache line, the rows fall into different sets.
        self.chunk = kb.registers("x", dt.float32, most_rows, most_depth + CPU_LINE_BYTES // 4)
        self._unordered = kb.registers("unordered", dt.float32, most_depth)
        self._statistics = [kb.registers("statistic", one.term.dtype, most_rows) for one in problem.statistics]
        for row in self._each_row():
            for statistic, results in zip(problem.statistics, self._statistics, strict=True):
                kb.store(results[row], self._reduced(statistic, row))

    def _each_row(self) -> Iterator[Index]:
        for row in self.kb.serial("own_row", self.rows):
            self.kb.define("row", self.kb.minimum(row, self.problem.rows - 1))
            yield row

    def _known(self, row: Index) -> dict[Node, Node]:
        return {Accumulator((), (), x.dtype, i): x[row] for i, x in enumerate(self._statistics)}

    def _in_row(self, scalar: Node, row: Index) -> Node:
        return hoisted(self.kb, with_replacements([scalar], self._known(row)), "k")[0]

    def _reduced(self, statistic: Statistic, row: Index) -> Node:
        kb, reduction, depth = self.kb, statistic.reduction, self.problem.depth
        term, count = self._in_row(statistic.term, row), min(_PARTIALS, 1 << depth.bit_length() - 1)
        partials = kb.registers("partials", term.dtype, count)
        for lane in kb.vector(count):
            kb.store(partials[lane], reduction.identity)
        for first in kb.stepping("first_k", 0, depth, count):
            for lane in kb.vector(kb.let("terms", kb.minimum(count, depth - first))):
                kb.define("k", first + lane)
                kb.store(partials[lane], combined(reduction, partials[lane], term))
        for half in (count >> bit for bit in range(1, count.bit_length())):
            for lane in kb.vector(half):
                kb.store(partials[lane], combined(reduction, partials[lane], partials[lane + half]))
        return partials[0]

    def store_outputs(self, threads: Index) -> None:
        """Stores the thread's share of the prologue's outputs."""
        kb, depth = self.kb, self.problem.depth
        share = kb.let("k_share", kb.divide(depth + threads - 1, threads))
        length = kb.let("k_length", kb.maximum(0, kb.minimum(share, depth - kb.block * share)))
        for row in kb.serial("own_row", self.problem.rows):
            kb.define("row", row)
            for lane in kb.vector(length):
                kb.define("k", kb.block * share + lane)
                store_element(kb, self.problem.prologue_outputs, self._known(row))

    def stage(self, tile: Tile, ks: _Range) -> None:
        """Stores x for these values of k, in the order in which the tile's lanes take them."""
        kb, (_, lanes, stride) = self.kb, tile.k
        for row in self._each_row():
            value = self._in_row(casts.cast(self.problem.x, dt.float32), row)
            for lane in kb.vector(ks.length):
                kb.define("k", ks.first + lane)
                kb.store(self.chunk[row, lane] if stride == 1 else self._unordered[lane], value)
            for piece in kb.serial("piece", ks.length // (lanes * stride)) if stride > 1 else ():
                for lane in kb.simd(lanes):
                    for field in range(stride):
                        element = self._unordered[(piece * lanes + lane) * stride + field]
                        kb.store(self.chunk[row, (piece * stride + field) * lanes + lane], element)


def _chunk_depth(tile: Tile, rows: int) -> int:
    """How much of K a tile takes at a time."""
    limits = [tile.depth, _X_ELEMENTS // rows]
    if rows > _ROWS:
        limits.append(_KEPT_ELEMENTS // tile.width)
    if tile.is_row_major:
        limits.append(max(_OPEN_ROWS, rows))
    chunks = -(-tile.depth // max(min(limits), tile.group_depth))
    return -(-tile.depth // (chunks * tile.group_depth)) * tile.group_depth


class _Product:
    """The code that multiplies x by one weight, for a block of columns whose results it leaves in `totals`.

    The loops run over chunks of K, tiles of columns, groups of rows, the chunk's groups, and a group's steps.
    """

    def __init__(self, x: _Input, tile: Tile, tables: Tables, kept: Buffer, totals: Buffer) -> None:
        self.kb, self.x, self.tile, self.kept, self.totals = x.kb, x, tile, kept, totals
        self.chunk_depth, self.vectors = _chunk_depth(tile, x.most_rows), tile.streams * len(tile.n.offsets)
        self.weights = for_lanes(tile.scalars(), tables)  # of one step

    def _prefetch(self, reads: Sequence[Element]) -> None:
        """Prefetches what these reads take in the next chunk of a row-major weight, or else in the next tile."""
        tile, lines = self.tile, {}
        ahead = {f"run{stream}": tile.n.extent // tile.grain for stream in range(tile.streams)}
        ahead = {"group": self.chunk_depth // tile.group_depth} if tile.is_row_major else ahead
        later = {name: ix.open_variable(name) + distance for name, distance in ahead.items()}
        for read in (read for read in reads if not read.args and not ix.names(*read.at).isdisjoint(ahead)):
            (address,) = read_at(read, later | {"lane": 0}).at
            offset = dict(ix.terms(address)).get((), 0)
            lines[read.source, address - offset, offset * read.dtype.itemsize // CPU_LINE_BYTES] = read.source[address]
        for element in lines.values():
            self.kb.call(intrinsics.PREFETCH, element)

    def _add_product(self, total: Element, weight: Node, row: Index, position: Index) -> None:
        """`position` is the number of the weight's vector along K, in the chunk."""
        lanes = self.tile.k.lanes
        x = self.x.chunk[row, position * lanes + ix.variable("lane", lanes)]
        self.kb.store(total, self.kb.apply(intrinsics.MULTIPLY_ADD, weight, x, total))

    def _kept(self, position: Index, vector: Index) -> Element:
        lanes = self.tile.lanes
        return self.kept[(position * self.vectors + vector) * lanes + ix.variable("lane", lanes)]

    def _accumulators(self, sums: Buffer, first: Index, vectors: int) -> Iterator[dict[tuple[int, int], Element]]:
        """A SIMD loop with a register for each row and each of some vectors. It ends by storing those in `sums`."""
        kb, places = self.kb, list(itertools.product(range(ix.content(sums.shape[0])), range(vectors)))
        for lane in kb.simd(self.tile.lanes):
            registers = kb.registers("accumulator", dt.float32, len(places))
            accumulators = {place: registers[i] for i, place in enumerate(places)}
            for accumulator in accumulators.values():
                kb.store(accumulator, 0.0)
            yield accumulators
            for (row, vector), accumulator in accumulators.items():
                kb.store(sums[row, first + vector, lane], accumulator)

    def _first_rows(self, sums: Buffer, groups: _Range) -> None:
        kb, tile, largest = self.kb, self.tile, largest_read(self.tile.weight, self.x.problem.guards)
        for accumulators in self._accumulators(sums, 0, self.vectors):
            for group in kb.serial("own_group", groups.length):
                kb.define("group", groups.first + group)
                weights = hoisted(kb, self.weights, "step") if tile.steps > 1 else self.weights
                moving = reads_in(weights)
                self._prefetch([read for read in reads_in(self.weights) if read not in moving])
                for step in kb.serial("own_step", tile.steps):
                    kb.define("step", step)
                    if 2 * _OPEN_ROWS < self.chunk_depth < tile.depth:  # the hardware follows a few streams by itself
                        self._prefetch([read for read in moving if largest and read.source == largest.source])
                    self._step(accumulators, weights, (group * tile.steps + step) * len(tile.k.offsets))

    def _step(self, accumulators: dict[tuple[int, int], Element], weights: Sequence[Node], position: Index) -> None:
        """Each weight is used as soon as it is computed, so that few registers are live."""
        kb, loaded = self.kb, dict[Node, Node]()
        for number, scalar in enumerate(weights):
            reads = [read for read in reads_in([scalar]) if not read.args and read not in loaded]
            loaded.update(zip(reads, kb.evaluate("loaded", reads), strict=True))
            weight = kb.value("weight", with_replacements([scalar], loaded)[0])
            offset, vector = divmod(number, self.vectors)
            if self.x.most_rows > _ROWS:
                kb.store(self._kept(position + offset, vector), weight)
            for row in range(self.x.first_rows):
                self._add_product(accumulators[row, vector], weight, row, position + offset)

    def _later_rows(self, sums: Buffer, top: Index, positions: Index) -> None:
        kb, vectors = self.kb, min(self.vectors, VECTORS)
        for some in kb.serial("some_vectors", self.vectors // vectors):
            for accumulators in self._accumulators(sums, some * vectors, vectors):
                for position in kb.serial("position", positions, 2):
                    for (row, vector), total in sorted(accumulators.items(), key=lambda item: item[0][1]):
                        self._add_product(total, self._kept(position, some * vectors + vector), top + row, position)

    def _sums(self, top: Index, rows: int, runs: Sequence[_Range]) -> Iterator[Buffer]:
        """Gives room for a tile's sums in each lane. Then adds those of each run's last columns to the totals."""
        kb, tile = self.kb, self.tile
        sums = kb.registers("sums", dt.float32, rows, self.vectors, tile.lanes)
        yield sums
        for row, (stream, run) in itertools.product(range(rows), enumerate(runs)):
            for lane in kb.vector(run.length):
                vector, in_vector = tile.n.place(kb.let("offset", tile.n.extent - run.length + lane, tile.n.extent))
                total: Node = sums[row, stream * len(tile.n.offsets) + vector, in_vector]
                if tile.k.lanes > 1:
                    total = kb.apply(intrinsics.SUM_LANES, tile.k.lanes, total, dtype=dt.float32)
                kb.update(self.totals[top + row, run.first + lane], "add", total)

    def _run(self, stream: int, columns: _Range, left: Index) -> _Range:
        """Defines where a stream's run starts. Gives the columns that it adds to, which may lie past the block's."""
        kb, tile, first = self.kb, self.tile, columns.first + left
        start = kb.let("start", kb.minimum(first, tile.columns - tile.n.extent))
        kb.define(f"run{stream}", start // tile.grain)
        return _Range(left, tile.n.extent - (first - start if tile.columns % tile.n.extent else 0))

    def multiply(self, columns: _Range) -> None:
        kb, tile, x, extent = self.kb, self.tile, self.x, self.tile.n.extent
        span = kb.let("span", (columns.length + tile.width - 1) // tile.width) * extent  # a stream's columns
        for row in kb.serial("own_row", x.rows):
            for lane in kb.vector(span * tile.streams):
                kb.store(self.totals[row, lane], 0.0)
        for chunk in kb.serial("chunk", -(-tile.depth // self.chunk_depth)):
            length: Index = self.chunk_depth // tile.group_depth
            first = chunk * length
            if tile.depth % self.chunk_depth:
                length = kb.let("groups", kb.minimum(length, tile.depth // tile.group_depth - first), length + 1)
            x.stage(tile, _Range(first * tile.group_depth, length * tile.group_depth))
            for left in kb.stepping("left", 0, span, extent):
                runs = [self._run(stream, columns, stream * span + left) for stream in range(tile.streams)]
                for sums in self._sums(0, x.first_rows, runs):
                    self._first_rows(sums, _Range(first, length))
                for row_group in kb.serial("row_group", x.row_groups):
                    top = x.first_rows + row_group * _ROWS
                    for sums in self._sums(top, _ROWS, runs):
                        self._later_rows(sums, top, length * tile.group_depth // tile.k.lanes)


@dataclass(frozen=True)
class CpuGemv(Configured):
    problem: Problem
    rows: int  # the most that it takes
    tiles: tuple[tuple[Tile, ...], ...]  # for each weight of each part

    @property
    def pattern(self) -> str:
        return f"{self.rows}x{self.tiles[0][0].width} GEMV"

    def _share(self, kb: Builder, part: Part, products: Sequence[_Product], threads: Index) -> None:
        """Computes the thread's columns of a part, a block at a time."""
        unit, block = max(product.tile.width for product in products), ix.content(products[0].totals.shape[1])
        share = kb.let("share", kb.divide(-(-part.columns // unit) + threads - 1, threads)) * unit
        end = kb.let("end", kb.minimum((kb.block + 1) * share, part.columns))
        for left in kb.stepping("first_column", kb.block * share, end, block):
            columns = _Range(left, kb.let("columns", kb.minimum(block, end - left)))
            for product in products:
                product.multiply(columns)
            for row in kb.serial("own_row", self.problem.rows):
                kb.define("row", row)
                for lane in kb.vector(columns.length):
                    kb.define("column", left + lane)
                    totals = (product.totals[row, lane] for product in products)
                    store_element(kb, part.outputs, {Accumulator((), (), x.dtype, i): x for i, x in enumerate(totals)})

    def build(self, name: str) -> KernelCode:
        """There is a block for each thread that the kernel might get. Those that it does not get have no work."""
        kb, problem = Builder(self.target, True), self.problem
        blocks = max(1, min(_MOST_THREADS, problem.weight_rows * problem.depth // _THREAD_WEIGHTS))
        threads = kb.let("threads", kb.minimum(blocks, kb.apply(intrinsics.THREAD_COUNT, dtype=dt.int32)))
        depths = {tile: _chunk_depth(tile, self.rows) for tiles in self.tiles for tile in tiles}
        with kb.when(less(kb.block, threads)):
            x, tables = _Input(kb, problem, self.rows, max(depths.values())), Tables(kb.fresh)
            if problem.prologue_outputs:
                x.store_outputs(threads)
            kept_size = max(depth * tile.width for tile, depth in depths.items()) if self.rows > _ROWS else 1
            kept, block = kb.registers("kept", dt.float32, kept_size), min(_BLOCK_COLUMNS, _SUM_ELEMENTS // self.rows)
            totals = [kb.registers("totals", dt.float32, self.rows, block) for _ in max(self.tiles, key=len)]
            parts = [[_Product(x, tile, tables, kept, totals[i]) for i, tile in enumerate(one)] for one in self.tiles]
            for table, entries in tables.entries.items():
                for i, entry in enumerate(entries):
                    kb.store(table[i], entry)
            for part, products in zip(problem.parts, parts, strict=True):
                self._share(kb, part, products, threads)
        return code_generator(self.target).generate(kb.program(blocks), name)


def configurations(problem: Problem, target: Target) -> list[CpuGemv]:
    guards, lanes = problem.guards, code_generator(target).simd_lanes()
    rows = 1 << (guards.value(problem.rows) - 1).bit_length()
    guards.at_most(problem.rows, rows)
    guards.at_most(problem.rows, rows // 2, for_speed=True)
    tiles = [[tile_of(x, part.columns, problem.depth, lanes, guards) for x in part.weights] for part in problem.parts]
    return [CpuGemv(problem, target, rows, tuple(map(tuple, tiles)))]
