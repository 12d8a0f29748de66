"""Scheduling primitives and the one verifier."""

from fusewright.schedule.fusion import Fusion
from fusewright.schedule.placed import Verified
from fusewright.schedule.schedule import Schedule
from fusewright.schedule.stage import Stage, Step
from fusewright.schedule.verify import verify

__all__ = ["Fusion", "Schedule", "Stage", "Step", "Verified", "verify"]
