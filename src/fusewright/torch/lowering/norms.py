"""Layer, RMS, group and batch norm. They differ only in the axes of their statistics and of their parameters."""

from collections.abc import Sequence
from typing import Any

from fusewright.ir.index import Index
from fusewright.ops import casts, nn, views
from fusewright.ops import reductions as reduce
from fusewright.ops.array import Array
from fusewright.ops.creation import zeros
from fusewright.ops.elementwise import fma, rsqrt
from fusewright.torch.lowering.registry import Op, Result, Unsupported, lowers


def _last_axes(x: Array, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(range(x.ndim - len(shape), x.ndim))


@lowers("native_layer_norm", widens=True)
def _layer_norm(op: Op, x: Array, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Result:
    bias = zeros(()) if bias is None and not op.on_gpu else bias  # eager's CPU kernel never gives -0.0
    y, mean, inverse = nn.normalize(x, _last_axes(x, shape), weight, bias, eps, center=True)
    return y, zeros(inverse.extents) if 0 in x.extents else mean, inverse


@lowers("native_layer_norm_backward", widens=True)
def _layer_norm_backward(
    _: Op, g: Array, x: Array, shape: Sequence[int], mean: Array, inverse: Array, weight: Any, *__: Any
) -> Result:
    normed, rows = (x - mean) * inverse, tuple(range(x.ndim - len(shape)))
    gradient = nn.normalize_backward(g, normed, inverse, weight, _last_axes(x, shape))
    return gradient, reduce.sum(g * normed, rows), reduce.sum(g, rows)


@lowers("_fused_rms_norm", widens=True)
def _rms_norm(_: Op, x: Array, shape: Sequence[int], weight: Any, eps: float | None) -> Result:
    eps = casts.finfo(x).eps if eps is None else eps
    y, __, inverse = nn.normalize(x, _last_axes(x, shape), weight, None, eps, center=False)
    return y, inverse


@lowers("_fused_rms_norm_backward", widens=True)
def _rms_norm_backward(_: Op, g: Array, x: Array, shape: Sequence[int], inverse: Array, weight: Any, __: Any) -> Result:
    gradient = nn.normalize_backward(g, x * inverse, inverse, weight, _last_axes(x, shape), center=False)
    return gradient, reduce.sum(g * (x * inverse), tuple(range(x.ndim - len(shape))))


def _grouped(x: Array, groups: int) -> Array:
    """Splits the channel axis into two: the group, and the channel within it."""
    return views.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def _spread(parameter: Array | None, shape: Sequence[Index], rank: int) -> Any:
    """Reshapes a parameter to `shape`, followed by axes of length 1 up to `rank`."""
    return None if parameter is None else views.reshape(parameter, (*shape, *[1] * (rank - len(shape))))


@lowers("native_group_norm", widens=True)
def _group_norm(_: Op, x: Array, weight: Any, bias: Any, *sizes: Any) -> Result:
    *__, groups, eps = sizes
    cut = _grouped(x, groups)
    weight, bias = (_spread(parameter, cut.extents[1:3], cut.ndim - 1) for parameter in (weight, bias))
    y, *statistics = nn.normalize(cut, tuple(range(2, cut.ndim)), weight, bias, eps, center=True)
    return views.reshape(y, x.extents), *(views.reshape(value, cut.extents[:2]) for value in statistics)


@lowers("native_group_norm_backward", widens=True)
def _group_norm_backward(_: Op, g: Array, x: Array, mean: Array, inverse: Array, weight: Any, *sizes: Any) -> Result:
    cut, g = (_grouped(value, sizes[3]) for value in (x, g))
    mean, inverse = (_spread(value, cut.extents[:2], cut.ndim) for value in (mean, inverse))
    normed, weight = (cut - mean) * inverse, _spread(weight, cut.extents[1:3], cut.ndim - 1)
    # Each channel's two sums serve both its group's means and its parameters' gradients.
    totals = [reduce.sum(value, tuple(range(3, cut.ndim)), keepdims=True) for value in (g * normed, g)]
    count = reduce.count_as_scalar(cut, range(2, cut.ndim))
    slope, level = (
        reduce.sum(total if weight is None else total * weight, 2, keepdims=True) / count for total in totals
    )
    gradient = ((g if weight is None else g * weight) - normed * slope - level) * inverse
    of_weight, of_bias = (views.reshape(reduce.sum(total, 0), x.extents[1:2]) for total in totals)
    return views.reshape(gradient, x.extents), of_weight, of_bias


def _by_channel(x: Array, *vectors: Array | None) -> list[Any]:
    return [_spread(vector, x.extents[1:2], x.ndim - 1) for vector in vectors]


@lowers("_native_batch_norm_legit_functional", widens=True)
def _batch_norm(
    op: Op, x: Array, weight: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: float, eps: float
) -> Result:
    """Returns the result, the mean and reciprocal standard deviation, and the new running statistics."""
    axes = (0, *range(2, x.ndim))
    mean, variance = (reduce.mean(x, axes), reduce.var(x, axes)) if training else (means, variances)
    inverse = rsqrt(variance + eps)
    centre, scale, shift = _by_channel(x, mean, inverse if weight is None else inverse * weight, bias)
    y = (x - centre) * scale if bias is None else fma(x - centre, scale, shift)
    if training and means is not None:
        count = reduce.count_as_scalar(x, axes)
        means = mean * momentum + means * (1 - momentum)
        variances = variance * (count / (count - 1)) * momentum + variances * (1 - momentum)
    saved = (mean, inverse) if training or op.on_gpu else (zeros(0), zeros(0))
    return y, *saved, means, variances


@lowers("_native_batch_norm_legit.no_stats", widens=True)
def _batch_norm_alone(op: Op, x: Array, weight: Any, bias: Any, *options: Any) -> Result:
    return _batch_norm(op, x, weight, bias, None, None, *options)[:3]


@lowers("_batch_norm_with_update_functional", widens=True)
def _batch_norm_updating(op: Op, x: Array, weight: Any, bias: Any, means: Any, variances: Any, *rest: Any) -> Result:
    if op.on_gpu:
        raise Unsupported("it may call cuDNN, whose backward op needs a workspace from it.")
    y, mean, inverse, *running = _batch_norm(op, x, weight, bias, means, variances, True, *rest)
    return y, mean, inverse, zeros(0), *running


@lowers("_native_batch_norm_legit_no_training", widens=True)
def _batch_norm_frozen(op: Op, x: Array, weight: Any, bias: Any, means: Array, variances: Array, *rest: Any) -> Result:
    return _batch_norm(op, x, weight, bias, means, variances, False, *rest)[:3]


@lowers("native_batch_norm_backward", "batch_norm_backward", widens=True)
def _batch_norm_backward(_: Op, g: Array, x: Array, weight: Any, *rest: Any) -> Result:
    means, variances, mean, inverse, training, eps, *__ = rest
    mean, inverse = (mean, inverse) if training else (means, rsqrt(variances + eps))
    axes, centred = (0, *range(2, x.ndim)), x - _by_channel(x, mean)[0]
    sums = nn.channel_sums(g, centred, inverse, axes, keepdims=False)
    scale, level, slope = _by_channel(x, inverse if weight is None else inverse * weight, sums.level, sums.slope)
    return (g - level - centred * slope if training else g) * scale, sums.of_weight, sums.of_bias
