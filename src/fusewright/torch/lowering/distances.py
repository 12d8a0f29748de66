"""Vector norms, the distances between vectors, and the ops that rescale a tensor by its norms."""

import math
from typing import Any

from fusewright.ops import casts, indexing, views
from fusewright.ops import reductions as reduce
from fusewright.ops.array import Array
from fusewright.ops.creation import iota, zeros
from fusewright.ops.elementwise import isnan, maximum, minimum, sqrt, where
from fusewright.torch.lowering.creation import triangle
from fusewright.torch.lowering.pointwise import sign
from fusewright.torch.lowering.registry import Op, Result, Unsupported, axes_of, axis_of, elementwise, lowers, operand


def _norm(x: Array, order: Any, axes: Any, keepdims: bool = False) -> Array:
    size = abs(x)
    if order == 0:
        return casts.convert(reduce.count_nonzero(size, axes, keepdims=keepdims), x.dtype)
    if abs(order) == math.inf:
        return (reduce.max if order > 0 else reduce.min)(size, axes, keepdims=keepdims)
    if order == 1 or reduce.count(size, axes) == 1:
        return reduce.sum(size, axes, keepdims=keepdims)
    total = reduce.sum(size**order, axes, keepdims=keepdims)
    return sqrt(total) if order == 2 else total ** (1 / order)


@lowers("linalg_vector_norm", "norm")
def _vector_norm(op: Op, x: Array, order: Any, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Result:
    return _norm(operand(x, op.dtype), 2 if order is None else order, axes_of(x, dims), keepdim)


lowers("dist")(lambda op, a, b, order: _vector_norm(op, operand(a, op.dtype) - operand(b, op.dtype), order))


def _other_axes(x: Array, dim: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis != axis_of(x, dim))


@lowers("renorm", widens=True)
def _renorm(op: Op, x: Array, order: Any, dim: int, limit: Any) -> Result:
    norms = _norm(x, order, _other_axes(x, dim), keepdims=True)
    return x * operand(where(norms > limit, limit / (norms + 1e-7), 1), op.dtype)


@lowers("_weight_norm_interface", widens=True)
def _weight_norm(_: Op, v: Array, gain: Array, dim: int) -> Result:
    norms = _norm(v, 2, _other_axes(v, dim), keepdims=True)
    return v * (views.reshape(gain, norms.extents) / norms), views.reshape(norms, gain.extents)


@lowers("_weight_norm_interface_backward", widens=True)
def _weight_norm_backward(_: Op, g: Array, v: Array, gain: Array, norms: Array, dim: int) -> Result:
    dots = reduce.sum(g * v, _other_axes(v, dim), keepdims=True)
    norms = views.reshape(norms, dots.extents)
    of_gain, scale = dots / norms, views.reshape(gain, dots.extents) / norms
    return scale * (g - v * (of_gain / norms)), views.reshape(of_gain, gain.extents)


def _distance(op: Op, differences: Array, order: float, skips_nan: bool) -> Result:
    """The norm along the last axis. At order inf, `skips_nan` ignores a NaN. At order 0, the CPU passes it on."""
    if 0 in differences.extents:
        return zeros(differences.extents[:-1])
    if order == 0 and not op.on_gpu:
        return reduce.sum(where(isnan(differences), differences, differences != 0), -1)
    if order == math.inf and skips_nan:
        differences = where(isnan(differences), 0, differences)
    return _norm(differences, order, -1)


def _distance_backward(g: Array, differences: Array, distances: Array, order: float) -> Result:
    """Each pair's contribution to the gradient of its first vector."""
    g, distances, size = g[..., None], distances[..., None], abs(differences)
    signs = casts.convert(sign(differences), g.dtype)
    if order == 0:
        return zeros(differences.extents, dtype=g.dtype)
    if order == 1:
        return g * signs
    if order == math.inf:
        return g * signs * (size == distances)
    if order == 2:
        return where(distances == 0, 0, differences * (g / distances))
    slopes = signs * size ** (order - 1) * (g / distances ** (order - 1))
    return where((distances == 0) | ((size == 0) & (order < 1)), 0, slopes)


def _all_differences(a: Array, b: Array) -> Result:
    return a[..., :, None, :] - b[..., None, :, :]


@lowers("_cdist_forward", widens=True)
def _cdist(op: Op, a: Array, b: Array, order: float, _: Any) -> Result:
    return _distance(op, _all_differences(a, b), order, skips_nan=True)


@elementwise("_cdist_backward")
def _cdist_backward(g: Array, a: Array, b: Array, order: float, distances: Array) -> Result:
    return reduce.sum(_distance_backward(g, _all_differences(a, b), distances, order), -2)


@lowers("_pdist_forward", widens=True)
def _pdist(op: Op, x: Array, order: float) -> Result:
    first, second = triangle(x.shape[0], x.shape[0], 1, upper=True)
    return _distance(op, x[first] - x[second], order, skips_nan=op.on_gpu)


@elementwise("_pdist_backward")
def _pdist_backward(g: Array, x: Array, order: float, distances: Array) -> Result:
    """Reads the pairs as a symmetric matrix, so that no scatter is needed."""
    if x.extents[0] == 0:
        raise Unsupported("with no rows, eager crashes, so the op cannot be validated.")
    shape = (x.extents[0],) * 2
    own, other = iota(shape, 0), iota(shape, 1)
    low, high = minimum(own, other), maximum(own, other)
    pairs = where(own == other, 0, ((low * (2 * x.shape[0] - low - 1)) >> 1) + high - low - 1)
    g, distances = (indexing.gather(values, [pairs], shape) for values in (g, distances))
    terms = _distance_backward(g, _all_differences(x, x), distances, order)
    return reduce.sum(where((own == other)[..., None], 0, terms), 1)
