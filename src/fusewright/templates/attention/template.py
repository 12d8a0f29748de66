"""The attention template, as the planner sees it."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.schedule import Fusion
from fusewright.templates.attention import cpu, gpu
from fusewright.templates.attention.problem import problem_of, results_in
from fusewright.templates.interface import Configured, Template


def _configurations(fusion: Fusion, guards: Guards, target: Target) -> Sequence[Configured]:
    problem = problem_of(fusion, guards)
    return gpu.configurations(problem, target) if target.is_gpu else cpu.configurations(problem, target)


ATTENTION = Template(lambda fusion: bool(results_in(fusion)), _configurations)
