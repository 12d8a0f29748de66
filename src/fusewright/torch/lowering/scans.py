"""Scans, and the function of PyTorch's `associative_scan`."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ops import casts, scans, views
from fusewright.ops.array import Array
from fusewright.ops.creation import iota, zeros
from fusewright.ops.elementwise import greater_equal, isnan, less_equal, where
from fusewright.ops.trace import guards
from fusewright.plan.saved.encoding import decoded
from fusewright.torch.lowering.registry import Op, Result, axis_of, lowers, operand


@lowers("cumsum")
def _cumsum(op: Op, x: Array, dim: int, *, dtype: Any = None) -> Result:
    x = operand(x, op.dtype)
    if not x.ndim:
        return x
    sums = scans.cumulative_sum(x, dim, dtype=x.dtype)
    return sums + 0.0 if x.dtype.kind == "f" else sums  # eager starts from 0.0, so it never gives -0.0


@lowers("cumprod")
def _cumprod(op: Op, x: Array, dim: int, *, dtype: Any = None) -> Result:
    x = operand(x, op.dtype)
    return scans.cumulative_prod(x, dim, dtype=x.dtype) if x.ndim else x


@lowers("logcumsumexp", "_logcumsumexp")
def _logcumsumexp(_: Op, x: Array, dim: int) -> Result:
    return scans.cumulative_logsumexp(x, dim) if x.ndim else x


def _extreme(name: str, is_as_good: Callable[[Array, Array], Array]) -> None:
    """Registers a running extreme with its index. NaN wins, and so does the latest of those that tie."""

    def better(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        is_later = is_as_good(right[0], left[0]) | isnan(right[0])
        return [where(is_later, new, old) for old, new in zip(left, right, strict=True)]

    @lowers(name, widens=True)
    def lowering(_: Op, x: Array, dim: int) -> Result:
        if not x.ndim:
            return x, zeros((), dtype=dt.int64)
        axis = axis_of(x, dim)
        dtype = dt.int32 if guards().allows(x.extents[axis], 2**31) else dt.int64
        return scans.scan(better, [x, casts.convert(iota(x.extents, axis), dtype)], axis)


_extreme("cummax", greater_equal)
_extreme("cummin", less_equal)


@lowers("fusewright::associative_scan")
def associative_scan(_: Op | None, xs: Sequence[Array], others: Sequence[Array], spec: str) -> Result:
    members = [views.expanded(casts.widen(x), xs[0].extents) for x in (*xs, *others)]
    results = scans.results_of(decoded(json.loads(spec)), members)
    return [casts.convert(result, x.dtype) for result, x in zip(results, xs, strict=False)]
