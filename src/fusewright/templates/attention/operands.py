"""Which of an attention's arrays a GPU can load a tile at a time, just as they lie in memory."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, Buffer
from fusewright.ir.errors import ScheduleError
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read
from fusewright.kernel.ir import Element, reads_in
from fusewright.kernel.tma import StridedArray, strided_array
from fusewright.templates.attention.outputs import AXES
from fusewright.templates.attention.problem import COORDINATES, Problem, operand_element
from fusewright.templates.scalars import Scalars

#: More arrays of scores would leave the operands too little shared memory.
_MOST_STAGED = 2


def operand_array(operand: Node, reads: Mapping[Node, Buffer], guards: Guards) -> StridedArray | None:
    """An operand whose last vector is not whole must have room after it, since threads may copy that."""
    try:
        read = operand_element(Scalars(reads, [operand], guards), operand)
    except ScheduleError:  # it has too many views to inline
        return None
    is_whole = guards.value(operand.shape[3]) * operand.dtype.itemsize % VECTOR_BYTES == 0
    if not isinstance(read, Read) or read.when or not (is_whole or read.source.spare != 0):
        return None
    return strided_array(read, dict(zip(AXES[::-1], operand.shape[::-1], strict=True)), guards)


def staged_arrays(problem: Problem) -> dict[Node, StridedArray]:
    """The reads of one element for each score, as of a bias, that can come through shared memory with each step."""
    guards, extents = problem.guards, dict(reversed(list(zip(COORDINATES.values(), problem.spec.grid, strict=True))))

    def array_of(read: Element) -> StridedArray | None:
        """Along a packed side, the grid counts the tokens of all sequences, so the array's own length is the limit."""
        own = dict(extents)
        for condition in read.when:
            for name, start in zip("ij", problem.spec.starts, strict=False):
                if not ix.varies(limit := ix.open_variable(name) - condition):
                    own[name] = guards.minimum(own[name], limit) if start else own[name]
                    if guards.at_most(own[name], limit):
                        break
            else:
                return None
        return strided_array(read, own, guards)

    def found() -> dict[Node, StridedArray]:
        reads = reads_in(problem.inlined(problem.per_score, per_score=True))
        arrays = {read: array_of(read) for read in reads}
        return dict([(read, array) for read, array in arrays.items() if array][:_MOST_STAGED])

    found()  # what it guards changes how the reads are spelled
    return found()
