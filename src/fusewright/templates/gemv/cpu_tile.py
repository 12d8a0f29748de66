"""The weights that a CPU thread takes in one step, with its SIMD lanes on adjacent elements of the packed array.

Those elements may run along K or along N, and each may hold several weights. A sum over K may take any order, and
columns are independent, so no weight needs to be repacked or shuffled.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.kernel.ir import Element, reads_in
from fusewright.templates.gemv.weights import distance, elements_at, largest_read

#: A tile has this many vectors of columns, whose sums hide the latency of an FMA. Packing along N may force more.
VECTORS = 4
#: A step has this many vectors, which outweigh its loop. Packing may force more, but not along either axis alone.
_UNROLLED = 16
#: The weights that share an element lie within this many bits of `column` and of `k`.
_BITS = 7
#: Fewer adjacent elements than this are not worth a vector load.
_LEAST_LANES = 4
#: A group, over which scales and zero points stay in registers, has at most this many values of k.
_DEEPEST_GROUP = 128


class Axis(NamedTuple):
    """A tile's `extent` along N or K. If the lanes run along it, they are `stride` apart. All are powers of two."""

    extent: int
    lanes: int = 1
    stride: int = 1

    @property
    def offsets(self) -> list[int]:
        """Where each vector starts."""
        return [offset for offset in range(self.extent) if offset // self.stride % self.lanes == 0]

    def place(self, offset: Index) -> tuple[Index, Index]:
        """The vector and the lane that have an offset."""
        run, field = ix.divide(offset, self.stride)
        outer, lane = ix.divide(run, self.lanes)
        return outer * self.stride + field, lane

    def with_extent(self, extent: int) -> Axis:
        stride = min(self.stride, extent)
        return Axis(extent, min(self.lanes, extent // stride), stride)


def _axis(read: Element | None, name: str, length: int, most_lanes: int) -> Axis:
    """The least extent that has all the weights of its elements, with lanes if adjacent elements lie along it."""
    distances = [read and distance(read, name, 1 << bit) for bit in range(_BITS) if 1 << bit < length]
    extent = max((2 << bit for bit, moved in enumerate(distances) if moved == 0), default=1)
    first = next((bit for bit, moved in enumerate(distances) if moved != 0), 0)
    adjacent = itertools.takewhile(lambda pair: pair[1] == 1 << pair[0], enumerate(distances[first:]))
    lanes = min(1 << len(list(adjacent)), most_lanes)
    return Axis(max(extent, lanes << first), lanes, 1 << first) if lanes >= _LEAST_LANES else Axis(extent)


def _with_vectors(axis: Axis, least: int) -> Axis:
    return axis.with_extent(axis.lanes * min(max(axis.extent // axis.lanes, least), _UNROLLED))


@dataclass(frozen=True)
class Tile:
    """A run of `n.extent` columns in each of some streams, which lie far apart. Each is then one sequential read.

    Its scalars have the variables `group`, `step` and `lane`, and `run0` and so on, where the runs start.
    """

    weight: Node
    columns: int
    depth: int
    n: Axis
    k: Axis
    streams: int
    is_row_major: bool  # whether the next run lies nearer in memory than the next step
    steps: int = 1  # in a group

    @property
    def lanes(self) -> int:
        return self.n.lanes * self.k.lanes

    @property
    def width(self) -> int:
        return self.streams * self.n.extent

    @property
    def grain(self) -> int:
        """The unit of a run's start. The last run ends at the last column, so it may overlap the one before."""
        return math.gcd(self.columns, self.n.extent)

    @property
    def group_depth(self) -> int:
        return self.steps * self.k.extent

    def _at(self, stream: int, n_offset: Index, k_offset: Index) -> dict[str, Index]:
        column = ix.variable(f"run{stream}", (self.columns - self.n.extent) // self.grain + 1) * self.grain + n_offset
        k = ix.variable("group", self.depth // self.group_depth) * self.group_depth + k_offset
        k += ix.variable("step", self.steps) * self.k.extent
        n_lane, k_lane = (ix.variable("lane", axis.lanes) * axis.stride for axis in (self.n, self.k))
        return {"column": column + n_lane, "k": k + k_lane}

    def scalars(self) -> list[Node]:
        """A step's vectors of weights, by their offset along K, then by stream, and then by their offset along N."""
        places = itertools.product(self.k.offsets, range(self.streams), self.n.offsets)
        return elements_at((self.weight, self._at(stream, n, k)) for k, stream, n in places)

    def moving_reads(self) -> int:
        """How many of a vector's reads change from one step of a group to the next."""
        reads = reads_in(elements_at([(self.weight, self._at(0, 0, 0))]))
        return sum("step" in ix.names(*read.at) for read in reads)


def _with_groups(tile: Tile) -> Tile:
    """The longest group in which no more reads move than in two steps, if that is not all that move along K."""
    deepest = math.gcd(tile.depth, _DEEPEST_GROUP) // tile.k.extent
    tiles = [replace(tile, steps=1 << bit) for bit in range(1, deepest.bit_length())]
    whole = replace(tile, steps=tile.depth // tile.k.extent)
    best = min(reversed(tiles), key=Tile.moving_reads, default=whole)
    return best if best.moving_reads() < whole.moving_reads() else tile


def tile_of(weight: Node, columns: int, depth: int, lanes: int, guards: Guards) -> Tile:
    read = largest_read(weight, guards)
    n, k = _axis(read, "column", columns, lanes), _axis(read, "k", depth, lanes)
    if k.lanes > 1:
        n = Axis(n.extent)
    elif n.lanes == 1:  # each vector is gathered
        k = Axis(lanes, lanes)
    across = read and distance(read, "column", n.extent)
    down = read and distance(read, "k", max(k.extent, lanes))
    is_row_major = isinstance(across, int) and isinstance(down, int) and abs(across) < abs(down)
    n = _with_vectors(n, VECTORS if is_row_major else 1)
    n = n.with_extent(min(n.extent, 1 << columns.bit_length() - 1))
    streams = 1 if is_row_major else max(1, VECTORS // len(n.offsets))
    k = _with_vectors(k, _UNROLLED // (streams * len(n.offsets)))
    k = k.with_extent(math.gcd(k.extent, depth))
    return _with_groups(Tile(weight, columns, depth, n, k, streams, is_row_major))
