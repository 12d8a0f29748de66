"""The part of a graph that one kernel computes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import VIEWS, Node, toposort


@dataclass(frozen=True)
class Fusion:
    """Everything between the nodes that are read from memory and those that are written to it."""

    reads: Mapping[Node, Buffer]
    writes: Mapping[Node, Buffer]
    labels: Mapping[Node, str] = field(default_factory=dict)  # the user's op that each node belongs to

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return toposort(self.writes, self.reads)

    def operand(self, node: Node) -> Buffer | None:
        """The memory that holds the node already, or that it is only a view of."""
        while node not in self.reads and node.op in VIEWS:
            node = node.args[0]
        return self.reads.get(node)
