"""Builds the nodes of an attention, and evaluates parts of its spec on whole arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from fusewright.ir import attention
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import KEPT, ROW_MAX, ROW_SUM, Attention, AttentionSpec, B, Element, H, I, J, Result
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


def length_of(spec: AttentionSpec, side: int) -> Array:
    given = spec.lengths[side]
    return Array(given) if given else casts.convert(number.wrap(spec.grid[2 + side]), dt.int32)


def within_reach(spec: AttentionSpec) -> Array:
    """Whether the lengths and the sliding window keep a score."""
    i, j, (least, greatest) = Array(I), Array(J), spec.window
    within: Array = (i < length_of(spec, 0)) & (j < length_of(spec, 1))
    if least:
        within = within & (j - i >= Array(least))
    return within & (j - i <= Array(greatest)) if greatest else within


def with_lenient_checks(spec: AttentionSpec) -> AttentionSpec:
    """Ignores a bad index where its score is masked out. The mask's own indices are checked where `within_reach`."""

    def excused(wanted: Array, node: Node) -> Node:
        places = attention.givens_in([node]) & {I, J} if isinstance(node, Check) else ()
        if not isinstance(node, Check) or not places:
            return node
        if len(places) == 1:
            wanted = Array(J if J in places else I) < length_of(spec, int(J in places))
        ok = Array(node.args[0])
        return bitwise_and(checked(ok | ~wanted, node.failure), ok).node

    mask = spec._replace(logit=None, results=()).mapped(functools.partial(excused, within_reach(spec))).mask
    lenient = spec.mapped(functools.partial(excused, Array(KEPT)))
    return lenient._replace(mask=mask, block_mask=spec.block_mask)


def rows_shape(spec: AttentionSpec) -> tuple[Index, Index, Index]:
    batch, heads, *extents = map(guards().resolve, spec.grid)
    heads = heads // spec.group if spec.joined and spec.side else heads
    return 1 if spec.starts[spec.side] else batch, heads, extents[spec.side]


def row_givens(spec: AttentionSpec) -> dict[Node, Array]:
    """The values of b, h, the position and KEPT for the rows that blocks keep, in those rows' memory layout."""
    b, h, own = (place(extent, axis, 3) for axis, extent in enumerate(rows_shape(spec)))
    if start := spec.starts[spec.side]:
        begun = on_grid(start, {B: place(spec.grid[0], 0, 3)}) <= own
        b = reductions.sum(begun, 0, dtype=dt.int32, keepdims=True) - 1
        own = own - on_grid(start, {B: b}, checks=False)
    return {B: b, H: h, spec.own: own, KEPT: own < on_grid(length_of(spec, spec.side).node, {B: b}, checks=False)}


def finished(spec: AttentionSpec, result: Result, sums: Array | None, statistics: Mapping[Node, Array]) -> Array:
    """A result from each row's `sums`, row max and row sum. With weighted sums, those two have a column axis."""
    rows, is_weighted = row_givens(spec), result.kind == "weighted"
    givens = {name: x[..., None] if is_weighted else x for name, x in rows.items()} | dict(statistics)
    finish = on_grid(result.finish, givens) if result.finish else asarray(1.0)
    if sums is None:
        return casts.convert(views.expanded(finish, rows_shape(spec)), result.dtype)
    return casts.convert(where(givens[KEPT], sums * finish, 0) if is_weighted else sums, result.dtype)


def attention_results(spec: AttentionSpec, operands: Sequence[Array], kind: type[Attention] = Attention) -> list[Array]:
    """An array for each of the spec's results. Those that a plan uses are computed by one kernel."""
    args, rows = [x.node for x in operands[: attention.operand_count(spec)]], rows_shape(spec)

    def shape_of(result: Result) -> tuple[Index, ...]:
        if result.kind == "each":
            return tuple(map(guards().resolve, spec.grid))
        splits = (spec.split_kv,) if spec.split_kv > 1 else ()
        columns = operands[result.factor].extents[3:] if result.kind == "weighted" else ()
        return (*splits, *rows_shape(spec.around(result)), *columns)

    if 0 in spec.grid:
        nothing = {ROW_MAX: asarray(-math.inf), ROW_SUM: asarray(0.0)}
        return [
            finished(spec, result, None, nothing)
            if result.kind == "row" and ix.product(rows) != 0
            else zeros(shape_of(result), dtype=result.dtype)
            for result in spec.results
        ]
    arrays = dict.fromkeys(node.source for node in toposort(attention.scalars_in(spec)) if isinstance(node, Element))
    positions = {array: position for position, array in enumerate(arrays, len(args))}
    closed = spec.mapped(lambda x: Element(x.args, (), x.dtype, positions[x.source]) if isinstance(x, Element) else x)
    return [
        Array(kind((*args, *arrays), shape_of(result), result.dtype, closed, at))
        for at, result in enumerate(spec.results)
    ]
