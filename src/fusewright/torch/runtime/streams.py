"""Captures a program's launches as a CUDA graph.

The graphs of one stream never run at once, so they share the memory of their temporaries.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fusewright.torch import contexts

#: A stream that is evicted from its cache captures its graphs again.
_MOST_STREAMS = 256


def _captured(work: Callable[[], Any], pool: Any) -> tuple[Any, Any]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        outputs = work()
    finally:
        try:
            graph.capture_end()
        except RuntimeError:  # PyTorch's allocator and generator stay in capture mode, until another capture ends
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            dummy = torch.cuda.CUDAGraph()
            dummy.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device="cuda")
            dummy.capture_end()
            raise
    return graph, outputs


class Stream:
    def __init__(self, device: int) -> None:
        self.lock, self._capture_stream = threading.RLock(), torch.cuda.Stream(device)
        self._pool_users: weakref.WeakSet[Any] = weakref.WeakSet()

    def capture(self, work: Callable[[], Any], shares_pool: bool) -> tuple[Any, Any]:
        """A CUDA graph, and the work's outputs. No kernel runs."""
        neighbour = next(iter(self._pool_users), None) if shares_pool else None
        pool = neighbour.pool() if neighbour else torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self._capture_stream), contexts.gc_paused():  # freeing a graph aborts a capture
            graph, outputs = _captured(work, pool)
        if shares_pool:
            self._pool_users.add(graph)
        return graph, outputs


@functools.lru_cache(_MOST_STREAMS)
def _stream(device: int, _handle: int) -> Stream:
    return Stream(device)


def current_stream(gpu: int) -> Stream | None:
    """None while someone else captures the stream."""
    if torch._C._cuda_isCurrentStreamCapturing():
        return None
    return _stream(gpu, torch._C._cuda_getCurrentRawStream(gpu))
