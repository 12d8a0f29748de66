"""Checks on a node's operands, and the lengths and groups that some of them stand for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fractions import Fraction

from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.cudnn.strides import listed
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.index import Index
from fusewright.ops import casts, linalg, number, reductions, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.creation import full, iota
from fusewright.ops.trace import guards

#: Far above real use, and low enough that no coordinate in a padded image overflows.
_LONGEST_STEP = 2**24


def one_number(name: str, x: Array) -> Array:
    if ix.product(x.extents) != 1:
        raise GraphError(f"{name} must have one element, got dim {listed(x)}.")
    return views.reshaped(x, ())


def require_rank(rank: int, **operands: Array | None) -> None:
    for name, x in operands.items():
        if x is not None and x.ndim != rank:
            raise GraphError(f"{name} must have {rank} dimensions, got dim {listed(x)}.")


def require_dim(dim: Sequence[Index], operands: Mapping[str, Array | None]) -> None:
    for name, x in operands.items():
        if x is not None and not views.same_extents(x.extents, dim):
            raise GraphError(f"{name} must have dim {listed(dim)}, got {listed(x)}.")


def require_bounded_steps(**geometry: Sequence[int | Fraction]) -> None:
    """Refuses a window, stride, padding or dilation so large that a coordinate could overflow."""
    for name, items in geometry.items():
        if not all(-_LONGEST_STEP <= item <= _LONGEST_STEP for item in items):
            raise cudnnGraphNotSupportedError(
                f"{name} is {list(items)}, and no item may exceed {_LONGEST_STEP}. Work on the image in parts."
            )


def broadcasts(dim: Sequence[Index], whole: Sequence[Index]) -> bool:
    """Whether two dims have equally many axes, and each length of the first is 1 or the second's."""
    return len(dim) == len(whole) and all(n == 1 or guards().equal(n, own) for n, own in zip(dim, whole, strict=True))


def summed_to_dim(x: Array, dim: Sequence[Index]) -> Array:
    """The sum over the axes that have length 1 in `dim`."""
    return reductions.summed_to(x, [1 if n == 1 else own for n, own in zip(dim, x.extents, strict=True)])


def integers_of(name: str, x: Array) -> Array:
    """Checks that x is a vector of integers, and drops its axes of length 1."""
    if x.dtype.kind not in "iu" or sum(length != 1 for length in x.extents) > 1:
        raise GraphError(f"{name} must be integers along one axis, got {x.dtype}{listed(x)}.")
    return views.reshaped(x, [ix.product(x.extents)])


def lengths_from(name: str, cumulative: Array) -> Array:
    """The B lengths whose B + 1 prefix sums are given."""
    sums = casts.convert(integers_of(name, cumulative), dt.int64)
    if not guards().at_most(1, sums.extents[0]):
        raise GraphError(f"{name} is empty. Give it B + 1 prefix sums of the lengths.")
    batch = guards().extent(sums.extents[0] - 1)
    return el.subtract(views.sliced(sums, 0, 1, batch), views.sliced(sums, 0, 0, batch))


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
        # The starts and the ends are columns, and the row numbers are a row.
        self._starts, self._ends = (views.sliced(self.bounds, 0, at, self.count)[:, None] for at in (0, 1))
        self._row = iota((1, rows), 1)

    def sizes(self) -> Array:
        return views.squeeze(self._ends - self._starts, 1)

    def members(self) -> Array:
        """A mask [groups, rows] of whether each row belongs to each group."""
        return el.bitwise_and(self._starts <= self._row, self._row < self._ends)

    def of_rows(self) -> Array:
        """Each row's group, or -1."""
        return el.subtract(reductions.sum(self._starts <= self._row, 0), 1)

    def padded_rows(self, multiple: int) -> Array:
        """Where each row would lie, if each group were padded to a multiple of rows. A row in no group gets 0."""
        padding = el.where(self._ends <= self._row, (self._starts - self._ends) % multiple, 0)
        place = iota([self.rows], 0) - self.bounds[0]
        return el.where(place < 0, 0, place + reductions.sum(padding, 0))
