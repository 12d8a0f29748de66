"""Traced values that a function stored outside itself. They become results of the call, and are then made real."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.ir.errors import TracingError
from fusewright.ir.nodes import Broadcast, Copy, Node, Permute, Reshape, Slice
from fusewright.ops import number
from fusewright.ops.array import Array, Storage
from fusewright.ops.trace import current, guards


def _on_real_arrays(view: Node) -> Callable[[Any], Any]:
    """A function that takes the same view of a real array, with that array's library and at this call's sizes."""
    shape = tuple(map(guards().value, view.shape))
    if isinstance(view, Slice):
        starts = map(guards().value, view.starts)
        runs = [range(start, start + n * step, step) for start, step, n in zip(starts, view.steps, shape, strict=True)]
        key = tuple(slice(run.start, run.stop if run.stop >= 0 else None, run.step) for run in runs)
        return lambda x: x[key]
    if isinstance(view, Permute):
        return lambda x: x.permute(view.axes) if hasattr(x, "permute") else x.transpose(view.axes)
    if isinstance(view, Broadcast):
        return lambda x: x.expand(shape) if hasattr(x, "expand") else np.broadcast_to(x, shape)
    if isinstance(view, Reshape):
        return lambda x: x.reshape(shape)
    if isinstance(view, Copy):
        return lambda x: x.detach()
    raise TracingError(
        "the function stored a view whose place depends on an array's value, and only the kernels know that. "
        "Store a copy of it."
    )


class Escapes:
    """A stored view stays a view of its base, so that later writes to either reach the other."""

    def __init__(self) -> None:
        self.bases: list[Array] = []
        self._positions: dict[Storage, int] = {}
        self._found: dict[int, tuple[Array, int, list[Callable[[Any], Any]]]] = {}

    def add(self, traced: Any) -> Any:
        """A number is real at once, since this trace is for one call."""
        if traced._trace is not current():
            return traced
        if isinstance(traced, number.Number):
            value, dtype = number.hint(traced), number.dtype_of(traced)
            return number.typed(value, dtype) if dtype else value
        if traced.storage not in self._positions:
            self._positions[traced.storage] = len(self.bases)
            self.bases.append(Array(traced.storage))
        self._found[id(traced)] = traced, self._positions[traced.storage], list(map(_on_real_arrays, traced.views))
        return traced

    def real(self, traced: Any, bases: Sequence[Any]) -> Any:
        if id(traced) not in self._found:
            return traced
        _, position, views = self._found[id(traced)]
        array = bases[position]
        for view in views:
            array = view(array)
        return array[()] if traced.is_scalar and isinstance(array, np.ndarray) else array
