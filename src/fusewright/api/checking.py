"""`fw.check`: run a call, and compare it with the reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright import reference
from fusewright.api.function import Function
from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import MismatchError
from fusewright.plan.plan import concrete
from fusewright.reference.interpreter import Values, widened
from fusewright.runtime import memory
from fusewright.runtime.adapters import layout_of
from fusewright.runtime.executable import Empty
from fusewright.runtime.stopwatch import Replay


@dataclass(frozen=True)
class CheckReport:
    """`error` is the worst result's relative distance, in the 2-norm, from the same maths in float64 throughout."""

    error: float


def _compare(name: str, got: Values, want: reference.Bounds) -> None:
    wrong = ~want.admits(got)
    if wrong.any():
        place = tuple(int(i) for i in np.argwhere(wrong)[0])
        allowed = "" if want.exact else f" (rounding allows {want.low[place]} to {want.high[place]})"
        raise MismatchError(
            f"{name} differs from the reference in {wrong.sum()} of {wrong.size} elements: at {place} it is "
            f"{got[place]}, not {want.value[place]}{allowed}. This is a bug in fusewright; please report it."
        )


def _distance(got: Values, want: Values) -> float:
    with np.errstate(all="ignore"):
        got, want = widened(got).astype(np.float64), want.astype(np.float64)
        finite = np.isfinite(got) & np.isfinite(want)
        scale = np.abs(want[finite]).max(initial=0) or 1.0
        return float(
            np.linalg.norm((got[finite] - want[finite]) / scale) / (np.linalg.norm(want[finite] / scale) or 1.0)
        )


class Rehearsal:
    """A call whose writes go to private copies, and whose new arrays start as poison."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        wrapper: Any = function if hasattr(type(function), "_unwrapped") else Function(function)
        compiled, args = wrapper._unwrapped(args)
        self.binding, self.loans, self.numbers = compiled._locate(args, kwargs)
        self.plan, self.device = self.binding.variant.plan, self.binding.variant.device
        self.graph, self.layouts = self.plan._graph, [layout_of(loan[0]) for loan in self.loans]

    @functools.cached_property
    def inputs(self) -> list[Values]:
        return [memory.download(loan[1], layout) for loan, layout in zip(self.loans, self.layouts, strict=True)]

    def expected(self) -> list[reference.Bounds]:
        """Ask before running, so that a bad index raises instead of asserting on the GPU."""
        return reference.bounds(self.graph, self.inputs, self.binding.symbols)

    def run(self, afterwards: Callable[[Replay], object] = lambda _: None) -> list[Values]:
        """The outputs, then the written arrays. `afterwards` may run the call again, in the same memory."""
        got: list[Values] = []

        def call(given: Sequence[int], numbers: Sequence[Any], empty: Empty, stream: int) -> tuple[Any, ...]:
            pointers, made = list(given), []
            copies: list[tuple[int, int, int]] = []

            def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: dt.DType) -> tuple[Any, int]:
                made.append(empty(shape, strides, dtype))
                memory.poison(made[-1][1], shape, dtype, self.device)
                return made[-1]

            def reset() -> None:
                for twin, source, size in copies:
                    memory.copy(twin, source, size, self.device)

            for position in self.graph.writes:  # a copy with the same strides and alignment
                first, end = self.layouts[position].span
                _, start = poisoned((end - first + VECTOR_BYTES,), (1,), dt.uint8)
                twin = start + (given[position] + first - start) % VECTOR_BYTES
                copies.append((twin, given[position] + first, end - first))
                pointers[position] = twin - first
            reset()
            self.binding.run(pointers, numbers, poisoned, stream)
            new = made[len(copies) :]
            for buffer, (_, pointer) in zip(self.plan._executable.outputs, new, strict=False):
                got.append(memory.download(pointer, concrete(buffer, self.binding.symbols, self.device)))
            got.extend(memory.download(pointers[position], self.layouts[position]) for position in self.graph.writes)

            def again() -> None:
                arrays = iter(new)
                self.binding.run(pointers, numbers, lambda *_: next(arrays), stream)

            afterwards(Replay(again, reset, self.device, stream))
            return ()

        self.binding.caller(call, [loan[1] for loan in self.loans], self.numbers, self.loans)
        return got

    def compare(self, got: Sequence[Values], expected: Sequence[reference.Bounds]) -> None:
        graph = self.graph
        names = [*(f"result {i}" for i in range(len(graph.outputs))), *(f"written array {i}" for i in graph.writes)]
        for name, value, want in zip(names, got, expected, strict=True):
            _compare(name, value, want)


def check(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CheckReport:
    """Run the call, and raise MismatchError unless it agrees with the float64 reference.

    Exact ops must match to the bit, and the others within their documented error. The call's writes go to
    private copies, so the caller's arrays stay as they were.
    """
    rehearsal = Rehearsal(function, args, kwargs)
    expected = rehearsal.expected()
    got = rehearsal.run()
    rehearsal.compare(got, expected)
    try:
        unrounded = reference.interpret(rehearsal.graph, rehearsal.inputs, rehearsal.binding.symbols, rounds=False)
    except (IndexError, ZeroDivisionError):  # without rounding, a computed index or divisor came out otherwise
        unrounded = [want.value for want in expected]
    return CheckReport(max(map(_distance, got, unrounded), default=0.0))
