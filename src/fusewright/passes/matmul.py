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
from fusewright.passes.operands import Operands
from fusewright.passes.rewriting import Context, retraced
from fusewright.schedule.auto.dims import step
from fusewright.templates.matmul import config
from fusewright.templates.matmul.problem import can_pair


def _with_fp8_widened(graph: Graph, guards: Guards) -> Graph:
    """Where the tensor cores have no float8, float16 holds each exactly."""

    def rule(_: Node, node: Node, __: list[Node]) -> Array | None:
        if not isinstance(node, Matmul | Conv) or node.args[0].dtype not in (dt.float8_e4m3fn, dt.float8_e5m2):
            return None
        return Array(node.with_args([*(casts.cast(arg, dt.float16) for arg in node.args[:2]), *node.args[2:]]))

    return retraced(graph, guards, rule)


def _vectors_as_reductions(graph: Graph, guards: Guards, choices: Choices) -> Graph:
    """A matmul with a vector is an ordinary reduction, and so is one of integers wider than a byte."""

    def rule(_: Node, node: Node, __: list[Node]) -> Array | None:
        if not isinstance(node, Matmul) or node.spec.grouped:
            return None
        a, b = map(Array, node.args)
        is_thin = 1 in (*node.shape[-2:], a.extents[-1]) and not choices.batch_invariant
        if not is_thin and (a.dtype.kind == "f" or a.dtype.bits == 8):
            return None
        return linalg.summed_products(views.expand_dims(a, -2), views.expand_dims(b.mT, -3), [a.ndim])

    return retraced(graph, guards, rule)


def _oriented(graph: Graph, guards: Guards, row_major: bool) -> Graph:
    """Transposes matmuls, so that a pair's shared operand is A, or else so that the result's rows are contiguous."""
    layouts, stored = Layouts(graph, guards, row_major=row_major), {*graph.results, *graph.stored}

    def is_better_transposed(claim: Claim) -> bool:
        first, *others = claim.matmuls
        if others or first.spec.grouped == "rows":
            return not all(can_pair(first, other) for other in others)
        nodes = list(reversed(claim.nodes))
        last = next((node for node in nodes if node in stored), nodes[0])
        address = layouts.likely_buffer(last).address(claim.nodes[last].at)
        return step(address, "row", guards) == 1 != step(address, "column", guards)

    flipped = {matmul for claim in claims(graph) if is_better_transposed(claim) for matmul in claim.matmuls}

    def rule(old: Node, node: Node, _: list[Node]) -> Array | None:
        return Array(transposed(node)).mT if old in flipped and isinstance(node, Matmul) else None

    return retraced(graph, guards, rule)


def _with_prepared_operands(graph: Graph, guards: Guards, target: Target, choices: Choices, row_major: bool) -> Graph:
    layouts = Layouts(graph, guards, row_major=row_major)

    def rule(_: Node, node: Node, stored: list[Node]) -> Array | None:
        if not isinstance(node, Matmul):
            return None
        operands = Operands(node, layouts, guards, target, stored)
        args = [operands.prepared(False), operands.prepared(True), *node.args[2:]]
        stored += args[2:]
        # Split-K: the kernel stores one partial result for each range of K, and a reduction adds them.
        may_split = target.is_gpu and not choices.batch_invariant and not node.spec.grouped
        splits = config.split_k_for(operands.shape, target) if may_split else 1
        if splits == 1:
            return Array(node.with_args(args))
        split = Matmul(tuple(args), (splits, *node.shape), node.dtype, node.spec._replace(split_k=splits))
        return reductions.sum(Array(split), 0, dtype=node.dtype)

    return retraced(graph, guards, rule)


def prepare_matmuls(graph: Graph, context: Context) -> Graph:
    """Matrix-vector products go before the epilogues, which they would cut short. Transposing a matmul changes how its
    operands load, and their copies may join the epilogues of earlier matmuls."""
    guards, target, choices, row_major, is_speculative = context
    if not any(isinstance(node, Matmul | Conv) for node in toposort(graph.results)):
        return graph
    graph = _with_fp8_widened(graph, guards) if target.is_gpu and not target.has_fp8_mma else graph
    graph = _vectors_as_reductions(as_matmuls(graph, guards, target), guards, choices)
    graph = _with_prepared_operands(_oriented(graph, guards, row_major), guards, target, choices, row_major)
    return with_epilogues(graph, guards, is_speculative and target.is_gpu and not choices.batch_invariant)
