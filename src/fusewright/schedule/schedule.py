"""A schedule gives a loop nest to each tensor that a kernel keeps; all others are inlined where used."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import toposort
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Node, Reduce, Scatter
from fusewright.schedule.fusion import Fusion
from fusewright.schedule.nest import BLOCKS, SEQUENTIAL, THREADS
from fusewright.schedule.sharing import chain, follow_maker
from fusewright.schedule.stage import Stage, Step


class Schedule:
    """The stages of one fusion. It starts with a serial nest for each reduction and each store."""

    def __init__(self, fusion: Fusion, guards: Guards, steps: Iterable[Step] = ()) -> None:
        self.fusion, self.guards = fusion, guards
        self.restart(steps)

    def restart(self, steps: Iterable[Step]) -> None:
        """Go back to the start, and take these steps."""
        fusion = self.fusion
        self.steps: list[Step] = []
        self.hosted: list[Stage] = []  # those that are computed at another
        self.stores = {node: Stage(self, node, "store", name) for node, name in fusion.store_names.items()}
        self._named = {stage.name: stage for stage in self.stores.values()}
        inner = (node for node in fusion.nodes if node not in fusion.reads)
        self.kept: dict[Node, Stage] = {node: self.value(node) for node in inner if isinstance(node, Reduce)}
        for step in steps:
            self.apply(step)

    def value(self, node: Node) -> Stage:
        """The stage that a node has, or will have once a primitive is called on it."""
        name, computed = self.fusion.names[node], node not in self.fusion.reads
        if name not in self._named:
            if isinstance(node, Scatter) and computed:
                raise ScheduleError(f'"{name}" assigns to a part of an array, so it can only be stored.')
            self._named[name] = Stage(self, node, "reduce" if isinstance(node, Reduce) and computed else "cache", name)
        return self._named[name]

    def find(self, name: str) -> Stage:
        if name in self._named:
            return self._named[name]
        nodes = {known: node for node, known in self.fusion.names.items()}
        if name not in nodes:
            near = difflib.get_close_matches(name, [*self._named, *nodes], cutoff=0.4)
            hint = f"Did you mean {' or '.join(map(repr, dict.fromkeys(near)))}? " if near else ""
            raise ScheduleError(f"the fusion has no tensor {name!r}. {hint}Print the fusion to see its names.")
        return self.value(nodes[name])

    def apply(self, step: Step) -> Stage:
        result: Stage = getattr(self.find(step.stage), step.primitive)(*step.args, **step.options)
        return result

    def completed(self, thread_totals: bool = False) -> Schedule:
        """A copy in which each store that no step has touched follows the stage that it writes out.

        `thread_totals` is for the CPU, which runs threads in turn: each gets a total of its own, as on a GPU.
        """
        twin = Schedule(self.fusion, self.guards, self.steps)
        for stage in twin.stages if thread_totals else ():
            reducing = {at: loop.binding for at, loop in enumerate(stage.nest.loops) if loop.kind == "reduction"}
            in_turn = [at for at, binding in reducing.items() if binding in SEQUENTIAL]
            if 0 < len(in_turn) < len(reducing) and BLOCKS.keys().isdisjoint(reducing.values()):
                leading = len(stage.nest.leading)
                twin.place(stage.rfactor(in_turn), stage, leading)
        twin.steps = list(self.steps)
        for store in twin.stores.values():
            if not store.is_scheduled and not store.guests:
                follow_maker(store)
        return twin

    def add_partial(self, partial: Stage, of: Stage) -> None:
        partial.name = f"{of.name}.partial"
        while partial.name in self._named:
            partial.name += ".partial"
        self._named[partial.name] = partial
        if partial.host:
            self.hosted.append(partial)

    def place(self, stage: Stage, host: Stage, depth: int) -> None:
        if stage.host is None:
            self.hosted.append(stage)
        stage.host, stage.depth = host, depth

    def _below(self, stage: Stage) -> list[Node]:
        """The nodes that a stage's body reaches, as far as other stages and memory."""
        leaves = (self.kept.keys() - {stage.node} if stage.role == "cache" else self.kept.keys()) | set(
            self.fusion.reads
        )
        scatters = stage.role == "store" and isinstance(stage.node, Scatter)
        return toposort(stage.node.args[1:] if scatters else [stage.source], leaves)

    def inlined(self, stage: Stage) -> list[Node]:
        """The nodes that a stage computes itself."""
        own = (node for node in self._below(stage) if self.kept.get(node, stage) is stage)
        return [node for node in own if node not in self.fusion.reads]

    def makers(self) -> dict[Stage, list[Stage]]:
        """Each stage in running order, with those that it reads."""
        found = {}
        for stage in self.stages:
            others = (self.kept.get(node, stage) for node in self._below(stage))
            found[stage] = [stage.partial] if stage.partial else [other for other in others if other is not stage]
        return found

    @property
    def uses_threads(self) -> bool:
        return any(loop.binding in (*THREADS, "cluster") for stage in self.stages for loop in stage.nest.loops)

    @property
    def stages(self) -> list[Stage]:
        """In running order: loads first, so that they are in flight together, and overwrites last."""
        loads: list[Stage] = []
        middle: list[Stage] = []
        overwrites: list[Stage] = []
        for node in self.fusion.nodes:
            if node in self.kept:
                (loads if self.fusion.operand(node) else middle).extend(reversed(list(chain(self.kept[node]))))
            if node in self.stores:
                (overwrites if self.fusion.overwrites(node) else middle).append(self.stores[node])
        return loads + middle + overwrites
