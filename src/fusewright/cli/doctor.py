"""`fusewright doctor`."""

from __future__ import annotations

import platform
from collections.abc import Callable

from rich.console import Console
from rich.table import Table

import fusewright
from fusewright.backends.interface import HARDWARE_BACKENDS, backend
from fusewright.cli.cache import summary
from fusewright.ir.errors import FusewrightError
from fusewright.system.packages import installed


def _or_reason(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except FusewrightError as error:
        return f"none: {error}"


def report() -> None:
    table = Table(show_header=False, box=None)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    table.add_row("fusewright", f"{fusewright.__version__} on Python {platform.python_version()}")
    for name in HARDWARE_BACKENDS:
        for label, describe in backend(name).report().items():
            table.add_row(label, _or_reason(describe))
    table.add_row("Arrays", installed("numpy", "torch", "jax", "cupy", "cupy-cuda12x", "cupy-cuda13x"))
    table.add_row("Cache", _or_reason(summary))
    Console(markup=False, highlight=False).print(table)
