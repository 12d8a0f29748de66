"""Activations, the ops of traced epilogues, and the tracer."""

from fusewright.cutlass.epilogue._ops import (
    exp,
    gelu,
    get_activations,
    hardswish,
    identity,
    leaky_relu,
    max,
    maximum,
    minimum,
    multiply_add,
    permute,
    relu,
    reshape,
    sigmoid,
    silu,
    sum,
    tanh,
)
from fusewright.cutlass.epilogue._visitor import trace

__all__ = [
    "exp", "gelu", "get_activations", "hardswish", "identity", "leaky_relu", "max", "maximum", "minimum",
    "multiply_add", "permute", "relu", "reshape", "sigmoid", "silu", "sum", "tanh", "trace",
]  # fmt: skip
