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
class Place:
    device: Device
    stream: int = 0


class _ThreadsPlace(Place, threading.local):
    """Each thread has a stream of its own."""


_places: dict[int, Place] = {}
_numbers = itertools.count(1)


def place_of(handle: int) -> Place:
    if not isinstance(handle, int) or handle not in _places:
        raise GraphError(f"{handle!r} is not a live handle. Make one with create_handle().")
    return _places[handle]


def create_handle(*, device: str | None = None) -> int:
    """A handle on "cpu", "cuda" or "cuda:N"; by default on the current GPU if there is one, else the CPU."""
    handle = next(_numbers)
    _places[handle] = Place(find_device(device))
    return handle


@functools.cache
def own_handle(device: Device) -> int:
    """One that is kept for calls that bring none. Threads share it, so each sets only its own stream."""
    handle = next(_numbers)
    _places[handle] = _ThreadsPlace(device)
    return handle


def destroy_handle(handle: int, /) -> None:
    place_of(handle)
    del _places[handle]


def set_stream(handle: int, stream: int) -> None:
    """Run the handle's graphs on this CUDA stream. On the CPU it has no effect."""
    place_of(handle).stream = integer(stream or 0, "a stream")


def get_stream(handle: int, /) -> int:
    return place_of(handle).stream
