"""Where an array's elements are, whatever framework owns them."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import re
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusewright.backends.cuda import driver
from fusewright.backends.cuda.targets import cuda_target
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError
from fusewright.ir.target import CPU, Target

_OVERLAP_EFFORT = 100_000
#: With this, msync does nothing but fail where nothing is mapped.
_MS_ASYNC = 1


class Device(NamedTuple):
    kind: str
    number: int = 0

    def __str__(self) -> str:
        return f"cuda:{self.number}" if self.kind == "cuda" else self.kind

    @property
    def target(self) -> Target:
        return driver.target(self.number) if self.kind == "cuda" else CPU if self == HOST else cuda_target(90)


HOST, EMULATOR = Device("cpu"), Device("emulator")


def find_device(name: str | None = None) -> Device:
    """The device "cpu", "cuda" or "cuda:N"; by default the current GPU if there is one, else the CPU."""
    if name == "cpu" or (name is None and not driver.device_count()):
        return HOST
    found = re.fullmatch(r"cuda(?::(\d+))?", str(name or "cuda"))
    if found is None:
        raise ArgumentError(f"unknown device {name!r}; use 'cpu', 'cuda' or 'cuda:N'.")
    driver.driver()  # says what is missing, if there is no GPU
    number = int(found[1]) if found[1] else driver.current_device()
    if number >= driver.device_count():
        raise ArgumentError(f"there is no {name}: this machine has {driver.device_count()} GPUs, counted from 0.")
    return Device("cuda", number)


class Layout(NamedTuple):
    """Strides count elements. A `negated` array holds the negatives of its values."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: Device
    alignment: int
    writable: bool = True
    negated: bool = False

    @property
    def span(self) -> tuple[int, int]:
        """The first byte and the one after the last, counted from the first element."""
        if 0 in self.shape:
            return 0, 0
        reach = [
            (length - 1) * stride * self.dtype.itemsize for length, stride in zip(self.shape, self.strides, strict=True)
        ]
        return sum(min(step, 0) for step in reach), sum(max(step, 0) for step in reach) + self.dtype.itemsize

    @property
    def walk(self) -> list[tuple[int, int]]:
        """The length and stride of each axis that has more than one element."""
        return [(length, stride) for length, stride in zip(self.shape, self.strides, strict=True) if length != 1]

    @property
    def overlaps_itself(self) -> bool:
        """May also be true of axes that interleave without touching."""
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
    """A NumPy array over memory that the caller keeps alive. Only the host's may be read through it."""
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
    """Whether the device can reach these bytes. Of a GPU's, only the two ends are asked about."""
    if not 0 < first < end < 2**63:
        return False
    if device.kind == "cuda":
        return driver.device_of(first) == driver.device_of(end - 1) == device.number
    start = first - first % mmap.PAGESIZE
    return not _libc().msync(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MS_ASYNC)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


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
    if device.kind != "cuda":
        ctypes.memmove(dest, source, size)
        return
    driver.synchronize(device.number)
    with driver.on_device(device.number) as cu:
        driver.checked(cu.cuMemcpy(dest, source, size))
    driver.synchronize(device.number)


def _spanned(pointer: int, layout: Layout) -> tuple[NDArray[Any], NDArray[Any]]:
    """A copy on the host of all the bytes that an array spans, and the array in them."""
    first, end = layout.span
    raw = np.empty(end - first, np.uint8)
    copy(raw.ctypes.data, pointer + first, raw.size, layout.device)
    return raw, view(raw.ctypes.data - first, layout)


def download(pointer: int, layout: Layout) -> NDArray[Any]:
    """A copy on the host of what memory holds."""
    _raw, array = _spanned(pointer, layout)
    return array.copy()


def overwrite(pointer: int, layout: Layout, values: NDArray[Any]) -> None:
    if layout.device.kind != "cuda":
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
