"""A deterministic scatter-add of floats: the result has the same bits in whatever order the threads arrive.

Each term is scaled by the greatest one at its coordinates and added as an integer, which is exact.
"""

import math
from collections.abc import Sequence

from fusewright.ir import dtypes as dt
from fusewright.ir.index import Index
from fusewright.ops import casts, indexing
from fusewright.ops.array import Array
from fusewright.ops.creation import asarray, zeros
from fusewright.ops.elementwise import isfinite, isnan, maximum, round, where

#: A digit below 2 * _BASE leaves an int64 room for 2**32 terms.
_BASE = 2.0**30
_EXPONENT, _LEAST_NORMAL = 0x7FF << 52, 1 << 52


def scatter_add(shape: Sequence[Index], terms: Array, places: Sequence[Array]) -> Array:
    """Zeros of a shape, with each term added at its coordinates."""

    def combined(values: Array, mode: str) -> Array:
        return Array(indexing.scatter(zeros(shape, dtype=dt.int64), values, asarray(True), places, mode))

    wide = casts.convert(terms, dt.float64)
    greatest = combined(casts.bitcast(abs(wide), dt.int64), "max")  # these bits are in order, and NaN's are last
    unit = casts.bitcast(maximum(greatest & _EXPONENT, _LEAST_NORMAL), dt.float64)
    own_unit = indexing.gather(unit, places, wide.extents)
    # Where a term is infinite, the halves of the first digit count those of either sign instead.
    signs = where(wide == math.inf, 1, where(wide == -math.inf, 1 << 32, 0))
    rest, digits = wide / own_unit, []
    for _ in range(2 if terms.dtype is dt.float64 else 1):
        whole = round(rest * _BASE)
        digits.append(combined(where(isfinite(own_unit), casts.convert(whole, dt.int64), signs), "add"))
        rest = rest * _BASE - whole
    total = sum(casts.convert(digit, dt.float64) / _BASE ** (place + 1) for place, digit in enumerate(digits))
    infinite = where(digits[0] >> 32 == 0, unit, where(digits[0] & 0xFFFFFFFF == 0, -unit, math.nan))
    result = where(isnan(casts.bitcast(greatest, dt.float64)), math.nan, where(isfinite(unit), total * unit, infinite))
    return casts.convert(result, terms.dtype)
