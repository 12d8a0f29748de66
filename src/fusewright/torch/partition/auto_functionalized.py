"""Unwraps custom and higher-order ops that write to their arguments. AOTAutograd makes them write to copies.

`auto_functionalized` takes the written tensors themselves. `auto_functionalized_v2` takes their bases, with each view
described in keyword arguments. Both return the op's own results, and then the new value of each tensor or base.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._prims_common import clone_preserve_strides
from torch.utils import _pytree as pytree

from fusewright.torch.aliasing import WRITTEN_OPERANDS, written_parameters
from fusewright.torch.fx_utils import insert_traced, without_new_guards
from fusewright.torch.metadata import leaves, mapped
from fusewright.torch.partition.symbolic_sizes import InputSizes

aten = torch.ops.aten
_WRAPPERS = ("auto_functionalized", "auto_functionalized_v2")
_BASES = "_all_bases"
_SCHEMA = "fusewright_schema"


class Result(NamedTuple):
    """The new value of a tensor that a call writes."""

    call: fx.Node
    path: tuple[int, ...]  # its position among the call's results, and then in a list of tensors
    operand: fx.Node  # the old value


def _is_wrapper(node: fx.Node) -> bool:
    if not isinstance(node.target, torch._ops.HigherOrderOperator) or node.target.name() not in _WRAPPERS:
        return False
    return isinstance(node.args[0], torch._ops.OpOverload) or _SCHEMA in node.meta


def note_schema(module: fx.GraphModule, call: fx.Node) -> None:
    """Lets a wrapped higher-order op be unwrapped. Each of its calls has a schema of its own, among the constants."""
    call.meta[_SCHEMA] = pytree.tree_unflatten([], operator.attrgetter(call.kwargs["_op_schema"].target)(module)).schema


def _schema(call: fx.Node) -> Any:
    return call.meta[_SCHEMA] if _SCHEMA in call.meta else call.args[0]._schema


def _written(call: fx.Node) -> dict[int, Any]:
    """Each tensor, list or None whose new value the call returns, by that value's position."""
    names = written_parameters(_schema(call))
    given = call.kwargs[_BASES] if _BASES in call.kwargs else [call.kwargs[name] for name in names]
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
    """The call's new values, by the `getitem` node that extracts each. It is empty for any other kind of node."""
    items = [item for user in call.users for item in (user, *user.users)] if _is_wrapper(call) else []
    found = {item: result_of(item) for item in items}
    return {item: result for item, result in found.items() if result is not None and result.call is call}


def _value(number: Any) -> Any:
    return number.meta["val"] if isinstance(number, fx.Node) else number


class _Call:
    """Replaces a wrapper with the op itself. Written tensors are copied first, unless their paths are `in_place`."""

    def __init__(self, call: fx.Node, in_place: Sequence[tuple[int, ...]]) -> None:
        self._call, self._sizes, self._kwargs = call, InputSizes(call.graph), dict(call.kwargs)
        self._insert = functools.partial(insert_traced, call)

        def own(path: tuple[int, ...], given: Any) -> Any:
            if isinstance(given, list | tuple):
                return [own((*path, position), item) for position, item in enumerate(given)]
            is_kept = given is None or path in in_place
            return given if is_kept else self._insert(given.meta["val"], clone_preserve_strides, given)

        self._written = {position: own((position,), given) for position, given in _written(call).items()}

    def _difference(self, number: Any, traced: Any) -> Any:
        """`number - traced`, from the inputs' sizes if possible, since `number` may read a real tensor's offset."""
        difference = _value(number) - traced
        if isinstance(difference, int) or self._sizes.knows(difference):
            return self._sizes.computed(difference, self._call)
        return self._insert(difference, operator.sub, number, self._sizes.computed(traced, self._call))

    def _view(self, prefix: str) -> fx.Node | None:
        """Rebuilds a written view. Its traced offset is made relative to its base, which may lie elsewhere later."""
        fields = ("base_index", "alias", "size", "stride", "storage_offset", "slice_dim", "slice_start", "slice_end")
        index, _, size, stride, offset, dim, *bounds = (self._kwargs.pop(f"{prefix}_{name}", None) for name in fields)
        if index is None:
            return None
        base: fx.Node = list(self._written.values())[index]
        value = base.meta["val"]
        if offset is not None:
            start = self._insert(value.storage_offset(), aten.sym_storage_offset.default, base)
            distance = self._difference(offset, value.storage_offset())
            moved = self._insert(_value(offset), operator.add, start, distance)
            target, args = aten.as_strided.default, (size, stride, moved)
        elif dim is not None:
            skipped = value.storage_offset() // value.stride(dim)
            target, args = aten.slice.Tensor, (dim, *(self._difference(n, skipped) for n in bounds))
        else:
            return base
        with without_new_guards(value):
            return self._insert(target(value, *mapped(_value, args, fx.Node)), target, base, *args)

    def _argument(self, name: str) -> Any:
        if f"_{name}_length" not in self._kwargs:
            return self._view(f"_{name}")
        length = self._kwargs.pop(f"_{name}_length")
        return None if length is None else [self._view(f"_{name}_{position}") for position in range(length)]

    def _higher_order_call(self, value: Any, kwargs: Mapping[str, Any], written: Any) -> fx.Node:
        """A higher-order op takes no keywords, and its schema has a parameter for each item of its lists."""
        schema = _schema(self._call)
        args = [kwargs[parameter.name] for parameter in schema.arguments]
        if schema.tree_spec is not None:
            args, _ = pytree.tree_unflatten(args, schema.tree_spec)
        direct = self._insert(value, self._call.args[0], *args)
        direct.meta[WRITTEN_OPERANDS] = [at for at, x in enumerate(leaves(args, fx.Node)) if x in written]
        return direct

    def replace(self) -> None:
        call, op, names = self._call, self._call.args[0], written_parameters(_schema(self._call))
        has_bases = self._kwargs.pop(_BASES, None) is not None
        written = [self._argument(name) for name in names] if has_bases else self._written.values()
        kwargs = self._kwargs | dict(zip(names, written, strict=True))
        values = call.meta["val"][: min(self._written)]
        if _SCHEMA in call.meta:
            is_single = any(isinstance(value, list) for value in values)  # only a tuple of results is spread out
            direct = self._higher_order_call(values[0] if is_single else tuple(values), kwargs, written)
        else:
            is_single = len(op._schema.returns) < 2
            direct = self._insert(values[0] if is_single else tuple(values), op, **kwargs)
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
    """Replaces and erases the node. `new` is a node, or a list with a node for each of its items."""
    if isinstance(new, fx.Node):
        node.replace_all_uses_with(new)
    for item in list(node.users):
        _substitute(item, new[item.args[1]])
    node.graph.erase_node(node)


def unwrap(in_place: Sequence[Result]) -> None:
    """Makes the calls that have these results write them directly into their operands."""
    for call in sorted({result.call for result in in_place}):
        _Call(call, [result.path for result in in_place if result.call is call]).replace()


def unwrap_higher_order_ops(graph: fx.Graph) -> None:
    """Those that are still wrapped write to copies of their operands."""
    for call in [node for node in graph.nodes if _SCHEMA in node.meta]:
        _Call(call, ()).replace()
