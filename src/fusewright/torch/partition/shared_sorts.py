"""Sorts an index once for all the scatters that use it, as the layers of a graph network do with their edges.

Within one region equal sorts are one node anyway, but a matmul ends a region. So the sort becomes an op of its own.
"""

import collections
import operator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusewright.ir.target import CPU_LINE_BYTES
from fusewright.torch import custom_ops
from fusewright.torch.fx_utils import insert_call, named_arguments, packet, unaliased

aten = torch.ops.aten
_BY_SLICE = (aten.index_add.default, aten.index_reduce.default)
_BY_ELEMENT = (aten.scatter_add.default, aten.scatter_reduce.two)
_BROADCASTS = (aten.expand, aten.view, aten.unsqueeze)


class _Use(NamedTuple):
    """A scatter that reduces the slices of `values` into those of x, by a vector of indices."""

    node: fx.Node
    x: fx.Node
    dim: int
    index: fx.Node
    values: fx.Node
    reduce: str
    include_self: bool

    @property
    def is_wide(self) -> bool:
        """Whether its slices are long enough that the planner would sort its index too."""
        x = self.x.meta["val"]
        return not statically_known_true(x.stride(self.dim) * x.itemsize < CPU_LINE_BYTES)


def _same(a: Any, b: Any) -> bool:
    return bool(statically_known_true(sym_eq(tuple(a), tuple(b))))


def _vector_under(index: fx.Node, dim: int) -> fx.Node | None:
    """The vector that the index repeats along all other axes than `dim`, if there is one."""
    value = index.meta["val"]
    sides = (side for axis, side in enumerate(zip(value.shape, value.stride(), strict=True)) if axis != dim)
    if not all(statically_known_true(stride == 0) or statically_known_true(n == 1) for n, stride in sides):
        return None
    while index.meta["val"].ndim > 1 and packet(index) in _BROADCASTS:
        index = unaliased(index.args[0])
    vector = index.meta["val"]
    return index if _same((*vector.shape, *vector.stride()), (value.shape[dim], value.stride(dim))) else None


def _use_of(node: fx.Node) -> _Use | None:
    if node.target not in (*_BY_SLICE, *_BY_ELEMENT, aten.index_put.default) or "recompute" in node.meta:
        return None
    given = named_arguments(node)
    x, values = given["self"], given.get("source") or given.get("src") or given["values"]
    index, *others = given.get("indices") or [given["index"]]
    old, new = x.meta["val"], values.meta["val"]
    if index is None or others or given.get("alpha", 1) != 1 or not given.get("accumulate", True) or not old.ndim:
        return None
    is_in_place = any(user.target is aten.copy_.default for user in node.users)
    is_alike = (old.dtype, old.device) == (new.dtype, new.device) and index.meta["val"].device == old.device
    if is_in_place or not (is_alike and old.is_floating_point() and old.is_contiguous()):
        return None
    dim, index = given.get("dim", 0) % old.ndim, unaliased(index)
    if node.target in _BY_ELEMENT:
        index = _vector_under(index, dim) if _same(index.meta["val"].shape, new.shape) else None
    if index is None or index.meta["val"].ndim != 1 or index.meta["val"].dtype not in (torch.int32, torch.int64):
        return None
    if not _same(new.shape, (*old.shape[:dim], *index.meta["val"].shape, *old.shape[dim + 1 :])):
        return None
    use = _Use(node, x, dim, index, values, given.get("reduce", "sum"), given.get("include_self", True))
    return use if old.is_cuda or use.is_wide else None


def share_sorts(graph: fx.Graph) -> None:
    """Rewrites a joint graph or an inference graph, which has no common subexpressions."""
    sharing = collections.defaultdict(list)
    for use in filter(None, map(_use_of, graph.nodes)):
        wraps = use.node.target is aten.index_put.default
        sharing[use.index, str(use.x.meta["val"].shape[use.dim]), wraps].append(use)
    for (index, _, wraps), uses in sharing.items():
        if len(uses) < 2 or not any(use.is_wide for use in uses):
            continue
        first = uses[0]
        length = first.x.meta["val"].shape[first.dim]
        if not isinstance(length, int):
            length = insert_call(first.node, aten.sym_size.int, first.x, first.dim)
        both = insert_call(first.node, custom_ops.SORT_INDEX, index, length, wraps)
        if both.meta.get("partitioner_tag") == "is_backward":  # or the forward pass would run it, to save fewer bytes
            both.meta["partitioner_tag"] = "must_be_in_backward"
        order, offsets = (insert_call(first.node, operator.getitem, both, position) for position in range(2))
        for node, x, dim, _, values, reduce, include_self in uses:
            node.target, node.kwargs = custom_ops.SORTED_INDEX_REDUCE, {}
            node.args = x, dim, order, offsets, values, reduce, include_self
