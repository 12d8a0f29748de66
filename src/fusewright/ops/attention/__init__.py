"""Attention and its gradients, built from the primitive in ir/attention.py."""

from fusewright.ops.attention.float8 import attention_fp8, attention_fp8_backward
from fusewright.ops.attention.public import attention, attention_backward

__all__ = ["attention", "attention_backward", "attention_fp8", "attention_fp8_backward"]
