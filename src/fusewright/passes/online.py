"""Online softmax and one-pass variance: two dependent reductions become one, where they would read memory twice."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

from fusewright.fusion.layouts import Layouts
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir import nodes
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.graph import Graph, constant, cost, filled, is_map, toposort
from fusewright.ir.nodes import Node, Primitive, Reduce
from fusewright.ops.online import EXP_SUM, MOMENTS
from fusewright.ops.pointwise import mapped
from fusewright.passes.rewriting import Context
from fusewright.passes.simplify import is_reduction
from fusewright.schedule.auto.limits import EXPENSIVE, IN_REGISTERS, cluster_for
from fusewright.schedule.inline import regroups


def _unshaped(node: Node) -> Node:
    """Without the views that only add or drop axes of length 1."""
    while isinstance(node, nodes.Reshape) and not regroups(node):
        node = node.args[0]
    return node


def _stored_bytes(node: Node) -> int:
    """The size of an element in the narrowest form that it could be kept in."""
    size = node.dtype.itemsize
    while isinstance(node, nodes.Cast | nodes.Reshape | nodes.Permute):
        node = node.args[0]
        size = min(size, node.dtype.itemsize)
    return size


def _is_expensive(x: Node) -> bool:
    leaves = {node for node in toposort([x]) if isinstance(node, nodes.Anchor)}
    return sum(map(cost, toposort([x], leaves))) >= EXPENSIVE


def _centred(node: Node, total: Reduce) -> tuple[Node, Node] | None:
    """x and c, if the node is x - c with one c for each result of the reduction `total`."""
    if not is_map(node, "subtract") or not isinstance(node.args[1], nodes.Broadcast):
        return None
    x, (centre,) = node.args[0], node.args[1].args
    kept = tuple(1 if axis in total.reduction.axes else extent for axis, extent in enumerate(x.shape))
    return (x, _unshaped(centre)) if centre.shape == kept else None


def _reduces(node: Node, name: str, x: Node, total: Reduce) -> TypeGuard[Reduce]:
    return is_reduction(node, name) and node.args == (x,) and node.reduction.axes == total.reduction.axes


def _merged(total: Reduce, combine: Primitive, identity: tuple[float, ...], *parts: Node | int) -> list[Node]:
    """The fields of the single reduction that replaces the sum `total` and the reduction that it depends on."""
    shape, dtype, triple = total.args[0].shape, total.dtype, dt.TRIPLES[total.dtype]
    alone = tuple(part if isinstance(part, Node) else filled(constant(part, dtype), shape) for part in parts)
    reduction = nodes.Reduction(combine, constant(identity, triple), total.reduction.axes)
    merged = Reduce((nodes.Pack(alone, shape, triple),), total.shape, triple, reduction)
    return [nodes.Field((merged,), total.shape, dtype, position) for position in range(3)]


def _max_and_sum(total: Reduce, x: Node) -> tuple[Node, Node]:
    row_max, weights, _ = _merged(total, EXP_SUM, (-math.inf, 0, 0), x, 1, 0)
    return row_max, mapped("add", weights, mapped("subtract", row_max, row_max))  # NaN unless the row max is finite


def _sum_and_squares(total: Reduce, x: Node, divisor: Node) -> tuple[Node, Node]:
    """The sum of squares about a centre is that about the mean, plus count * (mean - centre) ** 2."""
    count, summed, squares = _merged(total, MOMENTS, (0, 0, 0), 1, x, mapped("subtract", x, x))
    mean = mapped("divide", summed, count)
    centre = mapped("divide", summed, nodes.Reshape((divisor,), total.shape, divisor.dtype))
    zero = filled(constant(0, total.dtype), total.shape)
    gap = mapped("where", mapped("equal", mean, centre), zero, mapped("subtract", mean, centre))
    return summed, mapped("add", squares, mapped("multiply", count, mapped("multiply", gap, gap)))


def _pair(total: Reduce) -> tuple[Reduce, Node | None] | None:
    """The reduction that a sum depends on and, for a variance, the divisor that makes a mean of it."""
    if not is_reduction(total, "add") or total.dtype.kind != "f":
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
    is_count = not any(isinstance(node, nodes.Input | Reduce) for node in toposort(centre.args[1:]))
    return (first, centre.args[1]) if is_count else None


def _broadcast_back(ordered: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    """The nodes that are broadcast back over all their elements, as a softmax's sum is and a loss's is not."""
    whole, broadcast = set(results), set[Node]()
    for node in reversed(ordered):
        if node in whole:
            whole.update(node.args[1:] if isinstance(node, nodes.Gather | nodes.Slice) else node.args)
        whole.update(node.args if isinstance(node, Reduce) else ())
        if (node in broadcast and not isinstance(node, Reduce)) or (
            node in whole and isinstance(node, nodes.Broadcast)
        ):
            broadcast.update(node.args)
    return broadcast


def merge_online_reductions(graph: Graph, context: Context) -> Graph:
    """Rewrites sum(exp(x - max(x))) and sum((x - sum(x) / n) ** 2), where x cannot stay on chip between the two."""
    guards, target, choices = context.guards, context.target, context.choices
    if not target.is_gpu:  # a CPU finds x in its caches the second time
        return graph
    ordered = toposort(graph.results)
    pairs = {pair[0]: (total, pair[1]) for total in ordered if isinstance(total, Reduce) and (pair := _pair(total))}
    layouts = Layouts(graph, guards, regrouping=True)
    broadcast = _broadcast_back(ordered, graph.results) if pairs else set()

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
        blocks = cluster_for(size * guards.value(length), guards.value(tiles), target, access, choices.blocks)
        # A cluster's exchange is slower than an online pass's extra work, unless the maths is already the limit.
        return bool(blocks) and (blocks == 1 or access < VECTOR_BYTES or _is_expensive(x))

    pairs = {first: rest for first, rest in pairs.items() if not stays_on_chip(first, rest[0])}
    if not pairs:
        return graph
    new: dict[Node, Node] = {}
    labels: dict[Node, str] = {}
    for node in ordered:
        if isinstance(node, Reduce) and node in pairs:
            (total, divisor), x = pairs[node], new[node.args[0]]
            new[node], new[total] = _sum_and_squares(total, x, divisor) if divisor else _max_and_sum(total, x)
            made = toposort([new[total]], labels) if total in graph.labels else ()
            labels |= {part: graph.labels[total] for part in made if part not in labels}
        elif node not in new:
            new[node] = node.with_args([new[arg] for arg in node.args])
        if node in graph.labels:
            labels.setdefault(new[node], graph.labels[node])
    return replace(graph.with_nodes(new), labels=labels)
