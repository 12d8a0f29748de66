"""A convolution with narrow groups, or one of its gradients, as MMAs on a tile and its halo in shared memory.

Each input is loaded once for all taps. An MMA's operand is gathered from the tile in vectors of one pixel's channels,
so strides and dilations only change addresses. The first vector of each tile is zeros, which stand in for whatever an
MMA reaches beyond the real terms, so that no infinity is multiplied that the convolution would not multiply.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.direct_conv import FilterAxis
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant, toposort, with_replacements
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Node
from fusewright.ir.scalars import Accumulator
from fusewright.ir.target import Target
from fusewright.kernel import intrinsics, ir
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element
from fusewright.kernel.layout import SharedMatrix
from fusewright.kernel.logic import TRUE, all_of, any_of, holds, less
from fusewright.kernel.mma import WARP_ROWS, WARPGROUP_ROWS, SharedOperand, multiply_tiles
from fusewright.kernel.passes.vectorize import access_width
from fusewright.ops import casts
from fusewright.ops.pointwise import mapped
from fusewright.templates.convolution.grouped_config import GroupedTile, atom_for, pitch, rounded_up, strips_of
from fusewright.templates.convolution.images import Image, Place, opaque, placed, placed_read, substituted, within
from fusewright.templates.convolution.problem import Problem, require_few
from fusewright.templates.convolution.statistics import Share
from fusewright.templates.convolution.strips import Phase, nth
from fusewright.templates.epilogue import store_element
from fusewright.templates.scalars import LONGEST, Output, outputs_for, scalars_of, with_host_addresses, with_scalars

_TOTAL = Accumulator((), (), dt.float32, 0)
#: A thread that computes an operand has this many vectors in flight.
_BATCH = 4
_MOST_UNROLLED_STEPS = 20


def staged_dtype(problem: Problem) -> DType:
    """The narrow float that an epilogue first rounds the accumulator to, if it does nothing else with it."""
    roots = scalars_of(problem.outputs)
    users = [node for node in toposort(roots) if _TOTAL in node.args]
    is_rounded = _TOTAL not in roots and len(users) == 1 and isinstance(users[0], Cast)
    return users[0].dtype if is_rounded and users[0].dtype in (dt.bfloat16, dt.float16) else dt.float32


def _gathered(tile: Buffer, address: Callable[[Index, Index], Index]) -> SharedOperand:
    """An operand whose element at (mn, k) has this address. Its atoms along M follow each other without gaps."""

    class Gathered(SharedOperand):
        def at(self, mn: Index, k: Index) -> Element:
            return tile[address(mn, k)]

    return Gathered(SharedMatrix(tile), 0)  # type: ignore[arg-type]


def _without_gaps(row: Index) -> Index:
    return row // WARPGROUP_ROWS * WARP_ROWS


class _Origin(NamedTuple):
    """A tile's first image, and its first steps down the rows and along them."""

    image: Index
    top: Index
    left: Index


class _Tiled(NamedTuple):
    """An image, and a thread's share in moving its tiles. The thread always has the same vector of channels."""

    image: Image
    is_input: bool
    pixels: int  # in a tile
    pitch: int  # of the pixels in shared memory, for an operand
    at_once: int  # the pixels that the block takes side by side
    first_pixel: Index
    vector: Index  # among the block's channels
    own_vector: Index  # among all channels
    vectors: Index  # in all channels
    is_active: Node


class GroupedKernel:
    def __init__(self, problem: Problem, target: Target, tile: GroupedTile) -> None:
        self.problem, self.spec, self.tile, self.guards = problem, problem.spec, tile, problem.guards
        self.kb, self.atom = Builder(target, problem.wide_index, tile.threads), atom_for(problem.shape, target)
        self.down, self.along = strips_of(problem.shape, tile)
        self.dtype, self.width = problem.x.dtype, VECTOR_BYTES // problem.x.dtype.itemsize
        self.x_shape, self.y_shape = problem.x_shape, problem.y_shape
        self.parts = problem.parts or tile.parts
        self.columns = rounded_up(self.spec.filters, self.atom.accumulator.extent("column"))

    def program(self) -> ir.Program:
        kb, tile, spec = self.kb, self.tile, self.spec
        self.group_count = kb.parameter("groups", self.y_shape[1] // spec.filters, least=1)
        side_by_side = ix.ceil_div(self.y_shape[1] // spec.filters, tile.groups) * tile.slices
        part, beside = ix.divide(kb.block, kb.parameter("side_by_side", side_by_side, least=1))
        self.part = kb.let("own_part", part, bound=LONGEST)
        self.slice = kb.let("slice", beside % tile.slices, bound=tile.slices)
        self.first_group = kb.let("first_group", beside // tile.slices * tile.groups, bound=LONGEST)
        self.counts = [ix.ceil_div(self.y_shape[0], tile.images), self.down.covering(self.y_shape[2])]
        self.counts.append(self.along.covering(self.y_shape[3]))
        require_few(ix.product(self.counts), self.guards)
        self.tiles = kb.parameter("tiles", ix.product(self.counts))
        self.counts = [kb.parameter("tile_count", count, least=1) for count in self.counts]
        self.x = self._tiled(self.problem.x, is_input=True)
        self.x_tile = self._tile_with_zeros("x_tile", self.x.pixels * self.x.pitch)
        if spec.is_weight_gradient:
            self._weight_gradient()
        else:
            self._convolution()
        return kb.program(side_by_side * self.parts, resident=tile.resident_blocks)

    # Tiles

    def _tile_with_zeros(self, name: str, size: int) -> Buffer:
        kb = self.kb
        tile = kb.shared(name, self.dtype, self.width + size)
        with kb.when(less(kb.thread, self.width)):
            kb.store(tile[kb.thread], 0.0)
        return tile

    def _origin(self, number: Index) -> _Origin:
        kb = self.kb
        rest, along = ix.divide(kb.let("tile", number, bound=LONGEST), self.counts[2])
        image, down = ix.divide(kb.let("rest", rest, bound=LONGEST), self.counts[1])
        starts = image * self.tile.images, self.down.origin(down), self.along.origin(along)
        return _Origin(*(kb.let("start", x, bound=LONGEST) for x in starts))

    def _tiled(self, given: Node | Sequence[Output], is_input: bool) -> _Tiled:
        kb, tile, spec = self.kb, self.tile, self.spec
        shape, per_group = (self.x_shape, spec.terms) if is_input else (self.y_shape, spec.filters)
        image = Image(kb, given, "channel", shape[1], self.width, self.guards)
        pixels = tile.images * self.down.slots * self.along.slots if is_input else tile.pixels
        in_group = per_group // self.width
        at_once = kb.threads // (tile.groups * in_group)
        if image.is_channels_first:
            vector, pixel = ix.divide(kb.thread, at_once)
        else:
            pixel, vector = ix.divide(kb.thread, tile.groups * in_group)
        own, vectors = self.first_group * in_group + vector, self.group_count * in_group
        image.load_invariants({"vector": kb.let("own_vector", kb.minimum(own, vectors - 1), bound=LONGEST)})
        is_active = less(kb.thread, at_once * tile.groups * in_group)
        line = pitch(tile.groups * per_group, self.dtype.itemsize)
        return _Tiled(image, is_input, pixels, line, at_once, pixel, vector, own, vectors, is_active)

    def _batches(self, tiled: _Tiled, pixels: int, most: int) -> Iterator[tuple[Index, int]]:
        """A thread's loop over batches of its pixels. It gives each one's first pixel, and its length."""
        turns = math.ceil(pixels / tiled.at_once)
        batch = math.ceil(turns / math.ceil(turns / most))
        with self.kb.when(tiled.is_active):
            for turn in self.kb.serial("turn", math.ceil(turns / batch)):
                yield tiled.first_pixel + turn * batch * tiled.at_once, batch

    def _in_batch(self, tiled: _Tiled, first: Index, length: int) -> Iterator[tuple[Index, Index]]:
        return ((i, first + i * tiled.at_once) for i in self.kb.unroll("i", length))

    def _place(self, tiled: _Tiled, origin: _Origin, pixel: Index, phase: Index = 0) -> Place:
        """Where the thread's vector of one of a tile's pixels lies."""
        down, along, shape = self.down, self.along, self.x_shape if tiled.is_input else self.y_shape
        rest, j = ix.divide(pixel, along.slots if tiled.is_input else along.steps)
        image, i = ix.divide(rest, down.slots if tiled.is_input else down.steps)
        if tiled.is_input:
            row, column = down.input(origin.top, i), along.input(origin.left, j)
        else:
            row = down.output(origin.top, i * down.period + phase // along.period)
            column = along.output(origin.left, j * along.period + phase % along.period)
        bound = None if tiled.is_input else LONGEST
        row, column = (self.kb.let("at", x, bound) for x in (row, column))
        image = self.kb.let("at", origin.image + image, LONGEST)
        inside = within((image, shape[0]), (row, shape[2]), (column, shape[3]), (tiled.own_vector, tiled.vectors))
        at = {"image": image, "vector": tiled.own_vector, "row": row, "column": column}
        return Place(at, ix.conditions((*inside, pixel - tiled.pixels)))

    def _stage(self, tiled: _Tiled, origin: _Origin, tile: Buffer, pixels: int) -> None:
        """Starts to bring an operand into shared memory, with zeros outside the image."""
        kb, image = self.kb, tiled.image
        is_copied = image.is_plain and access_width(image.reads[0], "lane", self.width) == self.width
        for batch in self._batches(tiled, pixels, _BATCH):
            if not is_copied:
                image.allocate(_BATCH)
                for i, pixel in self._in_batch(tiled, *batch):
                    image.issue(i, self._place(tiled, origin, pixel))
            for i, pixel in self._in_batch(tiled, *batch):
                place, first = self._place(tiled, origin, pixel), pixel * tiled.pitch + (tiled.vector + 1) * self.width
                with kb.when(less(pixel, pixels)):
                    if is_copied:
                        self._copy(tile[first], image.reads[0], place)
                        continue
                    for lane in kb.vector(self.width):
                        kb.store(tile[first + lane], image.value(i, place))

    def _copy(self, dest: Element, read: Element, place: Place) -> None:
        read = placed_read(read, place._replace(at={**place.at, "lane": 0}))
        self.kb.call(intrinsics.ASYNC_COPY, VECTOR_BYTES, dest, read.source[read.at[0]], holds(*read.when))

    def _wait_for_tiles(self) -> None:
        self.kb.call(intrinsics.WAIT_FOR_COPIES)
        self.kb.barrier()

    def _window_address(self, pixel: Index, group: Index) -> Index:
        """The address in the tile of a group's first channel, in slot 0 of a pixel's window."""
        down, along = self.down, self.along
        rest, j = ix.divide(pixel, along.steps)
        image, i = ix.divide(rest, down.steps)
        slot = (image * down.slots + i * down.advance) * along.slots + j * along.advance
        return self.width + slot * self.x.pitch + group * self.spec.terms

    def _tap_offset(self, rows: Phase, columns: Phase, k: Index) -> Index:
        """The address in a window of the k-th of a phase's terms."""
        tap, term = ix.divide(k, self.spec.terms)
        i, j = ix.divide(tap, len(columns.taps))
        return (nth(rows.slots, i) * self.along.slots + nth(columns.slots, j)) * self.x.pitch + term

    def _new_accumulator(self) -> Buffer:
        size = self.atom.accumulator.size * self.columns // self.atom.accumulator.extent("column")
        accumulator = self.kb.registers("accumulator", dt.float32, self.tile.atoms, size)
        self.kb.fill(accumulator, 0.0)
        return accumulator

    def _results(self, accumulator: Buffer) -> Iterator[tuple[Index, Index, Callable[[Index], Node]]]:
        """The loop over a thread's runs of adjacent filters: their row, the first filter, and their values."""
        kb, atom = self.kb, self.atom.accumulator
        layout, run = atom.repeated("column", self.columns // atom.extent("column")), atom.run("column")
        for m, i, j in kb.unroll_nest(m=self.tile.atoms, i=layout.count("row"), j=layout.count("column") // run):
            row, column = (
                m * WARP_ROWS + layout.position("row", kb.lane, i),
                layout.position("column", kb.lane, j * run),
            )
            with kb.when(less(column, self.spec.filters)):
                yield row, column, lambda lane: accumulator[m, layout.register(i, j * run + lane)]  # noqa: B023

    # The convolution and its data gradient

    def _staged_weights(self) -> Buffer:
        kb, spec, filters = self.kb, self.spec, self.tile.groups * self.spec.filters
        depth = spec.rows.taps * spec.columns.taps * spec.terms
        self.weight_pitch, vectors = pitch(depth, self.dtype.itemsize), depth // self.width
        staged = self._tile_with_zeros("filters", filters * self.weight_pitch)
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
                self._copy(staged[first], weight.reads[0], place)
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

    def _multiply_phase(self, weights: Buffer, rows: Phase, columns: Phase, first: Index, group: Index) -> Buffer:
        kb, spec, accumulator = self.kb, self.spec, self._new_accumulator()
        depth = len(rows.taps) * len(columns.taps) * spec.terms

        def of_x(mn: Index, k: Index) -> Index:
            pixel = kb.let("pixel", kb.minimum(first + mn, self.tile.pixels - 1), bound=self.tile.pixels)
            base = opaque(kb, self._window_address(pixel, group))
            return self._along_k(depth, base, functools.partial(self._tap_offset, rows, columns), k)

        def in_filter(k: Index) -> Index:
            tap, term = ix.divide(k, spec.terms)
            i, j = ix.divide(tap, len(columns.taps))
            return (nth(rows.taps, i) * spec.columns.taps + nth(columns.taps, j)) * spec.terms + term

        def of_weight(mn: Index, k: Index) -> Index:
            line = group * spec.filters + mn % spec.filters
            return self._along_k(depth, opaque(kb, self.width + line * self.weight_pitch), in_filter, k)

        a, b = _gathered(self.x_tile, of_x)._replace(position=_without_gaps), _gathered(weights, of_weight)
        steps = math.ceil(depth / self.atom.k)
        unrolled = steps if steps <= _MOST_UNROLLED_STEPS and self.atom.kind == "sync" else 2
        multiply_tiles(kb, self.atom, accumulator, a, b, steps * self.atom.k, unrolled_by=unrolled)
        return accumulator

    def _multiply(self, weights: Buffer, staged: Buffer) -> None:
        """The warps take pieces of the tile's pixels in turn, and leave their results in shared memory."""
        kb, tile, spec = self.kb, self.tile, self.spec
        jobs = tile.groups * math.ceil(tile.pixels / (tile.atoms * WARP_ROWS))
        for counter in kb.stepping("counter", kb.warp, jobs, kb.threads // kb.target.warp_size):
            piece, group = ix.divide(kb.let("job", counter, bound=jobs), tile.groups)
            first = piece * tile.atoms * WARP_ROWS
            for phase, (rows, columns) in enumerate(itertools.product(self.down.phases, self.along.phases)):
                accumulator = self._multiply_phase(weights, rows, columns, first, group)
                for row, column, total in self._results(accumulator):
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
                    factor = casts.cast(substituted([weight], at)[0], dt.float32)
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

    def _epilogue(self, tiled: _Tiled, staged: Buffer, origin: _Origin) -> None:
        kb, spec, lane = self.kb, self.spec, ix.variable("lane", self.width)
        y, first = tiled.image, tiled.vector * self.width
        for phase in kb.serial("phase", ix.content(staged.shape[0])):
            for batch in self._batches(tiled, tiled.pixels, 2):
                y.allocate(2)
                for i, pixel in self._in_batch(tiled, *batch) if y.reads else ():
                    y.issue(i, self._place(tiled, origin, pixel, phase))
                for i, pixel in self._in_batch(tiled, *batch):
                    place = self._place(tiled, origin, pixel, phase)
                    results = kb.fragment("staged_results", staged.dtype, self.width)
                    line = kb.let("line", kb.minimum(pixel, self.tile.pixels - 1), bound=self.tile.pixels)
                    for _ in kb.vector(self.width):
                        kb.store(results[lane], staged[phase, line, first + lane])
                    if spec.packed > 1:
                        self._recompute_nans(results, lambda i: staged[phase, line, first + i], place)  # noqa: B023
                    y.store(i, place, {Accumulator((), (), staged.dtype, 0): results[lane]})

    def _convolution(self) -> None:
        kb, tile, spec, dtype = self.kb, self.tile, self.spec, staged_dtype(self.problem)
        phases, outputs = self.down.period * self.along.period, self.problem.outputs
        rounded: dict[Node, Node] = {casts.cast(_TOTAL, dtype): Accumulator((), (), dtype, 0)}
        y = self._tiled(with_scalars(outputs, with_replacements(scalars_of(outputs), rounded)), is_input=False)
        weights = self._staged_weights()
        staged = kb.shared(
            "results_tile", dtype, phases, tile.pixels, pitch(tile.groups * spec.filters, dtype.itemsize)
        )
        stride = kb.parameter("tile_stride", self.parts)
        # Each turn loads the next tile during this one's epilogue, and the first turn has no tile of its own.
        for counter in kb.stepping("counter", self.part - stride, self.tiles, stride):
            has_tile = less(-1, counter)
            with kb.when(has_tile):
                self._wait_for_tiles()
                self._multiply(weights, staged)
                kb.barrier()
            with kb.when(less(counter + stride, self.tiles)):
                self._stage(self.x, self._origin(counter + stride), self.x_tile, self.x.pixels)
            with kb.when(has_tile):
                self._epilogue(y, staged, self._origin(counter))
        kb.call(intrinsics.WAIT_FOR_COPIES)  # a block that had no tile has not waited for its weights
        is_active = all_of(y.is_active, less(y.own_vector, y.vectors))
        distance = 1 if y.image.is_channels_first else tile.groups * spec.filters // self.width
        share = Share(y.first_pixel, y.at_once, distance, y.own_vector * self.width, self.width, is_active)
        for statistic in y.image.statistics:
            statistic.store(share, self.part)

    # The weight gradient

    def _weight_gradient(self) -> None:
        """M is the taps and terms, N the filters, and K the pixels."""
        kb, tile, spec, atom = self.kb, self.tile, self.spec, self.atom
        (rows,), (columns,) = self.down.phases, self.along.phases
        pixels, depth = rounded_up(tile.pixels, atom.k), spec.rows.taps * spec.columns.taps * spec.terms
        y, accumulator = self._tiled(self.problem.other, is_input=False), self._new_accumulator()
        y_tile = self._tile_with_zeros("y_tile", pixels * y.pitch)
        # The address of each pixel's window. It is far below 0 for a pixel that is no output, which then reads zeros.
        windows = kb.shared("windows", dt.int32, pixels)
        group, share = ix.divide(kb.warp, tile.warps_in_group)
        first = (self.slice * tile.warps_in_group + share) * tile.atoms * WARP_ROWS
        is_busy = all_of(less(group, tile.groups), less(self.first_group + group, self.group_count), less(first, depth))
        for counter in kb.stepping("counter", self.part, self.tiles, kb.parameter("tile_stride", self.parts)):
            origin = self._origin(counter)
            self._stage(self.x, origin, self.x_tile, self.x.pixels)
            self._stage(y, origin, y_tile, pixels)
            for number in kb.stepping("counter", kb.thread, pixels, kb.threads):
                pixel = kb.let("pixel", number, bound=pixels)
                is_real = holds(*self._pixel_conditions(origin, pixel))
                kb.store(windows[pixel], kb.select(is_real, self._window_address(pixel, 0), -LONGEST // 2))
            self._wait_for_tiles()

            def of_x(mn: Index, k: Index) -> Index:
                offset = self._tap_offset(rows, columns, (first + mn) % depth) + group * spec.terms
                return kb.let("address", kb.maximum(kb.let("window", windows[k]) + opaque(kb, offset), 0))

            def of_y(mn: Index, k: Index) -> Index:
                return self.width + k * y.pitch + group * spec.filters + mn % spec.filters

            a = _gathered(self.x_tile, of_x)._replace(transposed=True, position=_without_gaps)
            with kb.when(is_busy):
                b = _gathered(y_tile, of_y)._replace(transposed=True)
                multiply_tiles(kb, atom, accumulator, a, b, pixels, unrolled_by=2)
            kb.barrier()
        outputs = outputs_for(kb, self.problem.outputs)
        for row, column, total in self._results(accumulator):
            tap, term = ix.divide(first + row, spec.terms)
            at = {"part": self.part, "tap_row": tap // spec.columns.taps, "tap_column": tap % spec.columns.taps}
            with kb.when(all_of(is_busy, less(first + row, depth))):
                for lane in kb.unroll("i", atom.accumulator.run("column")):
                    channel = (self.first_group + group) * spec.filters + column + lane
                    stores = substituted(scalars_of(outputs), {**at, "term": term, "channel": channel})
                    store_element(kb, with_scalars(outputs, stores), {_TOTAL: total(lane)})

    def _pixel_conditions(self, origin: _Origin, pixel: Index) -> tuple[Index, ...]:
        """The conditions for a pixel of the tile to be an output. In images past the last, x is zeros anyway."""
        rest, j = ix.divide(pixel, self.along.steps)
        row, column = self.down.output(origin.top, rest % self.down.steps), self.along.output(origin.left, j)
        return pixel - self.tile.pixels, row - self.y_shape[2], column - self.y_shape[3]
