"""Lets AOTAutograd trace the backward pass of a `while_loop`, which reads its iteration counter with `item`."""

import contextlib
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._guards import TracingContext


def allowing_counters(module: fx.GraphModule) -> contextlib.AbstractContextManager[Any]:
    """Without this context, that works only under `fullgraph=True` or `capture_scalar_outputs`."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    has_loop = any(graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop) for graph in graphs)
    context = TracingContext.try_get()
    if not has_loop or context is None or context.fake_mode is None:
        return contextlib.nullcontext()
    return mock.patch.object(context.fake_mode, "allow_scalar_outputs", True, create=True)
