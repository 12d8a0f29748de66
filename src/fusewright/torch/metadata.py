"""Tensor metadata of a graph's values. Symbolic sizes are replaced by their hints, the values of the first call.

A size that depends on values has no hint. `hint` refuses it, and `metadata_of` gives an estimate.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES, dense_strides
from fusewright.runtime.memory import Device
from fusewright.torch.estimates import estimate, is_unbacked
from fusewright.torch.lowering.registry import Unsupported

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class TensorMetadata(NamedTuple):
    """A tensor without its data. The strides and the offset count elements."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: Any
    offset: int = 0

    @classmethod
    def of(cls, tensor: Any, number: Callable[[Any], int] | None = None) -> TensorMetadata:
        """`number` gives the value of a symbolic size, and is `hint` by default."""
        number = number or hint
        shape, strides = (tuple(map(number, part)) for part in (tensor.shape, tensor.stride()))
        return cls(tensor.dtype, shape, strides, tensor.device, number(tensor.storage_offset()))

    def view_of(self, memory: Any) -> Any:
        """A tensor with this layout, in another tensor's storage."""
        return memory.as_strided(self.shape, self.strides, self.offset)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: (-self.strides[axis], self.shape[axis] == 1)))

    @property
    def span(self) -> int:
        """The number of elements of storage that the tensor needs."""
        steps = ((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else self.offset + 1 + sum(steps)

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, packed_strides(self.shape, self.order), strict=True)
        return not self.offset and (0 in self.shape or all(length == 1 or own == dense for length, own, dense in axes))

    @property
    def has_aligned_rows(self) -> bool:
        """Whether every contiguous run starts on a 16-byte boundary, as vector loads and TMA need."""
        steps = (stride for stride, length in zip(self.strides, self.shape, strict=True) if stride != 1 and length != 1)
        return all(step * self.dtype.itemsize % VECTOR_BYTES == 0 for step in (*steps, self.offset))


def device_of(device: Any) -> Device:
    """Our device for one of PyTorch's."""
    return Device(device.type, device.index or 0)


def stored_bytes(metadata: Any) -> int:
    """The memory that the tensors among nested metadata take. A broadcast axis adds nothing."""
    return sum(min(x.span, math.prod(x.shape)) * x.dtype.itemsize for x in leaves(metadata, TensorMetadata))


def packed_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    return tuple(ix.evaluate(stride, {}) for stride in dense_strides(shape, order))


def hint(value: Any) -> Any:
    """A symbolic number's value in the first call. Reading it adds no guard."""
    if not isinstance(value, SYMBOLIC):
        return value
    if value.node.hint is None:
        raise Unsupported("a size or number that it needs depends on a tensor's values.")
    return value.node.pytype(value.node.hint)


def hint_or_estimate(value: Any) -> Any:
    found = estimate(value) if is_unbacked(value) else None
    return hint(value) if found is None else found


def metadata_of(tensor: Any) -> TensorMetadata:
    """The tensor's metadata. Raises Unsupported for a tensor that our kernels cannot take."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_neg():
        raise Unsupported("a tensor is not plain strided memory.")
    if dt.dtype_name(tensor.dtype) not in dt.DTYPES | dt.CODES:
        raise Unsupported(f"fusewright has no {dt.dtype_name(tensor.dtype)}.")
    if tensor.device.type not in ("cpu", "cuda") or (tensor.device.type == "cuda" and torch.version.hip):
        raise Unsupported(f"a tensor is on {tensor.device}.")
    metadata = TensorMetadata.of(tensor, hint_or_estimate)
    has_no_length = any(n < 1 and is_unbacked(traced) for n, traced in zip(metadata.shape, tensor.shape, strict=True))
    if has_no_length or min((metadata.offset, *metadata.strides)) < 0:
        raise Unsupported("a size depends on a tensor's values, and no likely value for it was found.")
    return metadata


def mapped(function: Any, value: Any, kind: Any) -> Any:
    """Applies `function` to each instance of `kind` in nested lists, tuples and dicts. Tuples become lists."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, item, kind) for key, item in value.items()}
    return [mapped(function, item, kind) for item in value] if isinstance(value, list | tuple) else value


def leaves(value: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, value, kind)
    return found
