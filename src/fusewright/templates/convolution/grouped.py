"""A convolution with narrow groups, or its data gradient. M is the pixels, N the filters, and K the taps and terms."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.direct_conv import FilterAxis
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant, toposort, with_replacements
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Node
from fusewright.ir.scalars import Accumulator
from fusewright.kernel import intrinsics
from fusewright.kernel.ir import Element, scalars_at
from fusewright.kernel.logic import TRUE, all_of, any_of, holds, less
from fusewright.kernel.mma import WARP_ROWS, multiply_tiles
from fusewright.kernel.passes.vectorize import access_width
from fusewright.ops import casts
from fusewright.ops.pointwise import mapped
from fusewright.templates.convolution.grouped_config import pitch
from fusewright.templates.convolution.halo import HaloKernel, Origin, Tiled, gathered, without_gaps
from fusewright.templates.convolution.images import Image, Place, opaque, placed, within
from fusewright.templates.convolution.problem import TOTAL, Problem
from fusewright.templates.convolution.statistics import Share
from fusewright.templates.convolution.strips import Phase, nth
from fusewright.templates.scalars import LONGEST, scalars_of, with_host_addresses, with_scalars

#: A K of up to the first number of MMAs is one unrolled loop. So is each row of taps, up to the second.
_FEW_STEPS, _MOST_UNROLLED_STEPS = 9, 20
#: The address in shared memory where a line along M or N starts.
_Line: TypeAlias = Callable[[Index], Index]


def staged_dtype(problem: Problem) -> DType:
    """The narrow float that an epilogue first rounds the accumulator to, if it does nothing else with it."""
    roots = scalars_of(problem.outputs)
    users = [node for node in toposort(roots) if TOTAL in node.args]
    is_rounded = TOTAL not in roots and len(users) == 1 and isinstance(users[0], Cast)
    return users[0].dtype if is_rounded and users[0].dtype in (dt.bfloat16, dt.float16) else dt.float32


class GroupedConvolution(HaloKernel):
    """Results pass through shared memory, so that the epilogue works on whole vectors."""

    def _staged_weights(self) -> Buffer:
        kb, spec, filters = self.kb, self.spec, self.tile.groups * self.spec.filters
        depth = spec.rows.taps * spec.columns.taps * spec.terms
        self.weight_pitch, vectors = pitch(depth, self.dtype.itemsize), depth // self.width
        staged = self.tile_with_zeros("filters", filters * self.weight_pitch)
        weight = Image(kb, self.problem.other, "term", spec.terms, self.width, self.guards)
        is_copied = weight.is_plain and access_width(weight.reads[0], "lane", self.width) == self.width
        for counter in kb.stepping("counter", kb.thread, filters * vectors, kb.threads):
            line, number = ix.divide(kb.let("number", counter, bound=filters * vectors), vectors)
            tap, vector = ix.divide(number, spec.terms // self.width)
            channel, first = (
                self.first_group * spec.filters + line,
                line * self.weight_pitch + (number + 1) * self.width,
            )
            at = {"channel": channel, "vector": vector, "tap_row": tap // spec.columns.taps}
            place = Place({**at, "tap_column": tap % spec.columns.taps}, (channel - self.group_count * spec.filters,))
            if is_copied:
                self.copy_async(staged[first], weight.reads[0], place)
                continue
            for lane in kb.vector(self.width):
                kb.store(staged[first + lane], weight.value(0, place))
        return staged

    def _along_k(self, depth: int, base: Index, offset: Callable[[Index], Index], k: Index) -> Index:
        """`base + offset(k)`, or zeros from `depth` on. Once K's loop is unrolled, only `base` and the lane vary."""
        step, inside = ix.divide(k, self.atom.k)
        count = self.atom.k // self.width
        offsets = [offset(step * self.atom.k + i * self.width) for i in range(count)]
        vector, lane = ix.divide(inside, self.width)
        address = base + offsets[0]
        for i in range(1, count):
            address += (vector + count - i) // count * (offsets[i] - offsets[i - 1])
        if depth % self.atom.k:
            address = self.kb.let("address", self.kb.select(less(k, depth), address, 0))
        return address + lane

    def _multiply_rows(self, accumulator: Buffer, x: _Line, weight: _Line, rows: Phase, columns: Phase) -> None:
        """Multiplies some rows of a phase's taps."""
        spec, atom = self.spec, self.atom
        depth = len(rows.taps) * len(columns.taps) * spec.terms

        def in_filter(k: Index) -> Index:
            tap, term = ix.divide(k, spec.terms)
            i, j = ix.divide(tap, len(columns.taps))
            return (nth(rows.taps, i) * spec.columns.taps + nth(columns.taps, j)) * spec.terms + term

        in_window = functools.partial(self.tap_offset, rows, columns)
        a = gathered(self.x_tile, lambda mn, k: self._along_k(depth, x(mn), in_window, k))
        b = gathered(self.weights, lambda mn, k: self._along_k(depth, weight(mn), in_filter, k))
        steps = math.ceil(depth / atom.k)
        unrolled = steps if steps <= _MOST_UNROLLED_STEPS and atom.kind == "sync" else 2
        a = a._replace(position=without_gaps)
        multiply_tiles(self.kb, atom, accumulator, a, b, steps * atom.k, unrolled_by=unrolled)

    def _multiply_phase(self, rows: Phase, columns: Phase, first: Index, group: Index, stage: Index) -> Buffer:
        """A long K is a loop over the rows of taps, since the compiler would load too far ahead, and spill."""
        kb, spec, accumulator = self.kb, self.spec, self.new_accumulator()
        is_short = len(rows.taps) * len(columns.taps) * spec.terms <= _FEW_STEPS * self.atom.k

        def x(row: Index, mn: Index) -> Index:
            pixel = kb.let("pixel", kb.minimum(first + mn, self.tile.pixels - 1), bound=self.tile.pixels)
            down = self.halo.of_slots(nth(rows.slots, row), 0) - self.halo.of_slots(rows.slots.start, 0)
            return opaque(kb, self.window_address(pixel, group, stage)) + down

        def weight(row: Index, mn: Index) -> Index:
            line, down = group * spec.filters + mn % spec.filters, row * rows.taps.step * spec.columns.taps * spec.terms
            return opaque(kb, self.width + line * self.weight_pitch) + down

        at_once = rows if is_short else Phase(rows.taps[:1], rows.slots[:1])
        for row in kb.serial("tap_line", 1 if is_short else len(rows.taps)):
            self._multiply_rows(
                accumulator, functools.partial(x, row), functools.partial(weight, row), at_once, columns
            )
        return accumulator

    def _multiply(self, staged: Buffer, stage: Index) -> None:
        """The warps take pieces of the tile's pixels in turn, and leave their results in shared memory."""
        kb, tile, spec = self.kb, self.tile, self.spec
        jobs = tile.groups * math.ceil(tile.pixels / (tile.atoms * WARP_ROWS))
        for counter in kb.stepping("counter", kb.warp, jobs, kb.threads // kb.target.warp_size):
            piece, group = ix.divide(kb.let("job", counter, bound=jobs), tile.groups)
            first = piece * tile.atoms * WARP_ROWS
            for phase, (rows, columns) in enumerate(itertools.product(self.down.phases, self.along.phases)):
                accumulator = self._multiply_phase(rows, columns, first, group, stage)
                for row, column, total in self.each_result(accumulator):
                    with kb.when(less(first + row, tile.pixels)):
                        for lane in kb.vector(self.atom.accumulator.run("column")):
                            dest = staged[phase, first + row, group * spec.filters + column + lane]
                            kb.store(dest, casts.cast(total(lane), staged.dtype))

    def _recompute_nans(self, results: Buffer, staged: Callable[[Index], Element], place: Place) -> None:
        """Sums each NaN again within its own group, since another's infinity times a zero may have made it."""
        kb, spec = self.kb, self.spec
        terms, filters = spec.terms // spec.packed, spec.filters // spec.packed

        def is_nan(x: Node) -> Node:
            return mapped("not_equal", *[casts.cast(x, dt.float32)] * 2)

        x, weight = with_host_addresses(kb, [self.problem.x, self.problem.other])
        has_nan = any_of(*(is_nan(results[lane]) for lane in range(self.width)))
        with kb.when(all_of(has_nan, place.is_inside)):
            for lane in kb.serial("redone", self.width):
                channel = kb.let("own_channel", place.at["vector"] * self.width + lane, bound=LONGEST)
                total = kb.registers("total", dt.float32, 1)[0]
                kb.store(total, 0.0)
                for k in kb.serial("k", spec.rows.taps * spec.columns.taps * terms):
                    tap, term = ix.divide(k, terms)
                    tap_row, tap_column = ix.divide(tap, spec.columns.taps)
                    row, meets_row = self._met(spec.rows, place.at["row"], tap_row)
                    column, meets_column = self._met(spec.columns, place.at["column"], tap_column)
                    inside = within((row, self.x_shape[2]), (column, self.x_shape[3]))
                    source = channel // filters * terms + term
                    at = {"image": place.at["image"], "channel": source, "row": row, "column": column}
                    (value,) = placed([x], Place(at, inside))
                    value = kb.select(holds(*inside), casts.cast(value, dt.float32), constant(0, dt.float32))
                    at = {"channel": channel, "term": source % spec.terms, "tap_row": tap_row, "tap_column": tap_column}
                    factor = casts.cast(scalars_at([weight], at)[0], dt.float32)
                    kb.store(total, mapped("fma", value, factor, total), all_of(meets_row, meets_column))
                kb.store(staged(lane), casts.cast(total, results.dtype), is_nan(staged(lane)))
            for lane in kb.vector(self.width):
                kb.store(results[lane], staged(lane))

    def _met(self, axis: FilterAxis, output: Index, tap: Index) -> tuple[Index, Node]:
        """The input that an output's tap multiplies, and whether the tap belongs to the output's phase."""
        if not axis.transposed:
            return self.kb.let("met", output * axis.stride + tap * axis.dilation - axis.padding), TRUE
        margin = axis.taps * axis.dilation + abs(axis.padding)  # in strides, so that nothing negative is divided
        distance = self.kb.let("met", output + axis.padding + margin * axis.stride - tap * axis.dilation, bound=LONGEST)
        return distance // axis.stride - margin, less(distance % axis.stride, 1)

    def _epilogue(self, tiled: Tiled, staged: Buffer, origin: Origin) -> None:
        kb, spec, lane = self.kb, self.spec, ix.variable("lane", self.width)
        y, first = tiled.image, tiled.vector * self.width
        for phase in kb.serial("phase", ix.content(staged.shape[0])):
            for batch in self.each_batch(tiled, tiled.pixels, 2):
                y.allocate(2)
                for i, pixel in self.in_batch(tiled, *batch) if y.reads else ():
                    y.issue(i, self.place_of(tiled, origin, pixel, phase))
                for i, pixel in self.in_batch(tiled, *batch):
                    place = self.place_of(tiled, origin, pixel, phase)
                    results = kb.fragment("staged_results", staged.dtype, self.width)
                    line = kb.let("line", kb.minimum(pixel, self.tile.pixels - 1), bound=self.tile.pixels)
                    for _ in kb.vector(self.width):
                        kb.store(results[lane], staged[phase, line, first + lane])
                    if spec.packed > 1:
                        self._recompute_nans(results, lambda i: staged[phase, line, first + i], place)  # noqa: B023
                    y.store(i, place, {Accumulator((), (), staged.dtype, 0): results[lane]})

    def compute(self) -> None:
        kb, tile, spec, dtype = self.kb, self.tile, self.spec, staged_dtype(self.problem)
        phases, outputs = self.down.period * self.along.period, self.problem.outputs
        rounded: dict[Node, Node] = {casts.cast(TOTAL, dtype): Accumulator((), (), dtype, 0)}
        y = self.share_of(with_scalars(outputs, with_replacements(scalars_of(outputs), rounded)), is_input=False)
        self.weights = self._staged_weights()
        staged = kb.shared(
            "results_tile", dtype, phases, tile.pixels, pitch(tile.groups * spec.filters, dtype.itemsize)
        )

        def load(origin: Origin, stage: Index) -> None:
            self.load_tile(self.x, origin, self.x_tile, self.x.pixels, stage)

        for origin in self.each_tile(load, functools.partial(self._multiply, staged)):
            self._epilogue(y, staged, origin)
        kb.call(intrinsics.WAIT_FOR_COPIES)  # a block that had no tile has not waited for its weights
        is_active = all_of(y.is_active, less(y.own_vector, y.vectors))
        distance = 1 if y.image.is_channels_first else tile.groups * spec.filters // self.width
        share = Share(y.first_pixel, y.at_once, distance, y.own_vector * self.width, self.width, is_active)
        for statistic in y.image.statistics:
            statistic.store(share, self.part)
