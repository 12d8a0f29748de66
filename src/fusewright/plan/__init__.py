"""From a graph to kernels and the host code that runs them."""

from typing import TYPE_CHECKING

from fusewright.explain.summary import Kernel
from fusewright.plan.plan import Plan

__all__ = ["Kernel", "Plan", "build_plan"]

if TYPE_CHECKING:
    from fusewright.plan.build import build_plan
else:

    def build_plan(*args, **kwargs):
        """The planner, with all below it, is half of the package. Neither an import nor a saved plan waits for it."""
        from fusewright.plan import build

        return build.build_plan(*args, **kwargs)
