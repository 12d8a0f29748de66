"""A schedule gives a loop nest to each tensor that a kernel keeps; all others are inlined where used."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import Node
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.schedule.fusion import Fusion
from fusewright.schedule.nest import BINDINGS, PARALLEL, Nest

Role = Literal["store", "reduce", "cache"]


class Stage:
    """One loop nest of a kernel: it stores a node to memory, reduces, or keeps a value on chip."""

    def __init__(self, node: Node, role: Role, guards: Guards, label: str) -> None:
        self.node, self.role, self._guards, self._label = node, role, guards, label
        scatters = role == "store" and node.op == "scatter"
        walked = node.args[0] if role == "reduce" else node.args[1] if scatters else node
        self.axes: dict[str, Index] = {f"a{axis}": extent for axis, extent in enumerate(walked.shape)}
        reduced = [f"a{axis}" for axis in node.attr.axes] if role == "reduce" else []
        self.result_axes = [name for name in self.axes if name not in reduced]  # what a reader's index means
        self.nest = Nest.over(self.axes, reduced)
        self.partial: Stage | None = None  # what this stage reduces, after rfactor

    @property
    def variables(self) -> tuple[Index, ...]:
        return tuple(ix.variable(name, extent) for name, extent in self.axes.items())

    def __str__(self) -> str:
        role = {"store": "stored result", "reduce": "reduction", "cache": "kept value"}[self.role]
        return f"{role} of {self._label} {list(map(self._guards.value, self.node.shape))}"

    def _position(self, loop: int, rebuilt: bool = True) -> int:
        count = len(self.nest.loops)
        if not -count <= loop < count:
            raise ScheduleError(f"{self} has no loop {loop}: it has {count}. Use a position in [{-count}, {count}).")
        if rebuilt and self.nest.loops[loop].binding != "serial":
            raise ScheduleError(
                f"loop {loop} of {self} is bound to {self.nest.loops[loop].binding}, and a bound loop cannot change. "
                "Split and merge first, then parallelize."
            )
        return loop % count

    def split(self, loop: int, factor: int) -> Stage:
        """for i in n  ->  for outer in ceil(n / factor): for inner in factor"""
        if factor < 1:
            raise ScheduleError(f"cannot split loop {loop} of {self} by {factor}: the factor must be at least 1.")
        self.nest = self.nest.split(self._position(loop), factor)
        return self

    def bound(self, loop: int, extent: int) -> Stage:
        """for i in n  ->  for i in extent: if i < n. This makes a size static, and guards n <= extent."""
        position = self._position(loop)
        if not self._guards.at_most(self.nest.loops[position].extent, extent):
            actual = self._guards.value(self.nest.loops[position].extent)
            raise ScheduleError(
                f"cannot bound loop {loop} of {self} by {extent}: it runs to {actual}. Raise the bound."
            )
        self.nest = self.nest.stretch(position, extent)
        return self

    def merge(self, loop: int) -> Stage:
        """for i in m: for j in n  ->  for k in m * n"""
        position = self._position(loop)
        kinds = {self.nest.loops[self._position(place)].kind for place in (position, position + 1)}
        if kinds == {"iteration", "reduction"}:
            raise ScheduleError(
                f"cannot merge loops {position} and {position + 1} of {self}: only one of them is a reduction. "
                "Reorder so that like loops are neighbours."
            )
        self.nest = self.nest.merge(position)
        return self

    def reorder(self, order: Sequence[int]) -> Stage:
        """Make these the innermost loops, in this order; the others keep theirs."""
        moved = [self._position(loop, rebuilt=False) for loop in order]
        if len(set(moved)) < len(moved):
            raise ScheduleError(f"cannot reorder {self} to {list(order)}: each loop may be named once.")
        others = [position for position in range(len(self.nest.loops)) if position not in moved]
        self.nest = replace(self.nest, loops=tuple(self.nest.loops[position] for position in others + moved))
        return self

    def parallelize(self, loop: int, binding: str) -> Stage:
        """Say how a loop runs."""
        loops, position = list(self.nest.loops), self._position(loop, rebuilt=False)
        if binding not in BINDINGS:
            raise ScheduleError(f"cannot bind loop {loop} of {self} to {binding!r}. Use one of: {', '.join(BINDINGS)}.")
        loops[position] = replace(loops[position], binding=binding)
        if binding in PARALLEL and sum(other.binding == binding for other in loops) > 1:
            raise ScheduleError(f"two loops of {self} cannot both be {binding}. Merge them, or bind one elsewhere.")
        self.nest = replace(self.nest, loops=tuple(loops))
        return self

    def rfactor(self, loops: Sequence[int]) -> Stage:
        """Move these reduction loops to a new stage, which is returned; this one finishes its results."""
        positions = {self._position(loop, rebuilt=False) for loop in loops}
        if not positions or any(self.nest.loops[position].kind != "reduction" for position in positions):
            raise ScheduleError(f"cannot rfactor loops {list(loops)} of {self}: name reduction loops only.")
        partial = self.partial = copy.copy(self)
        partial.nest, self.nest = self.nest.factor(positions)
        self.axes = {loop.name: loop.extent for loop in self.nest.loops}
        partial.result_axes = list(self.axes)
        return partial


class Schedule:
    """The stages of one fusion. It starts with a serial nest for each reduction and each store."""

    def __init__(self, fusion: Fusion, guards: Guards) -> None:
        self.fusion, self.guards = fusion, guards
        inner = [node for node in fusion.nodes if node not in fusion.reads]
        self.kept = {node: self._stage(node, "reduce") for node in inner if node.op == "reduce"}
        self.stores = {node: self._stage(node, "store") for node in fusion.writes}

    def _stage(self, node: Node, role: Role) -> Stage:
        named, labels = node, self.fusion.labels
        while named not in labels and named.args:
            named = named.args[0]
        return Stage(node, role, self.guards, labels.get(named, named.op))

    def cache(self, node: Node) -> Stage:
        """Compute a node once, in its own stage, and keep it on chip for its readers."""
        if node not in self.kept:
            self.kept[node] = self._stage(node, "cache")
        return self.kept[node]

    @property
    def stages(self) -> list[Stage]:
        """In running order: loads first, so that they are in flight together, and overwrites last."""
        loads: list[Stage] = []
        middle: list[Stage] = []
        overwrites: list[Stage] = []
        read = {buffer.name for buffer in self.fusion.reads.values()}
        for node in self.fusion.nodes:
            stage, place = self.kept.get(node), len(middle)
            if stage and self.fusion.operand(node):
                loads.append(stage)
                stage = None
            while stage:
                middle.insert(place, stage)
                stage = stage.partial
            if node in self.stores:
                (overwrites if self.fusion.writes[node].name in read else middle).append(self.stores[node])
        return loads + middle + overwrites
