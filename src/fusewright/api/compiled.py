"""What `Schedule.compile` gives: a fusion that runs with its schedule on one device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from fusewright.api.declared import Declared
from fusewright.api.function import Standalone
from fusewright.api.tracing import Traced
from fusewright.fusion.by_hand import Scheduler
from fusewright.ir.errors import ArgumentError
from fusewright.plan import Kernel, Plan, build_plan
from fusewright.runtime.adapters import TensorView, adapter_for, layout_of
from fusewright.runtime.adapters.emulated import Emulated
from fusewright.runtime.executable import Signature
from fusewright.runtime.memory import EMULATOR, Device


class Compiled(Standalone):
    """Call it with an array for each input. The schedule is applied again for each new layout of them."""

    def __init__(self, fusion: Declared, scheduler: Scheduler, device: Device) -> None:
        super().__init__("compiled schedule")
        self.__name__ = self.__qualname__ = "fusion"
        self._fusion, self._by_hand, self._device = fusion, scheduler, device
        self._first = build_plan(fusion.graph, fusion.guards.fork(), device.target, Signature(), by_hand=scheduler)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The latest plan's kernels. Before any call, they are for contiguous arrays of a placeholder size."""
        return self._latest.kernels

    @property
    def _latest(self) -> Plan:
        return self._specializations[-1][1].plan if self._specializations else self._first

    def __repr__(self) -> str:
        return f"Compiled for {self._device}: {len(self.kernels)} kernel{'s' * (len(self.kernels) != 1)}"

    def _scan(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], list[TensorView], list[Any]]:
        if kwargs or not all(map(adapter_for, args)):
            kinds = ", ".join(type(value).__name__ for value in (*args, *kwargs.values()))
            raise ArgumentError(f"a compiled schedule takes an array for each input, by position, but got ({kinds}).")
        if self._device == EMULATOR:
            args = tuple(array if isinstance(array, Emulated) else Emulated(array) for array in args)
        return super()._scan(args, kwargs)

    def _trace(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensor_views: Sequence[TensorView],
        aliases: Mapping[int, int],
    ) -> Traced:
        layouts = [layout_of(tensor_view[0]) for tensor_view in tensor_views]
        for position, layout in enumerate(layouts):
            if layout.device != self._device:
                raise ArgumentError(
                    f"input {position} is on {layout.device}, but the schedule was compiled for {self._device}. "
                    "Move the array, or compile for its device."
                )
        return self._fusion.traced(layouts, (), aliases)
