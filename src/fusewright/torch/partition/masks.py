"""Turns `x[mask]` into a `nonzero` and a gather, as eager does within that op. The gather then fuses like any other.

Its backward pass, and `y[mask] = f(x[mask])`, scatter to the same positions, so the host waits for their number once.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusewright.torch import custom_ops
from fusewright.torch.aliasing import base_of, is_written, mutates
from fusewright.torch.estimates import is_unbacked
from fusewright.torch.fx_utils import insert_call, named_arguments, unaliased, without_new_guards

aten = torch.ops.aten


class _Masking(NamedTuple):
    """An op's tensor, and the mask that covers its axes from `axis` on."""

    x: fx.Node
    mask: fx.Node
    axis: int

    @property
    def end(self) -> int:
        return int(self.axis + self.mask.meta["val"].ndim)


def _are_equal(first: Any, second: Any) -> bool:
    return len(first) == len(second) and bool(statically_known_true(sym_eq(tuple(first), tuple(second))))


def _is_contiguous(x: Any) -> bool:
    return _are_equal(x.stride(), [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)])


def _masking(node: fx.Node) -> _Masking | None:
    """None unless the node has a single mask, whose axes can be viewed as one."""
    if node.target not in (aten.index.Tensor, aten.index_put.default, aten.masked_select.default):
        return None
    *skipped, mask = [node.args[1]] if node.target is aten.masked_select.default else node.args[1]
    if mask is None or any(index is not None for index in skipped):
        return None
    found, x, bits = _Masking(node.args[0], mask, len(skipped)), node.args[0].meta["val"], mask.meta["val"]
    covered = x.shape if node.target is aten.masked_select.default else x.shape[found.axis : found.end]
    if x.layout != torch.strided or bits.dtype != torch.bool or bits.device != x.device or not bits.ndim:
        return None
    can_view = bits.ndim == 1 or (_is_contiguous(x) and _is_contiguous(bits))
    return found if can_view and _are_equal(covered, bits.shape) else None


def _lengths(before: fx.Node, x: fx.Node) -> list[Any]:
    shape = x.meta["val"].shape
    return [n if isinstance(n, int) else insert_call(before, aten.sym_size.int, x, at) for at, n in enumerate(shape)]


def _flattened(before: fx.Node, x: fx.Node, start: int, end: int) -> fx.Node:
    if end - start == 1:
        return x

    def times(a: Any, b: Any) -> Any:
        return a * b if isinstance(a, int) and isinstance(b, int) else insert_call(before, operator.mul, a, b)

    shape = _lengths(before, x)
    merged = functools.reduce(times, shape[start:end])
    return insert_call(before, aten.view.default, x, [*shape[:start], merged, *shape[end:]])


def _positions(before: fx.Node, mask: fx.Node, count: Any) -> fx.Node:
    """The indices of the mask's true elements. Their number is the symbol that tracing gave the selection."""
    flat = _flattened(before, mask, 0, mask.meta["val"].ndim)
    found = insert_call(before, aten.alias.default, flat)  # tracing `nonzero` itself would make another symbol
    found.target, found.meta["val"] = aten.nonzero.default, flat.meta["val"].new_empty((count, 1), dtype=torch.int64)
    return insert_call(before, aten.select.int, found, 1, 0)


def _gather(node: fx.Node, masking: _Masking, positions: fx.Node) -> None:
    x = _flattened(node, masking.x, masking.axis, masking.end)
    node.target, node.args = aten.index.Tensor, (x, [*[None] * masking.axis, positions])
    node.meta.pop("unbacked_bindings", None)


def _scatter(node: fx.Node, masking: _Masking, positions: fx.Node) -> None:
    """It leaves alone values that broadcast, and an update of an input, which becomes a write in place."""
    old, values = masking.x.meta["val"], node.args[2]
    shape = (*old.shape[: masking.axis], positions.meta["val"].shape[0], *old.shape[masking.end :])
    new = values.meta["val"]
    is_alike = (new.dtype, new.device) == (old.dtype, old.device) and _are_equal(new.shape, shape)
    if not is_alike or is_written(base_of(masking.x)):
        return
    x, key = _flattened(node, masking.x, masking.axis, masking.end), [*[None] * masking.axis, positions]
    if named_arguments(node)["accumulate"]:
        values = insert_call(node, aten.add.Tensor, insert_call(node, aten.index.Tensor, x, key), values)
    node.target, node.args, node.kwargs = aten.index_put.default, (x, key, values), {}
    scatter = node
    if x is not masking.x:
        scatter = insert_call(node, node.target, *node.args)
        node.target, node.args = aten.view.default, (scatter, _lengths(node, masking.x))
    if not masking.axis:
        scatter.target, scatter.args = custom_ops.SCATTER_DISTINCT, (x, 0, positions, values)


def index_by_positions(graph: fx.Graph) -> None:
    known: dict[fx.Node, fx.Node] = {}  # the positions for each mask
    for node in list(graph.nodes):
        if mutates(node):
            known.clear()
        if not (masking := _masking(node)):
            continue
        value, mask = node.meta["val"], unaliased(masking.mask)
        with without_new_guards(value), value.fake_mode:
            if node.target is aten.index_put.default:
                if mask in known:
                    _scatter(node, masking, known[mask])
            elif is_unbacked(count := value.shape[masking.axis]):
                if mask not in known or not _are_equal(known[mask].meta["val"].shape, [count]):
                    known[mask] = _positions(node, masking.mask, count)
                _gather(node, masking, known[mask])
