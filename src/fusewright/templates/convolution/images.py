"""The scalars of an image's elements, in vectors, at the places that a kernel visits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant, rewritten, with_replacements
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Bitcast, Cast, Node
from fusewright.ir.scalars import Read
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, read_at, reads_in, scalars_at
from fusewright.kernel.layout import Fragment
from fusewright.kernel.logic import holds, where
from fusewright.kernel.passes.vectorize import WORD_BYTES, access_width
from fusewright.templates.convolution.statistics import Statistic
from fusewright.templates.epilogue import store_vector
from fusewright.templates.scalars import (
    Output,
    in_vectors,
    is_uniform,
    scalars_of,
    values_of,
    with_host_addresses,
    with_scalars,
)


class Place(NamedTuple):
    """Values for the variables of an image's scalars, and the conditions under which they lie inside the image."""

    at: Mapping[str, Index]
    when: tuple[Index, ...] = ()
    fixed: frozenset[str] = frozenset()  # the variables that the loop around the place does not change

    @property
    def is_inside(self) -> Node:
        return holds(*self.when)


def within(*pairs: tuple[Index, Index]) -> tuple[Index, ...]:
    """The conditions for each position to lie in an axis of its length."""
    return ix.conditions(edge for position, length in pairs for edge in (-1 - position, position - length))


def placed(roots: Sequence[Node], place: Place) -> list[Node]:
    """The scalars at a place. Outside the image, they load nothing."""

    def masked(node: Node) -> Node:
        if isinstance(node, Read) and node.source.space == "global":
            return Read(node.args, (), node.dtype, node.source, node.at, ix.conditions((*node.when, *place.when)))
        return node

    return rewritten(scalars_at(roots, place.at), masked)


def opaque(kb: Builder, address: Index) -> Index:
    """Keeps the compiler from mixing an address's terms with others, and from computing them again inside a loop."""
    step = math.gcd(ix.content(address), VECTOR_BYTES)
    return kb.let("address", kb.apply(intrinsics.OPAQUE, address // step)) * step if ix.varies(address) else address


class Held(NamedTuple):
    """Registers for some vectors of one read. 16-bit elements that are loaded one by one have a word each."""

    registers: Buffer
    lanes: int  # 1 if they are all alike
    width: int  # the lanes that one load fills
    dtype: DType

    def vector(self, number: Index) -> Node:
        held = self.registers[number * self.lanes + ix.variable("lane", self.lanes)]
        return held if held.dtype is self.dtype else Bitcast((Cast((held,), (), dt.uint16),), (), self.dtype)


class Image:
    """An operand or an epilogue, cut into vectors along a variable. Its loads may be issued well before their use."""

    def __init__(
        self, kb: Builder, given: Node | Sequence[Output], along: str, length: Index, width: int, guards: Guards
    ) -> None:
        self.kb, self.width = kb, width
        outputs = () if isinstance(given, Node) else given
        self.statistics = [Statistic(kb, output, width) for output in outputs if output.partial]
        self.outputs = [*(x for x in outputs if not x.partial), *(statistic.term for statistic in self.statistics)]
        roots = [given] if isinstance(given, Node) else scalars_of(self.outputs)
        self.roots = with_host_addresses(kb, in_vectors(roots, along, length, width, guards))
        self.invariants: dict[Node, Held] = {}
        self.buffers: dict[Element, Held] = {}

    @property
    def reads(self) -> list[Element]:
        """The reads whose addresses depend on no loaded value, and that are not loaded once and for all."""
        roots = values_of(with_scalars(self.outputs, self.roots)) if self.outputs else self.roots
        return [read for read in reads_in(roots) if not read.args and read not in self.invariants]

    @property
    def is_plain(self) -> bool:
        """Whether it is one read, so that a masked load gives the padding's zeros."""
        return not self.outputs and self.reads == self.roots

    @property
    def is_channels_first(self) -> bool:
        """Whether columns are adjacent in the memory that an operand is read from, or that an epilogue stores to."""
        accesses = self.roots[::3] if self.outputs else self.reads
        return any(isinstance(read, Read) and ix.slope(read.at[0], "column") == 1 for read in accesses)

    def _placed(self, roots: Sequence[Node], place: Place) -> list[Node]:
        """As `placed`, with one register for the addresses that differ only by constants."""

        def is_fixed(term: ix.Term) -> bool:
            variables = ix.variables(ix.polynomial([term]))
            return bool(variables) and variables <= place.fixed

        def rule(node: Node) -> Node:
            if not isinstance(node, Read) or node.args or node.source.space != "global" or self.kb.wide_index:
                return node
            fixed = ix.polynomial(filter(is_fixed, ix.terms(node.at[0])))
            immediate = dict(ix.terms(node.at[0])).get((), 0)
            lanes = ix.polynomial(term for term in ix.terms(node.at[0]) if "lane" in ix.names(ix.polynomial([term])))
            moving = node.at[0] - fixed - immediate - lanes
            address = opaque(self.kb, opaque(self.kb, fixed) + moving) + immediate + lanes
            return Read(node.args, (), node.dtype, node.source, (address,), node.when)

        return rewritten(placed(roots, place), rule)

    def _registers(self, read: Element, count: int) -> Held:
        lanes = 1 if is_uniform(read) else self.width
        width = access_width(read, "lane", lanes) if lanes > 1 else 1
        dtype = dt.uint32 if width * read.dtype.itemsize == 2 else read.dtype
        allocate = self.kb.fragment if width * dtype.itemsize >= WORD_BYTES else self.kb.registers
        return Held(allocate("loaded", dtype, count * lanes), lanes, width, read.dtype)

    def _load(self, held: Held, number: Index, read: Element) -> None:
        kb, registers = self.kb, held.registers
        if not isinstance(registers, Fragment) or read.dtype.kind in "bt":
            for lane in kb.unroll("i", held.lanes):
                kb.store(registers[number * held.lanes + lane], read_at(read, {"lane": lane}))
            return
        for lane in range(0, held.lanes, held.width):
            one, word = read_at(read, {"lane": lane}), (number * held.lanes + lane) * registers.dtype.itemsize // 4
            size, address = held.width * read.dtype.itemsize, one.source[one.at[0]]
            kb.call(intrinsics.LOAD_OR_ZERO, size, registers, word, address, holds(*one.when))

    def load_invariants(self, values: Mapping[str, Index]) -> None:
        """Loads here what depends on these variables alone, such as a bias or a norm's scale."""
        for read in self.reads:
            if set().union(*map(ix.variables, (*read.at, *read.when))) <= {*values, "lane"}:
                self.invariants[read] = self._registers(read, 1)
                self._load(self.invariants[read], 0, placed_read(read, Place(values)))

    def allocate(self, count: int) -> None:
        """Declares registers for this many vectors of each read."""
        self.buffers = {read: self._registers(read, count) for read in self.reads}

    def issue(self, number: Index, place: Place) -> None:
        for read, held in zip(self._placed(list(self.buffers), place), self.buffers.values(), strict=True):
            self._load(held, number, cast(Element, read))

    def prefetch(self, place: Place) -> None:
        for read in self._placed(list(self.buffers), place._replace(at={**place.at, "lane": 0}, when=())):
            self.kb.call(intrinsics.PREFETCH_ANYWHERE, read)

    def _held(self, number: Index) -> dict[Node, Node]:
        known: dict[Node, Node] = {read: held.vector(0) for read, held in self.invariants.items()}
        return known | {read: held.vector(number) for read, held in self.buffers.items()}

    def value(self, number: Index, place: Place) -> Node:
        """An operand's element, from the loads that were issued for this place. It is zero outside the image."""
        (value,) = placed(with_replacements(self.roots, self._held(number)), place)
        return value if self.is_plain else where(place.is_inside, value, constant(0, value.dtype))

    def store(self, number: Index, place: Place, known: Mapping[Node, Node]) -> None:
        """Runs an epilogue, with the loads that were issued for this place. `known` has the accumulator."""
        held = self._held(number)
        scalars = self._placed([*held, *self.roots], place)
        loaded = dict(zip(scalars, held.values(), strict=False))
        outputs = with_scalars(self.outputs, scalars[len(held) :])
        store_vector(self.kb, outputs, self.width, {**loaded, **known}, place.is_inside)
        with self.kb.when(place.is_inside):
            for statistic in self.statistics:
                statistic.add()


def placed_read(read: Element, place: Place) -> Element:
    (found,) = placed([read], place)
    assert isinstance(found, Read)
    return found
