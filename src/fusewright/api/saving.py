"""`Plan.save`: each plan's trace, with its kernels for each target."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from fusewright.api import forms, trees
from fusewright.api.specializations import Origin, borrowed, outline
from fusewright.api.tracing import Traced
from fusewright.backends.cpu import compiler, levels
from fusewright.backends.cuda.targets import NAMED_GPUS
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import ArgumentError
from fusewright.ir.guards import Guards
from fusewright.ir.host import Check, Define
from fusewright.ir.target import CPU, Target
from fusewright.passes.simplify import resolve_extents
from fusewright.plan import Plan, build_plan
from fusewright.plan.saved.archive import Writer
from fusewright.runtime import building, memory
from fusewright.runtime.adapters import layout_of
from fusewright.runtime.executable import Signature
from fusewright.runtime.memory import Device


def _targets(given: str | Iterable[str] | None, own: Target) -> dict[str, Target]:
    """By name. The plan's own GPU stands for its architecture."""
    known = dict.fromkeys(levels.buildable(), CPU) | NAMED_GPUS | ({f"sm_{own.arch}": own} if own.is_gpu else {})
    if given is None:
        given = f"sm_{own.arch}" if own.is_gpu else "cpu"
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names = [levels.own_level() if name == "cpu" else name for name in names]
    if not names or not all(isinstance(name, str) and name in known for name in names):
        raise ArgumentError(f"cannot save for {given!r}. The targets are cpu, {', '.join(known)}.")
    return {name: known[name] for name in names}


def _planned_for(target: Target, plan: Plan, origin: Origin) -> Plan:
    """Arrays that move to a GPU are taken to be as its allocators give them."""
    if target == plan._target:
        return plan
    graph, guards = origin.traced.graph, origin.traced.guards.fork()
    if target.is_gpu != plan._target.is_gpu:
        inputs = (replace(x, alignment=VECTOR_BYTES if target.is_gpu else x.dtype.itemsize) for x in graph.inputs)
        graph = replace(graph, inputs=tuple(inputs))
    return build_plan(graph, guards, target, origin.traced.signature, origin.row_major, origin.by_hand, origin.choices)


def _binaries(plan: Plan, name: str) -> Mapping[str, bytes]:
    if plan._target.is_gpu:
        return building.binaries((kernel._code for kernel in plan.kernels), Device("cuda"))
    sources = list(dict.fromkeys(kernel.source for kernel in plan.kernels))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(
            zip(sources, pool.map(functools.partial(compiler.compile_library, level=name), sources), strict=True)
        )


def _weights(origin: Origin, writer: Writer) -> list[Any]:
    """The arrays that the function reads from outside, as they are now. One that it does not use has no bytes."""
    traced, arrays = origin.traced, origin.traced.reads.check(origin.form.call.statics, settings=False)
    tensor_views = borrowed(arrays or ())
    if arrays is None or [outline(tensor_view[0]) for tensor_view in tensor_views] != origin.outside:
        raise ArgumentError("what the function reads from outside has changed since this plan. Take its plan again.")
    returned = {leaf.which for leaf in trees.leaves(traced.result) if leaf.source == "input"}
    found = []
    for position, tensor_view in enumerate(tensor_views, len(traced.graph.inputs) - len(tensor_views)):
        if position in traced.graph.writes or position in returned:
            raise ArgumentError(
                "the function writes or returns an array from outside it, of which a file would only hold a copy. "
                "Pass that array as an argument."
            )
        layout, name = layout_of(tensor_view[0]), None
        if position in traced.graph.used:
            name = writer.add("arrays", memory.image(layout, memory.download(tensor_view[1], layout)))
        found.append((layout.dtype, layout.shape, layout.strides, name))
    return found


def _with_numbers_fixed(traced: Traced, guards: Guards) -> tuple[Guards, Signature]:
    """The numbers that came from outside are saved as they are now, like the arrays."""
    names = traced.signature.numbers
    given = len(names) - len(traced.lifted)
    fixed: dict[Define | Check, bool] = dict.fromkeys(map(Define, names[given:], traced.lifted), True)
    guards = Guards.restored(fixed | guards.steps, guards.hints, guards.per_call, guards.equalities)
    return guards, traced.signature._replace(numbers=names[:given])


def _call(plan: Plan, origin: Origin, targets: Mapping[str, Target], writer: Writer) -> dict[str, Any]:
    form, traced, builds = origin.form, origin.traced, []
    if origin.is_unusual:
        raise ArgumentError(
            "a plan cannot be saved for a written array that is passed twice, or for a tensor with PyTorch's lazy "
            "negative bit. Take the plan of a call with plain, separate arrays."
        )
    guards, signature = _with_numbers_fixed(traced, traced.guards)
    numbers = [guards.hints[name] for name in signature.numbers]
    call = {
        "parameters": form.parameters
        or forms.parameters(form.function, form.call, numbers, form.bound, traced.is_order_read),
        "result": forms.plain_result(traced.result),
        "graph": resolve_extents(traced.graph, traced.guards),
        "guards": guards,
        "signature": signature,
        "weights": _weights(origin, writer),
    }
    for name, target in targets.items():
        built = _planned_for(target, plan, origin)
        binaries = {source: writer.add("binaries", binary) for source, binary in _binaries(built, name).items()}
        planned, _ = _with_numbers_fixed(traced, built._executable.guards)
        executable = replace(built._executable, guards=planned, signature=signature)
        parts = {"kernels": built.kernels, "executable": executable, "binaries": binaries}
        builds.append({"name": name, "target": target, **parts})
    return call | {"builds": builds}


def save(plans: Sequence[Plan], path: str | os.PathLike[str], target: str | Iterable[str] | None) -> None:
    for plan in plans:
        if getattr(plan, "_retraced", None):
            plan.save(path)  # which says why it cannot
    origins = [origin for plan in plans if isinstance(origin := getattr(plan, "_origin", None), Origin)]
    first, writer = origins[0], Writer()
    if len(origins) < len(plans) or any(origin.form.identity != first.form.identity for origin in origins):
        raise ArgumentError("`also` takes other plans of the same compiled function. Save each function by itself.")
    targets = _targets(target, plans[0]._target)
    calls = [_call(plan, origin, targets, writer) for plan, origin in dict(zip(plans, origins, strict=True)).items()]
    content = {"name": first.form.name, "batch_invariant": first.choices.batch_invariant, "calls": calls}
    writer.write(path, "plan", content)
