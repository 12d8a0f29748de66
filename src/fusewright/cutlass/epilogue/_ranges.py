"""Range analysis for an epilogue's integers. CUTLASS computes with them in `element_compute`, so they must not wrap."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusewright.cutlass._elements import magnitude
from fusewright.cutlass.epilogue import _ops
from fusewright.cutlass.epilogue._source import Key, Step
from fusewright.ir import dtypes as dt
from fusewright.ops import casts
from fusewright.ops.array import Array

#: A sum is assumed to have no more terms than this.
_MOST_TERMS = 2**31
#: For each function whose result can outgrow its operands' dtype, its greatest magnitude from theirs.
_GROWTH: dict[Callable[..., Any], Callable[..., int]] = {
    operator.add: operator.add,
    operator.sub: operator.add,
    operator.mul: operator.mul,
    operator.neg: operator.pos,
    _ops.multiply_add: _ops.multiply_add,
    _ops.sum: lambda bound: bound * _MOST_TERMS,
}


class IntegerRanges:
    """Keeps a bound on the magnitude of each integer value."""

    def __init__(self, inputs: Mapping[str, Any], numbers: Mapping[Key, int | float]) -> None:
        self._bounds: dict[Key, int] = {key: abs(x) for key, x in numbers.items() if isinstance(x, int)}
        for name, x in inputs.items():
            dtype = x.dtype if isinstance(x, Array) else dt.int32
            if dtype.kind != "f":
                self._bounds[name] = magnitude(dtype)

    def widened(self, key: Key, step: Step, operands: Sequence[Array]) -> list[Array]:
        """Converts a step's operands to a dtype in which its result cannot overflow."""
        floats = [x.dtype for x in operands if x.dtype.kind == "f"]
        if floats:
            dtype = dt.float64 if dt.float64 in floats else dt.float32
        else:
            bounds = [self._bounds[operand] for operand in step.operands]
            self._bounds[key] = max(bounds)
            if step.function not in _GROWTH:
                return list(operands)
            bound = self._bounds[key] = max(*bounds, _GROWTH[step.function](*bounds))
            dtype = dt.int32 if bound < 2**31 else dt.int64 if bound < 2**63 else dt.float64
        return [casts.convert(x, dtype) for x in operands]
