"""A graph of nodes, and the walks and rewrites over it. Every walk is iterative, since graphs are deep."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np

from fusewright.ir import nodes
from fusewright.ir.buffer import Buffer
from fusewright.ir.dtypes import DType, is_narrow
from fusewright.ir.index import Index
from fusewright.ir.nodes import Constant, Map, Node, Primitive

#: The tag of a copy through which no gradient flows.
DETACHED = ("detached",)


def constant(value: Any, dtype: DType) -> Constant:
    with np.errstate(over="ignore"):
        return Constant((), (), dtype, np.array(value, dtype.numpy).tobytes())


def constant_value(node: Constant) -> Any:
    return np.frombuffer(node.data, node.dtype.numpy)[0]


def is_zero(node: Node) -> bool:
    """Whether the node is a constant whose bits are all zero, or a view or a cast of one."""
    source = node
    while isinstance(source, nodes.View | nodes.Cast):
        source = source.args[0]
    return isinstance(source, Constant) and not any(source.data)


def is_map(node: Node, name: str) -> TypeGuard[Map]:
    """Whether the node applies the primitive of this name. The approximate variants of a primitive share its name."""
    return isinstance(node, Map) and node.primitive.name == name


def tag_of(node: Node) -> Hashable:
    """The tag of a copy, or None for any other node."""
    return node.tag if isinstance(node, nodes.Copy) else None


def filled(scalar: Node, shape: Sequence[Index]) -> Node:
    ranked = nodes.Reshape((scalar,), (1,) * len(shape), scalar.dtype)
    return nodes.Broadcast((ranked,), tuple(shape), scalar.dtype)


def viewed(node: Node, leaves: Container[Node] = ()) -> Node:
    """The first node under the node's views that is not a view, or is one of `leaves`."""
    while isinstance(node, nodes.View) and node not in leaves:
        node = node.args[0]
    return node


def depends_on_order(node: Node) -> bool:
    """Whether it combines floats in an order that the schedule chooses, so that its bits may differ between kernels."""
    if isinstance(node, nodes.Reduce):
        return node.dtype.kind in "ft" and node.reduction.combine.name not in ("maximum", "minimum")
    if isinstance(node, nodes.Scatter):
        return node.dtype.kind == "f" and node.mode in ("add", "multiply")
    sums = isinstance(node, nodes.Anchor | nodes.Conv) and not isinstance(node, nodes.PartialReduce)
    return sums and node.dtype.kind == "f"


def cost(node: Node) -> int:
    """Rough count of the instructions that one element takes."""
    if isinstance(node, nodes.Cast) and is_narrow(node.dtype):
        return 4  # rounding, where no one instruction does it
    return node.primitive.cost if isinstance(node, Map) else int(isinstance(node, nodes.Elementwise))


def toposort(roots: Iterable[Node], leaves: Container[Node] = ()) -> list[Node]:
    """Every node that `roots` reach, arguments first. The search includes `leaves` but stops there."""
    order: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded or not node.args or node in leaves:
            order[node] = None
        elif node not in order:
            stack.append((node, True))
            stack += [(arg, False) for arg in reversed(node.args)]
    return list(order)


def rewrite(roots: Iterable[Node], rule: Callable[[Node], Node]) -> dict[Node, Node]:
    """Rebuilds the nodes bottom-up; `rule` sees each node with its arguments already rebuilt."""
    rebuilt: dict[Node, Node] = {}
    for node in toposort(roots):
        rebuilt[node] = rule(node.with_args([rebuilt[arg] for arg in node.args]))
    return rebuilt


def rewritten(roots: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """As `rewrite`, but returns only the new roots, in order."""
    rebuilt = rewrite(roots, rule)
    return [rebuilt[root] for root in roots]


def with_replacements(roots: Sequence[Node], new: Mapping[Node, Node]) -> list[Node]:
    """As `replaced`, but returns only the new roots, in order."""
    rebuilt = replaced(roots, new)
    return [rebuilt[root] for root in roots]


def replaced(
    roots: Sequence[Node], new: Mapping[Node, Node], primitives: Mapping[Node, Primitive] | None = None
) -> dict[Node, Node]:
    """Rebuilds all that the roots reach, with `new` nodes for some, and other `primitives` in some maps."""
    rebuilt: dict[Node, Node] = {}
    for node in toposort(roots, new):
        if node in new:
            rebuilt[node] = new[node]
        elif primitives and node in primitives:
            rebuilt[node] = Map(tuple(rebuilt[arg] for arg in node.args), node.shape, node.dtype, primitives[node])
        else:
            rebuilt[node] = node.with_args([rebuilt[arg] for arg in node.args])
    return rebuilt


@dataclass(frozen=True)
class Graph:
    """A function of `inputs`. `writes` maps an input's position to the value that it ends up holding."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Node, ...]
    writes: Mapping[int, Node] = field(default_factory=dict)
    labels: Mapping[Node, str] = field(default_factory=dict)  # the user's op that each node belongs to
    orders: Mapping[int, Sequence[int]] = field(default_factory=dict)  # some outputs' axes in memory, outermost first
    stored: tuple[Node, ...] = ()  # the nodes that must be materialised

    @property
    def results(self) -> tuple[Node, ...]:
        return (*self.outputs, *self.writes.values())

    @functools.cached_property
    def used(self) -> frozenset[int]:
        """The inputs that are read or written."""
        read = (node.position for node in toposort(self.results) if isinstance(node, nodes.Input))
        return frozenset(read).union(self.writes)

    def rewritten(self, rule: Callable[[Node], Node]) -> Graph:
        return self.with_nodes(rewrite(self.results, rule))

    def with_nodes(self, rebuilt: Mapping[Node, Node]) -> Graph:
        return Graph(
            self.inputs,
            tuple(rebuilt[node] for node in self.outputs),
            {position: rebuilt[node] for position, node in self.writes.items()},
            {new: self.labels[old] for old, new in rebuilt.items() if old in self.labels},
            self.orders,
            tuple(rebuilt[node] for node in self.stored if node in rebuilt),
        )
