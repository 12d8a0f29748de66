"""The reductions of online softmax and one-pass variance, which carry several numbers. passes/online.py uses them."""

from typing import Any

import numpy as np

from fusewright.ir.nodes import Primitive
from fusewright.ops.pointwise import declare


def _triple(like: Any, *fields: Any) -> Any:
    result = np.zeros(np.broadcast_shapes(*map(np.shape, fields)), like.dtype)
    for position, field in enumerate(fields):
        result[f"f{position}"] = field
    return result


def _moments(a: Any, b: Any) -> Any:
    """Joins two of (count, sum, sum of squared deviations)."""
    count, one, other = a["f0"] + b["f0"], a["f1"] / a["f0"], b["f1"] / b["f0"]
    between = np.where((a["f0"] * b["f0"] > 0) & (one != other), (one - other) ** 2 * a["f0"] * b["f0"] / count, 0)
    return _triple(b, count, a["f1"] + b["f1"], a["f2"] + b["f2"] + between)


def _moments_sum(batch: Any, x: Any) -> Any:
    return _triple(x, batch["f0"] + 1, batch["f1"] + x["f1"])


def _moments_squares(batch: Any, x: Any) -> Any:
    return _triple(x, batch["f0"], batch["f1"], batch["f2"] + (x["f1"] - batch["f1"] / batch["f0"]) ** 2)


def _exp_sum(a: Any, b: Any) -> Any:
    """Joins two of (greatest element, sum of exp(element - greatest))."""
    row_max = np.maximum(a["f0"], b["f0"])
    row_sum = sum(x["f1"] * np.where(x["f0"] == row_max, 1, np.exp(x["f0"] - row_max)) for x in (a, b))
    return _triple(b, row_max, row_sum)


def _exp_sum_peak(batch: Any, x: Any) -> Any:
    return _triple(x, np.maximum(batch["f0"], x["f0"]))


def _exp_sum_weights(batch: Any, x: Any) -> Any:
    return _triple(x, batch["f0"], batch["f1"] + np.exp(x["f0"] - np.where(np.isfinite(batch["f0"]), batch["f0"], 0)))


def _declared(join: Any, *passes: Any) -> Primitive:
    def primitive(reference: Any, **details: Any) -> Primitive:
        return declare(reference, {"t": f"fw{reference.__name__}({{0}}, {{1}})"}, **details)

    return primitive(join, cost=16, passes=tuple(map(primitive, passes)))


MOMENTS = _declared(_moments, _moments_sum, _moments_squares)
EXP_SUM = _declared(_exp_sum, _exp_sum_peak, _exp_sum_weights)
