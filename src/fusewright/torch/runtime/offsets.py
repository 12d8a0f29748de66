"""Moves an inference graph's counters into tensors, so that one replay serves all of their values.

A sliding window's cache counts its tokens in a Python int, which the step adds to its positions, and returns plus one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from fusewright.torch.fx_utils import packet
from fusewright.torch.metadata import leaves
from fusewright.torch.runtime.graph_cache import GraphCache, Replays
from fusewright.torch.runtime.host_code import Run
from fusewright.torch.runtime.matching import picker

aten = torch.ops.aten
#: With an int64 tensor, these give the same result for a number and for a 0-d tensor of it.
_TAKE_OFFSETS = (aten.add, aten.sub, aten.mul, aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _takes_offset(user: fx.Node, number: fx.Node) -> bool:
    if packet(user) not in _TAKE_OFFSETS or user.kwargs or user.args[1:] != (number,):
        return False
    return getattr(user.args[0].meta.get("val"), "dtype", None) is torch.int64


def _counters(graph: fx.Graph) -> list[fx.Node]:
    """Finds the int inputs that are not tensor sizes, and the ints that are computed from them.

    The list is empty unless every one of them is used only as an offset or returned.
    """
    tensors = leaves([node.meta.get("val") for node in graph.nodes], torch.Tensor)
    if any(x.layout is not torch.strided or x.is_nested for x in tensors):
        return []
    sizes, found = set(free_symbols(tensors)), dict[fx.Node, None]()
    for node in filter(_is_number, graph.nodes):
        if found.keys() >= set(node.all_input_nodes) and sizes.isdisjoint(free_symbols(node.meta["val"])):
            found[node] = None
    results = graph.output_node().args[0]
    for node in found:
        for user in (user for user in node.users if user not in found):
            if not (node in results if user.op == "output" else _takes_offset(user, node)):
                return []
    return list(found)


class Offsets(NamedTuple):
    """How to call a graph that takes its offsets as 0-d tensors, after its other inputs."""

    host: fx.GraphModule  # computes the offsets and the returned numbers, from the numbers among the inputs
    numbers: Sequence[int]  # positions among the old inputs
    others: Sequence[int]
    devices: Sequence[torch.device]  # of each offset
    returned: Sequence[int]  # positions among the outputs

    def around(self, run: Run) -> Run:
        """A function of the graph's old inputs."""
        host, pick_numbers, pick_others = self.host.forward, picker(self.numbers), picker(self.others)
        devices, returned = self.devices, self.returned

        def call(inner: Callable[[list[Any]], Any], args: list[Any]) -> list[Any] | None:
            offsets, numbers = host(*pick_numbers(args))
            inputs = list(pick_others(args))
            inputs += (torch.full((), x, dtype=torch.int64, device=at) for x, at in zip(offsets, devices, strict=True))
            if (outputs := inner(inputs)) is None:
                return None
            results = list(outputs)
            for at, number in zip(returned, numbers, strict=True):
                results[at] = number
            return results

        outer = functools.partial(call, run)
        return Replays(outer, functools.partial(call, run.repeat)) if isinstance(run, GraphCache) else outer


def lift_offsets(graph: fx.Graph) -> Offsets | None:
    """Rewrites the graph to take its offsets as tensors, if it has counters."""
    counters = _counters(graph)
    if not counters:
        return None
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    numbers = [at for at, node in enumerate(inputs) if node in counters]
    others = [at for at, node in enumerate(inputs) if node not in counters]
    returned = {at: node for at, node in enumerate(output.args[0]) if node in counters}
    output.args = (tuple(None if at in returned else node for at, node in enumerate(output.args[0])),)
    tensors: dict[tuple[fx.Node, torch.device], fx.Node] = {}
    last = inputs[-1]
    for node in counters:
        for user in [user for user in node.users if user not in counters]:
            like = user.meta["val"]
            if (node, like.device) not in tensors:
                with graph.inserting_after(last), like.fake_mode:
                    last = tensors[node, like.device] = graph.placeholder(f"offset{len(tensors)}")
                    last.meta["val"] = torch.empty((), dtype=torch.int64, device=like.device)
            user.target, user.args = packet(user).Tensor, (user.args[0], tensors[node, like.device])
    host, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in counters:
        copies[node] = host.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    host.output(([copies[node] for node, _ in tensors], [copies[node] for node in returned.values()]))
    for node in reversed(counters):
        graph.erase_node(node)
    devices = [device for _, device in tensors]
    return Offsets(fx.GraphModule(torch.nn.Module(), host), numbers, others, devices, list(returned))
