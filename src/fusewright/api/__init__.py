"""Our own front end: `jit` and `check`."""

from fusewright.api.checking import CheckReport, check
from fusewright.api.function import Function, jit

__all__ = ["CheckReport", "Function", "check", "jit"]
