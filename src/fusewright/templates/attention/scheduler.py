"""The tile scheduler: which rows a tile has, and which steps along the streamed side it needs."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import ANY_KEPT, KEY, MASK_BLOCK, MAX_SEQUENCE_LENGTH, PARTIAL, VALUE
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.kernel.logic import all_of, any_of, at_most, less
from fusewright.kernel.mma import WARPGROUP_ROWS
from fusewright.ops.pointwise import mapped
from fusewright.templates.attention.scores import Coordinates, ScoreMaths

#: The heads whose streamed operands take this many bytes run at the same time, so that those stay in the cache.
_CACHED_BYTES = 1 << 24


class Tile(NamedTuple):
    """Tile `number` of the stationary side of one sequence and head.

    The sequence begins at `start` in memory. Results are stored up to the position `room`, and are zero from the
    `length` on. A row at position p sees the streamed positions from p + low to p + high, if the spec has those limits.
    """

    b: Index
    h: Index
    split: Index
    number: Index
    room: Index
    start: Index
    length: Index
    streamed_length: Index
    low: Index
    high: Index


class Span(NamedTuple):
    """The first and the last position of some rows, and the steps that they need."""

    top: Index
    bottom: Index
    begin: Index = 0
    end: Index = 0


class TileScheduler:
    """A layer is one split of one head, or of a group of heads. Several run together, longest tiles first."""

    def __init__(self, maths: ScoreMaths, rows: int, step: int) -> None:
        kb, problem, spec, guards = maths.kb, maths.problem, maths.spec, maths.problem.guards
        self.kb, self.maths, self.problem, self.spec, self.rows, self.step = kb, maths, problem, spec, rows, step
        (batch, heads, *lengths), joined = spec.grid, problem.packed_heads * problem.chained_heads
        self._is_ragged, all_rows = bool(spec.starts[spec.side]), lengths[spec.side] * problem.packed_heads
        # Sequences that lie end to end may each need one more tile.
        down = all_rows // rows + batch if self._is_ragged else ix.ceil_div(all_rows, rows)
        layers = (1 if self._is_ragged else batch) * (heads // joined) * spec.split_kv
        row_bytes = (problem.head_size(0) + problem.head_size(1)) * problem.dtype.itemsize * problem.chained_heads
        if problem.shared is None:
            cached = guards.maximum(_CACHED_BYTES // (lengths[1 - spec.side] * row_bytes), 1)
            together = guards.minimum(layers, cached * (1 if spec.side else spec.group // joined) * spec.split_kv)
        else:
            together = self._sharing_together(layers, down, row_bytes)
        self.count, self.together = layers * down, together
        self.streamed = kb.parameter("streamed_positions", lengths[1 - spec.side])
        size = functools.partial(kb.parameter, least=1)
        self._layers, self._together = size("layers", layers), size("layers_together", together)
        self.down, self._heads = size("tiles_down", down), size("heads", heads // joined)
        self._splits, self._batch = size("splits", spec.split_kv), size("sequences", batch)
        self._length = size("stationary_positions", lengths[spec.side])
        side = spec.side
        given = spec.starts[side], spec.lengths[side], spec.lengths[1 - side], *problem.window
        self._per_sequence = dict(zip(Tile._fields[-5:], given, strict=True))
        limit = MAX_SEQUENCE_LENGTH
        #: What every tile has in the fields that do not vary, and the names of those that do.
        self.common = Tile(0, 0, 0, 0, self._length, 0, self._length, self.streamed, -limit, limit)
        varies = {"b": True, "h": True, "number": True, "split": spec.split_kv > 1, "room": self._is_ragged}
        self.varying = [name for name, does in (varies | self._per_sequence).items() if does]

    def _sharing_together(self, layers: Index, down: Index, row_bytes: int) -> Index:
        """How many layers of a single-pass backward kernel run together. Their sums of dQ stay in the cache too.

        The more there are, the further apart two tiles of one layer start, and the less the second waits for the first.
        A mask halves that distance, and its longest tiles must start two waves before the end.
        """
        problem, guards = self.problem, self.problem.guards
        row_bytes += max(problem.head_size(0), WARPGROUP_ROWS) * dt.float32.itemsize * problem.chained_heads
        wanted = _CACHED_BYTES // (ix.ceil_div(self.spec.grid[2], self.step) * self.step * row_bytes)
        if any((self.spec.mask, *self.spec.window)):
            side = guards.maximum(down, ix.ceil_div(self.spec.grid[2], self.rows))
            wanted = guards.maximum(2 * wanted, 2 * self.kb.target.sm_count // side)
        return ix.ceil_div(layers, guards.maximum(layers // guards.maximum(wanted, 1), 1))

    def sequence(self, b: Index) -> Tile:
        """A tile with the fields that follow from its sequence."""
        fields = {name: self.maths.integer(name, x, Coordinates(b)) for name, x in self._per_sequence.items() if x}
        return self.common._replace(b=b, **fields)

    def locate(self, number: Index) -> Tile:
        kb, problem = self.kb, self.problem
        first = kb.let("first_layer", number // (self._together * self.down) * self._together)
        rest = kb.let("in_layers", number - first * self.down)
        count = kb.let("layer_count", kb.minimum(self._together, self._layers - first))
        slot = kb.let("slot", kb.divide(rest, count))
        layer, split = kb.let("layer", first + rest - slot * count), 0 * number
        if self.spec.split_kv > 1:
            layer, split = (kb.let("in_splits", x) for x in ix.divide(layer, self._splits))
        # Most masks are causal too, so that the last queries have the most keys. A shared dQ needs the keys in order.
        if problem.shared is None and (problem.window[1] or (self.spec.mask and not self.spec.side)):
            slot = self.down - 1 - slot
        b, head = (kb.let("in_batch", x) for x in ix.divide(layer, self._heads))
        room = self._length
        if self._is_ragged:
            b, slot, room = self._in_ragged_batch(number, slot)
        head *= problem.packed_heads * problem.chained_heads
        tile = self.sequence(b)
        return tile._replace(h=head, split=split, number=kb.let("tile_in_head", slot, MAX_SEQUENCE_LENGTH), room=room)

    def layer(self, tile: Tile) -> Index:
        """The number of a tile's layer, if nothing is split, packed or ragged."""
        return tile.b * self._heads + tile.h // self.problem.chained_heads

    def _in_ragged_batch(self, number: Index, slot: Index) -> tuple[Index, Index, Index]:
        """Sequence b has the tiles from start // rows + b on, which are always enough."""
        kb = self.kb

        def first_slot(start: Index, b: Index) -> Index:
            return start * self.problem.packed_heads // self.rows + b

        self.sequence(number % self._batch)  # so that each one is checked, even if the search would pass it by
        b = kb.last_where("sequence", self._batch, lambda b: at_most(first_slot(self.sequence(b).start, b), slot))
        start, end = self.sequence(b).start, kb.variable("sequence_end", self._length)
        with kb.when(less(b + 1, self._batch)):
            kb.assign(end, self.sequence(b + 1).start)
        return b, kb.let("slot", kb.maximum(0, slot - first_slot(start, b))), end - start

    def coordinates(self, tile: Tile, row: Index, chained_head: Index = 0, streamed: Index = 0) -> Coordinates:
        """The coordinates of a score in one of a tile's rows."""
        position, packed_head = ix.divide(tile.number * self.rows + row, self.problem.packed_heads)
        return Coordinates(tile.b, tile.h + packed_head + chained_head, position, streamed)

    def in_memory(self, slot: int, at: Coordinates) -> dict[str, Index]:
        """Where an operand's row lies, for a position within the sequence's length."""
        spec, maths, operand = self.spec, self.maths, self.problem.operands[slot]
        side = int(operand in (KEY, VALUE))
        batch, row = at.b, at.stationary if slot < 2 else at.streamed
        if self.problem.is_paged(slot):
            batch, row = maths.integer("page", spec.pages[operand - KEY], at), row % self.problem.page_size(slot)
        elif start := spec.start_in(operand):
            batch, row = 0, maths.integer("start", start, at) + row
        return {"batch": batch, "head": at.h // (spec.group if side else 1), "row": row}

    def define_result_row(self, tile: Tile, at: Coordinates) -> None:
        """Defines the variables with which the outputs address a row."""
        self.kb.define("split", tile.split)
        batch, head = 0 if self._is_ragged else tile.b, at.h // self.problem.chained_heads
        self.maths.define_axes([batch, head, tile.start + at.stationary])

    def whole_span(self, tile: Tile) -> Span:
        """The steps that the lengths and the window leave to all of a tile's splits together."""
        kb, (low, high), step = self.kb, self.problem.window, self.step
        top = self.coordinates(tile, 0).stationary
        bottom = kb.let("bottom", kb.minimum(self.coordinates(tile, self.rows - 1).stationary, tile.length - 1))
        first, last = 0 * top, self.streamed
        if self.problem.skips:
            first = kb.let("first", kb.maximum(0, top + tile.low)) if low else 0
            limit = kb.minimum(tile.streamed_length, bottom + tile.high + 1) if high else tile.streamed_length
            last = kb.let("last", kb.select(at_most(top, bottom), limit, 0))
        begin = kb.let("begin", first // step)
        end = kb.let("end", kb.select(less(first, last), (last + step - 1) // step, begin))
        return Span(top, bottom, begin, end)

    def span(self, tile: Tile) -> Span:
        kb, (top, bottom, begin, end) = self.kb, self.whole_span(tile)
        if self.spec.split_kv > 1:
            each = kb.let("steps_each", (end - begin + self._splits - 1) // self._splits)
            begin = kb.let("begin", begin + tile.split * each)
            end = kb.let("end", kb.minimum(end, begin + each))
        return Span(top, bottom, begin, end)

    @property
    def has_block_mask(self) -> bool:
        return bool(self.spec.mask) and self.problem.skips

    def block_mask(self, tile: Tile, span: Span, chained_head: Index, step: Index) -> Node:
        """The bits ANY_KEPT and PARTIAL of the mask's blocks that a step covers."""
        kb, packed = self.kb, self.problem.packed_heads
        if not self.has_block_mask:
            return constant(ANY_KEPT | PARTIAL if self.spec.mask else ANY_KEPT, dt.int32)
        found = kb.registers("block_mask", dt.int32, 1)[0]
        kb.store(found, 0)
        last = kb.let("last", kb.minimum((step + 1) * self.step - 1, tile.streamed_length - 1))
        # Some blocks may repeat, so that no load waits for a branch.
        for down in kb.unroll("down", -(-(self.rows // packed) // MASK_BLOCK) + (packed > 1)):
            for across in kb.unroll("across", -(-self.step // MASK_BLOCK)):
                for head in kb.serial("packed_head", packed, unrolled_by=8):
                    stationary = kb.let("stationary", kb.minimum(span.top + down * MASK_BLOCK, span.bottom))
                    streamed = kb.let("streamed", kb.minimum(step * self.step + across * MASK_BLOCK, last))
                    at = Coordinates(tile.b, tile.h + chained_head + head, stationary, streamed)
                    (bits,) = self.maths.compute("block", [self.spec.block_mask or constant(ANY_KEPT, dt.int32)], at)
                    kb.update(found, "bitwise_or", bits)
        return found

    def is_cut(self, tile: Tile, span: Span, step: Index) -> Node:
        """Whether the sliding window or the sequence's end cuts through a step."""
        (low, high), first, last = self.problem.window, step * self.step, (step + 1) * self.step - 1
        before = all_of(bool(low), less(first, span.bottom + tile.low))
        return any_of(before, all_of(bool(high), less(span.top + tile.high, last)), at_most(tile.streamed_length, last))

    def is_in_range(self, tile: Tile, position: Index, first: Index, column: Index) -> Node:
        """Whether the lengths and the window keep the streamed position first + column.

        Only `column` differs among a row's scores, so each one takes a comparison with a constant.
        """
        kb, (low, high) = self.kb, self.problem.window
        limit = kb.minimum(position + tile.high, tile.streamed_length - 1) if high else tile.streamed_length - 1
        last = kb.let("last", kb.select(less(position, tile.length), limit, -1))
        least = kb.let("least_column", position + tile.low - first) if low else None
        return all_of(at_most(column, kb.let("last_column", last - first)), least is None or at_most(least, column))


def has_bit(flags: Node, bit: int) -> Node:
    return mapped("not_equal", mapped("bitwise_and", flags, constant(bit, flags.dtype)), constant(0, flags.dtype))
