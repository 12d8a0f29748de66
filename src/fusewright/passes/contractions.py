"""Turns sums of broadcast products into matmuls, which reuse each element that they load."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.fusion.layouts import Layouts
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.axes import varying_axes
from fusewright.ir.contractions import Contraction, contractions
from fusewright.ir.graph import Graph, toposort, viewed
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Copy, MatmulSpec, Node, Reduce, View
from fusewright.ops import linalg, views
from fusewright.ops.array import Array
from fusewright.passes.rewriting import Context, Rewriter


class _Least(NamedTuple):
    """The least sizes at which a matmul is faster. Below them its tiles are mostly padding, or its launch dominates."""

    length: int  # M, N and K
    area: int  # M * N
    volume: int  # M * N * K
    work: int  # the multiply-adds of the whole batch


_ON_GPU, _ON_CPU = _Least(4, 128, 8192, 2**21), _Least(4, 16, 64, 2**18)


def _lengths(found: Contraction) -> list[Index]:
    """M, N and K."""
    return [ix.product(found.a.shape[axis] for axis in axes) for axes in (found.rows, found.columns, found.depth)]


def _is_worthwhile(found: Contraction, context: Context) -> bool:
    least, (m, n, k) = _ON_GPU if context.target.is_gpu else _ON_CPU, _lengths(found)
    batch = ix.product(found.a.shape[axis] for axis in found.batch)
    sizes = [(length, least.length) for length in (m, n, k)]
    sizes += [(m * n, least.area), (m * n * k, least.volume), (batch * m * n * k, least.work)]
    return not any(context.guards.prefers(size, bound - 1) for size, bound in sizes)


def _unwidened(operand: Node) -> Node:
    """The operand in its 16-bit dtype, if it is a view of a value that was widened from one."""
    chain = [operand]
    while isinstance(chain[-1], View):
        chain.append(chain[-1].args[0])
    cast = chain.pop()
    if not isinstance(cast, Cast) or cast.args[0].dtype not in (dt.float16, dt.bfloat16):
        return operand
    narrow = cast.args[0]
    for view in reversed(chain):
        narrow = view.rebuilt([narrow], view.shape, narrow.dtype)
    return narrow


def _without_repeats(operand: Node, kept: Sequence[int], rewriter: Rewriter) -> Array:
    """The operand with only the `kept` axes, in that order. Its elements are the same along the others."""
    x, repeated = Array(operand), [axis for axis in range(len(operand.shape)) if axis not in kept]
    for axis in repeated:
        x = views.sliced(x, axis, 0, 1)
    source = viewed(x.node)
    if len(varying_axes(toposort([source]))[source]) < sum(length != 1 for length in source.shape):
        # It was computed after a broadcast. The matmul would have that whole value stored, with all of its repeats.
        x = Array(Copy((x.node,), x.extents, x.dtype, ("without repeats",)))
        rewriter.stored.append(x.node)
    return views.reshaped(views.permute_dims(x, [*kept, *repeated]), [operand.shape[axis] for axis in kept])


def _as_matmul(total: Reduce, found: Contraction, rewriter: Rewriter) -> Array:
    product = total.args[0]
    while isinstance(product, Cast):
        product = product.args[0]
    operands = tuple(map(_unwidened, product.args))
    if operands[0].dtype is not operands[1].dtype:
        operands = product.args
    batch, (rows, columns, depth) = [product.shape[axis] for axis in found.batch], _lengths(found)
    a = _without_repeats(operands[0], (*found.batch, *found.rows, *found.depth), rewriter)
    b = _without_repeats(operands[1], (*found.batch, *found.depth, *found.columns), rewriter)
    a, b = views.reshaped(a, (*batch, rows, depth)), views.reshaped(b, (*batch, depth, columns))
    axes = [*found.batch, *found.rows, *found.columns]
    result = views.reshaped(linalg.matmul_node(a, b, MatmulSpec()), [product.shape[axis] for axis in axes])
    result = views.permute_dims(result, [axes.index(axis) for axis in sorted(axes)])
    kept = (axis for axis in range(len(product.shape)) if axis not in found.depth)
    return views.expanded(views.reshaped(result, [product.shape[x] if x in axes else 1 for x in kept]), total.shape)


def sums_to_matmuls(graph: Graph, context: Context) -> Graph:
    """The choice depends on the lengths and changes the order of a sum, so batch invariance rules it out."""
    if context.choices.batch_invariant:
        return graph
    chosen = {node: found for node, found in contractions(graph).items() if _is_worthwhile(found, context)}
    if not chosen:
        return graph

    def rule(total: Reduce, rewriter: Rewriter) -> Array | None:
        found = chosen.get(rewriter.originals[total])
        return _as_matmul(total, found, rewriter) if found else None

    layouts = Layouts(graph, context.guards)  # the outputs keep the layouts that the sums would give them
    orders = {position: layouts.order(node) for position, node in enumerate(graph.outputs)} | dict(graph.orders)
    return Rewriter(replace(graph, orders=orders), context).apply(Reduce, rule)
