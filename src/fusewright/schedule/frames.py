"""A stage in terms of the kernel's own variables, and the block, thread and iteration that produce each element."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.index import Index
from fusewright.schedule.inline import inline
from fusewright.schedule.nest import BLOCKS, FOREIGN, PARALLEL, SEQUENTIAL, THREADS, Loop, Nest
from fusewright.schedule.stage import Stage

#: The memories that an edge can go through, from the nearest, with the bindings that each one spans.
MEMORIES = {"registers": (), "shared": tuple(THREADS), "cluster": ("cluster",), "global": tuple(BLOCKS)}

#: A loop that several stages may be in: the outermost stage that has it, and its position there.
Place = tuple[Stage, int]


def farthest(memories: Sequence[str]) -> str:
    return max(memories, key=list(MEMORIES).index, default="registers")


def memory_across(binding: str) -> str:
    return next(memory for memory, bindings in MEMORIES.items() if binding in bindings)


def _repeating_axes(stage: Stage) -> set[str]:
    """The axes along which a cached value is only a broadcast, unless merged with one along which it varies."""
    if stage.role != "cache":
        return set()
    found = stage.axes.keys() - {f"a{axis}" for axis in stage.schedule.fusion.varying[stage.node]}
    groups = list(map(stage.nest.axes_of, stage.nest.loops)) if found else []
    while tied := [axes for axes in groups if axes & found and axes - found]:
        found -= tied[0]
    return found


def _without(nest: Nest, axes: Collection[str]) -> Nest:
    return replace(nest, index={**nest.index, **dict.fromkeys(axes, 0)})


class Frame:
    """A stage's loops as the kernel has them. `scope` holds those that it runs inside, and `loops` its own.

    Only sequential loops are shared. Threads, blocks and vector lanes run in parallel, so each stage has its own.
    A broadcast owns no loop and no storage, and neither does a loop of one iteration.

    A reduction may accumulate over the last loops of its scope. Its results then exist only in the first `outside`.
    """

    def __init__(self, stage: Stage) -> None:
        stage.check(stage.nest)
        self.stage, self.body = stage, inline(stage)
        self.resolve = stage.schedule.guards.resolve
        self.scope: list[Loop] = []
        self.loops: list[Loop] = []
        self.places: list[Place] = []  # of the sequential loops, from the outermost
        self._positions: dict[str, int] = {}
        self._renamed: dict[str, Index] = {}
        self._known: dict[tuple[Index, Index], Index] = {}
        self.repeats = _repeating_axes(stage)
        nest, walk = (_without(nest, self.repeats) for nest in (stage.nest, stage.walk))
        used = ix.names(*nest.index.values())
        ranged = dict(zip(stage.walked, stage.variables, strict=True))
        lanes: list[Loop] = []
        for position, (loop, walked) in enumerate(zip(nest.loops, walk.loops, strict=True)):
            extent, sequential = self.resolve(loop.extent), loop.binding in SEQUENTIAL
            inherited = sequential and position < stage.depth
            self._renamed[loop.name] = 0
            if loop.kind == "broadcast" or extent == 1 or not (inherited or loop.name in used):
                continue
            name = PARALLEL.get(loop.binding) or (f"i{len(self.places)}" if sequential else f"v{len(lanes)}")
            final = replace(loop, name=name, extent=extent)
            (self.scope if inherited else lanes if loop.binding == "vector" else self.loops).append(final)
            if sequential:
                self.places.append((stage.owner(position), position))
            self._renamed[loop.name], self._positions[name] = final.counter, position
            self._known[self.resolve(ix.substitute(walked.coordinate, ranged)), extent] = final.counter
        self.loops += [replace(loop, binding="unroll") for loop in lanes[:-1]] + lanes[-1:]
        kinds = [loop.kind for loop in self.scope]
        self.outside = [*kinds, "reduction"].index("reduction")
        if "iteration" in kinds[self.outside :]:
            raise ScheduleError(
                f"the {stage} shares a loop over its results, inside loop "
                f"{self.position(self.scope[self.outside])}, which reduces. Reorder them, or share fewer loops."
            )
        self._relevant = {ix.lone_symbol(self._renamed[name]) for name in used if name in self._renamed}
        self.index = {axis: self._in_loops(value) for axis, value in nest.index.items()}
        self._walked = {axis: self._in_loops(value) for axis, value in walk.index.items()}
        self.bounds = ix.conditions(map(self._in_loops, nest.part(stage.result_axes).masks))
        walked_masks = map(self._in_loops, walk.part(walk.index).masks)
        self.masks = ix.conditions([*walked_masks, *map(self.from_axes, self.body.masks)])

    def position(self, loop: Loop) -> int:
        """The number by which the schedule knows a loop."""
        return self._positions[loop.name]

    def _in_loops(self, x: Index) -> Index:
        return ix.substitute(self.resolve(x), self._renamed)

    def from_axes(self, x: Index) -> Index:
        return ix.substitute(self.resolve(x), self._walked)

    @property
    def parallel(self) -> dict[str, Loop]:
        return {loop.binding: loop for loop in self.loops if loop.binding in PARALLEL}

    @property
    def grid(self) -> dict[str, Index]:
        return {binding: loop.extent for binding, loop in self.parallel.items() if binding in BLOCKS}

    def common_scope(self, other: Frame) -> int:
        """How many sequential loops the two stages are both in."""
        same = [mine == theirs for mine, theirs in zip(self.places, other.places, strict=False)]
        return [*same, False].index(False)

    def follow(self, reader: Frame, at: Sequence[Index]) -> dict[str, Index | None]:
        """The value of each non-reducing loop's variable at which this stage produces the element that a reader wants.

        `at` is in terms of the reader's axes, and the values are in terms of its loops. An unknown one is None.
        """
        element = dict(zip(self.stage.result_axes, at, strict=True))
        for axis, variable in zip(reader.stage.walked, reader.stage.variables, strict=True):
            element[f"{reader.stage.name}{FOREIGN}{axis}"] = variable
        iterations: dict[str, Index | None] = {}
        for loop in (*self.scope, *self.loops):
            # After an all-reduce every participant holds the result, and a loop that moves nothing repeats it.
            if loop.kind == "iteration" and loop.name in self._relevant:
                coordinate = self.resolve(ix.substitute(loop.coordinate, element))
                derived = None if loop.is_foreign else reader.from_axes(coordinate)
                iterations[loop.name] = reader._known.get((coordinate, loop.extent), derived)
        return iterations

    def distance(self, reader: Frame, iterations: Mapping[str, Index | None]) -> str:
        """The nearest memory that the reader's thread and the thread that produces the element can both reach."""
        theirs = {binding: loop.counter for binding, loop in reader.parallel.items()}
        apart = [
            memory_across(binding)
            for binding, loop in self.parallel.items()
            if loop.name in iterations and iterations[loop.name] != theirs.get(binding)
        ]
        other_grid = any(reader.grid.get(binding) != extent for binding, extent in self.grid.items())
        return "global" if other_grid or None in iterations.values() else farthest(apart)

    def is_same_iteration(self, iterations: Mapping[str, Index | None], count: int) -> bool:
        """Whether the element is produced in the current iteration of the first `count` sequential loops."""
        sequential = [loop for loop in (*self.scope, *self.loops) if loop.binding in SEQUENTIAL]
        return all(iterations.get(loop.name, loop.counter) == loop.counter for loop in sequential[:count])
