"""The attention primitive, which visits the scores of a grid [batch, heads, queries, keys] tile by tile.

As in FlashAttention, a block keeps a tile of one side's rows, and loops over the other side. The forward pass and the
dQ kernel keep the queries, and the dK/dV kernel keeps the keys. `AttentionSpec` says what is computed for each score
and for each finished row. It does so in scalars: nodes of shape () that are constants, elementwise primitives,
`Given` values or an `Element` of an argument.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal, NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir.graph import constant, rewrite, toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node, TemplateOp


class Given(Node, op="given"):
    """A scalar that a template's kernel provides, such as attention's score."""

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


class Attention(TemplateOp, op="attention"):
    """One result of an attention kernel. The arguments are q, k, v, perhaps dO, and then other arrays."""

    spec: AttentionSpec
    result: int

    @property
    def call(self) -> Hashable:
        return self.args, self.spec


class DecodeAttention(Attention, op="decode_attention"):
    """An attention of a few queries that the planner has given to the decode template. It needs no block mask."""


def given(name: str, dtype: dt.DType) -> Node:
    return Given((), (), dtype, name)


#: The coordinates of a score: the sequence, the query's head, and the query's and the key's positions.
B, H, I, J = PLACES = tuple(given(name, dt.int32) for name in "bhij")  # noqa: E741
#: SCORE is q[i] . k[j], DP is dO[i] . v[j], and WEIGHT is exp(gain * (logit - row max)). ROW_MAX and ROW_SUM are the
#: online softmax's results for a finished row. A row with no keys has a ROW_MAX of -inf. Saved files hold these names.
SCORE, DP, WEIGHT, ROW_MAX, ROW_SUM = (
    given(name, dt.float32) for name in ("score", "slope", "weight", "peak", "total")
)
#: Whether the lengths, the sliding window and the mask all keep a score. For a finished row, whether it is in range.
KEPT = given("kept", dt.bool_)
#: The coordinate along an axis of length 1.
ZERO = constant(0, dt.int32)

QUERY, KEY, VALUE, COTANGENT = range(4)
#: The block mask has flags for each block of this side: ANY_KEPT if it keeps a score, and PARTIAL if it drops one.
MASK_BLOCK, ANY_KEPT, PARTIAL = 64, 1, 2
#: With this limit, no sum of two positions overflows an int32.
MAX_SEQUENCE_LENGTH = 2**30 - 2**10
MAX_HEAD_SIZE = 256
#: With at most this many queries, attention is bound by the bandwidth or the latency of memory.
FEW_QUERIES = 16


class Result(NamedTuple):
    """One output of an attention kernel. Its `kind` says what each row gets from the `value` of its kept scores:

    "weighted"    the sum of value times the rows of operand number `factor`, times `finish`; 0 out of range
    "sum", "max"  of the value, which is 0 where a score is not kept; the maximum starts from 0
    "each"        the value itself, for all of the grid
    "row"         `finish`

    Only "weighted" and "each" may be narrower than float32. A kernel that keeps the keys may also weigh K itself, with
    the value of its dK. That result is dQ, which has a row for each query, and which blocks share.
    """

    kind: Literal["weighted", "sum", "max", "each", "row"]
    dtype: dt.DType
    value: Node | None = None
    finish: Node | None = None
    factor: int = 0


class AttentionSpec(NamedTuple):
    """What an attention kernel computes. A pair has the queries' value and the keys'.

    The lengths, the starts and the window depend on b alone. After the pair of `starts` may come one for each of q, k,
    v and dO. An operand that has one lies in another way than its side's results, and may have gaps.
    """

    grid: tuple[Index, ...]
    group: int  # how many query heads share one key head
    lengths: tuple[Node | None, Node | None]  # None for all of the grid
    starts: tuple[Node | None, ...]  # where a sequence begins, if they are packed end to end
    pages: tuple[Node, ...]  # if k and v are pools, the page that holds key j in each
    window: tuple[Node | None, Node | None]  # the sliding window: the least and the greatest j - i
    mask: Node | None = None
    block_mask: Node | None = None  # the flags of the block around (i, j)
    side: int = 0  # which rows a block keeps: 0 for the queries, and 1 for the keys
    logit: Node | None = None  # the input of the softmax, if there is one
    gain: Node | None = None  # a factor inside the softmax's exp, which is positive and the same everywhere
    results: tuple[Result, ...] = ()
    joined: bool = False  # whether a group's heads share a tile; the keys' results are then taken over them all
    split_kv: int = 1  # above 1, the keys are split among blocks, and each result has a new first axis

    @property
    def own(self) -> Node:
        return (I, J)[self.side]

    @property
    def streamed(self) -> Node:
        return (J, I)[self.side]

    def own_start(self, operand: int) -> Node | None:
        """Where a sequence begins in an operand that has its own start. Rows outside the sequences may not exist."""
        return self.starts[2 + operand] if self.starts[2:] else None

    def start_in(self, operand: int) -> Node | None:
        return self.own_start(operand) or self.starts[operand in (KEY, VALUE)]

    def is_shared(self, result: Result) -> bool:
        """Whether the result is the dQ of a single-pass backward kernel."""
        return self.side == 1 and result.kind == "weighted" and result.factor == KEY

    def around(self, result: Result) -> AttentionSpec:
        """The spec of a kernel whose blocks keep this result's rows."""
        return self._replace(side=0, joined=False) if self.is_shared(result) else self

    def mapped(self, rule: Callable[[Node], Node]) -> AttentionSpec:
        """The spec with each scalar rewritten bottom-up by `rule`."""
        new = rewrite(scalars_in(self), rule)

        def rebuilt(item: Any) -> Any:
            if not isinstance(item, tuple):
                return new[item] if isinstance(item, Node) else item
            return getattr(type(item), "_make", tuple)(map(rebuilt, item))

        spec: AttentionSpec = rebuilt(self)
        return spec


def scalars_in(item: Any) -> list[Node]:
    if isinstance(item, tuple | list):
        return [node for part in item for node in scalars_in(part)]
    return [item] if isinstance(item, Node) else []


def givens_in(scalars: Iterable[Node]) -> set[Node]:
    return {node for node in toposort(scalars) if isinstance(node, Given)}


def operand_count(spec: AttentionSpec) -> int:
    """3 for q, k and v, or 4 if the kernel needs dO too."""
    weighs_cotangent = any(result.factor == COTANGENT for result in spec.results)
    return 4 if weighs_cotangent or DP in givens_in(scalars_in(spec)) else 3


def opened(node: Attention, resolve: Callable[[Index], Index]) -> AttentionSpec:
    """The node's spec with arrays in its elements, as while it was built, and `resolve` applied to its grid."""

    def with_array(scalar: Node) -> Node:
        if not isinstance(scalar, Element):
            return scalar
        return Element(scalar.args, (), scalar.dtype, node.args[scalar.position])

    return node.spec._replace(grid=tuple(map(resolve, node.spec.grid))).mapped(with_array)
