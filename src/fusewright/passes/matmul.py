"""Rewrites that get each matmul ready for its template, or do without one."""

from __future__ import annotations

from fusewright.fusion.ordering import inverted
from fusewright.ir import dtypes as dt
from fusewright.ir.graph import Graph, is_map, toposort, viewed
from fusewright.ir.nodes import Cast, Conv, Gemv, Matmul, Node
from fusewright.ops import casts, linalg, reductions, views
from fusewright.ops.array import Array
from fusewright.ops.creation import ones
from fusewright.passes.epilogues import Claim, assume_halves, claims, likely_stored, transposed, with_epilogues
from fusewright.passes.implicit_gemm import expand_convolutions
from fusewright.passes.operands import Operands
from fusewright.passes.rewriting import Context, Rewriter
from fusewright.schedule.auto.dims import step
from fusewright.templates.matmul import cost
from fusewright.templates.matmul.problem import can_pair


def _with_fp8_widened(node: Node, _: Rewriter) -> Array | None:
    """Where the tensor cores have no float8, float16 holds each exactly."""
    if not dt.is_float8(node.args[0].dtype):
        return None
    return Array(node.with_args([*(casts.cast(arg, dt.float16) for arg in node.args[:2]), *node.args[2:]]))


def _unscaled(operand: Node) -> tuple[Node, Node] | None:
    """The float8 array that a block-scaled operand is made of, and the scale of each of its elements."""
    wide, scale = operand.args if is_map(operand, "multiply") else (operand, None)
    if not isinstance(wide, Cast) or not dt.is_float8(wide.args[0].dtype) or operand.dtype is not dt.float32:
        return None
    return wide.args[0], scale or ones(operand.shape, dtype=dt.float32).node


def _with_scales_apart(node: Matmul, rewriter: Rewriter) -> Array | None:
    """Separates scales from float8 arrays that tensor cores can take. Otherwise the matmul stays float32."""
    if not node.spec.block_scaled or isinstance(node, Gemv):
        return None
    a, b = map(_unscaled, node.args)
    if not (a and b and rewriter.target.has_fp8_mma):
        return Array(Matmul(node.args, node.shape, node.dtype, node.spec._replace(block_scaled=False)))
    return Array(node.with_args([a[0], b[0], a[1], b[1]]))


def _as_reduction(node: Matmul, rewriter: Rewriter) -> Array | None:
    """A matmul with a vector is an ordinary reduction, and so is one of integers wider than a byte."""
    if node.spec.grouped or isinstance(node, Gemv):
        return None
    a, b = map(Array, node.args)
    is_thin = 1 in (*node.shape[-2:], a.extents[-1]) and not rewriter.choices.batch_invariant
    if not is_thin and (a.dtype.kind == "f" or a.dtype.bits == 8):
        return None
    return linalg.summed_products(views.expand_dims(a, -2), views.expand_dims(b.mT, -3), [a.ndim])


def _oriented(graph: Graph, context: Context) -> Graph:
    """Transposes matmuls, so that a pair's shared operand is A, or else so that the result's rows are contiguous."""
    rewriter, guards, stored = Rewriter(graph, context), context.guards, {*graph.results, *graph.stored}
    users = inverted({node: node.args for node in toposort(graph.results)})

    def is_better_transposed(claim: Claim) -> bool:
        first, *others = claim.matmuls
        if any(isinstance(matmul, Gemv) for matmul in claim.matmuls) or claim.has_halves:
            return False
        if others or first.spec.grouped == "rows":
            return not all(can_pair(first, other) for other in others)
        last = likely_stored(claim, users, stored, guards)
        address = rewriter.layouts.likely_buffer(last).address(claim.nodes[last].at)
        return step(address, "row", guards) == 1 != step(address, "column", guards)

    flipped = {matmul for claim in claims(graph) if is_better_transposed(claim) for matmul in claim.matmuls}

    def rule(node: Matmul, _: Rewriter) -> Array | None:
        return Array(transposed(node)).mT if rewriter.originals[node] in flipped else None

    return rewriter.apply(Matmul, rule)


def _with_prepared_operands(node: Matmul, rewriter: Rewriter) -> Array | None:
    if isinstance(node, Gemv):
        return None
    operands, target = Operands(node, rewriter), rewriter.target
    args = [*operands.prepared(), *node.args[2:]]
    rewriter.stored += [node.ends] if node.ends else [x for x in map(viewed, node.scales) if x.args]
    # Split-K: the kernel stores one partial result for each range of K, and a reduction adds them.
    may_split = target.is_gpu and not rewriter.choices.batch_invariant and not node.spec.grouped
    splits = cost.split_k_for(operands.shape, target) if may_split else 1
    if splits == 1:
        return Array(node.with_args(args))
    split = Matmul(tuple(args), (splits, *node.shape), node.dtype, node.spec._replace(split_k=splits))
    return reductions.sum(Array(split), 0, dtype=node.dtype)


def prepare_matmuls(graph: Graph, context: Context) -> Graph:
    if not any(isinstance(node, Matmul | Conv) for node in toposort(graph.results)):
        return graph
    if context.target.is_gpu and not context.target.has_fp8_mma:
        graph = Rewriter(graph, context).apply((Matmul, Conv), _with_fp8_widened)
    graph = expand_convolutions(graph, context)
    # Matrix-vector products go before the epilogues, which they would cut short.
    graph = Rewriter(graph, context).apply(Matmul, _as_reduction)
    if any(isinstance(node, Matmul) and node.spec.block_scaled for node in toposort(graph.results)):
        graph = Rewriter(graph, context).apply(Matmul, _with_scales_apart)
    graph = assume_halves(graph, context)
    # Transposing a matmul changes how its operands load, and their copies may join the epilogues of earlier matmuls.
    graph = _oriented(graph, context)
    graph = Rewriter(graph, context).apply(Matmul, _with_prepared_operands)
    return with_epilogues(graph, context)
