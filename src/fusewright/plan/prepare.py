"""Rewrites of the whole graph that come before partitioning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.autoschedule.limits import piece_length, too_long
from fusewright.ir import index as ix
from fusewright.ir.graph import Graph, Node, filled, rewrite, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.target import Target
from fusewright.plan.layouts import Layouts


def resolve_extents(graph: Graph, guards: Guards) -> Graph:
    """Spell alike the extents that tracing found equal."""

    def every(items: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(map(guards.resolve, items))

    def resolved(node: Node) -> Node:
        attr = node.attr
        if node.op in ("slice", "pad"):
            attr = every(attr) if node.op == "pad" else (every(attr[0]), attr[1])
        return Node(node.op, node.args, every(node.shape), node.dtype, attr)

    inputs = tuple(replace(buffer, shape=every(buffer.shape), strides=every(buffer.strides)) for buffer in graph.inputs)
    return replace(graph.rewritten(resolved), inputs=inputs)


def _permuted(node: Node, axes: Sequence[int]) -> Node:
    return Node("permute", (node,), [node.shape[axis] for axis in axes], node.dtype, tuple(axes))


def split_reductions(graph: Graph, guards: Guards, target: Target) -> Graph:
    """Reduce a long axis in pieces, which blocks share, and then reduce the pieces."""
    layouts = Layouts(graph, guards)

    def split(node: Node) -> Node:
        if node.op != "reduce":
            return node
        (x,), reduction = node.args, node.attr
        order = layouts.order(x)
        kept, reduced = ([axis for axis in order if (axis in reduction.axes) == side] for side in (False, True))
        along_rows = [axis for axis in order if x.shape[axis] != 1][-1] in reduced
        rest, length = [x.shape[axis] for axis in kept], ix.product(x.shape[axis] for axis in reduced)
        if not too_long(length, ix.product(rest), along_rows, guards, target):
            return node

        def shape(*middle: Index) -> tuple[Index, ...]:
            return (*rest, *middle) if along_rows else (*middle, *rest)

        piece = piece_length(target, along_rows)
        pieces, place = guards.extent(ix.ceil_div(length, piece)), len(rest) if along_rows else 0
        flat = Node(
            "reshape", (_permuted(x, kept + reduced if along_rows else reduced + kept),), shape(length), x.dtype
        )
        whole = shape(pieces * piece)
        padded = Node("pad", (flat, filled(reduction.identity, whole)), whole, x.dtype, (0,) * len(whole))
        cut = Node("reshape", (padded,), shape(pieces, piece), x.dtype)
        partial = Node("reduce", (cut,), shape(pieces), x.dtype, reduction._replace(axes=(place + 1,)))
        total = split(Node("reduce", (partial,), rest, x.dtype, reduction._replace(axes=(place,))))
        return _permuted(total, [kept.index(axis) for axis in sorted(kept)])

    rebuilt = rewrite(graph.results, split)
    labels = {new: graph.labels[old] for old, new in rebuilt.items() if old in graph.labels}
    for whole, label in list(labels.items()):  # the pieces belong to the same op
        for part in toposort(whole.args, labels):
            labels.setdefault(part, label)
    return replace(graph.with_nodes(rebuilt), labels=labels)
