"""A stage is one tensor's loop nest. `Stages` holds those of one fusion."""

from __future__ import annotations

import difflib
import math
from dataclasses import replace
from typing import Literal

from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import toposort
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node, Reduce, Reduction, Scatter
from fusewright.ir.target import MOST_BLOCKS_IN_CLUSTER, MOST_THREADS
from fusewright.schedule.fusion import Fusion
from fusewright.schedule.nest import BLOCKS, PARALLEL, THREADS, Nest

Role = Literal["store", "reduce", "cache"]


class Stage:
    """A loop nest that stores a node to memory, reduces it, or caches it for its consumers.

    The body is written over the `walked` axes, and the nest over `axes`. They are the same until an rfactor makes the
    reduction's loops the new axes. `base` then maps those to the walked ones.
    """

    def __init__(self, schedule: Stages, node: Node, role: Role, name: str) -> None:
        self.schedule, self.node, self.role, self.name = schedule, node, role, name
        self.scatters = role == "store" and isinstance(node, Scatter)
        self.source = node.args[0] if role == "reduce" else node.args[1] if self.scatters else node
        self.axes: dict[str, Index] = {f"a{axis}": extent for axis, extent in enumerate(self.source.shape)}
        reduced = [f"a{axis}" for axis in self.reduction.axes] if role == "reduce" else []
        self.result_axes = [name for name in self.axes if name not in reduced]  # the axes that a consumer indexes
        self.nest, self.walked, self.base = Nest.over(self.axes, reduced), self.axes, Nest((), {})
        self.partial: Stage | None = None  # what this stage reduces, after rfactor
        self.consumer: Stage | None = None  # the stage whose first `depth` loops are also this stage's
        self.depth = 0
        self.is_sibling = False  # whether it was attached by compute_with, and not by compute_at
        self.memory: str | None = None  # as the schedule demands it; by default the edges decide
        self.is_scheduled = False
        self.is_aligned = False  # whether one loop's start depends on others, so that the nest cannot be taken apart

    @property
    def reduction(self) -> Reduction:
        """What a stage whose role is "reduce" computes."""
        assert isinstance(self.node, Reduce)
        return self.node.reduction

    @property
    def variables(self) -> tuple[Index, ...]:
        return tuple(ix.variable(name, extent) for name, extent in self.walked.items())

    @property
    def walk(self) -> Nest:
        """The nest in terms of the walked axes."""
        return self.base.then(self.nest) if self.base.index else self.nest

    @property
    def chain(self) -> list[Stage]:
        """This stage, and then the partial reductions that rfactor put before it."""
        return [self, *(self.partial.chain if self.partial else ())]

    @property
    def attached(self) -> list[Stage]:
        """The stages that run directly inside this one's loops."""
        return [stage for stage in self.schedule.named.values() if stage.consumer is self]

    def __str__(self) -> str:
        named, labels = self.node, self.schedule.fusion.labels
        while named not in labels and named.args:
            named = named.args[0]
        shape = [self.schedule.guards.shown(self.axes[axis]) for axis in self.result_axes]
        role = {"store": "store", "reduce": "reduction", "cache": "value"}[self.role]
        label = "operand" if self.node in self.schedule.fusion.reads else labels.get(named, named.op)
        return f'{role} "{self.name}" ({label} {shape})'

    def position(self, loop: int) -> int:
        count = len(self.nest.loops)
        if not -count <= loop < count:
            way_out = f"Use a position from {-count} to {count - 1}" if count else "It is a single element"
            raise ScheduleError(f"the {self} has no loop {loop}: it has {count}. {way_out}.")
        return loop % count

    def owner(self, position: int) -> Stage:
        """The outermost stage that has this loop."""
        stage = self
        while stage.consumer and position < stage.depth:
            stage = stage.consumer
        return stage

    def check(self, nest: Nest) -> None:
        """Raises ScheduleError if the nest breaks a rule that depends on neither the other stages nor the device."""
        guards = self.schedule.guards
        loops = {
            position: replace(loop, extent=guards.resolve(loop.extent))
            for position, loop in enumerate(nest.loops)
            if position >= self.depth or nest.axes_of(loop)
        }
        real = {position: loop for position, loop in loops.items() if loop.kind != "broadcast"}
        for position, loop in loops.items():
            problem = None
            twins = [at for at, other in loops.items() if other.binding == loop.binding and at < position]
            if loop.binding in PARALLEL and twins:
                problem = f"loop {twins[0]} has it, and one index serves one loop. Merge the two, or bind one elsewhere"
            elif loop.binding == "vector" and self.depth <= position < max(real, default=0):
                problem = "a vector loop must be innermost. Reorder it, or use unroll"
            elif not isinstance(loop.extent, int) and loop.binding not in ("serial", *BLOCKS):
                problem = "only serial and block loops may have a run-time extent. Split or bound it first"
            elif loop.binding == "cluster" and position in real and guards.value(loop.extent) > MOST_BLOCKS_IN_CLUSTER:
                problem = f"a cluster has {MOST_BLOCKS_IN_CLUSTER} blocks at most. Split it with inner=False first"
            if problem:
                raise ScheduleError(
                    f"loop {position} of the {self}, of extent {loop.extent}, cannot be {loop.binding}: {problem}."
                )
        threads = {at: guards.value(loop.extent) for at, loop in real.items() if loop.binding in THREADS}
        if math.prod(threads.values()) > MOST_THREADS:
            raise ScheduleError(
                f"loops {list(threads)} of the {self} would take {math.prod(threads.values())} threads, and a block "
                f"has {MOST_THREADS} at most. Split further, and leave the outer part serial."
            )


class Stages:
    """The stages of one fusion. It starts with a serial nest for each reduction and each store.

    Every other node is inlined where it is used, until it is given a stage. `Schedule` adds the primitives.
    """

    def __init__(self, fusion: Fusion, guards: Guards) -> None:
        self.fusion, self.guards = fusion, guards
        self.stores = {node: Stage(self, node, "store", name) for node, name in fusion.store_names.items()}
        self.named = {stage.name: stage for stage in self.stores.values()}
        self.kept: dict[Node, Stage] = {node: self.value(node) for node in fusion.computed if isinstance(node, Reduce)}

    def value(self, node: Node) -> Stage:
        """The node's stage. An inlined node has one too, which joins the schedule once `keep` is called on it."""
        name, computed = self.fusion.names[node], node not in self.fusion.reads
        if name not in self.named:
            if isinstance(node, Scatter) and computed:
                raise ScheduleError(f'"{name}" assigns to a part of an array, so it can only be stored.')
            self.named[name] = Stage(self, node, "reduce" if isinstance(node, Reduce) and computed else "cache", name)
        return self.named[name]

    def find(self, name: str) -> Stage:
        if name in self.named:
            return self.named[name]
        nodes = {known: node for node, known in self.fusion.names.items()}
        if name not in nodes:
            near = difflib.get_close_matches(name, [*self.named, *nodes], cutoff=0.4)
            hint = f"Did you mean {' or '.join(map(repr, dict.fromkeys(near)))}? " if near else ""
            raise ScheduleError(f"the fusion has no tensor {name!r}. {hint}Print the fusion to see its names.")
        return self.value(nodes[name])

    def keep(self, stage: Stage) -> None:
        """Stops inlining the stage's node, if it was inlined."""
        if stage.role == "cache":
            self.kept[stage.node] = stage

    def add_partial(self, partial: Stage, of: Stage) -> None:
        partial.name = f"{of.name}.partial"
        while partial.name in self.named:
            partial.name += ".partial"
        self.named[partial.name] = partial

    def _below(self, stage: Stage) -> list[Node]:
        """The nodes that a stage's body reaches, as far as other stages and memory."""
        others = self.kept.keys() - {stage.node} if stage.role == "cache" else self.kept.keys()
        return toposort(stage.node.args[1:] if stage.scatters else [stage.source], others | set(self.fusion.reads))

    def inlined(self, stage: Stage) -> list[Node]:
        """The nodes that a stage computes itself."""
        own = (node for node in self._below(stage) if self.kept.get(node, stage) is stage)
        return [node for node in own if node not in self.fusion.reads]

    def producers(self) -> dict[Stage, list[Stage]]:
        """Each stage in running order, with the stages that it reads."""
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
                (loads if self.fusion.operand(node) else middle).extend(reversed(self.kept[node].chain))
            if node in self.stores:
                (overwrites if self.fusion.overwrites(node) else middle).append(self.stores[node])
        return loads + middle + overwrites
