"""The ops that replace PyTorch's `flex_attention`. custom_ops.py documents their arguments."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.attention import Element
from fusewright.ir.nodes import Cast, Node
from fusewright.ops import casts
from fusewright.ops.array import Array, with_identity
from fusewright.ops.attention.options import Options
from fusewright.ops.attention.passes import AttentionCall
from fusewright.ops.attention.scalars import traced
from fusewright.ops.attention.scores import BlockTable
from fusewright.ops.creation import asarray
from fusewright.ops.elementwise import where
from fusewright.ops.gradients import pull_back
from fusewright.torch.lowering.registry import Op, lowers
from fusewright.torch.score_functions import ScoreFunctions


def _element_under(node: Node) -> Element:
    """The element that a read is, without the checks of its indices."""
    while not isinstance(node, Element):
        node = node.args[-1]
    return node


def _unrounded(x: Array) -> Array:
    """A 16-bit element's cotangent is summed in float32."""
    return casts.convert(Array(x.node.args[0]) if isinstance(x.node, Cast) and dt.is_narrow(x.dtype) else x, dt.float32)


class _FlexCall(AttentionCall):
    """Its score function has PyTorch's derivative, which may differ from ours at ties, and may be the user's own."""

    def __init__(
        self,
        op: Op | None,
        functions: str,
        q: Array,
        k: Array,
        v: Array,
        tensors: Sequence[Array],
        numbers: Sequence[Any],
        codes: Array | None,
        block_size: Sequence[int],
        scale: float,
    ) -> None:
        self._functions, self._captured = ScoreFunctions.decoded(functions), (*tensors, *numbers)
        self._on_gpu, zero = bool(op and op.on_gpu), asarray(0.0, dtype=dt.float32)
        options = Options(
            scale=scale,
            score_mod=lambda score, *at: casts.convert(
                self._value(self._functions.new_score, score, zero, *at), zero.dtype
            ),
            mask_mod=functools.partial(self._value, self._functions.mask, zero, zero),
            block_mask=None if codes is None else BlockTable(codes, list(map(int, block_size))),
        )
        super().__init__((q, k, v), options)
        self.reads = list(self.score_gradients(zero)[1])

    def _value(self, position: int, *given: Array) -> Array:
        return self._functions.value(position, (*given, *self._captured), self._on_gpu)

    def score_gradients(self, of_logit: Array) -> tuple[Array, dict[Element, Array]]:
        def value(position: int) -> Array:
            return traced("score_mod", functools.partial(self._value, position), self.spec.grid, self.scaled, of_logit)

        of_reads: dict[Element, Array] = {}
        for read, cotangent in self._functions.reads:
            element, term = _element_under(value(read).node), _unrounded(value(cotangent))
            of_reads[element] = of_reads[element] + term if element in of_reads else term
        of_score = self._functions.of_score
        return asarray(0.0, dtype=dt.float32) if of_score is None else value(of_score), of_reads


@lowers("fusewright::flex_attention")
def forward(op: Op | None, functions: str, q: Array, *rest: Any) -> list[Array]:
    call = _FlexCall(op, functions, q, *rest)
    found = call.forward(q.dtype)
    max_score = where(found.lse == -math.inf, -math.inf, found.row_max * call.gain)
    return [found.out, found.lse, max_score, found.row_max, found.log_sum]


@lowers("fusewright::flex_attention_backward")
def backward(op: Op | None, g: Array, saved: Sequence[Array], functions: str, *rest: Any) -> list[Array]:
    q, k, v, given, *options, of_lse, wanted = rest
    tensors = [with_identity(x) if at in wanted else x for at, x in enumerate(given)]
    call, (out, row_max, log_sum) = _FlexCall(op, functions, q, k, v, tensors, *options), saved
    found = call.backward(out, row_max, log_sum, g, of_lse, q.dtype)
    others = pull_back([x.node for x in call.others], found.of_others, [tensors[at].node for at in wanted])
    return [*found.of_operands, *others]
