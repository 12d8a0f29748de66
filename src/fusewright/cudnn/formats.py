"""For each data type, the dtype that holds its values, how they are rounded, and how they are encoded in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from fusewright.cudnn.enums import data_type
from fusewright.ir import dtypes as dt
from fusewright.ops import casts, codes
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array


def converted(x: Array, dtype: dt.DType) -> Array:
    """Converts as cuDNN does: a conversion to an integer rounds to nearest, and saturates."""
    if dtype.kind in "iu" and x.dtype.kind == "f":
        x = el.round(casts.widen(x))
    elif dtype.kind in "iu" and x.dtype.kind in "iu":
        (least, greatest), (low, high) = dt.limits(dtype), dt.limits(x.dtype)
        x = el.clip(x, least if least > low else None, greatest if greatest < high else None)
    return casts.convert(x, dtype)


class Code(NamedTuple):
    """The encoding as uint8 of a format that has no arithmetic, such as FP4_E2M1."""

    bits: int
    greatest: float
    encode: Callable[[Array], Array]
    decode: Callable[[Array], Array]


class Format(NamedTuple):
    dtype: dt.DType
    code: Code | None = None
    vector: int = 1

    @property
    def greatest(self) -> float:
        if self.code or self.dtype is dt.bool_:
            return self.code.greatest if self.code else 1
        return (casts.finfo if self.dtype.kind == "f" else casts.iinfo)(self.dtype).max

    def decoded(self, stored: Array) -> Array:
        return casts.convert(self.code.decode(stored), self.dtype) if self.code else stored

    def rounded(self, x: Array) -> Array:
        return self.decoded(self.code.encode(x)) if self.code else converted(x, self.dtype)


def _code(dtype: dt.DType, greatest: float, prepared: Callable[[Array], Array]) -> Code:
    """`prepared` rounds and saturates a value wherever cuDNN does that otherwise than our conversion."""
    decode = functools.partial(codes.decoded, dtype=dtype)
    return Code(dtype.width, greatest, lambda x: codes.encoded(prepared(x), dtype), decode)


def _power_above(x: Array) -> Array:
    """The least power of two that is no smaller than |x|, within the range of E8M0."""
    size, mantissa = el.clip(abs(casts.convert(x, dt.float32)), 2.0**-127, 2.0**127), 2**23 - 1
    raised = casts.bitcast(casts.bitcast(size, dt.int32) + mantissa & ~mantissa, dt.float32)
    return el.where(size > 2.0**-127, raised, size)


def _saturating_nan(x: Array) -> Array:
    x = casts.convert(x, dt.float32)
    return el.where(el.isnan(x), el.copysign(6.0, x), x)


FORMATS = {
    data_type.FLOAT: Format(dt.float32),
    data_type.FAST_FLOAT_FOR_FP8: Format(dt.float32),
    data_type.DOUBLE: Format(dt.float64),
    data_type.HALF: Format(dt.float16),
    data_type.BFLOAT16: Format(dt.bfloat16),
    data_type.FP8_E4M3: Format(dt.float8_e4m3fn),
    data_type.FP8_E5M2: Format(dt.float8_e5m2),
    data_type.FP8_E8M0: Format(dt.float32, _code(dt.float8_e8m0fnu, 2.0**127, _power_above)),
    data_type.FP4_E2M1: Format(dt.bfloat16, _code(dt.float4_e2m1fn, 6, _saturating_nan)),
    data_type.INT4: Format(dt.int8, _code(dt.int4, 7, lambda x: el.clip(converted(x, dt.int8), -8, 7))),
    data_type.INT8: Format(dt.int8),
    data_type.INT8x4: Format(dt.int8, vector=4),
    data_type.INT8x32: Format(dt.int8, vector=32),
    data_type.UINT8: Format(dt.uint8),
    data_type.UINT8x4: Format(dt.uint8, vector=4),
    data_type.INT32: Format(dt.int32),
    data_type.INT64: Format(dt.int64),
    data_type.BOOLEAN: Format(dt.bool_),
    data_type.BYTE_BOOLEAN: Format(dt.bool_),
}
#: BOOLEAN, where it takes a bit.
BITS = Format(
    dt.bool_, Code(1, 1, lambda x: casts.convert(casts.convert(x, dt.bool_), dt.uint8), lambda code: code != 0)
)
