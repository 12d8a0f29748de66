"""Copies of real arrays, for values that kernels will read after the caller may have changed them."""

import contextlib
import contextvars
from typing import Any

import numpy as np

from fusewright.api.tracing import borrowed, layouts_of
from fusewright.ops import casts

#: Larger NumPy arrays get no fingerprint, since it would cost as much as their kernels.
_MOST_FINGERPRINTED_BYTES = 1 << 22


def snapshot(array: Any) -> Any:
    """A copy of the array. A tensor's copy keeps its place in autograd's graph."""
    if isinstance(array, np.ndarray):
        return array.copy(order="K")
    for method in ("clone", "copy"):
        if hasattr(array, method):
            return getattr(array, method)()
    (layout,) = layouts_of(borrowed([array]))
    return contextvars.Context().run(casts.astype, array, layout.dtype)  # outside any trace


def fingerprint(array: Any) -> object:
    """A value that changes when the array is written, or None if there is no cheap one."""
    if isinstance(array, np.ndarray):
        return (array.shape, array.tobytes()) if array.nbytes <= _MOST_FINGERPRINTED_BYTES else None
    with contextlib.suppress(RuntimeError):  # an inference tensor has no version
        return getattr(array, "_version", None)
    return None


def owner(array: Any) -> Any:
    """The array whose memory a view shares."""
    for name in ("base", "_base"):
        while type(getattr(array, name, None)) is type(array):
            array = getattr(array, name)
    return array
