"""Running sums and products.

An axis is cut into short runs. Each element combines its run's elements up to itself with the total of the earlier
runs, which is a scan of far fewer numbers.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import ShapeError
from fusewright.ops import casts, reductions, views
from fusewright.ops.array import Array, as_array, described, normalize_axis
from fusewright.ops.creation import full, iota
from fusewright.ops.elementwise import add, multiply, where
from fusewright.ops.trace import differentiated, guards, operation

__all__ = ["cumulative_prod", "cumulative_sum"]

#: The first runs are as long as a thread's vector, and unrolled. Runs of totals are reduced.
_RUN, _RUN_OF_TOTALS = 8, 32


class _Monoid(NamedTuple):
    combine: Callable[[Array, Array], Array]
    reduce: Callable[..., Array]
    identity: int


def _runs(x: Array, axis: int, size: int, monoid: _Monoid) -> Array:
    """Splits the axis into two: the runs, and the positions within one."""
    length = x.extents[axis]
    count = 1 if guards().at_most(length, size) else guards().extent(ix.ceil_div(length, size))
    if count == 1 and isinstance(length, int):
        return views.expand_dims(x, axis)
    around = full(views.with_item(x.extents, axis, count * size), monoid.identity, dtype=x.dtype)
    cut = (*x.extents[:axis], count, size, *x.extents[axis + 1 :])
    return views.reshaped(views.padded(x, [0] * x.ndim, around), cut)


def _joined(runs: Array, axis: int, like: Array) -> Array:
    flat = views.reshaped(runs, views.with_item(like.extents, axis, ix.product(runs.extents[axis : axis + 2])))
    return views.sliced(flat, axis, 0, like.extents[axis])


def _carry_in(runs: Array, axis: int, monoid: _Monoid) -> Array:
    """For each run, the total of those before it."""
    if runs.extents[axis] == 1:
        return casts.convert(monoid.identity, runs.dtype)
    totals = monoid.reduce(runs, axis + 1, dtype=runs.dtype)
    groups = _runs(totals, axis, _RUN_OF_TOTALS, monoid)
    pairs = views.expand_dims(groups, axis + 1)
    shape = views.with_item(pairs.extents, axis + 1, pairs.extents[axis + 2])
    earlier = where(iota(shape, axis + 2) < iota(shape, axis + 1), pairs, casts.convert(monoid.identity, runs.dtype))
    before = monoid.combine(_carry_in(groups, axis, monoid), monoid.reduce(earlier, axis + 2, dtype=runs.dtype))
    return views.expand_dims(_joined(before, axis, totals), axis + 1)


def _scan(op: str, x: Any, axis: Any, dtype: Any, include_initial: bool, monoid: _Monoid) -> Array:
    x = as_array(x)
    if axis is None and x.ndim != 1:
        raise ShapeError(f"{op} got shape {described(x.extents)}, which is not one axis; choose one with axis=.")
    position, dtype = normalize_axis(0 if axis is None else axis, x.ndim), reductions.total_dtype(x, dtype)
    result = wide = casts.widen(casts.convert(x, dtype))
    if dtype.kind == "f" and monoid.identity:  # a run's own product may overflow where no running one does
        result = wide = casts.convert(wide, dt.float64)
    if 0 not in x.extents:
        runs = _runs(wide, position, _RUN, monoid)
        result, place = _carry_in(runs, position, monoid), iota(runs.extents, position + 1)
        for step in range(guards().fix(runs.extents[position + 1])):
            result = where(place >= step, monoid.combine(result, views.sliced(runs, position + 1, step, 1)), result)
        result = _joined(result, position, wide)
    if monoid.combine is add:
        flip = functools.partial(views.flip, axis=position)
        differentiated([result], [wide], lambda g: [flip(cumulative_sum(flip(g), position))])
    if include_initial:
        first = full(views.with_item(x.extents, position, 1), monoid.identity, dtype=wide.dtype)
        result = views.concat([first, result], axis=position)
    return casts.convert(result, dtype)


@operation
def cumulative_sum(x: Any, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False) -> Array:
    """The sum of each element and those before it, with the dtypes of `sum`."""
    return _scan("cumulative_sum", x, axis, dtype, include_initial, _Monoid(add, reductions.sum, 0))


@operation
def cumulative_prod(x: Any, /, axis: int | None = None, *, dtype: Any = None, include_initial: bool = False) -> Array:
    """The product of each element and those before it, with the dtypes of `sum`."""
    return _scan("cumulative_prod", x, axis, dtype, include_initial, _Monoid(multiply, reductions.prod, 1))
