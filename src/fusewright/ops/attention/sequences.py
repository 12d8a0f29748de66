"""Where each sequence's queries and keys lie, and which of them can meet."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir.attention import COTANGENT, KEY, MAX_SEQUENCE_LENGTH, QUERY, VALUE, AttentionSpec, B, J
from fusewright.ir.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Failure, Node
from fusewright.ops import casts, number, views
from fusewright.ops.array import Array, as_array, described
from fusewright.ops.attention.nodes import length_of
from fusewright.ops.attention.options import Options, require_flag
from fusewright.ops.attention.scalars import element
from fusewright.ops.elementwise import clip, minimum, where
from fusewright.ops.pointwise import checked
from fusewright.ops.trace import guards


class PackedSide(NamedTuple):
    """Offsets that the caller has checked, for operands that each lie in their own way. Its arrays are int32."""

    offsets: Array  # of the results' rows
    tokens: Index  # how many rows those have
    starts: Sequence[Array | None]  # [batch], in q and perhaps dO, or in k and v; None where they are the offsets


def _integers(name: str, value: Any, shape: str) -> Array:
    x = as_array(value)
    if x.dtype.kind not in "iu":
        raise DTypeError(f"attention's {name} must be integers, got {x.dtype}. Convert with fw.astype first.")
    if x.ndim != shape.count(",") + 1:
        raise ShapeError(f"attention's {name} must have shape {shape}, got {described(x.extents)}.")
    return x


def _require_batch(name: str, x: Array, length: Index) -> None:
    if not guards().equal(x.extents[0], length):
        raise ShapeError(
            f"attention's {name} has shape {described(x.extents)}, but its first axis must have length "
            f"{guards().shown(length)} to match the other arguments."
        )


def _wide(x: Array, *at: Array) -> Array:
    return casts.convert(element(x, *at), dt.int64)


def _if_valid(ok: Array, message: str, *values: Array) -> list[Node]:
    """The values, checked. They are 0 where the check fails, so that no access leaves its array."""
    ok = checked(ok, Failure(OutOfRangeError, f"attention's {message}"))
    return [casts.convert(where(ok, value, 0), dt.int32).node for value in values]


def _side(name: str, lengths: Any, offsets: Any, batch: Index, extent: Index) -> tuple[Node | None, Node | None]:
    """A sequence's length and start."""
    b, length, start, room = Array(B), None, None, number.wrap(extent)
    if isinstance(offsets, PackedSide):
        _require_batch(f"{name}_offsets", offsets.offsets, batch + 1)
        first = element(offsets.offsets, b)
        return (element(offsets.offsets, b + 1) - first).node, first.node
    if offsets is not None:
        offsets = _integers(f"{name}_offsets", offsets, "[batch + 1]")
        _require_batch(f"{name}_offsets", offsets, batch + 1)
        first, end = _wide(offsets, b), _wide(offsets, b + 1)
        ok = (first >= 0) & (first <= end) & (end <= room) & ((b > 0) | (first == 0))
        rule = f"{name}_offsets must start at 0, never decrease, and end within the tokens."
        start, length = _if_valid(ok, rule, first, end - first)
        room = Array(length)
    if lengths is not None:
        lengths = _integers(f"{name}_lengths", lengths, "[batch]")
        _require_batch(f"{name}_lengths", lengths, batch)
        own = _wide(lengths, b)
        rule = f"{name}_lengths must lie in [0, the sequence's capacity]."
        (length,) = _if_valid((own >= 0) & (own <= room), rule, own)
    return length, start


def _own_starts(options: Options) -> list[Node | None]:
    """Where a sequence begins in q, k, v and dO, if any of them has a start of its own."""
    starts: list[Node | None] = [None] * 4
    for side, operands in ((options.q_offsets, (QUERY, COTANGENT)), (options.kv_offsets, (KEY, VALUE))):
        for operand, given in zip(operands, side.starts if isinstance(side, PackedSide) else (), strict=False):
            starts[operand] = None if given is None else element(given, Array(B)).node
    return starts if any(starts) else []


def _pages(tables: Any, batch: Index, k: Array, v: Array) -> tuple[Index, tuple[Node, ...]]:
    """The capacity in keys, and each key's page in k and in v."""
    tables = [_integers("page_table", table, "[batch, pages]") for table in views.as_tuple(tables)]
    if len(tables) not in (1, 2):
        raise ArgumentError(f"attention's page_table must be one array, or one for k and one for v; got {len(tables)}.")
    rooms, pages = [], []
    for table, pool in zip((tables[0], tables[-1]), (k, v), strict=True):
        _require_batch("page_table", table, batch)
        if not (size := guards().fix(pool.extents[2])) or pool.extents[0] == 0:
            raise ShapeError(f"a pool of pages must hold some keys, got shape {described(pool.extents)}.")
        slot = casts.convert(casts.convert(Array(J), dt.uint32) // size, dt.int32)
        page = _wide(table, Array(B), slot)
        pages += _if_valid((page >= 0) & (page < pool.shape[0]), "page_table names a page that the pool lacks.", page)
        rooms.append(table.extents[1] * size)
    return rooms[not guards().at_most(*rooms)], tuple(pages)


def _sliding_window(spec: AttentionSpec, options: Options) -> tuple[Node | None, Node | None]:
    require_flag("causal", options.causal)
    window = options.window
    if number.is_integer(window) and not isinstance(window, bool) and window >= 1:
        window = window - 1, window - 1
    sides = (None, None) if window is None else window
    is_pair = isinstance(sides, tuple | list) and len(sides) == 2
    if not is_pair or not all(x is None or (number.is_integer(x) and not isinstance(x, bool)) for x in sides):
        raise ArgumentError(
            f"attention's window must be a positive int, or (left, right) with an int or None for each; got {window!r}."
        )
    limit = MAX_SEQUENCE_LENGTH
    left, right = (None if x is None else clip(casts.convert(x, dt.int64), -2 * limit, 2 * limit) for x in sides)
    if options.causal:
        right = casts.convert(0, dt.int64) if right is None else minimum(right, 0)
    diagonal = diagonal_of(spec, options)
    least, greatest = (
        None if x is None else casts.convert(clip(diagonal + x * sign, -limit, limit), dt.int32).node
        for x, sign in ((left, -1), (right, 1))
    )
    return least, greatest


def diagonal_of(spec: AttentionSpec, options: Options) -> Array:
    """j - i, where a query meets its own key."""
    if options.align not in ("top_left", "bottom_right"):
        raise ArgumentError(f"attention's align must be 'top_left' or 'bottom_right', got {options.align!r}.")
    return casts.convert(0 if options.align == "top_left" else length_of(spec, 1) - length_of(spec, 0), dt.int32)


def shared_heads(q: Array, k: Array, v: Array, widest: int) -> tuple[int, list[Array]]:
    """How many heads of q share one of k and v, and k and v repeated to equally many heads."""
    shapes = ", ".join(str(described(x.extents)) for x in (q, k, v))
    if not q.ndim == k.ndim == v.ndim == 4 or not guards().equal(q.extents[3], k.extents[3]):
        raise ShapeError(
            f"attention takes shapes [batch, heads, length, size], with one size for q and k; got {shapes}."
        )
    if not all(1 <= guards().fix(x.extents[3]) <= widest for x in (q, v)):
        raise ShapeError(f"attention takes head sizes from 1 to {widest}, got shapes {shapes}.")
    groups = []
    for x in (k, v):
        heads, own = (guards().value(item.extents[1]) for item in (q, x))
        groups.append(max(1, heads // max(own, 1)))
        if not guards().equal(q.extents[1], x.extents[1] * groups[-1]):
            raise ShapeError(f"the heads of k and of v must each divide those of q, got shapes {shapes}.")
    group = math.gcd(*groups)
    return group, [
        x if own == group else views.repeat(x, own // group, axis=1) for x, own in zip((k, v), groups, strict=True)
    ]


def geometry(q: Array, k: Array, v: Array, group: int, options: Options) -> AttentionSpec:
    """A spec with the grid, the sequences and the sliding window, and no maths yet."""
    batch, heads, queries, _ = q.extents
    if isinstance(options.q_offsets, PackedSide):
        batch, queries = guards().extent(options.q_offsets.offsets.extents[0] - 1), options.q_offsets.tokens
    elif options.q_offsets is not None:
        _require_batch("q, with q_offsets,", q, 1)
        count = _integers("q_offsets", options.q_offsets, "[batch + 1]").extents[0]
        if not guards().at_most(2, count):
            raise ShapeError("attention's q_offsets must hold a start and an end for one sequence at least.")
        batch = guards().extent(count - 1)
    if isinstance(options.kv_offsets, PackedSide):
        keys, pages = options.kv_offsets.tokens, tuple[Node, ...]()
    elif options.page_table is None:
        for name, x in (("k", k), ("v", v)):
            _require_batch(name, x, batch if options.kv_offsets is None else 1)
        if not guards().equal(k.extents[2], v.extents[2]):
            raise ShapeError(f"k and v must be equally long, got {described(k.extents)} and {described(v.extents)}.")
        keys, pages = k.extents[2], ()
    elif options.kv_offsets is None:
        keys, pages = _pages(options.page_table, batch, k, v)
    else:
        raise ArgumentError("k and v cannot have both kv_offsets and a page_table. With pages, give kv_lengths.")
    grid = batch, heads, queries, keys = tuple(map(guards().resolve, (batch, heads, queries, keys)))
    if not guards().allows(queries * group, MAX_SEQUENCE_LENGTH) or not guards().allows(keys, MAX_SEQUENCE_LENGTH):
        raise ShapeError(
            f"attention takes at most {MAX_SEQUENCE_LENGTH} keys, and as many queries for each head of keys."
        )
    of_q = _side("q", options.q_lengths, options.q_offsets, batch, queries)
    of_k = _side("kv", options.kv_lengths, options.kv_offsets, batch, keys)
    starts = of_q[1], of_k[1], *_own_starts(options)
    spec = AttentionSpec(grid, group, (of_q[0], of_k[0]), starts, pages, (None, None))
    return spec._replace(window=_sliding_window(spec, options))
