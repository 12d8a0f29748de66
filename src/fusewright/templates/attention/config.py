"""Chooses the sizes of a GPU's attention tiles: the largest that the registers and the shared memory allow."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ir.attention import DP, SCORE, WEIGHT, Element
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import cost
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.kernel.mma import WARP_ROWS, WARPGROUP_WARPS
from fusewright.templates.attention.problem import Problem

#: The registers of one thread from each of two consumer warpgroups and the producer's. With fewer warps, every thread
#: has the most that there can be.
_ALL_REGISTERS, _LEAST_FOR_PRODUCER, _MOST_REGISTERS = 504, 40, 255
_MOST_STAGES, _STEPS = 4, (128, 64, 32, 16)
#: With more instructions for a score, the consumers have no registers to spare.
_HEAVY = 24
#: A score's arithmetic is unrolled along a step, unless it has more instructions or paths than these. The compiler
#: takes about a microsecond for each path that leads on from a matmul, and each diamond doubles them. The gradient with
#: a bias, ALiBi, a soft cap, a mask and dropout together has about 110 instructions.
_MOST_UNROLLED, _MOST_PATHS = 400, 2**20
#: The registers for addresses and the rows' state.
_SPARE = 28
#: The shared memory for the tiles' and the steps' descriptions, and the mbarriers.
_SMALL_BYTES = 512


class TileConfig(NamedTuple):
    """Each of the consumer `warps` has 16 rows, and a step takes `step` of the streamed positions.

    If it `overlaps`, a step's P V runs during the next step's softmax. With `ping_pong`, the two warpgroups issue
    their MMAs in turn.
    """

    warps: int
    step: int
    overlaps: bool
    stages: int = 1
    stationary_stages: int = 1
    ping_pong: bool = False

    @property
    def rows(self) -> int:
        return WARP_ROWS * self.warps


def uses_async_mma(problem: Problem, target: Target) -> bool:
    return target.has_async_mma and problem.dtype.bits == 16


def padded_size(problem: Problem, slot: int) -> int:
    """A head's size in whole MMAs."""
    return -(-problem.head_size(slot) // 16) * 16


def _shared_bytes(problem: Problem, tile: TileConfig, staged: Sequence[DType]) -> int:
    total = _SMALL_BYTES
    for slot in problem.operands:
        lines = tile.stationary_stages * tile.rows if slot < 2 else tile.stages * tile.step
        total += lines * -(-padded_size(problem, slot) * problem.dtype.itemsize // LINE_BYTES) * LINE_BYTES
    queries, keys = (tile.step, tile.rows) if problem.spec.side else (tile.rows, tile.step)
    total += tile.stages * sum(queries * max(keys * dtype.itemsize, LINE_BYTES) for dtype in staged)
    return total + tile.stages * tile.step * sum(node.dtype.itemsize for node in problem.hoisted["column"])


def register_budgets(problem: Problem, tile: TileConfig) -> tuple[int, int] | None:
    """The registers of a consumer thread and of a producer thread. Lengths and masks give the producer more to do."""
    spec, inner = problem.spec, problem.inner
    is_heavy = sum(map(cost, inner)) > _HEAVY or any(isinstance(node, Element) for node in inner)
    is_trimmed = any(spec.lengths) or spec.pages
    more_registers = 32 if is_trimmed and spec.logit else 16 if is_trimmed or spec.mask else 0
    producer = _LEAST_FOR_PRODUCER + (0 if is_heavy else more_registers)
    return ((_ALL_REGISTERS - producer) // 2, producer) if tile.warps > WARPGROUP_WARPS else None


def is_outlined(problem: Problem) -> bool:
    """Whether a score's arithmetic is a function that each score calls, which is slower to run."""
    paths = dict.fromkeys((SCORE, DP, WEIGHT), 1)
    for node in problem.inner:
        paths.setdefault(node, sum(paths.get(arg, 0) for arg in node.args))
    return sum(map(cost, problem.inner)) > _MOST_UNROLLED or max(paths.values()) > _MOST_PATHS


def _fits_registers(problem: Problem, tile: TileConfig, staged: int, target: Target) -> bool:
    lanes_in_row, weighted = target.warp_size // WARP_ROWS, len(problem.weighted)
    scores, loads = tile.step // lanes_in_row, sum(isinstance(node, Element) for node in problem.inner)
    held = sum(padded_size(problem, slot) // lanes_in_row for slot in problem.weighted)
    held += 2 * len(problem.hoisted["row"])
    held += scores * max(len(problem.score_matmuls), weighted) + (weighted * scores // 2 if tile.overlaps else 0)
    held += max(0, loads - staged) * scores // 2 + (0 if uses_async_mma(problem, target) else 24)
    budget = (_ALL_REGISTERS - _LEAST_FOR_PRODUCER) // 2 if tile.warps > WARPGROUP_WARPS else _MOST_REGISTERS
    return held + _SPARE <= budget


def _deepened(problem: Problem, tile: TileConfig, staged: Sequence[DType], target: Target) -> TileConfig | None:
    """A second stage of the streamed operands comes first, then one of the stationary ones, and then more streamed."""
    depths = [(1, 1), (2, 1), *((stages, 2) for stages in range(2, _MOST_STAGES + 1))]
    deeper = (tile._replace(stages=stages, stationary_stages=stationary) for stages, stationary in reversed(depths))
    return next((x for x in deeper if _shared_bytes(problem, x, staged) <= target.shared_bytes), None)


def ranked(problem: Problem, staged: Sequence[DType], target: Target) -> list[TileConfig]:
    """`staged` are the dtypes of the arrays, such as a bias, that come through shared memory with each step."""
    is_async = uses_async_mma(problem, target)
    warps = (8, 4) if target.has_async_mma and not problem.is_decoding else (4,)
    overlaps = (True, False) if is_async and problem.weighted else (False,)
    steps = _STEPS[0 if is_async else 1 if problem.dtype.bits == 16 else 2 :]
    tiles = itertools.starmap(TileConfig, itertools.product(warps if is_async else (*warps, 2, 1), steps, overlaps))
    found = [deep for tile in tiles if (deep := _deepened(problem, tile, staged, target))]

    def rank(tile: TileConfig) -> tuple[int, bool, bool]:
        spills = 0 if _fits_registers(problem, tile, len(staged), target) else tile.step
        return spills, tile.stages == 1, tile.step == min(_STEPS)

    # With no more to do than a plain softmax, the warpgroups fall into step by themselves.
    is_light = problem.spec.logit is SCORE and not problem.spec.mask
    may_ping_pong = is_async and not is_light
    return [x._replace(ping_pong=may_ping_pong and x.warps > WARPGROUP_WARPS) for x in sorted(found, key=rank)]
