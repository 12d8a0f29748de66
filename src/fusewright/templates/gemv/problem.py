"""A fusion around the GEMVs that share one input, x: a prologue that computes x, and an epilogue for each result."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import constant, cost, rewritten, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Anchor, Gemv, Node, Reduce, Reduction, Reshape, Scatter
from fusewright.ir.scalars import Holds, Read
from fusewright.kernel.ir import reads_in
from fusewright.ops.pointwise import mapped
from fusewright.schedule import Fusion
from fusewright.schedule.inline import source_index
from fusewright.templates.gemv.placements import column_ranges, is_impossible, pair_distances, placements_in
from fusewright.templates.interface import Work
from fusewright.templates.scalars import LONGEST, Output, Placement, Scalars, require_safe_overwrites, values_of

#: The most GEMVs that share a kernel.
MOST_GEMVS = 4
#: Every block runs the whole prologue. One with reductions, or with more than a few instructions for each element, is
#: cheaper than a launch of its own only up to this many rows and elements.
_FEW_INSTRUCTIONS, MOST_PROLOGUE_ROWS, _MOST_PROLOGUE_ELEMENTS = 6, 16, 32768
#: The same limit, if the prologue also stores a value. At 8192 elements, a separate kernel is faster.
_MOST_STORED_ELEMENTS = 4096


class Statistic(NamedTuple):
    """A reduction along each row of x, as in a norm. Its term has the variables `row` and `k`."""

    reduction: Reduction
    term: Node


class Part(NamedTuple):
    """The GEMVs whose results meet in one epilogue. It takes one or two accumulators for each of `columns`.

    `weights[i]` has the variables `column` and `k`, and its product with x is `Accumulator` number i of the outputs,
    which have `row` and `column`. Two weights are two matrices, as in a gated MLP, or two rows of one, as for RoPE.
    """

    columns: int
    weights: tuple[Node, ...]
    outputs: tuple[Output, ...]


@dataclass(frozen=True)
class Problem:
    """The prologue's scalars have the variables `row` and `k`, and their `Accumulator` number i is statistic i."""

    rows: Index
    depth: int  # K
    statistics: tuple[Statistic, ...]
    x: Node
    prologue_outputs: tuple[Output, ...]  # the values on the way to x that later kernels read too, such as a residual
    parts: tuple[Part, ...]
    guards: Guards
    wide_index: bool

    @property
    def weight_rows(self) -> int:
        """N, over all of the GEMVs."""
        return sum(part.columns * len(part.weights) for part in self.parts)

    @property
    def work(self) -> Work:
        return Work(self.rows * self.weight_rows * self.depth, elements=self.weight_rows * self.depth)


def _masked(conditions: tuple[Index, ...], value: Node, otherwise: Node) -> Node:
    return mapped("where", Holds((), (), dt.bool_, conditions), value, otherwise) if conditions else value


class _PrologueScalars(Scalars):
    """Its results are reductions, of which a row of x may read one element each."""

    def __init__(self, reads: Mapping[Node, Buffer], x: Node, guards: Guards, reductions: Sequence[Node]) -> None:
        super().__init__(reads, [x], guards, reductions)
        self.places: dict[Node, tuple[Index, ...]] = {}

    def flat(self, node: Node) -> Node:
        def with_mask_outside(x: Node) -> Node:
            if not isinstance(x, Read) or x.source not in self.results or not x.when or x.args:
                return x
            return _masked(x.when, Read((), (), x.dtype, x.source, x.at, ()), constant(0, x.dtype))

        return super().flat(rewritten([node], with_mask_outside)[0])

    def accumulator(self, read: Read[Node]) -> int:
        is_by_row = not read.args and all(ix.variables(i) <= {"row"} for i in read.at)
        if not is_by_row or self.places.setdefault(read.source, read.at) != read.at:
            raise ScheduleError("the GEMV's prologue can only reduce along each row of its input.")
        return super().accumulator(read)

    def statistic(self, node: Reduce, k: Index, depth: int) -> Statistic:
        """It may be shorter than x, which is often padded to the K of a packed weight."""
        (source,), axes = node.args, node.reduction.axes
        length, *others = [source.shape[axis] for axis in axes if source.shape[axis] != 1] or [1]
        if node not in self.places or others or not isinstance(length, int) or length > depth:
            raise ScheduleError("the GEMV's prologue can only reduce along each row of its input.")
        kept = iter(self.places[node])
        at = [(0 if n == 1 else k) if axis in axes else next(kept) for axis, n in enumerate(source.shape)]
        when = ix.conditions([k - length])
        return Statistic(node.reduction, _masked(when, self.of(source, at, when), node.reduction.identity))

    def stored(self, node: Node, buffer: Buffer, row: Index, k: Index, shape: tuple[Index, int]) -> Output:
        """The store of a value with as many rows as x, which has this `shape`. If x is padded, the rows are shorter."""
        *leading, length = map(self.guards.resolve, node.shape or (1,))
        if not isinstance(length, int) or length > shape[1] or ix.product(leading) != shape[0]:
            raise ScheduleError("the GEMV's prologue stores only values that have the shape of its input.")
        at = source_index(Reshape((node,), (shape[0], length), node.dtype), (row, k))
        return self.output(node, buffer, Placement(at, ix.conditions([k - length])))


class _EpilogueScalars(Scalars):
    """Its accumulators are the elements of the GEMVs at their origins."""

    def __init__(self, fusion: Fusion, guards: Guards, origins: Mapping[Node, Sequence[Placement]]) -> None:
        super().__init__(fusion.reads, fusion.writes, guards, list(origins))
        self.elements = [(gemv, placement.at) for gemv, placements in origins.items() for placement in placements]

    def flat(self, node: Node) -> Node:
        def without_dead_reads(x: Node) -> Node:
            return constant(0, x.dtype) if isinstance(x, Read) and not x.args and is_impossible(x.when) else x

        return super().flat(rewritten([node], without_dead_reads)[0])

    def accumulator(self, read: Read[Node]) -> int:
        if (read.source, read.at) not in self.elements:
            raise ScheduleError("the GEMV's epilogue reads columns that other blocks compute.")
        return self.elements.index((read.source, read.at))


def gemvs_in(fusion: Fusion) -> list[Gemv]:
    return [node for node in fusion.computed if isinstance(node, Gemv)]


def _prologue(fusion: Fusion, x: Node, guards: Guards) -> tuple[tuple[Statistic, ...], Node, tuple[Output, ...]]:
    rows, depth = guards.resolve(x.shape[0]), guards.fix(x.shape[1])
    computed = [node for node in toposort([x], fusion.reads) if node not in fusion.reads]
    reductions = [node for node in computed if isinstance(node, Reduce)]
    written = [node for node in computed if node in fusion.writes]
    if any(isinstance(node, Anchor) for node in written):
        raise ScheduleError("the GEMV's prologue stores only elementwise results.")
    if reductions or written or sum(map(cost, computed)) > _FEW_INSTRUCTIONS:
        most_elements = _MOST_STORED_ELEMENTS if written else _MOST_PROLOGUE_ELEMENTS
        most_rows = max(1, min(MOST_PROLOGUE_ROWS, most_elements // depth))
        if not guards.at_most(rows, most_rows):
            raise ScheduleError(f"each block of the GEMV would recompute its input, which has over {most_rows} rows.")
    scalars = _PrologueScalars(fusion.reads, x, guards, reductions)
    row, k = ix.variable("row", rows), ix.variable("k", depth)
    element = scalars.of(x, (row, k))
    outputs = tuple(scalars.stored(node, fusion.writes[node], row, k, (rows, depth)) for node in written)
    statistics = [scalars.statistic(node, k, depth) for node in reversed(reductions)]
    return tuple(reversed(statistics)), element, outputs


class _Epilogue:
    """The GEMVs whose results meet, with the nodes that depend on them."""

    def __init__(self, fusion: Fusion, gemvs: Sequence[Node], nodes: Sequence[Node], guards: Guards) -> None:
        if len(gemvs) > 2 or len({gemv.shape for gemv in gemvs}) > 1:
            raise ScheduleError("an epilogue takes one GEMV, or two of the same shape.")
        self.fusion, self.gemvs, self.nodes, self.guards = fusion, gemvs, nodes, guards
        self.written = [node for node in (*gemvs, *nodes) if node in fusion.writes]

    def _part(self, taken: range, distance: int) -> Part:
        """With a `distance`, each column of the part stands for two of the result, which lie that far apart."""
        fusion, guards, count = self.fusion, self.guards, len(taken) // 2 if distance else len(taken)
        outer, inner = ix.divide(ix.variable("column", count), distance or 1)
        offsets = [(2 * outer + half) * distance + inner for half in (0, 1)] if distance else [outer]
        row = ix.variable("row", guards.resolve(self.gemvs[0].shape[0]))
        origins = {gemv: [Placement((row, taken.start + offset)) for offset in offsets] for gemv in self.gemvs}
        placements, scalars = placements_in(self.nodes, origins), _EpilogueScalars(fusion, guards, origins)
        if not all(node in placements for node in self.written):
            raise ScheduleError("the GEMV's epilogue stores elements that belong to none of its columns.")
        outputs = [scalars.output(node, fusion.writes[node], x) for node in self.written for x in placements[node]]
        k = ix.variable("k", guards.fix(self.gemvs[0].args[1].shape[0]))
        weights = [scalars.of(gemv.args[1], (k, taken.start + offset)) for gemv in self.gemvs for offset in offsets]
        return Part(count, tuple(weights), tuple(outputs))

    def _first_part(self, taken: range) -> Part:
        """The part without pairs of columns, or else with the first distance between them that serves."""
        distances = [n for n in pair_distances(self.nodes) if len(self.gemvs) == 1 and len(taken) % (2 * n) == 0]
        *likely, last = 0, *distances
        for distance in likely:
            with contextlib.suppress(ScheduleError):
                return self._part(taken, distance)
        return self._part(taken, last)

    def parts(self) -> list[Part]:
        """A part for each range of columns that is used, or one for all of them if the ranges meet."""
        columns = self.guards.fix(self.gemvs[0].shape[1])
        ranges = column_ranges(self.nodes, columns)
        if 1 < len(ranges) <= MOST_GEMVS:
            with contextlib.suppress(ScheduleError):
                return [part for part in map(self._first_part, ranges) if part.outputs]
        return [self._first_part(range(columns))]


def _parts(fusion: Fusion, gemvs: Sequence[Node], guards: Guards) -> list[Part]:
    sources: dict[Node, frozenset[Node]] = {}  # the GEMVs that each node depends on
    for node in fusion.computed:
        own = [node] if isinstance(node, Gemv) else []
        sources[node] = frozenset(own).union(*(sources.get(arg, ()) for arg in node.args))
    prologue = set(toposort(gemvs[0].args[:1], fusion.reads))
    for node in fusion.computed:
        is_overwritten_here = isinstance(node, Scatter) and node.args[0] not in fusion.reads
        is_foreign = (node in fusion.writes or isinstance(node, Anchor)) and node not in prologue
        if is_overwritten_here or (is_foreign and not sources[node]):
            raise ScheduleError("the GEMV's kernel stores only values from its prologue or its epilogue.")
    later = [node for node in fusion.computed if sources[node] and not isinstance(node, Gemv)]
    if any(isinstance(x, Reduce) and x not in fusion.reads for x in toposort(later, {*fusion.reads, *gemvs})):
        raise ScheduleError("the GEMV's epilogue works on one or two columns, and a reduction does not.")
    meetings = set(sources.values())
    parts, done = [], set[Node]()
    for gemv in (gemv for gemv in gemvs if gemv not in done):
        met = {gemv}
        for _ in gemvs:
            met = met.union(*(group for group in meetings if group & met))
        done |= met
        epilogue = [node for node in later if sources[node] <= met]
        parts += _Epilogue(fusion, [x for x in gemvs if x in met], epilogue, guards).parts()
    return parts


def problem_of(fusion: Fusion, guards: Guards) -> Problem:
    """Raises ScheduleError, with the reason, unless one kernel can compute the fusion."""
    gemvs = gemvs_in(fusion)
    x = gemvs[0].args[0]
    if len(gemvs) > MOST_GEMVS or any(gemv.args[0] is not x for gemv in gemvs):
        raise ScheduleError(f"a kernel has up to {MOST_GEMVS} GEMVs, which all have the same input.")
    weights = toposort((gemv.args[1] for gemv in gemvs), fusion.reads)
    if any(isinstance(node, Anchor) and node not in fusion.reads for node in weights):
        raise ScheduleError("a GEMV computes its weights one element at a time.")
    statistics, element, stored = _prologue(fusion, x, guards)
    parts = _parts(fusion, gemvs, guards)
    operands = [element, *values_of(stored), *(one.term for one in statistics)]
    operands += (weight for part in parts for weight in part.weights)
    later = values_of(output for part in parts for output in part.outputs)
    require_safe_overwrites((read.source for read in reads_in([*operands, *later])), stored, "GEMV")
    for part in parts:
        elsewhere = values_of(output for other in parts if other is not part for output in other.outputs)
        require_safe_overwrites((read.source for read in reads_in([*operands, *elsewhere])), part.outputs, "GEMV")
    wide = not all(guards.allows(size, LONGEST) for size in fusion.index_bounds(guards))
    rows, depth = guards.resolve(x.shape[0]), guards.fix(x.shape[1])
    return Problem(rows, depth, statistics, element, stored, tuple(parts), guards, wide)
