"""What a plan tells its user: its kernels with their costs and reasons, and the text of `print(plan)`."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from fusewright.explain import units
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import Cost, KernelCode
from fusewright.ir.graph import Graph
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import Target
from fusewright.runtime.executable import Executable

if TYPE_CHECKING:
    from fusewright.schedule import Fusion, Schedule


class Computed(NamedTuple):
    """The nodes of a fusion that one launch computes."""

    fusion: Fusion
    nodes: Sequence[Node]


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch. `ops` are what it fuses, and `bytes_moved` is its minimum memory traffic at the planned sizes.

    In a profile, the sizes are the call's, and it also has `microseconds` and `share_of_ceiling`. In an explanation of
    a PyTorch model, `locations` are the lines of its ops, each as "file:line".
    """

    name: str
    source: str = field(repr=False)
    ops: tuple[str, ...]
    bytes_moved: int
    _pattern: str = field(repr=False)
    _boundaries: tuple[str, ...] = field(repr=False)
    _code: KernelCode = field(repr=False)
    _cost: Cost = field(default=Cost(), repr=False)
    _computed: tuple[Computed, ...] = field(default=(), repr=False)  # without it, a page draws the kernel as one box
    _schedule: Schedule | None = field(default=None, repr=False)  # None for a template
    _number: int | None = field(default=None, repr=False)  # its place in the automatic plan, if its schedule needs one
    microseconds: float | None = field(default=None, repr=False)
    share_of_ceiling: float | None = field(default=None, repr=False)
    locations: tuple[str, ...] = field(default=(), repr=False)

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


def total_time(kernels: Sequence[Kernel]) -> float:
    """The sum of the kernels' times in microseconds, or 0 unless all of them were timed."""
    times = [kernel.microseconds or 0.0 for kernel in kernels]
    return sum(times) if all(times) else 0.0


class PlanSummary:
    """The part of a `Plan` that describes it. It can neither compile nor run."""

    # Only a plan from a profile has these three.
    _symbols: dict[str, Any] | None = None
    _ceiling: float | None = None  # the measured memory bandwidth, in bytes a microsecond
    _title: str | None = None

    _retraced: str | None = None  # why its function is traced on every call, if it is

    def __init__(self, kernels: tuple[Kernel, ...], graph: Graph, target: Target, executable: Executable) -> None:
        self.kernels = kernels
        self._graph, self._target, self._executable = graph, target, executable

    def __repr__(self) -> str:
        moved, time = sum(kernel.bytes_moved for kernel in self.kernels), total_time(self.kernels)
        summary = f"Plan for {self._target}: {units.counted(len(self.kernels), 'kernel')}, {units.size(moved)} moved"
        return f"{summary} in {units.duration(time)}" if time else summary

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
            lines.append(f"  kernel {position}: {kernel.name}")
            lines += (f"    {verb} {fact}" for verb, fact in self._facts(kernel).items())
            lines += (textwrap.indent(reason, "    ") for reason in kernel._boundaries)
        return "\n".join(lines)

    def _written_names(self) -> set[str]:
        return {buffer.name for kernel in self.kernels for buffer in kernel._code.written}

    def _value(self, x: Index) -> int:
        return self._executable.guards.value(x) if self._symbols is None else ix.evaluate(x, self._symbols)

    def _type_of(self, buffer: Buffer) -> str:
        return f"{buffer.dtype}{list(map(self._value, buffer.shape))}"

    def _facts(self, kernel: Kernel) -> dict[str, str]:
        """What the text and the page say about a kernel, by verb."""
        code, facts = kernel._code, {"fuses": ", ".join(kernel.ops), "moves": units.size(kernel.bytes_moved)}
        if kernel.microseconds:
            facts["takes"] = self._speed(kernel)
        threads = f" of {code.threads[0]}x{code.threads[1]} threads" if self._target.is_gpu else ""
        blocks = units.counted(self._value(code.blocks), "block")
        return facts | {"runs": f"a {kernel._pattern} schedule in {blocks}{threads}"}

    def _arithmetic(self, kernel: Kernel) -> str:
        """The FLOP rate of a timed matmul or attention, which is seldom memory-bound. For other kernels it is empty."""
        products = self._value(kernel._cost.products)
        return units.rate(2 * products / kernel.microseconds, "FLOP") if products and kernel.microseconds else ""

    def _speed(self, kernel: Kernel) -> str:
        if kernel.microseconds is None or kernel.share_of_ceiling is None:
            return ""
        speed = f"{units.duration(kernel.microseconds)}, at {units.share(kernel.share_of_ceiling)} of the ceiling"
        if rate := self._arithmetic(kernel):
            speed += f" and {rate} if masked scores count" if kernel._cost.counts_masked else f" and {rate}"
        return speed
