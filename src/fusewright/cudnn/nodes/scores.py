"""The nodes for writing attention out step by step: softmax, band masks and paged caches."""

from __future__ import annotations

import math
from typing import Any

from fusewright.cudnn import enums
from fusewright.cudnn.description import Link
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.nodes.operands import integers_of, lengths_from, require_rank
from fusewright.cudnn.nodes.pointwise import COMPARISONS
from fusewright.cudnn.registry import NOT_SET, node
from fusewright.cudnn.strides import listed
from fusewright.cudnn.translate import Call, Output
from fusewright.ir import dtypes as dt
from fusewright.ir.errors import OutOfRangeError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Failure
from fusewright.ops import casts, indexing, number, quick, reductions, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import where
from fusewright.ops.pointwise import checked
from fusewright.ops.trace import guards


@node("::S", "::Stats", "::Max", "::Sum_exp")
def softmax(call: Call, input: Array, sink: Array | None = None) -> list[Output | Array]:
    """Softmax along the last axis, with each row's log-sum-exp, max and sum of exp(x - max). All -inf gives zeros.

    A sink is one more logit for each row, which counts in those three but gets no weight.
    """
    x = call.wide(input)
    row_max = reductions.max(x, -1, keepdims=True)
    extra = None if sink is None else views.expanded(call.wide(sink), row_max.extents, "sink")
    row_max = row_max if extra is None else el.maximum(row_max, extra)
    shift = where(row_max == -math.inf, 0, row_max)
    weights = quick.decay(x - shift)
    row_sum = reductions.sum(weights, -1, keepdims=True)
    row_sum = row_sum if extra is None else row_sum + el.exp(extra - shift)
    y = weights * where(row_sum == 0, 0, 1 / row_sum)
    return [call.like(y, "input"), shift + el.log(row_sum), row_max, row_sum]


def _lengths(call: Call, side: str, plain: Array | None, cumulative: Link | None) -> Array | None:
    """The sequence lengths of side "q" or "kv", from lengths or prefix sums, as an operand of a pointwise node."""
    if cumulative is None:
        return plain
    name = f"cu_seq_len_{side}"
    if plain is not None:
        raise GraphError(f"seq_len_{side} and {name} say the same thing. Give one of them.")
    lengths = lengths_from(name, call.read(cumulative.index))[:, None, None, None]
    return call.scoring.pick(name, lengths) if call.scoring else lengths


@node("::Y", is_pointwise=True)
def diagonal_band_mask(
    call: Call,
    input: Array,
    fill: Array | float,
    seq_len_q: Array | None = None,
    seq_len_kv: Array | None = None,
    left_bound: Array | int | None = None,
    shift_right_bound: Array | int | None = None,
    comparison_mode: enums.comparison_mode = enums.comparison_mode.CMP_GT,
    compute_data_type: enums.data_type = NOT_SET,
    name: str = "",
    cu_seq_len_q: Link | None = None,
    cu_seq_len_kv: Link | None = None,
) -> Output | Array:
    """Keeps scores [B, H, i, j] where compare(j + left_bound - d, i), or else compare(i + d + shift_right_bound, j).

    d is seq_len_kv - seq_len_q, or 0 without them. The other scores become `fill`. Either length may be given as
    B + 1 prefix sums instead.
    """
    seq_len_q = _lengths(call, "q", seq_len_q, cu_seq_len_q)
    seq_len_kv = _lengths(call, "kv", seq_len_kv, cu_seq_len_kv)
    if (seq_len_q is None) != (seq_len_kv is None) or not (left_bound is None or shift_right_bound is None):
        raise GraphError("it takes both lengths or neither, and one of left_bound and shift_right_bound at most.")
    given = {"seq_len_q": seq_len_q, "seq_len_kv": seq_len_kv, "left_bound": left_bound, "shift": shift_right_bound}
    if any(isinstance(x, Array) and x.dtype.kind not in "iu" for x in given.values()):
        raise GraphError("its lengths and bounds must be integers.")
    require_rank(0 if call.scoring else 4, input=input, seq_len_q=seq_len_q, seq_len_kv=seq_len_kv)
    queries, keys, left, shift = (casts.convert(0 if x is None else x, dt.int64) for x in given.values())
    i, j, compare = call.coordinate(input, 2) + keys - queries, call.coordinate(input, 3), COMPARISONS[comparison_mode]
    kept = compare(i + shift, j) if left_bound is None else compare(j + left, i)
    y = where(kept, call.wide(input), casts.convert(fill, call.wide(input).dtype))
    views.expanded(y, input.extents, "diagonal_band_mask")  # nothing may be larger than the scores
    return y if call.scoring else call.like(y, "input")


def page_table_of(name: str, table: Array) -> Array:
    if table.ndim != 4 or table.extents[1] != 1 or table.extents[3] != 1 or table.dtype.kind not in "iu":
        raise GraphError(f"{name} must be integers [B, 1, pages, 1], got {table.dtype}{listed(table)}.")
    return views.squeeze(table, (1, 3))


def unpaged(container: Array, table: Array, lengths: Array | None, room: Index | None) -> Array:
    """Gathers pages into [B, H, room, D]. Past each length the result is 0, and the table may hold anything."""
    require_rank(4, container=container)
    pages, heads, _, size = container.extents
    block = guards().fix(container.extents[2])
    room = table.extents[1] * block if room is None else room
    if 0 in container.extents or not guards().at_most(room, table.extents[1] * block):
        raise GraphError(f"the page table's pages of {block} do not hold {guards().value(room)} tokens.")
    dim, rows = (table.extents[0], heads, room, size), (table.extents[0], 1, room, 1)
    inside: Any = True
    if lengths is not None:
        lengths = views.reshaped(views.expanded(lengths, rows[:1], "a length for each batch"), (rows[0], 1, 1, 1))
        ok = (lengths >= 0) & (lengths <= number.wrap(room))
        inside = iota(rows, 2) < where(checked(ok, Failure(OutOfRangeError, "a length exceeds its pages.")), lengths, 0)
    page = where(inside, indexing.gather(table, [iota(rows, 0), iota(rows, 2) // block], rows), 0)
    page = views.expanded(indexing.in_range(page, pages, wraps=False)[0], dim)
    places = [page, iota(dim, 1), iota(dim, 2) % block, iota(dim, 3)]
    return where(inside, indexing.gather(container, places, dim), False)


@node("::yOut")
def paged_cache_load(call: Call, container: Array, seq_len: Array, page_table: Array) -> Array:
    """Gathers pages [blocks, H, block, D] into [B, H, S, D], with zeros beyond each length.

    S is all that the table can hold, unless the output has a dim. One of [B, H, D, S] gives the transpose, as for keys.
    """
    require_rank(4, container=container)
    dim, size = call.declared(call.output())[0], container.extents[3]
    is_transposed = dim is not None and len(dim) == 4 and not guards().equal(dim[3], size)
    room = dim[2 + is_transposed] if dim is not None and len(dim) == 4 else None
    found = unpaged(container, page_table_of("page_table", page_table), integers_of("seq_len", seq_len), room)
    return found.mT if is_transposed else found
