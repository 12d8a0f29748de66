"""Rewrites that get each matmul ready for its template, or do without one."""

from __future__ import annotations

from fusewright.fusion.layouts import Layouts
from fusewright.ir import dtypes as dt
from fusewright.ir.choices import Choices
from fusewright.ir.graph import Graph, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Conv, Matmul, Node
from fusewright.ir.target import Target
from fusewright.ops import casts, linalg, reductions, views
from fusewright.ops.array import Array
from fusewright.passes.epilogues import Claim, claims, transposed, with_epilogues
from fusewright.passes.implicit_gemm import as_matmuls
from fusewright.passes.operands import Factors
from fusewright.passes.rewriting import retraced
from fusewright.schedule.auto.dims import step
from fusewright.templates.matmul import tiles
from fusewright.templates.matmul.problem import can_pair


def _widened(graph: Graph, guards: Guards) -> Graph:
    """Where the tensor cores have no float8, float16 holds each exactly."""

    def rule(_: Node, node: Node, __: list[Node]) -> Array | None:
        if not isinstance(node, Matmul | Conv) or node.args[0].dtype not in (dt.float8_e4m3fn, dt.float8_e5m2):
            return None
        return Array(node.with_args([*(casts.cast(arg, dt.float16) for arg in node.args[:2]), *node.args[2:]]))

    return retraced(graph, guards, rule)


def _without_thin_ones(graph: Graph, guards: Guards, choices: Choices) -> Graph:
    """A product with a vector is an ordinary reduction, and so is one of integers that no template takes."""

    def rule(_: Node, node: Node, __: list[Node]) -> Array | None:
        if not isinstance(node, Matmul) or node.attr.grouped:
            return None
        a, b = map(Array, node.args)
        is_thin = 1 in (*node.shape[-2:], a.extents[-1]) and not choices.batch_invariant
        if not is_thin and (a.dtype.kind == "f" or a.dtype.bits == 8):
            return None
        return linalg.summed_products(views.expand_dims(a, -2), views.expand_dims(b.mT, -3), [a.ndim])

    return retraced(graph, guards, rule)


def _oriented(graph: Graph, guards: Guards, row_major: bool) -> Graph:
    """A pair's shared factor goes on the left. Otherwise, the result's columns lie side by side in memory."""
    layouts, stored = Layouts(graph, guards, row_major=row_major), {*graph.results, *graph.stored}

    def is_better_transposed(claim: Claim) -> bool:
        first, *others = claim.products
        if others or first.attr.grouped == "rows":
            return not all(can_pair(first, other) for other in others)
        nodes = list(reversed(claim.nodes))
        last = next((node for node in nodes if node in stored), nodes[0])
        address = layouts.likely_buffer(last).address(claim.nodes[last].at)
        return step(address, "row", guards) == 1 != step(address, "column", guards)

    flipped = {product for claim in claims(graph) if is_better_transposed(claim) for product in claim.products}
    return retraced(graph, guards, lambda old, node, _: Array(transposed(node)).mT if old in flipped else None)


def _fed(graph: Graph, guards: Guards, target: Target, choices: Choices, row_major: bool) -> Graph:
    layouts = Layouts(graph, guards, row_major=row_major)

    def rule(_: Node, node: Node, stored: list[Node]) -> Array | None:
        if not isinstance(node, Matmul):
            return None
        factors = Factors(node, layouts, guards, target, stored)
        args = [factors.settled(0), factors.settled(1), *node.args[2:]]
        stored += args[2:]
        may_split = target.is_gpu and not choices.batch_invariant and not node.attr.grouped
        if (parts := tiles.parts_for(factors.work, target) if may_split else 1) == 1:
            return Array(node.with_args(args))
        split = Matmul(tuple(args), (parts, *node.shape), node.dtype, node.attr._replace(split_k=parts))
        return reductions.sum(Array(split), 0, dtype=node.dtype)

    return retraced(graph, guards, rule)


def prepare_products(
    graph: Graph, guards: Guards, target: Target, choices: Choices, row_major: bool, reduces: bool
) -> Graph:
    """Thin ones go before the claims, which they would cut short. A transpose changes how the factors are loaded,
    and their copies may join the epilogues before them."""
    if not any(isinstance(node, Matmul | Conv) for node in toposort(graph.results)):
        return graph
    graph = _widened(graph, guards) if target.is_gpu and not target.has_fp8_mma else graph
    graph = _without_thin_ones(as_matmuls(graph, guards, target), guards, choices)
    graph = _fed(_oriented(graph, guards, row_major), guards, target, choices, row_major)
    return with_epilogues(graph, guards, reduces and target.is_gpu and not choices.batch_invariant)
