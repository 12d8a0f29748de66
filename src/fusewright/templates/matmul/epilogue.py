"""A GPU's epilogue, in two parts: up to the totals' first rounding, and from there on in vectors of columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import cost, replaced, toposort
from fusewright.ir.nodes import Cast, Node
from fusewright.ir.scalars import Round
from fusewright.kernel.ir import varying
from fusewright.ops.linalg import accumulator
from fusewright.templates.matmul.lanes import in_vectors, is_uniform, piece
from fusewright.templates.matmul.problem import Output, Problem, reads_in, total

_WIDEST = 8
#: What comes before the rounding is spelled out for each register, while the tensor cores wait.
_MOST_BEFORE_ROUNDING, _BEFORE_ROUNDING = 8, {"read", "constant", "scalar", "map", "cast"}


class Epilogue(NamedTuple):
    """Each product's `roundings`, if there are any, make 16-bit floats of its `totals`, a pair of columns at a time.

    The outputs start from what is then `held` of each product. Their columns are cut into vectors of `width`.
    """

    totals: DType
    roundings: tuple[Node, ...]
    held: tuple[DType, ...]
    outputs: tuple[Output, ...]
    width: int

    @property
    def values(self) -> list[Node]:
        return [node for output in self.outputs for node in (*output.dest.args, *output.scalars[1:])]

    @property
    def instructions(self) -> float:
        """For each element, roughly."""
        work = sum(1 if isinstance(node, Round) else cost(node) for node in toposort(self.values))
        return work / 2 + 2 + 6 * len(self.outputs) / self.width

    @property
    def moved(self) -> int:
        """Bytes for each element."""
        accesses = reads_in([*self.values, *(output.dest for output in self.outputs)])
        return sum(read.dtype.itemsize for read in accesses if {"row", "vector"} <= ix.variables(read.attr.at[0]))


def _rounding(own: Node, scalars: Sequence[Node], problem: Problem) -> Node | None:
    """The cast to 16 bits that every use of a total goes through, if little comes before it."""
    casts = (node for node in toposort(scalars) if isinstance(node, Cast) and node.dtype in (dt.float16, dt.bfloat16))
    found = next((node for node in casts if own in toposort([node])), None)
    if found is None or own in toposort(scalars, [found]):
        return None
    before = [node for node in toposort(found.args) if node is not own]
    if sum(map(cost, before)) > _MOST_BEFORE_ROUNDING or not {node.op for node in before} <= _BEFORE_ROUNDING:
        return None
    reads = reads_in([in_vectors([found], "column", problem.columns, 2, problem.guards)[found]])
    by_columns = [read for read in reads if not is_uniform(read)]
    has_pairs = not by_columns or ix.content(problem.guards.resolve(problem.columns)) % 2 == 0
    is_simple = all(piece(read, 2) and not varying([read], "row") for read in by_columns)
    return found if has_pairs and is_simple and not any(read.attr.when for read in reads) else None


def epilogue_of(problem: Problem) -> Epilogue:
    """The vectors are as wide as some store can take whole."""
    guards, columns, totals = problem.guards, problem.columns, accumulator(problem.left.dtype)
    stores = [output.dest for output in problem.outputs if not output.partial]
    narrowest = min((dest.dtype.itemsize for dest in stores), default=1)
    width = guards.assume_multiple(columns, min(_WIDEST, VECTOR_BYTES // narrowest))
    scalars = [node for output in problem.outputs for node in output.scalars]
    found = [_rounding(total(number, totals), scalars, problem) for number in range(len(problem.rights))]
    roundings = [node for node in found if node and all(found)]
    held = tuple(node.dtype for node in roundings) or (totals,) * len(found)
    later = replaced(scalars, {node: total(number, node.dtype) for number, node in enumerate(roundings)})
    while True:
        cut = in_vectors([later[node] for node in scalars], "column", columns, width, guards)
        new = {node: cut[later[node]] for node in scalars}
        if width == 1 or not stores or any(piece(new[dest], width) == width for dest in stores):
            break
        width //= 2
    outputs = (Output(new[x.dest], new[x.value], x.predicate and new[x.predicate], x.partial) for x in problem.outputs)
    pairs = in_vectors(roundings, "column", columns, 2, guards)
    return Epilogue(totals, tuple(pairs[node] for node in roundings), held, tuple(outputs), width)
