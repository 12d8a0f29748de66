"""A reduction over threads: shuffles within a warp, shared memory between warps and within a cluster.

The order of combination is fixed, and every participant ends with the same bits.
"""

from __future__ import annotations

from collections.abc import Callable

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Node, Reduction
from fusewright.ir.index import Index
from fusewright.lower.loops import Block, For, If, Store, element
from fusewright.schedule import Verified
from fusewright.schedule.inline import Access, scalar_map
from fusewright.schedule.placed import AllReduce, Exchange

#: Up to this many partial results, reading them all is quicker than a second round of shuffles.
_FEW_WARPS = 8
#: Longer loops over partial results are not worth their compile time unrolled.
_MOST_UNROLLED = 64


def combined(reduction: Reduction, a: Node, b: Node) -> Node:
    return Node("map", (a, b), (), a.dtype, reduction.combine)


def _loop(name: str, extent: Index, body: Block) -> Block:
    binding = "unroll" if ix.content(extent) <= _MOST_UNROLLED else "serial"
    return () if extent == 0 else body if extent == 1 else (For(name, extent, binding, body),)


def each_element(buffer: Buffer, body: Callable[[Node, Index], Block]) -> Block:
    position = ix.variable("j", buffer.size)
    return _loop("j", buffer.size, body(element(buffer, position), position))


def _butterfly(reduction: Reduction, total: Node, lanes: int) -> Block:
    steps = lanes.bit_length() - 1
    other = Node("shuffle", (total,), (), total.dtype, ix.variable("k", steps))
    return _loop("k", steps, (Store(total, combined(reduction, total, other)),))


def _exchange(reduction: Reduction, totals: Buffer, exchange: Exchange, lane: Index | None, warp: int) -> Block:
    """`lane` is a thread's place in its warp, if whole warps take part."""
    slots, part, parts, group, replicas = exchange

    def slot(position: Index, which: Index, when: tuple[Index, ...] = ()) -> Node:
        at = (
            (slots.address((position, 0, group)), which)
            if slots.space == "cluster"
            else (slots.address((position, which, group)),)
        )
        return Node("read", (), (), slots.dtype, Access(slots, at, when))

    def collect(total: Node, position: Index) -> Block:
        if lane is not None and parts > _FEW_WARPS:
            present = ix.conditions([lane - parts])
            is_present = Node("holds", (), (), dt.bool_, present)
            mine = scalar_map("where", is_present, slot(position, lane, present), reduction.identity)
            return (Store(total, mine), *_butterfly(reduction, total, warp))
        rest = Store(total, combined(reduction, total, slot(position, ix.variable("k", parts - 1) + 1)))
        return (Store(total, slot(position, 0)), *_loop("k", parts - 1, (rest,)))

    publish = each_element(totals, lambda total, at: (Store(element(slots, slots.address((at, part, group))), total),))
    return (If(ix.conditions(replica - 1 for replica in replicas), publish), If((), each_element(totals, collect)))


def all_reduce(reduction: Reduction, totals: Buffer, plan: AllReduce, schedule: Verified) -> Block:
    warp = schedule.target.warp
    lane = ix.variable("tx", schedule.parallel["thread.x"]) % warp if plan.lanes == warp > 1 else None
    steps = each_element(totals, lambda total, _: _butterfly(reduction, total, plan.lanes)) if plan.lanes > 1 else ()
    for exchange in plan.exchanges:
        steps += _exchange(reduction, totals, exchange, lane, warp)
    return steps
