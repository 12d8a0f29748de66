"""A fusion as maths, and a schedule as loop nests or as the Python that makes it."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence

from fusewright.ir.graph import constant_value
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Constant, Field, Iota, Node, Pad, Permute, Reduce, Reduction, Scalar, Slice, View
from fusewright.schedule.fusion import Fusion, op_name
from fusewright.schedule.placed import Verified
from fusewright.schedule.schedule import PrimitiveCall, Schedule
from fusewright.schedule.stage import Stage

_WIDTH = 100


def _type(node: Node, guards: Guards) -> str:
    return f"{node.dtype}{[guards.shown(extent) for extent in node.shape]}"


def _number(node: Node) -> str | None:
    """The constant or Python number that fills a node, if one does."""
    while isinstance(node, View | Cast):
        node = node.args[0]
    return str(constant_value(node)) if isinstance(node, Constant) else "number" if isinstance(node, Scalar) else None


def _formula(node: Node, names: Mapping[Node, str]) -> str:
    operands = [_number(arg) or names[arg] for arg in node.args]
    match node:
        case Slice():
            operands += [f"starts={node.starts}", f"steps={node.steps}"]
        case Reduce(reduction=Reduction(axes=axes)) | Permute(axes=axes):
            operands.append(f"axes={axes}")
        case Iota():
            operands.append(f"axis={node.axis}")
        case Field():
            operands.append(f"position={node.position}")
        case Pad():
            operands.append(f"starts={node.starts}")
    return f"{op_name(node)}({', '.join(operands)})"


def maths(fusion: Fusion, guards: Guards) -> str:
    """The fusion as one line for each tensor, under the name by which a schedule refers to it."""
    names = fusion.names
    operands = sorted(fusion.reads.keys() & names, key=names.__getitem__)
    lines = [f"{names[node]}: {_type(node, guards)}" for node in operands]
    for node in fusion.computed:
        if not _number(node):
            lines.append(f"{names[node]}: {_type(node, guards)} = {_formula(node, names)}")
    return "\n".join(lines + [f"{name} <- {_number(node) or names[node]}" for node, name in fusion.store_names.items()])


def _nest(stage: Stage, memories: Mapping[Stage, tuple[str, Index]], depth: int) -> Iterator[str]:
    guards, fusion = stage.schedule.guards, stage.schedule.fusion
    attached = [inner for inner in memories or stage.schedule.stages if inner.consumer is stage]
    for position in range(len(stage.nest.loops) + 1):
        indent = depth + max(0, position - stage.depth)
        for inner in (inner for inner in attached if inner.depth == position):
            yield from _nest(inner, memories, indent)
        for loop in stage.nest.loops[position : position + 1] if position >= stage.depth else ():
            kind = "" if loop.kind == "iteration" else f", {loop.kind}"
            yield f"{'  ' * indent}for {position}: {loop.binding}({guards.shown(loop.extent)}){kind}"
    if stage.partial:
        work = f"= {op_name(stage.node)}({stage.partial.name})"
    elif stage.role == "store":
        work = f"<- {fusion.names[stage.node]}"
    else:
        work = "= load" if stage.node in fusion.reads else f"= {_formula(stage.node, fusion.names)}"
    where = ""
    if stage in memories:
        memory, size = memories[stage]
        count = guards.shown(size)
        where = f"  # {memory}, {count} {'element' if count == 1 else 'elements'} of {stage.node.dtype}"
    yield f"{'  ' * (depth + len(stage.nest.loops) - stage.depth)}{stage.name} {work}{where}"


def nests(schedule: Schedule, kernels: Sequence[Verified]) -> str:
    """The loop nests, with each loop's position. With no kernels, memories and sizes are left out."""
    lines = []
    for number, kernel in enumerate(kernels):
        grid = ", ".join(f"{binding} = {schedule.guards.shown(n)}" for binding, n in sorted(kernel.parallel.items()))
        lines.append(f"kernel {number} ({grid})" if grid else f"kernel {number}")
        for stage in kernel.memories:
            if stage.consumer not in kernel.memories:
                lines += _nest(stage, kernel.memories, 1)
    for stage in schedule.stages if not kernels else ():
        lines += () if stage.consumer else _nest(stage, {}, 0)
    return "\n".join(lines)


def _call(step: PrimitiveCall) -> str:
    def literal(value: object) -> str:
        return json.dumps(value) if isinstance(value, str | list | tuple) else repr(value)

    arguments = [*map(literal, step.args), *(f"{name}={literal(value)}" for name, value in step.options.items())]
    return f".{step.primitive}({', '.join(arguments)})"


def python(schedule: Schedule, usage: str) -> str:
    """The source of a Python function that repeats the schedule's steps."""
    comments = [usage, "", *maths(schedule.fusion, schedule.guards).splitlines()]
    lines = ["def schedule(s):", *(f"    # {comment}".rstrip() for comment in comments)]
    for stage, steps in itertools.groupby(schedule.steps, key=lambda step: step.stage):
        goes_on = False
        for step in steps:
            if not goes_on or len(lines[-1] + _call(step)) > _WIDTH:
                lines.append(f"    s[{json.dumps(stage)}]")
            lines[-1] += _call(step)
            caches_store = step.primitive == "cache" and schedule.find(stage).role == "store"
            goes_on = step.primitive != "rfactor" and not caches_store  # those two return another stage
    return "\n".join(lines if schedule.steps else [*lines, "    pass"]) + "\n"
