"""Ops on arrays. They are `fw.jit` functions, so they have gradients and work under `torch.compile`."""

from __future__ import annotations

from typing import Any

from fusewright.api.jit import jit
from fusewright.cudnn.errors import GraphError
from fusewright.ops import casts, convolution, nn
from fusewright.ops.array import described

__all__ = ["causal_conv1d"]


@jit(static="activation")
def causal_conv1d(x: Any, weight: Any, bias: Any = None, activation: str = "identity") -> Any:
    """Each channel of x [B, D, L] with its own filter of weight [D, K], over the past. activation may be "silu"."""
    if activation not in ("identity", "silu"):
        raise GraphError(f"activation must be 'identity' or 'silu', got {activation!r}.")
    if (
        (x.ndim, weight.ndim) != (3, 2)
        or weight.shape[0] != x.shape[1]
        or (bias is not None and bias.shape != x.shape[1:2])
    ):
        shapes = ", ".join(str(described(item.extents)) for item in (x, weight, bias) if item is not None)
        raise GraphError(f"causal_conv1d takes shapes [B, D, L], [D, K] and [D], got {shapes}.")
    filters = casts.widen(weight)[:, None]  # widened, so that no gradient is rounded on its way
    y = convolution.conv(casts.widen(x), filters, padding=[(weight.shape[1] - 1, 0)], groups=x.shape[1])
    y = y if bias is None else y + casts.widen(bias)[:, None]
    return casts.convert(nn.silu(y) if activation == "silu" else y, x.dtype)
