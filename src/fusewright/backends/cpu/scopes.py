"""Lets a profiler see the CPU's kernels by name."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

#: Takes a kernel's name, and gives the context in which the kernel runs.
Scope: TypeAlias = Callable[[str], contextlib.AbstractContextManager[Any]]


class _Thread(threading.local):
    scope: Scope | None = None


this_thread = _Thread()


@contextlib.contextmanager
def annotating(scope: Scope) -> Iterator[None]:
    """A context in which each kernel that this thread launches from Python runs inside the scope."""
    before, this_thread.scope = this_thread.scope, scope
    try:
        yield
    finally:
        this_thread.scope = before
