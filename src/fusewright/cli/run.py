"""`fusewright run`: another program, with our drop-ins under the names that it imports."""

from __future__ import annotations

import importlib
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.util import find_spec

_DROP_INS = {"cudnn": "fusewright.cudnn"}


def _exists(program: str, is_module: bool) -> bool:
    try:
        return find_spec(program) is not None if is_module else os.path.exists(program)
    except (ModuleNotFoundError, ValueError):
        return False


def run_program(program: str, arguments: Sequence[str], is_module: bool) -> str | None:
    """Runs it as `python` would. Returns a message if there is no such program."""
    for name, ours in _DROP_INS.items():
        package = sys.modules[name] = importlib.import_module(ours)
        for part in pkgutil.iter_modules(package.__path__):  # or each would be loaded again under its new name
            sys.modules[f"{name}.{part.name}"] = importlib.import_module(f"{ours}.{part.name}")
    sys.argv = [program, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(program)))
    if not _exists(program, is_module):
        return f"error: there is no {'module' if is_module else 'file'} named {program!r}."
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")
    return None
