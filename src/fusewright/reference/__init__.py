"""The oracle: a NumPy interpreter of the primitives, and the bounds that a right answer must lie in."""

from fusewright.reference.bounds import Bounds, bounds
from fusewright.reference.interpreter import interpret

__all__ = ["Bounds", "bounds", "interpret"]
