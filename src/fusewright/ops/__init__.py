"""Every op in one place: its dtype and shape rule, and its decomposition to primitives."""

from fusewright.ops import array, casts, creation, elementwise, indexing, linalg, nn, reductions, views

__all__ = ["array", "casts", "creation", "elementwise", "indexing", "linalg", "nn", "reductions", "views"]
