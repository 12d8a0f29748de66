"""Fork safety. A forked child has only one thread, so locks and work that belonged to the others must be reset."""

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def in_child(reset: Callable[[], None]) -> Callable[[], None]:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
    return reset


def lock() -> threading.RLock:
    """A reentrant lock that is free in a forked child, unless the thread that forked holds it."""
    _locks.add(made := threading.RLock())
    return made


def _property_locks() -> Iterator[Any]:
    """The locks of our cached properties. Before Python 3.12, each `cached_property` has one."""
    ours = [module for name, module in sys.modules.items() if name.startswith("fusewright.") and module]
    kinds = {value for module in ours for value in vars(module).values() if issubclass(type(value), type)}
    members = (member for kind in kinds for member in vars(kind).values())
    return (vars(member)["lock"] for member in members if isinstance(member, functools.cached_property))


@in_child
def _unlock() -> None:
    for one in (*_locks, *(_property_locks() if sys.version_info < (3, 12) else ())):
        if one.acquire(blocking=False):
            one.release()
        else:
            one._at_fork_reinit()
