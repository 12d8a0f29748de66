"""The arguments of a plan's `run`: arrays, numbers and a stream."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from fusewright.api.trees import python_number
from fusewright.ir.errors import ArgumentError
from fusewright.runtime.adapters import adapter_for, layout_of
from fusewright.runtime.memory import Layout

#: The null stream and CU_STREAM_LEGACY.
_DEFAULT_STREAMS = (0, 1)


def array(name: str, value: Any) -> Any:
    """Checks that a value is an array. A tensor that requires grad is detached, since a plan sees only memory."""
    if adapter_for(value) is None:
        raise ArgumentError(f"{name} must be an array, got {type(value).__name__}.")
    return value.detach() if getattr(value, "requires_grad", False) else value


def number(name: str, value: Any) -> int | float:
    found = python_number(value)
    if found is None:
        raise ArgumentError(f"{name} must be a number, got {type(value).__name__}.")
    if isinstance(found, int) and abs(found) > sys.float_info.max:
        raise ArgumentError(f"{name} has {found.bit_length()} bits, too many even for a float. Pass a smaller number.")
    return found


def framework(value: Any) -> str:
    return adapter_for(value).name  # type: ignore[union-attr]


def identity(value: Any) -> tuple[tuple[Any, ...], int]:
    """A key that is equal for arrays with the same layout and address."""
    return adapter_for(value).borrow(value)[:2]  # type: ignore[union-attr]


def is_copied(value: Any) -> bool:
    """Whether kernels get a temporary copy, as of a byte-swapped array. Its `identity` is then the copy's."""
    return isinstance(value, np.ndarray) and not (value.flags.aligned and value.dtype.isnative)


def layout(value: Any) -> Layout:
    return layout_of(identity(value)[0])


def _handle(stream: Any) -> int:
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, float) or not hasattr(handle, "__int__"):
        raise ArgumentError(f"stream must be a CUstream, a PyTorch or CuPy stream, or a handle; got {stream!r}.")
    return int(handle)


@contextlib.contextmanager
def on_stream(stream: Any, like: Any) -> Iterator[None]:
    """Makes the stream current in the array's framework, so that temporaries are allocated on it too."""
    handle, device = _handle(stream), layout(like).device
    if device.gpu is None:
        yield
    elif framework(like) == "PyTorch":
        import torch

        default = torch.cuda.default_stream(device.number)
        chosen = default if handle in _DEFAULT_STREAMS else torch.cuda.ExternalStream(handle, device.number)
        with torch.cuda.stream(chosen):
            yield
    elif framework(like) == "CuPy":
        import cupy

        with cupy.cuda.Device(device.number), cupy.cuda.ExternalStream(handle):
            yield
    else:
        raise ArgumentError(f"{framework(like)} arrays cannot choose a stream. Pass PyTorch or CuPy arrays.")


class Arguments:
    """What `run` returns."""

    def __init__(self, *arrays: Any) -> None:
        self._arrays = arrays

    def sync(self) -> None:
        """Waits until the results are written."""
        for device in {layout(x).device for x in self._arrays}:
            device.synchronize()
