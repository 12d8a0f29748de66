"""Our own front end: `jit` and `check`, and schedules by hand."""

from fusewright.api.checking import CheckReport, check
from fusewright.api.compiled import Compiled
from fusewright.api.derivatives import vjp
from fusewright.api.function import Function
from fusewright.api.fusion import Fusion
from fusewright.api.jit import jit
from fusewright.api.loading import load
from fusewright.api.profiling import profile
from fusewright.api.scheduling import Schedule, Stage
from fusewright.api.tuning import Trial, Tuned, tune

__all__ = [
    "CheckReport",
    "Compiled",
    "Function",
    "Fusion",
    "Schedule",
    "Stage",
    "Trial",
    "Tuned",
    "check",
    "jit",
    "load",
    "profile",
    "tune",
    "vjp",
]
