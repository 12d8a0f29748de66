"""Following and adding nodes in the ATen graphs that AOTAutograd gives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher

from fusewright.torch.metadata import mapped

_ALIASES = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)


def copied(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def unaliased(node: fx.Node) -> fx.Node:
    while node.target in _ALIASES:
        node = node.all_input_nodes[0]
    return node


def real_users(node: fx.Node) -> list[fx.Node]:
    return [real for user in node.users for real in (real_users(user) if user.target in _ALIASES else [user])]


def insert_call(before: fx.Node, target: Any, *args: Any, **options: Any) -> fx.Node:
    """It belongs to the same pass as the node that it comes before, and has that node's annotations."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, options)
    tags = {name: value for name, value in before.meta.items() if name.startswith("partitioner") or name == "custom"}
    node.meta = tags | {"val": target(*mapped(lambda arg: arg.meta["val"], args, fx.Node), **options)}
    return node


@contextlib.contextmanager
def without_new_guards(value: Any) -> Iterator[None]:
    """For views of a fake tensor that tracing has taken already, and so has left the guards for."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(enable_python_dispatcher())
        if (shapes := value.fake_mode.shape_env) is not None:
            stack.enter_context(shapes.suppress_guards())
            stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
        yield
