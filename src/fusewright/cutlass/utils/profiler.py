"""How long a plan's run takes."""

from __future__ import annotations

import functools
import inspect
import time
from typing import Any

from fusewright.ir.errors import ArgumentError

__all__ = ["CUDAEventProfiler"]


class CUDAEventProfiler:
    """Runs the plan once with the other arguments. Each call then gives the mean time of a run, in milliseconds."""

    def __init__(self, op: Any, warmup_iterations: int = 500, iterations: int = 500, *args: Any, **kwargs: Any) -> None:
        if iterations < 1:
            raise ArgumentError(f"iterations must be at least 1, got {iterations}.")
        self.warmup_iterations, self.iterations = warmup_iterations, iterations
        self.arguments = op.run(*args, **kwargs)
        # The base class names the parameters, which a convolution of one kind only passes on.
        base = next(kind for kind in reversed(type(op).__mro__) if "run" in vars(kind))
        named = dict(zip(list(inspect.signature(vars(base)["run"]).parameters)[1:], args, strict=False))
        self._run = functools.partial(op.run, **named | kwargs | {"sync": False, "print_module": False})

    def _repeat(self, count: int) -> float:
        """Runs the plan `count` times, and returns the clock's time once the device has finished."""
        for _ in range(count):
            self._run()
        self.arguments.sync()
        return time.perf_counter()

    def __call__(self) -> float:
        start = self._repeat(self.warmup_iterations)
        return (self._repeat(self.iterations) - start) * 1e3 / self.iterations
