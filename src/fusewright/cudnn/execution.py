"""Running a translated graph on a variant pack, once everything in the pack has been checked."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fusewright.cudnn.translate import Declared, Translated
from fusewright.ir import dtypes as dt
from fusewright.ir.errors import ArgumentError
from fusewright.ir.graph import Node
from fusewright.plan import Plan, build_plan
from fusewright.plan.plan import concrete
from fusewright.runtime.adapters import Loan, adapter_for, layout_of
from fusewright.runtime.adapters.base import alignment
from fusewright.runtime.adapters.numpy import empty as host_empty
from fusewright.runtime.executable import Run, Signature
from fusewright.runtime.memory import HOST, Device, Layout, view
from fusewright.runtime.overlap import Overlaps

#: Each temporary starts on a multiple of this in the workspace.
_GRAIN = 256


def borrow(value: Any, what: object) -> Loan:
    """Graphs see only memory, so a tensor that requires grad is welcome."""
    adapter = adapter_for(value)
    if adapter is None:
        raise ArgumentError(f"{what} needs an array, got {type(value).__name__}.")
    return adapter.borrow(value.detach() if getattr(value, "requires_grad", False) else value)


@functools.lru_cache(maxsize=4096)
def _misfit(key: tuple[Any, ...], want: Layout, device: Device, written: bool) -> str | None:
    """Only an array's address is used, so it must be the declared view or plain memory that holds it."""
    got = layout_of(key)
    first, end = got.span
    if got.device != device:
        return f"is on {got.device}, and must be on {device}"
    if got.dtype is not want.dtype and not (
        got.dtype.bits == want.dtype.bits == 8 and dt.uint8 in (got.dtype, want.dtype)
    ):
        return f"holds {got.dtype}, and was declared {want.dtype}"
    if got.negated or (written and not got.writable):
        return "is lazily negated" if got.negated else "is read-only"
    if got.walk == want.walk or 0 in want.shape:
        return None
    dense = first == 0 and end == math.prod(got.shape) * got.dtype.itemsize and not got.overlaps_itself
    if got.shape == want.shape or not dense:
        return f"has shape {got.shape} and strides {got.strides}, and was declared {want.shape} and {want.strides}"
    return None if want.span[0] >= 0 and want.span[1] <= end else f"has {end} bytes, and needs {want.span[1]}"


class Execution:
    """The plans of one graph on one device: one for each alignment and aliasing of its arrays."""

    def __init__(self, translated: Translated, device: Device) -> None:
        self.translated, self.device = translated, device
        self._layouts = [declared.layout for declared in translated.in_memory]
        names = [str(declared.tensor) for declared in translated.in_memory]
        self._overlaps = Overlaps(self._layouts, translated.graph.writes, names)
        self._plans: dict[object, tuple[Plan, Run]] = {}
        self.plan = self._plan(tuple(alignment(at.alignment, at.dtype, device) for at in self._layouts), {})[0]
        self.workspace_size = _workspace_size(self.plan)

    def _plan(self, alignments: tuple[int, ...], aliases: Mapping[int, int]) -> tuple[Plan, Run]:
        key = alignments, tuple(aliases.items())
        if key not in self._plans:
            graph, guards = self.translated.graph, self.translated.guards.fork()
            if len({aliases.get(position, position) for position in graph.writes}) < len(graph.writes):
                raise ArgumentError("two outputs are the same array. Give each its own.")

            def merged(node: Node) -> Node:
                twin = node.op == "input" and node.attr in aliases
                return Node("input", (), node.shape, node.dtype, aliases[node.attr]) if twin else node

            graph = graph.rewritten(merged)
            graph = replace(
                graph,
                inputs=tuple(
                    replace(buffer, alignment=known) for buffer, known in zip(graph.inputs, alignments, strict=True)
                ),
                writes={aliases.get(position, position): node for position, node in graph.writes.items()},
            )
            numbers = tuple(f"v{i}" for i in range(len(self.translated.by_value)))
            plan = build_plan(graph, guards, self.device.target, Signature(numbers))
            self._plans[key] = plan, plan._bind(guards.typical, self.device)
        return self._plans[key]

    def _address(
        self, declared: Declared, pack: Mapping[Any, Any], device: Device, written: bool
    ) -> tuple[int, Loan | None]:
        item, layout = declared
        value = pack.get(item)
        if value is None and (item._uid is None or (value := pack.get(item._uid)) is None):
            raise ArgumentError(f"the variant pack has no array for {item}. Add one.")
        if isinstance(value, int):
            if value <= 0 and 0 not in layout.shape:
                raise ArgumentError(f"the address for {item} is {value}. Pass the address of its memory.")
            return value, None
        loan = borrow(value, item)
        if problem := _misfit(loan[0], layout, device, written):
            raise ArgumentError(f"the array for {item} {problem}. Change the array or the declaration.")
        return loan[1], loan

    def _workspace(self, workspace: Any) -> tuple[int, int]:
        """Its address and its end."""
        if isinstance(workspace, int) and workspace > 0:
            return workspace, workspace + self.workspace_size
        if not self.workspace_size or workspace is None or isinstance(workspace, int):
            return 0, 0
        key, pointer, *_ = borrow(workspace, "the workspace")
        layout = layout_of(key)
        size = math.prod(layout.shape) * layout.dtype.itemsize
        if layout.device != self.device or layout.span != (0, size) or not layout.writable:
            raise ArgumentError(f"the workspace must be contiguous, writable memory on {self.device}.")
        return pointer, pointer + size

    def run(self, pack: Mapping[Any, Any], workspace: Any, stream: int) -> None:
        writes = self.translated.graph.writes
        found = [
            self._address(declared, pack, self.device, i in writes)
            for i, declared in enumerate(self.translated.in_memory)
        ]
        numbers = []
        for declared in self.translated.by_value:
            pointer, _held = self._address(declared, pack, HOST, written=False)
            numbers.append(view(pointer, declared.layout).item())
        pointers = [pointer for pointer, _ in found]
        alignments = tuple(
            min(at.alignment, alignment(p, at.dtype, self.device))
            for p, at in zip(pointers, self._layouts, strict=True)
        )
        plan, run = self._plan(alignments, self._overlaps.aliases(pointers))
        free, end = self._workspace(workspace)
        needed = _workspace_size(plan)
        if end - free < needed:
            raise ArgumentError(
                f"the workspace has {end - free} bytes, and this pack needs {needed}. Pass a larger one."
            )

        def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: dt.DType) -> tuple[Any, int]:
            nonlocal free
            if self.device == HOST:
                return host_empty(shape, strides, dtype)
            start = free + -free % _GRAIN
            free = start + math.prod(shape) * dtype.itemsize
            return None, start

        run(pointers, numbers, empty, stream)
        for position in writes:
            if loan := found[position][1]:
                loan[0][0].written(loan)


def _workspace_size(plan: Plan) -> int:
    """CPU plans allocate for themselves."""
    executable = plan._executable
    temporaries = executable.temporaries if plan._target.is_gpu else ()
    return sum(concrete(buffer, executable.guards.typical, HOST).span[1] + _GRAIN for buffer in temporaries)
