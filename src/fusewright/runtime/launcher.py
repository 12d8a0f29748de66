"""Prints a host program as straight-line Python, which is faster for a warm call than interpreting its steps.

The text holds only numbers, operators and names that are generated here. Symbols' names, dtypes and kernels reach the
code as objects in its globals, so no string from a saved file can become code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import TensorMap
from fusewright.ir.guards import Guards
from fusewright.ir.host import Check, Define, Value
from fusewright.runtime.host_program import Allocate, Free, Launch, Reuse, Step, checked_layout, map_layout
from fusewright.runtime.memory import Device
from fusewright.system.frames import with_room_for_calls

#: (shape, strides, dtype) -> (a new array, its address)
Empty: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], dt.DType], tuple[Any, int]]
#: (input addresses, the call's Python numbers, empty, stream) -> the outputs, then the numbers that the call returns.
#: It returns None, having done nothing, if the call's numbers fail a guard.
Run: TypeAlias = Callable[[Sequence[int], Sequence[Any], Empty, int], "tuple[Any, ...] | None"]
Symbols: TypeAlias = dict[str, Any]


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _function(head: str, body: Iterable[str]) -> str:
    return "\n    ".join([head, *body])


class _Printer:
    """`lines` get a line that loads each symbol from the dict `symbols` before its first use."""

    def __init__(self) -> None:
        self.globals, self.lines = dict(host.NAMESPACE), list[str]()
        self.variables: dict[str, str] = {}

    def constant(self, value: object) -> str:
        name = f"c{len(self.globals)}"
        self.globals[name] = value
        return name

    def assigned(self, symbol: str) -> str:
        return self.variables.setdefault(symbol, f"x{len(self.variables)}")

    def variable(self, symbol: str) -> str:
        if symbol not in self.variables:
            self.lines.append(f"{self.assigned(symbol)} = symbols[{self.constant(symbol)}]")
        return self.variables[symbol]

    def python(self, value: Value) -> str:
        return host.python(value, self.variable)

    def guard(self, step: Check | Define) -> str:
        value = self.python(step.value)
        return f"{self.assigned(step.name)} = {value}" if isinstance(step, Define) else f"if not ({value}): return None"


def matcher(guards: Guards) -> Callable[[Symbols], Symbols | None]:
    """A function from the symbols that a call gives to all of its symbols, or to None if a check fails."""
    out = _Printer()
    for step in guards.steps:
        out.lines.append(out.guard(step))
    defined = ", ".join(f"{out.constant(name)}: {out.variable(name)}" for name in guards.definitions)
    source = _function("def match(symbols):", [*out.lines, f"return symbols | {{{defined}}}"])
    exec(compile(source, "<fusewright guards>", "exec"), out.globals)
    match: Callable[[Symbols], Symbols | None] = out.globals["match"]
    return match


class LauncherPrinter(_Printer):
    """Prints the function `run`. What depends only on the arrays' layouts goes to `lines`, which run once for them."""

    def __init__(
        self, inputs: Sequence[Buffer], numbers: Sequence[str], device: Device, binaries: Mapping[str, bytes]
    ) -> None:
        super().__init__()
        self._device, self._binaries, self._per_call = device, binaries, set(numbers)
        self._addresses: dict[str, str] = {}
        self._hoisted: dict[str, str] = {}
        self._body = [
            f"{_tuple(map(self._address, inputs))} = pointers",
            f"{_tuple(map(self.assigned, numbers))} = numbers",
        ]
        self.globals["clear"] = functools.partial(device.backend.clear, device.number)
        self.globals["tensor_map"] = functools.partial(device.backend.tensor_map, device.number)

    def _address(self, buffer: Buffer) -> str:
        return self._addresses.setdefault(buffer.name, f"buffer{len(self._addresses)}")

    def _array(self, buffer: Buffer) -> str:
        return f"{self._address(buffer)}_array"

    def _is_per_call(self, value: Value | tuple[Any, ...]) -> bool:
        if isinstance(value, tuple):
            return any(map(self._is_per_call, value))
        return not self._per_call.isdisjoint(host.symbols(value))

    def _inline(self, value: Value | tuple[Any, ...]) -> str:
        return _tuple(map(self._inline, value)) if isinstance(value, tuple) else self.python(value)

    def _value(self, value: Value | tuple[Any, ...]) -> str:
        """Python for a value, or for nested tuples of values."""
        text = self._inline(value)
        if isinstance(value, int) or (self._per_call and self._is_per_call(value)):
            return text
        return text if text.isidentifier() else self._hoisted.setdefault(text, f"fixed{len(self._hoisted)}")

    def _parameter(self, buffer: Buffer) -> str:
        if not self._device.backend.checks_bounds:
            return self._address(buffer)
        return _tuple([self._address(buffer), *map(self._value, checked_layout(buffer))])

    def _tensor_map(self, found: TensorMap) -> str:
        size, layout = found.buffer.dtype.itemsize, self._value(map_layout(found))
        return f"tensor_map({self._address(found.buffer)} + ({self._value(found.offset * size)}), {layout})"

    def _statements(self, step: Step) -> Iterator[str]:
        match step:
            case Allocate(buffer):
                layout = f"{self._value(buffer.shape)}, {self._value(buffer.strides)}, {self.constant(buffer.dtype)}"
                yield f"{self._array(buffer)}, {self._address(buffer)} = empty({layout})"
            case Reuse(buffer, donor):
                yield f"{self._address(buffer)} = {self._address(donor)}"
            case Free(buffer):
                yield f"del {self._array(buffer)}"
            case Launch(code):
                if code.scratch:
                    size = self._value(code.scratch.size * code.scratch.dtype.itemsize)
                    clear = f"clear({self._address(code.scratch)}, {size}, stream)"
                    yield f"if {self._value(code.uses_scratch)}: {clear}"
                launch = self._device.backend.launcher(code, self._binaries[code.source], self._device.number)
                parameters = [
                    self._value(step.size),
                    *map(self._parameter, code.buffers),
                    *(self._value(argument.value) for argument in code.arguments),
                    *map(self._tensor_map, code.maps),
                ]
                yield f"{self.constant(launch)}(stream, {', '.join(parameters)})"

    def binder(
        self, guards: Guards, steps: Iterable[Step], outputs: Sequence[Buffer], reported: Sequence[Value]
    ) -> Callable[[Symbols], Run]:
        """A function from the symbols that `matcher` gave for some layouts to the `Run` for those layouts."""
        for guard in guards.steps:
            if self._is_per_call(guard.value):
                self._body.append(self.guard(guard))
                if isinstance(guard, Define):
                    self._per_call.add(guard.name)
        self._body += (statement for step in steps for statement in self._statements(step))
        self._body.append(f"return {_tuple([*map(self._array, outputs), *map(self._value, reported)])}")
        hoisted = (f"{name} = {text}" for text, name in self._hoisted.items())
        source = "\n".join([*self.lines, *hoisted, _function("def run(pointers, numbers, empty, stream):", self._body)])
        program, names = compile(source, "<fusewright plan>", "exec"), self.globals
        statements = len(self._body)

        def bind(symbols: Symbols) -> Run:
            scope: dict[str, Any] = names | {"symbols": symbols}
            exec(program, scope)
            return with_room_for_calls(scope["run"], statements)

        return bind
