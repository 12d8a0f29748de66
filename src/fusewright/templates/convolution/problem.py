"""A fusion around one direct convolution."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.direct_conv import DirectConv, DirectSpec
from fusewright.ir.dtypes import DType, float32
from fusewright.ir.errors import ScheduleError
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node, PartialReduce
from fusewright.ir.scalars import Accumulator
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

IMAGE_AXES = ("image", "channel", "row", "column")
WEIGHT_AXES = ("channel", "term", "tap_row", "tap_column")
PARTIAL_AXES = ("part", "tap_row", "tap_column", "term", "channel")
#: The convolution's result in an epilogue.
TOTAL = Accumulator((), (), float32, 0)


class Shape(NamedTuple):
    """The size hints that tiles are chosen for. All but the last are those of the output, or of its gradient."""

    spec: DirectSpec
    dtype: DType
    images: int
    channels: int
    rows: int
    columns: int
    x_columns: int

    @classmethod
    def of(cls, spec: DirectSpec, dtype: DType, y: Sequence[Index], x: Sequence[Index], guards: Guards) -> Shape:
        return cls(spec, dtype, *map(guards.value, (*y, x[3])))


@dataclass(frozen=True)
class Problem:
    """The scalars of x, of the output and of its gradient have the variables `IMAGE_AXES`.

    Those of a weight have `WEIGHT_AXES`, and those that a weight gradient stores have `PARTIAL_AXES`.
    """

    spec: DirectSpec
    x_shape: tuple[Index, ...]
    y_shape: tuple[Index, ...]  # that of the output, or of its gradient
    x: Node
    other: Node  # the weight, or the output's gradient
    outputs: tuple[Output, ...]
    parts: int | None  # the partial sums of each result, if the kernel leaves any
    guards: Guards
    wide_index: bool

    @property
    def shape(self) -> Shape:
        return Shape.of(self.spec, self.x.dtype, self.y_shape, self.x_shape, self.guards)

    @property
    def work(self) -> Work:
        spec = self.spec
        in_window = spec.rows.taps * spec.columns.taps * spec.terms // spec.packed
        places = self.x_shape[2:] if spec.rows.transposed else self.y_shape[2:]
        return Work(ix.product((*self.y_shape[:2], *places, in_window)))


def require_few(count: Index, guards: Guards) -> None:
    """A kernel counts its pieces of work in 32 bits."""
    if not guards.allows(count, LONGEST // 2):
        raise ScheduleError(f"a convolution has at most {LONGEST // 2} tiles. Convolve its batch in pieces.")


def _variables(names: Sequence[str], shape: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(map(ix.variable, names, shape))


def origin(conv: DirectConv) -> Placement:
    return Placement(_variables(PARTIAL_AXES if conv.spec.is_weight_gradient else IMAGE_AXES, conv.shape))


def convs_in(fusion: Fusion) -> list[DirectConv]:
    return [node for node in fusion.computed if isinstance(node, DirectConv)]


def _used_columns(conv: DirectConv, placements: Sequence[Placement]) -> Index | None:
    """The columns that every store is cut to, as a causal convolution's are."""
    column = ix.variable("column", conv.shape[3])
    shared = (x for x in placements[0].when if all(x in other.when for other in placements))
    lengths = (column - x for x in shared if ix.varies(x) and not ix.varies(column - x))
    return next((n for n in lengths if len(ix.terms(n)) == 1 and ix.nonnegative(n - 1)), None)


def _output(scalars: Scalars, node: Node, buffer: Buffer, placement: Placement) -> Output:
    if not isinstance(node, PartialReduce):
        return scalars.output(node, buffer, placement)
    kept = (0 if n == 1 else i for i, n in zip(placement.at, node.shape[1:], strict=True))
    dest = buffer[scalars.guards.resolve(buffer.address((ix.variable("part", node.shape[0]), *kept)))]
    return Output(dest, scalars.of(node.args[0], placement.at), partial=node.spec)


def problem_of(fusion: Fusion, guards: Guards) -> Problem:
    """Raises ScheduleError, with the reason, unless one kernel can compute the fusion."""
    conv, *others = convs_in(fusion)
    if others:
        raise ScheduleError("a kernel has one convolution.")
    spec, (x, other) = conv.spec, conv.args
    followed = epilogue_placements(fusion, {conv: origin(conv)}, "convolution")
    placements = [followed[node] for node in fusion.writes]
    y_shape = other.shape if spec.is_weight_gradient else conv.shape
    if not spec.is_weight_gradient and (columns := _used_columns(conv, placements)):
        cut, y_shape = ix.variable("column", conv.shape[3]) - columns, (*y_shape[:3], columns)
        placements = [Placement(at, tuple(x for x in when if x != cut)) for at, when in placements]
    scalars = Scalars(fusion.reads, fusion.writes, guards, [conv])
    outputs = tuple(map(functools.partial(_output, scalars), fusion.writes, fusion.writes.values(), placements))
    other_axes = IMAGE_AXES if spec.is_weight_gradient else WEIGHT_AXES
    operands = [scalars.of(x, _variables(IMAGE_AXES, x.shape)), scalars.of(other, _variables(other_axes, other.shape))]
    require_safe_overwrites((read.source for read in reads_in(operands)), outputs, "convolution")
    x_shape, y_shape = (tuple(map(guards.resolve, shape)) for shape in (x.shape, y_shape))
    # Halos reach past the arrays' ends, and their addresses must not overflow either.
    wide = not all(guards.allows(size, LONGEST // 2) for size in fusion.index_bounds(guards))
    partials = [conv] if spec.is_weight_gradient else [x for x in fusion.writes if isinstance(x, PartialReduce)]
    parts = guards.value(partials[0].shape[0]) if partials else None
    return Problem(spec, x_shape, y_shape, operands[0], operands[1], outputs, parts, guards, wide)
