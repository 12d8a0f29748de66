"""How a program's launches are captured: as a CUDA graph on a GPU's stream, and as a recording on a CPU's thread.

The graphs of one stream never run at once, so they share the memory of their temporaries.
"""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fusewright.backends.cpu.recording import NotRecorded, Recording
from fusewright.runtime.adapters.torch import kernels_in_profile, profiling
from fusewright.torch import contexts
from fusewright.torch.aliasing import shares_memory
from fusewright.torch.metadata import leaves

#: A stream that is evicted from its cache captures its graphs again.
_MOST_STREAMS = 256
#: A CPU graph with more temporaries than this gains nothing from a replay. Pages that none touches take no memory.
_ARENA_BYTES = 32 << 20
_CACHE_LINE_BYTES = 64
#: Copying this much into or out of a recording's buffers takes about as long as Python needs for one launch.
_BYTES_PER_LAUNCH = 64 << 10


class Stream(Protocol):
    lock: Any

    def capture(self, work: Callable[[], Any], shares_pool: bool, bytes_in: int) -> tuple[Any, Any]:
        """Something to `replay()`, and the work's outputs. No kernel runs. Each replay will copy `bytes_in` first."""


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


class _CudaStream(Stream):
    def __init__(self, device: int) -> None:
        self.lock, self._capture_stream = threading.RLock(), torch.cuda.Stream(device)
        self._pool_users: weakref.WeakSet[Any] = weakref.WeakSet()

    def capture(self, work: Callable[[], Any], shares_pool: bool, bytes_in: int) -> tuple[Any, Any]:
        neighbour = next(iter(self._pool_users), None) if shares_pool else None
        pool = neighbour.pool() if neighbour else torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self._capture_stream), contexts.gc_paused():  # freeing a graph aborts a capture
            graph, outputs = _captured(work, pool)
        if shares_pool:
            self._pool_users.add(graph)
        return graph, outputs


class _InArena(TorchDispatchMode):  # type: ignore[misc]
    """Takes new tensors from an arena. It refuses PyTorch's ops other than views, since a replay would skip them."""

    def __init__(self, arena: Any) -> None:
        super().__init__()
        self._arena, self._used = arena, 0
        self._free: dict[int, list[int]] = collections.defaultdict(list)  # offsets, by size

    def _allocate(self, size: int) -> Any:
        if self._free[size]:
            start = self._free[size].pop()
        else:
            start = self._used
            self._used += size + -size % _CACHE_LINE_BYTES
        if self._used > _ARENA_BYTES:
            raise NotRecorded("its temporaries are large.")
        storage = self._arena[start : start + size]
        weakref.finalize(storage, self._free[size].append, start)
        return storage

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if shares_memory(op):
            return op(*args, **kwargs or {})
        if op is not torch.ops.aten.empty_strided.default:
            raise NotRecorded(f"PyTorch runs {op}.")
        x = op(*args, **kwargs)
        return x.set_(self._allocate(x.untyped_storage().nbytes()), 0, x.shape, x.stride())


class _ProfiledRecording(Recording):
    def replay(self) -> None:
        if not profiling._is_profiler_enabled:
            return super().replay()
        with kernels_in_profile():
            return super().replay()


class _CpuThread(Stream):
    def __init__(self) -> None:
        self.lock = contextlib.nullcontext()  # no other thread has these graphs
        self._arena = torch.UntypedStorage(_ARENA_BYTES, device="cpu")

    def capture(self, work: Callable[[], Any], shares_pool: bool, bytes_in: int) -> tuple[Any, Any]:
        assert shares_pool
        recording = _ProfiledRecording()
        with recording.active(), _InArena(self._arena):
            outputs = work()
        bytes_out = sum(x.nbytes for x in leaves(outputs, torch.Tensor))
        if bytes_in + bytes_out > len(recording.codes) * _BYTES_PER_LAUNCH:
            raise NotRecorded("copying its inputs and outputs would take longer than its launches do.")
        return recording, outputs


@functools.lru_cache(_MOST_STREAMS)
def _cuda_stream(device: int, _handle: int) -> Stream:
    return _CudaStream(device)


@functools.lru_cache(_MOST_STREAMS)
def _cpu_thread(_identity: int) -> Stream:
    return _CpuThread()


def current_stream(gpu: int | None) -> Stream | None:
    """That of a GPU, or for None the CPU's. The result is None while someone else captures the stream."""
    if gpu is None:
        return _cpu_thread(threading.get_ident())
    if torch._C._cuda_isCurrentStreamCapturing():
        return None
    return _cuda_stream(gpu, torch._C._cuda_getCurrentRawStream(gpu))
