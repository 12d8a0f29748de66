"""The elementwise ops. A primitive's body is its NumPy reference; a composite's is made of other ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import DivisionError, DTypeError
from fusewright.ir.graph import Failure
from fusewright.ops import casts, number, views
from fusewright.ops.array import Array, as_array
from fusewright.ops.pointwise import (
    ANY,
    BITWISE,
    COMPARISON,
    FLOATING,
    INTEGER,
    LOGICAL,
    NUMERIC,
    Op,
    apply,
    checked,
    composite,
    declare,
    pointwise,
)
from fusewright.ops.trace import differentiated, operation

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "clip", "conj", "copysign",
    "cos", "cosh", "divide", "equal", "erf", "exp", "expm1", "floor", "floor_divide", "fma", "fmod", "greater",
    "greater_equal", "hypot", "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p", "log2", "log10",
    "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply",
    "negative", "nextafter", "not_equal", "positive", "pow", "real", "reciprocal", "remainder", "round", "rsqrt",
    "sign", "signbit", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc", "where",
]  # fmt: skip

#: What glibc, CUDA's maths library and our own CPU functions all stay within.
LIBRARY_ULPS = 4

# Arithmetic. Integers go through an unsigned type, where C lets them wrap.


@pointwise(ANY, {"f": "{0} + {1}", "iu": "($U){0} + ($U){1}", "b": "{0} | {1}"})
def add(x1: Any, x2: Any, /) -> Any:
    """x1 + x2."""
    return x1 + x2


@pointwise(NUMERIC, {"f": "{0} - {1}", "iu": "($U){0} - ($U){1}"})
def subtract(x1: Any, x2: Any, /) -> Any:
    """x1 - x2."""
    return x1 - x2


@pointwise(ANY, {"f": "{0} * {1}", "iu": "($U){0} * ($U){1}", "b": "{0} & {1}"})
def multiply(x1: Any, x2: Any, /) -> Any:
    """x1 * x2."""
    return x1 * x2


@pointwise(FLOATING, "{0} / {1}", cost=8)
def divide(x1: Any, x2: Any, /) -> Any:
    """x1 / x2; integers give float32."""
    return x1 / x2


@pointwise(FLOATING, "@fma({0}, {1}, {2})", ulps=1)
def fma(x1: Any, x2: Any, x3: Any, /) -> Any:
    """x1 * x2 + x3 with one rounding."""
    return (x1.astype(np.longdouble) * x2 + x3).astype(np.float64)


@pointwise(NUMERIC, {"f": "-{0}", "iu": "0 - ($U){0}"})
def negative(x: Any, /) -> Any:
    """-x."""
    return np.negative(x)


@pointwise(NUMERIC, {"f": "@fabs({0})", "i": "{0} < 0 ? 0 - ($U){0} : ($U){0}", "u": "{0}"})
def abs(x: Any, /) -> Any:
    """The magnitude."""
    return np.abs(x)


@pointwise(ANY, {"f": "fw_max({0}, {1})", "biu": "{0} > {1} ? {0} : {1}"})
def maximum(x1: Any, x2: Any, /) -> Any:
    """The greater operand. NaN wins, and 0.0 is greater than -0.0."""
    return np.where((x1 == x2) & np.signbit(x1), x2, np.where(x1 == x2, x1, np.maximum(x1, x2)))


@pointwise(ANY, {"f": "fw_min({0}, {1})", "biu": "{0} < {1} ? {0} : {1}"})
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
    NUMERIC, {"f": "@fmod({0}, {1})", "i": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}", "u": "{1} ? {0} % {1} : 0"}, cost=30
)
def _fmod(x1: Any, x2: Any, /) -> Any:
    return np.fmod(x1, x2)


@pointwise(INTEGER, {"i": "{1} == 0 || {1} == -1 ? 0 - ($U){0} : ($U)({0} / {1})", "u": "{1} ? {0} / {1} : 0"}, cost=30)
def _truncated_quotient(x1: Any, x2: Any, /) -> Any:
    return (x1 - np.fmod(x1, x2)) // x2


def _divisor(x: Array, op: str) -> Array:
    if x.dtype.kind == "f" or (x.node.op == "constant" and any(x.node.attr)):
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


def _integer_power(base: Any, exponent: Any) -> Any:
    inverse = np.where(np.abs(base) == 1, np.where(exponent % 2 == 1, base, 1), 0)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))


@pointwise(NUMERIC, {"f": "@pow({0}, {1})", "iu": "fw_integer_power({0}, {1})"}, ulps=LIBRARY_ULPS, cost=40)
def _pow(x1: Any, x2: Any, /) -> Any:
    if x1.dtype.kind != "f":
        return _integer_power(x1, x2)
    return np.float_power(x1, x2)  # np.power takes a square root for 0.5, which differs at -0.0 and -inf


@operation
def pow(x1: Any, x2: Any, /) -> Array:
    """x1 ** x2. An integer to a negative power is truncated towards zero."""
    if type(number.plain(x2)) in (int, float) and x2 in (2, 3):
        base = casts.convert(x1, casts.result_type(x1, x2))
        wide = casts.widen(base)
        return casts.convert(wide * wide if x2 == 2 else wide * wide * wide, base.dtype)
    return _pow(x1, x2)


# The maths library


def _library(name: str, reference: Callable[..., Any], arity: int = 1, vectorized: bool = False) -> Op:
    """An op that C calls by the same name. `vectorized` ones have a float32 version in cpu.h."""

    def unary(x: Any, /) -> Any:
        return reference(x)

    def binary(x1: Any, x2: Any, /) -> Any:
        return reference(x1, x2)

    body: Callable[..., Any] = unary if arity == 1 else binary
    body.__name__ = body.__qualname__ = name
    body.__doc__ = f"{name} of each element; integers give float32."
    operands = "{0}" if arity == 1 else "{0}, {1}"
    own = {"float32": f"fw_{name}({operands})"} if vectorized else ""
    return pointwise(FLOATING, f"@{name}({operands})", cpu=own, ulps=LIBRARY_ULPS, cost=15)(body)


exp = _library("exp", np.exp, vectorized=True)
log = _library("log", np.log, vectorized=True)
tanh = _library("tanh", np.tanh, vectorized=True)
erf = _library("erf", np.vectorize(math.erf, otypes=[np.float64]), vectorized=True)
erfc = _library("erfc", np.vectorize(math.erfc, otypes=[np.float64]))
expm1 = _library("expm1", np.expm1)
log1p = _library("log1p", np.log1p)
log2 = _library("log2", np.log2)
log10 = _library("log10", np.log10)
sin = _library("sin", np.sin)
cos = _library("cos", np.cos)
tan = _library("tan", np.tan)
asin = _library("asin", np.arcsin)
acos = _library("acos", np.arccos)
atan = _library("atan", np.arctan)
sinh = _library("sinh", np.sinh)
cosh = _library("cosh", np.cosh)
asinh = _library("asinh", np.arcsinh)
acosh = _library("acosh", np.arccosh)
atanh = _library("atanh", np.arctanh)
atan2 = _library("atan2", np.arctan2, arity=2)
hypot = _library("hypot", np.hypot, arity=2)


@pointwise(FLOATING, "@sqrt({0})", cost=8)
def sqrt(x: Any, /) -> Any:
    """The square root, correctly rounded."""
    return np.sqrt(x)


@pointwise(FLOATING, "1 / @sqrt({0})", cuda="@rsqrt({0})", ulps=2, cost=4)
def rsqrt(x: Any, /) -> Any:
    """1 / sqrt(x)."""
    return 1 / np.sqrt(x)


@composite(FLOATING)
def logaddexp(x1: Array, x2: Array, /) -> Array:
    """log(exp(x1) + exp(x2)) without overflow."""
    gap = where(x1 == x2, 0, abs(x1 - x2))  # equal infinities have no difference
    return add(maximum(x1, x2), log1p(exp(-gap)))


# Rounding, signs and classes


@pointwise(NUMERIC, {"f": "@floor({0})", "iu": "{0}"})
def floor(x: Any, /) -> Any:
    """Round down."""
    return np.floor(x) if x.dtype.kind == "f" else x


@pointwise(NUMERIC, {"f": "@ceil({0})", "iu": "{0}"})
def ceil(x: Any, /) -> Any:
    """Round up."""
    return np.ceil(x) if x.dtype.kind == "f" else x


@pointwise(NUMERIC, {"f": "@trunc({0})", "iu": "{0}"})
def trunc(x: Any, /) -> Any:
    """Round towards zero."""
    return np.trunc(x) if x.dtype.kind == "f" else x


@pointwise(NUMERIC, {"f": "@rint({0})", "iu": "{0}"})
def round(x: Any, /) -> Any:
    """Round to the nearest whole number, and ties to the even one."""
    return np.rint(x) if x.dtype.kind == "f" else x


@pointwise(FLOATING, "@copysign({0}, {1})")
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


# Comparisons and logic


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


_SELECT = declare(np.where, "{0} ? {1} : {2}")


@operation
def where(condition: Any, x1: Any, x2: Any, /) -> Array:
    """x1 where the condition holds, else x2."""
    condition, dtype = as_array(condition), casts.result_type(x1, x2)
    if condition.dtype is not dt.bool_:
        raise DTypeError(f"where needs a bool condition, got {condition.dtype}. Compare it with 0 first.")
    return apply(_SELECT, [condition, casts.convert(x1, dtype), casts.convert(x2, dtype)], dtype)
