"""A weight's scalar at fixed offsets in a tile, where its shifts become constants and its integers bit fields."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from fusewright.ir import index as ix
from fusewright.ir.graph import constant, constant_value, is_map, rewritten
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Bitcast, Cast, Constant, Map, Node
from fusewright.ir.scalars import Bind, Holds, IndexValue, Read
from fusewright.kernel.ir import Element, reads_in
from fusewright.kernel.logic import FALSE, TRUE, where
from fusewright.schedule.inline import map_indices


def _folded(node: Node) -> Node:
    """The scalar as a constant or as one of its operands, if integer constants decide that."""
    match node:
        case IndexValue(index=int() as index):
            return constant(np.int64(index).astype(node.dtype.numpy), node.dtype)
        case Holds():
            return FALSE if any(map(ix.nonnegative, node.conditions)) else node if node.conditions else TRUE
        case Read() if any(map(ix.nonnegative, node.when)):
            return constant(0, node.dtype)
        case Map() if is_map(node, "where") and node.args[0] in (TRUE, FALSE):
            return where(*node.args)
        case Map() | Cast() if node.dtype.kind in "biu":
            known = [constant_value(x) for x in node.args if isinstance(x, Constant) and x.dtype.kind in "biu"]
            if len(known) == len(node.args):
                with np.errstate(all="ignore"):
                    value = node.primitive.reference(*known) if isinstance(node, Map) else known[0]
                return constant(np.asarray(value).astype(node.dtype.numpy), node.dtype)
    return node


def elements_at(weights: Iterable[tuple[Node, Mapping[str, Index]]]) -> list[Node]:
    """Each scalar with these values for its variables, and with the integer constants that follow from them folded.

    One statement may compute all of them, since looked-up indices that differ get different names.
    """
    names: dict[Node, str] = {}

    def rule(values: dict[str, Index], node: Node) -> Node:
        if not isinstance(node, Bind):
            return _folded(map_indices(node, lambda x: ix.substitute(x, values)))
        name = names.setdefault(node.args[0], f"lookup{len(names)}")
        values[node.name] = ix.open_variable(name)
        return Bind(node.args, (), node.dtype, name)

    return [rewritten([weight], functools.partial(rule, dict(values)))[0] for weight, values in weights]


def largest_read(weight: Node, guards: Guards) -> Element | None:
    """The read of the array that holds most of the weight's bytes, such as its packed words."""
    direct = [read for read in reads_in([weight]) if not read.args]
    return max(direct, key=lambda read: guards.value(read.source.size) * read.dtype.itemsize, default=None)


def distance(read: Element, name: str, steps: int) -> Index:
    """How many elements a read moves when one of its variables goes from 0 to `steps`, and the others stay at 0."""
    origin = dict.fromkeys(ix.variables(read.at[0]), 0)
    return ix.substitute(read.at[0], origin | {name: steps}) - ix.substitute(read.at[0], origin)


class BitField(NamedTuple):
    """An integer that is `bits` bits of another, starting at bit `shift`."""

    word: Node
    shift: int
    bits: int
    is_signed: bool

    @property
    def limits(self) -> tuple[int, int]:
        least = -(1 << self.bits - 1) if self.is_signed else 0
        return least, least + (1 << self.bits) - 1

    def lowest(self, bits: int, is_signed: bool) -> BitField | None:
        """The field's lowest bits, as a mask or a cast keeps them. None if that is no field of the same word."""
        if bits <= self.bits:
            return self._replace(bits=bits, is_signed=is_signed) if bits else None
        return None if self.is_signed and not is_signed else self

    def shifted_right(self, count: int) -> BitField | None:
        return self._replace(shift=self.shift + count, bits=self.bits - count) if 0 <= count < self.bits else None


def _with_constant(node: Node, name: str) -> tuple[Node, int] | None:
    """The operands of the primitive with this name, if the second is a constant. Those of an "and" may be swapped."""
    if not is_map(node, name):
        return None
    x, other = reversed(node.args) if name == "bitwise_and" and isinstance(node.args[0], Constant) else node.args
    return (x, int(constant_value(other))) if isinstance(other, Constant) else None


def _masked(field: BitField | None, mask: int) -> BitField | None:
    return field.lowest(mask.bit_length(), False) if field and mask > 0 and not mask & (mask + 1) else None


def _shifted_right(x: Node, count: int) -> BitField | None:
    if count >= 0 and (masked := _with_constant(x, "bitwise_and")) and masked[1] > 0:  # as in (x & 0xF0) >> 4
        return _masked(bit_field(masked[0]).shifted_right(count), masked[1] >> count)
    if (raised := _with_constant(x, "bitwise_left_shift")) and 0 <= raised[1] <= min(count, x.dtype.bits - 1):
        kept = bit_field(raised[0]).lowest(x.dtype.bits - raised[1], x.dtype.kind == "i")  # as in (x << 4) >> 4
        return kept and kept.shifted_right(count - raised[1])
    return bit_field(x).shifted_right(count)


@functools.lru_cache(maxsize=1024)
def bit_field(node: Node) -> BitField:
    """An integer scalar as a field of the word under its shifts, masks and casts. Any other is a field of itself."""
    found = None
    if isinstance(node, Cast | Bitcast) and node.args[0].dtype.kind in "iuc":
        found = bit_field(node.args[0]).lowest(node.dtype.bits, node.dtype.kind == "i")
    elif masked := _with_constant(node, "bitwise_and"):
        found = _masked(bit_field(masked[0]), masked[1])
    elif shifted := _with_constant(node, "bitwise_right_shift"):
        found = _shifted_right(*shifted)
    return found or BitField(node, 0, node.dtype.bits, node.dtype.kind == "i")
