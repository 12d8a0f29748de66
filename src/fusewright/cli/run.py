"""`fusewright run`: another program, with our drop-ins under the names that it imports."""

from __future__ import annotations

import importlib
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

_DROP_INS = {
    "cudnn": "fusewright.cudnn",
    "cutlass": "fusewright.cutlass",
    "cutlass_cppgen": "fusewright.cutlass",
    "cutlass_library": "fusewright.cutlass.library",
}


class _DropIns(MetaPathFinder, Loader):
    """Loads each drop-in when the program first imports it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _DROP_INS else None

    def exec_module(self, module: ModuleType) -> None:
        name, ours = module.__name__, _DROP_INS[module.__name__]
        package = sys.modules[name] = importlib.import_module(ours)
        # Or each submodule would be loaded again under its new name.
        for part in pkgutil.walk_packages(getattr(package, "__path__", ()), f"{ours}."):
            sys.modules[name + part.name.removeprefix(ours)] = importlib.import_module(part.name)


def _exists(program: str, is_module: bool) -> bool:
    try:
        return find_spec(program) is not None if is_module else os.path.exists(program)
    except (ModuleNotFoundError, ValueError):
        return False


def run_program(program: str, arguments: Sequence[str], is_module: bool) -> str | None:
    """Runs it as `python` would. Returns a message if there is no such program."""
    sys.meta_path.insert(0, _DropIns())
    sys.argv = [program, *arguments]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(program)))
    if not _exists(program, is_module):
        return f"error: there is no {'module' if is_module else 'file'} named {program!r}."
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")
    return None
