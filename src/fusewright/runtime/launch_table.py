"""The host programs of consecutive plan calls as one flat table, for fixed sizes, which a loop in C++ runs.

Memory is a list of slots. The inputs have the first ones, and the table's owner allocates the others when a step asks.
Small temporaries share one slot, the arena. All else is allocated in the plans' own order, and the peak memory stays
theirs. A table holds no address of any array, so any thread may run it on any stream.
"""

from __future__ import annotations

import array
import bisect
import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.backends.commands import Command, Parameters, buffer_address
from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.runtime.host_program import Allocate, Launch, Reuse, Step, checked_layout, map_layout
from fusewright.runtime.memory import Device
from fusewright.system.addresses import span

SOURCE = Path(__file__).with_suffix(".cpp")
_END, _ALLOCATE, _FREE, _RUN = range(4)
#: An allocation takes the host about as long as a GPU needs to write and read a few times this much.
_LARGEST_IN_ARENA = 1 << 20
#: Temporaries that would make the arena larger than this are allocated on their own.
_ARENA_BYTES = 8 << 20
_ARENA_ALIGNMENT = 256


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: dt.DType


class _Allocate(NamedTuple):
    name: str
    allocation: Allocation
    size: int


class _Run(NamedTuple):
    command: Command
    names: Sequence[str]


class BoundProgram:
    """A plan's host program for one value of each symbol, with its launches as commands."""

    def __init__(
        self,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        steps: Sequence[Step],
        symbols: Mapping[str, Any],
        device: Device,
        binaries: Mapping[str, bytes],
    ) -> None:
        self._symbols, self._device, self._binaries = symbols, device, binaries
        self.inputs, self.outputs = [x.name for x in inputs], [x.name for x in outputs]
        self.written = {x.name for step in steps if isinstance(step, Launch) for x in step.code.written}
        self.steps: list[_Allocate | Reuse | _Run] = []
        for step in steps:
            if isinstance(step, Allocate):
                shape, strides = self._value((step.buffer.shape, step.buffer.strides))
                size = span(shape, strides, step.buffer.dtype.itemsize)[1]
                self.steps.append(_Allocate(step.buffer.name, Allocation(shape, strides, step.buffer.dtype), size))
            elif isinstance(step, Reuse):
                self.steps.append(step)
            elif isinstance(step, Launch):
                self.steps.append(self._run(step))

    def _value(self, value: Any) -> Any:
        return tuple(map(self._value, value)) if isinstance(value, tuple) else host.evaluate(value, self._symbols)

    def _run(self, launch: Launch) -> _Run:
        code, backend, command = launch.code, self._device.backend, Command()
        addresses = {buffer.name: buffer_address(position) for position, buffer in enumerate(code.buffers)}
        if code.scratch and self._value(code.uses_scratch):
            size = self._value(code.scratch.size) * code.scratch.dtype.itemsize
            backend.add_clear(command, addresses[code.scratch.name], size)
        maps = []
        for found in code.maps:
            offset = self._value(found.offset) * found.buffer.dtype.itemsize
            maps.append((addresses[found.buffer.name].plus(offset), self._value(map_layout(found))))
        parameters = Parameters(
            self._value(launch.size),
            [addresses[buffer.name] for buffer in code.buffers],
            [self._value(checked_layout(buffer)) for buffer in code.buffers if backend.checks_bounds],
            [self._value(argument.value) for argument in code.arguments],
            maps,
        )
        backend.add_launch(command, code, self._binaries[code.source], self._device.number, parameters)
        return _Run(command, [buffer.name for buffer in code.buffers])


@dataclass(eq=False)
class Memory:
    """An input, or what a plan allocates. `finish` decides where the latter lies."""

    allocation: Allocation | None = None
    size: int = 0
    slot: int = 0
    offset: int | None = None  # in the slot's memory, unless the slot was allocated for it
    last_step: int = -1
    is_written: bool = False


class _Arena:
    """Places each temporary in the first gap that is large enough."""

    def __init__(self) -> None:
        self.size = 0
        self._taken: list[tuple[int, int]] = []  # starts and ends, in order

    def take(self, size: int) -> int | None:
        size = max(size + -size % _ARENA_ALIGNMENT, _ARENA_ALIGNMENT)
        start = 0
        for other_start, other_end in self._taken:
            if other_start - start >= size:
                break
            start = other_end
        if size > _LARGEST_IN_ARENA or start + size > _ARENA_BYTES:
            return None
        bisect.insort(self._taken, (start, start + size))
        self.size = max(self.size, start + size)
        return start

    def give_back(self, start: int) -> None:
        del self._taken[bisect.bisect_left(self._taken, (start, 0))]


class LaunchTable(NamedTuple):
    steps: array.array[int]
    allocations: list[Allocation | None]  # by slot; None for an input's
    commands: Sequence[Command]  # in running order

    def allocate_as(self, result: Memory, shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
        """Has a result allocated in another layout of the same bytes. False, with nothing done, if it has others."""
        assert result.allocation
        dtype = result.allocation.dtype
        if span(shape, strides, dtype.itemsize) != (0, result.size):
            return False
        self.allocations[result.slot], result.offset = Allocation(shape, strides, dtype), 0
        return True


class _Slots:
    """Gives each memory its slot, and writes the steps that allocate and free.

    A temporary that has ended is kept for a later one of its size, while the bytes that the table holds stay within
    their peak so far. Inputs are only ever freed, so that cannot raise the caller's peak either.
    """

    def __init__(self, inputs: int) -> None:
        self.words: list[int] = []
        self._arena, self._arena_slot = _Arena(), inputs
        self._allocations: list[Allocation | None] = [None] * (inputs + 1)
        self._ended_inputs: list[Memory] = []
        self._spare: list[Memory] = []  # oldest first
        self._live_bytes = self._peak_bytes = 0

    def place(self, memory: Memory, is_result: bool) -> None:
        start = None if is_result else self._arena.take(memory.size)
        if start is not None:
            memory.slot, memory.offset = self._arena_slot, start
            return
        self._live_bytes += memory.size
        self._peak_bytes = max(self._peak_bytes, self._live_bytes)
        donor = None if is_result else next((x for x in reversed(self._spare) if x.size == memory.size), None)
        if donor:
            self._spare.remove(donor)
            memory.slot, memory.offset = donor.slot, 0
            return
        freed, self._ended_inputs = self._ended_inputs, []  # a free matters only to the next allocation
        while self._live_bytes + sum(x.size for x in self._spare) > self._peak_bytes:
            freed.append(self._spare.pop(0))
        memory.slot = len(self._allocations)
        self._allocations.append(memory.allocation)
        self.words += *(word for x in freed for word in (_FREE, x.slot)), _ALLOCATE, memory.slot

    def release(self, memory: Memory) -> None:
        if memory.slot < self._arena_slot:
            self._ended_inputs.append(memory)
        elif memory.slot == self._arena_slot:
            self._arena.give_back(memory.offset or 0)
        else:
            self._live_bytes -= memory.size
            self._spare.append(memory)

    def table(self, commands: Sequence[Command]) -> LaunchTable:
        first = []
        if self._arena.size:
            self._allocations[self._arena_slot] = Allocation((self._arena.size,), (1,), dt.uint8)
            first = [_ALLOCATE, self._arena_slot]
        return LaunchTable(array.array("q", [*first, *self.words, _END]), self._allocations, commands)


class TableBuilder:
    """Takes plan calls in running order. Each of the `inputs` is freed at its last use, as a temporary is."""

    def __init__(self, count: int) -> None:
        self.inputs = [Memory(slot=slot) for slot in range(count)]
        self.commands: list[Command] = []
        self._steps: list[Memory | tuple[Command, list[Memory]]] = []

    def keep(self, memories: Collection[Memory]) -> None:
        """Keeps these from being freed before the steps so far have run."""
        for memory in memories:
            memory.last_step = len(self._steps) - 1

    def add(self, program: BoundProgram, inputs: Sequence[Memory]) -> list[Memory]:
        """Appends a call, and returns its outputs. An input that the plan does not read may be missing."""
        named = dict(zip(program.inputs, inputs, strict=False))
        for name, memory in zip(program.inputs, inputs, strict=False):
            memory.is_written |= name in program.written
        for step in program.steps:
            if isinstance(step, _Allocate):
                named[step.name] = Memory(step.allocation, step.size, last_step=len(self._steps))
                self._steps.append(named[step.name])
            elif isinstance(step, Reuse):
                named[step.buffer.name] = named[step.donor.name]
            else:
                buffers = [named[name] for name in step.names]
                self._steps.append((step.command, buffers))
                self.commands.append(step.command)
                self.keep(buffers)
        return [named[name] for name in program.outputs]

    def finish(self, results: Collection[Memory]) -> LaunchTable:
        """The results get slots of their own. The owner frees all others that remain when a run ends."""
        results, ending = set(results), collections.defaultdict(list)
        for memory in (*self.inputs, *(step for step in self._steps if isinstance(step, Memory))):
            if memory not in results:
                ending[memory.last_step].append(memory)
        slots = _Slots(len(self.inputs))
        for position, step in enumerate((None, *self._steps), -1):
            if isinstance(step, Memory):
                slots.place(step, step in results)
            elif step:
                command, buffers = step
                slots.words += _RUN, command.encoded.buffer_info()[0], len(buffers)
                slots.words += (word for memory in buffers for word in (memory.slot, memory.offset or 0))
            for memory in ending[position]:
                slots.release(memory)
        return slots.table(self.commands)


def input_records(ranges: Mapping[int, tuple[int, int]], written: Collection[int]) -> Iterator[tuple[int, ...]]:
    """Each input as an `Input` of launch_table.cpp. `ranges` has their addresses and sizes in one call, by slot."""
    groups: list[list[int]] = []  # of the inputs whose ranges form an unbroken run
    reached = 0
    for slot in sorted(ranges, key=ranges.__getitem__):
        address, size = ranges[slot]
        if not groups or address >= reached:
            groups.append([])
        groups[-1].append(slot)
        reached = max(reached, address + size)
    for group in groups:
        is_written = any(slot in written for slot in group)
        for slot in group:
            leader = group[0] if is_written else slot
            (address, size), start = ranges[slot], ranges[leader][0]
            if is_written:
                size = max(sum(ranges[other]) for other in group) - start if slot == leader else 0
            alignment = address % VECTOR_BYTES if address else -1
            yield slot, alignment, leader, address - start, size if written else 0, is_written
