"""What the user is told: what a graph runs, for `explain` and the log, and the errors that are never hidden."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusewright.explain import units
from fusewright.ir.errors import MismatchError, ToolchainError
from fusewright.plan import Plan
from fusewright.plan.plan import total_time

log = logging.getLogger("fusewright")
#: These are no verdict on a call, so they reach the user wherever another error would leave the work to PyTorch.
FATAL_ERRORS = (ToolchainError, MismatchError, MemoryError)


class Fallback(NamedTuple):
    """An op that runs in PyTorch, and why."""

    op: str
    reason: str


#: Is told each graph's kind, such as "forward", and its parts in running order.
Listener = Callable[[str, Sequence[Plan | Fallback]], None]


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def describe(kind: str, parts: Sequence[Plan | Fallback]) -> str:
    lines = []
    for part in parts:
        if isinstance(part, Fallback):
            lines.append(f"  PyTorch {part.op}: {part.reason}")
            continue
        for kernel in part.kernels:
            speed = f"; {part._speed(kernel)}" if kernel.microseconds else ""
            lines.append(f"  kernel  {kernel.name}: {', '.join(kernel.ops)}{speed}")
    ours = [kernel for part in parts if isinstance(part, Plan) for kernel in part.kernels]
    time = f" in {units.duration(total)}" if (total := total_time(ours)) else ""
    left = units.counted(len(lines) - len(ours), "op")
    head = f"{kind} graph: {units.counted(len(ours), 'kernel')}{time}, {left} left to PyTorch"
    return "\n".join([head, *lines])
