"""Nested tuples, lists and dicts, and the sorting of a call's arguments into arrays, numbers and keys."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import ArgumentError
from fusewright.ops.array import Array
from fusewright.runtime.adapters import KNOWN, TensorView, adapter_for, has_dlpack


class Slot(enum.Enum):
    """Stands for a leaf that comes with each call."""

    ARRAY = enum.auto()
    NUMBER = enum.auto()


def items(value: Any) -> list[tuple[Any, Any]] | None:
    """A container's keys and children; None for a leaf."""
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, tuple | list) else None


def rebuild(like: Any, children: Sequence[Any]) -> Any:
    if isinstance(like, dict):
        twin = like.copy()
        twin.update(zip(like, children, strict=True))
        return twin
    if hasattr(like, "_make"):
        return like._make(children)
    return type(like)(children) if type(like).__module__ != "torch" else tuple(children)  # torch.Size takes only ints


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    children = items(value)
    if children is None:
        return function(value)
    return rebuild(value, [map_leaves(function, child) for _, child in children])


def leaves(value: Any) -> list[Any]:
    children = items(value)
    return [value] if children is None else [leaf for _, child in children for leaf in leaves(child)]


def is_array(value: Any) -> bool:
    """Whether it is an array, traced or real, even one that fusewright cannot use."""
    return isinstance(value, Array) or type(value) in KNOWN or has_dlpack(type(value))


def arrays(value: Any) -> list[Any]:
    return [leaf for leaf in leaves(value) if is_array(leaf)]


def slot(leaf: Any) -> Any:
    """An argument's leaf as a plan knows it."""
    return leaf if is_constant(leaf) else Slot.ARRAY if is_array(leaf) else Slot.NUMBER


def is_constant(value: Any) -> bool:
    """Whether an argument is always part of the plan's key."""
    is_singleton = value is None or value is ...
    return is_singleton or isinstance(value, bool | np.bool_ | str | enum.Enum) or bool(dt.dtype_name(value))


def python_number(value: Any) -> int | float | None:
    if isinstance(value, np.generic) and value.dtype.name in dt.DTYPES:
        value = value.item()
    if isinstance(value, complex | np.complexfloating):
        dt.as_dtype(complex)
    return int(value) if isinstance(value, int) else float(value) if isinstance(value, float) else None


def static_key(value: Any) -> Any:
    """A key that is equal only for values that would trace alike, unlike 1, 1.0 and True, or 0.0 and -0.0."""
    if (children := items(value)) is not None:
        return type(value), tuple((key, static_key(child)) for key, child in children)
    if isinstance(value, float | np.floating | slice):
        return type(value), repr(value)
    if type(value).__hash__ is None or adapter_for(value):
        raise ArgumentError(f"a static argument must be hashable and not an array, got {type(value).__name__}.")
    return type(value), value


def scan(values: Any, key: list[Any], tensor_views: list[TensorView], numbers: list[Any]) -> None:
    """Add to `key` what decides the plan. This is the hot path of a warm call."""
    for value in values:
        kind = type(value)
        adapter = KNOWN.get(kind)
        if adapter is None:
            if kind is float or kind is int:
                key.append(kind)
                numbers.append(value)
                continue
            if isinstance(value, tuple | list | dict):
                key.append((kind, static_key(list(value)) if isinstance(value, dict) else len(value)))
                scan(value.values() if isinstance(value, dict) else value, key, tensor_views, numbers)
                continue
            if is_constant(value):
                key.append((kind, value))
                continue
            if (number := python_number(value)) is not None:
                key.append(kind)  # a NumPy scalar keeps its dtype
                numbers.append(number)
                continue
            adapter = adapter_for(value)
            if isinstance(value, Array):
                raise ArgumentError(
                    "got a traced array that is left over from a fw.jit function, and has no values. Return it from "
                    "that function, or store it in a list, a dict or an attribute."
                )
            if adapter is None:
                raise ArgumentError(
                    f"cannot pass a {kind.__name__}: arguments are arrays, numbers, strings, dtypes, None, and tuples, "
                    "lists and dicts of them. Name any other in fw.jit(static=...)."
                )
        tensor_view = adapter.borrow(value)
        key.append(tensor_view[0])
        tensor_views.append(tensor_view)
