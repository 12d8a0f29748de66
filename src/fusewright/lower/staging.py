"""On a CPU, some elements pass through a private vector, to move in ways that a compiler would not choose.

Each rule leaves a plain vector loop, with transfers before and after it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Node, rewrite, toposort
from fusewright.ir.target import CPU_LINE_BYTES
from fusewright.lower.loops import (
    For,
    If,
    Program,
    Statement,
    Store,
    Transfer,
    at_lane,
    is_on_chip,
    private_lanes,
    statements,
    transform,
    varying,
)
from fusewright.ops.pointwise import mapped

_REGISTER_LANES, _FEWEST_LANES = 16, 8

Lanes = Callable[[For, dt.DType], Node]


def _is_run(read: Node, loop: For) -> bool:
    """Whether the lanes take neighbouring elements, all or none of them."""
    if read.op != "read" or read.attr.when or read.dtype.kind == "t" or varying(read.args, loop.name):
        return False
    buffer, (address,), _ = read.attr
    return ix.slope(address, loop.name) == 1 and buffer.alignment >= buffer.dtype.itemsize


def _transfer(how: str, dest: Node, source: Node, loop: For, live: ix.Index | None = None) -> Transfer:
    return Transfer(at_lane(dest, loop, 0), at_lane(source, loop, 0), ix.content(loop.extent), how, live)


def _only_store(block: Sequence[Statement]) -> Store | None:
    match block:
        case (Store(predicate=None, atomic="") as store,):
            return store
    return None


def _unmask(loop: For, lanes: Lanes) -> Sequence[Statement]:
    """A ragged end computes all of its lanes, and stores the live ones. A compiler would take them one by one."""
    match loop.body:
        case (If((mask,), body, ()),) if ix.slope(mask, loop.name) == 1 and (store := _only_store(body)):
            per_lane = varying([store.value, store.dest], loop.name)
        case _:
            return [loop]
    reads = [node for node in toposort([store.value]) if node.op == "read" and node in per_lane]
    fits = (_is_run(x, loop) and (x.attr.source.space == "global" or is_on_chip(x)) for x in (*reads, store.dest))
    if any(node.op == "check" for node in per_lane) or not all(fits):
        return [loop]
    first = ix.substitute(mask, {loop.name: 0})
    if isinstance(first, int) and first < 0:
        live = min(-first, ix.content(loop.extent))
        if live % _FEWEST_LANES == 0:
            return [replace(loop, extent=live, body=body)]
        loop = replace(loop, extent=min(ix.content(loop.extent), live + -live % _REGISTER_LANES))
    loaded = {read: lanes(loop, read.dtype) for read in reads if not is_on_chip(read)}
    before = [_transfer("load_live", private, read, loop, -first) for read, private in loaded.items()]
    dest, value, after = store.dest, rewrite([store.value], lambda x: loaded.get(x, x))[store.value], []
    if not is_on_chip(dest):
        dest = lanes(loop, dest.dtype)
        after = [_transfer("store_live", store.dest, dest, loop, -first)]
    elif dest in reads:
        value = mapped("where", Node("holds", (), (), dt.bool_, (mask,)), value, dest)
    return [If(ix.conditions([first]), (*before, replace(loop, body=(Store(dest, value),)), *after))]


def _stream(loop: For, lanes: Lanes, unread: Container[Buffer]) -> Sequence[Statement]:
    """Whole lines of a result may go around the cache, which then need not read them first."""
    store = _only_store(loop.body)
    if not store or store.dest.attr.source not in unread or not _is_run(store.dest, loop):
        return [loop]
    if ix.content(loop.extent) * store.dest.dtype.itemsize % CPU_LINE_BYTES:
        return [loop]
    result = lanes(loop, store.dest.dtype)
    return [replace(loop, body=(Store(result, store.value),)), _transfer("stream", store.dest, result, loop)]


def _convert(loop: For, lanes: Lanes) -> Sequence[Statement]:
    """Compilers do not vectorise with the instructions that convert float16."""
    if not (store := _only_store(loop.body)):
        return [loop]
    casts = [node for node in toposort([store.value]) if node.op == "cast" and node.args[0].dtype is dt.float16]
    wide = {cast: lanes(loop, cast.dtype) for cast in casts if _is_run(cast.args[0], loop)}
    before = [_transfer("widen", private, cast.args[0], loop) for cast, private in wide.items()]
    dest, value, after = store.dest, rewrite([store.value], lambda x: wide.get(x, x))[store.value], []
    if value.op == "cast" and value.dtype is dt.float16 and _is_run(dest, loop):
        dest, value = lanes(loop, dt.float32), value.args[0]
        after = [_transfer("narrow", store.dest, dest, loop)]
    return [*before, replace(loop, body=(Store(dest, value),)), *after]


def stage_lanes(program: Program) -> Program:
    if program.target.is_gpu:
        return program
    numbers, body = itertools.count(), program.body
    stores = [statement for statement in statements(body) if isinstance(statement, Store)]
    read = {node.attr.source for node in toposort(store.value for store in stores) if node.op == "read"}
    unread = {buffer for store in stores if (buffer := store.dest.attr.source).space == "global"} - read

    def lanes(loop: For, dtype: dt.DType) -> Node:
        return private_lanes(next(numbers), loop, dtype)

    def applied(rule: Callable[[For, Lanes], Sequence[Statement]], loop: Statement) -> Sequence[Statement]:
        if isinstance(loop, For) and loop.binding == "vector" and ix.content(loop.extent) % _FEWEST_LANES == 0:
            return rule(loop, lanes)
        return [loop]

    for rule in (_unmask, functools.partial(_stream, unread=unread), _convert):
        body = transform(body, functools.partial(applied, rule))
    return replace(program, body=body)
