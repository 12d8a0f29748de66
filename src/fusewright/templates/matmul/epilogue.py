"""A GPU matmul's epilogue.

An accumulator is rounded in the MMA's own layout, where it can be, so that it takes half the registers. Each warp then
stages it through shared memory in chunks of 16 rows, and reads it back with a vector of columns for each thread.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import cost, replaced, toposort, with_replacements
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Constant, Map, Node, Scalar
from fusewright.ir.scalars import Accumulator, Read, Round
from fusewright.ir.target import LINE_BYTES
from fusewright.kernel import intrinsics
from fusewright.kernel.allreduce import warp_reduce
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, reads_in, varying
from fusewright.kernel.layout import SWIZZLE_128, Layout, SharedTile
from fusewright.kernel.logic import all_of, at_most, equal, less
from fusewright.kernel.mma import WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_WARPS
from fusewright.kernel.passes.vectorize import access_width
from fusewright.templates.epilogue import Load, held, issue_all, loads_in, store_vector
from fusewright.templates.matmul.column_reductions import Chunk, ColumnReductions, Exchange, is_moments
from fusewright.templates.matmul.config import LEAST_COLUMNS
from fusewright.templates.matmul.problem import Problem
from fusewright.templates.matmul.scheduler import Tile, TileScheduler
from fusewright.templates.scalars import (
    LONGEST,
    PARTIAL_LENGTHS,
    Output,
    in_vectors,
    is_uniform,
    outputs_for,
    scalars_of,
    values_of,
    with_host_addresses,
    with_scalars,
)

_WIDEST = 8
#: The instructions before the rounding are unrolled for each register, while the tensor cores wait.
_MOST_BEFORE_ROUNDING = 8


class Epilogue(NamedTuple):
    """`roundings` has a cast to 16 bits for each accumulator, or is empty. Its vectors are the layout's runs.

    The outputs start from the `staged` values, and their columns are cut into vectors of `width`.
    """

    roundings: list[Node]
    staged: tuple[DType, ...]
    outputs: list[Output]
    width: int

    @property
    def instructions(self) -> float:
        """A rough count for each element."""
        work = sum(1 if isinstance(node, Round) else cost(node) for node in toposort(values_of(self.outputs)))
        return work / 2 + 2 + 6 * len(self.outputs) / self.width

    @property
    def stored_bytes(self) -> int:
        return _bytes_for_each_element(output.dest for output in self.outputs if not output.partial)

    @property
    def loaded_bytes(self) -> int:
        return _bytes_for_each_element(reads_in(values_of(self.outputs)))


def _bytes_for_each_element(accesses: Iterable[Element]) -> int:
    return sum(x.dtype.itemsize for x in accesses if {"row", "vector"} <= ix.variables(x.at[0]))


def _rounding(own: Node, scalars: Sequence[Node], run: int, problem: Problem) -> Node | None:
    """The cast to 16 bits that every use of an accumulator goes through, if little comes before it."""
    casts = (node for node in toposort(scalars) if isinstance(node, Cast) and node.dtype in (dt.float16, dt.bfloat16))
    found = next((node for node in casts if own in toposort([node])), None)
    if found is None or own in toposort(scalars, [found]):
        return None
    before = [node for node in toposort(found.args) if node is not own]
    is_plain = all(isinstance(node, Read | Constant | Scalar | Map | Cast) for node in before)
    if not is_plain or sum(map(cost, before)) > _MOST_BEFORE_ROUNDING:
        return None
    reads = reads_in(in_vectors([found], "column", problem.columns, run, problem.guards))
    by_columns = [read for read in reads if not is_uniform(read)]
    has_runs = not by_columns or ix.content(problem.guards.resolve(problem.columns)) % run == 0
    is_simple = all(access_width(read, "lane", run) > 1 and not varying([read], "row") for read in by_columns)
    return found if has_runs and is_simple and not any(read.when for read in reads) else None


def epilogue_of(problem: Problem, run: int) -> Epilogue:
    """A thread's accumulator has runs of this many columns. The vectors are as wide as some store can take whole."""
    guards, columns, dtype = problem.guards, problem.columns, problem.accumulator_dtype
    stores = [output.dest for output in problem.outputs if not output.partial]
    narrowest = min((dest.dtype.itemsize for dest in stores), default=1)
    width = guards.assume_multiple(columns, min(_WIDEST, VECTOR_BYTES // narrowest))
    scalars = scalars_of(problem.outputs)
    found = [_rounding(Accumulator((), (), dtype, number), scalars, run, problem) for number in range(len(problem.b))]
    roundings = [node for node in found if node and all(found)]
    rounded: dict[Node, Node] = {node: Accumulator((), (), node.dtype, at) for at, node in enumerate(roundings)}
    later = with_replacements(scalars, rounded)
    while True:
        outputs = with_scalars(problem.outputs, in_vectors(later, "column", columns, width, guards))
        widths = [access_width(output.dest, "lane", width) for output in outputs if not output.partial]
        if width in widths or not widths:
            break
        width //= 2
    staged = tuple(node.dtype for node in roundings) or (dtype,) * len(found)
    return Epilogue(in_vectors(roundings, "column", columns, run, guards), staged, outputs, width)


def staging_buffer(kb: Builder, epilogue: Epilogue, warps: int, bytes_each: int) -> SharedTile:
    """Its shape is (warps, chunks, planes, rows, columns). The swizzle avoids bank conflicts both ways."""
    dtype, planes = epilogue.staged[0], len(epilogue.staged)
    if dtype.bits == 16:
        slots = bytes_each // (planes * WARP_ROWS * LEAST_COLUMNS * 2)
        return kb.shared("staging", dtype, warps, slots, planes, WARP_ROWS, LEAST_COLUMNS, swizzle=((3, 0x30),))
    row_bytes = bytes_each // WARP_ROWS
    swizzle = (*SWIZZLE_128, (4, 0x10)) if row_bytes > LINE_BYTES else ((2, 0x60), (3, 0x10))
    return kb.shared("staging", dtype, warps, 1, 1, WARP_ROWS, row_bytes // dtype.itemsize, swizzle=swizzle)


class Rounding:
    """Rounds a warp's accumulator into packed registers, with whatever comes before the rounding, such as a bias."""

    def __init__(self, scheduler: TileScheduler, epilogue: Epilogue, layout: Layout, spare_registers: int) -> None:
        self.kb, self.scheduler, self.layout, self.run = scheduler.kb, scheduler, layout, layout.run("column")
        self.values = with_host_addresses(self.kb, epilogue.roundings)
        self.runs = layout.count("column") // (self.run * len(epilogue.staged))
        loads = loads_in(self.values, self.run)
        by_row = [load for load in loads if not varying([load.read], "vector")]
        by_column = [load for load in loads if load not in by_row and not varying([load.read], "row")]
        counts = dict.fromkeys(by_row, layout.count("row")) | dict.fromkeys(by_column, self.runs)
        self.is_early = sum(load.words * count for load, count in counts.items()) <= spare_registers
        self.by_row, self.by_column = ({x: x.registers(self.kb, counts[x]) for x in own} for own in (by_row, by_column))

    def _rows(self, top: Index) -> Iterator[Index]:
        for i in self.kb.unroll("i", self.layout.count("row")):
            row = top + self.layout.position("row", self.kb.lane, i)
            self.kb.define("row", self.kb.minimum(row, self.scheduler.rows - 1))
            yield i

    def _runs(self, left: Index, loads: bool) -> Iterator[Index]:
        kb, layout, last = self.kb, self.layout, (self.scheduler.columns - 1) // self.run
        for number in kb.unroll("run", self.runs):
            column = layout.position("column", kb.lane, number * self.run)
            kb.define("vector", kb.minimum(left // self.run + column // self.run, last))
            if loads:
                issue_all(kb, self.by_column, number)
            yield number

    def prefetch(self, tile: Tile, top: Index, left: Index) -> None:
        """Starts the loads, so that they land while the last MMA runs."""
        with self.kb.scope():
            self.scheduler.define_batch(tile)
            for i in self._rows(top) if self.by_row else ():
                issue_all(self.kb, self.by_row, i)
            for _ in self._runs(left, True) if self.by_column and self.is_early else ():
                pass

    def apply(self, tile: Tile, top: Index, left: Index, accumulator: Buffer, rounded: Sequence[Buffer]) -> None:
        kb = self.kb
        with kb.scope():
            self.scheduler.define_batch(tile)
            for number in self._runs(left, not self.is_early):
                for i in self._rows(top):
                    known = held(self.by_row, i) | held(self.by_column, number)
                    for which, value in enumerate(self.values):
                        for lane in kb.vector(self.run):
                            register = self.layout.register(i, (which * self.runs + number) * self.run + lane)
                            known[Accumulator((), (), accumulator.dtype, which)] = accumulator[register]
                            kb.store(rounded[which][register], replaced([value], known)[value])


class Chunks:
    """A consumer warp's work on its last finished tile, a chunk at a time. Each prefetches the next one's inputs.

    A thread whose vector lies beyond the matrix works on the last row or vector, and stores nothing.
    """

    def __init__(
        self,
        scheduler: TileScheduler,
        epilogue: Epilogue,
        layout: Layout,
        results: Sequence[Buffer],
        staging: SharedTile,
        exchange: Exchange | None,
        warp: Index,
        spare_registers: int,
    ) -> None:
        """`results` has the registers that each accumulator is staged from."""
        kb = self.kb = scheduler.kb
        self.scheduler, self.layout, self.results, self.staging, self.warp = scheduler, layout, results, staging, warp
        outputs, self.width = outputs_for(kb, epilogue.outputs), epilogue.width
        self.outputs = [output for output in outputs if not is_moments(output)]
        self.blocks = -(-layout.extent("row") // WARPGROUP_ROWS)
        columns, room = layout.extent("column") // len(results), ix.content(staging.shape[4])
        in_one_pass = kb.target.warp_size * self.width
        self.columns = room if staging.dtype.bits == 16 else math.gcd(columns, room // len(results), in_one_pass)
        self.reductions = exchange and ColumnReductions(kb, outputs, exchange, warp, self.columns, self.width)
        self.across, self.lanes_in_row = columns // self.columns, self.columns // self.width
        self.passes = WARP_ROWS * self.lanes_in_row // kb.target.warp_size
        self.staged_at_once = min(ix.content(staging.shape[1]), self.blocks * self.across)
        self.loads = self._loads()
        self.once, self.each_pass = self._early_loads(spare_registers)
        self.number, self.count = kb.variable("chunk", 0), kb.variable("chunks", 0)
        self.tile = Tile(*(kb.variable(f"pending_{name}", 0) for name in Tile._fields))
        self.is_pending = less(self.number, self.count)

    def _loads(self) -> list[Load]:
        """A chunk reads little of each row, so its load of a full-size input also prefetches the next chunks' part."""
        written = {output.dest.source for output in self.outputs}

        def is_full_size(read: Element) -> bool:
            return bool(varying([read], "row")) and not read.when and read.source not in written

        loads = loads_in(values_of(self.outputs), self.width)
        return [load._replace(prefetches=load.lanes > 1 and is_full_size(load.read)) for load in loads]

    def _early_loads(self, spare_registers: int) -> tuple[dict[Load, Buffer], dict[Load, Buffer]]:
        """As many as there are registers for: those that all of a chunk's passes share, and the others."""
        counts = {load: self.passes if varying([load.read], "row") else 1 for load in self.loads}
        once, each_pass = dict[Load, Buffer](), dict[Load, Buffer]()
        for load in sorted(self.loads, key=lambda load: load.words * counts[load]):
            if (spare_registers := spare_registers - load.words * counts[load]) >= 0:
                chosen = each_pass if varying([load.read], "row") else once
                chosen[load] = load.registers(self.kb, counts[load])
        return once, each_pass

    def _staged(self, chunk: Index, which: int, row: Index, column: Index) -> Element:
        _, slots, planes, _, _ = self.staging.shape
        plane, column = (which, column) if planes != 1 else (0, which * self.columns + column)
        return self.staging.as_dtype(self.results[which].dtype)[self.warp, chunk % slots, plane, row, column]

    def _stage(self, chunk: int) -> None:
        kb, layout, run = self.kb, self.layout, self.layout.run("column")
        rows = layout.count("row") // self.blocks
        per_chunk = layout.count("column") // (len(self.results) * self.across)
        for which, results in enumerate(self.results):
            for number, i in kb.unroll_nest(run=per_chunk // run, i=rows):
                row, column = layout.position("row", kb.lane, i), layout.position("column", kb.lane, number * run)
                for lane in kb.vector(run):
                    j = (which * self.across + chunk % self.across) * per_chunk + number * run + lane
                    register = layout.register(chunk // self.across * rows + i, j)
                    kb.store(self._staged(chunk, which, row, column + lane), results[register])

    def _stage_current(self, chunks: range) -> None:
        """Registers cannot be indexed at run time, so each chunk has its own stores."""
        if len(chunks) > 1:
            middle = len(chunks) // 2
            for is_early in self.kb.either(less(self.number, chunks[middle])):
                self._stage_current(chunks[:middle] if is_early else chunks[middle:])
        elif chunks:
            self._stage(chunks[0])

    def _define_vector(self, left: Index) -> Node:
        """Gives whether the thread's vector exists."""
        kb, last = self.kb, (self.scheduler.columns - 1) // self.width
        reached = kb.let("reached", left // self.width + kb.lane % self.lanes_in_row)
        kb.define("vector", kb.minimum(reached, last))
        return at_most(reached, last)

    def _define_row(self, top: Index, number: Index) -> Index:
        """Gives the thread's row within the chunk, in one of its passes."""
        line = (number * self.kb.target.warp_size + self.kb.lane) // self.lanes_in_row
        self.kb.define("row", self.kb.minimum(top + line, self.scheduler.rows - 1))
        return line

    def _define_column(self, left: Index, column: Index) -> Node:
        kb = self.kb
        own = kb.let("own_column", kb.minimum(left + column, self.scheduler.columns - 1), bound=LONGEST)
        kb.define("vector", own // self.width)
        kb.define("lane", own % self.width)
        return less(left + column, self.scheduler.columns)

    def _element(self, top: Index, value: Node, column: Index, row: Index) -> Node:
        self.kb.define("row", top + row)
        staged = (self._staged(self.number, which, row, column) for which in range(len(self.results)))
        return replaced([value], {Accumulator((), (), x.dtype, which): x for which, x in enumerate(staged)})[value]

    def prefetch(self, tile: Tile, top: Index, left: Index) -> None:
        """Starts the loads for a tile's first chunk."""
        kb = self.kb
        with kb.when(all_of(bool(self.once or self.each_pass))):
            self.scheduler.define_batch(tile)
            self._define_vector(left)
            issue_all(kb, self.once)
            for number in kb.unroll("pass", self.passes) if self.each_pass else ():
                self._define_row(top, number)
                issue_all(kb, self.each_pass, number)

    def begin(self, tile: Tile, top: Index, left: Index) -> None:
        """Takes over a finished tile, of which the warp has the rows from `top` and the columns from `left`."""
        kb = self.kb
        for chunk in range(self.staged_at_once):
            self._stage(chunk)
        kb.assign_all(self.tile, tile._replace(row=top, column=left))
        top -= self.warp % WARPGROUP_WARPS * WARP_ROWS if self.reductions else 0  # then all four warps take part
        blocks = kb.let("blocks", kb.minimum(self.blocks, (tile.row_end - top + WARPGROUP_ROWS - 1) // WARPGROUP_ROWS))
        kb.assign(self.number, 0)
        kb.assign(self.count, kb.select(less(top, tile.row_end), blocks * self.across, 0))

    def _origin(self, chunk: Index) -> tuple[Index, Index]:
        top = self.kb.let("chunk_top", self.tile.row + chunk // self.across * WARPGROUP_ROWS)
        return top, self.kb.let("chunk_left", self.tile.column + chunk % self.across * self.columns)

    def finish_one(self) -> None:
        kb = self.kb
        with kb.when(at_most(self.staged_at_once, self.number)):
            self._stage_current(range(self.staged_at_once, self.blocks * self.across))
        kb.call(intrinsics.WARP_BARRIER)
        self.scheduler.define_batch(self.tile)
        (top, left), (next_top, next_left) = self._origin(self.number), self._origin(self.number + 1)
        has_next, has_vector = less(self.number + 1, self.count), self._define_vector(left)
        known = held({load: self._copy(registers) for load, registers in self.once.items()})
        with kb.when(all_of(has_next, bool(self.once))):
            self._define_vector(next_left)
            issue_all(kb, self.once)
        down_rows = self.reductions.begin_chunk() if self.reductions else {}
        for number in kb.serial("pass", self.passes, self.passes if self.each_pass or self.passes <= 8 else 4):
            known |= held(self.each_pass, number)
            self._finish_pass(top, number, has_vector, known, down_rows)
            with kb.when(all_of(has_next, bool(self.each_pass))):
                self._define_vector(next_left)
                self._define_row(next_top, number)
                issue_all(kb, self.each_pass, number)
        if self.reductions:
            rows = kb.let("rows_left", self.tile.row_end - top)
            chunk = Chunk(top, functools.partial(self._define_column, left), functools.partial(self._element, top))
            self.reductions.finish_chunk(rows, self.number % self.across, self.across, chunk)
        kb.call(intrinsics.WARP_BARRIER)
        kb.assign(self.number, self.number + 1)

    def _copy(self, registers: Buffer) -> Buffer:
        kb = self.kb
        copy = kb.registers("current", registers.dtype, ix.content(registers.size), kind=type(registers))
        kb.copy(kb.words(copy), kb.words(registers))
        return copy

    def _running(self, output: Output) -> Element:
        assert output.partial
        self.kb.fill(registers := self.kb.registers("partial", output.value.dtype, 1), output.partial.identity)
        return registers[0]

    def _store_along_row(self, output: Output, total: Element, live: Node) -> None:
        """Combines the totals of the neighbours that share a partial result."""
        assert output.partial
        kb, lanes = self.kb, PARTIAL_LENGTHS["column"] // self.width
        kb.emit(*warp_reduce(output.partial.combine, total, range(lanes.bit_length() - 1)))
        with kb.when(all_of(live, equal(kb.lane % lanes, 0))):
            kb.define("lane", 0)
            kb.store(output.dest, total)

    def _finish_pass(
        self, top: Index, number: Index, has_vector: Node, known: dict[Node, Node], down_rows: dict[Output, Element]
    ) -> None:
        kb, width = self.kb, self.width
        line = self._define_row(top, number)
        live = kb.value("live", all_of(has_vector, less(top + line, self.tile.row_end)))
        for which, results in enumerate(self.results):
            vector = kb.fragment("accumulated", results.dtype, width)
            for lane in kb.vector(width):
                column = kb.lane % self.lanes_in_row * width + lane
                kb.store(vector[lane], self._staged(self.number, which, line, column))
                known = known | {Accumulator((), (), results.dtype, which): vector[lane]}
        along_row = {x: self._running(x) for x in self.outputs if x.partial and x not in down_rows}
        running = {output.dest: total for output, total in (down_rows | along_row).items()}
        known = known | {load.read: load.issue(kb, load.registers(kb)) for load in self.loads if load.read not in known}
        store_vector(kb, self.outputs, width, known, live, running)
        for output, total in along_row.items():
            self._store_along_row(output, total, live)
