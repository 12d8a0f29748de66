"""The frontend's exceptions."""

from __future__ import annotations

import threading

from fusewright.ir.errors import ArgumentError, FusewrightError

_latest = threading.local()


class _Remembered(FusewrightError):
    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        _latest.message = str(self)


class cudnnGraphNotSupportedError(_Remembered):
    """The graph is well formed, but cannot be run."""


class GraphError(_Remembered, ArgumentError, RuntimeError):
    """A graph, a pack or the order of the calls is wrong. It is each of the built-in errors that cuDNN raises."""


def get_last_error_string() -> str:
    """The message of the latest error that this package raised in this thread."""
    return str(getattr(_latest, "message", ""))
