"""Finds scatters at the indices that a sort gave. Those are distinct and in range, so they need no table or check.

The backward pass of every sort and selection is such a scatter. It is found in the joint graph, since the backward
graph gets the indices as an input.
"""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusewright.torch import custom_ops
from fusewright.torch.aliasing import base_of
from fusewright.torch.fx_utils import packet, unaliased

aten = torch.ops.aten


def _sorted_axis(index: fx.Node) -> tuple[int, Any] | None:
    """The axis and its length, if the node is the indices of a sort or a top-k."""
    if index.target is not operator.getitem or index.args[1] != 1:
        return None
    sort = index.args[0]
    if packet(sort) not in (aten.sort, aten.topk) or not (shape := sort.args[0].meta["val"].shape):
        return None
    position = 2 if packet(sort) is aten.topk else 1
    dim = sort.args[position] if position < len(sort.args) else sort.kwargs.get("dim", -1)
    return dim % len(shape), shape[dim]


def _as_scatter(node: fx.Node) -> Any:
    """The node's arguments as those of `aten.scatter`, or None."""
    if node.target is aten.scatter.src:
        return node.args
    accumulates = len(node.args) > 3 and node.args[3]
    if node.target is aten.index_put.default and len(node.args[1]) == 1 and not accumulates:
        x, (index,), values = node.args[:3]
        return (x, 0, index, values) if index.meta["val"].ndim == 1 else None
    return None


def mark_distinct_scatters(graph: fx.Graph) -> None:
    """It leaves alone what eager might reject, and any scatter into an input, which may become a write in place."""
    for node in graph.nodes:
        if not (args := _as_scatter(node)) or not (found := _sorted_axis(unaliased(args[2]))):
            continue
        (axis, length), (x, index, values) = found, (args[at].meta["val"] for at in (0, 2, 3))
        if x.ndim <= axis or args[1] % x.ndim != axis or base_of(args[0]).op == "placeholder":
            continue
        shape = (*x.shape[:axis], index.shape[axis], *x.shape[axis + 1 :])
        wanted = shape if node.target is aten.scatter.src else shape[:1]
        fits = sym_eq((x.shape[axis], tuple(index.shape), tuple(values.shape)), (length, wanted, shape))
        if statically_known_true(fits) and x.dtype == values.dtype and x.device == values.device == index.device:
            node.target, node.args = custom_ops.SCATTER_DISTINCT, (args[0], axis, *args[2:])
