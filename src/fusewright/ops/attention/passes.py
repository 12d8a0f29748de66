"""The forward pass and the backward pass, as sweeps."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir.attention import (
    COTANGENT,
    DP,
    KEPT,
    KEY,
    LONGEST,
    QUERY,
    ROW_MAX,
    ROW_SUM,
    SCORE,
    VALUE,
    WEIGHT,
    WIDEST,
    B,
    Element,
    H,
    I,
    Result,
)
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import DTypeError, ShapeError
from fusewright.ir.graph import toposort
from fusewright.ir.nodes import Node
from fusewright.ops import casts, number, quick, reductions, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array, as_array, described
from fusewright.ops.attention import cotangents, dense, scores, sequences
from fusewright.ops.attention.nodes import row_givens, rows_shape, swept, with_lenient_checks
from fusewright.ops.attention.options import Options
from fusewright.ops.attention.scalars import element, flattened, on_grid
from fusewright.ops.elementwise import fma, where
from fusewright.ops.gradients import pull_back

FLOATS = (dt.float16, dt.bfloat16, dt.float32)
#: With wider heads, the sums for k and for v do not fit a thread's registers together.
_WIDEST_TOGETHER = 256
#: What rounds a scalar, and the unit that it is then in.
Rounding: TypeAlias = tuple[Callable[[Array], Array], Array]


class Units(NamedTuple):
    """What quantised factors are multiplied by, as scalars, and how a weight and a score's gradient are rounded."""

    q: Any = 1
    k: Any = 1
    v: Any = 1
    cotangent: Any = 1
    weight: Rounding | None = None
    slope: Rounding | None = None


class Forward(NamedTuple):
    """A weight is exp(gain * (logit - peak) - log_total). In two parts, that is exact however large the logits are."""

    out: Array
    lse: Array
    peak: Array
    log_total: Array
    greatest: Array  # of each row's weights


class Backward(NamedTuple):
    of_factors: list[Array]
    of_others: list[Any]  # of `Attention.others`, or the error to raise if one is needed
    greatest: Array  # for each query, of the sizes of its scores' gradients


def _times(x: Any, *factors: Any) -> Any:
    return functools.reduce(lambda a, b: a if type(b) is int and b == 1 else a * b, factors, x)


def _float(x: Any) -> Node:
    return casts.convert(x, dt.float32).node


class Attention:
    """One call's maths, for either pass. With `any_size`, heads too wide for a sweep have their scores written out."""

    def __init__(
        self, factors: Sequence[Any], options: Options, units: Units | None = None, any_size: bool = False
    ) -> None:
        q, k, v = self.given = list(map(as_array, factors))
        if q.dtype not in FLOATS or not q.dtype is k.dtype is v.dtype:
            raise DTypeError(
                f"attention takes q, k and v that are all float16, bfloat16 or float32; got {q.dtype}, {k.dtype} and "
                f"{v.dtype}. Convert with fw.astype first. For float8 there is fw.attention_fp8."
            )
        group, (k, v) = sequences.shared_heads(q, k, v, LONGEST if any_size else WIDEST)
        self.factors, sweep = [q, k, v], sequences.geometry(q, k, v, group, options)
        self.sweep = scores.with_mask(sweep, options)
        self.units = units or Units()
        scale = 1 / math.sqrt(q.shape[3]) if options.scale is None else options.scale
        product = _times(Array(SCORE), _times(1, self.units.q, self.units.k))
        scaled = product * scores.per_head("scale", scale, sweep)
        self.logit = scores.logit_of(scaled, sweep, options)
        # A fixed scale stays outside the gradients' sums. If a score meets nothing else, it joins exp's own factor.
        is_fixed = number.is_number(scale) and units is None
        is_plain = is_fixed and self.logit.node is scaled.node and 1e-20 < scale < 1e20
        self.score: Array = scaled if is_fixed and not is_plain else product
        self.scale: Any = scale if is_fixed else 1
        self.gain: Any = scale if is_plain else 1
        self.logit = product if is_plain else self.logit
        self.sink = None if options.sinks is None else scores.per_head("sinks", options.sinks, sweep)
        self.survives, self.boost = scores.survivors(sweep, options)
        self._elements = [x for x in toposort([self.logit.node]) if isinstance(x, Element) and x.dtype.kind == "f"]
        self._sinks = [x for x in toposort([self.sink.node] if self.sink is not None else []) if isinstance(x, Element)]

    @property
    def others(self) -> list[Array]:
        """The arrays besides the factors that have gradients. One may be there several times."""
        return [Array(x.source) for x in (*self._elements, *self._sinks)]

    def _swept(self, factors: Sequence[Array], results: Sequence[Result], **details: Any) -> list[Array]:
        sweep = with_lenient_checks(self.sweep._replace(results=tuple(results), **details))
        if 0 in sweep.grid or all(x.shape[3] <= WIDEST for x in factors):
            return swept(sweep, factors)
        return [dense.written_out(sweep, at, factors, casts.convert) for at in range(len(results))]

    def _dropped(self, x: Array) -> Array:
        """A mask of floats multiplies."""
        if self.survives is None:
            return x
        return where(self.survives, x, 0) if self.survives.dtype is dt.bool_ else el.multiply(x, self.survives)

    def _of_row(self, x: Array) -> Array:
        """A query's element of an array with one for each."""
        start = self.sweep.starts[0]
        return element(x, Array(B), Array(H), Array(I) + Array(start) if start else Array(I))

    def _weight(self, peak: Array | None, log_total: Array) -> Array:
        log_total, gain = self._of_row(log_total), self.gain * quick.LOG2_E
        log_total = where(log_total == -math.inf, math.inf, log_total)  # of a row with no keys
        if peak is None and self.logit.node is not SCORE:  # a bias may be too large to scale
            return quick.weight((self.logit - log_total) * gain)
        return quick.weight(
            fma(self.logit if peak is None else self.logit - self._of_row(peak), gain, log_total * -quick.LOG2_E)
        )

    def _weighed(self, weight: Array) -> tuple[Array, Any]:
        """What a row of values is multiplied by, and what their sum is."""
        if self.units.weight is None:
            return self._dropped(weight), self.boost
        rounded, unit = self.units.weight
        return rounded(_times(self._dropped(weight), self.boost)), unit

    def forward(self, dtype: DType, if_empty: float = 0.0) -> Forward:
        """A row with no keys gives `if_empty` times 0."""
        total, is_empty = Array(ROW_SUM), Array(ROW_SUM) == 0
        peak = where(is_empty, 0, Array(ROW_MAX))
        log_total, height = el.log(total), _times(peak, self.gain)
        if self.sink is not None:
            log_total, total = el.logaddexp(log_total, self.sink - height), total + el.exp(self.sink - height)
        share = where(is_empty, if_empty, 1 / total)
        rows = [where(Array(KEPT), height + log_total, -math.inf), peak, log_total, share]
        results = [Result("row", dt.float32, finish=x.node) for x in rows]
        softmax = {"logit": self.logit.node, "gain": _float(self.gain)}

        def weighted(weight: Array, factor: Any) -> Result:
            value, boost = self._weighed(weight)
            return Result("weighted", dtype, value.node, _float(_times(factor, boost, self.units.v)), VALUE)

        if self.units.weight is None:
            return Forward(*self._swept(self.factors, [weighted(Array(WEIGHT), share), *results], **softmax))
        totals = self._swept(self.factors, results, **softmax)  # a weight is rounded once its row's total is known
        return Forward(*self._swept(self.factors, [weighted(self._weight(*totals[1:3]), 1.0)]), *totals)

    def require_results(self, **arrays: Array) -> None:
        """Those of a forward pass, or their cotangents."""
        for name, x in arrays.items():
            shape = (*rows_shape(self.sweep), *self.factors[VALUE].extents[3:] * (name != "lse"))
            if not views.same_extents(x.extents, shape):
                raise ShapeError(f"attention's {name} must have shape {described(shape)}, got {described(x.extents)}.")
            if x.dtype.kind != "f":
                raise DTypeError(f"attention's {name} must be floats, got {x.dtype}. Convert with fw.astype first.")

    def _of_keys(self, factors: Sequence[Array], of_k: Result, of_v: Result, others: Sequence[Result]) -> list[Array]:
        def sweep(*results: Result) -> list[Array]:
            return self._swept(factors, results, side=1, joined=True)

        if sum(-(-factors[which].shape[3] // 64) * 64 for which in (KEY, VALUE)) <= _WIDEST_TOGETHER:
            return sweep(of_k, of_v, *others)
        first, *rest = sweep(of_k, *others)
        return [first, *sweep(of_v), *rest]

    def _of_sinks(self, peak: Array | None, log_total: Array, mean: Array) -> list[Array]:
        if self.sink is None:
            return []
        rows = row_givens(self.sweep)
        gap = on_grid(self.sink.node, rows) - (0 if peak is None else _times(peak, self.gain)) - log_total
        terms = where(rows[KEPT] & (log_total != -math.inf), -el.exp(gap) * mean, 0)
        return [cotangents.scattered(read, terms, rows) for read in self._sinks]

    def _pulled(self, of_logit: Array) -> list[Array]:
        """The cotangents of the score and of each element."""
        sources = [self.score.node, *(casts.widen(Array(read)).node for read in self._elements)]
        return [Array(flattened(x.node)) for x in pull_back([self.logit.node], [of_logit], sources)]

    def backward(
        self, out: Array, peak: Array | None, log_total: Array, g: Array, of_lse: Array | None, dtype: DType
    ) -> Backward:
        """With no peak, `log_total` is the whole log-sum-exp."""
        units, sweep, factors = self.units, self.sweep, [*self.factors, casts.convert(g, self.factors[0].dtype)]
        # Each row's mean slope.
        rough = reductions.sum(casts.convert(out, dt.float32) * casts.widen(factors[COTANGENT]), 3)
        rough = rough * on_grid(units.cotangent.node, {}) if isinstance(units.cotangent, Array) else rough
        mean, log_total = rough if of_lse is None else rough - of_lse, casts.convert(log_total, dt.float32)
        weight = self._weight(peak, log_total)
        slope = self._dropped(_times(Array(DP), _times(1, self.boost, units.cotangent, units.v)))
        of_score, *of_elements = self._pulled(weight * (slope - self._of_row(mean)))
        greatest = Result("max", dt.float32, where(Array(KEPT), abs(of_score), 0).node)
        of_score, scale = (units.slope[0](of_score), units.slope[1]) if units.slope else (of_score, self.scale)
        value, boost = self._weighed(weight)
        is_summed = sweep.pages or any(x.node is not own.node for x, own in zip(self.given, self.factors, strict=True))
        shared = dt.float32 if is_summed else dtype
        of_q = Result("weighted", dtype, of_score.node, _float(_times(scale, units.k)), KEY)
        of_k = Result("weighted", shared, of_score.node, _float(_times(scale, units.q)), QUERY)
        of_v = Result("weighted", shared, value.node, _float(_times(boost, units.cotangent)), COTANGENT)
        repair = cotangents.Repair(rough, weight * slope, self._pulled(weight)[1:])
        gathering = cotangents.Gathering(sweep, self._elements, of_elements, repair)
        of_queries = self._swept(factors, [of_q, greatest, *gathering.results("queries")])
        of_keys = self._of_keys(factors, of_k, of_v, gathering.results("keys"))
        of_heads = self._swept(factors, gathering.results("heads"), side=1)
        of_factors = (cotangents.of_factor(sweep, at, of_keys[at - KEY], self.given[at]) for at in (KEY, VALUE))
        return Backward(
            [of_queries[0], *(casts.convert(x, dtype) for x in of_factors)],
            gathering.gradients(queries=of_queries[2:], keys=of_keys[2:], heads=of_heads)
            + self._of_sinks(peak, log_total, mean),
            of_queries[1],
        )
