"""The attention template, for GPUs and CPUs. What it does to each score is printed from the sweep's scalars."""

from __future__ import annotations

from typing import TypeAlias

from fusewright.ir.choices import Choices
from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.schedule import Fusion
from fusewright.templates.attention import cpu, gpu
from fusewright.templates.attention.problem import problem_of

__all__ = ["Template", "template_for"]

Template: TypeAlias = cpu.CpuTemplate | gpu.GpuTemplate


def template_for(fusion: Fusion, guards: Guards, target: Target, choices: Choices) -> Template:
    """The fusion writes some results of one sweep, and nothing else. `guards` gains."""
    problem = problem_of(fusion, guards)
    return gpu.template_for(problem, target, choices) if target.is_gpu else cpu.CpuTemplate(problem)
