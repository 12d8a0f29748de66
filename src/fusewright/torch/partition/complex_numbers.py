"""Rewrites complex multiplication, as RoPE uses it, and the ops around it into ops on real tensors.

A complex node's twin is the real tensor that `view_as_real` would give, with the same strides. An op whose operands
all have twins gets one too. Any op that remains complex reads a `view_as_complex` of its operand's twin.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.torch.aliasing import base_of, is_view, is_written
from fusewright.torch.fx_utils import insert_call, without_new_guards
from fusewright.torch.metadata import leaves, mapped

aten = torch.ops.aten
_DTYPES = (torch.complex64, torch.complex128)


def _pair(real: torch.Tensor, imaginary: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(torch.complex(real, imaginary))


def _as_complex(x: torch.Tensor) -> torch.Tensor:
    """A view if it can be one. Our kernels may have laid a twin out differently than tracing did."""
    is_paired = x.stride(-1) == 1 and all(step % 2 == 0 for step in (*x.stride()[:-1], x.storage_offset()))
    return torch.view_as_complex(x) if is_paired else torch.complex(*x.unbind(-1))


def _multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(_as_complex(a) * _as_complex(b))


torch.library.custom_op("fusewright::complex_pair", _pair, mutates_args=()).register_fake(_pair)
torch.library.custom_op("fusewright::complex_multiply", _multiply, mutates_args=()).register_fake(
    lambda a, b: torch.view_as_real(torch.view_as_complex(a) * torch.view_as_complex(b))
)
_PAIR, _MULTIPLY = torch.ops.fusewright.complex_pair.default, torch.ops.fusewright.complex_multiply.default

#: These treat both parts alike, so they apply to twins, with the arguments that name axes adjusted.
_ON_BOTH_PARTS = {
    aten.alias.default, aten.detach.default, aten.view.default, aten._unsafe_view.default, aten.expand.default,
    aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.select.int, aten.slice.Tensor,
    aten.transpose.int, aten.permute.default, aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int,
    aten.clone.default, aten._to_copy.default, aten.cat.default, aten.stack.default, aten.repeat.default,
    aten.flip.default, aten.index.Tensor, aten.index_select.default, aten.neg.default, aten.sum.dim_IntList,
    aten.slice_backward.default, aten.select_backward.default,
}  # fmt: skip
_AXES, _SHAPES = ("dim", "dims", "dim0", "dim1"), ("size", "input_sizes")
_INHERITED = ("recompute", "ac_graph_id", "stack_trace")


class _StaysComplex(Exception):
    """This op has no twin."""


def _is_complex(node: fx.Node) -> bool:
    return any(x.dtype in _DTYPES for x in leaves(node.meta.get("val"), torch.Tensor))


def _as_number(x: Any) -> Any:
    """The Python number that a node holds, or else the node. Autograd conjugates a number as a tensor on the CPU."""
    if not isinstance(x, fx.Node) or x.target not in (aten._conj.default, aten.clone.default):
        return x
    inner = _as_number(x.args[0])
    if isinstance(inner, fx.Node):
        return x
    return inner.conjugate() if x.target is aten._conj.default else inner


def _has_layout_of(twin: Any, value: Any) -> bool:
    """Whether a fake tensor is laid out as `view_as_real` of a complex one."""
    if twin.ndim != value.ndim + 1 or twin.stride(-1) != 1 or twin.dtype != value.dtype.to_real():
        return False
    axes = zip(value.shape, twin.stride(), value.stride(), strict=False)
    return all(statically_known_true(n == 1) or statically_known_true(own == 2 * other) for n, own, other in axes)


class _Rewriter:
    def __init__(self) -> None:
        self.twins: dict[fx.Node, fx.Node] = {}
        self.added: list[fx.Node] = []
        self._before: Any = None

    def call(self, target: Any, *args: Any, **options: Any) -> fx.Node:
        """Inserts an op before the node that is being rewritten. It shares that node's pass and checkpoint."""
        node = insert_call(self._before, target, *args, **options)
        node.meta |= {name: value for name, value in self._before.meta.items() if name in _INHERITED}
        if node.meta.get("partitioner_tag") == "is_backward":  # or the forward pass would conjugate and save a table
            node.meta["partitioner_tag"] = "must_be_in_backward"
        self.added.append(node)
        return node

    def twin_of(self, node: fx.Node) -> fx.Node:
        """The twin of a complex operand. One that PyTorch computes, or an input, is viewed as real."""
        if node not in self.twins:
            value, root = node.meta["val"], base_of(node)
            is_tangent = root.op == "placeholder" and "tangent" in root.name  # it may arrive lazily conjugated
            if value.is_conj() or value.is_neg() or value.layout != torch.strided or is_tangent or is_written(root):
                raise _StaysComplex
            self.twins[node] = self.call(aten.view_as_real.default, node)
            if node.op == "placeholder":  # there, it separates no kernels
                _first_call(node.graph, self.twins[node]).prepend(self.twins[node])
        return self.twins[node]

    def promoted(self, x: Any, result: Any) -> fx.Node:
        """An operand of arithmetic, which may be real or a number, as a twin of the result's dtype."""
        x, dtype = _as_number(x), result.dtype.to_real()
        if isinstance(x, int | float | complex):
            parts = (self.call(aten.full.default, [], y, dtype=dtype, device=result.device) for y in (x.real, x.imag))
            return self.call(_PAIR, *parts)
        if not torch.is_tensor(x.meta["val"]) or x.meta["val"].device != result.device:
            raise _StaysComplex
        if x.meta["val"].is_complex() and not _is_complex(x):
            raise _StaysComplex
        real = self.twin_of(x) if _is_complex(x) else x
        if real.meta["val"].dtype != dtype:
            real = self.call(aten._to_copy.default, real, dtype=dtype)
        return real if _is_complex(x) else self.call(_PAIR, real, self.call(aten.zeros_like.default, real))

    def on_both_parts(self, node: fx.Node) -> fx.Node:
        operands = leaves(node.args[0], fx.Node)
        dtypes = {x.meta["val"].dtype for x in operands}
        rank = operands[0].meta["val"].ndim + (node.target in (aten.unsqueeze.default, aten.stack.default))
        rank += node.target is aten.select_backward.default
        if not rank or not dtypes.issubset(_DTYPES) or len({x.meta["val"].ndim for x in operands}) > 1:
            raise _StaysComplex

        def adjusted(name: str, value: Any) -> Any:
            if name in _AXES:
                if value is None or (value == [] and node.target is aten.sum.dim_IntList):
                    return list(range(rank))
                axes = mapped(lambda axis: axis % rank, value, int)
                return [*axes, rank] if node.target is aten.permute.default else axes
            if name in (*_SHAPES, "repeats"):
                return [*value, 1 if name == "repeats" else 2]
            if name == "memory_format" and value not in (None, torch.preserve_format, torch.contiguous_format):
                raise _StaysComplex
            return value.to_real() if isinstance(value, torch.dtype) else value

        names = [parameter.name for parameter in node.target._schema.arguments]
        args = list(map(adjusted, names[1:], node.args[1:]))
        options = {name: adjusted(name, value) for name, value in node.kwargs.items()}
        return self.call(node.target, mapped(self.twin_of, node.args[0], fx.Node), *args, **options)

    def conjugate(self, node: fx.Node) -> fx.Node:
        twin = self.promoted(node.args[0], node.meta["val"])
        real, imaginary = (self.call(aten.select.int, twin, -1, part) for part in range(2))
        return self.call(_PAIR, real, self.call(aten.neg.default, imaginary))

    def polar(self, node: fx.Node) -> fx.Node:
        length, angle = node.args
        parts = (self.call(aten.mul.Tensor, length, self.call(f, angle)) for f in (aten.cos.default, aten.sin.default))
        return self.call(_PAIR, *parts)

    def arithmetic(self, node: fx.Node) -> fx.Node:
        if node.kwargs or len(node.args) != 2:
            raise _StaysComplex
        target = node.target if node.target in (aten.add.Tensor, aten.sub.Tensor) else _MULTIPLY
        return self.call(target, *(self.promoted(x, node.meta["val"]) for x in node.args))

    def item(self, node: fx.Node) -> fx.Node:
        if node.args[0] not in self.twins:
            raise _StaysComplex
        return self.call(operator.getitem, self.twins[node.args[0]], node.args[1])

    def rewrite(self, node: fx.Node) -> None:
        """Gives the node a twin, if it can have one."""
        values = leaves(node.meta["val"], torch.Tensor)
        if node.target not in _RULES or is_written(node) or node.meta.get("unbacked_bindings"):
            return
        self._before = node
        # A conjugate's twin is a copy, so a view that the original has may not exist for it.
        with contextlib.suppress(_StaysComplex, RuntimeError), values[0].fake_mode, without_new_guards(values[0]):
            twin = _RULES[node.target](self, node)
            if is_view(node) or all(map(_has_layout_of, leaves(twin.meta["val"], torch.Tensor), values)):
                self.twins[node] = twin


_RULES: dict[Any, Callable[[_Rewriter, fx.Node], fx.Node]] = {
    **dict.fromkeys(_ON_BOTH_PARTS, _Rewriter.on_both_parts),
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.add.Tensor, aten.sub.Tensor), _Rewriter.arithmetic),
    **dict.fromkeys((aten._conj.default, aten._conj_physical.default), _Rewriter.conjugate),
    aten.view_as_complex.default: lambda _, node: node.args[0],
    aten.complex.default: lambda rewriter, node: rewriter.call(_PAIR, *node.args),
    aten.polar.default: _Rewriter.polar,
    operator.getitem: _Rewriter.item,
}


def _first_call(graph: fx.Graph, other_than: fx.Node) -> fx.Node:
    return next(node for node in graph.nodes if node.op != "placeholder" and node is not other_than)


def use_real_arithmetic(graph: fx.Graph) -> None:
    """Rewrites a joint graph or an inference graph."""
    originals = [node for node in graph.nodes if node.op == "call_function" and _is_complex(node)]
    if not originals:
        return
    rewriter, real_views = _Rewriter(), graph.find_nodes(op="call_function", target=aten.view_as_real.default)
    for node in originals:
        rewriter.rewrite(node)
    rewritten = {node: twin for node, twin in rewriter.twins.items() if node not in twin.all_input_nodes}
    for view in (view for view in real_views if view.args[0] in rewritten):
        view.replace_all_uses_with(rewritten[view.args[0]])
        graph.erase_node(view)
    for node, twin in reversed(rewritten.items()):
        if not node.users:
            graph.erase_node(node)
        elif not is_view(node):  # a view stays a view of its complex base
            node.target, node.args, node.kwargs = aten.view_as_complex.default, (twin,), {}
    for node in reversed(rewriter.added):
        if not node.users:
            graph.erase_node(node)
