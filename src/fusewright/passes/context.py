"""What a pass knows besides the graph."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.ir.choices import Choices
from fusewright.ir.guards import Guards
from fusewright.ir.target import Target


class Context(NamedTuple):
    guards: Guards
    target: Target
    choices: Choices
    row_major: bool  # whether every output is laid out in row-major order
    #: Whether a pass may assume what only scheduling can confirm: that a reduction fits a matmul's epilogue, or that a
    #: computed operand of an attention gets the expected layout. If that fails, the planner starts again without it.
    is_speculative: bool = True
