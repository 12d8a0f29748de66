"""The sweep: attention's one primitive, which visits the scores of a grid [batch, heads, queries, keys] tile by tile.

Each query, or each key, is a row that the sweep owns. The other side streams past it, and the results add up along
the way. The forward pass is one sweep, and the backward pass one for each side.

A node's arguments are the factors q, k, v and perhaps the output's cotangent, and then other arrays. Its attr is the
`AttentionSpec`, and the number of its own result. The maths is in scalars:
nodes of shape (), which besides constants and the
elementwise primitives may be:

| op      | attr                     | value                                   |
|---------|--------------------------|-----------------------------------------|
| given   | a name                   | one of those below                      |
| element | an argument's position   | its element at the coordinates in args  |

While a sweep is built, an element's attr is the array's node itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir.graph import constant, rewrite, toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Anchor, Node


class Given(Node, op="given"):
    """A scalar that the attention kernel provides, such as the score."""

    name: str


class Element(Node, op="element"):
    """An element of one of the attention's arrays, at the coordinates that are its arguments."""

    #: The position of the array among the attention's arguments, or the array itself while the spec is being built.
    array: int | Node

    @property
    def position(self) -> int:
        assert isinstance(self.array, int)
        return self.array

    @property
    def source(self) -> Node:
        assert isinstance(self.array, Node)
        return self.array


class Attention(Anchor, op="sweep"):
    """One result of an attention kernel. The arguments are q, k, v, perhaps dO, and then other arrays."""

    spec: AttentionSpec
    result: int


def given(name: str, dtype: dt.DType) -> Node:
    return Given((), (), dtype, name)


#: The sequence, the query's head, and the query's and the key's places in their sequences.
B, H, I, J = PLACES = tuple(given(name, dt.int32) for name in "bhij")  # noqa: E741
#: q[i] . k[j]; the cotangent[i] . v[j]; exp(gain * (logit - peak)); and a finished row's greatest logit and its sum
#: of weights. A row with no keys has a peak of -inf.
SCORE, DP, WEIGHT, ROW_MAX, ROW_SUM = (
    given(name, dt.float32) for name in ("score", "slope", "weight", "peak", "total")
)
#: Whether the lengths, the band and the mask all keep a score. Of a finished row, whether it lies within its length.
KEPT = given("kept", dt.bool_)
#: The coordinate along an axis of length 1.
ZERO = constant(0, dt.int32)

QUERY, KEY, VALUE, COTANGENT = range(4)
#: Which scores a mask keeps is known in advance for squares of this side: ANY_KEPT of them, and whether it has PARTIAL.
MASK_BLOCK, ANY_KEPT, PARTIAL = 64, 1, 2
#: Of a sequence, so that no sum of two places overflows.
LONGEST = 2**30 - 2**10
WIDEST = 256


class Result(NamedTuple):
    """For each row, from its kept scores' `value`:

    "weighted"    the sum of value times the streamed `factor`'s rows, times `finish`; 0 beyond the length
    "sum", "max"  of the value, which is 0 where a score is not kept; the maximum starts from 0
    "each"        the value itself, for all of the grid
    "row"         `finish`

    Only "weighted" and "each" may be narrower than float32.
    """

    kind: Literal["weighted", "sum", "max", "each", "row"]
    dtype: dt.DType
    value: Node | None = None
    finish: Node | None = None
    factor: int = 0


class AttentionSpec(NamedTuple):
    """Pairs are the queries' and the keys'. Lengths, starts and the band depend on b alone."""

    grid: tuple[Index, ...]
    group: int  # the heads of queries that share one of keys
    lengths: tuple[Node | None, Node | None]  # None for all of the grid
    starts: tuple[Node | None, Node | None]  # where a sequence begins, if all lie end to end in one
    pages: tuple[Node, ...]  # if k and v are pools, the page that holds key j in each
    window: tuple[Node | None, Node | None]  # the least and the greatest j - i
    mask: Node | None = None
    block_mask: Node | None = None  # what is known of the mask in the square around (i, j)
    side: int = 0  # that is owned: 0 for the queries
    logit: Node | None = None  # if it takes a softmax
    gain: Node | None = None  # positive, and the same everywhere
    results: tuple[Result, ...] = ()
    joined: bool = False  # whether a group's heads share a tile; the keys' results are then sums over them
    split_kv: int = 1  # with several, the streamed side is divided, and each result has a new first axis

    @property
    def own(self) -> Node:
        return (I, J)[self.side]

    @property
    def streamed(self) -> Node:
        return (J, I)[self.side]

    def mapped(self, rule: Callable[[Node], Node]) -> AttentionSpec:
        """With each scalar rebuilt bottom-up."""
        new = rewrite(scalars_in(self), rule)

        def rebuilt(item: Any) -> Any:
            if not isinstance(item, tuple):
                return new[item] if isinstance(item, Node) else item
            return getattr(type(item), "_make", tuple)(map(rebuilt, item))

        sweep: AttentionSpec = rebuilt(self)
        return sweep


def scalars_in(item: Any) -> list[Node]:
    if isinstance(item, tuple | list):
        return [node for part in item for node in scalars_in(part)]
    return [item] * isinstance(item, Node)


def givens_in(scalars: Iterable[Node]) -> set[Node]:
    return {node for node in toposort(scalars) if isinstance(node, Given)}


def factor_count(sweep: AttentionSpec) -> int:
    """Only a sweep that needs the cotangent has it."""
    weighs_it = any(result.factor == COTANGENT for result in sweep.results)
    return 3 + (weighs_it or DP in givens_in(scalars_in(sweep)))


def opened(node: Attention, spelled: Callable[[Index], Index]) -> AttentionSpec:
    """The node's spec with arrays in its elements, as while it was built, and `spelled` applied to its grid."""

    def with_array(scalar: Node) -> Node:
        if not isinstance(scalar, Element):
            return scalar
        return Element(scalar.args, (), scalar.dtype, node.args[scalar.position])

    return node.spec._replace(grid=tuple(map(spelled, node.spec.grid))).mapped(with_array)
