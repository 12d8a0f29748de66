"""Groups of consecutive tokens, each given by its first row, as in a mixture of experts."""

from __future__ import annotations

from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.nodes.call import integers_of
from fusewright.ir import dtypes as dt
from fusewright.ir.index import Index
from fusewright.ops import casts, linalg, number, reductions, views
from fusewright.ops.array import Array
from fusewright.ops.creation import full, iota
from fusewright.ops.elementwise import where


class Groups:
    """Each group ends where the next one starts, and the last at the last row. Earlier rows are in no group."""

    def __init__(self, name: str, offsets: Array, rows: Index) -> None:
        starts = casts.convert(integers_of(name, offsets), dt.int64)
        if starts.extents[0] == 0:
            raise GraphError(f"{name} is empty. Give it an offset for each group.")
        self.count, self.rows, self.first = starts.extents[0], rows, starts[0]
        bounds = views.concat([starts, full(1, number.wrap(rows), dtype=dt.int64)])
        rule = f"{name} must not decrease, and must lie in [0, tokens]."
        #: The checked start of each group, and then the end of the last.
        self.bounds = linalg.checked_ends(bounds, number.wrap(rows), rule)

    def _limits(self) -> tuple[Array, Array]:
        """The starts and the ends, as columns."""
        starts, ends = (views.sliced(self.bounds, 0, at, self.count)[:, None] for at in (0, 1))
        return starts, ends

    def _row(self) -> Array:
        return iota((1, self.rows), 1)

    def sizes(self) -> Array:
        starts, ends = self._limits()
        return views.squeeze(ends - starts, 1)

    def members(self) -> Array:
        """A mask [groups, rows] of whether each row belongs to each group."""
        starts, ends = self._limits()
        inside: Array = (starts <= self._row()) & (self._row() < ends)
        return inside

    def of_rows(self) -> Array:
        """Each row's group, or -1."""
        starts, _ = self._limits()
        group: Array = reductions.sum(starts <= self._row(), 0) - 1
        return group

    def padded_rows(self, multiple: int) -> Array:
        """Where each row would lie, if each group were padded to a multiple of rows. A row in no group gets 0."""
        starts, ends = self._limits()
        padding = where(ends <= self._row(), (starts - ends) % multiple, 0)
        place = iota([self.rows], 0) - self.bounds[0]
        padded: Array = where(place < 0, 0, place + reductions.sum(padding, 0))
        return padded
