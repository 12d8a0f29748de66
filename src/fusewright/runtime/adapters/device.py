"""Arrays allocated by a GPU's driver, for the demo and for saved weights, which need no framework."""

from __future__ import annotations

import collections
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.dtypes import DType, as_dtype
from fusewright.runtime import memory
from fusewright.runtime.adapters import KNOWN
from fusewright.runtime.adapters.base import Adapter, Caller, TensorView, alignment
from fusewright.runtime.adapters.emulated import Emulated
from fusewright.runtime.memory import EMULATOR, Device, Layout

#: Dropped blocks by device and size. All work is on the default stream, so they can be reused at once.
_free: dict[tuple[Device, int], list[int]] = collections.defaultdict(list)


class DeviceArray:
    layout: Layout
    pointer: int

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, device: Device) -> None:
        self.layout = Layout(dtype, shape, strides, device, VECTOR_BYTES)
        size = math.prod(shape) * dtype.itemsize
        gpu, pool = device.gpu, _free[device, size]
        assert gpu is not None
        self.pointer = pool.pop() if pool else gpu.allocate(size)
        weakref.finalize(self, pool.append, self.pointer)


def placed(image: bytes | memoryview | NDArray[Any] | None, layout: Layout) -> Any:
    """An array on the layout's device, from the bytes that it spans. It is aligned exactly as the layout says."""
    (first, end), device = layout.span, layout.device
    if image is not None and len(image) != end - first:
        raise ValueError(f"an array that spans {end - first} bytes has {len(image)}")
    size, source = end - first + VECTOR_BYTES, np.frombuffer(b"" if image is None else image, np.uint8)
    gpu = device.gpu
    if gpu is None:
        raw = np.zeros(size, np.uint8)
        lead = (layout.alignment + first - raw.ctypes.data) % VECTOR_BYTES
        raw[lead : lead + source.size] = source
        strides = [stride * layout.dtype.itemsize for stride in layout.strides]
        array = np.ndarray(layout.shape, layout.dtype.numpy, raw, lead - first, strides)
        return Emulated(array) if device == EMULATOR else array
    on_gpu, start = DeviceArray.__new__(DeviceArray), gpu.allocate(size)
    weakref.finalize(on_gpu, gpu.free, start).atexit = False
    on_gpu.pointer = start + (layout.alignment + first) % VECTOR_BYTES - first
    on_gpu.layout = layout._replace(alignment=alignment(on_gpu.pointer, layout.dtype, device))
    memory.copy(on_gpu.pointer + first, source.ctypes.data, source.size, device)
    return on_gpu


def upload(array: NDArray[Any], device: Device) -> Any:
    array = np.ascontiguousarray(array)
    strides = tuple(step // array.itemsize for step in array.strides)
    layout = Layout(as_dtype(array.dtype), array.shape, strides, device, VECTOR_BYTES)
    return placed(array.reshape(-1).view(np.uint8), layout)


class _Driver(Adapter):
    name, has_stream = "driver", False

    def borrow(self, array: DeviceArray) -> TensorView:
        return (self, array.layout), array.pointer, array, None

    def caller(self, device: Device, like: Any) -> Caller:
        def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
            array = DeviceArray(shape, strides, dtype, device)
            return array, array.pointer

        return lambda run, pointers, numbers, _: run(pointers, numbers, empty, 0)


KNOWN[DeviceArray] = _Driver()
