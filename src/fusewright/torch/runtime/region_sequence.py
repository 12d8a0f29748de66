"""Consecutive regions of a graph as one function, which launches all their kernels in one native call.

A call with new layouts or numbers runs each region from Python. When they repeat, it also records the regions' plans
as a launch table. Later calls run that table. It allocates new results on every call, and takes any addresses.
"""

from __future__ import annotations

import bisect
import collections
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import FusewrightError
from fusewright.runtime.adapters import torch as adapter
from fusewright.runtime.launch_table import BoundProgram, Memory, TableBuilder, input_records
from fusewright.system import addresses
from fusewright.system.bounded import BoundedCache
from fusewright.torch.report import FATAL_ERRORS
from fusewright.torch.runtime import native, region
from fusewright.torch.runtime.matching import picker, same_layouts
from fusewright.torch.runtime.region import CallSite
from fusewright.torch.runtime.tensor_table import Failure, TensorTable

#: The sets of sizes that a sequence remembers, and the recordings that it tries for each, as for other strides.
_MOST_SIZES, _MOST_RECORDINGS = 64, 4
#: Recording takes about as long as this many calls from Python. Once sizes vary, a set must first prove so common.
_CALLS_BEFORE_RECORDING = 3
_shape = operator.attrgetter("shape")


class RegionStep(NamedTuple):
    """One region's call. Its values are positions among the sequence's inputs, which each step's results follow."""

    site: CallSite
    tensors: Sequence[int]
    numbers: Sequence[int]
    results: range
    had_kernels: bool  # in the first call's plan


class ResultView(NamedTuple):
    """A view that is returned in place of a result. A table saves its call by allocating the view itself."""

    function: Callable[[Any], Any]
    base: tuple[tuple[int, ...], tuple[int, ...]]  # the shape and the strides for which `layout` holds
    layout: tuple[Any, ...]  # the view's shape and strides, and its distance from the base


def _viewed(results: Sequence[Any], views: Mapping[int, ResultView]) -> Sequence[Any]:
    return [views[at].function(x) if at in views else x for at, x in enumerate(results)] if views else results


class _Recorder:
    """Follows one call that Python runs. `builder` becomes None if no table could do the same."""

    def __init__(self, args: Sequence[Any], tensors: Sequence[int], is_resumable: bool) -> None:
        self.builder: TableBuilder | None = TableBuilder(len(args))
        self.memories: list[Memory] = list(self.builder.inputs)  # of each value
        self.ends: list[int] = []  # the number of commands up to the end of each step
        self.ranges = {at: (args[at].data_ptr(), _span(args[at])) for at in tensors}
        self._is_resumable = is_resumable
        self._programs: dict[tuple[int, str], tuple[Any, BoundProgram]] = {}  # identical layers share one

    def _program(self, step: RegionStep, tensors: Sequence[Any], numbers: Sequence[Any]) -> BoundProgram | None:
        if (served := step.site.served(tensors, numbers)) is None:
            return None
        key = id(served.symbols), repr(numbers)
        if key not in self._programs:
            if (program := served.program()) is None:
                return None
            self._programs[key] = served.symbols, program  # which keeps the id from being reused
        return self._programs[key][1]

    def add(self, step: RegionStep, tensors: Sequence[Any], numbers: Sequence[Any], results: Sequence[Any]) -> None:
        if self.builder is None or (program := self._program(step, tensors, numbers)) is None:
            self.builder = None
            return
        inputs, before = [self.memories[at] for at in step.tensors], len(self.builder.commands)
        outputs = self.builder.add(program, inputs)[: len(step.results)]
        self.memories += outputs
        self.ends.append(len(self.builder.commands))
        if self._is_resumable:
            self.builder.keep(inputs)
        # Later regions were planned for these results, and may count on one of this region's kernels for PDL.
        if not all(map(_lies_as, results, outputs)) or (step.had_kernels and self.ends[-1] == before):
            self.builder = None


def _span(x: Any) -> int:
    return x.nbytes if x.is_contiguous() else addresses.span(x.shape, x.stride(), x.itemsize)[1]


def _lies_as(x: Any, memory: Memory) -> bool:
    assert memory.allocation
    return (x.shape, x.stride()) == memory.allocation[:2] and x.data_ptr() % VECTOR_BYTES == 0


class _Layouts:
    """A test of whether a call's tensors have the layouts of these, and whether the same ones are one object."""

    def __init__(self, args: Sequence[Any], tensors: Sequence[int]) -> None:
        firsts: dict[int, int] = {}
        repeats = {at: firsts[id(args[at])] for at in tensors if firsts.setdefault(id(args[at]), at) != at}
        self._pick = picker(list(firsts.values()))
        self._fit = same_layouts(self._pick(args))
        self._repeats = list(repeats.items())

    def fit(self, args: Sequence[Any]) -> bool:
        if self._repeats and any(args[at] is not args[first] for at, first in self._repeats):
            return False
        return self._fit(*self._pick(args))


class _Recording(NamedTuple):
    numbers: str
    layouts: _Layouts
    table: TensorTable
    memories: Sequence[Memory]
    ends: Sequence[int]
    written: Any  # picks the inputs that it writes, if there are any
    results: Any  # picks them from the slots
    views: Mapping[int, ResultView]  # those that remain to be taken


@dataclass
class _Seen:
    """The calls with one set of sizes and numbers. A recording is None if no table could do that call's work."""

    calls: int = 0
    recordings: list[_Recording | None] = field(default_factory=list)


class RegionSequence:
    """`run` takes a list of `count` inputs, and empties it, so that each is freed at its last use.

    It returns the values at the positions `results`. `views` are keyed by positions among those.
    """

    def __init__(
        self,
        count: int,
        steps: Sequence[RegionStep],
        results: Sequence[int],
        views: Mapping[int, ResultView],
        place: torch.device,
    ) -> None:
        self._steps, self._results, self._views, self._place = steps, results, views, place
        self._tensors = sorted({at for step in steps for at in step.tensors if at < count})
        numbers = sorted({at for step in steps for at in step.numbers})
        self._pick_tensors, self._pick_results = picker(self._tensors), picker(results)
        self._pick_numbers = picker(numbers) if numbers else None
        self._last_steps = {at: n for n, step in enumerate(steps) for at in (*step.tensors, *step.results)}
        self._last_steps |= dict.fromkeys([*results, *numbers], len(steps))
        self._calls = [
            (step.site.call, picker(step.tensors), picker(step.numbers), step.results, self._ending(n))
            for n, step in enumerate(steps)
        ]
        self._is_on_cpu = place.type == "cpu"
        self._known = BoundedCache[Any, _Seen](_MOST_SIZES)
        self._latest: _Recording | None = None
        native.begin()

    def _ending(self, number: int) -> list[int]:
        step = self._steps[number]
        return [at for at in (*step.tensors, *step.results) if self._last_steps[at] == number]

    def run(self, args: list[Any]) -> Sequence[Any]:
        try:
            if region.observers or adapter.needs_python(self._is_on_cpu):
                return self._in_python(args)
            numbers, latest = repr(self._pick_numbers(args)) if self._pick_numbers else "", self._latest
            if latest and latest.numbers == numbers and (results := self._replayed(latest, args)) is not None:
                return results
            return self._look_up(args, numbers, latest)
        finally:
            args.clear()

    def _look_up(self, args: list[Any], numbers: str, tried: _Recording | None) -> Sequence[Any]:
        key = numbers, tuple(map(_shape, self._pick_tensors(args)))
        seen = self._known.store(key, self._known.get(key) or _Seen())
        for recording in tuple(seen.recordings):
            if recording and recording is not tried and (results := self._replayed(recording, args)) is not None:
                self._latest = recording
                return results
        seen.calls += 1
        is_due = seen.calls > (1 if len(self._known) == 1 else _CALLS_BEFORE_RECORDING)
        if not is_due or len(seen.recordings) >= _MOST_RECORDINGS or not (library := native.library()):
            return self._in_python(args)
        self._latest = recording = self._recorded(args, numbers, library)
        seen.recordings.append(recording)
        return _viewed(self._pick_results(args), self._views)

    def _in_python(self, values: list[Any], start: int = 0, recorder: _Recorder | None = None) -> Sequence[Any]:
        """`values` has those before the step `start`, and gets the others."""
        for number, (call, pick_tensors, pick_numbers, positions, ending) in enumerate(self._calls[start:], start):
            tensors, numbers = pick_tensors(values), pick_numbers(values)
            values += call(tensors, numbers)[: len(positions)]
            if recorder:
                recorder.add(self._steps[number], tensors, numbers, values[positions.start :])
            del tensors
            for at in ending:
                values[at] = None
        return _viewed(self._pick_results(values), self._views)

    def _recorded(self, args: list[Any], numbers: str, library: native.Library) -> _Recording | None:
        """Runs the call as `_in_python` does."""
        if not all(adapter.is_plain(x) and torch._C._has_storage(x) for x in self._pick_tensors(args)):
            self._in_python(args)
            return None
        layouts, recorder = _Layouts(args, self._tensors), _Recorder(args, self._tensors, self._is_on_cpu)
        eager_runs = [step.site.region.eager_runs for step in self._steps]
        self._in_python(args, 0, recorder)
        if recorder.builder is None or eager_runs != [step.site.region.eager_runs for step in self._steps]:
            return None
        memories = recorder.memories
        results = [memories[at] for at in self._results]
        kept = [memories[at] for step in self._steps for at in step.numbers]
        written = [at for at in self._tensors if memories[at].is_written]
        launches, views = recorder.builder.finish([*results, *kept]), dict(self._views)
        repeats = collections.Counter(results)
        for at, (_, base, (shape, strides, distance)) in self._views.items():
            memory = results[at]
            is_as_traced = memory.allocation and memory.allocation[:2] == base and repeats[memory] == 1
            if is_as_traced and not distance and launches.allocate_as(memory, shape, strides):
                del views[at]
        table = TensorTable(launches, input_records(recorder.ranges, set(written)), self._place, library)
        pick_written, pick_results = picker(written) if written else None, picker([x.slot for x in results])
        return _Recording(numbers, layouts, table, memories, recorder.ends, pick_written, pick_results, views)

    def _replayed(self, recording: _Recording, args: list[Any]) -> Sequence[Any] | None:
        """None, with nothing run, if the call does not fit."""
        if not recording.layouts.fit(args):
            return None
        if recording.written:
            adapter.increment_versions(recording.written(args))
        outcome = recording.table.run(args)
        if isinstance(outcome, Failure):
            return self._resumed(recording, outcome, args)
        return _viewed(recording.results(args), recording.views) if outcome else None

    def _resumed(self, recording: _Recording, failure: Failure, slots: list[Any]) -> Sequence[Any]:
        """Python runs the region whose check has failed, for eager's error or result, and then the later regions."""
        try:
            recording.table.raise_error(failure)
        except FATAL_ERRORS:
            raise
        except FusewrightError:
            pass
        start = bisect.bisect_right(recording.ends, failure.completed)
        slots[:] = [
            recording.table.tensor(memory, slots) if self._last_steps[at] >= start else None
            for at, memory in enumerate(recording.memories[: self._steps[start].results.start])
        ]
        return self._in_python(slots, start)
