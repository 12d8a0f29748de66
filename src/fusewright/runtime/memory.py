"""Devices, and the layout of an array's elements in their memory, whatever framework owns the array."""

import ctypes
import math
import re
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusewright.backends.interface import GPU_BACKENDS, Backend, Gpu, backend, default_backend
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError
from fusewright.ir.target import Target
from fusewright.system import addresses

_OVERLAP_EFFORT = 100_000


class Device(NamedTuple):
    """`kind` is the name of the device's back end."""

    kind: str
    number: int = 0

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}" if self.kind in GPU_BACKENDS else self.kind

    @property
    def backend(self) -> Backend:
        return backend(self.kind)

    @property
    def gpu(self) -> Gpu | None:
        """Its memory and streams. None for the CPU and the emulator, which use host memory and have no streams."""
        return self.backend.gpu(self.number)

    @property
    def target(self) -> Target:
        return self.backend.target(self.number)

    def synchronize(self) -> None:
        if gpu := self.gpu:
            gpu.synchronize()

    def is_capturing(self, stream: int) -> bool:
        return self.backend.is_capturing(self.number, stream)


HOST, EMULATOR = Device("cpu"), Device("emulator")


def find_device(name: str | None = None) -> Device:
    """The CPU, or a GPU by its back end's name and an optional ":N". By default, the current GPU or else the CPU."""
    name = default_backend() if name is None else name
    if name == "cpu":
        return HOST
    found = re.fullmatch(r"(\w+)(?::(\d+))?", str(name or GPU_BACKENDS[0]))
    if found is None or found[1] not in GPU_BACKENDS:
        gpus = ", ".join(f"'{kind}' or '{kind}:N'" for kind in GPU_BACKENDS)
        raise ArgumentError(f"unknown device {name!r}; use 'cpu', {gpus}.")
    owner = backend(found[1])
    count = owner.device_count()
    number = int(found[2]) if found[2] else owner.current_device()
    if number >= count:
        raise ArgumentError(f"there is no {name}: this machine has {count} GPUs, counted from 0.")
    return Device(found[1], number)


def device_of(address: int) -> Device:
    """The GPU that has memory at an address, or else the CPU."""
    kind = default_backend()
    number = backend(kind).device_of(address) if address > 0 else None
    return HOST if number is None else Device(kind, number)


class Layout(NamedTuple):
    """An array's layout. Strides count elements. A `negated` array's memory holds the negatives of its values."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: Device
    alignment: int
    writable: bool = True
    negated: bool = False

    @property
    def span(self) -> tuple[int, int]:
        return addresses.span(self.shape, self.strides, self.dtype.itemsize)

    @property
    def walk(self) -> list[tuple[int, int]]:
        """The length and stride of each axis that has more than one element."""
        return [(length, stride) for length, stride in zip(self.shape, self.strides, strict=True) if length != 1]

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may share memory. It can be true of axes that interleave without touching."""
        reach = 0
        for length, stride in sorted(self.walk, key=lambda axis: abs(axis[1])):
            if abs(stride) <= reach and 0 not in self.shape:
                return True
            reach += (length - 1) * abs(stride)
        return False


def concrete(buffer: Buffer, symbols: Mapping[str, Any], device: Device) -> Layout:
    shape, strides = (tuple(ix.evaluate(x, symbols) for x in part) for part in (buffer.shape, buffer.strides))
    return Layout(buffer.dtype, shape, strides, device, buffer.alignment)


def view(pointer: int, layout: Layout) -> NDArray[Any]:
    """A NumPy array over memory that the caller keeps alive. Its elements may be read only if that is host memory."""
    if 0 in layout.shape:
        return np.empty(layout.shape, layout.dtype.numpy)
    size = layout.dtype.itemsize
    interface = {
        "version": 3,
        "data": (pointer, False),
        "typestr": np.dtype(f"u{size}").str,
        "shape": layout.shape,
        "strides": tuple(stride * size * (n != 1) for n, stride in zip(layout.shape, layout.strides, strict=True)),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(layout.dtype.numpy)


def is_mapped(first: int, end: int, device: Device) -> bool:
    """Whether the device can reach these bytes. On a GPU, only the first and the last are checked."""
    if not 0 < first < end < 2**63:
        return False
    if device.gpu:
        return device.backend.device_of(first) == device.backend.device_of(end - 1) == device.number
    return addresses.is_mapped(first, end)


def overlap(a: tuple[int, Layout], b: tuple[int, Layout]) -> bool:
    """Whether two arrays share an element; true also where that is too hard to rule out."""
    try:
        return bool(np.shares_memory(view(*a), view(*b), max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def poison(pointer: int, shape: Sequence[int], dtype: DType, device: Device) -> None:
    """Fill a new array with bytes that are NaN in every float format, so that an unwritten element shows."""
    filler = np.full(math.prod(shape) * dtype.itemsize, 0xFF, np.uint8)
    copy(pointer, filler.ctypes.data, filler.size, device)


def copy(dest: int, source: int, size: int, device: Device) -> None:
    """Copy bytes within a device or to and from it, once all its work is done, and wait for the copy."""
    if not size:
        return
    if gpu := device.gpu:
        gpu.copy(dest, source, size)
    else:
        ctypes.memmove(dest, source, size)


def _spanned(pointer: int, layout: Layout) -> tuple[NDArray[Any], NDArray[Any]]:
    """Copies all the bytes that an array spans to the host. Returns those bytes, and a view of the array in them."""
    first, end = layout.span
    raw = np.empty(end - first, np.uint8)
    copy(raw.ctypes.data, pointer + first, raw.size, layout.device)
    return raw, view(raw.ctypes.data - first, layout)


def download(pointer: int, layout: Layout) -> NDArray[Any]:
    """A host copy of the array at this address."""
    _raw, array = _spanned(pointer, layout)
    return array.copy()


def overwrite(pointer: int, layout: Layout, values: NDArray[Any]) -> None:
    if layout.device.gpu is None:  # only the elements, since other threads may be writing between them
        view(pointer, layout)[...] = values
        return
    raw, array = _spanned(pointer, layout)
    array[...] = values
    copy(pointer + layout.span[0], raw.ctypes.data, raw.size, layout.device)


def image(layout: Layout, values: NDArray[Any]) -> NDArray[Any]:
    """The bytes that an array of these values spans, with zeros in its gaps."""
    first, end = layout.span
    raw = np.zeros(end - first, np.uint8)
    view(raw.ctypes.data - first, layout)[...] = values
    return raw
