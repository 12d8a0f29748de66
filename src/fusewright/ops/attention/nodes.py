"""A sweep's nodes, and what its parts mean for whole arrays."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import (
    KEPT,
    ROW_MAX,
    ROW_SUM,
    Attention,
    AttentionSpec,
    B,
    Element,
    H,
    I,
    J,
    Result,
    factor_count,
    givens_in,
    scalars_in,
)
from fusewright.ir.graph import toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Check, Node
from fusewright.ops import casts, number, reductions, views
from fusewright.ops.array import Array
from fusewright.ops.attention.scalars import on_grid
from fusewright.ops.creation import asarray, iota, zeros
from fusewright.ops.elementwise import bitwise_and, where
from fusewright.ops.pointwise import checked
from fusewright.ops.trace import guards


def place(extent: Index, axis: int, rank: int) -> Array:
    """The coordinates along one axis, with length 1 along the others."""
    return casts.convert(iota(views.with_item([1] * rank, axis, guards().resolve(extent)), axis), dt.int32)


def length_of(sweep: AttentionSpec, side: int) -> Array:
    given = sweep.lengths[side]
    return Array(given) if given else casts.convert(number.wrap(sweep.grid[2 + side]), dt.int32)


def within_reach(sweep: AttentionSpec) -> Array:
    """Whether the lengths and the band keep a score."""
    i, j, (least, greatest) = Array(I), Array(J), sweep.window
    tests = [i < length_of(sweep, 0), j < length_of(sweep, 1)]
    tests += [j - i >= Array(least)] if least else []
    tests += [j - i <= Array(greatest)] if greatest else []
    within: Array = functools.reduce(operator.and_, tests)
    return within


def with_lenient_checks(sweep: AttentionSpec) -> AttentionSpec:
    """A bad index is no error where its score does not count. The mask itself counts within reach."""

    def excused(wanted: Array, node: Node) -> Node:
        places = givens_in([node]) & {I, J} if isinstance(node, Check) else ()
        if not isinstance(node, Check) or not places:
            return node
        if len(places) == 1:
            wanted = Array(J if J in places else I) < length_of(sweep, int(J in places))
        ok = Array(node.args[0])
        return bitwise_and(checked(ok | ~wanted, node.failure), ok).node

    mask = sweep._replace(logit=None, results=()).mapped(functools.partial(excused, within_reach(sweep))).mask
    lenient = sweep.mapped(functools.partial(excused, Array(KEPT)))
    return lenient._replace(mask=mask, block_mask=sweep.block_mask)


def rows_shape(sweep: AttentionSpec) -> tuple[Index, Index, Index]:
    batch, heads, *extents = map(guards().resolve, sweep.grid)
    heads = heads // sweep.group if sweep.joined and sweep.side else heads
    return 1 if sweep.starts[sweep.side] else batch, heads, extents[sweep.side]


def row_givens(sweep: AttentionSpec) -> dict[Node, Array]:
    """b, h, the place and whether it is kept, for the owned rows as they lie in memory."""
    b, h, own = (place(extent, axis, 3) for axis, extent in enumerate(rows_shape(sweep)))
    if start := sweep.starts[sweep.side]:
        begun = on_grid(start, {B: place(sweep.grid[0], 0, 3)}) <= own
        b = reductions.sum(begun, 0, dtype=dt.int32, keepdims=True) - 1
        own = own - on_grid(start, {B: b}, checks=False)
    return {B: b, H: h, sweep.own: own, KEPT: own < on_grid(length_of(sweep, sweep.side).node, {B: b}, checks=False)}


def finished(sweep: AttentionSpec, result: Result, sums: Array | None, totals: Mapping[Node, Array]) -> Array:
    """A result from each row's `sums`, peak and total. With weighted sums, those two have an axis of columns too."""
    rows, is_weighted = row_givens(sweep), result.kind == "weighted"
    givens = {name: x[..., None] if is_weighted else x for name, x in rows.items()} | dict(totals)
    finish = on_grid(result.finish, givens) if result.finish else asarray(1.0)
    if sums is None:
        return casts.convert(views.expanded(finish, rows_shape(sweep)), result.dtype)
    return casts.convert(where(givens[KEPT], sums * finish, 0) if is_weighted else sums, result.dtype)


def swept(sweep: AttentionSpec, factors: Sequence[Array]) -> list[Array]:
    """Each of the results. Those that one plan uses are made by one kernel."""
    args, rows = [x.node for x in factors[: factor_count(sweep)]], rows_shape(sweep)

    def shape_of(result: Result) -> tuple[Index, ...]:
        if result.kind == "each":
            return tuple(map(guards().resolve, sweep.grid))
        return (
            *[sweep.split_kv] * (sweep.split_kv > 1),
            *rows,
            *factors[result.factor].extents[3:] * (result.kind == "weighted"),
        )

    if 0 in sweep.grid:
        nothing = {ROW_MAX: asarray(-math.inf), ROW_SUM: asarray(0.0)}
        return [
            finished(sweep, result, None, nothing)
            if result.kind == "row" and ix.product(rows) != 0
            else zeros(shape_of(result), dtype=result.dtype)
            for result in sweep.results
        ]
    arrays = dict.fromkeys(node.source for node in toposort(scalars_in(sweep)) if isinstance(node, Element))
    positions = {array: position for position, array in enumerate(arrays, len(args))}
    closed = sweep.mapped(lambda x: Element(x.args, (), x.dtype, positions[x.source]) if isinstance(x, Element) else x)
    return [
        Array(Attention((*args, *arrays), shape_of(result), result.dtype, closed, at))
        for at, result in enumerate(sweep.results)
    ]
