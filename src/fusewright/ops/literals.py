"""Lists of numbers that are simple functions of their position, as those in code that unpacks weights are.

As expressions of an iota, a permutation turns a gather into a view, and a table turns a lookup into arithmetic.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir.nodes import Iota
from fusewright.ops import casts, codes, views
from fusewright.ops.array import Array


def _digits(values: Sequence[int]) -> list[tuple[int, int]] | None:
    """The lengths and strides of a view of `range(len(values))` whose elements are the values, if there is one."""
    digits: list[tuple[int, int]] = []
    rest = values
    while len(rest) > 1:
        length = next((i for i in range(2, len(rest)) if rest[i] != i * rest[1]), len(rest))
        digits.insert(0, (length, rest[1]))
        rest = rest[::length]
    elements = [0]
    for length, stride in digits:
        elements = [start + i * stride for start in elements for i in range(length)]
    return digits if elements == list(values) and sorted(values) == list(range(len(values))) else None


def _scaled_digits(values: Sequence[Any]) -> list[tuple[int, int]] | None:
    """As `_digits`, for integers that may have a common factor."""
    if len(values) < 2 or any(type(x) is not int for x in values) or not any(values):
        return None
    step = math.gcd(*values)
    return _digits([x // step for x in values])


def _is_float4_table(values: Sequence[Any]) -> bool:
    if len(values) != 16 or any(type(x) not in (int, float) for x in values):
        return False
    table = np.arange(16, dtype=np.uint8).view(dt.float4_e2m1fn.numpy).astype(float)
    return np.array_equal(np.array(values, float), table) and np.array_equal(np.signbit(values), np.signbit(table))


def has_closed_form(values: Sequence[Any], dtype: dt.DType) -> bool:
    if dtype.kind == "f":
        return _is_float4_table(values)
    return dtype.kind in "iu" and bool(_scaled_digits(values)) and max(values) <= dt.limits(dtype)[1]


def closed_form(values: Sequence[Any], dtype: dt.DType) -> Array:
    """The array of these values, for which `has_closed_form` holds."""
    positions = Array(Iota((), (len(values),), dt.int64, 0))
    digits = _scaled_digits(values)
    if digits is None:
        return casts.convert(codes.decoded(casts.convert(positions, dt.uint8), dt.float4_e2m1fn), dtype)
    in_memory, step = sorted(digits, key=lambda digit: -digit[1]), math.gcd(*values)
    split = views.reshaped(positions, [length for length, _ in in_memory])
    permuted = views.reshaped(views.permute_dims(split, list(map(in_memory.index, digits))), positions.extents)
    return casts.convert(permuted if step == 1 else permuted * step, dtype)
