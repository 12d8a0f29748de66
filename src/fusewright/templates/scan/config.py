"""The shape of a GPU's tile for a scan."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.dtypes import DType
from fusewright.ir.target import BUSY_THREADS, LINE_BYTES, SECTOR_BYTES, Target
from fusewright.kernel.ir import reads_in, varying
from fusewright.schedule.auto.tiling import ceil_div, power_of_two
from fusewright.templates.matmul.config import sized
from fusewright.templates.scalars import values_of
from fusewright.templates.scan.problem import Problem

#: A thread keeps this many registers of data, which leaves room for four blocks of the most threads in an SM.
_DATA_REGISTERS, _MOST_THREADS = 32, 256
#: More vectors or instructions than these, unrolled in one thread, take long to compile and gain nothing.
_MOST_VECTORS, _MOST_WORK = 16, 512
#: A block walks up to this many tiles sooner than a look-back, with its memset and its counter, could start.
_FEW_TILES = 3
#: It walks more if the blocks make this many waves, so that the last costs little. Its carry is a serial sum, though.
_MANY_WAVES, _MOST_TILES = 4, 64
_INVARIANT_VECTORS, _LONGEST_INVARIANT_CLASS = 8, 2**14


class Tile(NamedTuple):
    """Along the axis, a tile is `warps` x `rounds` x `lanes` x `run` elements, from the slowest.

    So a thread holds `rounds` runs of consecutive elements. The warp's other lanes take other sequences. A vector of
    `width` elements is a run if the tile is `along_axis`, and otherwise has one element of each of `width` sequences.
    """

    along_axis: bool
    width: int
    warps: int
    rounds: int
    lanes: int
    run: int
    looks_back: bool = False  # whether each tile has a block of its own; if not, a block walks its sequences

    @property
    def length(self) -> int:
        return self.warps * self.rounds * self.lanes * self.run

    @property
    def chains(self) -> int:
        """How many sequences a thread works on."""
        return 1 if self.along_axis else self.width

    @property
    def vectors(self) -> int:
        return self.rounds * self.run * self.chains // self.width

    def threads(self, target: Target) -> int:
        """A block has several warps for the same sequences, or else one warp for each of several groups of them."""
        return self.warps * target.warp_size if self.warps > 1 else _MOST_THREADS // 2

    def sequences(self, target: Target) -> int:
        return self.threads(target) // (self.warps * self.lanes) * self.chains


def words(dtypes: Sequence[DType]) -> int:
    """The registers that a tuple takes."""
    return sum(ceil_div(dtype.itemsize, 4) for dtype in dtypes)


def _itemsize(problem: Problem, name: str) -> int:
    """The largest element among the arrays that a variable moves through."""
    moving = varying(problem.scalars, name)
    return max((read.dtype.itemsize for read in reads_in(problem.scalars) if read in moving), default=4)


def _elements(problem: Problem, name: str) -> int:
    """How many elements a thread has room for. What the epilogue reads is loaded with the members."""
    moving, later = varying(problem.scalars, name), reads_in(values_of(problem.outputs))
    first = [read for read in reads_in(problem.members) if read not in later]
    at_first, kept = (sum(read.dtype.itemsize for read in reads if read in moving) for reads in (first, later))
    each = max(at_first, 4 * words(problem.spec.dtypes)) + kept
    return max(1, min(4 * _DATA_REGISTERS // each, _MOST_WORK // max(1, problem.spec.cost)))


def _filled(tile: Tile, length: int, target: Target) -> Tile:
    """The tile with as many warps as the axis can use, and then with as few rounds as cover it in as many steps."""
    warps = min(power_of_two(ceil_div(length, tile.length)), _MOST_THREADS // target.warp_size)
    steps = ceil_div(length, warps * tile.length)
    rounds = ceil_div(length, steps * warps * tile.lanes * tile.run)
    return tile._replace(warps=warps, rounds=rounds, looks_back=steps > _FEW_TILES)


def _along_axis(problem: Problem, length: int, target: Target, share: int) -> Tile:
    itemsize = _itemsize(problem, "position")
    width = problem.guards.assume_multiple(problem.length, VECTOR_BYTES // itemsize)
    lanes = min(target.warp_size, power_of_two(ceil_div(length, width)))
    if lanes * width >= length and lanes * width * itemsize > LINE_BYTES:  # one vector a thread is too few in flight
        lanes //= 2
    if problem.contiguous_bytes("sequence") * 4 > problem.contiguous_bytes("position"):  # it transposes too
        lanes = min(lanes, target.warp_size * itemsize // SECTOR_BYTES)
    rounds = min(_MOST_VECTORS, _elements(problem, "position") // (width * share))
    return Tile(True, width, 1, max(1, rounds), lanes, width)


def _across_axis(problem: Problem, length: int, target: Target, share: int) -> Tile:
    """A cache line's worth of sequences, so that few of them still make many tiles, with few totals in each."""
    itemsize, guards = _itemsize(problem, "sequence"), problem.guards
    width = guards.assume_multiple(problem.others[-1], VECTOR_BYTES // itemsize)
    sequences = min(power_of_two(sized(problem.sequences, guards)), LINE_BYTES // itemsize, target.warp_size)
    vectors = min(_MOST_VECTORS, max(1, _elements(problem, "sequence") // (width * share)))
    lanes = min(target.warp_size * width // sequences, power_of_two(ceil_div(length, vectors)))
    if sequences * itemsize < SECTOR_BYTES:  # neighbouring lanes must share their sectors
        return Tile(False, width, 1, vectors, lanes, 1)
    return Tile(False, width, 1, 1, lanes, min(vectors, ceil_div(length, lanes)))


def _invariant(problem: Problem, target: Target) -> Tile:
    """A tile that depends only on the length's power of two."""
    length = 2
    while length < _LONGEST_INVARIANT_CLASS and not problem.guards.at_most(problem.length, length):
        length *= 2
    rounds = max(1, min(_INVARIANT_VECTORS, _DATA_REGISTERS // (2 * words(problem.spec.dtypes))))
    return _filled(Tile(True, 1, 1, rounds, min(length, target.warp_size), 1), length, target)


def tiles(problem: Problem, target: Target) -> list[Tile]:
    """The tiles that are worth timing, the likeliest to be fastest first."""
    if problem.spec.batch_invariant:
        return [_invariant(problem, target)]
    length, sequences = (sized(extent, problem.guards) for extent in (problem.length, problem.sequences))
    is_across = problem.contiguous_bytes("sequence") > problem.contiguous_bytes("position")
    found = []
    for share in (1, 2):
        tile = _filled((_across_axis if is_across else _along_axis)(problem, length, target, share), length, target)
        waves = math.ceil(sequences / tile.sequences(target)) * tile.threads(target) / (BUSY_THREADS * target.sm_count)
        if tile.looks_back and length <= _MOST_TILES * tile.length:
            walking = tile._replace(looks_back=False)
            found += [walking, tile] if waves >= _MANY_WAVES else [tile, walking]
        else:
            found.append(tile)
    return list(dict.fromkeys(found))
