"""What the patterns need to know of a fusion: which axes of its stages are the same, and their strides."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fusewright.autoschedule.limits import too_long
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.errors import ScheduleError
from fusewright.ir.index import Index
from fusewright.ir.target import Target
from fusewright.schedule import Schedule, Stage
from fusewright.schedule.inline import Access, Body, inline

#: Whether an axis is inner, and its place among its like. Sorting by it gives the loop order.
Label = tuple[bool, tuple[float, ...]]


class Axes(NamedTuple):
    """A stage's axes, without those of length 1, from the slowest to the fastest in memory.

    Outer axes are those that the kernel's reductions keep, and blocks share them out.
    """

    outer: tuple[str, ...]
    inner: tuple[str, ...]


class Flat(NamedTuple):
    """An access to memory in terms of a stage's axes."""

    buffer: Buffer
    address: Index
    when: tuple[Index, ...]


def labels_of_source(labels: Mapping[str, Label], names: Sequence[str], index: Sequence[Index]) -> dict[str, Label]:
    """Carry a reader's labels to the axes of what it reads."""
    found = {}
    for position, (name, value) in enumerate(zip(names, index, strict=True)):
        used = [labels[variable] for variable in ix.names(value) if variable in labels]
        if len({inner for inner, _ in used}) == 1:
            inner, place = min(used)
            found[name] = (inner, (*place, position))
    return found


class Domain:
    def __init__(self, schedule: Schedule, target: Target, caching: bool) -> None:
        self.schedule, self.target, self.caching, self.guards = schedule, target, caching, schedule.guards
        self.bodies: dict[Stage, Body] = {stage: inline(schedule, stage) for stage in schedule.stages}
        self.flat = {stage: self._flat(stage, body) for stage, body in self.bodies.items()}
        reductions = [stage for stage in self.bodies if stage.role == "reduce"]
        self.leader = max(
            reductions or self.bodies, key=lambda stage: self.guards.value(self.extent(stage, stage.axes))
        )
        order = self._memory_order(self.leader)
        reduced = [name for name in order if name not in self.leader.result_axes]
        self.pattern = "pointwise" if not reductions else "rows" if order[-1] in reduced else "columns"
        self.labels = self._spread()
        self.axes = {stage: self.arrange(stage, self.labels[stage]) for stage in self.bodies}
        self._require_one_domain()

    def extent(self, stage: Stage, names: Iterable[str]) -> Index:
        return self.guards.resolve(ix.product(stage.axes[name] for name in names))

    def _flat(self, stage: Stage, body: Body) -> list[Flat]:
        """The accesses to memory, led by the one that moves the most bytes; of equals, by the store."""
        found = [
            Flat(a.source, a.source.address(a.at), a.when + body.masks)
            for a in body.accesses
            if isinstance(a.source, Buffer)
        ]
        dest = body.dest.attr.source if body.dest else None
        return sorted(
            found,
            key=lambda flat: (
                -len(ix.names(flat.address) & stage.axes.keys()),
                flat.buffer != dest,
                -flat.buffer.dtype.bits,
            ),
        )

    def _step(self, stage: Stage, x: Index, name: str) -> int:
        """How far `x` typically moves with the first step along an axis."""
        start = self.guards.typical | {variable: 0 for variable in ix.names(x) if variable not in self.guards.typical}
        return abs(ix.evaluate(x, start | {name: 1}) - ix.evaluate(x, start))

    def _memory_order(self, stage: Stage) -> list[str]:
        names = [name for name, extent in stage.axes.items() if extent != 1]
        if not self.flat[stage]:
            return names
        steps = [self._step(stage, self.flat[stage][0].address, name) for name in names]
        for position in reversed(range(len(names))):  # an axis that moves nothing keeps its place
            steps[position] = steps[position] or max(steps[position + 1 :], default=0)
        return [name for _, name in sorted(zip(steps, names, strict=True), key=lambda pair: -pair[0])]

    def _own_labels(self, stage: Stage) -> dict[str, Label]:
        """For the axes that no neighbour has labelled."""
        kept = stage.result_axes if stage.role == "reduce" or self.pattern == "pointwise" else ()
        return {name: (name not in kept, (place,)) for place, name in enumerate(self._memory_order(stage))}

    def _spread(self) -> dict[Any, dict[str, Label]]:
        """Label the leader's axes, and follow reads to and from every other stage and buffer."""
        labels: dict[Any, dict[str, Label]] = {stage: {} for stage in self.bodies}
        links = [(stage, access) for stage, body in self.bodies.items() for access in body.accesses]
        links.sort(key=lambda link: isinstance(link[1].source, Buffer))
        for seed in (self.leader, *self.bodies):
            known = -1
            labels[seed] = self._own_labels(seed) | labels[seed]
            while known < (known := sum(map(len, labels.values()))):
                for reader, access in links:
                    self._link(reader, access, labels)
        return labels

    def _link(self, reader: Stage, access: Access, labels: dict[Any, dict[str, Label]]) -> None:
        source, index, _ = access
        names = source.result_axes if isinstance(source, Stage) else [f"a{axis}" for axis in range(len(index))]
        theirs = labels[source] = labels_of_source(labels[reader], names, index) | labels.get(source, {})
        for name, value in zip(names, index, strict=True):
            if name in theirs:
                inner, place = theirs[name]
                for variable in (ix.names(value) & reader.axes.keys()) - labels[reader].keys():
                    labels[reader][variable] = (inner, (*place, -self._step(reader, value, variable)))

    def arrange(self, stage: Stage, labels: dict[str, Label]) -> Axes:
        names = sorted((name for name, extent in stage.axes.items() if extent != 1), key=lambda name: labels[name][1])
        inner = {
            name for name in names if (name not in stage.result_axes if stage.role == "reduce" else labels[name][0])
        }
        return Axes(tuple(name for name in names if name not in inner), tuple(name for name in names if name in inner))

    def _require_one_domain(self) -> None:
        rows, length = (self.extent(self.leader, names) for names in self.axes[self.leader])
        for stage, (outer, inner) in self.axes.items():
            if self.extent(stage, outer) != rows:
                raise ScheduleError(f"the {stage} and the {self.leader} do not run over the same rows.")
            own = self.extent(stage, inner)  # the leader's own length has been cut already
            if own != length and too_long(own, rows, self.pattern == "rows", self.guards, self.target):
                raise ScheduleError(f"too few blocks would share the work of the {stage}.")

    def fastest(self, stage: Stage) -> tuple[str, ...]:
        """The axes that vectors run along."""
        return self.axes[stage].inner if self.pattern == "rows" else self.axes[stage].outer

    def contiguous(self, stage: Stage) -> tuple[str, ...]:
        """The last of the fastest axes, as many as every access walks with one stride."""
        names = self.fastest(stage)
        for position in reversed(range(1, len(names))):
            outer, inner = names[position - 1 : position + 1]
            for x in (x for flat in self.flat.get(stage, ()) for x in (flat.address, *flat.when)):
                slow, fast = ix.slope(x, outer), ix.slope(x, inner)
                if fast is None or slow != fast * stage.axes[inner]:
                    return names[position:]
        return names

    def loops(self, stage: Stage, *groups: Sequence[str]) -> Stage:
        """Make each group of axes that is not empty one loop, and those the stage's innermost."""
        order = [list(stage.axes).index(name) for group in groups for name in group]
        if order != list(range(len(stage.axes) - len(order), len(stage.axes))):
            stage.reorder(order)
        position = -1
        for group in reversed([group for group in groups if group]):
            for _ in group[1:]:
                stage.merge(position - 1)
            position -= 1
        return stage
