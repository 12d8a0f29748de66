"""Scheduling primitives and the one verifier."""

from fusewright.schedule.fusion import Fusion
from fusewright.schedule.placed import Verified
from fusewright.schedule.schedule import PrimitiveCall, Schedule
from fusewright.schedule.stage import Stage
from fusewright.schedule.verify import verify

__all__ = ["Fusion", "PrimitiveCall", "Schedule", "Stage", "Verified", "verify"]
