"""The special functions of `torch.special`. Autograd writes their gradients with these same ops."""

import functools
import math

from fusewright.ir import dtypes as dt
from fusewright.ops import casts, number, special
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.elementwise import where
from fusewright.torch.lowering.registry import Op, Result, Unsupported, elementwise, lowers, operand

elementwise("lgamma")(special.lgamma)
elementwise("erfc")(special.erfc)
elementwise("erfinv")(special.erfinv)
elementwise("special_erfcx")(special.erfcx)
elementwise("special_ndtri")(special.ndtri)
elementwise("special_log_ndtr")(special.log_ndtr)
elementwise("special_i1e")(lambda x: special.scaled_bessel_i(1, x + 0.0))  # eager gives 0.0 for -0.0
elementwise("i0", "special_modified_bessel_i0")(lambda x: special.scaled_bessel_i(0, x) * el.exp(abs(x)))
elementwise("special_i1", "special_modified_bessel_i1")(lambda x: special.scaled_bessel_i(1, x + 0.0) * el.exp(abs(x)))
elementwise("special_spherical_bessel_j0")(lambda x: where(x == 0, 1, where(el.isinf(x), 0, el.sin(x) / x)))


@lowers("special_i0e")
def _i0e(op: Op, x: Array) -> Result:
    if dt.is_narrow(op.dtype) and not op.on_gpu:  # its gradient is a difference, which magnifies eager's errors
        raise Unsupported(f"eager rounds each step to {op.dtype}, except where its loop is vectorised.")
    return special.scaled_bessel_i(0, operand(x, op.dtype))


@elementwise("polygamma")
def _polygamma(n: int, x: Array) -> Result:
    """Eager treats the poles differently for each order. For order 1, it misses them by the rounding of pi * x."""
    n = n.fixed() if isinstance(n, number.Number) else n
    if not 0 <= n <= special.MAX_POLYGAMMA_ORDER:
        raise Unsupported(f"its order is not in [0, {special.MAX_POLYGAMMA_ORDER}].")
    is_pole = (x <= 0) & (x == el.floor(x))
    if n == 0:
        return where(is_pole, where(x == 0, -1 / x, math.nan), special.polygamma(0, x))
    if n == 1:
        direct = special.polygamma(1, where(x < 0, 1 - x, x))
        return where(x < 0, (math.pi / el.sin(x * math.pi)) ** 2 - direct, direct)
    return where(is_pole, math.inf if n % 2 else -math.inf, where(x == math.inf, math.nan, special.polygamma(n, x)))


elementwise("digamma")(lambda x: _polygamma(0, x))


@lowers("mvlgamma")
def _multivariate_lgamma(op: Op, x: Array, p: int) -> Result:
    """Eager is a chain of ops here, each of which rounds its result."""
    p = p.fixed() if isinstance(p, number.Number) else p
    if not 1 <= p <= 16:
        raise Unsupported("its p is not in [1, 16].")
    rounded = functools.partial(operand, dtype=op.dtype)
    terms = [rounded(special.lgamma(rounded(rounded(x) - j / 2))) for j in reversed(range(p))]
    return rounded(functools.reduce(el.add, terms)) + p * (p - 1) * math.log(math.pi) / 4


elementwise("gcd")(special.gcd)


@elementwise("lcm")
def _lcm(a: Array, b: Array) -> Result:
    """As in C, integers narrower than 32 bits are multiplied as int32."""
    divisor = special.gcd(a, b)
    return abs(casts.convert(a, casts.promote(a.dtype, dt.int32)) // where(divisor == 0, 1, divisor) * b)
