"""Turns matmuls of few rows into GEMVs, which compute their weights as they load them and never store them."""

from __future__ import annotations

import collections
from collections.abc import Collection

from fusewright.fusion.cost import typical_bytes
from fusewright.fusion.ordering import walk
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import Graph, cost, toposort, viewed
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Anchor, Conv, Gemv, Input, Matmul, Node
from fusewright.ir.target import Target
from fusewright.ops import views
from fusewright.ops.array import Array
from fusewright.passes.epilogues import transposed
from fusewright.passes.rewriting import Context, Rewriter
from fusewright.templates.gemv.problem import MOST_GEMVS

#: K must be a multiple of this, which is one step of an MMA.
_K_MULTIPLE = 16
#: A weight is computed as it is loaded if that takes at most this many instructions and nodes.
_MOST_INSTRUCTIONS, _MOST_NODES = 160, 400
#: The most rows for packed weights and for others. With more, the matmul template is faster.
_MOST_PACKED_ROWS, _MOST_GPU_ROWS, _MOST_CPU_ROWS = 128, 32, 16
#: The least N and K, for packed weights and for others. With less, an ordinary reduction is as fast.
_LEAST_COLUMNS, _LEAST_DEPTH = 16, {True: 32, False: 128}
#: Blocks do not split K. So a long K needs this many columns to keep the SMs busy, unless the weights are packed.
_LONG_DEPTH, _MANY_COLUMNS = 4096, 1024


def most_gemv_rows(columns: int, depth: int, dtype: DType, is_packed: bool, target: Target) -> int:
    """Up to how many rows a matmul runs as a GEMV. Packed weights are computed from fewer bytes than they take."""
    if dtype not in (dt.bfloat16, dt.float16, dt.float32):
        return 0
    if depth % _K_MULTIPLE or depth < _LEAST_DEPTH[is_packed] or columns < _LEAST_COLUMNS:
        return 0
    if target.is_gpu and depth > _LONG_DEPTH and columns < _MANY_COLUMNS and not is_packed:
        return 0
    return min(columns, _MOST_PACKED_ROWS if is_packed else _MOST_GPU_ROWS if target.is_gpu else _MOST_CPU_ROWS)


def _inputs_of(weight: Node, stored: Collection[Node]) -> list[Node] | None:
    """The inputs that a weight is computed from, if that takes little work and no materialised node."""
    inputs, work = list[Node](), 0
    for count, node in enumerate(walk([weight], lambda x: x.args)):
        work += cost(node)
        if work > _MOST_INSTRUCTIONS or count > _MOST_NODES or isinstance(node, Anchor | Conv) or node in stored:
            return None
        if isinstance(node, Input):
            inputs.append(node)
    return inputs


def _fix_layout(weight: Node, graph: Graph, guards: Guards) -> None:
    """Specialises the plan to the weight's lengths and strides, so that its groups and words have constant places."""
    for node in toposort([weight]):
        strides = graph.inputs[node.position].strides if isinstance(node, Input) else ()
        for size in (*node.shape, *strides):
            for atom in ix.atoms(guards.resolve(size)):
                guards.fix(ix.of_atom(atom))


def _is_gemv(matmul: Matmul, rewriter: Rewriter) -> bool:
    (x, weight), guards = matmul.args, rewriter.guards
    lengths = [guards.resolve(length) for length in (x.shape[-2], *weight.shape[-2:])]
    inputs = None if any(map(guards.is_unknown, lengths)) else _inputs_of(weight, rewriter.stored)
    if not inputs:
        return False
    rows, depth, columns = lengths
    is_packed = sum(typical_bytes(node, guards) for node in inputs) < typical_bytes(weight, guards)
    if not is_packed and guards.has_changed(depth, columns):  # each new size would need a kernel of its own
        return False
    most = most_gemv_rows(guards.value(columns), guards.value(depth), x.dtype, is_packed, rewriter.target)
    if not most or not guards.at_most(rows, most, for_speed=True):
        return False
    guards.at_most(rows, most)  # now as a guard that the kernel needs
    _fix_layout(weight, rewriter.graph, guards)
    return True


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
                if viewed(x).args:
                    rewriter.stored.append(viewed(x))
                gemv = Array(Gemv((x, weight), matmul.shape[-2:], node.dtype, node.spec, readers[x] // MOST_GEMVS))
                readers[x] += 1
                return views.reshaped(gemv if matmul is node else gemv.mT, node.shape)
        return None

    return Rewriter(graph, context).apply(Matmul, rule)
