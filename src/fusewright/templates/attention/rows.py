"""A GPU thread's rows of a tile: their online softmax, and their results."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Shuffle
from fusewright.kernel import intrinsics
from fusewright.kernel.allreduce import warp_reduce
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, varying
from fusewright.kernel.layout import Layout
from fusewright.kernel.logic import TRUE, all_of, any_of, equal, less, negated, where
from fusewright.ops import casts
from fusewright.ops.pointwise import PRIMITIVES, mapped
from fusewright.templates.attention.scheduler import Tile, TileScheduler
from fusewright.templates.attention.scores import MINUS_INFINITY, ZERO, exp2, finite_max, scaled_exp2
from fusewright.templates.epilogue import store_vector
from fusewright.templates.scalars import Output, in_vectors, outputs_for, scalars_of, with_scalars

#: Above this, the rounding of a row's scaled maximum would show in its weights.
_LARGEST_SHIFT = 1024


class RowState:
    """Each row's maximum, the thread's share of its sum, and the thread's share of its other reductions."""

    def __init__(self, kb: Builder, name: str, layout: Layout, reductions: int) -> None:
        self.kb, self.layout, self.rows = kb, layout, layout.count("row")
        self.registers = kb.registers(name, dt.float32, self.rows, 2 + reductions)
        self.reset()

    def row_max(self, i: Index) -> Element:
        return self.registers[i, 0]

    def row_sum(self, i: Index) -> Element:
        return self.registers[i, 1]

    def reductions(self, i: Index) -> list[Element]:
        return [self.registers[i, which] for which in range(2, ix.content(self.registers.shape[1]))]

    def reset(self) -> None:
        self.kb.fill(self.registers, 0)
        for i in self.kb.unroll("i", self.rows):
            self.kb.store(self.row_max(i), MINUS_INFINITY)

    def across_lanes(self, combiner: str, total: Element) -> None:
        self.kb.emit(*warp_reduce(PRIMITIVES[combiner], total, self.layout.lane_bits("column")))

    def _scores(self, scores: Buffer) -> Iterator[tuple[Index, Element]]:
        """Each of the thread's scores in the order of their registers, with its row."""
        run = self.layout.run("column")
        for number, i, in_run in self.kb.unroll_nest(run=self.layout.count("column") // run, i=self.rows, in_run=run):
            yield i, scores[self.layout.register(i, number * run + in_run)]

    def online_softmax(self, scores: Buffer, scale: Node, rescales: Buffer, subtracts_first: bool) -> None:
        """Turns a step's logits into weights, and leaves the factor for each row's older sums in `rescales`."""
        kb, run = self.kb, self.layout.run("column")
        maxima = kb.registers("maxima", dt.float32, self.rows, run)  # several to a row, so that each waits less
        for i, in_run in kb.unroll_nest(i=self.rows, in_run=run):
            first = scores[self.layout.register(i, in_run)]
            kb.store(maxima[i, in_run], where(equal(in_run, 0), mapped("maximum", self.row_max(i), first), first))
        for number, i, in_run in kb.unroll_nest(run=self.layout.count("column") // run - 1, i=self.rows, in_run=run):
            kb.update(maxima[i, in_run], "maximum", scores[self.layout.register(i, (number + 1) * run + in_run)])
        bases, shifts = (kb.registers(name, dt.float32, self.rows) for name in ("bases", "shifts"))
        for i in kb.unroll("i", self.rows):
            new_max, base = maxima[i, 0], bases[i]
            own: list[Node] = [maxima[i, in_run] for in_run in range(run)]
            kb.store(new_max, functools.reduce(functools.partial(mapped, "maximum"), own))
            self.across_lanes("maximum", new_max)
            kb.store(base, finite_max(new_max))
            kb.store(shifts[i], mapped("multiply", base, mapped("negative", scale)))
            kb.store(rescales[i], scaled_exp2(self.row_max(i), base, scale))
            kb.store(self.row_max(i), new_max)
            kb.update(self.row_sum(i), "multiply", rescales[i])
        # One fma scales a logit and subtracts the maximum, unless the scaled maximum's own rounding would show.
        size = functools.reduce(functools.partial(mapped, "add"), (mapped("abs", shifts[i]) for i in range(self.rows)))
        is_large = mapped("less", constant(_LARGEST_SHIFT, dt.float32), size)
        with kb.when(any_of(subtracts_first, kb.apply(intrinsics.UNLIKELY, is_large))):
            for i, score in self._scores(scores):
                kb.update(score, "subtract", bases[i])
            kb.fill(shifts, 0)
            kb.call(intrinsics.FENCE_REGISTERS, scores)  # so that this stays a branch
        for i, score in self._scores(scores):
            kb.store(score, exp2(mapped("fma", score, scale, shifts[i])))
            kb.update(self.row_sum(i), "add", score)


class ResultWriter:
    """Finishes a thread's rows, and runs the epilogue on each matmul's accumulator."""

    def __init__(self, scheduler: TileScheduler, layouts: Mapping[int, Layout]) -> None:
        """`layouts` has the layout of each matmul's accumulator, by its slot. A shared dQ has K's slot, 0."""
        problem = scheduler.problem
        self.results = problem.weighted | ({} if problem.shared is None else {0: problem.shared})
        self.kb, self.scheduler, self.problem, self.layouts = scheduler.kb, scheduler, problem, layouts
        self.widths, self.outputs = {slot: self._width(slot) for slot in layouts}, {}
        for slot, which in self.results.items():
            outputs, size = problem.outputs[which], problem.head_size(slot)
            cut = in_vectors(scalars_of(outputs), "column", size, self.widths[slot], problem.guards)
            self.outputs[slot] = outputs_for(self.kb, with_scalars(outputs, cut))

    def _width(self, slot: int) -> int:
        """The lanes of a row trade 16-bit runs until each has one wide vector. Wider elements are stored run by run."""
        layout, size = self.layouts[slot], self.problem.head_size(slot)
        run, is_narrow = layout.run("column"), self.problem.spec.results[self.results[slot]].dtype.bits == 16
        traded = run << len(layout.lane_bits("column"))
        return traded if is_narrow and run % 2 == 0 and size % traded == 0 else run if size % run == 0 else 1

    def write(self, tile: Tile, first_row: Index, state: RowState, accumulators: Mapping[int, Buffer]) -> None:
        """`first_row` is the thread's. The state's sums are used up."""
        kb, maths, layout = self.kb, self.scheduler.maths, state.layout
        for i in kb.unroll("i", state.rows):
            if self.problem.spec.logit:
                state.across_lanes("add", state.row_sum(i))
            for which, total in zip(self.problem.reductions, state.reductions(i), strict=True):
                state.across_lanes(maths.combiner(which), total)
            place = self.scheduler.coordinates(tile, first_row + layout.offset("row", i))
            self.scheduler.define_result_row(tile, place)
            kept, has_room = kb.evaluate("row_test", [less(place.stationary, x) for x in (tile.length, tile.room)])
            stores = all_of(has_room, equal(layout.origin("column", kb.lane), 0))
            scales = maths.finish_row(place, kept, stores, state.row_max(i), state.row_sum(i), state.reductions(i))
            for slot, accumulator in accumulators.items():
                self.write_row(slot, accumulator, i, scales[slot], kept, has_room)

    def _as_whole_rows(self, outputs: list[Output], has_room: Node) -> tuple[list[Output], Node]:
        """A scatter of rows finds its row and its mask once. It then needs no predicate, and can store vectors."""
        kb, (output, *others) = self.kb, outputs
        roots = [output.predicate, *(bind.args[0] for bind in output.dest.args)]
        if others or output.predicate is TRUE or varying(roots, "vector") or varying(roots, "lane"):
            return outputs, has_room
        held = [kb.registers("scattered", root.dtype, 1)[0] for root in roots]
        for register in held:
            kb.store(register, 0)
        with kb.when(has_room):
            for register, value in zip(held, kb.evaluate("scattered_row", roots), strict=True):
                kb.store(register, value)
        binds = [bind.with_args([row]) for bind, row in zip(output.dest.args, held[1:], strict=True)]
        return [Output(output.dest.with_args(binds), output.value)], held[0]

    def write_row(
        self, slot: int, accumulator: Buffer, i: Index, scale: Node, kept: Node, has_room: Node, first_column: Index = 0
    ) -> None:
        kb, layout, width, size = self.kb, self.layouts[slot], self.widths[slot], self.problem.head_size(slot)
        result, run = self.scheduler.maths.accumulator(self.results[slot]), layout.run("column")
        runs, origin = layout.count("column") // run, layout.origin("column", kb.lane)

        outputs = self.outputs[slot]
        if any(self.problem.spec.starts):
            outputs, has_room = self._as_whole_rows(outputs, has_room)

        def scaled(j: Index) -> Node:
            return mapped("multiply", accumulator[layout.register(i, j)], scale)

        def store(column: Index, value: Node) -> None:
            with kb.when(all_of(has_room, less(first_column + column, size))):
                kb.define("vector", first_column // width + column // width)
                store_vector(kb, outputs, width, {result: value})

        if width <= run:
            for number in kb.unroll("vector_number", runs * run // width):
                value = where(kept, scaled(number * width + ix.variable("lane", width)), ZERO)
                store(origin + layout.offset("column", number * width), casts.cast(value, result.dtype))
            return
        lanes = width // run
        for group in kb.unroll("group", -(-runs // lanes)):
            vector = kb.fragment("row_results", result.dtype, width)
            for number in kb.unroll("run", lanes):
                with kb.when(less(group * lanes + number, runs)):
                    for lane in kb.vector(run):
                        value = casts.cast(scaled((group * lanes + number) * run + lane), result.dtype)
                        kb.store(vector[number * run + lane], value)
            trade_runs(kb, kb.words(vector), layout.lane_bits("column"))
            with kb.when(negated(kept)):
                kb.fill(kb.words(vector), 0)
            store((group * lanes + origin // run) * width, vector[ix.variable("lane", width)])


def trade_runs(kb: Builder, words: Buffer, bits: range) -> None:
    """Transposes a square of runs among a row's lanes: run r of lane l becomes run l of lane r."""
    each = ix.content(words.size) >> len(bits)
    for level, bit in enumerate(bits):
        is_upper = less(0, kb.lane // (1 << bit) % 2)
        for number in kb.unroll("pair", ix.content(words.size) // 2):
            outer, inner = ix.divide(number, each << level)
            low, high = (words[(2 * outer + half) * (each << level) + inner] for half in (0, 1))
            other = kb.value("traded", Shuffle((where(is_upper, low, high),), (), dt.uint32, bit))
            kb.store(low, where(is_upper, other, low))
            kb.store(high, where(is_upper, high, other))
