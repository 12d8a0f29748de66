"""`Plan.save`: each plan's trace, with its kernels for each target."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from fusewright.api import forms, trees
from fusewright.api.tracing import Call, Traced, borrowed, outlines_of
from fusewright.backends.interface import backend, named_targets
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.choices import Choices
from fusewright.ir.errors import ArgumentError
from fusewright.ir.graph import toposort
from fusewright.ir.nodes import Matmul
from fusewright.ir.target import CPU, Target
from fusewright.plan import Plan, build_plan
from fusewright.plan.saved.entries import Build, Entry, Weight
from fusewright.runtime import building, memory
from fusewright.runtime.adapters import layout_of
from fusewright.runtime.memory import Device

if TYPE_CHECKING:
    from fusewright.fusion.by_hand import Scheduler


class Form(NamedTuple):
    """Which function was called, and how."""

    identity: str
    name: str
    function: Callable[..., Any]
    call: Call  # with slots for its leaves
    bound: int  # how many of the first arguments are a method's object
    parameters: Any = None  # as a file had them, in place of the call


class Origin(NamedTuple):
    """What saving a plan needs. It does not refer to the plan, so no reference cycle delays freeing that."""

    form: Form
    traced: Traced
    outside: list[tuple[object, ...]]
    row_major: bool
    by_hand: Scheduler | Mapping[int, Scheduler] | None
    choices: Choices
    is_unusual: bool  # whether the call had aliases or lazily negated tensors

    def save(self, plans: Sequence[Plan], path: str | os.PathLike[str], target: str | Iterable[str] | None) -> None:
        from fusewright.plan.saved import files  # on first use, to keep the package's import short

        origins = [origin for plan in plans if isinstance(origin := getattr(plan, "_origin", None), Origin)]
        if len(origins) < len(plans) or any(origin.form.identity != self.form.identity for origin in origins):
            raise ArgumentError("`also` takes other plans of the same compiled function. Save each function by itself.")
        targets, distinct = _targets(target, plans[0]._target), dict(zip(plans, origins, strict=True))
        files.write(path, "plan", [_entry(plan, origin, targets) for plan, origin in distinct.items()])


def _targets(given: str | Iterable[str] | None, own: Target) -> dict[str, Target]:
    """The targets by name. The plan's own GPU stands for its architecture."""
    own_name = backend(own.kind).target_name(own)
    known = named_targets() | ({own_name: own} if own.is_gpu else {})
    if given is None:
        given = own_name
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names = [backend(CPU.kind).target_name(CPU) if name == "cpu" else name for name in names]
    if not names or not all(isinstance(name, str) and name in known for name in names):
        raise ArgumentError(f"cannot save for {given!r}. The targets are cpu, {', '.join(known)}.")
    return {name: known[name] for name in names}


def _planned_for(target: Target, plan: Plan, origin: Origin, keeps_sizes: bool = False) -> Plan:
    """The plan for another target. Arrays that move to a GPU are assumed to be aligned as its allocators align them."""
    if target == plan._target and not keeps_sizes:
        return plan
    graph, guards = origin.traced.graph, origin.traced.guards.fork()
    guards.keeps_sizes = keeps_sizes
    if target.is_gpu != plan._target.is_gpu:
        inputs = (replace(x, alignment=VECTOR_BYTES if target.is_gpu else x.dtype.itemsize) for x in graph.inputs)
        graph = replace(graph, inputs=tuple(inputs))
    return build_plan(graph, guards, target, origin.traced.signature, origin.row_major, origin.by_hand, origin.choices)


def _plans_for(target: Target, plan: Plan, origin: Origin) -> list[Plan]:
    """A GEMV or a packed weight is compiled for one size, so a second plan is added for calls with other sizes."""
    first = _planned_for(target, plan, origin)
    if origin.by_hand or not any(isinstance(node, Matmul) for node in toposort(origin.traced.graph.results)):
        return [first]
    general = _planned_for(target, plan, origin, keeps_sizes=True)
    is_fixed = set(first._executable.guards.equalities) - set(general._executable.guards.equalities)
    return [first, general] if is_fixed else [first]


def _weights(origin: Origin) -> list[Weight]:
    """The arrays that the function reads from outside, as they are now. One that it does not use has no bytes."""
    traced, arrays = origin.traced, origin.traced.reads.check(origin.form.call.statics, settings=False)
    tensor_views = borrowed(arrays or ())
    if arrays is None or outlines_of(tensor_views) != origin.outside:
        raise ArgumentError("what the function reads from outside has changed since this plan. Take its plan again.")
    returned = {leaf.which for leaf in trees.leaves(traced.result) if leaf.source == "input"}
    found = []
    for position, tensor_view in enumerate(tensor_views, len(traced.graph.inputs) - len(tensor_views)):
        if position in traced.graph.writes or position in returned:
            raise ArgumentError(
                "the function writes or returns an array from outside it, of which a file would only hold a copy. "
                "Pass that array as an argument."
            )
        layout, image = layout_of(tensor_view[0]), None
        if position in traced.graph.used:
            image = memory.image(layout, memory.download(tensor_view[1], layout)).data
        found.append(Weight(layout.dtype, layout.shape, layout.strides, image))
    return found


def _entry(plan: Plan, origin: Origin, targets: Mapping[str, Target]) -> Entry:
    from fusewright.passes.rewriting import resolve_extents  # which is part of the planner

    form, traced, builds = origin.form, origin.traced, []
    if origin.is_unusual:
        raise ArgumentError(
            "a plan cannot be saved for a written array that is passed twice, or for a tensor with PyTorch's lazy "
            "negative bit. Take the plan of a call with plain, separate arrays."
        )
    # The numbers that came from outside are saved as they are now, like the arrays.
    constants = dict(zip(traced.signature.numbers[::-1], traced.lifted[::-1], strict=False))
    signature = traced.signature.without(constants)
    numbers = [traced.guards.hints[name] for name in signature.numbers]
    details = {
        "parameters": form.parameters
        or forms.parameters(form.function, form.call, numbers, form.bound, traced.is_order_read),
        "result": forms.plain_result(traced.result),
        "graph": resolve_extents(traced.graph, traced.guards),
        "guards": traced.guards.with_constants(constants),
        "signature": signature,
        "batch_invariant": origin.choices.batch_invariant,
    }
    weights = _weights(origin)
    for name, target in targets.items():
        for built in _plans_for(target, plan, origin):
            binaries = building.binaries((kernel._code for kernel in built.kernels), Device(target.kind), name)
            builds.append(Build(name, target, built.kernels, built._executable.with_constants(constants), binaries))
    return Entry(form.name, details, weights, builds)
