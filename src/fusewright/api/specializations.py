"""A specialization is one trace of a function with its plan; a binding is a specialization fixed to exact layouts."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fusewright.api import trees
from fusewright.api.saving import Form, Origin
from fusewright.api.tracing import (
    Leaf,
    ScannedCall,
    Traced,
    borrowed,
    call_symbols,
    layout_symbols,
    layouts_of,
    outlines_of,
    pointers_of,
)
from fusewright.ir.choices import Choices
from fusewright.ir.errors import ArgumentError
from fusewright.plan import Plan, build_plan
from fusewright.plan.cache import PlanCache, graph_key, plan_versions, remembered
from fusewright.runtime.adapters import TensorView
from fusewright.runtime.adapters.numpy import NUMPY, require_copies_apart
from fusewright.runtime.executable import Run
from fusewright.runtime.memory import HOST, Device, Layout
from fusewright.runtime.overlap import Overlaps
from fusewright.system import progress

if TYPE_CHECKING:
    from fusewright.fusion.by_hand import Scheduler

#: What a warm call returns when its binding turns out not to fit.
MISS = object()
CHANGED_MEANWHILE = "what the function reads from outside changed while it was being called. Call it again."
#: Traces a call. Its argument maps each input that is an alias of an earlier input to that input's position.
Tracer = Callable[[Mapping[int, int]], Traced]


class Settings(NamedTuple):
    """A function's options. With a name, its plans are kept in the disk cache."""

    tune: bool = False
    batch_invariant: bool = False
    name: str | None = None  # it must identify everything that the function does
    by_hand: Scheduler | Mapping[int, Scheduler] | None = None
    backward: Callable[..., Any] | None = None


def _written(traced: Traced, aliases: Mapping[int, int]) -> set[int]:
    """The written inputs. Aliases count even if they made a write a no-op, as in a[...] = b: the plan needs them."""
    return {*traced.graph.writes, *aliases, *aliases.values()}


def _overlaps(traced: Traced, layouts: Sequence[Layout], aliases: Mapping[int, int]) -> Overlaps:
    names = [f"array {position} ({layout.dtype}{list(layout.shape)})" for position, layout in enumerate(layouts)]
    return Overlaps(layouts, _written(traced, aliases), names)


def _device(tensor_views: Sequence[TensorView]) -> Device:
    places = dict.fromkeys(layout.device for layout in layouts_of(tensor_views))
    if len(places) > 1:
        names = " and ".join(map(str, places))
        raise ArgumentError(f"arrays are on {names}; all must be on one device. Move them first.")
    device = next(iter(places), HOST)
    kinds = dict.fromkeys(key[0].name for key, *_ in tensor_views if key[0].has_stream)
    if device.gpu and len(kinds) > 1:
        raise ArgumentError(f"{' and '.join(kinds)} arrays have streams of their own. Pass one kind, through DLPack.")
    return device


class Specialization:
    def __init__(
        self,
        trace: Tracer,
        form: Form,
        scanned: ScannedCall,
        settings: Settings,
        plan_cache: PlanCache | None,
        earlier: Sequence[Specialization],
        loosens: bool,
    ) -> None:
        """Sizes that differ from those of the nearest `earlier` specialization are expected to go on changing.

        With `loosens`, the plan then serves a wide range of them.
        """
        self.call, self.structure, self.aliases = form.call, scanned.structure, dict[int, int]()
        self.flat: Any = None  # its `Flat`, once a gradient has needed that
        while True:  # which arrays are written is known only after tracing, and decides which aliases matter
            self.traced = trace(self.aliases)
            self.aliases = dict(self.traced.aliases)
            arrays = self.traced.reads.check(form.call.statics)
            if arrays is None:
                raise ArgumentError(CHANGED_MEANWHILE)
            every = [*scanned.tensor_views, *borrowed(arrays)]
            layouts = layouts_of(every)
            found = _overlaps(self.traced, layouts, self.aliases).aliases(pointers_of(every))
            if found.keys() <= self.aliases.keys():
                break
            self.aliases |= found
        given = len(scanned.tensor_views)
        self.outside = outlines_of(every[given:])
        # Of the arrays from outside, only those in use count. Results are of the first array's kind.
        relevant = [
            position for position in range(len(every)) if position < given or position in self.traced.graph.used
        ]
        self.device, self.model = _device([every[position] for position in relevant]), min(relevant, default=None)
        self.adapter = NUMPY if self.model is None else every[self.model][0][0]
        self._negated = [position for position, layout in enumerate(layouts) if layout.negated]
        self._settings, self._choices = settings, Choices(settings.batch_invariant)
        self._sizes = {name: x for name, x in self.traced.guards.hints.items() if type(x) is int and name[0] in "nsv"}
        changes = (other._changes(self._sizes) for other in reversed(earlier))
        self._varying: dict[str, int] = min(changes, key=len, default={})
        self.traced.guards.changed = set(self._varying)
        if self._varying and loosens:
            self.traced.guards.loosen(self._varying)
        row_major, self.plans = self.adapter.row_major_only, plan_versions()
        if plan_cache is not None:
            graph = graph_key(self.traced.graph, self.traced.guards, self.traced.signature)
            self.plans = plan_cache.of((self.structure, graph, self.device, row_major))
        symbols = call_symbols(self.traced.signature, layouts, [*scanned.numbers, *self.traced.lifted])
        self.plan = self.traced.plan or self.plans.find(symbols) or self._plan(self._choices)
        self.plan._binaries = self.traced.binaries
        self.awaits_tuning = settings.tune and not self.plan._is_tuned
        is_unusual = bool(self.aliases or self._negated)
        origin = Origin(form, self.traced, self.outside, row_major, settings.by_hand, self._choices, is_unusual)
        self._origin = None if self.traced.retraced else origin  # which would keep that one call's arrays alive
        self.adopt_plan()

    def adopt_plan(self) -> Plan:
        """Specializations with equal graphs share a plan. This makes the plan print and save as this one's."""
        self.plan._origin, self.plan._retraced = self._origin, self.traced.retraced
        return self.plans.add(self.plan)

    @functools.cached_property
    def symbol_names(self) -> list[str]:
        """The symbols that a call gives: each array's lengths and then its strides, and last the numbers."""
        arrays = (layout_symbols(at, x.shape, x.strides) for at, x in enumerate(self.traced.graph.inputs))
        return [*(name for symbols in arrays for name in symbols), *self.traced.signature.numbers]

    def _changes(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """The sizes that vary between this specialization and those, each with a common factor of its values."""
        changed = (name for name, x in sizes.items() if name in self._varying or self._sizes.get(name, x) != x)
        return {name: math.gcd(sizes[name], self._varying.get(name, self._sizes[name])) for name in changed}

    def _plan(self, choices: Choices) -> Plan:
        graph, signature, row_major = self.traced.graph, self.traced.signature, self.adapter.row_major_only
        target, guards, name = self.device.target, self.traced.guards.fork(), self._settings.name
        build = functools.partial(
            build_plan, graph, guards, target, signature, row_major, self._settings.by_hand, choices
        )
        with progress.working():
            if name is None:
                return build()
            key = name, self.aliases, self._negated, row_major, choices
            return remembered(repr(key), graph, guards, target, build)

    def replanned(self, factors: Mapping[str, Any]) -> Specialization:
        """A copy whose automatic schedules are scaled by these factors."""
        other = copy.copy(self)
        other.plan = self._plan(self._choices._replace(**factors))
        return other

    def bind(self, scanned: ScannedCall) -> Bound | None:
        """Binds a call's arguments, or returns None if this specialization does not serve the call."""
        if (arrays := self.traced.reads.check(scanned.call.statics)) is None:
            return None
        outside = borrowed(arrays)
        if outlines_of(outside) != self.outside:
            return None
        return self.fit([*scanned.tensor_views, *outside], [*scanned.numbers, *self.traced.lifted])

    def fit(self, every: list[TensorView], numbers: list[Any]) -> Bound | None:
        """As `bind`, for all of a call's arrays and numbers, including those from outside."""
        symbols = self.plan._executable.match(call_symbols(self.traced.signature, layouts_of(every), numbers))
        if symbols is None or self.traced.finds_attribute(every):
            return None
        binding = Binding(self, symbols, every)
        return Bound(binding, every, numbers) if binding.overlap_fits(pointers_of(every)) else None


class Bound(NamedTuple):
    """A call that is ready to run, with the arrays and numbers from outside after the arguments'."""

    binding: Binding
    tensor_views: list[TensorView]
    numbers: list[Any]

    @property
    def specialization(self) -> Specialization:
        return self.binding.specialization

    @property
    def arrays(self) -> list[Any]:
        return [tensor_view[2] for tensor_view in self.tensor_views]

    def run(self) -> Any:
        return self.binding.launch(self.tensor_views, self.numbers)


class Binding:
    """A specialization for the calls whose arrays have exactly these layouts."""

    def __init__(self, specialization: Specialization, symbols: dict[str, Any], every: Sequence[TensorView]) -> None:
        self.specialization, self.symbols = specialization, symbols
        traced, aliases, model = specialization.traced, specialization.aliases, specialization.model
        self.written = _written(traced, aliases)
        self.overlaps = _overlaps(traced, layouts_of(every), aliases) if self.written else None
        self.caller = specialization.adapter.caller(specialization.device, None if model is None else every[model][2])
        self._outside = [tensor_view[0] for tensor_view in every[len(every) - len(specialization.outside) :]]
        self._check = None if traced.reads.is_empty and not traced.lifted and not traced.absent else traced.reads.check
        self._finds_attribute = traced.finds_attribute if traced.absent else None
        self._lifted = traced.lifted
        self._run: Run | None = None
        self._is_in_host_memory = specialization.device.gpu is None
        self._is_single = traced.result == Leaf("output", 0)
        outputs = tuple(Leaf("output", position) for position in range(len(traced.graph.outputs)))
        self._is_flat = type(traced.result) is tuple and traced.result == outputs

    @property
    def is_flat(self) -> bool:
        """Whether a call reads nothing from outside, and returns the plan's outputs as a plain tuple."""
        return self._is_flat and self._check is None

    @property
    def run(self) -> Run:
        """This is not a cached property, whose lock in Python 3.11 would make all threads wait while one compiles."""
        self._run = self._run or self.specialization.plan._bind(self.symbols, self.specialization.device)
        return self._run

    def overlap_fits(self, pointers: Sequence[int]) -> bool:
        """Whether the arrays at these addresses have the aliases that were traced. Other overlaps raise."""
        return not self.overlaps or self.overlaps.aliases(pointers) == self.specialization.aliases

    def add_outside(self, tensor_views: list[TensorView], numbers: list[Any], statics: Sequence[Any]) -> bool:
        """Appends the arrays and numbers that the function reads from outside. Returns False if a guard fails."""
        if self._check is None:
            return True
        arrays = self._check(statics)
        if arrays is None:
            return False
        if arrays:
            outside = borrowed(arrays)
            if [tensor_view[0] for tensor_view in outside] != self._outside:
                return False
            tensor_views += outside
        if self._lifted:
            numbers += self._lifted
        return not (self._finds_attribute and self._finds_attribute(tensor_views))

    def launch(self, tensor_views: list[TensorView], numbers: Sequence[Any]) -> Any:
        """Checks the aliases and the numbers, then runs. If they do not fit, it returns MISS with nothing written."""
        pointers = [tensor_view[1] for tensor_view in tensor_views]
        if self.overlaps:
            if self.overlaps.aliases(pointers) != self.specialization.aliases:
                return MISS
            if self._is_in_host_memory:
                require_copies_apart(tensor_views, self.written)
        results = self.caller(self._run or self.run, pointers, numbers, tensor_views)
        if results is None:
            return MISS
        for position in self.written:
            tensor_views[position][0][0].written(tensor_views[position])
        return results[0] if self._is_single else results if self._is_flat else self._assemble(results, tensor_views)

    def _assemble(self, results: Sequence[Any], tensor_views: Sequence[TensorView]) -> Any:
        traced = self.specialization.traced

        def value(leaf: Leaf) -> Any:
            if leaf.source == "output":
                return results[leaf.which]
            if leaf.source == "number":
                number = results[len(traced.graph.outputs) + leaf.which]
                return leaf.scalar_type(number) if leaf.scalar_type else number
            return tensor_views[leaf.which][2] if leaf.source == "input" else leaf.which

        return trees.map_leaves(value, traced.result)
