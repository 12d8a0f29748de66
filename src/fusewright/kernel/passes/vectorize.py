"""On a GPU, a vector loop's consecutive, aligned elements move in accesses of up to 16 bytes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import replace

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import replaced
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Node
from fusewright.ir.scalars import Read
from fusewright.kernel import ir
from fusewright.kernel.ir import Element, For, Move, Program, Statement, Store
from fusewright.kernel.layout import Fragment, SharedTile

WORD_BYTES = 4  # registers are packed by the word, so nothing narrower is worth a Move
_COPIED_BYTES = 20 * 1024


def access_width(read: Element, lane: str, lanes: Index) -> int:
    """How many of the `lanes` steps of the variable `lane` one access can serve."""
    address, *remote = read.at
    if remote or ix.slope(address, lane) != 1 or lane in ix.names(*read.when) or ir.varying(read.args, lane):
        return 1
    aligned = max(1, min(read.source.alignment, VECTOR_BYTES) // read.dtype.itemsize)
    width = math.gcd(ix.content(lanes), ix.content(ix.substitute(address, {lane: 0})), aligned)
    return width if width * read.dtype.itemsize >= WORD_BYTES else 1


def rounded_operand(value: Node) -> Node | None:
    """What a value rounds to a narrow float. One instruction does that for two lanes."""
    return value.args[0] if isinstance(value, Cast) and dt.is_narrow(value.dtype) else None


def is_copied_into(buffer: Buffer) -> bool:
    """Whether it is filled by async copies. A few loads are faster through registers, but many would wait there."""
    is_large = buffer.space in ("shared", "cluster") and buffer.static_bytes >= _COPIED_BYTES
    return is_large and not isinstance(buffer, SharedTile)


def _copied(store: Store, written: Container[str]) -> Element | None:
    """The element that can go from global to shared memory directly, and so land after later stores have begun."""
    read = store.value
    if not isinstance(read, Read) or read.when or store.predicate or read.dtype.kind in "bt":
        return None
    is_unchanged = read.source.space == "global" and read.source.name not in written
    return read if is_unchanged and is_copied_into(store.dest.source) and len(store.dest.at) == 1 else None


def _widen(loop: For, store: Store, numbers: itertools.count[int], written: Container[str]) -> list[Statement]:
    def width(read: Element) -> int:
        is_plain_register = read.source.space == "local" and not isinstance(read.source, Fragment)
        return 1 if is_plain_register else access_width(read, loop.name, loop.extent)

    def moves(dest: Element, source: Element, count: int) -> list[Statement]:
        lanes = ({loop.name: first} for first in range(0, ix.content(loop.extent), count))
        return [Move(ir.read_at(dest, lane), ir.read_at(source, lane), count) for lane in lanes]

    def private(role: str, dtype: DType) -> Element:
        return ir.private_lanes(f"{role}_lanes{next(numbers)}", loop, dtype)

    dest, value = store.dest, store.value
    to_registers = dest.source.space == "local"
    if isinstance(value, Read) and width(value) > 1 and not store.predicate:
        if value.source.space != "local" and to_registers and ix.slope(dest.at[0], loop.name) == 1:
            return moves(dest, value, width(value))
        is_direct = (value.source.space == "local" and not to_registers) or _copied(store, written)
        if is_direct and width(dest) > 1:
            return moves(dest, value, min(width(value), width(dest)))
    reads = (read for read in ir.reads_in([value, *dest.args]) if read.source.space != "local" and width(read) > 1)
    loaded = {read: private("loaded", read.dtype) for read in reads}
    before = [move for read, lanes in loaded.items() for move in moves(lanes, read, width(read))]
    new = replaced([value, *dest.args], dict[Node, Node](loaded.items()))
    lanes, value, after = dest.with_args([new[arg] for arg in dest.args]), new[value], []
    if width(dest) > 1 and (rounded_operand(value) or not to_registers):
        value = rounded_operand(value) or value
        lanes = private("stored", value.dtype)
        after = moves(dest, lanes, width(dest))
    if store.predicate:  # only the moves depend on it, so that every lane's checks still run
        after = [ir.If((), (ir.Branch(store.predicate, tuple(after)),))]
    return [*before, replace(loop, body=(Store(lanes, value),)), *after]


def _stores_whole_vectors(loop: For, store: Store) -> bool:
    """Whether a predicated store writes all of a vector or none of it, as a scatter of rows does."""
    is_wide = store.dest.source.space == "global" and access_width(store.dest, loop.name, loop.extent) > 1
    return is_wide and store.predicate is not None and not ir.varying([store.predicate], loop.name)


def widen_accesses(program: Program) -> Program:
    numbers = itertools.count()
    written = {s.dest.source.name for s in ir.statements(program.body) if isinstance(s, Store)}

    def widened(statement: Statement) -> Sequence[Statement]:
        match statement:
            case For(binding="vector", body=(Store(predicate=None, atomic="") as store,)):
                block = tuple(_widen(statement, store, numbers, written))
                return _with_own_registers(block, store) if program.is_template else block
            case For(binding="vector", body=(Store(atomic="") as store,)) if not program.is_template:
                if _stores_whole_vectors(statement, store):
                    return _widen(statement, store, numbers, written)
        return [statement]

    def copied(store: Statement) -> Sequence[Statement]:
        if isinstance(store, Store) and (read := _copied(store, written)) and read.dtype.itemsize >= WORD_BYTES:
            return [Move(store.dest, read, 1)]
        return [store]

    return replace(program, body=ir.transform(ir.transform(program.body, widened), copied))


def _with_own_registers(block: ir.Block, original: Store) -> ir.Block:
    """Declares the new registers in place, so that none seems to live across the steps of a template's loop."""
    old = {read.source for read in ir.reads_in(ir.scalars(original))}
    new = dict.fromkeys(
        node.source for node in ir.scalars_in(block) if isinstance(node, Read) and node.source not in old
    )
    return (*map(ir.Declare, new), *block)
