"""A vector loop whose even and odd lanes differ becomes a loop for each kind, and one that interleaves their results.

Interleaved RoPE, dropout and the unpacking of 4-bit weights are such loops. A compiler would take their lanes one by
one.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import is_map, rewrite, toposort, with_replacements
from fusewright.ir.nodes import Cast, Node
from fusewright.ir.scalars import Holds
from fusewright.kernel.ir import Element, For, If, Program, Statement, Store, reads_in, transform
from fusewright.schedule.inline import map_indices, own_indices

_PERIODS = (2, 4, 8)
_FEWEST_LANES = 8


def _divisors(value: Node, name: str) -> set[ix.Index]:
    """What the indices of the value divide the variable by, at any depth."""
    waiting, found = [x for node in toposort([value]) for x in own_indices(node)], set[ix.Index]()
    while waiting:
        for dividend, divisor in (atom.args for atom in ix.atoms(waiting.pop()) if atom.args and name in atom.names):
            found.add(divisor)
            waiting.append(dividend)
    return found


def _at(value: Node, name: str, index: ix.Index) -> Node:
    """The value at an index, without the selections that this decides."""

    def rule(node: Node) -> Node:
        if is_map(node, "where") and isinstance(holds := node.args[0], Holds):
            if not holds.conditions:
                return node.args[1]
            if any(map(ix.nonnegative, holds.conditions)):
                return node.args[2]
        return map_indices(node, lambda x: ix.substitute(x, {name: index}))

    return rewrite([value], rule)[value]


def _draws(phases: Sequence[Node], lane: ix.Index, room: Buffer, lanes: int) -> dict[Node, Element]:
    """Places for the random words. In one loop, those of one counter share the generator's rounds."""
    words = [node for node in toposort(phases) if is_map(node, "philox")]
    if any(read.source.space == "global" for read in reads_in(words)):  # that loop has no mask
        return {}
    buffer = replace(room, shape=(len(words) * lanes,))
    return {word: buffer[number * lanes + lane] for number, word in enumerate(words)}


def _split(loop: For, masks: tuple[ix.Index, ...], store: Store, name: str) -> Sequence[Statement]:
    periods = [x for x in _PERIODS if x in _divisors(store.value, loop.name)]
    count = ix.content(loop.extent)
    if not periods or count % (periods[-1] * _FEWEST_LANES) or store.value.dtype.kind == "t":
        return [loop]
    if store.dest.source.space != "global" and store.dest in reads_in([store.value]):
        return [loop]  # a later pass keeps an accumulator's masked lanes only if the storing loop also reads it
    period = periods[-1]
    narrows = isinstance(store.value, Cast) and dt.is_narrow(store.value.dtype)  # that is best done on whole vectors
    value, lane = store.value.args[0] if narrows else store.value, ix.variable(loop.name, count // period)
    phases = [_at(value, loop.name, lane * period + phase) for phase in range(period)]
    if any(_divisors(phase, loop.name) for phase in phases):
        return [loop]
    apart = Buffer(f"{name}_phases", value.dtype, (count,), (1,), space="local")
    together = replace(apart, name=name)

    def each(extent: ix.Index, masks: Sequence[ix.Index], *body: Statement) -> For:
        return replace(loop, extent=extent, body=(If(tuple(masks), body),) if masks else body)

    draws = _draws(phases, lane, replace(apart, name=f"{name}_random", dtype=dt.uint32), count // period)
    loops = [each(count // period, (), *map(Store, draws.values(), draws))] if draws else []
    phases, stores = with_replacements(phases, dict[Node, Node](draws.items())), list[Store]()
    for phase, scalar in enumerate(phases):
        own = ix.conditions(ix.substitute(mask, {loop.name: lane * period + phase}) for mask in masks)
        element = apart[phase * (count // period) + lane]
        loops.append(each(count // period, own, Store(element, scalar)))
        stores.append(Store(together[lane * period + phase], element))
    result: Node = together[ix.variable(loop.name, count)]
    result = store.value.with_args([result]) if narrows else result
    return [*loops, each(count // period, (), *stores), each(count, masks, Store(store.dest, result))]


def split_interleaved(program: Program) -> Program:
    numbers = itertools.count()

    def rule(loop: Statement) -> Sequence[Statement]:
        match loop:
            case For(_, int(), "vector", (Store(predicate=None, atomic="") as store,)):
                return _split(loop, (), store, f"interleaved{next(numbers)}")
            case For(_, int(), "vector", (If(masks, (Store(predicate=None, atomic="") as store,), ()),)):
                return _split(loop, masks, store, f"interleaved{next(numbers)}")
        return [loop]

    return replace(program, body=transform(program.body, rule))
