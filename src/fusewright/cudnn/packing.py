"""Numbers the tokens of ragged sequences with no gaps, so that an attention's work follows the real tokens.

Each ragged tensor has its own offsets, and only a run can tell whether two agree. So the attention kernels get a start
for each operand that they read in place, and their results reach each output through a table of its rows.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.cudnn.storage import Ragged
from fusewright.ir import dtypes as dt
from fusewright.ir.attention import MAX_SEQUENCE_LENGTH
from fusewright.ir.errors import OutOfRangeError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Failure, Node
from fusewright.ops import casts, indexing, number, scans, sorting, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.attention.sequences import PackedSide
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import where
from fusewright.ops.pointwise import checked
from fusewright.ops.trace import guards


class RaggedInput(NamedTuple):
    layout: Ragged
    memory: Array  # [token, head, column]


def _gathered(x: Array, shape: Sequence[Index], *at: Array) -> Array:
    return indexing.gather(x, [views.expanded(casts.convert(item, dt.int64), shape) for item in at], shape)


def _of_sequence(x: Array, sequence: Array) -> Array:
    return _gathered(views.reshape(x, -1), sequence.extents, sequence)


def _require(ok: Array, rule: str) -> Array:
    return checked(ok, Failure(OutOfRangeError, rule))


class Packing:
    """The queries or the keys of one sdpa node. A packed array is [1, H, tokens, D], and ends in unused rows."""

    def __init__(
        self,
        side: str,
        operands: Sequence[Array],
        lengths: Array,
        total: Index | None,
        inputs: Mapping[Node, RaggedInput],
        tables: list[Node],
    ) -> None:
        """`operands` are padded, and `inputs` has those that are ragged in memory. `total` bounds the lengths' sum.

        The small arrays that are worth computing only once are added to `tables`.
        """
        self._inputs, self._tables = inputs, tables
        self._batch, _, self._longest, _ = operands[0].extents
        lengths = casts.convert(lengths, dt.int64)
        ok = (lengths >= 0) & (lengths <= number.wrap(self._longest))
        ok = _require(ok, f"seq_len_{side} must lie in [0, S].")
        tokens = self._batch * self._longest
        for found in (inputs[x.node] for x in operands if x.node in inputs):
            tokens = guards().minimum(tokens, found.memory.extents[0])
        self._tokens = guards().extent(tokens if total is None else guards().minimum(tokens, total))
        ends = scans.cumulative_sum(where(ok, lengths, 0), include_initial=True)
        room = number.wrap(self._tokens)
        ok = _require(ends <= room, f"the sum of seq_len_{side} must not exceed max_total_seq_len_{side}.")
        self._offsets = self._table(where(ok, ends, room))
        token = casts.convert(iota([self._tokens], 0), dt.int32)
        begun = views.reshaped(sorting.search(self._offsets, token, right=True), (1, 1, self._tokens, 1))
        self._exists = begun <= number.wrap(self._batch)
        self._sequence = where(self._exists, begun - 1, 0)
        position = iota(begun.extents, 2) - _of_sequence(self._offsets, self._sequence)
        self._position = where(self._exists, position, 0)

    def _table(self, x: Array, dtype: dt.DType = dt.int32) -> Array:
        x = casts.convert(x, dtype)
        self._tables.append(x.node)
        return x

    def _rows(self, layout: Ragged) -> Array:
        """Each token's row in a ragged tensor's array, or -1 if it has none."""
        start, count = (_of_sequence(x, self._sequence) for x in (layout.starts, layout.counts))
        return self._table(where(self._exists & (self._position < count), start + self._position, -1), dt.int64)

    def operands(self, padded: Sequence[Array], in_place: bool) -> tuple[list[Array], PackedSide]:
        """The attention's operands, and its option for their offsets. Those not read `in_place` are packed."""
        operands, starts = [], list[Array | None]()
        for x in padded:
            found = self._inputs.get(x.node)
            is_plain = found and found.memory.dtype is x.dtype
            if in_place and found and is_plain and guards().allows(found.memory.extents[0], MAX_SEQUENCE_LENGTH):
                operands.append(views.permute_dims(found.memory, (1, 0, 2))[None])
                starts.append(self._table(views.reshape(found.layout.starts, -1)))
            else:
                operands.append(self.packed(x))
                starts.append(None)
        return operands, PackedSide(self._offsets, self._tokens, starts)

    def packed(self, x: Array) -> Array:
        """From [B, H, S, D]."""
        shape = (1, x.extents[1], self._tokens, x.extents[3])
        head, column = iota(shape, 1), iota(shape, 3)
        if not (found := self._inputs.get(x.node)):
            return where(self._exists, _gathered(x, shape, self._sequence, head, self._position, column), False)
        rows = self._rows(found.layout)
        codes = _gathered(found.memory, shape, el.maximum(rows, 0), head, column)
        return found.layout.elements.load(where(rows >= 0, codes, False))

    def padded(self, x: Array, fill: float) -> Array:
        """To [B, H, S, D], with `fill` past each sequence's length."""
        shape = (self._batch, x.extents[1], self._longest, x.extents[3])
        first, end = (views.sliced(self._offsets, 0, at, self._batch)[:, None, None, None] for at in (0, 1))
        token = first + iota((1, 1, self._longest, 1), 2)
        inside = token < end
        found = _gathered(views.squeeze(x, 0), shape, iota(shape, 1), where(inside, token, 0), iota(shape, 3))
        return where(inside, found, fill)

    def store(self, layout: Ragged, x: Array, memory: Array) -> Array:
        """A ragged tensor's array with a packed array's tokens in it. Its other rows stay as they are."""
        rows = self._rows(layout)
        at = [el.maximum(rows, 0), iota(x.extents, 1), iota(x.extents, 3)]
        return Array(indexing.scatter(memory, layout.elements.store(x, memory), rows >= 0, at))
