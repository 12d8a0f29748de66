"""A plan: the kernels for one graph, valid for every call within its guards."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol

from fusewright.explain.summary import Kernel, PlanSummary
from fusewright.ir.errors import ArgumentError
from fusewright.ir.graph import Graph
from fusewright.ir.target import Target
from fusewright.plan.interpreted import interpreted
from fusewright.runtime import building
from fusewright.runtime.executable import Executable, Run
from fusewright.runtime.memory import HOST, Device


class Origin(Protocol):
    """The call that a plan was made for. Only the front end knows it, so the front end saves the plan."""

    def save(self, plans: Sequence[Plan], path: str | os.PathLike[str], target: str | Iterable[str] | None) -> None: ...


class Plan(PlanSummary):
    """The kernels that a call runs, in order. Print it to see what each fused, and why it was not fused further."""

    _origin: Origin | None = None
    _is_tuned = False
    _recipe: str | None = None  # its key in the disk cache, if it is there
    _binaries: Mapping[str, bytes] = MappingProxyType({})  # the binaries that came from a file, by source

    def __init__(self, kernels: tuple[Kernel, ...], graph: Graph, target: Target, executable: Executable) -> None:
        super().__init__(kernels, graph, target, executable)
        self._loaded: dict[Device, Callable[[dict[str, Any]], Run]] = {}
        self._built: dict[Device, Mapping[str, bytes]] = {}  # the binaries that are loaded, by source
        self._builds: dict[Device, object] = {}
        self._checked: set[Device] = set()

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained page: the graph coloured by kernel, why each boundary exists, and the source."""
        from fusewright.explain import page  # on first use, to keep the package's import short

        page.write(path, page.of_plan(self))

    def save(
        self, path: str | os.PathLike[str], *, target: str | Iterable[str] | None = None, also: Iterable[Plan] = ()
    ) -> None:
        """Write one file with the graph and the binaries, from which `fw.load` makes the function again.

        `target` names one or several kinds of device: "cpu", a CPU level such as "x86-64-v3", or a GPU architecture.
        None need be present, and the default is the plan's own. `also` takes the same function's plans for other
        dtypes, sizes or arguments.

        The file holds native code, so whoever loads it must trust it.
        """
        plans = [self, *([also] if isinstance(also, Plan) else also)]
        for plan in plans:
            if isinstance(plan, Plan) and plan._retraced:
                raise ArgumentError(
                    f"this function runs its Python on every call, which a file cannot do: {plan._retraced}. "
                    "Do that outside the function, and pass what changes as an argument."
                )
        if self._origin is None:
            raise ArgumentError(
                "only a plan from fw.jit, fw.load or a compiled schedule can be saved. Use its .plan()."
            )
        self._origin.save(plans, path, target)

    def _begin(self, device: Device) -> None:
        """Starts to compile in the background. If the plan never runs, it holds the binaries until it is freed."""
        if device not in self._loaded:
            self._builds[device] = building.begin((kernel._code for kernel in self.kernels), device)

    def _bind(self, symbols: dict[str, Any], device: Device) -> Run:
        """The plan as a function of addresses, for calls with these layouts. Compiles on first use."""
        if device not in self._loaded:
            is_built = all(kernel.source in self._binaries for kernel in self.kernels)
            if device == HOST and not is_built and not device.backend.has_compiler():
                return interpreted(self._graph, self._executable, symbols)
            self._built[device] = self._executable.binaries(device, self._binaries)
            self._loaded[device] = self._executable.load(device, self._built[device])
            self._builds.pop(device, None)
        run = self._loaded[device](symbols)
        if os.environ.get("FUSEWRIGHT_CHECK", "0") not in ("", "0") and device not in self._checked:
            from fusewright.plan.reproducing import checked_at_first  # which loads the file format

            return checked_at_first(self, self._checked, symbols, device, run)
        return run
