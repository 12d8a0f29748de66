"""A graph as plain data. It is what gets translated, cached and saved."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusewright.cudnn import enums
from fusewright.cudnn.enums import data_type, tensor_reordering
from fusewright.ir.buffer import VECTOR_BYTES

#: A str is the name of a dtype that the API lacks.
Declared = data_type | str


class TensorAttributes(NamedTuple):
    """The attributes of one tensor. `validate` infers those that are None or NOT_SET."""

    name: str = ""
    uid: int | None = None
    dim: tuple[int, ...] | None = None
    stride: tuple[int, ...] | None = None
    data_type: Declared = enums.data_type.NOT_SET
    is_virtual: bool = False
    is_pass_by_value: bool = False
    value: float | int | None = None  # of a scalar that needs no entry in the pack
    is_constant: bool = False  # whether that value is compiled in
    alignment: int = VECTOR_BYTES
    reordering: tensor_reordering = tensor_reordering.NONE
    vector_count: int = 1
    vector_dimension: int = -1
    ragged_offset: int | None = None  # a position among the graph's tensors
    ragged_offset_multiplier: int = 1  # the elements in one unit of those offsets
    # These come from the array in the variant pack:
    in_bits: bool | None = None  # whether a BOOLEAN takes a bit and not a byte
    tokens: int | None = None  # the rows that a ragged tensor has room for

    @property
    def tokens_per_head(self) -> int:
        """For a ragged, head-major tensor, how many tokens can be written before one head runs into the next."""
        if self.stride is None or len(self.stride) != 4:
            return 1
        per_head = max(1, self.stride[1] // max(1, self.stride[2]))
        return min(per_head, self.tokens or per_head)

    def alignment_for(self, itemsize: int) -> int:
        """The alignment in bytes that a plan may assume of the tensor's address."""
        return max(math.gcd(self.alignment, VECTOR_BYTES), itemsize)

    def __str__(self) -> str:
        return f"tensor {self.name!r}" + ("" if self.uid is None else f" (uid {self.uid})")


@dataclass(frozen=True)
class Ref:
    """A tensor among a node's arguments, by its position in the graph. The node's formula gets its value."""

    index: int


@dataclass(frozen=True)
class Link(Ref):
    """A tensor that the formula gets as a reference instead of a value, so that it can write it or decode it."""


class Scores(NamedTuple):
    """A function of attention's scores: the tensor that it was called with, and the one that it returned."""

    given: Link
    result: Link


class Operation(NamedTuple):
    """One node. Lists among its arguments are tuples, and an output that was not asked for is None."""

    kind: str
    name: str
    compute_type: Declared
    arguments: Mapping[str, Any]
    outputs: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.kind})"

    def computes_in(self, defaults: Defaults) -> Declared:
        return defaults.compute if self.compute_type is data_type.NOT_SET else self.compute_type

    @property
    def operands(self) -> list[Ref]:
        items: list[Any] = []
        for argument in self.arguments.values():
            items += argument if type(argument) is tuple else [argument]
        return [item for item in items if isinstance(item, Ref)]


class Defaults(NamedTuple):
    io: Declared
    intermediate: Declared
    compute: Declared


class Description(NamedTuple):
    defaults: Defaults
    tensors: tuple[TensorAttributes, ...]
    nodes: tuple[Operation, ...]

    def changed(self, changes: Mapping[int, Mapping[str, Any]]) -> Description:
        """A copy in which the tensors at these positions have other attributes."""
        return self._replace(tensors=tuple(x._replace(**changes.get(i, {})) for i, x in enumerate(self.tensors)))

    def leading_to(self, tensors: Iterable[int]) -> list[Operation]:
        """The nodes that these tensors depend on, in order."""
        needed, found = set(tensors), []
        for op in reversed(self.nodes):
            if not needed.isdisjoint(op.outputs):
                found.append(op)
                needed.update(ref.index for ref in op.operands)
        return found[::-1]

    def without_sizes(self) -> Description:
        """A copy that keeps only each tensor's rank, and of a run-time scalar only whether it has a value."""

        def blank(attrs: TensorAttributes) -> TensorAttributes:
            dim, stride = (None if x is None else (0,) * len(x) for x in (attrs.dim, attrs.stride))
            value = attrs.value if attrs.is_constant or attrs.value is None else 0
            return attrs._replace(dim=dim, stride=stride, value=value, tokens=attrs.tokens and 1)

        return self._replace(tensors=tuple(map(blank, self.tensors)))

    def structure(self) -> str:
        """A cache key. Graphs with the same structure differ only in names and in the values of `symbols`."""
        tensors = [tuple(attrs[2:]) for attrs in self.without_sizes().tensors]
        return repr((self.defaults, tensors, [(op.kind, *op[2:]) for op in self.nodes]))

    def symbols(self) -> dict[str, Any]:
        """The hints for lengths (n), strides (s), ragged tokens (t), tokens per head (h) and scalars (v).

        An attention node's bounds on the sum of its lengths (m) have the position of its first output.
        """
        found: dict[str, Any] = {}
        for index, attrs in enumerate(self.tensors):
            found |= {f"n{index}_{axis}": length for axis, length in enumerate(attrs.dim or ())}
            found |= {f"s{index}_{axis}": stride for axis, stride in enumerate(attrs.stride or ())}
            found |= {f"t{index}": attrs.tokens} if attrs.tokens else {}
            found |= {f"h{index}": attrs.tokens_per_head} if attrs.ragged_offset is not None else {}
            found |= {f"v{index}": 0} if attrs.is_pass_by_value else {}
        for op in self.nodes:
            for side in ("q", "kv"):
                if total := op.arguments.get(f"max_total_seq_len_{side}"):
                    found[f"m{op.outputs[0]}_{side}"] = total
        return found
