"""Lowers single ATen ops to primitives, and asks the planner's own rule which of them an epilogue can contain."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

from fusewright.fusion.materialize import MOST_NODES
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import toposort
from fusewright.ir.nodes import Anchor, Input, Node
from fusewright.ops.array import Array
from fusewright.ops.trace import Trace
from fusewright.templates.scalars import Placement, follow
from fusewright.torch.aliasing import is_view
from fusewright.torch.lowering import registry
from fusewright.torch.lowering.registry import Op, Unsupported
from fusewright.torch.metadata import TensorMetadata, leaves, mapped
from fusewright.torch.partition.matmul_ops import allows_tf32

#: An op with its primitives, in topological order.
_Lowered: TypeAlias = tuple[Op, list[Node]]


def result_dtypes(results: Sequence[TensorMetadata | None]) -> tuple[dt.DType | None, ...]:
    return tuple(None if x is None else dt.as_dtype(x.dtype) for x in results)


def _fits_epilogue(primitives: Sequence[Node], position: int) -> bool:
    """Whether the planner can follow every element of an input to one element of the last primitive."""
    if any(0 in node.shape for node in primitives):
        return False
    placements: dict[Node, Placement] = {}
    for node in primitives:
        if isinstance(node, Input) and node.position == position:
            axes = (ix.variable(f"axis{axis}", length) for axis, length in enumerate(node.shape))
            placements[node] = Placement(tuple(axes))
        elif any(arg in placements for arg in node.args):
            placement = None if isinstance(node, Anchor) else follow(node, placements)
            if placement is None or placement.when:
                return False
            placements[node] = placement
    return primitives[-1] in placements


def _lower(target: Any, args: Any, kwargs: Any, traced: Sequence[TensorMetadata | None]) -> _Lowered:
    devices = {x.device for x in leaves(traced, TensorMetadata)}
    devices |= {x.device for x in leaves((args, kwargs), TensorMetadata) if x.shape or x.device.type != "cpu"}
    if len(devices) != 1 or kwargs.get("pin_memory") or not any(traced):
        raise Unsupported("it moves data between devices, or has no result.")
    on_gpu = devices.pop().type == "cuda"
    op = Op(result_dtypes(traced), on_gpu, on_gpu and allows_tf32(target))
    positions = itertools.count()

    def array(x: TensorMetadata) -> Array:
        return Array(Input((), x.shape, dt.as_dtype(x.dtype), next(positions)))

    with Trace().active():
        try:
            results = registry.lower(target, op, *mapped(array, (args, kwargs), TensorMetadata))
        except Unsupported:
            raise
        except (FusewrightError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise Unsupported(f"fusewright does not take these arguments: {error}") from None
        if [x and x.shape for x in traced] != [None if x is None else x.extents for x in results]:
            raise Unsupported("fusewright would give another shape than tracing did.")
        return op, toposort(x.node for x in results if x is not None)


def _is_considered(node: fx.Node) -> bool:
    """The choice against a library call was measured for epilogues of views, casts and ops tagged as pointwise.

    The planner fuses more, such as hardswish. Counting those would move matmuls from the library to our kernels.
    """
    if registry.find(node.target) is None:
        return False
    return is_view(node) or node.target is torch.ops.aten._to_copy.default or torch.Tag.pointwise in node.target.tags


class Fusibility:
    """Answers for the nodes of one graph. `metadata` gives a node's tensor metadata, or its number."""

    def __init__(self, metadata: Callable[[fx.Node], Any]) -> None:
        self.metadata = metadata
        self._lowered: dict[str, _Lowered] = {}
        self.fuses = functools.cache(self._fuses)

    def lower(self, target: Any, args: Any, kwargs: Any, traced: Sequence[TensorMetadata | None]) -> _Lowered:
        """Raises Unsupported unless the op's lowering takes these arguments and gives the traced shapes."""
        without_strides = mapped(lambda x: (x.dtype, x.shape, x.device), (args, kwargs, traced), TensorMetadata)
        key = repr((target, without_strides))
        if key not in self._lowered:
            self._lowered[key] = _lower(target, args, kwargs, traced)
        return self._lowered[key]

    def _fuses(self, source: fx.Node, user: fx.Node) -> bool:
        """Whether an epilogue that computes `source` can compute its user too."""
        if not _is_considered(user):
            return False
        try:
            args, kwargs, result = mapped(self.metadata, (user.args, user.kwargs, user), fx.Node)
            if not isinstance(result, TensorMetadata):
                return False
            _, primitives = self.lower(user.target, args, kwargs, [result])
        except Unsupported:
            return False
        given = leaves((user.args, user.kwargs), fx.Node)
        tensors = [x for x in given if isinstance(self.metadata(x), TensorMetadata)]
        return all(_fits_epilogue(primitives, position) for position, x in enumerate(tensors) if x is source)

    def readers(self, node: fx.Node) -> Iterator[tuple[fx.Node, bool]]:
        """The users of the node and of its reshapes and transposes, each with whether it fuses into an epilogue."""
        for user in node.users:
            fuses = self.fuses(node, user)
            if fuses and is_view(user):
                yield from self.readers(user)
            else:
                yield user, fuses

    def epilogue(self, matmul: fx.Node) -> set[fx.Node]:
        """The matmul, and the ops after it that its kernel could contain."""
        found = [matmul]
        for node in found:
            found += {user for user, fuses in self.readers(node) if fuses and user not in found}
            if len(found) > MOST_NODES:
                break
        return set(found)

    def base_of(self, node: fx.Node) -> fx.Node:
        """The tensor that the node is a reshape or a transpose of, or else the node itself."""
        while is_view(node) and self.fuses(node.args[0], node):
            node = node.args[0]
        return node
