"""A program as a CUDA graph, with the copies into and out of its static buffers.

Outputs are copied out, so they live as long as any other tensor. Tensors saved for a backward pass stay in the graph's
memory pool, and the graph must not be replayed while any of them is in use.
"""

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import torch

from fusewright.torch.runtime.host_code import Run
from fusewright.torch.runtime.matching import same_layouts, same_memory
from fusewright.torch.runtime.streams import Stream

#: Builds one output from a call's arguments and from the copies of the static outputs.
_OutputBuilder: TypeAlias = Callable[[Sequence[Any], Sequence[Any]], Any]


def _storage_id(x: Any) -> int:
    return int(x.untyped_storage()._cdata)


def _spanned(x: Any) -> Any:
    """The tensor if it is dense, and otherwise a flat view of all the memory that it spans."""
    span = 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    return x if not x.numel() or torch.ops.aten.is_non_overlapping_and_dense(x) else x.as_strided((span,), (1,))


def _same_view(like: Any, base: Any) -> Callable[[Any], Any]:
    """Returns a function that takes the view of a tensor that `like` is of `base`."""
    dtype, shape, strides = like.dtype, like.shape, like.stride()
    distance = like.storage_offset() * like.itemsize - base.storage_offset() * base.itemsize
    if (dtype, shape, strides, distance) == (base.dtype, base.shape, base.stride(), 0):
        return lambda x: x

    def view(x: Any) -> Any:
        offset = (x.storage_offset() * x.itemsize + distance) // dtype.itemsize
        if x.dtype == dtype:
            return x.as_strided(shape, strides, offset)
        return x.new_empty(0, dtype=dtype).set_(x.untyped_storage(), offset, shape, strides)

    return view


def _by_dtype(tensors: Sequence[Any]) -> list[list[int]]:
    """Groups the tensors' positions by dtype, since one launch can copy each group."""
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


class Inputs:
    """The inputs that a graph is captured for. `written` and `copied_in` are positions in `args`."""

    def __init__(self, args: Sequence[Any], written: Collection[int], copied_in: Collection[int]) -> None:
        fixed = [at for at, x in enumerate(args) if torch.is_tensor(x) and at not in copied_in]
        self._are_in_place = same_memory(args, fixed)
        self._copied_in = [(at, _spanned(args[at]).nbytes, same_layouts([args[at]])) for at in copied_in]
        ranges = sorted((args[at].data_ptr(), _spanned(args[at]).nbytes) for at in written)
        self._starts = [start for start, _ in ranges]
        #: How far the first so many written inputs reach.
        self._reaches = list(itertools.accumulate((start + size for start, size in ranges), max, initial=0))

    def match(self, args: list[Any]) -> bool:
        """Whether only tensors that are copied in have moved, and not into the memory of a written one."""
        for at, size, fits in self._copied_in:
            start = args[at].data_ptr()
            if not fits(args[at]) or start < self._reaches[bisect.bisect_left(self._starts, start + size)]:
                return False
        return self._are_in_place(args)


class CapturedGraph:
    """Captures `run`. It keeps none of the caller's tensors, but those not `copied_in` must keep their addresses.

    The outputs after the first `num_outputs` are saved for a backward pass.
    """

    def __init__(
        self,
        run: Run,
        args: Sequence[Any],
        written: Collection[int],
        copied_in: Collection[int],
        num_outputs: int | None,
        stream: Stream,
    ) -> None:
        self.inputs = Inputs(args, written, copied_in)
        static_args = list(args)
        for at in copied_in:
            static_args[at] = args[at].new_empty_strided(args[at].shape, args[at].stride())
        self._copied_in = [(at, _spanned(args[at]) is args[at]) for at in copied_in]
        self._static_inputs = [_spanned(static_args[at]) for at in copied_in]
        # A forward graph gets its own memory, since another graph's temporaries would overwrite its saved tensors.
        work = functools.partial(run, list(static_args))
        self._graph, outputs = stream.capture(work, num_outputs is None)
        self._static_outputs: list[Any] = []
        self._saved_storages: dict[int, Any] = {}
        self._output_builders = self._builders_of(outputs, num_outputs, static_args, copied_in)
        self._batches = _by_dtype(self._static_inputs), _by_dtype(self._static_outputs)
        del outputs, static_args, work
        self._idle_uses = self._uses()

    def _builders_of(
        self, outputs: Sequence[Any], num_outputs: int | None, static_args: Sequence[Any], copied_in: Collection[int]
    ) -> list[_OutputBuilder]:
        inputs = {_storage_id(x): at for at, x in enumerate(static_args) if torch.is_tensor(x)}
        copied_out: dict[int, int] = {}

        def builder(x: Any, is_saved: bool) -> _OutputBuilder:
            if not torch.is_tensor(x):
                return lambda *_: x
            storage_id = _storage_id(x)
            source = next((at for at, given in enumerate(static_args) if given is x), inputs.get(storage_id))
            if source is not None and not (is_saved and source in copied_in):
                view = _same_view(x, static_args[source])
                return lambda args, _: view(args[source])
            if is_saved:
                self._saved_storages[storage_id] = x.untyped_storage()
                return lambda *_: x.detach()
            if storage_id not in copied_out:
                copied_out[storage_id], storage = len(self._static_outputs), x.untyped_storage()
                is_whole = _spanned(x) is x and x.nbytes == storage.nbytes()
                self._static_outputs.append(x if is_whole else x.new_empty(0, dtype=torch.uint8).set_(storage))
            position = copied_out[storage_id]
            view = _same_view(x, self._static_outputs[position])
            return lambda _, copies: view(copies[position])

        return [builder(x, num_outputs is not None and at >= num_outputs) for at, x in enumerate(outputs)]

    def _uses(self) -> int:
        return sum(map(torch._C._storage_Use_Count, self._saved_storages))

    @property
    def is_free(self) -> bool:
        return self._uses() == self._idle_uses

    def replay(self, args: Sequence[Any]) -> list[Any]:
        given = [args[at] if is_dense else _spanned(args[at]) for at, is_dense in self._copied_in]
        _copy(self._static_inputs, given, self._batches[0])
        self._graph.replay()
        copies = list(map(torch.empty_like, self._static_outputs))
        _copy(copies, self._static_outputs, self._batches[1])
        return [build(args, copies) for build in self._output_builders]
