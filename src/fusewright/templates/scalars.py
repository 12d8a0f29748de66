"""A template's fusion as scalars: an element of each operand, and what its epilogue stores for each result element."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

from fusewright.ir import index as ix
from fusewright.ir import nodes
from fusewright.ir.buffer import Buffer
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import rewritten, toposort, with_replacements
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node, PartialReduce, PartialSpec, Scatter
from fusewright.ir.scalars import Accumulator, Bind, IndexValue, Read
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, reads_in, varying
from fusewright.kernel.logic import TRUE
from fusewright.kernel.passes.roundings import fused_rounding
from fusewright.schedule import Fusion
from fusewright.schedule.inline import Inliner, Use, inside, is_tangled, map_indices, source_index

#: A `PartialReduce` combines this many of a matmul's rows, or of its columns.
PARTIAL_LENGTHS = {"row": 64, "column": 32}
#: Coordinates are 32-bit everywhere, and tiles reach a little past the ends.
LONGEST = 2**31 - 2**20


class Placement(NamedTuple):
    """The element of a value that one element of an accumulator goes to, if each of `when` is below 0."""

    at: tuple[Index, ...]
    when: tuple[Index, ...] = ()


def follow(node: Node, placements: Mapping[Node, Placement]) -> Placement | None:
    """A node's placement, from its arguments'. None unless its elements and the accumulator's match one to one."""
    found = {placements[arg] for arg in node.args if arg in placements}
    if len(found) != 1:
        return None
    ((at, when),) = found
    match node:
        case nodes.Elementwise() | nodes.Copy() | Scatter():
            return Placement(at, when)
        case nodes.Permute():
            return Placement(tuple(at[axis] for axis in node.axes), when)
        case nodes.Reshape() if not is_tangled(node, at):
            return Placement(source_index(nodes.Reshape((node,), node.args[0].shape, node.dtype), at), when)
        case nodes.Slice() if set(node.steps) == {1}:
            at = tuple(i - start for i, start in zip(at, node.starts, strict=True))
            when = ix.conditions(when + inside(at, node.shape, node.args[0].shape))
            return Placement(tuple(0 if n == 1 else i for i, n in zip(at, node.shape, strict=True)), when)
    return None


Follow: TypeAlias = Callable[[Node, Mapping[Node, Placement]], Placement | None]


def epilogue_placements(
    fusion: Fusion, origins: Mapping[Node, Placement], op: str, follow: Follow = follow
) -> dict[Node, Placement]:
    """Follows the template's results through the fusion. Raises ScheduleError unless the rest is their epilogue."""
    found = dict(origins)
    for node in fusion.computed:
        if found.keys().isdisjoint(node.args):
            continue
        if any(isinstance(arg, Scatter | PartialReduce) for arg in node.args if arg in found):
            raise ScheduleError(f"it needs all that the {op}'s kernel stores.")
        placement = found[node.args[0]] if isinstance(node, PartialReduce) else follow(node, found)
        combines = isinstance(node, Scatter) and (node.mode != "set" or node.args[0] not in fusion.reads)
        if placement is None or combines:
            raise ScheduleError(f"the {op}'s epilogue works on one element at a time, and a {node.op} does not.")
        found[node] = placement
    others = (node for node in fusion.computed if node not in found)
    if any(node in fusion.writes or isinstance(node, nodes.Anchor) for node in others):
        raise ScheduleError(f"the {op}'s kernel stores only values that are computed from its result.")
    return found


class Output(NamedTuple):
    """One store of an epilogue. `dest.when` has the conditions for it. With `partial`, values are reduced first."""

    dest: Element
    value: Node
    predicate: Node = TRUE
    partial: PartialSpec | None = None

    @property
    def values(self) -> list[Node]:
        """The scalars that must be computed."""
        return [*self.dest.args, self.value, self.predicate]


def scalars_of(outputs: Iterable[Output]) -> list[Node]:
    return [node for output in outputs for node in (output.dest, output.value, output.predicate)]


def with_scalars(outputs: Sequence[Output], scalars: Sequence[Node]) -> list[Output]:
    """The outputs, with these in place of `scalars_of(outputs)`."""
    parts = zip(outputs, scalars[::3], scalars[1::3], scalars[2::3], strict=True)
    return [Output(cast(Element, dest), value, predicate, old.partial) for old, dest, value, predicate in parts]


def values_of(outputs: Iterable[Output]) -> list[Node]:
    return [node for output in outputs for node in output.values]


class Scalars:
    """Inlines what lies between some roots and the memory that they read. Reads get flat addresses.

    The i-th of `results`, which the template computes itself, becomes `Accumulator` number i.
    """

    def __init__(
        self, reads: Mapping[Node, Buffer], roots: Iterable[Node], guards: Guards, results: Sequence[Node] = ()
    ) -> None:
        self.guards, self.results = guards, list(results)
        sources: dict[Node, Buffer | Node] = {**reads, **{node: node for node in results}}
        self.inliner = Inliner(sources.get, len(toposort(roots, reads)), "template's kernel")

    def accumulator(self, read: Read[Node]) -> int:
        """The number of the accumulator that holds an element of one of the results."""
        return self.results.index(read.source)

    def flat(self, node: Node) -> Node:
        def rule(node: Node) -> Node:
            if isinstance(node, Read):
                if not isinstance(node.source, Buffer):
                    return Accumulator((), (), node.dtype, self.accumulator(node))
                node = Read(node.args, (), node.dtype, node.source, (node.source.address(node.at),), node.when)
            return map_indices(node, self.guards.resolve)

        return rewritten([node], rule)[0]

    def of(self, node: Node, at: Sequence[Index], when: tuple[Index, ...] = ()) -> Node:
        return self.flat(self.inliner.value(Use(node, tuple(at), when)))

    def output(self, node: Node, buffer: Buffer, placement: Placement) -> Output:
        (at, when), predicate, partial = placement, TRUE, None
        if isinstance(node, Scatter):
            value, mask, *places = (self.inliner.value(Use(arg, at, when)) for arg in node.args[1:])
            at = tuple(map(self.inliner.as_index, places, node.shape))
            value, predicate = self.flat(value), self.flat(mask)
        elif isinstance(node, PartialReduce):
            value, partial = self.of(node.args[0], at), node.spec
            length = self.results[0].shape[-2 if partial.along == "row" else -1]
            piece = ix.variable(partial.along, length) // PARTIAL_LENGTHS[partial.along]
            at = tuple(0 if n == 1 else i for i, n in zip((piece, *at), node.shape, strict=True))
        else:
            value = self.of(node, at, when)
        dest = self.flat(self.inliner.read(buffer, node.dtype, at, when))
        assert isinstance(dest, Read)
        return Output(dest, value, predicate, partial)


def require_safe_overwrites(operands: Iterable[Buffer], outputs: Sequence[Output], op: str) -> None:
    """An old value may be read only by the thread that replaces it."""
    reads, in_operands = reads_in(values_of(outputs)), set(operands)
    for dest in (output.dest for output in outputs):
        olds = (read for read in reads if read.source == dest.source)
        if dest.source in in_operands or any(read.at != dest.at or dest.args for read in olds):
            raise ScheduleError(f"it would overwrite what other tiles of the {op} still read.")


def _assume_alignment(read: Element, name: str, width: int, guards: Guards) -> None:
    """Guards the divisibility that this call has, where the variable steps through consecutive elements."""
    for atom in (atom for x in (*read.at, *read.when) for atom in ix.atoms(x)):
        if atom.op == "%" and ix.slope(atom.args[0], name) == 1:
            guards.assume_multiple(atom.args[1], width)
    cut = width * ix.open_variable("vector") + ix.variable("lane", width)
    address = ix.substitute(guards.resolve(read.at[0]), {name: cut})
    if ix.slope(address, "lane") == 1:
        guards.assume_multiple(ix.substitute(address, {"lane": 0}), width)


def in_vectors(roots: Sequence[Node], name: str, extent: Index, width: int, guards: Guards) -> list[Node]:
    """Each of the scalars, with `width * vector + lane` in place of a variable."""
    for read in reads_in(roots) if width > 1 else ():
        _assume_alignment(read, name, width, guards)
    cut = {name: width * ix.variable("vector", ix.ceil_div(guards.resolve(extent), width)) + ix.variable("lane", width)}
    return rewritten(roots, lambda x: fused_rounding(map_indices(x, lambda i: ix.substitute(guards.resolve(i), cut))))


def is_uniform(node: Node) -> bool:
    """Whether all lanes of a vector have the same value."""
    return not varying([node], "lane")


def hoisted(kb: Builder, roots: Sequence[Node], name: str) -> list[Node]:
    """Computes here what does not depend on a variable, ahead of the loop over it. Returns the scalars that remain."""
    inner = varying(roots, name)
    for node in toposort(roots):
        if isinstance(node, Accumulator) or not inner.isdisjoint(node.args):
            inner.add(node)
    operands = (arg for node in toposort(roots) if node in inner for arg in node.args if arg not in inner)
    values = list(dict.fromkeys(x.args[0] if isinstance(x, Bind) else x for x in operands))
    return with_replacements(roots, dict(zip(values, kb.evaluate("invariant", values), strict=True)))


def with_host_addresses(kb: Builder, roots: Sequence[Node]) -> list[Node]:
    """Each of the scalars, with its strides and offsets as arguments, so that many layouts share a binary."""

    def rule(node: Node) -> Node:
        if type(node) is IndexValue:
            return IndexValue(node.args, (), node.dtype, kb.with_host_terms(node.index))
        if not isinstance(node, Read) or node.source.space != "global":
            return node
        return Read(node.args, (), node.dtype, node.source, (kb.with_host_terms(node.at[0]),), node.when)

    return rewritten(roots, rule)


def outputs_for(kb: Builder, outputs: Sequence[Output]) -> list[Output]:
    return with_scalars(outputs, with_host_addresses(kb, scalars_of(outputs)))
