"""Finds which nodes of an ATen graph share memory, and which ones write to it."""

import operator
from typing import Any

import torch
from torch import fx

from fusewright.fusion.ordering import reached
from fusewright.torch.fx_utils import named_arguments
from fusewright.torch.metadata import leaves

aten = torch.ops.aten
_UNMARKED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
#: The key in the meta of a higher-order op that writes to operands. It has their positions among the op's nodes.
WRITTEN_OPERANDS = "fusewright_written_operands"


def shares_memory(target: Any) -> bool:
    return bool(getattr(target, "is_view", False)) or getattr(target, "overloadpacket", None) in _UNMARKED_VIEWS


def is_view(node: fx.Node) -> bool:
    """Whether the node shares the memory of its first argument."""
    return is_view(node.args[0]) if node.target is operator.getitem else shares_memory(node.target)


def base_of(node: fx.Node) -> fx.Node:
    """The node that this one is a view of, or else the node itself."""
    while is_view(node):
        node = node.args[0]
    return node


def aliases(node: fx.Node) -> set[fx.Node]:
    """The node and its views."""
    return reached([node], lambda alias: (user for user in alias.users if is_view(user) and user.args[0] is alias))


def alias_users(node: fx.Node) -> list[fx.Node]:
    """The users of the node and of its views. One that uses several of them is listed once for each."""
    return [user for alias in aliases(node) for user in alias.users]


def mutates(node: fx.Node) -> bool:
    is_mutable_op = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    return is_mutable_op or WRITTEN_OPERANDS in node.meta


def _written_arguments(call: fx.Node) -> list[Any]:
    if WRITTEN_OPERANDS in call.meta:
        return list(map(leaves(call.args, fx.Node).__getitem__, call.meta[WRITTEN_OPERANDS]))
    return [named_arguments(call)[name] for name in written_parameters(call.target._schema)]


def is_written(node: fx.Node) -> bool:
    """Whether an op writes to the node, or to a view of it."""
    written = list(map(_written_arguments, filter(mutates, alias_users(node))))
    return not aliases(node).isdisjoint(leaves(written, fx.Node))


def written_parameters(schema: Any) -> list[str]:
    return [arg.name for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
