"""One CUDA graph of a program, with the copies into and out of its fixed addresses.

Results are copied out, so they last as any tensor does. Only what is saved for a backward pass is lent from the
graph's memory, and the graph must not be replayed while any of that is in use.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch

from fusewright.torch import gc_pause

Run: TypeAlias = Callable[[list[Any]], Any]
#: Makes one output from a call's arguments and from the copies of the results' memory.
_Maker: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], Any]


class StreamState:
    """What the graphs that are replayed on one stream share. They run in turn, so that includes their temporaries."""

    def __init__(self, device: int) -> None:
        self.lock, self.capturing = threading.RLock(), torch.cuda.Stream(device)
        self.sharing: weakref.WeakSet[Any] = weakref.WeakSet()


def _memory(x: Any) -> int:
    return int(x.untyped_storage()._cdata)


def _spanned(x: Any) -> Any:
    """The tensor, or if it has gaps or repeats, all the memory that it spans."""
    span = 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    return x if not x.numel() or torch.ops.aten.is_non_overlapping_and_dense(x) else x.as_strided((span,), (1,))


def _placed(like: Any, home: Any) -> Callable[[Any], Any]:
    """Gives what lies in a tensor's memory as `like` lies in that of `home`."""
    dtype, shape, strides = like.dtype, like.shape, like.stride()
    distance = like.storage_offset() * like.itemsize - home.storage_offset() * home.itemsize
    if (dtype, shape, strides, distance) == (home.dtype, home.shape, home.stride(), 0):
        return lambda x: x

    def view(x: Any) -> Any:
        offset = (x.storage_offset() * x.itemsize + distance) // dtype.itemsize
        if x.dtype == dtype:
            return x.as_strided(shape, strides, offset)
        return x.new_empty(0, dtype=dtype).set_(x.untyped_storage(), offset, shape, strides)

    return view


def _by_dtype(tensors: Sequence[Any]) -> list[list[int]]:
    """Each list of positions can be copied in one launch."""
    found = collections.defaultdict(list)
    for position, x in enumerate(tensors):
        found[x.dtype].append(position)
    return list(found.values())


def _copy(dests: Sequence[Any], sources: Sequence[Any], batches: Sequence[Sequence[int]]) -> None:
    for batch in batches:
        if len(batch) == 1:  # the batched kernel gives a small tensor too few blocks
            dests[batch[0]].copy_(sources[batch[0]])
        else:
            torch._foreach_copy_([dests[at] for at in batch], [sources[at] for at in batch])


def _captured(work: Callable[[], Any], pool: Any) -> tuple[Any, Any]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        outputs = work()
    finally:
        try:
            graph.capture_end()
        except RuntimeError:  # PyTorch's allocator and generator are left thinking that it goes on
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            harmless = torch.cuda.CUDAGraph()
            harmless.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device="cuda")
            harmless.capture_end()
            raise
    return graph, outputs


class CudaGraph:
    """It holds none of the caller's tensors. All arguments but the `moving` ones must keep their addresses.

    The outputs after the first `results` are saved for a backward pass.
    """

    def __init__(
        self, run: Run, args: Sequence[Any], moving: Collection[int], results: int | None, stream: StreamState
    ) -> None:
        fixed = list(args)
        for at in moving:
            fixed[at] = args[at].new_empty_strided(args[at].shape, args[at].stride())
        self._moving = [(at, _spanned(args[at]) is args[at]) for at in moving]
        self._entries = [_spanned(fixed[at]) for at in moving]
        # Another graph's temporaries would overwrite what this one lends.
        neighbour = next(iter(stream.sharing), None) if results is None else None
        pool = neighbour.pool() if neighbour else torch.cuda.graph_pool_handle()
        with torch.cuda.stream(stream.capturing), gc_pause.paused():  # freeing another graph would end the capture
            self._graph, outputs = _captured(functools.partial(run, list(fixed)), pool)
        if results is None:
            stream.sharing.add(self._graph)
        self._exits: list[Any] = []
        self._lent: dict[int, Any] = {}
        inputs = {_memory(x): at for at, x in enumerate(fixed) if torch.is_tensor(x)}
        exits: dict[int, int] = {}
        self._makers = [
            self._maker(x, results is not None and at >= results, fixed, moving, inputs, exits)
            for at, x in enumerate(outputs)
        ]
        self._batches = _by_dtype(self._entries), _by_dtype(self._exits)
        del outputs, fixed
        self._idle = self._uses()

    def _maker(
        self,
        x: Any,
        is_saved: bool,
        fixed: Sequence[Any],
        moving: Collection[int],
        inputs: dict[int, int],
        exits: dict[int, int],
    ) -> _Maker:
        if not torch.is_tensor(x):
            return lambda *_: x
        memory = _memory(x)
        source = next((at for at, given in enumerate(fixed) if given is x), inputs.get(memory))
        if source is not None and not (is_saved and source in moving):
            view = _placed(x, fixed[source])
            return lambda args, _: view(args[source])
        if is_saved:
            self._lent[memory] = x.untyped_storage()
            return lambda *_: x.detach()
        if memory not in exits:
            exits[memory], storage = len(self._exits), x.untyped_storage()
            is_whole = _spanned(x) is x and x.nbytes == storage.nbytes()
            self._exits.append(x if is_whole else x.new_empty(0, dtype=torch.uint8).set_(storage))
        position = exits[memory]
        view = _placed(x, self._exits[position])
        return lambda _, copies: view(copies[position])

    def _uses(self) -> int:
        return sum(map(torch._C._storage_Use_Count, self._lent))

    @property
    def is_free(self) -> bool:
        return self._uses() == self._idle

    def replay(self, args: Sequence[Any]) -> list[Any]:
        given = [args[at] if is_dense else _spanned(args[at]) for at, is_dense in self._moving]
        _copy(self._entries, given, self._batches[0])
        self._graph.replay()
        copies = list(map(torch.empty_like, self._exits))
        _copy(copies, self._exits, self._batches[1])
        return [make(args, copies) for make in self._makers]
