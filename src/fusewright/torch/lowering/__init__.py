"""ATen's ops in terms of ours. Each follows eager PyTorch's meaning, where that differs from the array API's."""

from fusewright.torch.lowering import (
    activations,
    attention,
    creation,
    indexing,
    losses,
    matmul,
    norms,
    pointwise,
    pooling,
    reductions,
    views,
)

__all__ = [
    "activations",
    "attention",
    "creation",
    "indexing",
    "losses",
    "matmul",
    "norms",
    "pointwise",
    "pooling",
    "reductions",
    "views",
]
