"""Faster, approximate primitives for use inside a composite op, whose error is stated in units of its result's dtype.

A variant keeps its original's name, and so its derivative. Variants are not in `PRIMITIVES`.
"""

import math
from collections.abc import Collection, Container, Sequence
from typing import Any

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir.graph import replaced, toposort
from fusewright.ir.nodes import Cast, Map, Node, Primitive
from fusewright.ops import elementwise as el
from fusewright.ops.array import Array
from fusewright.ops.pointwise import FLOATING, PRIMITIVES, apply, composite, declare, variant

LOG2_E = math.log2(math.e)
#: log(2 * normal_cdf(-x)) / x from the constant term up, fitted for the least absolute error of x * normal_cdf(x).
_LOG_TAIL = (
    -0.7978858947753906, -0.3182919919490814, -0.0364135317504406, 0.004939974285662174, -0.0001328850194113329,
    -0.00011179776629433036, 2.338472768315114e-05, -1.6184181959033594e-06,
)  # fmt: skip

_EXP2 = declare(
    np.exp2,
    "@exp2({0})",
    cpu={"float32": "fw_exp({0} * 0.6931472f)"},
    ulps=128,
    flushes=True,
    cost=12,
    derivative=lambda g, y, x: [g * y * math.log(2)],
)
_EXP = variant(PRIMITIVES["exp"], ulps=128)
_BESIDE_ONE = variant(_EXP, flushes=True)
_DECAY = variant(_EXP, cpu={"float32": "fw_decay({0})"})
#: A CPU takes a hundred times as long over a subnormal number, and a tail that small does not change the result.
_TAIL = variant(_EXP, flushes=True, cpu={"float32": "fw_decay({0} < -83 ? -200 : {0})"})
_WEIGHT = variant(_EXP2, gpu={"float32": "fw_rough_exp2({0})"}, cpu={"float32": "fw_exp2_weight({0})"})
_RECIPROCAL = declare(np.reciprocal, "1 / {0}", ulps=2, flushes=True, cost=8, derivative=lambda g, y, x: [-g * y * y])
#: Each GPU back end defines these helpers with its approximate instructions.
_ROUGH_HELPERS = {
    _EXP: "fw_rough_exp",
    _DECAY: "fw_rough_exp",
    _TAIL: "fw_rough_exp",
    _BESIDE_ONE: "fw_weight",
    _EXP2: "fw_rough_exp2",
    _RECIPROCAL: "fw_inverse",
}
#: The approximate ("rough") forms, which the planner uses where no float32 result would show the difference.
ROUGH = {exact: variant(exact, gpu={"float32": f"{helper}({{0}})"}) for exact, helper in _ROUGH_HELPERS.items()}
#: Copies of the exact forms. They are not keys of `ROUGH`, so the planner leaves them alone.
_EXACT = {exact: variant(exact) for exact in ROUGH}
#: The variants, by their names in saved plans.
VARIANTS = {"quick exp": _EXP, "exp beside one": _BESIDE_ONE, "decay": _DECAY, "tail": _TAIL, "exp2 weight": _WEIGHT}
VARIANTS |= {
    f"{kind} {name}": forms[x]
    for kind, forms in (("rough", ROUGH), ("exact", _EXACT))
    for name, x in (PRIMITIVES | VARIANTS).items()
    if x in forms
}


def unrounded(results: Sequence[Node]) -> set[Node]:
    """The nodes that reach a result without being rounded to a narrow float. The others may be rough."""
    shown = set(results)
    for node in reversed(toposort(results)):
        if node in shown and not (isinstance(node, Cast) and dt.is_narrow(node.dtype)):
            shown.update(node.args)
    return shown


def with_rough_forms(results: Sequence[Node], leaves: Container[Node] = ()) -> list[Map]:
    """The nodes whose primitives have an approximate ("rough") form as well as their exact one."""
    return [node for node in toposort(results, leaves) if isinstance(node, Map) and node.primitive in ROUGH]


def forms_for(results: Sequence[Node]) -> dict[Node, Primitive]:
    """The form, rough or exact, that the planner would give each such node. It never changes one of these forms."""
    shown = unrounded(results)
    return {node: (_EXACT if node in shown else ROUGH)[node.primitive] for node in with_rough_forms(results)}


def pinned(result: Array, operands: Collection[Node]) -> Array:
    """An op's result with the same bits in every plan: rough if its own dtype is narrow, and otherwise exact.

    The planner's own choice depends on who uses the result.
    """
    forms = ROUGH if dt.is_narrow(result.dtype) else _EXACT
    maps = with_rough_forms([result.node], operands)
    new = replaced([result.node], {node: node for node in operands}, {node: forms[node.primitive] for node in maps})
    return result if new[result.node] is result.node else Array(new[result.node])


def exp(x: Array) -> Array:
    return apply(_EXP, [x], x.dtype)


def logistic(x: Array) -> Array:
    return reciprocal(1 + apply(_BESIDE_ONE, [-x], x.dtype))


@composite(FLOATING, lambda g, y, x: [g * (1 - y) * y * (-1 / LOG2_E)])
def falling_logistic(x: Array, /) -> Array:
    """1 / (1 + 2**x). A caller can fold the change of base into constants of its own."""
    return reciprocal(1 + apply(_EXP2, [x], x.dtype))


def decay(x: Array, rough: bool = False) -> Array:
    """exp of numbers that are not positive."""
    return apply(ROUGH[_DECAY] if rough else _DECAY, [x], x.dtype)


def weight(x: Array) -> Array:
    """2**x in float32, for a softmax weight, which may flush to 0."""
    return apply(_WEIGHT, [x], x.dtype)


def reciprocal(x: Array) -> Array:
    """1 / x, for numbers that are at least 1."""
    return apply(_RECIPROCAL, [x], x.dtype)


def normal_density(x: Array) -> Array:
    return el.multiply(decay(x * x * -0.5), 1 / math.sqrt(2 * math.pi))


@composite(FLOATING, lambda g, y, x: [g * normal_density(x)])
def normal_cdf(x: Array, /) -> Array:
    """In float32, one polynomial and one exp serve the whole range."""
    if x.dtype is not dt.float32:
        return el.multiply(1 + el.erf(x * math.sqrt(0.5)), 0.5)
    size = abs(x)
    series: Any = _LOG_TAIL[-1]
    for coefficient in reversed(_LOG_TAIL[:-1]):
        series = el.fma(series, size, coefficient)
    tail = apply(_TAIL, [series * size], x.dtype) * 0.5
    return el.where(x > 0, 1 - tail, tail)
