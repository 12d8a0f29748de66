"""Runs a back end's passes over a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from fusewright.kernel.ir import Program

Pass: TypeAlias = Callable[[Program], Program]


def lower(program: Program, passes: Iterable[Pass]) -> Program:
    for run_pass in passes:
        program = run_pass(program)
    return program
