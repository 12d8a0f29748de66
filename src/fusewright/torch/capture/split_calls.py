"""Restores the calls that Dynamo splits into several ops: `addcmul_`, `addcdiv`, `addcdiv_` and `add_` with a scale.

The parts round each step to the tensors' dtype, so in float16 they overflow where eager does not. They also accept
integers that eager rejects. Dynamo splits them to support a scale that is a tensor, and such calls stay split.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fusewright.torch.capture.calls import call_name

#: The original call, by the op with which it combines its two tensors.
_WHOLE = {"mul": "addcmul", "div": "addcdiv"}


def _is_part(part: Any, last: fx.Node, *names: str) -> bool:
    """Whether `part` is one of the named ops, and came from the same call in the user's source as `last`."""
    is_op = isinstance(part, fx.Node) and call_name(part) in names and len(part.users) == 1 and not part.kwargs
    return is_op and part.stack_trace == last.stack_trace


def _whole(last: fx.Node) -> tuple[str, tuple[Any, ...], dict[str, Any], list[fx.Node]] | None:
    """The method that the user called, its arguments, and the nodes before `last` that it replaces."""
    start, scaled = last.args
    is_fused = call_name(last) == "copy_"  # from torch 2.13 on
    if not _is_part(scaled, last, "fma" if is_fused else "mul") or (is_fused and scaled.args[2] is not start):
        return None
    term, scale = scaled.args[:2]
    if not isinstance(scale, int | float):
        return None
    source = (last.stack_trace or "").rpartition("File ")[2].partition("\n")[2]
    is_in_place = call_name(last).endswith("_")
    if _is_part(term, last, *_WHOLE):
        name = _WHOLE[call_name(term)] + ("_" if is_in_place else "")
        if name != "addcmul" and (is_fused or (f"{name}(" in source and "value" in source)):
            return name, (start, *term.args), {"value": scale}, [scaled, term]
    if call_name(last) == "add_" and scaled.target is torch.mul and "alpha=" in source.replace(" ", ""):
        return "add_", (start, term), {"alpha": scale}, [scaled]
    return None


def restore_calls(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        may_be_last = node.target is torch.add or (node.op == "call_method" and node.target in ("add_", "copy_"))
        found = _whole(node) if may_be_last and len(node.args) == 2 and not node.kwargs else None
        if found:
            name, args, kwargs, parts = found
            with graph.inserting_before(node):
                whole = graph.call_method(name, args, kwargs)
            whole.meta = dict(node.meta)
            whole.meta["source_fn_stack"] = [*node.meta.get("source_fn_stack", ())[:-1], (whole.name, name)]
            node.replace_all_uses_with(whole)
            for part in (node, *parts):
                graph.erase_node(part)
