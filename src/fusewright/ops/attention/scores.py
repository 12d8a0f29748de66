"""What happens to one score: its logit, its mask and its dropout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import ANY_KEPT, MASK_BLOCK, PARTIAL, PLACES, AttentionSpec, B, H, I, J
from fusewright.ir.errors import ArgumentError, DTypeError, ShapeError
from fusewright.ir.graph import constant, constant_value
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Constant
from fusewright.ops import casts, indexing, number, random, reductions, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array, as_array, described
from fusewright.ops.attention.nodes import place, with_lenient_checks
from fusewright.ops.attention.options import Options
from fusewright.ops.attention.scalars import clamped, element, on_grid, traced
from fusewright.ops.attention.sequences import diagonal_of
from fusewright.ops.creation import asarray
from fusewright.ops.elementwise import where
from fusewright.ops.pointwise import PRIMITIVES
from fusewright.ops.trace import current, guards

#: The side of a block in the `block_mask` that a user passes.
_BLOCK = 128


class BlockTable(NamedTuple):
    """FlexAttention's kind of block mask: a code for each block, as [batch, heads, rows, columns] of integers.

    A full block keeps every score without asking `mask_mod`. The first two axes repeat if they are short.
    """

    codes: Array
    block_size: Sequence[int]  # in queries, and in keys


class BlockFlags(NamedTuple):
    """What `flags_table` gave for the `mask_mod`, so that the calls that share a mask need not each compute it."""

    table: Array


#: The codes in a `BlockTable`.
EMPTY_BLOCK, PARTIAL_BLOCK, FULL_BLOCK = range(3)


def picked(name: str, x: Array, shape: Sequence[Index | None], at: Sequence[Array]) -> Array:
    """An element of an array that broadcasts to the shape. Where that has None, the index is checked at run time."""
    extents = (1,) * (len(shape) - x.ndim) + x.extents
    fits = (
        own == 1 or wanted is None or guards().equal(own, wanted) for own, wanted in zip(extents, shape, strict=False)
    )
    if x.ndim > len(shape) or not all(fits):
        wanted = ", ".join("any" if length is None else str(guards().shown(length)) for length in shape)
        raise ShapeError(f"attention's {name} has shape {described(x.extents)}, which must broadcast to ({wanted}).")
    safe = [
        item
        if own == 1 or (wanted is not None and item.node in PLACES)
        else indexing.in_range(item, own, wraps=False)[0]
        for item, own, wanted in zip(at, extents, shape, strict=True)
    ]
    return element(x if x.ndim == len(shape) else views.reshaped(x, extents), *safe)


def _floats(name: str, value: Any) -> Array:
    x = as_array(value)
    if x.dtype.kind != "f":
        advice = "To leave scores out, use mask_mod." if x.dtype is dt.bool_ else "Convert with fw.astype first."
        raise DTypeError(f"attention's {name} must be floats, got {x.dtype}. {advice}")
    return x


def per_head(name: str, value: Any, spec: AttentionSpec) -> Array:
    """A float32 scalar for the current head, from a number or an array that broadcasts to [batch, heads]."""
    if not number.is_number(value):
        value = picked(name, _floats(name, value), spec.grid[:2], [Array(B), Array(H)])
    return casts.convert(value, dt.float32)


def _score_shape(spec: AttentionSpec) -> list[Index | None]:
    """The shape of the scores, with None along a side whose sequences are packed or paged."""
    is_open = spec.starts[0], spec.starts[1] or spec.pages
    return [*spec.grid[:2], *(None if free else n for free, n in zip(is_open, spec.grid[2:], strict=True))]


def usual_slope(heads: int) -> Array:
    """ALiBi's slope (Press, Smith and Lewis, 2022): a geometric series; heads past a power of two fill its gaps."""
    h, whole = casts.convert(Array(H), dt.float32), 1 << max(heads.bit_length() - 1, 0)
    return el.pow(2.0, where(h < whole, h + 1, h - whole + 0.5) * (-8 / whole))


def logit_of(score: Array, spec: AttentionSpec, options: Options) -> Array:
    """Applies the bias, ALiBi and `score_mod` to the scaled score."""
    if options.bias is not None:
        bias = picked("bias", _floats("bias", options.bias), _score_shape(spec), list(map(Array, PLACES)))
        score = score + casts.convert(bias, dt.float32)
    if options.alibi is not None and options.alibi is not False:
        is_usual = options.alibi is True
        slope = usual_slope(guards().fix(spec.grid[1])) if is_usual else per_head("alibi", options.alibi, spec)
        score = score + slope * casts.convert(Array(J) - (Array(I) + diagonal_of(spec, options)), dt.float32)
    if options.score_mod is not None:
        score = traced("score_mod", options.score_mod, spec.grid, score)
        if score.dtype is dt.bool_:
            raise DTypeError("score_mod returned a bool. Return a new score, or pass the function as mask_mod.")
    return casts.convert(score, dt.float32)


def flags_table(spec: AttentionSpec, mask: Array) -> Array:
    """The block mask of a mask function. It is computed once for all the heads and sequences that share it."""
    givens = {B: place(spec.grid[0], 0, 6), H: place(spec.grid[1], 1, 6)}
    for axis, name in ((2, I), (3, J)):
        extent = guards().resolve(spec.grid[axis])
        corner = place(guards().extent(ix.ceil_div(extent, MASK_BLOCK)), axis, 6) * MASK_BLOCK
        inside = corner + place(MASK_BLOCK, axis + 2, 6)
        givens[name] = corner if extent == 1 else el.minimum(inside, number.wrap(extent - 1))
    lenient = with_lenient_checks(spec._replace(mask=mask.node)).mask or mask.node
    codes = where(on_grid(lenient, givens), casts.convert(ANY_KEPT, dt.int32), PARTIAL)
    codes = views.reshaped(codes, (1,) * (6 - codes.ndim) + codes.extents)
    return reductions.reduced(codes, PRIMITIVES["bitwise_or"], constant(0, dt.int32), (4, 5))


def _block_flags(spec: AttentionSpec, mask: Array) -> Array:
    if any(spec.starts) or 0 in spec.grid:
        return casts.convert(ANY_KEPT | PARTIAL, dt.int32)
    table = flags_table(spec, mask)
    current().residuals.append(table.node)
    return element(table, Array(B), Array(H), *(Array(name) >> MASK_BLOCK.bit_length() - 1 for name in (I, J)))


def _block_is_kept(spec: AttentionSpec, value: Any) -> Array:
    """Whether the block mask keeps the block around a score."""
    x, shift = as_array(value), _BLOCK.bit_length() - 1
    if x.dtype not in (dt.bool_, dt.uint8):
        raise DTypeError(f"attention's block_mask must be bool, or uint8 with a bit for each block; got {x.dtype}.")
    is_packed, (*outer, queries, keys) = x.dtype is dt.uint8, _score_shape(spec)
    sides = (queries, _BLOCK), (keys, _BLOCK * 8 if is_packed else _BLOCK)
    shape = [*outer, *(None if n is None else ix.ceil_div(n, side) for n, side in sides)]
    row, column = Array(I) >> shift, Array(J) >> shift
    found = picked("block_mask", x, shape, [Array(B), Array(H), row, column >> 3 if is_packed else column])
    return casts.convert(found, dt.int32) >> (column & 7) & 1 != 0 if is_packed else found


def _block_code(spec: AttentionSpec, table: BlockTable) -> Array:
    """The code of the block around a score. The last block stands in for the positions beyond the table."""
    extents, at = table.codes.extents, []
    for name, length, own in zip((B, H), spec.grid, extents, strict=False):
        at.append(Array(name) if own == 1 or guards().at_most(length, own) else Array(name) % number.wrap(own))
    for name, length, own, side in zip((I, J), spec.grid[2:], extents[2:], table.block_size, strict=True):
        if not guards().at_most(length, own * side):
            raise ShapeError(
                f"a block mask of shape {described(extents)} does not cover {described(spec.grid)} scores."
            )
        power = side & -side  # a shift by this much is the same for neighbouring scores, which then share the load
        shifted = Array(name) >> power.bit_length() - 1
        at.append(clamped(shifted if side == power else shifted // (side // power), own))
    return element(table.codes, *at)


def _keeps_all(mask: Array) -> bool:
    source = mask.node.args[0] if isinstance(mask.node, Cast) else mask.node
    return isinstance(source, Constant) and bool(constant_value(source))


def _with_block_table(spec: AttentionSpec, table: BlockTable, mask: Array) -> tuple[Array, Array]:
    """The mask and the flags. Blocks that are not made of whole ones of ours need a block mask of their own."""
    code = _block_code(spec, table)
    is_full, is_partial = code == FULL_BLOCK, code == PARTIAL_BLOCK
    kept = is_full | (is_partial & mask)
    if any(side % MASK_BLOCK for side in table.block_size):
        return kept, _block_flags(spec, kept)
    is_whole = is_full | is_partial if _keeps_all(mask) else is_full
    flags = where(is_partial, casts.convert(ANY_KEPT | PARTIAL, dt.int32), PARTIAL)
    return kept, where(is_whole, ANY_KEPT, flags)


def with_mask(spec: AttentionSpec, options: Options) -> AttentionSpec:
    mask, flags = asarray(True), None
    if options.mask_mod is not None:
        mask = traced("mask_mod", options.mask_mod, spec.grid)
        if mask.dtype is not dt.bool_:
            raise DTypeError(f"mask_mod must return a bool, got {mask.dtype}. To add to a score, use score_mod.")
    if isinstance(options.block_mask, BlockTable):
        mask, flags = _with_block_table(spec, options.block_mask, mask)
        return spec._replace(mask=mask.node, block_mask=flags.node)
    if isinstance(options.block_mask, BlockFlags):
        flags = _block_code(spec, BlockTable(options.block_mask.table, (MASK_BLOCK, MASK_BLOCK)))
        return spec._replace(mask=mask.node, block_mask=flags.node)
    if not _keeps_all(mask):
        flags = _block_flags(spec, mask)
    if options.block_mask is not None:
        block = _block_is_kept(spec, options.block_mask)
        mask = block if _keeps_all(mask) else mask & block
        flags = casts.convert(where(block, ANY_KEPT if flags is None else flags, PARTIAL), dt.int32)
    return spec if flags is None else spec._replace(mask=mask.node, block_mask=flags.node)


def _counter(high: Array, low: Array) -> Array:
    high, low = (casts.convert(casts.convert(x, dt.uint32), dt.uint64) for x in (high, low))
    return high << 32 | low


def dropout(spec: AttentionSpec, options: Options) -> tuple[Array | None, Any]:
    """Whether dropout keeps a weight, and the factor by which it scales those that it keeps."""
    chance = options.dropout
    if not number.is_number(chance) or not 0 <= chance < 1:
        raise ArgumentError(f"attention's dropout must be a number in [0, 1), got {chance!r}.")
    if options.dropout_mask is not None:
        if (mask := as_array(options.dropout_mask)).dtype is not dt.bool_:
            raise DTypeError(f"attention's dropout_mask must be bool, got {mask.dtype}.")
        return picked("dropout_mask", mask, _score_shape(spec), list(map(Array, PLACES))), 1 / (1 - chance)
    if chance == 0:
        return None, 1
    seed = None if options.seed is None else as_array(options.seed)
    if seed is None or seed.dtype.kind not in "iu" or seed.ndim:
        raise ArgumentError("attention's dropout needs a seed: an int, or an integer array with no axes.")
    i, j = Array(I), Array(J)
    key = random.philox(element(seed), _counter(Array(B), Array(H)), casts.convert(0, dt.uint64))
    # Positions 8 apart share a counter, since one thread of an MMA holds those in both orientations.
    bits = random.philox_pair(key, _counter(i | 8, j | 8))
    word = casts.convert(where(i & 8 == 0, bits, bits >> 32), dt.uint32)
    draw = where(j & 8 == 0, word << 16, word)
    return draw >= el.minimum(casts.convert(chance * 2.0**16 + 0.5, dt.uint32), 0xFFFF) << 16, 1 / (1 - chance)
