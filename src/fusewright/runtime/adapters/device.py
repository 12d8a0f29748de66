"""Arrays straight from the CUDA driver, so that the demo runs on a GPU with no framework installed."""

from __future__ import annotations

import collections
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.dtypes import DType, as_dtype
from fusewright.runtime import cuda, memory
from fusewright.runtime.adapters import KNOWN
from fusewright.runtime.adapters.base import Adapter, Caller, Loan
from fusewright.runtime.memory import Device, Layout

#: Dropped blocks by device and size. All work is on the default stream, so they can be reused at once.
_free: dict[tuple[Device, int], list[int]] = collections.defaultdict(list)


class DeviceArray:
    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, device: Device) -> None:
        self.layout = Layout(dtype, shape, strides, device, VECTOR_BYTES)
        size = max(1, math.prod(shape) * dtype.itemsize)
        pool = _free[device, size]
        if not pool:
            with cuda.on_device(device.number) as cu:
                pool.append(int(cuda.checked(cu.cuMemAlloc(size))))
        self.pointer = pool.pop()
        weakref.finalize(self, pool.append, self.pointer)


def upload(array: NDArray[Any], device: Device) -> DeviceArray:
    array = np.ascontiguousarray(array)
    twin = DeviceArray(
        array.shape, tuple(step // array.itemsize for step in array.strides), as_dtype(array.dtype), device
    )
    memory.copy(twin.pointer, array.ctypes.data, array.nbytes, device)
    return twin


class _Driver(Adapter):
    name = "driver"

    def borrow(self, array: DeviceArray) -> Loan:
        return (self, array.layout), array.pointer, array, None

    def caller(self, device: Device, like: Any) -> Caller:
        def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
            array = DeviceArray(shape, strides, dtype, device)
            return array, array.pointer

        return lambda run, pointers, numbers, _: run(pointers, numbers, empty, 0)


KNOWN[DeviceArray] = _Driver()
