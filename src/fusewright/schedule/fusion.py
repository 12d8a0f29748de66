"""The part of a graph that one schedule computes."""

import collections
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from fusewright.ir import index as ix
from fusewright.ir.axes import varying_axes
from fusewright.ir.buffer import Buffer, dense_strides
from fusewright.ir.graph import toposort, viewed
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Check, Map, Node, Reduce, View

_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_REDUCTIONS |= {"bitwise_and": "all", "bitwise_or": "any"}


def op_name(node: Node) -> str:
    if isinstance(node, Reduce):
        return _REDUCTIONS.get(node.reduction.combine.name, node.reduction.combine.name)
    return node.primitive.name if isinstance(node, Map) else node.op


@dataclass(frozen=True)
class Fusion:
    """Everything between the nodes that are read from memory and those that are written to it."""

    reads: Mapping[Node, Buffer]
    writes: Mapping[Node, Buffer]
    labels: Mapping[Node, str] = field(default_factory=dict)  # the user's op that each node belongs to

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return toposort(self.writes, self.reads)

    @functools.cached_property
    def computed(self) -> list[Node]:
        """The nodes that are not read from memory."""
        return [node for node in self.nodes if node not in self.reads]

    @functools.cached_property
    def names(self) -> dict[Node, str]:
        """Each node's name: its buffer's or its op's, numbered from the second on. A view's extends its source's."""
        seen: collections.Counter[str] = collections.Counter()
        names: dict[Node, str] = {}
        sources: dict[Node, str] = {}
        for node in self.nodes:
            is_view = isinstance(node, View) and node not in self.reads
            own = self.reads[node].name if node in self.reads else op_name(node)
            name = f"{sources[node.args[0]]}.{own}" if is_view else own
            seen[name] += 1
            names[node] = name if seen[name] == 1 else f"{name}_{seen[name]}"
            sources[node] = sources[node.args[0]] if is_view else names[node]
        return names

    @functools.cached_property
    def store_names(self) -> dict[Node, str]:
        """Each store's name: its buffer's, with ".new" added if the buffer is an input."""
        names: dict[Node, str] = {}
        for node, buffer in self.writes.items():
            name = buffer.name if buffer.name.startswith(("out", "tmp")) else f"{buffer.name}.new"
            while name in (*names.values(), *(self.names[read] for read in self.reads if read in self.names)):
                name += ".new"
            names[node] = name
        return names

    @functools.cached_property
    def varying(self) -> dict[Node, set[int]]:
        return varying_axes(self.nodes, self.reads)

    @functools.cached_property
    def checked(self) -> set[Node]:
        """The checks that the fusion runs, and the nodes that depend on one."""
        found: set[Node] = set()
        for node in self.computed:
            if isinstance(node, Check) or not found.isdisjoint(node.args):
                found.add(node)
        return found

    def index_bounds(self, guards: Guards) -> list[Index]:
        """Upper bounds on the fusion's indices: each value's size, and each buffer's span."""
        sizes = [ix.product(shape) for shape in dict.fromkeys(node.shape for node in self.nodes)]
        for buffer in (*self.reads.values(), *self.writes.values()):
            steps = [stride if guards.value(stride) >= 0 else -stride for stride in buffer.strides]
            sizes.append(buffer.size if buffer.strides == dense_strides(buffer.shape) else ix.dot(buffer.shape, steps))
        return sizes

    def overwrites(self, node: Node) -> bool:
        """Whether a written node goes to memory that the fusion also reads."""
        return self.writes[node] in self.reads.values()

    def operand(self, node: Node) -> Buffer | None:
        """The memory that holds the node already, or that it is only a view of."""
        return self.reads.get(viewed(node, self.reads))
