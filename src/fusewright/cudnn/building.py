"""The part of `pygraph` that records tensors and nodes."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fusewright.cudnn import checks, enums, packs, tensors
from fusewright.cudnn.arguments import fits_float, integer, shown
from fusewright.cudnn.datatypes import _declared_type
from fusewright.cudnn.description import Defaults, Description, Link, Operation, Scores
from fusewright.cudnn.enums import tensor_reordering
from fusewright.cudnn.errors import GraphError
from fusewright.cudnn.nodes import KINDS
from fusewright.cudnn.registry import NOT_SET, Kind
from fusewright.ir import dtypes as dt
from fusewright.runtime.memory import HOST, Device


class node:
    """A read-only view of one node of a graph."""

    def __init__(self, op: Operation, defaults: Defaults) -> None:
        self._operation, self._defaults = op, defaults

    def __repr__(self) -> str:
        return str(self._operation)

    def get_kind(self) -> str:
        """The name of the method that added it."""
        return self._operation.kind

    def get_name(self) -> str:
        return self._operation.name

    def get_compute_data_type(self) -> enums.data_type:
        """The node's compute type, or else the graph's. It is NOT_SET for a dtype that the API lacks."""
        declared = self._operation.computes_in(self._defaults)
        return NOT_SET if isinstance(declared, str) else declared


class Builder:
    def __init__(self, defaults: Defaults, device: Device) -> None:
        self._defaults, self._device = defaults, device
        self._tensors: dict[tensors.tensor, int] = {}
        self._nodes: list[Operation] = []
        self._token = object()  # marks its own tensors, without keeping it alive

    if TYPE_CHECKING:  # the nodes' methods are added below

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    def _own(self, item: tensors.tensor) -> tensors.tensor:
        self._position(item)
        item._graph = self._token
        return item

    def _position(self, item: tensors.tensor) -> int:
        """The tensor's position in this graph. Another graph's tensor becomes an input of this one too."""
        checks.require_counts(tensors=len(self._tensors) + (item not in self._tensors))
        return self._tensors.setdefault(item, len(self._tensors))

    def _describe(self) -> Description:
        """The graph as plain data. What another graph has inferred for its own tensor counts as given here."""
        attrs, items = [], list(self._tensors)
        for item in items:
            own, offset = item._given if self._is_own(item) else item._attrs, item._ragged_offset
            if offset is not None and offset not in self._tensors:
                items.append(offset)
            attrs.append(own if offset is None else own._replace(ragged_offset=self._position(offset)))
        return Description(self._defaults, tuple(attrs), tuple(self._nodes))

    def _is_own(self, item: tensors.tensor) -> bool:
        return item._graph in (None, self._token)

    def _scores(self, function: Callable[..., Any], given: Mapping[str, Any]) -> Scores:
        """Calls the score function of the attention node with these arguments, so that its nodes join the graph."""
        scores = tensors.tensor().set_name("scores").set_is_virtual(True)
        q, k = given["q"].get_dim(), given["k"].get_dim()
        if len(q) == len(k) == 4:
            scores._inferred["dim"] = (*q[:3], given.get("paged_attention_max_seq_len_kv") or k[2])
        argument = Link(self._position(scores))
        result = function(self, scores)
        if not isinstance(result, tensors.tensor):
            raise GraphError(f"a function of the scores must return a tensor, got {result!r}.")
        return Scores(argument, Link(self._position(result)))

    def _add(self, kind: Kind, given: Mapping[str, Any]) -> Any:
        if not isinstance(given["name"], str):
            raise GraphError(f"{kind.name}'s name must be a str, got {shown(given['name'])}.")
        tensor_count, node_count = len(self._tensors), len(self._nodes)
        try:
            compute_type = _declared_type(given["compute_data_type"])
            arguments = kind.converted_arguments(given, self._position)
            arguments |= {name: self._scores(x, given) for name, x in arguments.items() if callable(x)}
            checks.require_counts(nodes=len(self._nodes) + 1)
            name = given["name"] or str(len(self._nodes))
            outputs = [
                self._own(tensors.tensor()._set(name=name + suffix, is_virtual=True)) if is_present else None
                for suffix, is_present in zip(kind.suffixes, kind.present(arguments), strict=True)
            ]
            positions = tuple(None if item is None else self._tensors[item] for item in outputs)
            self._nodes.append(Operation(kind.name, name, compute_type, arguments, positions))
        except BaseException:  # the graph stays as it was
            del self._nodes[node_count:]
            while len(self._tensors) > tensor_count:
                self._tensors.popitem()
            raise
        return outputs if len(outputs) > 1 else outputs[0]

    def get_nodes(self) -> list[node]:
        """The graph's nodes, in the order in which they were added."""
        return [node(op, self._defaults) for op in self._nodes]

    def tensor(
        self,
        dim: Sequence[int],
        stride: Sequence[int],
        data_type: Any = NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: tensors.tensor | None = None,
        reordering_type: tensor_reordering = tensor_reordering.NONE,
        name: str = "",
        uid: int = -1,
        ragged_offset_multiplier: int = 1,
    ) -> tensors.tensor:
        made = tensors.tensor().set_dim(dim).set_stride(stride).set_data_type(data_type).set_name(name)
        made.set_is_virtual(is_virtual).set_is_pass_by_value(is_pass_by_value)
        made.set_ragged_offset(ragged_offset).set_ragged_offset_multiplier(ragged_offset_multiplier)
        made.set_reordering_type(reordering_type)
        return self._own(made if uid == -1 else made.set_uid(uid))

    def tensor_like(self, input: Any, name: str = "") -> tensors.tensor:
        """A tensor like another, or like an array. One element on the host is passed by value."""
        made = tensors.tensor()
        if isinstance(input, tensors.tensor):
            made._given, made._ragged_offset = input._attrs._replace(name=str(name), uid=None), input._ragged_offset
            return self._own(made)
        layout, declared = packs.described(input, "tensor_like")
        dim, stride = list(layout.shape), list(layout.strides)
        if declared is enums.data_type.FP4_E2M1 and 1 in stride:  # each of the array's elements is a pair
            inner = max((axis for axis, step in enumerate(stride) if step == 1), key=lambda axis: (dim[axis], axis))
            dim[inner] *= 2
            stride = [step * (1 if axis == inner else 2) for axis, step in enumerate(stride)]
        by_value = layout.device == HOST and (self._device != HOST or all(length == 1 for length in dim))
        made.set_name(name).set_dim(dim).set_stride(stride)
        return self._own(made._set(data_type=declared, is_pass_by_value=by_value))

    def tensor_scalar(self, value: float, scalar_type: enums.scalar_type) -> tensors.tensor:
        """A FLOAT, INT32 or INT64 that needs no entry in the pack. RUNTIME_PARAM compiles nothing for a new value."""
        if not fits_float(value) or not isinstance(scalar_type, enums.scalar_type):
            raise GraphError(
                f"tensor_scalar takes a number and a cudnn.scalar_type, got {shown(value)} and {scalar_type!r}."
            )
        number = integer(value, "a whole scalar") if isinstance(value, numbers.Integral) else float(value)
        dtype = dt.float32 if isinstance(number, float) else dt.int32 if -(2**31) <= number < 2**31 else dt.int64
        made = self.tensor([1], [1], dtype, is_pass_by_value=True)
        return made._set(value=number, is_constant=scalar_type is enums.scalar_type.COMPILE_TIME_CONST)


def _method(kind: Kind) -> Callable[..., Any]:
    def method(self: Builder, /, *args: Any, **kwargs: Any) -> Any:
        """Tries each overload. If all fail, it raises the error of the first whose signature the arguments fit."""
        unbound, refused = list[GraphError](), list[GraphError]()
        for signature in kind.signatures:
            try:
                given = kind.bound(signature, args, kwargs)
            except GraphError as error:
                unbound.append(error)
                continue
            try:
                return self._add(kind, given)
            except GraphError as error:
                refused.append(error)
        raise (refused or unbound)[0]

    usual, this = kind.signatures[0], inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    method.__signature__ = usual.replace(parameters=[this, *usual.parameters.values()])  # type: ignore[attr-defined]
    method.__name__, method.__qualname__, method.__doc__ = kind.name, f"pygraph.{kind.name}", kind.formula.__doc__
    return method


for _kind in KINDS.values():
    setattr(Builder, _kind.name, _method(_kind))
