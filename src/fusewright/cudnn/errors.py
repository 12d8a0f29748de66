"""The frontend's exceptions."""

from __future__ import annotations

import threading

from fusewright.ir.errors import ArgumentError, FusewrightError

_latest = threading.local()


class _RecordedError(FusewrightError):
    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        _latest.message = str(self)


class cudnnGraphNotSupportedError(_RecordedError):
    """The graph is well formed, but cannot be run."""


class GraphError(_RecordedError, ArgumentError, RuntimeError):
    """A graph, a pack or the order of the calls is wrong. It derives from each built-in error that cuDNN raises."""


def get_last_error_string() -> str:
    """The message of the latest error that this package raised in this thread."""
    return str(getattr(_latest, "message", ""))
