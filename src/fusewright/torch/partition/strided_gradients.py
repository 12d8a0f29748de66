"""Turns the gradient of an `as_strided` that takes each element once into a reshape.

Autograd scatters that gradient into a flat buffer of zeros, and views the buffer again. PyTorch's global average
pooling restrides a channels-last result, so this occurs in many convolutional networks.
"""

import math
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.torch.fx_utils import insert_call, named_arguments, without_new_guards
from fusewright.torch.metadata import mapped

aten = torch.ops.aten


def _memory_order(node: fx.Node, buffer: fx.Node) -> list[int] | None:
    """The axes of the node's layout from outermost to innermost, if it covers the buffer exactly once."""
    given = named_arguments(node)
    sizes, strides = mapped(lambda x: x.meta["val"], (given["size"], given["stride"]), fx.Node)
    order = [axis for axis, size in enumerate(sizes) if statically_known_true(size == 1)]
    inner: list[int] = []
    while rest := [axis for axis in range(len(sizes)) if axis not in (*order, *inner)]:
        step = math.prod(sizes[axis] for axis in inner)
        fitting = [axis for axis in rest if statically_known_true(strides[axis] == step)]
        if not fitting:
            return None
        inner.insert(0, fitting[0])
    covers = statically_known_true(math.prod(sizes) == buffer.meta["val"].numel())
    return order + inner if covers and given["storage_offset"] in (None, 0) else None


def _replace(node: fx.Node, start: fx.Node, *steps: tuple[Any, Any]) -> fx.Node:
    """Replaces the node with a chain of ops, each given with its argument."""
    with node.meta["val"].fake_mode, without_new_guards(node.meta["val"]):
        for target, argument in steps:
            start = insert_call(node, target, start, argument)
    node.replace_all_uses_with(start)
    node.graph.erase_node(node)
    return start


def reshape_strided_gradients(graph: fx.Graph) -> None:
    zeros = graph.find_nodes(op="call_function", target=aten.new_zeros.default)
    buffers = [node for node in zeros if node.meta["val"].ndim == 1]
    for buffer in buffers:
        for user in list(buffer.users):
            is_strided = user.target in (aten.as_strided.default, aten.as_strided_scatter.default)
            order = _memory_order(user, buffer) if is_strided and user.args[0] is buffer else None
            if order is None:
                continue
            if user.target is aten.as_strided.default:
                in_order, back = (
                    [user.args[1][axis] for axis in order],
                    sorted(range(len(order)), key=order.__getitem__),
                )
                _replace(user, buffer, (aten.view.default, in_order), (aten.permute.default, back))
            elif user.args[1].meta["val"].dtype == buffer.meta["val"].dtype:
                steps = (aten.permute.default, order), (aten.view_copy.default, [-1])
                buffers.append(_replace(user, user.args[1], *steps))
