"""The direct convolution's two kernels, as the planner's configurations."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir.code import KernelCode
from fusewright.ir.target import Target
from fusewright.templates.convolution import grouped_config, sliding_config
from fusewright.templates.convolution.grouped import GroupedKernel, staged_dtype
from fusewright.templates.convolution.problem import Problem, Shape
from fusewright.templates.convolution.sliding import SlidingKernel
from fusewright.templates.interface import Configured

_RANKS = 6


@dataclass(frozen=True)
class DirectKernel(Configured):
    problem: Problem
    rank: int  # of its tile, where 0 is the likeliest to be fastest

    @property
    def pattern(self) -> str:
        spec = self.problem.spec
        kind = "weight gradient" if spec.is_weight_gradient else "data gradient" if spec.rows.transposed else "conv"
        return f"{'grouped' if spec.uses_mma else 'depthwise'} {kind}"

    def build(self, name: str) -> KernelCode:
        problem, target = self.problem, self.target
        if problem.spec.uses_mma:
            tiles = grouped_config.grouped_tiles(problem.shape, target, staged_dtype(problem).itemsize)
            program = GroupedKernel(problem, target, tiles[self.rank % len(tiles)]).program()
        else:
            tile = sliding_config.sliding_tile(problem.shape, target, self.rank)
            assert tile
            program = SlidingKernel(problem, target, tile).program()
        return code_generator(target).generate(program, name)


def parts_for(shape: Shape, target: Target) -> int:
    """The blocks that share the same channels, each of which leaves a partial result. It is 0 if no tile fits."""
    if shape.spec.uses_mma:
        return next((tile.parts for tile in grouped_config.grouped_tiles(shape, target)), 0)
    tile = sliding_config.sliding_tile(shape, target)
    return tile.parts if tile else 0


def configurations(problem: Problem, target: Target) -> list[DirectKernel]:
    return [DirectKernel(problem, target, rank) for rank in range(_RANKS)]
