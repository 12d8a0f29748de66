"""A GPU attention's consumer warps. The steps of all of a block's tiles are one stream to them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import DP, KEPT, SCORE, WEIGHT
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.kernel import intrinsics, mma
from fusewright.kernel.layout import Layout
from fusewright.kernel.logic import FALSE, TRUE, all_of, any_of, equal, less, negated, where
from fusewright.kernel.mma import WARP_ROWS, WARPGROUP_WARPS, MmaAtom, MmaRequest, SharedOperand
from fusewright.kernel.pipeline import Cursor
from fusewright.ops import casts
from fusewright.templates.attention.config import padded_size
from fusewright.templates.attention.pipelines import DESCRIPTIONS, ENDS_ALL, ENDS_TILE, HEAD, IS_PARTIAL, Pipelines
from fusewright.templates.attention.rows import ResultWriter, RowState
from fusewright.templates.attention.scheduler import Tile, TileScheduler
from fusewright.templates.attention.score_results import ScoreWriter
from fusewright.templates.attention.scores import MINUS_INFINITY, Coordinates


class _Score(NamedTuple):
    """A thread's i-th row and j-th column, which its `register` holds."""

    i: Index
    j: Index
    register: Index
    at: Coordinates
    known: dict[Node, Node]


class Consumer:
    def __init__(
        self, scheduler: TileScheduler, pipelines: Pipelines, warp: Index, shared: Layout | None = None
    ) -> None:
        """`shared` is the layout of a step's dQ, in a single-pass backward kernel."""
        kb, problem, config = scheduler.kb, scheduler.problem, pipelines.config
        self.kb, self.problem, self.config, self.maths = kb, problem, config, scheduler.maths
        self.scheduler, self.pipelines, self.warp = scheduler, pipelines, warp
        self.is_async = pipelines.is_async
        # An async MMA that reads what async copies wrote needs a fence after each wait.
        self.fences = self.is_async and pipelines.is_copied(2, 3)
        # The scores do not need V, so a step waits for it only before P V.
        self.waits_for_v = 3 in problem.weighted and 1 not in problem.operands
        self.score_atom = self._atom(config.step, is_chained=False)
        self.layout = mma.accumulator_layout(self.score_atom, 1, config.step)
        self.first_row = warp * WARP_ROWS + self.layout.origin("row", kb.lane)
        head_sizes = {slot: padded_size(problem, slot) for slot in sorted(problem.weighted)}
        self.atoms = {slot: self._atom(size, is_chained=True) for slot, size in head_sizes.items()}
        layouts = {slot: mma.accumulator_layout(self.atoms[slot], 1, size) for slot, size in head_sizes.items()}
        self.writer, rows = ResultWriter(scheduler, layouts | ({0: shared} if shared else {})), self.layout.count("row")
        self.score_writer = ScoreWriter(self.maths, self.layout)
        self.sums = {slot: kb.registers("sums", dt.float32, 1, layout.size) for slot, layout in layouts.items()}
        self.weights = {slot: kb.fragment("weights", problem.dtype, self.layout.size) for slot in layouts}
        for registers in (*self.sums.values(), *map(kb.words, self.weights.values())):
            kb.fill(registers, 0)
        self.scores = [kb.registers(("s", "dp")[x], dt.float32, 1, self.layout.size) for x in problem.score_matmuls]
        self.rescales = kb.registers("rescales", dt.float32, rows)
        self.per_tile = [kb.registers("tile_values", node.dtype, 1) for node in problem.hoisted["tile"]]
        self.per_row = [kb.registers("row_values", node.dtype, rows) for node in problem.hoisted["row"]]
        self.state, self.finished = (RowState(kb, x, self.layout, len(problem.reductions)) for x in ("rows", "done"))
        self.stationary = pipelines.stationary.cursor()
        self.cursor, self.behind = pipelines.streamed[2].cursor(), pipelines.streamed[2].cursor()
        self.tile = scheduler.common._replace(**{name: kb.variable(f"tile_{name}", 0) for name in scheduler.varying})
        self.count, self.step, self.flags = (kb.variable(name, 0) for name in ("tiles_begun", "step", "flags"))
        self.scale = self.maths.log2_scale()

    def _atom(self, columns: int, is_chained: bool) -> MmaAtom:
        dtype, target = self.problem.dtype, self.kb.target
        kind: mma.MmaKind = "async" if self.is_async else "sync"
        request = MmaRequest(kind, (dtype, dtype), columns, (False, is_chained), is_chained=is_chained)
        return code_generator(target).mma_atom(request, target)

    def _has(self, flag: int) -> Node:
        return less(0, self.flags // flag % 2)

    def run(self) -> None:
        """With `overlaps`, a step's P V runs during the next step's softmax, even if that is another tile's."""
        kb, config, overlaps, has_softmax = self.kb, self.config, self.config.overlaps, bool(self.problem.spec.logit)
        group, groups = self.warp // WARPGROUP_WARPS, max(config.warps // WARPGROUP_WARPS, 1)
        with kb.when(all_of(config.ping_pong, equal(group, groups - 1))):
            self._ping_pong(intrinsics.NAMED_BARRIER_ARRIVE, 0)
        is_first, was_first = kb.variable("begins_tile", 1), kb.variable("began_tile", 1)  # this step, and the last
        begins, continued = less(0, is_first), equal(was_first, 0)
        with kb.loop(negated(self._has(ENDS_ALL))):
            self._wait_for_operands(begins)
            self._ping_pong(intrinsics.NAMED_BARRIER_WAIT, group)
            self._multiply_scores()
            if overlaps:  # the very first step has no weights yet, and its sums are dropped
                self._multiply_weights(self.behind, continued, waits=not self.fences)
            self._ping_pong(intrinsics.NAMED_BARRIER_ARRIVE, (group + 1) % groups)
            self._read_step()
            with kb.when(begins):
                self._begin_tile()
            self._wait_for_scores()
            if has_softmax:
                self._softmax()
            values = self._weight_values(self.maths.value_roots)
            if has_softmax and self.pipelines.has_step_data and self._weights_use_step_data:
                self._release(2, self.cursor)
            if overlaps:
                for registers in values.values():
                    kb.call(intrinsics.FENCE_REGISTERS, registers)
                follows = any_of(less(1, self.count), negated(begins))
                self._wait_for_sums(self.behind, follows)
                with kb.when(all_of(begins, follows)):
                    self._finish(self.count - 2, self.finished)
            self._prepare_weights(values)
            if not has_softmax and 2 not in self.sums and self.pipelines.has_step_data:
                self._release(2, self.cursor)
            if not overlaps:
                self._multiply_weights(self.cursor, negated(begins), waits=True)
                self._wait_for_sums(self.cursor, TRUE)
                with kb.when(self._has(ENDS_TILE)):
                    self._finish(self.count - 1, self.state)
            kb.assign(was_first, is_first)
            kb.assign(is_first, self.flags // ENDS_TILE % 2)
            self.behind.follow(self.cursor)
            self.cursor.advance()
        if overlaps:
            self._multiply_weights(self.behind, continued, waits=True)
            self._wait_for_sums(self.behind, FALSE)
            self._finish(self.count - 1, self.state)

    def _ping_pong(self, intrinsic: intrinsics.Intrinsic, group: Index) -> None:
        if self.config.ping_pong:
            self.kb.call(intrinsic, 2 * WARPGROUP_WARPS * self.kb.target.warp_size, group + 1)

    def _release(self, slot: int, cursor: Cursor) -> None:
        pipelines = self.pipelines
        pipeline = pipelines.streamed[slot] if slot else pipelines.stationary
        pipeline.release(
            pipelines.at(slot, cursor).stage, pipelines.threads_read(slot), pipelines.threads_read_tma(slot)
        )

    def _wait_for_v(self, cursor: Cursor) -> None:
        self.pipelines.streamed[3].wait(cursor)
        if self.fences:
            self.kb.call(intrinsics.PROXY_FENCE)

    def _wait_for_operands(self, begins: Node) -> None:
        kb, pipelines = self.kb, self.pipelines
        with kb.when(begins):
            pipelines.stationary.wait(self.stationary)
        for slot in (0,) if self.config.single_buffers_dp else self.problem.score_matmuls:
            pipelines.streamed[2 + slot].wait(self.cursor)
        if self.waits_for_v and self.fences and self.config.overlaps:  # one fence serves this K and the last V
            self._wait_for_v(self.behind)
        else:
            with kb.when(any_of(self.fences, all_of(self.is_async, pipelines.is_copied(0, 1), begins))):
                kb.call(intrinsics.PROXY_FENCE)

    def _multiply_scores(self) -> None:
        """S and dP are one group, unless dP must wait for a single-buffered operand."""
        slots = self.problem.score_matmuls
        if not self.config.single_buffers_dp:
            self._multiply_for_scores(slots)
            return
        self._multiply_for_scores(slots[:1])
        self.pipelines.streamed[3].wait(self.pipelines.at(3, self.cursor))
        self._multiply_for_scores(slots[1:])

    def _multiply_for_scores(self, slots: range) -> None:
        kb, matrices, top = self.kb, self.pipelines.matrices, mma.first_row(self.score_atom, self.warp)
        unrolled_by = 16 if self.is_async else 4 if self.problem.dtype.bits == 16 else 1
        with kb.mma_group(self.is_async):
            for slot in slots:
                a = SharedOperand(matrices[slot], self.stationary.stage, position=lambda row: top + row)
                b = SharedOperand(matrices[2 + slot], self.pipelines.at(2 + slot, self.cursor).stage)
                depth = padded_size(self.problem, slot)
                mma.multiply_tiles(kb, self.score_atom, self.scores[slot], a, b, depth, FALSE, unrolled_by)

    def _wait_for_scores(self) -> None:
        kb = self.kb
        if self.is_async:
            kb.call(intrinsics.MMA_WAIT, int(self.config.overlaps))
        for scores in self.scores:
            kb.call(intrinsics.FENCE_REGISTERS, scores)
        with kb.when(self._has(ENDS_TILE)):
            self._release(0, self.stationary)
            self.stationary.advance()
        for slot in self.pipelines.streamed:
            if slot not in self.sums and not (slot == 2 and self.pipelines.has_step_data):
                self._release(slot, self.cursor)

    def _multiply_weights(self, cursor: Cursor, accumulates: Node, waits: bool) -> None:
        kb = self.kb
        if waits and self.waits_for_v:
            self._wait_for_v(cursor)
        for slot, sums in self.sums.items():
            kb.call(intrinsics.FENCE_REGISTERS, sums)
            kb.call(intrinsics.FENCE_REGISTERS, self.weights[slot])
        with kb.mma_group(self.is_async and bool(self.sums)):
            for slot, atom in reversed(self.atoms.items()):
                b = SharedOperand(self.pipelines.matrices[slot], cursor.stage, transposed=True)
                mma.multiply_tiles(kb, atom, self.sums[slot], self.weights[slot], b, self.config.step, accumulates)

    def _wait_for_sums(self, cursor: Cursor, releases: Node) -> None:
        if self.is_async:
            self.kb.call(intrinsics.MMA_WAIT, 0)
        for sums in self.sums.values():
            self.kb.call(intrinsics.FENCE_REGISTERS, sums)
        with self.kb.when(releases):
            for slot in self.sums:
                self._release(slot, cursor)

    def _read_step(self) -> None:
        """Only the lane that may release the stage for its warp reads it."""
        kb, fields = self.kb, (self.step, self.flags)
        with kb.when(equal(kb.lane, 0)):
            for position, field in enumerate(fields):
                kb.assign(field, self.pipelines.steps[self.cursor.stage, position])
        for field in fields:
            kb.assign(field, kb.apply(intrinsics.FROM_LANE, field, 0))

    def _described(self, count: Index) -> Tile:
        tiles, fields = self.pipelines.tiles, enumerate(self.scheduler.varying)
        values = {name: self.kb.let(f"its_{name}", tiles[count % DESCRIPTIONS, position]) for position, name in fields}
        return self.scheduler.common._replace(**values)

    def _begin_tile(self) -> None:
        kb, tile = self.kb, self._described(self.count)
        kb.assign_all(self.tile, tile)
        kb.assign(self.count, self.count + 1)
        kb.copy(self.finished.registers, self.state.registers)
        self.state.reset()
        self.maths.hoist("tile", Coordinates(tile.b, tile.h), [x[0] for x in self.per_tile])
        for i in kb.unroll("i", self.layout.count("row")):
            place = self.scheduler.coordinates(tile, self.first_row + self.layout.offset("row", i))
            self.maths.hoist("row", place, [x[i] for x in self.per_row], less(place.stationary, tile.length))

    def _finish(self, count: Index, state: RowState) -> None:
        self.writer.write(self._described(count), self.first_row, state, self.sums)

    @property
    def _chained_head(self) -> Index:
        return self.flags // HEAD if self.problem.chained_heads > 1 else 0

    def _place(self, row: Index, column: Index) -> Coordinates:
        """The coordinates of one of the warp's scores."""
        streamed = self.step * self.config.step + column
        return self.scheduler.coordinates(self.tile, self.warp * WARP_ROWS + row, self._chained_head, streamed)

    def _each_score(self, roots: Sequence[Node], tests: bool) -> Iterator[_Score]:
        """Loops over the thread's scores, with what the roots need of each. With `tests`, that includes KEPT."""
        kb, layout, maths, pipelines, stage = self.kb, self.layout, self.maths, self.pipelines, self.cursor.stage
        mask = self.problem.spec.mask
        used = maths.uses([*roots, mask] if tests and mask else roots)
        run, origin = layout.run("column"), layout.origin("column", kb.lane)
        columns = dict(zip(maths.hoisted("column", self.problem.hoisted["column"]), pipelines.columns, strict=True))

        def loaded(source: Node) -> Buffer:
            registers = kb.fragment("step_values", source.dtype, run)
            for lane in kb.vector(run):
                kb.store(registers[lane], source)
            return registers

        for number in kb.unroll("run", layout.count("column") // run):
            offset = layout.offset("column", number * run)
            column = origin + offset + ix.variable("lane", run)
            by_column = {node: loaded(tile[stage, column]) for node, tile in columns.items() if node in used}
            for i in kb.unroll("i", layout.count("row")):
                row = self.first_row + layout.offset("row", i)
                query, key = (column, row) if self.problem.spec.side else (row, column)
                staged = {read: loaded(x.at(stage, query, key)) for read, x in pipelines.staged.items() if read in used}
                for in_run in kb.unroll("in_run", run):
                    register, first = layout.register(i, number * run + in_run), self.step * self.config.step + origin
                    place = self.scheduler.coordinates(self.tile, row, self._chained_head, first + offset + in_run)
                    known: dict[Node, Node] = {node: x[in_run] for node, x in (by_column | staged).items()}
                    known |= maths.hoisted("tile", [x[0] for x in self.per_tile])
                    known |= maths.hoisted("row", [x[i] for x in self.per_row])
                    known |= dict.fromkeys((SCORE, WEIGHT), self.scores[0][register])
                    known[DP] = self.scores[-1][register]
                    if tests:
                        is_in_range = self.scheduler.is_in_range(self.tile, place.stationary, first, offset + in_run)
                        known[KEPT] = kb.value("kept", all_of(maths.mask(place, known), is_in_range))
                    yield _Score(i, number * run + in_run, register, place, known)

    @functools.cached_property
    def _weights_use_step_data(self) -> bool:
        """Whether the weights may read a staged bias or a column's values from K's stage.

        If not, that stage is released before the online softmax, and the producer can refill it sooner.
        """
        used = self.maths.uses(self.maths.value_roots)
        columns = (self.problem.placeholders[node] for node in self.problem.hoisted["column"])
        return not used.isdisjoint([KEPT, *columns, *self.pipelines.staged])

    def _softmax(self) -> None:
        kb, logit, scores = self.kb, self.problem.spec.logit, self.scores[0]
        assert logit
        for score in self._each_score([logit], KEPT in self.maths.uses([logit])) if logit is not SCORE else ():
            kb.store(scores[score.register], self.maths.per_score("logit", [logit], score.at, score.known)[0])
        with kb.when(self._has(IS_PARTIAL)):
            for score in self._each_score([], tests=True):
                kb.store(scores[score.register], where(score.known[KEPT], score.known[SCORE], MINUS_INFINITY))
            kb.call(intrinsics.FENCE_REGISTERS, scores)  # so that this stays a branch
        if self.pipelines.has_step_data and not self._weights_use_step_data:
            kb.call(intrinsics.FENCE_REGISTERS, scores)
            self._release(2, self.cursor)
        self.state.online_softmax(scores, self.scale, self.rescales, self.problem.dtype is dt.float32)

    def _weight_values(self, roots: Sequence[Node]) -> dict[int, Buffer]:
        """Each score's weight in each matmul, as float32. `roots` are the results' values."""
        kb = self.kb
        values = {slot: kb.registers("unrounded", dt.float32, self.layout.size) for slot in self.sums}
        held = {which: kb.registers("each", dt.float32, self.layout.size) for which in self.score_writer.outputs}
        for score in self._each_score(roots, KEPT in self.maths.uses(roots)):
            own, reductions = {which: x[score.register] for which, x in held.items()}, self.state.reductions(score.i)
            for slot, weight in self.maths.weights(score.at, score.known, reductions, roots, own).items():
                kb.store(values[slot][score.register], weight)
        for which, registers in held.items():
            self.score_writer.write(which, registers, self._place)
        return values

    def _in_operand(self, slot: int, i: Index, j: Index) -> Index:
        """Where a score's weight lies among the A operands of a matmul."""
        layout = self.atoms[slot].a
        assert layout
        number, j = ix.divide(j, layout.count("column"))
        return number * layout.size + layout.register(i, j)

    def _prepare_weights(self, values: dict[int, Buffer]) -> None:
        """Rescales the older sums, and rounds the weights. With no softmax, masked weights become 0 only now."""
        kb, layout, run, dtype = self.kb, self.layout, self.layout.run("column"), self.problem.dtype
        for slot, sums_layout in self.writer.layouts.items() if self.problem.spec.logit else ():
            for j, i in kb.unroll_nest(j=sums_layout.count("column"), i=layout.count("row")):
                kb.update(self.sums[slot][sums_layout.register(i, j)], "multiply", self.rescales[i])
        for slot, weights in self.weights.items():
            for number, i in kb.unroll_nest(run=layout.count("column") // run, i=layout.count("row")):
                for j in (number * run + lane for lane in kb.vector(run)):
                    weight = casts.cast(values[slot][layout.register(i, j)], dtype)
                    kb.store(weights[self._in_operand(slot, i, j)], weight)
        if self.problem.spec.logit or not self.weights:
            return
        with kb.when(self._has(IS_PARTIAL)):
            masks, slot = kb.fragment("masks", dt.unsigned(dtype.bits), layout.size), next(iter(self.weights))
            ones, zero = (constant(x, masks.dtype) for x in (2**dtype.bits - 1, 0))
            for score in self._each_score([], tests=True):
                kb.store(masks[self._in_operand(slot, score.i, score.j)], where(score.known[KEPT], ones, zero))
            for words in map(kb.words, self.weights.values()):
                for i in kb.unroll("word", ix.content(words.size)):
                    kb.update(words[i], "bitwise_and", kb.words(masks)[i])
                kb.call(intrinsics.FENCE_REGISTERS, words)
