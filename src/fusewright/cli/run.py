"""`fusewright run`: runs a program with our drop-in modules under the names `cudnn` and `cutlass`."""

from __future__ import annotations

import importlib
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.util import find_spec

#: The folder of drop-in modules. It goes on PYTHONPATH too, so that the program's subprocesses find them.
_DROP_INS = os.path.join(os.path.dirname(__file__), "drop_ins")


def stand_in(name: str, ours: str) -> None:
    """Replaces the module `name`, which is being imported, with our package and its submodules."""
    package = sys.modules[name] = importlib.import_module(ours)
    # Otherwise each submodule would be loaded again under its new name.
    for part in pkgutil.walk_packages(getattr(package, "__path__", ()), f"{ours}."):
        sys.modules[name + part.name.removeprefix(ours)] = importlib.import_module(part.name)


def _exists(program: str, is_module: bool) -> bool:
    try:
        return find_spec(program) is not None if is_module else os.path.exists(program)
    except (ModuleNotFoundError, ValueError):
        return False


def run_program(program: str, arguments: Sequence[str], is_module: bool) -> str | None:
    """Runs a script or module as `python` would. Returns an error message if there is no such program."""
    sys.argv = [program, *arguments]
    sys.path[:0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program)), _DROP_INS
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_DROP_INS, os.environ.get("PYTHONPATH")]))
    if not _exists(program, is_module):
        return f"error: there is no {'module' if is_module else 'file'} named {program!r}."
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")
    return None
