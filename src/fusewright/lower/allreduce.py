"""A reduction over threads: shuffles within a warp, shared memory between warps and within a cluster.

The order of combination is fixed, and every participant ends with the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Node, Reduction
from fusewright.ir.index import Index
from fusewright.lower.loops import Block, For, If, Store, element
from fusewright.ops.pointwise import mapped
from fusewright.schedule.inline import Access
from fusewright.schedule.placed import AllReduce, Exchange

#: Up to this many partial results, reading them all is quicker than a second round of shuffles.
_FEW_WARPS = 8
#: Longer loops over partial results are not worth their compile time unrolled.
_MOST_UNROLLED = 128


def combined(reduction: Reduction, a: Node, b: Node) -> Node:
    return Node("map", (a, b), (), a.dtype, reduction.combine)


def _loop(name: str, extent: Index, body: Block, work: int = 1) -> Block:
    binding = "unroll" if ix.content(extent) * work <= _MOST_UNROLLED else "serial"
    return () if extent == 0 else body if extent == 1 else (For(name, extent, binding, body),)


def each_element(buffer: Buffer, body: Callable[[Node, Index], Block]) -> Block:
    position = ix.variable("j", buffer.size)
    return _loop("j", buffer.size, body(element(buffer, position), position))


def _butterfly(reduction: Reduction, total: Node, bits: range) -> Block:
    other = Node("shuffle", (total,), (), total.dtype, ix.variable("k", len(bits)) + bits.start)
    return _loop("k", len(bits), (Store(total, combined(reduction, total, other)),))


def _exchange(reduction: Reduction, totals: Buffer, exchange: Exchange, lane: Index | None) -> Block:
    slots, part, parts, group, replicas, users = exchange

    def slot(position: Index, which: Index, when: tuple[Index, ...] = ()) -> Node:
        at = (
            (slots.address((position, 0, group)), which)
            if slots.space == "cluster"
            else (slots.address((position, which, group)),)
        )
        return Node("read", (), (), slots.dtype, Access(slots, at, when))

    def by_shuffles(total: Node, position: Index, lane: Index) -> Block:
        bits = (parts - 1).bit_length()
        which = lane % (1 << bits)
        present = ix.conditions([which - parts])
        is_present = Node("holds", (), (), dt.bool_, present)
        mine = mapped("where", is_present, slot(position, which, present), reduction.identity)
        return (Store(total, mine), *_butterfly(reduction, total, range(bits)))

    def next_part(total: Node, position: Index) -> Block:
        return (Store(total, combined(reduction, total, slot(position, ix.variable("k", parts - 1) + 1))),)

    def where_zero(numbers: Sequence[Index], body: Block) -> If:
        return If(ix.conditions(number - 1 for number in numbers), body)

    publish = each_element(totals, lambda total, at: (Store(element(slots, slots.address((at, part, group))), total),))
    if lane is not None and parts > _FEW_WARPS:
        return (where_zero(replicas, publish), If((), each_element(totals, functools.partial(by_shuffles, lane=lane))))
    first = each_element(totals, lambda total, at: (Store(total, slot(at, 0)),))
    rest = _loop("k", parts - 1, each_element(totals, next_part), reduction.combine.cost * ix.content(totals.size))
    return (where_zero(replicas, publish), where_zero(users, first + rest))


def all_reduce(reduction: Reduction, totals: Buffer, plan: AllReduce) -> Block:
    def shuffles(total: Node, _: Index) -> Block:
        return tuple(step for bits in plan.bits for step in _butterfly(reduction, total, bits))

    steps = each_element(totals, shuffles) if plan.bits else ()
    for exchange in plan.exchanges:
        steps += _exchange(reduction, totals, exchange, plan.lane)
    return steps
