"""Threads that wait for each other in every step of a loop have no loads in flight then. So they ask ahead."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir import index as ix
from fusewright.ir.index import Index
from fusewright.ir.target import SECTOR_BYTES
from fusewright.lower.loops import (
    Block,
    For,
    If,
    Prefetch,
    Program,
    Statement,
    Store,
    exchanges,
    statements,
    substituted,
    transform,
)
from fusewright.schedule.inline import map_indices
from fusewright.schedule.nest import THREADS


def _thinned(loop: For) -> Block:
    """Where unrolled steps and threads make one run, a request for each sector of it will do."""
    every = list(statements(loop.body))
    reads = [statement.source for statement in every if isinstance(statement, Prefetch)]
    indices = [read.attr.at[0] for read in reads] + [x for s in every if isinstance(s, If) for x in s.conditions]
    thread = next((atom for atom in ix.atoms(indices[0]) if atom.name == THREADS["thread.x"]), None)
    slopes = [(ix.slope(x, loop.name), ix.slope(x, thread.name)) for x in indices] if thread else []
    if not thread or any(along is None or step != along * (thread.bound or 0) for step, along in slopes):
        return (loop,)
    steps, gap = ix.content(loop.extent), slopes[0][1]
    most = SECTOR_BYTES // (gap * reads[0].dtype.itemsize) if isinstance(gap, int) and gap > 0 else 1
    fold = max(factor for factor in range(1, steps + 1) if factor == 1 or (factor <= most and steps % factor == 0))
    wider = {loop.name: ix.variable(loop.name, steps // fold) * fold, thread.name: ix.of_atom(thread) * fold}
    return (replace(loop, extent=steps // fold, body=substituted(loop.body, wider)),)


def _requests(block: Block, loop: For, shift: dict[str, Index]) -> Block:
    """A prefetch for each load that goes straight to a buffer, under the same loops and masks."""
    found: list[Statement] = []
    for statement in block:
        match statement:
            case For(name, binding="vector"):
                found += _requests(statement.body, loop, shift | {name: 0})
            case For(binding="unroll") if body := _requests(statement.body, loop, shift):
                found += _thinned(replace(statement, body=body))
            case If(conditions) if body := _requests(statement.body, loop, shift):
                found.append(If(tuple(ix.substitute(mask, shift) for mask in conditions), body))
            case Store(value=read) if read.op == "read" and read.attr.source.space == "global":
                if not read.args and not read.attr.when and loop.name in ix.names(*read.attr.at):
                    found.append(Prefetch(map_indices(read, lambda x: ix.substitute(x, shift))))
    return tuple(found)


def _prefetching(loop: Statement) -> Sequence[Statement]:
    if not isinstance(loop, For) or loop.binding != "serial" or not exchanges(loop.body):
        return [loop]
    following = ix.variable(loop.name, loop.extent) + 1
    requests = [_requests((statement,), loop, {loop.name: following}) for statement in loop.body]
    if not any(requests):
        return [loop]
    place = 1 + max(at for at, found in enumerate(requests) if found)  # this step's loads go first
    ahead = If((following - loop.extent,), tuple(request for found in requests for request in found))
    return [replace(loop, body=(*loop.body[:place], ahead, *loop.body[place:]))]


def prefetch_next_step(program: Program) -> Program:
    return replace(program, body=transform(program.body, _prefetching)) if program.target.is_gpu else program
