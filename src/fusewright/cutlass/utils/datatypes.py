"""Conversions between `DataType` and the frameworks' dtypes."""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from fusewright.cutlass._elements import DTYPES, as_element
from fusewright.cutlass.library import DataType

__all__ = ["is_cupy_available", "is_numpy_available", "is_torch_available", "library_type", "numpy_type", "torch_type"]


def is_numpy_available() -> bool:
    return True


def is_torch_available() -> bool:
    return find_spec("torch") is not None


def is_cupy_available() -> bool:
    return find_spec("cupy") is not None


def library_type(inp: Any) -> DataType:
    return as_element(inp, "an element", void=True)


def numpy_type(inp: Any) -> Any:
    return DTYPES[as_element(inp, "an array's element")].numpy.type


def torch_type(inp: Any) -> Any:
    import torch

    return getattr(torch, DTYPES[as_element(inp, "a tensor's element")].name)
