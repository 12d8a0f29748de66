"""`fusewright cache`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Annotated

import typer

from fusewright.explain import units
from fusewright.system import cache

app = typer.Typer(help="Show, trim or clear the cache of kernels. It is safe while programs run.")


def _totals(entries: Sequence[cache.Entry]) -> str:
    return f"{units.counted(len(entries), 'file')}, {units.size(sum(entry.size for entry in entries))}"


def summary() -> str:
    folder = cache.directory()
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    usable = nearest.is_dir() and os.access(nearest, os.W_OK)
    state = "" if usable else "; not writable, so kernels are compiled in every process. Set FUSEWRIGHT_CACHE_DIR."
    return f"{folder}\n{_totals(cache.entries())} of at most {units.size(cache.limit())}{state}"


def _trim(size: int) -> None:
    typer.echo(f"Removed {_totals(cache.trim(size))}.")
    if sum(entry.size for entry in cache.entries() if not entry.is_draft) > size:
        typer.echo(f"error: {cache.directory()} still holds {_totals(cache.entries())}. Is it read-only?", err=True)
        raise typer.Exit(1)


@app.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        typer.echo(summary())


@app.command()
def trim(size: Annotated[str | None, typer.Argument(help="Such as 200MB; by default the limit.")] = None) -> None:
    """Remove what has gone unused longest, until the rest fits."""
    _trim(cache.limit() if size is None else cache.parse_size(size, "SIZE"))


@app.command()
def clear() -> None:
    """Remove every entry. Other files in the folder stay."""
    _trim(0)
