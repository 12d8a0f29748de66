"""Turns the lack of a private PyTorch name that the back end needs into an error that says so."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import torch

from fusewright.ir.errors import ToolchainError

#: How Python, `unittest.mock` and PyTorch's configuration modules name one of PyTorch's modules in an error.
_NAMES_A_MODULE = re.compile(r"(module '|^)torch[.']")


def _is_missing_name(error: ImportError | AttributeError) -> bool:
    if isinstance(error, ImportError):
        return (error.name or "").partition(".")[0] == "torch"
    return bool(_NAMES_A_MODULE.search(str(error)))


@contextlib.contextmanager
def required() -> Iterator[None]:
    """Turns the error for a name that PyTorch lacks into a ToolchainError."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        if not _is_missing_name(error):
            raise
        raise ToolchainError(
            f"fusewright's back end for torch.compile needs a name that torch {torch.__version__} lacks ({error}). "
            "It works with torch 2.11 to 2.14: install one of those, or a newer fusewright. fw.jit is not affected."
        ) from error
