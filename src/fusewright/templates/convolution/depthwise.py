"""A depthwise convolution and its gradients, on a sliding window."""

from __future__ import annotations

import math
from collections.abc import Iterator

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Index
from fusewright.ir.nodes import Bitcast, Node
from fusewright.kernel import intrinsics
from fusewright.kernel.ir import scalars_at
from fusewright.kernel.logic import holds, less
from fusewright.ops.casts import cast
from fusewright.ops.pointwise import mapped
from fusewright.templates.convolution.problem import TOTAL
from fusewright.templates.convolution.sliding import Item, SlidingKernel
from fusewright.templates.convolution.strips import nth
from fusewright.templates.epilogue import store_element
from fusewright.templates.scalars import LONGEST, outputs_for, scalars_of, with_host_addresses, with_scalars


class DepthwiseConvolution(SlidingKernel):
    """The convolution, or its data gradient."""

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
            kb.store(staged[channel, tap], kb.value("weight", scalars_at([weight], at)[0]), less(channel, channels))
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

    def _store_row(self, totals: Buffer, item: Item, step: Index, phase: int, held: Index) -> None:
        for number, place in self.y_places(item, step, phase):
            total = totals[number * self.y_width + ix.variable("lane", self.y_width)]
            self.y.store(held + number, place, {TOTAL: total})

    def compute(self) -> None:
        staged = self._staged_weights()
        if not self.tile.is_resident:
            for item in self.each_item():
                for step in self.each_step(item):
                    self._row_by_row(staged, item, step)
            return
        weights = self._filter_rows(staged, 0, self.spec.rows.taps)
        for item in self.each_item():
            for window, step, stage in self.slide(item):
                for number, phase in enumerate(self.down.phases):
                    totals = self._new_totals()
                    for i in self.kb.unroll("i", len(phase.taps)):
                        self._multiply_row(totals, window, nth(phase.slots, i), weights, nth(phase.taps, i))
                    self._store_row(totals, item, step, number, (stage * self.down.period + number) * self.y_vectors)

    def _row_by_row(self, staged: Buffer, item: Item, step: Index) -> None:
        kb, spec = self.kb, self.spec
        for number, phase in enumerate(self.down.phases):
            totals = self._new_totals()
            for i in kb.serial("i", len(phase.taps)):
                for term in kb.serial("summed", spec.terms):
                    row = kb.registers("window", dt.float32, self.along.slots * self.channels)
                    self.load_row(row, 0, item, self.x_row(item, step, nth(phase.slots, i)), term=term)
                    weights = self._filter_rows(staged, term * spec.rows.taps + nth(phase.taps, i), 1)
                    self._multiply_row(totals, row, 0, weights, 0)
            self.issue_for_outputs(item, step, number)
            self._store_row(totals, item, step, number, 0)


class DepthwiseWeightGradient(SlidingKernel):
    def _accumulate(self, sums: Buffer, window: Buffer, slots: range, gradients: Buffer, item: Item) -> None:
        """Columns past the row's end are skipped, since their zeros would turn an infinity in the halo into NaN."""
        kb, along, channels = self.kb, self.along, self.channels
        (phase,) = along.phases
        for j in kb.unroll("j", along.steps):
            with kb.when(holds(along.output(item.left, j) - self.y_shape[3])):
                for r, i, c in kb.unroll_nest(r=len(slots), i=len(phase.taps), c=channels):
                    x = window[(nth(slots, r) * along.slots + j * along.advance + nth(phase.slots, i)) * channels + c]
                    total = sums[r * len(phase.taps) + i, c]
                    kb.store(total, mapped("fma", x, gradients[j * channels + c], total))

    def compute(self) -> None:
        kb, spec, (phase,) = self.kb, self.spec, self.down.phases
        rows, first_row = spec.rows.taps if self.tile.is_resident else 1, self.slice // spec.terms
        sums = kb.registers("sums", dt.float32, rows * spec.columns.taps, self.channels)
        kb.fill(sums, 0.0)
        for item in self.each_item():
            gradients = kb.registers("gradients", dt.float32, self.along.outputs * self.channels)
            if self.tile.is_resident:
                for window, _, _ in self.slide(item, gradients):
                    self._accumulate(sums, window, phase.slots, gradients, item)
                continue
            for step in self.each_step(item):
                row = kb.registers("window", dt.float32, self.along.slots * self.channels)
                self.issue_for_outputs(item, step, 0)
                self.load_row(row, 0, item, self.x_row(item, step, nth(phase.slots, first_row)))
                self.widen_gradients(gradients, item, step, 0)
                self._accumulate(sums, row, range(1), gradients, item)
        outputs = outputs_for(kb, self.problem.outputs)
        for tap, channel, total in self._block_sums(sums):
            tap_row, tap_column = ix.divide(tap, spec.columns.taps)
            at = {"part": self.part, "tap_row": first_row + tap_row, "tap_column": tap_column}
            at |= {"term": self.slice % spec.terms, "channel": channel}
            store_element(kb, with_scalars(outputs, scalars_at(scalars_of(outputs), at)), {TOTAL: total})

    def _block_sums(self, sums: Buffer) -> Iterator[tuple[Index, Index, Node]]:
        """Adds up the threads' sums in a fixed order. Yields each tap and channel of the block, with its total."""
        kb, tile, taps = self.kb, self.tile, ix.content(sums.shape[0])
        channels = tile.lanes * self.channels
        shared = kb.shared("partial_sums", dt.float32, tile.strip_threads, taps * channels | 1)
        with kb.when(less(kb.thread, tile.lanes * tile.strip_threads)):
            for tap, c in kb.unroll_nest(tap=taps, c=self.channels):
                kb.store(shared[self.strip_thread, tap * channels + self.lane * self.channels + c], sums[tap, c])
        kb.barrier()
        for counter in kb.stepping("counter", kb.thread, taps * channels, kb.threads):
            number = kb.let("number", counter, bound=taps * channels)
            total = kb.registers("total", dt.float32, 1)[0]
            kb.store(total, 0.0)
            for thread in kb.serial("strip_thread", tile.strip_threads, 16):
                kb.update(total, "add", shared[thread, number])
            channel = self.first_vector * self.channels + number % channels
            with kb.when(less(channel, self.y_shape[1])):
                yield number // channels, channel, total
