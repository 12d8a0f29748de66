"""The ATen ops that run in the matmul or the attention template, and what the planner does with their operands."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusewright.fusion.ordering import walk
from fusewright.ir import dtypes as dt
from fusewright.ir.attention import FEW_QUERIES
from fusewright.ir.target import Target
from fusewright.passes.gemv import NEARBY_NODES, most_gemv_rows
from fusewright.passes.operands import NARROW
from fusewright.templates.matmul import config
from fusewright.torch import custom_ops
from fusewright.torch.aliasing import is_view
from fusewright.torch.fx_utils import named_arguments, packet
from fusewright.torch.metadata import TensorMetadata, device_of, leaves, metadata_of
from fusewright.torch.partition.direct_convs import is_direct, normed_input

aten = torch.ops.aten
#: Each matmul op, with the position of its left operand among the arguments.
MATMULS = {aten.mm: 0, aten.bmm: 0, aten.mv: 0, aten.dot: 0, aten._int_mm: 0, aten._scaled_mm: 0}
MATMULS |= {aten.addmm: 1, aten.baddbmm: 1, aten.addmv: 1, aten._grouped_mm: 0, aten._scaled_mm_v2: 0}
#: Matmuls that dequantise their weight themselves. They are always ours.
PACKED_MATMULS = (aten._weight_int8pack_mm, aten._weight_int4pack_mm, aten._weight_int4pack_mm_for_cpu)
CONVOLUTIONS = (aten.convolution, aten.convolution_backward)
_AFTER_GATHERS = (aten.masked_fill, aten.t, aten.transpose, aten.permute, aten.detach, aten.alias)
_MOST_UNPACKING_OPS = 100
_ATTENTIONS = (*custom_ops.ATTENTIONS, *custom_ops.ATTENTION_BACKWARDS)


def uses_template(node: fx.Node) -> bool:
    kind = packet(node)
    return kind in MATMULS or kind in PACKED_MATMULS or kind in CONVOLUTIONS or node.target in _ATTENTIONS


def is_grouped(node: fx.Node) -> bool:
    """Whether the node is a matmul with offsets. Without them, `_grouped_mm` is a `bmm`."""
    return packet(node) is aten._grouped_mm and named_arguments(node)["offs"] is not None


def _is_packed(weight: fx.Node, metadata: Callable[[fx.Node], Any]) -> bool:
    """Whether the weight is computed, by a few ops, from inputs of the graph that take fewer bytes than it does."""
    nodes = list(itertools.islice(walk([weight], lambda node: node.all_input_nodes), _MOST_UNPACKING_OPS))
    if len(nodes) == _MOST_UNPACKING_OPS or any(map(uses_template, nodes)):
        return False
    if any(node.target is aten.view_as_real.default for node in nodes):  # a complex input has no metadata
        return False
    inputs = leaves([metadata(node) for node in nodes if node.op == "placeholder"], TensorMetadata)
    sizes = [math.prod(x.shape) * x.dtype.itemsize for x in (metadata(weight), *inputs)]
    return bool(inputs) and sum(sizes[1:]) < sizes[0]


def has_packed_weight(node: fx.Node, metadata: Callable[[fx.Node], Any]) -> bool:
    """Whether the node is a matmul that our kernels could dequantise the weight of, as they load it."""
    is_plain = packet(node) in (aten.mm, aten.addmm, aten._grouped_mm)
    return packet(node) in PACKED_MATMULS or (is_plain and _is_packed(operands(node)[1], metadata))


def is_gemv(node: fx.Node, metadata: Callable[[fx.Node], Any]) -> bool:
    """Whether the node is a matmul of so few rows that the GEMV template takes it."""
    if packet(node) not in (aten.mm, aten.addmm, *PACKED_MATMULS):
        return False
    x = operands(node)[0]
    (rows, columns), given = metadata(node).shape, metadata(x)
    is_packed = has_packed_weight(node, metadata)
    before = itertools.islice(walk([x], lambda other: other.all_input_nodes), NEARBY_NODES)
    follows_matmul = any(map(uses_template, before))
    dtype, target = dt.DTYPES.get(dt.dtype_name(given.dtype) or ""), device_of(given.device).target
    return bool(dtype and 0 < rows <= most_gemv_rows(columns, given.shape[1], dtype, target, is_packed, follows_matmul))


def gather_chain(operand: fx.Node) -> list[fx.Node]:
    """The nodes from a gather of rows up to a grouped matmul's operand, if only masks and views lie between."""
    chain = [operand]
    while packet(chain[0]) in _AFTER_GATHERS:
        chain.insert(0, chain[0].args[0])
    kind, args = packet(chain[0]), chain[0].args
    takes_rows = (kind is aten.index and len(args[1]) == 1) or (kind is aten.index_select and args[1] == 0)
    return chain if takes_rows else []


def is_decode_attention(node: fx.Node) -> bool:
    return node.target in custom_ops.ATTENTIONS and metadata_of(node.args[1].meta["val"]).shape[2] <= FEW_QUERIES


def _page_pool(operand: fx.Node) -> fx.Node:
    """What a decode attention reads in place: the pool, if the operand is a gather of its pages."""
    source = operand
    while is_view(source) or packet(source) is aten.clone:
        source = source.args[0]
    return source.args[0] if packet(source) in (aten.index, aten.index_select) else operand


def operands(node: fx.Node) -> list[fx.Node]:
    """The arguments that the node's template loads in tiles. A bias is not one."""
    kind = packet(node)
    if node.target in _ATTENTIONS:
        found = [x for x in node.args[:6] if isinstance(x, fx.Node)]
        return list(map(_page_pool, found)) if is_decode_attention(node) else found
    return list(node.args[MATMULS.get(kind, 0) :][: 3 if kind is aten.convolution_backward else 2])


def stored_operands(node: fx.Node, metadata: Callable[[fx.Node], Any]) -> list[fx.Node]:
    """The operands that an earlier region may compute. A packed weight stays with its matmul."""
    return operands(node)[:1] if has_packed_weight(node, metadata) else operands(node)


def allows_tf32(target: Any) -> bool:
    """Whether PyTorch's current settings let this op use TF32 on a GPU."""
    kind = getattr(target, "overloadpacket", None)
    if kind not in MATMULS and kind not in CONVOLUTIONS:
        return False
    return bool((torch.backends.cuda.matmul if kind in MATMULS else torch.backends.cudnn.conv).fp32_precision == "tf32")


def gemm_shape(node: fx.Node, metadata: Callable[[fx.Node], Any], target: Target) -> config.Shape:
    """A matmul or a convolution, as the template's cost model takes it."""
    a, b = map(metadata, operands(node))
    dtype = dt.as_dtype(a.dtype)
    tf32 = allows_tf32(node.target)
    mma = config.mma_kind(dtype, tf32, target), config.is_widened(dtype, tf32, target)
    if packet(node) in MATMULS:
        return config.Shape(math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1], dtype, *mma)
    # In an implicit GEMM, threads copy the input's windows and TMA loads the weight.
    channels, *window = b.shape
    rows = math.prod(metadata(node).shape) // channels
    return config.Shape(1, rows, channels, math.prod(window), dtype, *mma, loaders=("async copy", "tma"))


def loads_directly(node: fx.Node, metadata: Callable[[fx.Node], Any]) -> bool:
    """Whether the template reads the operands from memory as they are, so that it gains nothing from their producers.

    Otherwise the planner may copy an operand to another layout or, if M or N is small, compute it in a prologue. A
    grouped matmul gathers rows as it loads them.
    """
    if is_grouped(node) and any(map(gather_chain, operands(node))):
        return False
    if is_direct(node):  # in any layout
        return not normed_input(node)
    tensors = list(map(metadata, stored_operands(node, metadata)))
    if packet(node) in CONVOLUTIONS and any(x.strides[1] != 1 for x in tensors):  # not channels-last
        return False
    is_narrow = packet(node) in (*MATMULS, *PACKED_MATMULS) and min((0, *metadata(node).shape)[-2:]) <= NARROW
    return not is_narrow and all(x.has_aligned_rows for x in tensors)
