"""The weights that a GPU thread takes in one step, and the vector loads that bring their words into registers.

An MMA sums over K in any order, and its rows are independent. So a thread may take whichever weights lie side by side
in memory, as long as it takes x in the same order. No weight needs to be repacked.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.graph import with_replacements
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, reads_in
from fusewright.kernel.passes.vectorize import WORD_BYTES
from fusewright.templates.gemv.weights import distance, largest_read

#: A vector holds at most 2 to this power of weights.
_VECTOR_BITS = 6


class Vector(NamedTuple):
    """The weights that lie in one vector of memory: `depth` values of k in runs of `run`, for adjacent `columns`."""

    columns: int
    depth: int
    run: int


def vector_of(weight: Node, guards: Guards) -> Vector:
    """Finds which bits of `column` and of `k` move a weight's largest read by less than a vector."""
    read = largest_read(weight, guards)

    def stays_inside(name: str, bit: int) -> bool:
        if read is None:
            return False
        moved = distance(read, name, 1 << bit)
        return isinstance(moved, int) and abs(moved) * read.dtype.itemsize < VECTOR_BYTES

    columns, ks = ([stays_inside(name, bit) for bit in range(_VECTOR_BITS + 1)] for name in ("column", "k"))
    return Vector(1 << [*columns, False].index(False), 1 << sum(ks), 1 << [*ks, False].index(False))


class Load(NamedTuple):
    """`width` adjacent elements, from `first` on."""

    first: Element
    width: int

    @property
    def bytes(self) -> int:
        return self.width * self.first.dtype.itemsize

    def element(self, number: Index) -> Element:
        x = self.first
        return Read(x.args, (), x.dtype, x.source, (x.at[0] + number,), x.when)

    @property
    def reads(self) -> list[Element]:
        return [self.element(i) for i in range(self.width)]

    def registers(self, kb: Builder, copies: int) -> Buffer:
        is_packed = self.bytes >= WORD_BYTES and not self.first.when
        return (kb.fragment if is_packed else kb.registers)("loaded", self.first.dtype, copies * self.width)

    def held(self, registers: Buffer, copy: Index) -> dict[Node, Node]:
        """The register that stands for each of the reads."""
        return {read: registers[copy * self.width + i] for i, read in enumerate(self.reads)}

    def issue(self, kb: Builder, registers: Buffer, copy: Index, is_streamed: bool) -> None:
        if is_streamed and self.bytes >= WORD_BYTES and not self.first.when:
            kb.call(intrinsics.LOAD_STREAMING, self.bytes, registers, copy * (self.bytes // WORD_BYTES), self.first)
            return
        for lane in kb.vector(self.width):
            kb.store(registers[copy * self.width + lane], self.element(lane))


def registers_of(loads: Sequence[Load]) -> int:
    return sum(max(1, load.bytes // WORD_BYTES) for load in loads)


def _vectors(source: Buffer, base: Index, offsets: set[int], lookups: tuple[Node, ...]) -> Iterator[Load]:
    """Covers the offsets with aligned vectors, which hold no other element, and so cannot leave the array."""
    size = source.dtype.itemsize
    widest = math.gcd(ix.content(base), max(1, min(source.alignment, VECTOR_BYTES) // size))
    while offsets:
        first = min(offsets)
        count = math.gcd(widest, first)
        while not offsets.issuperset(range(first, first + count)):
            count //= 2
        count = count if count * size >= WORD_BYTES else 1
        offsets = offsets.difference(range(first, first + count))
        yield Load(Read(lookups, (), source.dtype, source, (base + first,), ()), count)


def _can_join_vector(read: Element) -> bool:
    return not read.when and read.dtype.kind != "b"


def _vector_loads(reads: Iterable[Element]) -> list[Load]:
    """Merges the reads whose addresses differ only by a constant. Masked and boolean reads are left out."""
    offsets: dict[tuple[Buffer, Index, tuple[Node, ...]], set[int]] = collections.defaultdict(set)
    for read in filter(_can_join_vector, reads):
        offset = dict(ix.terms(read.at[0])).get((), 0)
        offsets[read.source, read.at[0] - offset, read.args].add(offset)
    return [x for (source, base, lookups), found in offsets.items() for x in _vectors(source, base, found, lookups)]


def loads_of(scalars: Sequence[Node]) -> list[Load]:
    """The loads for every read whose address depends on no loaded value."""
    reads = [read for read in reads_in(scalars) if not read.args]
    return [*_vector_loads(reads), *(Load(read, 1) for read in reads if not _can_join_vector(read))]


def with_gathered_vectors(kb: Builder, scalars: Sequence[Node]) -> list[Node]:
    """Loads as vectors the adjacent elements that one looked-up index selects, such as a row of GPTQ's scales."""
    held: dict[Node, Node] = {}
    for load in _vector_loads(read for read in reads_in(scalars) if read.args):
        if load.width > 1:
            registers = load.registers(kb, 1)
            load.issue(kb, registers, 0, is_streamed=False)
            held |= load.held(registers, 0)
    return with_replacements(scalars, held)
