"""A reduction over threads: shuffles within a warp, shared memory between warps and within a cluster.

The order of combination is fixed, and every participant ends with the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Index
from fusewright.ir.nodes import Map, Node, Primitive, Reduction
from fusewright.ir.scalars import Holds, Read, Shuffle
from fusewright.kernel.ir import Block, Element, For, If, Store
from fusewright.ops.pointwise import mapped
from fusewright.schedule.allreduce import AllReduce, Exchange, Shares

#: Up to this many partial results, reading them all is quicker than a second round of shuffles.
_FEW_WARPS = 8
#: Longer loops over partial results are not worth their compile time unrolled.
_MOST_UNROLLED = 128

#: Gives statements for each of a thread's accumulators, from those for one accumulator and its position.
Each: TypeAlias = Callable[[Callable[[Element, Index], Block]], Block]


def combined(reduction: Reduction, a: Node, b: Node) -> Node:
    return Map((a, b), (), a.dtype, reduction.combine)


def _loop(name: str, extent: Index, body: Block, work: int = 1) -> Block:
    binding = "unroll" if ix.content(extent) * work <= _MOST_UNROLLED else "serial"
    return () if extent == 0 else body if extent == 1 else (For(name, extent, binding, body),)


def each_element(buffer: Buffer, body: Callable[[Element, Index], Block]) -> Block:
    position = ix.variable("j", buffer.size)
    return _loop("j", buffer.size, body(buffer[position], position))


def warp_reduce(combine: Primitive, total: Element, bits: range) -> Block:
    """A butterfly over the lanes whose numbers differ in these bits."""
    other = Shuffle((total,), (), total.dtype, ix.variable("bit", len(bits)) + bits.start)
    return _loop("bit", len(bits), (Store(total, Map((total, other), (), total.dtype, combine)),))


def _slot(exchange: Exchange, position: Index, which: Index, when: tuple[Index, ...] = ()) -> Element:
    slots, group = exchange.slots, exchange.group
    is_remote = slots.space == "cluster"
    at = (slots.address((position, 0, group)), which) if is_remote else (slots.address((position, which, group)),)
    return Read((), (), slots.dtype, slots, at, when)


def _where_zero(numbers: Sequence[Index], body: Block) -> If:
    return If(ix.conditions(number - 1 for number in numbers), body)


def _publish(exchange: Exchange, each: Each) -> Block:
    slots, part, _, group, *_ = exchange
    return each(lambda total, at: (Store(slots[at, part, group], total),))


def _in_order(reduction: Reduction, exchange: Exchange, each: Each, count: int) -> Block:
    """Joins the parts of each of `count` accumulators."""
    later = ix.variable("k", exchange.parts - 1) + 1
    first = each(lambda total, at: (Store(total, _slot(exchange, at, 0)),))
    step = each(lambda total, at: (Store(total, combined(reduction, total, _slot(exchange, at, later))),))
    return first + _loop("k", exchange.parts - 1, step, reduction.combine.cost * count)


def _exchange(reduction: Reduction, accumulators: Buffer, exchange: Exchange, lane: Index | None) -> Block:
    def by_shuffles(total: Element, position: Index, lane: Index) -> Block:
        bits = (exchange.parts - 1).bit_length()
        which = lane % (1 << bits)
        present = ix.conditions([which - exchange.parts])
        is_present = Holds((), (), dt.bool_, present)
        mine = mapped("where", is_present, _slot(exchange, position, which, present), reduction.identity)
        return (Store(total, mine), *warp_reduce(reduction.combine, total, range(bits)))

    each = functools.partial(each_element, accumulators)
    publish = _where_zero(exchange.replicas, _publish(exchange, each))
    if lane is not None and exchange.parts > _FEW_WARPS:
        return (publish, If((), each(functools.partial(by_shuffles, lane=lane))))
    return (publish, _where_zero(exchange.users, _in_order(reduction, exchange, each, ix.content(accumulators.size))))


def _shared_out(reduction: Reduction, accumulators: Buffer, exchanges: Sequence[Exchange], shares: Shares) -> Block:
    own = replace(
        accumulators,
        name=f"{accumulators.name}_own",
        shape=(ix.ceil_div(accumulators.size, shares.threads),),
        strides=(1,),
    )

    def each(body: Callable[[Element, Index], Block]) -> Block:
        def guarded(total: Element, step: Index) -> Block:
            position = step * shares.threads + shares.rank
            return (If(ix.conditions([position - accumulators.size]), body(total, position)),)

        return each_element(own, guarded)

    every, results = functools.partial(each_element, accumulators), exchanges[0]._replace(slots=shares.results, part=0)
    steps: Block = (_where_zero(exchanges[0].replicas, _publish(exchanges[0], every)),)
    for exchange, following in zip(exchanges, (*exchanges[1:], results), strict=True):
        steps += _in_order(reduction, exchange, each, ix.content(own.size)) + _publish(following, each)
    return (*steps, _where_zero(shares.users, every(lambda total, at: (Store(total, _slot(results, at, 0)),))))


def all_reduce(reduction: Reduction, accumulators: Buffer, plan: AllReduce) -> Block:
    def shuffles(total: Element, _: Index) -> Block:
        return tuple(step for bits in plan.bits for step in warp_reduce(reduction.combine, total, bits))

    steps = each_element(accumulators, shuffles) if plan.bits else ()
    if plan.shares:
        return steps + _shared_out(reduction, accumulators, plan.exchanges, plan.shares)
    for exchange in plan.exchanges:
        steps += _exchange(reduction, accumulators, exchange, plan.lane)
    return steps
