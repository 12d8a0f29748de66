"""What the planner asks of a template."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusewright.ir.code import KernelCode
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.target import Target
from fusewright.schedule import Fusion


class Work(NamedTuple):
    multiply_adds: Index
    counts_masked: bool = False  # whether that includes attention scores that the kernel may skip


class Configured(abc.ABC):
    """A template with its tile sizes chosen for one fusion."""

    @property
    @abc.abstractmethod
    def guards(self) -> Guards:
        """What the kernel assumes. Building it may add more."""

    @property
    @abc.abstractmethod
    def pattern(self) -> str:
        """How a plan's text describes the kernel."""

    @property
    @abc.abstractmethod
    def work(self) -> Work: ...

    @abc.abstractmethod
    def build(self, name: str) -> KernelCode: ...


class Template(NamedTuple):
    #: Whether a fusion has the op that the template computes.
    matches: Callable[[Fusion], bool]
    #: Its configurations, with the likeliest to be fastest first. If there is none, a ScheduleError says why.
    configurations: Callable[[Fusion, Guards, Target], Sequence[Configured]]
