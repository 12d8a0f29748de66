"""What a forward pass saves, and what its backward pass computes again: PyTorch's minimum cut, told what we fuse."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._functorch import config, partitioners

from fusewright.torch.lowering import registry
from fusewright.torch.partition import passes, recomputed
from fusewright.torch.partition.cross_entropy import recompute_probabilities
from fusewright.torch.partition.cse import eliminate_common_subexpressions
from fusewright.torch.partition.recomputation import offer_copies, save_sums
from fusewright.torch.partition.reinplacing import save_copies_of_views

aten = torch.ops.aten
_VIEWS = (aten.detach, aten.transpose)


def _kinds(graph: fx.Graph) -> Any:
    """PyTorch's lists are for decomposed graphs, and lack most derivatives of activations."""
    ours = {node.target for node in graph.nodes if registry.find(node.target) is not None}
    cheap = [*_VIEWS, *(target.overloadpacket for target in ours if torch.Tag.pointwise in target.tags)]
    usual = partitioners.get_default_op_list()
    more = {"fusible_ops": cheap, "recomputable_ops": cheap, "view_ops": _VIEWS}
    kinds = {name: {*getattr(usual, name), *ops} for name, ops in more.items()}
    kinds["recomputable_ops"].discard(aten.var_mean)  # `save_sums` cannot tag an op that has several results
    return dataclasses.replace(usual, **kinds)


def partition(choose: Callable[[fx.Graph], None], joint: fx.GraphModule, inputs: Any, **details: Any) -> Any:
    """The forward and the backward module. `choose` first settles whose attention runs."""
    eliminate_common_subexpressions(joint.graph)
    choose(joint.graph)
    passes.save_seeds(joint.graph)
    recompute_probabilities(joint.graph)
    save_sums(joint.graph)
    offer_copies(joint.graph)
    recomputed.track(joint.graph)
    kinds = _kinds(joint.graph)
    with config.patch(cse=False), mock.patch.object(partitioners, "get_default_op_list", lambda: kinds):
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **details)
    passes.drop_discards(backward.graph)
    backward.graph.eliminate_dead_code()
    recomputed.mark(forward.graph, backward.graph)
    save_copies_of_views(forward.graph, backward.graph, details["num_fwd_outputs"])
    passes.save_old_values(forward.graph, backward.graph, details["num_fwd_outputs"])
    forward.recompile()
    backward.recompile()
    return forward, backward
