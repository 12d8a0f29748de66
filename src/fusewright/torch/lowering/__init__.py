"""The lowerings of ATen's ops to ours. Each follows eager PyTorch, where that differs from the array API."""

from fusewright.torch.lowering import (  # noqa: F401
    activations,
    attention,
    creation,
    embedding_bag,
    indexing,
    losses,
    matmul,
    norms,
    packed_matmul,
    pointwise,
    pooling,
    reductions,
    scans,
    scatter,
    sorting,
    views,
)
