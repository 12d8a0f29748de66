"""Comparing a run with the reference: for `fw.check`, and for each plan's first run under FUSEWRIGHT_CHECK=1."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright import reference
from fusewright.explain.summary import PlanSummary
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import Attention
from fusewright.ir.errors import FusewrightError, MismatchError
from fusewright.ir.graph import Graph, toposort
from fusewright.reference.interpreter import Values
from fusewright.runtime import memory
from fusewright.runtime.executable import Empty, Run
from fusewright.runtime.memory import Device, concrete

#: The most elements in a checked value, since the reference holds several float64 arrays of that size.
MOST_CHECKED = 2**27


def compare(graph: Graph, got: Sequence[Values], expected: Sequence[reference.Bounds]) -> None:
    """Raises MismatchError unless each value is within its bounds. Both list the outputs, then the written arrays."""
    names = [*(f"result {i}" for i in range(len(graph.outputs))), *(f"written array {i}" for i in graph.writes)]
    for name, value, want in zip(names, got, expected, strict=True):
        if (wrong := ~want.admits(value)).any():
            place = tuple(int(i) for i in np.argwhere(wrong)[0])
            allowed = "" if want.exact else f" (rounding allows {want.low[place]} to {want.high[place]})"
            raise MismatchError(
                f"{name} differs from the reference in {wrong.sum()} of {wrong.size} elements: at {place} it is "
                f"{value[place]}, not {want.value[place]}{allowed}. This is a bug in fusewright; please report it."
            )


class Witness:
    """One run of a plan, with a copy of what it was given."""

    def __init__(self, plan: PlanSummary, symbols: dict[str, Any], device: Device, pointers: Sequence[int]) -> None:
        self.plan, self.symbols, self.device, self._pointers = plan, symbols, device, pointers
        graph = plan._graph
        self.layouts = {at: concrete(graph.inputs[at], symbols, device) for at in sorted(graph.used)}
        self.inputs: dict[int, Values] = {}

    def obstacle(self) -> str | None:
        """Why the run cannot be checked, if it cannot."""
        shapes = (x.spec.grid if isinstance(x, Attention) else x.shape for x in toposort(self.plan._graph.results))
        largest = max((math.prod(ix.evaluate(x, self.symbols) for x in shape) for shape in shapes), default=0)
        if largest > MOST_CHECKED:
            return f"a value has {largest} elements, and the reference takes {MOST_CHECKED}. Use smaller arrays"
        for at, layout in self.layouts.items():
            first, end = layout.span
            if end and not memory.is_mapped(self._pointers[at] + first, self._pointers[at] + end, self.device):
                return "it is not known how far an address reaches. Pass an array"
        return None

    def expected(self) -> list[reference.Bounds] | None:
        """The reference's bounds. None if it meets a bad value, such as an index, which the kernels will report."""
        self.inputs = {at: memory.download(self._pointers[at], layout) for at, layout in self.layouts.items()}
        every = [self.inputs.get(at, np.zeros(())) for at in range(len(self._pointers))]
        try:
            return reference.bounds(self.plan._graph, every, self.symbols)
        except FusewrightError:
            return None

    def verified(
        self, expected: Sequence[reference.Bounds], run: Run, numbers: Sequence[Any], empty: Empty, stream: int
    ) -> tuple[Any, ...] | None:
        """Runs with poisoned new arrays, and compares. On a mismatch, the written arrays get their old values back."""
        graph, made = self.plan._graph, []

        def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: dt.DType) -> tuple[Any, int]:
            made.append(empty(shape, strides, dtype))
            memory.poison(made[-1][1], shape, dtype, self.device)
            return made[-1]

        if (results := run(self._pointers, numbers, poisoned, stream)) is None:
            return None
        addresses = {id(array): pointer for array, pointer in made}
        pairs = zip(results, self.plan._executable.outputs, strict=False)
        got = [memory.download(addresses[id(x)], concrete(buffer, self.symbols, self.device)) for x, buffer in pairs]
        got += (memory.download(self._pointers[at], self.layouts[at]) for at in graph.writes)
        try:
            compare(graph, got, expected)
        except MismatchError:
            for at in graph.writes:
                memory.overwrite(self._pointers[at], self.layouts[at], self.inputs[at])
            raise
        return results
