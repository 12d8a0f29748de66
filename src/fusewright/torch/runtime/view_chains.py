"""Collapses a chain of views into one host call, which skips the dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusewright.torch import custom_ops
from fusewright.torch.aliasing import aliases, base_of, is_view, mutates
from fusewright.torch.partition.operator_support import OperatorSupport, Role

_reinterpret = torch._C._dynamo.guards._reinterpret_tensor


def _is_step(node: fx.Node, support: OperatorSupport) -> bool:
    return support.roles[node] is Role.INLINE and is_view(node) and len(node.all_input_nodes) == 1


def _may_be_untracked(node: fx.Node) -> bool:
    """Whether no write must be noticed through the view. A collapsed view has a version counter of its own."""
    root = base_of(node)

    def returned(x: fx.Node) -> int:
        return sum(user.op == "output" for alias in aliases(x) for user in alias.users)

    if any(mutates(user) for alias in aliases(node) for user in alias.users):
        return False
    is_own = root.op == "call_function" and not mutates(root)
    return not returned(node) or (is_own and returned(root) == 1)


def collapse_views(node: fx.Node, support: OperatorSupport) -> tuple[fx.Node, Callable[[Any], Any]] | None:
    """The node at the start of the chain, and a function that makes the view from it. None if that is not safe."""
    chain, base = list[fx.Node](), node
    while _is_step(base, support):
        chain.insert(0, base)
        base = base.args[0]
    old, new = base.meta.get("val"), node.meta.get("val")
    if not chain or not (torch.is_tensor(old) and torch.is_tensor(new) and old.dtype == new.dtype):
        return None
    numbers = [n for x in (old, new) for n in (*x.shape, *x.stride(), x.storage_offset())]
    if not all(type(n) is int for n in numbers) or not old.numel() or not _may_be_untracked(node):
        return None
    shape, strides = old.shape, old.stride()
    layout = tuple(new.shape), new.stride(), new.storage_offset() - old.storage_offset()
    if old.untyped_storage()._cdata != new.untyped_storage()._cdata or layout[2] < 0:
        return None
    steps = [(custom_ops.fastest_callable(x.target), x.args[1:], dict(x.kwargs)) for x in chain]

    def view(x: Any) -> Any:
        if x.stride() == strides and x.shape == shape:
            return _reinterpret(x, *layout)
        for function, args, kwargs in steps:
            x = function(x, *args, **kwargs)
        return x

    return base, view
