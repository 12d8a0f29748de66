"""The shape of a GPU's tile for a scan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.dtypes import DType
from fusewright.ir.target import BUSY_THREADS, LINE_BYTES, SECTOR_BYTES, Target
from fusewright.kernel.ir import Element, reads_in, varying
from fusewright.schedule.auto.tiling import ceil_div, power_of_two
from fusewright.templates.matmul.config import sized
from fusewright.templates.scalars import values_of
from fusewright.templates.scan.problem import Problem

#: A block's threads, and the registers of data in each. An SM has room for four such blocks.
_THREADS, _DATA_REGISTERS = 256, 32
#: An SM's registers, and those that a thread needs besides its data: in any kernel, and for each word of the tuple.
_SM_REGISTERS, _FIXED_REGISTERS, _WORD_REGISTERS = 2**16, 11, 21
#: More vectors or instructions than these, unrolled in one thread, take long to compile and gain nothing.
_MOST_VECTORS, _MOST_WORK = 16, 512
#: A block walks up to this many tiles sooner than a look-back, with its memset and its counter, could start.
_FEW_TILES = 3
#: It walks more if the blocks make this many waves, so that the last costs little. Its carry is a serial sum, though.
_MANY_WAVES, _MOST_TILES = 4, 64
#: Neighbouring lanes take at least this many consecutive elements, or each store would touch little of a sector.
_FEWEST_ELEMENTS = 4
#: With batch invariance, all lengths above this get one tile.
_LONG = 2**13


class Tile(NamedTuple):
    """Along the axis, a tile is `warps` x `rounds` x `lanes` x `run` elements, from the slowest.

    So a thread holds `rounds` runs of consecutive elements. The warp's other lanes take other sequences. A vector of
    `width` elements is a run if the tile is `along_axis`, and otherwise has one element of each of `width` sequences.
    """

    along_axis: bool
    width: int
    lanes: int
    run: int
    rounds: int
    warps: int = 1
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
        return self.warps * target.warp_size if self.warps > 1 else _THREADS

    def sequences(self, target: Target) -> int:
        return self.threads(target) // (self.warps * self.lanes) * self.chains


def words(dtypes: Sequence[DType]) -> int:
    """The registers that a tuple takes."""
    return sum(ceil_div(dtype.itemsize, 4) for dtype in dtypes)


class _Direction:
    """What a thread's vectors cost, if they lie along the axis or across it."""

    def __init__(self, problem: Problem, along_axis: bool) -> None:
        self.problem, self.extent = problem, problem.length if along_axis else problem.others[-1]
        moving = varying(problem.scalars, "position" if along_axis else "sequence")

        def sizes(reads: Iterable[Element]) -> list[int]:
            return [read.dtype.itemsize for read in reads if read in moving]

        self.itemsize = max(sizes(reads_in(problem.scalars)), default=4)
        kept = reads_in(values_of(problem.outputs))  # what the epilogue reads is loaded with the members
        replaced = sum(sizes(read for read in reads_in(problem.members) if read not in kept))
        self.registers = (max(replaced, 4 * words(problem.spec.dtypes)) + sum(sizes(kept))) / 4  # for each element
        self.elements = max(1, int(min(_DATA_REGISTERS / self.registers, _MOST_WORK / max(1, problem.spec.cost))))

    def width(self) -> int:
        """The widest vector that divides the axis, and that a thread has room for."""
        widest = min(VECTOR_BYTES // self.itemsize, power_of_two(self.elements))
        return self.problem.guards.assume_multiple(self.extent, widest)

    def vectors(self, width: int) -> int:
        return max(1, min(_MOST_VECTORS, self.elements // width))


def _along_axis(problem: Problem, length: int, target: Target) -> Tile:
    direction = _Direction(problem, along_axis=True)
    width, row_bytes = direction.width(), length * direction.itemsize
    thread_bytes = VECTOR_BYTES if row_bytes <= LINE_BYTES else 2 * VECTOR_BYTES  # enough to keep the memory busy
    lanes = min(target.warp_size, max(power_of_two(row_bytes / thread_bytes), _FEWEST_ELEMENTS // width))
    if 4 * problem.contiguous_bytes("sequence") > problem.contiguous_bytes("position"):
        # It transposes too, so the other lanes must fill a sector of what lies across the axis.
        lanes = min(lanes, target.warp_size * direction.itemsize // SECTOR_BYTES)
    return Tile(True, width, lanes, run=width, rounds=direction.vectors(width))


def _across_axis(problem: Problem, length: int, target: Target) -> Tile:
    """A cache line's worth of sequences, so that few of them still make many tiles, with few totals in each."""
    direction = _Direction(problem, along_axis=False)
    width, line = direction.width(), LINE_BYTES // direction.itemsize
    sequences = min(power_of_two(sized(problem.sequences, problem.guards)), line, target.warp_size)
    vectors = direction.vectors(width)
    lanes = min(target.warp_size * width // sequences, power_of_two(length / vectors))
    if sequences * direction.itemsize < SECTOR_BYTES:  # neighbouring lanes must share their sectors
        return Tile(False, width, lanes, run=1, rounds=vectors)
    return Tile(False, width, lanes, run=vectors, rounds=1)


def _filled(tile: Tile, length: int, target: Target) -> Tile:
    """The tile with as many warps as the axis can use, and then with as few elements as cover it in as many steps."""
    warps = min(power_of_two(length / tile.length), _THREADS // target.warp_size)
    steps = ceil_div(length, warps * tile.length)
    each = ceil_div(length, steps * warps * tile.lanes)
    run = tile.run if tile.along_axis else min(tile.run, each)
    return tile._replace(warps=warps, run=run, rounds=ceil_div(each, run), looks_back=steps > _FEW_TILES)


def _deepened(tile: Tile, problem: Problem) -> Tile:
    """The same elements in half the threads. More data then fits an SM, to be in flight while other blocks wait."""
    if 2 * tile.vectors > _MOST_VECTORS or 2 * tile.vectors * tile.width * problem.spec.cost > _MOST_WORK // 2:
        return tile
    longer = tile._replace(rounds=2 * tile.rounds) if tile.along_axis else tile._replace(run=2 * tile.run)
    return longer._replace(warps=tile.warps // 2)


def _invariant(problem: Problem, target: Target) -> Tile:
    """A tile that depends only on the tuple, and on the length's power of two."""
    length = 2
    while length <= _LONG and not problem.guards.at_most(problem.length, length):
        length *= 2
    rounds = max(1, _MOST_VECTORS // (2 * words(problem.spec.dtypes)))
    return _filled(Tile(True, 1, min(length, target.warp_size), run=1, rounds=rounds), length, target)


def tiles(problem: Problem, target: Target) -> list[Tile]:
    """The tiles that are worth timing, the likeliest to be fastest first."""
    if problem.spec.batch_invariant:
        return [_invariant(problem, target)]
    length, sequences = (sized(extent, problem.guards) for extent in (problem.length, problem.sequences))
    tile = _filled((_across_axis if problem.lies_across else _along_axis)(problem, length, target), length, target)
    if not tile.looks_back and problem.guards.prefers(problem.length, _FEW_TILES * tile.length):
        return [tile]
    found = [*dict.fromkeys([_deepened(tile, problem), tile])]
    if problem.guards.prefers(problem.length, _MOST_TILES * tile.length):
        threads = ceil_div(sequences, tile.sequences(target)) * tile.threads(target)
        has_many_waves = threads >= _MANY_WAVES * BUSY_THREADS * target.sm_count
        found.insert(0 if has_many_waves else len(found), tile._replace(looks_back=False))
    return found


def resident_blocks(problem: Problem, tile: Tile, target: Target) -> int:
    """How many blocks fit an SM with no spills. A kernel that spills is compiled again, which delays the first call."""
    data = tile.vectors * tile.width * _Direction(problem, tile.along_axis).registers
    registers = max(data, _DATA_REGISTERS) + _FIXED_REGISTERS + _WORD_REGISTERS * words(problem.spec.dtypes)
    return max(1, int(_SM_REGISTERS / (registers * tile.threads(target))))
