"""Conversions to and from the dtypes that are only stored, such as int4. They are integer arithmetic on the codes."""

import math
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import DTypeError
from fusewright.ops import casts
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.elementwise import where
from fusewright.ops.pointwise import apply, declare

#: float32's mantissa bits, and the bits of 2**-127, which is subnormal there.
_MANTISSA, _LEAST_POWER = 23, 1 << 22
_E8M0_NAN, _FLOAT4_SIGN = 255, 8


def _from_float4(code: Any) -> Any:
    """The value of the float4 in a byte's lowest bits."""
    return (code & 15).view(dt.float4_e2m1fn.numpy).astype(float)


# A GPU moves the bits to their places in a float32, and multiplies to correct the exponent's bias. That takes 0.5
# through a subnormal, which is slow on CPUs.
FROM_FLOAT4 = declare(
    _from_float4,
    {"uint8": "fw_bitcast<float>((({0} & 6) ? 252u + ({0} & 7) : 252u * ({0} & 1)) << 22 | (u32)({0} & 8) << 28)"},
    gpu={"uint8": "fw_bitcast<float>((u32)((i32)((u32){0} << 28) >> 6) & 0x81c00000u) * 0x1p126f"},
    result=dt.float32,
    cost=4,
)


def _to_float4(x: Array) -> Array:
    """The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Ties go to the even code."""
    size = el.minimum(abs(x), 6)
    code = where(size < 2, el.round(size * 2), where(size < 4, el.round(size) + 2, el.round(size * 0.5) + 4))
    return where(el.isnan(x), _FLOAT4_SIGN, where(el.signbit(x), code + _FLOAT4_SIGN, code))


def _from_e8m0(code: Array) -> Array:
    bits = where(code == 0, _LEAST_POWER, casts.convert(code, dt.int32) << _MANTISSA)
    return where(code == _E8M0_NAN, math.nan, casts.bitcast(bits, dt.float32))


def _to_e8m0(x: Array) -> Array:
    """The nearest power of two, with ties upwards. What is not positive, or is too large, gives NaN."""
    bits = casts.bitcast(x, dt.uint32)
    code = where(bits < _LEAST_POWER * 3 // 2, 0, bits + (1 << _MANTISSA - 1) >> _MANTISSA)
    return where(x > 0, code, _E8M0_NAN)


def decoded(code: Array, dtype: DType) -> Array:
    """The values of uint8 codes, in a dtype that holds them exactly. Bits above the dtype's width are ignored."""
    spare = 8 - dtype.width
    if dtype is dt.float4_e2m1fn:
        return apply(FROM_FLOAT4, [code], dt.float32)
    if dtype is dt.float8_e8m0fnu:
        return _from_e8m0(code)
    integers = casts.convert(code, dt.int8 if dt.limits(dtype)[0] < 0 else dt.uint8)
    return el.bitwise_right_shift(integers << spare, spare) if integers.dtype is dt.int8 else integers & 255 >> spare


def encoded(x: Array, dtype: DType) -> Array:
    """The uint8 codes for x."""
    if dtype is dt.float4_e2m1fn:
        code = _to_float4(casts.convert(x, dt.float32))
    elif dtype is dt.float8_e8m0fnu:
        code = _to_e8m0(casts.convert(x, dt.float32))
    else:
        integers = casts.convert(x, dt.int8)
        code = (el.clip(integers, *dt.limits(dtype)) if x.dtype.kind == "f" else integers) & 2**dtype.width - 1
    return casts.convert(code, dt.uint8)


def convert_codes(x: Array, dtype: DType) -> Array:
    """`casts.convert`, where either dtype is one of codes."""
    if dt.float4_e2m1fn_x2 in (x.dtype, dtype):
        raise DTypeError(
            f"cannot convert {x.dtype} to {dtype}: each element of float4_e2m1fn_x2 is two numbers. "
            "Use fw.bitcast between it and float4_e2m1fn."
        )
    if x.dtype.kind == "c":
        return casts.convert(decoded(casts.bitcast(x, dt.uint8), x.dtype), dtype)
    return casts.bitcast(encoded(x, dtype), dtype)
