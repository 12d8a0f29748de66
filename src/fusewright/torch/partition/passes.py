"""Small passes over ATen graphs, for common subexpressions, empty pads, unused results and dropout's seeds."""

import collections
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from fusewright.fusion.ordering import reached
from fusewright.torch import custom_ops
from fusewright.torch.aliasing import is_view, mutates
from fusewright.torch.fx_utils import packet
from fusewright.torch.lowering.creation import ALLOCATIONS
from fusewright.torch.partition import bodies
from fusewright.torch.partition.operator_support import OperatorSupport, Role
from fusewright.torch.partition.unbacked import defines_symbol

aten = torch.ops.aten


def _is_pure(node: fx.Node) -> bool:
    target = node.target
    if target is operator.getitem:
        return True
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    varies = torch.Tag.nondeterministic_seeded in target.tags or target.overloadpacket.__name__ in ALLOCATIONS
    return not (varies or mutates(node) or defines_symbol(node)) and bool(target._schema.returns)


def _exposed(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory is returned or written, and so must not be shared with an equal node."""
    exposed = (arg for node in graph.nodes if node.op == "output" or mutates(node) for arg in node.all_input_nodes)
    return reached(exposed, lambda node: node.args[:1] if is_view(node) or node.target is operator.getitem else ())


def eliminate_common_subexpressions(graph: fx.Graph) -> None:
    """PyTorch's own pass takes -0.0 for 0.0, and imports most of Inductor."""
    exposed, known = _exposed(graph), dict[Hashable, fx.Node]()
    for node in list(graph.nodes):
        if mutates(node):
            known.clear()
        elif _is_pure(node) and node not in exposed:
            tag = node.meta.get("partitioner_tag", "")
            placing = node.meta.get("recompute"), tag.startswith("must") and tag
            first = known.setdefault((node.target, repr((node.args, node.kwargs)), placing), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def clone_unpadded(graph: fx.Graph) -> None:
    """A pad of no elements is a clone. The partitioner saves a pad's result, but may recompute a clone."""
    for node in graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
        if all(width == 0 for width in node.args[1]):
            node.target, node.args, node.kwargs = aten.clone.default, node.args[:1], {}


def _is_contiguous(matrix: Any) -> bool:
    """Adds no guard on symbolic sizes."""
    return all(map(statically_known_true, (matrix.stride(0) == matrix.shape[1], matrix.stride(1) == 1)))


def bypass_empty_pads(graph: fx.Graph) -> None:
    """torchao pads the input of every int4 matmul, even by nothing. That op takes any contiguous tensor."""
    for matmul in graph.find_nodes(op="call_function", target=aten._weight_int4pack_mm.default):
        pad = matmul.args[0]
        is_empty = pad.target is aten.constant_pad_nd.default and all(width == 0 for width in pad.args[1])
        if is_empty and _is_contiguous(pad.args[0].meta["val"]):
            matmul.replace_input_with(pad, pad.args[0])


def drop_discards(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=custom_ops.DISCARD):
        graph.erase_node(node)


def drop_unused(graph: fx.Graph, support: OperatorSupport) -> None:
    """Removes each node that has no user and cannot raise an error."""
    for node in reversed(graph.nodes):
        has_checks = node in support.lowerings and support.lowerings[node].has_checks
        if not node.users and not has_checks and support.roles[node] in (Role.KERNEL, Role.INLINE, Role.HOST):
            graph.erase_node(node)


def _seeds(graph: fx.Graph) -> list[fx.Node]:
    masks = graph.find_nodes(op="call_function", target=custom_ops.DROPOUT_MASK)
    attentions = graph.find_nodes(op="call_function", target=custom_ops.ATTENTION)
    seeds = [*(mask.args[1] for mask in masks), *(attention.args[-2] for attention in attentions)]
    return list(dict.fromkeys(seed for seed in seeds if seed is not None and packet(seed) is aten.randint))


def save_seeds(graph: fx.Graph) -> None:
    """Makes the partitioner save dropout's seeds, so that a checkpointed dropout is recomputed with the same mask.

    A body of a higher-order op draws its own numbers, so its results are saved instead.
    """
    for seed in _seeds(graph):
        seed.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for call in bodies.random_calls(graph):
        call.meta.pop("recompute", None)
        for result in call.users:
            result.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def merge_seeds(graph: fx.Graph) -> None:
    """Draws all of a device's seeds in one launch, where the first was drawn."""
    by_device = collections.defaultdict(list)
    for seed in _seeds(graph):
        by_device[seed.meta["val"].device].append(seed)
    for device, seeds in by_device.items():
        with graph.inserting_before(min(seeds)):
            drawn = graph.call_function(custom_ops.draw_seeds, (len(seeds), device))
        for position, seed in enumerate(seeds):
            seed.target, seed.args, seed.kwargs = operator.getitem, (drawn, position), {}
