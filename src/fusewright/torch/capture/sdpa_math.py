"""Replaces a `scaled_dot_product_attention` that would fall back to PyTorch's math back end with our attention.

This must happen before tracing, which would decompose the call into float32 matmuls.
"""

from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.backends import cuda
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from fusewright.ir.attention import FEW_QUERIES, MAX_HEAD_SIZE
from fusewright.torch import custom_ops
from fusewright.torch.metadata import device_of, metadata_of
from fusewright.torch.options import Options

_SDPA = torch.nn.functional.scaled_dot_product_attention


def _autocast(x: Any) -> Any:
    is_cast = x is not None and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast and torch.is_autocast_enabled(x.device.type) else x


def _is_supported(q: Any, k: Any, v: Any, mask: Any, dropout: float, causal: bool, grouped: bool) -> bool:
    """Whether our attention takes these arguments. It takes none that eager might reject."""
    if not (q.ndim == k.ndim == v.ndim == 4 and q.dtype == k.dtype == v.dtype and q.device == k.device == v.device):
        return False
    if q.dtype not in custom_ops.ATTENTION_DTYPES or 0 in (*q.shape, *k.shape, *v.shape) or not 0 <= dropout < 1:
        return False
    if mask is not None:
        grid = reversed((*q.shape[:3], k.shape[2]))
        fits = 2 <= mask.ndim <= 4 and all(own in (1, n) for own, n in zip(reversed(mask.shape), grid, strict=False))
        if causal or not fits or mask.dtype not in (torch.bool, q.dtype) or mask.device != q.device:
            return False
    heads_fit = q.shape[1] % k.shape[1] == 0 if grouped else q.shape[1] == k.shape[1]
    sizes_fit = q.shape[3] == k.shape[3] and max(q.shape[3], v.shape[3]) <= MAX_HEAD_SIZE
    return bool(heads_fit and sizes_fit and q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3])


def _should_replace(
    options: Options, q: Any, k: Any, v: Any, mask: Any, dropout: float, causal: bool, grouped: bool
) -> bool:
    """Whether none of PyTorch's fused kernels takes the call, and the user did not ask for the math back end."""
    if not q.is_cuda:
        is_unfused = dropout > 0 or (mask is not None and mask.requires_grad)
        return q.device.type == "cpu" and is_unfused and cuda.flash_sdp_enabled()
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    is_decoding = not is_trained and metadata_of(q).shape[2] <= FEW_QUERIES
    is_faster = is_decoding or (q.itemsize == 2 and device_of(q.device).target.has_async_mma)
    if options.calls_libraries and not is_faster:
        return False
    call = cuda.SDPAParams(q, k, v, mask, dropout, causal, grouped)
    kernels = (cuda.can_use_cudnn_attention, cuda.can_use_flash_attention, cuda.can_use_efficient_attention)
    is_asked_for = not (cuda.cudnn_sdp_enabled() or cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled())
    return cuda.math_sdp_enabled() and not is_asked_for and not any(takes(call) for takes in kernels)


def _compact(mask: Any) -> Any:
    """The mask without its broadcast axes, and contiguous along the keys."""
    if not mask.requires_grad:
        mask = mask[tuple(slice(None) if stride != 0 else slice(1) for stride in mask.stride())]
    return mask.contiguous()


def _attend(
    options: Options,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Any:
    tensors = [x for x in (query, key, value, attn_mask) if x is not None]
    is_traced = all(type(x) in (FakeTensor, FunctionalTensor) and not x.is_nested for x in tensors)
    is_traced = is_traced and (query.is_cuda or not options.calls_libraries) and not has_free_unbacked_symbols(tensors)
    if is_traced and isinstance(dropout_p, int | float) and not (dropout_p and options.eager_random):
        q, k, v, mask = map(_autocast, (query, key, value, attn_mask))
        call = q, k, v, mask, float(dropout_p), bool(is_causal), bool(enable_gqa)
        if _is_supported(*call) and _should_replace(options, *call):
            operands, steps = ([], "") if mask is None else ([_compact(mask)], "m" if mask.dtype == torch.bool else "+")
            seed = custom_ops.new_seeds([], q.device) if dropout_p else None
            return custom_ops.ATTENTION(0.0, q, k, v, operands, steps, is_causal, scale, seed, dropout_p)[0]
    return _SDPA(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def replace_math_sdpa(graph: fx.Graph, options: Options) -> None:
    """Wraps each call, since the choice depends on PyTorch's settings at the moment when the call is traced."""

    def attend(*args: Any, **kwargs: Any) -> Any:
        return _attend(options, *args, **kwargs)

    for node in graph.find_nodes(op="call_function", target=_SDPA):
        node.target = attend
