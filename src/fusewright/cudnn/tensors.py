"""One tensor of a graph, as its user describes it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fusewright.cudnn import enums
from fusewright.cudnn.arguments import integer, integers
from fusewright.cudnn.datatypes import _declared_type
from fusewright.cudnn.description import TensorAttributes
from fusewright.cudnn.errors import GraphError

_NOT_SET = enums.data_type.NOT_SET


class tensor:
    """A tensor of a graph. `validate` infers the attributes that are left unset. Setters return the tensor."""

    def __init__(self) -> None:
        self._given = TensorAttributes()
        self._inferred: dict[str, Any] = {}  # what `validate` inferred, which a later change of shape replaces
        self._ragged_offset: tensor | None = None
        self._graph: object = None

    def __repr__(self) -> str:
        return str(self._attrs)

    @property
    def _attrs(self) -> TensorAttributes:
        return self._given._replace(**self._inferred) if self._inferred else self._given

    def _set(self, **attrs: Any) -> tensor:
        self._given = self._given._replace(**attrs)
        for name in attrs:
            self._inferred.pop(name, None)
        return self

    def get_name(self) -> str:
        return self._given.name

    def set_name(self, name: str, /) -> tensor:
        return self._set(name=str(name))

    def get_uid(self) -> int:
        return self._inferred.get("uid", self._given.uid) or 0

    def set_uid(self, uid: int, /) -> tensor:
        return self._set(uid=integer(uid, "a uid"))

    def get_dim(self) -> list[int]:
        return list(self._attrs.dim or ())

    def set_dim(self, dim: Iterable[int], /) -> tensor:
        return self._set(dim=integers(dim, "dim", are_axes=True))

    def get_stride(self) -> list[int]:
        return list(self._attrs.stride or ())

    def set_stride(self, stride: Iterable[int], /) -> tensor:
        return self._set(stride=integers(stride, "stride", are_axes=True))

    def get_data_type(self) -> enums.data_type:
        """The data type, or NOT_SET for a dtype that the API lacks."""
        declared = self._attrs.data_type
        return _NOT_SET if isinstance(declared, str) else declared

    def set_data_type(self, data_type: Any = _NOT_SET) -> tensor:
        return self._set(data_type=_declared_type(data_type))

    def get_is_virtual(self) -> bool:
        return self._given.is_virtual

    def set_is_virtual(self, is_virtual: bool, /) -> tensor:
        return self._set(is_virtual=bool(is_virtual))

    def set_output(self, is_output: bool, /) -> tensor:
        return self.set_is_virtual(not is_output)

    def get_is_pass_by_value(self) -> bool:
        return self._given.is_pass_by_value

    def set_is_pass_by_value(self, is_pass_by_value: bool, /) -> tensor:
        return self._set(is_pass_by_value=bool(is_pass_by_value))

    def get_has_compile_time_constant(self) -> bool:
        return self._given.is_constant

    def get_alignment(self) -> int:
        return self._given.alignment

    def set_alignment(self, alignment: int, /) -> tensor:
        return self._set(alignment=integer(alignment, "an alignment"))

    def get_reordering_type(self) -> enums.tensor_reordering:
        return self._given.reordering

    def set_reordering_type(self, reordering_type: enums.tensor_reordering, /) -> tensor:
        if not isinstance(reordering_type, enums.tensor_reordering):
            raise GraphError(f"a reordering type must be a cudnn.tensor_reordering, got {reordering_type!r}.")
        return self._set(reordering=reordering_type)

    def get_vector_count(self) -> int:
        return self._given.vector_count

    def get_vector_dimension(self) -> int:
        return self._given.vector_dimension

    def set_vector_count_and_dimension(self, count: int, dimension: int, /) -> tensor:
        """Makes each element a vector of `count` values along that axis. Dims and strides count vectors."""
        return self._set(vector_count=integer(count, "a vector count"), vector_dimension=integer(dimension, "an axis"))

    def get_ragged_offset_multiplier(self) -> int:
        return self._given.ragged_offset_multiplier

    def set_ragged_offset_multiplier(self, multiplier: int, /) -> tensor:
        """Makes the ragged offsets count units of `multiplier` elements. With the token stride, they count tokens."""
        return self._set(ragged_offset_multiplier=integer(multiplier, "a ragged offset multiplier"))

    def set_ragged_offset(self, offset: tensor | None, /) -> tensor:
        if offset is not None and not isinstance(offset, tensor):
            raise GraphError(f"a ragged offset must be a tensor, got {offset!r}. Make one with graph.tensor().")
        self._ragged_offset = offset
        return self
