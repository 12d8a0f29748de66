"""Small rewrites of ATen graphs, for unused results, dropout's seeds and overwritten inputs."""

from __future__ import annotations

import collections
import operator

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusewright.torch import custom_ops
from fusewright.torch.aliasing import aliases
from fusewright.torch.fx_utils import insert_traced, packet
from fusewright.torch.partition.operator_support import OperatorSupport, Role

aten = torch.ops.aten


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
    """Makes the partitioner save dropout's seeds, so that a checkpointed dropout is recomputed with the same mask."""
    for seed in _seeds(graph):
        seed.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _written(graph: fx.Graph) -> list[fx.Node]:
    return [node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)]


def save_old_values(forward: fx.Graph, backward: fx.Graph, results: int) -> None:
    """Clones each saved input that the forward pass overwrites, since the backward pass needs its old value."""
    also_later = {node.name for node in _written(backward)}
    stale = {alias for node in _written(forward) if node.name not in also_later for alias in aliases(node)}
    output = forward.output_node()
    values = list(output.args[0])
    for position, value in enumerate(values):
        if position >= results and value in stale:
            first_write = min(forward.find_nodes(op="call_function", target=aten.copy_.default))
            values[position] = insert_traced(first_write, value.meta["val"], aten.clone.default, value)
    output.args = (tuple(values),)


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
