"""Shared memory serves one word of each bank at a time. Gaps in a buffer keep a warp's accesses in different banks."""

from __future__ import annotations

import collections
from collections.abc import Collection
from dataclasses import replace

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read
from fusewright.kernel.ir import Move, Program, rewrite_scalars, scalars, statements
from fusewright.schedule.nest import THREADS

_BANKS, _WORD_BYTES = 32, 4
#: The bytes between two gaps that are tried.
_PERIODS = (128, 256, 512, 1024, 2048)


def _first_warp(address: Index, program: Program) -> tuple[int, ...]:
    """Each thread's address in the first step of every loop."""
    found, values = [], collections.defaultdict[str, int](lambda: 1, dict.fromkeys(ix.variables(address), 0))
    extents = {name: ix.content(program.parallel.get(binding, 1)) for binding, name in THREADS.items()}
    for lane in range(program.target.warp_size):
        for name, extent in extents.items():
            lane, values[name] = divmod(lane, extent)
        found.append(ix.evaluate(address, values))
    return tuple(found)


def _wavefronts(starts: Collection[int], width: int) -> int:
    """The wavefronts that a warp's access takes. `starts` and `width` are in bytes."""
    words, served = [start // _WORD_BYTES for start in starts], _BANKS * _WORD_BYTES // max(width, _WORD_BYTES)
    groups = (set(words[first : first + served]) for first in range(0, len(words), served))
    return sum(max(collections.Counter(word % _BANKS for word in group).values()) for group in groups)


def _gaps(buffer: Buffer, accesses: Collection[tuple[tuple[int, ...], int]]) -> tuple[int, int] | None:
    """Padding that more than halves the wavefronts: after how many elements a gap comes, and its length.

    Each access is the addresses of a warp's lanes, and the number of elements that each lane moves.
    """
    size = buffer.dtype.itemsize
    gap = max(_WORD_BYTES // size, *(count for _, count in accesses))

    def cost(period: int, gap: int) -> float:
        return sum(_wavefronts([(at + at // period * gap) * size for at in warp], n * size) / n for warp, n in accesses)

    strides = {warp[1] - warp[0] for warp, _ in accesses}  # a gap after each thread's rows, however long those are
    periods = {period // size for period in _PERIODS}
    periods |= {stride for stride in strides if stride > min(periods) and stride % gap == 0}
    best = min(sorted(periods, reverse=True), key=lambda period: cost(period, gap))
    return (best, gap) if 2 * cost(best, gap) < cost(1, 0) else None


def spread_over_banks(program: Program) -> Program:
    counts: dict[Buffer, dict[Index, int]] = collections.defaultdict(dict)
    for statement in statements(program.body):
        for read in toposort(scalars(statement)):
            if isinstance(read, Read) and read.source.space in ("shared", "cluster"):
                count = statement.count if isinstance(statement, Move) else 1
                known = counts[read.source]
                known[read.at[0]] = max(count, known.get(read.at[0], 1))
    room = program.target.shared_bytes - sum(buffer.static_bytes for buffer in counts)
    spread: dict[Buffer, tuple[Buffer, int, int]] = {}
    for buffer in (buffer for buffer in counts if buffer.dtype.kind != "t"):
        if gaps := _gaps(buffer, {(_first_warp(at, program), count) for at, count in counts[buffer].items()}):
            wider = replace(buffer, shape=(buffer.size + buffer.size // gaps[0] * gaps[1],), strides=(1,))
            if (room := room - wider.static_bytes + buffer.static_bytes) >= 0:
                spread[buffer] = (wider, *gaps)

    def moved(node: Node) -> Node:
        if not isinstance(node, Read) or node.source not in spread:
            return node
        (wider, period, gap), (address, *block) = spread[node.source], node.at
        return Read(node.args, (), node.dtype, wider, (address + address // period * gap, *block), node.when)

    return replace(program, body=rewrite_scalars(program.body, moved)) if spread else program
