"""A GPU's threads have no loads in flight while they wait for each other. So they ask for later data first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.index import Index
from fusewright.ir.scalars import Read
from fusewright.ir.target import SECTOR_BYTES
from fusewright.kernel import ir
from fusewright.kernel.ir import Barrier, Block, Element, For, If, Prefetch, Program, Statement, Store
from fusewright.schedule.nest import BLOCKS, THREADS

#: A block asks for the data of the one that is this much further on. Several times as much is slower than none.
_AHEAD_BYTES = 5 << 20
_BLOCK, _THREAD = BLOCKS["block.x"], THREADS["thread.x"]


def _count(loops: Sequence[For]) -> int:
    return math.prod(ix.content(loop.extent) for loop in loops)


class _Load(NamedTuple):
    """One that goes straight to a buffer, with the loops and the masks around it."""

    read: Element
    loops: tuple[For, ...]
    masks: tuple[Index, ...]

    @property
    def steps(self) -> list[For]:
        return [loop for loop in self.loops if loop.binding != "vector"]

    @property
    def lanes(self) -> int:
        return _count(self.loops) // _count(self.steps)

    @property
    def is_wide(self) -> bool:
        return self.lanes * self.read.dtype.itemsize == VECTOR_BYTES

    def moves_with(self, *names: str) -> bool:
        return {*names, *(loop.name for loop in self.steps)} <= ix.names(*self.read.at)


def _loads(block: Block, loops: tuple[For, ...] = (), masks: tuple[Index, ...] = ()) -> Iterator[_Load]:
    for statement in block:
        match statement:
            case For(extent=int()):
                yield from _loads(statement.body, (*loops, statement), masks)
            case If(conditions, body):
                yield from _loads(body, loops, masks + conditions)
            case Store(value=read) if isinstance(read, Read) and read.source.space == "global" and not read.args:
                yield _Load(read, loops, masks + read.when)


def _threads_to_a_sector(read: Element) -> int:
    (address,) = read.at
    start = dict.fromkeys(ix.variables(address), 0)
    gap = ix.substitute(address, start | {_THREAD: 1}) - ix.substitute(address, start)
    return max(1, SECTOR_BYTES // (gap * read.dtype.itemsize)) if isinstance(gap, int) and gap > 0 else 1


def _request(load: _Load, program: Program, later: Mapping[str, Index], exists: Index) -> Statement:
    """One for each sector will do. So where neighbouring threads share one, groups of threads take a step each."""
    threads, steps = ix.content(program.parallel.get("thread.x", 1)), _count(load.steps)
    groups = math.gcd(threads, _threads_to_a_sector(load.read), 1 << (steps - 1).bit_length())
    rounds = -(-steps // groups)
    group, place = ix.divide(ix.variable(_THREAD, threads), threads // groups)
    step = ix.variable("ahead", rounds) * groups + group
    masks, values = [exists, step - steps], {loop.name: 0 for loop in load.loops} | {**later, _THREAD: place * groups}
    for loop in reversed(load.steps):
        step, values[loop.name] = (0, step) if loop is load.steps[0] else ix.divide(step, loop.extent)
    masks += (ix.substitute(mask, values) for mask in load.masks)
    buffer, (address,) = load.read.source, load.read.at
    request = Prefetch(Read((), (), buffer.dtype, buffer, (ix.substitute(address, values),), ix.conditions(masks)))
    return For("ahead", rounds, "unroll", (request,)) if rounds > 1 else request


def _next_step(loop: Statement, program: Program) -> Sequence[Statement]:
    if not isinstance(loop, For) or loop.binding != "serial" or not ir.exchanges(loop.body):
        return [loop]
    found = [
        (place, load)
        for place, statement in enumerate(loop.body, 1)
        for load in _loads((statement,))
        if loop.name in ix.names(*load.read.at) and all(step.binding == "unroll" for step in load.steps)
    ]
    if not found:
        return [loop]
    later, place = ix.variable(loop.name, loop.extent) + 1, found[-1][0]  # this step's loads go first
    requests = (_request(load, program, {loop.name: later}, later - loop.extent) for _, load in found)
    return [replace(loop, body=(*loop.body[:place], *requests, *loop.body[place:]))]


def _kept_loads(stage: Statement, program: Program) -> list[_Load]:
    """Those of a block's own data that stay on chip, where a request is cheap beside them."""
    every = list(ir.statements((stage,)))
    if not any(isinstance(s, Store) and s.dest.source.space in ("shared", "cluster") for s in every):
        is_streamed = any(isinstance(s, For) and s.binding == "serial" for s in every)
        if is_streamed or 2 * ix.content(program.parallel.get("thread.x", 1)) < program.target.warp_size:
            return []
    loads = (load for load in _loads((stage,)) if load.moves_with(_BLOCK, _THREAD))
    return [load for load in loads if load.is_wide or ix.slope(load.read.at[0], _THREAD) == load.lanes]


def _later_block(program: Program) -> Block:
    """One wait, as a transpose has, is too short to matter."""
    body, count = program.body, program.parallel.get("block.x", 1)
    waits = [place for place, statement in enumerate(body) if ir.exchanges((statement,))]
    wait = waits[0] if len(waits) > 1 else 0
    loads = [load for stage in body[:wait] for load in _kept_loads(stage, program)]
    narrow = [load for load in loads if not load.is_wide and all(step.binding == "unroll" for step in load.steps)]
    if not loads or len(narrow) > 1:  # several arrays' narrow loads into registers keep the memory busy enough
        return body
    each = sum(load.read.dtype.itemsize * _count(load.loops) for load in loads)
    threads = math.prod(ix.content(n) for binding, n in program.parallel.items() if binding not in BLOCKS)
    later = ix.variable(_BLOCK, count) + -(-_AHEAD_BYTES // (each * threads))
    if ix.nonnegative(later - count):
        return body
    wait += isinstance(body[wait], Barrier)  # by then, its own data has come
    return (*body[:wait], *(_request(load, program, {_BLOCK: later}, later - count) for load in loads), *body[wait:])


def prefetch_while_waiting(program: Program) -> Program:
    return replace(program, body=ir.transform(_later_block(program), lambda loop: _next_step(loop, program)))
