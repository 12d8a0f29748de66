"""The `fusewright` command."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from fusewright.cli import cache
from fusewright.cli.demo import run_demo
from fusewright.cli.doctor import report
from fusewright.cli.run import run_program
from fusewright.ir.errors import FusewrightError

app = typer.Typer(
    help="A tensor fusion compiler.", add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)
app.add_typer(cache.app, name="cache")


@app.command()
def demo(device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N; the best by default.")] = None) -> None:
    """Fuse a multiply into a layer norm, check it, and time it beside the unfused ops."""
    run_demo(device)


@app.command()
def doctor() -> None:
    """Report the devices, the toolchains and the cache."""
    report()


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
