"""Arithmetic, rounding and signs."""

import math
from typing import Any

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import DivisionError
from fusewright.ir.nodes import Constant, Failure
from fusewright.ops import casts, views
from fusewright.ops.array import Array, as_array
from fusewright.ops.elementwise.logic import equal, less, logical_and, not_equal, where
from fusewright.ops.pointwise import ANY, COMPARISON, FLOATING, INTEGER, NUMERIC, Op, checked, composite, pointwise
from fusewright.ops.trace import differentiated, operation

# Integers go through an unsigned type, where C lets them wrap.


@pointwise(ANY, {"f": "{0} + {1}", "iu": "($U){0} + ($U){1}", "b": "{0} | {1}"}, derivative=lambda g, y, x1, x2: [g, g])
def add(x1: Any, x2: Any, /) -> Any:
    """x1 + x2."""
    return x1 + x2


@pointwise(NUMERIC, {"f": "{0} - {1}", "iu": "($U){0} - ($U){1}"}, derivative=lambda g, y, x1, x2: [g, -g])
def subtract(x1: Any, x2: Any, /) -> Any:
    """x1 - x2."""
    return x1 - x2


@pointwise(
    ANY,
    {"f": "{0} * {1}", "iu": "($U){0} * ($U){1}", "b": "{0} & {1}"},
    derivative=lambda g, y, x1, x2: [g * x2, g * x1],
)
def multiply(x1: Any, x2: Any, /) -> Any:
    """x1 * x2."""
    return x1 * x2


@pointwise(FLOATING, "{0} / {1}", cost=8, derivative=lambda g, y, x1, x2: [g / x2, -g * (y / x2)])
def divide(x1: Any, x2: Any, /) -> Any:
    """x1 / x2; integers give float32."""
    return x1 / x2


@pointwise(FLOATING, "@fma({0}, {1}, {2})", ulps=1, derivative=lambda g, y, x1, x2, x3: [g * x2, g * x1, g])
def fma(x1: Any, x2: Any, x3: Any, /) -> Any:
    """x1 * x2 + x3 with one rounding."""
    return (x1.astype(np.longdouble) * x2 + x3).astype(np.float64)


@pointwise(NUMERIC, {"f": "-{0}", "iu": "0 - ($U){0}"}, derivative=lambda g, y, x: [-g])
def negative(x: Any, /) -> Any:
    """-x."""
    return np.negative(x)


@pointwise(
    NUMERIC,
    {"f": "@fabs({0})", "i": "{0} < 0 ? 0 - ($U){0} : ($U){0}", "u": "{0}"},
    derivative=lambda g, y, x: [g * sign(x)],
)
def abs(x: Any, /) -> Any:
    """The magnitude."""
    return np.abs(x)


def _share(g: Array, is_tied: Array, loses: Array) -> Array:
    """Equal operands share the cotangent."""
    return where(is_tied, g * 0.5, where(loses, 0, g))


@pointwise(
    ANY,
    {"f": "fw_max({0}, {1})", "biu": "{0} > {1} ? {0} : {1}"},
    derivative=lambda g, y, x1, x2: [_share(g, x1 == x2, x1 < x2), _share(g, x1 == x2, x2 < x1)],
)
def maximum(x1: Any, x2: Any, /) -> Any:
    """The greater operand. NaN wins, and 0.0 is greater than -0.0."""
    return np.where((x1 == x2) & np.signbit(x1), x2, np.where(x1 == x2, x1, np.maximum(x1, x2)))


@pointwise(
    ANY,
    {"f": "fw_min({0}, {1})", "biu": "{0} < {1} ? {0} : {1}"},
    derivative=lambda g, y, x1, x2: [_share(g, x1 == x2, x1 > x2), _share(g, x1 == x2, x2 > x1)],
)
def minimum(x1: Any, x2: Any, /) -> Any:
    """The lesser operand. NaN wins, and -0.0 is less than 0.0."""
    return np.where((x1 == x2) & np.signbit(x1), x1, np.where(x1 == x2, x2, np.minimum(x1, x2)))


@composite(NUMERIC)
def positive(x: Array, /) -> Array:
    """A copy."""
    return x


@composite(ANY)
def real(x: Array, /) -> Array:
    """A copy, since no dtype is complex."""
    return x


conj = real


@composite(NUMERIC)
def square(x: Array, /) -> Array:
    """x * x."""
    return multiply(x, x)


@composite(FLOATING)
def reciprocal(x: Array, /) -> Array:
    """1 / x."""
    return divide(1, x)


@composite(NUMERIC)
def sign(x: Array, /) -> Array:
    """-1, 0 or 1; NaN for NaN."""
    return where(x > 0, 1, x if x.dtype.kind == "u" else where(x < 0, -1, abs(x)))


def _limited(g: Array, is_outside: Array) -> list[Array]:
    """At a limit, the whole gradient goes to x."""
    return [where(is_outside, 0, g), where(is_outside, g, 0)]


@composite(ANY, lambda g, y, x, low: _limited(g, x < low))
def _at_least(x: Array, low: Array, /) -> Array:
    return maximum(x, low)


@composite(ANY, lambda g, y, x, high: _limited(g, x > high))
def _at_most(x: Array, high: Array, /) -> Array:
    return minimum(x, high)


@operation
def clip(x: Any, /, min: Any = None, max: Any = None) -> Array:
    """Limit to [min, max]. The result has x's dtype, unless a float limits integers."""
    x = as_array(x)
    result = x if min is None else _at_least(x, min)
    result = result if max is None else _at_most(result, max)
    return casts.convert(result, x.dtype if (x.dtype.kind == "f") == (result.dtype.kind == "f") else result.dtype)


# Division with a remainder. INT_MIN / -1 traps, and so does a zero divisor, which even a checked division meets
# in a step whose result is discarded. So both are set apart.


@pointwise(
    NUMERIC,
    {"f": "@fmod({0}, {1})", "i": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}", "u": "{1} ? {0} % {1} : 0"},
    cost=30,
    derivative=lambda g, y, x1, x2: [g, -g * round((x1 - y) / x2)],
)
def _fmod(x1: Any, x2: Any, /) -> Any:
    return np.fmod(x1, x2)


@pointwise(INTEGER, {"i": "{1} == 0 || {1} == -1 ? 0 - ($U){0} : ($U)({0} / {1})", "u": "{1} ? {0} / {1} : 0"}, cost=30)
def _truncated_quotient(x1: Any, x2: Any, /) -> Any:
    return (x1 - np.fmod(x1, x2)) // x2


def _divisor(x: Array, op: str) -> Array:
    if x.dtype.kind == "f" or (isinstance(x.node, Constant) and any(x.node.data)):
        return x
    failure = Failure(DivisionError, f"{op} divided an integer by zero. Replace zero divisors with fw.where first.")
    return where(checked(x != 0, failure), x, 1)


def _signs_differ(rest: Array, divisor: Array) -> Array:
    return logical_and(rest != 0, (rest < 0) != (divisor < 0))


@composite(NUMERIC)
def fmod(x1: Array, x2: Array, /) -> Array:
    """The remainder with the sign of x1."""
    return _fmod(x1, _divisor(x2, "fmod"))


@composite(NUMERIC, lambda g, y, x1, x2: [g, -g * floor_divide(x1, x2)])
def remainder(x1: Array, x2: Array, /) -> Array:
    """x1 % x2, with the sign of x2."""
    rest = _fmod(x1, _divisor(x2, "remainder"))
    rest = where(_signs_differ(rest, x2), rest + x2, rest)
    return copysign(rest, x2) if rest.dtype.kind == "f" else rest


@composite(NUMERIC, lambda *_: [None, None])
def floor_divide(x1: Array, x2: Array, /) -> Array:
    """x1 // x2, as Python rounds it."""
    x2 = _divisor(x2, "floor_divide")
    rest = _fmod(x1, x2)
    borrow = casts.convert(_signs_differ(rest, x2), x1.dtype)
    if x1.dtype.kind != "f":
        return subtract(_truncated_quotient(x1, x2), borrow)
    # floor(x1 / x2) would be one too high where the division rounds up to a whole number.
    near = (x1 - rest) / x2 - borrow
    whole = floor(near)
    return where(x2 == 0, x1 / x2, copysign(where(near - whole > 0.5, whole + 1, whole), x1 / x2))


# Rounding, signs and classes


def _rounding(name: str, ufunc: np.ufunc, doc: str) -> Op:
    """An op that rounds floats with the C function of the ufunc's name, and leaves integers as they are."""

    def body(x: Any, /) -> Any:
        return ufunc(x) if x.dtype.kind == "f" else x

    body.__name__ = body.__qualname__ = name
    body.__doc__ = doc
    return pointwise(NUMERIC, {"f": f"@{ufunc.__name__}({{0}})", "iu": "{0}"}, derivative=lambda g, y, x: [None])(body)


floor = _rounding("floor", np.floor, "Round down.")
ceil = _rounding("ceil", np.ceil, "Round up.")
trunc = _rounding("trunc", np.trunc, "Round towards zero.")
round: Op = _rounding("round", np.rint, "Round to the nearest whole number, and ties to the even one.")


@pointwise(FLOATING, "@copysign({0}, {1})", derivative=lambda g, y, x1, x2: [g * sign(x1) * copysign(1, x2), None])
def copysign(x1: Any, x2: Any, /) -> Any:
    """The magnitude of x1 with the sign of x2."""
    return np.copysign(x1, x2)


@composite(COMPARISON)
def signbit(x: Array, /) -> Array:
    """Whether the sign is negative, as it is for -0.0."""
    return less(copysign(1, x), 0)


@composite(COMPARISON)
def isnan(x: Array, /) -> Array:
    """Whether each element is NaN."""
    return not_equal(x, x)


@composite(COMPARISON)
def isinf(x: Array, /) -> Array:
    """Whether each element is infinite."""
    return equal(abs(x * 1.0), math.inf)


@composite(COMPARISON)
def isfinite(x: Array, /) -> Array:
    """Whether each element is neither infinite nor NaN."""
    return less(abs(x * 1.0), math.inf)


@operation
def nextafter(x1: Any, x2: Any, /) -> Array:
    """The neighbour of x1, in its own dtype, in the direction of x2."""
    dtype = casts.result_type(x1, x2, 0.0)
    x1, x2 = casts.convert(x1, dtype), casts.convert(x2, dtype)
    bits = casts.bitcast(x1, dt.unsigned(dtype.bits))
    tiniest = (casts.bitcast(x2, bits.dtype) & (1 << dtype.bits - 1)) | 1
    stepped = where(x1 == 0, tiniest, where((x1 < x2) == (x1 > 0), bits + 1, bits - 1))
    result = where(isnan(x1), x1, where(isnan(x2) | (x1 == x2), x2, casts.bitcast(stepped, dtype)))
    differentiated([result], [views.expanded(x1, result.extents)], lambda g: [g])
    return result
