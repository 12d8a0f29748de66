"""On a GPU, a vector loop's consecutive, aligned elements move in accesses of up to 16 bytes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.graph import rewrite, toposort
from fusewright.ir.nodes import Cast, Node
from fusewright.ir.scalars import Read
from fusewright.kernel.ir import (
    For,
    Move,
    Program,
    Statement,
    Store,
    at_lane,
    private_lanes,
    statements,
    transform,
    varying,
)

WORD_BYTES = 4  # registers are packed by the word, so nothing narrower is worth a Move
_COPIED_BYTES = 20 * 1024


def _width(read: Node, loop: For, per_lane: set[Node]) -> int:
    """How many lanes one access to memory can serve."""
    buffer, (address, *remote), when = read.attr
    if buffer.space == "local" or remote or ix.slope(address, loop.name) != 1:
        return 1
    if loop.name in ix.names(*when) or not per_lane.isdisjoint(read.args):
        return 1
    aligned = max(1, min(buffer.alignment, VECTOR_BYTES) // read.dtype.itemsize)
    width = math.gcd(ix.content(loop.extent), ix.content(ix.substitute(address, {loop.name: 0})), aligned)
    return width if width * read.dtype.itemsize >= WORD_BYTES else 1


def _moves(dest: Node, source: Node, loop: For, width: int) -> list[Statement]:
    firsts = range(0, ix.content(loop.extent), width)
    return [Move(at_lane(dest, loop, lane), at_lane(source, loop, lane), width) for lane in firsts]


def is_copied_into(buffer: Buffer) -> bool:
    """A few loads are quicker through registers, but many would have to wait there for each other."""
    return buffer.space in ("shared", "cluster") and buffer.static_bytes >= _COPIED_BYTES


def _is_copy(store: Store, written: Container[str]) -> bool:
    """Whether it can go from global to shared memory directly, and so finish after later stores have begun."""
    read = store.value
    if not isinstance(read, Read) or read.attr.when or store.predicate or read.dtype.kind in "bt":
        return False
    source, (dest, (_, *remote), _) = read.attr.source, store.dest.attr
    return source.space == "global" and source.name not in written and is_copied_into(dest) and not remote


def _widen(loop: For, store: Store, numbers: Iterator[int], written: Container[str]) -> list[Statement]:
    nodes = toposort([store.value, *store.dest.args])
    per_lane = varying(nodes, loop.name)
    widths: dict[Node, int] = {node: _width(node, loop, per_lane) for node in nodes if isinstance(node, Read)}
    into_registers = store.dest.attr.source.space == "local" and ix.slope(store.dest.attr.at[0], loop.name) == 1
    if into_registers and widths.get(store.value, 1) > 1:
        return _moves(store.dest, store.value, loop, widths[store.value])
    if _is_copy(store, written) and (width := min(widths[store.value], _width(store.dest, loop, per_lane))) > 1:
        return _moves(store.dest, store.value, loop, width)

    before: list[Statement] = []
    loaded = {read: private_lanes(next(numbers), loop, read.dtype) for read, width in widths.items() if width > 1}
    for read, lanes in loaded.items():
        before += _moves(lanes, read, loop, widths[read])
    new = rewrite([store.value, store.dest], lambda node: loaded.get(node, node))
    after: list[Statement] = []
    dest = store.dest.with_args([new[arg] for arg in store.dest.args])
    value = new[store.value]
    if (width := _width(store.dest, loop, per_lane)) > 1:
        rounds = isinstance(value, Cast) and dt.is_narrow(value.dtype)  # one instruction does that for two lanes
        value = value.args[0] if rounds else value
        dest = private_lanes(next(numbers), loop, value.dtype)
        after = _moves(store.dest, dest, loop, width)
    return [*before, replace(loop, body=(Store(dest, value),)), *after]


def widen_accesses(program: Program) -> Program:
    numbers = itertools.count()
    written = {s.dest.attr.source.name for s in statements(program.body) if isinstance(s, Store)}

    def rule(statement: Statement) -> Sequence[Statement]:
        match statement:
            case For(binding="vector", body=(Store(predicate=predicate, atomic="") as store,)) if not predicate:
                return _widen(statement, store, numbers, written)
        return [statement]

    def copied(store: Statement) -> Sequence[Statement]:
        if isinstance(store, Store) and _is_copy(store, written) and store.value.dtype.itemsize >= WORD_BYTES:
            return [Move(store.dest, store.value, 1)]
        return [store]

    return replace(program, body=transform(transform(program.body, rule), copied)) if program.target.is_gpu else program
