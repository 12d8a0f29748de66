"""CuPy arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import cupy

from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.dtypes import DType, as_dtype
from fusewright.ir.errors import ArgumentError
from fusewright.runtime.adapters.base import Adapter, Caller, Results, TensorView, alignment
from fusewright.runtime.executable import Run
from fusewright.runtime.memory import Device, Layout


def _empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
    memory = cupy.cuda.alloc(math.prod(shape) * dtype.itemsize)
    return cupy.ndarray(shape, dtype.numpy, memory, tuple(stride * dtype.itemsize for stride in strides)), memory.ptr


class CuPy(Adapter):
    name = "CuPy"

    def borrow(self, array: Any) -> TensorView:
        pointer = array.data.ptr
        key = (self, array.dtype, array.shape, array.strides, array.data.device_id, pointer % VECTOR_BYTES)
        return key, pointer, array, None

    def layout(self, key: tuple[Any, ...]) -> Layout:
        _, numpy_dtype, shape, strides, number, offset = key
        dtype, device = as_dtype(numpy_dtype), Device("cuda", number)
        if any(stride % dtype.itemsize for stride in strides):
            raise ArgumentError(
                f"strides of {strides} bytes do not step over whole {dtype} elements. Copy the array first."
            )
        strides = tuple(stride // dtype.itemsize for stride in strides)
        return Layout(dtype, shape, strides, device, alignment(offset, dtype, device))

    def caller(self, device: Device, like: Any) -> Caller:
        def call(run: Run, pointers: Sequence[int], numbers: Sequence[Any], _: Sequence[TensorView]) -> Results:
            with cupy.cuda.Device(device.number):
                return run(pointers, numbers, _empty, cupy.cuda.get_current_stream().ptr)

        return call


_CUPY = CuPy()


def adapter(kind: type) -> Adapter:
    return _CUPY
