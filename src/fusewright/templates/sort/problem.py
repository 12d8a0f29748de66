"""A fusion around one sort, one step of a longer sort, or one search."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.backends.generate import code_generator
from fusewright.ir import index as ix
from fusewright.ir import nodes
from fusewright.ir.code import KernelCode
from fusewright.ir.errors import ScheduleError
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node, Reduce, Reduction, Scatter, TemplateOp
from fusewright.ir.scalars import Accumulator
from fusewright.ir.sorting import DigitCounts, Ordering, Search, Select, Sort
from fusewright.ir.target import Target
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Program, reads_in, scalars_at
from fusewright.kernel.logic import TRUE
from fusewright.schedule import Fusion
from fusewright.templates.epilogue import store_vector
from fusewright.templates.interface import Configured, Work
from fusewright.templates.scalars import (
    LONGEST,
    Output,
    Placement,
    Scalars,
    follow,
    require_safe_overwrites,
    scalars_of,
    with_host_addresses,
    with_scalars,
)

#: A sort or a search takes at least as long as this many pointwise kernels.
_STEPS_AN_ELEMENT = 8


class RowReduction(NamedTuple):
    result: Node  # the accumulator that stands for it
    reduction: Reduction
    term: Node


class RowPass(NamedTuple):
    """The work on a row's elements, before the op or after it: some reductions in turn, and then the stores."""

    length: Index
    reductions: tuple[RowReduction, ...]
    outputs: tuple[Output, ...]


@dataclass(frozen=True)
class Problem:
    """The scalars have the variables `row` and `column`. Only a `Sort` has reductions, or stores before it."""

    op: TemplateOp
    rows: Index
    operands: tuple[Node, ...]
    before: RowPass
    after: RowPass
    values: Node | None  # the accumulators that stand for the op's results, if they are used
    indices: Node | None
    guards: Guards
    wide_index: bool

    @property
    def work(self) -> Work:
        return Work(elements=self.rows * (self.before.length + self.after.length) * _STEPS_AN_ELEMENT)

    def operand(self, kb: Builder, position: int, row: Index, column: Index) -> Node:
        """An element of one of the op's arguments."""
        return scalars_at(with_host_addresses(kb, [self.operands[position]]), {"row": row, "column": column})[0]

    def known(self, value: Node | None, index: Node | None) -> dict[Node, Node]:
        """What the accumulators stand for. A node with one result counts it as its value."""
        pairs = (self.values, value), (self.indices, index)
        return {accumulator: given for accumulator, given in pairs if accumulator and given}

    def store(self, kb: Builder, row: Index, column: Index, known: Mapping[Node, Node], live: Node = TRUE) -> None:
        """Runs the epilogue on one result."""
        scalars = scalars_at(with_host_addresses(kb, scalars_of(self.after.outputs)), {"row": row, "column": column})
        store_vector(kb, with_scalars(self.after.outputs, scalars), 1, known, live)


@dataclass(frozen=True)
class SortKernel(Configured):
    problem: Problem
    description: str
    program: Callable[[Problem, Target], Program]

    @property
    def pattern(self) -> str:
        return self.description

    def build(self, name: str) -> KernelCode:
        return code_generator(self.target).generate(self.program(self.problem, self.target), name)


def ops_in(fusion: Fusion) -> list[TemplateOp]:
    return [node for node in fusion.computed if isinstance(node, Ordering | DigitCounts | Select | Search)]


def _origin(node: Node) -> tuple[Index, ...]:
    """The node's element at `row` and `column`."""
    *batch, length = node.shape
    rest, at = ix.variable("row", ix.product(batch)), [ix.variable("column", length)]
    for extent in reversed(batch):
        rest, coordinate = ix.divide(rest, extent)
        at.insert(0, coordinate)
    return tuple(at)


def _follow(node: Node, found: Mapping[Node, Placement], length: Index) -> Placement | None:
    """As `follow`, and also through a gather's coordinates, a reduction along the row, and its broadcast back."""
    column, source = ix.variable("column", length), found.get(node.args[0])
    if isinstance(node, nodes.Gather) and not source:
        placements = {found[arg] for arg in node.args[1:] if arg in found}
        return placements.pop() if len(placements) == 1 else None
    if isinstance(node, Reduce) and source and not source.when:
        axes = node.reduction.axes
        kept = tuple(i for axis, i in enumerate(source.at) if axis not in axes)
        is_row = [source.at[axis] for axis in axes] == [column] and "column" not in ix.names(*kept)
        return Placement(kept) if is_row else None
    if isinstance(node, nodes.Broadcast) and source and "column" not in ix.names(*source.at, *source.when):
        grown = [axis for axis, n in enumerate(node.shape) if n != node.args[0].shape[axis]]
        at = tuple(column if axis in grown else i for axis, i in enumerate(source.at))
        return Placement(at, source.when) if [node.shape[axis] for axis in grown] == [length] else None
    return follow(node, found)


def _placements(fusion: Fusion, ops: Sequence[TemplateOp]) -> dict[Node, Placement]:
    """The placements of the op's results, and of all that depends on them."""
    found: dict[Node, Placement] = {op: Placement(_origin(op)) for op in ops}
    for node in (node for node in fusion.computed if not found.keys().isdisjoint(node.args)):
        placement = _follow(node, found, ops[0].shape[-1])
        combines = isinstance(node, Scatter) and (node.mode != "set" or node.args[0] not in fusion.reads)
        if placement is None or combines or any(isinstance(arg, Scatter) for arg in node.args if arg in found):
            raise ScheduleError(f"the {ops[0].op}'s epilogue works on one row at a time, and a {node.op} does not.")
        found[node] = placement
    return found


def _after(fusion: Fusion, scalars: Scalars, placements: Mapping[Node, Placement], length: Index) -> RowPass:
    """The reductions and stores that depend on the op."""
    reductions, outputs = [], []
    for node, placement in placements.items():
        if isinstance(node, Reduce):
            term = scalars.of(node.args[0], placements[node.args[0]].at)
            reductions.append(RowReduction(scalars.of(node, placement.at), node.reduction, term))
        if node in fusion.writes:
            outputs.append(scalars.output(node, fusion.writes[node], placement))
    return RowPass(length, tuple(reductions), tuple(outputs))


def _only_use(scalars: Scalars, node: Node) -> tuple[Index, ...]:
    """The one element of a producer that the kernel has needed so far."""
    uses = {use for use in scalars.inliner.values if use.node is node}
    if len(uses) != 1 or next(iter(uses)).when:
        raise ScheduleError("a sort's kernel computes only what it needs once for each row or element.")
    return uses.pop().at


def _before(fusion: Fusion, scalars: Scalars, others: Sequence[Node], source: Node) -> RowPass:
    """The reductions and stores that do not depend on the op. The scalars that use them must have been made."""
    length, origin, reductions = source.shape[-1], _origin(source), list[RowReduction]()
    for node in (node for node in reversed(others) if isinstance(node, Reduce)):
        at, (axis, *more) = _only_use(scalars, node), node.reduction.axes
        if more or node.args[0].shape[axis] != length or any(ix.variables(i) - {"row"} for i in at):
            raise ScheduleError("a sort's kernel reduces only along the rows that it sorts.")
        term = scalars.of(node.args[0], (*at[:axis], origin[-1], *at[axis:]))
        reductions.insert(0, RowReduction(scalars.of(node, at), node.reduction, term))
    outputs = []
    for stored in filter(fusion.writes.__contains__, others):
        at = _only_use(scalars, stored)
        is_permuted = Counter(zip(at, stored.shape, strict=True)) == Counter(zip(origin, source.shape, strict=True))
        if not is_permuted or fusion.overwrites(stored):
            raise ScheduleError("before it sorts, a kernel stores only new arrays that match its elements one to one.")
        outputs.append(scalars.output(stored, fusion.writes[stored], Placement(at)))
    return RowPass(length, tuple(reductions), tuple(outputs))


def problem_of(fusion: Fusion, guards: Guards) -> Problem:
    """Raises ScheduleError, with the reason, unless one kernel can compute the fusion."""
    op, *_ = ops = ops_in(fusion)
    if any(other.call != op.call for other in ops):
        raise ScheduleError("a kernel has one sort or search, or one step of a long sort.")
    placements = _placements(fusion, ops)
    reduces = [node for node in fusion.computed if isinstance(node, Reduce)]
    scalars = Scalars(fusion.reads, fusion.writes, guards, [*ops, *reduces])
    operands = tuple(scalars.of(arg, _origin(arg)) for arg in op.args)
    after = _after(fusion, scalars, placements, op.shape[-1])
    before = _before(fusion, scalars, [node for node in fusion.computed if node not in placements], op.args[0])
    if (reduces or before.outputs) and not isinstance(op, Sort):
        raise ScheduleError(f"no block of the {op.op}'s kernel holds a whole row.")
    if any(node.dtype.kind == "t" for node in reduces):
        raise ScheduleError("a sort's kernel has no reductions that carry several numbers.")
    inputs = reads_in([*operands, *(one.term for one in (*before.reductions, *after.reductions))])
    require_safe_overwrites((read.source for read in inputs), after.outputs, op.op)
    rows = ix.product(op.shape[:-1])
    count = rows * after.length if isinstance(op, Search) else rows
    if not all(guards.allows(length, LONGEST) for length in (count, before.length)):
        raise ScheduleError(f"a {op.op} takes at most {LONGEST} rows, queries, or elements in a row. Split the array.")
    results = {getattr(x, "result", "values"): Accumulator((), (), x.dtype, n) for n, x in enumerate(ops)}
    wide = not all(guards.allows(size, LONGEST) for size in fusion.index_bounds(guards))
    return Problem(op, rows, operands, before, after, results.get("values"), results.get("indices"), guards, wide)
