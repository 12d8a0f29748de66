"""The maths library: powers, logarithms and trigonometry."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.ops import casts, number
from fusewright.ops.array import Array
from fusewright.ops.elementwise.arithmetic import add, fma, maximum
from fusewright.ops.elementwise.logic import where
from fusewright.ops.pointwise import FLOATING, LIBRARY_ULPS, NUMERIC, Cotangents, Op, composite, pointwise
from fusewright.ops.trace import operation


def _library(
    name: str, reference: Callable[..., Any], derivative: Cotangents, arity: int = 1, vectorized: bool = False
) -> Op:
    """An op that C calls by the same name. `vectorized` ones have a float32 version of our own on the CPU."""

    def unary(x: Any, /) -> Any:
        return reference(x)

    def binary(x1: Any, x2: Any, /) -> Any:
        return reference(x1, x2)

    body: Callable[..., Any] = unary if arity == 1 else binary
    body.__name__ = body.__qualname__ = name
    body.__doc__ = f"{name} of each element; integers give float32."
    operands = "{0}" if arity == 1 else "{0}, {1}"
    own = {"float32": f"fw_{name}({operands})"} if vectorized else ""
    return pointwise(FLOATING, f"@{name}({operands})", cpu=own, ulps=LIBRARY_ULPS, cost=15, derivative=derivative)(body)


_NUMPY_ERF, _NUMPY_ERFC = (np.vectorize(function, otypes=[np.float64]) for function in (math.erf, math.erfc))
_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0

exp = _library("exp", np.exp, lambda g, y, x: [g * y], vectorized=True)
log = _library("log", np.log, lambda g, y, x: [g / x], vectorized=True)
tanh = _library("tanh", np.tanh, lambda g, y, x: [g * fma(-y, y, 1)], vectorized=True)
erf = _library("erf", _NUMPY_ERF, lambda g, y, x: [g * exp(-x * x) * _ERF_SLOPE], vectorized=True)
expm1 = _library("expm1", np.expm1, lambda g, y, x: [g * exp(x)])
log1p = _library("log1p", np.log1p, lambda g, y, x: [g / (x + 1)])
log2 = _library("log2", np.log2, lambda g, y, x: [g / (x * math.log(2))])
log10 = _library("log10", np.log10, lambda g, y, x: [g / (x * math.log(10))])
sin = _library("sin", np.sin, lambda g, y, x: [g * cos(x)])
cos: Op = _library("cos", np.cos, lambda g, y, x: [-g * sin(x)])
tan = _library("tan", np.tan, lambda g, y, x: [g * fma(y, y, 1)])
asin = _library("asin", np.arcsin, lambda g, y, x: [g * rsqrt(fma(-x, x, 1))])
acos = _library("acos", np.arccos, lambda g, y, x: [-g * rsqrt(fma(-x, x, 1))])
atan = _library("atan", np.arctan, lambda g, y, x: [g / fma(x, x, 1)])
sinh = _library("sinh", np.sinh, lambda g, y, x: [g * cosh(x)])
cosh: Op = _library("cosh", np.cosh, lambda g, y, x: [g * sinh(x)])
asinh = _library("asinh", np.arcsinh, lambda g, y, x: [g * rsqrt(fma(x, x, 1))])
acosh = _library("acosh", np.arccosh, lambda g, y, x: [g * rsqrt(fma(x, x, -1))])
atanh = _library("atanh", np.arctanh, lambda g, y, x: [g / fma(-x, x, 1)])
atan2 = _library("atan2", np.arctan2, lambda g, y, a, b: [g * b / (a * a + b * b), -g * a / (a * a + b * b)], arity=2)
hypot = _library("hypot", np.hypot, lambda g, y, a, b: [g * a / y, g * b / y], arity=2)
# Only the PyTorch back end has this one.
_library("erfc", _NUMPY_ERFC, lambda g, y, x: [g * exp(-x * x) * -_ERF_SLOPE])


@pointwise(FLOATING, "@sqrt({0})", cost=8, derivative=lambda g, y, x: [g / (2 * y)])
def sqrt(x: Any, /) -> Any:
    """The square root, correctly rounded."""
    return np.sqrt(x)


@pointwise(
    FLOATING, "1 / @sqrt({0})", gpu="@rsqrt({0})", ulps=2, cost=4, derivative=lambda g, y, x: [g * -0.5 * y * y * y]
)
def rsqrt(x: Any, /) -> Any:
    """1 / sqrt(x)."""
    return 1 / np.sqrt(x)


@composite(FLOATING)
def logaddexp(x1: Array, x2: Array, /) -> Array:
    """log(exp(x1) + exp(x2)) without overflow."""
    gap = where(x1 == x2, 0, abs(x1 - x2))  # equal infinities have no difference
    return add(maximum(x1, x2), log1p(exp(-gap)))


@pointwise(
    NUMERIC,
    {"f": "@pow({0}, {1})", "iu": "fw_integer_power({0}, {1})"},
    ulps=LIBRARY_ULPS,
    cost=40,
    derivative=lambda g, y, x1, x2: [
        where(x2 == 0, 0, g * x2 * x1 ** (x2 - 1)),
        where((x1 == 0) & (x2 >= 0), 0, g * y * log(x1)),
    ],
)
def _pow(x1: Any, x2: Any, /) -> Any:
    if x1.dtype.kind == "f":
        return np.float_power(x1, x2)  # np.power takes a square root for 0.5, which differs at -0.0 and -inf
    inverse = np.where(np.abs(x1) == 1, np.where(x2 % 2 == 1, x1, 1), 0)
    return np.where(x2 < 0, inverse, np.power(x1, np.maximum(x2, 0)))


@operation
def pow(x1: Any, x2: Any, /) -> Array:
    """x1 ** x2. An integer to a negative power is truncated towards zero."""
    if type(number.plain(x2)) in (int, float) and x2 in (2, 3):
        base = casts.convert(x1, casts.result_type(x1, x2))
        wide = casts.widen(base)
        return casts.convert(wide * wide if x2 == 2 else wide * wide * wide, base.dtype)
    return _pow(x1, x2)
