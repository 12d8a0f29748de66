"""Several narrow elements in one word."""

import functools
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import DTypeError, ShapeError
from fusewright.ops import casts, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array, as_array, described
from fusewright.ops.creation import iota
from fusewright.ops.trace import guards, operation

__all__ = ["bitcast"]


def fields(words: Array, width: int, count: int | None = None) -> Array:
    """The unsigned bit fields of each word along a new last axis, lowest first. By default they fill the word."""
    shifts = casts.convert(iota([count or words.dtype.bits // width], 0) * width, words.dtype)
    return el.bitwise_and(views.expand_dims(words, -1) >> shifts, 2**width - 1)


def _joined(parts: Array, width: int) -> Array:
    """The inverse of `fields`. The parts have the words' dtype."""
    shifted = ((part & 2**width - 1) << width * i for i, part in enumerate(views.unstack(parts, axis=-1)))
    words: Array = functools.reduce(el.bitwise_or, shifted)
    return words


@operation
def bitcast(x: Any, dtype: Any, /) -> Array:
    """The bits of x as another dtype. If the widths differ, the last axis grows or shrinks; low bits come first."""
    x, dtype = as_array(x), dt.as_dtype(dtype)
    old, new, unsigned = x.dtype.width, dtype.width, dt.unsigned(dtype.bits)
    if dt.bool_ in (x.dtype, dtype):
        raise DTypeError("bitcast does not take bool, whose bits are not fixed. Convert with fw.astype.")
    if old == new:
        return casts.bitcast(x, dtype)
    count = max(old, new) // min(old, new)
    if not x.ndim or (old < new and guards().assume_multiple(x.extents[-1], count) != count):
        raise ShapeError(
            f"cannot bitcast {x.dtype} of shape {described(x.extents)} to {dtype}: "
            "there must be a last axis, and its bits must make whole elements."
        )
    *outer, length = x.extents
    bits = casts.bitcast(x, dt.unsigned(x.dtype.bits))
    if old > new:
        result = views.reshaped(casts.convert(fields(bits, new, count), unsigned), (*outer, length * count))
    else:
        result = _joined(views.reshaped(casts.convert(bits, unsigned), (*outer, length // count, count)), old)
    return casts.bitcast(result, dtype)
