"""An array's description, as an example for `epilogue.trace`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from fusewright.cutlass import _arguments
from fusewright.cutlass._elements import as_element
from fusewright.cutlass.library import DataType, LayoutType
from fusewright.ir.errors import ArgumentError
from fusewright.ir.limits import MOST_AXES


def _lengths(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, itertools.islice(shape, MOST_AXES + 1)))
    except TypeError as error:
        raise ArgumentError(f"a Tensor's shape must be a tuple of integers: {error}.") from None
    if len(lengths) > MOST_AXES:
        raise ArgumentError(f"a Tensor's shape has {len(lengths)} axes or more, which exceeds {MOST_AXES}. Merge some.")
    if not all(length.bit_length() < 64 for length in lengths):
        raise ArgumentError("a Tensor's lengths must be below 2**63. Give it the shape of an array.")
    if any(length < 0 for length in lengths):
        raise ArgumentError(f"a Tensor's lengths cannot be negative, got {lengths}.")
    return lengths


class Tensor:
    """Describes `tensor`, or an array of an element type and a shape. `stride` and `layout_tag` are hints."""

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
        self.shape = _lengths(shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Tensor(element={self.element}, shape={self.shape})"
