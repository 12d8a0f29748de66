"""What the depthwise kernels share: a window that slides through each thread's registers.

A thread keeps its channels' filters, and walks down a strip of columns. Each step loads only the window's new rows,
some steps ahead of their use, so a prologue runs once for each loaded element. A weight gradient has the same window,
and keeps sums in place of the filters. Filters that do not fit in registers are taken one row at a time.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Index
from fusewright.ir.target import Target
from fusewright.kernel import intrinsics, ir
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import scalars_at
from fusewright.kernel.logic import all_of, at_most, less
from fusewright.ops.casts import cast
from fusewright.templates.convolution.images import Image, Place, within
from fusewright.templates.convolution.problem import Problem, require_few
from fusewright.templates.convolution.sliding_config import SlidingTile, slices_of, strips_of, vector_width
from fusewright.templates.convolution.statistics import Share
from fusewright.templates.scalars import LONGEST


class Item(NamedTuple):
    """A piece of one strip of one image."""

    image: Index
    top: Index  # its first step down the rows
    left: Index  # its first step along them
    steps: Index  # down the rows


class SlidingKernel(abc.ABC):
    """x is the operand under the window, and y the output or its gradient."""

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
            self.strip_thread, self.lane = ix.divide(kb.thread, tile.lanes)
        else:
            self.lane, self.strip_thread = ix.divide(kb.thread, tile.strip_threads)
        has_strip = less(kb.thread, tile.lanes * tile.strip_threads)
        self.is_active = all_of(has_strip, less(self.first_vector + self.lane, vectors))
        self.vector = kb.let("own_vector", kb.minimum(self.first_vector + self.lane, vectors - 1), bound=LONGEST)
        self._make_images()
        self.compute()
        distance, first = tile.lanes if spec.channels_last else 1, self.vector * self.channels
        for statistic in self.y.statistics:
            share = Share(self.strip_thread, tile.strip_threads, distance, first, self.channels, self.is_active)
            statistic.store(share, self.part)
        return kb.program(side_by_side * self.parts, resident=tile.resident_blocks)

    @abc.abstractmethod
    def compute(self) -> None: ...

    # What a thread visits

    def _make_images(self) -> None:
        kb, spec, problem = self.kb, self.spec, self.problem
        term = self.slice % spec.terms if spec.is_weight_gradient else ix.variable("term", spec.terms)
        group = ix.variable("channel", self.y_shape[1]) // spec.filters
        (x,) = scalars_at([problem.x], {"channel": group * spec.terms + term})
        y = problem.other if spec.is_weight_gradient else problem.outputs
        along, axis = ("channel", 1) if spec.channels_last else ("column", 3)
        x_length = (self.y_shape if spec.channels_last else self.x_shape)[axis]
        self.x = Image(kb, x, along, x_length, self.x_width, self.guards)
        self.y = Image(kb, y, along, self.y_shape[axis], self.y_width, self.guards)
        self.own = {"vector" if spec.channels_last else "channel": self.vector}
        for image in (self.x, self.y):
            image.load_invariants(self.own)

    def each_item(self) -> Iterator[Item]:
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
        items, stride = kb.parameter("items", count), kb.parameter("item_stride", self.parts * tile.strip_threads)
        own = self.part * tile.strip_threads + self.strip_thread
        first = kb.let("first_item", kb.select(self.is_active, own, items))
        for counter in kb.stepping("counter", first, items, stride):
            rest, strip = ix.divide(kb.let("item", counter, bound=LONGEST), strips)
            rest, offset = ix.divide(kb.let("rest", rest, bound=LONGEST), down.spacing)
            image, chunk = (kb.let("where", x, bound=LONGEST) for x in ix.divide(rest, chunks))
            top = kb.let("top", kb.apply(intrinsics.OPAQUE, chunk * length * down.spacing + offset), bound=LONGEST)
            left = self.along.origin(kb.let("strip", kb.apply(intrinsics.OPAQUE, strip), bound=strips))
            remaining = (ix.ceil_div(rows, down.period) + down.spacing - 1 - offset) // down.spacing - chunk * length
            yield Item(image, top, left, kb.let("own_steps", kb.minimum(length, remaining)))

    def _place(self, item: Item, row: Index, column: Index, width: int, shape: tuple[Index, ...]) -> Place:
        along = {"column": column} if self.spec.channels_last else {"vector": column // width}
        inside = within((row, shape[2]), (column + (0 if self.spec.channels_last else width - 1), shape[3]))
        fixed = ix.names(self.vector, self.slice, *item)
        return Place({**self.own, **along, "image": item.image, "row": row}, inside, fixed)

    def _x_places(self, item: Item, row: Index) -> Iterator[tuple[Index, Place]]:
        """The vectors in one row of the window. Their numbers are constants, so that the algebra merges their masks."""
        for number in range(self.x_vectors):
            column = self.along.input(item.left, number * self.x_width // self.channels)
            yield number, self._place(item, row, column, self.x_width, self.x_shape)

    def y_places(self, item: Item, step: Index, phase: Index) -> Iterator[tuple[Index, Place]]:
        row = self.down.output(item.top, step * self.down.period + phase)
        for number in range(self.y_vectors):
            column = self.along.output(item.left, number * self.y_width // self.channels)
            place = self._place(item, row, column, self.y_width, self.y_shape)
            is_whole = self.down.period == 1  # then each of an item's steps has a row
            yield number, place._replace(when=tuple(x for x in place.when if not (is_whole and x in self._in_y(row))))

    def _in_y(self, row: Index) -> tuple[Index, ...]:
        return within((row, self.y_shape[2]))

    def x_row(self, item: Item, step: Index, slot: Index) -> Index:
        return self.down.input(item.top + step * self.down.spacing, slot)

    def widen(self, dest: Buffer, first: Index, image: Image, held: Index, number: Index, place: Place) -> None:
        """Computes an operand's vector from its loads, as float32."""
        for lane in self.kb.vector(image.width):
            self.kb.store(
                dest[first + number * image.width + lane], cast(image.value(held + number, place), dt.float32)
            )

    # The loops down the rows

    def _prefetch(self, item: Item, step: Index) -> None:
        """Starts to bring a step's new rows into the cache. The columns in the halo are another thread's own."""
        kb, along = self.kb, self.along
        with kb.when(less(step, item.steps)):
            for i in kb.unroll("i", self.fresh):
                row = self.x_row(item, step, self.down.slots - self.fresh + i)
                for number in range(0, along.steps * along.advance * self.channels, self.x_width):
                    column = item.left * along.advance + number // self.channels * along.spacing
                    self.x.prefetch(self._place(item, row, column, self.x_width, self.x_shape))
            for phase in kb.unroll("phase", self.down.period):
                for _, place in self.y_places(item, step, phase):
                    self.y.prefetch(place)

    def _issue(self, image: Image, item: Item, step: Index, stage: int) -> None:
        """Loads a step's new rows of x, or what goes with its outputs.

        A step past the item's end is masked. After a branch, the registers would be moved, which waits for their loads.
        """
        rows, vectors = (self.fresh, self.x_vectors) if image is self.x else (self.down.period, self.y_vectors)
        for i in self.kb.unroll("i", rows):
            row = self.x_row(item, step, self.down.slots - self.fresh + i)
            for number, place in self._x_places(item, row) if image is self.x else self.y_places(item, step, i):
                image.issue(
                    (stage * rows + i) * vectors + number, place._replace(when=(*place.when, step - item.steps))
                )

    def _advance(self, window: Buffer, gradients: Buffer | None, item: Item, step: Index, stage: int) -> None:
        """Slides the window to a step, with the operands that were loaded for it."""
        kb, size, kept = self.kb, self.along.slots * self.channels, self.down.slots - self.fresh
        rows = kb.registers("new_rows", dt.float32, self.fresh * size)
        for i in kb.unroll("i", self.fresh):
            for vector in self._x_places(item, self.x_row(item, step, kept + i)):
                self.widen(rows, i * size, self.x, (stage * self.fresh + i) * self.x_vectors, *vector)
        if gradients:
            self.widen_gradients(gradients, item, step, stage)
        # The loaded registers must be free before the next step's loads, or those would need others, and then moves.
        for registers in filter(None, (rows, gradients)):
            kb.call(intrinsics.FENCE_REGISTERS, registers)
        for i in kb.unroll("i", kept * size):
            kb.store(window[i], window[i + self.fresh * size])
        for i in kb.unroll("i", self.fresh * size):
            kb.store(window[kept * size + i], rows[i])

    def slide(self, item: Item, gradients: Buffer | None = None) -> Iterator[tuple[Buffer, Index, int]]:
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
            self.load_row(window, (slot + self.fresh) * size, item, self.x_row(item, 0, slot))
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

    def load_row(self, dest: Buffer, first: Index, item: Item, row: Index, **values: Index) -> None:
        self.x.allocate(self.x_vectors)
        for number, place in self._x_places(item, row):
            self.x.issue(number, place._replace(at={**place.at, **values}))
        for number, place in self._x_places(item, row):
            self.widen(dest, first, self.x, 0, number, place._replace(at={**place.at, **values}))

    def each_step(self, item: Item) -> Iterator[Index]:
        for counter in self.kb.stepping("down", 0, item.steps, 1):
            yield self.kb.let("step", counter, bound=LONGEST)

    def issue_for_outputs(self, item: Item, step: Index, phase: int) -> None:
        self.y.allocate(self.y_vectors)
        for number, place in self.y_places(item, step, phase):
            self.y.issue(number, place)

    def widen_gradients(self, gradients: Buffer, item: Item, step: Index, stage: int) -> None:
        for vector in self.y_places(item, step, 0):
            self.widen(gradients, 0, self.y, stage * self.y_vectors, *vector)
