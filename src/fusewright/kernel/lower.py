"""Runs a back end's passes over a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from fusewright.ir.verify import is_enabled
from fusewright.kernel.ir import Program
from fusewright.kernel.verify import verify

Pass: TypeAlias = Callable[[Program], Program]


def lower(program: Program, passes: Iterable[Pass]) -> Program:
    """In tests, a pass that leaves an invalid kernel is named in the error."""
    if is_enabled():
        verify(program, after="building it")
    for run_pass in passes:
        program = run_pass(program)
        if is_enabled():
            verify(program, after=run_pass.__name__)
    return program
