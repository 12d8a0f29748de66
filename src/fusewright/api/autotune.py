"""`tune=True`: time a few versions of the automatic schedules at a plan's first call, and remember the quickest."""

import contextlib
import math

from fusewright.api.replay import microseconds, on_stream
from fusewright.api.specializations import Bound, Specialization
from fusewright.api.tracing import layouts_of
from fusewright.ir.choices import CANDIDATES
from fusewright.ir.errors import ScheduleError
from fusewright.runtime import building
from fusewright.system import cache

#: A smaller gain over the heuristics' choice is as likely to be noise.
_MARGIN = 0.98


def _kernels_key(specialization: Specialization) -> tuple[object, ...]:
    return tuple((kernel.source, kernel._code.blocks) for kernel in specialization.plan.kernels)


def _quickest(specialization: Specialization, call: Bound) -> int:
    distinct: dict[object, tuple[int, Specialization]] = {}
    for number, factors in enumerate(CANDIDATES):
        with contextlib.suppress(ScheduleError):
            candidate = specialization.replanned(factors) if factors else specialization
            distinct.setdefault(_kernels_key(candidate), (number, candidate))
    candidates = dict(distinct.values())
    if len(candidates) == 1:
        return 0
    codes = (kernel._code for candidate in candidates.values() for kernel in candidate.plan.kernels)
    building.binaries(codes, specialization.device)
    calls = {number: candidate.fit(call.tensor_views, call.numbers) for number, candidate in candidates.items()}
    times = {number: microseconds(bound) if bound else math.inf for number, bound in calls.items()}
    return min(times, key=lambda number: times[number] * (1 if number else _MARGIN))


def tuned(call: Bound) -> Bound:
    """The call with the specialization to use from now on."""
    specialization, device = call.specialization, call.specialization.device
    if on_stream(call, lambda _, stream: device.is_capturing(stream)):
        return call  # nothing can be timed while a graph captures it
    number, hardware = 0, device.backend.tuning_key(device.number)
    if hardware is not None:
        layouts = [layout.walk for layout in layouts_of(call.tensor_views)]
        recipe = repr((hardware, CANDIDATES, _kernels_key(specialization), layouts))
        (number,) = cache.fetch(recipe, "choice", lambda: bytes([_quickest(specialization, call)]))
    winner = specialization.replanned(CANDIDATES[number]) if number else specialization
    winner.awaits_tuning = False
    winner.adopt_plan()._is_tuned = True
    return winner.fit(call.tensor_views, call.numbers) or call
