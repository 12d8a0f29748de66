"""On the CPU, lanes that read across a private tile would be loaded one by one. So the tile is transposed first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir import index as ix
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read
from fusewright.kernel.ir import (
    Element,
    For,
    Program,
    Statement,
    Store,
    rewrite_scalars,
    scalars_in,
    statements,
    transform,
)

#: Compilers turn a loop that loads so many neighbours in each lane into whole loads and shuffles.
_GROUPS = (2, 4, 8, 16, 32)


def _transposed(rows: Statement) -> Sequence[Statement]:
    if not isinstance(rows, For) or rows.binding != "serial" or rows.extent not in _GROUPS:
        return [rows]
    inner = list(statements(rows.body))
    loops = [s for s in inner if isinstance(s, For)]
    written = {s.dest.source for s in inner if isinstance(s, Store)}
    if len(loops) != 1 or loops[0].binding != "vector":
        return [rows]
    (lanes,) = loops
    row, lane = (ix.variable(loop.name, loop.extent) for loop in (rows, lanes))
    before: list[For] = []
    transposed: dict[Node, Element] = {}
    for read in (node for node in scalars_in(rows.body) if isinstance(node, Read)):
        tile, (address,) = read.source, read.at
        is_whole = tile.space == "local" and tile.size == rows.extent * lanes.extent and tile not in written
        if is_whole and address == lane * rows.extent + row and not read.when:
            transposed[read] = replace(tile, name=f"{tile.name}_transposed")[row * lanes.extent + lane]
            copy = For(rows.name, rows.extent, "unroll", (Store(transposed[read], read),))
            before.append(replace(lanes, body=(copy,)))
    return [*before, *rewrite_scalars((rows,), lambda node: transposed.get(node, node))] if transposed else [rows]


def transpose_tiles(program: Program) -> Program:
    return replace(program, body=transform(program.body, _transposed))
