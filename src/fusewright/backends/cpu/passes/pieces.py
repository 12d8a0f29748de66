"""A vector loop over the pieces of a concatenation is split where they meet, if that is at a constant lane.

Each new loop then reads one piece, as the two halves of RoPE do, and needs no selection.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir import index as ix
from fusewright.ir.graph import is_map
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Holds
from fusewright.kernel.ir import For, If, Program, Statement, Store, rewrite_scalars, scalars_in, substituted, transform
from fusewright.schedule.inline import map_indices

#: Pieces must meet at a multiple of this many lanes. Otherwise each would end in a masked store, which costs more.
_GRAIN = 16
_MOST_PIECES = 3


def _conditions(statement: Statement) -> list[ix.Index]:
    return [x for node in scalars_in((statement,)) if isinstance(node, Holds) for x in node.conditions]


def _edge(condition: ix.Index, name: str) -> int | None:
    """The first lane that differs from the ones before it, if the condition depends on nothing but the lane."""
    slope, first = ix.slope(condition, name), ix.substitute(condition, {name: 0})
    if not isinstance(first, int) or slope not in (-1, 0, 1):
        return None
    return -first if slope == 1 else first + 1 if slope == -1 else 0


def _piece(loop: For, store: Store, conditions: Sequence[ix.Index], start: int, end: int) -> For:
    """The loop over some lanes, in all of which each condition is the same."""
    true = [x for x in conditions if not ix.nonnegative(ix.substitute(x, {loop.name: start}))]

    def selected(node: Node) -> Node:
        if is_map(node, "where") and isinstance(holds := node.args[0], Holds):
            if not holds.conditions:
                return node.args[1]
            if any(x in conditions for x in holds.conditions):
                return node.args[2]
        return map_indices(node, lambda x: x, true)

    count = end - start
    extent = min(count + -count % _GRAIN, ix.content(loop.extent) - start)
    lane = ix.variable(loop.name, extent)
    body = substituted(rewrite_scalars((store,), selected), {loop.name: start + lane})
    return replace(loop, extent=extent, body=body if extent == count else (If((lane - count,), body),))


def _split(loop: Statement) -> Sequence[Statement]:
    match loop:
        case For(name, int(live), "vector", (Store() as store,)):
            pass
        case For(name, int(extent), "vector", (If((mask,), (Store() as store,), ()),)) if ix.slope(mask, name) == 1:
            live = min(extent, _edge(mask, name) or 0)
        case _:
            return [loop]
    edges = {x: edge for x in _conditions(store) if (edge := _edge(x, name)) is not None}
    inside = sorted({edge for edge in edges.values() if 0 < edge < live})
    if not edges or live <= 0 or len(inside) >= _MOST_PIECES or any(edge % _GRAIN for edge in inside):
        return [loop]
    return [_piece(loop, store, list(edges), start, end) for start, end in itertools.pairwise([0, *inside, live])]


def _with_known_step(loop: Statement) -> Sequence[Statement]:
    """A loop that has lost all but its first step to its tail still has a variable, which would hide the constants."""
    is_single = isinstance(loop, For) and loop.binding == "serial" and loop.extent == 1 and not loop.resumes
    if isinstance(loop, For) and is_single and loop.name in ix.names(*_conditions(loop)):
        return [replace(loop, body=substituted(loop.body, {loop.name: 0}))]
    return [loop]


def split_at_pieces(program: Program) -> Program:
    if not any(isinstance(node, Holds) for node in scalars_in(program.body)):
        return program
    return replace(program, body=transform(transform(program.body, _with_known_step), _split))
