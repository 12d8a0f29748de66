"""One tensor's loop nest, and the scheduling primitives on it. Each checks first, then rewrites."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Concatenate, Literal, NamedTuple, ParamSpec

from fusewright.ir import index as ix
from fusewright.ir.buffer import dense_strides
from fusewright.ir.errors import ScheduleError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node, Reduce, Reduction, Scatter
from fusewright.ir.target import MOST_BLOCKS_IN_CLUSTER, MOST_THREADS
from fusewright.schedule import sharing
from fusewright.schedule.nest import BINDINGS, BLOCKS, PARALLEL, THREADS, Nest

if TYPE_CHECKING:
    from fusewright.schedule.schedule import Schedule

Role = Literal["store", "reduce", "cache"]
P = ParamSpec("P")

_MEMORIES = ("registers", "shared")
_LARGEST_FACTOR = 2**30


class Step(NamedTuple):
    """A call of a primitive, with stages given by name."""

    stage: str
    primitive: str
    args: tuple[Any, ...]
    options: Mapping[str, Any]


def _primitive(method: Callable[Concatenate[Stage, P], Stage]) -> Callable[Concatenate[Stage, P], Stage]:
    """Record the call. An inlined value becomes a stage with its first."""

    @functools.wraps(method)
    def recorded(self: Stage, /, *args: P.args, **options: P.kwargs) -> Stage:
        if self.role == "cache":
            self.schedule.kept[self.node] = self
        result = method(self, *args, **options)
        self.schedule.steps.append(Step(self.name, method.__name__, args, options))
        return result

    return recorded


class Stage:
    """It stores a node to memory, reduces, or keeps a value for its readers.

    The body is written over the `walked` axes, and the nest over `axes`. They are the same until an
    rfactor, which makes the reduction's loops the new axes; `base` then leads from the one to the other.
    """

    def __init__(self, schedule: Schedule, node: Node, role: Role, name: str) -> None:
        self.schedule, self.node, self.role, self.name = schedule, node, role, name
        scatters = role == "store" and isinstance(node, Scatter)
        self.source = node.args[0] if role == "reduce" else node.args[1] if scatters else node
        self.axes: dict[str, Index] = {f"a{axis}": extent for axis, extent in enumerate(self.source.shape)}
        reduced = [f"a{axis}" for axis in self.reduction.axes] if role == "reduce" else []
        self.result_axes = [name for name in self.axes if name not in reduced]  # what a reader's index means
        self.nest, self.walked, self.base = Nest.over(self.axes, reduced), self.axes, Nest((), {})
        self.partial: Stage | None = None  # what this stage reduces, after rfactor
        self.host: Stage | None = None  # the consumer whose first `depth` loops are also this stage's
        self.depth = 0
        self.is_sibling = False  # whether it came to its host by compute_with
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
    def guests(self) -> list[Stage]:
        return [stage for stage in self.schedule.hosted if stage.host is self]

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
        while stage.host and position < stage.depth:
            stage = stage.host
        return stage

    def _own(self, loop: int, unbound: bool = True) -> int:
        """The position of a loop that this stage may rebuild."""
        position = self.position(loop)
        if position < self.depth:
            raise ScheduleError(
                f"loop {loop} of the {self} belongs to the {self.host}, where it is computed. Change it there."
            )
        if unbound and (binding := self.nest.loops[position].binding) != "serial":
            raise ScheduleError(
                f"loop {loop} of the {self} is bound to {binding}, and a bound loop cannot change. "
                "Split and merge first, then parallelize."
            )
        return position

    def _change(self, position: int, change: Callable[[Nest], Nest], gained: int = 0) -> Stage:
        """Stages that share the loop follow."""
        self.nest, self.is_scheduled = change(self.nest), True
        for guest in self.guests:
            if position < guest.depth:
                guest.depth += gained
                guest._change(position, change, gained)
        return self

    def _require_size(self, verb: str, loop: int, size: int) -> None:
        if not 1 <= size <= _LARGEST_FACTOR:
            raise ScheduleError(f"cannot {verb} loop {loop} of the {self} by {size}. Use 1 to {_LARGEST_FACTOR}.")

    def _require_product(self, position: int, refusal: str) -> None:
        """Indices divide by products alone, and `align` makes a sum of a run-time extent."""
        if len(ix.terms(self.nest.loops[position].extent)) > 1:
            raise ScheduleError(f"{refusal}: loop {position} is aligned, and has a run-time extent. Bound it first.")

    @_primitive
    def split(self, loop: int, factor: int, *, inner: bool = True) -> Stage:
        """for i in n  ->  for a in ceil(n / factor): for b in factor. Without `inner`, `factor` is a's extent."""
        position = self._own(loop)
        self._require_size("split", loop, factor)
        if not inner:
            self._require_product(position, f"cannot split loop {loop} of the {self} into {factor} parts")
        return self._change(position, lambda nest: nest.split(position, factor, inner), gained=1)

    @_primitive
    def bound(self, loop: int, extent: int) -> Stage:
        """for i in n  ->  for i in extent: if i < n. This makes a size static, and guards n <= extent."""
        position, guards = self._own(loop), self.schedule.guards
        self._require_size("bound", loop, extent)
        if not guards.allows(self.nest.loops[position].extent, extent):
            actual = guards.value(self.nest.loops[position].extent)
            raise ScheduleError(
                f"cannot bound loop {loop} of the {self} by {extent}: it runs to {actual}. Raise the bound."
            )
        return self._change(position, lambda nest: nest.stretch(position, extent))

    @_primitive
    def align(self, loop: int, factor: int) -> Stage:
        """for j in n  ->  for k in n + factor - 1: if 0 <= k - skew < n, where the row starts at skew modulo factor."""
        position = self._own(loop)
        self._require_size("align", loop, factor)
        if self.host or self.guests or self.partial or self.base.index:
            raise ScheduleError(f"cannot align the {self}, which shares its loops or its sum. Align it first.")
        if self.nest.loops[position].kind == "broadcast":
            return self
        strides = zip(self.axes, dense_strides(list(self.axes.values())), strict=True)
        rows = {axis: stride for axis, stride in strides if axis in self.result_axes and self.axes[axis] != 1}
        self.is_aligned = True
        return self._change(position, lambda nest: nest.align(position, factor, rows))

    @_primitive
    def merge(self, loop: int) -> Stage:
        """for i in m: for j in n  ->  for k in m * n"""
        position = self._own(loop)
        refusal = f"cannot merge loops {position} and {position + 1} of the {self}"
        if position + 1 == len(self.nest.loops):
            raise ScheduleError(f"{refusal}: {position} is the innermost. Name the outer loop of the two.")
        self._require_product(self._own(position + 1), refusal)
        for guest in (self, *sharing.inside(self)):
            depth, both = sharing.common_depth(guest, self), guest.nest.loops[position : position + 2]
            if depth > position + 1 and {loop.kind for loop in both} == {"iteration", "reduction"}:
                raise ScheduleError(
                    f"{refusal}: only one of them is a reduction{'' if guest is self else f' in the {guest}'}. "
                    "Reorder so that like loops are neighbours."
                )
            if depth == position + 1:
                raise ScheduleError(f"{refusal}: the {guest} is computed between them. Merge before compute_at.")
        return self._change(position, lambda nest: nest.merge(position), gained=-1)

    @_primitive
    def reorder(self, order: Sequence[int]) -> Stage:
        """Make these the innermost loops, in this order; the others keep theirs."""
        moved = [self.position(loop) for loop in order]
        refusal = f"cannot reorder the {self} to {list(order)}"
        if len(set(moved)) < len(moved):
            raise ScheduleError(f"{refusal}: each loop may be named once.")
        new = [position for position in range(len(self.nest.loops)) if position not in moved] + moved
        first = next((position for position, old in enumerate(new) if position != old), None)
        if first is None:
            return self
        self._own(first, unbound=False)
        guests = {guest: sharing.common_depth(guest, self) for guest in sharing.inside(self)}
        for guest, shared in guests.items():
            if sorted(new[:shared]) != list(range(shared)):
                raise ScheduleError(
                    f"{refusal}: the {guest} is computed between those loops. Reorder before compute_at."
                )
        self.check(self.nest.reorder(new))
        self.nest, self.is_scheduled = self.nest.reorder(new), True
        for guest, shared in guests.items():
            guest.nest = guest.nest.reorder([*new[:shared], *range(shared, len(guest.nest.loops))])
        return self

    @_primitive
    def parallelize(self, loop: int, binding: str) -> Stage:
        """Say how a loop runs, in every stage that shares it."""
        position = self.position(loop)
        if binding not in BINDINGS:
            raise ScheduleError(
                f"cannot bind loop {loop} of the {self} to {binding!r}. Use one of: {', '.join(BINDINGS)}."
            )
        owner = self.owner(position)
        owner.check(owner.nest.bind(position, binding))
        owner._change(position, lambda nest: nest.bind(position, binding))
        return self

    def check(self, nest: Nest) -> None:
        """The rules that hold of one nest, whatever the others and the device are."""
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

    @_primitive
    def rfactor(self, loops: Sequence[int]) -> Stage:
        """Move these reduction loops to a new stage, which is returned; this one finishes its results."""
        positions, nest = {self._own(loop, unbound=False) for loop in loops}, self.nest
        if self.role != "reduce" or not positions or any(nest.loops[at].kind == "iteration" for at in positions):
            raise ScheduleError(f"cannot rfactor loops {list(loops)} of the {self}: name reduction loops only.")
        sharing.require_unaligned(self)
        partial, guests = copy.copy(self), self.guests
        base, partial.nest, self.nest = nest.factor(positions, self.result_axes, f"r{len(self.schedule.steps)}_")
        extents = self.axes | {loop.name: loop.extent for loop in base.loops}
        partial.axes, self.axes = ({axis: extents[axis] for axis in part.nest.index} for part in (partial, self))
        partial.base = self.base.then(base) if self.base.index else base
        partial.result_axes, partial.memory = list(self.axes), None
        self.walked, self.base, self.partial, self.is_scheduled = self.axes, Nest((), {}), partial, True
        self.schedule.add_partial(partial, self)
        for guest in guests:
            guest.host = partial
        return partial

    @_primitive
    def cache(self, memory: str | None = None) -> Stage:
        """Compute the value once and keep it on chip. For a store, a new stage does so, and is returned."""
        if memory not in (None, *_MEMORIES):
            raise ScheduleError(f"cannot keep the {self} in {memory!r}. Use one of: {', '.join(_MEMORIES)}.")
        kept = self.schedule.value(self.node) if self.role == "store" else self
        if kept.role == "cache":
            self.schedule.kept[kept.node] = kept
        kept.memory = memory
        return kept

    @_primitive
    def compute_at(self, consumer: str, loop: int) -> Stage:
        """Take the consumer's loops, and run inside this one of them."""
        host = self.schedule.find(consumer)
        sharing.compute_at(self, host, host.position(loop) + 1)
        return self

    @_primitive
    def compute_with(self, other: str, loop: int) -> Stage:
        """for i: A; for i: B  ->  for i: A; B. The loops up to this one must be alike, and `other` comes last."""
        host = self.schedule.find(other)
        sharing.compute_with(self, host, host.position(loop) + 1)
        return self

    @_primitive
    def propagate(self, to: Sequence[str] | None = None) -> Stage:
        """Give other stages these loops and bindings, along the axes that they have in common."""
        sharing.propagate(self, None if to is None else [self.schedule.find(name) for name in to])
        return self
