"""The steps of a plan's host program. The Python launcher is printed from them, and saved files hold them as tables.

They run after all of its guards, so a rejected call has done nothing. Buffers with one name share one memory.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import KernelCode, TensorMap
from fusewright.ir.index import Index


@dataclass(frozen=True)
class Allocate:
    """Gets new memory from the caller's allocator."""

    buffer: Buffer


@dataclass(frozen=True)
class Reuse:
    """Gives a temporary the memory of another one of the same size, which no later launch uses."""

    buffer: Buffer
    donor: Buffer


@dataclass(frozen=True)
class Free:
    """Returns a temporary to the allocator, in stream order. Those that remain are freed when the program ends."""

    buffer: Buffer


@dataclass(frozen=True)
class Launch:
    """Zeroes a kernel's scratch buffer if this call uses it, encodes its TMA descriptors, and starts it."""

    code: KernelCode
    work: Index  # about how many elements it visits, from which a CPU decides whether to use threads

    @property
    def size(self) -> Index:
        """What a back end's launcher takes after the stream."""
        return self.code.blocks if self.code.target.is_gpu else self.work


Step: TypeAlias = Allocate | Reuse | Free | Launch


def allocated_bytes(temporary: Buffer) -> Index:
    return (temporary.size + temporary.spare) * temporary.dtype.itemsize


def checked_layout(buffer: Buffer) -> tuple[tuple[Index, ...], tuple[Index, ...]]:
    """The shape and the strides that cover what a kernel may access, for a back end that checks bounds."""
    return ((buffer.size + buffer.spare,), (1,)) if buffer.spare != 0 else (buffer.shape, buffer.strides)


def map_layout(found: TensorMap) -> tuple[Any, ...]:
    """Nested tuples of host expressions, whose values are a `MapLayout`."""
    return found.buffer.dtype.itemsize, found.shape, found.strides, found.box, found.tf32


def launch_steps(
    inputs: Sequence[Buffer], outputs: Sequence[Buffer], temporaries: Sequence[Buffer], launches: Sequence[Launch]
) -> Iterator[Step]:
    """The launches, with each buffer allocated as late and freed as early as is safe.

    Running out of memory must not leave the caller's arrays half written. So everything that is needed from the first
    write to an input onwards is allocated before that write.
    """
    input_names = {buffer.name for buffer in inputs}
    writes_input = (any(buffer.name in input_names for buffer in launch.code.written) for launch in launches)
    first_write = next((position for position, does in enumerate(writes_input) if does), len(launches))
    last_use = {buffer: position for position, launch in enumerate(launches) for buffer in launch.code.buffers}
    ending: list[list[Buffer]] = [[] for _ in launches]
    for buffer in temporaries:
        ending[last_use[buffer]].append(buffer)
    # Temporaries are allocated as bytes, since a framework may lack their dtype.
    pending = {buffer: Buffer(buffer.name, dt.uint8, (allocated_bytes(buffer),), (1,)) for buffer in temporaries}
    pending |= {buffer: buffer for buffer in outputs}
    for position, launch in enumerate(launches):
        if position == first_write:
            donors = _donors(pending.keys() & temporaries, zip(launches[position:], ending[position:], strict=True))
            yield from (Allocate(memory) for buffer, memory in pending.items() if buffer not in donors)
            yield from (Reuse(buffer, donor) for buffer, donor in donors.items())
            pending.clear()
        yield from (Allocate(pending.pop(buffer)) for buffer in launch.code.buffers if buffer in pending)
        yield launch
        if position < first_write:
            yield from map(Free, ending[position])
    yield from map(Allocate, pending.values())  # the empty outputs, which no kernel writes


def _donors(unallocated: set[Buffer], launches: Iterable[tuple[Launch, Sequence[Buffer]]]) -> dict[Buffer, Buffer]:
    """For each temporary that can reuse another's memory, that one. Each launch comes with those that it uses last."""
    donors = {}
    finished: dict[Index, list[Buffer]] = collections.defaultdict(list)
    for launch, ending in launches:
        for buffer in launch.code.buffers:
            if buffer in unallocated and finished[allocated_bytes(buffer)]:
                donors[buffer] = finished[allocated_bytes(buffer)].pop()
            unallocated.discard(buffer)
        for buffer in ending:
            finished[allocated_bytes(buffer)].append(buffer)
    return donors
