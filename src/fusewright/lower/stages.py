"""The loops of each stage. Masks guard loads, stores and accumulation, never a barrier."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import ELEMENTWISE, Node, toposort
from fusewright.ir.index import Index
from fusewright.lower.allreduce import all_reduce, combined, each_element
from fusewright.lower.loops import Block, For, If, Let, Program, Store, element
from fusewright.schedule import Verified
from fusewright.schedule.inline import own_indices
from fusewright.schedule.nest import Loop
from fusewright.schedule.placed import Placed


def _needs_mask(node: Node) -> bool:
    if node.op == "read":
        return node.attr.source.space != "local" or not all(isinstance(x, int) for x in node.attr.at)
    return node.op in ("check", "bind")


def _invariants(placed: Placed, loops: Sequence[Loop]) -> tuple[Node, ...]:
    """The largest scalars that are the same in every iteration and safe to compute without a mask."""
    variables = {loop.name for loop in loops}
    fixed: set[Node] = set()
    found: dict[Node, None] = {}
    for node in toposort([placed.value]):
        if not _needs_mask(node) and fixed.issuperset(node.args) and variables.isdisjoint(ix.names(*own_indices(node))):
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


def _converted(value: Node, dtype: DType) -> Node:
    if value.dtype is dtype:
        return value
    field, own = dt.field_of(dtype), dt.field_of(value.dtype)
    if not (field and own):
        return Node("cast", (value,), (), dtype)
    return Node("tuple", [_converted(Node("field", (value,), (), own, at), field) for at in range(3)], (), dtype)


def _stage(placed: Placed, schedule: Verified) -> Block:
    node = placed.stage.node
    if placed.reduces:
        total = element(placed.running, *placed.dest.attr.at) if placed.running else placed.dest
        store = Store(total, combined(node.attr, total, _converted(placed.value, total.dtype)))
    else:
        combines = node.op == "scatter" and node.attr != "set" and placed.stage.role == "store"
        store = Store(placed.dest, placed.value, placed.predicate, node.attr if combines else "")
    hosting = max((depth for depth, _ in placed.guests), default=0)
    own = placed.loops[hosting:]
    hoisted = (Let(values),) if own and (values := _invariants(placed, own)) else ()
    body: Block = (If((), (*hoisted, *_nest(own, placed.masks, (store,)))),)  # a scope for the stage's names
    for depth in reversed(range(hosting + 1)):
        body = (*(s for at, guest in placed.guests if at == depth for s in _stage(guest, schedule)), *body)
        if depth:
            loop = placed.loops[depth - 1]
            body = (For(loop.name, loop.extent, loop.binding, body, shared=True),)
    if not placed.reduces:
        return body
    totals, running = placed.dest.attr.source, placed.running
    start = each_element(running or totals, lambda x, _: (Store(x, _converted(node.attr.identity, x.dtype)),))
    if running:
        body += each_element(totals, lambda x, at: (Store(x, _converted(element(running, at), x.dtype)),))
    return (*start, *body, *all_reduce(node.attr, totals, placed.reduces, schedule))


def build_loops(schedule: Verified) -> Program:
    body = tuple(statement for placed in schedule.stages for statement in _stage(placed, schedule))
    return Program(body, schedule.parallel, schedule.target, schedule.wide_index, schedule.contended)
