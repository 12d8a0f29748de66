"""The microscaling formats' codes, as uint8: E8M0, which is a power of two, and the four bits of E2M1."""

import math

from fusewright.ir import dtypes as dt
from fusewright.ops import casts
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.elementwise import where

_NAN, _MANTISSA = 255, 23


def from_exponent(code: Array) -> Array:
    """2**(code - 127) as float32, or NaN."""
    bits = where(code == 0, 1 << _MANTISSA - 1, casts.convert(code, dt.int32) << _MANTISSA)
    return where(code == _NAN, math.nan, casts.bitcast(bits, dt.float32))


def to_exponent(x: Array) -> Array:
    """The least power of two that is no smaller than |x|, or the greatest that there is."""
    bits = casts.bitcast(abs(casts.convert(x, dt.float32)), dt.uint32)
    code = where(bits <= 1 << _MANTISSA - 1, 0, el.minimum(bits + (1 << _MANTISSA) - 1 >> _MANTISSA, _NAN - 1))
    return casts.convert(where(el.isnan(x), _NAN, code), dt.uint8)


def from_e2m1(code: Array) -> Array:
    """The code's value as float32. The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    step = casts.convert(code & 7, dt.float32)
    size = where(step <= 4, step * 0.5, where(step <= 6, step - 2, 6))
    return where(code & 8 == 0, size, -size)


def to_e2m1(x: Array) -> Array:
    """The nearest code, with ties to even. It saturates, and so does NaN, which the format lacks."""
    x = casts.convert(x, dt.float32)
    size = where(abs(x) < 6, abs(x), 6)
    step = where(size < 2, el.round(size * 2), where(size < 4, el.round(size) + 2, el.round(size * 0.5) + 4))
    return casts.convert(where(el.signbit(x), step + 8, step), dt.uint8)
