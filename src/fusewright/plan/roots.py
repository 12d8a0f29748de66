"""Roots: the nodes that get memory unless they fuse. Everything else is recomputed by each root that needs it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fusewright.ir import index as ix
from fusewright.ir.graph import ANCHORS, ELEMENTWISE, VIEWS, Node, cost, toposort, viewed
from fusewright.ir.guards import Guards

#: These keep one kernel's source and parameter list small.
MOST_NODES, MOST_OPERANDS = 1200, 48
#: A shared value is computed again only if that takes few instructions, few bytes and few copies.
_CHEAP_COST, _CHEAP_READS, _MOST_COPIES = 40, 3, 12
#: What is made of a reduction's results and then repeated so often is finished in its kernel, unless it is cheap.
_WIDE_BROADCAST, _CHEAP_STATISTIC = 512, 4


def _anchors(order: Sequence[Node], required: Collection[Node], guards: Guards) -> tuple[set[Node], set[Node]]:
    """The roots that ops and size limits demand, and the nodes that would be dear to compute twice."""
    roots, dear = set(required), set()
    below: dict[Node, int] = {}  # a bit for each node inlined here
    operands: dict[Node, frozenset[Node]] = {}
    work: dict[Node, int] = {}

    def size(node: Node) -> int:
        return guards.value(ix.product(node.shape)) * node.dtype.itemsize

    for position, node in enumerate(order):
        while True:
            inlined = [arg for arg in dict.fromkeys(node.args) if arg not in roots and arg.op != "input"]
            operands[node] = frozenset(node.args).difference(inlined).union(*(operands[arg] for arg in inlined))
            below[node] = 1 << position
            for arg in inlined:
                below[node] |= below[arg]
            if (len(operands[node]) <= MOST_OPERANDS and below[node].bit_count() <= MOST_NODES) or not inlined:
                break
            roots.add(max(inlined, key=lambda arg: below[arg].bit_count()))
        own = cost(node) + sum(work[arg] for arg in inlined)
        work[node] = 0 if node.op == "broadcast" else min(own, _CHEAP_COST + 1)
        loaded = sum(min(size(leaf), size(node)) for leaf in operands[node])
        if node.op in ANCHORS:
            roots.add(node)
        elif work[node] > _CHEAP_COST or loaded > _CHEAP_READS * size(node):
            dear.add(node)
        if node.op == "broadcast" and size(node) > _WIDE_BROADCAST * size(node.args[0]):
            source = viewed(node)
            is_statistic = any(leaf.op == "reduce" for leaf in operands[source])
            roots |= {source} if is_statistic and work[source] > _CHEAP_STATISTIC else set()
    return roots, dear


def choose_roots(required: Sequence[Node], guards: Guards) -> dict[Node, list[Node]]:
    """Each root, in an order that can run, with the roots and inputs that it reads."""
    order = toposort(required)
    roots, dear = _anchors(order, required, guards)
    # A node is computed once for each root and each chain of views that leads to it.
    routes: dict[Node, set[object]] = {node: set() for node in order}
    for node in reversed(order):
        copies = len(routes[node])
        computes = node.op not in VIEWS and bool(node.args) and 0 not in node.shape
        if computes and ((copies > _MOST_COPIES and not _is_filler(node)) or (copies > 1 and node in dear)):
            roots.add(node)
        mine: set[object] = {node} if node in roots else routes[node]
        if node.op not in ELEMENTWISE:
            mine = {hash((route, node.op, node.shape, node.attr, node.op == "gather" and node)) for route in mine}
        for arg in node.args:
            routes[arg] |= mine
    leaves = roots | {node for node in order if node.op == "input"}
    return {root: [n for n in toposort(root.args, leaves) if n in leaves] for root in order if root in roots}


def _is_filler(node: Node) -> bool:
    """A converted constant, coordinate or Python number, which is free wherever it is used."""
    while node.op == "cast":
        node = node.args[0]
    return node.op in ("constant", "iota", "scalar")
