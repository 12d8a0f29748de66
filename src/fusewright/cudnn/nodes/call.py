"""The context that a node's formula is called with, and helpers to check its operands and lay out its outputs."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from fusewright.cudnn import strides
from fusewright.cudnn.description import Link, Operation, Scores, TensorAttributes
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.cudnn.formats import Format, converted
from fusewright.cudnn.storage import Blocks
from fusewright.cudnn.strides import Form
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.index import Index
from fusewright.ops import casts, views
from fusewright.ops.array import Array, described
from fusewright.ops.creation import iota
from fusewright.ops.trace import guards

#: Far above real use, and low enough that no coordinate in a padded image overflows.
_LONGEST_STEP = 2**24


class Output(NamedTuple):
    """An output with its default strides, which the user's override. A formula's bare array is row-major."""

    value: Array
    stride: tuple[Index, ...] | None
    blocks: Blocks | None = None  # if it holds the scales of blocks


class Scoring(NamedTuple):
    """While a function of the scores is traced, each tensor stands for its element at one score."""

    places: Sequence[Array]
    pick: Callable[[str, Array], Array]
    known: dict[int, Array]


class Call(abc.ABC):
    """The node that is being translated, and its view of the graph."""

    operation: Operation
    scoring: Scoring | None

    @property
    @abc.abstractmethod
    def dtype(self) -> dt.DType:
        """The compute type."""

    @abc.abstractmethod
    def format(self, tensor: int) -> Format: ...

    @abc.abstractmethod
    def form(self, tensor: int) -> Form:
        """An operand's dim and stride."""

    @abc.abstractmethod
    def declared(self, tensor: int) -> tuple[tuple[Index, ...] | None, tuple[Index, ...] | None]:
        """The dim and the stride that the user has set."""

    @abc.abstractmethod
    def attrs(self, tensor: int) -> TensorAttributes:
        """A tensor's attributes. The sizes in them are only hints."""

    @abc.abstractmethod
    def vectors(self, tensor: int) -> tuple[int, int] | None:
        """The axis along which its elements are vectors, and their length."""

    @abc.abstractmethod
    def uses_tf32(self, dtype: dt.DType) -> bool:
        """Whether a matmul may round operands of this dtype to TF32. It also records that the graph has a matmul."""

    @abc.abstractmethod
    def read(self, tensor: int, blocks: Blocks | None = None) -> Array:
        """The value of a link's tensor. With `blocks`, it holds block scales, which may be reordered."""

    @abc.abstractmethod
    def consumers(self, tensor: int) -> list[Operation]:
        """The nodes that have the tensor among their arguments."""

    @abc.abstractmethod
    def write(self, link: Link, value: Array) -> None:
        """Fills an output that the user has made and passed in."""

    @abc.abstractmethod
    def scored(self, function: Scores, score: Array, scoring: Scoring) -> Array:
        """Applies a user's score function to one score."""

    def output(self, position: int = 0) -> int:
        tensor = self.operation.outputs[position]
        assert tensor is not None
        return tensor

    def target(self, position: int = 0) -> tuple[Index, ...]:
        """The dim that the user has set on an output whose dim cannot be inferred."""
        dim, _ = self.declared(self.output(position))
        if dim is None:
            raise GraphError("its output has no dim, and that cannot be inferred. Give it one with set_dim().")
        return dim

    def operand(self, name: str) -> int:
        given = self.operation.arguments[name]
        return int((given[0] if type(given) is tuple else given).index)

    def wide(self, x: Array) -> Array:
        """Converts to float32, or to float64 if that is the compute type. Norms and softmax compute in it."""
        return converted(x, dt.float64 if self.dtype is dt.float64 else dt.float32)

    def place(self, x: Array, axis: int) -> Array:
        """Each element's coordinate along an axis."""
        rank = len(self.scoring.places) if self.scoring else x.ndim
        if not 0 <= axis < rank:
            raise GraphError(f"axis {axis} is out of range for {rank} dimensions.")
        return self.scoring.places[axis] if self.scoring else iota(x.extents, axis)

    def ordered(self, x: Array, model: str) -> Output:
        """A dense output whose axes are in the same memory order as the operand `model`'s."""
        return Output(x, strides.ordered_like(x.extents, self.form(self.operand(model))).stride)

    def like(self, x: Array, model: str | int) -> Output:
        """An output with the operand `model`'s strides, gaps included, if they fit. Otherwise it is as `ordered`."""
        form = self.form(self.operand(model) if isinstance(model, str) else model)
        fits = views.same_extents(x.extents, form.dim) and form.is_writable
        return Output(x, form.stride if fits else strides.ordered_like(x.extents, form).stride)


def channels_last(x: Array) -> Output:
    return Output(x, strides.channels_last(x.extents).stride)


def one_number(name: str, x: Array) -> Array:
    if ix.product(x.extents) != 1:
        raise GraphError(f"{name} must have one element, got dim {list(described(x.extents))}.")
    return views.reshaped(x, ())


def require_rank(rank: int, **operands: Array | None) -> None:
    for name, x in operands.items():
        if x is not None and x.ndim != rank:
            raise GraphError(f"{name} must have {rank} dimensions, got dim {list(described(x.extents))}.")


def require_dim(dim: Sequence[Index], operands: Mapping[str, Array | None]) -> None:
    for name, x in operands.items():
        if x is not None and not views.same_extents(x.extents, dim):
            raise GraphError(f"{name} must have dim {list(described(dim))}, got {list(described(x.extents))}.")


def require_moderate(**geometry: Sequence[int | Fraction]) -> None:
    """Refuses a window, stride, padding or dilation so large that a coordinate could overflow."""
    for name, items in geometry.items():
        if not all(-_LONGEST_STEP <= item <= _LONGEST_STEP for item in items):
            raise cudnnGraphNotSupportedError(
                f"{name} is {list(items)}, and no item may exceed {_LONGEST_STEP}. Work on the image in parts."
            )


def integers_of(name: str, x: Array) -> Array:
    """Checks that x is a vector of integers, and drops its axes of length 1."""
    if x.dtype.kind not in "iu" or sum(length != 1 for length in x.extents) > 1:
        raise GraphError(f"{name} must be integers along one axis, got {x.dtype}{list(described(x.extents))}.")
    return views.reshaped(x, [ix.product(x.extents)])


def lengths_from(name: str, cumulative: Array) -> Array:
    """The B lengths whose B + 1 prefix sums are given."""
    sums = casts.convert(integers_of(name, cumulative), dt.int64)
    if not guards().at_most(1, sums.extents[0]):
        raise GraphError(f"{name} is empty. Give it B + 1 prefix sums of the lengths.")
    batch = guards().extent(sums.extents[0] - 1)
    lengths: Array = views.sliced(sums, 0, 1, batch) - views.sliced(sums, 0, 0, batch)
    return lengths
