"""Generated code, how to call it, and what it costs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Index
from fusewright.ir.nodes import Failure
from fusewright.ir.target import Target

#: For each dtype that an argument can have, the `struct` format of its 8-byte slot.
SLOT_FORMATS = {dt.int32: "i4x", dt.uint32: "I4x", dt.int64: "q", dt.uint64: "Q", dt.float64: "d"}


class Argument(NamedTuple):
    """A kernel parameter that the host computes for each call. Its value is at the start of an 8-byte slot."""

    value: host.Value
    dtype: dt.DType

    @property
    def code(self) -> str:
        """The slot's `struct` format."""
        return SLOT_FORMATS[self.dtype]


#: A tensor map in one call: the bytes of an element, then the shape, strides, box and tf32.
MapLayout: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], tuple[int, ...], bool]


class TensorMap(NamedTuple):
    """A kernel parameter of 128 bytes that describes an array to TMA. Its axes run from the innermost."""

    buffer: Buffer
    offset: Index
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    #: The extent of one copy along the first two axes. In im2col mode, the axes are the channels, the spatial ones and
    #: the images, and a copy has consecutive pixels. Each spatial axis then adds its two corners and traversal stride.
    box: tuple[Index, ...]
    tf32: bool  # whether the copy rounds float32 to tf32

    @property
    def is_im2col(self) -> bool:
        return len(self.box) > 2


@dataclass(frozen=True)
class KernelCode:
    """A kernel's source and how to launch it. Its parameters are the buffers' addresses, `arguments`, then `maps`."""

    name: str
    source: str
    target: Target
    buffers: tuple[Buffer, ...]
    written: tuple[Buffer, ...]
    arguments: tuple[Argument, ...]
    blocks: Index
    cluster: int  # blocks in a cluster
    threads: tuple[int, int]
    shared_bytes: int
    failures: tuple[Failure, ...]  # on the CPU, a kernel that returns k has met failures[k - 1]
    maps: tuple[TensorMap, ...] = ()
    scratch: Buffer | None = None  # global memory that the host zeroes before the launch
    uses_scratch: host.Value = True  # the condition under which a call needs it zeroed
    reporter: KernelCode | None = None  # a kernel that runs next, and asserts that the scratch records no failure
    waits: bool = False  # it waits for the previous kernel itself, so it can be launched with PDL
    #: Unless this is None, the first argument is a flag. If set, the kernel loads these before its wait, and may launch
    #: its dependents before it too.
    early_loads: tuple[Buffer, ...] | None = None

    def with_early_start(self, flag: Index) -> KernelCode:
        assert self.early_loads is not None
        return replace(self, arguments=(Argument(flag, dt.int32), *self.arguments[1:]))


class Transfer(NamedTuple):
    """A kernel's traffic to one array: it accesses `wanted` elements, but need not move any of the `size` twice."""

    wanted: Index
    size: Index
    itemsize: int


class Cost(NamedTuple):
    transfers: tuple[Transfer, ...] = ()
    products: Index = 0  # the multiply-adds of a matmul or attention
    counts_masked: bool = False  # whether `products` includes masked scores, which the kernel may skip

    def bytes_moved(self, value: Callable[[Index], int]) -> int:
        return sum(min(value(wanted), value(size)) * itemsize for wanted, size, itemsize in self.transfers)
