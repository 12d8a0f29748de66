"""Which nodes of an ATen graph share memory, and which write to it."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
_UNMARKED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)


def shares_memory(target: Any) -> bool:
    return bool(getattr(target, "is_view", False)) or getattr(target, "overloadpacket", None) in _UNMARKED_VIEWS


def is_view(node: fx.Node) -> bool:
    """Whether it shares the memory of its first argument."""
    return is_view(node.args[0]) if node.target is operator.getitem else shares_memory(node.target)


def base_of(node: fx.Node) -> fx.Node:
    """What it is a view of, or itself."""
    while is_view(node):
        node = node.args[0]
    return node


def aliases(node: fx.Node) -> Iterator[fx.Node]:
    """The node and its views."""
    waiting = [node]
    while waiting:
        yield (alias := waiting.pop())
        waiting += (user for user in alias.users if is_view(user) and user.args[0] is alias)


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def written(node: fx.Node) -> list[fx.Node]:
    """The arguments that it writes to."""
    found: list[fx.Node] = []
    for position, parameter in enumerate(node.target._schema.arguments if mutates(node) else ()):
        if parameter.alias_info and parameter.alias_info.is_write:
            given = node.args[position] if position < len(node.args) else node.kwargs.get(parameter.name)
            fx.map_arg(given, found.append)
    return found


def is_written(node: fx.Node) -> bool:
    """Whether an op writes to it, or to a view of it."""
    return any(alias in written(user) for alias in aliases(node) for user in alias.users)
