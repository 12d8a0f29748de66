"""The sizes of a GPU's tiles: the largest that the registers and the shared memory allow."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from fusewright.ir.sweep import SCORE
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.sweeps.printer import struct_bytes
from fusewright.sweeps.problem import Problem

#: For so many warps that attend: each one's registers, and the feeder's. With fewer, all have the most that there are.
_REGISTERS = {8: (232, 40)}
_MOST_REGISTERS, _MOST_STAGES = 255, 4
#: For addresses and the rows' state.
_SPARE = 28
#: Records, notes and barriers.
SMALL_BYTES = 512


class Tile(NamedTuple):
    warps: int
    step: int
    lag: bool
    stages: int = 1
    owned_stages: int = 1
    turns: bool = False

    @property
    def rows(self) -> int:
        return 16 * self.warps

    @property
    def registers(self) -> tuple[int, int]:
        return _REGISTERS.get(self.warps, (0, 0))


def by_warpgroups(problem: Problem, target: Target) -> bool:
    return target.has_warpgroups and problem.dtype.bits == 16


def depth(problem: Problem, slot: int) -> int:
    """A head's size in whole instructions."""
    return -(-problem.size(slot) // 16) * 16


def blocks(problem: Problem, slot: int) -> int:
    return -(-depth(problem, slot) * problem.dtype.itemsize // LINE_BYTES)


def parts_of(problem: Problem, tile: Tile) -> list[int]:
    """The bytes of shared memory for the owned factors, the streamed ones, the columns' values, and the rest."""
    owned, streamed = (sum(blocks(problem, slot) for slot in problem.factors if slot // 2 == side) for side in (0, 1))
    return [
        tile.owned_stages * tile.rows * owned * LINE_BYTES,
        tile.stages * tile.step * streamed * LINE_BYTES,
        tile.stages * tile.step * struct_bytes(problem.hoisted["column"]),
        SMALL_BYTES,
    ]


def _fits_registers(problem: Problem, tile: Tile, target: Target) -> bool:
    scores, inner = tile.step // 2, problem.inner
    held = sum(depth(problem, stream) // 2 for stream in problem.weighted)
    held += scores * max(1 + (1 in problem.factors), len(problem.weighted)) + tile.lag * len(problem.weighted) * scores // 2
    held += sum(node.op == "element" for node in inner) * scores // 2 + 2 * len(problem.hoisted["row"])
    held += 24 * (not by_warpgroups(problem, target))
    return held + _SPARE <= (tile.registers[0] or _MOST_REGISTERS)


def _deepened(problem: Problem, tile: Tile, target: Target) -> Tile | None:
    """A second stage of the streams comes first, then one of the owned factors, and then more of the streams."""
    depths = [(1, 1), (2, 1), *((stages, 2) for stages in range(2, _MOST_STAGES + 1))]
    deeper = (tile._replace(stages=stages, owned_stages=owned) for stages, owned in reversed(depths))
    return next((x for x in deeper if sum(parts_of(problem, x)) <= target.shared_bytes), None)


def ranked(problem: Problem, target: Target) -> list[Tile]:
    """The likeliest to be quickest first."""
    is_quick, is_few = by_warpgroups(problem, target), problem.sweep.joined and not problem.sweep.side
    sizes = (8, 4) if target.has_warpgroups and not is_few else (4,)
    lags = (True, False) if is_quick and problem.weighted else (False,)
    steps = (128, 64, 32, 16) if is_quick else (64, 32, 16) if problem.dtype.bits == 16 else (32, 16)
    tiles = itertools.starmap(Tile, itertools.product(sizes if is_quick else (*sizes, 2, 1), steps, lags))
    found = [deep for tile in tiles if (deep := _deepened(problem, tile, target))]
    found.sort(key=lambda x: (not _fits_registers(problem, x, target) and 1 + x.step, x.stages == 1, x.step < 32))
    is_light = problem.sweep.logit is SCORE and not problem.sweep.mask  # then the warpgroups fall into step by themselves
    return [tile._replace(turns=is_quick and tile.warps > 4 and not is_light) for tile in found]
