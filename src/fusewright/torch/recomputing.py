"""Values that a backward pass gets copies of, which the minimum cut is then free to compute there and not save."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.torch import library
from fusewright.torch.editing import added
from fusewright.torch.lowering import registry

aten = torch.ops.aten


def _backward_users(node: fx.Node) -> list[fx.Node]:
    """Those that would fuse with the copy. If any would not, the value is better saved."""
    users = [user for user in node.users if user.meta.get("partitioner_tag") == "is_backward"]
    fuse = all(registry.find(user.target) and not (user.target.is_view or library.is_product(user)) for user in users)
    return users if fuse and "recompute" not in node.meta else []


def _widened(cast: fx.Node, before: fx.Node) -> fx.Node | None:
    old, new = cast.args[0].meta["val"], cast.meta["val"]
    is_wider = new.itemsize > old.itemsize and new.device == old.device
    return added(before, cast.target, *cast.args, **cast.kwargs) if is_wider else None


def _normalised(y: fx.Node, before: fx.Node) -> fx.Node | None:
    """A batch norm's or a group norm's result, from its input and its statistics, which are saved anyway."""
    norm, position = y.args
    is_batch = norm.target is aten._native_batch_norm_legit_functional.default and norm.args[5]
    if position or not (is_batch or norm.target is aten.native_group_norm.default):
        return None
    (x, weight, bias, *_), items = norm.args, {item.args[1]: item for item in norm.users}
    shape = y.meta["val"].shape
    if not {1, 2} <= items.keys() or items[1].meta["val"].itemsize < 4 or not all(type(n) is int for n in shape):
        return None

    def op(target: Any, *args: Any, **options: Any) -> fx.Node:
        return added(before, target, *args, **options)

    def by_channel(value: fx.Node) -> fx.Node:
        if value.meta["val"].ndim == 2:  # a number for each group of each sample
            spread = op(aten.unsqueeze.default, value, 2)
            spread = op(aten.expand.default, spread, [-1, -1, shape[1] // norm.args[6]])
            value = op(aten.clone.default, spread, memory_format=torch.contiguous_format)
        return op(aten.view.default, value, [-1, shape[1], *[1] * (len(shape) - 2)])

    mean, scale = by_channel(items[1]), by_channel(items[2])
    scale = scale if weight is None else op(aten.mul.Tensor, scale, by_channel(weight))
    centred = op(aten.sub.Tensor, x, mean)
    if bias is None:
        wide = op(aten.mul.Tensor, centred, scale)
    else:
        wide = op(aten.addcmul.default, by_channel(bias), centred, scale)
    return op(aten._to_copy.default, wide, dtype=y.meta["val"].dtype)


_COPIES: Sequence[tuple[Any, Callable[[fx.Node, fx.Node], fx.Node | None]]] = (
    (operator.getitem, _normalised),
    (aten._to_copy.default, _widened),
)


def offer_copies(joint: fx.Graph) -> None:
    for clone in joint.find_nodes(op="call_function", target=aten.clone.default):  # from before an op in place
        if clone.args[0].target is operator.getitem and not clone.kwargs:
            for user in _backward_users(clone):
                user.replace_input_with(clone, clone.args[0])
    for target, copy_of in _COPIES:
        for node in joint.find_nodes(op="call_function", target=target):
            users = _backward_users(node) if node.meta.get("partitioner_tag") == "is_forward" else []
            if users and (copy := copy_of(node, min(users))):
                for user in users:
                    user.replace_input_with(node, copy)
