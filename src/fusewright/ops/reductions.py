"""Reductions over any axes. Narrow floats accumulate in float32 and are rounded once."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import DTypeError, ShapeError
from fusewright.ir.graph import Node, Reduction, constant, filled
from fusewright.ops import casts, number, views
from fusewright.ops.array import Array, as_array, described, normalize_axes, normalize_axis
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import divide, isnan, sqrt, where
from fusewright.ops.pointwise import PRIMITIVES, apply
from fusewright.ops.trace import operation

__all__ = ["all", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "min", "prod", "std", "sum", "var"]


def _reduce(x: Array, combine: str, identity: Any, axis: Any, keepdims: bool) -> Array:
    axes = tuple(sorted(normalize_axes(axis, x.ndim)))
    shape = [length for position, length in enumerate(x.extents) if position not in axes]
    start, primitive = constant(identity, x.dtype), PRIMITIVES[combine]
    if 0 in x.extents:
        result = Array(filled(start, shape))
    elif count(x, axes) == 1:
        result = apply(primitive, [Array(start), views.reshaped(x, shape)], x.dtype)
    else:
        result = Array(Node("reduce", (x.node,), shape, x.dtype, Reduction(primitive, start, axes)))
    return views.expand_dims(result, axes).copy() if keepdims else result


def count(x: Array, axes: Sequence[int]) -> ix.Index:
    return ix.product(x.extents[axis] for axis in axes)


def require_floats(x: Any, op: str) -> Array:
    array = as_array(x)
    if array.dtype.kind != "f":
        raise DTypeError(f"{op} takes floats, got {array.dtype}. Convert with fw.astype first.")
    return array


def _accumulate(x: Any, combine: str, identity: int, axis: Any, dtype: Any, keepdims: bool) -> Array:
    x = as_array(x)
    widest: dict[str, DType] = {"b": dt.int64, "i": dt.int64, "u": dt.uint64, "f": x.dtype}
    dtype = widest[x.dtype.kind] if dtype is None else dt.as_dtype(dtype)
    return casts.convert(_reduce(casts.widen(casts.convert(x, dtype)), combine, identity, axis, keepdims), dtype)


@operation
def sum(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The sum. By default bool and signed integers give int64, and unsigned ones uint64."""
    return _accumulate(x, "add", 0, axis, dtype, keepdims)


@operation
def prod(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The product, with the dtypes of `sum`."""
    return _accumulate(x, "multiply", 1, axis, dtype, keepdims)


def _extreme(x: Any, axis: Any, keepdims: bool, greatest: bool) -> Array:
    x = as_array(x)
    name = "maximum" if greatest else "minimum"
    if count(x, normalize_axes(axis, x.ndim)) == 0:
        raise ShapeError(f"shape {described(x.extents)} is empty along a reduced axis, so it has no {name}.")
    return casts.convert(_reduce(casts.widen(x), name, dt.limits(x.dtype)[not greatest], axis, keepdims), x.dtype)


@operation
def max(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The greatest element; NaN if there is one."""
    return _extreme(x, axis, keepdims, greatest=True)


@operation
def min(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The least element; NaN if there is one."""
    return _extreme(x, axis, keepdims, greatest=False)


def _place_of_extreme(x: Any, axis: Any, keepdims: bool, greatest: bool) -> Array:
    x = casts.widen(as_array(x))
    if axis is None:
        place = _place_of_extreme(views.reshape(x, -1), 0, False, greatest)
        return views.reshaped(place, (1,) * x.ndim).copy() if keepdims else place
    position = normalize_axis(axis, x.ndim)
    found = (x == _extreme(x, position, True, greatest)) | isnan(x)
    return min(where(found, iota(x.extents, position), x.shape[position] - 1), position, keepdims=keepdims)


@operation
def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first greatest element, or of the first NaN."""
    return _place_of_extreme(x, axis, keepdims, greatest=True)


@operation
def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first least element, or of the first NaN."""
    return _place_of_extreme(x, axis, keepdims, greatest=False)


@operation
def all(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """Whether every element is nonzero."""
    return _reduce(casts.convert(x, dt.bool_), "bitwise_and", True, axis, keepdims)


@operation
def any(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """Whether some element is nonzero."""
    return _reduce(casts.convert(x, dt.bool_), "bitwise_or", False, axis, keepdims)


@operation
def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """How many elements are nonzero."""
    return sum(casts.convert(x, dt.bool_), axis, keepdims=keepdims)


@operation
def mean(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The arithmetic mean."""
    x = require_floats(x, "mean")
    size = number.wrap(count(x, normalize_axes(axis, x.ndim)))
    return casts.convert(sum(casts.widen(x), axis, keepdims=keepdims) / size, x.dtype)


def _variance(x: Array, axis: Any, correction: Any, keepdims: bool) -> Array:
    wide = casts.widen(x)
    deviation = wide - mean(wide, axis, keepdims=True)
    freedom = builtins.max(number.wrap(count(x, normalize_axes(axis, x.ndim))) - correction, 0)
    return divide(sum(deviation * deviation, axis, keepdims=keepdims), freedom)


@operation
def var(x: Any, /, axis: Any = None, *, correction: float = 0, keepdims: bool = False) -> Array:
    """The variance: squared deviations from the mean, divided by their number less `correction`."""
    x = require_floats(x, "var")
    return casts.convert(_variance(x, axis, correction, keepdims), x.dtype)


@operation
def std(x: Any, /, axis: Any = None, *, correction: float = 0, keepdims: bool = False) -> Array:
    """The square root of `var`."""
    x = require_floats(x, "std")
    return casts.convert(sqrt(_variance(x, axis, correction, keepdims)), x.dtype)
