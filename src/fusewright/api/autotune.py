"""`tune=True`: time a few versions of the automatic schedules at a plan's first call, and remember the quickest."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from typing import Any

from fusewright.api.replay import run_privately
from fusewright.api.variants import Binding, Bound, Variant
from fusewright.ir.choices import CANDIDATES
from fusewright.ir.errors import ScheduleError
from fusewright.runtime import building, cache, cpu, cuda, stopwatch
from fusewright.runtime.adapters import Loan, layout_of
from fusewright.runtime.memory import EMULATOR, HOST

#: A smaller gain over the heuristics' choice is as likely noise.
_MARGIN = 0.98


def _outline(variant: Variant) -> tuple[object, ...]:
    return tuple((kernel.source, kernel._code.blocks) for kernel in variant.plan.kernels)


def _microseconds(variant: Variant, call: Bound) -> float:
    times: list[float] = []
    if found := variant.fit(call.loans, call.numbers):
        run_privately(*found, lambda replay, *_: times.append(stopwatch.microseconds(replay)))
    return min(times, default=math.inf)


def _quickest(variant: Variant, call: Bound) -> int:
    distinct: dict[object, tuple[int, Variant]] = {}
    for number, factors in enumerate(CANDIDATES):
        with contextlib.suppress(ScheduleError):
            candidate = variant.replanned(factors) if factors else variant
            distinct.setdefault(_outline(candidate), (number, candidate))
    candidates = dict(distinct.values())
    if len(candidates) == 1:
        return 0
    building.binaries((kernel._code for one in candidates.values() for kernel in one.plan.kernels), variant.device)
    times = {number: _microseconds(candidate, call) for number, candidate in candidates.items()}
    return min(times, key=lambda number: times[number] * (1 if number else _MARGIN))


def _is_recorded(binding: Binding, loans: Sequence[Loan], numbers: Sequence[Any]) -> bool:
    """Whether the call is going into a CUDA graph, where nothing can be timed."""
    found: list[bool] = []

    def ask(*given: Any) -> tuple[Any, ...]:
        found.append(cuda.is_capturing(binding.variant.device.number, given[-1]))
        return ()

    binding.caller(ask, [loan[1] for loan in loans], numbers, list(loans))
    return found[0]


def tuned(call: Bound) -> Bound:
    """The call with the variant to use from now on."""
    binding, loans, numbers = call
    variant, device = binding.variant, binding.variant.device
    if device.kind == "cuda" and _is_recorded(binding, loans, numbers):
        return call
    number = 0
    if device != EMULATOR and (device != HOST or cpu.compiler()):
        hardware = (cpu.compiler(), os.cpu_count()) if device == HOST else cuda.device_name(device.number)
        recipe = repr((hardware, CANDIDATES, _outline(variant), [layout_of(loan[0]).walk for loan in loans]))
        (number,) = cache.fetch(recipe, "choice", lambda: bytes([_quickest(variant, call)]))
    winner = variant.replanned(CANDIDATES[number]) if number else variant
    winner.awaits_tuning = False
    winner.adopt_plan()._is_tuned = True
    return winner.fit(loans, numbers) or call
