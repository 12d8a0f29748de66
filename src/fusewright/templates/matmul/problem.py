"""A fusion around a matmul, as scalars: each factor's element, and what is stored for each total."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.dtypes import DType, bool_
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import constant, rewrite, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import (
    Copy,
    Elementwise,
    Matmul,
    MatmulSpec,
    Node,
    PartialReduce,
    PartialSpec,
    Permute,
    Reduce,
    Reshape,
    Scatter,
    Slice,
)
from fusewright.ir.scalars import Accumulator, Read
from fusewright.schedule import Fusion
from fusewright.schedule.inline import Inliner, Use, inside, is_tangled, map_indices, source_index

#: A partial combines so many of the matmul's rows, or of its columns.
PIECES = {"row": 16, "column": 32}
#: Coordinates are 32-bit everywhere, and tiles reach a little past the ends.
LONGEST = 2**31 - 2**20


class Placement(NamedTuple):
    """The element of a value that one total of a matmul goes to, if each of `when` is below 0."""

    at: tuple[Index, ...]
    when: tuple[Index, ...] = ()


def _batch(extents: Sequence[Index]) -> list[Index]:
    return [ix.variable(f"batch{axis}", extent) for axis, extent in enumerate(extents)]


def origin(product: Node) -> Placement:
    *batch, rows, columns = product.shape[product.attr.split_k > 1 :]
    part = [ix.variable("part", product.attr.split_k)] * (product.attr.split_k > 1)
    return Placement((*part, *_batch(batch), ix.variable("row", rows), ix.variable("column", columns)))


def follow(node: Node, placements: Mapping[Node, Placement]) -> Placement | None:
    """From those of its arguments that have one. None if an element needs several totals, or one goes to several."""
    found = {placements[arg] for arg in node.args if arg in placements}
    if len(found) != 1:
        return None
    ((at, when),) = found
    if isinstance(node, Elementwise | Copy | Scatter):
        return Placement(at, when)
    if isinstance(node, Permute):
        return Placement(tuple(at[axis] for axis in node.attr), when)
    if isinstance(node, Reshape) and not is_tangled(node, at):
        return Placement(source_index(Reshape((node,), node.args[0].shape, node.dtype), at), when)
    if isinstance(node, Slice) and set(node.attr[1]) == {1}:
        at = tuple(i - start for i, start in zip(at, node.attr[0], strict=True))
        when = ix.conditions(when + inside(at, node.shape, node.args[0].shape))
        return Placement(tuple(i * (n != 1) for i, n in zip(at, node.shape, strict=True)), when)
    return None


def _batch_of(product: Node) -> tuple[Index, ...]:
    """Groups count as one."""
    return product.args[2].shape if product.attr.grouped else product.args[0].shape[:-2]


def lengths_of(product: Node) -> tuple[Index, Index, Index, Index]:
    """The whole batch, the rows, the columns and the terms."""
    a, b = product.args[:2]
    return ix.product(_batch_of(product)), a.shape[-2], b.shape[-1], a.shape[-1]


def can_pair(first: Node, second: Node) -> bool:
    """Whether two matmuls differ only in their right factors."""
    alike = [(x.shape, x.attr, x.args[0], x.args[1].dtype, x.args[2:]) for x in (first, second)]
    return alike[0] == alike[1] and first.dtype.bits == 32


class Output(NamedTuple):
    dest: Node  # a read of the element to write, under the conditions for writing it
    value: Node
    predicate: Node | None = None
    partial: PartialSpec | None = None

    @property
    def scalars(self) -> list[Node]:
        return [node for node in self[:3] if isinstance(node, Node)]


@dataclass(frozen=True)
class Problem:
    """Reads have flat addresses. The factors' variables are `place`, `term` and the batch's, and the outputs' are
    `row`, `column`, `part` and the batch's. An output reads product i's total from `total(i)`."""

    how: MatmulSpec
    batch: tuple[Index, ...]
    rows: Index
    columns: Index
    terms: Index
    left: Node
    rights: tuple[Node, ...]
    ends: Node | None  # that of the group `batch0`
    outputs: tuple[Output, ...]
    guards: Guards
    wide_index: bool

    @property
    def products(self) -> Index:
        """Of two numbers."""
        return ix.product((*self.batch, self.rows, self.columns, self.terms))


def total(number: int, dtype: DType) -> Node:
    return Accumulator((), (), dtype, number)


class Scalars:
    """Inlines what lies between some roots and the memory that they read."""

    def __init__(self, reads: Mapping[Node, Buffer], roots: Iterable[Node], guards: Guards) -> None:
        self.guards, nodes = guards, toposort(roots, reads)
        self.products: list[Node] = [node for node in nodes if isinstance(node, Matmul) and node not in reads]
        self.inliner = Inliner({**reads, **{node: node for node in self.products}}.get, len(nodes), "matmul's kernel")

    def flat(self, node: Node) -> Node:
        def rule(node: Node) -> Node:
            if isinstance(node, Read):
                source, at, when = node.attr
                if not isinstance(source, Buffer):
                    return total(self.products.index(source), source.dtype)
                node = Read(node.args, (), node.dtype, source, (source.address(at),), when)
            return map_indices(node, self.guards.resolve)

        return rewrite([node], rule)[node]

    def of(self, node: Node, at: Sequence[Index], when: tuple[Index, ...] = ()) -> Node:
        return self.flat(self.inliner.value(Use(node, tuple(at), when)))

    def factor(self, node: Node, side: int) -> Node:
        """The left factor's side is 0."""
        names = ("term", "place") if side else ("place", "term")
        return self.of(node, (*_batch(node.shape[:-2]), *map(ix.variable, names, node.shape[-2:])))

    def output(self, node: Node, buffer: Buffer, placement: Placement) -> Output:
        (at, when), predicate, partial = placement, None, None
        if isinstance(node, Scatter):
            value, predicate, *places = (self.inliner.value(Use(arg, at, when)) for arg in node.args[1:])
            at = tuple(map(self.inliner.as_index, places, node.shape))
            value, predicate = self.flat(value), None if predicate is constant(True, bool_) else self.flat(predicate)
        elif isinstance(node, PartialReduce):
            value, partial = self.of(node.args[0], at), node.attr
            piece = origin(self.products[0]).at[-2 if partial.along == "row" else -1] // PIECES[partial.along]
            at = tuple(i * (length != 1) for i, length in zip((piece, *at), node.shape, strict=True))
        else:
            value = self.of(node, at, when)
        return Output(self.flat(self.inliner.read(buffer, node.dtype, at, when)), value, predicate, partial)


def _placements(fusion: Fusion, products: Sequence[Node]) -> dict[Node, Placement]:
    found = {product: origin(product) for product in products}
    for node in fusion.nodes:
        if node in fusion.reads or found.keys().isdisjoint(node.args):
            continue
        if any(isinstance(arg, Scatter | PartialReduce) for arg in node.args if arg in found):
            raise ScheduleError("it needs all that a matmul's kernel stores.")
        placement = found[node.args[0]] if isinstance(node, PartialReduce) else follow(node, found)
        if placement is None or (
            isinstance(node, Scatter) and (node.attr != "set" or node.args[0] not in fusion.reads)
        ):
            raise ScheduleError(f"a matmul's epilogue works on one total at a time, and a {node.op} does not.")
        found[node] = placement
    others = (node for node in fusion.nodes if node not in found and node not in fusion.reads)
    if any(node in fusion.writes or isinstance(node, Reduce | Scatter | PartialReduce) for node in others):
        raise ScheduleError("a matmul's kernel stores only what it makes of its totals.")
    return found


def reads_in(roots: Sequence[Node]) -> list[Node]:
    return [node for node in toposort(roots) if isinstance(node, Read)]


def _require_safe_overwrites(factors: Sequence[Node], outputs: Sequence[Output]) -> None:
    """An old value may be read only by the thread that replaces it."""
    values = [node for output in outputs for node in (*output.dest.args, *output.scalars[1:])]
    for dest in (output.dest for output in outputs):
        buffer, at, _ = dest.attr
        olds = [read for read in reads_in(values) if read.attr.source == buffer]
        in_factors = any(read.attr.source == buffer for read in reads_in(factors))
        if in_factors or any(read.attr.at != at or dest.args for read in olds):
            raise ScheduleError("it would overwrite what other tiles of the matmul still read.")


def problem_of(fusion: Fusion, guards: Guards) -> Problem:
    """Raises ScheduleError, with the reason, unless one kernel can do it."""
    scalars = Scalars(fusion.reads, fusion.writes, guards)
    first, *others = products = scalars.products
    if len(others) > 1 or not all(can_pair(first, other) for other in others):
        raise ScheduleError("a kernel has one matmul, or two of one shape that share a factor.")
    placements = _placements(fusion, products)
    if others and not any(set(products) <= set(toposort([node], fusion.reads)) for node in fusion.writes):
        raise ScheduleError("two matmuls that share no epilogue gain nothing from one kernel.")
    outputs = tuple(scalars.output(node, buffer, placements[node]) for node, buffer in fusion.writes.items())
    a, _, *groups = first.args
    left, rights = scalars.factor(a, 0), tuple(scalars.factor(product.args[1], 1) for product in products)
    ends = scalars.of(groups[0], _batch(groups[0].shape)) if groups else None
    _require_safe_overwrites([left, *rights, *filter(None, [ends])], outputs)
    _, rows, columns, terms = lengths = tuple(map(guards.resolve, lengths_of(first)))
    if not all(guards.allows(length, LONGEST) for length in lengths):
        raise ScheduleError(f"a matmul's lengths must be at most {LONGEST}. Multiply it in pieces.")
    wide = not all(guards.allows(size, LONGEST) for size in fusion.reaches(guards))
    return Problem(first.attr, _batch_of(first), rows, columns, terms, left, rights, ends, outputs, guards, wide)
