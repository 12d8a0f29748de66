"""The consumer warps of the single-pass backward kernel."""

from __future__ import annotations

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import DP, KEPT, SCORE, WEIGHT, givens_in
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import toposort, with_replacements
from fusewright.ir.index import Index
from fusewright.ir.nodes import Map, Node
from fusewright.kernel import intrinsics, mma
from fusewright.kernel.ir import Element
from fusewright.kernel.logic import FALSE, TRUE, all_of, at_most, equal, less, negated
from fusewright.kernel.mma import WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_WARPS, MmaRequest, SharedOperand
from fusewright.ops import quick
from fusewright.templates.attention.consumer import Consumer
from fusewright.templates.attention.pipelines import ENDS_ALL, ENDS_TILE, Pipelines
from fusewright.templates.attention.scheduler import TileScheduler
from fusewright.templates.attention.scores import ONE
from fusewright.templates.attention.single_pass.dq import ADDS_AND_FINISHES, LEAVES, DqSums

#: The slots of the operands that dQ, dK and dV weigh.
_K, _Q, _DO = 0, 2, 3


class SinglePassConsumer(Consumer):
    """Each warpgroup multiplies the dS of both by K, for half of a step's dQ."""

    def __init__(self, scheduler: TileScheduler, pipelines: Pipelines, warp: Index, dq: DqSums) -> None:
        target, dtype = scheduler.kb.target, scheduler.problem.dtype
        request = MmaRequest("async", (dtype, dtype), dq.columns, (True, True))
        self.dq, self.dq_atom = dq, code_generator(target).mma_atom(request, target)
        super().__init__(scheduler, pipelines, warp, mma.accumulator_layout(self.dq_atom, 1, dq.columns))
        group, splits_rows = warp // WARPGROUP_WARPS, self.config.step > WARPGROUP_ROWS
        self.dq_top: Index = group * WARPGROUP_ROWS if splits_rows else 0
        self.dq_left: Index = 0 if splits_rows else group * dq.columns
        self.ds_cursor, self.dq_cursor = dq.ds_pipeline.cursor(), dq.pipeline.cursor()

    def run(self) -> None:
        kb, is_first = self.kb, self.kb.variable("begins_tile", 1)
        begins = less(0, is_first)
        with kb.loop(negated(self._has(ENDS_ALL))):
            self._wait_for_operands(begins)
            for slot in self.problem.score_matmuls:
                self._multiply_for_scores(range(slot, slot + 1))
            self._read_step()
            with kb.when(begins):
                self._begin_tile()
            roots = self._exponentiate_early()
            kb.call(intrinsics.MMA_WAIT, 0)
            for scores in self.scores:
                kb.call(intrinsics.FENCE_REGISTERS, scores)
            self._prepare_weights(self._weight_values(roots))
            self._pass_on(self._multiply_gradients(negated(begins)))
            with kb.when(self._has(ENDS_TILE)):
                self._release(_K, self.stationary)
                self.stationary.advance()
                self._finish(self.count - 1, self.state)
            kb.assign(is_first, self.flags // ENDS_TILE % 2)
            self.cursor.advance()

    def _exponentiate_early(self) -> list[Node]:
        """Replaces S by the softmax's weight while dP runs, if nothing else needs S. Gives what is left to compute."""
        kb, roots, scores = self.kb, self.maths.value_roots, self.scores[0]
        found = [x for x in toposort(roots) if isinstance(x, Map) and x.primitive is quick.VARIANTS["exp2 weight"]]
        if len(found) != 1 or SCORE in toposort(roots, found) or givens_in(found) & {SCORE, DP, KEPT} != {SCORE}:
            return roots
        kb.call(intrinsics.MMA_WAIT, 1)
        kb.call(intrinsics.FENCE_REGISTERS, scores)
        for score in self._each_score(found, tests=False):
            kb.store(scores[score.register], self.maths.per_score("p", found, score.at, score.known)[0])
        kb.call(intrinsics.FENCE_REGISTERS, scores)
        return with_replacements(roots, {found[0]: WEIGHT})

    def _multiply_gradients(self, accumulates: Node) -> Buffer:
        """Issues dV, which hides the exchange of dS, then dQ, and then dK, which hides the stores of dQ's term."""
        kb, dq = self.kb, self.dq
        term = kb.registers("dq_term", dt.float32, 1, self.writer.layouts[_K].size)
        for slot, sums in self.sums.items():
            kb.call(intrinsics.FENCE_REGISTERS, sums)
            kb.call(intrinsics.FENCE_REGISTERS, self.weights[slot])
        if _DO in self.sums:
            self._multiply_streamed(_DO, accumulates)
        self._share_ds()
        dq.ds_pipeline.wait(self.ds_cursor)
        with kb.mma_group(True):
            a = SharedOperand(dq.ds, 0, True, lambda row: self.dq_top + row)
            b = SharedOperand(self.pipelines.matrices[_K], self.stationary.stage, True, lambda n: self.dq_left + n)
            mma.multiply_tiles(kb, self.dq_atom, term, a, b, self.config.rows, FALSE)
        self._multiply_streamed(_Q, accumulates)
        return term

    def _multiply_streamed(self, slot: int, accumulates: Node) -> None:
        kb, b = self.kb, SharedOperand(self.pipelines.matrices[slot], self.cursor.stage, transposed=True)
        with kb.mma_group(True):
            mma.multiply_tiles(
                kb, self.atoms[slot], self.sums[slot], self.weights[slot], b, self.config.step, accumulates
            )

    def _pass_on(self, term: Buffer) -> None:
        """Waits for the step's MMAs, and does with dQ's term what the stage's warp asks for."""
        kb, dq = self.kb, self.dq
        dq.pipeline.wait(self.dq_cursor)
        action, step = (kb.let("dq_action", dq.actions[self.dq_cursor.stage, field]) for field in range(2))
        kb.call(intrinsics.MMA_WAIT, 1)
        kb.call(intrinsics.FENCE_REGISTERS, term)
        dq.ds_pipeline.release(0, False, False)
        self.ds_cursor.advance()
        with kb.when(all_of(dq.may_be_empty, at_most(dq.steps, self.step))):  # K may hold NaN where it is masked
            kb.fill(term, 0)
            kb.call(intrinsics.FENCE_REGISTERS, term)  # so that this stays a branch
        with kb.when(equal(action, LEAVES)):
            for number in kb.unroll("vector_number", ix.content(term.size) // 4):
                for lane in kb.vector(4):
                    kb.store(self._staged(number, lane), term[4 * number + lane])
            dq.pipeline.release(self.dq_cursor.stage, True, True)
        self._wait_for_sums(self.cursor, TRUE)
        if _DO not in self.sums:
            self._release(_DO, self.cursor)
        with kb.when(less(LEAVES, action)):
            self._finish_dq(term, step, equal(action, ADDS_AND_FINISHES))
        self.dq_cursor.advance()

    def _share_ds(self) -> None:
        kb, dq, atom = self.kb, self.dq, self.atoms[_Q]
        barrier, words = dq.ds_pipeline.acquire(self.ds_cursor), kb.words(self.weights[_Q])
        row, left = self.warp * WARP_ROWS + kb.lane % WARP_ROWS, kb.lane // WARP_ROWS * (atom.k // 2)
        for number in kb.unroll("k_step", self.config.step // atom.k):
            kb.call(intrinsics.STORE_MATRICES, dq.ds.at(0, row, number * atom.k + left), words, 4 * number)
        kb.call(intrinsics.PROXY_FENCE)
        kb.call(intrinsics.MBARRIER_ARRIVE, barrier)

    def _staged(self, number: Index, lane: Index) -> Element:
        return self.dq.tiles[self.dq_cursor.stage, number, self.warp * self.kb.target.warp_size + self.kb.lane, lane]

    def _finish_dq(self, term: Buffer, step: Index, adds: Node) -> None:
        kb, layout, tile, problem = self.kb, self.writer.layouts[_K], self.tile, self.problem
        with kb.when(adds):
            for number in kb.unroll("vector_number", ix.content(term.size) // 4):
                earlier = kb.registers("earlier", dt.float32, 4)
                for lane in kb.vector(4):
                    kb.store(earlier[lane], self._staged(number, lane))
                for i in kb.unroll("i", 4):
                    kb.update(term[4 * number + i], "add", earlier[i])
        self.dq.pipeline.release(self.dq_cursor.stage, True, True)
        top = self.dq_top + self.warp % WARPGROUP_WARPS * WARP_ROWS + layout.origin("row", kb.lane)
        finish = problem.spec.results[self.writer.results[_K]].finish or ONE
        for i in kb.unroll("i", layout.count("row")):
            place = self.scheduler.coordinates(
                tile, 0, self._chained_head, step * self.config.step + top + layout.offset("row", i)
            )
            self.maths.define_axes([place.b, place.h, place.streamed])
            (scale,) = self.maths.compute("dq_scale", [finish], place)
            has_room = kb.value("row_test", less(place.streamed, tile.streamed_length))
            self.writer.write_row(_K, term, i, scale, TRUE, has_room, self.dq_left)
