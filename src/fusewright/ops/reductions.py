"""Reductions over any axes. Narrow floats accumulate in float32 and are rounded once."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import DTypeError, ShapeError
from fusewright.ir.graph import constant, filled
from fusewright.ir.nodes import Constant, Field, Pack, Primitive, Reduce, Reduction
from fusewright.ops import casts, number, views
from fusewright.ops.array import Array, as_array, described, normalize_axes, normalize_axis
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import divide, isnan, sqrt, where
from fusewright.ops.pointwise import PRIMITIVES, apply, declare
from fusewright.ops.trace import differentiated, operation

__all__ = [
    "all", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "min", "prod", "std", "sum", "var", "var_mean",
]  # fmt: skip


def reduced(x: Array, combine: Primitive, identity: Constant, axes: tuple[int, ...]) -> Array:
    shape = [length for position, length in enumerate(x.extents) if position not in axes]
    if 0 in x.extents:
        return Array(filled(identity, shape))
    if count(x, axes) == 1:
        return apply(combine, [Array(identity), views.reshaped(x, shape)], x.dtype)
    return Array(Reduce((x.node,), tuple(shape), x.dtype, Reduction(combine, identity, axes)))


def _reduce(x: Array, combine: str, identity: Any, axis: Any, keepdims: bool) -> Array:
    axes = tuple(sorted(normalize_axes(axis, x.ndim)))
    result = reduced(x, PRIMITIVES[combine], constant(identity, x.dtype), axes)
    return views.expand_dims(result, axes).copy() if keepdims else result


def count(x: Array, axis: Any) -> ix.Index:
    """How many elements a reduction over these axes combines."""
    return ix.product(x.extents[position] for position in normalize_axes(axis, x.ndim))


def count_as_scalar(x: Array, axes: Sequence[int]) -> Array:
    """The number of reduced elements in x's dtype, so that arithmetic on it is the kernel's and not Python's."""
    return casts.convert(number.wrap(count(x, tuple(axes))), x.dtype)


def require_floats(x: Any, op: str) -> Array:
    array = as_array(x)
    if array.dtype.kind != "f":
        raise DTypeError(f"{op} takes floats, got {array.dtype}. Convert with fw.astype first.")
    return array


def total_dtype(x: Array, dtype: Any) -> DType:
    widest: dict[str, DType] = {"b": dt.int64, "i": dt.int64, "u": dt.uint64, "f": x.dtype}
    return widest[x.dtype.kind] if dtype is None else dt.as_dtype(dtype)


def _accumulate(x: Any, combine: str, identity: int, axis: Any, dtype: Any, keepdims: bool) -> Array:
    x = as_array(x)
    dtype = total_dtype(x, dtype)
    return casts.convert(_reduce(casts.widen(casts.convert(x, dtype)), combine, identity, axis, keepdims), dtype)


@operation
def sum(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The sum. By default bool and signed integers give int64, and unsigned ones uint64."""
    return _accumulate(x, "add", 0, axis, dtype, keepdims)


@operation
def prod(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The product, with the dtypes of `sum`."""
    return _accumulate(x, "multiply", 1, axis, dtype, keepdims)


def summed_to(x: Array, shape: Sequence[ix.Index]) -> Array:
    """The sum over the axes that broadcasting from `shape` repeats."""
    lengths = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = [axis for axis, length in enumerate(lengths) if length == 1 != x.extents[axis]]
    return views.reshaped(sum(x, axes, keepdims=True) if axes else x, shape)


def _extreme(x: Any, combine: str, axis: Any, keepdims: bool) -> Array:
    x = as_array(x)
    if count(x, axis) == 0:
        raise ShapeError(f"shape {described(x.extents)} is empty along a reduced axis, so it has no {combine}.")
    least, greatest = dt.limits(x.dtype)
    identity = least if combine == "maximum" else greatest
    return casts.convert(_reduce(casts.widen(x), combine, identity, axis, keepdims), x.dtype)


@operation
def max(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The greatest element; NaN if there is one."""
    return _extreme(x, "maximum", axis, keepdims)


@operation
def min(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The least element; NaN if there is one."""
    return _extreme(x, "minimum", axis, keepdims)


def _arg_extreme(x: Any, combine: str, axis: Any, keepdims: bool) -> Array:
    x = casts.widen(as_array(x))
    if axis is None:
        place = _arg_extreme(views.reshape(x, -1), combine, 0, keepdims=False)
        return views.reshaped(place, (1,) * x.ndim).copy() if keepdims else place
    position = normalize_axis(axis, x.ndim)
    found = (x == _extreme(x, combine, position, keepdims=True)) | isnan(x)
    return min(where(found, iota(x.extents, position), x.shape[position] - 1), position, keepdims=keepdims)


@operation
def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first greatest element, or of the first NaN."""
    return _arg_extreme(x, "maximum", axis, keepdims)


@operation
def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first least element, or of the first NaN."""
    return _arg_extreme(x, "minimum", axis, keepdims)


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
    return casts.convert(sum(casts.widen(x), axis, keepdims=keepdims) / number.wrap(count(x, axis)), x.dtype)


def _degrees_of_freedom(x: Array, axis: Any, correction: Any) -> Any:
    return builtins.max(number.wrap(count(x, axis)) - correction, 0)


def _variance(x: Array, axis: Any, correction: Any, keepdims: bool) -> Array:
    wide = casts.widen(x)
    deviation = wide - mean(wide, axis, keepdims=True)
    return divide(sum(deviation * deviation, axis, keepdims=keepdims), _degrees_of_freedom(x, axis, correction))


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


def _welford(a: Any, b: Any) -> Any:
    """Joins two of (count, mean, sum of squared deviations)."""
    count = a["f0"] + b["f0"]
    gap, both = b["f1"] - a["f1"], np.empty(count.shape, b.dtype)
    both["f0"], both["f1"] = count, a["f1"] * (a["f0"] / count) + b["f1"] * (b["f0"] / count)
    both["f1"] = np.where(gap == 0, b["f1"], both["f1"])
    both["f2"] = a["f2"] + b["f2"] + gap * gap * (a["f0"] * b["f0"] / count)
    return np.where(a["f0"] == 0, b, np.where(b["f0"] == 0, a, both))


declare(_welford, {"t": "fw_welford({0}, {1})"}, cost=20)


@operation
def var_mean(x: Any, /, axis: Any = None, *, correction: float = 0, keepdims: bool = False) -> tuple[Array, Array]:
    """`var` and `mean` from one pass over x, by Welford's method."""
    x = require_floats(x, "var_mean")
    if 0 in x.extents or count(x, axis) == 1:
        return var(x, axis, correction=correction, keepdims=keepdims), mean(x, axis, keepdims=keepdims)
    wide = casts.widen(x)
    fields = views.broadcast_together([casts.convert(1, wide.dtype), wide, wide - wide], "var_mean")  # NaN if infinite
    alone = Array(Pack(tuple(field.node for field in fields), wide.extents, dt.TRIPLES[wide.dtype]))
    moments = _reduce(alone, "welford", (0, 0, 0), axis, keepdims).node
    centre, squares = (Array(Field((moments,), moments.shape, wide.dtype, position)) for position in (1, 2))
    axes = normalize_axes(axis, x.ndim)

    def derivative(*cotangents: Array) -> list[Array]:
        at, of_centre, of_squares = (y if keepdims else views.expand_dims(y, axes) for y in (centre, *cotangents))
        return [of_centre / number.wrap(count(wide, axes)) + of_squares * 2 * (wide - at)]

    differentiated([centre, squares], [wide], derivative)
    variance = divide(squares, _degrees_of_freedom(x, axis, correction))
    return casts.convert(variance, x.dtype), casts.convert(centre, x.dtype)
