"""Stores a norm's input with its rows contiguous, where only our kernels can see the layout.

A sum takes its first operand's layout. So a residual stream that starts from a transposed convolution result would
stay transposed through every layer, and each norm would have to transpose it.
"""

import torch
from torch import fx

from fusewright.torch.fx_utils import packet
from fusewright.torch.metadata import TensorMetadata, device_of
from fusewright.torch.partition.operator_support import OperatorSupport, Role

aten = torch.ops.aten
_ROW_NORMS = (aten.native_layer_norm, aten._fused_rms_norm)


def _is_transposed(metadata: object) -> bool:
    if not isinstance(metadata, TensorMetadata) or not device_of(metadata.device).target.is_gpu:
        return False
    return len(metadata.shape) > 1 and metadata.shape[-1] > 1 and metadata.strides[-1] > 1


def store_rows_for_norms(graph: fx.Graph, support: OperatorSupport) -> None:
    """Changes the layout of each transposed tensor that reaches a norm through pointwise ops."""
    reaching: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if support.roles[node] is not Role.KERNEL:
            continue
        if packet(node) in _ROW_NORMS:
            reaching.add(node.args[0])
        elif node in reaching and _is_transposed(support.metadata(node)):
            is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or packet(node) is aten._to_copy
            if is_pointwise and all(support.roles[x] is Role.KERNEL for x in node.users):
                support.make_row_major(node)
                reaching.update(node.all_input_nodes)
