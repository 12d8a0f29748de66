"""The ATen ops that run in the matmul or the attention template, and their operands."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fusewright.torch import custom_ops
from fusewright.torch.fx_utils import packet

aten = torch.ops.aten
#: Each matmul op, with the position of its left operand among the arguments.
MATMULS = {aten.mm: 0, aten.bmm: 0, aten.mv: 0, aten.dot: 0, aten._int_mm: 0, aten._scaled_mm: 0}
MATMULS |= {aten.addmm: 1, aten.baddbmm: 1, aten.addmv: 1}
CONVOLUTIONS = (aten.convolution, aten.convolution_backward)
_ATTENTIONS = (custom_ops.ATTENTION, custom_ops.ATTENTION_BACKWARD)


def uses_template(node: fx.Node) -> bool:
    kind = packet(node)
    return kind in MATMULS or kind in CONVOLUTIONS or node.target in _ATTENTIONS


def operands(node: fx.Node) -> list[fx.Node]:
    """The arguments that the node's template loads in tiles. A bias is not one."""
    kind = packet(node)
    if node.target in _ATTENTIONS:
        return [x for x in node.args[:6] if isinstance(x, fx.Node)]
    return list(node.args[MATMULS.get(kind, 0) :][: 3 if kind is aten.convolution_backward else 2])


def allows_tf32(target: Any) -> bool:
    """Whether PyTorch's current settings let this op use TF32 on a GPU."""
    kind = getattr(target, "overloadpacket", None)
    if kind not in MATMULS and kind not in CONVOLUTIONS:
        return False
    return bool((torch.backends.cuda.matmul if kind in MATMULS else torch.backends.cudnn.conv).fp32_precision == "tf32")
