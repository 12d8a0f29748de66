"""A GPU's attention: persistent blocks, in which one producer warp loads the steps that the consumer warps compute."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import host
from fusewright.ir.code import KernelCode
from fusewright.ir.errors import ScheduleError
from fusewright.ir.nodes import Check, Node
from fusewright.ir.target import Target
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import scalars_in
from fusewright.kernel.logic import at_most, equal
from fusewright.kernel.mma import WARPGROUP_WARPS
from fusewright.kernel.pipeline import warp_roles
from fusewright.kernel.tma import StridedArray
from fusewright.templates.attention import config, single_pass
from fusewright.templates.attention.config import TileConfig
from fusewright.templates.attention.consumer import Consumer
from fusewright.templates.attention.operands import operand_array, staged_arrays
from fusewright.templates.attention.pipelines import Pipelines
from fusewright.templates.attention.problem import Problem
from fusewright.templates.attention.producer import Producer
from fusewright.templates.attention.scheduler import TileScheduler
from fusewright.templates.attention.scores import ScoreMaths
from fusewright.templates.interface import Configured


@dataclass(frozen=True)
class GpuAttention(Configured):
    problem: Problem
    tile: TileConfig
    arrays: dict[int, StridedArray]  # by slot
    staged: dict[Node, StridedArray]  # by read

    @property
    def pattern(self) -> str:
        split = f" split-KV {self.problem.spec.split_kv}" if self.problem.spec.split_kv > 1 else ""
        kind = " single-pass" if self.tile.dq_stages else split
        return f"{self.tile.rows}x{self.tile.step}{kind} attention"

    @property
    def is_batch_invariant(self) -> bool:
        return self.tile.warps <= 2 * WARPGROUP_WARPS

    def build(self, name: str) -> KernelCode:
        problem, spec, tile, target = self.problem, self.problem.spec, self.tile, self.target
        registers = config.register_budgets(problem, tile)
        # Registers move between whole warpgroups, so the producer's other three warps are there only to give theirs up.
        warps = tile.warps + (WARPGROUP_WARPS if registers else 1)
        kb = Builder(target, problem.wide_index, target.warp_size * warps)
        scheduler = TileScheduler(ScoreMaths(kb, problem, config.is_outlined(problem)), tile.rows, tile.step)
        blocks = problem.guards.minimum(scheduler.count, target.sm_count)
        if tile.dq_stages:
            program = single_pass.program(scheduler, tile, self.arrays, self.staged, blocks)
            return code_generator(target).generate(program, name)
        pipelines = Pipelines(kb, problem, tile, self.staged)
        scratch = kb.scratch(dt.int64, 2)
        is_uneven = any((*spec.lengths, *spec.window, spec.mask)) and problem.skips and spec.split_kv == 1
        kb.wait_for_earlier_kernels()
        for consumes in warp_roles(kb, at_most(kb.warp, tile.warps - 1), registers):
            if consumes:
                Consumer(scheduler, pipelines, kb.let("consumer_warp", kb.warp, tile.warps)).run()
            else:
                with kb.when(equal(kb.warp, tile.warps)):
                    producer = Producer(scheduler, pipelines, self.arrays)
                    producer.run(kb.block, blocks, scratch[0] if is_uneven else None)
        # With an assertion anywhere in a kernel, each async MMA waits for the last. Only decoding can afford that.
        reports_later = pipelines.is_async and tile.warps > WARPGROUP_WARPS
        program = kb.program(blocks, failure_flag=scratch[1] if reports_later else None)
        if not is_uneven and not any(isinstance(node, Check) for node in scalars_in(program.body)):
            program = replace(program, scratch=None, failure_flag=None)  # and so it can be launched with PDL
        code = code_generator(target).generate(program, name)
        if code.reporter or not code.scratch:
            return code
        return replace(code, uses_scratch=host.greater(scheduler.count, blocks))


def configurations(problem: Problem, target: Target) -> list[GpuAttention]:
    arrays = {}
    for slot, operand in problem.operands.items():
        if (array := operand_array(problem.args[operand], problem.reads, problem.guards)) is None:
            raise ScheduleError("an attention's operands must be in memory, with their rows aligned.")
        arrays[slot] = array
    may_stage = config.uses_async_mma(problem, target) and target.has_tma and not problem.is_decoding
    for staged in (staged_arrays(problem), {}) if may_stage else ({},):
        if tiles := config.ranked(problem, [read.dtype for read in staged], target):
            return [GpuAttention(problem, target, tile, arrays, staged) for tile in tiles]
    raise ScheduleError(f"attention's tiles do not fit {target}'s shared memory. Use smaller heads, or 16 bits.")
