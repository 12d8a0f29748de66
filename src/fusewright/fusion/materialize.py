"""Chooses the materialised nodes, which get memory unless they fuse. Any other is recomputed wherever it is needed."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence

from fusewright.fusion.cost import typical_bytes
from fusewright.fusion.inlining import Places
from fusewright.ir import nodes
from fusewright.ir.graph import cost, toposort, viewed
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Broadcast, Input, Node, Pad, View, Window
from fusewright.ir.scatter import SegmentReduce

#: These keep one kernel's source and parameter list small, since compilers are slower than linear in both.
MOST_NODES, MOST_OPERANDS = 1200, 48
_PAD_BULK = 16
#: A shared value is computed again only if that takes few instructions, few bytes and few copies.
_CHEAP_COST, _CHEAP_READS, _MOST_COPIES = 40, 3, 12
#: A function of a reduction's results that is then broadcast this often is materialised, unless it is cheap.
_WIDE_BROADCAST, _CHEAP_STATISTIC = 512, 4
#: A chain of this many views is cheap at any number of indices.
_MOST_VIEWS = 12
#: Each copy of a value repeats the pads under it, and each condition around it guards all of their loads.
#: A value is materialised where the product of the two exceeds the limit. Only the nearest few pads are counted.
_MOST_REPEATED_PADS, _NEXT_PADS = 48, 8
_PAGE_BITS = 1024


def bulk(node: Node) -> int:
    """The node's compile time, relative to an addition's. A pad's conditions and loops make it the slowest."""
    return _PAD_BULK if isinstance(node, Pad) else max(1, cost(node) // 2) if isinstance(node, nodes.Map) else 1


class _Bits:
    """A set of nodes, with a bit for each unit of bulk. It has only the pages in use, so a large graph's are small."""

    __slots__ = ("count", "pages")

    def __init__(self, start: int, count: int, others: Iterable[_Bits]) -> None:
        pages = {start // _PAGE_BITS: (1 << count) - 1 << start % _PAGE_BITS}
        for other in others:
            for page, bits in other.pages.items():
                pages[page] = pages.get(page, 0) | bits
        self.pages: dict[int, int] = pages
        self.count: int = sum(map(int.bit_count, pages.values()))


def _anchors(order: Sequence[Node], required: Collection[Node], guards: Guards) -> tuple[set[Node], set[Node]]:
    """The nodes that their ops or the size limits materialise, and those that are expensive to compute twice."""
    materialized, expensive = set(required), set()
    below: dict[Node, _Bits] = {}  # the nodes that are inlined here
    operands: dict[Node, frozenset[Node]] = {}
    work: dict[Node, int] = {}
    size = functools.cache(functools.partial(typical_bytes, guards=guards))
    for node, start in zip(order, itertools.accumulate(map(bulk, order), initial=0), strict=False):
        while True:
            inlined = [x for x in dict.fromkeys(node.args) if x not in materialized and not isinstance(x, Input)]
            operands[node] = frozenset(node.args).difference(inlined).union(*(operands[arg] for arg in inlined))
            below[node] = _Bits(start, bulk(node), (below[arg] for arg in inlined))
            if (len(operands[node]) <= MOST_OPERANDS and below[node].count <= MOST_NODES) or not inlined:
                break
            materialized.add(max(inlined, key=lambda arg: below[arg].count))
        own = cost(node) + sum(work[arg] for arg in inlined)
        work[node] = 0 if isinstance(node, Broadcast) else min(own, _CHEAP_COST + 1)
        loaded = sum(min(size(leaf), size(node)) for leaf in operands[node])
        if isinstance(node, nodes.Anchor):
            materialized.add(node)
        elif work[node] > _CHEAP_COST or loaded > _CHEAP_READS * size(node):
            expensive.add(node.args[0] if _widens(node) else node)
        if isinstance(node, Broadcast) and size(node) > _WIDE_BROADCAST * size(node.args[0]):
            source = viewed(node)
            is_statistic = any(isinstance(leaf, nodes.Reduce) for leaf in operands[source])
            if is_statistic and work[source] > _CHEAP_STATISTIC:
                materialized.add(source)
    return materialized, expensive


def _pads_under(order: Sequence[Node], materialized: Collection[Node]) -> dict[Node, int]:
    """How many pads would be inlined with each node. Those under a broadcast are left to its smaller argument."""
    found: dict[Node, frozenset[Node]] = {}
    for node in order:
        inlined = () if isinstance(node, Broadcast | Window) else (arg for arg in node.args if arg not in materialized)
        pads = frozenset([node] if isinstance(node, Pad) else ()).union(*(found[arg] for arg in inlined))
        found[node] = frozenset(itertools.islice(pads, _NEXT_PADS))
    return {node: len(pads) for node, pads in found.items()}


def _with_repeated(order: Sequence[Node], anchors: Collection[Node], expensive: Collection[Node]) -> set[Node]:
    """The anchors, and the nodes that would otherwise be computed too often or at too long an index."""
    materialized, places, pads = set(anchors), Places(), _pads_under(order, anchors)
    views: dict[Node, int] = {}  # the length of the chain of views that ends at each node
    coordinates: set[Node] = set()  # these load nothing, and are computed once for each index, by whatever route
    for node in order:
        is_integer = isinstance(node, nodes.Elementwise | View) and node.dtype.kind in "bi"
        if _is_filler(node) or (is_integer and coordinates.issuperset(node.args)):
            coordinates.add(node)
        views[node] = views[node.args[0]] + 1 if isinstance(node, View) and node not in materialized else 0
    # A node is computed once for each materialised consumer and each chain of views that leads to it.
    routes: dict[Node, set[object]] = {node: set() for node in order}
    for node in reversed(order):
        mine = routes.pop(node)
        if _widens(node):  # its operand takes half the memory
            is_repeated = False
        elif isinstance(node, View):
            is_larger = isinstance(node, Broadcast | Window)  # than its argument, and so never worth memory
            is_repeated = len(mine) > _MOST_COPIES and views[node] > _MOST_VIEWS and not is_larger
        else:
            copies = min(len(mine), len(places.of[node])) if node in coordinates else len(mine)
            is_repeated = (copies > _MOST_COPIES and not _is_filler(node)) or (len(mine) > 1 and node in expensive)
            repeats = max(len(mine), len(places.of[node])) - 1 + places.conditions(node)
            is_repeated = is_repeated or repeats * pads[node] > _MOST_REPEATED_PADS
        if node.args and 0 not in node.shape and (is_repeated or places.are_tangled(node)):
            materialized.add(node)
        if node in materialized:
            # Each row belongs either to a segmented reduction or to its partial results, so they count as one route.
            mine = {(SegmentReduce, node.args[0]) if isinstance(node, SegmentReduce) else node}
            places.load(node)
        places.visit(node, starts=node in materialized)
        if not isinstance(node, nodes.Elementwise):
            view = (type(node), node.shape, node.parameters, isinstance(node, nodes.Gather) and node)
            mine = {hash((route, view)) for route in mine}
        for arg in node.args:
            routes[arg] |= mine
    return materialized


def choose_materialized(required: Sequence[Node], guards: Guards) -> dict[Node, list[Node]]:
    """Each materialised node in topological order, with the materialised nodes and inputs that it reads."""
    order, materialized = toposort(required), set(required)
    inputs = {node for node in order if isinstance(node, Input)}
    while True:
        earlier, materialized = materialized, _with_repeated(order, *_anchors(order, materialized, guards))
        leaves = materialized | inputs
        consumers = (node for node in order if node in materialized)
        reads = {consumer: [n for n in toposort(consumer.args, leaves) if n in leaves] for consumer in consumers}
        # Each repeated value is one more operand of its readers, which may then have to be cut again.
        if materialized == earlier or all(len(operands) <= 2 * MOST_OPERANDS for operands in reads.values()):
            return reads


def _widens(node: Node) -> bool:
    """Whether it converts a computed value to a wider dtype."""
    source = node.args[0] if isinstance(node, nodes.Cast) else None
    return isinstance(source, nodes.Elementwise) and source.dtype.bits < node.dtype.bits


def _is_filler(node: Node) -> bool:
    """A converted constant, coordinate or Python number, which is free wherever it is used."""
    while isinstance(node, nodes.Cast):
        node = node.args[0]
    return isinstance(node, nodes.Constant | nodes.Iota | nodes.Scalar)
