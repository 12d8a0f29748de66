"""Helpers for following and inserting nodes in FX graphs."""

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


def held_tensors(module: fx.GraphModule) -> tuple[Any, ...]:
    """The module's parameters and buffers, which AOTAutograd takes for its graph's first inputs."""
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return tuple(x for _, x in named)


def packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def unaliased(node: fx.Node) -> fx.Node:
    while node.target in _ALIASES:
        node = node.all_input_nodes[0]
    return node


def real_users(node: fx.Node) -> list[fx.Node]:
    return [real for user in node.users for real in (real_users(user) if user.target in _ALIASES else [user])]


def named_arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by the names in its schema, with the defaults filled in."""
    defaults = {parameter.name: parameter.default_value for parameter in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def is_random(node: fx.Node) -> bool:
    """Whether the op draws random numbers. Attention has the tag of random ops even without dropout."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_tagged and named_arguments(node).get("dropout_p") != 0


def insert_traced(before: fx.Node, value: Any, target: Any, /, *args: Any, **options: Any) -> fx.Node:
    """Inserts a call before a node. `value` is its fake result."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, options)
    node.meta["val"] = value
    if "stack_trace" in before.meta:
        node.meta["stack_trace"] = before.meta["stack_trace"]
    return node


def insert_call(before: fx.Node, target: Any, /, *args: Any, **options: Any) -> fx.Node:
    """Traces and inserts a call before a node. It gets that node's annotations, and so belongs to the same pass."""
    value = target(*mapped(lambda arg: arg.meta["val"], args, fx.Node), **options)
    node = insert_traced(before, value, target, *args, **options)
    tags = {name: tag for name, tag in before.meta.items() if name.startswith("partitioner") or name == "custom"}
    node.meta |= tags
    return node


@contextlib.contextmanager
def without_new_guards(value: Any) -> Iterator[None]:
    """A context for repeating a view of a fake tensor. Tracing took the view before, and left its guards then."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(enable_python_dispatcher())
        if (shapes := value.fake_mode.shape_env) is not None:
            stack.enter_context(shapes.suppress_guards())
            stack.enter_context(shapes.ignore_fresh_unbacked_symbols())
        yield
