"""`tune=True`: time a few versions of the automatic schedules at a plan's first call, and remember the quickest."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from fusewright.api.replay import run_privately
from fusewright.api.specializations import Binding, Bound, Specialization
from fusewright.ir.choices import CANDIDATES
from fusewright.ir.errors import ScheduleError
from fusewright.runtime import building, stopwatch
from fusewright.runtime.adapters import TensorView, layout_of
from fusewright.system import cache

#: A smaller gain over the heuristics' choice is as likely to be noise.
_MARGIN = 0.98


def _outline(specialization: Specialization) -> tuple[object, ...]:
    return tuple((kernel.source, kernel._code.blocks) for kernel in specialization.plan.kernels)


def _microseconds(specialization: Specialization, call: Bound) -> float:
    times: list[float] = []
    if found := specialization.fit(call.tensor_views, call.numbers):
        run_privately(*found, lambda replay, *_: times.append(stopwatch.microseconds(replay)))
    return min(times, default=math.inf)


def _quickest(specialization: Specialization, call: Bound) -> int:
    distinct: dict[object, tuple[int, Specialization]] = {}
    for number, factors in enumerate(CANDIDATES):
        with contextlib.suppress(ScheduleError):
            candidate = specialization.replanned(factors) if factors else specialization
            distinct.setdefault(_outline(candidate), (number, candidate))
    candidates = dict(distinct.values())
    if len(candidates) == 1:
        return 0
    building.binaries(
        (kernel._code for one in candidates.values() for kernel in one.plan.kernels), specialization.device
    )
    times = {number: _microseconds(candidate, call) for number, candidate in candidates.items()}
    return min(times, key=lambda number: times[number] * (1 if number else _MARGIN))


def _is_captured(binding: Binding, tensor_views: Sequence[TensorView], numbers: Sequence[Any]) -> bool:
    """Whether the call is being captured into a GPU graph, where nothing can be timed."""
    found: list[bool] = []

    def ask(*given: Any) -> tuple[Any, ...]:
        found.append(binding.specialization.device.is_capturing(given[-1]))
        return ()

    binding.caller(ask, [tensor_view[1] for tensor_view in tensor_views], numbers, list(tensor_views))
    return found[0]


def tuned(call: Bound) -> Bound:
    """The call with the specialization to use from now on."""
    binding, tensor_views, numbers = call
    specialization, device = binding.specialization, binding.specialization.device
    if device.gpu and _is_captured(binding, tensor_views, numbers):
        return call
    number, hardware = 0, device.backend.tuning_key(device.number)
    if hardware is not None:
        layouts = [layout_of(tensor_view[0]).walk for tensor_view in tensor_views]
        recipe = repr((hardware, CANDIDATES, _outline(specialization), layouts))
        (number,) = cache.fetch(recipe, "choice", lambda: bytes([_quickest(specialization, call)]))
    winner = specialization.replanned(CANDIDATES[number]) if number else specialization
    winner.awaits_tuning = False
    winner.adopt_plan()._is_tuned = True
    return winner.fit(tensor_views, numbers) or call
