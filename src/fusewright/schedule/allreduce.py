"""How the threads that share a reduction combine their accumulators. kernel/allreduce.py builds the statements."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer, Space, dense_strides
from fusewright.ir.index import Index
from fusewright.schedule.nest import THREADS

#: Dividing the exchanges among the threads costs a barrier, so it must save each thread this many instructions.
_WORTH_A_BARRIER = 48


class Exchange(NamedTuple):
    """One round of an all-reduce through shared memory. `slots` is [elements, parts, groups] in each block."""

    slots: Buffer
    part: Index  # which of its reduction's partial results a thread holds
    parts: int
    group: Index  # which of the block's independent reductions it takes part in
    replicas: tuple[Index, ...]  # indices that are 0 in the one thread that writes each slot
    users: tuple[Index, ...] = ()  # indices that are 0 in the threads that need the result


class Shares(NamedTuple):
    """Divides the exchanges among the `threads`, so that each finishes only some of its accumulators."""

    rank: Index
    threads: int
    results: Buffer  # [elements, 1, groups]
    users: tuple[Index, ...]


class AllReduce(NamedTuple):
    """Shuffles combine the lanes of a warp whose numbers differ in `bits`. The exchanges combine warps and blocks."""

    bits: tuple[range, ...] = ()
    exchanges: tuple[Exchange, ...] = ()
    lane: Index | None = None  # a thread's lane in its warp, if whole warps take part
    shares: Shares | None = None

    @property
    def buffers(self) -> list[Buffer]:
        return [exchange.slots for exchange in self.exchanges] + ([self.shares.results] if self.shares else [])


def plan_all_reduce(
    accumulators: Buffer, across: set[str], parallel: Mapping[str, Index], warp: int, stored: bool, cost: int
) -> AllReduce:
    """Plans the reduction of the accumulators `across` these bindings, for warps of `warp` lanes.

    A result that is only `stored` is needed by the first of its threads alone. `cost` is that of combining two values.
    """
    extents = {binding: ix.evaluate(parallel.get(binding, 1), {}) for binding in (*THREADS, "cluster")}
    threads = {binding: ix.variable(name, extents[binding]) for binding, name in THREADS.items()}
    lanes: dict[str, int] = {}  # how many neighbours along each binding the shuffles combine
    bits: list[range] = []
    lane: Index = 0
    stride = 1
    for binding in THREADS:
        inside = 1 if warp % stride else math.gcd(extents[binding], warp // stride)
        lanes[binding] = inside if binding in across else 1
        if lanes[binding] > 1:
            bits.append(range(stride.bit_length() - 1, (stride * inside).bit_length() - 1))
            lane += threads[binding] % inside * stride
        stride *= extents[binding]

    def numbered(bindings: Sequence[str], lengths: Mapping[str, int]) -> tuple[Index, int]:
        """A thread's linear index along the bindings, and its range. Each run of `lengths` threads counts as one."""
        counts = [extents[binding] // lengths[binding] for binding in bindings]
        digits = [threads[binding] // lengths[binding] for binding in bindings]
        return ix.dot(digits, dense_strides(counts)), math.prod(counts)

    reduced = [binding for binding in reversed(THREADS) if binding in across]
    part, parts = numbered(reduced, lanes)
    group, groups = numbered([binding for binding in reversed(THREADS) if binding not in across], lanes)

    def slots(count: int, space: Space, name: str = "") -> Buffer:
        shape = (accumulators.size, count, groups)
        name = f"{accumulators.name}_{name or space}"
        return Buffer(name, accumulators.dtype, shape, dense_strides(shape), space=space)

    exchanges, together = [], tuple(threads[binding] for binding in THREADS if binding in across)
    if parts > 1:
        users = together if stored or "cluster" in across else ()
        exchanges.append(Exchange(slots(parts, "shared"), part, parts, group, (lane,), users))
    if "cluster" in across:
        users = (*together, ix.variable("cx", extents["cluster"])) if stored else ()
        exchanges.append(Exchange(slots(1, "cluster"), 0, extents["cluster"], group, together, users))
    plan = AllReduce(tuple(bits), tuple(exchanges), lane if math.prod(lanes.values()) == warp else None)
    rank, count = numbered(reduced, dict.fromkeys(THREADS, 1))
    size = ix.content(accumulators.size)
    spared = (size - ix.content(ix.ceil_div(size, count))) * sum(exchange.parts for exchange in exchanges)
    if plan.lane is not None or spared * cost < _WORTH_A_BARRIER:
        return plan
    return plan._replace(shares=Shares(rank, count, slots(1, "shared", "results"), exchanges[-1].users))
