"""Times each launch of a plan by itself, and the plain streaming kernel that they are compared with."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Graph
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Input
from fusewright.ops.pointwise import mapped
from fusewright.plan.build import build_plan
from fusewright.plan.plan import Plan
from fusewright.runtime import memory, stopwatch
from fusewright.runtime.executable import Empty, Executable, Signature
from fusewright.runtime.host_program import allocated_bytes
from fusewright.runtime.memory import Device, concrete

#: The float32 elements in each of two arrays. Together they are 512 MiB, ten times a large GPU's L2 cache.
_STREAMED = 1 << 26
_ceilings: dict[Device, float] = {}


class Bench(NamedTuple):
    """Where a call runs, and its framework's allocator."""

    device: Device
    empty: Empty
    stream: int

    def allocate(self, size: int) -> tuple[Any, int]:
        return self.empty((size,), (1,), dt.uint8)


def ceiling(bench: Bench) -> float:
    """The bandwidth of a streaming kernel in bytes a microsecond, measured once for each device."""
    device, empty, stream = bench
    if device not in _ceilings:
        negated = mapped("negative", Input((), (_STREAMED,), dt.float32, 0))
        graph = Graph((Buffer("in0", dt.float32, (_STREAMED,), (1,)),), (negated,))
        plan = build_plan(graph, Guards(), device.target, Signature())
        run = plan._executable.load(device)(plan._executable.match({}) or {})
        source, dest = (empty((_STREAMED,), (1,), dt.float32) for _ in range(2))
        # Both are written first: pages that were never written all map to one page of zeros, which stays in the cache.
        run([dest[1]], (), lambda *_: source, stream)
        forwards = functools.partial(run, [source[1]], (), lambda *_: dest, stream)
        time = stopwatch.microseconds(stopwatch.Replay(forwards, lambda: None, device, stream))
        _ceilings[device] = plan.kernels[0].bytes_moved / time
    return _ceilings[device]


def _times(plan: Plan, symbols: dict[str, Any], pointers: Sequence[int], bench: Bench) -> Iterator[float]:
    """The launches run in order, so that each finds the values that it would in a call."""
    executable, (device, empty, stream) = plan._executable, bench
    binaries = executable.binaries(device, plan._binaries)  # in parallel
    numbers = [symbols[name] for name in executable.signature.numbers]
    places = {buffer.name: (None, pointer) for buffer, pointer in zip(executable.inputs, pointers, strict=True)}
    whole = {buffer.name: buffer for buffer in (*executable.inputs, *executable.outputs, *executable.temporaries)}
    last_use = {buffer.name: launch for launch in executable.launches for buffer in launch.code.buffers}
    for launch in executable.launches:
        buffers = {buffer.name: buffer for buffer in launch.code.buffers}
        # A kernel that updates an array would otherwise start each run from the result of the last.
        backups = []
        for name in places.keys() & {buffer.name for buffer in launch.code.written}:
            first, end = concrete(whole[name], symbols, device).span
            start, backup = places[name][1] + first, bench.allocate(end - first)
            memory.copy(backup[1], start, end - first, device)
            backups.append((start, backup, end - first))
        for buffer in (whole[name] for name in buffers if name not in places):
            places[buffer.name] = bench.allocate(ix.evaluate(allocated_bytes(buffer), symbols))

        def reset(backups: Sequence[Any] = backups) -> None:
            for start, (_, backup), size in backups:
                memory.copy(start, backup, size, device)

        alone = Executable(executable.guards, executable.signature, tuple(buffers.values()), (), (), (launch,))
        addresses = [places[name][1] for name in buffers]
        run = functools.partial(alone.load(device, binaries)(symbols), addresses, numbers, empty, stream)
        yield stopwatch.microseconds(stopwatch.Replay(run, reset, device, stream))
        places = {name: place for name, place in places.items() if last_use.get(name, launch) is not launch}


def timed(plan: Plan, symbols: dict[str, Any], pointers: Sequence[int], bench: Bench) -> Plan:
    """A copy of the plan with one call's sizes and times. The inputs at `pointers` are written as by that call."""
    twin, kernels = copy.copy(plan), []
    twin._symbols = symbols
    if plan.kernels:
        twin._ceiling = rate = ceiling(bench)
        for kernel, time in zip(plan.kernels, _times(plan, symbols, pointers, bench), strict=True):
            moved = kernel._cost.bytes_moved(twin._value)
            kernels.append(replace(kernel, bytes_moved=moved, microseconds=time, share_of_ceiling=moved / time / rate))
    twin.kernels = tuple(kernels)
    return twin
