"""Ops that make arrays from shapes and numbers. They cost no memory until they are returned."""

import math
from collections.abc import Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import ArgumentError, ShapeError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Iota
from fusewright.ops import casts, literals, number, views
from fusewright.ops.array import Array, as_array
from fusewright.ops.elementwise import where
from fusewright.ops.trace import operation

__all__ = ["arange", "asarray", "full", "full_like", "ones", "ones_like", "tril", "triu", "zeros", "zeros_like"]


def iota(shape: Sequence[Index], axis: int) -> Array:
    """Each element's coordinate along an axis."""
    return Array(Iota((), tuple(shape), dt.int64, axis))


@operation
def asarray(obj: Any, /, *, dtype: Any = None, copy: bool | None = None) -> Array:
    """An array from an array, a number, or a short nested list of them."""
    if isinstance(obj, tuple | list):
        if obj and all(type(item) in (int, float) for item in obj):
            common = casts.result_type(*obj) if dtype is None else dt.as_dtype(dtype)
            if literals.has_closed_form(obj, common):
                return literals.closed_form(obj, common)
        return views.stack([asarray(item, dtype=dtype) for item in obj]) if obj else zeros(0, dtype=dtype)
    if number.is_number(obj):
        return casts.convert(obj, casts.result_type(obj) if dtype is None else dt.as_dtype(dtype))
    x = as_array(obj)
    return casts.astype(x, x.dtype if dtype is None else dtype, copy=bool(copy))


@operation
def full(shape: Any, fill_value: Any, *, dtype: Any = None) -> Array:
    """An array of one value. By default an int gives int64 and a float float32."""
    return views.broadcast_to(asarray(fill_value, dtype=dtype), shape).copy()


@operation
def zeros(shape: Any, *, dtype: Any = None) -> Array:
    """An array of zeros, float32 by default."""
    return full(shape, 0.0, dtype=dtype)


@operation
def ones(shape: Any, *, dtype: Any = None) -> Array:
    """An array of ones, float32 by default."""
    return full(shape, 1.0, dtype=dtype)


@operation
def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None) -> Array:
    """An array of one value with x's shape and, by default, its dtype."""
    x = as_array(x)
    return full(x.extents, fill_value, dtype=x.dtype if dtype is None else dtype)


@operation
def zeros_like(x: Any, /, *, dtype: Any = None) -> Array:
    """Zeros with x's shape and, by default, its dtype."""
    return full_like(x, 0, dtype=dtype)


@operation
def ones_like(x: Any, /, *, dtype: Any = None) -> Array:
    """Ones with x's shape and, by default, its dtype."""
    return full_like(x, 1, dtype=dtype)


@operation
def arange(start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None) -> Array:
    """start, start + step, ... up to but without stop. By default ints give int64 and floats float32."""
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(map(number.is_number, (start, stop, step))) or step == 0:
        raise ArgumentError("arange takes Python numbers, and a step that is not 0.")
    whole = all(map(number.is_integer, (start, stop, step)))
    count = -((start - stop) // step) if whole else math.ceil((stop - start) / step)
    steps = casts.convert(iota(views.as_extents(max(count, 0)), 0), dt.int64 if whole else dt.float64)
    if not (whole and step == 1 and type(start) is int and start == 0):
        steps = steps * step + start
    return casts.astype(steps, (dt.int64 if whole else dt.float32) if dtype is None else dtype)


def _diagonal(x: Array) -> Array:
    """How far each element lies above the main diagonal."""
    if x.ndim < 2:
        raise ShapeError(f"tril and triu need at least two dimensions, got {x.ndim}.")
    return iota(x.extents, x.ndim - 1) - iota(x.extents, x.ndim - 2)


@operation
def tril(x: Any, /, *, k: int = 0) -> Array:
    """Zero the elements above the k-th diagonal of the last two axes."""
    return where(_diagonal(as_array(x)) <= k, x, False)


@operation
def triu(x: Any, /, *, k: int = 0) -> Array:
    """Zero the elements below the k-th diagonal of the last two axes."""
    return where(_diagonal(as_array(x)) >= k, x, False)
