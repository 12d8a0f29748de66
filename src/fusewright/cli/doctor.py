"""`fusewright doctor`."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Iterator
from importlib import metadata

from rich.console import Console
from rich.table import Table

import fusewright
from fusewright.backends.cpu import compiler, levels
from fusewright.backends.cuda import driver, libnvrtc, nvrtc, toolkit
from fusewright.cli.cache import summary
from fusewright.ir.errors import FusewrightError


def _or_reason(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except FusewrightError as error:
        return f"none: {error}"


def _compiler() -> str:
    found = compiler.compiler()
    if found is None:
        return f"none: CPU arrays run on the slow reference. {compiler.INSTALL}"
    return f"{found.command[0]} {found.version}, " + ("with OpenMP" if found.threads else "without OpenMP (one thread)")


def _gpus() -> str:
    driver.driver()  # says what is missing
    lines = [
        f"cuda:{n} {driver.device_name(n)}, " + _or_reason(lambda: f"sm_{driver.target(n).arch}")  # noqa: B023 (called at once)
        for n in range(driver.device_count())
    ]
    return "\n".join([*lines, f"driver for CUDA {toolkit.driver_version()}"])


def _nvrtc() -> str:
    nvrtc.require_usable()
    found = libnvrtc.chosen()
    libnvrtc.load(found)
    return f"{found.version}, {found.path}"


def _installed(*names: str) -> Iterator[str]:
    for name in names:
        yield from (f"{name} {found.version}" for found in list(metadata.distributions(name=name))[:1])


def report() -> None:
    table = Table(show_header=False, box=None)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    table.add_row("fusewright", f"{fusewright.__version__} on Python {platform.python_version()}")
    table.add_row("CPU", f"{levels.own_level()}, {os.cpu_count()} cores")
    table.add_row("C++ compiler", _or_reason(_compiler))
    table.add_row("GPU", _or_reason(_gpus))
    table.add_row("NVRTC", _or_reason(_nvrtc))
    table.add_row("CUDA bindings", ", ".join(_installed("cuda-bindings", "cuda-python")) or "none")
    table.add_row("Arrays", ", ".join(_installed("numpy", "torch", "jax", "cupy", "cupy-cuda12x", "cupy-cuda13x")))
    table.add_row("Cache", _or_reason(summary))
    Console(markup=False, highlight=False).print(table)
