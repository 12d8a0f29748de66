"""Chooses the sizes of a GPU's attention tiles: the largest that the registers and the shared memory allow."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.attention import DP, SCORE, WEIGHT, Element
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import cost
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.kernel.ir import reads_in
from fusewright.kernel.mma import WARP_ROWS, WARPGROUP_ROWS, WARPGROUP_WARPS
from fusewright.templates.attention.problem import Problem
from fusewright.templates.scalars import values_of

#: The registers of one thread from each of two consumer warpgroups and the producer's. With fewer warps, every thread
#: has the most that there can be.
_ALL_REGISTERS, _LEAST_FOR_PRODUCER, _MOST_REGISTERS = 504, 40, 255
#: A producer thread's registers in the single-pass backward kernel, and beside three or four consumer warpgroups.
_SINGLE_PASS_REGISTERS, _TALL_TILE_REGISTERS = 56, 32
#: A consumer thread's registers, by the number of such warps in a tall tile.
_TALL_BUDGETS = {12: 160, 16: 112}
#: In that kernel, the stages of the streamed operands, of the stationary ones and of dQ, from the best.
_SINGLE_PASS_DEPTHS = ((3, 2, 2), (2, 2, 2), (2, 1, 2), (2, 1, 1))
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
#: What precedes a swizzled tile is padded to this size.
_SWIZZLE_BYTES = 1024


class TileConfig(NamedTuple):
    """Each of the consumer `warps` has 16 rows, and a step takes `step` of the streamed positions.

    If it `overlaps`, a step's P V runs during the next step's softmax. With `ping_pong`, the warpgroups issue
    their MMAs in turn. A single-pass backward kernel has `dq_stages`, each with a warp that empties it. If it
    `single_buffers_dp`, the streamed operand of dP has one stage, while that of S is double-buffered.
    """

    warps: int
    step: int
    overlaps: bool
    stages: int = 1
    stationary_stages: int = 1
    ping_pong: bool = False
    dq_stages: int = 0
    single_buffers_dp: bool = False

    @property
    def rows(self) -> int:
        return WARP_ROWS * self.warps

    def stages_of(self, slot: int) -> int:
        return self.stationary_stages if slot < 2 else 1 if slot == 3 and self.single_buffers_dp else self.stages


#: The measured relative time for a score in the forward pass with heads of 64.
_TIMES = {
    TileConfig(8, 128, True): 1.0,
    TileConfig(12, 128, True, ping_pong=True): 0.86,
    TileConfig(16, 80, False, ping_pong=True): 0.9,
}


def uses_async_mma(problem: Problem, target: Target) -> bool:
    return target.has_async_mma and problem.dtype.bits == 16


def padded_size(problem: Problem, slot: int) -> int:
    """A head's size in whole MMAs."""
    return ix.rounded_up(problem.head_size(slot), 16)


def dq_columns(problem: Problem, step: int) -> int:
    """The width of a warpgroup's share of a step's dQ. Two of them split 128 queries by rows, and 64 by columns."""
    size, block = padded_size(problem, 0), LINE_BYTES // problem.dtype.itemsize
    return size if step > WARPGROUP_ROWS else ix.rounded_up(size, block) // 2


def _shared_bytes(problem: Problem, tile: TileConfig, staged: Sequence[DType]) -> int:
    total = _SMALL_BYTES
    if tile.dq_stages:
        total += _SWIZZLE_BYTES + tile.rows * (
            tile.step * problem.dtype.itemsize + tile.dq_stages * dq_columns(problem, tile.step) * 4
        )
    for slot in problem.operands:
        lines = tile.stages_of(slot) * (tile.rows if slot < 2 else tile.step)
        total += lines * ix.rounded_up(padded_size(problem, slot) * problem.dtype.itemsize, LINE_BYTES)
    queries, keys = (tile.step, tile.rows) if problem.spec.side else (tile.rows, tile.step)
    total += tile.stages * sum(queries * ix.rounded_up(keys * dtype.itemsize, LINE_BYTES) for dtype in staged)
    return total + tile.stages * tile.step * sum(node.dtype.itemsize for node in problem.hoisted["column"])


def _has_small_heads(problem: Problem) -> bool:
    return max(map(problem.head_size, (0, 1))) <= 64


def _is_heavy(problem: Problem) -> bool:
    return sum(map(cost, problem.inner)) > _HEAVY


def register_budgets(problem: Problem, tile: TileConfig) -> tuple[int, int] | None:
    """The registers of a consumer thread and of a producer thread. Lengths and masks give the producer more to do."""
    spec, inner = problem.spec, problem.inner
    if tile.warps in _TALL_BUDGETS:
        return _TALL_BUDGETS[tile.warps], _TALL_TILE_REGISTERS
    is_heavy = _is_heavy(problem) or any(isinstance(node, Element) for node in inner)
    is_trimmed = any(spec.lengths) or spec.pages
    more_registers = 32 if is_trimmed and spec.logit else 16 if is_trimmed or spec.mask else 0
    producer = _LEAST_FOR_PRODUCER + (0 if is_heavy else more_registers)
    producer = _SINGLE_PASS_REGISTERS if tile.dq_stages else producer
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
    found = next((x for x in deeper if _shared_bytes(problem, x, staged) <= target.shared_bytes), None)
    # With the widest heads, this is better than half the step, at which MMAs wait for shared memory.
    single_buffered = tile._replace(stages=2, single_buffers_dp=True)
    is_read_once = 1 in problem.operands and 3 not in problem.weighted and not tile.overlaps
    is_by_tma = uses_async_mma(problem, target) and not any((*problem.spec.lengths, *problem.spec.pages))
    if found and found.stages == 1 and tile.step == WARPGROUP_ROWS and is_read_once and is_by_tma:
        return single_buffered if _shared_bytes(problem, single_buffered, staged) <= target.shared_bytes else found
    return found


def _single_pass(problem: Problem, staged: Sequence[DType], target: Target) -> list[TileConfig]:
    """A step of 128 needs the registers that wider heads or more arithmetic would take."""
    is_small = _has_small_heads(problem) and not _is_heavy(problem)
    found = []
    for step in (128, 64) if is_small else (64,):
        tiles = (TileConfig(8, step, False, a, b, dq_stages=c) for a, b, c in _SINGLE_PASS_DEPTHS)
        found += [tile for tile in tiles if _shared_bytes(problem, tile, staged) <= target.shared_bytes][:1]
    return sorted(found, key=lambda tile: not _fits_registers(problem, tile, len(staged), target) and tile.step)


def _tall_tile(problem: Problem, target: Target) -> TileConfig | None:
    """A plain softmax over small heads is bound by latency, which more warpgroups hide, but they pad more.

    Sizes that vary keep the usual tile, so that they share a kernel.
    """
    spec, guards = problem.spec, problem.guards
    is_plain = spec.logit is SCORE and not any((spec.mask, *spec.window, *spec.lengths, *spec.pages))
    has_loads = any(isinstance(node, Element) for node in problem.inner)
    has_loads = has_loads or any(reads_in(values_of(outputs)) for outputs in problem.outputs)
    is_light = not _is_heavy(problem) and not has_loads
    if (
        not (is_plain and is_light and _has_small_heads(problem))
        or problem.is_decoding
        or guards.has_changed(*spec.grid)
    ):
        return None
    batch, heads, queries, keys = map(guards.value, spec.grid)

    def time(tile: TileConfig) -> float:
        waves = -(-batch * heads * -(-queries // tile.rows) // target.sm_count)
        return waves * tile.rows * ix.rounded_up(keys, tile.step) * _TIMES[tile]

    best = min(_TIMES, key=time)
    if best.warps == 8 or not guards.prefers(target.sm_count * best.rows, ix.product(spec.grid[:3])):
        return None
    return _deepened(problem, best, (), target)


def ranked(problem: Problem, staged: Sequence[DType], target: Target) -> list[TileConfig]:
    """`staged` are the dtypes of the arrays, such as a bias, that come through shared memory with each step."""
    if problem.shared is not None:
        return _single_pass(problem, staged, target)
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
    found = [x._replace(ping_pong=may_ping_pong and x.warps > WARPGROUP_WARPS) for x in sorted(found, key=rank)]
    tall = _tall_tile(problem, target) if is_async else None
    return [tall, *found] if tall else found
