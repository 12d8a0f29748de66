"""Rounding to a narrow float takes a CPU several instructions, some or all of which can often be left out."""

from __future__ import annotations

import math
from dataclasses import replace

from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant_value, is_map
from fusewright.ir.nodes import Cast, Constant, Node
from fusewright.ir.scalars import Round
from fusewright.kernel.ir import Program, rewrite_scalars
from fusewright.kernel.passes.roundings import fused_rounding

_ARITHMETIC = ("add", "subtract", "multiply", "divide")


class UncheckedRound(Round):
    """A rounding to bfloat16 that need not test for NaN."""


def _fits(value: Node, narrow: DType) -> bool:
    """Whether the float32 value is sure to be one that the narrow dtype has."""
    while is_map(value, "negative") or is_map(value, "abs"):
        value = value.args[0]
    if isinstance(value, Round):
        return value.narrow is narrow
    return isinstance(value, Cast) and value.args[0].dtype is narrow


def _has_short_nans(value: Node) -> bool:
    """Whether a NaN here fits bfloat16. Arithmetic gives an operand's NaN, or the default one."""
    if not any(is_map(value, name) for name in _ARITHMETIC):
        return False
    numbers = [arg for arg in value.args if isinstance(arg, Constant) and not math.isnan(constant_value(arg))]
    return all(arg in numbers or _fits(arg, dt.bfloat16) for arg in value.args)


def _simplified(node: Node) -> Node:
    node = fused_rounding(node)
    if not isinstance(node, Round) or node.narrow.bits != 16:
        return node
    if _fits(node.args[0], node.narrow):
        return node.args[0]
    if node.narrow is dt.bfloat16 and _has_short_nans(node.args[0]):
        return UncheckedRound(node.args, (), node.dtype, node.narrow)
    return node


def simplify_roundings(program: Program) -> Program:
    return replace(program, body=rewrite_scalars(program.body, _simplified))
