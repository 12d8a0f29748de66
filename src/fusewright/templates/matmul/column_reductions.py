"""Reductions down the rows of a GPU matmul's epilogue, such as a bias's gradient or a batch norm's statistics.

A thread combines its own rows of a chunk. A transposing butterfly then leaves each lane with whole columns of the
warp's 16 rows, and the warpgroup joins its four results through shared memory. So 64 rows give one partial result.

A variance takes two passes, for which shuffles are too slow. A lane reads a whole column of the staged chunk instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Map, Node, Pack, Primitive
from fusewright.ir.scalars import Shuffle
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element
from fusewright.kernel.layout import SharedTile
from fusewright.kernel.logic import any_of, at_most, equal, less, where
from fusewright.kernel.mma import WARP_ROWS, WARPGROUP_WARPS
from fusewright.kernel.pipeline import Cursor, Pipeline
from fusewright.ops import casts
from fusewright.ops.online import MOMENTS
from fusewright.ops.pointwise import PRIMITIVES, mapped
from fusewright.templates.matmul.config import JOINED_COLUMNS
from fusewright.templates.scalars import Output

#: A lane sums a column in this many independent chains.
_CHAINS = 4


def down_rows(outputs: Sequence[Output]) -> list[Output]:
    return [output for output in outputs if output.partial and output.partial.along == "row"]


def is_moments(output: Output) -> bool:
    return bool(output.partial and output.partial.combine is MOMENTS)


def exchanged_bytes(outputs: Sequence[Output]) -> int:
    """The shared memory that each warp needs for a column of a chunk."""
    return sum(output.value.dtype.itemsize for output in down_rows(outputs))


def held_registers(outputs: Sequence[Output], width: int) -> int:
    """How many registers the threads' totals take during a chunk."""
    return sum(width * x.value.dtype.itemsize // 4 for x in down_rows(outputs) if not is_moments(x))


class Chunk(NamedTuple):
    """What the reductions need of the staged chunk. Rows count from its first, which is `top`, and so do columns."""

    top: Index
    define_column: Callable[[Index], Node]  # defines a column's variables, and gives whether it exists
    element: Callable[[Node, Index, Index], Node]  # computes a scalar of the epilogue in that column, and a row


class Exchange(NamedTuple):
    """Each reduction has a slot for each warp and column. The pipeline has one stage for each warpgroup."""

    slots: list[SharedTile]
    pipeline: Pipeline

    @classmethod
    def of(cls, kb: Builder, outputs: Sequence[Output], consumers: int, columns: int) -> Exchange | None:
        """A consumer has this many columns."""
        shape, threads = (
            (consumers, WARPGROUP_WARPS, min(columns, JOINED_COLUMNS)),
            WARPGROUP_WARPS * kb.target.warp_size,
        )
        slots = [kb.shared("column_totals", output.value.dtype, *shape) for output in down_rows(outputs)]
        return cls(slots, Pipeline(kb, "totals", consumers, threads, threads)) if slots else None


class ColumnReductions:
    """A warp's part in them. A chunk has `columns`, of which a thread holds `width` in each of its passes."""

    def __init__(
        self, kb: Builder, outputs: Sequence[Output], exchange: Exchange, warp: Index, columns: int, width: int
    ) -> None:
        """`warp` counts the warps of all consumers."""
        self.kb, self.outputs, self.exchange, self.columns, self.width = (
            kb,
            down_rows(outputs),
            exchange,
            columns,
            width,
        )
        self.consumer, self.warp = ix.divide(warp, WARPGROUP_WARPS)
        self.lanes_in_row = columns // width
        self.rows_at_once = kb.target.warp_size // self.lanes_in_row
        self.passes = WARP_ROWS // self.rows_at_once
        self.cursor = Cursor(kb, 1, self.consumer, kb.variable("totals_phase", 0))
        self._held: dict[Output, Buffer] = {}

    def begin_chunk(self) -> dict[Output, Element]:
        """Gives the register in which a thread combines each reduction's values, unless those are moments."""
        for output in self.outputs:
            if output.partial and not is_moments(output):
                self._held[output] = self.kb.registers("totals", output.value.dtype, self.width)
                self.kb.fill(self._held[output], output.partial.identity)
        return {output: totals[ix.variable("lane", self.width)] for output, totals in self._held.items()}

    def _butterfly(self, combine: Primitive, totals: Buffer) -> Buffer:
        """Combines the lanes that have the same columns. At each level, a lane hands half of its columns over."""
        kb, count, first_bit = self.kb, self.width, self.lanes_in_row.bit_length() - 1
        for level in range(self.rows_at_once.bit_length() - 1):
            is_upper, half = less(0, kb.lane // (self.lanes_in_row << level) % 2), count // 2
            joined = kb.registers("totals", totals.dtype, count := max(1, half))
            for i in kb.unroll("i", count):
                low, high = totals[i], totals[i + half]
                other = Shuffle((where(is_upper, low, high),), (), totals.dtype, first_bit + level)
                kb.store(joined[i], Map((where(is_upper, high, low), other), (), totals.dtype, combine))
            totals = joined
        return totals

    @property
    def _shares(self) -> list[int]:
        """How many of its vector's columns a lane keeps at each level that halves them."""
        halved = (self.width >> level for level in range(1, self.rows_at_once.bit_length()))
        return [share for share in halved if share]

    def _first_column(self) -> Index:
        """The first of the adjacent columns that the butterfly leaves to this lane."""
        row, vector = ix.divide(self.kb.lane, self.lanes_in_row)
        return vector * self.width + sum(row // (1 << level) % 2 * share for level, share in enumerate(self._shares))

    def _moments(self, x: Callable[[Index], Node], rows: Index, dest: Element) -> None:
        """Stores the count, the sum, and the sum of squared deviations of a column, in two passes.

        `rows` is not clamped, since a compiler miscompiles the comparison of a clamped value with its upper limit.
        """
        kb, dtype = self.kb, next(field for field, triple in dt.TRIPLES.items() if triple is dest.dtype)
        totals = kb.registers("moments", dtype, 2, _CHAINS)
        for is_full in kb.either(at_most(WARP_ROWS, rows)):
            values = kb.registers("column", dtype, WARP_ROWS)
            count = kb.value("count", constant(WARP_ROWS, dtype) if is_full else casts.cast(kb.maximum(0, rows), dtype))
            kb.fill(totals, -0.0)
            for row in kb.unroll("line", WARP_ROWS) if is_full else kb.stepping("line", 0, rows, 1):
                value = kb.value("value", x(row))
                kb.update(totals[0, row % _CHAINS if is_full else 0], "add", value)
                if is_full:
                    kb.store(values[row], value)
            total = kb.value("total", _tree(PRIMITIVES["add"], [totals[0, i] for i in range(_CHAINS)]))
            mean = kb.value("mean", mapped("divide", total, count))
            for row in kb.unroll("line", WARP_ROWS) if is_full else kb.stepping("line", 0, rows, 1):
                deviation = mapped("subtract", values[row] if is_full else x(row), mean)
                squares = totals[1, row % _CHAINS if is_full else 0]
                kb.store(squares, mapped("fma", deviation, deviation, squares))
            spread = _tree(PRIMITIVES["add"], [totals[1, i] for i in range(_CHAINS)])
            kb.store(dest, Pack((count, total, spread), (), dest.dtype))

    def finish_chunk(self, rows: Index, number: Index, across: int, chunk: Chunk) -> None:
        """The chunk has this number among the `across` that lie side by side. The matrix has `rows` from its top on."""
        kb, pipeline, lanes = self.kb, self.exchange.pipeline, self.kb.target.warp_size
        results = {x: self._butterfly(x.partial.combine, totals) for x, totals in self._held.items() if x.partial}
        together = ix.content(self.exchange.slots[0].shape[-1]) // self.columns
        place = kb.let("chunk_in_join", number % together, bound=together)
        with kb.when(equal(place, 0)):
            pipeline.acquire(self.cursor)
        for output, slots in zip(self.outputs, self.exchange.slots, strict=True):
            first = slots.address((self.consumer, self.warp, place * self.columns))
            if output in results:
                with kb.when(less(kb.lane, self.lanes_in_row << len(self._shares))):  # any further lanes hold the same
                    for i in kb.unroll("i", self.width >> len(self._shares)):
                        kb.store(slots[first + self._first_column() + i], results[output][i])
                continue
            for i in kb.unroll("i", -(-self.columns // lanes)):
                column = i * lanes + kb.lane
                with kb.when(less(column, self.columns)):
                    chunk.define_column(column)
                    self._moments(
                        functools.partial(chunk.element, output.value.args[1], column), rows, slots[first + column]
                    )
        with kb.when(any_of(equal(place, together - 1), equal(number, across - 1))):
            kb.call(intrinsics.MBARRIER_ARRIVE, pipeline.full(self.consumer))
            pipeline.wait(self.cursor)
            column = self.warp * lanes + kb.lane
            is_staged = less(column, (place + 1) * self.columns)
            with kb.when(is_staged), kb.when(chunk.define_column(column - place * self.columns)):
                kb.define("row", chunk.top)
                self._join(column)
            pipeline.release(self.consumer, by_each_thread=True, after_reading_tma=False)
            kb.assign(self.cursor.phase, 1 - self.cursor.phase)

    def _join(self, column: Index) -> None:
        for output, slots in zip(self.outputs, self.exchange.slots, strict=True):
            assert output.partial
            parts = [slots[self.consumer, warp, column] for warp in range(WARPGROUP_WARPS)]
            self.kb.store(output.dest, _tree(output.partial.combine, parts))


def _tree(combine: Primitive, parts: Sequence[Node]) -> Node:
    """Combines a power of two of values, in pairs."""
    while len(parts) > 1:
        parts = [Map(pair, (), pair[0].dtype, combine) for pair in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
