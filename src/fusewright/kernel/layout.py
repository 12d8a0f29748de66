"""Layouts as values: which lane and register hold an element, and where an element lies in shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.index import Index
from fusewright.ir.target import LINE_BYTES
from fusewright.kernel.ir import Element

Axis: TypeAlias = Literal["row", "column"]


class Mode(NamedTuple):
    """One digit of a lane's or a register's number. Each of its steps moves `stride` along an axis of the matrix."""

    extent: int
    axis: Axis
    stride: int


def _coordinate(modes: Iterable[Mode], number: Index, axis: Axis) -> Index:
    found: Index = 0
    for mode in modes:
        number, digit = ix.divide(number, mode.extent)
        if mode.axis == axis:
            found += digit * mode.stride
    return found


@dataclass(frozen=True)
class Layout:
    """How a warp's registers hold a matrix, as in CuTe. The modes run from the fastest digit.

    Each mode moves along one axis, so a thread holds a grid: its i-th row crossed with its j-th column.
    """

    lanes: tuple[Mode, ...]
    registers: tuple[Mode, ...]

    def _along(self, axis: Axis) -> list[Mode]:
        return sorted((mode for mode in self.registers if mode.axis == axis), key=lambda mode: mode.stride)

    def extent(self, axis: Axis) -> int:
        return 1 + sum((mode.extent - 1) * mode.stride for mode in (*self.lanes, *self.registers) if mode.axis == axis)

    @property
    def size(self) -> int:
        """The number of elements that each thread holds."""
        return math.prod(mode.extent for mode in self.registers)

    def count(self, axis: Axis) -> int:
        """The number of rows or columns in which a thread holds elements."""
        return math.prod(mode.extent for mode in self._along(axis))

    def run(self, axis: Axis) -> int:
        """How many of a thread's rows or columns are adjacent."""
        return next((mode.extent for mode in self._along(axis) if mode.stride == 1), 1)

    def origin(self, axis: Axis, lane: Index) -> Index:
        """The first row or column of a lane."""
        return _coordinate(self.lanes, lane, axis)

    def offset(self, axis: Axis, number: Index) -> Index:
        """How far a thread's row or column of this number lies from its first."""
        return _coordinate(self._along(axis), number, axis)

    def position(self, axis: Axis, lane: Index, number: Index) -> Index:
        """The matrix's row or column that is the `number`-th of those in which a lane holds elements."""
        return self.origin(axis, lane) + self.offset(axis, number)

    def register(self, i: Index, j: Index) -> Index:
        """The register that holds a thread's i-th row and j-th column."""
        digits: dict[Mode, Index] = {}
        axes: tuple[tuple[Axis, Index], ...] = (("row", i), ("column", j))
        for axis, number in axes:
            for mode in self._along(axis):
                number, digits[mode] = ix.divide(number, mode.extent)
        found: Index = 0
        for mode in reversed(self.registers):
            found = found * mode.extent + digits[mode]
        return found

    def lane_bits(self, axis: Axis) -> range:
        """The bits of the lane's number that move along an axis. They are adjacent in every MMA's layouts."""
        position = [mode.axis for mode in self.lanes].index(axis)
        first = math.prod(mode.extent for mode in self.lanes[:position]).bit_length() - 1
        return range(first, first + self.lanes[position].extent.bit_length() - 1)

    def repeated(self, axis: Axis, count: int, stride: int | None = None) -> Layout:
        """The layout of `count` copies along an axis. They are adjacent unless a stride is given."""
        mode = Mode(count, axis, stride or self.extent(axis))
        return self if count == 1 else Layout(self.lanes, (*self.registers, mode))


@dataclass(frozen=True)
class Fragment(Buffer):
    """Registers that are packed into 32-bit words, as an MMA takes them and as a vectorised load fills them."""


#: Each (shift, mask) replaces a byte offset x by x ^ (x >> shift & mask).
Swizzle: TypeAlias = tuple[tuple[int, int], ...]
#: In each line of 128 bytes, the eight pieces of 16 are permuted by the line's number, as TMA and MMAs expect.
SWIZZLE_128: Swizzle = ((3, 0x70),)


@dataclass(frozen=True)
class SharedTile(Buffer):
    """Shared memory that a template places itself, and orders with mbarriers or warp barriers."""

    start: int = 0  # bytes
    swizzle: Swizzle = ()

    @property
    def period(self) -> int:
        """The number of bytes after which the swizzle repeats."""
        return max((1 << (mask << shift).bit_length() for shift, mask in self.swizzle), default=1)


@dataclass(frozen=True)
class SharedMatrix:
    """A matrix in each stage of a pipeline. Its contiguous axis is cut into swizzled blocks that are 128 bytes wide.

    The tile's shape is (stages, blocks, lines, elements in a line).
    """

    tile: SharedTile

    @property
    def lines(self) -> int:
        return ix.content(self.tile.shape[2])

    @property
    def block_width(self) -> int:
        return LINE_BYTES // self.tile.dtype.itemsize

    def at(self, stage: Index, line: Index, along: Index) -> Element:
        block, inside = ix.divide(along, self.block_width)
        return self.tile[stage, block, line, inside]
