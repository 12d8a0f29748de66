"""When a CPU kernel may start a team of OpenMP threads.

libgomp keeps a pool of workers for each thread that has started a team. The workers do not survive a fork, and the
child's next team would wait for them forever.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from pathlib import Path

from fusewright.system import forks

#: Linux's PF_FORKNOEXEC, among the flags that are the seventh field after the name in /proc/self/stat.
_FORKED_WITHOUT_EXEC, _FLAGS_FIELD = 0x40, 6


def _read(process: int | str, name: str) -> bytes:
    with contextlib.suppress(OSError):
        return Path("/proc", str(process), name).read_bytes()
    return b""


def _inherited_libgomp() -> bool:
    """Whether this process was forked from one with libgomp loaded. Our fork hook misses forks before our import."""
    parent, own_vector = os.getppid(), _read("self", "auxv")
    # Each exec makes a new auxiliary vector, with random addresses in it.
    is_parents_fork = bool(own_vector) and own_vector == _read(parent, "auxv")
    fields = _read("self", "stat").rpartition(b")")[2].split()
    is_fork = is_parents_fork or bool(fields and int(fields[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC)
    if not is_fork or b"/libgomp" not in _read("self", "maps"):
        return False
    # Only the process that forked can show that the library came later, and it may have ended.
    parents_maps = _read(parent, "maps") if is_parents_fork else b""
    return not parents_maps or b"/libgomp" in parents_maps


_is_forked = _inherited_libgomp()


class _Thread(threading.local):
    def __init__(self) -> None:
        """Runs once in each thread that launches a large kernel."""
        self.may_start_team = not _is_forked
        # OpenMP has a team size for each thread. PyTorch sets a new thread's when that first asks for it.
        ask = getattr(sys.modules.get("torch"), "get_num_threads", None)
        if ask and threading.current_thread() is not threading.main_thread():
            ask()


this_thread = _Thread()


@forks.in_child
def _after_fork() -> None:
    global _is_forked
    _is_forked = True
    this_thread.may_start_team = False
