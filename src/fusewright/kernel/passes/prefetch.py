"""A GPU's threads have no loads in flight while they wait for each other. So they ask for later data first."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer, dense_strides
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import NarrowIndex, Read
from fusewright.ir.target import SECTOR_BYTES
from fusewright.kernel import ir
from fusewright.kernel.intrinsics import COPY, WAIT_FOR_COPIES, Call
from fusewright.kernel.ir import Barrier, Block, Element, For, If, Prefetch, Program, Statement, Store
from fusewright.kernel.passes.vectorize import access_width, is_copied_into
from fusewright.schedule.nest import BLOCKS, THREADS

#: A block asks for the data of the one that is this much further on. Several times as much is slower than none.
_AHEAD_BYTES = 5 << 20
#: A kernel that loads less than this many times as much is faster without, and its data is often in L2 already.
_FEW_AHEAD = 6
#: Each buffer's share of what the hardware reserves for a block.
_RESERVED_BYTES = 256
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


def _waits_in_each_step(loop: Statement) -> TypeGuard[For]:
    """Whether it is a serial loop in whose steps threads wait for each other."""
    return isinstance(loop, For) and loop.binding == "serial" and ir.exchanges(loop.body)


def _loads_of_a_step(loop: For) -> list[tuple[int, _Load]]:
    """The loads that move with a loop, each with the number of the body's statements up to its own."""
    return [
        (place, load)
        for place, statement in enumerate(loop.body, 1)
        for load in _loads((statement,), masks=loop.until)
        if loop.name in ix.names(*load.read.at) and all(step.binding == "unroll" for step in load.steps)
    ]


def _next_step(loop: Statement, program: Program) -> Sequence[Statement]:
    if not _waits_in_each_step(loop) or not (found := _loads_of_a_step(loop)):
        return [loop]
    later, place = ix.variable(loop.name, loop.extent) + 1, found[-1][0]  # this step's loads go first
    requests = (_request(load, program, {loop.name: later}, later - loop.extent) for _, load in found)
    return [replace(loop, body=(*loop.body[:place], *requests, *loop.body[place:]))]


def _slots(load: _Load, program: Program, name: str) -> Element | None:
    """The thread's own place in shared memory for a load, if an async copy can fill it."""
    read, vector = load.read, [loop for loop in load.loops if loop.binding == "vector"]
    is_whole = all(access_width(read, loop.name, loop.extent) == loop.extent for loop in vector)
    has_lane_masks = any(loop.name in ix.names(*load.masks) for loop in vector)
    if not is_whole or has_lane_masks or read.when or load.lanes * read.dtype.itemsize not in (4, 8, 16):
        return None
    threads = [(THREADS[binding], program.parallel.get(binding, 1)) for binding in reversed(THREADS)]
    axes = [*((x.name, x.extent) for x in load.steps), *threads, *((x.name, x.extent) for x in vector)]
    shape = tuple(extent for _, extent in axes)
    buffer = Buffer(name, read.dtype, shape, dense_strides(shape), space="shared")
    return buffer[tuple(ix.variable(*axis) for axis in axes)]


def _async_copies(load: _Load, slot: Element, step: Mapping[str, Index], exists: Index) -> Statement:
    values = {loop.name: 0 for loop in load.loops if loop.binding == "vector"} | {**step}
    size = NarrowIndex((), (), dt.int32, load.lanes * slot.dtype.itemsize)
    copy = Call(COPY, (size, ir.read_at(slot, values), ir.read_at(load.read, values)))
    found: Statement = If(ix.conditions([exists, *(ix.substitute(mask, values) for mask in load.masks)]), (copy,))
    for loop in reversed(load.steps):
        found = For(loop.name, loop.extent, "unroll", (found,))
    return found


def _fits(slots: Iterable[Element], program: Program) -> bool:
    """Whether an SM still has the shared memory for all the blocks that it should run."""
    buffers = {read.source for read in (*slots, *ir.reads_in(ir.scalars_in(program.body)))}
    size = sum(buffer.static_bytes + _RESERVED_BYTES for buffer in buffers if buffer.space in ("shared", "cluster"))
    resident = -(-(program.usual_blocks or 1) // program.target.sm_count)
    return size * resident <= program.target.shared_bytes


def _pipelined(loop: Statement, program: Program) -> Sequence[Statement]:
    """Each step copies the next one's operands to shared memory, so that they arrive while it computes."""
    if not _waits_in_each_step(loop):
        return [loop]
    stores = [statement for statement in ir.statements(program.body) if isinstance(statement, Store)]
    written = {store.dest.source.name for store in stores}
    loaders = [store for store in stores if isinstance(store.value, Read) and store.value.source.space == "global"]
    counts = collections.Counter(read for store in stores for read in ir.reads_in([store.value]))
    found = [
        (place, load, slot)
        for number, (place, load) in enumerate(_loads_of_a_step(loop))
        if load.read.source.name not in written and counts[load.read] == 1
        if (slot := _slots(load, program, f"next_step{number}"))
    ]
    if (
        not found
        or any(is_copied_into(store.dest.source) for store in loaders)
        or not _fits((slot for *_, slot in found), program)
    ):
        return [loop]
    slots: dict[Node, Node] = {load.read: slot for _, load, slot in found}
    body, place = ir.rewrite_scalars(loop.body, lambda node: slots.get(node, node)), found[-1][0]

    def copies(step: Index) -> Block:
        return tuple(_async_copies(load, slot, {loop.name: step}, step - loop.extent) for _, load, slot in found)

    later = copies(ix.variable(loop.name, loop.extent) + 1)
    return [*copies(0), replace(loop, body=(Call(WAIT_FOR_COPIES, ()), *body[:place], *later, *body[place:]))]


def _kept_loads(stage: Statement, program: Program) -> list[_Load]:
    """Those of a block's own data that stay on chip, where a request is cheap beside them."""
    every = list(ir.statements((stage,)))
    is_shared = any(isinstance(s, Store) and s.dest.source.space in ("shared", "cluster") for s in every)
    is_streamed = not is_shared and any(isinstance(s, For) and s.binding == "serial" for s in every)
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
    is_small = isinstance(count, int) and count * each * threads < _FEW_AHEAD * _AHEAD_BYTES
    if is_small or ix.nonnegative(later - count):
        return body
    wait += isinstance(body[wait], Barrier)  # by then, its own data has come
    return (*body[:wait], *(_request(load, program, {_BLOCK: later}, later - count) for load in loads), *body[wait:])


def prefetch_while_waiting(program: Program) -> Program:
    body = tuple(part for statement in _later_block(program) for part in _pipelined(statement, program))
    return replace(program, body=ir.transform(body, lambda loop: _next_step(loop, program)))
