"""The description of one tensor of a graph."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from fusewright.cudnn import enums
from fusewright.ir.buffer import VECTOR_BYTES


class tensor:
    """What is left unset here, `validate` fills in. Setters return the tensor, so they chain."""

    def __init__(self) -> None:
        self._name = ""
        self._uid: int | None = None
        self._dim: list[int] | None = None
        self._stride: list[int] | None = None
        self._data_type = enums.data_type.NOT_SET
        self._is_virtual = False
        self._is_pass_by_value = False
        self._alignment = VECTOR_BYTES
        self._reordering = enums.tensor_reordering.NONE
        self._ragged_offset: tensor | None = None

    def __repr__(self) -> str:
        return f"tensor {self._name!r}" + ("" if self._uid is None else f" (uid {self._uid})")

    def get_name(self) -> str:
        return self._name

    def set_name(self, name: str, /) -> tensor:
        self._name = str(name)
        return self

    def get_uid(self) -> int:
        return self._uid or 0

    def set_uid(self, uid: int, /) -> tensor:
        self._uid = operator.index(uid)
        return self

    def get_dim(self) -> list[int]:
        return list(self._dim or ())

    def set_dim(self, dim: Iterable[int], /) -> tensor:
        self._dim = list(map(operator.index, dim))
        return self

    def get_stride(self) -> list[int]:
        return list(self._stride or ())

    def set_stride(self, stride: Iterable[int], /) -> tensor:
        self._stride = list(map(operator.index, stride))
        return self

    def get_data_type(self) -> enums.data_type:
        return self._data_type

    def set_data_type(self, data_type: Any = enums.data_type.NOT_SET) -> tensor:
        self._data_type = enums.as_data_type(data_type)
        return self

    def get_is_virtual(self) -> bool:
        return self._is_virtual

    def set_is_virtual(self, is_virtual: bool, /) -> tensor:
        self._is_virtual = bool(is_virtual)
        return self

    def set_output(self, is_output: bool, /) -> tensor:
        return self.set_is_virtual(not is_output)

    def get_is_pass_by_value(self) -> bool:
        return self._is_pass_by_value

    def set_is_pass_by_value(self, is_pass_by_value: bool, /) -> tensor:
        self._is_pass_by_value = bool(is_pass_by_value)
        return self

    def get_alignment(self) -> int:
        return self._alignment

    def set_alignment(self, alignment: int, /) -> tensor:
        self._alignment = operator.index(alignment)
        return self

    def get_reordering_type(self) -> enums.tensor_reordering:
        return self._reordering

    def set_reordering_type(self, reordering_type: enums.tensor_reordering, /) -> tensor:
        self._reordering = enums.tensor_reordering(reordering_type)
        return self

    def set_ragged_offset(self, offset: tensor | None, /) -> tensor:
        self._ragged_offset = offset
        return self
