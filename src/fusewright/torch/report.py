"""Describes what a graph runs, for `explain` and the log, and lists the errors that are never hidden."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusewright.explain import units
from fusewright.ir.errors import MismatchError, ToolchainError
from fusewright.plan import Plan

log = logging.getLogger("fusewright")
#: These do not mean that an op is unsupported, so they reach the user where other errors cause a fallback to PyTorch.
FATAL_ERRORS = (ToolchainError, MismatchError, MemoryError)


class _Fields(NamedTuple):
    op: str
    reason: str


class Fallback(_Fields):
    """An op that runs in PyTorch, and why. It compares and unpacks as that pair.

    It also has a `location`, as "file:line", and in a profile its `microseconds`. Either is None if it is not known.
    """

    location: str | None = None
    microseconds: float | None = None
    _why_slow: str | None = None  # why Inductor's kernel would be far faster, if it would

    def _with(self, **attributes: Any) -> Fallback:
        twin = Fallback(*self)
        vars(twin).update(vars(self), **attributes)
        return twin


#: A graph's plans and fallbacks, in running order.
Parts = Sequence[Plan | Fallback]
#: A callback that gets each graph's kind, such as "forward", and its parts.
Listener = Callable[[str, Parts], None]


def op_name(target: Any) -> str:
    return str(getattr(target, "overloadpacket", None) or getattr(target, "__name__", target))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _from(locations: Sequence[str | None]) -> str:
    return f" [{units.places(filter(None, locations))}]" if any(locations) else ""


def _in(microseconds: float) -> str:
    return f" in {units.duration(microseconds)}" if microseconds else ""


def describe(kind: str, parts: Parts) -> str:
    lines = []
    for part in parts:
        if isinstance(part, Fallback):
            time = f" It takes {units.duration(part.microseconds)}." if part.microseconds else ""
            lines.append(f"  PyTorch {part.op}: {part.reason}{time}{_from([part.location])}")
            continue
        for kernel in part.kernels:
            speed = f"; {part._speed(kernel)}" if kernel.microseconds else ""
            lines.append(f"  kernel  {kernel.name}: {', '.join(kernel.ops)}{speed}{_from(kernel.locations)}")
    ours = [kernel.microseconds or 0 for part in parts if isinstance(part, Plan) for kernel in part.kernels]
    theirs = [part.microseconds or 0 for part in parts if isinstance(part, Fallback)]
    kernels, left = units.counted(len(ours), "kernel"), units.counted(len(theirs), "op")
    head = f"{kind} graph: {kernels}{_in(sum(ours))}, {left} left to PyTorch{_in(sum(theirs))}"
    return "\n".join([head, *lines])


def warn_if_slow(parts: Parts, known: set[str]) -> None:
    """Warns of each slow fallback whose op is not among the `known`, and adds it. Its backward op counts as itself."""
    for part in parts:
        if isinstance(part, Fallback) and part._why_slow and (op := part.op.removesuffix("_backward")) not in known:
            known.add(op)
            text = "%s%s runs in PyTorch, far more slowly than under Inductor: %s. It is not compiled because %s"
            log.warning(text, part.op, _from([part.location]), part._why_slow, part.reason)


def log_parts(kind: str, parts: Parts) -> None:
    if log.isEnabledFor(logging.INFO):
        log.info("%s", describe(kind, parts))
