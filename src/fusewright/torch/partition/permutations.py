"""Turns a scatter by a permutation into a gather by its inverse, which fuses with its readers and cannot collide.

A mixture of experts sorts its tokens and then undoes the sort, and the backward pass of each gather is such a scatter.
The indices that `sort` gives are known to be a permutation, and so is the inverse that a program builds from them.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusewright.torch.fx_utils import insert_call, named_arguments, packet, unaliased

aten = torch.ops.aten


class _RowScatter(NamedTuple):
    index: fx.Node
    rows: fx.Node
    adds: bool


def _row_scatter(node: fx.Node) -> _RowScatter | None:
    """The arguments of an op that writes or adds slices along its first axis."""
    if node.target is aten.index_put.default and len(node.args[1]) == 1:
        return _RowScatter(unaliased(node.args[1][0]), node.args[2], named_arguments(node)["accumulate"])
    is_plain = node.target is aten.index_copy.default or (node.target is aten.index_add.default and not node.kwargs)
    if is_plain and node.args[1] == 0:
        return _RowScatter(unaliased(node.args[2]), node.args[3], node.target is aten.index_add.default)
    return None


def _is_sort_order(node: fx.Node) -> bool:
    is_indices = node.target is operator.getitem and packet(node.args[0]) is aten.sort and node.args[1] == 1
    return bool(is_indices and node.meta["val"].ndim == 1)


def _replaces_every_row(node: fx.Node, scatter: _RowScatter) -> bool:
    """Whether the result has one row for each index, and is as a gather of the rows would be."""
    result, index, rows = (x.meta["val"] for x in (node, scatter.index, scatter.rows))
    row_major = torch.empty_like(rows, memory_format=torch.contiguous_format)
    pairs = (result.shape, rows.shape), (result.stride(), row_major.stride()), (result.shape[:1], index.shape)
    is_alike = result.dtype == rows.dtype and result.device == rows.device == index.device
    return is_alike and all(statically_known_true(sym_eq(*pair)) for pair in pairs)


def _inserted(before: fx.Node, target: Any, *args: Any, **options: Any) -> fx.Node:
    """Inserts a call, which is checkpointed if the node that it precedes is."""
    with before.meta["val"].fake_mode:
        made = insert_call(before, target, *args, **options)
    made.meta |= {name: before.meta[name] for name in ("recompute", "ac_graph_id") if name in before.meta}
    return made


def _inverse(order: fx.Node, before: fx.Node) -> fx.Node:
    value = order.meta["val"]
    length = value.shape[0] if isinstance(value.shape[0], int) else insert_call(before, aten.sym_size.int, order, 0)
    positions = _inserted(before, aten.arange.default, length, device=value.device)
    return _inserted(before, aten.index_put.default, order, [order], positions)


def gather_by_inverses(graph: fx.Graph) -> None:
    inverses: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        scatter = _row_scatter(node)
        is_permuted = scatter and (scatter.index in inverses or _is_sort_order(scatter.index))
        if not (scatter and is_permuted and _replaces_every_row(node, scatter)):
            continue
        order, rows, adds = scatter
        if rows.target is aten.arange.default and rows.meta["val"].dtype == torch.int64 and not adds:
            inverses.setdefault(order, node)  # the program builds the inverse itself
            inverses[node] = order
            continue
        if order not in inverses:
            inverses[order] = _inverse(order, node)
        gathered = _inserted(node, aten.index_select.default, rows, 0, inverses[order])
        node.replace_all_uses_with(_inserted(node, aten.add.Tensor, node.args[0], gathered) if adds else gathered)
        graph.erase_node(node)
