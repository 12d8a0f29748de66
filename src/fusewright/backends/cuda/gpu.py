"""One NVIDIA GPU's memory, streams, events and graphs."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from fusewright.backends.cuda.driver import checked, driver, milliseconds_between, on_device
from fusewright.backends.interface import Gpu, Timer
from fusewright.ir.errors import ToolchainError

#: More than any GPU's L2 cache. Filling it also takes longer than the host needs to queue a call behind it.
_FLUSH_BYTES = 256 << 20
#: What `keep_alive` holds, oldest first, each with the event after which it may be dropped.
_in_use: collections.deque[tuple[Any, object]] = collections.deque()
_in_use_lock = threading.Lock()


def _recorded_event(stream: int) -> Any:
    """A new event, recorded on the stream. The stream's device must be current."""
    cu = driver()
    event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    checked(cu.cuEventRecord(event, stream))
    return event


def _graph_nodes(graph: int) -> list[Any]:
    cu = driver()
    count = checked(cu.cuGraphGetNodes(cu.CUgraph(graph)))
    return list(cu.cuGraphGetNodes(cu.CUgraph(graph), count)[1]) if count else []


class CudaGpu(Gpu):
    def __init__(self, device: int) -> None:
        self._device = device

    def allocate(self, size: int) -> int:
        with on_device(self._device) as cu:
            return int(checked(cu.cuMemAlloc(max(1, size))))

    def free(self, address: int) -> None:
        with contextlib.suppress(ToolchainError), on_device(self._device) as cu:
            cu.cuMemFree(address)

    @contextlib.contextmanager
    def scratch(self, size: int, stream: int) -> Iterator[int]:
        with on_device(self._device) as cu:
            address = checked(cu.cuMemAllocAsync(size, stream))
            try:
                yield int(address)
            finally:
                checked(cu.cuMemFreeAsync(address, stream))

    def copy(self, dest: int, source: int, size: int) -> None:
        self.synchronize()
        with on_device(self._device) as cu:
            checked(cu.cuMemcpy(dest, source, size))
        self.synchronize()

    def synchronize(self) -> None:
        with on_device(self._device) as cu:
            checked(cu.cuCtxSynchronize())

    def wait_for(self, stream: int, waiting: int) -> None:
        with on_device(self._device) as cu:
            event = _recorded_event(stream)
            checked(cu.cuStreamWaitEvent(waiting, event, 0))
            cu.cuEventDestroy(event)

    def keep_alive(self, objects: object, stream: int) -> None:
        with on_device(self._device) as cu, _in_use_lock:
            while _in_use and not cu.cuEventQuery(_in_use[0][0])[0]:
                cu.cuEventDestroy(_in_use.popleft()[0])
            _in_use.append((_recorded_event(stream), objects))

    @contextlib.contextmanager
    def timer(self, stream: int) -> Iterator[Timer]:
        with on_device(self._device) as cu, contextlib.ExitStack() as held:
            flush = checked(cu.cuMemAlloc(_FLUSH_BYTES))
            held.callback(cu.cuMemFree, flush)
            start, end = checked(cu.cuEventCreate(0)), checked(cu.cuEventCreate(0))
            held.callback(cu.cuEventDestroy, start)
            held.callback(cu.cuEventDestroy, end)

            def microseconds(run: Callable[[], object]) -> float:
                checked(cu.cuMemsetD8Async(flush, 0, _FLUSH_BYTES, stream))
                checked(cu.cuEventRecord(start, stream))
                run()
                checked(cu.cuEventRecord(end, stream))
                checked(cu.cuEventSynchronize(end))
                return milliseconds_between(start, end) * 1e3

            yield microseconds

    def is_capturing(self, stream: int) -> bool:
        with on_device(self._device) as cu:
            return bool(checked(cu.cuStreamIsCapturing(stream)))

    def has_nodes(self, graph: int) -> bool:
        return bool(_graph_nodes(graph))

    @contextlib.contextmanager
    def capture(self, graph: int) -> Iterator[int]:
        old_nodes = _graph_nodes(graph)
        with on_device(self._device) as cu, contextlib.ExitStack() as held:
            stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            held.callback(cu.cuStreamDestroy, stream)
            mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            checked(cu.cuStreamBeginCaptureToGraph(stream, cu.CUgraph(graph), None, None, 0, mode))
            held.callback(lambda: checked(cu.cuStreamEndCapture(stream)))
            yield int(stream)
        for node in old_nodes:
            checked(cu.cuGraphDestroyNode(node))
