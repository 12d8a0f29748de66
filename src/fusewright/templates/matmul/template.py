"""The matmul template, as the planner sees it."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.schedule import Fusion
from fusewright.templates.interface import Configured, Template
from fusewright.templates.matmul import cpu, gpu
from fusewright.templates.matmul.problem import matmuls_in, problem_of


def _configurations(fusion: Fusion, guards: Guards, target: Target) -> Sequence[Configured]:
    problem = problem_of(fusion, guards)
    return gpu.configurations(problem, target) if target.is_gpu else cpu.configurations(problem, target)


MATMUL = Template(lambda fusion: bool(matmuls_in(fusion)), _configurations)
