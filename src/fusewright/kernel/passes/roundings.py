"""A cast to a narrow float and straight back becomes one rounding, which is often one instruction."""

from __future__ import annotations

from dataclasses import replace

from fusewright.ir import dtypes as dt
from fusewright.ir.nodes import Cast, Node
from fusewright.ir.scalars import Round
from fusewright.kernel.ir import Program, rewrite_scalars


def fused_rounding(node: Node) -> Node:
    if isinstance(node, Cast) and isinstance(node.args[0], Cast) and dt.is_narrow(node.args[0].dtype):
        return Round(node.args[0].args, (), node.dtype, node.args[0].dtype)
    return node


def fuse_roundings(program: Program) -> Program:
    return replace(program, body=rewrite_scalars(program.body, fused_rounding))
