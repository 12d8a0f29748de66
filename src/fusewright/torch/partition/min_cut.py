"""Splits a joint graph into a forward and a backward pass, with PyTorch's min-cut partitioner.

The partitioner takes no parameter for the ops that a back end fuses or must not recompute. So it gets a graph that
says the same in its own terms, and those changes are undone in the two graphs that it returns.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch._functorch import config, partitioners
from torch.utils import _pytree as pytree

from fusewright.fusion.ordering import reached
from fusewright.torch import custom_ops
from fusewright.torch.fx_utils import is_random
from fusewright.torch.metadata import leaves
from fusewright.torch.partition import passes, recomputed
from fusewright.torch.partition.cross_entropy import recompute_probabilities
from fusewright.torch.partition.pooling import save_narrow_indices
from fusewright.torch.partition.recomputation import has_budget, is_checkpointed, offer_copies, save_sums
from fusewright.torch.partition.reinplacing import save_clones

aten = torch.ops.aten
#: The partitioner's lists of views and pointwise ops lack these, which Inductor decomposes or does not have.
#: Each is shown to it as a listed op of the same cost. It runs no view, so a view's arguments need not fit.
_LISTED_AS = {
    "aten.detach.default": aten.alias.default,
    "aten.transpose.int": aten.permute.default,
    "aten._conj_physical.default": aten.clone.default,
    "prims.fma.default": aten.addcmul.default,
    str(custom_ops.FMA): aten.addcmul.default,
}
_REAL_TARGET = "fusewright_target"


def _use_listed_ops(joint: fx.Graph) -> None:
    for node in joint.nodes:
        if listed := _LISTED_AS.get(str(node.target)):
            node.meta[_REAL_TARGET], node.target = node.target, listed
        elif node.target is custom_ops.DISCARD:
            node.meta["val"] = ()  # before torch 2.13, a memory budget needs the size of every node's results


def _restore_ops(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.op == "call_function":
            node.target = node.meta.get(_REAL_TARGET, node.target)


def _exposed_random_results(joint: fx.Graph, num_outputs: int) -> Iterator[fx.Node]:
    """The results of the forward pass's random ops that the partitioner might draw again in the backward pass.

    It may do so under a memory budget, or if only the backward pass needs them. It restores the generator's state only
    for the ops in a checkpointed region.
    """
    forward = (node for node in joint.nodes if node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward"))
    random_ops = [node for node in forward if is_random(node) and not is_checkpointed(node)]
    if random_ops and not any(map(has_budget, joint.nodes)):
        outputs = leaves(pytree.tree_leaves(joint.output_node().args)[:num_outputs], fx.Node)
        needed = reached(outputs, lambda node: node.all_input_nodes)
        random_ops = [node for node in random_ops if node not in needed]
    for node in random_ops:
        results = node.users if isinstance(node.meta["val"], list | tuple) else [node]
        yield from (result for result in results if torch.is_tensor(result.meta.get("val")))


def _replace_with_inputs(joint: fx.Graph, nodes: list[fx.Node]) -> dict[str, str]:
    """Makes the nodes' users read new inputs, which cannot be recomputed. Returns each node's name, by its input's."""
    names = {}
    for node in nodes:
        with joint.inserting_after(node):
            given = joint.placeholder(f"primals_{node.name}")
            given.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(given)
            keeper = joint.call_function(custom_ops.DISCARD, (node,))  # the forward pass must still compute it
            keeper.meta["partitioner_tag"] = "must_be_in_forward"
        names[given.name] = node.name
    return names


def _restore_inputs(forward: fx.Graph, names: Mapping[str, str]) -> None:
    nodes = {node.name: node for node in forward.nodes}
    for given, original in names.items():
        nodes[given].replace_all_uses_with(nodes[original])
        forward.erase_node(nodes[given])


def partition(joint: fx.GraphModule, inputs: Any, **details: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
    """AOTAutograd's `partition_fn`. Returns the forward and the backward module."""
    graph, num_outputs = joint.graph, details["num_fwd_outputs"]
    passes.save_seeds(graph)
    passes.clone_unpadded(graph)
    recompute_probabilities(graph)
    save_narrow_indices(graph)
    save_sums(graph)
    offer_copies(graph)
    recomputed.track(graph)
    random_inputs = _replace_with_inputs(graph, list(_exposed_random_results(graph, num_outputs)))
    _use_listed_ops(graph)
    with config.patch(cse=False):
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, inputs, **details)
    _restore_ops(forward.graph)
    _restore_ops(backward.graph)
    _restore_inputs(forward.graph, random_inputs)
    passes.drop_discards(backward.graph)
    backward.graph.eliminate_dead_code()
    recomputed.mark(forward.graph, backward.graph)
    save_clones(forward.graph, backward.graph, num_outputs)
    forward.recompile()
    backward.recompile()
    return forward, backward
