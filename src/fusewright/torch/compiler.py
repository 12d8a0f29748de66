"""The back end's entry point. It rewrites Dynamo's graph, and then compiles it or leaves it to eager."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import SkipFrame

from fusewright.api.specializations import Settings
from fusewright.ir.errors import ArgumentError
from fusewright.torch import contexts
from fusewright.torch.aot import Compiled, Untraceable, compile_with_autograd, is_precompiling
from fusewright.torch.capture import calls, foreach, pytrees, signed_zeros
from fusewright.torch.capture.attention_pattern import fuse_attention
from fusewright.torch.capture.call_validation import validate_calls
from fusewright.torch.capture.flex_attention import replace_flex_attention
from fusewright.torch.capture.logcumsumexp import widen_logcumsumexp
from fusewright.torch.capture.sdpa_math import replace_math_sdpa
from fusewright.torch.capture.stale_parameters import refusing_stale_parameters
from fusewright.torch.capture.subclass_guards import guard_subclass_attributes
from fusewright.torch.capture.views_or_copies import pin_views_and_copies
from fusewright.torch.fx_utils import copied
from fusewright.torch.options import Options, parse
from fusewright.torch.report import Fallback, Listener, Parts, log, log_parts
from fusewright.torch.runtime.interface import Diversions

_LERP_OVERLAPS = (
    "the tensors that torch._foreach_lerp_ writes overlap other inputs, and Dynamo has rewritten it into ops that "
    "would read their old values. Pass separate tensors, or call it outside the compiled function."
)
_NEW_OVERLAP = "An input that the graph writes shares memory with other inputs differently than when it was compiled."


def _in_eager(module: fx.GraphModule) -> Callable[..., Any]:
    """A function that runs the graph as it is. Its code is generated when it is first called."""
    forward = functools.cache(lambda: fx.GraphModule(module, copied(module.graph)).forward)
    return lambda *args: forward()(*args)


def _with_warning(eager: Callable[..., Any], reason: str) -> Callable[..., Any]:
    """Runs the graph in eager, and logs the reason after the first call that succeeds."""
    warn_once = functools.cache(lambda: log.warning("a whole graph runs in PyTorch. %s", reason))

    def run(*args: Any) -> Any:
        results = eager(*args)
        warn_once()
        return results

    return run


class _EagerFirst:
    """Runs the graph in eager until one call has succeeded, and compiled from then on."""

    def __init__(self, eager: Callable[..., Any], compiled: Callable[..., Any]) -> None:
        self._chosen, self._compiled = eager, compiled

    def run(self, *args: Any) -> Any:
        results, self._chosen = self._chosen(*args), self._compiled
        return results

    def why_not_saved(self) -> str | None:
        return None if self._chosen is self._compiled else "eager may reject one of its calls, and none has passed yet."


def _for_caller(
    function: Callable[..., Any], compiled: Compiled | None, why_not_saved: Callable[[], str | None]
) -> Callable[..., Any]:
    """The function itself, unless `aot_compile` is waiting for it."""
    if not is_precompiling():
        return function
    from fusewright.torch.saved.precompiled import Precompiled  # on first use, to keep the back end's import short

    return Precompiled(function, compiled, why_not_saved)


def _refuse_overlapping_lerp(*_: Any) -> None:
    raise ArgumentError(_LERP_OVERLAPS)


@contexts.compiling()
def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], options: Options, listener: Listener | None) -> Any:
    def report(kind: str, parts: Parts) -> None:
        log_parts(kind, parts)
        if listener:
            listener(kind, parts)

    signed_zeros.guard_signs()
    guard_subclass_attributes()
    lerps = foreach.rewritten_lerps(module.graph)
    if any(map(foreach.lerp_overlaps, lerps)):
        log.warning("a function runs in PyTorch, since %s", _LERP_OVERLAPS)
        raise SkipFrame(_LERP_OVERLAPS)
    replace_flex_attention(module)
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]  # checkpoints are subgraphs
    for part in parts:
        calls.restore_calls(part.graph)
    suspects = validate_calls(module.graph)
    for part in parts:
        foreach.order_updates(part.graph)
        pin_views_and_copies(part.graph)
        widen_logcumsumexp(part.graph)
        replace_math_sdpa(part.graph, options)
    if options.fuse_attention:
        fuse_attention(module.graph, options.eager_random)
    for part in parts:
        part.recompile()
    # Plans from the disk cache lack details that a listener may ask for, so a listener turns that cache off.
    build = f"torch {torch.__version__} {torch.backends.cpu.get_cpu_capability()}"  # packed layouts depend on both
    settings = Settings(options.tune, options.batch_invariant, None if listener else build)
    eager = _in_eager(module)
    overlapping = _refuse_overlapping_lerp if lerps else _with_warning(eager, _NEW_OVERLAP)
    try:
        compiled = compile_with_autograd(module, inputs, options, settings, report, Diversions(eager, overlapping))
    except Untraceable as refusal:  # eager either runs it, or raises its own error
        reason = str(refusal)
        report("uncompiled", [Fallback("the whole graph", reason)])
        return _for_caller(_with_warning(eager, reason), None, lambda: reason)
    function = refusing_stale_parameters(compiled.function, module.graph, inputs)
    if not suspects:
        return _for_caller(function, compiled, lambda: None)
    reason = "eager may reject it, so its graph runs there until a call has passed."
    report("unvalidated", [Fallback(name, reason) for name in suspects])
    first = _EagerFirst(eager, function)
    return _for_caller(first.run, compiled, first.why_not_saved)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """Compile an FX graph, as Dynamo or `make_fx` gives it. The result takes and returns what the graph does.

    With `options={"eager_random": True}`, dropout runs in PyTorch and so draws exactly eager's numbers.
    The options "tune", which `mode="max-autotune"` also sets, and "batch_invariant" are those of `fw.jit`.
    With "library_calls" off, every matmul, convolution and attention is ours, even where PyTorch's would be faster.
    With it on, cuBLAS and cuDNN take the matmuls and convolutions on sm_90 too.
    With "fuse_attention", a softmax between two matmuls becomes an attention, which rounds in other places.
    With "cuda_graphs", which `mode="reduce-overhead"` sets, calls whose sizes repeat are replayed as CUDA graphs.
    """
    compile_flat = functools.partial(compile_graph, options=parse(options, mode), listener=None)
    if pytrees.is_flat(module.graph):
        return compile_flat(module, example_inputs)
    return pytrees.through_flat(module, example_inputs, compile_flat)
