"""A plan: the kernels for one graph, valid for every call within its guards."""

from __future__ import annotations

import copy
import os
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from fusewright.backends.cpu import compiler
from fusewright.explain import units
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import Cost, KernelCode
from fusewright.ir.errors import ArgumentError
from fusewright.ir.graph import Graph
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import Target
from fusewright.plan.checking import checked_at_first
from fusewright.plan.interpreted import interpreted
from fusewright.runtime import building
from fusewright.runtime.executable import Executable, Run
from fusewright.runtime.memory import HOST, Device

if TYPE_CHECKING:
    from fusewright.schedule import Fusion, Schedule


class Computed(NamedTuple):
    """The nodes of a fusion that one launch computes."""

    fusion: Fusion
    nodes: Sequence[Node]


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. `ops` are what it fused; `bytes_moved` is its least traffic, at the sizes it was planned for.

    From a profile, the sizes are the call's, and it has `microseconds` and `share_of_ceiling`.
    """

    name: str
    source: str = field(repr=False)
    ops: tuple[str, ...]
    bytes_moved: int
    _pattern: str = field(repr=False)
    _boundaries: tuple[str, ...] = field(repr=False)
    _code: KernelCode = field(repr=False)
    _schedule: Schedule | None = field(repr=False)  # None for a template
    _number: int | None = field(repr=False)  # in the automatic plan; None if the schedule is the whole function's
    _cost: Cost = field(default=Cost(), repr=False)
    _computed: tuple[Computed, ...] = field(default=(), repr=False)  # without it, a page draws the kernel as one box
    microseconds: float | None = field(default=None, repr=False)
    share_of_ceiling: float | None = field(default=None, repr=False)

    @property
    def schedule(self) -> str:
        """Python that defines `schedule(s)`, which takes this kernel's scheduling steps. `fw.jit` accepts it."""
        if self._schedule is None and not self._computed and self._pattern != "report":
            return "# This kernel came from a file, which does not hold its scheduling steps.\n"
        if self._schedule is None:
            return f"# This kernel is the {self._pattern} template, which takes no scheduling steps.\n"
        from fusewright.schedule import text  # which is part of the planner

        attached = "schedule" if self._number is None else f"{{{self._number}: schedule}}"
        return text.python(self._schedule, f"Edit this, and pass it as fw.jit(function, schedule={attached}).")


def totals(kernels: Sequence[Kernel]) -> str:
    moved, time = sum(kernel.bytes_moved for kernel in kernels), total_time(kernels)
    summary = f"{units.counted(len(kernels), 'kernel')}, {units.size(moved)} moved"
    return f"{summary} in {units.duration(time)}" if time else summary


def total_time(kernels: Sequence[Kernel]) -> float:
    """0 unless all were timed."""
    times = [kernel.microseconds or 0.0 for kernel in kernels]
    return sum(times) if all(times) else 0.0


class Origin(Protocol):
    """The call that a plan was made for, which its front end knows."""

    def save(self, plans: Sequence[Plan], path: str | os.PathLike[str], target: str | Iterable[str] | None) -> None: ...


class Plan:
    """The kernels that a call runs, in order. Print it to see what each fused, and why they are apart."""

    # Only a profile's plan has these.
    _symbols: dict[str, Any] | None = None
    _ceiling: float | None = None  # bytes a microsecond
    _title: str | None = None

    _origin: Origin | None = None
    _retraced: str | None = None  # why its function is traced on every call, if it is
    _is_tuned = False
    _binaries: Mapping[str, bytes] = MappingProxyType({})  # that came in a file, by source

    def __init__(self, kernels: tuple[Kernel, ...], graph: Graph, target: Target, executable: Executable) -> None:
        self.kernels = kernels
        self._graph, self._target, self._executable = graph, target, executable
        self._loaded: dict[Device, Callable[[dict[str, Any]], Run]] = {}
        self._builds: dict[Device, object] = {}
        self._checked: set[Device] = set()

    def __repr__(self) -> str:
        return f"Plan for {self._target}: {totals(self.kernels)}"

    def __str__(self) -> str:
        executable, lines = self._executable, [repr(self)]
        given = "planned for" if self._symbols is None else "timed for"
        for role, buffers in ((given, executable.inputs), ("returns", executable.outputs)):
            if buffers:
                lines.append(f"  {role} {', '.join(map(self._type_of, buffers))}")
        if self._retraced:
            lines.append(f"  traced again on every call: {self._retraced}")
        if self._ceiling:
            lines.append(f"  the ceiling is {units.rate(self._ceiling, 'B')}")
        for position, kernel in enumerate(self.kernels):
            lines += [
                f"  kernel {position}: {kernel.name}",
                f"    fuses {', '.join(kernel.ops)}",
                f"    moves {units.size(kernel.bytes_moved)}",
                *([f"    takes {self._speed(kernel)}"] if kernel.microseconds else []),
                f"    runs {self._launch(kernel)}",
                *(textwrap.indent(reason, "    ") for reason in kernel._boundaries),
            ]
        return "\n".join(lines)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained page: the graph coloured by kernel, why each boundary exists, and the source."""
        from fusewright.explain import page

        page.write(path, page.of_plan(self))

    def save(
        self, path: str | os.PathLike[str], *, target: str | Iterable[str] | None = None, also: Iterable[Plan] = ()
    ) -> None:
        """Write one file with the graph and the binaries, from which `fw.load` makes the function again.

        `target` names one or several kinds of device, such as "sm_90", "cpu" or "x86-64-v3". None need be present. By
        default it is the plan's own. `also` takes the same function's plans for other dtypes, sizes or arguments.

        The file holds native code, so whoever loads it must trust it.
        """
        if self._origin is None:
            raise ArgumentError(
                "only a plan from fw.jit, fw.load or a compiled schedule can be saved. Use its .plan()."
            )
        self._origin.save([self, *([also] if isinstance(also, Plan) else also)], path, target)

    def _written_names(self) -> set[str]:
        return {buffer.name for kernel in self.kernels for buffer in kernel._code.written}

    def _value(self, x: Index) -> int:
        return self._executable.guards.value(x) if self._symbols is None else ix.evaluate(x, self._symbols)

    def _type_of(self, buffer: Buffer) -> str:
        return f"{buffer.dtype}{list(map(self._value, buffer.shape))}"

    def _launch(self, kernel: Kernel) -> str:
        code = kernel._code
        threads = f" of {code.threads[0]}x{code.threads[1]} threads" if self._target.is_gpu else ""
        return f"a {kernel._pattern} schedule in {self._value(code.blocks)} blocks{threads}"

    def _arithmetic(self, kernel: Kernel) -> str:
        """The rate of a timed matmul or attention, which memory seldom bounds; else nothing."""
        products = self._value(kernel._cost.products)
        return units.rate(2 * products / kernel.microseconds, "FLOP") if products and kernel.microseconds else ""

    def _speed(self, kernel: Kernel) -> str:
        if kernel.microseconds is None or kernel.share_of_ceiling is None:
            return ""
        speed = f"{units.duration(kernel.microseconds)}, at {units.share(kernel.share_of_ceiling)} of the ceiling"
        if rate := self._arithmetic(kernel):
            speed += f" and {rate}" + " if masked scores count" * kernel._cost.counts_masked
        return speed

    def _timed(self, kernels: tuple[Kernel, ...], symbols: dict[str, Any], ceiling: float | None) -> Plan:
        twin = copy.copy(self)
        twin.kernels, twin._symbols, twin._ceiling = kernels, symbols, ceiling
        return twin

    def _begin(self, device: Device) -> None:
        """Starts to compile. The binaries last as long as the plan, if it never runs."""
        if device not in self._loaded:
            self._builds[device] = building.begin((kernel._code for kernel in self.kernels), device)

    def _bind(self, symbols: dict[str, Any], device: Device) -> Run:
        """The plan as a function of addresses, for calls with these layouts. Compiles on first use."""
        if device not in self._loaded:
            is_built = all(kernel.source in self._binaries for kernel in self.kernels)
            if device == HOST and not is_built and compiler.compiler() is None:
                return interpreted(self._graph, self._executable, symbols)
            self._loaded[device] = self._executable.load(device, self._binaries)
            self._builds.pop(device, None)
        run = self._loaded[device](symbols)
        if os.environ.get("FUSEWRIGHT_CHECK", "0") not in ("", "0") and device not in self._checked:
            return checked_at_first(self, symbols, device, run)
        return run
