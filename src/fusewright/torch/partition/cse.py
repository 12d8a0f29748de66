"""Common subexpression elimination. PyTorch's own pass takes -0.0 for 0.0, and imports most of Inductor."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from fusewright.torch.aliasing import is_view, mutates
from fusewright.torch.lowering.creation import ALLOCATIONS


def _is_pure(node: fx.Node) -> bool:
    target = node.target
    if target is operator.getitem:
        return True
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    varies = torch.Tag.nondeterministic_seeded in target.tags or target.overloadpacket.__name__ in ALLOCATIONS
    return not (varies or mutates(node) or node.meta.get("unbacked_bindings")) and bool(target._schema.returns)


def _exposed(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory is returned or written, and so must not be shared with an equal node."""
    found: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or mutates(node):
            found.update(node.all_input_nodes)
        elif node in found and (is_view(node) or node.target is operator.getitem):
            found.add(node.args[0])
    return found


def _key(value: Any) -> Hashable:
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return value if isinstance(value, fx.Node) else repr(value)


def eliminate_common_subexpressions(graph: fx.Graph) -> None:
    exposed, known = _exposed(graph), dict[Hashable, fx.Node]()
    for node in list(graph.nodes):
        if mutates(node):
            known.clear()
        elif _is_pure(node) and node not in exposed:
            tag = node.meta.get("partitioner_tag", "")
            placing = node.meta.get("recompute"), tag.startswith("must") and tag
            first = known.setdefault((node.target, _key((node.args, node.kwargs)), placing), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)
