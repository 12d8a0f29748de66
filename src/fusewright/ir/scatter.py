"""The primitives that combine the values that share a target. Each does so in an order that the plan fixes.

A `mode` names the primitive that combines two values. The values are in the dtype that they are combined in.
"""

from __future__ import annotations

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.graph import constant
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Constant, Scatter, TemplateOp

MODES = ("add", "multiply", "maximum", "minimum")
#: A sparse scatter has at least this many elements for each of its values.
_SPARSE = 4


class ScatterReduce(Scatter, TemplateOp, op="scatter_reduce"):
    """A scatter whose coordinates may repeat. Each element of x is combined with its values, and rounded once."""


class SegmentReduce(TemplateOp, op="segment_reduce"):
    """The arguments are x, starts and ends. It is x[i[0], starts[i[1]] : ends[i[1]], i[2]], combined.

    The segments are in order, and do not overlap. The planner may add arguments like x, each with a row for every
    `chunk` rows of the one before. That row holds their partial result, if they all belong to one segment.
    """

    mode: str
    chunk: int
    is_serial: bool  # whether each segment's rows must be combined one after another


class BinReduce(TemplateOp, op="bin_reduce"):
    """The arguments are x and keys. It is each x[i[0], j] with keys[i[0], j] == i[1], combined.

    Only the planner makes it, where a row of the result fits in shared memory.
    """

    mode: str


def is_sparse(node: Scatter, guards: Guards) -> bool:
    """Whether it has so few values that it should visit only the elements that get one."""
    return guards.prefers(_SPARSE * ix.product(node.args[1].shape), ix.product(node.shape))


def combined_dtype(dtype: dt.DType) -> dt.DType:
    """The dtype in which values are combined, which has at least 32 bits."""
    return dt.compute_dtype(dtype) if dtype.kind == "f" or dtype.bits >= 32 else dt.int32


def identity(mode: str, dtype: dt.DType) -> Constant:
    """The result for no values. That of a sum is -0.0, since adding 0.0 would change the sign of a zero."""
    least, greatest = dt.limits(dtype)
    return constant({"add": -0.0, "multiply": 1, "maximum": least, "minimum": greatest}[mode], dtype)
