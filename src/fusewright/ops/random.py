"""Random bits as a pure function of a seed and an element's index, so that any kernel can make them again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.index import Index
from fusewright.ops import casts, views
from fusewright.ops.array import Array
from fusewright.ops.creation import iota, zeros
from fusewright.ops.pointwise import apply, declare
from fusewright.ops.trace import guards

_WORDS = 4  # that one counter gives
_WORD_BITS = dt.uint32.bits


def _philox(key: Any, counter: Any, word: Any) -> Any:
    """Philox4x32-10, of Salmon, Moraes, Dror and Shaw (2011)."""
    low = 0xFFFFFFFF
    a, b, c, d = counter & low, counter >> 32, np.uint64(0), np.uint64(0)
    for number in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        keys = (key + number * 0x9E3779B9) & low, ((key >> 32) + number * 0xBB67AE85) & low
        a, b, c, d = second >> 32 ^ b ^ keys[0], second & low, first >> 32 ^ d ^ keys[1], first & low
    return np.choose(word.astype(np.intp), [a, b, c, d])


def _philox_pair(key: Any, counter: Any) -> Any:
    """Philox2x32-10, with the key's low half."""
    low = 0xFFFFFFFF
    a, b = counter & low, counter >> 32
    for number in range(10):
        product = a * 0xD256D193
        a, b = product >> 32 ^ b ^ (key + number * 0x9E3779B9) & low, product & low
    return b << 32 | a


_PHILOX_PAIR = declare(_philox_pair, {"uint64": "fw_philox_pair({0}, {1})"}, cost=20)
_PHILOX = declare(_philox, {"uint64": "fw_philox({0}, {1}, {2})"}, cost=50, result=dt.uint32)


def philox(key: Array, counter: Array, word: Array) -> Array:
    """One of a counter's four words, each a uniform uint32."""
    return apply(_PHILOX, [casts.convert(x, dt.uint64) for x in (key, counter, word)], dt.uint32)


def philox_pair(key: Array, counter: Array) -> Array:
    """A uniform uint64 for half the work, from a key of 32 bits."""
    return apply(_PHILOX_PAIR, [casts.convert(x, dt.uint64) for x in (key, counter)], dt.uint64)


def random_bits(seed: Array, shape: Sequence[Index], bits: int = _WORD_BITS) -> Array:
    """Uniform numbers of 16 or 32 bits as uint32, from a 0-d integer seed. Row-major neighbours share a counter."""
    if 0 in shape:
        return zeros(shape, dtype=dt.uint32)
    size, parts = ix.product(shape), _WORD_BITS // bits
    guards().assume_multiple(size, _WORDS * parts)
    counters = guards().extent(ix.ceil_div(guards().resolve(size), _WORDS * parts))
    counter, word, part = (iota((counters, _WORDS, parts), axis) for axis in range(3))
    drawn = philox(seed, counter, word)
    if parts > 1:
        drawn = drawn >> casts.convert(part, dt.uint32) * bits & (1 << bits) - 1
    flat = views.reshaped(drawn, (counters * _WORDS * parts,))
    return views.reshaped(views.sliced(flat, 0, 0, size), tuple(map(guards().resolve, shape)))
