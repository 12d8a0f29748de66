"""Error bounds: which answers count as right.

The graph is evaluated in float64 and rounded where it rounds. Beside each value runs the interval that
an approximate function or another order of summation could move it in. So exact ops must match to the
bit, and cancellation or a step function widens the interval for just the elements that it affects.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir.attention import Attention
from fusewright.ir.contractions import Contraction, contractions
from fusewright.ir.graph import Graph
from fusewright.ir.nodes import Bitcast, Cast, Check, Conv, Gather, Input, Map, Matmul, Node, Reduce, Scatter
from fusewright.ir.scan import Scan, bound, evaluated
from fusewright.ir.scatter import ScatterReduce, SegmentReduce, combined_dtype
from fusewright.ir.sorting import Search, Sort
from fusewright.ops.casts import finfo
from fusewright.reference import attention, matmul, scatter
from fusewright.reference.interpreter import Interpreter, Values, fold, walk, widened
from fusewright.reference.scan import Arrays, by_doubling

#: A sum's rounding error grows with its longest serial run; schedules keep those runs short.
_MOST_ROUNDINGS = 512
#: Tensor cores truncate their accumulators once for every few terms. TF32 operands and float8 sums keep 10 bits.
_TERMS_PER_TRUNCATION, _TEN_BIT_EPS = 8, 2.0**-10


class Bounds(NamedTuple):
    """Where `low` or `high` is NaN but `value` is not, or the reverse, any answer is possible."""

    value: Values
    low: Values
    high: Values

    @property
    def exact(self) -> bool:
        return self.low is self.value

    def admits(self, got: Values) -> Values:
        got, value, low, high = (widened(np.asarray(x)) for x in (got, *self))
        if got.dtype.kind != "f":
            return np.asarray((low <= got) & (got <= high))
        # A zero's sign counts wherever nothing was approximated on the way to it.
        same_sign = np.signbit(got) == np.signbit(value) if self.exact else True
        inside = (low <= got) & (got <= high) & same_sign
        return np.asarray(inside | (np.isnan(got) & np.isnan(value)) | _undecided(value, low, high))


def _undecided(value: Values, low: Values, high: Values) -> Values:
    nans = [np.isnan(x) for x in (value, low, high)]
    return np.asarray((nans[0] != nans[1]) | (nans[0] != nans[2]))


def _unbounded(node: Node, result: Bounds, where: Any) -> Bounds:
    """Allows any answer for the elements in `where`."""
    if not np.any(where):
        return result
    least, greatest = dt.limits(node.dtype)
    if node.dtype.kind == "f":
        least = greatest = np.where(np.isnan(widened(result.value)), 0, np.nan)
    low = np.where(where, np.asarray(least).astype(result.low.dtype), result.low)
    high = np.where(where, np.asarray(greatest).astype(result.high.dtype), result.high)
    return Bounds(result.value, low, high)


def _loosened(node: Node, result: Bounds, slack: Values) -> Bounds:
    slack = np.where(np.isfinite(slack), slack, 0)
    low, high = widened(result.low) - slack, widened(result.high) + slack
    return Bounds(result.value, np.asarray(low, node.dtype.numpy), np.asarray(high, node.dtype.numpy))


def _probes(x: Bounds) -> list[Values]:
    """The points of an interval at which an op is likeliest to be extreme."""
    if x.exact:
        return [x.value]
    straddles = (widened(x.low) <= 0) & (widened(x.high) >= 0) & (widened(x.low) < widened(x.high))
    zeros = [np.array(zero).astype(x.value.dtype) for zero in (0.0, -0.0)] if straddles.any() else []
    return [x.low, x.high, *(np.where(straddles, zero, x.value) for zero in zeros)]


def _periodic(node: Map, x: Bounds, result: Bounds) -> Bounds:
    """Adds the extremes and poles that lie between the ends of the operand's interval."""

    def passes(angle: float, period: float) -> Values:
        first, last = (np.floor((widened(end) - angle) / period) for end in (x.low, x.high))
        return np.asarray(first < last)

    if node.primitive.name == "tan":
        return _unbounded(node, result, passes(np.pi / 2, np.pi))
    crest = np.pi / 2 if node.primitive.name == "sin" else 0
    one = np.ones_like(result.value)
    low = np.where(passes(crest + np.pi, 2 * np.pi), -one, result.low)
    return Bounds(result.value, low, np.where(passes(crest, 2 * np.pi), one, result.high))


def _elementwise(interpreter: Interpreter, node: Node, args: Sequence[Bounds], value: Values) -> Bounds:
    result = Bounds(value, value, value)
    if not all(arg.exact for arg in args):
        low = high = widened(value)
        unknown = functools.reduce(np.logical_or, (_undecided(*map(widened, arg)) for arg in args))
        for corner in itertools.product(*map(_probes, args)):
            probe = widened(interpreter.step(node, corner))
            low, high = np.fmin(low, probe), np.fmax(high, probe)
            unknown = unknown | (np.isnan(probe) != np.isnan(widened(value)))
        result = Bounds(value, np.array(low, value.dtype), np.array(high, value.dtype))
        if isinstance(node, Map) and node.primitive.name in ("sin", "cos", "tan"):
            result = _periodic(node, args[0], result)
        if node.dtype is dt.bool_ and len(args) == 2:  # equality holds between the corners, not at them
            (_, a_low, a_high), (_, b_low, b_high) = (map(widened, arg) for arg in args)
            overlap = (a_low <= b_high) & (b_low <= a_high) & ((a_low < a_high) | (b_low < b_high))
            unknown = unknown | (overlap & (node.args[0].dtype is not dt.bool_))
        result = _unbounded(node, result, unknown)
    if not isinstance(node, Map) or not node.primitive.ulps or node.dtype.kind != "f":
        return result
    info = np.finfo(node.dtype.numpy)
    size = np.minimum(np.maximum(np.abs(widened(result.low)), np.abs(widened(result.high))), info.max)
    size = np.maximum(size, node.primitive.error_floor)
    least = float(info.tiny if node.primitive.flushes else info.smallest_subnormal)
    return _loosened(node, result, node.primitive.ulps * (size * float(info.eps) + least))


def _moments(node: Reduce, x: Bounds, value: Values) -> Bounds:
    """Welford's mean errs by roundings of the greatest element; that moves each deviation by as much."""
    axes, info = node.reduction.axes, np.finfo(value["f1"].dtype)
    middle, low, high = (widened(side["f1"]) for side in x)
    count, mean, squares = (widened(value[field]) for field in ("f0", "f1", "f2"))
    radius = np.nan_to_num(np.maximum(high - middle, middle - low), nan=0, posinf=np.inf)
    roundings = np.minimum(count, _MOST_ROUNDINGS) * float(info.eps)
    drift = roundings * np.abs(middle).max(axes) + count * float(info.smallest_subnormal)
    shift = np.sqrt((radius**2).sum(axes)) + drift * np.sqrt(count)
    slack = squares * roundings + 2 * np.sqrt(squares) * shift + shift**2 + count * float(info.smallest_subnormal)
    # Near the end of the range, the order decides what overflows.
    unsure = _undecided(middle, low, high).any(axes) | (np.isfinite(mean) & ~(2 * squares + slack < info.max))
    ends = []
    for sign in (-1, 1):
        end = value.copy()
        end["f1"] = mean + sign * np.nan_to_num(drift + radius.mean(axes), nan=0, posinf=0)
        end["f2"] = np.where(unsure, np.where(np.isnan(squares), 0, np.nan), np.maximum(squares + sign * slack, 0))
        end["f1"] = np.where(_undecided(middle, low, high).any(axes), np.where(np.isnan(mean), 0, np.nan), end["f1"])
        ends.append(end)
    return Bounds(value, *ends)


def _reduce(interpreter: Interpreter, node: Reduce, x: Bounds, value: Values) -> Bounds:
    name, axes = node.reduction.combine.name, node.reduction.axes
    result = Bounds(value, value, value)
    if name == "welford":
        return _moments(node, x, value)
    if not x.exact:
        result = Bounds(value, interpreter.step(node, [x.low]), interpreter.step(node, [x.high]))
    if node.dtype.kind != "f":  # wrapping makes integer sums and products jump
        jumps = name in ("add", "multiply") and (x.low != x.high).any(axes)
        return _unbounded(node, result, jumps)
    if name not in ("add", "multiply"):
        return result
    info, count = np.finfo(node.dtype.numpy), x.value.size // value.size
    size = np.maximum(np.abs(widened(x.low)), np.abs(widened(x.high)))
    if name == "add":
        total = fold(node, size)
        slack, risky = total * float(info.eps) * min(count, _MOST_ROUNDINGS) / 2, total > info.max
        risky &= np.isfinite(size).all(axes)
    else:
        total, result = fold(node, size), Bounds(value, value, value)
        slack = total * (1 + count * float(info.eps)) - fold(node, np.abs(widened(x.value)))
        # In some order, a partial product may leave the dtype's range.
        greatest, least = fold(node, np.maximum(size, 1)), fold(node, np.where(size > 0, np.minimum(size, 1), 1))
        risky = ~((greatest < info.max) & (least > info.tiny)) & ~np.isnan(widened(x.value)).any(axes)
    return _unbounded(node, _loosened(node, result, slack), risky | _undecided(*map(widened, x)).any(axes))


def _matmul_error(dtype: dt.DType, terms: Any) -> float:
    """A matmul's error, relative to the sum of its products' magnitudes."""
    return float(np.finfo(dtype.numpy).eps * max(min(terms + 2, _MOST_ROUNDINGS), terms / _TERMS_PER_TRUNCATION))


def _contraction(node: Reduce, found: Contraction, products: Bounds, as_sum: Bounds) -> Bounds:
    """The planner may make this sum a matmul, whose products are not rounded, and so do not overflow."""
    size = np.maximum(np.abs(widened(products.low)), np.abs(widened(products.high)))
    info, count = dt.finfo(found.product_dtype), size.size // as_sum.value.size
    relative = _matmul_error(node.dtype, count) + float(info.eps) / 2
    slack = fold(node, size) * relative + count * float(info.smallest_subnormal)
    return _unbounded(node, _loosened(node, as_sum, slack), np.isinf(size).any(node.reduction.axes))


def _scattered(
    interpreter: Interpreter, node: ScatterReduce | SegmentReduce, args: Sequence[Bounds], value: Values
) -> Bounds:
    """A target's values may be combined one after another, so the error grows with their number."""
    data, places = args[: scatter.data_count(node)], args[scatter.data_count(node) :]

    def total(mode: str, terms: Iterable[Values]) -> Values:
        return scatter.combined(node, [*(np.asarray(x, np.float64) for x in terms), *(x.value for x in places)], mode)

    result, has_moved = Bounds(value, value, value), any((x.low != x.high).any() for x in places)
    if node.mode != "multiply" and not all(x.exact for x in data):
        sides = ([*(x[side] for x in data), *(x.value for x in places)] for side in (1, 2))
        result = Bounds(value, *(interpreter.step(node, side) for side in sides))
    if node.dtype.kind != "f":
        return _unbounded(node, result, has_moved | (total("add", (x.low != x.high for x in data)) > 0))
    unsure = has_moved | (total("add", (_undecided(*map(widened, x)) for x in data)) > 0)
    if node.mode in ("maximum", "minimum"):
        return _unbounded(node, result, unsure)
    info = np.finfo(combined_dtype(node.dtype).numpy)
    sizes = [np.maximum(np.abs(widened(x.low)), np.abs(widened(x.high))) for x in data]
    most, error = total(node.mode, sizes), total("add", map(np.ones_like, sizes)) * float(info.eps)
    if node.mode == "add":
        slack, risky = most * error / 2, (most > info.max) & np.isfinite(most)
    else:  # in some order, a partial product may leave the dtype's range
        slack = most * (1 + error) - total(node.mode, (np.abs(widened(x.value)) for x in data))
        greatest = total(node.mode, (np.maximum(x, 1) for x in sizes))
        least = total(node.mode, (np.where(x > 0, np.minimum(x, 1), 1) for x in sizes))
        risky = ~((greatest < info.max) & (least > info.tiny))
    if dt.is_narrow(node.dtype):  # the value was rounded already, perhaps the other way
        slack = slack + np.abs(widened(value)) * finfo(node.dtype).eps
    return _unbounded(node, _loosened(node, result, slack), unsure | risky)


def _matmul(node: Matmul | Conv, args: Sequence[Bounds], value: Values) -> Bounds:
    def total(a: Values, b: Values) -> Values:
        return matmul.multiply(node, [a, b, *(ends.value for ends in args[2:])], value.shape)

    result = _unbounded(node, Bounds(value, value, value), any((ends.low != ends.high).any() for ends in args[2:]))
    if node.dtype.kind != "f":
        return _unbounded(node, result, any((x.low != x.high).any() for x in args))
    a, b = (Bounds(*map(widened, x)) for x in args[:2])
    sizes = [np.abs(x.value) for x in (a, b)]
    most, info = total(*(np.fmax(np.abs(x.low), np.abs(x.high)) for x in (a, b))), np.finfo(node.dtype.numpy)
    count = matmul.terms(node, *sizes)
    is_coarse = node.spec.tf32 or node.args[0].dtype.bits == 8 or (isinstance(node, Matmul) and node.spec.block_scaled)
    relative = _matmul_error(node.dtype, count) + 2 * _TEN_BIT_EPS * is_coarse
    slack = most * relative + count * float(info.smallest_subnormal)
    if not (args[0].exact and args[1].exact):
        radii = [np.nan_to_num(np.fmax(x.high - x.value, x.value - x.low)) for x in (a, b)]
        slack += total(sizes[0] + radii[0], radii[1]) + total(radii[0], sizes[1])
    marks = [_undecided(*x) * 1.0 for x in (a, b)]
    unsure = total(marks[0], np.ones_like(marks[1])) + total(np.ones_like(marks[0]), marks[1]) > 0
    return _unbounded(node, _loosened(node, result, slack), unsure | (np.isfinite(total(*sizes)) & (most > info.max)))


def _sorted(interpreter: Interpreter, node: Sort, x: Bounds, value: Values) -> Bounds:
    """An element lies between the sorted lows and highs. Its index is sure if no neighbour's range meets its own."""
    unsure = _undecided(*map(widened, x)).any(-1, keepdims=True)
    if node.result == "values":
        return _unbounded(node, Bounds(value, *(interpreter.step(node, [side]) for side in x[1:])), unsure)
    low, high = (np.sort(widened(side)) for side in x[1:])
    meets = ~(high[..., :-1] < low[..., 1:])
    meets = np.pad(meets[..., ::-1] if node.order.descending else meets, [(0, 0)] * (value.ndim - 1) + [(1, 1)])
    unsure = unsure | (meets[..., :-1] | meets[..., 1:])[..., : value.shape[-1]]
    return _unbounded(node, Bounds(value, value, value), unsure)


def _scan(interpreter: Interpreter, node: Scan, args: Sequence[Bounds], value: Values) -> Bounds:
    """Another order of combination gives what this order would, from members that are a few roundings away."""
    spec, rounds = node.spec, node.spec.rounds
    if not rounds and all(arg.exact for arg in args):
        return Bounds(value, value, value)

    def perturbed(member: Node, x: Bounds) -> Bounds:
        if not rounds or member.dtype.kind != "f":
            return x
        info, length = np.finfo(member.dtype.numpy), value.shape[spec.axis]
        roundings = length if member.dtype is dt.float64 else min(length, _MOST_ROUNDINGS)
        return _loosened(
            member, x, roundings * (np.abs(widened(x.value)) * float(info.eps) + float(info.smallest_subnormal))
        )

    def step(scalar: Node, operands: list[Bounds]) -> Bounds:
        return _elementwise(interpreter, scalar, operands, interpreter.step(scalar, [x.value for x in operands]))

    def combine(*sides: Arrays) -> Arrays:
        left, right = ([Bounds(*side[at : at + 3]) for at in range(0, len(side), 3)] for side in sides)
        return [array for x in evaluated(spec.combine, bound(spec, left, right), step) for array in x]

    found = by_doubling(spec, [array for x in map(perturbed, node.args, args) for array in x], combine)
    own = Bounds(*found[3 * node.result : 3 * node.result + 3])
    # Where this order overflows and a wider one does not, the order decides.
    overflows = node.dtype.kind == "f" and np.isfinite(value) != np.isfinite(own.value)
    return _unbounded(node, own._replace(value=value), overflows)


def bounds(graph: Graph, inputs: Sequence[Values], symbols: Mapping[str, Any]) -> list[Bounds]:
    """The bounds of the graph's outputs, then of each written input's new value."""
    return _bounds(graph, [Bounds(x, x, x) for x in inputs], symbols)


def _bounds(graph: Graph, inputs: Sequence[Bounds], symbols: Mapping[str, Any]) -> list[Bounds]:
    interpreter, matmuls = Interpreter([x.value for x in inputs], symbols), contractions(graph)

    def step(node: Node, args: Sequence[Bounds]) -> Bounds:
        if isinstance(node, Attention):
            return _bounds(attention.written_out(node, symbols), args, symbols)[0]
        if isinstance(node, Input) and not inputs[node.position].exact:
            return inputs[node.position]
        value = interpreter.step(node, [arg.value for arg in args])
        if isinstance(node, Reduce):
            total = _reduce(interpreter, node, args[0], value)
            return _contraction(node, matmuls[node], args[0], total) if node in matmuls else total
        if isinstance(node, Scan):
            return _scan(interpreter, node, args, value)
        if isinstance(node, ScatterReduce | SegmentReduce):
            return _scattered(interpreter, node, args, value)
        if isinstance(node, Matmul | Conv):
            return _matmul(node, args, value)
        if isinstance(node, Map | Cast | Bitcast):
            return _elementwise(interpreter, node, args, value)
        if isinstance(node, Check) or all(arg.exact for arg in args):
            return Bounds(value, value, value)
        if isinstance(node, Sort):
            return _sorted(interpreter, node, args[0], value)
        if isinstance(node, Search):
            rows, queries = (arg.low != arg.high for arg in args)
            return _unbounded(node, Bounds(value, value, value), rows.any(-1, keepdims=True) | queries)
        # What is left only moves elements. Its first arguments are data, and any others say where to.
        data = 1 if isinstance(node, Gather) else 2 if isinstance(node, Scatter) else len(args)
        places = [arg.value for arg in args[data:]]
        low, high = (interpreter.step(node, [arg[side] for arg in args[:data]] + places) for side in (1, 2))
        unsure = functools.reduce(np.logical_or, (arg.low != arg.high for arg in args[data:]), np.False_)
        return _unbounded(node, Bounds(value, low, high), unsure if isinstance(node, Gather) else unsure.any())

    return walk(graph, step)
