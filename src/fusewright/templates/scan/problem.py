"""A fusion around a scan, as scalars."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import toposort, with_replacements
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node, Slice
from fusewright.ir.scalars import Accumulator
from fusewright.ir.scan import Scan, ScanSpec, bound, operands
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, reads_in, scalars_at
from fusewright.kernel.logic import TRUE, where
from fusewright.schedule import Fusion
from fusewright.schedule.auto.dims import step
from fusewright.templates.interface import Work
from fusewright.templates.scalars import (
    LONGEST,
    Output,
    Placement,
    Scalars,
    epilogue_placements,
    follow,
    require_safe_overwrites,
    scalars_of,
    with_scalars,
)


@dataclass(frozen=True)
class Problem:
    """The scalars have two variables. `position` counts along the axis in the scan's order, so no kernel runs backward.

    `sequence` counts through all of the other axes, in their order in memory. `Accumulator` number i is member i.
    """

    spec: ScanSpec
    length: Index
    others: tuple[Index, ...]  # the lengths of the other axes, from the outermost
    members: tuple[Node, ...]  # of the tuple that is scanned
    outputs: tuple[Output, ...]
    guards: Guards
    wide_index: bool

    @property
    def sequences(self) -> Index:
        return ix.product(self.others)

    @property
    def scalars(self) -> list[Node]:
        return [*self.members, *scalars_of(self.outputs)]

    @property
    def work(self) -> Work:
        return Work(elements=self.length * self.sequences)

    @property
    def lies_across(self) -> bool:
        """Whether memory is mostly contiguous from one sequence to the next, and not along the axis."""
        return self.contiguous_bytes("sequence") > self.contiguous_bytes("position")

    def contiguous_bytes(self, name: str) -> int:
        """The bytes of an element in all the arrays that a variable steps through consecutively. Stores count twice."""
        accesses = (*reads_in(self.scalars), *(output.dest for output in self.outputs))
        return sum(read.dtype.itemsize for read in accesses if step(read.at[0], name, self.guards) == 1)


def accumulators(members: Iterable[Node]) -> dict[Node, Node]:
    """What an epilogue needs to know of the scanned tuple."""
    return {Accumulator((), (), member.dtype, number): member for number, member in enumerate(members)}


def combined(spec: ScanSpec, left: Sequence[Node], right: Sequence[Node], has_left: Node = TRUE) -> list[Node]:
    """The combination of two tuples. Since the function has no identity, a test says whether there is a left one."""
    both = with_replacements(spec.combine, bound(spec, left, right))
    return chosen(has_left, both, right)


def chosen(test: Node, one: Sequence[Node], other: Sequence[Node]) -> list[Node]:
    return [where(test, a, b) for a, b in zip(one, other, strict=True)]


class Tuples:
    """An array of tuples, as an array for each member. By default they are in registers, and start as zeros."""

    def __init__(self, kb: Builder, name: str, dtypes: Sequence[DType], *shape: int, shared: bool = False) -> None:
        self.kb, self.name = kb, name
        self.buffers = [(kb.shared if shared else kb.registers)(name, dtype, *shape) for dtype in dtypes]

    def __getitem__(self, at: Index | tuple[Index, ...]) -> list[Element]:
        return [buffer[at] for buffer in self.buffers]

    def __setitem__(self, at: Index | tuple[Index, ...], values: Sequence[Node]) -> None:
        for dest, value in zip(self[at], self.kb.evaluate(f"new_{self.name}", values), strict=True):
            self.kb.store(dest, value)

    def zeroed(self) -> Tuples:
        for buffer in self.buffers:
            self.kb.fill(buffer, 0)
        return self


def scans_in(fusion: Fusion) -> list[Scan]:
    return [node for node in fusion.computed if isinstance(node, Scan)]


def _needed(spec: ScanSpec, results: Iterable[int]) -> list[int]:
    """The results, and then the other members that those depend on."""
    found, (left, right) = list(results), operands(spec.dtypes)
    for member in found:
        used = set(toposort([spec.combine[member]]))
        found += (at for at, pair in enumerate(zip(left, right, strict=True)) if at not in found and used & {*pair})
    return found


def _with_only(spec: ScanSpec, members: Sequence[int]) -> ScanSpec:
    old, new = operands(spec.dtypes), operands([spec.dtypes[at] for at in members])
    renamed = {old[side][at]: new[side][number] for side in (0, 1) for number, at in enumerate(members)}
    return spec._replace(combine=tuple(with_replacements([spec.combine[at] for at in members], renamed)))


def _in_memory_order(names: Iterable[str], scalars: Sequence[Node], guards: Guards) -> list[str]:
    """The variables, sorted by the shortest step that each takes in any array, from the longest."""
    addresses = [read.at[0] for read in reads_in(scalars)]

    def shortest_step(name: str) -> float:
        return min(filter(None, (step(address, name, guards) for address in addresses)), default=math.inf)

    return sorted(names, key=shortest_step, reverse=True)


def _follow_flips(node: Node, placements: Mapping[Node, Placement]) -> Placement | None:
    """A scan's epilogue may flip its result too, as PyTorch's backward formulas do."""
    if not isinstance(node, Slice) or node.shape != node.args[0].shape:
        return follow(node, placements)
    at, when = placements[node.args[0]]
    axes = zip(at, node.shape, node.steps, strict=True)
    return Placement(tuple(n - 1 - i if direction < 0 else i for i, n, direction in axes), when)


def problem_of(fusion: Fusion, guards: Guards) -> Problem:
    """Raises ScheduleError, with the reason, unless one kernel can compute the fusion."""
    first, *_ = scans = scans_in(fusion)
    if any(scan.call != first.call for scan in scans):
        raise ScheduleError("a kernel has one scan.")
    extents = {f"axis{axis}": guards.resolve(extent) for axis, extent in enumerate(first.shape)}
    at = tuple(map(ix.variable, extents, extents.values()))
    placements = epilogue_placements(fusion, dict.fromkeys(scans, Placement(at)), "scan", _follow_flips)
    needed, scalars = (
        _needed(first.spec, (x.result for x in scans)),
        Scalars(fusion.reads, fusion.writes, guards, scans),
    )
    members = [scalars.of(first.args[member], at) for member in needed]
    outputs = [scalars.output(node, buffer, placements[node]) for node, buffer in fusion.writes.items()]
    require_safe_overwrites((read.source for read in reads_in(members)), outputs, "scan")

    scanned, every = f"axis{first.spec.axis}", [*members, *scalars_of(outputs)]
    length = extents.pop(scanned)
    position, sequence = ix.variable("position", length), ix.variable("sequence", ix.product(extents.values()))
    coordinates = {scanned: length - 1 - position if first.spec.reverse else position}
    order = _in_memory_order((name for name, extent in extents.items() if extent != 1), every, guards)
    for name in reversed(order):
        sequence, coordinates[name] = (0, sequence) if name == order[0] else ix.divide(sequence, extents[name])
    every = scalars_at(every, coordinates)
    return Problem(
        _with_only(first.spec, needed),
        length,
        tuple(extents[name] for name in order),
        tuple(every[: len(members)]),
        tuple(with_scalars(outputs, every[len(members) :])),
        guards,
        wide_index=not all(guards.allows(size, LONGEST) for size in fusion.index_bounds(guards)),
    )
