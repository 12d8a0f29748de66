"""The wrappers around a program's `run`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._C import _len_torch_dispatch_stack
from torch._functorch._aot_autograd.runtime_wrappers import _AnalyzeCustomOpInputOutputMode
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from fusewright.torch.fx_utils import packet
from fusewright.torch.partition.bodies import nested_nodes
from fusewright.torch.partition.matmul_ops import CONVOLUTIONS, MATMULS, operands
from fusewright.torch.runtime.program import Run


def without_analysis_mode(run: Run) -> Run:
    """Leaves the dispatch mode in which AOTAutograd checks a first call. Under it, some ops ignore lazy conjugates."""

    def boxed(args: list[Any]) -> Any:
        if _len_torch_dispatch_stack() and isinstance(_get_current_dispatch_mode(), _AnalyzeCustomOpInputOutputMode):
            with _pop_mode_temporarily():
                return run(args)
        return run(args)

    vars(boxed)["_boxed_call"] = True  # AOTAutograd's name for taking a list
    return boxed


def following_tf32(graph: fx.Graph, is_backward: bool, build: Callable[[], Run]) -> Run:
    """Builds the program again when PyTorch's TF32 settings change.

    Dynamo guards the setting for matmuls, but not that for convolutions, and neither during a backward pass.
    """
    settings = {}
    for node in nested_nodes(graph):
        is_convolution = packet(node) in CONVOLUTIONS
        if is_convolution or (is_backward and packet(node) in MATMULS):
            operand = operands(node)[0].meta["val"]
            if operand.is_cuda and operand.dtype == torch.float32:
                settings[is_convolution] = torch.backends.cudnn.conv if is_convolution else torch.backends.cuda.matmul
    if not settings:
        return build()
    watched = list(settings.values())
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


def once_differentiable(run: Run) -> Run:
    """Makes a second derivative raise. If no saved tensor requires grad, torch 2.11 would take it for zero."""

    def backward(args: list[Any]) -> Any:
        if torch.is_grad_enabled():
            return _OnceDifferentiable.apply(torch.empty(0, requires_grad=True), run, args)
        return run(args)

    return backward
