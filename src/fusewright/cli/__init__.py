"""The `fusewright` command."""

from __future__ import annotations

import platform
import sys
from collections.abc import Callable
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

import fusewright
from fusewright.backends.interface import HARDWARE_BACKENDS, backend
from fusewright.cli import cache, demo
from fusewright.cli.run import run_program
from fusewright.ir.errors import FusewrightError
from fusewright.system.packages import installed

app = typer.Typer(
    help="A tensor fusion compiler.", add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)
app.add_typer(cache.app, name="cache")
app.command("demo")(demo.run)


def _or_reason(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except FusewrightError as error:
        return f"none: {error}"


@app.command()
def doctor() -> None:
    """Report the devices, the toolchains and the cache."""
    table = Table(show_header=False, box=None)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    table.add_row("fusewright", f"{fusewright.__version__} on Python {platform.python_version()}")
    for name in HARDWARE_BACKENDS:
        for label, describe in backend(name).report().items():
            table.add_row(label, _or_reason(describe))
    table.add_row("Arrays", installed("numpy", "torch", "jax", "cupy", "cupy-cuda12x", "cupy-cuda13x"))
    table.add_row("Cache", _or_reason(cache.summary))
    Console(markup=False, highlight=False).print(table)


@app.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
def run(
    program: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module's name.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed on to the program.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
) -> None:
    """Run a Python program with `import cudnn` and `import cutlass` resolved to fusewright's."""
    _programs.append((program, arguments or [], module))


#: What `run` asked for. It starts once Typer is done, so that Typer does not handle its exceptions.
_programs: list[tuple[str, list[str], bool]] = []


def main() -> None:
    try:
        app()
    except FusewrightError as error:
        sys.exit(f"error: {error}")
    except SystemExit as finished:
        if finished.code or not _programs:
            raise
    sys.exit(run_program(*_programs.pop()))
