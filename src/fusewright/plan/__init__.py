"""From a graph to kernels and the host code that runs them."""

from fusewright.plan.build import build_plan
from fusewright.plan.plan import Kernel, Plan

__all__ = ["Kernel", "Plan", "build_plan"]
