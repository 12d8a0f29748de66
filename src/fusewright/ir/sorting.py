"""The nodes that sort and search. Each works along the last axis, and the other axes number its rows."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir.nodes import TemplateOp

#: A GPU block sorts a row of up to this many elements in its registers.
LONGEST_NETWORK = 4096
#: A radix sort's block has a thread for each value of a digit.
MOST_DIGIT_BITS = 8


class Order(NamedTuple):
    """NaN is greater than every number. All NaNs tie, and so do the two zeros.

    `bits` is the dtype's width, or less for integers that are known to lie in [0, 2 ** bits).
    """

    descending: bool
    bits: int

    @property
    def digits(self) -> int:
        return -(-self.bits // MOST_DIGIT_BITS)

    @property
    def digit_bits(self) -> int:
        return -(-self.bits // self.digits)

    @property
    def radix(self) -> int:
        return 1 << self.digit_bits


class Ordering(TemplateOp):
    """It reorders each row of its first argument. The result is the elements, or their first places as int32."""

    order: Order
    result: Literal["values", "indices"]

    @property
    def call(self) -> Hashable:
        return self.op, self.args, self.shape, self.order, self.parameters[2:]

    def sibling(self, result: Literal["values", "indices"]) -> Ordering:
        dtype = self.args[0].dtype if result == "values" else dt.int32
        return type(self)(self.args, self.shape, dtype, self.order, result, *self.parameters[2:])


class Sort(Ordering, op="sort"):
    """The first elements of each row after a stable sort: all of them, or as many as its shape has."""


class Merge(Ordering, op="merge"):
    """As `Sort`, for rows of sorted runs. A second argument has the indices within runs. Only the planner makes it."""

    run: int


class RadixPass(Ordering, op="radix_pass"):
    """A stable sort by one digit of the keys. Only the planner makes it.

    The second argument is the rows' `DigitCounts`. A third has the indices so far.
    """

    digit: int


class DigitCounts(TemplateOp, op="digit_counts"):
    """For each part of a row and each digit of the keys, a histogram as int32. Only the planner makes it."""

    order: Order


class Select(TemplateOp, op="select"):
    """The int32 indices that a `Sort` of this shape gives, but in ascending order. Only the planner makes it."""

    order: Order


class Search(TemplateOp, op="search"):
    """The arguments are sorted rows and queries. It is where a binary search for each query ends, as int32.

    The search goes left of an element that is at least the query, or with `right`, greater than it.
    """

    right: bool
