"""Interval arithmetic on traced integers. It shows that an index such as `word & 15` needs no check."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.graph import constant_value
from fusewright.ir.index import Index
from fusewright.ir.nodes import Bitcast, Cast, Constant, Gather, Iota, Map, Node, Pad, View

Interval: TypeAlias = tuple[Index, Index]

#: Nodes further from the root than this count as unknown, which bounds the recursion.
_MOST_DEPTH = 24
#: The extremes of these primitives lie at the corners of their operands' intervals.
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "minimum": min, "maximum": max
}  # fmt: skip


def result_range(name: str, operands: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    """The interval of an arithmetic primitive's result, before that wraps or is rounded."""
    if name not in _MONOTONIC:
        return None
    corners = list(itertools.starmap(_MONOTONIC[name], itertools.product(*operands)))
    return min(corners), max(corners)


def _of_operands(name: str, intervals: list[Interval]) -> Interval | None:
    """The interval of a primitive's result, before that wraps."""
    known = [(low, high) for low, high in intervals if isinstance(low, int) and isinstance(high, int)]
    if name == "bitwise_and" and (masks := [high for low, high in known if low >= 0]):
        return 0, min(masks)
    if len(known) < len(intervals):
        return None
    if name == "where":
        values = [*known[-2], *known[-1]]
    elif name == "bitwise_right_shift" and known[1][0] >= 0:
        values = [x >> min(count, 64) for x, count in itertools.product(*known)]
    else:
        return result_range(name, known)
    return min(values), max(values)


def _holds(dtype: dt.DType, interval: Interval) -> bool:
    (least, greatest), (low, high) = dt.limits(dtype), interval
    is_length = dtype is dt.int64 and isinstance(high, ix.Expr)
    return ix.nonnegative(low - least) and (is_length or ix.nonnegative(greatest - high))


def value_range(root: Node) -> Interval:
    """The least and the greatest value that an array of integers can have."""

    @functools.cache
    def of(node: Node, depth: int) -> Interval:
        if node.dtype.kind not in "iu":
            return 0, 1 if node.dtype is dt.bool_ else 2**node.dtype.bits - 1
        if depth == _MOST_DEPTH:
            return dt.limits(node.dtype)
        found: Interval | None = None
        match node:
            case Constant():
                found = (int(constant_value(node)),) * 2
            case Iota():
                found = 0, node.shape[node.axis] - 1
            case View() | Gather() | Cast() | Bitcast() if node.args[0].dtype.kind != "f":
                found = of(node.args[0], depth + 1)
            case Pad():
                found = _of_operands("where", [of(arg, depth + 1) for arg in node.args])
            case Map():
                found = _of_operands(node.primitive.name, [of(arg, depth + 1) for arg in node.args])
        return found if found and _holds(node.dtype, found) else dt.limits(node.dtype)

    return of(root, 0)
