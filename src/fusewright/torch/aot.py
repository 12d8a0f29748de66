"""AOTAutograd, set up to keep eager's meaning. It gives functional ATen graphs, which become programs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._C import _len_torch_dispatch_stack
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config
from torch._functorch._aot_autograd.runtime_wrappers import _AnalyzeCustomOpInputOutputMode
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from fusewright.api.variants import Settings
from fusewright.ir.errors import FusewrightError
from fusewright.torch import passes
from fusewright.torch.cross_entropy import recompute_probabilities
from fusewright.torch.decompositions import decompositions
from fusewright.torch.facts import leaves
from fusewright.torch.probe import really
from fusewright.torch.program import Program
from fusewright.torch.report import Listener, first_line
from fusewright.torch.sdpa import choose_attention


class Untraceable(FusewrightError):
    """AOTAutograd failed before any graph reached us."""


def _partition(choose: Callable[[fx.Graph], None], joint: fx.GraphModule, inputs: Any, **details: Any) -> Any:
    choose(joint.graph)
    passes.save_seeds(joint.graph)
    recompute_probabilities(joint.graph)
    # Its search for common subexpressions takes -0.0 for 0.0.
    numbers = leaves([(node.args, node.kwargs) for node in joint.graph.nodes], float)
    with config.patch({"cse": False} if "-0.0" in map(repr, numbers) else {}):
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **details)
    passes.drop_discards(backward.graph)
    backward.graph.eliminate_dead_code()
    passes.save_old_values(forward.graph, backward.graph, details["num_fwd_outputs"])
    forward.recompile()
    backward.recompile()
    return forward, backward


def _unwatched(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """AOTAutograd watches a first call through a dispatch mode, under which some ops ignore lazy conjugates."""

    def boxed(args: list[Any]) -> Any:
        if _len_torch_dispatch_stack() and isinstance(_get_current_dispatch_mode(), _AnalyzeCustomOpInputOutputMode):
            with _pop_mode_temporarily():
                return run(args)
        return run(args)

    vars(boxed)["_boxed_call"] = True  # AOTAutograd's name for taking a list
    return boxed


def compile_ahead(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    eager_random: bool,
    library_calls: bool,
    settings: Settings,
    tell: Listener,
) -> Any:
    reached: list[str] = []
    saved_dtypes: dict[str, Any] = {}
    choose = functools.partial(choose_attention, library_calls=library_calls, eager_random=eager_random)

    def compiler(kind: str, graph: fx.GraphModule, _: Any) -> Any:
        reached.append(kind)
        graph = passes.copied(graph)
        if kind == "inference":
            choose(graph.graph)
        with really():
            program = Program(graph, kind == "inference", saved_dtypes, settings, library_calls)
        if kind == "forward":
            saved_dtypes.update(program.dtypes)
            if context := TracingContext.try_get():  # we overwrite no saved tensor, so a graph may be retained
                context.fw_metadata.bw_donated_idxs = []
        tell(kind, program.parts)
        return _unwatched(program.run)

    patches: dict[str, Any] = {"backward_pass_autocast": "off"}  # as in eager, where autocast ends before it
    if eager_random:  # or else, on a GPU, random ops that are recomputed get a generator of their own
        patches["graphsafe_rng_functionalization"] = False
    backend = aot_autograd(
        fw_compiler=functools.partial(compiler, "forward"),
        bw_compiler=functools.partial(compiler, "backward"),
        inference_compiler=functools.partial(compiler, "inference"),
        partition_fn=functools.partial(_partition, choose),
        decompositions=decompositions(eager_random),
        keep_inference_input_mutations=True,
    )
    try:
        with config.patch(patches), passes.keeping_unused(module):
            return backend(module, inputs)
    except Exception as error:
        if reached or isinstance(error, RestartAnalysis):
            raise
        raise Untraceable(f"AOTAutograd cannot trace it: {first_line(error)}") from error
