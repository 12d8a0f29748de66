"""A fusion around one matmul, or around two that share their A operand. The two may be the halves of one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType, accumulator_dtype
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import toposort
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Matmul, MatmulSpec, Node
from fusewright.kernel.ir import reads_in
from fusewright.schedule import Fusion
from fusewright.templates.interface import Work
from fusewright.templates.matmul.halves import HALF, HalvedScalars, each_half, follow_halves
from fusewright.templates.scalars import (
    LONGEST,
    Output,
    Placement,
    Scalars,
    epilogue_placements,
    require_safe_overwrites,
)


@dataclass(frozen=True)
class Problem:
    """The operands' scalars have the variables `mn`, `k` and `batch0`, `batch1` and so on.

    The outputs' scalars have `row`, `column`, `split` and the batch's. `Accumulator` number i is that of `b[i]`.
    """

    spec: MatmulSpec
    batch: tuple[Index, ...]
    rows: Index
    columns: Index
    depth: Index  # K
    a: Node
    b: tuple[Node, ...]
    group_end: Node | None  # that of the group `batch0`
    scales: tuple[Node, ...]  # A's and B's, if it is block-scaled
    outputs: tuple[Output, ...]
    guards: Guards
    wide_index: bool

    @property
    def accumulator_dtype(self) -> DType:
        return accumulator_dtype(self.a.dtype)

    @property
    def work(self) -> Work:
        batch = () if self.spec.grouped else self.batch
        return Work(ix.product((*batch, self.rows, self.columns, self.depth, len(self.b))))


def _batch(extents: Sequence[Index]) -> list[Index]:
    return [ix.variable(f"batch{axis}", extent) for axis, extent in enumerate(extents)]


def origin(matmul: Matmul, is_halved: bool = False) -> Placement:
    splits = matmul.spec.split_k
    *batch, rows, columns = matmul.shape[splits > 1 :]
    split = [ix.variable("split", splits)] if splits > 1 else []
    column = (
        HALF * (columns // 2) + ix.variable("column", columns // 2) if is_halved else ix.variable("column", columns)
    )
    return Placement((*split, *_batch(batch), ix.variable("row", rows), column))


def can_halve(matmul: Matmul) -> bool:
    is_plain = matmul.spec.grouped != "terms" and matmul.spec.split_k == 1 and not matmul.scales
    return is_plain and matmul.dtype.bits == 32 and ix.content(matmul.shape[-1]) % 2 == 0


def _batch_of(matmul: Matmul) -> tuple[Index, ...]:
    """A grouped matmul's batch is its groups."""
    return matmul.ends.shape if matmul.ends else matmul.args[0].shape[:-2]


def lengths_of(matmul: Matmul) -> tuple[Index, Index, Index, Index]:
    """The whole batch, M, N and K."""
    a, b = matmul.args[:2]
    return ix.product(_batch_of(matmul)), a.shape[-2], b.shape[-1], a.shape[-1]


def can_pair(first: Matmul, second: Matmul) -> bool:
    """Whether two matmuls differ only in their B operands."""
    alike = [(x.shape, x.spec, x.args[0], x.args[1].dtype, x.args[2:]) for x in (first, second)]
    return alike[0] == alike[1] and first.dtype.bits == 32 and not first.scales


def operand_element(scalars: Scalars, operand: Node, is_b: bool) -> Node:
    names = ("k", "mn") if is_b else ("mn", "k")
    return scalars.of(operand, (*_batch(operand.shape[:-2]), *map(ix.variable, names, operand.shape[-2:])))


def _half_element(scalars: Scalars, b: Node, half: int) -> Node:
    *batch, depth, columns = b.shape
    column = half * (columns // 2) + ix.variable("mn", columns // 2)
    return scalars.of(b, (*_batch(batch), ix.variable("k", depth), column))


def matmuls_in(fusion: Fusion) -> list[Matmul]:
    return [node for node in fusion.computed if isinstance(node, Matmul)]


def problem_of(fusion: Fusion, guards: Guards) -> Problem:
    """Raises ScheduleError, with the reason, unless one kernel can compute the fusion."""
    first, *others = matmuls = matmuls_in(fusion)
    if len(others) > 1 or not all(can_pair(first, other) for other in others):
        raise ScheduleError("a kernel has one matmul, or two of the same shape that share an operand.")
    try:
        origins: dict[Node, Placement] = {matmul: origin(matmul) for matmul in matmuls}
        placements, is_halved = epilogue_placements(fusion, origins, "matmul", follow_halves), False
    except ScheduleError:
        if others or not can_halve(first):
            raise
        placements, is_halved = epilogue_placements(fusion, {first: origin(first, True)}, "matmul", follow_halves), True
    if others and not any(set(matmuls) <= set(toposort([node], fusion.reads)) for node in fusion.writes):
        raise ScheduleError("two matmuls that share no epilogue gain nothing from one kernel.")
    scalars = (HalvedScalars if is_halved else Scalars)(fusion.reads, fusion.writes, guards, matmuls)
    writes = fusion.writes.items()
    outputs = tuple(scalars.output(node, buffer, x) for node, buffer in writes for x in each_half(placements[node]))
    a = operand_element(scalars, first.args[0], False)
    if is_halved:
        b = [_half_element(scalars, first.args[1], half) for half in (0, 1)]
    else:
        b = [operand_element(scalars, matmul.args[1], True) for matmul in matmuls]
    ends = [scalars.of(first.ends, _batch(first.ends.shape))] if first.ends else []
    scales = tuple(operand_element(scalars, node, bool(is_b)) for is_b, node in enumerate(first.scales))
    require_safe_overwrites((read.source for read in reads_in([a, *b, *ends, *scales])), outputs, "matmul")
    _, rows, columns, depth = lengths = tuple(map(guards.resolve, lengths_of(first)))
    if not all(guards.allows(length, LONGEST) for length in lengths):
        raise ScheduleError(f"a matmul's lengths must be at most {LONGEST}. Multiply it in pieces.")
    wide = not all(guards.allows(size, LONGEST) for size in fusion.index_bounds(guards))
    end, columns = ends[0] if ends else None, columns // 2 if is_halved else columns
    return Problem(first.spec, _batch_of(first), rows, columns, depth, a, tuple(b), end, scales, outputs, guards, wide)
