"""The wrappers around a program's `run`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.runtime_wrappers import _AnalyzeCustomOpInputOutputMode
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from fusewright.torch.fx_utils import packet
from fusewright.torch.partition.bodies import nested_nodes
from fusewright.torch.partition.matmul_ops import CONVOLUTIONS, MATMULS, operands
from fusewright.torch.runtime.host_code import Run


def outside_analysis_mode(run: Run, args: list[Any]) -> Any:
    """Leaves the dispatch mode in which AOTAutograd checks a first call. Under it, some ops ignore lazy conjugates."""
    if isinstance(_get_current_dispatch_mode(), _AnalyzeCustomOpInputOutputMode):
        with _pop_mode_temporarily():
            return run(args)
    return run(args)


def tf32_settings() -> dict[str, Any]:
    return {"matmul": torch.backends.cuda.matmul, "convolution": torch.backends.cudnn.conv}


def unguarded_tf32(graph: fx.Graph, is_backward: bool) -> list[str]:
    """The names of the `tf32_settings` that the graph depends on, and that may change unnoticed.

    Dynamo guards the setting for matmuls, but not that for convolutions, and neither during a backward pass.
    """
    names = set()
    for node in nested_nodes(graph):
        is_convolution = packet(node) in CONVOLUTIONS
        if is_convolution or (is_backward and packet(node) in MATMULS):
            operand = operands(node)[0].meta["val"]
            if operand.is_cuda and operand.dtype == torch.float32:
                names.add("convolution" if is_convolution else "matmul")
    return sorted(names)


def following_tf32(names: Sequence[str], build: Callable[[], Run]) -> Run:
    """Builds the program again when one of the named `tf32_settings` changes."""
    if not names:
        return build()
    watched = [tf32_settings()[name] for name in names]
    programs = {tuple(x.fp32_precision for x in watched): build()}

    def run(args: list[Any]) -> Any:
        precisions = tuple([x.fp32_precision for x in watched])
        if precisions not in programs:
            programs[precisions] = build()
        return programs[precisions](args)

    return run


class _OnceDifferentiable(torch.autograd.Function):  # type: ignore[misc]
    """A backward pass whose results cannot be differentiated."""

    @staticmethod
    def forward(_context: Any, _anchor: Any, run: Run, args: list[Any]) -> Any:
        return tuple(run(args))

    @staticmethod
    def backward(*_: Any) -> Any:
        raise RuntimeError("torch.compile with aot_autograd does not currently support double backward")


def outside_autocast(run: Run) -> Run:
    """Runs a graph with autocast off. AOTAutograd does that only if autocast was on while it compiled."""

    def call(args: list[Any]) -> Any:
        if not torch._C._is_any_autocast_enabled():
            return run(args)
        with torch._C._DisableAutocast():
            return run(args)

    return call


def without_grad(run: Run) -> Run:
    def call(args: list[Any]) -> Any:
        if not torch.is_grad_enabled():
            return run(args)
        torch._C._set_grad_enabled(False)
        try:
            return run(args)
        finally:
            torch._C._set_grad_enabled(True)

    return call


def once_differentiable(run: Run) -> Run:
    """Makes a second derivative raise. If no saved tensor requires grad, torch 2.11 would take it for zero."""

    def backward(args: list[Any]) -> Any:
        if torch.is_grad_enabled():
            return _OnceDifferentiable.apply(torch.empty(0, requires_grad=True), run, args)
        return run(args)

    return backward
