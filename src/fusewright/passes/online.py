"""Online softmax and one-pass variance: two dependent reductions become one, where they would read memory twice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeGuard

from fusewright.fusion.layouts import Layouts
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.graph import Graph, constant, filled, is_map, toposort
from fusewright.ir.nodes import (
    Broadcast,
    Cast,
    Field,
    Gather,
    Input,
    Node,
    Pack,
    Permute,
    Primitive,
    Reduce,
    Reduction,
    Reshape,
    Slice,
)
from fusewright.ops.online import EXP_SUM, MOMENTS
from fusewright.ops.pointwise import PRIMITIVES, mapped
from fusewright.passes.context import Context
from fusewright.schedule.auto.limits import IN_REGISTERS, cluster_for
from fusewright.schedule.inline import regroups


def _unshaped(node: Node) -> Node:
    """Without the views that only add or drop axes of length 1."""
    while isinstance(node, Reshape) and not regroups(node):
        node = node.args[0]
    return node


def _stored_bytes(node: Node) -> int:
    """The size of an element in the narrowest form that it could be kept in."""
    size = node.dtype.itemsize
    while isinstance(node, Cast | Reshape | Permute):
        node = node.args[0]
        size = min(size, node.dtype.itemsize)
    return size


def _centred(node: Node, total: Reduce) -> tuple[Node, Node] | None:
    """x and c, if the node is x - c with one c for each result of the reduction `total`."""
    if not is_map(node, "subtract") or not isinstance(node.args[1], Broadcast):
        return None
    x, (centre,) = node.args[0], node.args[1].args
    kept = tuple(1 if axis in total.reduction.axes else extent for axis, extent in enumerate(x.shape))
    return (x, _unshaped(centre)) if centre.shape == kept else None


def _reduces(node: Node, name: str, x: Node, total: Reduce) -> TypeGuard[Reduce]:
    if not isinstance(node, Reduce) or node.args != (x,):
        return False
    return node.reduction.combine is PRIMITIVES[name] and node.reduction.axes == total.reduction.axes


class _Merged:
    """Builds the single reduction that replaces the sum `total` and the reduction that it depends on."""

    def __init__(self, total: Reduce, x: Node) -> None:
        self.total, self.x = total, x

    def fields(self, combine: Primitive, identity: tuple[float, ...], *parts: Any) -> list[Node]:
        x, shape, triple = self.x, self.total.shape, dt.TRIPLES[self.x.dtype]
        alone = [part if isinstance(part, Node) else filled(constant(part, x.dtype), x.shape) for part in parts]
        reduction = Reduction(combine, constant(identity, triple), self.total.reduction.axes)
        merged = Reduce((Pack(tuple(alone), x.shape, triple),), shape, triple, reduction)
        return [Field((merged,), shape, x.dtype, position) for position in range(3)]

    def exp_sum(self) -> tuple[Node, Node]:
        row_max, weights, _ = self.fields(EXP_SUM, (-float("inf"), 0, 0), self.x, 1, 0)
        return row_max, mapped("add", weights, mapped("subtract", row_max, row_max))  # NaN unless the row_max is finite

    def moments(self, divisor: Node) -> tuple[Node, Node]:
        """The sum of squares about a centre is that about the mean, plus count * (mean - centre) ** 2."""
        count, total, squares = self.fields(MOMENTS, (0, 0, 0), 1, self.x, mapped("subtract", self.x, self.x))
        mean, centre = mapped("divide", total, count), mapped("divide", total, divisor)
        gap, zero = mapped("subtract", mean, centre), filled(constant(0, total.dtype), total.shape)
        gap = mapped("where", mapped("equal", mean, centre), zero, gap)
        return total, mapped("add", squares, mapped("multiply", count, mapped("multiply", gap, gap)))


def _pair(total: Reduce) -> tuple[Reduce, Node | None] | None:
    """The reduction that a sum depends on and, for a variance, the divisor that makes a mean of it."""
    if total.reduction.combine is not PRIMITIVES["add"] or total.dtype.kind != "f":
        return None
    (term,) = total.args
    is_square = is_map(term, "multiply") and term.args[0] is term.args[1]
    if not (is_square or is_map(term, "exp")) or not (found := _centred(term.args[0], total)):
        return None
    x, centre = found
    if not is_square:
        return (centre, None) if _reduces(centre, "maximum", x, total) else None
    if not is_map(centre, "divide") or not _reduces(first := _unshaped(centre.args[0]), "add", x, total):
        return None
    return (
        None if any(isinstance(node, Input | Reduce) for node in toposort(centre.args[1:])) else (first, centre.args[1])
    )


def _broadcast_back(nodes: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    """The nodes that are broadcast back over all their elements, as a softmax's sum is and a loss's is not."""
    whole, broadcast = set(results), set[Node]()
    for node in reversed(nodes):
        if node in whole:
            whole.update(node.args[1:] if isinstance(node, Gather | Slice) else node.args)
        whole.update(node.args if isinstance(node, Reduce) else ())
        if (node in broadcast and not isinstance(node, Reduce)) or (node in whole and isinstance(node, Broadcast)):
            broadcast.update(node.args)
    return broadcast


def merge_online_reductions(graph: Graph, context: Context) -> Graph:
    """Rewrites sum(exp(x - max(x))) and sum((x - sum(x) / n) ** 2), where x cannot stay on chip between the two."""
    guards, target, choices = context.guards, context.target, context.choices
    if not target.is_gpu:  # a CPU finds x in its caches the second time
        return graph
    nodes = toposort(graph.results)
    pairs = {pair[0]: (total, pair[1]) for total in nodes if isinstance(total, Reduce) and (pair := _pair(total))}
    layouts, broadcast = (
        Layouts(graph, guards, regrouping=True),
        _broadcast_back(nodes, graph.results) if pairs else set(),
    )

    def stays_on_chip(first: Reduce, total: Reduce) -> bool:
        (x,), axes = first.args, first.reduction.axes
        order = range(len(x.shape)) if choices.batch_invariant else [a for a in layouts.order(x) if x.shape[a] != 1]
        length = ix.product(x.shape[axis] for axis in axes)
        along_rows = order[-1] in axes and order[-1] == max(order)
        if guards.prefers(length, IN_REGISTERS["rows" if along_rows else "columns"]):
            return True
        if choices.batch_invariant or not along_rows or total not in broadcast:
            return False
        size, tiles = _stored_bytes(x), ix.product(first.shape)
        # Rows of odd length can be aligned for vector loads, unless they have weights, as a variance's mostly do.
        access = size * math.gcd(guards.value(x.shape[order[-1]]), 8) if pairs[first][1] else VECTOR_BYTES
        return bool(cluster_for(size * guards.value(length), guards.value(tiles), target, access, choices.blocks))

    pairs = {first: rest for first, rest in pairs.items() if not stays_on_chip(first, rest[0])}
    new: dict[Node, Node] = {}
    labels: dict[Node, str] = {}
    for node in nodes if pairs else ():
        if isinstance(node, Reduce) and node in pairs:
            total, divisor = pairs[node]
            merged = _Merged(total, new[node.args[0]])
            flat = divisor and Reshape((divisor,), total.shape, divisor.dtype)
            new[node], new[total] = merged.moments(flat) if flat else merged.exp_sum()
            made = toposort([new[total]], labels) if total in graph.labels else ()
            labels |= {part: graph.labels[total] for part in made if part not in labels}
        elif node not in new:
            new[node] = node.with_args([new[arg] for arg in node.args])
        if node in graph.labels:
            labels.setdefault(new[node], graph.labels[node])
    return replace(graph.with_nodes(new), labels=labels) if pairs else graph
