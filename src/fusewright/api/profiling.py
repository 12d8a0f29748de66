"""`fw.profile`: a call's plan, with the time that each kernel takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright.api.autotune import tuned
from fusewright.api.function import reached
from fusewright.api.replay import PrivateCopies, on_stream
from fusewright.api.specializations import Bound
from fusewright.api.traceable import name_of
from fusewright.ir.errors import ArgumentError
from fusewright.plan import Plan
from fusewright.plan.timing import Bench, timed
from fusewright.runtime.executable import Empty
from fusewright.runtime.memory import EMULATOR


def measure(call: Bound) -> Plan:
    """Times the plan that the call would run. Its writes go to private copies."""
    device = call.specialization.device
    if device == EMULATOR:
        raise ArgumentError("the emulator's times say nothing about a GPU's. Profile on the CPU or on a GPU.")
    if call.specialization.awaits_tuning:
        call = tuned(call)
    plan = call.specialization.plan
    written = plan._written_names()
    positions = [position for position, buffer in enumerate(plan._executable.inputs) if buffer.name in written]

    def run(empty: Empty, stream: int) -> Plan:
        if device.is_capturing(stream):
            raise ArgumentError("a call that a GPU graph captures cannot be timed. Profile it outside the capture.")
        copies = PrivateCopies(call, positions, empty)
        return timed(plan, call.binding.symbols, copies.pointers, Bench(device, empty, stream))

    return on_stream(call, run)


def profile(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """The plan of this call, with each kernel's measured time and share of the device's streaming ceiling.

    Each kernel runs several times, on these arguments. The caller's arrays are written once, as by one call.
    """
    compiled, every = reached(function, args)
    call = compiled._locate(every, kwargs)
    plan = measure(call)
    plan._title = name_of(compiled)
    if call.binding.written or call.specialization.traced.retraced:
        compiled(*every, **kwargs)
    return plan
