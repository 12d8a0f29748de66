"""Keeps ops whose results are unused, because eager raises their errors all the same."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from fusewright.torch import custom_ops


@contextlib.contextmanager
def keeping_unused(module: fx.GraphModule) -> Iterator[None]:
    """A context in which each unused result in Dynamo's graph has a user that AOTAutograd will not remove."""
    graph, added = module.graph, []
    for node in list(graph.nodes):
        if node.op.startswith("call") and not node.users and type(node.meta.get("example_value")) is FakeTensor:
            with graph.inserting_after(node):
                added.append(graph.call_method("detach", (node,)))
            with graph.inserting_after(added[-1]):
                added.append(graph.call_function(custom_ops.DISCARD, (added[-1],)))
    module.recompile()
    try:
        yield
    finally:
        for node in reversed(added):
            graph.erase_node(node)
        module.recompile()
