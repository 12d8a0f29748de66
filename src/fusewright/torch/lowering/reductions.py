"""Reductions and softmax."""

import math
from collections.abc import Callable
from typing import Any

from fusewright.ops import nn, quick, views
from fusewright.ops import reductions as reduce
from fusewright.ops.array import Array, normalize_axes
from fusewright.ops.elementwise import exp, isinf, isnan, log, sqrt, where
from fusewright.torch.lowering.registry import Op, Result, axes_of, lowers, operand
from fusewright.torch.lowering.views import diagonal


def _register(function: Callable[..., Any], *names: str) -> None:
    """Registers a reduction that first converts its operand to the result's dtype."""

    @lowers(*names)
    def lowering(op: Op, x: Array, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Result:
        return function(operand(x, op.dtype), axes_of(x, dims), keepdims=keepdim)


_register(reduce.sum, "sum")
_register(reduce.prod, "prod")
_register(reduce.mean, "mean")
_register(reduce.max, "amax", "max.default")
_register(reduce.min, "amin", "min.default")
_register(lambda x, axes, keepdims: reduce.sum(where(isnan(x), False, x), axes, keepdims=keepdims), "nansum")


def _exact_axes(x: Array, dims: Any) -> tuple[int, ...]:
    """The axes to reduce, for the ops to which an empty list means no axis."""
    return normalize_axes(dims if x.ndim else None, x.ndim)


lowers("all")(lambda _, x, dims=None, keepdim=False: reduce.all(x, _exact_axes(x, dims), keepdims=keepdim))
lowers("any")(lambda _, x, dims=None, keepdim=False: reduce.any(x, _exact_axes(x, dims), keepdims=keepdim))
lowers("count_nonzero")(lambda _, x, dims: reduce.count_nonzero(x, axes_of(x, dims)))
lowers("trace")(lambda op, x: reduce.sum(operand(diagonal(op, x, 0, 0, 1), op.dtype)))
lowers("vdot", widens=True)(lambda _, a, b: reduce.sum(a * b))
lowers("argmax")(lambda _, x, dim, keepdim: reduce.argmax(x, dim if x.ndim else None, keepdims=keepdim))
lowers("argmin")(lambda _, x, dim, keepdim: reduce.argmin(x, dim if x.ndim else None, keepdims=keepdim))


def _pair(name: str, first: Callable[..., Array], second: Callable[..., Array]) -> None:
    """Registers an op that returns two reductions along one axis, or along all."""

    @lowers(name)
    def lowering(_: Op, x: Array, dim: int | None = None, keepdim: bool = False) -> Result:
        return [function(x, dim if x.ndim else None, keepdims=keepdim) for function in (first, second)]


_pair("max.dim", reduce.max, reduce.argmax)
_pair("min.dim", reduce.min, reduce.argmin)
_pair("aminmax", reduce.min, reduce.max)


@lowers("var_mean.correction", widens=True)
def _moments(_: Op, x: Array, dims: Any, *, correction: Any = 1, keepdim: bool) -> Result:
    axes = axes_of(x, dims)
    return reduce.var(x, axes, correction=correction, keepdims=keepdim), reduce.mean(x, axes, keepdims=keepdim)


@lowers("std_mean.correction", widens=True)
def _deviation_and_mean(op: Op, x: Array, dims: Any, **options: Any) -> Result:
    variance, mean = _moments(op, x, dims, **options)
    return sqrt(variance), mean


lowers("var.correction", widens=True)(lambda *args, **options: _moments(*args, **options)[0])
lowers("std.correction", widens=True)(lambda *args, **options: _deviation_and_mean(*args, **options)[0])


@lowers("logsumexp")
def _logsumexp(op: Op, x: Array, dims: Any, keepdim: bool) -> Result:
    x, axes = operand(x, op.dtype), axes_of(x, dims)
    if 0 in x.extents:
        return log(reduce.sum(x, axes, keepdims=keepdim))
    row_max = reduce.max(x, axes, keepdims=True)
    row_max = where(isinf(row_max), 0, row_max)
    result = log(reduce.sum(exp(x - row_max), axes, keepdims=True)) + row_max
    return result if keepdim else views.squeeze(result, axes)


lowers("_softmax", widens=True)(lambda _, x, dim, __: nn.softmax(x, axes_of(x, dim)))
lowers("_log_softmax", widens=True)(lambda _, x, dim, __: nn.log_softmax(x, axes_of(x, dim)))


@lowers("_safe_softmax")
def _safe_softmax(op: Op, x: Array, dim: int, dtype: Any) -> Result:
    """A fully masked row gives zeros."""
    x = operand(x, op.dtype)
    if 0 in x.extents:
        return x
    return where(reduce.max(x, axes_of(x, dim), keepdims=True) == -math.inf, 0, nn.softmax(x, axes_of(x, dim)))


@lowers("_softmax_backward_data", widens=True)
def _softmax_backward(_: Op, g: Array, y: Array, dim: int, dtype: Any) -> Result:
    return nn.softmax_backward(g, y, axes_of(g, dim))


@lowers("_log_softmax_backward_data", widens=True)
def _log_softmax_backward(_: Op, g: Array, y: Array, dim: int, dtype: Any) -> Result:
    return nn.log_softmax_backward(g, quick.exp(y), axes_of(g, dim))
