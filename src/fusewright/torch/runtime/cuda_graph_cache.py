"""`mode="reduce-overhead"`: which calls of a program are recorded as CUDA graphs, and which graph a call replays."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.system.bounded import BoundedCache
from fusewright.torch.aliasing import is_written
from fusewright.torch.metadata import SYMBOLIC, leaves
from fusewright.torch.report import FATAL_ERRORS, first_line, log
from fusewright.torch.runtime import region
from fusewright.torch.runtime.cuda_graph import CudaGraph, Run, StreamState

#: A program remembers so many sets of sizes, and for each of those, so many sets of addresses.
_MOST_SIZES, _MOST_PLACES = 64, 256
#: So many forward passes on the same addresses can wait for their backward passes. Any more run as usual.
_MOST_WAITING = 2
#: A stream that is forgotten gets a new lane, and so new recordings.
_MOST_STREAMS = 256
_NEED_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.cudagraph_unsafe}


def why_not_capturable(graph: fx.Graph) -> str | None:
    devices = set()
    for node in graph.nodes:
        value = node.meta.get("val")
        tensors = leaves(value, torch.Tensor)
        if any(x.layout is not torch.strided or x.is_nested or x.is_conj() or x.is_neg() for x in tensors):
            return "a tensor is not plain strided memory."
        is_unknown = any(x.node.hint is None for x in leaves([value, *(x.shape for x in tensors)], SYMBOLIC))
        if is_unknown or _NEED_THE_HOST.intersection(getattr(node.target, "tags", ())):
            return f"{node.target} needs the host, as for a size that depends on values."
        if "c10d" in getattr(node.target, "namespace", ""):
            return f"{node.target} is a collective."
        # An attention's seed is traced as one number on the CPU, but is on the GPU when it is recorded.
        if tensors and (tensors[0].ndim or isinstance(node.target, torch._ops.OpOverload)):
            devices.add(tensors[0].device)
    return None if len(devices) == 1 and devices.pop().type == "cuda" else "its tensors are not all on one GPU."


@functools.lru_cache(_MOST_STREAMS)
def _stream_state(device: int, _stream: int) -> StreamState:
    return StreamState(device)


def _stays(x: Any) -> bool:
    """A parameter, or a tensor given to `torch._dynamo.mark_static_address`."""
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


class _ShapeEntry:
    """The calls with one set of numbers and layouts. An input that is seen to move is copied from then on."""

    def __init__(self, tensors: Sequence[Any], pinned: Collection[int], context: tuple[Any, ...]) -> None:
        guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self.fits, self.context = guards.check, context
        self.is_capturable = all(x.is_cuda for x in tensors)
        self.moving: list[int] = []
        self._loose = [at for at, x in enumerate(tensors) if at not in pinned and not _stays(x)]
        self._last: list[int] | None = None
        self._places = BoundedCache[tuple[int, ...], list[CudaGraph]](_MOST_PLACES)

    def recordings(self, tensors: Sequence[Any]) -> list[CudaGraph] | None:
        """Those for a call's addresses; None the first time that they are seen."""
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        for at in self.moving:
            addresses[at] = 0
        last = self._last or addresses
        if addresses != last and (moved := [at for at in self._loose if addresses[at] != last[at]]):
            self.moving += moved
            seen = [_without(key, moved) for key in self._places]
            self._places.clear()
            for key in seen:
                self._places.store(key, [])
            addresses = list(_without(addresses, moved))
        self._last, key = addresses, tuple(addresses)
        if key in self._places:
            return self._places[key]
        self._places.store(key, [])
        return None


def _without(addresses: Sequence[int], moved: Collection[int]) -> tuple[int, ...]:
    return tuple(0 if at in moved else address for at, address in enumerate(addresses))


class CudaGraphCache:
    """Runs a program as usual until a call's sizes and addresses repeat. `results` is as for a `Recording`."""

    def __init__(self, graph: fx.Graph, run: Run, results: int | None, is_backward: bool) -> None:
        self._run, self._results = run, results
        inputs = graph.find_nodes(op="placeholder")
        self._tensors = [at for at, node in enumerate(inputs) if torch.is_tensor(node.meta.get("val"))]
        self._numbers = [at for at in range(len(inputs)) if at not in self._tensors]
        values = (x for node in graph.nodes for x in leaves(node.meta.get("val"), torch.Tensor))
        self._device = next(x.device.index for x in values if x.is_cuda)

        def is_pinned(node: fx.Node) -> bool:
            return is_written(node) or (is_backward and not node.name.startswith("tangents"))

        #: These are never copied. Other addresses for them get a graph of their own.
        self._pinned = {at for at, place in enumerate(self._tensors) if is_pinned(inputs[place])}
        self._known: collections.deque[_ShapeEntry] = collections.deque(maxlen=_MOST_SIZES)

    def __call__(self, args: list[Any]) -> Any:
        if not region.observers and not torch._C._cuda_isCurrentStreamCapturing():
            stream = _stream_state(self._device, torch._C._cuda_getCurrentRawStream(self._device))
            with stream.lock:
                if recording := self._recording(args, stream):
                    return recording.replay(args)
        return self._run(args)

    def _recording(self, args: list[Any], stream: StreamState) -> CudaGraph | None:
        tensors, context = [args[at] for at in self._tensors], (stream, *(repr(args[at]) for at in self._numbers))
        sizes = next((x for x in tuple(self._known) if x.context == context and x.fits(*tensors)), None)
        if sizes is None:
            self._known.appendleft(sizes := _ShapeEntry(tensors, self._pinned, context))
        if not sizes.is_capturable or (recordings := sizes.recordings(tensors)) is None:
            return None
        found = next((recording for recording in recordings if recording.is_free), None)
        if found is None and len(recordings) < _MOST_WAITING:
            try:
                found = CudaGraph(self._run, args, [self._tensors[at] for at in sizes.moving], self._results, stream)
                recordings.append(found)
            except FATAL_ERRORS:
                raise
            except Exception as error:  # nothing ran, and if the call itself is at fault, it fails again
                sizes.is_capturable = False
                log.warning("a graph runs without CUDA graphs, since recording it failed: %s", first_line(error))
        return found
