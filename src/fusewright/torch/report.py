"""What a graph runs, for `explain` and the log."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusewright.plan import Plan

log = logging.getLogger("fusewright")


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
        else:
            lines += (f"  kernel  {kernel.name}: {', '.join(kernel.ops)}" for kernel in part.kernels)
    left = sum(isinstance(part, Fallback) for part in parts)
    ours = len(lines) - left
    head = f"{kind} graph: {ours} kernel{'s' * (ours != 1)}, {left} op{'s' * (left != 1)} left to PyTorch"
    return "\n".join([head, *lines])
