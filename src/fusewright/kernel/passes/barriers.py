"""A barrier goes wherever one thread's access to a buffer must come before another's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fusewright.ir.graph import toposort
from fusewright.ir.scalars import Read
from fusewright.kernel.ir import Barrier, Block, For, Program, Statement, Store, scalars, statements

#: A buffer's name, the memory that its users have in common, and whether it is written.
Touch = tuple[str, str, bool]


def _touches(statement: Statement, contended: Mapping[str, str]) -> set[Touch]:
    found = set()
    for inner in statements((statement,)):
        dest = inner.dest if isinstance(inner, Store) else None
        sources = [*dest.args, *scalars(inner)[1:]] if dest else scalars(inner)
        reads = [(node, False) for node in toposort(sources) if isinstance(node, Read)]
        for node, writes in [*reads, (dest, True)] if dest else reads:
            buffer = node.source
            if buffer.space in ("shared", "cluster") or buffer.name in contended:
                found.add((buffer.name, contended.get(buffer.name, buffer.space), writes))
    return found


def _after(barrier: Barrier, pending: set[Touch]) -> set[Touch]:
    return set() if barrier.cluster else {touch for touch in pending if touch[1] == "cluster"}


def _ordered(block: Block, pending: set[Touch], contended: Mapping[str, str]) -> tuple[Block, set[Touch]]:
    """`pending` is the accesses since the last barrier. Only shared loops are entered: all threads run them alike."""
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, Barrier):
            pending = _after(statement, pending)
        elif isinstance(statement, For) and statement.shared:
            body, carried = _ordered(statement.body, pending, contended)
            body, _ = _ordered(body, carried, contended)  # each step after the first follows the one before
            statement, pending = replace(statement, body=body), _ordered(body, pending | carried, contended)[1]
        else:
            touches = _touches(statement, contended)
            if clashes := {memory for name, memory, writes in touches if (name, memory, not writes) in pending}:
                result.append(barrier := Barrier(cluster="cluster" in clashes))
                pending = _after(barrier, pending)
            pending = pending | touches
        result.append(statement)
    return tuple(result), pending


def place_barriers(program: Program) -> Program:
    body, pending = _ordered(program.body, set(), program.contended)
    # A block's shared memory goes when it ends, so none may end while another still reads there.
    lingers = any(memory == "cluster" and name not in program.contended for name, memory, _ in pending)
    return replace(program, body=(*body, Barrier(cluster=True, publishes=False)) if lingers else body)
