"""Describes what a graph runs, for `explain` and the log, and lists the errors that are never hidden."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusewright.explain import units
from fusewright.explain.summary import total_time
from fusewright.ir.errors import MismatchError, ToolchainError
from fusewright.plan import Plan

log = logging.getLogger("fusewright")
#: These do not mean that an op is unsupported, so they reach the user where other errors cause a fallback to PyTorch.
FATAL_ERRORS = (ToolchainError, MismatchError, MemoryError)


class Fallback(NamedTuple):
    """An op that runs in PyTorch, and why."""

    op: str
    reason: str


#: A graph's plans and fallbacks, in running order.
Parts = Sequence[Plan | Fallback]
#: A callback that gets each graph's kind, such as "forward", and its parts.
Listener = Callable[[str, Parts], None]


def op_name(target: Any) -> str:
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def describe(kind: str, parts: Parts) -> str:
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


def log_parts(kind: str, parts: Parts) -> None:
    if log.isEnabledFor(logging.INFO):
        log.info("%s", describe(kind, parts))
