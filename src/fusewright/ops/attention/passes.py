"""Attention's forward and backward passes.

The backward pass is traced as one kernel for dQ and one for dK and dV, which the planner may merge.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir.attention import (
    COTANGENT,
    DP,
    KEPT,
    KEY,
    MAX_HEAD_SIZE,
    MAX_SEQUENCE_LENGTH,
    QUERY,
    ROW_MAX,
    ROW_SUM,
    SCORE,
    VALUE,
    WEIGHT,
    B,
    Element,
    H,
    I,
    Result,
)
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import DTypeError, ShapeError
from fusewright.ir.graph import constant_value, toposort
from fusewright.ir.nodes import Constant, Node
from fusewright.ops import casts, number, quick, reductions, views
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array, as_array, described
from fusewright.ops.attention import cotangents, dense, scores, sequences
from fusewright.ops.attention.nodes import attention_results, row_givens, rows_shape, with_lenient_checks
from fusewright.ops.attention.options import Options
from fusewright.ops.attention.scalars import element, flattened, on_grid
from fusewright.ops.elementwise import fma, where
from fusewright.ops.gradients import pull_back

FLOATS = (dt.float16, dt.bfloat16, dt.float32)
#: With wider heads, the accumulators of dK and dV do not fit a thread's registers together.
_MOST_DKV_COLUMNS = 256
#: A function that scales and rounds a scalar, and the descale of its result.
Rounding: TypeAlias = tuple[Callable[[Array], Array], Array]


class Units(NamedTuple):
    """The descales of quantised operands, as scalars, and how the weights and dS are rounded."""

    q: Any = 1
    k: Any = 1
    v: Any = 1
    cotangent: Any = 1
    weight: Rounding | None = None
    ds: Rounding | None = None


class Forward(NamedTuple):
    """A weight is exp(gain * (logit - row_max) - log_sum). Unlike `lse`, the two are exact for any size of logit."""

    out: Array
    lse: Array
    row_max: Array
    log_sum: Array
    max_weight: Array  # of each row


class Backward(NamedTuple):
    of_operands: list[Array]
    of_others: list[Any]  # of `AttentionCall.others`, or the error to raise if one is needed
    max_ds: Array  # the greatest magnitude of dS, for each key


def _times(x: Any, *factors: Any) -> Any:
    return functools.reduce(lambda a, b: a if type(b) is int and b == 1 else a * b, factors, x)


def _float(x: Any) -> Node:
    return casts.convert(x, dt.float32).node


def _is_zero(node: Node) -> bool:
    return isinstance(node, Constant) and constant_value(node) == 0


class AttentionCall:
    """The maths of one call. With `any_size`, heads too wide for a kernel have their scores materialised."""

    def __init__(
        self, operands: Sequence[Any], options: Options, units: Units | None = None, any_size: bool = False
    ) -> None:
        q, k, v = self.given = list(map(as_array, operands))
        if q.dtype not in FLOATS or not q.dtype is k.dtype is v.dtype:
            raise DTypeError(
                f"attention takes q, k and v that are all float16, bfloat16 or float32; got {q.dtype}, {k.dtype} and "
                f"{v.dtype}. Convert with fw.astype first. For float8 there is fw.attention_fp8."
            )
        group, (k, v) = sequences.shared_heads(q, k, v, MAX_SEQUENCE_LENGTH if any_size else MAX_HEAD_SIZE)
        self.operands, spec = [q, k, v], sequences.geometry(q, k, v, group, options)
        self.spec = scores.with_mask(spec, options)
        self.units = units or Units()
        scale = 1 / math.sqrt(q.shape[3]) if options.scale is None else options.scale
        score = _times(Array(SCORE), _times(1, self.units.q, self.units.k))
        scaled = self.scaled = score * scores.per_head("scale", scale, spec)
        self.logit = scores.logit_of(scaled, spec, options)
        # A constant scale stays outside the gradients' sums. If nothing else changes the score, it is folded into exp.
        is_fixed = number.is_number(scale) and units is None
        is_plain = is_fixed and self.logit.node is scaled.node and 1e-20 < scale < 1e20
        self.score: Array = scaled if is_fixed and not is_plain else score
        self.scale: Any = scale if is_fixed else 1
        self.gain: Any = scale if is_plain else 1
        self.logit = score if is_plain else self.logit
        self.sink = None if options.sinks is None else scores.per_head("sinks", options.sinks, spec)
        self.dropout_mask, self.dropout_scale = scores.dropout(spec, options)
        #: The elements of arrays that the logit reads, and that have gradients.
        self.reads = [x for x in toposort([self.logit.node]) if isinstance(x, Element) and x.dtype.kind == "f"]
        self._sinks = [x for x in toposort([self.sink.node] if self.sink is not None else []) if isinstance(x, Element)]

    @property
    def others(self) -> list[Array]:
        """The arrays besides q, k and v that have gradients. One may be there several times."""
        return [Array(x.source) for x in (*self.reads, *self._sinks)]

    def _results(self, operands: Sequence[Array], results: Sequence[Result], **details: Any) -> list[Array]:
        spec = with_lenient_checks(self.spec._replace(results=tuple(results), **details))
        if 0 in spec.grid or all(x.shape[3] <= MAX_HEAD_SIZE for x in operands):
            return attention_results(spec, operands)
        return [dense.written_out(spec, at, operands, casts.convert) for at in range(len(results))]

    def _dropped(self, x: Array) -> Array:
        """Applies the dropout mask. A mask of floats multiplies."""
        if self.dropout_mask is None:
            return x
        return where(self.dropout_mask, x, 0) if self.dropout_mask.dtype is dt.bool_ else x * self.dropout_mask

    def _of_row(self, x: Array) -> Array:
        """The current query's element of an array that has one for each query."""
        start = self.spec.starts[0]
        return element(x, Array(B), Array(H), Array(I) + Array(start) if start else Array(I))

    def _weight(self, row_max: Array | None, log_sum: Array) -> Array:
        log_sum, gain = self._of_row(log_sum), self.gain * quick.LOG2_E
        log_sum = where(log_sum == -math.inf, math.inf, log_sum)  # of a row with no keys
        if row_max is None and self.logit.node is not SCORE:  # a bias may be too large to scale
            return quick.weight((self.logit - log_sum) * gain)
        gap = self.logit if row_max is None else self.logit - self._of_row(row_max)
        return quick.weight(fma(gap, gain, log_sum * -quick.LOG2_E))

    def _value_weight(self, weight: Array) -> tuple[Array, Any]:
        """The factor of a row of v, after dropout and rounding, and the factor of the sum of those rows."""
        if self.units.weight is None:
            return self._dropped(weight), self.dropout_scale
        rounded, unit = self.units.weight
        return rounded(_times(self._dropped(weight), self.dropout_scale)), unit

    def forward(self, dtype: DType, if_empty: float = 0.0) -> Forward:
        """A query with no keys gives `if_empty * 0`, so a NaN there makes its output NaN."""
        row_sum, is_empty = Array(ROW_SUM), Array(ROW_SUM) == 0
        row_max = where(is_empty, 0, Array(ROW_MAX))
        log_sum, max_logit = el.log(row_sum), _times(row_max, self.gain)
        if self.sink is not None:
            log_sum, row_sum = el.logaddexp(log_sum, self.sink - max_logit), row_sum + el.exp(self.sink - max_logit)
        inverse_sum = where(is_empty, if_empty, 1 / row_sum)
        rows = [where(Array(KEPT), max_logit + log_sum, -math.inf), row_max, log_sum, inverse_sum]
        results = [Result("row", dt.float32, finish=x.node) for x in rows]
        softmax = {"logit": self.logit.node, "gain": _float(self.gain)}

        def weighted(weight: Array, factor: Any) -> Result:
            value, dropout_scale = self._value_weight(weight)
            return Result("weighted", dtype, value.node, _float(_times(factor, dropout_scale, self.units.v)), VALUE)

        if self.units.weight is None:
            return Forward(*self._results(self.operands, [weighted(Array(WEIGHT), inverse_sum), *results], **softmax))
        statistics = self._results(self.operands, results, **softmax)  # a weight is rounded once its row sum is known
        return Forward(*self._results(self.operands, [weighted(self._weight(*statistics[1:3]), 1.0)]), *statistics)

    def require_results(self, **arrays: Array) -> None:
        """Checks the shapes and dtypes of a forward pass's results, or of their cotangents."""
        for name, x in arrays.items():
            shape = (*rows_shape(self.spec), *(() if name == "lse" else self.operands[VALUE].extents[3:]))
            if not views.same_extents(x.extents, shape):
                raise ShapeError(f"attention's {name} must have shape {described(shape)}, got {described(x.extents)}.")
            if x.dtype.kind != "f":
                raise DTypeError(f"attention's {name} must be floats, got {x.dtype}. Convert with fw.astype first.")

    def _dk_dv(self, operands: Sequence[Array], of_k: Result, of_v: Result, others: Sequence[Result]) -> list[Array]:
        def kernel(*results: Result) -> list[Array]:
            return self._results(operands, results, side=1, joined=True)

        if sum(-(-operands[which].shape[3] // 64) * 64 for which in (KEY, VALUE)) <= _MOST_DKV_COLUMNS:
            return kernel(of_k, of_v, *others)
        first, *rest = kernel(of_k, *others)
        return [first, *kernel(of_v), *rest]

    def _sink_gradients(self, row_max: Array | None, log_sum: Array, mean: Array) -> list[Array]:
        if self.sink is None:
            return []
        rows = row_givens(self.spec)
        gap = on_grid(self.sink.node, rows) - (0 if row_max is None else _times(row_max, self.gain)) - log_sum
        terms = where(rows[KEPT] & (log_sum != -math.inf), -el.exp(gap) * mean, 0)
        return [cotangents.scattered(read, terms, rows) for read in self._sinks]

    def score_gradients(self, of_logit: Array) -> tuple[Array, dict[Element, Array]]:
        """The cotangents of the score and of each read. A narrow read's stays in float32 where it was widened."""
        forms = {read: {read: None, casts.widen(Array(read)).node: None} for read in self.reads}
        sources = [self.score.node, *(form for own in forms.values() for form in own)]
        found = dict(zip(sources, pull_back([self.logit.node], [of_logit], sources), strict=True))

        def total(nodes: Iterable[Node]) -> Array:
            terms = [casts.widen(Array(flattened(found[node].node))) for node in nodes]
            return functools.reduce(operator.add, [x for x in terms if not _is_zero(x.node)] or terms[:1])

        return total([self.score.node]), {read: total(own) for read, own in forms.items()}

    def _centred(self, units: Units, mean: Array) -> Array:
        """dP after dropout, minus D. Selecting last lets one fma scale and subtract."""
        scale = _times(1, self.dropout_scale, units.cotangent, units.v)
        if self.dropout_mask is None or self.dropout_mask.dtype is not dt.bool_:
            return self._dropped(_times(Array(DP), scale)) - mean
        return where(self.dropout_mask, fma(Array(DP), scale, -mean), -mean)

    def backward(
        self,
        out: Array,
        row_max: Array | None,
        log_sum: Array,
        g: Array,
        of_lse: Array | None,
        dtype: DType,
        g_in_place: Array | None = None,
    ) -> Backward:
        """With no `row_max`, `log_sum` is the whole log-sum-exp. `g_in_place` is dO where it has a start of its own."""
        units, spec, g = self.units, self.spec, casts.convert(g, self.operands[0].dtype)
        operands = [*self.operands, g if g_in_place is None else g_in_place]
        # FlashAttention's D: each row's weighted mean of dP.
        rough = reductions.sum(casts.convert(out, dt.float32) * casts.widen(g), 3)
        rough = rough * on_grid(units.cotangent.node, {}) if isinstance(units.cotangent, Array) else rough
        mean, log_sum = rough if of_lse is None else rough - of_lse, casts.convert(log_sum, dt.float32)
        weight = self._weight(row_max, log_sum)
        dp = self._dropped(_times(Array(DP), _times(1, self.dropout_scale, units.cotangent, units.v)))
        of_score, of_elements = self.score_gradients(weight * self._centred(units, self._of_row(mean)))
        max_ds = Result("max", dt.float32, where(Array(KEPT), abs(of_score), 0).node)
        of_score, scale = (units.ds[0](of_score), units.ds[1]) if units.ds else (of_score, self.scale)
        value, dropout_scale = self._value_weight(weight)
        is_summed = spec.pages or any(x.node is not own.node for x, own in zip(self.given, self.operands, strict=True))
        shared = dt.float32 if is_summed else dtype
        of_q = Result("weighted", dtype, of_score.node, _float(_times(scale, units.k)), KEY)
        of_k = Result("weighted", shared, of_score.node, _float(_times(scale, units.q)), QUERY)
        of_v = Result("weighted", shared, value.node, _float(_times(dropout_scale, units.cotangent)), COTANGENT)
        _, sensitivities = self.score_gradients(weight)
        if buckets := list(filter(cotangents.is_bucket, of_elements)):
            (exact,) = self._results(operands, [Result("sum", dt.float32, where(Array(KEPT), weight * dp, 0).node)])
            _, corrected = self.score_gradients(weight * (dp - self._of_row(exact + (mean - rough))))
            of_elements |= {read: corrected[read] for read in buckets}
        reads = cotangents.ReadGradients(spec, of_elements, sensitivities, rough, weight * dp)
        of_queries = self._results(operands, [of_q, *reads.results("queries")])
        of_keys = self._dk_dv(operands, of_k, of_v, [max_ds, *reads.results("keys")])
        of_heads = self._results(operands, reads.results("heads"), side=1)
        of_operands = (cotangents.of_operand(spec, at, of_keys[at - KEY], self.given[at]) for at in (KEY, VALUE))
        gradients = [of_queries[0], *(casts.convert(x, dtype) for x in of_operands)]
        of_reads = reads.gradients(queries=of_queries[1:], keys=of_keys[3:], heads=of_heads)
        return Backward(gradients, of_reads + self._sink_gradients(row_max, log_sum, mean), of_keys[2])
