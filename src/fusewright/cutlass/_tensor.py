"""An array's description, as an example for `epilogue.trace`."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from fusewright.cutlass import _arguments
from fusewright.cutlass._elements import as_element
from fusewright.cutlass.library import DataType, LayoutType
from fusewright.ir.errors import ArgumentError


class Tensor:
    """That of `tensor`, or an element and a shape. `stride` and `layout_tag` are hints."""

    element: DataType
    shape: tuple[int, ...]

    def __init__(
        self,
        tensor: Any = None,
        element: Any = None,
        shape: Iterable[int] | None = None,
        stride: Iterable[int] | None = None,
        layout_tag: LayoutType | None = None,
    ) -> None:
        if not (tensor is None) == (element is not None) == (shape is not None):
            raise ArgumentError("a Tensor takes either a tensor, or both an element and a shape.")
        if isinstance(tensor, Tensor):
            element, shape = tensor.element, tensor.shape
        elif tensor is not None:
            element, shape, *_ = _arguments.layout(_arguments.array("an example tensor", tensor))
        self.element = as_element(element, "a Tensor's element")
        self.shape = tuple(map(operator.index, shape or ()))
        if any(length < 0 for length in self.shape):
            raise ArgumentError(f"a Tensor's lengths cannot be negative, got {self.shape}.")

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Tensor(element={self.element}, shape={self.shape})"
