"""`fw.check`: run a call, and compare it with the reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright import reference
from fusewright.api import plain
from fusewright.api.function import reached
from fusewright.api.replay import run_privately
from fusewright.plan.checking import compare
from fusewright.reference.interpreter import Values, widened
from fusewright.runtime import memory
from fusewright.runtime.adapters import layout_of
from fusewright.runtime.stopwatch import Replay


@dataclass(frozen=True)
class CheckReport:
    """`error` is the worst result's relative distance, in the 2-norm, from the same maths in float64 throughout.

    `ran_plain` says whether the results were compared with the plain function's too.
    """

    error: float
    ran_plain: bool = False


def _distance(got: Values, want: Values) -> float:
    with np.errstate(all="ignore"):
        got, want = widened(got).astype(np.float64), want.astype(np.float64)
        finite = np.isfinite(got) & np.isfinite(want)
        scale = np.abs(want[finite]).max(initial=0) or 1.0
        return float(
            np.linalg.norm((got[finite] - want[finite]) / scale) / (np.linalg.norm(want[finite] / scale) or 1.0)
        )


class PrivateCall:
    """A call whose writes go to private copies, and whose new arrays start as poison."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        compiled, args = reached(function, args)
        self.function, self.call = compiled, compiled._call_of(args, kwargs)
        self.bound = compiled._locate(args, kwargs)
        self.binding, self.tensor_views, self.numbers = self.bound
        self.plan, self.device = self.binding.specialization.plan, self.binding.specialization.device
        self.graph, self.layouts = self.plan._graph, [layout_of(tensor_view[0]) for tensor_view in self.tensor_views]

    @functools.cached_property
    def inputs(self) -> list[Values]:
        return [
            memory.download(tensor_view[1], layout)
            for tensor_view, layout in zip(self.tensor_views, self.layouts, strict=True)
        ]

    def expected(self) -> list[reference.Bounds]:
        """The reference's bounds. Get them before running, so that a bad index raises and no GPU assertion fires."""
        return reference.bounds(self.graph, self.inputs, self.binding.symbols)

    def run(self, afterwards: Callable[[Replay], object] = lambda _: None) -> list[Values]:
        """The outputs, then the written arrays. `afterwards` may run the call again, in the same memory."""
        got: list[Values] = []

        def download(replay: Replay, inputs: Sequence[int], new: Sequence[int]) -> None:
            for buffer, pointer in zip(self.plan._executable.outputs, new, strict=False):
                got.append(memory.download(pointer, memory.concrete(buffer, self.binding.symbols, self.device)))
            got.extend(memory.download(inputs[position], self.layouts[position]) for position in self.graph.writes)
            afterwards(replay)

        run_privately(self.binding, self.tensor_views, self.numbers, download)
        return got


def check(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CheckReport:
    """Run the call, and raise MismatchError unless it agrees with the float64 reference and the plain function.

    Exact ops must match to the bit, and the others within their documented error. The call's writes go to
    private copies, so the caller's arrays stay as they were.
    """
    private = PrivateCall(function, args, kwargs)
    expected = private.expected()
    got = private.run()
    compare(private.graph, got, expected)
    ran_plain = plain.compare(private.function, private.call, private.bound, got, expected)
    try:
        unrounded = reference.interpret(private.graph, private.inputs, private.binding.symbols, rounds=False)
    except (IndexError, ZeroDivisionError):  # without rounding, a computed index or divisor came out otherwise
        unrounded = [want.value for want in expected]
    return CheckReport(max(map(_distance, got, unrounded), default=0.0), ran_plain)
