"""A float64 accumulator of 16-bit data takes float32 partial sums of a few terms each.

Converting and adding each term in float64 takes longer than loading 16-bit data does. Wider data hides that work.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import constant, is_map
from fusewright.ir.nodes import Cast, Node
from fusewright.kernel.ir import Block, For, If, Program, Statement, Store, reads_in, statements, transform
from fusewright.ops.pointwise import mapped

#: The most terms in a partial sum. It errs about as much as a tree that combines a vector's lanes.
_TERMS = 12


def _term(statement: Statement) -> Node | None:
    """The float32 value that the statement adds to a private float64 accumulator."""
    if not isinstance(statement, Store) or statement.predicate or not is_map(statement.value, "add"):
        return None
    dest, (total, term) = statement.dest, statement.value.args
    is_wide = total is dest and dest.source.space == "local" and dest.dtype is dt.float64 and not dest.args
    return term.args[0] if is_wide and isinstance(term, Cast) and term.args[0].dtype is dt.float32 else None


class _Sum(NamedTuple):
    store: Store
    loops: tuple[For, ...]  # those around the store, from the outermost


def _sums(block: Block, loops: tuple[For, ...] = ()) -> Iterator[_Sum]:
    for statement in block:
        if isinstance(statement, For | If):
            yield from _sums(statement.body, (*loops, statement) if isinstance(statement, For) else loops)
        elif isinstance(statement, Store) and (term := _term(statement)):
            is_narrow = any(read.source.space == "global" and read.dtype.itemsize < 4 for read in reads_in([term]))
            if is_narrow and loops and loops[-1].binding == "vector":
                yield _Sum(statement, loops)


def _period(found: _Sum) -> tuple[For, int] | None:
    """The outermost loop whose steps add few enough terms to each element, and how many steps make a partial sum."""
    named, terms, chosen = ix.names(*found.store.dest.at), 1, None
    for loop in reversed(found.loops):
        if loop.name in named:
            chosen = None  # each flush takes the whole accumulator
            continue
        if loop.binding != "serial" or terms > _TERMS:
            break
        chosen = loop, _TERMS // terms
        terms *= loop.extent if isinstance(loop.extent, int) else _TERMS + 1
    outer = found.loops[: found.loops.index(chosen[0])] if chosen else ()
    return None if any(loop.name in named for loop in outer) else chosen


def _partial(total: Buffer) -> Buffer:
    return replace(total, name=f"{total.name}_part", dtype=dt.float32)


def _each(total: Buffer, flushes: bool) -> list[Statement]:
    """Loops that clear the partial sums, after adding them to the totals if `flushes`."""
    lane = ix.variable("j", total.size)
    whole, part = total[lane], _partial(total)[lane]
    flush = Store(whole, mapped("add", whole, Cast((part,), (), dt.float64)))
    stores = [*([flush] if flushes else []), Store(part, constant(0.0, dt.float32))]
    return [For("j", total.size, "vector", (store,)) for store in stores]


def _in_parts(loop: For, periods: Mapping[Buffer, int]) -> Sequence[Statement]:
    def to_part(statement: Statement) -> Sequence[Statement]:
        if isinstance(statement, Store) and statement.dest.source in periods and (term := _term(statement)):
            part = _partial(statement.dest.source)[statement.dest.at[0]]
            return [Store(part, mapped("add", part, term))]
        return [statement]

    def each(flushes: bool) -> Block:
        return tuple(statement for total in periods for statement in _each(total, flushes))

    period = min(periods.values())
    is_due = ix.conditions([period - 2 - ix.variable(loop.name, loop.extent) % period])
    body = (*transform(loop.body, to_part), If(is_due, each(flushes=True)))
    return [*each(flushes=False), replace(loop, body=body), *each(flushes=True)]


def add_partial_sums(program: Program) -> Program:
    periods: dict[int, dict[Buffer, int]] = {}
    for found in _sums(program.body):
        loop, steps = _period(found) or (None, 0)
        total = found.store.dest.source
        # Nothing else in the loop may use the total, which lags behind there.
        others = (x for x in statements(loop.body if loop else ()) if isinstance(x, Store) and x is not found.store)
        if loop and all(read.source != total for x in others for read in reads_in([x.dest, x.value])):
            periods.setdefault(id(loop), {})[total] = steps

    def rebuilt(block: Block) -> Iterator[Statement]:
        for statement in block:
            if not isinstance(statement, For | If):
                yield statement
                continue
            new = replace(statement, body=tuple(rebuilt(statement.body)))
            if isinstance(new, For) and id(statement) in periods:
                yield from _in_parts(new, periods[id(statement)])
            else:
                yield new

    return replace(program, body=tuple(rebuilt(program.body))) if periods else program
