"""Which arrays a GPU can load a tile at a time, just as they lie."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.code import TensorMap
from fusewright.ir.errors import ScheduleError
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read
from fusewright.ir.target import LINE_BYTES
from fusewright.templates.attention.problem import Problem
from fusewright.templates.matmul.problem import Scalars, reads_in

_PLACES = ("at.b", "at.h", "at.i", "at.j")
#: More arrays of scores would leave the factors too little room.
_MOST_STAGED = 2


class Strided(NamedTuple):
    """Four axes, of which the last is consecutive and the others are aligned. A stride is 0 where an axis repeats."""

    buffer: Buffer
    offset: Index
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]  # of the first three

    def tensor_map(self, height: int) -> TensorMap:
        """An axis that repeats has one element."""
        size, outer = self.buffer.dtype.itemsize, list(zip(self.shape, self.strides, strict=False))[::-1]
        shape = (self.shape[3], *(length if stride != 0 else 1 for length, stride in outer))
        strides = (1, *(stride or VECTOR_BYTES // size for _, stride in outer))
        return TensorMap(self.buffer, self.offset, shape, strides, (LINE_BYTES // size, height), False)


def _strided(read: Node, names: Sequence[str], shape: Sequence[Index], guards: Guards) -> Strided | None:
    (buffer, (address,), _), whole = read.attr, VECTOR_BYTES // read.dtype.itemsize
    *strides, last = (ix.slope(address, name) for name in names)
    steps = [stride for stride in strides if stride is not None and ix.nonnegative(stride)]
    is_consecutive = (last == 1 or shape[3] == 1) and len(steps) == 3 and (steps[2] != 0 or shape[2] == 1)
    if read.args or buffer.alignment < VECTOR_BYTES or not is_consecutive:
        return None
    offset = ix.substitute(address, dict.fromkeys(names, 0))
    if not all(guards.assume_multiple(x, whole) == whole for x in (*steps, offset)):
        return None
    return Strided(buffer, guards.resolve(offset), tuple(shape), tuple(map(guards.resolve, steps)))


def strided(factor: Node, reads: Mapping[Node, Buffer], guards: Guards) -> Strided | None:
    """A factor whose last vector is not whole must have room after it, since threads may copy that."""
    try:
        read = Scalars(reads, [factor], guards).of(factor, list(map(ix.variable, _PLACES, factor.shape)))
    except ScheduleError:  # it has too many views to inline
        return None
    if not isinstance(read, Read) or read.attr.when:
        return None
    is_whole = guards.value(factor.shape[3]) * factor.dtype.itemsize % VECTOR_BYTES == 0
    return _strided(read, _PLACES, factor.shape, guards) if is_whole or read.attr.source.spare != 0 else None


def staged(problem: Problem) -> dict[Node, Strided]:
    """The reads of an element for each score, as of a bias, that can come through shared memory with each step."""
    guards, grid = problem.guards, problem.sweep.grid

    def covers(condition: Index) -> bool:
        """Whether it holds for all of the grid."""
        limits = ((ix.open_variable(_PLACES[axis]) - condition, grid[axis]) for axis in (2, 3))
        return any(not ix.varies(limit) and guards.at_most(extent, limit) for limit, extent in limits)

    def found() -> dict[Node, Strided]:
        reads = reads_in(problem.inlined(problem.per_score, per_score=True))
        boxed = {x: _strided(x, _PLACES, grid, guards) for x in reads if all(map(covers, x.attr.when))}
        return dict([(read, box) for read, box in boxed.items() if box][:_MOST_STAGED])

    found()  # what it guards changes how the reads are spelled
    return found()
