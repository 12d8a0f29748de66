"""Turns matmuls of few rows into GEMVs, which compute their weights as they load them and never store them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping

from fusewright.backends.generate import code_generator
from fusewright.fusion.cost import transfers, typical_bytes
from fusewright.fusion.ordering import walk
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import Cost
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import Graph, is_zero, toposort, viewed
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Gemv, Matmul, Node, Pad
from fusewright.ir.target import Target
from fusewright.ops import views
from fusewright.ops.array import Array
from fusewright.passes.epilogues import transposed
from fusewright.passes.rewriting import Context, Rewriter
from fusewright.passes.weights import fix_sizes, inlined, packed_operand
from fusewright.schedule import Fusion
from fusewright.templates.gemv.config import is_long_and_narrow
from fusewright.templates.gemv.problem import MOST_GEMVS

#: K must be a multiple of this, which is one step of an MMA.
_K_MULTIPLE = 16
#: The most rows for unpacked weights and for packed ones. With more, the matmul template is faster. A GPU multiplies
#: float32 without its tensor cores.
_MOST_ROWS = {"cpu": (16, 128), "tensor cores": (32, 128), "simt": (16, 32)}
#: For bfloat16 on a CPU whose matmul has dot-product instructions for it.
_MOST_ROWS_BESIDE_DOT_PRODUCTS = 48
#: With more rows, an async MMA is faster, if the matmul template can dequantise the weight.
_MOST_ROWS_BESIDE_ASYNC_MMA = 32
#: The least N, and the least K for unpacked weights and for packed ones. With less, an ordinary reduction is as fast.
_LEAST_COLUMNS, _LEAST_DEPTH = 16, (128, 32)
#: On a GPU, an unpacked weight gives a GEMV too few blocks if N is below the first number and K is above the second.
_FEW_COLUMNS, _DEPTH_FOR_FEW_COLUMNS = 1024, 4096
#: How many of the producers of a matmul's input are searched for an earlier matmul.
NEARBY_NODES = 64


def most_gemv_rows(
    columns: int, depth: int, dtype: DType, target: Target, is_packed: bool, follows_matmul: bool
) -> int:
    """Up to how many rows a matmul runs as a GEMV. Packed weights are computed from fewer bytes than they take.

    With a long K and a small N, an unpacked GEMV wins only if PDL overlaps its first loads with an earlier matmul.
    """
    if dtype not in (dt.bfloat16, dt.float16, dt.float32):
        return 0
    if depth % _K_MULTIPLE or depth < _LEAST_DEPTH[is_packed] or columns < _LEAST_COLUMNS:
        return 0
    has_few_blocks = columns < _FEW_COLUMNS and depth > _DEPTH_FOR_FEW_COLUMNS
    is_slower = has_few_blocks or (is_long_and_narrow(columns, depth) and not follows_matmul)
    if target.is_gpu and is_slower and not is_packed:
        return 0
    unit = "cpu" if not target.is_gpu else "simt" if dtype is dt.float32 else "tensor cores"
    most = min(columns, _MOST_ROWS[unit][is_packed])
    if unit == "cpu" and dtype is dt.bfloat16 and code_generator(target).has_bfloat16_dot_products():
        return min(most, _MOST_ROWS_BESIDE_DOT_PRODUCTS)
    return most


def _is_packed(weight: Node, inputs: Mapping[Node, Buffer], guards: Guards) -> bool:
    if weight in inputs:
        return False
    *read, _ = transfers(Fusion(inputs, {weight: next(iter(inputs.values()))}), guards)
    return Cost(tuple(read)).bytes_moved(guards.value) < typical_bytes(weight, guards)


def _is_gemv(matmul: Matmul, rewriter: Rewriter) -> bool:
    """If so, it specialises the plan to the weight's layout, so that its groups and words have constant places."""
    (x, weight), guards = matmul.args, rewriter.guards
    (nodes, inputs, sizes), rows = inlined(weight, rewriter), guards.resolve(x.shape[-2])
    if not inputs or any(map(guards.is_unknown, (rows, *sizes))) or guards.must_keep(*sizes):
        return False
    is_packed = _is_packed(weight, inputs, guards)
    # The general kernels are as fast for an unpacked weight. They serve many sizes, and load a concatenation better.
    if not is_packed and (guards.has_changed(*sizes) or any(isinstance(node, Pad) for node in nodes)):
        return False
    depth, columns = map(guards.value, weight.shape[-2:])
    before = itertools.islice(walk([x], lambda node: node.args), NEARBY_NODES)
    follows_matmul = any(isinstance(node, Matmul) for node in before)
    most = most_gemv_rows(columns, depth, x.dtype, rewriter.target, is_packed, follows_matmul)
    is_many = rewriter.target.has_async_mma and _MOST_ROWS_BESIDE_ASYNC_MMA < guards.value(rows) <= most
    if is_many and packed_operand(matmul, True, rewriter):
        most = _MOST_ROWS_BESIDE_ASYNC_MMA
    if not most or not guards.at_most(rows, most, for_speed=guards.value(rows) > most):
        return False
    fix_sizes(sizes, guards)
    return True


def _unpadded(x: Node) -> Node:
    """The node under x's views, and under the zeros that fill it up to a packed weight's K."""
    x = viewed(x)
    return viewed(x.args[0]) if isinstance(x, Pad) and is_zero(x.args[1]) else x


def find_gemvs(graph: Graph, context: Context) -> Graph:
    """A GEMV's sums depend on its number of rows, so a batch-invariant plan has none."""
    if context.choices.batch_invariant or not any(isinstance(node, Matmul) for node in toposort(graph.results)):
        return graph
    readers = collections.Counter[Node]()

    def rule(node: Matmul, rewriter: Rewriter) -> Array | None:
        if node.spec.grouped or ix.product(node.shape[:-2]) != 1:
            return None
        for matmul in (node, transposed(node)):
            if _is_gemv(matmul, rewriter):
                x, weight = (views.reshaped(Array(arg), arg.shape[-2:]).node for arg in matmul.args)
                # The prologue is materialised here, and the template takes it back if every block can afford it.
                if (source := _unpadded(x)).args:
                    rewriter.stored.append(source)
                gemv = Array(Gemv((x, weight), matmul.shape[-2:], node.dtype, node.spec, readers[x] // MOST_GEMVS))
                readers[x] += 1
                return views.reshaped(gemv if matmul is node else gemv.mT, node.shape)
        return None

    return Rewriter(graph, context).apply(Matmul, rule)
