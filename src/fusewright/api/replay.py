"""A call that can be run again and again: its writes go to private copies, and its new arrays start as poison."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fusewright.api.specializations import Binding
from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.runtime import memory
from fusewright.runtime.adapters import TensorView, layout_of
from fusewright.runtime.executable import Empty
from fusewright.runtime.memory import Device
from fusewright.runtime.stopwatch import Replay

#: Takes a call that has run once, with the addresses of its inputs and of its outputs.
Use = Callable[[Replay, Sequence[int], Sequence[int]], object]


class Twins:
    """A call's `pointers`, where those at `positions` are of copies with the same strides and alignment."""

    def __init__(
        self,
        given: Sequence[int],
        tensor_views: Sequence[TensorView],
        positions: Iterable[int],
        empty: Empty,
        device: Device,
    ) -> None:
        self.pointers, self._device = list(given), device
        self._copies: list[tuple[Any, int, int, int]] = []
        for position in positions:
            first, end = layout_of(tensor_views[position][0]).span
            array, start = empty((end - first + VECTOR_BYTES,), (1,), dt.uint8)
            twin = start + (given[position] + first - start) % VECTOR_BYTES
            self._copies.append((array, twin, given[position] + first, end - first))
            self.pointers[position] = twin - first
        self.reset()

    def reset(self) -> None:
        for _, twin, source, size in self._copies:
            memory.copy(twin, source, size, self._device)


def run_privately(binding: Binding, tensor_views: Sequence[TensorView], numbers: Sequence[Any], use: Use) -> None:
    """Runs the call on private memory and passes it to `use`. That memory is freed when `use` returns."""
    device = binding.specialization.device

    def call(given: Sequence[int], numbers: Sequence[Any], empty: Empty, stream: int) -> tuple[Any, ...]:
        made = []

        def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: dt.DType) -> tuple[Any, int]:
            made.append(empty(shape, strides, dtype))
            memory.poison(made[-1][1], shape, dtype, device)
            return made[-1]

        def again() -> None:
            arrays = iter(new)
            binding.run(twins.pointers, numbers, lambda *_: next(arrays), stream)

        twins = Twins(given, tensor_views, binding.specialization.plan._graph.writes, poisoned, device)
        copies = len(made)
        results = binding.run(twins.pointers, numbers, poisoned, stream) or ()
        new = made[copies:]
        use(
            Replay(again, twins.reset, device, stream),
            twins.pointers,
            [pointer for x in results for array, pointer in new if array is x],
        )
        return ()

    binding.caller(call, [tensor_view[1] for tensor_view in tensor_views], numbers, list(tensor_views))
