"""`fw.attention`, and its backward pass for callers who keep the results themselves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir.attention import Attention
from fusewright.ops import casts
from fusewright.ops.array import Array, as_array
from fusewright.ops.attention.options import Options, options_of, require_flag, result_dtype
from fusewright.ops.attention.passes import FLOATS, AttentionCall
from fusewright.ops.trace import current, differentiated, operation


@operation
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    align: str = "top_left",
    window: int | tuple[int | None, int | None] | None = None,
    block_mask: Any = None,
    bias: Any = None,
    alibi: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    dropout_mask: Any = None,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    q_offsets: Any = None,
    kv_offsets: Any = None,
    page_table: Any = None,
    dtype: Any = None,
    return_lse: bool = False,
) -> Any:
    """softmax(q @ k.mT * scale) @ v for arrays [batch, heads, length, size], with no matrix of scores in memory.

    The heads of k and v divide those of q. A query with no keys gives zeros. `scale` is 1 / sqrt(size) by default.

    A score is scaled, gains `bias` and `alibi`, and goes through `score_mod(score, b, h, i, j)`. It counts if `causal`,
    `window`, `block_mask`, the lengths and `mask_mod(b, h, i, j)` all keep it. `align` says where the diagonal lies.
    `sinks` are logits that join only the softmax's denominator. `dropout` needs a `seed` or a `dropout_mask`.

    With `q_offsets` or `kv_offsets`, sequences lie end to end in a batch of 1. With a `page_table`, k and v are pools
    of pages. With `return_lse`, it returns the output and each query's log-sum-exp. docs/attention.md has the details.
    """
    options = Options(
        causal, scale, score_mod, mask_mod, align, window, block_mask, bias, alibi, sinks, dropout, seed, dropout_mask,
        q_lengths, kv_lengths, q_offsets, kv_offsets, page_table,
    )  # fmt: skip
    require_flag("return_lse", return_lse)
    call = AttentionCall((q, k, v), options)
    dtype = result_dtype(dtype, call.operands[0].dtype)
    out, lse, row_max, log_sum, _ = call.forward(dtype if dtype in FLOATS else dt.float32)

    def gradients(g: Array, of_lse: Array) -> list[Any]:
        found = call.backward(out, row_max, log_sum, g, of_lse, call.operands[0].dtype)
        return [*found.of_operands, *found.of_others]

    if isinstance(out.node, Attention):
        current().residuals += (x.node for x in (out, row_max, log_sum))
    differentiated([out, lse], [*call.given, *call.others], gradients)
    return (casts.convert(out, dtype), lse.copy()) if return_lse else casts.convert(out, dtype)


@operation
def attention_backward(
    q: Any, k: Any, v: Any, out: Any, lse: Any, cotangent: Any, **options: Any
) -> tuple[Array, Array, Array]:
    """The gradients of q, k and v, from `attention`'s results, the output's cotangent, and the same options.

    `out` and `lse` may be those over more keys than are given here; the gradients are then these keys' share.
    """
    call = AttentionCall((q, k, v), options_of("attention_backward", options))
    out, lse, cotangent = map(as_array, (out, lse, cotangent))
    call.require_results(out=out, lse=lse, cotangent=cotangent)
    of_q, of_k, of_v = call.backward(out, None, lse, cotangent, None, call.operands[0].dtype).of_operands
    return of_q, of_k, of_v
