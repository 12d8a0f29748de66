"""One of AOTAutograd's graphs as a function, which AOTAutograd's cache can hold.

The entry there has the ATen graph and a short `Description`. The programs that are built from the graph go to our own
cache, since a graph has one for each first call's sizes, TF32 setting and set of absent tangents, and some are built
long after the entry is written. So a process that finds its programs never decodes the graph.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx
from torch._C import _len_torch_dispatch_stack
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._inductor.output_code import OutputCode

from fusewright.plan.cache import source_digest
from fusewright.plan.saved.cached import Unreadable, Unstorable
from fusewright.system import cache
from fusewright.torch import contexts
from fusewright.torch.eager_validation import real_execution
from fusewright.torch.fx_utils import copied
from fusewright.torch.options import Options
from fusewright.torch.report import Parts, log
from fusewright.torch.runtime import tangents, wrappers
from fusewright.torch.runtime.early_launch import EarlyLaunch
from fusewright.torch.runtime.graph_cache import Capture, GraphCache, why_not_capturable
from fusewright.torch.runtime.host_code import HostCode, Run
from fusewright.torch.runtime.interface import Interface
from fusewright.torch.runtime.offsets import Offsets, lift_offsets
from fusewright.torch.saved import symbols, values


class Description(NamedTuple):
    """All that a graph needs beside its programs."""

    kind: str  # "forward", "backward" or "inference"
    name: str  # random, since two processes may divide one joint graph differently
    hints: Mapping[str, int]  # the symbols' values in the first call
    interface: Interface
    input_names: Sequence[str]
    dtypes: Mapping[str, Any]  # the real ones of a backward graph's saved inputs, by name
    num_outputs: int | None  # of a forward graph; its other outputs are saved for the backward pass
    tf32: Sequence[str]  # as `wrappers.unguarded_tf32` gives them


class _Built(NamedTuple):
    """One program of a graph, with what goes around it."""

    code: HostCode
    offsets: Offsets | None
    capture: Capture | None
    why_not_replayed: str | None


class Owner(Protocol):
    """What the graphs that come from one of Dynamo's have in common."""

    options: Options
    is_cached: bool
    why_not_stored: str | None
    builds_backward_early: bool
    absent: tangents.AbsentTangents | None

    def adopt(self, graph: CompiledGraph, inputs: Sequence[Any]) -> None:
        """Is told of a graph from the cache, with the fake inputs of Dynamo's graph."""

    def host_code(self, description: Description, module: fx.GraphModule, graph: fx.Graph) -> HostCode: ...

    def report(self, kind: str, parts: Parts) -> None: ...


_LOADING: ContextVar[Owner] = ContextVar("fusewright loading")


@contextlib.contextmanager
def loading_for(owner: Owner) -> Iterator[None]:
    """A context in which the graphs that AOTAutograd loads belong to this owner."""
    token = _LOADING.set(owner)
    try:
        yield
    finally:
        _LOADING.reset(token)


def _digest(encoded: bytes) -> tuple[str, str]:
    return source_digest(), hashlib.sha256(encoded).hexdigest()


def _loaded(head: bytes, encoded: bytes) -> CompiledGraph:
    """AOTAutograd takes an error here for a miss."""
    digest, description = values.loads(head)
    if digest != _digest(encoded):
        raise Unreadable("a compiled graph is damaged, or was saved by another version of fusewright.")
    loaded = CompiledGraph(description, None)
    loaded._saved = head, encoded
    return loaded


class CompiledGraph(OutputCode):  # type: ignore[misc]
    """It can be called once it has been started. `source` is the graph with its module, unless it was loaded."""

    run: Run
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, description: Description, source: tuple[fx.GraphModule, fx.Graph] | None) -> None:
        super().__init__()
        self.description, self._source = description, source
        self._boxed_call = True  # AOTAutograd's name for taking a list
        self._saved: tuple[bytes, bytes] | None = None
        #: The key in our cache of each program so far, and the host code of those that have any.
        self.recipes: list[str] = []
        self.codes: list[HostCode] = []

    def __call__(self, args: list[Any]) -> Any:
        return wrappers.outside_analysis_mode(self.run, args) if _len_torch_dispatch_stack() else self.run(args)

    def start(self, owner: Owner) -> None:
        """Builds or loads the first program. A backward graph may leave that to its first call."""
        self._owner = owner
        if self.description.kind == "inference":
            self.run = self._variant((), self._graph)
        elif self.description.kind == "forward":
            self.run = EarlyLaunch(self._variant((), self._graph))
        elif owner.builds_backward_early:
            self.run = self._backward()
        else:
            self.run = self._first_backward

    def _first_backward(self, args: list[Any]) -> Any:
        self.run = self._backward()
        return self.run(args)

    def _backward(self) -> Run:
        run = self._variant((), self._graph)
        if self._owner.absent:
            run = self._owner.absent.backward(self.description.input_names, run, self._lacking)
        return wrappers.once_differentiable(wrappers.outside_autocast(run))

    def _lacking(self, absent: tuple[str, ...]) -> tuple[Run, bool] | None:
        @functools.cache
        def pruned() -> Any:
            assert self.description.interface.tangents
            return tangents.without(self._graph(), self.description.interface.tangents.positions, absent)

        gives_fewer = self._remembered(("gives fewer", absent), lambda: pruned() and pruned()[1])
        return None if gives_fewer is None else (self._variant(absent, lambda: pruned()[0]), gives_fewer)

    def _decoded(self) -> tuple[fx.GraphModule, fx.Graph]:
        if self._source is None:
            assert self._saved
            attributes, graph = values.loads(self._saved[1], self.description.hints)
            self._source = values.module_of(attributes), graph
        return self._source

    def _graph(self) -> fx.Graph:
        return self._decoded()[1]

    def _remembered(self, key: tuple[Any, ...], make: Callable[[], Any]) -> Any:
        """The result of `make`, which only the graph and the key may decide, through our cache."""
        if not self._owner.is_cached:
            return make()
        recipe = repr((self.description.name, self.description.hints, key))
        self.recipes.append(recipe)
        if (content := cache.find(recipe, "program")) is not None:
            try:
                return values.loads(content)
            except Unreadable as reason:
                log.info("the %s graph's program is built again: %s", self.description.kind, reason)
        made = make()
        try:
            cache.store(recipe, "program", values.dumps(made))
        except Unstorable as reason:
            log.info("the %s graph's program is not cached: %s", self.description.kind, reason)
        return made

    def _variant(self, absent: tuple[str, ...], graph: Callable[[], fx.Graph]) -> Run:
        return wrappers.following_tf32(self.description.tf32, functools.partial(self._program, absent, graph))

    @contexts.compiling()
    def _program(self, absent: tuple[str, ...], graph: Callable[[], fx.Graph]) -> Run:
        kind, uses_tf32 = self.description.kind, [x.fp32_precision == "tf32" for x in wrappers.tf32_settings().values()]
        key = absent, uses_tf32, torch.get_default_dtype()
        built: _Built = self._remembered(key, lambda: self._build(copied(graph())))
        self.codes.append(built.code)
        self._owner.report(kind, built.code.parts)
        if built.why_not_replayed:
            log.info("the %s graph is not replayed: %s", kind, built.why_not_replayed)
        run = GraphCache(built.code.run, built.capture) if built.capture else built.code.run
        return built.offsets.around(run) if built.offsets else run

    def _build(self, graph: fx.Graph) -> _Built:
        kind, replays = self.description.kind, self._owner.options.cuda_graphs
        offsets = lift_offsets(graph) if kind == "inference" and replays else None
        with real_execution():
            code = self._owner.host_code(self.description, self._decoded()[0], graph)
        if not replays:
            return _Built(code, offsets, None, None)
        reason = why_not_capturable(graph)
        capture = None if reason else Capture.of(graph, self.description.num_outputs, kind == "backward")
        return _Built(code, offsets, capture, reason)

    def saved(self) -> tuple[bytes, bytes]:
        """The description and the graph, encoded. Raises Unstorable if another process could not use them."""
        if self._saved is None:
            if reason := self._owner.why_not_stored:
                raise Unstorable(reason)
            module, graph = self._decoded()
            encoded = values.dumps((values.attributes_of(module, graph), graph))
            self._saved = values.dumps((_digest(encoded), self.description)), encoded
        return self._saved

    def prepare_for_serialization(self) -> None:
        try:
            self.saved()
        except Unstorable as reason:
            log.info("the %s graph is not cached: %s", self.description.kind, reason)
            raise BypassAOTAutogradCache(str(reason)) from None

    def __reduce__(self) -> Any:
        return _loaded, self.saved()

    def __copy__(self) -> CompiledGraph:
        """AOTAutograd copies it only to save it."""
        return self

    def post_compile(self, example_inputs: Sequence[Any], *_: Any) -> None:
        """AOTAutograd calls this after a hit."""
        owner = _LOADING.get()
        hints = {**self.description.hints, **symbols.hints_of(example_inputs)}
        self.description = self.description._replace(hints=hints)
        owner.adopt(self, example_inputs)
        self.start(owner)

    def set_triton_bundle(self, _: Any) -> None:
        pass
