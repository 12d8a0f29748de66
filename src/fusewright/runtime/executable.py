"""A plan's host side, as straight-line Python: check the guards, allocate, launch."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir.buffer import Buffer
from fusewright.ir.guards import BUILTINS, Guards, Step
from fusewright.ir.index import Index
from fusewright.ir.kernel import KernelCode
from fusewright.runtime import cpu, cuda, nvrtc
from fusewright.runtime.memory import HOST, Device

#: (shape, strides, dtype) -> (a new array, its address)
Empty: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], dt.DType], tuple[Any, int]]
#: (input addresses, the call's Python numbers, empty, stream) -> the outputs, then the reported numbers.
#: It gives None, having done nothing, if the numbers fail a guard.
Run: TypeAlias = Callable[[Sequence[int], Sequence[Any], Empty, int], "tuple[Any, ...] | None"]


class Launch(NamedTuple):
    code: KernelCode
    work: Index  # elements walked


class Signature(NamedTuple):
    """The symbols that a call's Python numbers bind, and Python for the numbers that it gives back."""

    numbers: tuple[str, ...] = ()
    reported: tuple[str, ...] = ()


def _tuple(items: Sequence[object]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _statement(step: Step, failure: str) -> str:
    return f"{step.name} = {step.source}" if step.name else f"if not ({step.source}): {failure}"


@dataclass(frozen=True)
class Executable:
    guards: Guards
    signature: Signature
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    launches: tuple[Launch, ...]

    @functools.cached_property
    def _matcher(self) -> CodeType:
        lines = (_statement(step, "raise LookupError") for step in self.guards.steps)
        return compile("\n".join(lines), "<fusewright guards>", "exec")

    def match(self, given: dict[str, Any]) -> dict[str, Any] | None:
        """Every symbol's value for a call, from those that it gives; None if a guard fails."""
        symbols = BUILTINS | given
        try:
            exec(self._matcher, symbols)
        except LookupError:
            return None
        return symbols

    @functools.cached_property
    def source(self) -> str:
        fixed: dict[str, str] = {}

        def value(text: object) -> str:
            """What depends only on the arrays' layouts is computed once, ahead of the calls."""
            return (
                str(text) if self.guards.is_per_call(str(text)) else fixed.setdefault(str(text), f"fixed{len(fixed)}")
            )

        body = [
            f"{_tuple([buffer.name for buffer in self.inputs])} = pointers",
            f"{_tuple(self.signature.numbers)} = numbers",
            *(_statement(step, "return None") for step in self.guards.steps if self.guards.is_per_call(step.source)),
            *self._launch_lines(value),
            f"return {_tuple([*(f'{buffer.name}_array' for buffer in self.outputs), *self.signature.reported])}",
        ]
        head = [f"{name} = {text}" for text, name in fixed.items()]
        return "\n".join([*head, "def run(pointers, numbers, empty, stream):", *(f"    {line}" for line in body)])

    def _launch_lines(self, value: Callable[[object], str]) -> Iterator[str]:
        def allocation(buffer: Buffer) -> str:
            shape, strides = value(_tuple(buffer.shape)), value(_tuple(buffer.strides))
            return f"{buffer.name}_array, {buffer.name} = empty({shape}, {strides}, {buffer.dtype})"

        yield from map(allocation, self.outputs)
        waiting = {buffer.name: buffer for buffer in self.temporaries}
        last_use = {name: launch for launch in self.launches for name in launch.code.buffers if name in waiting}
        for position, launch in enumerate(self.launches):
            code = launch.code
            yield from (allocation(waiting.pop(name)) for name in code.buffers if name in waiting)
            size = value(code.blocks if code.target.is_gpu else launch.work)
            arguments = [*code.buffers, *(value(argument.source) for argument in code.arguments)]
            yield f"launch{position}(stream, {size}, {', '.join(arguments)})"
            yield from (f"del {name}_array" for name in code.buffers if last_use.get(name) is launch)

    @functools.cached_property
    def binaries(self) -> dict[str, bytes]:
        """By source, so that repeated kernels are built once."""
        codes = {launch.code.source: launch.code for launch in self.launches}

        def build(code: KernelCode) -> bytes:
            return (nvrtc if code.target.is_gpu else cpu).build(code)  # type: ignore[no-any-return]

        if len(codes) < 2:
            return {source: build(code) for source, code in codes.items()}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return dict(zip(codes, pool.map(build, codes.values()), strict=True))

    def load(self, device: Device) -> Callable[[dict[str, Any]], Run]:
        """Compile, and return a function that binds the symbols from `match`."""
        names: dict[str, Any] = dict(dt.DTYPES)
        for position, (code, _) in enumerate(self.launches):
            binary = self.binaries[code.source]
            launch = cpu.launcher(code, binary) if device == HOST else cuda.launcher(code, binary, device.number)
            names[f"launch{position}"] = launch
        host = compile(self.source, "<fusewright plan>", "exec")

        def bind(symbols: dict[str, Any]) -> Run:
            scope = symbols | names
            exec(host, scope)
            run: Run = scope["run"]
            return run

        return bind
