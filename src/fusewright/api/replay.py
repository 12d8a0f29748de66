"""A call that can be run again and again: its writes go to private copies, and its new arrays start as poison."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from fusewright.api.specializations import Bound
from fusewright.api.tracing import pointers_of
from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.runtime import memory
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


class Twins:
    """A call's `pointers`, where those at `positions` are of copies with the same strides and alignment."""

    def __init__(self, call: Bound, positions: Iterable[int], empty: Empty) -> None:
        self.pointers, self._device = pointers_of(call.tensor_views), call.specialization.device
        self._copies: list[tuple[Any, int, int, int]] = []
        for position in positions:
            key, pointer, *_ = call.tensor_views[position]
            first, end = layout_of(key).span
            array, start = empty((end - first + VECTOR_BYTES,), (1,), dt.uint8)
            twin = start + (pointer + first - start) % VECTOR_BYTES
            self._copies.append((array, twin, pointer + first, end - first))
            self.pointers[position] = twin - first
        self.reset()

    def reset(self) -> None:
        for _, twin, source, size in self._copies:
            memory.copy(twin, source, size, self._device)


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
            arrays = iter(new)
            binding.run(twins.pointers, numbers, lambda *_: next(arrays), stream)

        twins = Twins(call, call.specialization.plan._graph.writes, poisoned)
        copies = len(made)
        results = binding.run(twins.pointers, numbers, poisoned, stream) or ()
        new = made[copies:]
        outputs = [pointer for x in results for array, pointer in new if array is x]
        return use(Replay(again, twins.reset, device, stream), twins.pointers, outputs)

    return on_stream(call, run)
