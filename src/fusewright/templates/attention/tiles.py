"""The sizes of a GPU's tiles: the largest that the registers and the shared memory allow."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from fusewright.ir.attention import DP, SCORE, WEIGHT, Element
from fusewright.ir.graph import cost
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.templates.attention.config import struct_bytes
from fusewright.templates.attention.problem import Problem

#: What two warpgroups that attend and one that feeds have for a thread of each. With fewer warps, all have the most.
_ALL_REGISTERS, _LEAST_FOR_FEEDER, _MOST_REGISTERS = 504, 40, 255
_MOST_STAGES = 4
#: Instructions for a score, beyond which those warps have no registers to spare.
_HEAVY = 24
#: A score's maths is unrolled along a step, unless it has more instructions or paths than these. NVRTC takes about a
#: microsecond for each path that leads on from a product, and each diamond doubles them. The gradient with a bias,
#: ALiBi, a soft cap, a mask and dropout together has about 110 instructions.
_MOST_UNROLLED, _MOST_PATHS = 400, 2**20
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


def by_warpgroups(problem: Problem, target: Target) -> bool:
    return target.has_async_mma and problem.dtype.bits == 16


def depth(problem: Problem, slot: int) -> int:
    """A head's size in whole instructions."""
    return -(-problem.size(slot) // 16) * 16


def blocks(problem: Problem, slot: int) -> int:
    return -(-depth(problem, slot) * problem.dtype.itemsize // LINE_BYTES)


def staged_bytes(problem: Problem, tile: Tile) -> list[int]:
    """Of each array's share of a stage."""
    queries, keys = (tile.step, tile.rows) if problem.sweep.side else (tile.rows, tile.step)
    return [queries * max(keys * dtype.itemsize, LINE_BYTES) for dtype in problem.staged]


def parts_of(problem: Problem, tile: Tile) -> list[int]:
    """The bytes of shared memory for the owned factors, the streamed ones, other arrays, the columns, and the rest."""
    owned, streamed = (sum(blocks(problem, slot) for slot in problem.factors if slot // 2 == side) for side in (0, 1))
    return [
        tile.owned_stages * tile.rows * owned * LINE_BYTES,
        tile.stages * tile.step * streamed * LINE_BYTES,
        tile.stages * sum(staged_bytes(problem, tile)),
        tile.stages * tile.step * struct_bytes(problem.hoisted["column"]),
        SMALL_BYTES,
    ]


def registers(problem: Problem, tile: Tile) -> tuple[int, int]:
    """For a thread that attends, and for the feeder; 0 if none are moved. Lengths and masks keep the feeder busy."""
    is_heavy = sum(map(cost, problem.inner)) > _HEAVY or any(isinstance(node, Element) for node in problem.inner)
    sweep = problem.sweep
    is_trimmed = any(sweep.lengths) or sweep.pages
    more = 0 if is_heavy else 32 if is_trimmed and sweep.logit else 16 * bool(is_trimmed or sweep.mask)
    return ((_ALL_REGISTERS - _LEAST_FOR_FEEDER - more) // 2, _LEAST_FOR_FEEDER + more) if tile.warps > 4 else (0, 0)


def is_called(problem: Problem) -> bool:
    """Whether a score's maths is a function that each score calls, which is slower to run."""
    paths = dict.fromkeys((SCORE, DP, WEIGHT), 1)
    for node in problem.inner:
        paths.setdefault(node, sum(paths.get(arg, 0) for arg in node.args))
    return sum(map(cost, problem.inner)) > _MOST_UNROLLED or max(paths.values()) > _MOST_PATHS


def _fits_registers(problem: Problem, tile: Tile, target: Target) -> bool:
    scores, weighted = tile.step // 2, len(problem.weighted)
    held = sum(depth(problem, stream) // 2 for stream in problem.weighted) + 2 * len(problem.hoisted["row"])
    held += scores * max(1 + (1 in problem.factors), weighted) + tile.lag * weighted * scores // 2
    held += max(0, sum(isinstance(node, Element) for node in problem.inner) - len(problem.staged)) * scores // 2
    held += 24 * (not by_warpgroups(problem, target))
    return held + _SPARE <= ((_ALL_REGISTERS - _LEAST_FOR_FEEDER) // 2 if tile.warps > 4 else _MOST_REGISTERS)


def _deepened(problem: Problem, tile: Tile, target: Target) -> Tile | None:
    """A second stage of the streams comes first, then one of the owned factors, and then more of the streams."""
    depths = [(1, 1), (2, 1), *((stages, 2) for stages in range(2, _MOST_STAGES + 1))]
    deeper = (tile._replace(stages=stages, owned_stages=owned) for stages, owned in reversed(depths))
    return next((x for x in deeper if sum(parts_of(problem, x)) <= target.shared_bytes), None)


def ranked(problem: Problem, target: Target) -> list[Tile]:
    """The likeliest to be quickest first."""
    is_quick = by_warpgroups(problem, target)
    sizes = (8, 4) if target.has_async_mma and not problem.is_decoding else (4,)
    lags = (True, False) if is_quick and problem.weighted else (False,)
    steps = (128, 64, 32, 16) if is_quick else (64, 32, 16) if problem.dtype.bits == 16 else (32, 16)
    tiles = itertools.starmap(Tile, itertools.product(sizes if is_quick else (*sizes, 2, 1), steps, lags))
    found = [deep for tile in tiles if (deep := _deepened(problem, tile, target))]
    found.sort(key=lambda x: (not _fits_registers(problem, x, target) and 1 + x.step, x.stages == 1, x.step < 32))
    # With no more to do than a plain softmax, the warpgroups fall into step by themselves.
    is_light = problem.sweep.logit is SCORE and not problem.sweep.mask
    return [tile._replace(turns=is_quick and tile.warps > 4 and not is_light) for tile in found]
