"""The contexts in which the back end is imported and compiles."""

import contextlib
import gc
import re
from collections.abc import Iterator

import torch

from fusewright.ir.errors import ToolchainError
from fusewright.system import progress

#: How Python, `unittest.mock` and PyTorch's configuration modules name one of PyTorch's modules in an error.
_NAMES_A_MODULE = re.compile(r"(module '|^)torch[.']")


def _is_missing_name(error: ImportError | AttributeError) -> bool:
    if isinstance(error, ImportError):
        return (error.name or "").partition(".")[0] == "torch"
    return bool(_NAMES_A_MODULE.search(str(error)))


@contextlib.contextmanager
def needing_internals() -> Iterator[None]:
    """Turns the error for a private name that PyTorch lacks into a ToolchainError."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if not _is_missing_name(error):
            raise
        raise ToolchainError(
            f"fusewright's back end for torch.compile needs a name that torch {torch.__version__} lacks ({error}). "
            "It works with torch 2.11 to 2.14: install one of those, or a newer fusewright. fw.jit is not affected."
        ) from error


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses Python's cycle collector, which frees little during a compile and takes a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    with needing_internals(), progress.working(), gc_paused():
        yield
