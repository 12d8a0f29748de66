"""Keeps eager's order in in-place ops on lists of tensors, whose entries may share memory.

Eager updates one entry after another. AOTAutograd computes all the new values from the old ones, and then writes them.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from fusewright.torch.capture.calls import call_name, writes
from fusewright.torch.capture.input_overlap import ORIGIN, byte_layout, has_memory, is_symbolic, overlap
from fusewright.torch.metadata import leaves

#: The fused optimizers and the gradient scaler's op may write any of their lists, and `_foreach_` ops only the first.
_PREFIXES = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd", "_amp_foreach_")


def _examples(arguments: Any) -> list[Any]:
    return list(fx.node.map_arg(arguments, lambda node: node.meta.get("example_value")))


def _entries_overlap(arguments: list[Any], written_lists: int) -> bool:
    """Whether a tensor that one entry writes overlaps a tensor of another entry, or one that all entries share."""
    storages = collections.defaultdict(list)
    for position, argument in enumerate(arguments):
        for entry, x in enumerate(leaves(argument, torch.Tensor)):
            if has_memory(x):
                group = entry if isinstance(argument, list | tuple) else None
                storages[x.untyped_storage()._cdata].append((x, group, position < written_lists))
    for shared in storages.values():
        tensors, entries, are_written = zip(*shared, strict=True)
        if len(set(entries)) < 2 or not any(are_written):
            continue
        if any(map(is_symbolic, tensors)):
            return True
        addresses = [ORIGIN + x.storage_offset() * x.element_size() for x in tensors]
        written = {at for at, is_written in enumerate(are_written) if is_written}
        if overlap(addresses, list(map(byte_layout, tensors)), written, entries):
            return True
    return False


def _one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    def sequentially(*args: Any, **kwargs: Any) -> Any:
        def part(entry: int, argument: Any) -> Any:
            return argument[entry : entry + 1] if isinstance(argument, list | tuple) else argument

        for entry in range(len(args[0])):
            of_entry = functools.partial(part, entry)
            function(*map(of_entry, args), **{name: of_entry(value) for name, value in kwargs.items()})
        return args[0]

    return sequentially


def order_updates(graph: fx.Graph) -> None:
    """Splits each op whose entries share memory into one op for each entry."""
    for node in graph.nodes:
        name = call_name(node)
        if node.op != "call_function" or not (name.startswith(_PREFIXES) and name.endswith("_")):
            continue
        if "self" in node.kwargs:
            named = dict(node.kwargs)
            node.args, node.kwargs = (named.pop("self"),), named
        arguments = _examples((*node.args, *node.kwargs.values()))
        lengths = {len(argument) for argument in arguments if isinstance(argument, list | tuple)} - {0}
        written_lists = 1 if name.startswith("_foreach_") else len(arguments)
        if len(lengths) == 1 and _entries_overlap(arguments, written_lists):  # eager rejects lists of unequal lengths
            node.target = _one_at_a_time(node.target)


def _is_part_of_a_write(node: fx.Node) -> bool:
    """Whether the same call in the user's source goes on to write a tensor."""
    following = node.next
    while node.stack_trace and following.stack_trace == node.stack_trace and following.op != "output":
        if writes(following):
            return True
        following = following.next
    return False


def rewritten_lerps(graph: fx.Graph) -> list[fx.Node]:
    """Dynamo splits `_foreach_lerp_` into several ops. Returns the first of each, which reads all the old values."""
    differences = graph.find_nodes(op="call_function", target=torch._foreach_sub)
    return [node for node in differences if _is_part_of_a_write(node)]


def lerp_overlaps(difference: fx.Node) -> bool:
    ends, written = _examples(difference.args)
    return _entries_overlap([written, ends], 1)
