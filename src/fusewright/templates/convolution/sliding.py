"""A depthwise convolution, or one of its gradients, with a window that slides through each thread's registers.

A thread keeps its channels' filters, and walks down a strip of columns. Each step loads only the window's new rows,
some steps ahead of their use, so a prologue runs once for each loaded element. A weight gradient has the same window,
and keeps sums in place of the filters. Filters that do not fit in registers are taken one row at a time.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Index
from fusewright.ir.nodes import Bitcast, Node
from fusewright.ir.scalars import Accumulator
from fusewright.ir.target import Target
from fusewright.kernel import intrinsics, ir
from fusewright.kernel.builder import Builder
from fusewright.kernel.logic import all_of, at_most, holds, less
from fusewright.ops.casts import cast
from fusewright.ops.pointwise import mapped
from fusewright.templates.convolution.images import Image, Place, substituted, within
from fusewright.templates.convolution.problem import Problem, require_few
from fusewright.templates.convolution.sliding_config import SlidingTile, slices_of, strips_of, vector_width
from fusewright.templates.convolution.statistics import Share
from fusewright.templates.convolution.strips import nth
from fusewright.templates.epilogue import store_element
from fusewright.templates.scalars import LONGEST, outputs_for, scalars_of, with_host_addresses, with_scalars

_TOTAL = Accumulator((), (), dt.float32, 0)


class _Item(NamedTuple):
    """A piece of one strip of one image."""

    image: Index
    top: Index  # its first step down the rows
    left: Index  # its first step along them
    steps: Index  # down the rows


class SlidingKernel:
    def __init__(self, problem: Problem, target: Target, tile: SlidingTile) -> None:
        self.problem, self.spec, self.tile, self.guards = problem, problem.spec, tile, problem.guards
        self.kb = Builder(target, problem.wide_index, tile.threads)
        self._assume_sizes()
        self.x_shape, self.y_shape = (tuple(map(self.guards.resolve, x)) for x in (problem.x_shape, problem.y_shape))

    def _assume_sizes(self) -> None:
        """Guards what makes addresses and masks cheap: a constant distance between columns, and whole strips."""
        problem, guards, tile = self.problem, self.guards, self.tile
        for channels in (problem.x_shape[1], problem.y_shape[1]):
            if self.spec.channels_last and not guards.has_changed(guards.resolve(channels)):
                guards.fix(channels)
        along = strips_of(problem.shape, tile.steps)[1]
        lengths = (problem.x_shape[3], along.steps * along.advance), (problem.y_shape[3], along.outputs)
        x_width, y_width = (vector_width(problem.shape, guards.assume_multiple(*pair)) for pair in lengths)
        self.down, self.along = strips_of(problem.shape, tile.steps, x_width)
        self.channels = guards.assume_multiple(problem.y_shape[1], tile.channels)
        widths = (self.channels, self.channels) if self.spec.channels_last else (self.along.width, y_width)
        self.x_width, self.y_width = widths
        self.fresh = min(self.down.slots, self.down.advance)  # the window's new rows in each step
        self.x_vectors = self.along.slots * self.channels // self.x_width
        self.y_vectors = self.along.outputs * self.channels // self.y_width

    def program(self) -> ir.Program:
        kb, tile, spec = self.kb, self.tile, self.spec
        vectors = self.y_shape[1] // self.channels
        channel_tiles = ix.ceil_div(vectors, tile.lanes)
        side_by_side = channel_tiles * slices_of(self.problem.shape, tile.is_resident)
        part, beside = ix.divide(kb.block, kb.parameter("side_by_side", side_by_side, least=1))
        self.part, slices = kb.let("own_part", part, bound=LONGEST), slices_of(self.problem.shape, tile.is_resident)
        self.slice = kb.let("slice", beside % slices, bound=slices)
        self.first_vector = kb.let("first_vector", beside // slices * tile.lanes, bound=LONGEST)
        if spec.channels_last:
            self.way, self.lane = ix.divide(kb.thread, tile.lanes)
        else:
            self.lane, self.way = ix.divide(kb.thread, tile.ways)
        self.is_active = all_of(less(kb.thread, tile.lanes * tile.ways), less(self.first_vector + self.lane, vectors))
        self.vector = kb.let("own_vector", kb.minimum(self.first_vector + self.lane, vectors - 1), bound=LONGEST)
        self._make_images()
        if spec.is_weight_gradient:
            self._weight_gradient()
        else:
            self._convolution()
        distance, first = tile.lanes if spec.channels_last else 1, self.vector * self.channels
        for statistic in self.y.statistics:
            statistic.store(Share(self.way, tile.ways, distance, first, self.channels, self.is_active), self.part)
        return kb.program(side_by_side * self.parts, resident=tile.resident_blocks)

    # What a thread visits

    def _make_images(self) -> None:
        kb, spec, problem = self.kb, self.spec, self.problem
        term = self.slice % spec.terms if spec.is_weight_gradient else ix.variable("term", spec.terms)
        group = ix.variable("channel", self.y_shape[1]) // spec.filters
        (x,) = substituted([problem.x], {"channel": group * spec.terms + term})
        y = problem.other if spec.is_weight_gradient else problem.outputs
        along, axis = ("channel", 1) if spec.channels_last else ("column", 3)
        x_length = (self.y_shape if spec.channels_last else self.x_shape)[axis]
        self.x = Image(kb, x, along, x_length, self.x_width, self.guards)
        self.y = Image(kb, y, along, self.y_shape[axis], self.y_width, self.guards)
        self.own = {"vector" if spec.channels_last else "channel": self.vector}
        for image in (self.x, self.y):
            image.load_invariants(self.own)

    def _items(self) -> Iterator[_Item]:
        """The loop over a thread's pieces of strips."""
        kb, tile, down = self.kb, self.tile, self.down
        images, _, rows, columns = self.y_shape
        strips, steps = self.along.covering(columns), ix.ceil_div(rows, down.period * down.spacing)
        length = kb.parameter("chunk_steps", ix.ceil_div(steps, tile.chunks), least=1)
        chunks = kb.parameter("chunks", tile.chunks, least=1)
        count = images * tile.chunks * down.spacing * strips
        require_few(count, self.guards)
        if len(ix.terms(strips)) > 1 or not ix.nonnegative(strips - 1):  # else the algebra can drop the strips' masks
            strips = kb.parameter("strips", strips, least=1)
        self.parts = self.problem.parts or tile.parts
        items, stride = kb.parameter("items", count), kb.parameter("item_stride", self.parts * tile.ways)
        first = kb.let("first_item", kb.select(self.is_active, self.part * tile.ways + self.way, items))
        for counter in kb.stepping("counter", first, items, stride):
            rest, strip = ix.divide(kb.let("item", counter, bound=LONGEST), strips)
            rest, offset = ix.divide(kb.let("rest", rest, bound=LONGEST), down.spacing)
            image, chunk = (kb.let("where", x, bound=LONGEST) for x in ix.divide(rest, chunks))
            top = kb.let("top", kb.apply(intrinsics.OPAQUE, chunk * length * down.spacing + offset), bound=LONGEST)
            left = self.along.origin(kb.let("strip", kb.apply(intrinsics.OPAQUE, strip), bound=strips))
            remaining = (ix.ceil_div(rows, down.period) + down.spacing - 1 - offset) // down.spacing - chunk * length
            yield _Item(image, top, left, kb.let("own_steps", kb.minimum(length, remaining)))

    def _place(self, item: _Item, row: Index, column: Index, width: int, shape: tuple[Index, ...]) -> Place:
        along = {"column": column} if self.spec.channels_last else {"vector": column // width}
        inside = within((row, shape[2]), (column + (0 if self.spec.channels_last else width - 1), shape[3]))
        fixed = ix.names(self.vector, self.slice, *item)
        return Place({**self.own, **along, "image": item.image, "row": row}, inside, fixed)

    def _x_places(self, item: _Item, row: Index) -> Iterator[tuple[Index, Place]]:
        """The vectors in one row of the window. Their numbers are constants, so that the algebra merges their masks."""
        for number in range(self.x_vectors):
            column = self.along.input(item.left, number * self.x_width // self.channels)
            yield number, self._place(item, row, column, self.x_width, self.x_shape)

    def _y_places(self, item: _Item, step: Index, phase: Index) -> Iterator[tuple[Index, Place]]:
        row = self.down.output(item.top, step * self.down.period + phase)
        for number in range(self.y_vectors):
            column = self.along.output(item.left, number * self.y_width // self.channels)
            place = self._place(item, row, column, self.y_width, self.y_shape)
            is_whole = self.down.period == 1  # then each of an item's steps has a row
            yield number, place._replace(when=tuple(x for x in place.when if not (is_whole and x in self._in_y(row))))

    def _in_y(self, row: Index) -> tuple[Index, ...]:
        return within((row, self.y_shape[2]))

    def _x_row(self, item: _Item, step: Index, slot: Index) -> Index:
        return self.down.input(item.top + step * self.down.spacing, slot)

    def _widen(self, dest: Buffer, first: Index, image: Image, held: Index, number: Index, place: Place) -> None:
        """Computes an operand's vector from its loads, as float32."""
        for lane in self.kb.vector(image.width):
            self.kb.store(
                dest[first + number * image.width + lane], cast(image.value(held + number, place), dt.float32)
            )

    # The loops down the rows

    def _prefetch(self, item: _Item, step: Index) -> None:
        """Starts to bring a step's new rows into the cache. The columns in the halo are another thread's own."""
        kb, along = self.kb, self.along
        with kb.when(less(step, item.steps)):
            for i in kb.unroll("i", self.fresh):
                row = self._x_row(item, step, self.down.slots - self.fresh + i)
                for number in range(0, along.steps * along.advance * self.channels, self.x_width):
                    column = item.left * along.advance + number // self.channels * along.spacing
                    self.x.prefetch(self._place(item, row, column, self.x_width, self.x_shape))
            for phase in kb.unroll("phase", self.down.period):
                for _, place in self._y_places(item, step, phase):
                    self.y.prefetch(place)

    def _issue(self, image: Image, item: _Item, step: Index, stage: int) -> None:
        """Loads a step's new rows of x, or what goes with its outputs.

        A step past the item's end is masked. After a branch, the registers would be moved, which waits for their loads.
        """
        rows, vectors = (self.fresh, self.x_vectors) if image is self.x else (self.down.period, self.y_vectors)
        for i in self.kb.unroll("i", rows):
            row = self._x_row(item, step, self.down.slots - self.fresh + i)
            for number, place in self._x_places(item, row) if image is self.x else self._y_places(item, step, i):
                image.issue(
                    (stage * rows + i) * vectors + number, place._replace(when=(*place.when, step - item.steps))
                )

    def _advance(self, window: Buffer, gradients: Buffer | None, item: _Item, step: Index, stage: int) -> None:
        """Slides the window to a step, with the operands that were loaded for it."""
        kb, size, kept = self.kb, self.along.slots * self.channels, self.down.slots - self.fresh
        rows = kb.registers("new_rows", dt.float32, self.fresh * size)
        for i in kb.unroll("i", self.fresh):
            for vector in self._x_places(item, self._x_row(item, step, kept + i)):
                self._widen(rows, i * size, self.x, (stage * self.fresh + i) * self.x_vectors, *vector)
        if gradients:
            self._widen_gradients(gradients, item, step, stage)
        # The loaded registers must be free before the next step's loads, or those would need others, and then moves.
        for registers in filter(None, (rows, gradients)):
            kb.call(intrinsics.FENCE_REGISTERS, registers)
        for i in kb.unroll("i", kept * size):
            kb.store(window[i], window[i + self.fresh * size])
        for i in kb.unroll("i", self.fresh * size):
            kb.store(window[kept * size + i], rows[i])

    def _slide(self, item: _Item, gradients: Buffer | None = None) -> Iterator[tuple[Buffer, Index, int]]:
        """The loop over an item's steps. It gives the window, the step, and the stage of its epilogue's loads."""
        kb, tile, size = self.kb, self.tile, self.along.slots * self.channels
        window = kb.registers("window", dt.float32, self.down.slots * size)
        self.x.allocate(tile.ahead * self.fresh * self.x_vectors)
        self.y.allocate(tile.ahead * self.down.period * self.y_vectors)
        for stage, image in itertools.product(range(tile.ahead), (self.x, self.y)):
            self._issue(image, item, stage, stage)
        for step in kb.serial("i", tile.prefetched):
            self._prefetch(item, tile.ahead + step)
        in_flight = self.x.buffers
        for slot in kb.unroll("slot", self.down.slots - self.fresh):
            self._load_row(window, (slot + self.fresh) * size, item, self._x_row(item, 0, slot))
        self.x.buffers = in_flight
        self._advance(window, gradients, item, 0, 0)
        counter = kb.variable("down", 0)
        with kb.loop(less(counter, item.steps)):
            first = kb.let("first_step", counter, bound=LONGEST)
            for number in range(tile.unrolled):
                step, stage = first + number, number % tile.ahead
                if number:
                    kb.break_if(at_most(item.steps, step))
                for image in (self.x, self.y) if gradients else (self.x,):
                    self._issue(image, item, step + tile.ahead, stage)
                if tile.prefetched:
                    self._prefetch(item, step + tile.ahead + tile.prefetched)
                yield window, step, stage
                if not gradients:
                    self._issue(self.y, item, step + tile.ahead, stage)
                self._advance(window, gradients, item, step + 1, (stage + 1) % tile.ahead)
            kb.assign(counter, counter + tile.unrolled)

    def _load_row(self, dest: Buffer, first: Index, item: _Item, row: Index, **values: Index) -> None:
        self.x.allocate(self.x_vectors)
        for number, place in self._x_places(item, row):
            self.x.issue(number, place._replace(at={**place.at, **values}))
        for number, place in self._x_places(item, row):
            self._widen(dest, first, self.x, 0, number, place._replace(at={**place.at, **values}))

    def _steps(self, item: _Item) -> Iterator[Index]:
        for counter in self.kb.stepping("down", 0, item.steps, 1):
            yield self.kb.let("step", counter, bound=LONGEST)

    def _issue_for_outputs(self, item: _Item, step: Index, phase: int) -> None:
        self.y.allocate(self.y_vectors)
        for number, place in self._y_places(item, step, phase):
            self.y.issue(number, place)

    # The convolution and its data gradient

    def _staged_weights(self) -> Buffer:
        """The block's filters in shared memory, since a warp's loads of one tap would each touch another line."""
        kb, spec, channels = self.kb, self.spec, self.tile.lanes * self.channels
        taps = spec.terms * spec.rows.taps * spec.columns.taps
        staged = kb.shared("filters", self.problem.other.dtype, channels, taps | 1)
        (weight,) = with_host_addresses(kb, [self.problem.other])
        for turn in kb.serial("turn", math.ceil(channels * taps / kb.threads), 8):
            channel, tap = ix.divide(turn * kb.threads + kb.thread, taps)
            last = self.y_shape[1] - 1
            own = kb.let("staged", kb.minimum(self.first_vector * self.channels + channel, last), bound=LONGEST)
            rest, tap_column = ix.divide(tap, spec.columns.taps)
            term, tap_row = ix.divide(rest, spec.rows.taps)
            at = {"channel": own, "term": term, "tap_row": tap_row, "tap_column": tap_column}
            kb.store(staged[channel, tap], kb.value("weight", substituted([weight], at)[0]), less(channel, channels))
        kb.barrier()
        return staged

    def _filter_rows(self, staged: Buffer, first_row: Index, rows: int) -> Buffer:
        kb, columns = self.kb, self.spec.columns.taps
        weights = kb.registers("weights", dt.float32, rows * columns, self.channels)
        first_channel = self.lane % self.tile.lanes * self.channels
        for tap, c in kb.unroll_nest(tap=rows * columns, c=self.channels):
            weight = cast(staged[first_channel + c, first_row * columns + tap], dt.float32)
            bits = kb.apply(intrinsics.OPAQUE, Bitcast((weight,), (), dt.uint32))  # or each use would widen it again
            kb.store(weights[tap, c], Bitcast((bits,), (), dt.float32))
        return weights

    def _multiply_row(self, totals: Buffer, window: Buffer, slot: Index, weights: Buffer, tap_row: Index) -> None:
        kb, along, channels = self.kb, self.along, self.channels
        for number, phase in enumerate(along.phases):
            for i, j, c in kb.unroll_nest(i=len(phase.taps), j=along.steps, c=channels):
                x = window[(slot * along.slots + j * along.advance + nth(phase.slots, i)) * channels + c]
                weight = weights[tap_row * along.axis.taps + nth(phase.taps, i), c]
                total = totals[(j * along.period + number) * channels + c]
                kb.store(total, mapped("fma", x, weight, total))

    def _new_totals(self) -> Buffer:
        totals = self.kb.registers("totals", dt.float32, self.along.outputs * self.channels)
        self.kb.fill(totals, 0.0)
        return totals

    def _store_row(self, totals: Buffer, item: _Item, step: Index, phase: int, held: Index) -> None:
        for number, place in self._y_places(item, step, phase):
            total = totals[number * self.y_width + ix.variable("lane", self.y_width)]
            self.y.store(held + number, place, {_TOTAL: total})

    def _convolution(self) -> None:
        staged = self._staged_weights()
        if not self.tile.is_resident:
            for item in self._items():
                for step in self._steps(item):
                    self._row_by_row(staged, item, step)
            return
        weights = self._filter_rows(staged, 0, self.spec.rows.taps)
        for item in self._items():
            for window, step, stage in self._slide(item):
                for number, phase in enumerate(self.down.phases):
                    totals = self._new_totals()
                    for i in self.kb.unroll("i", len(phase.taps)):
                        self._multiply_row(totals, window, nth(phase.slots, i), weights, nth(phase.taps, i))
                    self._store_row(totals, item, step, number, (stage * self.down.period + number) * self.y_vectors)

    def _row_by_row(self, staged: Buffer, item: _Item, step: Index) -> None:
        kb, spec = self.kb, self.spec
        for number, phase in enumerate(self.down.phases):
            totals = self._new_totals()
            for i in kb.serial("i", len(phase.taps)):
                for term in kb.serial("summed", spec.terms):
                    row = kb.registers("window", dt.float32, self.along.slots * self.channels)
                    self._load_row(row, 0, item, self._x_row(item, step, nth(phase.slots, i)), term=term)
                    weights = self._filter_rows(staged, term * spec.rows.taps + nth(phase.taps, i), 1)
                    self._multiply_row(totals, row, 0, weights, 0)
            self._issue_for_outputs(item, step, number)
            self._store_row(totals, item, step, number, 0)

    # The weight gradient

    def _widen_gradients(self, gradients: Buffer, item: _Item, step: Index, stage: int) -> None:
        for vector in self._y_places(item, step, 0):
            self._widen(gradients, 0, self.y, stage * self.y_vectors, *vector)

    def _accumulate(self, sums: Buffer, window: Buffer, slots: range, gradients: Buffer, item: _Item) -> None:
        """Columns past the row's end are skipped, since their zeros would turn an infinity in the halo into NaN."""
        kb, along, channels = self.kb, self.along, self.channels
        (phase,) = along.phases
        for j in kb.unroll("j", along.steps):
            with kb.when(holds(along.output(item.left, j) - self.y_shape[3])):
                for r, i, c in kb.unroll_nest(r=len(slots), i=len(phase.taps), c=channels):
                    x = window[(nth(slots, r) * along.slots + j * along.advance + nth(phase.slots, i)) * channels + c]
                    total = sums[r * len(phase.taps) + i, c]
                    kb.store(total, mapped("fma", x, gradients[j * channels + c], total))

    def _weight_gradient(self) -> None:
        kb, spec, (phase,) = self.kb, self.spec, self.down.phases
        rows, first_row = spec.rows.taps if self.tile.is_resident else 1, self.slice // spec.terms
        sums = kb.registers("sums", dt.float32, rows * spec.columns.taps, self.channels)
        kb.fill(sums, 0.0)
        for item in self._items():
            gradients = kb.registers("gradients", dt.float32, self.along.outputs * self.channels)
            if self.tile.is_resident:
                for window, _, _ in self._slide(item, gradients):
                    self._accumulate(sums, window, phase.slots, gradients, item)
                continue
            for step in self._steps(item):
                row = kb.registers("window", dt.float32, self.along.slots * self.channels)
                self._issue_for_outputs(item, step, 0)
                self._load_row(row, 0, item, self._x_row(item, step, nth(phase.slots, first_row)))
                self._widen_gradients(gradients, item, step, 0)
                self._accumulate(sums, row, range(1), gradients, item)
        outputs = outputs_for(kb, self.problem.outputs)
        for tap, channel, total in self._block_sums(sums):
            tap_row, tap_column = ix.divide(tap, spec.columns.taps)
            at = {"part": self.part, "tap_row": first_row + tap_row, "tap_column": tap_column}
            at |= {"term": self.slice % spec.terms, "channel": channel}
            store_element(kb, with_scalars(outputs, substituted(scalars_of(outputs), at)), {_TOTAL: total})

    def _block_sums(self, sums: Buffer) -> Iterator[tuple[Index, Index, Node]]:
        """Adds up the ways' sums in a fixed order. Gives the block's loop over each tap and channel, with its total."""
        kb, tile, taps = self.kb, self.tile, ix.content(sums.shape[0])
        channels = tile.lanes * self.channels
        shared = kb.shared("partial_sums", dt.float32, tile.ways, taps * channels | 1)
        with kb.when(less(kb.thread, tile.lanes * tile.ways)):
            for tap, c in kb.unroll_nest(tap=taps, c=self.channels):
                kb.store(shared[self.way, tap * channels + self.lane * self.channels + c], sums[tap, c])
        kb.barrier()
        for counter in kb.stepping("counter", kb.thread, taps * channels, kb.threads):
            number = kb.let("number", counter, bound=taps * channels)
            total = kb.registers("total", dt.float32, 1)[0]
            kb.store(total, 0.0)
            for way in kb.serial("way", tile.ways, 16):
                kb.update(total, "add", shared[way, number])
            channel = self.first_vector * self.channels + number % channels
            with kb.when(less(channel, self.y_shape[1])):
                yield number // channels, channel, total
