"""Activations, softmax and norms. Each computes in float32 or wider and rounds once.

Beside them are the gradients that front ends have as ops of their own. Those take the result's cotangent g first.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusewright.ir.errors import ArgumentError, ShapeError
from fusewright.ops import casts, quick, reductions, views
from fusewright.ops.array import Array, as_array, described
from fusewright.ops.elementwise import exp, expm1, fma, log, log1p, maximum, multiply, rsqrt, subtract, tanh, where
from fusewright.ops.pointwise import FLOATING, NUMERIC, composite
from fusewright.ops.trace import differentiated, guards, operation

__all__ = [
    "elu", "gelu", "layer_norm", "leaky_relu", "log_softmax", "mish", "relu", "rms_norm", "sigmoid", "silu",
    "softmax", "softplus",
]  # fmt: skip

#: gelu's tanh form is x * sigmoid(_GELU_SCALE * (x + _GELU_CUBIC * x**3)).
_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
#: Over more elements than this, a log-softmax is so far from 0 that its own rounding hides a rough sum's error.
_LONG_ROW = 8192


@composite(NUMERIC, lambda g, y, x: [where(y <= 0, 0, g)])
def relu(x: Array, /) -> Array:
    """max(x, 0)."""
    return maximum(x, 0)


@composite(FLOATING)
def leaky_relu(x: Array, /, negative_slope: float = 0.01) -> Array:
    """x where it is positive, else x * negative_slope."""
    return where(x > 0, x, x * negative_slope)


def leaky_relu_backward(g: Array, x: Array, negative_slope: Any) -> Array:
    return where(x > 0, g, g * negative_slope)


@composite(FLOATING, lambda g, y, x, alpha=1.0: [where(x > 0, g, g * exp(x) * alpha)])
def elu(x: Array, /, alpha: float = 1.0) -> Array:
    """x where it is positive, else alpha * (exp(x) - 1)."""
    return where(x > 0, x, expm1(x) * alpha)


def sigmoid_backward(g: Array, y: Array) -> Array:
    """The gradient of sigmoid, from its result y."""
    return multiply(g * (1 - y), y)


@composite(FLOATING, lambda g, y, x: [sigmoid_backward(g, y)])
def sigmoid(x: Array, /) -> Array:
    """1 / (1 + exp(-x))."""
    return quick.logistic(x)


@composite(FLOATING)
def silu(x: Array, /) -> Array:
    """x * sigmoid(x)."""
    return multiply(x, sigmoid(x))


@composite(FLOATING)
def silu_backward(g: Array, x: Array, /) -> Array:
    gate = sigmoid(x)
    return multiply(g * gate, fma(x, 1 - gate, 1))


@composite(FLOATING, lambda g, y, x: [g * sigmoid(x)])
def softplus(x: Array, /) -> Array:
    """log(1 + exp(x)) without overflow."""
    return maximum(x, 0) + log1p(exp(-abs(x)))


@composite(FLOATING)
def mish(x: Array, /) -> Array:
    """x * tanh(softplus(x))."""
    return multiply(x, tanh(softplus(x)))


@composite(FLOATING)
def gelu(x: Array, /, *, approximate: str = "none") -> Array:
    """x times the normal distribution function at x; approximate="tanh" gives the usual cheaper form."""
    if approximate == "none":
        return multiply(x, quick.normal_cdf(x))
    if approximate == "tanh":
        scale = -_GELU_SCALE * quick.LOG2_E
        return multiply(x, quick.falling_logistic(x * fma(x * x, scale * _GELU_CUBIC, scale)))
    raise ArgumentError(f"gelu's approximate must be 'none' or 'tanh', got {approximate!r}.")


@composite(FLOATING)
def gelu_backward(g: Array, x: Array, /, *, approximate: str = "none") -> Array:
    if approximate == "none":
        return multiply(g, fma(x, quick.normal_density(x), quick.normal_cdf(x)))
    gate = sigmoid(x * fma(x * x, _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE))
    return multiply(g, fma(x * gate * (1 - gate), fma(x * x, 3 * _GELU_SCALE * _GELU_CUBIC, _GELU_SCALE), gate))


def _maximum(wide: Array, axis: Any) -> Array:
    """The row max. With nothing to reduce, any result of the right shape will do."""
    return (reductions.sum if 0 in wide.extents else reductions.max)(wide, axis, keepdims=True)


def log_softmax_parts(x: Array, axis: Any) -> tuple[Array, Array]:
    """The row max and the log of the row sum, which log_softmax subtracts in that order."""
    wide = casts.widen(x)
    is_long = not guards().at_most(reductions.count(x, axis), _LONG_ROW)
    row_max = _maximum(wide, axis)
    return row_max, log(reductions.sum(quick.decay(wide - row_max, rough=is_long), axis, keepdims=True))


@operation
def softmax(x: Any, /, axis: Any = -1) -> Array:
    """exp(x) / sum(exp(x)) along the axes, without overflow."""
    x = reductions.require_floats(x, "softmax")
    weights = quick.decay(casts.widen(x) - _maximum(casts.widen(x), axis))
    y = weights * (1 / reductions.sum(weights, axis, keepdims=True))
    differentiated([y], [casts.widen(x)], lambda g: [softmax_backward(g, y, axis)])
    return casts.convert(y, x.dtype)


def softmax_backward(g: Array, y: Array, axis: Any) -> Array:
    """The gradient of softmax, from its result y."""
    return multiply(y, g - reductions.sum(g * y, axis, keepdims=True))


@operation
def log_softmax(x: Any, /, axis: Any = -1) -> Array:
    """The logarithm of softmax, without underflow."""
    x = reductions.require_floats(x, "log_softmax")
    row_max, log_sum = log_softmax_parts(x, axis)
    y = casts.widen(x) - row_max - log_sum
    differentiated([y], [casts.widen(x)], lambda g: [log_softmax_backward(g, exp(y), axis)])
    return casts.convert(y, x.dtype)


def log_softmax_backward(g: Array, probabilities: Array, axis: Any) -> Array:
    """`probabilities` are the exp of the result, as exact as the caller needs them."""
    return subtract(g, probabilities * reductions.sum(g, axis, keepdims=True))


def normalize(
    x: Array, axes: Sequence[int], weight: Array | None, bias: Array | None, eps: Any, center: bool
) -> tuple[Array, Array | None, Array]:
    """The normalised x, its mean if it is centred, and its inverse standard deviation. x is already widened."""
    mean = reductions.mean(x, axes, keepdims=True) if center else None
    centred = x if mean is None else x - mean
    inverse = rsqrt(reductions.mean(centred * centred, axes, keepdims=True) + eps)
    y = centred * inverse
    if weight is not None:
        y = y * casts.widen(weight) if bias is None else fma(y, casts.widen(weight), casts.widen(bias))
    elif bias is not None:
        y = y + casts.widen(bias)
    return y, mean, inverse


def normalize_backward(
    g: Array, normed: Array, inverse: Array, weight: Array | None, axes: Sequence[int], center: bool = True
) -> Array:
    """The gradient of `normalize`'s x. `normed` is its result before the weight and the bias."""
    g = g if weight is None else g * weight
    rest = g - normed * reductions.mean(g * normed, axes, keepdims=True)
    return multiply(rest - reductions.mean(g, axes, keepdims=True) if center else rest, inverse)


class ChannelSums(NamedTuple):
    """The backward pass of a norm whose weight is the same all along its axes, as a batch norm's is.

    The gradient of x is (g - level - (x - mean) * slope) * inverse * weight.
    """

    of_weight: Array
    of_bias: Array
    level: Array
    slope: Array


def channel_sums(g: Array, centred: Array, inverse: Array, axes: Sequence[int], keepdims: bool) -> ChannelSums:
    """`centred` is x less its mean. `inverse` has the shape of the sums."""
    total, moment = (reductions.sum(terms, axes, keepdims=keepdims) for terms in (g, g * centred))
    share = 1 / reductions.count_as_scalar(centred, axes)
    return ChannelSums(moment * inverse, total, total * share, moment * share * inverse * inverse)


def _last_axes_norm(op: str, x: Any, weight: Any, bias: Any, eps: Any, center: bool) -> Array:
    x = reductions.require_floats(x, op)
    weight, bias = (None if item is None else as_array(item) for item in (weight, bias))
    given = [item for item in (weight, bias) if item is not None]
    rank = given[0].ndim if given else 1
    if not 1 <= rank <= x.ndim or not all(views.same_extents(item.extents, x.extents[-rank:]) for item in given):
        raise ShapeError(
            f"{op} got x of shape {described(x.extents)} with parameters of shapes "
            f"{[described(item.extents) for item in given]}: each must match the same last axes of x, one or more."
        )
    y, _, _ = normalize(casts.widen(x), tuple(range(x.ndim - rank, x.ndim)), weight, bias, eps, center)
    return casts.convert(y, x.dtype)


@operation
def layer_norm(x: Any, /, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Array:
    """(x - mean) / sqrt(var + eps) * weight + bias, in x's dtype, over weight's axes: the last ones."""
    return _last_axes_norm("layer_norm", x, weight, bias, eps, center=True)


@operation
def rms_norm(x: Any, /, weight: Any = None, eps: float = 1e-6) -> Array:
    """x / sqrt(mean(x * x) + eps) * weight, in x's dtype, over weight's axes: the last ones."""
    return _last_axes_norm("rms_norm", x, weight, None, eps, center=False)
