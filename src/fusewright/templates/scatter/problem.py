"""A fusion around a `BinReduce`, which GPUs run, or a lone `ScatterReduce`, which the CPU runs."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import constant
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Anchor, Node
from fusewright.ir.scalars import IndexValue
from fusewright.ir.scatter import BinReduce, ScatterReduce
from fusewright.kernel.ir import reads_in
from fusewright.schedule import Fusion
from fusewright.templates.interface import Work
from fusewright.templates.scalars import (
    LONGEST,
    Output,
    Placement,
    Scalars,
    epilogue_placements,
    require_safe_overwrites,
)

#: The most shared memory that a warp's bins take. Several warps then still fit on an SM.
MOST_BIN_BYTES = 32 * 1024


@dataclass(frozen=True)
class Bins:
    """The key and the value have the variables `row` and `element`. The outputs have `row` and `bin`."""

    mode: str
    rows: Index
    elements: Index
    bins: Index
    key: Node
    value: Node
    outputs: tuple[Output, ...]
    guards: Guards
    wide_index: bool

    @property
    def work(self) -> Work:
        return Work(elements=self.rows * (self.elements + self.bins))


@dataclass(frozen=True)
class Updates:
    """The update has the variables `axis0`, `axis1` and so on. Along `own` axes, no two updates share a target.

    `key` is the computed coordinate with the greatest range, which is `targets`.
    """

    mode: str
    lengths: tuple[Index, ...]
    own: tuple[int, ...]
    update: Output
    key: Node
    targets: Index
    guards: Guards

    @property
    def work(self) -> Work:
        return Work(elements=ix.product(self.lengths))


def scatters_in(fusion: Fusion) -> list[Node]:
    return [node for node in fusion.computed if isinstance(node, BinReduce | ScatterReduce)]


def _bins(node: BinReduce, fusion: Fusion, guards: Guards) -> Bins:
    values, keys = node.args
    rows, elements, bins = map(guards.resolve, (*values.shape, node.shape[1]))
    row, element = ix.variable("row", rows), ix.variable("element", elements)
    placements = epilogue_placements(fusion, {node: Placement((row, ix.variable("bin", bins)))}, "scatter")
    scalars = Scalars(fusion.reads, fusion.writes, guards, [node])
    outputs = tuple(scalars.output(x, buffer, placements[x]) for x, buffer in fusion.writes.items())
    key, value = (scalars.of(x, (row, element)) for x in (keys, values))
    require_safe_overwrites((read.source for read in reads_in([key, value])), outputs, "scatter")
    wide = not all(guards.allows(size, LONGEST) for size in fusion.index_bounds(guards))
    return Bins(node.mode, rows, elements, bins, key, value, outputs, guards, wide)


def _updates(node: ScatterReduce, fusion: Fusion, guards: Guards) -> Updates:
    anchors = [x for x in fusion.computed if isinstance(x, Anchor)]
    if not anchors == list(fusion.writes) == [node] or node.args[0] not in fusion.reads:
        raise ScheduleError("a scatter that combines values in memory runs by itself.")
    lengths = tuple(map(guards.resolve, node.args[1].shape))
    place = tuple(ix.variable(f"axis{axis}", length) for axis, length in enumerate(lengths))
    scalars = Scalars(fusion.reads, fusion.writes, guards)
    update = scalars.output(node, fusion.writes[node], Placement(place))
    if any(read.source.name == update.dest.source.name for read in reads_in(update.values)):
        raise ScheduleError("it would overwrite what the scatter's later values or indices still read.")
    coordinates = [scalars.of(arg, place) for arg in node.args[3:]]
    indices = [x.index for x in coordinates if isinstance(x, IndexValue)]
    own = tuple(axis for axis, variable in enumerate(place) if variable != 0 and variable in indices)
    computed = (pair for pair in zip(coordinates, node.shape, strict=True) if not isinstance(pair[0], IndexValue))
    key, targets = max(computed, key=lambda pair: guards.value(pair[1]), default=(constant(0, dt.int64), 1))
    return Updates(node.mode, lengths, own, update, key, targets, guards)


def problem_of(fusion: Fusion, guards: Guards) -> Bins | Updates:
    """Raises ScheduleError, with the reason, unless one kernel can compute the fusion."""
    match scatters_in(fusion):
        case [BinReduce() as node]:
            return _bins(node, fusion, guards)
        case [ScatterReduce() as node]:
            return _updates(node, fusion, guards)
    raise ScheduleError("a kernel has one scatter with a reduction.")
