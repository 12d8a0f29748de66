"""The activations, under their other name."""

from fusewright.cutlass.epilogue._ops import gelu, hardswish, identity, leaky_relu, relu, sigmoid, silu, tanh

__all__ = ["gelu", "hardswish", "identity", "leaky_relu", "relu", "sigmoid", "silu", "tanh"]
