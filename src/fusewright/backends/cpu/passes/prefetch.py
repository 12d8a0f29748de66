"""Software prefetches, since a CPU's hardware prefetcher stops at each page, and while a row is being computed.

On Ice Lake, these prefetches slow float32 column sums by up to 20%, and speed up 16-bit ones by as much.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusewright.ir import index as ix
from fusewright.ir.scalars import Read
from fusewright.ir.target import CPU_LINE_BYTES
from fusewright.kernel.ir import Block, For, If, Prefetch, Program, Statement, scalars_in
from fusewright.schedule.nest import BLOCKS

#: Short rows are over too soon, so along a run the requests go this much further.
_RUN_BYTES = 4096


def _vector_loops(block: Block, around: tuple[For, ...] = ()) -> Iterator[tuple[For, tuple[For, ...]]]:
    for statement in block:
        if isinstance(statement, For) and statement.binding == "vector":
            yield statement, around
        elif isinstance(statement, For | If):
            yield from _vector_loops(statement.body, (*around, statement) if isinstance(statement, For) else around)


def _requests(loop: For, around: Sequence[For], block: str) -> Iterator[Prefetch]:
    """One for each line of the cache that the vector will touch, one block or one shared step from now."""
    name = next((outer.name for outer in around[:-1] if outer.shared), block)
    for read in (node for node in scalars_in(loop.body) if isinstance(node, Read) and not node.args):
        buffer, (address,) = read.source, read.at
        if buffer.space != "global" or ix.slope(address, loop.name) != 1 or name not in ix.names(address):
            continue
        is_run = any(ix.slope(address, outer.name) == loop.extent for outer in around[-1:])
        further = _RUN_BYTES // buffer.dtype.itemsize if is_run else 0
        for lane in range(0, ix.content(loop.extent), max(1, CPU_LINE_BYTES // buffer.dtype.itemsize)):
            later = ix.substitute(address, {name: ix.open_variable(name) + 1, loop.name: lane})
            yield Prefetch(buffer[later + further])


def prefetch_next_block(program: Program) -> Program:
    """Vector loops that run alike share out their requests, so that the memory is busy during each of them."""
    block = next((name for binding, name in BLOCKS.items() if binding in program.parallel), None)
    if block is None:
        return program
    alike: dict[object, list[For]] = {}
    wanted: dict[object, dict[Prefetch, None]] = {}
    streaming = 0
    for loop, around in _vector_loops(program.body):
        key = tuple((each.name, each.extent) for each in (*around, loop))
        requests = list(_requests(loop, around, block))
        alike.setdefault(key, []).append(loop)
        wanted.setdefault(key, {}).update(dict.fromkeys(requests))
        streaming += bool(requests)
    if streaming < 2:  # one steady stream is quicker without
        return program
    ahead = {id(loop): [*wanted[key]][n :: len(loops)] for key, loops in alike.items() for n, loop in enumerate(loops)}

    def rebuilt(block: Sequence[Statement]) -> Iterator[Statement]:
        for statement in block:
            yield from ahead.get(id(statement), ())
            if isinstance(statement, For | If):
                statement = replace(statement, body=tuple(rebuilt(statement.body)))
            yield statement

    return replace(program, body=tuple(rebuilt(program.body)))
