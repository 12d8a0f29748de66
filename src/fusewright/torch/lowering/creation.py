"""Copies, casts and new tensors."""

import math
from collections.abc import Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ops import casts, literals, number, views
from fusewright.ops.array import Array
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import fma, pow, sqrt, where
from fusewright.torch.lowering.registry import Op, Result, Unsupported, converted, lowers

#: These only allocate. Inside a kernel, their elements are zeros.
ALLOCATIONS = ("empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided")


def _full(op: Op, shape: Sequence[int], value: Any) -> Result:
    return views.broadcast_to(converted(value, op.dtype), shape)


lowers("clone", "_to_copy", "prims::convert_element_type")(lambda _, x, *__, **___: x)
lowers("copy")(lambda op, x, source, *_: _full(op, x.shape, source))
lowers("fusewright::literal")(lambda op, values, *_: literals.closed_form(values, op.dtype))
lowers("scalar_tensor")(lambda op, value, **_: _full(op, (), value))
lowers("full")(lambda op, shape, value, **_: _full(op, shape, value))
lowers("ones")(lambda op, shape, **_: _full(op, shape, 1))
lowers("zeros", "_efficientzerotensor")(lambda op, shape, **_: _full(op, shape, 0))
lowers("empty", "empty_strided", "empty_permuted")(lambda op, shape, *_, **__: _full(op, shape, 0))
lowers("full_like", "fill")(lambda op, x, value, **_: _full(op, x.shape, value))
lowers("ones_like")(lambda op, x, **_: _full(op, x.shape, 1))
lowers("zeros_like", "zero", "empty_like")(lambda op, x, **_: _full(op, x.shape, 0))
lowers("new_full")(lambda op, _, shape, value, **__: _full(op, shape, value))
lowers("new_ones")(lambda op, _, shape, **__: _full(op, shape, 1))
lowers("new_zeros", "new_empty", "new_empty_strided")(lambda op, _, shape, *__, **___: _full(op, shape, 0))


@lowers("arange")
def _arange(op: Op, *bounds: Any, dtype: Any = None) -> Result:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    whole = all(map(number.is_integer, (start, end, step)))
    if not whole and op.dtype.kind != "f":
        raise Unsupported("its result is an integer tensor, but its bounds are not integers.")
    steps = iota(views.as_extents(-((start - end) // step) if whole else math.ceil((end - start) / step)), 0)
    return steps if len(bounds) == 1 else (steps if whole else casts.convert(steps, dt.float64)) * step + start


lowers("prims::iota")(lambda _, count, *, start, step, dtype: iota(views.as_extents(count), 0) * step + start)


@lowers("linspace")
def _linspace(op: Op, start: Any, end: Any, count: int, *, dtype: Any = None) -> Result:
    """As in eager, the first half counts up from `start`, and the second half counts down from `end`."""
    if op.dtype.kind != "f" or dt.is_narrow(op.dtype):
        raise Unsupported(f"eager rounds its steps in {op.dtype} in ways that depend on the machine.")
    place, first, last = iota(views.as_extents(count), 0), converted(start, op.dtype), converted(end, op.dtype)
    if count <= 1:
        return views.broadcast_to(first, (count,))
    step, is_early = (last - first) / (count - 1), place < count // 2
    return fma(step, casts.convert(where(is_early, place, place - (count - 1)), op.dtype), where(is_early, first, last))


@lowers("logspace")
def _logspace(op: Op, start: Any, end: Any, count: int, base: float, *, dtype: Any = None) -> Result:
    """On the CPU, eager computes in float64 from the rounded limits."""
    if op.dtype.kind != "f" or dt.is_narrow(op.dtype):
        raise Unsupported(f"eager rounds its steps in {op.dtype} in ways that depend on the machine.")
    wide = op if op.on_gpu else op._replace(dtypes=(dt.float64,))
    return pow(base, _linspace(wide, converted(start, op.dtype), converted(end, op.dtype), count))


@lowers("eye")
def _eye(_: Op, *sides: int, dtype: Any = None) -> Result:
    shape = views.as_extents((sides[0], sides[-1]))
    return iota(shape, 0) == iota(shape, 1)


def triangle(rows: Any, columns: Any, offset: Any, *, upper: bool) -> tuple[Array, Array]:
    """The row and the column of each element of a matrix's upper or lower triangle, in row-major order.

    A lower one is a whole triangle, less its first rows and with full rows below it. An upper one is that, reversed.
    """

    def triangular(n: Any) -> Any:
        return n * (n + 1) // 2 if n > 0 else 0

    edge = columns - rows - offset if upper else offset
    skipped, whole = triangular(edge) - triangular(edge - columns), triangular(columns)
    count = triangular(rows + edge) - triangular(rows + edge - columns) - skipped
    places = iota(views.as_extents(count), 0)
    if 0 in places.extents:
        return places, places
    places = (count - 1 - places if upper else places) + skipped
    level = casts.convert((sqrt(casts.convert(8 * places + 1, dt.float64)) - 1) / 2, dt.int64)
    row, column = level - edge, places - (level * (level + 1) >> 1)
    if count + skipped > whole:
        row = where(places < whole, row, (places - whole) // columns + columns - edge)
        column = where(places < whole, column, (places - whole) % columns)
    return (rows - 1 - row, columns - 1 - column) if upper else (row, column)


lowers("tril_indices")(lambda _, *sizes, dtype=None: views.stack(triangle(*sizes, upper=False)))
lowers("triu_indices")(lambda _, *sizes, dtype=None: views.stack(triangle(*sizes, upper=True)))
