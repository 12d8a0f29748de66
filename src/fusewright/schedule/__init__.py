"""Scheduling primitives and the one verifier."""

from fusewright.schedule.fusion import Fusion
from fusewright.schedule.schedule import Schedule, Stage
from fusewright.schedule.verify import Verified, verify

__all__ = ["Fusion", "Schedule", "Stage", "Verified", "verify"]
