"""Integers of a few bits, several to a word."""

from fusewright.ops import casts, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.creation import iota


def fields(words: Array, bits: int) -> Array:
    """The unsigned bit fields of each word along a new last axis, lowest first."""
    count = words.dtype.bits // bits
    shifts = casts.convert(iota([count], 0) * bits, words.dtype)
    return el.bitwise_and(views.expand_dims(words, -1) >> shifts, 2**bits - 1)
