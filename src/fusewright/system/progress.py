"""A line on the terminal while a long compilation goes on."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from fusewright.system import forks

#: Anything quicker is not worth a display.
_PATIENCE_SECONDS = 2.0


class _Compilation:
    """An unbroken period in which some thread is planning or building. It owns the progress line."""

    def __init__(self) -> None:
        self.busy, self.kernels, self.built = 0, 0, 0
        self._start, self._ended, self._thread = time.monotonic(), threading.Event(), None
        if os.environ.get("FUSEWRIGHT_PROGRESS") != "0" and _is_terminal():
            self._thread = threading.Thread(target=self._show, name="fusewright-progress", daemon=True)
            self._thread.start()

    def _show(self) -> None:
        if self._ended.wait(_PATIENCE_SECONDS):
            return
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        line = Spinner("dots")
        plain = {"redirect_stdout": False, "redirect_stderr": False, "auto_refresh": False}
        with Live(line, console=Console(stderr=True), transient=True, **plain) as live:  # type: ignore[arg-type]
            while not self._ended.wait(0.1):
                state = f"{self.built} of {self.kernels} kernels built" if self.kernels else "tracing and planning"
                line.update(text=f"fusewright is compiling: {state}, {time.monotonic() - self._start:.0f} s")
                live.refresh()

    def end(self) -> None:
        """Removes the line, and waits until it is gone, so that the caller can print."""
        self._ended.set()
        if self._thread:
            self._thread.join()


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is missing, or closed
        return False


_lock, _current = threading.Lock(), list[_Compilation]()


@forks.in_child
def _forget() -> None:
    global _lock, _current
    _lock, _current = threading.Lock(), []


@contextlib.contextmanager
def working(kernels: int = 0) -> Iterator[None]:
    """Marks a part of a compilation, on any thread. `kernels` is the number of kernels that this part builds."""
    with _lock:
        if not _current or not _current[0].busy:
            _current[:] = [_Compilation()]
        compilation = _current[0]
        compilation.busy += 1
        compilation.kernels += kernels
    try:
        yield
    finally:
        with _lock:
            compilation.busy -= 1
            compilation.built += kernels
            if not compilation.busy:
                compilation.end()
