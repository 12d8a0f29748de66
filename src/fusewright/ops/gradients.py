"""Reverse-mode derivatives, taken from the graph of primitives. An elementwise one declares its own."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Sequence
from typing import Any

from fusewright.ir import dtypes as dt
from fusewright.ir import nodes
from fusewright.ir.attention import Attention
from fusewright.ir.errors import TracingError
from fusewright.ir.graph import DETACHED, tag_of
from fusewright.ir.nodes import Node
from fusewright.ir.scan import Scan
from fusewright.ir.scatter import ScatterReduce, SegmentReduce
from fusewright.ir.sorting import Sort
from fusewright.ops import casts, convolution, indexing, linalg, reductions, scan_gradient, scatter, views
from fusewright.ops.array import Array
from fusewright.ops.creation import zeros_like
from fusewright.ops.elementwise import isnan, where
from fusewright.ops.pointwise import DERIVATIVES
from fusewright.ops.sorting import sort_cotangent
from fusewright.ops.trace import Derivative, Trace, current


def _reduce_cotangent(node: nodes.Reduce, g: Array, x: Array) -> Array:
    """The cotangent of a reduction's argument. Elements that tie for a maximum or a minimum share it."""
    name, axes = node.reduction.combine.name, node.reduction.axes
    g, y = (views.expand_dims(value, axes) for value in (g, Array(node)))
    if name == "add":
        return views.expanded(g, x.extents)
    if name == "multiply":
        is_zero = x == 0
        rest = reductions.prod(where(is_zero, 1, x), axes, keepdims=True)
        others = reductions.sum(is_zero, axes, keepdims=True) - casts.convert(is_zero, dt.int64)
        return where(others > 0, 0, g * rest / where(is_zero, 1, x))
    chosen = (x == y) | isnan(x)
    return where(chosen, g / reductions.sum(chosen, axes, keepdims=True), 0)


def _slice_cotangent(node: nodes.Slice, g: Array, x: Array) -> Array:
    starts = list(node.starts)
    for axis, step in enumerate(node.steps):
        if step < 0:
            g, starts[axis] = views.flip(g, axis=axis), starts[axis] + (g.extents[axis] - 1) * step
        g = views.spaced(g, axis, abs(step))
    return views.padded(g, starts, zeros_like(x))


def _cotangents(node: Node, g: Array) -> Sequence[Any]:
    """The cotangents of a node's first arguments."""
    args = list(map(Array, node.args))
    x = args[0]
    match node:
        case nodes.Map():
            return DERIVATIVES[node.primitive.name](g, Array(node), *args)
        case nodes.Cast() | nodes.Copy():
            return [casts.convert(g, x.dtype)]
        case nodes.Reshape():
            return [views.reshaped(g, x.extents)]
        case nodes.Permute():
            return [views.permute_dims(g, [node.axes.index(axis) for axis in range(g.ndim)])]
        case nodes.Broadcast():
            return [reductions.summed_to(g, x.extents)]
        case nodes.Slice():
            return [_slice_cotangent(node, g, x)]
        case nodes.Pad():
            inner = g
            for axis, (start, length) in enumerate(zip(node.starts, x.extents, strict=True)):
                inner = views.sliced(inner, axis, start, length)
            return [inner, views.padded(zeros_like(x), node.starts, g)]
        case nodes.Gather():
            return [scatter.scatter_add(x.extents, g, args[1:])]
        case ScatterReduce() | SegmentReduce():
            return scatter.pulled(node, g)
        case nodes.Scatter():
            _, value, mask, *places = args
            cleared = Array(indexing.scatter(g, zeros_like(value), mask, places))
            return [cleared, where(mask, indexing.gather(g, places, value.extents), 0)]
        case nodes.Reduce():
            return [_reduce_cotangent(node, g, x)]
        case nodes.Matmul():
            return linalg.pulled(node.spec, g, *args)
        case nodes.Conv():
            return convolution.pulled(node.spec, g, *args)
        case Sort():
            return [sort_cotangent(node, g)]
        case Scan():
            return scan_gradient.pulled(node, {node.result: g}, pull_back)
        case Attention():
            raise TracingError(
                "attention has no second derivative, and neither its backward pass nor its float8 form has a first. "
                "For those, write it out with fw.matmul and fw.softmax."
            )
    raise AssertionError(f"no derivative for {node.op}")


def _stops_gradients(node: Node) -> bool:
    return node.dtype.kind != "f" or isinstance(node, nodes.Bitcast) or (tag_of(node) == DETACHED)


def between(trace: Trace, results: Sequence[Node], sources: Sequence[Node]) -> dict[Node | Derivative, None]:
    """All that a gradient passes through on its way from the results to the sources, sources first."""
    stops = set(sources)
    below: dict[Node | Derivative, Sequence[Node | Derivative]] = {}
    waiting: list[Node | Derivative] = list(results)
    while waiting:
        item = waiting.pop()
        if item not in below:
            is_leaf = isinstance(item, Node) and (item in stops or _stops_gradients(item))
            custom = trace.derivatives.get(item) if isinstance(item, Node) else None
            below[item] = () if is_leaf else [custom] if custom else item.args
            waiting += below[item]
    moves: dict[Node | Derivative, None] = {}
    for item in graphlib.TopologicalSorter(below).static_order():
        if item in stops or any(other in moves for other in below[item]):
            moves[item] = None
    return moves


def pull_back(results: Sequence[Node], cotangents: Sequence[Array], sources: Sequence[Node]) -> list[Array]:
    """The cotangent of each source, given those of the results."""
    trace, stops = current(), set(sources)
    moves = between(trace, results, sources)
    totals: dict[Node, Array] = {}

    def add(targets: Sequence[Node], parts: Sequence[Any]) -> None:
        for node, part in zip(targets, parts, strict=False):
            if part is not None and node in moves and 0 not in node.shape:
                if isinstance(part, Exception):
                    raise part
                part = views.expanded(casts.convert(part, node.dtype), Array(node).extents, "a gradient")
                totals[node] = totals[node] + part if node in totals else part

    def total(node: Node) -> Array:
        return totals[node] if node in totals else zeros_like(Array(node))

    def step(item: Node | Derivative) -> tuple[Array, ...]:
        if isinstance(item, Derivative):
            if any(node in totals for node in item.results):
                parts = item.rule(*map(total, item.results))
                if item.broadcasts:
                    pairs = zip(parts, map(Array, item.args), strict=True)
                    parts = [None if part is None else reductions.summed_to(part, x.extents) for part, x in pairs]
                add(item.args, parts)
        elif item in totals and item not in stops and item not in trace.derivatives:
            add(item.args, _cotangents(item, totals[item]))
        return tuple(totals[node] for node in item.args if node in totals)

    add(results, cotangents)
    for item in reversed(moves):
        label = trace.labels.get(item.results[0] if isinstance(item, Derivative) else item, "copy")
        trace.labelled(f"{label}_backward", functools.partial(step, item))
    return [total(node).copy() for node in sources]
