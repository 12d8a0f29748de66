"""A GPU's decode attention. Each warp runs its own online softmax over some of a tile's steps.

A warp keeps two slabs of K and V in flight, and reloads each as soon as it has used it. The scores are Q K^T, and the
sums are V^T P^T, whose rows are the head's columns. So a tile of up to eight rows needs only half of that MMA.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import SCORE, WEIGHT
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import KernelCode
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.kernel import intrinsics, mma
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Program
from fusewright.kernel.layout import Layout
from fusewright.kernel.logic import TRUE, all_of, equal, less, where
from fusewright.kernel.mma import WARP_ROWS, Mma, MmaRequest
from fusewright.ops import casts
from fusewright.ops.pointwise import mapped
from fusewright.schedule.nest import PARALLEL
from fusewright.templates.attention.rows import RowState
from fusewright.templates.attention.scheduler import Span, Tile
from fusewright.templates.attention.scores import MINUS_INFINITY, Coordinates
from fusewright.templates.decode import problem as decode
from fusewright.templates.decode.combine import FLOATS_A_VECTOR, Combiner, Partials
from fusewright.templates.decode.operands import Lines, Operand
from fusewright.templates.decode.problem import Problem
from fusewright.templates.decode.scheduler import DecodeScheduler
from fusewright.templates.interface import Configured

#: The warps of a block. A large one keeps enough loads in flight for an SM, and always fits its registers.
_SMALL_BLOCK, _LARGE_BLOCK = 4, 8
#: With this many tiles for each SM, a tile has one warp.
_MANY_TILES = 32
#: For tiles of up to eight rows and 16-bit heads up to each size, how many warps fit an SM without spills.
_RESIDENT_WARPS = {64: 16, 128: 12}


@dataclass(frozen=True)
class GpuDecode(Configured):
    problem: Problem
    warps: int
    cluster: int
    step: int

    @property
    def pattern(self) -> str:
        splits = self.problem.spec.split_kv * self.cluster * self.warps
        return f"{self.problem.rows}x{self.step} split-KV {splits} decode attention"

    def build(self, name: str) -> KernelCode:
        return code_generator(self.target).generate(_Kernel(self).program(), name)


def _resident_warps(problem: Problem) -> int:
    size = max(map(problem.head_size, (2, 3)))
    is_small = problem.dtype.bits == 16 and problem.rows <= WARP_ROWS // 2
    return next((warps for most, warps in _RESIDENT_WARPS.items() if is_small and size <= most), _LARGE_BLOCK)


def _warps(problem: Problem, cluster: int, target: Target) -> int:
    """A large block may take a whole SM, so it is used only where its one or two waves are nearly full."""
    spec, guards, sms = problem.spec, problem.guards, target.sm_count
    blocks = decode.tile_count(spec, problem.rows) * spec.split_kv * cluster
    if cluster > decode.EVEN_CLUSTER and decode.is_short(spec, guards):
        return _SMALL_BLOCK  # which also leaves room for the blocks of the kernels before and after
    if guards.at_most(blocks, sms) or (guards.at_most(7 * sms, 4 * blocks) and guards.at_most(blocks, 2 * sms)):
        return _LARGE_BLOCK
    return 1 if guards.at_most(_MANY_TILES * sms, blocks) else _SMALL_BLOCK


def configurations(problem: Problem, target: Target) -> list[GpuDecode]:
    """A narrow head takes longer steps, to keep as many bytes in flight. A short cache gains more by short steps."""
    cluster = decode.split_of(problem.spec, problem.args, problem.guards, target).cluster
    is_narrow = max(decode.line_bytes(problem.args, problem.guards)) <= LINE_BYTES
    step = 2 * WARP_ROWS if is_narrow and not decode.is_short(problem.spec, problem.guards) else WARP_ROWS
    sizes = dict.fromkeys((_warps(problem, cluster, target), _LARGE_BLOCK, _SMALL_BLOCK))
    return [GpuDecode(problem, target, warps, cluster, step) for warps in sizes]


class _Steps:
    """Walks one warp's live steps. Its lanes scan the mask for one step each."""

    def __init__(self, scheduler: DecodeScheduler, tile: Tile, span: Span, first: Index, stride: Index) -> None:
        kb = self.kb = scheduler.kb
        self.scheduler, self.tile, self.span, self.stride = scheduler, tile, span, stride
        self.next = kb.variable("next_step", first - stride)
        self._unscanned = kb.variable("unscanned", first)
        self._live = kb.registers("live_steps", dt.unsigned(kb.target.warp_size), 1)[0]
        kb.store(self._live, 0)

    def advance(self) -> None:
        """After the last step, `next` is at least the span's end."""
        kb, live, unscanned, end = self.kb, self._live, self._unscanned, self.span.end
        if not self.scheduler.spec.mask:
            kb.assign(self.next, self.next + self.stride)
            return
        lanes, has_live = kb.target.warp_size, casts.cast(live, dt.bool_)
        with kb.loop(less(unscanned, end)):
            kb.break_if(has_live)
            found = kb.registers("found", dt.uint32, 1)[0]
            kb.store(found, 0)
            with kb.when(less(unscanned + kb.lane * self.stride, end)):
                step = kb.let("scanned", unscanned + kb.lane * self.stride, bound=2**31)
                for words in map(kb.words, self.scheduler.mask_runs(self.tile, self.span, step)):
                    for word in kb.unroll("word", ix.content(words.size)):
                        kb.update(found, "bitwise_or", words[word])
            kb.store(live, kb.apply(intrinsics.BALLOT, casts.cast(found, dt.bool_), dtype=live.dtype))
            kb.assign(unscanned, unscanned + lanes * self.stride)
        less_one = kb.value("less_one", mapped("subtract", live, constant(1, live.dtype)))
        below = mapped("bitwise_and", less_one, mapped("bitwise_invert", live))
        lane = kb.let("first_live", kb.apply(intrinsics.POPCOUNT, below, dtype=dt.int32))
        kb.assign(self.next, kb.select(has_live, unscanned + (lane - lanes) * self.stride, end))
        kb.update(live, "bitwise_and", less_one)


class _Kernel:
    def __init__(self, config: GpuDecode) -> None:
        problem, target, step = config.problem, config.target, config.step
        kb = Builder(target, problem.wide_index, target.warp_size * config.warps)
        self.kb, self.problem, self.config, self.scheduler = kb, problem, config, DecodeScheduler(kb, problem, step)
        request = MmaRequest("sync", (problem.dtype, problem.dtype), step, is_chained=True)
        self.atom = code_generator(target).mma_atom(request, target)
        assert self.atom.a and self.atom.b
        self.q = Operand(self.scheduler, 0, self.atom.a, "column", WARP_ROWS)
        self.k = Operand(self.scheduler, 2, self.atom.b, "column", step)
        self.v = Operand(self.scheduler, 3, self.atom.a, "row", step) if problem.weighted else None
        self.products = mma.accumulator_layout(self.atom, 1, step)
        #: The layout of the scores, without the registers that hold none of the tile's rows.
        modes = (x for x in self.products.registers if x.axis == "column" or x.stride < problem.rows)
        self.scores = Layout(self.products.lanes, tuple(modes))
        self.state = RowState(kb, "rows", self.scores, 0)
        layout, slabs = self.atom.accumulator, range(len(self.v.slabs) if self.v else 0)
        self.sums = [kb.registers("sums", dt.float32, self.v.atoms(x), layout.size) for x in slabs if self.v]
        offsets = (ix.evaluate(layout.offset("column", j), {}) for j in range(layout.count("column")))
        #: How many of a thread's columns of the sums may be rows of the tile.
        self.sum_columns = sum(offset < problem.rows for offset in offsets)
        for sums in self.sums:
            kb.fill(sums, 0)

    def program(self) -> Program:
        kb, config, scheduler = self.kb, self.config, self.scheduler
        kb.launch_dependents()
        rank, tile = ix.variable(PARALLEL["cluster"], config.cluster), scheduler.place()
        splits = self.problem.spec.split_kv
        workers = config.warps * splits * config.cluster
        worker = (kb.warp * splits + tile.split) * config.cluster + rank  # adjacent steps go to different SMs
        combiner = Combiner(scheduler, config.warps, config.cluster, rank)
        kb.wait_for_earlier_kernels()
        tile, scale = scheduler.with_sequence(tile), scheduler.maths.log2_scale()
        self._main_loop(tile, worker, workers, scale)
        self._store_partials(combiner.of_warps)
        combiner.run(tile, scale)
        return kb.program(scheduler.count, config.cluster, resident=_resident_warps(self.problem) // config.warps)

    def _main_loop(self, tile: Tile, worker: Index, workers: int, scale: Node) -> None:
        kb, scheduler, step = self.kb, self.scheduler, self.config.step
        # Wide queries, or the parts of float32 ones, would take too many registers. Each step loads those again.
        holds_q = self.problem.dtype.bits == 16 and len(self.q.slabs) == 1

        def queries(row: Index) -> tuple[Coordinates, Node]:
            place = scheduler.coordinates(tile, row)
            return place, all_of(less(row, scheduler.rows), less(place.stationary, tile.length))

        def keys(number: Index) -> Lines:
            def line(offset: Index) -> tuple[Coordinates, Node]:
                return Coordinates(tile.b, tile.h, 0, number * step + offset), less(number * step + offset, end)

            return line

        span = scheduler.whole_span(tile)
        end = kb.let("end_of_keys", kb.minimum(tile.streamed_length, span.end * step))
        steps = _Steps(scheduler, tile, span, span.begin + worker, workers)
        order = [(operand, slab) for operand in filter(None, (self.k, self.v)) for slab in range(len(operand.slabs))]
        ahead = min(2, len(order))
        steps.advance()
        for operand, slab in order[:ahead]:
            operand.load(slab, keys(kb.let("first_step", steps.next, bound=2**31)))
        if holds_q:  # it comes last, so that the scan does not wait for it
            self.q.load(0, queries)
        with kb.loop(less(steps.next, span.end)):
            current = kb.let("step", steps.next, bound=2**31)
            steps.advance()
            following = kb.let("following", steps.next, bound=2**31)
            kept = self._kept(tile, current)
            # Once a slab has been used, its registers are free for the one that is `ahead` of it.
            coming = iter([*((x, current) for x in order[ahead:]), *((x, following) for x in order[:ahead])])

            def load_next() -> None:
                (operand, slab), number = next(coming)
                operand.load(slab, keys(number))

            products = kb.registers("products", dt.float32, self.products.size)
            kb.fill(products, 0)
            for slab in range(len(self.k.slabs)):
                if not holds_q:
                    self.q.load(slab, queries)
                self._multiply_scores(slab, products)
                load_next()
            weights = self._softmax(tile, current, products, kept, scale)
            for slab in range(len(self.sums)):
                self._multiply_weights(slab, weights)
                load_next()

    def _kept(self, tile: Tile, step: Index) -> Buffer:
        """Whether each of the thread's scores counts."""
        kb, layout, scheduler = self.kb, self.scores, self.scheduler
        kept = kb.registers("is_kept", dt.bool_, layout.size)
        first = step * self.config.step + layout.origin("column", kb.lane)
        for i, j, place in self._each_score(tile, step):
            is_in_tile = less(layout.position("row", kb.lane, i), scheduler.rows)
            kb.store(kept[layout.register(i, j)], all_of(is_in_tile, scheduler.is_kept(tile, place, first)))
        return kept

    def _each_score(self, tile: Tile, step: Index) -> Iterator[tuple[Index, Index, Coordinates]]:
        """The thread's i-th row and j-th key, with their coordinates."""
        kb, layout = self.kb, self.scores
        for i, j in kb.unroll_nest(i=layout.count("row"), j=layout.count("column")):
            key = step * self.config.step + layout.position("column", kb.lane, j)
            yield i, j, self.scheduler.coordinates(tile, layout.position("row", kb.lane, i), 0, key)

    def _multiply_scores(self, slab: int, products: Buffer) -> None:
        kb, each = self.kb, self.atom.accumulator.size
        for along in kb.unroll("along", self.k.atoms(slab)):
            a = self.q.fragment(slab, along, 0)
            for n in kb.unroll("n", self.products.size // each):
                kb.emit(Mma(self.atom, products[n * each], a[0], self.k.fragment(slab, along, n)[0], TRUE))

    def _softmax(self, tile: Tile, step: Index, products: Buffer, kept: Buffer, scale: Node) -> Buffer:
        """Rescales the older sums, and gives the step's weights as one MMA operand after the other."""
        kb, problem, layout, operand = self.kb, self.problem, self.scores, self.atom.b
        assert problem.spec.logit and operand
        scores = kb.registers("s", dt.float32, layout.size)
        rescales = kb.registers("rescales", dt.float32, layout.count("row"))
        for i, j, place in self._each_score(tile, step):
            is_kept, product = kept[layout.register(i, j)], products[self.products.register(i, j)]
            logit = self.scheduler.score_value(problem.spec.logit, place, SCORE, product, is_kept)
            kb.store(scores[layout.register(i, j)], where(is_kept, logit, MINUS_INFINITY))
        self.state.online_softmax(scores, scale, rescales, subtracts_first=True)
        weights = kb.fragment("weights", problem.dtype, self.config.step // self.atom.k, operand.size)
        kb.fill(kb.words(weights), 0)
        for root in self.scheduler.maths.value_roots:
            for i, j, place in self._each_score(tile, step):
                at = layout.register(i, j)
                kb.store(scores[at], self.scheduler.score_value(root, place, WEIGHT, scores[at], kept[at]))
            run = layout.run("column")
            for i, number in kb.unroll_nest(i=layout.count("row"), run=layout.count("column") // run):
                atom, first = ix.divide(number * run, operand.count("column"))
                for lane in kb.vector(run):
                    weight = casts.cast(scores[layout.register(i, number * run + lane)], problem.dtype)
                    kb.store(weights[atom, operand.register(i, first + lane)], weight)
            self._rescale(rescales)
        return weights

    def _rescale(self, rescales: Buffer) -> None:
        """A row of the scores is a column of the sums, so its factor comes from another lane."""
        kb, layout, bits = self.kb, self.atom.accumulator, self.scores.lane_bits("row")
        for j in range(self.sum_columns):
            i, offset = ix.divide(layout.offset("column", j), 1 << len(bits))
            lane = (layout.origin("column", kb.lane) + offset) * (1 << bits.start)
            factor = kb.value("factor", kb.apply(intrinsics.FROM_LANE, rescales[i], lane))
            for sums in self.sums:
                for atom, row in kb.unroll_nest(atom=ix.content(sums.shape[0]), i=layout.count("row")):
                    kb.update(sums[atom, layout.register(row, j)], "multiply", factor)

    def _multiply_weights(self, slab: int, weights: Buffer) -> None:
        kb = self.kb
        assert self.v
        for k, atom in kb.unroll_nest(k_step=ix.content(weights.shape[0]), atom=self.v.atoms(slab)):
            kb.emit(Mma(self.atom, self.sums[slab][atom, 0], self.v.fragment(slab, atom, k)[0], weights[k, 0], TRUE))

    def _store_partials(self, partials: Partials) -> None:
        kb, state, rows, layout = self.kb, self.state, self.scheduler.rows, self.atom.accumulator
        for i in kb.unroll("i", state.rows):
            state.across_lanes("add", state.row_sum(i))
            row = self.scores.position("row", kb.lane, i)
            with kb.when(all_of(less(row, rows), equal(self.scores.origin("column", kb.lane), 0))):
                kb.store(partials.statistics[kb.warp, row, 0], state.row_max(i))
                kb.store(partials.statistics[kb.warp, row, 1], state.row_sum(i))
        for slab, sums in enumerate(self.sums):
            assert self.v
            for j, vector in kb.unroll_nest(j=self.sum_columns, run=self.v.counts[slab] // FLOATS_A_VECTOR):
                row, column = layout.position("column", kb.lane, j), self.v.column(slab, vector * FLOATS_A_VECTOR)
                with kb.when(all_of(less(row, rows), less(column, self.v.size))):
                    for lane in kb.vector(FLOATS_A_VECTOR):
                        atom, i = ix.divide(vector * FLOATS_A_VECTOR + lane, layout.count("row"))
                        kb.store(partials.sums[kb.warp, row, column + lane], sums[atom, layout.register(i, j)])
