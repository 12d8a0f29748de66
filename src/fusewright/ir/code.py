"""Generated code, how to call it, and what it costs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Index
from fusewright.ir.nodes import Failure
from fusewright.ir.target import Target


class Argument(NamedTuple):
    """One 8-byte parameter: Python that computes it from a call's symbols, and its `struct` code."""

    source: str
    code: str


#: A tensor map in one call: an element's bytes, then the shape, strides, box and tf32.
MapLayout: TypeAlias = tuple[int, tuple[int, ...], tuple[int, ...], tuple[int, int], bool]


class TensorMap(NamedTuple):
    """A parameter of 128 bytes that describes an array to a GPU's copy engine. Its axes run from the innermost."""

    buffer: Buffer
    offset: Index
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    box: tuple[int, Index]  # what one copy takes of the first two axes
    tf32: bool  # whether the copy rounds to it


@dataclass(frozen=True)
class KernelCode:
    """The parameters are the buffers' addresses, then `arguments`, then `maps`."""

    name: str
    source: str
    target: Target
    buffers: tuple[Buffer, ...]
    written: tuple[Buffer, ...]
    arguments: tuple[Argument, ...]
    blocks: Index
    cluster: int  # blocks
    threads: tuple[int, int]
    shared_bytes: int
    failures: tuple[Failure, ...]  # on the CPU, a kernel that returns k has met failures[k - 1]
    maps: tuple[TensorMap, ...] = ()
    scratch: Buffer | None = None  # a few words of its own, which each launch finds at 0
    uses_scratch: str = "True"  # Python for whether a call does
    reporter: KernelCode | None = None  # runs next, and asserts that the scratch holds no failure
    waits: bool = False  # it may start while the kernel before it ends, since it waits for that one itself


class Transfer(NamedTuple):
    """So many elements of an array are `wanted`, but none needs to be moved twice."""

    wanted: Index
    size: Index
    itemsize: int


class Cost(NamedTuple):
    transfers: tuple[Transfer, ...] = ()
    products: Index = 0  # of two numbers, in a template
    counts_masked: bool = False  # whether `products` has those of scores that the kernel may skip

    def bytes_moved(self, value: Callable[[Index], int]) -> int:
        return sum(min(value(wanted), value(size)) * itemsize for wanted, size, itemsize in self.transfers)
