"""Attention on float8, whose values a wider dtype holds exactly. Each rounding to float8 is explicit."""

from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import DTypeError, ShapeError
from fusewright.ops import casts, codes, indexing, number, reductions, views
from fusewright.ops.array import Array, as_array, described
from fusewright.ops.attention.options import options_of, result_dtype
from fusewright.ops.attention.passes import AttentionCall, Rounding, Units
from fusewright.ops.attention.scalars import element
from fusewright.ops.creation import asarray, iota
from fusewright.ops.trace import guards, operation

#: The elements that share a scale in the microscaling formats.
BLOCK = 32


def _scale_factors(name: str, value: Any) -> Array:
    """A scale as float32. A uint8 holds an E8M0 exponent."""
    x = casts.convert(value, dt.float32) if number.is_number(value) else as_array(value)
    if x.dtype is dt.uint8:
        return codes.decoded(x, dt.float8_e8m0fnu)
    if x.dtype.kind != "f":
        raise DTypeError(f"{name} must be floats, or uint8 exponents; got {x.dtype}. Convert with fw.astype first.")
    return casts.convert(x, dt.float32)


def one_number(name: str, value: Any) -> Array:
    x = _scale_factors(name, value)
    if ix.product(x.extents) != 1:
        raise ShapeError(f"{name} must be one number, got shape {described(x.extents)}.")
    return views.reshaped(x, ())


def widened(name: str, x: Any, descale: Any) -> tuple[Array, Array]:
    """A float8 operand in bfloat16, and the scalar by which it is still to be multiplied."""
    x, name, descale = as_array(x), f"descale_{name}", _scale_factors(f"descale_{name}", descale)
    if x.dtype.kind != "f" or x.dtype.bits != 8:
        raise DTypeError(f"attention_fp8 takes float8 operands, got {x.dtype}. For wider ones there is fw.attention.")
    if ix.product(descale.extents) == 1:
        return casts.convert(x, dt.bfloat16), element(views.reshaped(descale, ()))
    at = []
    for axis, (length, own) in enumerate(zip(x.extents, descale.extents, strict=False)):
        if own == 1 or guards().equal(own, length):
            at.append(iota(x.extents, axis) if own != 1 else views.expanded(asarray(0), x.extents))
        elif axis >= 2 and guards().equal(own, ix.ceil_div(length, BLOCK)):
            at.append(iota(x.extents, axis) >> BLOCK.bit_length() - 1)
    if not len(at) == x.ndim == descale.ndim:
        raise ShapeError(
            f"{name} has shape {described(descale.extents)} for an operand of {described(x.extents)}. It must be one "
            f"number, or have along each axis 1, the operand's length, or for the last two one for each {BLOCK}."
        )
    return casts.convert(casts.widen(x) * indexing.gather(descale, at, x.extents), dt.bfloat16), asarray(1.0)


def rounding_of(name: str, scale: Any, descale: Any, dtype: DType) -> Rounding | None:
    if scale is None:
        return None
    scale = one_number(f"scale_{name}", scale)
    descale = 1 / scale if descale is None else one_number(f"descale_{name}", descale)
    return lambda x: casts.widen(casts.convert(x * element(scale), dtype)), element(descale)


def greatest(x: Array) -> Array:
    return asarray(0.0) if 0 in x.extents else reductions.max(abs(x))


@operation
def attention_fp8(
    q: Any,
    k: Any,
    v: Any,
    *,
    descale_q: Any = 1.0,
    descale_k: Any = 1.0,
    descale_v: Any = 1.0,
    scale_s: Any = None,
    descale_s: Any = None,
    scale_o: Any = 1.0,
    dtype: Any = None,
    **options: Any,
) -> tuple[Array, Array, Array, Array]:
    """`attention` of float8 arrays times their descales, with its options. Returns (out, lse, amax_s, amax_o).

    A descale is one number, or one for each block of 32 as in MXFP8. With `scale_s`, the weights times that are rounded
    to q's dtype, and count `descale_s` times. The output is multiplied by `scale_o`, and rounded to `dtype` or q's.
    The amaxes are the greatest weight and the output's greatest magnitude, before their scales.
    """
    narrow = as_array(q).dtype
    operands, units = zip(*map(widened, "qkv", (q, k, v), (descale_q, descale_k, descale_v)), strict=True)
    rounding = rounding_of("s", scale_s, descale_s, narrow)
    call = AttentionCall(operands, options_of("attention_fp8", options), Units(*units)._replace(weight=rounding))
    found = call.forward(dt.float32)
    out = casts.convert(found.out * one_number("scale_o", scale_o), result_dtype(dtype, narrow))
    return out, found.lse, greatest(found.max_weight), greatest(found.out)


@operation
def attention_fp8_backward(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    cotangent: Any,
    *,
    descale_q: Any = 1.0,
    descale_k: Any = 1.0,
    descale_v: Any = 1.0,
    descale_o: Any = 1.0,
    descale_do: Any = 1.0,
    scale_s: Any = None,
    descale_s: Any = None,
    scale_dp: Any = None,
    descale_dp: Any = None,
    scale_dq: Any = 1.0,
    scale_dk: Any = 1.0,
    scale_dv: Any = 1.0,
    dtype: Any = None,
    **options: Any,
) -> tuple[Array, ...]:
    """The backward pass of `attention_fp8`. Returns (dq, dk, dv, amax_dq, amax_dk, amax_dv, amax_dp).

    The cotangent is float8 too. With `scale_dp`, the gradients of the scores, dS, are rounded to its dtype, as
    the weights are to q's. The results are multiplied by their scales, and rounded to `dtype` or the cotangent's.
    """
    narrow, out, lse = as_array(cotangent).dtype, as_array(out), as_array(lse)
    given = (q, k, v, cotangent), (descale_q, descale_k, descale_v, descale_do)
    (*operands, g), units = zip(*map(widened, ("q", "k", "v", "do"), *given), strict=True)
    roundings = rounding_of("s", scale_s, descale_s, as_array(q).dtype), rounding_of("dp", scale_dp, descale_dp, narrow)
    call = AttentionCall(operands, options_of("attention_fp8_backward", options), Units._make((*units, *roundings)))
    call.require_results(out=out, lse=lse, cotangent=g)
    found = call.backward(casts.widen(out) * one_number("descale_o", descale_o), None, lse, g, None, dt.float32)
    scales = map(one_number, ("scale_dq", "scale_dk", "scale_dv"), (scale_dq, scale_dk, scale_dv))
    dtype = result_dtype(dtype, narrow)
    scaled = (casts.convert(x * scale, dtype) for x, scale in zip(found.of_operands, scales, strict=True))
    return *scaled, *map(greatest, (*found.of_operands, found.max_ds))
