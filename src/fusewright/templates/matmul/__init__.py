"""The matmul template, for GPUs and CPUs. Its factors' loads and its epilogue are printed from the graph."""

from __future__ import annotations

from typing import TypeAlias

from fusewright.ir.choices import Choices
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Matmul
from fusewright.ir.target import Target
from fusewright.schedule import Fusion
from fusewright.templates.matmul import cpu, gpu
from fusewright.templates.matmul.problem import problem_of

__all__ = ["Template", "has_product", "template_for"]

Template: TypeAlias = cpu.CpuTemplate | gpu.GpuTemplate


def has_product(fusion: Fusion) -> bool:
    return any(isinstance(node, Matmul) and node not in fusion.reads for node in fusion.nodes)


def template_for(fusion: Fusion, guards: Guards, target: Target, choices: Choices) -> Template:
    """Raises ScheduleError, with the reason, unless the fusion is matmuls and their epilogue. `guards` gains."""
    problem = problem_of(fusion, guards)
    return gpu.template_for(problem, target, choices) if target.is_gpu else cpu.template_for(problem)
