"""On a CPU, some elements pass through a private vector, to move in ways that a compiler would not choose.

Each rule takes a vector loop of one store, under zero or more masks. It leaves a plain vector loop, with transfers
before and after it.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeGuard

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import is_map, replaced, rewrite, toposort
from fusewright.ir.nodes import Cast, Check, Map, Node
from fusewright.ir.scalars import Holds, Read, Round
from fusewright.ir.target import CPU_LINE_BYTES
from fusewright.kernel.ir import (
    Element,
    For,
    If,
    Move,
    Program,
    Statement,
    Store,
    is_on_chip,
    private_lanes,
    read_at,
    statements,
    transform,
    varying,
)
from fusewright.ops.pointwise import mapped
from fusewright.schedule.inline import map_indices

_REGISTER_LANES, _FEWEST_LANES = 16, 8
#: A vector loop with more roundings than this stays whole, since each new loop adds to the compile time.
_MOST_ROUNDINGS = 8
#: With more guarded strided loads than this, a loop does enough work to gain from taking them out of it.
_MOST_STRIDED = 2
_HALVES = (dt.float16, dt.bfloat16)
_FLOAT8 = (dt.float8_e4m3fn, dt.float8_e5m2)

#: Makes a new private vector, with an element for each lane of a loop.
Lanes = Callable[[For, dt.DType], Element]
Masks = tuple[ix.Index, ...]


class Window(NamedTuple):
    """The lanes from the greatest of the starts, and before the least of the ends."""

    starts: tuple[ix.Index, ...]
    ends: tuple[ix.Index, ...]


@dataclass(frozen=True)
class Transfer(Move):
    """A move by the helper that `how` names. With `live`, only those of its elements exist."""

    how: str
    live: Window | None = None


def _window(conditions: Sequence[ix.Index], loop: For) -> Window | None:
    """The lanes where the conditions hold, if those are neighbours."""
    starts: list[ix.Index] = [0]
    ends = [loop.extent]
    for condition in conditions:
        slope, first = ix.slope(condition, loop.name), ix.substitute(condition, {loop.name: 0})
        if slope == -1:
            starts.append(first + 1)
        elif slope in (0, 1):
            ends.append(-first * (1 if slope else loop.extent))
        else:
            return None
    return Window(tuple(starts), tuple(ends))


def _is_unmaskable(read: Node) -> TypeGuard[Element]:
    """Few CPUs can mask a load of narrow elements, so a compiler would take its lanes one by one."""
    return isinstance(read, Read) and bool(read.when) and read.source.space == "global" and read.dtype.itemsize < 4


def _is_guarded_stride(read: Node, loop: For) -> bool:
    """No CPU can mask a strided load, so a compiler would take the whole loop's lanes one by one."""
    if not isinstance(read, Read) or read.args or loop.name not in ix.names(*read.when):
        return False
    return ix.slope(read.at[0], loop.name) not in (None, -1, 0, 1)


def _is_run(read: Node, loop: For, windowed: bool = False) -> TypeGuard[Element]:
    """Whether the lanes take neighbouring elements: all of them, or if `windowed` some narrow ones."""
    if not isinstance(read, Read) or read.dtype.kind == "t" or varying(read.args, loop.name):
        return False
    buffer, (address,), when = read.source, read.at, read.when
    if when and not (windowed and _is_unmaskable(read) and _window(when, loop)):
        return False
    return ix.slope(address, loop.name) == 1 and buffer.alignment >= buffer.dtype.itemsize


def _transfer(how: str, dest: Element, source: Element, loop: For, live: Masks = ()) -> Transfer:
    window = _window(live, loop) if live else None
    first_lane = {loop.name: 0}
    return Transfer(read_at(dest, first_lane), read_at(source, first_lane), ix.content(loop.extent), how, window)


def _by_pieces(loop: For, masks: Masks, store: Store, lanes: Lanes) -> Sequence[Statement]:
    """Each piece of a padded or joined value gets a loop of its own, which runs only if some lane is in it.

    A piece that may end inside a vector is left to the compiler, if that can mask the loads.
    """
    nodes, per_lane = toposort([store.value]), varying([store.value], loop.name)
    users = Counter(arg for node in nodes for arg in node.args)
    strided = sum(_is_guarded_stride(node, loop) for node in per_lane)
    masks_loads = strided <= _MOST_STRIDED and not any(map(_is_unmaskable, per_lane))
    staged, steps = dict[Node, Element](), list[Statement]()

    def filled(dest: Element, value: Node, known: Sequence[ix.Index] = ()) -> For:
        value = replaced([value], staged)[value]
        step = Store(dest, rewrite([value], lambda x: map_indices(x, lambda at: at, known))[value])
        return replace(loop, body=(If(masks, (step,)) if masks else step,))

    for node in nodes:
        if not is_map(node, "where") or node not in per_lane or node.dtype.kind == "t":
            continue
        holds, piece, rest = node.args
        if not isinstance(holds, Holds) or holds.args or not _window(holds.conditions, loop):
            continue
        if holds in per_lane and masks_loads:
            continue
        if rest in staged and users[rest] == 1:
            result = staged[rest]
        else:
            steps.append(filled(result := lanes(loop, node.dtype), rest))
        likeliest = ({loop.name: loop.extent - 1 if ix.slope(x, loop.name) == -1 else 0} for x in holds.conditions)
        some, before = ix.conditions(map(ix.substitute, holds.conditions, likeliest)), list[Statement]()
        if holds in per_lane:
            if not isinstance(piece, Read):
                before, piece = [filled(own := lanes(loop, node.dtype), piece, some)], own
            before.append(_transfer("mark_live", marks := lanes(loop, dt.int16), marks, loop, holds.conditions))
            piece = mapped("where", Cast((marks,), (), dt.bool_), piece, result)
        steps.append(If(some, (*before, filled(result, piece, some))))
        staged[node] = result
    return [*steps, filled(store.dest, store.value)] if staged else [loop]


def _loaded(
    value: Node, reads: Iterable[Element], masks: Masks, loop: For, lanes: Lanes
) -> tuple[list[Transfer], Node]:
    """Every lane loads. A guarded one then holds any value, not zero, but its guard also discards what comes of it."""
    loaded = {read: lanes(loop, read.dtype) for read in reads}
    before = [_transfer("load_live", private, read, loop, read.when + masks) for read, private in loaded.items()]
    return before, replaced([value], dict[Node, Node](loaded.items()))[value]


def _unmask(loop: For, masks: Masks, store: Store, lanes: Lanes) -> Sequence[Statement]:
    """A ragged end computes all of its lanes, and stores the live ones. A compiler would take them one by one."""
    if len(masks) != 1 or ix.slope(masks[0], loop.name) != 1:
        return [loop]
    per_lane = varying([store.value, store.dest], loop.name)
    reads = [node for node in toposort([store.value]) if isinstance(node, Read) and node in per_lane]
    fits = (_is_run(x, loop, True) and (x.source.space == "global" or is_on_chip(x)) for x in (*reads, store.dest))
    if any(isinstance(node, Check) for node in per_lane) or not all(fits):
        return [loop]
    first = ix.substitute(masks[0], {loop.name: 0})
    if isinstance(first, int) and first < 0:
        live = min(-first, ix.content(loop.extent))
        if live == _FEWEST_LANES or live % _REGISTER_LANES == 0:
            return [replace(loop, extent=live, body=(store,))]
        loop = replace(loop, extent=min(ix.content(loop.extent), live + -live % _REGISTER_LANES))
    before, value = _loaded(store.value, (read for read in reads if not is_on_chip(read)), masks, loop, lanes)
    dest, after = store.dest, []
    if not is_on_chip(dest):
        dest = lanes(loop, dest.dtype)
        after = [_transfer("store_live", store.dest, dest, loop, masks)]
    elif dest in reads:
        before.append(_transfer("mark_live", marks := lanes(loop, dt.int32), marks, loop, masks))
        value = mapped("where", Cast((marks,), (), dt.bool_), value, dest)
    return [If(ix.conditions([first]), (*before, replace(loop, body=(Store(dest, value),)), *after))]


def _unguard(loop: For, masks: Masks, store: Store, lanes: Lanes) -> Sequence[Statement]:
    """Narrow elements that only some lanes read are loaded as a whole vector."""
    if masks:
        return [loop]
    reads = (node for node in toposort([store.value]) if _is_unmaskable(node) and _is_run(node, loop, True))
    before, value = _loaded(store.value, reads, (), loop, lanes)
    return [*before, replace(loop, body=(Store(store.dest, value),))]


def _stream(loop: For, masks: Masks, store: Store, lanes: Lanes, unread: Container[Buffer]) -> Sequence[Statement]:
    """Whole cache lines of a result may use non-temporal stores, so that the cache need not read them first."""
    if masks or store.dest.source not in unread or not _is_run(store.dest, loop):
        return [loop]
    if ix.content(loop.extent) * store.dest.dtype.itemsize % CPU_LINE_BYTES:
        return [loop]
    result = lanes(loop, store.dest.dtype)
    return [replace(loop, body=(Store(result, store.value),)), _transfer("stream", store.dest, result, loop)]


def _hoist(loop: For, masks: Masks, store: Store, lanes: Lanes) -> Sequence[Statement]:
    """A narrow float that all lanes share is converted ahead of the loop, or the compiler may not vectorise it."""
    per_lane = varying([store.value], loop.name)
    casts = (node for node in toposort([store.value]) if isinstance(node, Cast) and node not in per_lane)
    shared = [node for node in casts if dt.is_narrow(node.args[0].dtype)]
    if masks or not shared:
        return [loop]
    once = {node: lanes(replace(loop, extent=1), node.dtype) for node in shared}
    value = replaced([store.value], dict[Node, Node](once.items()))[store.value]
    return [*map(Store, once.values(), once), replace(loop, body=(Store(store.dest, value),))]


def _round(loop: For, masks: Masks, store: Store, lanes: Lanes) -> Sequence[Statement]:
    """Each rounding to float16 ends a loop, so that it can take two conversion instructions instead of ten others."""
    nodes, per_lane = toposort([store.value]), varying([store.value], loop.name)
    roundings = [node for node in nodes if isinstance(node, Round) and node.narrow is dt.float16 and node in per_lane]
    if masks or not 0 < len(roundings) <= _MOST_ROUNDINGS:
        return [loop]
    rounded, steps, computed = dict[Node, Node](), list[Statement](), Counter[Node]()

    def filled(dest: Element, value: Node) -> For:
        computed.update(node for node in toposort([value], rounded) if isinstance(node, Map))
        return replace(loop, body=(Store(dest, replaced([value], rounded)[value]),))

    for node in roundings:
        private = lanes(loop, node.dtype)
        steps += filled(private, node.args[0]), _transfer("round_lanes_float16", private, private, loop)
        rounded[node] = private
    steps.append(filled(store.dest, store.value))
    return steps if max(computed.values(), default=1) == 1 else [loop]


def _convert(loop: For, masks: Masks, store: Store, lanes: Lanes) -> Sequence[Statement]:
    """Compilers do not vectorise with the instructions that convert 16-bit floats, and shuffle mixed widths."""
    if masks:
        return [loop]
    wide, before = dict[Node, Node](), list[Statement]()
    for node in toposort([store.value]):
        if isinstance(node, Cast) and node.args[0].dtype in _HALVES and _is_run(half := node.args[0], loop):
            wide[node] = private = lanes(loop, node.dtype)
            before.append(_transfer(f"widen_{half.dtype}", private, half, loop))
    dest, value, after = store.dest, replaced([store.value], wide)[store.value], []
    lacks_bytes = value.dtype in _FLOAT8 and ix.content(loop.extent) < CPU_LINE_BYTES  # too few to fill a register
    if isinstance(value, Cast) and (value.dtype in _HALVES or lacks_bytes) and _is_run(dest, loop):
        dest, value = lanes(loop, dt.float32), value.args[0]
        after = [_transfer(f"narrow_{store.dest.dtype}", store.dest, dest, loop)]
    return [*before, replace(loop, body=(Store(dest, value),)), *after]


def stage_lanes(program: Program) -> Program:
    numbers, body = itertools.count(), program.body
    stores = [statement for statement in statements(body) if isinstance(statement, Store)]
    read = {node.source for node in toposort(store.value for store in stores) if isinstance(node, Read)}
    unread = {buffer for store in stores if (buffer := store.dest.source).space == "global"} - read

    def lanes(loop: For, dtype: dt.DType) -> Element:
        return private_lanes(f"lanes{next(numbers)}", loop, dtype)

    def applied(rule: Callable[..., Sequence[Statement]], loop: Statement) -> Sequence[Statement]:
        if isinstance(loop, For) and loop.binding == "vector" and ix.content(loop.extent) % _FEWEST_LANES == 0:
            match loop.body:
                case (Store(predicate=None, atomic="") as store,):
                    return rule(loop, (), store, lanes)
                case (If(masks, (Store(predicate=None, atomic="") as store,), ()),):
                    return rule(loop, masks, store, lanes)
        return [loop]

    stream = functools.partial(_stream, unread=unread)
    for rule in (_by_pieces, _unmask, _unguard, stream, _hoist, _round, _convert):
        body = transform(body, functools.partial(applied, rule))
    return replace(program, body=body)
