"""Custom ops that write to their arguments, which AOTAutograd wraps so that they get copies of those.

`auto_functionalized` takes the written tensors themselves. `auto_functionalized_v2` takes their bases, with each view
described in keyword arguments. Both return the op's own results, and then the new value of each tensor or base.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._prims_common import clone_preserve_strides

from fusewright.torch.fx_utils import without_new_guards
from fusewright.torch.metadata import mapped
from fusewright.torch.partition.symbolic_sizes import InputSizes

aten = torch.ops.aten
_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2")
_BASES = "_all_bases"


class Result(NamedTuple):
    """The new value of a tensor that a call writes."""

    call: fx.Node
    path: tuple[int, ...]  # its position among the call's results, and then in a list of tensors
    operand: fx.Node  # the old value


def _is_wrapper(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.HigherOrderOperator) or node.target.name() not in _WRAPPERS:
        return False
    return isinstance(node.args[0], torch._ops.OpOverload)


def _written_names(call: fx.Node) -> list[str]:
    return [arg.name for arg in call.args[0]._schema.arguments if arg.alias_info and arg.alias_info.is_write]


def _written(call: fx.Node) -> dict[int, Any]:
    """Each tensor, list or None whose new value the call returns, by that value's position."""
    given = call.kwargs[_BASES] if _BASES in call.kwargs else [call.kwargs[name] for name in _written_names(call)]
    return dict(enumerate(given, start=len(call.meta["val"]) - len(given)))


def result_of(node: fx.Node) -> Result | None:
    path: list[int] = []
    while node.target is operator.getitem and len(path) < 2:
        node, position = node.args
        path.insert(0, position)
    if not path or not _is_wrapper(node):
        return None
    operand = _written(node).get(path[0])
    if operand is not None and len(path) > 1:
        operand = operand[path[1]]
    return Result(node, tuple(path), operand) if isinstance(operand, fx.Node) else None


def results(call: fx.Node) -> dict[fx.Node, Result]:
    """By the node that takes each from the call. Any other kind of node has none."""
    items = [item for user in call.users for item in (user, *user.users)] if _is_wrapper(call) else []
    found = {item: result_of(item) for item in items}
    return {item: result for item, result in found.items() if result is not None and result.call is call}


def _value(number: Any) -> Any:
    return number.meta["val"] if isinstance(number, fx.Node) else number


class _Call:
    """Puts the op itself in the place of its wrapper. Only tensors whose paths are not `in_place` are copied."""

    def __init__(self, call: fx.Node, in_place: Sequence[tuple[int, ...]], sizes: InputSizes) -> None:
        self._call, self._sizes, self._kwargs = call, sizes, dict(call.kwargs)

        def own(path: tuple[int, ...], given: Any) -> Any:
            if isinstance(given, list | tuple):
                return [own((*path, position), item) for position, item in enumerate(given)]
            is_kept = given is None or path in in_place
            return given if is_kept else self._added(given.meta["val"], clone_preserve_strides, given)

        self._written = {position: own((position,), given) for position, given in _written(call).items()}

    def _added(self, value: Any, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self._call.graph.inserting_before(self._call):
            node = self._call.graph.call_function(target, args, kwargs)
        node.meta["val"] = value
        return node

    def _less(self, number: Any, traced: Any) -> Any:
        """The difference as it was traced. The graph's own node may ask a real tensor for its offset."""
        difference = _value(number) - traced
        if isinstance(difference, int) or self._sizes.knows(difference):
            return self._sizes.computed(difference, self._call)
        return self._added(difference, operator.sub, number, self._sizes.computed(traced, self._call))

    def _view(self, prefix: str) -> fx.Node | None:
        """Its traced offset counts from the start of the storage, in which a later call's base may lie elsewhere."""
        fields = ("base_index", "alias", "size", "stride", "storage_offset", "slice_dim", "slice_start", "slice_end")
        index, _, size, stride, offset, dim, *bounds = (self._kwargs.pop(f"{prefix}_{name}", None) for name in fields)
        if index is None:
            return None
        base: fx.Node = list(self._written.values())[index]
        value = base.meta["val"]
        if offset is not None:
            start = self._added(value.storage_offset(), aten.sym_storage_offset.default, base)
            distance = self._less(offset, value.storage_offset())
            target, args = (
                aten.as_strided.default,
                (size, stride, self._added(_value(offset), operator.add, start, distance)),
            )
        elif dim is not None:
            skipped = value.storage_offset() // value.stride(dim)
            target, args = aten.slice.Tensor, (dim, *(self._less(n, skipped) for n in bounds))
        else:
            return base
        with without_new_guards(value):
            return self._added(target(value, *mapped(_value, args, fx.Node)), target, base, *args)

    def _argument(self, name: str) -> Any:
        if f"_{name}_length" not in self._kwargs:
            return self._view(f"_{name}")
        length = self._kwargs.pop(f"_{name}_length")
        return None if length is None else [self._view(f"_{name}_{position}") for position in range(length)]

    def replace(self) -> None:
        call, op, names = self._call, self._call.args[0], _written_names(self._call)
        has_bases = self._kwargs.pop(_BASES, None) is not None
        written = [self._argument(name) for name in names] if has_bases else self._written.values()
        kwargs = self._kwargs | dict(zip(names, written, strict=True))
        values = call.meta["val"][: min(self._written)]
        is_single = len(op._schema.returns) < 2
        direct = self._added(values[0] if is_single else tuple(values), op, **kwargs)
        for item in list(call.users):
            position = item.args[1]
            if position in self._written:
                _substitute(item, self._written[position])
            elif is_single:
                _substitute(item, direct)
            else:
                item.replace_input_with(call, direct)
        call.graph.erase_node(call)


def _substitute(node: fx.Node, new: Any) -> None:
    """`new` is a node, or a list of nodes for the items of `node`."""
    if isinstance(new, fx.Node):
        node.replace_all_uses_with(new)
    for item in list(node.users):
        _substitute(item, new[item.args[1]])
    node.graph.erase_node(node)


def unwrap(graph: fx.Graph, in_place: Sequence[Result]) -> None:
    """The calls that have these results write them straight into their operands."""
    paths: dict[fx.Node, list[tuple[int, ...]]] = {}
    for result in in_place:
        paths.setdefault(result.call, []).append(result.path)
    for call in sorted(paths):
        _Call(call, paths[call], InputSizes(graph)).replace()
