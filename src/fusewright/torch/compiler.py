"""The back end's entry: the choice between compiling a graph and leaving it to eager."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.api.variants import Settings
from fusewright.plan import Plan
from fusewright.runtime import progress
from fusewright.torch import collector, passes
from fusewright.torch.aot import Untraceable, compile_ahead
from fusewright.torch.options import Options, parse
from fusewright.torch.rehearsal import rehearse
from fusewright.torch.report import Fallback, Listener, describe, log
from fusewright.torch.unfused import claim_unfused
from fusewright.torch.written_out import fuse_attention


def _eager_first(module: fx.GraphModule, then: Callable[[Callable[..., Any]], Any]) -> Callable[..., Any]:
    """Runs the graph in eager until a call has passed, and from there on what `then` makes of that function."""
    chosen = eager = fx.GraphModule(module, passes.copied(module.graph)).forward
    following = functools.cache(lambda: then(eager))

    def run(*args: Any) -> Any:
        nonlocal chosen
        result, chosen = chosen(*args), following()
        return result

    return run


def _with_warning(reason: str, eager: Callable[..., Any]) -> Callable[..., Any]:
    log.warning("a whole graph runs in PyTorch. %s", reason)
    return eager


@progress.working()
@collector.paused()
def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], options: Options, listener: Listener | None) -> Any:
    def tell(kind: str, parts: Sequence[Plan | Fallback]) -> None:
        if log.isEnabledFor(logging.INFO):
            log.info("%s", describe(kind, parts))
        if listener:
            listener(kind, parts)

    doubts = rehearse(module.graph)
    passes.keep_resampling_whole(module.graph)
    claim_unfused(module, options.calls_libraries, options.eager_random)
    if options.fuse_attention:
        fuse_attention(module, options.eager_random)
    # A listener may ask a plan for more than the cache keeps.
    settings = Settings(options.tune, options.batch_invariant, None if listener else f"torch {torch.__version__}")
    try:
        compiled = compile_ahead(module, inputs, options, settings, tell)
    except Untraceable as refusal:  # eager either runs it, or rejects it in its own words
        reason = str(refusal)
        tell("uncompiled", [Fallback("the whole graph", reason)])
        return _eager_first(module, functools.partial(_with_warning, reason))
    if not doubts:
        return compiled
    reason = "eager may reject it, so its graph runs there until a call has passed."
    tell("rehearsed", [Fallback(name, reason) for name in doubts])
    return _eager_first(module, lambda _: compiled)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """Compile an FX graph, as Dynamo or `make_fx` gives it. The result takes the graph's inputs.

    With `options={"eager_random": True}`, dropout runs in PyTorch and so draws exactly eager's numbers.
    The options "tune", which `mode="max-autotune"` also sets, and "batch_invariant" are those of `fw.jit`.
    With "library_calls" off, every matmul, convolution and attention is ours, even where PyTorch's would be quicker.
    With "fuse_attention", a softmax between two matmuls becomes an attention, which rounds in other places.
    With "cuda_graphs", which `mode="reduce-overhead"` sets, calls whose sizes repeat are replayed as CUDA graphs.
    """
    return compile_graph(module, example_inputs, parse(options, mode), None)
