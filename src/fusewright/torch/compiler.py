"""From Dynamo's graph to programs, through AOTAutograd."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._functorch import config as functorch_config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from fusewright.ir.errors import ArgumentError
from fusewright.plan import Plan
from fusewright.torch import passes
from fusewright.torch.decompositions import decompositions
from fusewright.torch.probe import really
from fusewright.torch.program import Fallback, Program
from fusewright.torch.rehearsal import rehearse, until_accepted

log = logging.getLogger("fusewright")

#: Is told of each graph: "inference", "forward" or "backward", and what it runs.
Listener = Callable[[str, Sequence[Plan | Fallback]], None]


class Options(NamedTuple):
    eager_random: bool = False


def parse(options: Mapping[str, Any] | None, mode: str | None = None) -> Options:
    if mode not in (None, "default"):
        raise ArgumentError(f"the fusewright back end has no mode {mode!r}. Leave the mode out.")
    for name, value in (options or {}).items():
        if name not in Options._fields:
            raise ArgumentError(f"the fusewright back end has no option {name!r}; it has {', '.join(Options._fields)}.")
        if not isinstance(value, bool):
            raise ArgumentError(f"the option {name} must be True or False, got {value!r}.")
    return Options(**options or {})


def describe(kind: str, parts: Sequence[Plan | Fallback]) -> str:
    lines = []
    for part in parts:
        if isinstance(part, Fallback):
            lines.append(f"  PyTorch {part.op}: {part.reason}")
        else:
            lines += (f"  kernel  {kernel.name}: {', '.join(kernel.ops)}" for kernel in part.kernels)
    left = sum(isinstance(part, Fallback) for part in parts)
    ours = len(lines) - left
    head = f"{kind} graph: {ours} kernel{'s' * (ours != 1)}, {left} op{'s' * (left != 1)} left to PyTorch"
    return "\n".join([head, *lines])


def _partition(joint: fx.GraphModule, inputs: Any, **details: Any) -> Any:
    passes.save_seeds(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **details)
    passes.drop_discards(backward.graph)
    backward.graph.eliminate_dead_code()
    backward.recompile()
    return forward, backward


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], options: Options, listener: Listener | None) -> Any:
    started: list[str] = []
    saved: dict[str, Any] = {}

    def tell(kind: str, parts: Sequence[Plan | Fallback]) -> None:
        if log.isEnabledFor(logging.INFO):
            log.info("%s", describe(kind, parts))
        if listener:
            listener(kind, parts)

    def compiler(kind: str, graph: fx.GraphModule, _: Any) -> Any:
        started.append(kind)
        with really():
            program = Program(_copied(graph), kind == "inference", saved)
        if kind == "forward":
            saved.update(program.dtypes)
            if context := TracingContext.try_get():  # we overwrite no saved tensor, so a graph may be retained
                context.fw_metadata.bw_donated_idxs = []
        tell(kind, program.parts)
        return program.run

    doubts = rehearse(module.graph)
    passes.keep_resampling_whole(module.graph)
    added = passes.keep_unused(module.graph)
    module.recompile()
    settings: dict[str, Any] = {"backward_pass_autocast": "off"}  # as in eager, where autocast ends before it
    if options.eager_random:  # or else, on a GPU, random ops that are recomputed get a generator of their own
        settings["graphsafe_rng_functionalization"] = False
    try:
        compile_ahead = aot_autograd(
            fw_compiler=functools.partial(compiler, "forward"),
            bw_compiler=functools.partial(compiler, "backward"),
            inference_compiler=functools.partial(compiler, "inference"),
            partition_fn=_partition,
            decompositions=decompositions(options.eager_random),
            keep_inference_input_mutations=True,
        )
        with functorch_config.patch(settings):
            compiled = compile_ahead(module, inputs)
    except Exception as error:
        if started or isinstance(error, RestartAnalysis):
            raise
        # Eager either runs what AOTAutograd cannot trace, or rejects it in its own words.
        reason = f"AOTAutograd cannot trace it: {str(error).strip().partition(chr(10))[0]}"
        tell("inference", [Fallback("the whole graph", reason)])
        compiled = None
    finally:
        for node in reversed(added):
            module.graph.erase_node(node)
        module.recompile()
    if compiled is None:
        return _in_eager(module, reason)
    if not doubts:
        return compiled
    reason = "eager may reject it, so its graph runs there until a call has passed."
    tell("first call's", [Fallback(name, reason) for name in doubts])
    return until_accepted(_copied(module).forward, compiled)


def _in_eager(module: fx.GraphModule, reason: str) -> Callable[..., Any]:
    """Warns once a call has passed; an error speaks for itself."""
    forward = _copied(module).forward
    warn = functools.cache(lambda: log.warning("a whole graph runs in PyTorch. %s", reason))

    def run(*args: Any) -> Any:
        result = forward(*args)
        warn()
        return result

    return run


def _copied(module: fx.GraphModule) -> fx.GraphModule:
    twin = fx.Graph()
    twin.output(twin.graph_copy(module.graph, {}))
    return fx.GraphModule(module, twin)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """Compile an FX graph, as Dynamo or `make_fx` gives it. The result takes the graph's inputs.

    With `options={"eager_random": True}`, dropout runs in PyTorch and so draws exactly eager's numbers.
    """
    return compile_graph(module, example_inputs, parse(options, mode), None)
