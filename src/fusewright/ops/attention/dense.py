"""The meaning of the attention primitive: a graph of the other primitives, which materialises every score."""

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
    operand_count,
)
from fusewright.ir.dtypes import DType
from fusewright.ops import casts, indexing, linalg, quick, reductions, views
from fusewright.ops.array import Array
from fusewright.ops.attention.nodes import finished, length_of, place, row_givens, rows_shape, within_reach
from fusewright.ops.attention.scalars import element, on_grid
from fusewright.ops.elementwise import maximum, where


def _operand(spec: AttentionSpec, which: int, x: Array) -> Array:
    """An operand as a dense array for each sequence and each query head, with zeros beyond the sequence's length."""
    side = int(which in (KEY, VALUE))
    at, start, column = (I, J)[side], spec.start_in(which), Given((), (), dt.int32, "column")
    batch, row = Array(B), Array(at) + Array(start) if start else Array(at)
    if side and spec.pages:
        batch, row = Array(spec.pages[which - KEY]), row % x.shape[2]
    read = element(x, batch, Array(H) // spec.group if side else Array(H), row, Array(column))
    shape = (*spec.grid[:2], spec.grid[2 + side], x.extents[3])
    givens = {name: place(shape[axis], axis, 4) for axis, name in enumerate((B, H, at, column))}
    return views.expanded(on_grid(where(Array(at) < length_of(spec, side), read, 0).node, givens), shape)


def written_out(
    spec: AttentionSpec, number: int, args: Sequence[Array], rounded: Callable[[Array, DType], Array]
) -> Array:
    """The result of this number. `rounded` rounds the weights to the operands' dtype before their matmul."""
    result, operands = spec.results[number], [_operand(spec, *item) for item in enumerate(args[: operand_count(spec)])]
    spec = spec.around(result)
    givens = {name: place(spec.grid[axis], axis, 4) for axis, name in enumerate(PLACES)}
    givens[SCORE] = linalg.matmul(operands[0], operands[KEY].mT, dtype=dt.float32)
    if len(operands) > COTANGENT:
        givens[DP] = linalg.matmul(operands[COTANGENT], operands[VALUE].mT, dtype=dt.float32)
    kept = within_reach(spec) & Array(spec.mask) if spec.mask else within_reach(spec)
    kept = givens[KEPT] = views.expanded(on_grid(kept.node, givens), spec.grid)
    rows = row_givens(spec)

    def in_memory(x: Array) -> Array:
        """From [batch, heads, own rows, columns]."""
        if spec.side and spec.joined:
            over_heads = reductions.max if result.kind == "max" else reductions.sum
            x = over_heads(views.reshape(x, (x.shape[0], -1, spec.group, *x.shape[2:])), 2)
        return indexing.getitem(x, tuple(rows[name] for name in (B, H, spec.own)))

    statistics = {}
    if spec.logit and spec.gain:
        logit = where(kept, on_grid(spec.logit, givens), -math.inf)
        row_max = reductions.max(logit, 3, keepdims=True)
        gap = (logit - where(row_max == -math.inf, 0, row_max)) * on_grid(spec.gain, {})
        givens[WEIGHT] = where(logit == -math.inf, 0, quick.weight(gap * quick.LOG2_E))
        statistics = {ROW_MAX: in_memory(row_max), ROW_SUM: in_memory(reductions.sum(givens[WEIGHT], 3, keepdims=True))}
    if result.value is None:
        return finished(spec, result, None, {name: x[..., 0] for name, x in statistics.items()})
    value = where(kept, on_grid(result.value, givens), 0)
    if result.kind == "each":
        return casts.convert(value, result.dtype)
    value = value.mT if spec.side else value
    if result.kind == "weighted":
        value = where(kept.mT if spec.side else kept, rounded(value, args[0].dtype), 0)
        sums = linalg.matmul(value, operands[result.factor], dtype=dt.float32)
        return finished(spec, result, in_memory(sums), statistics)
    folded = reductions.sum(value, 3) if result.kind == "sum" else maximum(reductions.max(value, 3), 0)
    return finished(spec, result, views.reshaped(in_memory(folded[..., None]), rows_shape(spec)), statistics)
