"""Upstream's C++ machinery, which programs import beside the plans."""

from __future__ import annotations

from typing import Any, NoReturn

from fusewright.ir.errors import FusewrightError


class _NotImplemented(FusewrightError, NotImplementedError):
    pass


class Absent:
    """A placeholder that can be imported, and raises an error when it is called."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Absent:
        if name.startswith("_"):
            raise AttributeError(name)
        return Absent(f"{self._name}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _NotImplemented(f"{self._name} drives CUTLASS's C++ kernels, which fusewright lacks. Use a plan's run().")
