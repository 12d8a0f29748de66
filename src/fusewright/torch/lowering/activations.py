"""Activations and dropout, each with the op that autograd calls for its gradient."""

import math
from typing import Any

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ops import casts, nn, views
from fusewright.ops.array import Array
from fusewright.ops.elementwise import clip, exp, expm1, fma, isnan, log1p, minimum, tanh, where
from fusewright.ops.random import random_bits
from fusewright.torch.lowering.pointwise import clamp
from fusewright.torch.lowering.registry import Op, Result, axis_of, elementwise, lowers, operand

#: Eager uses this float32 constant for float64 tensors too.
_SIXTH = float(np.float32(1 / 6))


def _sixth(op: Op, x: Array) -> Result:
    return x * _SIXTH if op.on_gpu else x / 6


lowers("relu")(lambda op, x: clamp(op, x, 0, None))
lowers("hardtanh")(clamp)
elementwise("hardtanh_backward")(lambda g, x, low, high: where((x <= low) | (x >= high), 0, g))
elementwise("leaky_relu")(nn.leaky_relu)
elementwise("leaky_relu_backward")(lambda g, x, slope, _: nn.leaky_relu_backward(g, x, slope))
elementwise("_prelu_kernel")(lambda x, slope: where(x > 0, x, x * slope))
elementwise("_prelu_kernel_backward")(lambda g, x, slope: (nn.leaky_relu_backward(g, x, slope), where(x > 0, 0, g * x)))
elementwise("sigmoid_backward")(nn.sigmoid_backward)
elementwise("tanh_backward")(lambda g, y: g * fma(-y, y, 1))
lowers("hardsigmoid", widens=True)(lambda op, x: _sixth(op, clip(x + 3, 0, 6)))
elementwise("hardsigmoid_backward")(lambda g, x: where((x > -3) & (x < 3), g * _SIXTH, 0))
lowers("hardswish", widens=True)(lambda op, x: _sixth(op, x * clip(x + 3, 0, 6)))
elementwise("hardswish_backward")(lambda g, x: where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)))
elementwise("gelu")(nn.gelu)
elementwise("gelu_backward")(nn.gelu_backward)
elementwise("silu")(nn.silu)
elementwise("silu_backward")(nn.silu_backward)
elementwise("mish")(nn.mish)


@lowers("threshold_backward")
def _above(op: Op, g: Array, x: Array, limit: Any, otherwise: Any = 0) -> Result:
    x = operand(x, op.dtype)
    return where(x <= operand(limit, op.dtype if op.on_gpu else x.dtype), otherwise, operand(g, op.dtype))


lowers("threshold")(lambda op, x, limit, value: _above(op, x, x, limit, operand(value, op.dtype)))


@lowers("hardshrink_backward", "softshrink_backward")
def _outside(op: Op, g: Array, x: Array, limit: Any) -> Result:
    return where(abs(x) <= operand(limit, op.dtype), 0, g)


lowers("hardshrink")(lambda op, x, limit: _outside(op, x, x, limit))


@lowers("softshrink", widens=True)
def _softshrink(op: Op, x: Array, limit: Any) -> Result:
    limit = operand(limit, op.dtype if op.on_gpu else x.dtype)
    return where(x > limit, x - limit, where(x < -limit, x + limit, where(isnan(x), x, 0)))


@elementwise("mish_backward")
def _mish_backward(g: Array, x: Array) -> Result:
    gate = tanh(nn.softplus(x))
    return g * (gate + x * nn.sigmoid(x) * (1 - gate * gate))


@elementwise("elu")
def _elu(x: Array, alpha: Any, scale: Any, input_scale: Any) -> Result:
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


elementwise("celu")(lambda x, alpha: _elu(x, alpha, 1, 1 / alpha))


@elementwise("elu_backward")
def _elu_backward(g: Array, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Array) -> Result:
    slope = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return where(x <= 0, g * input_scale * slope, g * scale)


@elementwise("softplus")
def _softplus(x: Array, beta: Any, limit: Any) -> Result:
    return where(x * beta > limit, x, log1p(exp(x * beta)) / beta)


@elementwise("softplus_backward")
def _softplus_backward(g: Array, x: Array, beta: Any, limit: Any) -> Result:
    return where(x * beta > limit, g, g * nn.sigmoid(x * beta))


@elementwise("logit_backward")
def _logit_backward(g: Array, x: Array, eps: float | None) -> Result:
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return where((x < low) | (x > 1 - low), outside, g / (x * (1 - x)))


def log_sigmoid(x: Array) -> Result:
    return minimum(x, 0) - log1p(exp(-abs(x)))


@lowers("log_sigmoid_forward", widens=True)
def _log_sigmoid(op: Op, x: Array) -> Result:
    """The second result is the buffer that PyTorch's CPU kernel saves for its backward op."""
    return log_sigmoid(x), views.broadcast_to(0.0, 0) if op.on_gpu else exp(-abs(x))


elementwise("log_sigmoid_backward")(lambda g, x, _: g * nn.sigmoid(-x))


def _halves(x: Array, dim: int) -> tuple[Array, Array]:
    axis = axis_of(x, dim)
    half = views.as_extents(x.shape[axis] // 2)[0]
    return views.sliced(x, axis, 0, half), views.sliced(x, axis, half, half)


@elementwise("glu")
def _glu(x: Array, dim: int) -> Result:
    value, gate = _halves(x, dim)
    return value * nn.sigmoid(gate)


@elementwise("glu_backward")
def _glu_backward(g: Array, x: Array, dim: int) -> Result:
    value, gate = _halves(x, dim)
    gate = nn.sigmoid(gate)
    return views.concat([g * gate, (1 - gate) * gate * value * g], axis=dim)


@lowers("fusewright::dropout_mask")
def dropout_mask(_: Op | None, like: Array, seed: Array, p: float) -> Result:
    """Each element takes 16 random bits. The seed rounds the threshold up or down, so that the chance is still p."""
    threshold = (min(round(p * 2**32), 2**32 - 1) + (seed & 0xFFFF)) >> 16
    return random_bits(seed, like.extents, bits=16) >= casts.convert(threshold, dt.uint32)


@lowers("native_dropout_backward", widens=True)
def _masked(_: Op, x: Array, mask: Array, scale: float) -> Result:
    return x * casts.convert(mask, dt.compute_dtype(x.dtype)) * scale
