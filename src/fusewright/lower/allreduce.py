"""A reduction over threads: shuffles within a warp, shared memory between warps.

The order of combination is fixed, and every participant ends with the same bits.
"""

from __future__ import annotations

from collections.abc import Callable

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer, dense_strides
from fusewright.ir.graph import Node, Reduction
from fusewright.ir.index import Index
from fusewright.lower.loops import Barrier, Block, For, If, Store, element
from fusewright.schedule import Verified
from fusewright.schedule.inline import scalar_map
from fusewright.schedule.verify import Placed

#: Up to this many partial results, reading them all is quicker than a second round of shuffles.
_FEW_WARPS = 8


def combined(reduction: Reduction, a: Node, b: Node) -> Node:
    return Node("map", (a, b), (), a.dtype, reduction.combine)


def _unrolled(name: str, extent: Index, body: Block) -> Block:
    return () if extent == 0 else body if extent == 1 else (For(name, extent, "unroll", body),)


def each_element(buffer: Buffer, body: Callable[[Node, Index], Block]) -> Block:
    position = ix.variable("j", buffer.size)
    return _unrolled("j", buffer.size, body(element(buffer, position), position))


def _butterfly(reduction: Reduction, total: Node, lanes: int) -> Block:
    steps = lanes.bit_length() - 1
    other = Node("shuffle", (total,), (), total.dtype, ix.variable("k", steps))
    return _unrolled("k", steps, (Store(total, combined(reduction, total, other)),))


def all_reduce(placed: Placed, schedule: Verified) -> Block:
    reduction, totals, warp = placed.stage.node.attr, placed.dest.attr.source, schedule.target.warp
    across = {loop.binding for loop in placed.loops if loop.kind == "reduction"}
    width, height = (ix.evaluate(schedule.parallel.get(name, 1), {}) for name in ("thread.x", "thread.y"))
    x, y = ix.variable("tx", width), ix.variable("ty", height)
    lanes = min(width, warp) if "thread.x" in across else 1
    within_warps = each_element(totals, lambda total, _: _butterfly(reduction, total, lanes)) if lanes > 1 else ()

    part: Index = 0  # which of its reduction's partial results a thread holds
    group: Index = 0  # which of the block's independent reductions it takes part in
    parts = groups = 1
    for name, position, count in (("thread.y", y, height), ("thread.x", x // lanes, width // lanes)):
        if name in across:
            part, parts = part * count + position, parts * count
        else:
            group, groups = group * count + position, groups * count
    if parts == 1:
        return within_warps
    shape = (totals.size, parts, groups)
    shared = Buffer(f"{totals.name}_parts", totals.dtype, shape, dense_strides(shape), space="shared")

    def slot(position: Index, which: Index, when: tuple[Index, ...] = ()) -> Node:
        return element(shared, shared.address((position, which, group)), when)

    def collect(total: Node, position: Index) -> Block:
        if lanes == warp and parts > _FEW_WARPS:
            present = ix.conditions([x % warp - parts])
            mine = scalar_map(
                "where", Node("holds", (), (), dt.bool_, present), slot(position, x % warp, present), reduction.identity
            )
            return (Store(total, mine), *_butterfly(reduction, total, warp))
        rest = Store(total, combined(reduction, total, slot(position, ix.variable("k", parts - 1) + 1)))
        return (Store(total, slot(position, 0)), *_unrolled("k", parts - 1, (rest,)))

    publish = each_element(totals, lambda total, position: (Store(slot(position, part), total),))
    leaders = (If(ix.conditions([x % lanes - 1]), publish),) if lanes > 1 else publish
    return (*within_warps, *leaders, Barrier(), *each_element(totals, collect))
