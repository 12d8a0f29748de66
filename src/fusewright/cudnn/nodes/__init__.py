"""The nodes. Each only says how `ops` computes it, and the planner fuses across them."""

from fusewright.cudnn.nodes import (
    attention,
    norms,
    pointwise,
    products,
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
    "norms",
    "pointwise",
    "products",
    "rearranging",
    "reducing",
    "sampling",
    "scaling",
    "scores",
]
