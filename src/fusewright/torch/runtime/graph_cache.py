"""`mode="reduce-overhead"`: decides when a program is captured, and which of its graphs a call replays."""

import collections
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import fx

from fusewright.system.bounded import BoundedCache
from fusewright.torch.aliasing import is_written
from fusewright.torch.metadata import SYMBOLIC, leaves
from fusewright.torch.partition.bodies import branches, nested_nodes
from fusewright.torch.report import FATAL_ERRORS, first_line, log
from fusewright.torch.runtime import region
from fusewright.torch.runtime.captured_graph import CapturedGraph
from fusewright.torch.runtime.host_code import Run
from fusewright.torch.runtime.matching import same_layouts
from fusewright.torch.runtime.streams import current_stream

#: The sets of sizes that a program caches, and the sets of addresses for each of those.
_MOST_SIZES, _MOST_ADDRESSES = 64, 256
#: This many replays on the same addresses can wait for their backward passes. Further calls run without a CUDA graph.
_MOST_WAITING = 2
_IS_STATIC = "fusewright_is_static"
_NEED_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.cudagraph_unsafe}


def why_not_capturable(graph: fx.Graph) -> str | None:
    devices = set()
    for node in nested_nodes(graph):
        if branches(node):
            return "the host reads the predicate of a cond or a while_loop."
        value = node.meta.get("val")
        tensors = leaves(value, torch.Tensor)
        if any(x.layout is not torch.strided or x.is_nested or x.is_conj() or x.is_neg() for x in tensors):
            return "a tensor is not plain strided memory."
        is_unknown = any(x.node.hint is None for x in leaves([value, *(x.shape for x in tensors)], SYMBOLIC))
        if is_unknown or _NEED_THE_HOST.intersection(getattr(node.target, "tags", ())):
            return f"{node.target} needs the host, as for a size that depends on values."
        if "c10d" in getattr(node.target, "namespace", ""):
            return f"{node.target} is a collective."
        # An attention's seed is traced as one number on the CPU, but is on the GPU during a capture.
        if tensors and (tensors[0].ndim or isinstance(node.target, torch._ops.OpOverload)):
            devices.add(tensors[0].device)
    return None if [device.type for device in devices] == ["cuda"] else "its tensors are not all on one GPU."


def mark_static_inputs(graph: fx.Graph, positions: Collection[int]) -> None:
    """Marks the inputs that AOTAutograd calls static. Only it knows that a tensor lies inside a quantised parameter."""
    for at, node in enumerate(graph.find_nodes(op="placeholder")):
        node.meta[_IS_STATIC] = at in positions


def _has_static_address(x: Any) -> bool:
    """Whether it is a parameter, or a tensor given to `torch._dynamo.mark_static_address`."""
    return isinstance(x, torch.nn.Parameter) or hasattr(x, "_dynamo_static_input_type")


class _ShapeEntry:
    """The graphs for one set of numbers and layouts. An input whose address changes is copied in from then on."""

    def __init__(self, tensors: Sequence[Any], pinned: Collection[int], context: tuple[Any, ...]) -> None:
        self.fits, self.context = same_layouts(tensors), context
        self.is_capturable = True
        self.copied_in: list[int] = []
        self._movable = [at for at, x in enumerate(tensors) if at not in pinned and not _has_static_address(x)]
        self._last: list[int] | None = None
        self._by_address = BoundedCache[tuple[int, ...], list[CapturedGraph]](_MOST_ADDRESSES)

    def graphs(self, tensors: Sequence[Any]) -> list[CapturedGraph] | None:
        """The graphs for a call's addresses, or None the first time that those are seen."""
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        for at in self.copied_in:
            addresses[at] = 0
        last = self._last or addresses
        if addresses != last and (moved := [at for at in self._movable if addresses[at] != last[at]]):
            self.copied_in += moved
            seen = [_without(key, moved) for key in self._by_address]
            self._by_address.clear()
            for key in seen:
                self._by_address.store(key, [])
            addresses = list(_without(addresses, moved))
        self._last, key = addresses, tuple(addresses)
        if key in self._by_address:
            return self._by_address[key]
        self._by_address.store(key, [])
        return None


def _without(addresses: Sequence[int], moved: Collection[int]) -> tuple[int, ...]:
    return tuple(0 if at in moved else address for at, address in enumerate(addresses))


@dataclass(frozen=True)
class Replays:
    """A `GraphCache` whose call and `repeat` are wrapped, to convert their arguments and results."""

    run: Run
    repeat: Callable[[list[Any]], list[Any] | None]

    def __call__(self, args: list[Any]) -> Any:
        return self.run(args)


class Capture(NamedTuple):
    """What capturing needs to know of a graph. The lists hold positions among its inputs."""

    tensors: Sequence[int]
    numbers: Sequence[int]
    written: Sequence[int]
    pinned: Sequence[int]  # these are never copied in; other addresses for them get another graph
    gpu: int
    num_outputs: int | None  # as for a `CapturedGraph`

    @classmethod
    def of(cls, graph: fx.Graph, num_outputs: int | None, is_backward: bool) -> Self:
        inputs = graph.find_nodes(op="placeholder")
        tensors = [at for at, node in enumerate(inputs) if torch.is_tensor(node.meta.get("val"))]
        numbers = [at for at in range(len(inputs)) if at not in tensors]
        values = (x for node in graph.nodes for x in leaves(node.meta.get("val"), torch.Tensor))
        gpu = max(values, key=lambda x: x.is_cuda).device.index
        written = [at for at in tensors if is_written(inputs[at])]

        def is_pinned(at: int) -> bool:
            is_saved = is_backward and not inputs[at].name.startswith("tangents")
            return is_saved or at in written or inputs[at].meta.get(_IS_STATIC, False)

        return cls(tensors, numbers, written, list(filter(is_pinned, tensors)), gpu, num_outputs)


class GraphCache:
    """Runs a program directly until a call's sizes and addresses repeat."""

    def __init__(self, run: Run, capture: Capture) -> None:
        self._run = run
        self._tensors, self._numbers, self._written, pinned, self._gpu, self._num_outputs = capture
        self._pinned = {place for place, at in enumerate(self._tensors) if at in pinned}
        self._entries: collections.deque[_ShapeEntry] = collections.deque(maxlen=_MOST_SIZES)
        #: The previous call's context and graph.
        self._latest: tuple[tuple[Any, ...], CapturedGraph | None] = (), None

    def __call__(self, args: list[Any]) -> Any:
        if context := self._context(args):
            with context[0].lock:
                captured = self._graph_for(args, context)
                self._latest = context, captured
                if captured:
                    return captured.replay(args)
        return self._run(args)

    def repeat(self, args: list[Any]) -> list[Any] | None:
        """Replays an inference graph as the previous call did, if only inputs that are copied in have moved.

        Whatever `InputChecks` found for that call then holds for this one. Dynamo must have guarded the dispatch keys.
        """
        context, captured = self._latest
        if captured and context == self._context(args) and captured.inputs.match(args):
            with context[0].lock:
                return captured.replay(args)
        return None

    def _context(self, args: list[Any]) -> tuple[Any, ...] | None:
        """The current stream, and the call's numbers. None if no graph may run now."""
        stream = None if region.observers else current_stream(self._gpu)
        return (stream, *[repr(args[at]) for at in self._numbers]) if stream else None

    def _graph_for(self, args: list[Any], context: tuple[Any, ...]) -> CapturedGraph | None:
        tensors = [args[at] for at in self._tensors]
        entry = next((x for x in tuple(self._entries) if x.context == context and x.fits(*tensors)), None)
        if entry is None:
            self._entries.appendleft(entry := _ShapeEntry(tensors, self._pinned, context))
            entry.is_capturable = all(x.device.index == self._gpu for x in tensors)
        if not entry.is_capturable or (graphs := entry.graphs(tensors)) is None:
            return None
        found = next((captured for captured in graphs if captured.is_free), None)
        if found is None and len(graphs) < _MOST_WAITING:
            try:
                copied_in = [self._tensors[at] for at in entry.copied_in]
                found = CapturedGraph(self._run, args, self._written, copied_in, self._num_outputs, context[0])
                graphs.append(found)
            except FATAL_ERRORS:
                raise
            except Exception as error:  # no kernel ran; if the call itself is at fault, it fails again
                entry.is_capturable = False
                log.warning("a graph runs without CUDA graphs, since capturing it failed: %s", first_line(error))
        return found
