"""Computes symbolic sizes on the host, from a graph's inputs and from the ops that make sizes of values."""

import operator
from typing import Any

import torch
from torch import fx

from fusewright.torch import formulas
from fusewright.torch.fx_utils import insert_traced, packet
from fusewright.torch.partition.unbacked import defines_symbol

aten = torch.ops.aten


class InputSizes:
    """Expresses symbolic integers as formulas of the sizes of a graph's inputs, and of any nodes that are added."""

    def __init__(self, graph: fx.Graph) -> None:
        self._given: dict[Any, tuple[fx.Node, int | None]] = {}
        for node in graph.find_nodes(op="placeholder"):
            self.add(node)

    def add(self, node: fx.Node) -> None:
        value = node.meta.get("val")
        lengths = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for axis, length in lengths:
            if isinstance(length, torch.SymInt) and (axis is None or length.node.expr not in self._given):
                self._given[length.node.expr] = node, axis

    def knows(self, value: Any) -> bool:
        return isinstance(value, torch.SymInt) and self._given.keys() >= value.node.expr.free_symbols

    def computed(self, value: Any, before: fx.Node) -> Any:
        """A new node that computes the value, or the value itself if it is a plain integer."""
        if isinstance(value, int):
            return value
        symbols, args = sorted(value.node.expr.free_symbols, key=str), []
        for source, axis in map(self._given.__getitem__, symbols):
            if axis is not None:
                source = insert_traced(before, source.meta["val"].shape[axis], aten.sym_size.int, source, axis)
            args.append(source)
        return insert_traced(before, value, formulas.function_of(symbols, value.node.expr), *args)


def sizes_from_inputs(graph: fx.Graph) -> None:
    """Computes lengths from where their symbols enter, since asking a later tensor would force it into memory."""
    sizes, sources = InputSizes(graph), set[fx.Node]()
    for node in list(graph.nodes):
        if node.op == "placeholder" or defines_symbol(node.args[0] if node.target is operator.getitem else node):
            sources.add(node)
            sizes.add(node)
        is_query = packet(node) in (aten.sym_size, aten.sym_numel) and node.args[0] not in sources
        if is_query and sizes.knows(node.meta.get("val")):
            node.replace_all_uses_with(sizes.computed(node.meta["val"], node))
            graph.erase_node(node)
