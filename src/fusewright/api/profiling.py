"""`fw.profile`: a call's plan, with the time that each kernel takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusewright.api.autotune import tuned
from fusewright.api.function import reached
from fusewright.api.replay import Twins
from fusewright.api.specializations import Binding, Bound
from fusewright.api.traceable import name_of
from fusewright.ir.errors import ArgumentError
from fusewright.plan import Plan
from fusewright.plan.timing import Bench, timed
from fusewright.runtime.adapters import TensorView
from fusewright.runtime.executable import Empty
from fusewright.runtime.memory import EMULATOR


def measure(binding: Binding, tensor_views: Sequence[TensorView], numbers: Sequence[Any]) -> Plan:
    """Times the plan that the call would run. Its writes go to private copies."""
    specialization, device = binding.specialization, binding.specialization.device
    if device == EMULATOR:
        raise ArgumentError("the emulator's times say nothing about a GPU's. Profile on the CPU or on a GPU.")
    if specialization.awaits_tuning:
        binding = tuned(Bound(binding, list(tensor_views), list(numbers))).binding
    plan, found = binding.specialization.plan, []
    written = plan._written_names()
    positions = [position for position, buffer in enumerate(plan._executable.inputs) if buffer.name in written]

    def call(pointers: Sequence[int], _: Sequence[Any], empty: Empty, stream: int) -> tuple[Any, ...]:
        if device.is_capturing(stream):
            raise ArgumentError("a call that a GPU graph captures cannot be timed. Profile it outside the capture.")
        twins = Twins(pointers, tensor_views, positions, empty, device)
        found.append(timed(plan, binding.symbols, twins.pointers, Bench(device, empty, stream)))
        return ()

    binding.caller(call, [tensor_view[1] for tensor_view in tensor_views], numbers, list(tensor_views))
    return found[0]


def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """The plan of this call, with each kernel's measured time and share of the device's streaming ceiling.

    Each kernel runs several times, on these arguments. The caller's arrays are written once, as by one call.
    """
    compiled, every = reached(function, args)
    binding, tensor_views, numbers = compiled._locate(every, kwargs)
    plan = measure(binding, tensor_views, numbers)
    plan._title = name_of(compiled)
    if binding.written or binding.specialization.traced.retraced:
        compiled(*every, **kwargs)
    return plan
