"""Handles: ints that stand for a device and a stream."""

from __future__ import annotations

import functools
import itertools
import threading
from dataclasses import dataclass

from fusewright.cudnn.arguments import integer
from fusewright.cudnn.errors import GraphError
from fusewright.runtime.memory import Device, find_device


@dataclass
class Placement:
    device: Device
    stream: int = 0


class _ThreadPlacement(Placement, threading.local):
    """A device with a separate stream for each thread."""


_placements: dict[int, Placement] = {}
_numbers = itertools.count(1)


def placement_of(handle: int) -> Placement:
    if not isinstance(handle, int) or handle not in _placements:
        raise GraphError(f"{handle!r} is not a live handle. Make one with create_handle().")
    return _placements[handle]


def create_handle(*, device: str | None = None) -> int:
    """A handle on "cpu", "cuda" or "cuda:N"; by default on the current GPU if there is one, else the CPU."""
    handle = next(_numbers)
    _placements[handle] = Placement(find_device(device))
    return handle


@functools.cache
def shared_handle(device: Device) -> int:
    """The device's handle for calls that pass none. Threads share it, and each sets only its own stream."""
    handle = next(_numbers)
    _placements[handle] = _ThreadPlacement(device)
    return handle


def destroy_handle(handle: int, /) -> None:
    placement_of(handle)
    del _placements[handle]


def set_stream(handle: int, stream: int) -> None:
    """Run the handle's graphs on this CUDA stream. On the CPU it has no effect."""
    placement_of(handle).stream = integer(stream or 0, "a stream")


def get_stream(handle: int, /) -> int:
    return placement_of(handle).stream
