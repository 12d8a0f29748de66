"""AOTAutograd, set up to keep eager's meaning. It gives functional ATen graphs, which become programs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config
from torch._guards import TracingContext
from torch.fx._lazy_graph_module import _use_lazy_graph_module

from fusewright.api.variants import Settings
from fusewright.ir.errors import FusewrightError
from fusewright.runtime import progress
from fusewright.torch import collector, passes, saving, wrappers
from fusewright.torch.decompositions import decompositions
from fusewright.torch.options import Options
from fusewright.torch.probe import really
from fusewright.torch.program import Program
from fusewright.torch.recording import Run
from fusewright.torch.repeats import merge_repeats
from fusewright.torch.replaying import Replayer, why_unrecordable
from fusewright.torch.report import FAILURES, Listener, first_line, log
from fusewright.torch.sdpa import choose_attention


class Untraceable(FusewrightError):
    """AOTAutograd failed before any graph reached us."""


def _replayed(kind: str, graph: fx.Graph, run: Run, results: int | None) -> Run:
    if reason := why_unrecordable(graph):
        log.info("the %s graph runs without CUDA graphs: %s", kind, reason)
        return run
    return Replayer(graph, run, results, is_backward=kind == "backward")


def compile_ahead(
    module: fx.GraphModule, inputs: Sequence[Any], options: Options, settings: Settings, tell: Listener
) -> Any:
    reached: list[str] = []
    kinds = list(map(type, inputs))  # the compilers outlive this call, and must not keep its tensors
    bare: list[Callable[..., Any]] = []
    saved_dtypes: dict[str, Any] = {}
    results: dict[str, int] = {}  # how many of a graph's outputs are not saved for the backward pass
    library_calls = options.calls_libraries
    choose = functools.partial(choose_attention, library_calls=library_calls, eager_random=options.eager_random)

    def partition(joint: fx.GraphModule, inputs: Any, **details: Any) -> Any:
        results["forward"] = details["num_fwd_outputs"]
        return saving.partition(choose, joint, inputs, **details)

    @progress.working()
    @collector.paused()
    def compiler(kind: str, graph: fx.GraphModule, _: Any) -> Any:
        reached.append(kind)
        twin = passes.copied(graph.graph)
        if kind == "inference":
            merge_repeats(twin)
            choose(twin)
        with really():
            program = Program(graph, twin, kind == "inference", saved_dtypes, settings, library_calls)
        context = TracingContext.try_get()
        if kind == "forward":
            saved_dtypes.update(program.dtypes)
            if context:  # we overwrite no saved tensor, so a graph may be retained
                context.fw_metadata.bw_donated_idxs = []
        tell(kind, program.parts)
        run = _replayed(kind, twin, program.run, results.get(kind)) if options.cuda_graphs else program.run
        if kind == "inference" and context and wrappers.needs_none(module, kinds, twin, context.fw_metadata):
            bare.append(torch._dynamo.disable(wrappers.bare(run)))
        return wrappers.unwatched(run)

    patches: dict[str, Any] = {"backward_pass_autocast": "off"}  # as in eager, where autocast ends before it
    if any(torch.is_tensor(x) and x.is_cuda for x in inputs):  # then its kernels build while the forward pass runs
        patches["force_non_lazy_backward_lowering"] = True
    if options.eager_random:  # or else, on a GPU, random ops that are recomputed get a generator of their own
        patches["graphsafe_rng_functionalization"] = False
    backend = aot_autograd(
        fw_compiler=functools.partial(compiler, "forward"),
        bw_compiler=functools.partial(compiler, "backward"),
        inference_compiler=functools.partial(compiler, "inference"),
        partition_fn=partition,
        decompositions=decompositions(options.eager_random),
        keep_inference_input_mutations=True,
    )
    try:
        with config.patch(patches), _use_lazy_graph_module(True), passes.keeping_unused(module):
            wrapped = backend(module, inputs)
    except Exception as error:
        if reached or isinstance(error, (RestartAnalysis, *FAILURES)):
            raise
        raise Untraceable(f"AOTAutograd cannot trace it: {first_line(error)}") from error
    return bare[0] if bare else wrapped
