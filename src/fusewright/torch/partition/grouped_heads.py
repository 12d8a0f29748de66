"""Sees through the copies that repeat each KV head for its query heads, as `repeat_kv` and `repeat_interleave` make."""

import operator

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


def original(node: fx.Node) -> fx.Node:
    """The node of which this one is only a copy or an alias."""
    return original(node.args[0]) if node.target in _COPIES else node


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
        if found is None:
            return None
        new = insert_call(before, node.target, found, *node.args[1:], **node.kwargs)
        new.meta |= {name: node.meta[name] for name in node.meta.keys() & {"recompute", "ac_graph_id"}}
        return new
    if node.target not in _RESHAPES:
        return None
    source = original(source)
    if source.target is not aten.expand.default or len(_shape(source)) != 5:
        return None
    (batch, heads, group, rows, columns), single = source.meta["val"].shape, source.args[0]
    if _is_shaped(single, (batch, heads, 1, rows, columns)) and _is_shaped(node, (batch, heads * group, rows, columns)):
        is_unsqueezed = single.target is aten.unsqueeze.default and single.args[1] % 5 == 2
        return single.args[0] if is_unsqueezed else insert_call(before, aten.select.int, single, 2, 0)
    return None


def _erase_unused(node: fx.Node) -> None:
    while (
        not node.users
        and not node._erased
        and node.op == "call_function"
        and node.target in (*_RESHAPES, *_COPIES, *_BETWEEN)
    ):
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


def _path_to_sum(gradient: fx.Node) -> list[fx.Node] | None:
    """The nodes from a repeated operand's gradient to its sum over each group, if nothing else uses them."""
    path, (batch, _, *sides) = [gradient], _shape(gradient)
    while len(path[-1].users) == 1:
        (user,) = path[-1].users
        if user.target is aten.sum.dim_IntList and user.args[1:] == ([2], True) and not user.kwargs:
            is_by_groups = len(_shape(user)) == 5 and _is_shaped(user, (batch, _shape(user)[1], 1, *sides))
            return [*path, user] if is_by_groups else None
        widens = user.target is aten._to_copy.default and user.meta["val"].dtype == torch.float32
        if not widens and user.target not in (*_RESHAPES, *_COPIES):
            return None
        path.append(user)
    return None


def train_grouped_heads(backward: fx.Node) -> None:
    """As `read_grouped_heads`, for our backward op and its forward op. The kernel then sums each group's gradients."""
    saved = original(backward.args[1][1])
    if saved.target is not operator.getitem:
        return
    forward, repeated = saved.args[0], backward.args[4:6]
    items = [[user for user in backward.users if user.args[1] == position] for position in (1, 2)]
    paths = [path for own in items if len(own) == 1 and (path := _path_to_sum(own[0]))]
    if len(paths) < 2 or [*map(original, repeated)] != [*map(original, forward.args[2:4])]:
        return
    grouped = [_unrepeated(x, forward) for x in forward.args[2:4]]
    heads = _shape(paths[0][-1])[1]
    if all(x and statically_known_true(_shape(x)[1] == heads) for x in (*grouped, paths[1][-1])):
        repeated = (*repeated, *forward.args[2:4])
        forward.args = (*forward.args[:2], *grouped, *forward.args[4:])
        backward.args = (*backward.args[:4], *grouped, *backward.args[6:])
        for item, *between, total in paths:
            summed, dtype = total.meta["val"], item.meta["val"].dtype
            item.meta["val"] = backward.meta["val"][item.args[1]] = torch.empty_like(summed.squeeze(2), dtype=dtype)
            wide = (
                item if dtype == summed.dtype else insert_call(total, aten._to_copy.default, item, dtype=summed.dtype)
            )
            total.replace_all_uses_with(insert_call(total, aten.unsqueeze.default, wide, 2))
            for node in (total, *reversed(between)):
                node.graph.erase_node(node)
    for node in dict.fromkeys(filter(None, (*repeated, *grouped))):
        _erase_unused(node)
