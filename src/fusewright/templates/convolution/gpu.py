"""The direct convolution's kernels, as the planner's configurations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir.code import KernelCode
from fusewright.ir.dtypes import DType
from fusewright.ir.target import Target
from fusewright.templates.convolution import grouped_config, sliding_config
from fusewright.templates.convolution.depthwise import DepthwiseConvolution, DepthwiseWeightGradient
from fusewright.templates.convolution.grouped import GroupedConvolution, staged_dtype
from fusewright.templates.convolution.grouped_config import GroupedTile
from fusewright.templates.convolution.grouped_gradient import GroupedWeightGradient
from fusewright.templates.convolution.problem import Problem, Shape
from fusewright.templates.convolution.sliding_config import SlidingTile
from fusewright.templates.interface import Configured


@dataclass(frozen=True)
class DirectKernel(Configured):
    problem: Problem
    tile: GroupedTile | SlidingTile

    @property
    def pattern(self) -> str:
        spec = self.problem.spec
        kind = "weight gradient" if spec.is_weight_gradient else "data gradient" if spec.rows.transposed else "conv"
        return f"{'grouped' if spec.uses_mma else 'depthwise'} {kind}"

    def build(self, name: str) -> KernelCode:
        problem, target, tile = self.problem, self.target, self.tile
        if isinstance(tile, GroupedTile):
            grouped = GroupedWeightGradient if problem.spec.is_weight_gradient else GroupedConvolution
            program = grouped(problem, target, tile).program()
        else:
            depthwise = DepthwiseWeightGradient if problem.spec.is_weight_gradient else DepthwiseConvolution
            program = depthwise(problem, target, tile).program()
        return code_generator(target).generate(program, name)


def _tiles(shape: Shape, target: Target, staged: DType) -> Sequence[GroupedTile | SlidingTile]:
    if shape.spec.uses_mma:
        return grouped_config.grouped_tiles(shape, target, staged.itemsize)
    return sliding_config.sliding_tiles(shape, target)


def parts_for(shape: Shape, target: Target) -> int:
    """The blocks that share the same channels, each of which leaves a partial result.

    It is 0 unless a tile fits with any epilogue, even one that needs its results in float32.
    """
    return _tiles(shape, target, shape.dtype)[0].parts if _tiles(shape, target, dt.float32) else 0


def configurations(problem: Problem, target: Target) -> list[DirectKernel]:
    return [DirectKernel(problem, target, tile) for tile in _tiles(problem.shape, target, staged_dtype(problem))]
