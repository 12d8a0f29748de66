"""A plan's host side, as straight-line Python: check the guards, allocate, launch."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from fusewright.backends import emulator
from fusewright.backends.cpu import compiler
from fusewright.backends.cuda import driver
from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import KernelCode, TensorMap
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.runtime import building
from fusewright.runtime.memory import EMULATOR, HOST, Device

#: (shape, strides, dtype) -> (a new array, its address)
Empty: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...], dt.DType], tuple[Any, int]]
#: (input addresses, the call's Python numbers, empty, stream) -> the outputs, then the reported numbers.
#: It gives None, having done nothing, if the numbers fail a guard.
Run: TypeAlias = Callable[[Sequence[int], Sequence[Any], Empty, int], "tuple[Any, ...] | None"]
_NONE: Mapping[str, bytes] = MappingProxyType({})


class Launch(NamedTuple):
    code: KernelCode
    work: Index  # elements walked


class Signature(NamedTuple):
    """The symbols that a call's Python numbers bind, and Python for the numbers that it gives back."""

    numbers: tuple[str, ...] = ()
    reported: tuple[host.Value, ...] = ()


def _tuple(items: Sequence[object]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _bytes(temporary: Buffer) -> Index:
    return (temporary.size + temporary.spare) * temporary.dtype.itemsize


def _statement(step: host.Define | host.Check, failure: str) -> str:
    return f"{step.name} = {step.value}" if isinstance(step, host.Define) else f"if not ({step.value}): {failure}"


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
        symbols = host.NAMESPACE | {"LookupError": LookupError} | given
        try:
            exec(self._matcher, symbols)
        except LookupError:
            return None
        return symbols

    def with_numbers(self, bound: dict[str, Any], numbers: Sequence[Any]) -> dict[str, Any] | None:
        """As `match`, for a call with the layouts that gave these symbols."""
        return self.match(bound | dict(zip(self.signature.numbers, numbers, strict=True)))

    def source(self, device: Device) -> str:
        fixed: dict[str, str] = {}

        def value(text: object) -> str:
            """What depends only on the arrays' layouts is computed once, ahead of the calls."""
            return (
                str(text)
                if self.guards.per_call.intersection(re.findall(r"\w+", str(text)))
                else fixed.setdefault(str(text), f"fixed{len(fixed)}")
            )

        body = [
            f"{_tuple([buffer.name for buffer in self.inputs])} = pointers",
            f"{_tuple(self.signature.numbers)} = numbers",
            *(_statement(step, "return None") for step in self.guards.steps if self.guards.is_per_call(step.value)),
            *self._launch_lines(value, device),
            f"return {_tuple([*(f'{buffer.name}_array' for buffer in self.outputs), *self.signature.reported])}",
        ]
        head = [f"{name} = {text}" for text, name in fixed.items()]
        return "\n".join([*head, "def run(pointers, numbers, empty, stream):", *(f"    {line}" for line in body)])

    def _launch_lines(self, value: Callable[[object], str], device: Device) -> Iterator[str]:
        def allocation(buffer: Buffer) -> str:
            shape, strides = value(_tuple(buffer.shape)), value(_tuple(buffer.strides))
            return f"{buffer.name}_array, {buffer.name} = empty({shape}, {strides}, {buffer.dtype})"

        def address(buffer: Buffer) -> str:
            parts = ([buffer.size + buffer.spare], [1]) if buffer.spare != 0 else (buffer.shape, buffer.strides)
            layout = (value(_tuple(part)) for part in parts)
            return _tuple([buffer.name, *layout]) if device == EMULATOR else buffer.name

        def described(found: TensorMap) -> str:
            size = found.buffer.dtype.itemsize
            layout = value(_tuple([size, *map(_tuple, (found.shape, found.strides, found.box)), found.tf32]))
            return f"tensor_map({found.buffer.name} + {value(found.offset * size)}, {layout})"

        # Temporaries are plain bytes, since a framework may lack their dtype.
        waiting = {b: Buffer(b.name, dt.uint8, (_bytes(b),), (1,)) for b in self.temporaries}
        waiting |= {buffer: buffer for buffer in self.outputs}
        for position, launch in enumerate(self.launches):
            code = launch.code
            if position == self._first_write:  # running out of memory must not leave the caller's arrays half written
                heirs = self._heirs(waiting)
                yield from (allocation(waiting.pop(buffer)) for buffer in list(waiting) if buffer not in heirs)
                yield from (f"{buffer.name} = {heirs[buffer].name}" for buffer in heirs if waiting.pop(buffer))
            yield from (allocation(waiting.pop(buffer)) for buffer in code.buffers if buffer in waiting)
            if code.scratch:
                yield f"if {value(code.uses_scratch)}: clear({code.scratch.name}, {code.scratch.static_bytes}, stream)"
            size = value(code.blocks if code.target.is_gpu else launch.work)
            arguments = [*map(address, code.buffers), *(value(argument.value) for argument in code.arguments)]
            yield f"launch{position}(stream, {size}, {', '.join([*arguments, *map(described, code.maps)])})"
            if position < self._first_write:
                yield from (f"del {buffer.name}_array" for buffer in self._ending[position])
        yield from map(allocation, waiting.values())  # the empty outputs

    @functools.cached_property
    def _first_write(self) -> int:
        """The first launch that writes an input."""
        inputs = {buffer.name for buffer in self.inputs}
        writes = (any(buffer.name in inputs for buffer in launch.code.written) for launch in self.launches)
        return next((position for position, does in enumerate(writes) if does), len(self.launches))

    @functools.cached_property
    def _ending(self) -> list[list[Buffer]]:
        """For each launch, the temporaries that it is the last to use."""
        last = {buffer: position for position, launch in enumerate(self.launches) for buffer in launch.code.buffers}
        found: list[list[Buffer]] = [[] for _ in self.launches]
        for buffer in self.temporaries:
            found[last[buffer]].append(buffer)
        return found

    def _heirs(self, waiting: Iterable[Buffer]) -> dict[Buffer, Buffer]:
        """From the first write on, the temporaries that can take over a finished one's memory, each with that one."""
        homeless, heirs = set(waiting).intersection(self.temporaries), {}
        finished: dict[Index, list[Buffer]] = collections.defaultdict(list)
        for position in range(self._first_write, len(self.launches)):
            for buffer in self.launches[position].code.buffers:
                if buffer in homeless and finished[_bytes(buffer)]:
                    heirs[buffer] = finished[_bytes(buffer)].pop()
                homeless.discard(buffer)
            for buffer in self._ending[position]:
                finished[_bytes(buffer)].append(buffer)
        return heirs

    def binaries(self, device: Device, known: Mapping[str, bytes] = _NONE) -> Mapping[str, bytes]:
        """By source. Those that are `known` are not built."""
        missing = (launch.code for launch in self.launches if launch.code.source not in known)
        return {**known, **building.binaries(missing, device)}

    def load(self, device: Device, known: Mapping[str, bytes] = _NONE) -> Callable[[dict[str, Any]], Run]:
        """Compile, and return a function that binds the symbols from `match`."""
        names: dict[str, Any] = dict(dt.DTYPES)
        names["tensor_map"] = (
            emulator.tensor_map if device == EMULATOR else functools.partial(driver.tensor_map, device.number)
        )
        names["clear"] = emulator.clear if device == EMULATOR else functools.partial(driver.clear, device.number)
        on_gpu, binaries = functools.partial(driver.launcher, device=device.number), self.binaries(device, known)
        launcher = on_gpu if device.kind == "cuda" else compiler.launcher if device == HOST else emulator.launcher
        for position, (code, _) in enumerate(self.launches):
            names[f"launch{position}"] = launcher(code, binaries[code.source])
        printed = compile(self.source(device), "<fusewright plan>", "exec")

        def bind(symbols: dict[str, Any]) -> Run:
            scope = symbols | names
            exec(printed, scope)
            run: Run = scope["run"]
            return run

        return bind
