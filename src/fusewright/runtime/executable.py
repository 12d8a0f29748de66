"""A plan's host side: its buffers and its host program, which checks the guards, allocates and launches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.guards import Guards
from fusewright.ir.host import Value
from fusewright.runtime import building
from fusewright.runtime.host_program import Launch, Step
from fusewright.runtime.launch_table import BoundProgram
from fusewright.runtime.launcher import Empty, LauncherPrinter, Run, Symbols, matcher
from fusewright.runtime.memory import Device

__all__ = ["Empty", "Executable", "Launch", "Run", "Settled", "Signature"]

_NONE: Mapping[str, bytes] = MappingProxyType({})
#: What a caller may know about the work that precedes a call on its stream: that all of it which may still be running
#: is our own kernels, and that they do not write the inputs at these positions. None if it knows nothing.
Settled: TypeAlias = frozenset[int] | None
_STARTS_EARLY = "starts_early"


class Signature(NamedTuple):
    """The symbols that a call's Python numbers bind, and the expressions for the numbers that it returns."""

    numbers: tuple[str, ...] = ()
    reported: tuple[Value, ...] = ()

    def without(self, constants: Mapping[str, Any]) -> Signature:
        return self._replace(numbers=tuple(name for name in self.numbers if name not in constants))


@dataclass(frozen=True)
class Executable:
    guards: Guards
    signature: Signature
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    early_inputs: frozenset[int] | None = None  # if these are settled, the first launch may start early

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @functools.cached_property
    def match(self) -> Callable[[Symbols], Symbols | None]:
        """Gives every symbol's value for a call, from those that the call gives, or None if a guard fails."""
        return matcher(self.guards)

    def with_numbers(self, bound: Symbols, numbers: Sequence[Any]) -> Symbols | None:
        """As `match`, for a call with these numbers and with the layouts that gave the `bound` symbols."""
        return self.match(bound | dict(zip(self.signature.numbers, numbers, strict=True)))

    def with_settled(self, symbols: Symbols, settled: Settled) -> Symbols:
        """The symbols for calls of which this much is known."""
        is_safe = self.early_inputs is not None and settled is not None and self.early_inputs <= settled
        return symbols | {_STARTS_EARLY: int(is_safe)}

    def with_constants(self, constants: Mapping[str, Any]) -> Executable:
        """The executable in which these symbols have these values, and no call gives them."""
        return replace(self, guards=self.guards.with_constants(constants), signature=self.signature.without(constants))

    def binaries(self, device: Device, known: Mapping[str, bytes] = _NONE) -> Mapping[str, bytes]:
        """The kernels' binaries by source. Those that are `known` are not built."""
        missing = (launch.code for launch in self.launches if launch.code.source not in known)
        return {**known, **building.binaries(missing, device)}

    def load(self, device: Device, known: Mapping[str, bytes] = _NONE) -> Callable[[Symbols], Run]:
        """Compiles and loads the kernels, and returns a function that binds the symbols from `match`."""
        printer = LauncherPrinter(self.inputs, self.signature.numbers, device, self.binaries(device, known))
        bind = printer.binder(self.guards, self._flagged_steps(), self.outputs, self.signature.reported)
        return lambda symbols: bind({_STARTS_EARLY: 0} | symbols)

    def bound(self, symbols: Symbols, device: Device, binaries: Mapping[str, bytes]) -> BoundProgram:
        """The host program for a launch table. The symbols have been through `with_settled` and `with_numbers`."""
        return BoundProgram(self.inputs, self.outputs, self._flagged_steps(), symbols, device, binaries)

    def _flagged_steps(self) -> list[Step]:
        """The steps, in which a symbol says whether the first launch starts early."""
        steps = list(self.steps)
        if self.early_inputs is not None:
            first = self.launches[0]
            steps[steps.index(first)] = replace(first, code=first.code.with_early_start(ix.symbol(_STARTS_EARLY)))
        return steps
