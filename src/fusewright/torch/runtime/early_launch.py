"""Runs a forward graph before AOTAutograd's wrappers and autograd's own work, so that a GPU is busy during them.

Those take about a microsecond for each input. The wrappers then call the graph as usual, and get the finished results.
"""

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from fusewright.torch.runtime.host_code import Run
from fusewright.torch.runtime.wrappers import outside_autocast, without_grad


def _versions(args: Sequence[Any]) -> list[int]:
    return [x._version for x in args if torch.is_tensor(x) and x.requires_grad]


class _Thread(threading.local):
    #: If there is one, it stands in for the graph in the next call by the wrappers.
    stand_in: Run | None = None


class EarlyLaunch:
    """A forward graph's `run`, for the wrappers to call."""

    def __init__(self, run: Run) -> None:
        self._run, self._thread = run, _Thread()
        self._run_ahead = without_grad(outside_autocast(run))  # as it runs inside the wrappers
        self._is_possible: bool | None = None

    def __call__(self, args: list[Any]) -> Any:
        stand_in, self._thread.stand_in = self._thread.stand_in, None
        return (stand_in or self._run)(args)

    def _through(self, compiled: Callable[..., Any], args: Sequence[Any], stand_in: Run) -> Any:
        self._thread.stand_in = stand_in
        try:
            return compiled(*args)
        finally:
            self._thread.stand_in = None

    def _first(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Finds out whether the wrappers pass on Dynamo's arguments as they are, and autograd sees none change."""
        are_passed_on, versions = False, _versions(args)

        def watching(inputs: list[Any]) -> Any:
            nonlocal are_passed_on
            are_passed_on = len(inputs) == len(args) and all(map(operator.is_, inputs, args))
            return self._run(inputs)

        results = self._through(compiled, args, watching)
        self._is_possible = are_passed_on and versions == _versions(args)
        return results

    def before(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """`compiled` is AOTAutograd's function. Dynamo must guard its arguments."""

        def call(*args: Any) -> Any:
            if self._is_possible is None:
                return self._first(compiled, args)
            is_transformed = _are_functorch_transforms_active() or forward_ad._current_level >= 0
            if not self._is_possible or is_transformed or _len_torch_dispatch_stack():
                return compiled(*args)
            results = [self._run_ahead(list(args))]
            return self._through(compiled, args, lambda _: results.pop())

        return torch._dynamo.disable(call)  # type: ignore[no-any-return]
