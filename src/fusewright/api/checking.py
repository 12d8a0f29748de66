"""`fw.check`: run a call, and compare it with the reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright import reference
from fusewright.api.function import Function, _Method
from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import MismatchError
from fusewright.plan.plan import concrete
from fusewright.reference.interpreter import Values, widened
from fusewright.runtime import memory
from fusewright.runtime.adapters import layout_of
from fusewright.runtime.executable import Empty

_POISON = 0xFF  # NaN in every float format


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


def check(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CheckReport:
    """Run the call, and raise MismatchError unless it agrees with the float64 reference.

    Exact ops must match to the bit, and the others within their documented error. The call's writes go to
    private copies, so the caller's arrays stay as they were.
    """
    if isinstance(function, _Method):
        return check(function.function, function.instance, *args, **kwargs)
    compiled = function if isinstance(function, Function) else Function(function)
    key, loans, numbers = compiled._scan(args, kwargs)
    binding, loans = compiled._find(key, loans, numbers, args, kwargs)
    plan, device, symbols = binding.variant.plan, binding.variant.device, binding.symbols
    graph, layouts = plan._graph, [layout_of(loan[0]) for loan in loans]
    inputs = [memory.download(loan[1], layout) for loan, layout in zip(loans, layouts, strict=True)]
    got: list[Values] = []

    def run(pointers: Sequence[int], numbers: Sequence[Any], empty: Empty, stream: int) -> tuple[Any, ...]:
        pointers, made = list(pointers), []

        def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: dt.DType) -> tuple[Any, int]:
            made.append(empty(shape, strides, dtype))
            poison = np.full(int(np.prod(shape)) * dtype.itemsize, _POISON, np.uint8)
            memory.copy(made[-1][1], poison.ctypes.data, poison.size, device)
            return made[-1]

        for position in graph.writes:  # a copy with the same strides and alignment
            first, end = layouts[position].span
            _, start = poisoned((end - first + VECTOR_BYTES,), (1,), dt.uint8)
            twin = start + (pointers[position] + first - start) % VECTOR_BYTES
            memory.copy(twin, pointers[position] + first, end - first, device)
            pointers[position] = twin - first
        binding.run(pointers, numbers, poisoned, stream)
        for buffer, (_, pointer) in zip(plan._executable.outputs, made[len(graph.writes) :], strict=False):
            got.append(memory.download(pointer, concrete(buffer, symbols, device)))
        got.extend(memory.download(pointers[position], layouts[position]) for position in graph.writes)
        return ()

    expected = reference.bounds(graph, inputs, symbols)  # first, so that a bad index raises instead of asserting
    binding.caller(run, [loan[1] for loan in loans], numbers, loans)
    names = [*(f"result {i}" for i in range(len(graph.outputs))), *(f"written array {i}" for i in graph.writes)]
    for name, value, want in zip(names, got, expected, strict=True):
        _compare(name, value, want)
    try:
        unrounded = reference.interpret(graph, inputs, symbols, rounds=False)
    except (IndexError, ZeroDivisionError):  # without rounding, a computed index or divisor came out otherwise
        unrounded = [want.value for want in expected]
    return CheckReport(max(map(_distance, got, unrounded), default=0.0))
