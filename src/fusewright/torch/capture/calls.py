"""Inspects the calls in Dynamo's graph, which are the user's own and not yet ATen ops."""

from __future__ import annotations

import inspect

from torch import fx

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_UPDATES = frozenset({"setitem", *(f"i{name}" for name in _OPERATORS)})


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
