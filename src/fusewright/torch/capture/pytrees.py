"""Flattens the inputs and outputs of a user's own FX graph, since AOTAutograd takes only flat ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext, detect_fake_mode
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils import _pytree as pytree

from fusewright.ir.errors import ArgumentError
from fusewright.torch.fx_utils import copied
from fusewright.torch.metadata import SYMBOLIC

_LEAVES = (torch.Tensor, *SYMBOLIC, int, float, complex, str, type(None), torch.dtype, torch.device)


def is_flat(graph: fx.Graph) -> bool:
    """Whether the graph is known to take plain arguments and to return a flat sequence, as Dynamo's graphs do."""
    (results,) = graph.output_node().args
    takes_trees = hasattr(graph._codegen, "pytree_info")  # as the graphs of `make_fx` and `torch.export` may
    if takes_trees or not isinstance(results, tuple | list) or not all(map(pytree.tree_is_leaf, results)):
        return False
    values = (node.meta.get("val") for node in graph.output_node().all_input_nodes)
    return TracingContext.try_get() is not None or all(map(torch.is_tensor, values))


def _mutable(value: Any) -> Any:
    """Replaces FX's immutable lists and dicts with plain ones."""
    if type(value) is immutable_dict:
        return {key: _mutable(item) for key, item in value.items()}
    if type(value) is immutable_list:
        return list(map(_mutable, value))
    return tuple(map(_mutable, value)) if type(value) is tuple else value


def through_flat(
    module: fx.GraphModule, inputs: Sequence[Any], compile_flat: Callable[[fx.GraphModule, Sequence[Any]], Any]
) -> Callable[..., Any]:
    """Compiles a flat copy of the graph, and gives a function with the module's own arguments and results."""
    graph, flat = module.graph, copied(module.graph)
    structure = None

    def flatten(results: Any) -> tuple[Any, ...]:
        """Runs as the graph's last node, since one node may return several tensors."""
        nonlocal structure
        found, structure = pytree.tree_flatten(_mutable(results))
        others = [type(x).__name__ for x in found if not isinstance(x, _LEAVES)]
        if others and detect_fake_mode():  # it may hold tensors, which would stay fake; so eager runs the graph
            raise ArgumentError(f"it returns a {others[0]}, which is not registered as a pytree node.")
        return tuple(found)

    output = flat.output_node()
    with flat.inserting_before(output):
        output.args = (flat.call_function(flatten, output.args),)
    compiled = compile_flat(fx.GraphModule(module, flat), list(graph.process_inputs(*inputs)))

    def run(*args: Any) -> Any:
        found = compiled(*graph.process_inputs(*args))
        return graph.process_outputs(pytree.tree_unflatten(found, structure))

    return run
