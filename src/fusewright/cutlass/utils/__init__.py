"""Conversions of element types, and the profiler."""

from fusewright.cutlass.utils import datatypes, profiler

__all__ = ["datatypes", "profiler"]
