"""With no C++ compiler, the reference runs in place of a CPU plan's kernels."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from fusewright.backends.cpu.compiler import INSTALL
from fusewright.ir import host
from fusewright.ir.graph import Graph
from fusewright.reference import interpret
from fusewright.runtime.executable import Empty, Executable, Run
from fusewright.runtime.memory import HOST, concrete, view


@functools.cache
def _warn() -> None:
    message = f"fusewright found no C++ compiler, so CPU arrays run on its slow NumPy reference. {INSTALL}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def interpreted(graph: Graph, executable: Executable, bound: dict[str, Any]) -> Run:
    def run(pointers: Sequence[int], numbers: Sequence[Any], empty: Empty, _: int) -> tuple[Any, ...] | None:
        if (symbols := executable.with_numbers(bound, numbers)) is None:
            return None
        pairs = zip(pointers, graph.inputs, strict=True)
        inputs = [view(pointer, concrete(buffer, symbols, HOST)) for pointer, buffer in pairs]
        results = [value.copy() for value in interpret(graph, inputs, symbols)]
        layouts = [concrete(buffer, symbols, HOST) for buffer in executable.outputs]
        outputs = [empty(layout.shape, layout.strides, layout.dtype) for layout in layouts]
        places = [view(pointer, layout) for (_, pointer), layout in zip(outputs, layouts, strict=True)]
        for place, value in zip(places + [inputs[position] for position in graph.writes], results, strict=True):
            place[...] = value
        return (*(array for array, _ in outputs), *(host.evaluate(x, symbols) for x in executable.signature.reported))

    _warn()
    return run
