"""A GPU's matmul: persistent blocks, in which a producer warpgroup fills a pipeline for one or two consumers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import KernelCode
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.kernel import intrinsics, mma
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Program
from fusewright.kernel.logic import FALSE, TRUE, all_of, any_of, at_most, equal, less, negated
from fusewright.kernel.mma import WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_WARPS, MmaAtom, MmaRequest, SharedOperand
from fusewright.kernel.pipeline import Pipeline, warp_roles
from fusewright.ops import casts
from fusewright.templates.interface import Configured
from fusewright.templates.matmul import config, cost
from fusewright.templates.matmul.column_reductions import Exchange, exchanged_bytes, held_registers
from fusewright.templates.matmul.config import LOAD_KINDS, Shape, TileConfig
from fusewright.templates.matmul.epilogue import Chunks, Epilogue, Rounding, epilogue_of, staging_buffer
from fusewright.templates.matmul.loaders import Loader, loaders_for, step_conditions, with_loaders
from fusewright.templates.matmul.problem import Problem
from fusewright.templates.matmul.producer import Operand, Producer, arrivals
from fusewright.templates.matmul.promotion import Promotion, columns_per_scale
from fusewright.templates.matmul.scheduler import Tile, TileScheduler
from fusewright.templates.matmul.tile_queue import StridedTiles, TileQueue

#: The rows of the tiles that run at the same time, so that their columns are about as many.
_BAND_ROWS = 2048
#: If threads fill a stage in these ways, the consumers fence before an async MMA reads it. A fence in the producer
#: would wait for its loads in flight.
_FENCED_BY_CONSUMERS = {"async copy", "dequantized"}


@dataclass(frozen=True)
class GpuMatmul(Configured):
    problem: Problem
    shape: Shape
    tile: TileConfig
    loaders: tuple[Loader, ...]  # A's, then those of B
    epilogue: Epilogue
    channels: Index | None = None  # in each tap of a convolution's K, if the taps are the inner loop

    @property
    def is_batch_invariant(self) -> bool:
        """Another batch size might not use TMA, and would then sum the taps in another order."""
        return self.channels is None

    @property
    def pattern(self) -> str:
        split = f" split-K {self.shape.split_k}" if self.shape.split_k > 1 else ""
        return f"{self.tile.rows}x{self.tile.columns // self.shape.matmuls}{split} matmul"

    def build(self, name: str) -> KernelCode:
        return code_generator(self.target).generate(_Kernel(self).program(), name)

    @property
    def blocks(self) -> int:
        """One for each SM, unless no call within the guards has that many tiles."""
        shape, sms = self.shape, self.target.sm_count // self.tile.cluster * self.tile.cluster
        batch, rows, columns = (1 << (n - 1).bit_length() for n in (shape.batch, shape.rows, shape.columns))
        most = config.tile_count(shape._replace(batch=batch, rows=rows, columns=columns), self.tile)
        return sms if self.problem.group_end or self.problem.guards.slack > 1 else min(sms, most)


def _atom(problem: Problem, loaders: Sequence[Loader], columns: int, target: Target) -> MmaAtom:
    a, b, *_ = loaders
    kind = config.mma_kind(problem.a.dtype, problem.spec.tf32, target, a.transposed or b.transposed)
    request = MmaRequest(kind, (a.value.dtype, b.value.dtype), columns, (a.transposed, b.transposed), problem.spec.tf32)
    request = request._replace(is_widened=config.is_widened(problem.a.dtype, problem.spec.tf32, target))
    return mma.simt_atom(target.warp_size) if kind == "simt" else code_generator(target).mma_atom(request, target)


def _channels_in_a_tap(problem: Problem, loaders: Sequence[Loader]) -> Index | None:
    """The channels in each filter tap, if TMA loads a convolution's windows and each tap takes several steps."""
    windows = [x.boxes for x in loaders if x.boxes and x.boxes.offsets and not x.transposed]
    if not windows or problem.spec.split_k > 1 or any(loader.kind != "tma" for loader in loaders):
        return None
    channels, k_step = windows[0].run, LINE_BYTES // problem.a.dtype.itemsize
    has_several = k_step < problem.guards.value(channels) < problem.guards.value(problem.depth)
    return channels if has_several and ix.content(channels) % k_step == 0 else None


def configurations(problem: Problem, target: Target) -> list[GpuMatmul]:
    guards, batch, rows, columns, depth = problem.guards, problem.batch, problem.rows, problem.columns, problem.depth
    loaders = loaders_for([problem.a], False, (*batch, rows, depth), problem.spec, guards, target)
    loaders += loaders_for(problem.b, True, (*batch, depth, columns), problem.spec, guards, target)
    epilogue = epilogue_of(problem, _atom(problem, loaders, config.LEAST_COLUMNS, target).accumulator.run("column"))
    a, b = loaders[0], max(loaders[1:], key=lambda loader: LOAD_KINDS.index(loader.kind))
    shape = config.shape_of(problem.spec, problem.a.dtype, (ix.product(batch), rows, columns, depth), guards, target)
    shape = with_loaders(shape, a, b, batch, guards, target)._replace(
        matmuls=len(problem.b),
        square_boxes=(loaders[0].has_square_boxes, any(loader.has_square_boxes for loader in loaders[1:])),
        staged_bytes=epilogue.staged[0].itemsize,
        epilogue_instructions=epilogue.instructions,
        stored_bytes=epilogue.stored_bytes,
        loaded_bytes=epilogue.loaded_bytes,
        exchanged_bytes=exchanged_bytes(epilogue.outputs),
        reduction_registers=held_registers(epilogue.outputs, epilogue.width),
        columns_per_scale=columns_per_scale(problem),
    )
    found = [GpuMatmul(problem, target, shape, tile, loaders, epilogue) for tile in cost.ranked(shape, target)]
    channels = _channels_in_a_tap(problem, loaders)
    return found if channels is None else [replace(matmul, channels=channels) for matmul in found] + found


class _Kernel:
    """What the producer and the consumers share."""

    def __init__(self, matmul: GpuMatmul) -> None:
        problem, tile, target, (a, *bs) = matmul.problem, matmul.tile, matmul.target, matmul.loaders
        kb = Builder(target, problem.wide_index, WARPGROUP_WARPS * target.warp_size * (1 + tile.consumers))
        self.kb, self.matmul = kb, matmul
        self.atom = _atom(problem, matmul.loaders, tile.width, target)
        self.is_async, self.kinds = self.atom.kind == "async", {loader.kind for loader in matmul.loaders}
        self.k_step, self.columns = LINE_BYTES // a.value.dtype.itemsize, tile.columns // len(bs)
        (below, beside), stages = tile.cluster_shape, config.stage_count(matmul.shape, tile, target)
        height, width = tile.rows * below, self.columns * beside
        self.scheduler = TileScheduler(kb, problem, height, width, self.k_step, max(1, _BAND_ROWS // height))
        self.loaded_columns = config.loaded_columns(matmul.shape, tile)
        self.step_conditions = step_conditions(matmul.loaders) if problem.spec.split_k == 1 else ()
        self.a, self.b = (
            kb.shared_matrix(name, x.value.dtype, stages, *((self.k_step, n) if x.transposed else (n, self.k_step)))
            for name, x, n in (("a_tiles", a, tile.rows), ("b_tiles", bs[0], self.loaded_columns))
        )
        self.staging = staging_buffer(kb, matmul.epilogue, WARPGROUP_WARPS * tile.consumers, tile.staging_bytes)
        self.exchange = Exchange.of(kb, matmul.epilogue.outputs, tile.consumers, tile.width // len(bs))
        readers = WARPGROUP_WARPS * tile.sharers * tile.cluster
        self.arrivals = arrivals(kb, matmul.loaders)
        self.pipeline = Pipeline(kb, "ab", stages, self.arrivals, readers * (1 if self.is_async else target.warp_size))
        self.tiles = self._tiles()
        # With ping-pong, a consumer waits at its own mbarrier until the other one has issued its last MMA.
        self.turns = kb.shared("ping_pong_mbarriers", dt.uint64, 2)
        with kb.when(all_of(tile.is_ping_pong, less(kb.thread, 2))):
            kb.call(intrinsics.MBARRIER_INIT, self.turns[kb.thread], WARPGROUP_WARPS)

    def _tiles(self) -> StridedTiles | TileQueue:
        kb, matmul, tile = self.kb, self.matmul, self.matmul.tile
        if not matmul.problem.spec.grouped:
            return StridedTiles(
                self.scheduler, matmul.blocks, tile.cluster, (0, self.columns) if tile.multicasts_a else (tile.rows, 0)
            )
        idle_warps = WARPGROUP_WARPS - 1 if self.kinds == {"tma"} else 0
        return TileQueue(self.scheduler, matmul.blocks, kb.threads - idle_warps * kb.target.warp_size)

    def program(self) -> Program:
        kb, matmul, tile = self.kb, self.matmul, self.matmul.tile
        registers = config.register_budgets(matmul.shape, tile, matmul.target)
        kb.wait_for_earlier_kernels()
        for consumes in warp_roles(kb, at_most(WARPGROUP_WARPS, kb.warp), registers, tile.cluster):
            if consumes:
                _Consumer(self, kb.let("consumer", kb.warp // WARPGROUP_WARPS - 1, bound=tile.consumers)).run()
            else:
                is_one_warp = self.kinds == {"tma"}
                is_one_thread = is_one_warp and not matmul.problem.spec.grouped  # finding a group takes a whole warp
                with (
                    kb.when(any_of(not is_one_warp, equal(kb.warp, 0))),
                    kb.when(any_of(not is_one_thread, kb.elect())),
                ):
                    self._produce(elects=not is_one_thread)
        return kb.program(matmul.blocks // tile.cluster, tile.cluster)

    def has_step(self, tile: Tile, k: Index) -> Node:
        known = self.scheduler.batch_coordinates(tile) | {"k": k}
        return all_of(*(less(ix.substitute(x, known), 0) for x in self.step_conditions))

    def step_count(self, tile: Tile) -> Index:
        """The number of a tile's steps that are not skipped."""
        kb, boxes = self.kb, self.matmul.loaders[0].boxes
        if not (boxes and self.step_conditions):
            return ix.ceil_div(tile.k_end - tile.k_begin, self.k_step)
        count = kb.variable("step_count", 0)
        for number in kb.serial("tap", self.matmul.problem.depth // boxes.run, 4):
            steps = ix.ceil_div(boxes.run, self.k_step)
            kb.assign(count, kb.select(self.has_step(tile, number * boxes.run), count + steps, count))
        return count

    def _produce(self, elects: bool) -> None:
        (a, *bs), cluster = self.matmul.loaders, self.matmul.tile.cluster
        (below, beside), size = self.matmul.tile.cluster_shape, self.loaded_columns // len(bs)
        operands = [Operand(0, a, self.a, 0, self.matmul.tile.rows, beside)]
        operands += (Operand(1 + i, b, self.b, i * self.columns, size, below) for i, b in enumerate(bs))
        producer = Producer(
            self.scheduler, operands, cluster, self.is_async and not self.kinds & _FENCED_BY_CONSUMERS, elects
        )
        cursor, channels = self.pipeline.cursor(), self.matmul.channels
        for tile in self.tiles.for_producer():
            for k in producer.steps(tile) if channels is None else producer.steps_by_channels(tile, channels):
                with self.kb.when(self.has_step(tile, k)):
                    producer.load(tile, k, cursor.stage, self.pipeline.acquire(cursor))
                    cursor.advance()
        self.kb.launch_dependents()  # the next kernel's launch overlaps the last tile's MMAs and epilogue
        if cluster > 1 or self.arrivals > 1:  # the block must outlive its copies, and its neighbours' arrivals
            self.pipeline.drain(cursor)


class _Consumer:
    """A consumer warpgroup.

    Its epilogue overlaps the next tile's main loop in one of two ways. A deferred epilogue runs one chunk after each
    step, while the tensor cores are busy. With ping-pong, the two consumers take tiles in turn.
    """

    def __init__(self, kernel: _Kernel, consumer: Index) -> None:
        kb, matmul, tile = kernel.kb, kernel.matmul, kernel.matmul.tile
        self.kernel, self.kb, self.consumer, self.matmuls = kernel, kb, consumer, len(matmul.problem.b)
        self.is_deferred = config.is_deferred(matmul.shape, tile, matmul.target)
        self.ping_pong, self.is_promoted = tile.is_ping_pong, matmul.shape.is_promoted
        self.lags = kernel.is_async and not self.is_promoted  # whether a step's MMAs still run during the next step
        self.warp = kb.let("warp_in_group", kb.warp % WARPGROUP_WARPS, bound=WARPGROUP_WARPS)
        self.first_row = consumer * tile.blocks * WARPGROUP_ROWS if tile.arrangement == "below" else 0
        self.first_column = consumer * tile.width // self.matmuls if tile.arrangement == "beside" else 0
        layout = mma.accumulator_layout(kernel.atom, tile.blocks, tile.width)
        shape = tile.blocks, layout.size // tile.blocks
        self.accumulator = kb.registers("accumulator", matmul.problem.accumulator_dtype, *shape)
        kb.fill(self.accumulator, 0)
        self.sums = kb.registers("wide_sums", dt.float64, *shape) if matmul.shape.is_widened else self.accumulator
        column_scales = config.column_scales(matmul.shape, tile, matmul.target)
        self.promotion = Promotion(kernel.scheduler, layout, self.accumulator, column_scales)
        self.results = [self.accumulator] * self.matmuls
        if matmul.epilogue.roundings:
            rounded = kb.fragment("rounded", matmul.epilogue.staged[0], *shape)
            self.results = [rounded.as_dtype(dtype) for dtype in matmul.epilogue.staged]
        spare = [config.spare_registers(matmul.shape, tile, matmul.target, x) for x in (False, self.is_deferred)]
        self.rounding = Rounding(kernel.scheduler, matmul.epilogue, layout, spare[0])
        own = consumer * WARPGROUP_WARPS + self.warp
        self.chunks = Chunks(
            kernel.scheduler, matmul.epilogue, layout, self.results, kernel.staging, kernel.exchange, own, spare[1]
        )
        self.cursor = kernel.pipeline.cursor()
        self.tiles, self.count = kernel.tiles.for_consumer(), kb.variable("tiles_begun", 0)

    def run(self) -> None:
        """Loops over the block's tiles. A deferred epilogue takes one more, empty tile to finish."""
        kb, kernel = self.kb, self.kernel
        with kb.loop(any_of(self.is_deferred, self.tiles.has_tile)):
            tile = Tile(*(kb.let(f"tile_{name}", x) for name, x in self.tiles.upcoming._asdict().items()))
            is_real = all_of(self.tiles.has_tile, less(tile.k_begin, tile.k_end))
            steps = kb.let("steps", kb.select(is_real, kernel.step_count(tile), 0))
            for is_mine in kb.either(any_of(not self.ping_pong, equal(self.count % 2, self.consumer))):
                if is_mine:
                    self._compute(tile, steps)
                else:
                    self.cursor.skip(steps)
                    self.tiles.look_ahead()
            self.tiles.advance()
            kb.assign(self.count, self.count + 1)

    def _own_steps(self, tile: Tile, steps: Index) -> tuple[Index, Index]:
        """The steps that it multiplies, and those that it skips because its group of rows ends above its own rows."""
        kb, matmul = self.kb, self.kernel.matmul
        if matmul.problem.spec.grouped != "rows" or matmul.tile.sharers == 1 or matmul.tile.arrangement != "below":
            return steps, 0
        own = kb.let("own_steps", kb.select(less(tile.row + self.first_row, tile.row_end), steps, 0))
        return own, kb.let("skipped_steps", steps - own)

    def _compute(self, tile: Tile, steps: Index) -> None:
        kb, kernel, chunks = self.kb, self.kernel, self.chunks
        top, left = kb.let("top", tile.row + self.first_row + self.warp * WARP_ROWS), tile.column + self.first_column
        steps, skipped = self._own_steps(tile, steps)
        if not self.is_deferred:
            chunks.prefetch(tile, top, left)
        may_be_empty = all_of(bool(kernel.matmul.problem.group_end or kernel.step_conditions), equal(steps, 0))
        with kb.when(any_of(not (self.is_deferred and self.lags), may_be_empty)):
            kb.fill(self.sums, 0)
        load_scales = functools.partial(self.promotion.load, tile, top, left)
        load_scales(0)
        if self.ping_pong:
            parity = (self.count // 2 + self.consumer + 1) % 2
            kb.call(intrinsics.MBARRIER_WAIT, kernel.turns[self.consumer], parity)
        last_stage = self._main_loop(steps, skipped, load_scales)
        with kb.when(all_of(self.ping_pong, equal(kb.lane, 0))):
            kb.call(intrinsics.MBARRIER_ARRIVE, kernel.turns[1 - self.consumer])
        self.rounding.prefetch(tile, top, left)  # these three overlap the last MMAs
        self.tiles.look_ahead()
        if self.is_deferred:
            chunks.prefetch(tile, top, left)
        if self.lags:
            self._wait_for(self.accumulator)
        kb.break_if(all_of(self.is_deferred, negated(self.tiles.has_tile)))
        with kb.when(all_of(self.lags, less(0, steps))):
            self._release(last_stage)
        for i in kb.unroll("i", ix.content(self.sums.size)) if self.sums is not self.accumulator else ():
            kb.store(self.accumulator[i], casts.cast(self.sums[i], self.accumulator.dtype))
        if kernel.matmul.epilogue.roundings:
            self.rounding.apply(tile, top, left, self.accumulator, self.results)
        chunks.begin(tile, top, left)
        with kb.loop(all_of(not self.is_deferred, chunks.is_pending)):
            chunks.finish_one()

    def _main_loop(self, steps: Index, skipped: Index, load_scales: Callable[[Index], None]) -> Index:
        """Multiplies a tile's stages along K, and gives the last one. If the MMAs lag, that one is not yet released."""
        kb, kernel, cursor = self.kb, self.kernel, self.cursor
        step, previous = kb.variable("step", 0), kb.variable("previous_stage", 0)
        has_chunk = all_of(self.is_deferred, self.chunks.is_pending)
        with kb.loop(any_of(less(step, steps + skipped), has_chunk)):
            with kb.when(any_of(not self.is_deferred and skipped == 0, less(step, steps))):
                load_scales(step + 1)
                kernel.pipeline.wait(cursor)
                if kernel.is_async and kernel.kinds & _FENCED_BY_CONSUMERS:
                    kb.call(intrinsics.PROXY_FENCE)
                if self.is_promoted:
                    self._multiply_and_promote()
                else:
                    self._multiply(self.sums, less(0, step) if self.lags else TRUE)
                    if self.lags:
                        kb.call(intrinsics.MMA_WAIT, 1)
                    with kb.when(any_of(not self.lags, less(0, step))):
                        self._release(previous if self.lags else cursor.stage)
                kb.assign(previous, cursor.stage)
                cursor.advance()
            with kb.when(all_of(skipped != 0, less(step, skipped))):
                kernel.pipeline.wait(cursor)
                self._release(cursor.stage)
                cursor.advance()
            with kb.when(has_chunk):
                self.chunks.finish_one()
            kb.assign(step, step + 1)
        return previous

    def _multiply(self, accumulator: Buffer, accumulates: Node, first_block: int = 0) -> None:
        kb, kernel, (a, b, *_) = self.kb, self.kernel, self.kernel.matmul.loaders
        top = self.first_row + first_block * WARPGROUP_ROWS + mma.first_row(kernel.atom, self.warp)
        width = kernel.matmul.tile.width // self.matmuls
        operands = (
            SharedOperand(kernel.a, self.cursor.stage, a.transposed, lambda row: top + row),
            SharedOperand(kernel.b, self.cursor.stage, b.transposed, lambda n: self._in_b(*ix.divide(n, width))),
        )
        unrolled_by = 2 if kernel.atom.kind == "simt" else 4
        with kb.mma_group(kernel.is_async):
            mma.multiply_tiles(kb, kernel.atom, accumulator, *operands, kernel.k_step, accumulates, unrolled_by)

    def _in_b(self, which: Index, column: Index) -> Index:
        return which * self.kernel.columns + self.first_column + column

    def _multiply_and_promote(self) -> None:
        """Runs a step for a few blocks of 64 rows at a time, so that they share the registers for its sums."""
        (blocks, size), matmul = map(ix.content, self.accumulator.shape), self.kernel.matmul
        at_once = config.promoted_blocks(matmul.shape, matmul.tile)
        sums = self.kb.registers("step_sums", self.accumulator.dtype, at_once, size)
        for first in range(0, blocks, at_once):
            self._multiply(sums, FALSE, first)
            if self.kernel.is_async:
                self._wait_for(sums)
            if first + at_once == blocks:
                self._release(self.cursor.stage)
            self.promotion.add(first, sums)

    def _wait_for(self, accumulator: Buffer) -> None:
        self.kb.call(intrinsics.MMA_WAIT, 0)
        self.kb.call(intrinsics.FENCE_REGISTERS, accumulator)

    def _release(self, stage: Index) -> None:
        kernel, by_threads = self.kernel, not self.kernel.is_async
        kernel.pipeline.release(stage, by_threads, by_threads and "tma" in kernel.kinds, kernel.matmul.tile.cluster)
