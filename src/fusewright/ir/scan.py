"""The scan primitive: the running combination of a tuple of arrays along one axis, by an associative function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from fusewright.ir.attention import given
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import cost, toposort
from fusewright.ir.nodes import Map, Node, TemplateOp

T = TypeVar("T")


def operands(dtypes: Sequence[DType]) -> tuple[list[Node], list[Node]]:
    """The scalars for the two tuples that a scan's function combines. The left one comes first in the scan's order."""
    left, right = ([given(f"{side}{at}", dtype) for at, dtype in enumerate(dtypes)] for side in ("left", "right"))
    return left, right


class ScanSpec(NamedTuple):
    """`combine` has a scalar for each member of the tuple. It is made of constants, `operands` and elementwise ops."""

    combine: tuple[Node, ...]
    axis: int
    reverse: bool = False
    batch_invariant: bool = False  # whether the order of combination may depend only on the axis's length

    @property
    def dtypes(self) -> list[DType]:
        return [scalar.dtype for scalar in self.combine]

    @property
    def cost(self) -> int:
        return sum(map(cost, toposort(self.combine)))

    @property
    def rounds(self) -> bool:
        """Whether the order of combination can change the result's bits."""
        floats = (node for node in toposort(self.combine) if isinstance(node, Map) and node.dtype.kind == "f")
        return any(node.primitive.name not in ("where", "maximum", "minimum") for node in floats)


def evaluated(scalars: Sequence[Node], known: dict[Node, T], step: Callable[[Node, list[T]], T]) -> list[T]:
    """The scalars' values in any domain. `step` computes a node that is not `known` from its arguments' values."""
    values = dict(known)
    for node in toposort(scalars, known):
        if node not in known:
            values[node] = step(node, [values[arg] for arg in node.args])
    return [values[scalar] for scalar in scalars]


def bound(spec: ScanSpec, left: Sequence[T], right: Sequence[T]) -> dict[Node, T]:
    """The value of each operand of the spec's function."""
    lefts, rights = operands(spec.dtypes)
    return dict(zip((*lefts, *rights), (*left, *right), strict=True))


class Scan(TemplateOp, op="scan"):
    """One member of x[0] . x[1] ... x[i] along the axis, where x is the tuple of the arguments, which have its shape.

    The function needs no identity. With `reverse`, it is x[n - 1] . x[n - 2] ... x[i].
    """

    spec: ScanSpec
    result: int

    @property
    def call(self) -> Hashable:
        return self.args, self.spec
