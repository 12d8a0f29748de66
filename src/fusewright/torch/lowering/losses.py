"""Losses and their gradients. ATen's `reduction` is 0 for none, 1 for the mean and 2 for the sum."""

from collections.abc import Callable
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import ArgumentError
from fusewright.ir.nodes import Failure
from fusewright.ops import casts, indexing, quick, views
from fusewright.ops import reductions as reduce
from fusewright.ops.array import Array
from fusewright.ops.creation import iota, zeros
from fusewright.ops.elementwise import copysign, exp, log, log1p, maximum, where
from fusewright.ops.nn import log_softmax_backward, log_softmax_parts, sigmoid
from fusewright.ops.pointwise import checked
from fusewright.torch.lowering.activations import log_sigmoid
from fusewright.torch.lowering.registry import Op, Result, elementwise, lowers, operand

_NONE, _MEAN = 0, 1


def _reduced(loss: Array, reduction: int) -> Array:
    return loss if reduction == _NONE else reduce.mean(loss) if reduction == _MEAN else reduce.sum(loss)


def _chain_rule(g: Array, derivative: Array, reduction: int) -> Result:
    return derivative * g / derivative.size if reduction == _MEAN else derivative * g


def _register(name: str, loss: Callable[..., Any], derivative: Callable[..., Any]) -> None:
    """Registers a loss and its backward op. Both functions take the input, the target, and what follows `reduction`."""
    elementwise(name)(lambda x, y, reduction, *rest: _reduced(loss(x, y, *rest), reduction))
    elementwise(f"{name}_backward")(
        lambda g, x, y, reduction, *rest: _chain_rule(g, derivative(x, y, *rest), reduction)
    )


def _huber(x: Array, y: Array, delta: float) -> Result:
    distance = abs(x - y)
    return where(distance < delta, 0.5 * distance * distance, delta * (distance - 0.5 * delta))


def _smooth_l1(x: Array, y: Array, beta: float) -> Result:
    distance = abs(x - y)
    return where(distance < beta, 0.5 * distance * distance / beta, distance - 0.5 * beta)


_register("mse_loss", lambda x, y: (x - y) ** 2, lambda x, y: 2 * (x - y))
_register("huber_loss", _huber, lambda x, y, delta: where(abs(x - y) > delta, copysign(delta, x - y), x - y))
_register("smooth_l1_loss", _smooth_l1, lambda x, y, beta: where(abs(x - y) > beta, copysign(1, x - y), (x - y) / beta))
_register("soft_margin_loss", lambda x, y: log1p(exp(-x * y)), lambda x, y: -y * sigmoid(-x * y))


@elementwise("binary_cross_entropy")
def _binary_cross_entropy(x: Array, y: Array, weight: Any, reduction: int) -> Result:
    failure = Failure(ArgumentError, "the input and the target of binary_cross_entropy must lie in [0, 1].")
    x = where(checked((x >= 0) & (x <= 1) & (y >= 0) & (y <= 1), failure), x, 0)
    loss = (y - 1) * maximum(log1p(-x), -100) - y * maximum(log(x), -100)
    return _reduced(loss if weight is None else loss * weight, reduction)


@elementwise("binary_cross_entropy_backward")
def _binary_cross_entropy_backward(g: Array, x: Array, y: Array, weight: Any, reduction: int) -> Result:
    derivative = (x - y) / maximum((1 - x) * x, 1e-12)
    return _chain_rule(g, derivative if weight is None else derivative * weight, reduction)


@elementwise("binary_cross_entropy_with_logits")
def _with_logits(x: Array, y: Array, weight: Any, positive: Any, reduction: int) -> Result:
    loss = (1 - y) * x - (log_sigmoid(x) if positive is None else log_sigmoid(x) * ((positive - 1) * y + 1))
    return _reduced(loss if weight is None else loss * weight, reduction)


def _classes(x: Array, target: Array, weight: Array | None, ignored: int) -> tuple[Array, Array, Array]:
    """Each target's class, whether it counts, and its weight. They have an axis of length 1 where x has its classes."""
    axis = min(1, x.ndim - 1)
    target = views.reshape(casts.convert(target, dt.int64), views.with_item(x.extents, axis, 1))
    counts = target != ignored
    chosen, _ = indexing.in_range(where(counts, target, 0), x.extents[axis], wraps=False)
    scale = casts.convert(1, x.dtype) if weight is None else indexing.gather(weight, [chosen], chosen.extents)
    return chosen, counts, where(counts, scale, 0)


@lowers("nll_loss_forward", "nll_loss2d_forward", widens=True)
def _negative_log_likelihood(op: Op, x: Array, target: Array, weight: Any, reduction: int, ignored: int) -> Result:
    chosen, counts, scale = _classes(x, target, weight, ignored)
    axis = min(1, x.ndim - 1)
    places = indexing.along_axis(chosen, axis)
    loss, total = where(counts, -indexing.gather(x, places, chosen.extents) * scale, 0), reduce.sum(scale)
    if reduction == _NONE:
        return views.squeeze(loss, axis), zeros(()) if x.ndim > 1 else total
    return reduce.sum(loss) / total if reduction == _MEAN else reduce.sum(loss), total


@lowers("nll_loss_backward", "nll_loss2d_backward", widens=True)
def _negative_log_likelihood_backward(_: Op, g: Array, x: Array, target: Array, *rest: Any) -> Result:
    weight, reduction, ignored, total = rest
    chosen, counts, scale = _classes(x, target, weight, ignored)
    g = views.reshape(g, chosen.extents) if reduction == _NONE else g / total if reduction == _MEAN else g
    return where(iota(x.extents, min(1, x.ndim - 1)) == chosen, where(counts, -g * scale, 0), 0)


def _margins(x: Array, target: Array, margin: Any, weight: Array | None) -> tuple[Array, Array, Array]:
    """For rows of classes: by how much each other class violates the margin, which is the target, and its weight."""
    rows = x[(None,) * (2 - x.ndim)]
    chosen, _ = indexing.in_range(views.reshape(target, (rows.shape[0], 1)), rows.extents[1], wraps=False)
    is_target = iota(rows.extents, 1) == chosen
    excess = margin - indexing.gather(rows, indexing.along_axis(chosen, 1), chosen.extents) + rows
    scale = 1 if weight is None else views.reshape(weight, (rows.shape[1],))[chosen]
    return where((excess > 0) & ~is_target, excess, 0), is_target, casts.convert(scale, x.dtype) / rows.shape[1]


@lowers("multi_margin_loss", widens=True)
def _multi_margin(_: Op, x: Array, target: Array, p: int, margin: Any, weight: Any, reduction: int) -> Result:
    excess, __, scale = _margins(x, target, margin, weight)
    losses = reduce.sum(excess if p == 1 else excess * excess, 1, keepdims=True) * scale
    return _reduced(views.reshape(losses, x.extents[:-1]), reduction)


@lowers("multi_margin_loss_backward", widens=True)
def _multi_margin_backward(_: Op, g: Array, x: Array, target: Array, p: int, *rest: Any) -> Result:
    margin, weight, reduction = rest
    excess, is_target, scale = _margins(x, target, margin, weight)
    slopes = where(excess > 0, scale if p == 1 else 2 * scale * excess, 0)
    slopes = where(is_target, 0 - reduce.sum(slopes, 1, keepdims=True), slopes)
    g = views.reshape(g, (g.size, 1))
    return views.reshape(slopes * (g / slopes.shape[0] if reduction == _MEAN else g), x.extents)


lowers("fusewright::log_softmax_parts", widens=True)(lambda _, x: log_softmax_parts(x, 1))


@lowers("fusewright::cross_entropy_backward", widens=True)
def _cross_entropy_backward(op: Op, g: Array, x: Array, row_max: Array, log_sum: Array, _: Any, *rest: Any) -> Result:
    """Rounds the log-probabilities and the loss's gradient, as eager's separate ops do."""
    y = operand(x - row_max - log_sum, op.dtype)
    derivative = operand(_negative_log_likelihood_backward(op, g, x, *rest), op.dtype)
    return log_softmax_backward(derivative, quick.decay(y), 1)
