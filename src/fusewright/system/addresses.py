"""Ranges of addresses: those that an array spans, and whether the process has them mapped."""

import ctypes
import functools
import mmap
from collections.abc import Sequence

#: With this flag, msync does nothing but fail where nothing is mapped.
_MS_ASYNC = 1


def span(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The offsets of an array's first byte and of the byte after its last, from the element at index 0."""
    if 0 in shape:
        return 0, 0
    reach = [(length - 1) * stride * itemsize for length, stride in zip(shape, strides, strict=True)]
    return sum(min(step, 0) for step in reach), sum(max(step, 0) for step in reach) + itemsize


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def is_mapped(first: int, end: int) -> bool:
    start = first - first % mmap.PAGESIZE
    return not _libc().msync(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MS_ASYNC)
