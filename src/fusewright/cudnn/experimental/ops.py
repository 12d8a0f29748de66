"""Ops on arrays. They are `fw.jit` functions, so they have gradients and work under `torch.compile`."""

from __future__ import annotations

import functools
from typing import Any

from fusewright.api.jit import jit
from fusewright.cudnn.enums import moe_grouped_matmul_mode
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.nodes.matmul import routed
from fusewright.cudnn.nodes.operands import integers_of
from fusewright.ops import casts, linalg, views
from fusewright.ops.attention import attention

__all__ = ["moe_grouped_matmul", "scaled_dot_product_attention"]


@jit(static="mode")
def moe_grouped_matmul(
    token: Any,
    weight: Any,
    first_token_offset: Any,
    token_index: Any = None,
    token_ks: Any = None,
    mode: str = "none",
    top_k: int = 1,
) -> Any:
    """`pygraph.moe_grouped_matmul` on arrays. mode is "none", "gather" or "scatter"."""
    if mode not in ("none", "gather", "scatter"):
        raise GraphError(f"mode must be 'none', 'gather' or 'scatter', got {mode!r}.")
    rows, weight = linalg.promoted("moe_grouped_matmul", token, weight)
    routing = moe_grouped_matmul_mode[mode.upper()]
    rounded = functools.partial(casts.convert, dtype=token.dtype)
    return routed(rows, weight, first_token_offset, token_index, token_ks, routing, top_k, rounded)


@jit
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    diagonal_alignment: int = 0,
    left_bound: int = -1,
    right_bound: int = -1,
    seq_len_q: Any = None,
    seq_len_kv: Any = None,
    cumulative_seq_len_q: Any = None,
    cumulative_seq_len_kv: Any = None,
) -> Any:
    """Attention on [B, H, S, D]. A bound of -1 means no bound, and `diagonal_alignment` 1 means bottom right."""
    if any(x is not None for x in (attn_mask, cumulative_seq_len_q, cumulative_seq_len_kv)) or dropout_p != 0:
        raise NotImplementedError(
            "this op takes no mask, dropout or ragged offsets. Use fw.attention, or an sdpa node."
        )
    if not enable_gqa and not views.same_extents(query.extents[1:2], key.extents[1:2]):
        raise GraphError("query and key differ in their heads. Pass enable_gqa=True.")
    lengths = (None if x is None else integers_of("a length", x) for x in (seq_len_q, seq_len_kv))
    return attention(
        query,
        key,
        value,
        causal=is_causal and right_bound < 0,
        scale=scale,
        align="bottom_right" if diagonal_alignment == 1 else "top_left",
        window=(None if left_bound < 0 else left_bound - 1, None if right_bound < 0 else right_bound),
        q_lengths=next(lengths),
        kv_lengths=next(lengths),
    )
