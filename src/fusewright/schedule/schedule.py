"""The scheduling primitives. Each one checks that it is legal, and then rewrites a stage's loop nest."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec

from fusewright.ir import index as ix
from fusewright.ir.buffer import dense_strides
from fusewright.ir.errors import ScheduleError
from fusewright.ir.guards import Guards
from fusewright.schedule import sharing
from fusewright.schedule.fusion import Fusion
from fusewright.schedule.nest import BINDINGS, BLOCKS, SEQUENTIAL, Nest
from fusewright.schedule.stage import Stage, Stages

P = ParamSpec("P")

_MEMORIES = ("registers", "shared")
_LARGEST_FACTOR = 2**30


class PrimitiveCall(NamedTuple):
    """One step of a schedule: a call of a primitive, with stages given by name."""

    stage: str
    primitive: str
    args: tuple[Any, ...]
    options: Mapping[str, Any]


def _primitive(
    method: Callable[Concatenate[Schedule, Stage, P], Stage],
) -> Callable[Concatenate[Schedule, Stage, P], Stage]:
    """Records each call of the method. An inlined value becomes a stage with the first call on it."""

    @functools.wraps(method)
    def recorded(self: Schedule, stage: Stage, /, *args: P.args, **options: P.kwargs) -> Stage:
        self.keep(stage)
        result = method(self, stage, *args, **options)
        self.steps.append(PrimitiveCall(stage.name, method.__name__, args, options))
        return result

    return recorded


def _own(stage: Stage, loop: int, unbound: bool = True) -> int:
    """The position of a loop, which must be the stage's own and by default not yet bound."""
    position = stage.position(loop)
    if position < stage.depth:
        raise ScheduleError(
            f"loop {loop} of the {stage} belongs to the {stage.consumer}, where it is computed. Change it there."
        )
    if unbound and (binding := stage.nest.loops[position].binding) != "serial":
        raise ScheduleError(
            f"loop {loop} of the {stage} is bound to {binding}, and a bound loop cannot change. "
            "Split and merge first, then parallelize."
        )
    return position


def _change(stage: Stage, position: int, change: Callable[[Nest], Nest], gained: int = 0) -> Stage:
    """Changes a loop, also in the stages that share it. `gained` is the number of loops that this adds."""
    stage.nest, stage.is_scheduled = change(stage.nest), True
    for inner in stage.attached:
        if position < inner.depth:
            inner.depth += gained
            _change(inner, position, change, gained)
    return stage


def _require_size(stage: Stage, verb: str, loop: int, size: int) -> None:
    if not 1 <= size <= _LARGEST_FACTOR:
        raise ScheduleError(f"cannot {verb} loop {loop} of the {stage} by {size}. Use 1 to {_LARGEST_FACTOR}.")


def _require_product(stage: Stage, position: int, refusal: str) -> None:
    """An index can only be divided by a product, and `align` turns a run-time extent into a sum."""
    if len(ix.terms(stage.nest.loops[position].extent)) > 1:
        raise ScheduleError(f"{refusal}: loop {position} is aligned, and has a run-time extent. Bound it first.")


class Schedule(Stages):
    """The stages of one fusion, with the steps that have been taken on them."""

    def __init__(self, fusion: Fusion, guards: Guards, steps: Iterable[PrimitiveCall] = ()) -> None:
        self.fusion, self.guards = fusion, guards
        self.restart(steps)

    def restart(self, steps: Iterable[PrimitiveCall]) -> None:
        """Goes back to the unscheduled stages, and takes these steps."""
        super().__init__(self.fusion, self.guards)
        self.steps: list[PrimitiveCall] = []
        for step in steps:
            self.apply(step)

    def apply(self, step: PrimitiveCall) -> Stage:
        result: Stage = getattr(self, step.primitive)(self.find(step.stage), *step.args, **step.options)
        return result

    def completed(self, thread_accumulators: bool = False) -> Schedule:
        """A copy in which each unscheduled store takes the loops of the stage that it writes out.

        The CPU runs a block's threads one after another. With `thread_accumulators`, each of them still gets an
        accumulator of its own, as on a GPU.
        """
        twin = Schedule(self.fusion, self.guards, self.steps)
        for stage in twin.stages if thread_accumulators else ():
            reducing = {at: loop.binding for at, loop in enumerate(stage.nest.loops) if loop.kind == "reduction"}
            sequential = [at for at, binding in reducing.items() if binding in SEQUENTIAL]
            if 0 < len(sequential) < len(reducing) and BLOCKS.keys().isdisjoint(reducing.values()):
                leading = len(stage.nest.leading)
                partial = twin.rfactor(stage, sequential)
                partial.consumer, partial.depth = stage, leading
        twin.steps = list(self.steps)
        for store in twin.stores.values():
            if not store.is_scheduled and not store.attached:
                sharing.follow_producer(store)
        return twin

    @_primitive
    def split(self, stage: Stage, loop: int, factor: int, *, inner: bool = True) -> Stage:
        """for i in n  ->  for a in ceil(n / factor): for b in factor. Without `inner`, `factor` is a's extent."""
        position = _own(stage, loop)
        _require_size(stage, "split", loop, factor)
        if not inner:
            _require_product(stage, position, f"cannot split loop {loop} of the {stage} into {factor} parts")
        return _change(stage, position, lambda nest: nest.split(position, factor, inner), gained=1)

    @_primitive
    def bound(self, stage: Stage, loop: int, extent: int) -> Stage:
        """for i in n  ->  for i in extent: if i < n. This makes a size static, and guards n <= extent."""
        position, guards = _own(stage, loop), self.guards
        _require_size(stage, "bound", loop, extent)
        if not guards.allows(stage.nest.loops[position].extent, extent):
            actual = guards.value(stage.nest.loops[position].extent)
            raise ScheduleError(
                f"cannot bound loop {loop} of the {stage} by {extent}: it runs to {actual}. Raise the bound."
            )
        return _change(stage, position, lambda nest: nest.stretch(position, extent))

    @_primitive
    def align(self, stage: Stage, loop: int, factor: int) -> Stage:
        """for j in n  ->  for k in n + factor - 1: if 0 <= k - skew < n, where the row starts at skew modulo factor."""
        position = _own(stage, loop)
        _require_size(stage, "align", loop, factor)
        if stage.consumer or stage.attached or stage.partial or stage.base.index:
            raise ScheduleError(f"cannot align the {stage}, which shares its loops or has an rfactor. Align it first.")
        if stage.nest.loops[position].kind == "broadcast":
            return stage
        strides = zip(stage.axes, dense_strides(list(stage.axes.values())), strict=True)
        rows = {axis: stride for axis, stride in strides if axis in stage.result_axes and stage.axes[axis] != 1}
        stage.is_aligned = True
        return _change(stage, position, lambda nest: nest.align(position, factor, rows))

    @_primitive
    def merge(self, stage: Stage, loop: int) -> Stage:
        """for i in m: for j in n  ->  for k in m * n"""
        position = _own(stage, loop)
        refusal = f"cannot merge loops {position} and {position + 1} of the {stage}"
        if position + 1 == len(stage.nest.loops):
            raise ScheduleError(f"{refusal}: {position} is the innermost. Name the outer loop of the two.")
        _require_product(stage, _own(stage, position + 1), refusal)
        for inner, depth in sharing.shared_depths(stage).items():
            both = inner.nest.loops[position : position + 2]
            if depth > position + 1 and {loop.kind for loop in both} == {"iteration", "reduction"}:
                raise ScheduleError(
                    f"{refusal}: only one of them is a reduction{'' if inner is stage else f' in the {inner}'}. "
                    "Reorder so that like loops are neighbours."
                )
            if depth == position + 1:
                raise ScheduleError(f"{refusal}: the {inner} is computed between them. Merge before compute_at.")
        return _change(stage, position, lambda nest: nest.merge(position), gained=-1)

    @_primitive
    def reorder(self, stage: Stage, order: Sequence[int]) -> Stage:
        """Make these the innermost loops, in this order; the others keep theirs."""
        moved = [stage.position(loop) for loop in order]
        refusal = f"cannot reorder the {stage} to {list(order)}"
        if len(set(moved)) < len(moved):
            raise ScheduleError(f"{refusal}: each loop may be named once.")
        new = [position for position in range(len(stage.nest.loops)) if position not in moved] + moved
        first = next((position for position, old in enumerate(new) if position != old), None)
        if first is None:
            return stage
        _own(stage, first, unbound=False)
        depths = sharing.shared_depths(stage)
        for inner, shared in depths.items():
            if sorted(new[:shared]) != list(range(shared)):
                raise ScheduleError(
                    f"{refusal}: the {inner} is computed between those loops. Reorder before compute_at."
                )
        stage.check(stage.nest.reorder(new))
        stage.is_scheduled = True
        for inner, shared in depths.items():
            inner.nest = inner.nest.reorder([*new[:shared], *range(shared, len(inner.nest.loops))])
        return stage

    @_primitive
    def parallelize(self, stage: Stage, loop: int, binding: str) -> Stage:
        """Say how a loop runs, in every stage that shares it."""
        position = stage.position(loop)
        if binding not in BINDINGS:
            raise ScheduleError(
                f"cannot bind loop {loop} of the {stage} to {binding!r}. Use one of: {', '.join(BINDINGS)}."
            )
        owner = stage.owner(position)
        owner.check(owner.nest.bind(position, binding))
        _change(owner, position, lambda nest: nest.bind(position, binding))
        return stage

    @_primitive
    def rfactor(self, stage: Stage, loops: Sequence[int]) -> Stage:
        """Move these reduction loops to a new stage, which is returned; this one finishes its results."""
        positions, nest = {_own(stage, loop, unbound=False) for loop in loops}, stage.nest
        if stage.role != "reduce" or not positions or any(nest.loops[at].kind == "iteration" for at in positions):
            raise ScheduleError(f"cannot rfactor loops {list(loops)} of the {stage}: name reduction loops only.")
        sharing.require_unaligned(stage)
        partial, attached = copy.copy(stage), stage.attached
        base, partial.nest, stage.nest = nest.factor(positions, stage.result_axes, f"r{len(self.steps)}_")
        extents = stage.axes | {loop.name: loop.extent for loop in base.loops}
        partial.axes, stage.axes = ({axis: extents[axis] for axis in part.nest.index} for part in (partial, stage))
        partial.base = stage.base.then(base)
        partial.result_axes, partial.memory = list(stage.axes), None
        stage.walked, stage.base, stage.partial, stage.is_scheduled = stage.axes, Nest((), {}), partial, True
        self.add_partial(partial, stage)
        for inner in attached:
            inner.consumer = partial
        return partial

    @_primitive
    def cache(self, stage: Stage, memory: str | None = None) -> Stage:
        """Compute the value once and keep it on chip. For a store, a new stage does so, and is returned."""
        if memory not in (None, *_MEMORIES):
            raise ScheduleError(f"cannot keep the {stage} in {memory!r}. Use one of: {', '.join(_MEMORIES)}.")
        kept = self.value(stage.node) if stage.role == "store" else stage
        self.keep(kept)
        kept.memory = memory
        return kept

    @_primitive
    def compute_at(self, stage: Stage, consumer: str, loop: int) -> Stage:
        """Take the consumer's loops, and run inside this one of them."""
        outer = self.find(consumer)
        sharing.compute_at(stage, outer, outer.position(loop) + 1)
        return stage

    @_primitive
    def compute_with(self, stage: Stage, other: str, loop: int) -> Stage:
        """for i: A; for i: B  ->  for i: A; B. The loops up to this one must be alike, and `other` comes last."""
        outer = self.find(other)
        sharing.compute_with(stage, outer, outer.position(loop) + 1)
        return stage

    @_primitive
    def propagate(self, stage: Stage, to: Sequence[str] | None = None) -> Stage:
        """Give other stages these loops and bindings, along the axes that they have in common."""
        sharing.propagate(stage, None if to is None else [self.find(name) for name in to])
        return stage
