"""Software prefetches, since a CPU's hardware prefetcher stops at each page, and while a row is being computed.

On Ice Lake, these prefetches slow float32 column sums by up to 20%, and speed up 16-bit ones by as much.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fusewright.ir import index as ix
from fusewright.ir.scalars import Read
from fusewright.ir.target import CPU_LINE_BYTES
from fusewright.kernel.ir import Block, For, If, Prefetch, Program, Statement, scalars_in
from fusewright.schedule.nest import BLOCKS

#: Short rows are over too soon, so where blocks follow each other in memory the requests go this much further.
_RUN_BYTES = 4096
#: What is fetched up to this far ahead stays in the L1 cache until it is used.
_NEAR_BYTES = 8192


@dataclass(frozen=True)
class NearPrefetch(Prefetch):
    """A prefetch that may go to the L1 cache."""


def _vector_loops(block: Block, around: tuple[For, ...] = ()) -> Iterator[tuple[For, tuple[For, ...]]]:
    for statement in block:
        if isinstance(statement, For) and statement.binding == "vector":
            yield statement, around
        elif isinstance(statement, For | If):
            yield from _vector_loops(statement.body, (*around, statement) if isinstance(statement, For) else around)


def _follows_on(address: ix.Index, name: str, around: Sequence[For], lanes: For) -> bool:
    """Whether the elements of each step of `name` come right after those of the step before."""
    moving = [outer for outer in around if outer.name != name and not outer.shared and outer.name in ix.names(address)]
    if not moving or ix.slope(address, moving[-1].name) != lanes.extent:
        return False
    outermost = ix.slope(address, moving[0].name)
    return len(moving) == 1 or (outermost is not None and ix.slope(address, name) == outermost * moving[0].extent)


def _next_block(program: Program) -> dict[str, ix.Index]:
    """The next block's variables, the fastest first. Each carries into the one after it."""
    *faster, (slowest, _) = ((name, program.parallel[x]) for x, name in BLOCKS.items() if x in program.parallel)
    following: dict[str, ix.Index] = {}
    carry: ix.Index = 1
    for name, extent in faster:
        if len(ix.terms(extent)) > 1:  # an index cannot be divided by a sum, so this one does not wrap
            return following | {name: ix.open_variable(name) + carry}
        carry, following[name] = ix.divide(ix.open_variable(name) + carry, extent)
    return following | {slowest: ix.open_variable(slowest) + carry}


def _requests(loop: For, around: Sequence[For], next_block: Mapping[str, ix.Index]) -> Iterator[Prefetch]:
    """One for each line of the cache that the vector will touch, one block or one shared step from now."""
    shared = next((outer.name for outer in around[:-1] if outer.shared), None)
    following = {shared: ix.open_variable(shared) + 1} if shared else next_block
    name, count = next(iter(following)), ix.content(loop.extent)
    for read in (node for node in scalars_in(loop.body) if isinstance(node, Read) and not node.args):
        buffer, (address,) = read.source, read.at
        if buffer.space != "global" or ix.slope(address, loop.name) != 1 or name not in ix.names(address):
            continue
        step, size = ix.slope(address, name), buffer.dtype.itemsize
        further = _RUN_BYTES // size if _follows_on(address, name, around, loop) else 0
        kind = NearPrefetch if further and isinstance(step, int) and step * size <= _NEAR_BYTES else Prefetch
        # Where each of a tile's rows is one vector, it may start inside a line, and so end in a further one.
        moving = [outer for outer in around if outer.name in ix.names(address)]
        is_apart = bool(moving) and not further and all(ix.slope(address, x.name) != count for x in moving)
        lanes = list(range(0, count, max(1, CPU_LINE_BYTES // size)))
        if is_apart and ix.content(ix.substitute(address, {loop.name: 0})) * size % CPU_LINE_BYTES:
            lanes.append(count - 1)
        for lane in lanes:
            yield kind(buffer[ix.substitute(address, {**following, loop.name: lane}) + further])


def _share(requests: Sequence[Prefetch], number: int, count: int) -> Sequence[Prefetch]:
    """Consecutive requests, so that an array's lines are asked for in order, as the hardware's prefetcher expects."""
    return requests[-(-number * len(requests) // count) : -(-(number + 1) * len(requests) // count)]


def prefetch_next_block(program: Program) -> Program:
    """Vector loops that run alike share out their requests, so that the memory is busy during each of them."""
    if BLOCKS.keys().isdisjoint(program.parallel):
        return program
    next_block = _next_block(program)
    alike: dict[object, dict[int, For]] = {}
    wanted: dict[object, dict[Prefetch, None]] = {}
    streaming = 0
    for loop, around in _vector_loops(program.body):
        key = tuple((each.name, each.extent) for each in (*around, loop))
        requests = list(_requests(loop, around, next_block))
        alike.setdefault(key, {}).setdefault(id(around[-1] if around else loop), loop)  # fused loops count as one
        wanted.setdefault(key, {}).update(dict.fromkeys(requests))
        streaming += bool(requests) and any(loop is first for first in alike[key].values())
    if streaming < 2:  # one steady stream is quicker without
        return program
    ahead = {
        id(loop): _share([*wanted[key]], n, len(loops))
        for key, loops in alike.items()
        for n, loop in enumerate(loops.values())
    }

    def rebuilt(block: Sequence[Statement]) -> Iterator[Statement]:
        for statement in block:
            yield from ahead.get(id(statement), ())
            if isinstance(statement, For | If):
                statement = replace(statement, body=tuple(rebuilt(statement.body)))
            yield statement

    return replace(program, body=tuple(rebuilt(program.body)))
