"""Turns a functionalized update of an input back into in-place writes, which move only what they change.

AOTAutograd makes `cache.view(-1, 64)[slots] = v` into an `index_put` of the view, then views and `*_scatter` ops that
rebuild the whole cache, and a last `copy_` into the input. Each of those nodes equals a view of the input after some
number of writes. If every reader of such a node runs before the next write, the input's memory can hold them all.
Otherwise the graph stays as it is, and the new value is computed in a separate buffer.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq

from fusewright.fusion.ordering import reached
from fusewright.torch import custom_ops
from fusewright.torch.aliasing import aliases, base_of, is_view, mutates
from fusewright.torch.fx_utils import insert_traced, packet, without_new_guards
from fusewright.torch.metadata import mapped
from fusewright.torch.partition import auto_functionalized
from fusewright.torch.partition.operator_support import NEEDS_STRIDES, SIZE_QUERIES, OperatorSupport, Role

aten = torch.ops.aten
#: Each scatter op, with the view of a copy of its first argument that it writes to.
_VIEW_OF = {
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}
#: Each changes elements of a copy of its first argument, and has an in-place variant.
_UPDATES = (
    aten.index_put, aten.index_copy, aten.index_add, aten.index_fill, aten.index_reduce, aten.scatter,
    aten.scatter_add, aten.scatter_reduce, aten.put, aten.masked_scatter, aten.copy,
)  # fmt: skip
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


class _NeedsCopy(Exception):
    """The input's memory cannot hold every version that is needed."""


class _View(NamedTuple):
    target: Any
    args: tuple[Any, ...]  # those after the tensor
    kwargs: Mapping[str, Any]
    value: Any  # the fake result


class _VersionedView(NamedTuple):
    """A chain of views of the input, as it is after `version` writes."""

    views: tuple[_View, ...]
    version: int


def _is_update(node: fx.Node) -> bool:
    if packet(node) is aten.index_put and node.args[2].meta["val"].ndim == 0:
        masks = (index for index in node.args[1] if index is not None and index.meta["val"].dtype == torch.bool)
        return not any(masks)  # assigning a scalar under a mask is elementwise, and fuses as it is
    return packet(node) in _UPDATES


def _is_same_view(a: Any, b: Any, may_guard: bool = False) -> bool:
    """Whether two fake views of one tensor are equal. With `may_guard`, equality at these sizes becomes a guard."""
    if not (torch.is_tensor(a) and torch.is_tensor(b)):
        return False
    if (a.dtype, a.ndim, a.is_conj(), a.is_neg()) != (b.dtype, b.ndim, b.is_conj(), b.is_neg()):
        return False
    axes = [axis for axis, length in enumerate(a.shape) if not statically_known_true(length == 1)]
    layouts = ((*x.shape, x.storage_offset(), *(x.stride(axis) for axis in axes)) for x in (a, b))
    shapes = a.fake_mode.shape_env
    decide = guard_or_false if may_guard and shapes is not None and not shapes.frozen else statically_known_true
    return bool(decide(sym_eq(*layouts)))


def _keeps_every_element(view: fx.Node) -> bool:
    if view.target in (*_RESHAPES, aten.view.dtype):  # their symbolic sizes may not show it
        return True
    new, old = (x.meta.get("val") for x in (view, view.args[0]))
    are_tensors = torch.is_tensor(new) and torch.is_tensor(old)
    return bool(are_tensors and statically_known_true(sym_eq(new.numel() * new.itemsize, old.numel() * old.itemsize)))


def _update_chain(final: fx.Node) -> set[fx.Node]:
    """The nodes that an input's last value is rebuilt from. Only these can have been in place in the user's code."""

    def sources(node: fx.Node) -> Sequence[Any]:
        if node.target in _VIEW_OF:
            return list(node.args[:2])
        if _is_update(node) or (is_view(node) and _keeps_every_element(node)):
            return [node.args[0]]
        result = auto_functionalized.result_of(node)
        return [] if result is None else [result.operand]

    return reached([final], sources)


class _History:
    """Which nodes are views of one input, and which write to it. Raises _NeedsCopy if a reader comes too late."""

    def __init__(self, store: fx.Node, may_return: bool) -> None:
        self.input, final = store.args[:2]
        self.places = {self.input: _VersionedView((), 0)}
        self.writes: dict[fx.Node, _VersionedView] = {}  # each with the view that it writes
        self.results: list[auto_functionalized.Result] = []  # the results of custom ops that lie in the input
        self._update_chain, self._version = _update_chain(final), 0
        for node in store.graph.nodes:
            if node is not store and any(arg in self.places for arg in node.all_input_nodes):
                if mutates(node) or (node.op == "output" and not may_return):
                    raise _NeedsCopy
                self._visit(node)
        if not self._version or self.places.get(final) != _VersionedView((), self._version):
            raise _NeedsCopy

    def _value(self, place: _VersionedView) -> Any:
        return place.views[-1].value if place.views else self.input.meta["val"]

    def _viewed(
        self, place: _VersionedView, target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> _VersionedView:
        while target in _RESHAPES and place.views and place.views[-1].target in _RESHAPES:
            place = place._replace(views=place.views[:-1])
        positional, named = mapped(lambda arg: arg.meta["val"], (args, dict(kwargs)), fx.Node)
        try:
            with without_new_guards(self.input.meta["val"]):
                value = target(self._value(place), *positional, **named)
        except (RuntimeError, ValueError) as error:  # it is a view only with the strides of a copy
            raise _NeedsCopy from error
        for count in range(len(place.views) + 1):  # a view and its inverse cancel
            shorter = place._replace(views=place.views[:count])
            if _is_same_view(self._value(shorter), value):
                return shorter
        return place._replace(views=(*place.views, _View(target, args, kwargs, value)))

    def _holds(self, place: _VersionedView, node: Any) -> bool:
        """Whether the node's value is what that view holds now. After a write, the answer is worth a guard."""
        own = self.places.get(node)
        if own is None or own.version != self._version:
            return False
        return _is_same_view(self._value(own), self._value(place), may_guard=place.version != self._version)

    def _replaces_all(self, update: fx.Node) -> bool:
        """Whether it is a copy over the whole input, which gains nothing in place and fuses better as it is."""
        sizes = (x.meta["val"].numel() for x in (update, self.input))
        return update.target is aten.copy.default and statically_known_true(sym_eq(*sizes))

    def _require_current(self, node: fx.Node) -> None:
        if any(self.places[arg].version != self._version for arg in node.all_input_nodes if arg in self.places):
            raise _NeedsCopy

    def _visit(self, node: fx.Node) -> None:
        first = self.places.get(node.args[0]) if node.args and isinstance(node.args[0], fx.Node) else None
        is_in_chain = node in self._update_chain
        if first is not None and is_view(node):
            self.places[node] = self._viewed(first, node.target, node.args[1:], node.kwargs)
        elif first is not None and node.target is aten.copy.default and self._holds(first, node.args[1]):
            self.places[node] = self.places[node.args[1]]
        elif first is not None and is_in_chain and node.target in _VIEW_OF:
            part = self._viewed(first, _VIEW_OF[node.target], node.args[2:], node.kwargs)
            if not self._holds(part, node.args[1]):
                self._write(node, part)
            self.places[node] = first._replace(version=self._version)
        elif first is not None and is_in_chain and _is_update(node) and not self._replaces_all(node):
            self._write(node, first)
            self.places[node] = first._replace(version=self._version)
        elif packet(node) not in SIZE_QUERIES:
            self._require_current(node)
            self._visit_custom_op(node)

    def _write(self, node: fx.Node, place: _VersionedView) -> None:
        self._require_current(node)
        self.writes[node] = place
        self._version += 1

    def _visit_custom_op(self, call: fx.Node) -> None:
        results = auto_functionalized.results(call)
        inside = [node for node in results if node in self._update_chain and results[node].operand in self.places]
        self._version += bool(inside)
        for node in inside:
            self.places[node] = self.places[results[node].operand]._replace(version=self._version)
            self.results.append(results[node])


def _write_in_place(history: _History, store: fx.Node) -> None:
    """Gives each reader views of the input's current version, and erases the functional nodes."""
    places, current = history.places, history.input
    known: dict[tuple[fx.Node, int], fx.Node] = {}

    def view_at(before: fx.Node, place: _VersionedView) -> fx.Node:
        base = current
        for view in place.views:
            if (base, id(view)) not in known:
                known[base, id(view)] = insert_traced(before, view.value, view.target, base, *view.args, **view.kwargs)
            base = known[base, id(view)]
        return base

    def operand(before: fx.Node, arg: fx.Node) -> fx.Node:
        """An operand of a write. It is cloned if it is a view of the input, since the two may overlap."""
        if arg not in places:
            return arg
        view = view_at(before, places[arg])
        with without_new_guards(view.meta["val"]):
            return insert_traced(before, aten.clone.default(view.meta["val"]), aten.clone.default, view)

    for node in list(store.graph.nodes):
        if node in history.writes:
            written = view_at(node, history.writes[node])
            if node.target in _VIEW_OF:
                new = operand(node, node.args[1])
            else:
                args, kwargs = fx.map_arg((node.args[1:], node.kwargs), functools.partial(operand, node))
                new = insert_traced(node, node.meta["val"], node.target, written, *args, **kwargs)
            current = insert_traced(node, current.meta["val"], custom_ops.WRITE, current, written, new)
        elif node is store:
            node.replace_all_uses_with(current)
        elif node not in places:
            for arg in [arg for arg in node.all_input_nodes if arg in places]:
                node.replace_input_with(arg, view_at(node, places[arg]))
    for node in (store, *sorted(places.keys() - {history.input}, reverse=True)):
        store.graph.erase_node(node)


def _versions(store: fx.Node) -> set[fx.Node]:
    """The input that a `copy_` updates and its later values, or nothing if the new value is not made from the old."""
    dest, chain = store.args[0], _update_chain(store.args[1])
    updates = {x for x in chain if _is_update(x) or x.target in _VIEW_OF or auto_functionalized.result_of(x)}
    return {dest, *updates} if dest in chain else set()


def save_clones(forward: fx.Graph, backward: fx.Graph, num_outputs: int) -> None:
    """Saves a clone of each input that the forward pass overwrites, since the backward pass needs its old value.

    A view of an updated input is cloned too, so that the input can be written in place.
    """
    stores, later = (graph.find_nodes(op="call_function", target=aten.copy_.default) for graph in (forward, backward))
    written_later = {store.args[0].name for store in later}
    stale = {alias for store in stores if store.args[0].name not in written_later for alias in aliases(store.args[0])}
    needs_strides = any(packet(node) in NEEDS_STRIDES for node in backward.nodes)
    updated = set() if needs_strides else {node for store in stores for node in _versions(store)}

    def saved(value: fx.Node) -> fx.Node:
        if is_view(value) and base_of(value) in updated:
            return insert_traced(value.next, value.meta["val"], aten.clone.default, value)
        return insert_traced(min(stores), value.meta["val"], aten.clone.default, value) if value in stale else value

    output = forward.output_node()
    (values,) = output.args
    output.args = ((*values[:num_outputs], *map(saved, values[num_outputs:])),)


def reinplace(graph: fx.Graph, may_return: bool) -> None:
    """Rewrites the updates. With `may_return`, an output may be a view of a written input; a saved one may not."""
    in_place: list[auto_functionalized.Result] = []
    for store in graph.find_nodes(op="call_function", target=aten.copy_.default):
        dest, final = store.args[:2]
        if dest.op != "placeholder" or dest not in _update_chain(final) or dest.meta["val"].layout != torch.strided:
            continue
        with contextlib.suppress(_NeedsCopy):
            history = _History(store, may_return)
            _write_in_place(history, store)
            in_place += history.results
    auto_functionalized.unwrap(in_place)


def leave_writes_to_pytorch(graph: fx.Graph, support: OperatorSupport) -> None:
    """Replaces each write that our kernels cannot do in place with PyTorch's in-place op on the view."""
    for write in graph.find_nodes(op="call_function", target=custom_ops.WRITE):
        old, view, new = write.args
        updates_view = _is_update(new) and new.args[0] is view and len(new.users) == 1
        if updates_view and support.roles[new] is Role.KERNEL and support.lowerings[new].has_large_table:
            support.reasons[write] = "resolving its duplicate indices would move more bytes than it writes."
        elif support.roles[write] is Role.WRITE and not (updates_view and support.roles[new] is Role.FALLBACK):
            continue
        write.replace_all_uses_with(old)
        support.roles[write] = Role.FALLBACK
        if updates_view:
            in_place_op = getattr(getattr(aten, f"{packet(new).__name__}_"), new.target._overloadname)
            write.target, write.args, write.kwargs = in_place_op, new.args, new.kwargs
            support.reasons[write] = support.reasons.get(new) or support.reasons[write]
            graph.erase_node(new)
        else:
            write.target, write.args = aten.copy_.default, (view, new)
