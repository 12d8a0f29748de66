"""Ops on arrays. They are `fw.jit` functions, so they have gradients and work under `torch.compile`."""

from __future__ import annotations

from typing import Any

from fusewright.api.jit import jit
from fusewright.cudnn.errors import GraphError
from fusewright.ops import casts, convolution, nn
from fusewright.ops.array import Array, described

__all__ = ["b2b_causal_conv1d", "causal_conv1d", "causal_conv1d_nwh"]


def _require(fits: bool, rule: str, *operands: Array | None) -> None:
    if not fits:
        shapes = ", ".join(str(described(x.extents)) for x in operands if x is not None)
        raise GraphError(f"{rule}, got {shapes}.")


def _convolved(x: Array, weight: Array) -> Array:
    """A depthwise causal convolution. The operands are widened, so that no intermediate gradient is rounded."""
    filters = casts.widen(weight)[:, None]
    return convolution.conv(casts.widen(x), filters, padding=[(weight.shape[1] - 1, 0)], groups=x.shape[1])


def _activated(x: Array, weight: Array, bias: Array | None, activation: str | None) -> Array:
    if activation not in (None, "identity", "silu"):
        raise GraphError(f"activation must be 'identity' or 'silu', got {activation!r}.")
    y = _convolved(x, weight)
    y = y if bias is None else y + casts.widen(bias)[:, None]
    return casts.convert(nn.silu(y) if activation == "silu" else y, x.dtype)


@jit(static="activation")
def causal_conv1d(x: Any, weight: Any, bias: Any = None, activation: str | None = "identity") -> Any:
    """Convolves each channel of x [B, D, L] causally with its filter in weight [D, K]. activation may be "silu"."""
    fits = (x.ndim, weight.ndim) == (3, 2) and weight.shape[0] == x.shape[1]
    fits = fits and (bias is None or bias.shape == x.shape[1:2])
    _require(fits, "causal_conv1d takes shapes [B, D, L], [D, K] and [D]", x, weight, bias)
    return _activated(x, weight, bias, activation)


@jit(static="activation")
def causal_conv1d_nwh(x: Any, weight: Any, bias: Any = None, activation: str | None = "identity") -> Any:
    """`causal_conv1d` with the channels last: x is [B, L, D], and weight is [K, D]."""
    fits = (x.ndim, weight.ndim) == (3, 2) and weight.shape[1] == x.shape[2]
    fits = fits and (bias is None or bias.shape == x.shape[2:])
    _require(fits, "causal_conv1d_nwh takes shapes [B, L, D], [K, D] and [D]", x, weight, bias)
    return _activated(x.mT, weight.mT, bias, activation).mT


@jit
def b2b_causal_conv1d(x: Any, weights_proj: Any, weights_mixer: Any, skip_bias: Any) -> Any:
    """Two causal convolutions back to back, with gates, as in a Hyena block.

    With p = causal_conv1d(x, weights_proj) and gated = p[:, 1::3] * p[:, 2::3], the result is
    (causal_conv1d(gated, weights_mixer) + skip_bias[:, None] * gated) * p[:, 0::3].
    """
    fits = (x.ndim, weights_proj.ndim, weights_mixer.ndim, skip_bias.ndim) == (3, 2, 2, 1)
    fits = fits and x.shape[1] == weights_proj.shape[0] == 3 * skip_bias.shape[0] == 3 * weights_mixer.shape[0]
    rule = "b2b_causal_conv1d takes shapes [B, 3 * D, L], [3 * D, K], [D, M] and [D]"
    _require(fits, rule, x, weights_proj, weights_mixer, skip_bias)
    projected = _convolved(x, weights_proj)
    gated = projected[:, 1::3] * projected[:, 2::3]
    mixed = _convolved(gated, weights_mixer) + casts.widen(skip_bias)[:, None] * gated
    return casts.convert(mixed * projected[:, 0::3], x.dtype)
