"""Sees through the copies that repeat each KV head for its query heads, as `repeat_kv` and `repeat_interleave` make."""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusewright.torch.fx_utils import insert_call

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default)
_BETWEEN = (aten.transpose.int, aten._to_copy.default, aten.expand.default, aten.unsqueeze.default)


def _shape(node: fx.Node) -> tuple[object, ...]:
    return tuple(node.meta["val"].shape)


def _is_shaped(node: fx.Node, shape: tuple[object, ...]) -> bool:
    return bool(statically_known_true(sym_eq(_shape(node), shape)))


def _unrepeated(node: fx.Node, before: fx.Node) -> fx.Node | None:
    """[batch, heads, rows, columns] with each run of equal heads as one head, or None if it has no such runs."""
    if node.target not in (*_RESHAPES, *_COPIES, *_BETWEEN):
        return None
    source = node.args[0]
    if node.target in _COPIES:
        return _unrepeated(source, before)
    keeps_heads = node.target is aten.transpose.int and all(axis % 4 > 1 for axis in node.args[1:])
    if keeps_heads or node.target is aten._to_copy.default:
        found = _unrepeated(source, before)
        return found and insert_call(before, node.target, found, *node.args[1:], **node.kwargs)
    if node.target not in _RESHAPES:
        return None
    while source.target in _COPIES:
        source = source.args[0]
    if source.target is not aten.expand.default or len(_shape(source)) != 5:
        return None
    (batch, heads, group, rows, columns), single = source.meta["val"].shape, source.args[0]
    if _is_shaped(single, (batch, heads, 1, rows, columns)) and _is_shaped(node, (batch, heads * group, rows, columns)):
        is_unsqueezed = single.target is aten.unsqueeze.default and single.args[1] % 5 == 2
        return single.args[0] if is_unsqueezed else insert_call(before, aten.select.int, single, 2, 0)
    return None


def _erase_unused(node: fx.Node) -> None:
    while not node.users and node.op == "call_function" and node.target in (*_RESHAPES, *_COPIES, *_BETWEEN):
        source = node.args[0]
        node.graph.erase_node(node)
        node = source


def read_grouped_heads(attention: fx.Node, position: int) -> None:
    """Gives an op its keys, which are at this position, and the values after them, without their repeated heads."""
    repeated = attention.args[position : position + 2]
    keys, values = (_unrepeated(x, attention) for x in repeated)
    if keys and values and statically_known_true(keys.meta["val"].shape[1] == values.meta["val"].shape[1]):
        attention.args = (*attention.args[:position], keys, values, *attention.args[position + 2 :])
    for node in dict.fromkeys(filter(None, (*repeated, keys, values))):
        _erase_unused(node)
