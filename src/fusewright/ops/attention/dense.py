"""The meaning of a sweep: a graph of the other primitives, which holds every score."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from fusewright.ir import dtypes as dt
from fusewright.ir.attention import (
    COTANGENT,
    DP,
    KEPT,
    KEY,
    PLACES,
    ROW_MAX,
    ROW_SUM,
    SCORE,
    VALUE,
    WEIGHT,
    AttentionSpec,
    B,
    Given,
    H,
    I,
    J,
    factor_count,
)
from fusewright.ir.dtypes import DType
from fusewright.ops import casts, indexing, linalg, quick, reductions, views
from fusewright.ops.array import Array
from fusewright.ops.attention.nodes import finished, length_of, place, row_givens, rows_shape, within_reach
from fusewright.ops.attention.scalars import element, on_grid
from fusewright.ops.elementwise import maximum, where


def _factor(sweep: AttentionSpec, which: int, x: Array) -> Array:
    """For each sequence and each head of the queries, with zeros beyond its length."""
    side = int(which in (KEY, VALUE))
    at, start, column = (I, J)[side], sweep.starts[side], Given((), (), dt.int32, "column")
    batch, row = Array(B), Array(at) + Array(start) if start else Array(at)
    if side and sweep.pages:
        batch, row = Array(sweep.pages[which - KEY]), row % x.shape[2]
    read = element(x, batch, Array(H) // sweep.group if side else Array(H), row, Array(column))
    shape = (*sweep.grid[:2], sweep.grid[2 + side], x.extents[3])
    givens = {name: place(shape[axis], axis, 4) for axis, name in enumerate((B, H, at, column))}
    return views.expanded(on_grid(where(Array(at) < length_of(sweep, side), read, 0).node, givens), shape)


def written_out(
    sweep: AttentionSpec, number: int, args: Sequence[Array], rounded: Callable[[Array, DType], Array]
) -> Array:
    """One of the results. `rounded` takes the weights of a sum of rows, and the factors' dtype."""
    result, factors = sweep.results[number], [_factor(sweep, *item) for item in enumerate(args[: factor_count(sweep)])]
    givens = {name: place(sweep.grid[axis], axis, 4) for axis, name in enumerate(PLACES)}
    givens[SCORE] = linalg.matmul(factors[0], factors[KEY].mT, dtype=dt.float32)
    if len(factors) > COTANGENT:
        givens[DP] = linalg.matmul(factors[COTANGENT], factors[VALUE].mT, dtype=dt.float32)
    kept = within_reach(sweep) & Array(sweep.mask) if sweep.mask else within_reach(sweep)
    kept = givens[KEPT] = views.expanded(on_grid(kept.node, givens), sweep.grid)
    rows = row_givens(sweep)

    def in_memory(x: Array) -> Array:
        """From [batch, heads, own rows, columns]."""
        if sweep.side and sweep.joined:
            x = reductions.sum(views.reshape(x, (x.shape[0], -1, sweep.group, *x.shape[2:])), 2)
        return indexing.getitem(x, tuple(rows[name] for name in (B, H, sweep.own)))

    totals = {}
    if sweep.logit and sweep.gain:
        logit = where(kept, on_grid(sweep.logit, givens), -math.inf)
        peak = reductions.max(logit, 3, keepdims=True)
        gap = (logit - where(peak == -math.inf, 0, peak)) * on_grid(sweep.gain, {})
        givens[WEIGHT] = where(logit == -math.inf, 0, quick.weight(gap * quick.LOG2_E))
        totals = {ROW_MAX: in_memory(peak), ROW_SUM: in_memory(reductions.sum(givens[WEIGHT], 3, keepdims=True))}
    if result.value is None:
        return finished(sweep, result, None, {name: x[..., 0] for name, x in totals.items()})
    value = where(kept, on_grid(result.value, givens), 0)
    if result.kind == "each":
        return casts.convert(value, result.dtype)
    value = value.mT if sweep.side else value
    if result.kind == "weighted":
        value = where(kept.mT if sweep.side else kept, rounded(value, args[0].dtype), 0)
        sums = linalg.matmul(value, factors[result.factor], dtype=dt.float32)
        return finished(sweep, result, in_memory(sums), totals)
    folded = reductions.sum(value, 3) if result.kind == "sum" else maximum(reductions.max(value, 3), 0)
    return finished(sweep, result, views.reshaped(in_memory(folded[..., None]), rows_shape(sweep)), totals)
