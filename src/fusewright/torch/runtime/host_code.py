"""A graph's host code: its steps as data, which can be saved, and the straight-line Python printed from them."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from fusewright.ir.errors import FusewrightError
from fusewright.plan import Plan
from fusewright.runtime.adapters.torch import StandIn
from fusewright.runtime.executable import Settled
from fusewright.system.frames import with_room_for_calls
from fusewright.torch import custom_ops
from fusewright.torch.locations import LocatedPlan
from fusewright.torch.metadata import device_of, leaves
from fusewright.torch.report import FATAL_ERRORS, Fallback, log, op_name
from fusewright.torch.runtime.region import CallSite, Region, RegionSpec
from fusewright.torch.runtime.region_sequence import RegionSequence, RegionStep, ResultView

#: Runs a compiled graph on a list of its inputs.
Run: TypeAlias = Callable[[list[Any]], Any]
_VARIABLE_NAME = re.compile(r"v\d+")
_reinterpret = torch._C._dynamo.guards._reinterpret_tensor
#: `TORCH_LOGS=output_code` turns this logger on.
_output_code = torch._logging.getArtifactLogger("torch._inductor.codecache", "output_code")


@dataclasses.dataclass(frozen=True)
class Variable:
    """A value in the host code. The inputs have the first numbers."""

    number: int

    def __str__(self) -> str:
        return f"v{self.number:d}"


class CollapsedView(NamedTuple):
    """A chain of views, which is one call that skips the dispatcher if the tensor has this shape and these strides."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    layout: tuple[Any, ...]  # the result's shape and strides, and its distance from the tensor
    calls: Sequence[tuple[Any, Any, Any]]  # each view's op, and its other arguments

    def function(self) -> Callable[[Any], Any]:
        shape, strides, layout = self.shape, self.strides, self.layout
        calls = [(custom_ops.fastest_callable(op), args, kwargs) for op, args, kwargs in self.calls]

        def view(x: Any) -> Any:
            if x.stride() == strides and x.shape == shape:
                return _reinterpret(x, *layout)
            for function, args, kwargs in calls:
                x = function(x, *args, **kwargs)
            return x

        return view


class Call(NamedTuple):
    """A step that PyTorch or Python runs. A `HostCode` among its arguments is the body of a higher-order op."""

    result: Variable
    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    fallback: Fallback | None  # None if it launches nothing
    why_slow: str | None
    is_on_host: bool = False  # Python on numbers and tuples, which may run as soon as it has its arguments


class RegionCall(NamedTuple):
    results: Sequence[Variable]
    spec: RegionSpec
    args: Sequence[Any]
    examples: Sequence[Any]  # the arguments' metadata in the first call
    settled: Settled
    refusal: str | None = None  # why it has no plan


class Watcher(Protocol):
    """Wraps the function of each step that launches anything, as for a profile. The part stands for that step."""

    def call(self, call: Call, part: Fallback, function: Callable[..., Any]) -> Callable[..., Any]: ...

    def region(self, part: Plan, locate: Callable[[Plan], Plan], function: Callable[..., Any]) -> Callable[..., Any]:
        """`locate` gives any plan of the region this step's locations."""


#: The watcher of the host code that is made now.
WATCHER: ContextVar[Watcher | None] = ContextVar("fusewright watcher", default=None)


class _Site(NamedTuple):
    """A region's call in the source, with the text of each argument and result."""

    site: CallSite
    tensors: Sequence[str]
    numbers: Sequence[str]
    results: Sequence[str]
    kernels: Sequence[str]


class _Line(NamedTuple):
    text: str
    comment: str = ""  # what it launches, for the log alone
    view: ResultView | None = None  # if the line only takes this view of a variable


def _log_source(title: str, source: str) -> None:
    (_output_code if _output_code.isEnabledFor(logging.DEBUG) else log).debug("%s:\n%s", title, source)


def _definition(body: Iterable[str]) -> str:
    return "\n    ".join(["def run(args):", *body])


def _first_plan(region: Region, examples: Sequence[Any]) -> Plan:
    args = list(examples)
    for position, (metadata, parameter) in enumerate(zip(examples, region.spec.parameters, strict=True)):
        if parameter.from_host:
            args[position] = 1.0 if metadata.dtype.is_floating_point else 1
        elif parameter.dtype is not None:
            args[position] = StandIn(position, *metadata)
    return region.plan(*args, *region.dummy_args)


class HostCode:
    """Takes steps one at a time, and starts to build each region's kernels. `finish` then defines `run`.

    Constants reach the source through its scope, so that it contains no text of the user's. Locations are not part of
    the steps, since a line may have moved by the time that another process loads them.
    """

    run: Run

    def __init__(self, num_inputs: int) -> None:
        self.num_inputs = num_inputs
        self.steps: list[Call | RegionCall] = []
        self.results: Any = None
        #: The plans and the fallbacks, in running order.
        self.parts: list[Plan | Fallback] = []
        self._regions: dict[int, tuple[RegionSpec, Region]] = {}  # by the spec's identity
        self._plans: dict[tuple[Region, str], Plan] = {}
        self._located: dict[tuple[Any, ...], Plan] = {}
        self._watcher = WATCHER.get()
        self._bodies: list[HostCode] = []
        self._scope: dict[str, Any] = {}
        inputs = ", ".join(str(Variable(at)) for at in range(num_inputs))
        #: Each list holds consecutive regions of one device.
        self._lines: list[_Line | list[_Site]] = [_Line(f"[{inputs}] = args; args.clear()")]
        self._made_by_sites: set[str] = set()  # the variables that the last of those lists defines

    @classmethod
    def of(cls, num_inputs: int, steps: Sequence[Call | RegionCall], results: Any) -> HostCode:
        code = cls(num_inputs)
        for step in steps:
            if isinstance(step, Call):
                code.add(step)
            else:
                code.add_region(step)
        code.finish(results)
        return code

    def regions(self) -> Iterator[Region]:
        """Those that it calls, and those that its bodies do."""
        yield from (region for _, region in self._regions.values())
        for body in self._bodies:
            yield from body.regions()

    def _constant(self, value: Any) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _text(self, value: Any) -> str:
        if isinstance(value, Variable):
            return str(value)
        if isinstance(value, HostCode):
            self._bodies.append(value)
            self.parts += value.parts
            return self._constant(value.run)
        if not leaves(value, (Variable, HostCode, torch.Tensor)) or torch.is_tensor(value):
            return repr(value) if value is None or type(value) in (bool, int) else self._constant(value)
        if isinstance(value, dict):
            return f"{{{', '.join(f'{self._constant(k)}: {self._text(v)}' for k, v in value.items())}}}"
        items = "".join(f"{self._text(item)}, " for item in value)
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"

    def add(self, call: Call, location: str | None = None) -> None:
        self.steps.append(call)
        function, view = call.function, None
        if isinstance(function, CollapsedView):
            view = ResultView(function.function(), (function.shape, function.strides), function.layout)
            function = view.function
        elif custom_ops.runnable(function) is function:
            function = custom_ops.fastest_callable(function)
        if call.fallback:
            self.parts.append(part := call.fallback._with(location=location, _why_slow=call.why_slow))
            if self._watcher:
                function = self._watcher.call(call, part, function)
        args = list(map(self._text, call.args))
        if call.kwargs:
            args.append(f"**{self._text(dict(call.kwargs))}")
        text = f"{call.result} = {self._constant(function)}({', '.join(args)})"
        line = _Line(text, call.fallback.op if call.fallback else "", view)
        is_independent = call.is_on_host and self._made_by_sites.isdisjoint(_VARIABLE_NAME.findall(text))
        if is_independent and isinstance(self._lines[-1], list):
            self._lines.insert(-1, line)
        else:
            self._lines.append(line)

    def _planned(self, region: Region, examples: Sequence[Any]) -> Plan:
        """Plans the region for the first call, and starts to build its kernels in the background."""
        key = region, repr(examples)
        if key not in self._plans:
            plan, device = _first_plan(region, examples), device_of(region.spec.device)
            if plan not in self._plans.values():
                for kernel in plan.kernels:
                    _log_source(f"kernel {kernel.name}", kernel.source)
                if device.gpu is not None or device.backend.has_compiler():
                    plan._begin(device)
            self._plans[key] = plan
        return self._plans[key]

    def _locate(self, spec: RegionSpec, locations: tuple[str | None, ...], plan: Plan) -> Plan:
        """Layers that come from the same lines get the same object."""
        if not any(locations):
            return plan
        if (key := (plan, locations)) not in self._located:
            names = [step.name for step in spec.steps]
            self._located[key] = LocatedPlan(plan, names + ["copy"] * (len(locations) - len(names)), locations)
        return self._located[key]

    def add_region(self, call: RegionCall, locations: Sequence[str | None] = ()) -> Plan | None:
        """Returns the first call's plan, or None if PyTorch runs the ops. `locations` are of its steps, then writes."""
        if id(call.spec) not in self._regions:
            self._regions[id(call.spec)] = call.spec, Region.of(call.spec)
        _, region = self._regions[id(call.spec)]
        plan, refusal = None, call.refusal
        try:
            plan = None if refusal else self._planned(region, call.examples)
        except FATAL_ERRORS:
            raise
        except FusewrightError as error:
            refusal = f"planning failed: {error}"
        self.steps.append(call._replace(spec=region.spec, refusal=refusal))
        site = None
        if refusal:
            for step, location in itertools.zip_longest(region.spec.steps, locations):
                if step and step.op:
                    self.parts.append(Fallback(op_name(step.target), refusal)._with(location=location))
            function = region.eager_call_site()
        else:
            assert plan is not None
            locate = functools.partial(self._locate, region.spec, tuple(locations))
            site = CallSite(region, call.settled)
            part, function = locate(plan), site.call
            if self._watcher:
                part = copy.copy(part)
                function = self._watcher.region(part, locate, function)
            self.parts.append(part)
        parameters = region.spec.parameters
        args = [self._text(x) + (".item()" if p.from_host else "") for x, p in zip(call.args, parameters, strict=True)]
        count = sum(bool(p.dtype) and not p.from_host for p in parameters)
        results, kernels = list(map(str, call.results)), [kernel.name for kernel in plan.kernels] if plan else []
        # A number from a tensor on the CPU, such as a learning rate, tends to change, and no table would be used twice.
        if site and not self._watcher and not any(p.from_host for p in parameters):
            self._add_site(_Site(site, args[:count], args[count:], results, kernels))
        else:
            tensors, numbers = ("".join(f"{arg}, " for arg in part) for part in (args[:count], args[count:]))
            text = f"[{', '.join(results)}] = {self._constant(function)}(({tensors}), ({numbers}))[:{len(results)}]"
            self._lines.append(_Line(text, ", ".join(kernels)))
        return plan

    def _add_site(self, site: _Site) -> None:
        last = self._lines[-1]
        if isinstance(last, list) and last[0].site.region.spec.device == site.site.region.spec.device:
            last.append(site)
        else:
            self._lines.append([site])
            self._made_by_sites.clear()
        self._made_by_sites.update(site.results)

    def _take_views(self, returned: str) -> dict[str, tuple[str, ResultView]]:
        """Removes the line of each view that is the only use of a sequence's result. Returns them by those results."""
        uses, made = collections.Counter(_VARIABLE_NAME.findall(returned)), set[str]()
        for item in self._lines:
            if isinstance(item, list):
                own = {name for site in item for name in site.results}
                uses.update(name for site in item for name in site.tensors if name not in own)
                made |= own
            else:
                uses.update(_VARIABLE_NAME.findall(item.text))
        views, kept = {}, list[_Line | list[_Site]]()
        for item in self._lines:
            if isinstance(item, _Line) and item.view:
                result, *bases = _VARIABLE_NAME.findall(item.text)
                if bases and bases[0] in made and uses[bases[0]] == 1:
                    views[bases[0]] = result, item.view
                    continue
            kept.append(item)
        self._lines = kept
        return views

    def _sequence(
        self, sites: Sequence[_Site], needed_later: Collection[str], views: Mapping[str, tuple[str, ResultView]]
    ) -> list[_Line]:
        """The lines that hand the regions' inputs over to a `RegionSequence`, and call it."""
        made = [name for site in sites for name in site.results]
        used = dict.fromkeys(text for site in sites for text in (*site.tensors, *site.numbers))
        inputs = list(itertools.filterfalse(set(made).__contains__, used))
        positions = {text: at for at, text in enumerate((*inputs, *made))}
        steps, start = [], len(inputs)
        for site in sites:
            tensors, numbers = ([positions[text] for text in part] for part in (site.tensors, site.numbers))
            own = range(start, start + len(site.results))
            steps.append(RegionStep(site.site, tensors, numbers, own, bool(site.kernels)))
            start = own.stop
        results = [name for name in made if name in needed_later or name in views]
        own_views = {at: views[name][1] for at, name in enumerate(results) if name in views}
        device = sites[0].site.region.spec.device
        sequence = RegionSequence(len(inputs), steps, [positions[name] for name in results], own_views, device)
        kernels = ", ".join(name for site in sites for name in site.kernels)
        names = ", ".join(views[name][0] if name in views else name for name in results)
        call = f"[{names}] = {self._constant(sequence.run)}(args)"
        return [_Line(f"args = [{', '.join(inputs)}]"), _Line(call, kernels)]

    def finish(self, results: Any) -> None:
        """Compiles the lines as a function, which deletes each value after its last use."""
        self.results = results
        body = [_Line(f"return {self._text(results)}")]
        needed_later, views = set(_VARIABLE_NAME.findall(body[0].text)), self._take_views(body[0].text)
        for item in reversed(self._lines):
            lines = self._sequence(item, needed_later, views) if isinstance(item, list) else [item]
            for text, comment, _ in reversed(lines):
                dead = [name for name in dict.fromkeys(_VARIABLE_NAME.findall(text)) if name not in needed_later]
                needed_later.update(dead)
                body.append(_Line(f"{text}; del {', '.join(dead)}" if dead else text, comment))
        body.reverse()
        _log_source("host code", _definition(f"{text}  # {comment}" if comment else text for text, comment, _ in body))
        exec(compile(_definition(line.text for line in body), "<fusewright graph>", "exec"), self._scope)
        self.run = with_room_for_calls(self._scope["run"], len(body))
