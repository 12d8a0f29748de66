"""The back end's own attention ops, which replace PyTorch's. custom_ops.py documents their arguments."""

import operator
from collections.abc import Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.attention import PLACES, AttentionSpec
from fusewright.ops import casts
from fusewright.ops.array import Array, with_identity
from fusewright.ops.attention.options import Options
from fusewright.ops.attention.passes import AttentionCall
from fusewright.ops.attention.scores import BlockFlags, flags_table, picked
from fusewright.ops.elementwise import tanh, where
from fusewright.ops.gradients import pull_back
from fusewright.torch.lowering.registry import Op, lowers

_ARITHMETIC = {"+": operator.add, "*": operator.mul, "/": operator.truediv}


def _call(
    q: Array, k: Array, v: Array, operands: Sequence[Array], steps: str, causal: bool, scale: Any, seed: Any, p: float
) -> AttentionCall:
    grid, flags = (*q.extents[:3], k.extents[2]), None
    if steps.endswith("b"):
        operands, steps, flags = operands[:-1], steps[:-1], BlockFlags(operands[-1])

    def score_mod(score: Array, *at: Array) -> Array:
        values = (picked("mask", x, grid, at) for x in operands)
        for step in steps.rstrip("sm"):
            if step == "t":
                score = tanh(score)
            elif step == "?":
                score = where(next(values), score, casts.convert(next(values), dt.float32))
            else:
                score = _ARITHMETIC[step](score, casts.convert(next(values), dt.float32))
        return score

    def mask_mod(*at: Array) -> Array:
        return picked("mask", operands[-1], grid, at)

    is_masked = steps.endswith("m")
    sinks = operands[-2 if is_masked else -1] if "s" in steps else None
    options = Options(causal, scale, score_mod, mask_mod if is_masked else None, sinks=sinks, dropout=p, seed=seed)
    return AttentionCall((q, k, v), options._replace(block_mask=flags))


@lowers("fusewright::block_flags")
def block_flags(_: Op | None, mask: Array) -> Array:
    spec = AttentionSpec(mask.extents, 1, (None, None), (None, None), (), (None, None))
    return flags_table(spec, picked("mask", mask, spec.grid, list(map(Array, PLACES))))


@lowers("fusewright::attention")
def attention(_: Op | None, if_empty: float, q: Array, *rest: Any) -> list[Array]:
    found = _call(q, *rest).forward(q.dtype, if_empty)
    return [found.out, found.row_max, found.log_sum]


@lowers("fusewright::attention_backward")
def attention_backward(
    _: Op | None, g: Array, saved: Sequence[Array], wanted: Sequence[int], q: Array, k: Array, v: Array, *rest: Any
) -> list[Array]:
    operands = [with_identity(x) if at in wanted else x for at, x in enumerate(rest[0])]
    call, (out, row_max, log_sum) = _call(q, k, v, operands, *rest[1:]), saved
    found = call.backward(out, row_max, log_sum, g, None, q.dtype)
    others = pull_back([x.node for x in call.others], found.of_others, [operands[at].node for at in wanted])
    return [*found.of_operands, *others]
