"""Comparisons, bits and selection."""

from typing import Any

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import DTypeError
from fusewright.ops import casts
from fusewright.ops.array import Array, as_array
from fusewright.ops.pointwise import BITWISE, COMPARISON, INTEGER, LOGICAL, apply, composite, declare, pointwise
from fusewright.ops.trace import operation


@pointwise(COMPARISON, "{0} == {1}")
def equal(x1: Any, x2: Any, /) -> Any:
    """x1 == x2."""
    return x1 == x2


@pointwise(COMPARISON, "{0} != {1}")
def not_equal(x1: Any, x2: Any, /) -> Any:
    """x1 != x2."""
    return x1 != x2


@pointwise(COMPARISON, "{0} < {1}")
def less(x1: Any, x2: Any, /) -> Any:
    """x1 < x2."""
    return x1 < x2


@pointwise(COMPARISON, "{0} <= {1}")
def less_equal(x1: Any, x2: Any, /) -> Any:
    """x1 <= x2."""
    return x1 <= x2


@composite(COMPARISON)
def greater(x1: Array, x2: Array, /) -> Array:
    """x1 > x2."""
    return less(x2, x1)


@composite(COMPARISON)
def greater_equal(x1: Array, x2: Array, /) -> Array:
    """x1 >= x2."""
    return less_equal(x2, x1)


@pointwise(BITWISE, "{0} & {1}")
def bitwise_and(x1: Any, x2: Any, /) -> Any:
    """x1 & x2."""
    return x1 & x2


@pointwise(BITWISE, "{0} | {1}")
def bitwise_or(x1: Any, x2: Any, /) -> Any:
    """x1 | x2."""
    return x1 | x2


@pointwise(BITWISE, "{0} ^ {1}")
def bitwise_xor(x1: Any, x2: Any, /) -> Any:
    """x1 ^ x2."""
    return x1 ^ x2


@pointwise(BITWISE, {"b": "{0} ^ 1", "iu": "~{0}"})
def bitwise_invert(x: Any, /) -> Any:
    """~x."""
    return ~x


@pointwise(INTEGER, "($U){1} < 8 * sizeof($T) ? ($U){0} << {1} : 0")
def bitwise_left_shift(x1: Any, x2: Any, /) -> Any:
    """x1 << x2. A count that is negative or not below the width shifts every bit out."""
    return np.left_shift(x1, x2)


@pointwise(INTEGER, "($U){1} < 8 * sizeof($T) ? {0} >> {1} : {0} >> (8 * sizeof($T) - 1) >> 1")
def bitwise_right_shift(x1: Any, x2: Any, /) -> Any:
    """x1 >> x2. A count that is negative or not below the width shifts every bit out."""
    return np.right_shift(x1, x2)


@composite(LOGICAL)
def logical_and(x1: Array, x2: Array, /) -> Array:
    """Whether both operands are nonzero."""
    return bitwise_and(x1, x2)


@composite(LOGICAL)
def logical_or(x1: Array, x2: Array, /) -> Array:
    """Whether either operand is nonzero."""
    return bitwise_or(x1, x2)


@composite(LOGICAL)
def logical_xor(x1: Array, x2: Array, /) -> Array:
    """Whether exactly one operand is nonzero."""
    return bitwise_xor(x1, x2)


@composite(LOGICAL)
def logical_not(x: Array, /) -> Array:
    """Whether each element is zero."""
    return bitwise_invert(x)


def _to_the_chosen(g: Array, y: Array, condition: Array, x1: Array, x2: Array) -> list[Array | None]:
    return [None, where(condition, g, 0), where(condition, 0, g)]


_SELECT = declare(np.where, "{0} ? {1} : {2}", derivative=_to_the_chosen)


@operation
def where(condition: Any, x1: Any, x2: Any, /) -> Array:
    """x1 where the condition holds, else x2."""
    condition, dtype = as_array(condition), casts.result_type(x1, x2)
    if condition.dtype is not dt.bool_:
        raise DTypeError(f"where needs a bool condition, got {condition.dtype}. Compare it with 0 first.")
    return apply(_SELECT, [condition, casts.convert(x1, dtype), casts.convert(x2, dtype)], dtype)
