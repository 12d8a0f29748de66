"""A plan as a module."""

from fusewright.cutlass.emit.pytorch import pytorch

__all__ = ["pytorch"]
