"""A line on the terminal while a long compilation goes on."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from fusewright.system import forks

#: Anything quicker is not worth a display.
_PATIENCE_SECONDS = 2.0


class _Spell:
    """A time in which something is always being planned or built."""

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
        """The line is gone before the caller prints anything."""
        self._ended.set()
        if self._thread:
            self._thread.join()


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is missing, or closed
        return False


_lock, _spells = threading.Lock(), list[_Spell]()


@forks.in_child
def _forget() -> None:
    global _lock, _spells
    _lock, _spells = threading.Lock(), []


@contextlib.contextmanager
def working(kernels: int = 0) -> Iterator[None]:
    """Around any part of a compilation, on any thread. It builds so many kernels."""
    with _lock:
        if not _spells or not _spells[0].busy:
            _spells[:] = [_Spell()]
        spell = _spells[0]
        spell.busy += 1
        spell.kernels += kernels
    try:
        yield
    finally:
        with _lock:
            spell.busy -= 1
            spell.built += kernels
            if not spell.busy:
                spell.end()
