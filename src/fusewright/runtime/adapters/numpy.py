"""NumPy arrays, with ml_dtypes' types."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fusewright.ir.dtypes import DType, as_dtype, uint8
from fusewright.ir.errors import ArgumentError
from fusewright.ir.target import CPU_LINE_BYTES
from fusewright.runtime.adapters.base import Adapter, Caller, TensorView
from fusewright.runtime.memory import HOST, Device, Layout

_SMALL_BYTES = 4096


def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, aligned: bool = False) -> tuple[Any, int]:
    """Allocates an array. A large one starts on a cache line, so that no vector store straddles two."""
    size = math.prod(shape) * dtype.itemsize
    slack = CPU_LINE_BYTES if aligned or size > _SMALL_BYTES else 0
    raw = np.empty(size + slack, np.uint8)
    start = raw.ctypes.data
    offset = -start % slack if slack else 0
    return np.ndarray(shape, dtype.numpy, raw, offset, [stride * dtype.itemsize for stride in strides]), start + offset


class NumPy(Adapter):
    name = "NumPy"

    def borrow(self, array: Any) -> TensorView:
        flags, dtype = array.flags, array.dtype
        # Kernels load whole native elements, so the rare array that has none goes through a copy.
        held = array if flags.aligned and dtype.isnative else np.array(array, dtype.newbyteorder("="))
        key = (self, dtype, held.shape, held.strides, flags.writeable)
        return key, held.ctypes.data, array, held

    def layout(self, key: tuple[Any, ...]) -> Layout:
        _, numpy_dtype, shape, strides, writable = key
        dtype = as_dtype(numpy_dtype)
        strides = tuple(stride // dtype.itemsize for stride in strides)
        return Layout(dtype, shape, strides, HOST, dtype.itemsize, writable)

    def in_bytes(self, key: tuple[Any, ...]) -> Layout:
        _, dtype, shape, strides, writable = key
        return self.layout((self, np.uint8, shape, [stride // max(dtype.itemsize, 1) for stride in strides], writable))

    def caller(self, device: Device, like: Any) -> Caller:
        return lambda run, pointers, numbers, _: run(pointers, numbers, empty, 0)

    def written(self, tensor_view: TensorView) -> None:
        _, _, array, held = tensor_view
        if held is not array:
            array[...] = held


NUMPY = NumPy()


def require_copies_apart(tensor_views: Sequence[TensorView], written: Collection[int]) -> None:
    """Refuses overlaps of byte-swapped or misaligned arrays. Those are copied, which hides them from `Overlaps`."""
    arrays = {at: view[2] for at, view in enumerate(tensor_views) if isinstance(view[2], np.ndarray)}
    for at in (at for at, x in arrays.items() if not (x.flags.aligned and x.dtype.isnative)):
        x, others = arrays[at], arrays.keys() - {at} if at in written else arrays.keys() & written
        repeats = at in written and Layout(uint8, x.shape, x.strides, HOST, 1).overlaps_itself
        if repeats or any(np.shares_memory(x, arrays[other]) for other in others):
            raise ArgumentError(
                f"array {at} is byte-swapped or misaligned, and shares memory with elements that are written. "
                "Pass a copy."
            )


def adapter(kind: Any) -> Adapter:
    if hasattr(kind, "mask"):
        raise ArgumentError(f"{kind.__name__} is not supported, since its mask would be ignored. Pass .filled(value).")
    if any(getattr(kind, name) is not getattr(np.ndarray, name) for name in ("__array_ufunc__", "__mul__")):
        raise ArgumentError(
            f"{kind.__name__} gives its own meaning to ops, which would be ignored. Pass np.asarray(array)."
        )
    return NUMPY
