"""Replaces PyTorch's higher-order op `associative_scan` with an ordinary op, whose function is lowered already."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fusewright.ir import dtypes as dt
from fusewright.ir.errors import FusewrightError
from fusewright.ir.scan import ScanSpec, operands
from fusewright.ops import casts, scans
from fusewright.ops.array import Array
from fusewright.ops.trace import Trace
from fusewright.plan.saved.encoding import Encoder
from fusewright.torch import custom_ops
from fusewright.torch.fx_utils import packet
from fusewright.torch.lowering import registry
from fusewright.torch.lowering.registry import Op, Unsupported
from fusewright.torch.metadata import mapped

aten = torch.ops.aten
#: These are elementwise too, although PyTorch does not tag them so.
_UNTAGGED = (
    aten._to_copy, aten.alias, aten.detach, aten.scalar_tensor, aten.zeros_like, aten.ones_like, aten.full_like,
    aten.floor_divide, aten.where,
)  # fmt: skip


def _dtype(node: fx.Node) -> dt.DType:
    """The dtype in which the kernel holds a value. As in any fused sum, narrow floats are rounded only at the end."""
    if not torch.is_tensor(node.meta.get("val")):
        raise Unsupported("its function uses a number that varies.")
    return dt.compute_dtype(dt.as_dtype(node.meta["val"].dtype))


def _lowered(node: fx.Node, values: dict[fx.Node, Array]) -> Array:
    if not registry.find(node.target) or not (torch.Tag.pointwise in node.target.tags or packet(node) in _UNTAGGED):
        raise Unsupported(f"its function has {node.target}, which is not one of our elementwise ops.")
    dtype = _dtype(node)
    op = Op((dt.as_dtype(node.meta["val"].dtype) if packet(node) is aten._to_copy else dtype,), on_gpu=False)
    (result,) = registry.lower(node.target, op, *mapped(values.__getitem__, (node.args, node.kwargs), fx.Node))
    return casts.convert(result, dtype)


def _spec(function: fx.Graph, count: int, used: Sequence[fx.Node]) -> ScanSpec:
    """The function takes two tuples of `count` members. Each other parameter that is `used` is one more member."""
    parameters = function.find_nodes(op="placeholder")
    left, right = operands([_dtype(node) for node in (*parameters[:count], *used)])
    with Trace().active():
        values = dict(zip((*parameters[: 2 * count], *used), map(Array, (*left[:count], *right)), strict=True))
        for node in function.nodes:
            if node.op not in ("placeholder", "output"):
                values[node] = _lowered(node, values)
        scalars, captured = scans.as_scalars([values[node].node for node in function.output_node().args[0]])
    if captured or [scalar.dtype for scalar in scalars] != [given.dtype for given in left[:count]]:
        raise Unsupported("its function can fail, or changes a dtype.")
    return ScanSpec((*scalars, *right[count:]), axis=0)


def _arguments(module: fx.GraphModule, node: fx.Node) -> tuple[Any, ...]:
    subgraph, xs, others = node.args
    function = module.get_submodule(subgraph.target).graph
    parameters = function.find_nodes(op="placeholder")[2 * len(xs) :]
    used = {parameter: other for parameter, other in zip(parameters, others, strict=True) if parameter.users}
    encode = Encoder()
    content = encode(_spec(function, len(xs), list(used)))
    first, *rest = (x.meta["val"] for x in xs)
    if any(str(x.shape) != str(first.shape) for x in rest) or any(
        x.meta["val"].ndim >= first.ndim for x in used.values()
    ):
        raise Unsupported("its operands differ in shape.")
    return list(xs), list(used.values()), json.dumps({"content": content, "table": encode.table})


def lower_associative_scans(module: fx.GraphModule, graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() == "associative_scan":
            subgraph = node.args[0]
            try:
                node.target, node.args = custom_ops.ASSOCIATIVE_SCAN, _arguments(module, node)
            except FusewrightError as refusal:
                node.meta[custom_ops.REASON] = str(refusal)
            if not subgraph.users:
                graph.erase_node(subgraph)
