"""How long a call takes on its device."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusewright.backends.cuda import driver
from fusewright.runtime.memory import Device

#: More than any GPU's L2 cache. Filling it also takes longer than the host needs to queue a call behind it.
_FLUSH_BYTES = 256 << 20
_SECONDS, _FEWEST, _MOST = 0.1, 5, 50


class Replay(NamedTuple):
    run: Callable[[], object]
    reset: Callable[[], None]  # undoes a run's writes
    device: Device
    stream: int


@contextlib.contextmanager
def _on_gpu(replay: Replay) -> Iterator[Callable[[], float]]:
    with driver.on_device(replay.device.number) as cu, contextlib.ExitStack() as held:
        flush = driver.checked(cu.cuMemAlloc(_FLUSH_BYTES))
        held.callback(cu.cuMemFree, flush)
        start, end = events = [driver.checked(cu.cuEventCreate(0)) for _ in range(2)]
        for event in events:
            held.callback(cu.cuEventDestroy, event)

        def once() -> float:
            driver.checked(cu.cuMemsetD8Async(flush, 0, _FLUSH_BYTES, replay.stream))
            driver.checked(cu.cuEventRecord(start, replay.stream))
            replay.run()
            driver.checked(cu.cuEventRecord(end, replay.stream))
            driver.checked(cu.cuEventSynchronize(end))
            return driver.milliseconds_between(start, end) * 1e3

        yield once


def microseconds(replay: Replay) -> float:
    """The median of several runs. On a GPU each starts with a cold cache, and the host's time is left out."""

    def on_host() -> float:
        start = time.perf_counter()
        replay.run()
        return (time.perf_counter() - start) * 1e6

    samples: list[float] = []
    with _on_gpu(replay) if replay.device.kind == "cuda" else contextlib.nullcontext(on_host) as once:
        deadline = time.perf_counter() + _SECONDS
        while len(samples) < _FEWEST or (len(samples) < _MOST and time.perf_counter() < deadline):
            replay.reset()
            samples.append(once())
    return statistics.median(samples)
