"""The node kinds. Each is a formula written with `ops`, and the planner fuses across them."""

# Importing a module registers its nodes.
from fusewright.cudnn.nodes import (  # noqa: F401
    attention,
    matmul,
    norms,
    pointwise,
    rearranging,
    reducing,
    sampling,
    scaling,
    scores,
)
from fusewright.cudnn.registry import KINDS

__all__ = ["KINDS"]
