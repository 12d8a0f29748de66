"""Arithmetic, comparisons and the maths library."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import OutOfRangeError
from fusewright.ir.nodes import Cast, Failure, Scalar
from fusewright.ops import casts, number, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.elementwise import isnan, where
from fusewright.ops.nn import sigmoid
from fusewright.ops.pointwise import checked
from fusewright.ops.ranges import value_range
from fusewright.torch.lowering.registry import Op, Result, Unsupported, converted, elementwise, lowers, operand

#: Only the assertions of `one_hot` are fused. Their own text is not used, since none from a graph may become code.
_BAD_CLASS = Failure(OutOfRangeError, "one_hot got a class that is not in [0, num_classes).")


def promoted(a: Any, b: Any) -> dt.DType:
    """PyTorch's promoted dtype, in which a 0-d tensor has a lower priority than one with axes."""

    def example(x: Any) -> Any:
        if isinstance(x, Array):
            return torch.empty([1] if x.ndim else [], dtype=getattr(torch, x.dtype.name), device="meta")
        return number.hint(x)

    return dt.as_dtype(torch.result_type(example(a), example(b)))


def _register(function: Callable[..., Any], *names: str, compares: bool = False) -> None:
    """Registers an op all of whose arguments, Python numbers too, are promoted to one dtype."""

    @lowers(*names)
    def lowering(op: Op, *args: Any) -> Result:
        dtype = promoted(*args) if compares else op.dtype
        return function(*(operand(x, dtype) for x in args))


for _name in (
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_left_shift",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "copysign", "cos", "cosh", "erf", "exp",
    "expm1", "floor", "hypot", "log", "log10", "log1p", "log2", "logaddexp", "logical_and", "logical_not",
    "logical_or", "logical_xor", "maximum", "minimum", "reciprocal", "rsqrt", "sin", "sinh", "sqrt", "tan", "tanh",
    "trunc",
):  # fmt: skip
    _register(getattr(el, _name), _name)
for _name, _compare in {
    "eq": el.equal, "ne": el.not_equal, "lt": el.less, "le": el.less_equal, "gt": el.greater, "ge": el.greater_equal
}.items():  # fmt: skip
    _register(_compare, _name, compares=True)

_register(el.negative, "neg")
_register(el.bitwise_invert, "bitwise_not")
_register(el.bitwise_left_shift, "__lshift__")
_register(el.bitwise_right_shift, "__rshift__")
_register(el.maximum, "max.other")
_register(el.minimum, "min.other")
_register(el.round, "round.default")
_register(sigmoid, "sigmoid")
_register(lambda x: x, "_conj_physical")
_register(lambda x: x - el.trunc(x), "frac")
_register(lambda x: el.pow(2.0, x), "exp2")
_register(lambda x: x * (math.pi / 180), "deg2rad")
_register(lambda x: x * (180 / math.pi), "rad2deg")
_register(lambda x: where(x == 0, 1, el.sin(x * math.pi) / (x * math.pi)), "sinc")
_register(lambda x: where(x < 0, math.pi, where(isnan(x), x, 0)), "angle")
_register(lambda x: where(x < 0, -math.inf, where(x == 0, 0, -x * el.log(x))), "special_entr")
_register(lambda x, y: where((x == 0) & ~isnan(y), 0, x * el.log(y)), "xlogy")
_register(lambda x, y: where((x == 0) & ~isnan(y), 0, x * el.log1p(y)), "special_xlog1py")
_register(lambda a, b: where(isnan(b) | (a >= b), a, b), "fmax")
_register(lambda a, b: where(isnan(b) | (a <= b), a, b), "fmin")
_register(lambda x, at_zero: where(x == 0, at_zero, x > 0), "heaviside")

_register(lambda a, b, c: el.fma(a, b, c) if a.dtype.kind == "f" else a * b + c, "prims::fma", "fusewright::fma")

lowers("isnan")(lambda _, x: isnan(x))
lowers("isinf")(lambda _, x: el.isinf(x))
lowers("isposinf")(lambda _, x: x == math.inf)
lowers("isneginf")(lambda _, x: x == -math.inf)
lowers("signbit")(lambda _, x: el.signbit(x))
lowers("nextafter")(lambda op, a, b: el.nextafter(converted(a, op.dtype), converted(b, op.dtype)))
lowers("where.self")(
    lambda op, test, a, b: where(converted(test, dt.bool_), converted(a, op.dtype), converted(b, op.dtype))
)
lowers("fusewright::check")(lambda _, condition, __: checked(condition, _BAD_CLASS))
lowers("masked_fill")(lambda op, x, mask, value: where(mask, converted(value, op.dtype), x))


@elementwise("sign", "sgn")
def sign(x: Array) -> Result:
    """NaN gives 0."""
    return x if x.dtype.kind == "b" else casts.convert(x > 0, dt.int8) - casts.convert(x < 0, dt.int8)


def _opmath_operand(op: Op, x: Any) -> Array:
    """An operand, where a scalar is not first rounded to a 16-bit result's dtype. Nor is a 0-d CPU tensor."""
    is_scalar = not isinstance(x, Array) or (x.ndim == 0 and (not op.on_gpu or _is_from_host(x)))
    return operand(x, dt.compute_dtype(op.dtype) if is_scalar else op.dtype)


def _is_from_host(x: Array) -> bool:
    node = x.node
    while isinstance(node, Cast):
        node = node.args[0]
    return isinstance(node, Scalar)


def _is_one(value: Any) -> bool:
    return not isinstance(value, number.Number) and value == 1


@lowers("add.Tensor", "add.Scalar")
def _add(op: Op, a: Any, b: Any, alpha: Any = 1) -> Result:
    a, b = (_opmath_operand(op, x) if op.on_gpu else operand(x, op.dtype) for x in (a, b))
    if _is_one(alpha):
        return a + b
    alpha = _opmath_operand(op, alpha) if op.on_gpu else operand(alpha, op.dtype)
    return el.fma(b, alpha, a) if op.dtype.kind == "f" else a + b * alpha


@lowers("sub.Tensor", "sub.Scalar")
def _subtract(op: Op, a: Any, b: Any, alpha: Any = 1) -> Result:
    if not _is_one(alpha):
        return _add(op, a, b, -alpha)
    return el.subtract(*(_opmath_operand(op, x) if op.on_gpu else operand(x, op.dtype) for x in (a, b)))


lowers("rsub")(lambda op, a, b, alpha: _subtract(op, b, a, alpha))


@lowers("mul.Tensor", "mul.Scalar")
def _multiply(op: Op, a: Any, b: Any) -> Result:
    return (_opmath_operand(op, a) if op.on_gpu else operand(a, op.dtype)) * _opmath_operand(op, b)


def _divisor(op: Op, x: Any) -> Array:
    """On a GPU an integer divided by zero is no error in eager, and its value is undefined."""
    divisor = operand(x, op.dtype)
    return where(divisor == 0, 1, divisor) if op.on_gpu and op.dtype.kind != "f" else divisor


@lowers("div", "true_divide")
def _divide(op: Op, a: Any, b: Any, *, rounding_mode: str | None = None) -> Result:
    a = operand(a, op.dtype)
    if op.dtype.kind != "f":
        b = _divisor(op, b)
        return el.floor_divide(a if rounding_mode == "floor" else a - el.fmod(a, b), b)
    is_scalar, b = not isinstance(b, Array) or _is_from_host(b), _opmath_operand(op, b)
    if rounding_mode == "floor":
        return el.floor_divide(a, b)
    quotient = a * (1 / b) if is_scalar and op.on_gpu else a / b
    if rounding_mode is None:
        return quotient
    return el.trunc(quotient if b.ndim == 0 and (is_scalar or not op.on_gpu) else converted(quotient, op.dtype))


lowers("floor_divide")(lambda op, a, b: _divide(op, a, b, rounding_mode="floor"))
lowers("fmod")(lambda op, a, b: el.fmod(operand(a, op.dtype), _divisor(op, b)))


@lowers("remainder")
def _remainder(op: Op, a: Any, b: Any) -> Result:
    """A zero keeps the sign of the dividend."""
    divisor = _divisor(op, b)
    rest = el.fmod(operand(a, op.dtype), divisor)
    return where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


#: Eager computes these powers of floats in ways of their own, which differ from pow at -0.0 and -inf.
_POWERS: dict[float, Callable[[Array], Any]] = {
    0.5: el.sqrt, -0.5: el.rsqrt, -1: el.reciprocal, -2: lambda x: 1 / (x * x)
}  # fmt: skip


@lowers("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(op: Op, base: Any, exponent: Any) -> Result:
    base = operand(base, op.dtype)
    if op.dtype.kind == "b":
        return base | ~operand(exponent, op.dtype)
    if not isinstance(exponent, Array):
        exponent = exponent.fixed() if isinstance(exponent, number.Number) else exponent
        if exponent < 0 and op.dtype.kind != "f":
            raise Unsupported("it raises integers to a negative power.")
        if exponent in (1, 2, 3):
            return base if exponent == 1 else el.pow(base, int(exponent))
        if op.dtype.kind == "f" and exponent in _POWERS:
            return _POWERS[exponent](base)
    return el.pow(base, operand(exponent, op.dtype))


@lowers("ldexp")
def _ldexp(op: Op, x: Array, exponent: Array) -> Result:
    """Multiplies by up to three powers of two. The last is the furthest from 1, so that only its product rounds."""
    if exponent.dtype is op.dtype or (x.dtype.kind != "f" and exponent.dtype.kind != "f"):  # eager rounds the power
        return operand(x, op.dtype) * operand(el.pow(2.0, operand(exponent, op.dtype)), op.dtype)
    if x.dtype is not op.dtype or x.dtype.bits == 8 or exponent.dtype.kind not in "iu":
        raise Unsupported("eager has rules of its own for these two dtypes.")
    x = casts.widen(x) if x.dtype is dt.float16 else x
    info, rest, powers = dt.finfo(x.dtype), casts.convert(exponent, dt.int32), list[Array]()
    low, high = (ix.evaluate(limit, {}) for limit in value_range(rest.node))
    for _ in range(3):
        part = el.clip(rest, info.minexp, info.maxexp - 1)
        biased = casts.convert(part + (info.maxexp - 1), dt.unsigned(x.dtype.bits))
        powers.insert(0, casts.bitcast(biased << info.nmant, x.dtype))
        rest, low, high = rest - part, low - info.minexp, high - (info.maxexp - 1)
        if low >= 0 and high <= 0:
            break
    return functools.reduce(el.multiply, powers, x)


@lowers("frexp", widens=True)
def _frexp(_: Op, x: Array) -> Result:
    """Zeros, infinities and NaN are their own mantissas, with an exponent of 0."""
    info = dt.finfo(x.dtype)
    is_subnormal, is_plain = abs(x) < float(info.smallest_normal), el.isfinite(x) & (x != 0)
    bits = casts.bitcast(where(is_subnormal, x * 2.0**info.nmant, x), dt.unsigned(x.dtype.bits))
    exponent = casts.convert((bits << 1) >> (info.nmant + 1), dt.int32) - (info.maxexp - 2)
    mantissa = casts.bitcast(bits & (2**info.nmant - 1) | (info.maxexp - 2) << info.nmant, x.dtype)
    exponent = where(is_subnormal, exponent - info.nmant, exponent)
    return where(is_plain, el.copysign(mantissa, x), x), where(is_plain, exponent, 0)


@lowers("clamp")
def clamp(op: Op, x: Array, low: Any, high: Any) -> Result:
    """On the CPU, a zero that equals its limit keeps its own sign."""
    x = operand(x, op.dtype)
    for limit, outside, nearer in ((low, el.less, el.maximum), (high, el.greater, el.minimum)):
        if limit is not None:
            limit = operand(limit, op.dtype)
            x = nearer(x, limit) if op.on_gpu else where(outside(x, limit) | isnan(limit), limit, x)
    return x


lowers("clamp_min")(lambda op, x, low: clamp(op, x, low, None))
lowers("clamp_max")(lambda op, x, high: clamp(op, x, None, high))


@elementwise("lerp")
def _lerp(start: Array, end: Array, weight: Any) -> Result:
    weight = casts.convert(weight, start.dtype)
    is_near = abs(weight) < 0.5
    return el.fma(where(is_near, weight, weight - 1), end - start, where(is_near, start, end))


@lowers("addcmul")
def _add_product(op: Op, x: Array, a: Array, b: Array, *, value: Any) -> Result:
    return operand(x, op.dtype) + _opmath_operand(op, value) * operand(a, op.dtype) * operand(b, op.dtype)


@elementwise("addcdiv")
def _add_quotient(x: Array, a: Array, b: Array, *, value: Any) -> Result:
    return x + a * value / b


@lowers("addr")
def _add_outer_product(op: Op, x: Array, a: Array, b: Array, *, beta: Any, alpha: Any) -> Result:
    """With a beta of 0, even a NaN in x is ignored. Eager rounds each product."""

    def product(*factors: Any) -> Array:
        return functools.reduce(lambda p, q: operand(p * q, op.dtype), (operand(y, op.dtype) for y in factors))

    outer = product(alpha, a[:, None], b)
    return outer if beta == 0 else product(beta, x) + outer


@lowers("linalg_cross", widens=True)
def _cross(op: Op, a: Array, b: Array, *, dim: int) -> Result:
    """Eager rounds each product."""
    (a0, a1, a2), (b0, b1, b2) = (views.unstack(x, axis=dim) for x in (a, b))
    terms = (a1 * b2, a2 * b1), (a2 * b0, a0 * b2), (a0 * b1, a1 * b0)
    return views.stack([operand(p, op.dtype) - operand(q, op.dtype) for p, q in terms], axis=dim)


@elementwise("logaddexp2")
def _logaddexp2(a: Array, b: Array) -> Result:
    distance = where(a == b, 0, abs(a - b))
    return el.maximum(a, b) + el.log1p(el.pow(2.0, -distance)) * math.log2(math.e)


@elementwise("logit")
def _logit(x: Array, eps: float | None) -> Result:
    if eps is not None and eps >= 0:
        x = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x))
    return el.log(x / (1 - x))


@lowers("nan_to_num")
def _nan_to_num(op: Op, x: Array, nan: float | None, high: float | None, low: float | None) -> Result:
    if x.dtype.kind != "f":
        return x
    greatest = casts.finfo(op.dtype).max
    result = where(isnan(x), 0 if nan is None else nan, x)
    result = where(x == math.inf, greatest if high is None else high, result)
    return where(x == -math.inf, -greatest if low is None else low, result)


@elementwise("round.decimals")
def _round(x: Array, *, decimals: int) -> Result:
    scale = 10.0 ** abs(decimals)
    return el.round(x / scale) * scale if decimals < 0 else el.round(x * scale) / scale
