"""Runs AOTAutograd with settings that keep eager's meaning, and compiles the functional ATen graphs that it gives."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis, TensorifyScalarRestartAnalysis
from torch._functorch import aot_autograd as aot_module
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from fusewright.api.specializations import Settings
from fusewright.ir.errors import ArgumentError, FusewrightError
from fusewright.plan.saved.cached import Unstorable
from fusewright.torch import contexts, custom_ops
from fusewright.torch.capture import interpolate
from fusewright.torch.capture.decompositions import decompositions
from fusewright.torch.capture.loops import allowing_counters
from fusewright.torch.compiled_graph import CompiledGraph, Description, loading_for
from fusewright.torch.fx_utils import copied, held_tensors
from fusewright.torch.options import Options
from fusewright.torch.partition import min_cut
from fusewright.torch.partition.prepare import prepare
from fusewright.torch.partition.recomputation import normalise_in_loads
from fusewright.torch.report import FATAL_ERRORS, Listener, Parts, describe, first_line, log, warn_if_slow
from fusewright.torch.runtime import direct, tangents, wrappers
from fusewright.torch.runtime.graph_cache import mark_static_inputs
from fusewright.torch.runtime.host_code import HostCode
from fusewright.torch.runtime.interface import Diversions, Interface
from fusewright.torch.runtime.program import Program
from fusewright.torch.saved import artifacts, keys, symbols


class Untraceable(FusewrightError):
    """AOTAutograd failed before any graph reached us."""


class _Traced(NamedTuple):
    """What AOTAutograd found, before it merged any inputs. The module's parameters and buffers come first."""

    inputs: list[Any]  # fake tensors and symbolic numbers
    written: list[int]
    outputs: list[Any]
    state: Any


@contextlib.contextmanager
def _observing_aot_state(found: list[_Traced]) -> Iterator[None]:
    """Records AOTAutograd's view of the original inputs and outputs.

    A compiler is only shown the graph that remains after aliased inputs are merged and subclasses are unwrapped.
    PyTorch has no hook for the earlier view, since `TracingContext.fw_metadata` is set after those steps too. So this
    patches the function that makes it.
    """
    create = aot_module.create_aot_state

    def observing(*args: Any, **kwargs: Any) -> Any:
        state = create(*args, **kwargs)
        written = [at for at, x in enumerate(state.fw_metadata.input_info) if x.mutates_data]
        found.append(_Traced(list(state.flat_args), written, list(state.fw_metadata.output_info), state))
        return state

    with mock.patch.object(aot_module, "create_aot_state", observing):
        yield


@contextlib.contextmanager
def _keeping_unused(module: fx.GraphModule) -> Iterator[None]:
    """A context in which AOTAutograd keeps the ops whose results are unused, since eager raises their errors too."""
    graph, added = module.graph, []
    for node in list(graph.nodes):
        if node.op.startswith("call") and not node.users and type(node.meta.get("example_value")) is FakeTensor:
            with graph.inserting_before(node.next):
                added.append(graph.call_method("detach", (node,)))
                added.append(graph.call_function(custom_ops.DISCARD, (added[-1],)))
    module.recompile()
    try:
        yield
    finally:
        for node in reversed(added):
            graph.erase_node(node)
        module.recompile()


class Compilers:
    """The graphs that come from one of Dynamo's. It outlives the first call, so it must not keep its tensors."""

    def __init__(
        self, options: Options, settings: Settings, listener: Listener, is_cached: bool, builds_backward_early: bool
    ) -> None:
        self.options, self.settings, self._listener = options, settings, listener
        self.is_cached, self.builds_backward_early = is_cached, builds_backward_early
        self.graphs: dict[str, CompiledGraph] = {}
        self.absent: tangents.AbsentTangents | None = None
        self.inputs: Sequence[Any] = ()  # the fake ones
        self.saved_dtypes: dict[str, Any] = {}
        self.why_not_stored: str | None = None  # why no other process may use the graphs
        self._reported: set[str] = set()
        self._warned: set[str] = set()

    def adopt(self, graph: CompiledGraph, inputs: Sequence[Any]) -> None:
        kind, found = graph.description.kind, graph.description.interface.tangents
        self.graphs[kind] = graph
        if kind != "backward":
            self.inputs, self.absent = inputs, found and tangents.AbsentTangents(found)

    def host_code(self, description: Description, module: fx.GraphModule, graph: fx.Graph) -> HostCode:
        is_inference = description.kind == "inference"
        library_calls = self.options.calls_libraries and self.options.library_calls
        program = Program(module, graph, is_inference, description.dtypes, self.settings, library_calls)
        if description.kind == "forward":
            self.saved_dtypes.update(program.dtypes)
        return program.code

    def report(self, kind: str, parts: Parts) -> None:
        warn_if_slow(parts, self._warned)
        if kind in self._reported:
            log.info("compiled again, %s", describe(kind, parts))
        else:
            self._reported.add(kind)
            self._listener(kind, parts)

    @property
    def first(self) -> CompiledGraph:
        return self.graphs.get("inference") or self.graphs["forward"]

    def around(self, compiled: Any, inputs: Sequence[Any], held: tuple[Any, ...], diversions: Diversions) -> Any:
        first = self.first
        return first.description.interface.around(compiled, first.run, self.absent, inputs, held, diversions)


class _Callbacks:
    """What AOTAutograd calls after a miss in its cache."""

    def __init__(self, compilers: Compilers, module: fx.GraphModule, kinds: Sequence[type]) -> None:
        self._compilers, self._module, self._kinds = compilers, module, kinds
        self._num_outputs: int | None = None  # how many of the forward graph's outputs are not saved for the backward
        self._tangents: tangents.Tangents | None = None
        self._old_guards = _guard_counts()
        self.was_called = False
        self.traced: list[_Traced] = []

    def partition(self, joint: fx.GraphModule, inputs: Any, **details: Any) -> Any:
        if inputs:  # the joint graph of a nested compile region comes without any
            self._num_outputs = details["num_fwd_outputs"]
            self._tangents = tangents.Tangents.of(joint.graph, details["num_fwd_outputs"])
        prepare(joint, joint.graph, self._compilers.options)
        normalise_in_loads(joint.graph, self._compilers.options)
        return min_cut.partition(joint, inputs, **details)

    def _interface(self, kind: str, graph: fx.Graph, is_guarded: bool) -> Interface:
        inputs, written, outputs, state = self.traced[0]
        metadata, call = state.fw_metadata, None
        if (
            kind == "inference"
            and is_guarded
            and direct.is_possible(self._module, self._kinds, inputs, graph, metadata)
        ):
            call = direct.DirectCall.for_graph(inputs, graph, metadata)
        are_merged = len(metadata.input_info) != len(inputs)
        return Interface(written, are_merged, is_guarded, tangents.own_outputs(outputs), self._tangents, call)

    def _why_not_stored(self, interface: Interface) -> str | None:
        """AOTAutograd's entry would lack something that tracing has left behind."""
        context, (inputs, _, _, state) = TracingContext.get(), self.traced[0]
        shape_guards, alias_guards = self._old_guards
        if interface.are_merged or len(context.guards_context.aotautograd_guards) > alias_guards:
            return "an input that it writes shares memory with another."
        if state.fw_metadata.tokens:
            return "it has ops with side effects."
        given = {x.node._expr for x in inputs if isinstance(x, torch.SymInt)}
        new = context.fake_mode.shape_env.guards[shape_guards:]
        if not is_precompiling() and not all(guard.expr.free_symbols <= given for guard in new):
            return "tracing has put a guard on a float."
        return None

    def compile(self, kind: str, module: fx.GraphModule, _: Any) -> CompiledGraph:
        self.was_called = True
        compilers, graph, context = self._compilers, module.graph, TracingContext.try_get()
        if kind == "backward":
            tangents.mark_autograd_nodes(graph)
            interface, hints = compilers.first.description.interface, compilers.first.description.hints
        else:
            if context:
                mark_static_inputs(graph, set(context.fw_metadata.static_input_indices))
                context.fw_metadata.bw_donated_idxs = []  # we overwrite no saved tensor, so retain_graph works
            if kind == "inference":
                graph = copied(graph)
                prepare(module, graph, compilers.options)
            interface = self._interface(kind, graph, context is not None)
            hints = symbols.hints_of(self.traced[0].inputs)
        description = Description(
            kind,
            os.urandom(16).hex(),
            hints,
            interface,
            [node.name for node in graph.find_nodes(op="placeholder")],
            dict(compilers.saved_dtypes) if kind == "backward" else {},
            self._num_outputs if kind == "forward" else None,
            wrappers.unguarded_tf32(graph, kind == "backward"),
        )
        if compilers.is_cached:
            compilers.why_not_stored = self._why_not_stored(interface)
            compilers.is_cached = not compilers.why_not_stored
        compiled = CompiledGraph(description, (module, graph))
        compilers.adopt(compiled, self.traced[0].inputs if self.traced else ())
        compiled.start(compilers)
        return compiled


def _guard_counts() -> tuple[int, int]:
    """How many guards there are on shapes, and how many on inputs that share memory."""
    context = TracingContext.try_get()
    shapes = context and context.fake_mode and context.fake_mode.shape_env
    return (len(shapes.guards), len(context.guards_context.aotautograd_guards)) if shapes else (0, 0)


def is_precompiling() -> bool:
    """Whether the caller is `aot_compile`, which saves the result itself, along with Dynamo's guards."""
    return bool(config.force_autograd_cache and config.bypass_autograd_cache_key)


def _key_function(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    if is_precompiling():
        return lambda *_: (f"fusewright{os.urandom(20).hex()}", [])
    return functools.partial(keys.whole, keys.of_graph(module, inputs, options))


@contextlib.contextmanager
def _caching(module: fx.GraphModule, key: Callable[..., Any] | None) -> Iterator[None]:
    """A context in which AOTAutograd's cache holds our graphs under this key, or without one is not used.

    PyTorch has no hook for a key. A back end's id would have Dynamo keep the entry for good, and load it without us.
    """
    if key is None:
        with config.patch(force_autograd_cache=False):
            yield
        return
    artifacts.connect()
    overrides = {
        "force_autograd_cache": True,
        "bundled_autograd_cache": True,
        "autograd_cache_normalize_inputs": False,
        "force_non_lazy_backward_lowering": True,  # an entry needs both graphs, but ours need not build its program
        "strict_autograd_cache": config.strict_autograd_cache and not is_precompiling(),
    }
    # torch 2.11 saves under its fake mode, in which a constant on a GPU cannot be pickled.
    save = unset_fake_temporarily()(autograd_cache.AOTAutogradCache.save)
    with (
        config.patch(overrides),
        mock.patch.object(autograd_cache, "autograd_cache_key", key),
        mock.patch.object(autograd_cache.AOTAutogradCache, "save", staticmethod(save)),
        mock.patch.object(module, "_backend_id", None, create=True),
    ):
        yield


def _config_overrides(inputs: Sequence[Any], options: Options) -> dict[str, Any]:
    overrides: dict[str, Any] = {"backward_pass_autocast": "off"}  # in eager, backward runs outside autocast
    if any(torch.is_tensor(x) and x.is_cuda for x in inputs):  # backward kernels then build during the forward pass
        overrides["force_non_lazy_backward_lowering"] = True
    if options.eager_random:  # otherwise recomputed random ops get a generator of their own on a GPU
        overrides["graphsafe_rng_functionalization"] = False
    return overrides


class Compiled(NamedTuple):
    """A function of Dynamo's arguments, and what is needed to save it."""

    function: Callable[..., Any]
    entry: Callable[[], Any] | None  # gives AOTAutograd's entry
    compilers: Compilers
    traced: Sequence[Any]  # the fake inputs, if the graph writes any


def compile_with_autograd(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    settings: Settings,
    listener: Listener,
    diversions: Diversions,
) -> Compiled:
    """Compiles Dynamo's graph. Its graphs and programs are cached if its plans are, which `settings` says."""
    overrides, key = _config_overrides(inputs, options), None
    is_early = config.force_non_lazy_backward_lowering or "force_non_lazy_backward_lowering" in overrides
    compilers = Compilers(options, settings, listener, is_cached=False, builds_backward_early=is_early)
    if settings.name and (autograd_cache.should_use_local_autograd_cache() or config.enable_remote_autograd_cache):
        try:
            key, compilers.is_cached = _key_function(module, inputs, options), True
        except Unstorable as reason:
            log.info("a graph is not cached: %s", reason)
    callbacks = _Callbacks(compilers, module, list(map(type, inputs)))
    backend = aot_autograd(
        fw_compiler=functools.partial(callbacks.compile, "forward"),
        bw_compiler=functools.partial(callbacks.compile, "backward"),
        inference_compiler=functools.partial(callbacks.compile, "inference"),
        partition_fn=callbacks.partition,
        decompositions=decompositions(options.eager_random),
        keep_inference_input_mutations=True,
    )
    try:
        with (
            contexts.needing_internals(),
            config.patch(overrides),
            _use_lazy_graph_module(True),
            _keeping_unused(module),
            allowing_counters(module),
            interpolate.kept_whole(),
            _observing_aot_state(callbacks.traced),
            _caching(module, key),
            loading_for(compilers),
        ):
            compiled = backend(module, inputs)
    except Exception as error:
        if isinstance(error, TensorifyScalarRestartAnalysis) and is_precompiling():
            raise ArgumentError(
                "an op needs a float to be constant, and unlike torch.compile, aot_compile cannot trace again. "
                "Set torch._dynamo.config.specialize_float = True, or use mark_dynamic in place of dynamic=True."
            ) from None
        if callbacks.was_called or isinstance(error, (RestartAnalysis, *FATAL_ERRORS)):
            raise
        raise Untraceable(f"AOTAutograd cannot trace it: {first_line(error)}") from error
    traced = compilers.inputs if compilers.first.description.interface.written else ()
    callbacks.traced.clear()
    compilers.inputs = ()
    entry = getattr(compiled, "serialize", None)
    if any(isinstance(x, list | tuple | dict) for x in inputs):  # compiled autograd frees these as it runs
        return Compiled(compiled, None, compilers, ())
    held = held_tensors(module)
    return Compiled(compilers.around(compiled, traced, held, diversions), None if held else entry, compilers, traced)
