"""The nodes of the graph IR: one class for each primitive. Each docstring gives the element at index i."""

from __future__ import annotations

import functools
import inspect
import re
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, dataclass_transform

from fusewright.ir.dtypes import DType
from fusewright.ir.errors import FusewrightError
from fusewright.ir.index import Index

_INTERNED: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


@dataclass_transform(eq_default=False, frozen_default=True)
class _Interned:
    """A subclass declares its fields as a dataclass does. Equal instances are one object, so `is` compares them."""

    _fields: ClassVar[tuple[str, ...]] = ()
    op: ClassVar[str]

    def __init_subclass__(cls, op: str = "") -> None:
        super().__init_subclass__()
        own = (name for name, kind in inspect.get_annotations(cls).items() if not kind.startswith("ClassVar"))
        cls._fields = (*cls._fields, *own)
        cls.__match_args__ = cls._fields  # type: ignore[misc, attr-defined]
        if op:
            cls.op = op

    if not TYPE_CHECKING:

        def __new__(cls, args, shape, dtype, *parameters):
            # Ids, not nodes: a key that kept its arguments alive would free a long chain recursively.
            key = (cls, tuple(map(id, args)), tuple(shape), dtype, parameters)
            node = _INTERNED.get(key)
            if node is None:
                node = object.__new__(cls)
                for name, value in zip(cls._fields, (tuple(args), key[2], dtype, *parameters), strict=True):
                    setattr(node, name, value)
                _INTERNED[key] = node  # only once it is whole, since other threads may find it
            return node


class Node(_Interned):
    """An immutable array value. A subclass adds the parameters of its primitive."""

    args: tuple[Node, ...]
    shape: tuple[Index, ...]
    dtype: DType

    @property
    def parameters(self) -> tuple[Any, ...]:
        """The fields that the subclass adds, in order."""
        return tuple([getattr(self, name) for name in self._fields[3:]])

    def with_args(self, args: Sequence[Node]) -> Self:
        return self if tuple(args) == self.args else self.rebuilt(args, self.shape)

    def rebuilt(self, args: Sequence[Node], shape: Sequence[Index], dtype: DType | None = None) -> Self:
        """The same primitive on other arguments, with another shape, and perhaps another dtype."""
        return type(self)(tuple(args), tuple(shape), dtype or self.dtype, *self.parameters)

    def __repr__(self) -> str:
        return f"{self.primitive if isinstance(self, Map) else self.op} {self.dtype}{list(self.shape)}"


class CTemplates(dict[tuple[str, str], str]):
    """C expressions by (back end, dtype name), with operands as {0}, {1}, ... The dtype is the last operand's.

    Every back end but "cpu" falls back on the entries under "gpu", so a new one needs none of its own.
    """

    def __missing__(self, key: tuple[str, str]) -> str:
        backend, dtype = key
        if backend in ("cpu", "gpu"):
            raise KeyError(key)
        return self["gpu", dtype]


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """An elementwise function: its NumPy reference, its C templates, and its error in units of the last place.

    A reduction may combine a batch of single elements more cheaply by running each of `passes` over the batch.
    """

    name: str
    reference: Callable[..., Any]
    spellings: CTemplates
    ulps: float = 0
    cost: int = 1  # rough count of instructions
    flushes: bool = False  # whether a subnormal result may be 0
    passes: tuple[Primitive, ...] = ()
    result: DType | None = None  # if it is not the last operand's dtype
    error_floor: float = 0  # a smaller result may have the error of one of this size, as near a root

    @functools.cached_property
    def arity(self) -> int:
        return len({operand for text in self.spellings.values() for operand in re.findall(r"\{\d+\}", text)})

    def __repr__(self) -> str:
        return self.name


class Failure(NamedTuple):
    error: type[FusewrightError]
    message: str


class Input(Node, op="input"):
    """An element of the caller's array."""

    position: int


class Scalar(Node, op="scalar"):
    """A Python number of this call."""

    symbol: str


class Constant(Node, op="constant"):
    """A number that is known when compiling."""

    data: bytes


class Iota(Node, op="iota"):
    """i[axis]."""

    axis: int


class Elementwise(Node):
    """Its element at i depends only on its arguments' elements at i."""


class Map(Elementwise, op="map"):
    """primitive(a[i], b[i], ...)."""

    primitive: Primitive


class Cast(Elementwise, op="cast"):
    """x[i], converted."""


class Bitcast(Elementwise, op="bitcast"):
    """The bits of x[i]."""


class Check(Elementwise, op="check"):
    """ok[i]. The call fails if it is false."""

    failure: Failure


class Pack(Elementwise, op="tuple"):
    """Three floats as one element, for a reduction that carries several numbers."""


class Field(Elementwise, op="field"):
    """One of the three floats of x[i]."""

    position: int


class View(Node):
    """It rearranges the elements of its one argument."""


class Broadcast(View, op="broadcast"):
    """x has the same rank, and its axes of length 1 repeat."""


class Permute(View, op="permute"):
    """As numpy.transpose."""

    axes: tuple[int, ...]


class Reshape(View, op="reshape"):
    """The same elements in row-major order."""


class Slice(View, op="slice"):
    """x[starts + i * steps]."""

    starts: tuple[Index, ...]
    steps: tuple[int, ...]


class Window(View, op="window"):
    """x[i[axis] * step + i[axis + 1] * dilation, 0], where x has length 1 at axis + 1. Only the planner makes it."""

    axis: int
    step: int
    dilation: int


class InOrder(NamedTuple):
    """The tag of a copy whose axes lie in memory in this order, outermost first."""

    axes: tuple[int, ...]
    pitch: Index | None = None  # the padded length of the innermost axis, if it is padded


class Copy(View, op="copy"):
    """x[i], which the planner keeps apart from x. Copies with different tags are different nodes."""

    tag: Hashable


class Pad(Node, op="pad"):
    """The arguments are x and other. It is x[i - starts] inside x, and other[i] elsewhere."""

    starts: tuple[Index, ...]


class Gather(Node, op="gather"):
    """The arguments are x and a coordinate for each of its axes. It is x[coordinates[i]], which is always in range."""


class Anchor(Node):
    """It is computed once, and never recomputed where it is used."""


class TemplateOp(Anchor):
    """Only a template can compute it."""

    @property
    def call(self) -> Hashable:
        """Nodes with equal keys are results of one kernel, so the planner never separates them."""
        return self


class Scatter(Anchor, op="scatter"):
    """The arguments are x, value, mask and the coordinates. It is x, with value at the coordinates where mask holds.

    The mode is "set", whose coordinates are distinct, or for int64 "max" or "add", which combine with what is there.
    Only the graphs of format 1 files have "add", since new ones use `ScatterReduce`.
    """

    mode: str


class Reduction(NamedTuple):
    combine: Primitive
    identity: Constant
    axes: tuple[int, ...]


class Reduce(Anchor, op="reduce"):
    """x combined over the axes, which are dropped."""

    reduction: Reduction


#: The elements along K, or along M or N, that share one of a block-scaled matmul's scales.
SCALE_BLOCK = 128


class MatmulSpec(NamedTuple):
    """A grouped matmul has runs of a's "rows", each with its own b, or runs of K ("terms"), each with its own result.

    With `split_k` above 1, the result has a new first axis, over which it is still to be summed.

    The other two fields are permissions, as `tf32` is. With `block_scaled`, each operand is float8 times scales that
    are constant over `SCALE_BLOCK` elements of K, so tensor cores may sum each such block before it is scaled. With
    `fast_accumulation`, they may sum all of a float8 matmul's K in their own narrow accumulator.
    """

    tf32: bool = False
    grouped: str = ""
    split_k: int = 1
    block_scaled: bool = False
    fast_accumulation: bool = False


class Matmul(TemplateOp, op="matmul"):
    """The sum over k of a[m, k] * b[k, n]. A grouped matmul has the groups' ends as a third argument.

    The planner may split a block-scaled one's operands. Its arguments are then the two float8 arrays, and a scale for
    each of their elements.
    """

    spec: MatmulSpec

    @property
    def ends(self) -> Node | None:
        return self.args[2] if self.spec.grouped else None

    @property
    def scales(self) -> tuple[Node, ...]:
        return self.args[2:] if self.spec.block_scaled else ()


class Gemv(Matmul, op="gemv"):
    """A matmul of two matrices, of which the first has few rows. Only the planner makes it.

    Those with the same first operand and the same `launch` are one kernel.
    """

    launch: int

    @property
    def call(self) -> Hashable:
        return Gemv, self.args[0], self.launch


class PartialSpec(NamedTuple):
    combine: Primitive
    identity: Constant
    along: str  # "row" or "column"


class PartialReduce(Anchor, op="partial"):
    """x combined over one run of a matmul's rows or columns, in its epilogue. Only the planner makes it."""

    spec: PartialSpec


#: The two arguments of a `Conv`, by what it makes.
CONV_ARGUMENTS = {"output": ("input", "weight"), "input": ("output", "weight"), "weight": ("output", "input")}


class Convolution(NamedTuple):
    """It `makes` the "output" of input and weight, or the "input" or "weight" of the output and the other one."""

    makes: str
    strides: tuple[int, ...]
    padding: tuple[int, ...]  # before each axis; the shapes settle what comes after
    dilations: tuple[int, ...]
    groups: int
    tf32: bool


class Conv(Node, op="conv"):
    """Its arguments are two of a convolution's input, weight and output. It is the third, or that one's gradient."""

    spec: Convolution
