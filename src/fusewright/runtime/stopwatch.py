"""How long a call takes on its device."""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from fusewright.runtime.memory import Device

_SECONDS, _FEWEST, _MOST = 0.1, 5, 50


class Replay(NamedTuple):
    run: Callable[[], object]
    reset: Callable[[], None]  # undoes a run's writes
    device: Device
    stream: int


def _on_host(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e6


def microseconds(replay: Replay) -> float:
    """The median of several runs. On a GPU each starts with a cold cache, and the host's time is left out."""
    gpu = replay.device.gpu
    samples: list[float] = []
    with gpu.timer(replay.stream) if gpu else contextlib.nullcontext(_on_host) as timer:
        deadline = time.perf_counter() + _SECONDS
        while len(samples) < _FEWEST or (len(samples) < _MOST and time.perf_counter() < deadline):
            replay.reset()
            samples.append(timer(replay.run))
    return statistics.median(samples)
