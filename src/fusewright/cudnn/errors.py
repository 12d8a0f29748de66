"""The frontend's exceptions."""

from __future__ import annotations

from fusewright.ir.errors import ArgumentError, FusewrightError


class _Remembered(FusewrightError):
    last = ""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        _Remembered.last = str(self)


class cudnnGraphNotSupportedError(_Remembered):
    """The graph is well formed, but cannot be run."""


class GraphError(_Remembered, ArgumentError, RuntimeError):
    """A graph, a pack or the order of the calls is wrong. It is each of the built-in errors that cuDNN raises."""


def get_last_error_string() -> str:
    """The message of the latest error that this package raised."""
    return _Remembered.last
