"""The weight gradient for narrow groups. M is the taps and terms, N the filters, and K the pixels."""

from __future__ import annotations

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.index import Index
from fusewright.kernel.ir import scalars_at
from fusewright.kernel.logic import all_of, holds, less
from fusewright.kernel.mma import WARP_ROWS, multiply_tiles
from fusewright.templates.convolution.halo import HaloKernel, Origin, gathered, without_gaps
from fusewright.templates.convolution.images import opaque
from fusewright.templates.convolution.problem import TOTAL
from fusewright.templates.epilogue import store_element
from fusewright.templates.scalars import LONGEST, outputs_for, scalars_of, with_scalars


class GroupedWeightGradient(HaloKernel):
    """Each warp keeps a piece of one group's sums over all of the block's tiles."""

    def compute(self) -> None:
        kb, tile, spec, atom = self.kb, self.tile, self.spec, self.atom
        (rows,), (columns,) = self.down.phases, self.along.phases
        pixels, depth = ix.rounded_up(tile.pixels, atom.k), spec.rows.taps * spec.columns.taps * spec.terms
        y, accumulator = self.share_of(self.problem.other, is_input=False), self.new_accumulator()
        y_tile = self.tile_with_zeros("y_tile", tile.stages * pixels * y.pitch)
        # The address of each pixel's window. It is far below 0 for a pixel that is no output, which then reads zeros.
        windows = kb.shared("windows", dt.int32, tile.stages, pixels)
        group, share = ix.divide(kb.warp, tile.warps_in_group)
        first = (self.slice * tile.warps_in_group + share) * tile.atoms * WARP_ROWS
        is_busy = all_of(less(group, tile.groups), less(self.first_group + group, self.group_count), less(first, depth))

        def load(origin: Origin, stage: Index) -> None:
            self.load_tile(self.x, origin, self.x_tile, self.x.pixels, stage)
            self.load_tile(y, origin, y_tile, pixels, stage)
            for number in kb.stepping("counter", kb.thread, pixels, kb.threads):
                pixel = kb.let("pixel", number, bound=pixels)
                is_real = holds(*self._pixel_conditions(origin, pixel))
                kb.store(windows[stage, pixel], kb.select(is_real, self.window_address(pixel, 0, stage), -LONGEST // 2))

        def multiply(stage: Index) -> None:
            def of_x(mn: Index, k: Index) -> Index:
                offset = self.tap_offset(rows, columns, (first + mn) % depth) + group * spec.terms
                return kb.let("address", kb.maximum(kb.let("window", windows[stage, k]) + opaque(kb, offset), 0))

            def of_y(mn: Index, k: Index) -> Index:
                return self.width + (stage * pixels + k) * y.pitch + group * spec.filters + mn % spec.filters

            a = gathered(self.x_tile, of_x)._replace(transposed=True, position=without_gaps)
            b = gathered(y_tile, of_y)._replace(transposed=True)
            with kb.when(is_busy):
                multiply_tiles(kb, atom, accumulator, a, b, pixels, unrolled_by=2)

        for _ in self.each_tile(load, multiply):
            pass
        outputs = outputs_for(kb, self.problem.outputs)
        for row, column, total in self.each_result(accumulator):
            tap, term = ix.divide(first + row, spec.terms)
            at = {"part": self.part, "tap_row": tap // spec.columns.taps, "tap_column": tap % spec.columns.taps}
            with kb.when(all_of(is_busy, less(first + row, depth))):
                for lane in kb.unroll("i", atom.accumulator.run("column")):
                    channel = (self.first_group + group) * spec.filters + column + lane
                    stores = scalars_at(scalars_of(outputs), {**at, "term": term, "channel": channel})
                    store_element(kb, with_scalars(outputs, stores), {TOTAL: total(lane)})

    def _pixel_conditions(self, origin: Origin, pixel: Index) -> tuple[Index, ...]:
        """The conditions for a pixel of the tile to be an output. In images past the last, x is zeros anyway."""
        _, i, j = self.coordinates(pixel)
        row, column = self.down.output(origin.top, i), self.along.output(origin.left, j)
        return pixel - self.tile.pixels, row - self.y_shape[2], column - self.y_shape[3]
