"""Turns a scatter by a permutation into a gather by its inverse, which fuses with its readers and cannot collide.

A mixture of experts sorts its tokens and then undoes the sort, and the backward pass of each gather is such a scatter.
The indices that `sort` gives are known to be a permutation, and so is the inverse that a program builds from them.
"""

import operator

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusewright.torch.fx_utils import insert_call, named_arguments, packet, unaliased

aten = torch.ops.aten


def _is_contiguous_as(node: fx.Node, other: fx.Node) -> bool:
    """Whether both are row-major, with one shape, dtype and device."""
    x, y = node.meta["val"], other.meta["val"]
    is_alike = (x.dtype, x.device) == (y.dtype, y.device) and statically_known_true(sym_eq(x.shape, y.shape))
    return bool(is_alike and x.is_contiguous())


def _scattered_rows(node: fx.Node) -> tuple[fx.Node, fx.Node, bool] | None:
    """For an op that writes as many rows as its result has: their indices, the rows, and whether it adds them."""
    if node.target is aten.index_put.default and len(node.args[1]) == 1:
        (index,), rows, adds = node.args[1], node.args[2], named_arguments(node)["accumulate"]
    elif node.target in (aten.index_copy.default, aten.index_add.default) and node.args[1] == 0:
        (index, rows), adds = node.args[2:], packet(node) is aten.index_add
    else:
        return None
    if named_arguments(node).get("alpha", 1) != 1 or not _is_contiguous_as(node, rows):
        return None
    is_whole = statically_known_true(sym_eq(index.meta["val"].shape, node.meta["val"].shape[:1]))
    return (unaliased(index), rows, adds) if is_whole and index.meta["val"].device == node.meta["val"].device else None


def _is_sort_order(node: fx.Node) -> bool:
    is_indices = node.target is operator.getitem and packet(node.args[0]) is aten.sort and node.args[1] == 1
    return bool(is_indices and node.meta["val"].ndim == 1)


def gather_by_inverses(graph: fx.Graph) -> None:
    inverses: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        if (found := _scattered_rows(node)) is None or not (found[0] in inverses or _is_sort_order(found[0])):
            continue
        order, rows, adds = found
        if rows.target is aten.arange.default and rows.meta["val"].dtype == torch.int64 and not adds:
            inverses.setdefault(order, node)
            inverses[node] = order
            continue
        if order not in inverses:
            value = order.meta["val"]
            length = len(value) if isinstance(value.shape[0], int) else insert_call(node, aten.sym_size.int, order, 0)
            with value.fake_mode:
                positions = insert_call(node, aten.arange.default, length, device=value.device)
            inverses[order] = insert_call(node, aten.index_put.default, order, [order], positions)
        gathered = insert_call(node, aten.index_select.default, rows, 0, inverses[order])
        node.replace_all_uses_with(insert_call(node, aten.add.Tensor, node.args[0], gathered) if adds else gathered)
        graph.erase_node(node)
