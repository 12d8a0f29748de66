"""Rewrites that get each matmul ready for its template, or do without one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.autoschedule import Choices
from fusewright.autoschedule.dims import step
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.graph import ANCHORS, VIEWS, Graph, InOrder, Node, cost, toposort, viewed
from fusewright.ir.guards import Guards
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.ops import casts, products, reductions, views
from fusewright.ops.array import Array
from fusewright.plan.convolutions import as_matmuls
from fusewright.plan.epilogues import Claim, claims, transposed, with_epilogues
from fusewright.plan.layouts import Layouts, in_order
from fusewright.plan.rewriting import retraced
from fusewright.products import loaders, tiles
from fusewright.products.lanes import piece
from fusewright.products.problem import Scalars, can_pair, reads_in

#: A factor is computed as it is loaded if that takes so few instructions, and if the other is so narrow that few
#: tiles need it.
_CHEAP, _NARROW = 24, 128
#: Loading one element at a time for so many steps costs less than the launch of a copy.
_FEW_STEPS = 3


def _widened(graph: Graph, guards: Guards) -> Graph:
    """Where the tensor cores have no float8, float16 holds each exactly."""

    def rule(_: Node, node: Node, __: list[Node]) -> Array | None:
        if node.op not in ("matmul", "conv") or node.args[0].dtype not in (dt.float8_e4m3fn, dt.float8_e5m2):
            return None
        return Array(node.with_args([*(casts.cast(arg, dt.float16) for arg in node.args[:2]), *node.args[2:]]))

    return retraced(graph, guards, rule)


def _without_thin_ones(graph: Graph, guards: Guards, choices: Choices) -> Graph:
    """A product with a vector is an ordinary reduction, and so is one of integers that no template takes."""

    def rule(_: Node, node: Node, __: list[Node]) -> Array | None:
        if node.op != "matmul" or node.attr.grouped:
            return None
        a, b = map(Array, node.args)
        is_thin = 1 in (*node.shape[-2:], a.extents[-1]) and not choices.batch_invariant
        if not is_thin and (a.dtype.kind == "f" or a.dtype.bits == 8):
            return None
        return products.summed_products(views.expand_dims(a, -2), views.expand_dims(b.mT, -3), [a.ndim])

    return retraced(graph, guards, rule)


def _oriented(graph: Graph, guards: Guards, row_major: bool) -> Graph:
    """A pair's shared factor goes on the left. Otherwise, the result's columns lie side by side in memory."""
    layouts = Layouts(graph, guards, row_major=row_major)

    def is_better_transposed(claim: Claim) -> bool:
        first, *others = claim.products
        if others or first.attr.grouped == "rows":
            return not all(can_pair(first, other) for other in others)
        nodes = list(reversed(claim.nodes))
        last = next((node for node in nodes if node in (*graph.results, *graph.stored)), nodes[0])
        address = layouts.likely_buffer(last).address(claim.nodes[last].at)
        return step(address, "row", guards) == 1 != step(address, "column", guards)

    flipped = {product for claim in claims(graph) if is_better_transposed(claim) for product in claim.products}
    return retraced(graph, guards, lambda old, node, _: Array(transposed(node)).mT if old in flipped else None)


def _source(factor: Node, stored: Sequence[Node]) -> tuple[Node, bool]:
    """What lies under its views and its frames of zeros, and whether a window repeats that."""
    repeats = False
    while factor not in stored:
        around = viewed(factor.args[1]) if factor.op == "pad" else factor
        if factor.op not in VIEWS and (factor.op != "pad" or around.op != "constant" or any(around.attr)):
            break
        factor, repeats = factor.args[0], repeats or factor.op == "window"
    return factor, repeats


class _Factors:
    """Settles where each factor comes from: memory as it is, its own arithmetic, or a copy that loads quickly."""

    def __init__(self, product: Node, layouts: Layouts, guards: Guards, target: Target, stored: list[Node]) -> None:
        self.product, self.layouts, self.guards, self.target, self.stored = product, layouts, guards, target, stored
        a, b = product.args[:2]
        lengths = (
            ix.product(product.args[2].shape if product.attr.grouped else a.shape[:-2]),
            a.shape[-2],
            b.shape[-1],
            a.shape[-1],
        )
        self.work = tiles.work_of(product.attr, a.dtype, lengths, guards, target)
        steps = math.ceil(self.work.terms * a.dtype.itemsize / LINE_BYTES)
        turns = self.work.batch * self.work.rows * self.work.columns / (_NARROW**2 * target.processors)
        self.is_tiny = steps * math.ceil(turns) <= _FEW_STEPS

    def _loads(self, factor: Node, side: int, sources: Sequence[Node]) -> tuple[bool, bool]:
        """Whether it is quick, and whether it lies along its rows or columns."""
        trial = self.guards.fork()
        value = Scalars({node: self.layouts.likely_buffer(node) for node in sources}, [factor], trial).factor(
            factor, side
        )
        if not self.target.is_gpu:
            slopes = [ix.slope(read.attr.at[0], name) for read in reads_in([value]) for name in ("place", "term")]
            return 1 in slopes, False
        (loader,) = loaders.loaders_for([value], side, factor.shape, self.product.attr, trial, self.target)
        self.guards.adopt(trial)
        in_vectors = loader.width > 1 and any(piece(read, loader.width) for read in reads_in([loader.value]))
        return loader.is_quick or (loader.kind == "values" and in_vectors), loader.turned

    def settled(self, side: int) -> Node:
        factor = self.product.args[side]
        source, repeats = _source(factor, self.stored)
        is_narrow = (self.work.columns, self.work.rows)[side] <= _NARROW
        if source.args and source not in self.stored and not repeats and is_narrow:
            nodes = toposort([source], _Beyond())
            is_cheap = sum(map(cost, nodes)) <= _CHEAP and all(
                node.op not in ANCHORS and node not in self.stored for node in nodes
            )
            if is_cheap and (
                self.is_tiny or self._loads(factor, side, [node for node in nodes if node.op == "input"])[0]
            ):
                return factor
        is_quick, turned = self._loads(factor, side, [source])
        if is_quick or repeats or self.is_tiny or (is_narrow and not self.target.is_gpu):
            self.stored += [source] * (source.op != "input")
            return factor
        spread = factor.op == "broadcast" and factor.args[0].shape[-2:] == factor.shape[-2:]
        alone, rank = factor.args[0] if spread else factor, len(factor.shape)
        inner = rank - 1 - (side != turned)
        whole = LINE_BYTES // 2 // factor.dtype.itemsize
        pitch = self.guards.extent(ix.ceil_div(alone.shape[inner], whole)) * whole
        self.stored.append(in_order(alone, InOrder((*range(rank - 2), 2 * rank - 3 - inner, inner), pitch)))
        return factor.with_args(self.stored[-1:]) if spread else self.stored[-1]


class _Beyond:
    """Ends a search at the anchors, which a factor's own arithmetic cannot include."""

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node.op in ANCHORS


def _fed(graph: Graph, guards: Guards, target: Target, choices: Choices, row_major: bool) -> Graph:
    layouts = Layouts(graph, guards, row_major=row_major)

    def rule(_: Node, node: Node, stored: list[Node]) -> Array | None:
        if node.op != "matmul":
            return None
        factors = _Factors(node, layouts, guards, target, stored)
        args = [factors.settled(0), factors.settled(1), *node.args[2:]]
        stored += args[2:]
        may_split = target.is_gpu and not choices.batch_invariant and not node.attr.grouped
        if (parts := tiles.parts_for(factors.work, target) if may_split else 1) == 1:
            return Array(node.with_args(args))
        split = Node("matmul", args, (parts, *node.shape), node.dtype, node.attr._replace(parts=parts))
        return reductions.sum(Array(split), 0, dtype=node.dtype)

    return retraced(graph, guards, rule)


def prepare_products(
    graph: Graph, guards: Guards, target: Target, choices: Choices, row_major: bool, reduces: bool
) -> Graph:
    """Thin ones go before the claims, which they would cut short. A transpose changes how the factors are loaded,
    and their copies may join the epilogues before them."""
    if not any(node.op in ("matmul", "conv") for node in toposort(graph.results)):
        return graph
    graph = _widened(graph, guards) if target.is_gpu and not target.has_warpgroups else graph
    graph = _without_thin_ones(as_matmuls(graph, guards, target), guards, choices)
    graph = _fed(_oriented(graph, guards, row_major), guards, target, choices, row_major)
    return with_epilogues(graph, guards, reduces and target.is_gpu and not choices.batch_invariant)
