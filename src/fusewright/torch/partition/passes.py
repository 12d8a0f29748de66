"""Small rewrites of FX graphs."""

from __future__ import annotations

import collections
import contextlib
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._sympy.printers import PythonPrinter
from torch.utils.checkpoint import CheckpointPolicy

from fusewright.torch import custom_ops
from fusewright.torch.aliasing import aliases
from fusewright.torch.fx_utils import packet
from fusewright.torch.partition.operator_support import OperatorSupport, Role

aten = torch.ops.aten


def copied(graph: fx.Graph) -> fx.Graph:
    twin = fx.Graph()
    twin.output(twin.graph_copy(graph, {}))
    return twin


@contextlib.contextmanager
def keeping_unused(module: fx.GraphModule) -> Iterator[None]:
    """Meanwhile, each unused result in Dynamo's graph has a user that AOTAutograd will not remove."""
    graph, added = module.graph, []
    for node in list(graph.nodes):
        if node.op.startswith("call") and not node.users and type(node.meta.get("example_value")) is FakeTensor:
            with graph.inserting_after(node):
                added.append(graph.call_method("detach", (node,)))
            with graph.inserting_after(added[-1]):
                added.append(graph.call_function(custom_ops.DISCARD, (added[-1],)))
    module.recompile()
    try:
        yield
    finally:
        for node in reversed(added):
            graph.erase_node(node)
        module.recompile()


def drop_discards(graph: fx.Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=custom_ops.DISCARD):
        graph.erase_node(node)


def drop_unused(graph: fx.Graph, support: OperatorSupport) -> None:
    """Remove what has no user and, as the survey found, cannot fail."""
    for node in reversed(graph.nodes):
        checks = node in support.lowerings and support.lowerings[node].checks
        if not node.users and not checks and support.roles[node] in (Role.KERNEL, Role.INLINE, Role.HOST):
            graph.erase_node(node)


def _seeds(graph: fx.Graph) -> list[fx.Node]:
    masks = graph.find_nodes(op="call_function", target=custom_ops.DROPOUT_MASK)
    attentions = graph.find_nodes(op="call_function", target=custom_ops.ATTENTION)
    seeds = [*(mask.args[1] for mask in masks), *(attention.args[-2] for attention in attentions)]
    return list(dict.fromkeys(seed for seed in seeds if seed is not None and packet(seed) is aten.randint))


def save_seeds(graph: fx.Graph) -> None:
    """A checkpointed dropout is recomputed from the seed that it had."""
    for seed in _seeds(graph):
        seed.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _written(graph: fx.Graph) -> list[fx.Node]:
    return [node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)]


def save_old_values(forward: fx.Graph, backward: fx.Graph, results: int) -> None:
    """The partition may save an input that the forward pass then overwrites. The backward needs its old value."""
    also_later = {node.name for node in _written(backward)}
    stale = {alias for node in _written(forward) if node.name not in also_later for alias in aliases(node)}
    output = forward.output_node()
    values = list(output.args[0])
    for position, value in enumerate(values):
        if position >= results and value in stale:
            with forward.inserting_before(min(forward.find_nodes(op="call_function", target=aten.copy_.default))):
                values[position] = forward.call_function(aten.clone.default, (value,))
            values[position].meta["val"] = value.meta["val"]
    output.args = (tuple(values),)


def merge_seeds(graph: fx.Graph) -> None:
    """Draw all of a device's seeds where the first was drawn."""
    by_device = collections.defaultdict(list)
    for seed in _seeds(graph):
        by_device[seed.meta["val"].device].append(seed)
    for device, seeds in by_device.items():
        with graph.inserting_before(min(seeds)):
            drawn = graph.call_function(custom_ops.draw_seeds, (len(seeds), device))
        for position, seed in enumerate(seeds):
            seed.target, seed.args, seed.kwargs = operator.getitem, (drawn, position), {}


def _formula(expression: Any, symbols: list[Any]) -> Any:
    source = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expression)}"
    return eval(source, {"math": math, "torch": torch})


class InputSizes:
    """Writes symbolic integers as formulas of a graph's inputs."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._given: dict[Any, tuple[fx.Node, int | None]] = {}
        for node in graph.find_nodes(op="placeholder"):
            value = node.meta.get("val")
            lengths = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
            for axis, length in lengths:
                if isinstance(length, torch.SymInt) and (axis is None or length.node.expr not in self._given):
                    self._given[length.node.expr] = node, axis

    def knows(self, value: Any) -> bool:
        return isinstance(value, torch.SymInt) and self._given.keys() >= value.node.expr.free_symbols

    def formula(self, value: Any, before: fx.Node) -> tuple[Any, tuple[fx.Node, ...]]:
        """A function, and the nodes that it takes."""
        symbols, args = sorted(value.node.expr.free_symbols, key=str), []
        for source, axis in map(self._given.__getitem__, symbols):
            with self._graph.inserting_before(before):
                args.append(source if axis is None else self._graph.call_function(aten.sym_size.int, (source, axis)))
            args[-1].meta["val"] = source.meta["val"] if axis is None else source.meta["val"].shape[axis]
        return _formula(value.node.expr, symbols), tuple(args)

    def computed(self, value: Any, before: fx.Node) -> Any:
        """A node with that value, or the value itself if it is a plain integer."""
        if isinstance(value, int):
            return value
        function, args = self.formula(value, before)
        with self._graph.inserting_before(before):
            node = self._graph.call_function(function, args)
        node.meta["val"] = value
        return node


def sizes_from_inputs(graph: fx.Graph) -> None:
    """Compute lengths from the graph's inputs, since asking a tensor for one would need it in memory."""
    sizes = InputSizes(graph)
    for node in graph.nodes:
        is_query = packet(node) in (aten.sym_size, aten.sym_numel) and node.args[0].op != "placeholder"
        if is_query and sizes.knows(node.meta.get("val")):
            node.target, node.args = sizes.formula(node.meta["val"], node)
            node.kwargs = {}
