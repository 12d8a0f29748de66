"""A call that can be run again and again: its writes go to private copies, and its new arrays start as poison."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from fusewright.api.specializations import Bound
from fusewright.api.tracing import pointers_of
from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.runtime import memory, stopwatch
from fusewright.runtime.adapters import layout_of
from fusewright.runtime.executable import Empty
from fusewright.runtime.stopwatch import Replay

T = TypeVar("T")


def on_stream(call: Bound, work: Callable[[Empty, int], T]) -> T:
    """Calls `work` with the allocator and the stream that the call's framework would give to its kernels."""
    found = []

    def run(_: Sequence[int], __: Sequence[Any], empty: Empty, stream: int) -> tuple[Any, ...]:
        found.append(work(empty, stream))
        return ()

    call.binding.caller(run, pointers_of(call.tensor_views), call.numbers, call.tensor_views)
    return found[0]


class PrivateCopies:
    """Copies of the arrays at `positions`, with the same strides and alignment. `pointers` has their addresses."""

    def __init__(self, call: Bound, positions: Iterable[int], empty: Empty) -> None:
        self.pointers, self._device = pointers_of(call.tensor_views), call.specialization.device
        self._copies: list[tuple[Any, int, int, int]] = []
        for position in positions:
            key, pointer, *_ = call.tensor_views[position]
            first, end = layout_of(key).span
            array, start = empty((end - first + VECTOR_BYTES,), (1,), dt.uint8)
            dest = start + (pointer + first - start) % VECTOR_BYTES
            self._copies.append((array, dest, pointer + first, end - first))
            self.pointers[position] = dest - first
        self.reset()

    def reset(self) -> None:
        for _, dest, source, size in self._copies:
            memory.copy(dest, source, size, self._device)


def run_privately(call: Bound, use: Callable[[Replay, Sequence[int], Sequence[int]], T]) -> T:
    """Runs the call on private memory, which is freed when `use` returns.

    `use` takes the call that has run once, with the addresses of its inputs and of its outputs.
    """
    binding, numbers, device = call.binding, call.numbers, call.specialization.device

    def run(empty: Empty, stream: int) -> T:
        made = []

        def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: dt.DType) -> tuple[Any, int]:
            made.append(empty(shape, strides, dtype))
            memory.poison(made[-1][1], shape, dtype, device)
            return made[-1]

        def again() -> None:
            arrays = iter(made)
            binding.run(copies.pointers, numbers, lambda *_: next(arrays), stream)

        copies = PrivateCopies(call, call.specialization.plan._graph.writes, poisoned)
        made.clear()
        results = binding.run(copies.pointers, numbers, poisoned, stream) or ()
        outputs = [pointer for x in results for array, pointer in made if array is x]
        return use(Replay(again, copies.reset, device, stream), copies.pointers, outputs)

    return on_stream(call, run)


def microseconds(call: Bound) -> float:
    return run_privately(call, lambda replay, *_: stopwatch.microseconds(replay))
