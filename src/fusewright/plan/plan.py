"""A plan: the kernels for one graph, valid for every call within its guards."""

from __future__ import annotations

import functools
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Graph
from fusewright.ir.kernel import KernelCode
from fusewright.ir.target import Target
from fusewright.reference import interpret
from fusewright.runtime import cpu
from fusewright.runtime.executable import Empty, Executable, Run
from fusewright.runtime.memory import HOST, Device, Layout, view
from fusewright.schedule import Schedule, text


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. `ops` are what it fused; `bytes_moved` is its least traffic, at the sizes it was planned for."""

    name: str
    source: str = field(repr=False)
    ops: tuple[str, ...]
    bytes_moved: int
    _pattern: str = field(repr=False)
    _boundaries: tuple[str, ...] = field(repr=False)
    _code: KernelCode = field(repr=False)
    _schedule: Schedule | None = field(repr=False)  # None for a template
    _number: int | None = field(repr=False)  # in the automatic plan; None if the schedule is the whole function's

    @property
    def schedule(self) -> str:
        """Python that defines `schedule(s)`, which takes this kernel's scheduling steps. `fw.jit` accepts it."""
        if self._schedule is None:
            return f"# This kernel is the {self._pattern} template, which takes no scheduling steps.\n"
        attached = "schedule" if self._number is None else f"{{{self._number}: schedule}}"
        return text.python(self._schedule, f"Edit this, and pass it as fw.jit(function, schedule={attached}).")


def _bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.4g} {unit}"
        count /= 1000
    return f"{count:.4g} GB"


def concrete(buffer: Buffer, symbols: dict[str, Any], device: Device) -> Layout:
    shape, strides = (tuple(ix.evaluate(x, symbols) for x in part) for part in (buffer.shape, buffer.strides))
    return Layout(buffer.dtype, shape, strides, device, buffer.alignment)


@functools.cache
def _warn_no_compiler() -> None:
    warnings.warn(
        "fusewright found no C++ compiler, so CPU arrays run on its slow NumPy reference. "
        "Install g++ or clang++, or name one in $CXX.",
        RuntimeWarning,
        stacklevel=2,
    )


class Plan:
    """The kernels that a call runs, in order. Print it to see what each fused, and why they are apart."""

    def __init__(self, kernels: tuple[Kernel, ...], graph: Graph, target: Target, executable: Executable) -> None:
        self.kernels = kernels
        self._graph, self._target, self._executable = graph, target, executable
        self._loaded: dict[Device, Callable[[dict[str, Any]], Run]] = {}

    def __repr__(self) -> str:
        count, total = len(self.kernels), sum(kernel.bytes_moved for kernel in self.kernels)
        return f"Plan for {self._target}: {count} kernel{'s' * (count != 1)}, {_bytes(total)} moved"

    def __str__(self) -> str:
        guards, lines = self._executable.guards, [repr(self)]
        for role, buffers in (("planned for", self._graph.inputs), ("returns", self._executable.outputs)):
            if buffers:
                lines.append(f"  {role} {', '.join(f'{b.dtype}{list(map(guards.value, b.shape))}' for b in buffers)}")
        for position, kernel in enumerate(self.kernels):
            code = kernel._code
            threads = f" of {code.threads[0]}x{code.threads[1]} threads" if self._target.is_gpu else ""
            lines += [
                f"  kernel {position}: {kernel.name}",
                f"    fuses {', '.join(kernel.ops)}",
                f"    moves {_bytes(kernel.bytes_moved)}",
                f"    runs a {kernel._pattern} schedule in {guards.value(code.blocks)} blocks{threads}",
                *(textwrap.indent(reason, "    ") for reason in kernel._boundaries),
            ]
        return "\n".join(lines)

    def _bind(self, symbols: dict[str, Any], device: Device) -> Run:
        """The plan as a function of addresses, for calls with these layouts. Compiles on first use."""
        if device == HOST and self.kernels and cpu.compiler() is None:
            _warn_no_compiler()
            return functools.partial(self._interpret, symbols)
        if device not in self._loaded:
            self._loaded[device] = self._executable.load(device)
        return self._loaded[device](symbols)

    def _interpret(
        self, bound: dict[str, Any], pointers: Sequence[int], numbers: Sequence[Any], empty: Empty, _: int
    ) -> tuple[Any, ...] | None:
        executable, graph = self._executable, self._graph
        symbols = executable.match(bound | dict(zip(executable.signature.numbers, numbers, strict=True)))
        if symbols is None:
            return None
        inputs = [
            view(pointer, concrete(buffer, symbols, HOST))
            for pointer, buffer in zip(pointers, graph.inputs, strict=True)
        ]
        results = [value.copy() for value in interpret(graph, inputs, symbols)]
        outputs, places = [], []
        for layout in (concrete(buffer, symbols, HOST) for buffer in executable.outputs):
            array, pointer = empty(layout.shape, layout.strides, layout.dtype)
            outputs.append(array)
            places.append(view(pointer, layout))
        for place, value in zip(places + [inputs[position] for position in graph.writes], results, strict=True):
            place[...] = value
        return (*outputs, *(eval(source, symbols) for source in executable.signature.reported))
