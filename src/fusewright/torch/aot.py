"""Runs AOTAutograd with settings that keep eager's meaning, and compiles the functional ATen graphs that it gives."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import aot_autograd as aot_module
from torch._functorch import config
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from fusewright.api.specializations import Settings
from fusewright.ir.errors import FusewrightError
from fusewright.torch import contexts, custom_ops
from fusewright.torch.capture import interpolate
from fusewright.torch.capture.decompositions import decompositions
from fusewright.torch.capture.input_overlap import InputChecks
from fusewright.torch.capture.loops import allowing_counters
from fusewright.torch.eager_validation import real_execution
from fusewright.torch.fx_utils import copied
from fusewright.torch.options import Options
from fusewright.torch.partition import min_cut
from fusewright.torch.partition.prepare import prepare
from fusewright.torch.report import FATAL_ERRORS, Fallback, Listener, describe, first_line, log
from fusewright.torch.runtime import direct, wrappers
from fusewright.torch.runtime.graph_cache import GraphCache, mark_static_inputs, why_not_capturable
from fusewright.torch.runtime.offsets import lift_offsets
from fusewright.torch.runtime.program import Program, Run
from fusewright.torch.runtime.tangents import Tangents


class Untraceable(FusewrightError):
    """AOTAutograd failed before any graph reached us."""


class _Traced(NamedTuple):
    """What AOTAutograd found, before it merged any inputs. The module's parameters and buffers come first."""

    inputs: list[Any]  # fake tensors and symbolic numbers
    written: set[int]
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
        written = {at for at, x in enumerate(state.fw_metadata.input_info) if x.mutates_data}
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


class _Compilers:
    """The callbacks for AOTAutograd. They outlive the first call, so they must not keep that call's tensors."""

    def __init__(
        self, module: fx.GraphModule, kinds: Sequence[type], options: Options, settings: Settings, report: Listener
    ) -> None:
        self._module, self._kinds, self._report = module, kinds, report
        self._options, self._settings = options, settings
        self._saved_dtypes: dict[str, Any] = {}
        self._num_outputs: dict[str, int] = {}  # how many of a graph's outputs are not saved for the backward pass
        self._reported: set[str] = set()
        self.was_called = False
        self.tangents: Tangents | None = None
        self.traced: list[_Traced] = []
        #: Makes the compiled function of an inference graph that needs none of AOTAutograd's runtime wrappers.
        self.direct: Callable[..., Any] | None = None

    def partition(self, joint: fx.GraphModule, inputs: Any, **details: Any) -> Any:
        if inputs:  # the joint graph of a nested compile region comes without any
            self._num_outputs["forward"] = details["num_fwd_outputs"]
            self.tangents = Tangents.of(joint.graph, details["num_fwd_outputs"])
        prepare(joint, joint.graph, self._options)
        return min_cut.partition(joint, inputs, **details)

    @contexts.compiling()
    def _build(self, kind: str, module: fx.GraphModule, graph: fx.Graph) -> Run:
        graph = copied(graph)
        offsets = lift_offsets(graph) if kind == "inference" and self._options.cuda_graphs else None
        run = self._program(kind, module, graph)
        return offsets.around(run) if offsets else run

    def _program(self, kind: str, module: fx.GraphModule, graph: fx.Graph) -> Run:
        options = self._options
        with real_execution():
            program = Program(
                module, graph, kind == "inference", self._saved_dtypes, self._settings, options.calls_libraries
            )
        if kind == "forward":
            self._saved_dtypes.update(program.dtypes)
        if kind in self._reported:
            log.info("compiled again, %s", describe(kind, program.parts))
        else:
            self._reported.add(kind)
            self._report(kind, program.parts)
        if not options.cuda_graphs:
            return program.run
        is_all_ours = kind == "inference" and not any(isinstance(part, Fallback) for part in program.parts)
        if reason := why_not_capturable(graph, is_all_ours):
            log.info("the %s graph is not replayed: %s", kind, reason)
            return program.run
        return GraphCache(graph, program.run, self._num_outputs.get(kind), is_backward=kind == "backward")

    def _compile_graph(self, kind: str, module: fx.GraphModule, graph: fx.Graph) -> Run:
        return wrappers.following_tf32(graph, kind == "backward", functools.partial(self._build, kind, module, graph))

    def _compile_inference(self, module: fx.GraphModule, graph: fx.Graph, is_guarded: bool) -> Run:
        prepare(module, graph, self._options)
        inputs, metadata = self.traced[0].inputs, self.traced[0].state.fw_metadata
        if not is_guarded or not direct.is_possible(self._module, self._kinds, inputs, graph, metadata):
            return self._compile_graph("inference", module, graph)
        call = direct.DirectCall(inputs, graph, metadata)
        run = self._compile_graph("inference", module, graph)
        self.direct = functools.partial(call.of, run)
        return run

    def compile(self, kind: str, module: fx.GraphModule, _: Any) -> Any:
        self.was_called = True
        graph, context = module.graph, TracingContext.try_get()
        if context and kind != "backward":
            mark_static_inputs(graph, set(context.fw_metadata.static_input_indices))
        if kind == "inference":
            return wrappers.without_analysis_mode(self._compile_inference(module, copied(graph), context is not None))
        run = self._compile_graph(kind, module, graph)
        if kind == "backward":
            if self.tangents:
                run = self.tangents.backward(graph, run, functools.partial(self._compile_graph, kind, module))
            run = wrappers.once_differentiable(wrappers.outside_autocast(run))
        elif context:  # we overwrite no saved tensor, so retain_graph works
            context.fw_metadata.bw_donated_idxs = []
        return wrappers.without_analysis_mode(run)


def _config_overrides(inputs: Sequence[Any], options: Options) -> dict[str, Any]:
    overrides: dict[str, Any] = {"backward_pass_autocast": "off"}  # in eager, backward runs outside autocast
    if any(torch.is_tensor(x) and x.is_cuda for x in inputs):  # backward kernels then build during the forward pass
        overrides["force_non_lazy_backward_lowering"] = True
    if options.eager_random:  # otherwise recomputed random ops get a generator of their own on a GPU
        overrides["graphsafe_rng_functionalization"] = False
    return overrides


def compile_with_autograd(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    options: Options,
    settings: Settings,
    report: Listener,
    eager: Callable[..., Any],
    overlapping: Callable[..., Any],
) -> Any:
    """Compiles Dynamo's graph. `eager` and `overlapping` run the calls that `InputChecks` diverts."""
    compilers = _Compilers(module, list(map(type, inputs)), options, settings, report)
    backend = aot_autograd(
        fw_compiler=functools.partial(compilers.compile, "forward"),
        bw_compiler=functools.partial(compilers.compile, "backward"),
        inference_compiler=functools.partial(compilers.compile, "inference"),
        partition_fn=compilers.partition,
        decompositions=decompositions(options.eager_random),
        keep_inference_input_mutations=True,
    )
    try:
        with (
            contexts.needing_internals(),
            config.patch(_config_overrides(inputs, options)),
            _use_lazy_graph_module(True),
            _keeping_unused(module),
            allowing_counters(module),
            interpolate.kept_whole(),
            _observing_aot_state(compilers.traced),
        ):
            compiled = backend(module, inputs)
    except Exception as error:
        if compilers.was_called or isinstance(error, (RestartAnalysis, *FATAL_ERRORS)):
            raise
        raise Untraceable(f"AOTAutograd cannot trace it: {first_line(error)}") from error
    traced = compilers.traced[0]
    compilers.traced.clear()
    if compilers.direct:
        return torch._dynamo.disable(compilers.direct(eager, overlapping))
    if any(isinstance(x, list | tuple | dict) for x in inputs):  # compiled autograd frees these as it runs
        return compiled
    if compilers.tangents:
        compiled = compilers.tangents.watched(compiled, traced.outputs)
    if not traced.written:
        return compiled
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    are_merged = len(traced.state.fw_metadata.input_info) != len(traced.inputs)
    are_guarded = TracingContext.try_get() is not None
    checks = InputChecks(traced.inputs, traced.written, are_guarded, are_merged)
    held = tuple(x for _, x in named)  # these count as the graph's first inputs
    return lambda *args: (checks.diversion(held + args, eager, overlapping) or compiled)(*args)
