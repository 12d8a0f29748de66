"""Inspects and restores the calls in Dynamo's graph, which are the user's own and not yet ATen ops."""

import inspect
from typing import Any

import torch
from torch import fx

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_UPDATES = frozenset({"setitem", *(f"i{name}" for name in _OPERATORS)})
#: The original call, by the op with which it combines its two tensors.
_WHOLE = {"mul": "addcmul", "div": "addcdiv"}


def call_name(node: fx.Node) -> str:
    """The name of the function or method, without the overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _is_asked_in_place(node: fx.Node) -> bool:
    """Modules such as nn.LeakyReLU pass `inplace` by position."""
    names = inspect.signature(node.target).parameters if inspect.isfunction(node.target) else ()
    return bool((dict(zip(names, node.args, strict=False)) | node.kwargs).get("inplace"))


def writes(node: fx.Node) -> bool:
    """Whether the name or the arguments of a call to PyTorch or `operator` show that it writes to an argument."""
    name = call_name(node)
    is_marked = name.strip("_") in _UPDATES or (name.endswith("_") and not name.endswith("__"))
    return is_marked or "out" in node.kwargs or _is_asked_in_place(node)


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
    """Restores `addcmul_`, `addcdiv`, `addcdiv_` and `add_` with a scale, which Dynamo splits into several ops.

    The parts round each step to the tensors' dtype, so in float16 they overflow where eager does not. They also accept
    integers that eager rejects. Dynamo splits them to support a scale that is a tensor, and such calls stay split.
    """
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
