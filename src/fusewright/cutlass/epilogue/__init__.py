"""Activations, the ops of traced epilogues, and the tracer."""

from fusewright.cutlass.epilogue import _ops
from fusewright.cutlass.epilogue._ops import *
from fusewright.cutlass.epilogue._visitor import trace

__all__ = ["trace"]
__all__ += _ops.__all__
