"""What the planner asks of a template."""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fusewright.ir.code import KernelCode
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.target import Target
from fusewright.schedule import Fusion


class Work(NamedTuple):
    multiply_adds: Index = 0
    counts_masked: bool = False  # whether that includes attention scores that the kernel may skip
    elements: Index = 0  # how many the kernel visits besides, from which a CPU decides whether to use threads


class TemplateProblem(Protocol):
    """A fusion in a template's own terms."""

    @property
    def guards(self) -> Guards:
        """What the kernel assumes. Building it may add more."""

    @property
    def work(self) -> Work: ...


@dataclass(frozen=True)
class Configured(abc.ABC):
    """A template with its tile sizes chosen for one fusion."""

    problem: TemplateProblem
    target: Target

    @property
    @abc.abstractmethod
    def pattern(self) -> str:
        """How a plan's text describes the kernel."""

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a batch-invariant plan may have it: it was not chosen by the batch in a way that changes bits."""
        return True

    @abc.abstractmethod
    def build(self, name: str) -> KernelCode: ...


class Template(NamedTuple):
    """Its package has the modules `gpu` and `cpu`, which are imported only when a fusion matches.

    Each has `configurations(problem, target)`, which gives a list of `Configured`, the likeliest to be fastest first.
    That and `problem` raise a ScheduleError with the reason if one kernel cannot compute the fusion.
    """

    name: str  # of its package
    matches: Callable[[Fusion], object]  # whether a fusion has the op that it computes
    problem: Callable[[Fusion, Guards], TemplateProblem]
