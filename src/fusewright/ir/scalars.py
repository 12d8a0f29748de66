"""The nodes that only exist inside a kernel, where each node is one scalar of shape ().

A condition is an index that must be below 0. The arguments of `Read`, `IndexValue` and `Holds` are the `Bind` nodes
whose names their indices mention.
"""

from __future__ import annotations

from typing import Generic, TypeVar

from fusewright.ir.dtypes import DType
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node

Source = TypeVar("Source")


class Read(Node, Generic[Source], op="read"):
    """An element of a buffer, or of a stage that has none yet. It is 0 unless each condition in `when` holds."""

    source: Source
    at: tuple[Index, ...]
    when: tuple[Index, ...]


class IndexValue(Node, op="index"):
    """An index as a number."""

    index: Index


class Holds(Node, op="holds"):
    """Whether all of the conditions hold."""

    conditions: tuple[Index, ...]


class NarrowIndex(IndexValue):
    """An index that a template knows to fit 32 bits, whatever the size of its arrays."""


class NarrowHolds(Holds):
    """Conditions that a template knows to fit 32 bits."""


class Variable(Node, op="variable"):
    """A scalar that an earlier statement computed."""

    name: str


class Bind(Node, op="bind"):
    """Its argument, which indices may then use under this name."""

    name: str


class Round(Node, op="round"):
    """Its float32 argument rounded to a narrow float, as a float32."""

    narrow: DType


class Shuffle(Node, op="shuffle"):
    """Its argument in the lane whose number differs from this one's in `bit`."""

    bit: Index


class Accumulator(Node, op="accumulator"):
    """In a template's epilogue, an element of the accumulator of one of its matmuls."""

    number: int
