"""A call that can be run again and again: its writes go to private copies, and its new arrays start as poison."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusewright.api.variants import Binding
from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.runtime import memory
from fusewright.runtime.adapters import Loan, layout_of
from fusewright.runtime.executable import Empty
from fusewright.runtime.stopwatch import Replay

#: Takes a call that has run once, with the addresses of its inputs and of its outputs.
Use = Callable[[Replay, Sequence[int], Sequence[int]], object]


def run_privately(binding: Binding, loans: Sequence[Loan], numbers: Sequence[Any], use: Use) -> None:
    """The memory is gone when `use` has returned."""
    device = binding.variant.device

    def call(given: Sequence[int], numbers: Sequence[Any], empty: Empty, stream: int) -> tuple[Any, ...]:
        pointers, made = list(given), []
        copies: list[tuple[int, int, int]] = []

        def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: dt.DType) -> tuple[Any, int]:
            made.append(empty(shape, strides, dtype))
            memory.poison(made[-1][1], shape, dtype, device)
            return made[-1]

        def reset() -> None:
            for twin, source, size in copies:
                memory.copy(twin, source, size, device)

        def again() -> None:
            arrays = iter(new)
            binding.run(pointers, numbers, lambda *_: next(arrays), stream)

        for position in binding.variant.plan._graph.writes:  # a copy with the same strides and alignment
            first, end = layout_of(loans[position][0]).span
            _, start = poisoned((end - first + VECTOR_BYTES,), (1,), dt.uint8)
            twin = start + (given[position] + first - start) % VECTOR_BYTES
            copies.append((twin, given[position] + first, end - first))
            pointers[position] = twin - first
        reset()
        results = binding.run(pointers, numbers, poisoned, stream) or ()
        new = made[len(copies) :]
        use(
            Replay(again, reset, device, stream),
            pointers,
            [pointer for x in results for array, pointer in new if array is x],
        )
        return ()

    binding.caller(call, [loan[1] for loan in loans], numbers, list(loans))
