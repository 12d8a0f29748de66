"""The GPU patterns. Neighbouring threads touch neighbouring vectors of 16 bytes."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.autoschedule.caches import Caches
from fusewright.autoschedule.domain import Domain
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.graph import cost
from fusewright.ir.index import Index

#: Loads of this many bytes from each thread, in flight together, keep the memory busy. It takes twice as
#: many where an op as slow as exp keeps the threads computing for longer.
_BYTES_IN_FLIGHT, _SLOW_OP = 32, 15
#: A thread that takes more elements, bytes or instructions than this at once only runs out of registers.
_MOST_ELEMENTS, _MOST_BYTES, _MOST_WORK = 32, 256, 2048
#: The registers that a row may fill: half of a block's, since its ops and addresses need some too.
_BLOCK_REGISTERS = 32 * 1024
#: Weights are loaded along with the row while a thread's values take no more registers than this.
_ROOMY_REGISTERS = 48


def _vector_width(domain: Domain, ragged: bool) -> int:
    """The lanes of a vector. With `ragged`, the last vector of a contiguous run may be partial."""
    guards = domain.guards
    stages = [stage for stage in domain.bodies if domain.fastest(stage)]
    walks = [
        (stage, flat)
        for stage in stages
        for flat in domain.flat[stage]
        if ix.slope(flat.address, domain.fastest(stage)[-1]) == 1
    ]
    large = [flat for stage, flat in walks if ix.names(flat.address).issuperset(domain.axes[stage].outer)]
    if not large:
        return 1
    width = max(1, VECTOR_BYTES // max(flat.buffer.dtype.itemsize for flat in large))
    for stage in stages:
        if not ragged or domain.contiguous(stage) != domain.fastest(stage):
            width = guards.assume_multiple(domain.extent(stage, domain.contiguous(stage)), width)
    for stage, flat in walks:
        at_start = dict.fromkeys(domain.contiguous(stage), 0)
        aligned = guards.assume_multiple(ix.substitute(flat.address, at_start), width)
        width = aligned if flat is large[0] else width
        for condition in flat.when:
            guards.assume_multiple(ix.substitute(condition, at_start), width)
    return width


def _in_flight(domain: Domain, width: int) -> int:
    """How many vectors a thread must take at once to have enough bytes on their way."""
    fusion, value = domain.schedule.fusion, domain.guards.value
    full = value(domain.extent(domain.leader, domain.leader.axes))
    loaded, stored = (
        width * sum(buffer.dtype.itemsize for buffer in buffers.values() if 2 * value(buffer.size) > full)
        for buffers in (fusion.reads, fusion.writes)
    )
    work = width * sum(map(cost, fusion.nodes))
    room = min(_MOST_ELEMENTS // width, _MOST_BYTES // max(1, loaded + stored), _MOST_WORK // max(1, work))
    wanted = _BYTES_IN_FLIGHT * (2 if max(map(cost, fusion.nodes)) >= _SLOW_OP else 1)
    return max(1, min(room, 16, -(-wanted // loaded) if loaded else 2))


def _lanes(domain: Domain, count: Index, most: int) -> int:
    """The least power of two that covers `count`, up to `most`."""
    lanes = min(most, 1 << (domain.guards.value(count) - 1).bit_length())
    domain.guards.at_most(count, lanes // 2)  # a much smaller call deserves its own plan
    if lanes < most:
        domain.guards.at_most(count, lanes)
    return lanes


def columns(domain: Domain) -> None:
    """Threads and vectors run along the outer axes. With nothing to reduce, this is the pointwise pattern.

    for block.x: for unroll: for thread.x: [for thread.y: for serial: for unroll:] for vector
    """
    width = _vector_width(domain, ragged=domain.pattern == "pointwise")
    if domain.pattern == "pointwise":
        across, down, unroll = 128, 1, _in_flight(domain, width)
        caches = Caches(domain)
        caches.keep([operand.node for operand in caches.operands()] + caches.shared(least_cost=1))
    else:
        length = domain.extent(domain.leader, domain.axes[domain.leader].inner)
        down = _lanes(domain, ix.ceil_div(length, 8), 8)
        across, unroll = 256 // down, 1
    for stage, (outer, inner) in domain.axes.items():
        domain.loops(stage, inner, outer)
        if outer:
            stage.split(-1, width).split(-2, across).split(-3, unroll)
            for loop, binding in zip(range(-4, 0), ("block.x", "unroll", "thread.x", "vector"), strict=True):
                stage.parallelize(loop, binding)
        if inner:
            loop = -5 if outer else -1
            stage.split(loop, down).split(loop - 1, 4).parallelize(loop - 1, "unroll").parallelize(loop, "thread.y")


class RowShape(NamedTuple):
    threads: int  # for each row
    rows: int  # for each block


def _row_shape(domain: Domain, vectors: Index, in_flight: int) -> RowShape:
    warp, count = domain.target.warp, domain.guards.value(vectors)
    if count <= warp * in_flight:
        threads = _lanes(domain, ix.ceil_div(vectors, in_flight), warp) if domain.axes[domain.leader].outer else warp
        return RowShape(threads, 128 // threads)
    each = max(in_flight, min(4, -(-count // 256)), -(-count // 512))
    threads = -(-count // (each * warp)) * warp
    domain.guards.at_most(vectors, (threads - warp) * each)  # a shorter row would leave warps idle
    return RowShape(threads, max(1, 128 // threads))


def rows(domain: Domain) -> None:
    """Threads and vectors run along the inner axes. A row that several stages read stays in registers.

    for block.x: for thread.y: [for serial:] for unroll: for thread.x: for vector
    """
    guards, caches = domain.guards, Caches(domain)
    walkers = [stage for stage, axes in domain.axes.items() if axes.inner]
    longest = max((domain.extent(stage, domain.axes[stage].inner) for stage in walkers), key=guards.value)
    operands, shared = caches.operands(), caches.shared(least_cost=1)
    streams = [operand.node for operand in operands if operand.streams]
    words = max(1, caches.words(streams + shared))
    resident = guards.at_most(longest, _BLOCK_REGISTERS // words if len(walkers) > 1 else 8192)
    width = _vector_width(domain, ragged=not resident)
    in_flight = _in_flight(domain, width)
    shape = _row_shape(domain, ix.ceil_div(guards.resolve(longest), width), in_flight) if resident else RowShape(512, 1)
    if resident:
        share = -(-guards.value(longest) // shape.threads)
        weights = [operand.node for operand in operands if not operand.streams]
        roomy = share * (words + len(weights)) <= _ROOMY_REGISTERS
        caches.keep(streams + (weights if roomy else []) + shared)
    for stage, (outer, inner) in domain.axes.items():
        domain.loops(stage, outer, inner)
        if outer:
            loop = -2 if inner else -1
            stage.split(loop, shape.rows).parallelize(loop - 1, "block.x").parallelize(loop, "thread.y")
        if inner:
            sweep = shape.threads * width
            if resident:
                stage.bound(-1, -(-guards.value(domain.extent(stage, inner)) // sweep) * sweep)
            stage.split(-1, width).split(-2, shape.threads)
            if not resident:
                stage.split(-3, in_flight)
            stage.parallelize(-3, "unroll").parallelize(-2, "thread.x").parallelize(-1, "vector")
