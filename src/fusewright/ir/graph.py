"""The graph of primitives.

| op        | args                        | attr             | element at index i                          |
|-----------|-----------------------------|------------------|---------------------------------------------|
| input     |                             | position         | the caller's                                |
| scalar    |                             | symbol name      | a Python number of this call                |
| constant  |                             | its bytes        |                                             |
| iota      |                             | axis             | i[axis]                                     |
| map       | operands of the same shape  | Primitive        | primitive(operands[i])                      |
| cast      | x                           |                  | x[i] converted                              |
| bitcast   | x                           |                  | the bits of x[i]                            |
| check     | ok                          | Failure          | ok[i]; the call fails if it is false        |
| tuple     | three floats of one shape   |                  | their elements as one, for a reduction      |
| field     | x, of tuples                | position         | that one of x[i]                            |
| broadcast | x of the same rank          |                  | axes of length 1 repeat                     |
| permute   | x                           | axes             | as in numpy.transpose                       |
| reshape   | x                           |                  | in row-major order                          |
| slice     | x                           | (starts, steps)  | x[starts + i * steps]                       |
| window    | x, with length 1 at axis + 1 | Window          | x[i[axis] * step + i[axis + 1] * gap, 0]    |
| pad       | x, other                    | starts           | x[i - starts] inside x, else other[i]       |
| copy      | x                           | tag              | x[i], kept apart from x by the planner      |
| gather    | x, a coordinate for each axis |                | x[coordinates[i]]                           |
| scatter   | x, value, mask, coordinates | mode             | x, with value at the coordinates where mask |
| reduce    | x                           | Reduction        | x combined over the axes, which are dropped |
| matmul    | a, b; if grouped, the ends  | MatmulSpec          | the sum over k of a[m, k] * b[k, n]         |
| conv      | two of input, weight, output | Convolution     | the third, or its gradient                  |
| partial   | x, in a matmul's epilogue   | Partial          | x combined over one piece of rows or columns |
| sweep     | q, k, v, and others         | (AttentionSpec, number)  | one result of an attention; see sweep.py    |

Coordinates are always in range. A scatter's mode is "set", whose coordinates are distinct where its mask
holds, or for int64 "max" or "add", which combine the value with what is there. Only the planner makes
windows and partials.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fusewright.ir.buffer import Buffer
from fusewright.ir.dtypes import DType, is_narrow
from fusewright.ir.errors import FusewrightError
from fusewright.ir.index import Index

VIEWS = frozenset({"broadcast", "permute", "reshape", "slice", "window", "copy"})
#: These are never computed again where they are used.
ANCHORS = frozenset({"reduce", "scatter", "matmul", "partial", "sweep"})
#: The tag of a copy through which no gradient flows.
DETACHED = ("detached",)
ELEMENTWISE = frozenset({"map", "cast", "bitcast", "check", "tuple", "field"})


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """An elementwise function: its meaning, its spellings, and its error in units of the last place.

    `spellings` maps (target kind, dtype name) to C, with operands as {0}, {1}, ...
    The dtype is that of the last operand.

    A reduction may combine a batch of single elements more cheaply by taking each of `passes` over them in turn.
    """

    name: str
    reference: Callable[..., Any]
    spellings: Mapping[tuple[str, str], str]
    ulps: float = 0
    cost: int = 1  # rough count of instructions
    flushes: bool = False  # whether a subnormal result may be 0
    passes: tuple[Primitive, ...] = ()

    def __repr__(self) -> str:
        return self.name


class Reduction(NamedTuple):
    combine: Primitive
    identity: Node
    axes: tuple[int, ...]


class Window(NamedTuple):
    axis: int
    step: int
    gap: int


class MatmulSpec(NamedTuple):
    """Groups are runs of a's "rows", each with its own b, or of the "terms", each with its own result.

    With several `parts`, the result has a new first axis, over which it is still to be summed.
    """

    tf32: bool = False
    grouped: str = ""
    split_k: int = 1


class Convolution(NamedTuple):
    """It `makes` the "output" of input and weight, or the "input" or "weight" of the output and the other one."""

    makes: str
    strides: tuple[int, ...]
    padding: tuple[int, ...]  # before each axis; the shapes settle what comes after
    dilations: tuple[int, ...]
    groups: int
    tf32: bool


class Partial(NamedTuple):
    combine: Primitive
    identity: Node
    along: str  # "row" or "column"


class InOrder(NamedTuple):
    """The tag of a copy whose axes lie in memory in this order, outermost first."""

    axes: tuple[int, ...]
    pitch: Index | None = None  # the room for the innermost axis, if it has more than its length


class Failure(NamedTuple):
    error: type[FusewrightError]
    message: str


class Node:
    """An immutable value. Equal nodes are one object, so they hash and compare by identity."""

    __slots__ = ("__weakref__", "args", "attr", "dtype", "op", "shape")
    op: str
    args: tuple[Node, ...]
    shape: tuple[Index, ...]
    dtype: DType
    attr: Any

    def __new__(cls, op: str, args: Sequence[Node], shape: Sequence[Index], dtype: DType, attr: Any = None) -> Node:
        # Ids, not nodes: a key that kept its arguments alive would free a long chain recursively.
        key = (op, tuple(map(id, args)), tuple(shape), dtype, attr)
        node = _INTERNED.get(key)
        if node is None:
            node = super().__new__(cls)
            node.op, node.args, node.shape, node.dtype, node.attr = op, tuple(args), tuple(shape), dtype, attr
            _INTERNED[key] = node  # only once it is whole, since other threads may find it
        return node

    def __repr__(self) -> str:
        return f"{self.attr if self.op == 'map' else self.op} {self.dtype}{list(self.shape)}"

    def with_args(self, args: Sequence[Node]) -> Node:
        return self if tuple(args) == self.args else Node(self.op, args, self.shape, self.dtype, self.attr)


_INTERNED: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()


def constant(value: Any, dtype: DType) -> Node:
    with np.errstate(over="ignore"):
        return Node("constant", (), (), dtype, np.array(value, dtype.numpy).tobytes())


def constant_value(node: Node) -> Any:
    return np.frombuffer(node.attr, node.dtype.numpy)[0]


def filled(scalar: Node, shape: Sequence[Index]) -> Node:
    ranked = Node("reshape", (scalar,), (1,) * len(shape), scalar.dtype)
    return Node("broadcast", (ranked,), shape, scalar.dtype)


def viewed(node: Node) -> Node:
    """What lies under all of the node's views."""
    while node.op in VIEWS:
        node = node.args[0]
    return node


def depends_on_order(node: Node) -> bool:
    """Whether it combines floats in an order that the schedule chooses, so that its bits may differ between kernels."""
    if node.op == "reduce":
        return node.dtype.kind in "ft" and node.attr.combine.name not in ("maximum", "minimum")
    return node.op in ("matmul", "conv", "sweep") and node.dtype.kind == "f"


def cost(node: Node) -> int:
    """Rough count of the instructions that one element takes."""
    if node.op == "cast" and is_narrow(node.dtype):
        return 4  # rounding, where no one instruction does it
    return node.attr.cost if node.op == "map" else int(node.op in ELEMENTWISE)


def toposort(roots: Iterable[Node], leaves: Container[Node] = ()) -> list[Node]:
    """Every node that `roots` reach, arguments first. The search includes `leaves` but stops there."""
    order: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded or node in leaves:
            order[node] = None
        elif node not in order:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return list(order)


def rewrite(roots: Iterable[Node], rule: Callable[[Node], Node]) -> dict[Node, Node]:
    """Rebuild bottom-up; `rule` sees each node with its arguments already rebuilt."""
    rebuilt: dict[Node, Node] = {}
    for node in toposort(roots):
        rebuilt[node] = rule(node.with_args([rebuilt[arg] for arg in node.args]))
    return rebuilt


def replaced(
    roots: Sequence[Node], new: Mapping[Node, Node], primitives: Mapping[Node, Primitive] | None = None
) -> dict[Node, Node]:
    """Each of the roots, with these nodes in place of some that it reaches, and these primitives in some others."""
    rebuilt: dict[Node, Node] = {}
    for node in toposort(roots, new):
        if node in new:
            rebuilt[node] = new[node]
        elif primitives and node in primitives:
            rebuilt[node] = Node(node.op, [rebuilt[arg] for arg in node.args], node.shape, node.dtype, primitives[node])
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
    stored: tuple[Node, ...] = ()  # what must not be computed again where it is used

    @property
    def results(self) -> tuple[Node, ...]:
        return (*self.outputs, *self.writes.values())

    @functools.cached_property
    def used(self) -> frozenset[int]:
        """The inputs that are read or written."""
        return frozenset(node.attr for node in toposort(self.results) if node.op == "input").union(self.writes)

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
