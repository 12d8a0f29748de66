"""The loops of each stage. Masks guard loads, stores and accumulation, never a barrier."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.ir import index as ix
from fusewright.ir.graph import ELEMENTWISE, Node, toposort
from fusewright.ir.index import Index
from fusewright.lower.allreduce import all_reduce, combined, each_element
from fusewright.lower.loops import Block, For, If, Let, Program, Store
from fusewright.schedule import Verified
from fusewright.schedule.inline import own_indices
from fusewright.schedule.nest import PARALLEL, Loop
from fusewright.schedule.verify import Placed


def _invariants(placed: Placed, loops: Sequence[Loop]) -> tuple[Node, ...]:
    """The largest scalars that are the same in every iteration and safe to compute without a mask."""
    variables = {loop.name for loop in loops}
    fixed: set[Node] = set()
    found: dict[Node, None] = {}
    for node in toposort([placed.value]):
        unsafe = node.op in ("check", "bind") or (node.op == "read" and node.attr.source.space == "global")
        if not unsafe and fixed.issuperset(node.args) and variables.isdisjoint(ix.names(*own_indices(node))):
            fixed.add(node)
        else:
            found |= dict.fromkeys(arg for arg in node.args if arg in fixed and arg.op in ELEMENTWISE)
    return tuple(found)


def _nest(loops: Sequence[Loop], masks: Sequence[Index], body: Block) -> Block:
    """Each mask goes as far out as its variables allow."""
    for loop in reversed(loops):
        inner = tuple(mask for mask in masks if loop.name in ix.names(mask))
        masks = [mask for mask in masks if mask not in inner]
        body = (For(loop.name, loop.extent, loop.binding, (If(inner, body),) if inner else body),)
    return (If(tuple(masks), body),) if masks else body


def _stage(placed: Placed, schedule: Verified) -> Block:
    loops = [loop for loop in placed.loops if loop.binding not in PARALLEL and loop.extent != 1]
    hoisted = (Let(values),) if loops and (values := _invariants(placed, loops)) else ()
    if reduction := placed.reduction:
        start = each_element(placed.dest.attr.source, lambda total, _: (Store(total, reduction.identity),))
        step = Store(placed.dest, combined(reduction, placed.dest, placed.value))
        return (*start, *hoisted, *_nest(loops, placed.masks, (step,)), *all_reduce(placed, schedule))
    masks, node = list(placed.masks), placed.stage.node
    if placed.stage.role == "store":  # of the replicas that hold a value, one stores
        bound = {loop.binding for loop in placed.loops}
        spare = [ix.variable(PARALLEL[name], extent) for name, extent in schedule.parallel.items() if name not in bound]
        masks += ix.conditions(variable - 1 for variable in spare)
    store = Store(placed.dest, placed.value, placed.predicate, atomic_max=node.op == "scatter" and node.attr == "max")
    return (*hoisted, *_nest(loops, masks, (store,)))


def build_loops(schedule: Verified) -> Program:
    body = tuple(If((), _stage(placed, schedule)) for placed in schedule.stages)  # a scope for each stage's names
    return Program(body, schedule.parallel, schedule.target, schedule.wide_index)
