"""A forked child has one thread. Whatever the others held or were doing must be made anew there."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable


def in_child(reset: Callable[[], None]) -> Callable[[], None]:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
    return reset


def _unlock_properties() -> None:
    """Before Python 3.12, each cached property has a lock."""
    ours = [module for name, module in sys.modules.items() if name.startswith("fusewright.") and module]
    for kind in {value for module in ours for value in vars(module).values() if issubclass(type(value), type)}:
        for member in vars(kind).values():
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


if sys.version_info < (3, 12):
    in_child(_unlock_properties)
