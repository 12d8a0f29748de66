"""Matmuls. They accumulate in float32, float64 or int32, and are rounded once."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from fusewright.ir.index import Index
from fusewright.ir.nodes import SCALE_BLOCK, Cast, Failure, Matmul, MatmulSpec
from fusewright.ops import casts, indexing, number, reductions, views
from fusewright.ops.array import Array, as_array, described
from fusewright.ops.creation import iota, zeros
from fusewright.ops.elementwise import fma, maximum, multiply, where
from fusewright.ops.pointwise import checked
from fusewright.ops.trace import guards, operation
from fusewright.ops.views import with_item

__all__ = ["grouped_matmul", "matmul"]

_MOST_UNROLLED = 27
RULE_FOR_ENDS = "grouped_matmul's ends must not decrease, and must lie between 0 and the length that they divide."


def promoted(op: str, a: Any, b: Any) -> tuple[Array, Array]:
    """A matmul's operands in one dtype, except that 8-bit dtypes of one kind multiply each other as they are."""
    a, b = as_array(a), as_array(b)
    if a.dtype.bits == b.dtype.bits == 8 and {a.dtype.kind, b.dtype.kind} in ({"f"}, {"i"}, {"u"}, {"i", "u"}):
        return a, b
    dtype = casts.promote(a.dtype, b.dtype)
    if dtype is dt.bool_:
        raise DTypeError(f"{op} does not take bool. Convert with fw.astype first.")
    return casts.convert(a, dtype), casts.convert(b, dtype)


def rounded(accumulator: Array, operand: DType, dtype: Any) -> Array:
    """The accumulator in the dtype that was asked for. The default is the operands', unless they have only 8 bits."""
    default = accumulator.dtype if operand.bits == 8 else operand
    return casts.convert(accumulator, default if dtype is None else dt.as_dtype(dtype))


def uses_tf32(op: str, tf32: Any, dtype: DType) -> bool:
    if not isinstance(tf32, bool):
        raise ArgumentError(f"{op}'s tf32 must be True or False, got {tf32!r}.")
    return tf32 and dtype is dt.float32


def matmul_node(a: Array, b: Array, spec: MatmulSpec, ends: Array | None = None) -> Array:
    """The matmul primitive, whose result has the accumulator's dtype."""
    batch = ends.extents if ends is not None and spec.grouped == "terms" else a.extents[:-2]
    shape, dtype = (*batch, a.extents[-2], b.extents[-1]), dt.accumulator_dtype(a.dtype)
    if 0 in (*a.extents, *b.extents, *shape):
        return zeros(shape, dtype=dtype)
    return Array(Matmul(tuple(x.node for x in (a, b, ends) if x is not None), shape, dtype, spec))


def summed_products(a: Array, b: Array, axes: Sequence[int]) -> Array:
    """A matmul as multiplications and a sum over `axes`. The operands broadcast, and a short sum is unrolled."""
    dtype = dt.accumulator_dtype(a.dtype)
    a, b = views.broadcast_together([casts.convert(x, dtype) for x in (a, b)], "matmul")
    lengths = [a.extents[axis] for axis in axes]
    if not all(isinstance(length, int) for length in lengths) or ix.evaluate(ix.product(lengths), {}) > _MOST_UNROLLED:
        return reductions.sum(a * b, tuple(axes), dtype=dtype)
    accumulator = casts.convert(0, dtype)
    for term in itertools.product(*(range(ix.evaluate(length, {})) for length in lengths)):
        key = tuple(dict(zip(axes, term, strict=True)).get(axis, slice(None)) for axis in range(a.ndim))
        accumulator = fma(a[key], b[key], accumulator) if dtype.kind == "f" else a[key] * b[key] + accumulator
    return accumulator


def for_gradients(g: Array, *others: Array) -> list[Array]:
    """A cotangent and its matmul's operands in one dtype: theirs, or bfloat16 in place of float8."""
    dtype = dt.bfloat16 if others[0].dtype.bits == 8 else others[0].dtype
    was_widened = isinstance(g.node, Cast) and g.node.args[0].dtype is dtype
    return [casts.convert(x, dtype) for x in (Array(g.node.args[0]) if was_widened else g, *others)]


def pulled(spec: MatmulSpec, g: Array, a: Array, b: Array, ends: Array | None = None) -> list[Array]:
    """The cotangents of the primitive's operands."""
    (g, a, b), spec = for_gradients(g, a, b), MatmulSpec(spec.tf32, spec.grouped)
    if spec.grouped == "terms":
        by_rows = spec._replace(grouped="rows")
        return [matmul_node(b, g.mT, by_rows, ends).mT, matmul_node(a.mT, g, by_rows, ends)]
    by_terms = spec._replace(grouped="terms") if spec.grouped else spec
    return [matmul_node(g, b.mT, spec, ends), matmul_node(a.mT, g, by_terms, ends)]


def _require_shared_length(op: str, a: Array, b: Array) -> None:
    if not a.ndim or not b.ndim or not guards().equal(a.extents[-1], b.extents[max(0, b.ndim - 2)]):
        raise ShapeError(
            f"{op} cannot multiply shapes {described(a.extents)} and {described(b.extents)}: the first one's last "
            "axis must be as long as the second one's last but one, or as its only one. Transpose with .mT."
        )


def _expanded_scale(name: str, scale: Any, shape: Sequence[Index], k_axis: int) -> Array:
    """A scale for each element of an operand of this shape, or for each row or column if it is constant along K."""
    scale = casts.widen(as_array(scale))
    given = scale.extents
    scale = views.reshaped(scale, (*[1] * (len(shape) - scale.ndim), *given))
    for axis in (scale.ndim - 2, scale.ndim - 1):
        count, length, is_k = scale.extents[axis], shape[axis - scale.ndim], axis == scale.ndim + k_axis
        if scale.ndim == len(shape) and (count == 1 or (not is_k and guards().equal(count, length))):
            continue
        if not 2 <= len(given) <= len(shape) or not guards().equal(count, ix.ceil_div(length, SCALE_BLOCK)):
            line, each = ("row", (shape[-2], 1)) if k_axis == -1 else ("column", (1, shape[-1]))
            blocks = [ix.ceil_div(n, SCALE_BLOCK) for n in shape[-2:]]
            raise ShapeError(
                f"{name} has shape {described(given)}, for an operand of shape {described(shape)}. It must be one "
                f"number, or one for each {line}, as {described(each)}. Either axis may instead have one for each "
                f"{SCALE_BLOCK} elements, as in {described(blocks)}. For other scales, multiply the operand itself."
            )
        scale = views.sliced(views.repeated_view(scale, axis, SCALE_BLOCK, whole=False), axis, 0, length)
    return views.expanded(scale, with_item(shape, len(shape) + k_axis, scale.extents[k_axis]), name)


def scaled_matmul(a: Array, b: Array, scale_a: Any, scale_b: Any, spec: MatmulSpec) -> Array:
    """The accumulator of two matrices, or of batches of them. Scales that vary along K multiply the operands."""
    batch = views.broadcast_together([zeros(x.extents[:-2]) for x in (a, b)], "matmul's batch")[0].extents
    shape, has_one_b = (*batch, a.extents[-2], b.extents[-1]), ix.product(b.extents[:-2]) == 1
    before, after = dict[bool, Array](), []
    for is_b, name, x, scale in ((False, "scale_a", a, scale_a), (True, "scale_b", b, scale_b)):
        if number.is_number(scale):
            after.append(scale)
        elif scale is not None:
            each = _expanded_scale(name, scale, (*batch, *x.extents[-2:]), -2 if is_b else -1)
            if each.extents[-2 if is_b else -1] == 1:
                after.append(views.expanded(each, shape))
            else:
                before[is_b] = each
    joins_rows = has_one_b and (True not in before or not batch)  # then the batch is only more rows

    def arranged(x: Array, is_b: bool) -> Array:
        if not joins_rows:
            return views.expanded(x, (*batch, *x.extents[-2:]))
        return views.reshaped(x, x.extents[-2:] if is_b else (ix.product(shape[:-1]), x.extents[-1]))

    a, b = arranged(a, False), arranged(b, True)
    if before:
        spec = spec._replace(block_scaled=dt.is_float8(a.dtype))
        wide = dt.float64 if dt.float64 in (x.dtype for x in (a, *before.values())) else dt.float32
        a, b = (
            casts.convert(x, wide) * arranged(before[is_b], is_b) if is_b in before else casts.convert(x, wide)
            for is_b, x in ((False, a), (True, b))
        )
    return functools.reduce(multiply, after, views.reshaped(matmul_node(a, b, spec), shape))


@operation
def matmul(
    x1: Any, x2: Any, /, *, dtype: Any = None, tf32: bool = False, scale_a: Any = None, scale_b: Any = None
) -> Array:
    """x1 @ x2. Leading axes are a batch, and broadcast. int8 gives int32, and float8 gives float32.

    The sums are multiplied by the scales, of x1's rows and of x2's columns, and then rounded to `dtype`. A scale may
    instead belong to a block of 128 elements along K, or to one of 128 x 128.
    With `tf32`, a GPU may round float32 operands to 10 bits of mantissa.
    """
    a, b = promoted("matmul", x1, x2)
    _require_shared_length("matmul", a, b)
    spec = MatmulSpec(uses_tf32("matmul", tf32, a.dtype))
    dropped = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    a, b = views.expand_dims(a, 0) if a.ndim == 1 else a, views.expand_dims(b, 1) if b.ndim == 1 else b
    return rounded(views.squeeze(scaled_matmul(a, b, scale_a, scale_b, spec), dropped), a.dtype, dtype)


def checked_ends(ends: Array, rows: int, rule: str) -> Array:
    """The ends of a grouped matmul's groups, as the primitive takes them."""
    ends = casts.convert(ends, dt.int64)
    previous = indexing.gather(ends, [maximum(iota(ends.extents, 0) - 1, 0)], ends.extents)
    ok = checked((previous >= 0) & (previous <= ends) & (ends <= rows), Failure(OutOfRangeError, rule))
    return casts.convert(where(ok, ends, 0), dt.int32)


@operation
def grouped_matmul(x: Any, weights: Any, ends: Any, /, *, dtype: Any = None, tf32: bool = False) -> Array:
    """Each run of x's rows times its own matrix: x[ends[g - 1]:ends[g]] @ weights[g]. Later rows give zeros.

    x is [M, K], weights [G, K, N], and ends [G] integers, which only the device reads. If `weights` is [K, N], the runs
    are along K instead, and each gives its own matrix of a [G, M, N] result, as in the gradient of the weights.
    """
    (a, b), ends = promoted("grouped_matmul", x, weights), as_array(ends)
    has_ranks = (a.ndim, b.ndim, ends.ndim) in ((2, 3, 1), (2, 2, 1))
    if not has_ranks or (b.ndim == 3 and not guards().equal(b.extents[0], ends.extents[0])):
        shapes = ", ".join(str(described(item.extents)) for item in (a, b, ends))
        raise ShapeError(f"grouped_matmul takes shapes [M, K], [G, K, N] or [K, N], and [G]; got {shapes}.")
    _require_shared_length("grouped_matmul", a, b)
    if ends.dtype.kind not in "iu" or (dt.accumulator_dtype(a.dtype).kind != "f" and a.dtype.bits != 8):
        raise DTypeError(
            f"grouped_matmul takes operands of floats or 8-bit integers, and integer ends; got {a.dtype} and "
            f"{ends.dtype}. Convert with fw.astype first."
        )
    grouped, length = ("rows", a.shape[0]) if b.ndim == 3 else ("terms", a.shape[1])
    spec = MatmulSpec(uses_tf32("grouped_matmul", tf32, a.dtype), grouped)
    return rounded(matmul_node(a, b, spec, checked_ends(ends, length, RULE_FOR_ENDS)), a.dtype, dtype)
