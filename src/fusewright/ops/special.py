"""Special functions of float32 and float64 arrays. Most are branch-free arithmetic, which the CPU vectorises."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial, chebyshev

from fusewright.ir import dtypes as dt
from fusewright.ops import casts
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.elementwise import fma, where
from fusewright.ops.pointwise import FLOATING, INTEGER, PRIMITIVES, apply, pointwise

#: B2, B4, ..., B14.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
#: The degree at which our Chebyshev interpolants are as accurate as their own rounding errors allow.
_DEGREES = {dt.float32: 22, dt.float64: 56}
#: Above this order, polygamma's asymptotic series would need more terms.
MAX_POLYGAMMA_ORDER = 16


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Horner's rule. The coefficients run from the constant term up."""
    *rest, last = coefficients
    return functools.reduce(lambda total, c: fma(total, x, c), reversed(rest), casts.convert(last, x.dtype))


@functools.cache
def _chebyshev_coefficients(function: Callable[..., float], degree: int, *options: Any) -> list[float]:
    return list(map(float, chebyshev.chebinterpolate(np.vectorize(function), degree, options)))


def _interpolated(function: Callable[..., float], t: Array, *options: Any) -> Array:
    """A smooth Python function of a float in [-1, 1], as its Chebyshev interpolant, by Clenshaw's recurrence."""
    constant, *rest = _chebyshev_coefficients(function, _DEGREES[t.dtype], *options)
    current = later = casts.convert(0, t.dtype)
    for coefficient in reversed(rest):
        current, later = fma(t + t, current, coefficient - later), current
    return fma(t, current, constant - later)


@pointwise(INTEGER, {"iu": "fw_euclid({0}, {1})"}, cost=200)
def _euclid(x1: Any, x2: Any, /) -> Any:
    while np.any(x1):
        x1, x2 = np.fmod(x2, np.where(x1 == 0, np.ones_like(x1), x1)), np.where(x1 == 0, x2, x1)
    return x2


def gcd(a: Array, b: Array) -> Array:
    """The greatest common divisor. As in PyTorch, it may be negative if an operand is its dtype's least value."""
    return _euclid(abs(a), abs(b))


# The gamma function's family


@pointwise(FLOATING, "@lgamma({0})", ulps=8, error_floor=16, cost=60, derivative=lambda g, y, x: [g * polygamma(0, x)])
def lgamma(x: Any, /) -> Any:
    """log |gamma(x)|. Near its roots, the maths libraries bound only its absolute error."""
    is_infinite = ((x <= 0) & (x == np.floor(x))) | (x > 2.5e305)  # Python raises an error at these
    return np.where(is_infinite, np.inf, np.vectorize(math.lgamma, otypes=[np.float64])(np.where(is_infinite, 1, x)))


def _positive_polygamma(n: int, x: Array) -> Array:
    """The recurrence moves x far enough to the right for the asymptotic series."""
    shift, terms = (10, 7) if x.dtype is dt.float64 else (6, 4)

    def power(base: Array, exponent: int) -> Array:
        return functools.reduce(el.multiply, [base] * exponent)

    inverse, factorial = 1 / (x + shift), float(math.factorial(n))
    series = [b * math.factorial(2 * k + n - 1) / math.factorial(2 * k) for k, b in enumerate(_BERNOULLI[:terms], 1)]
    total = fma(inverse, _polynomial(inverse * inverse, series), factorial / 2) * power(inverse, n + 1)
    for step in reversed(range(shift)):
        total = fma(power(1 / (x + step), n + 1), factorial, total)
    total = total + (power(inverse, n) * (factorial / n) if n else -el.log(x + shift))
    return total if n % 2 else -total


def _sin_pi(x: Array) -> Array:
    """sin(pi * x) for |x| <= 1/2, by its Taylor series."""
    powers = range(1, 24 if x.dtype is dt.float64 else 14, 2)
    return x * _polynomial(-x * x, [math.pi**power / math.factorial(power) for power in powers])


def _cotangent_derivative(n: int, x: Array) -> Array:
    """The n-th derivative of pi * cot(pi * x), which is a polynomial in that cotangent."""
    rest, polynomial = x - el.round(x), Polynomial([0, math.pi])
    for _ in range(n):
        polynomial = polynomial.deriv() * Polynomial([-math.pi, 0, -math.pi])
    return _polynomial(_sin_pi(0.5 - abs(rest)) / _sin_pi(rest), polynomial.coef.astype(float).tolist())


def polygamma(n: int, x: Array) -> Array:
    """The n-th derivative of digamma. At a negative integer it is not finite."""
    direct = _positive_polygamma(n, where(x < 0, 1 - x, x))
    return where(x < 0, (-direct if n % 2 else direct) - _cotangent_derivative(n, x), direct)


# The error function's family


def erfc(x: Array) -> Array:
    return apply(PRIMITIVES["erfc"], [x], x.dtype)


def erfcx(x: Array) -> Array:
    """exp(x * x) * erfc(x). An asymptotic series takes over before erfc underflows."""
    limit = 25 if x.dtype is dt.float64 else 9
    near = el.clip(x, -30, limit)
    square = near * near
    product = el.exp(square) * erfc(near) * (1 + fma(near, near, -square))  # corrects for the square's rounding
    series = _polynomial(-0.5 / (x * x), [math.prod(range(1, 2 * k, 2)) for k in range(8)])
    return where(x > limit, series / math.sqrt(math.pi) / x, product)


def log_ndtr(x: Array) -> Array:
    """The logarithm of the standard normal distribution function."""
    t = x * math.sqrt(0.5)
    return where(x < -1, el.log(erfcx(-t) / 2) - t * t, el.log1p(-erfc(t) / 2))


#: erfinv(y) / y is nearly sqrt(w + 6), where w is -log(1 - y * y). The rest is interpolated in 1 / sqrt(w + 6).
_W_OFFSET, _MAX_W = 6, 700
_LOW, _HIGH = (_MAX_W + _W_OFFSET) ** -0.5, _W_OFFSET**-0.5


def _erfinv_ratio(t: float) -> float:
    scale: float = _LOW + (t + 1) / 2 * (_HIGH - _LOW)
    w = scale**-2 - _W_OFFSET
    y = math.sqrt(-math.expm1(-w))
    return -statistics.NormalDist().inv_cdf(math.exp(-w) / (1 + y) / 2) / math.sqrt(2) / y * scale


def _erfinv(y: Array, complement: Array) -> Array:
    """`complement` is 1 - y * y, which the caller can compute without cancellation."""
    root = el.sqrt(_W_OFFSET - el.log(complement))
    t = fma(1 / root, 2 / (_HIGH - _LOW), -(_HIGH + _LOW) / (_HIGH - _LOW))
    return y * where(complement == 0, math.inf, root * _interpolated(_erfinv_ratio, t))


def erfinv(y: Array) -> Array:
    return _erfinv(y, (1 - y) * (1 + y))


def ndtri(p: Array) -> Array:
    """The quantile function of the standard normal distribution."""
    return _erfinv(2 * p - 1, 4 * p * (1 - p)) * math.sqrt(2)


# Modified Bessel functions

#: t = (x - 4) / (x + 4) maps the positive numbers to [-1, 1].
_BESSEL_CENTER = 4


def _bessel_ratio(t: float, order: int) -> float:
    """I(x) * exp(-x) / x ** order * (x + 4) ** (order + 0.5), from Poisson's integral by the midpoint rule."""
    x, angles = _BESSEL_CENTER * (1 + t) / (1 - t), (np.arange(2048) + 0.5) * (math.pi / 2048)
    integrand = np.exp(-2 * x * np.sin(angles / 2) ** 2) * np.sin(angles) ** (2 * order)
    return float(integrand.mean() * (x + _BESSEL_CENTER) ** (order + 0.5))


def scaled_bessel_i(order: int, x: Array) -> Array:
    """exp(-|x|) times the modified Bessel function of the first kind, of order 0 or 1."""
    shifted = abs(x) + _BESSEL_CENTER
    result = _interpolated(_bessel_ratio, 1 - 2 * _BESSEL_CENTER / shifted, order) / el.sqrt(shifted)
    return result * where(el.isinf(x), el.sign(x), x / shifted) if order else where(x == 0, 1, result)
