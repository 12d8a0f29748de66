"""`fw.Schedule` and `fw.Stage`: the scheduling primitives as users call them, and what a schedule compiles to."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusewright import schedule as core
from fusewright.api.declared import Declared
from fusewright.api.function import Standalone
from fusewright.api.fusion import Fusion
from fusewright.api.specializations import Settings
from fusewright.api.tracing import Scan, ScannedCall, Traced, layouts_of
from fusewright.backends.interface import GPU_BACKENDS, HARDWARE_BACKENDS
from fusewright.explain import units
from fusewright.fusion.by_hand import Scheduler, verify_by_hand, whole
from fusewright.ir.choices import Choices
from fusewright.ir.errors import ArgumentError, ScheduleError
from fusewright.ir.graph import Graph
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Elementwise, Node, Reduce, Reshape
from fusewright.ir.target import CPU
from fusewright.ops.array import Array
from fusewright.passes.rewriting import Context, resolve_extents
from fusewright.passes.scans import write_out_short_scans
from fusewright.plan import Kernel, build_plan
from fusewright.runtime.adapters import adapter_for
from fusewright.runtime.adapters.emulated import Emulated
from fusewright.runtime.executable import Signature
from fusewright.runtime.memory import EMULATOR, Device, find_device
from fusewright.schedule import text


class Storage(NamedTuple):
    """`memory` is "registers", "shared", "cluster" or "global". `elements` is None if a call decides it."""

    memory: str
    elements: int | None


def _int(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ScheduleError(f"{what} must be an int, got {value!r}.")
    return operator.index(value)


def _as_scheduled(graph: Graph, guards: Guards) -> Graph:
    """The graph with its short scans written out, as each plan has them."""
    return write_out_short_scans(graph, Context(guards.fork(), CPU, Choices()))


def _loops(values: Any) -> list[int]:
    return [_int(value, "a loop") for value in (values if isinstance(values, Iterable) else [values])]


@dataclass(frozen=True)
class Stage:
    """One tensor's loop nest. Loops are named by position, and a negative one counts from the innermost.

    Each primitive returns a stage, so that calls chain. One that is refused changes nothing.
    """

    _schedule: Schedule
    name: str

    def __repr__(self) -> str:
        loops = ", ".join(map(str, self._core.nest.loops))
        return f"Stage({self.name!r}: {loops})"

    @property
    def _core(self) -> core.Stage:
        return self._schedule._draft.find(self.name)

    def _step(self, primitive: str, *args: Any, **options: Any) -> Stage:
        return self._schedule._apply(core.PrimitiveCall(self.name, primitive, args, options))

    @property
    def extents(self) -> tuple[int | None, ...]:
        """Each loop's length: under `fw.jit`, in the call that is being planned; else None if a call decides it."""
        shown = (self._schedule._draft.guards.shown(loop.extent) for loop in self._core.nest.loops)
        return tuple(extent if isinstance(extent, int) else None for extent in shown)

    @property
    def storage(self) -> Storage | None:
        """Where the results are kept, as `print(schedule)` shows it; None if they are computed where used."""
        schedule, kernels = self._schedule._verified()
        for stage, (memory, size) in (item for kernel in kernels for item in kernel.memories.items()):
            if stage.name == self.name:
                count = schedule.guards.shown(size)
                return Storage(memory, count if isinstance(count, int) else None)
        return None

    def split(self, loop: int, factor: int, *, inner: bool = True) -> Stage:
        """Split a loop in two. The inner has `factor` steps, or with inner=False the outer. It need not divide."""
        options = {} if inner else {"inner": False}
        return self._step("split", _int(loop, "a loop"), _int(factor, "a factor"), **options)

    def align(self, loop: int, factor: int) -> Stage:
        """Start a loop early in each row, so that its steps fall on multiples of `factor` in a row-major array."""
        return self._step("align", _int(loop, "a loop"), _int(factor, "a factor"))

    def merge(self, loop: int) -> Stage:
        """Merge a loop and the next inner one into a single loop."""
        return self._step("merge", _int(loop, "a loop"))

    def reorder(self, order: Sequence[int]) -> Stage:
        """Make these the innermost loops, in this order; the others keep theirs."""
        if isinstance(order, Mapping | set):
            raise ScheduleError(f"reorder takes a list of loops in their new order, got {order!r}.")
        return self._step("reorder", _loops(order))

    def bound(self, loop: int, extent: int) -> Stage:
        """Give a loop a static length that it never exceeds. A call in which it would is refused."""
        return self._step("bound", _int(loop, "a loop"), _int(extent, "a bound"))

    def parallelize(self, loop: int, binding: str) -> Stage:
        """Bind a loop to block.x, .y or .z, cluster, thread.x, .y or .z, unroll, vector or serial."""
        return self._step("parallelize", _int(loop, "a loop"), binding)

    def rfactor(self, loops: Sequence[int]) -> Stage:
        """Move these reduction loops to a new stage, which is returned; this one finishes its results."""
        return self._step("rfactor", _loops(loops))

    def cache(self, memory: str | None = None) -> Stage:
        """Compute the value once, and keep it in "registers" or "shared" memory; by default the nearest that serves.

        On an output, this returns a new stage, from which the output is then stored.
        """
        return self._step("cache", *([] if memory is None else [memory]))

    def compute_at(self, consumer: Stage | Array | str, loop: int) -> Stage:
        """Take a consumer's loops, and run inside this one of them. The stages between the two come along."""
        return self._step("compute_at", self._schedule[consumer].name, _int(loop, "a loop"))

    def compute_with(self, other: Stage | Array | str, loop: int) -> Stage:
        """Run in another stage's loops, up to this one, just before it. Those loops must be alike in both."""
        return self._step("compute_with", self._schedule[other].name, _int(loop, "a loop"))

    def propagate(self, to: Iterable[Stage | Array | str] | None = None) -> Stage:
        """Copy the loops and their bindings to these stages, by default to all, along the axes in common."""
        if to is None:
            return self._step("propagate")
        stages = [to] if isinstance(to, Stage | Array | str) else to
        return self._step("propagate", [self._schedule[stage].name for stage in stages])


class Compiled(Standalone):
    """Call it with an array for each input. The schedule is applied again for each new layout of them."""

    def __init__(self, fusion: Declared, scheduler: Scheduler, device: Device) -> None:
        super().__init__("compiled schedule", Settings(by_hand=scheduler))
        self.__name__ = self.__qualname__ = "fusion"
        self._fusion, self._device = fusion, device
        self._first = build_plan(fusion.graph, fusion.guards.fork(), device.target, Signature(), by_hand=scheduler)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The latest plan's kernels. Before any call, they are for contiguous arrays of a placeholder size."""
        return (self._specializations[-1].plan if self._specializations else self._first).kernels

    def __repr__(self) -> str:
        return f"Compiled for {self._device}: {units.counted(len(self.kernels), 'kernel')}"

    def _scan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scan:
        if kwargs or not all(map(adapter_for, args)):
            kinds = ", ".join(type(value).__name__ for value in (*args, *kwargs.values()))
            raise ArgumentError(f"a compiled schedule takes an array for each input, by position, but got ({kinds}).")
        if self._device == EMULATOR:
            args = tuple(array if isinstance(array, Emulated) else Emulated(array) for array in args)
        return super()._scan(args, kwargs)

    def _trace(self, scanned: ScannedCall, aliases: Mapping[int, int]) -> Traced:
        layouts = layouts_of(scanned.tensor_views)
        for position, layout in enumerate(layouts):
            if layout.device != self._device:
                raise ArgumentError(
                    f"input {position} is on {layout.device}, but the schedule was compiled for {self._device}. "
                    "Move the array, or compile for its device."
                )
        return self._fusion.traced(layouts, (), aliases)


class Schedule:
    """A loop nest for each of a fusion's reductions and outputs, and for any other tensor that a step names.

    `schedule[tensor]` is a tensor's stage. Print a schedule to see its nests, and each tensor's memory.
    """

    def __init__(self, fusion: Fusion) -> None:
        if not isinstance(fusion, Fusion):
            raise ArgumentError(
                f"fw.Schedule needs a fw.Fusion, got {type(fusion).__name__}. For a function, use fw.jit(schedule=...)."
            )
        declared = fusion._declared()
        if not declared.graph.results:
            raise ScheduleError("the fusion has no outputs, so there is nothing to schedule. Call fusion.output first.")
        self._fusion: tuple[Fusion, Declared] | None = fusion, declared
        self._draft = core.Schedule(
            whole(_as_scheduled(declared.graph, declared.guards), declared.guards)[1], declared.guards.fork()
        )

    @classmethod
    def _of_function(cls, draft: core.Schedule) -> Schedule:
        schedule = cls.__new__(cls)
        schedule._fusion, schedule._draft = None, draft
        return schedule

    def __deepcopy__(self, _: object = None) -> Schedule:
        """A copy takes steps of its own."""
        twin = Schedule._of_function(core.Schedule(self._draft.fusion, self._draft.guards.fork(), self._draft.steps))
        twin._fusion = self._fusion
        return twin

    __copy__, __iter__ = __deepcopy__, None

    def _apply(self, step: core.PrimitiveCall) -> Stage:
        try:
            return Stage(self, self._draft.apply(step).name)
        except ScheduleError:
            self._draft.restart(list(self._draft.steps))
            raise

    def __getitem__(self, tensor: Stage | Array | str) -> Stage:
        """By tensor or by name. The result of a reduction op, such as `fw.mean`, stands for its reduction."""
        if isinstance(tensor, str):
            return Stage(self, self._draft.find(tensor).name)
        if isinstance(tensor, Stage) and tensor._schedule is self:
            return tensor
        if not isinstance(tensor, Array) or self._fusion is None or tensor._trace is not self._fusion[0]._trace:
            raise ScheduleError(
                f"this {type(tensor).__name__} is not of this schedule's fusion. Use one of its tensors, or a name."
            )
        fusion, (graph, guards, *_) = self._fusion
        graph = _as_scheduled(graph, guards)
        (node,) = _as_scheduled(resolve_extents(Graph((), (fusion._node(tensor),)), guards), guards).outputs
        if reduction := self._reduction_in(node):
            return Stage(self, reduction.name)
        places = {f"out{i}": x for i, x in enumerate(graph.outputs)} | {f"in{i}": x for i, x in graph.writes.items()}
        for stored, stage in self._draft.stores.items():
            if places.get(self._draft.fusion.writes[stored].name) is node:
                return Stage(self, stage.name)
        if node not in self._draft.fusion.names:
            raise ScheduleError(f"no output of the fusion needs {tensor!r}. Add outputs before making the schedule.")
        return Stage(self, self._draft.value(node).name)

    def _reduction_in(self, node: Node) -> core.Stage | None:
        """The reduction that an op only scaled, rounded or reshaped to make this node."""
        labels, label = self._draft.fusion.labels, self._draft.fusion.labels.get(node)
        while isinstance(node, Elementwise | Reshape) and labels.get(node) == label:
            node = node.args[0]
        return self._draft.kept.get(node) if isinstance(node, Reduce) and labels.get(node) == label else None

    def _stages(self, nodes: Iterable[Node]) -> tuple[Stage, ...]:
        return tuple(Stage(self, self._draft.value(node).name) for node in nodes)

    @property
    def inputs(self) -> tuple[Stage, ...]:
        """The arrays that are read, in the order of the arguments."""
        fusion = self._draft.fusion
        order = {node: (len(name), name) for node, name in fusion.names.items() if node in fusion.reads}
        return self._stages(sorted(order, key=order.__getitem__))

    @property
    def reductions(self) -> tuple[Stage, ...]:
        """In the order in which they run."""
        return self._stages(node for node, stage in self._draft.kept.items() if stage.role == "reduce")

    @property
    def outputs(self) -> tuple[Stage, ...]:
        """The stores: of the new arrays in order, then of the inputs that are overwritten."""
        names = (stage.name for stage in self._draft.stores.values())
        return tuple(Stage(self, name) for name in sorted(names, key=lambda name: (name[:3] != "out", len(name), name)))

    def _verified(self) -> tuple[core.Schedule, Sequence[core.Verified]]:
        """The schedule verified for the emulator's GPU if it fits that, and otherwise for the CPU."""
        draft = copy.copy(self)._draft
        try:
            return verify_by_hand(draft, EMULATOR.target)
        except ScheduleError:
            if draft.uses_threads:
                raise
            return verify_by_hand(draft, CPU)

    def __repr__(self) -> str:
        try:
            return text.nests(*self._verified())
        except ScheduleError as refusal:
            return f"{text.nests(self._draft, ())}\nnot ready to compile: {refusal}"

    def _scheduler(self) -> Scheduler:
        """The steps so far. Later ones do not change it."""
        return functools.partial(core.Schedule.restart, steps=tuple(self._draft.steps))

    def compile(self, device: str | None = None) -> Compiled:
        """Verify the schedule for "cpu", "emulator", or a GPU as PyTorch names it; by default a GPU, if any."""
        if self._fusion is None:
            raise ScheduleError("fw.jit compiles the schedule that it hands out. Only take steps on it.")
        if device is not None and device != "emulator" and not str(device).startswith(HARDWARE_BACKENDS):
            gpus = ", ".join(f"'{kind}', '{kind}:N'" for kind in GPU_BACKENDS)
            raise ArgumentError(f"unknown device {device!r}; use 'cpu', {gpus} or 'emulator'.")
        place = EMULATOR if device == "emulator" else find_device(None if device is None else str(device))
        return Compiled(self._fusion[1], self._scheduler(), place)


#: What `fw.jit` takes: a function of a schedule, or a schedule of a like fusion; or such for some kernels, by number.
ByHand = Callable[[Schedule], object] | Schedule | Mapping[int, Callable[[Schedule], object] | Schedule]


def _take_steps(schedule: Callable[[Schedule], object], draft: core.Schedule) -> None:
    schedule(Schedule._of_function(draft))


def schedulers(schedule: ByHand) -> Scheduler | dict[int, Scheduler]:
    def one(given: Any) -> Scheduler:
        if isinstance(given, Schedule):
            return given._scheduler()
        if not callable(given):
            raise ArgumentError(
                f"schedule= takes a function of a fw.Schedule, or a dict of them, but got a {type(given).__name__}."
            )
        return functools.partial(_take_steps, given)

    if isinstance(schedule, Mapping):
        return {_int(number, "a kernel's number"): one(given) for number, given in schedule.items()}
    return one(schedule)
