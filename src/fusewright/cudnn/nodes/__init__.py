"""The node kinds. Each is a formula written with `ops`, and the planner fuses across them."""

from fusewright.cudnn.nodes import (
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
from fusewright.cudnn.nodes.registry import KINDS

__all__ = [
    "KINDS",
    "attention",
    "matmul",
    "norms",
    "pointwise",
    "rearranging",
    "reducing",
    "sampling",
    "scaling",
    "scores",
]
