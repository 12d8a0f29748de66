"""A backward that the user supplies, in place of the derived one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright.api import trees
from fusewright.api.outside.proxies import SANDBOX
from fusewright.api.tracing import Call
from fusewright.ir.errors import ArgumentError
from fusewright.ir.graph import toposort
from fusewright.ir.nodes import Copy, Input
from fusewright.ops.array import Array, with_identity
from fusewright.ops.trace import active_library, current, differentiated

UNDECLARED = (
    "an array needs a gradient, but the function's backward gives them only for positional arguments. "
    "Pass it as one, or keep it out of the gradient."
)


def declared_gradients(backward: Callable[..., Any], cotangents: Any, call: Call) -> list[Any]:
    """What `backward` gives for each array among the positional arguments."""
    found = backward(cotangents, *call.args, **call.kwargs)
    if len(call.args) == 1 and (trees.items(call.args[0]) is not None or not isinstance(found, tuple | list)):
        found = (found,)
    if not isinstance(found, tuple | list) or len(found) != len(call.args):
        raise ArgumentError(
            f"backward must return a gradient or None for each of {len(call.args)} positional arguments."
        )
    gradients = []
    for position, (value, gradient) in enumerate(zip(call.args, found, strict=True)):
        values = [] if position in call.static else trees.leaves(value)
        parts = [None] * len(values) if gradient is None else trees.leaves(gradient)
        if values and len(parts) != len(values):
            raise ArgumentError(f"backward's gradient for argument {position} does not have that argument's form.")
        for x, part in zip(values, parts, strict=False):
            if part is not None and tuple(getattr(part, "shape", [None])) != tuple(getattr(x, "shape", ())):
                raise ArgumentError(f"backward's gradient for argument {position} does not have that argument's shape.")
            if trees.is_array(x):
                gradients.append(part)
    return gradients


def with_backward(function: Callable[..., Any], backward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call inside a trace, and have any derivative of the trace use `backward`."""
    library, is_users = active_library(), current().is_users_code
    if library and not library.records_gradients():
        return function(*args, **kwargs)
    frozen = Call(args, kwargs, ()).mapped(lambda x: x.copy() if isinstance(x, Array) else x)
    result = trees.map_leaves(lambda x: with_identity(x) if isinstance(x, Array) else x, function(*args, **kwargs))

    def rule(*cotangents: Array) -> list[Any]:
        given = iter(cotangents)
        shaped = trees.map_leaves(lambda x: next(given) if isinstance(x, Array) else None, result)
        sandbox = SANDBOX.get()  # that of the backward pass, which may be a later trace
        callee = backward if sandbox is None else sandbox.proxy_of(backward)
        with current().in_users_code(is_users):
            pairs = zip(positional, declared_gradients(callee, shaped, frozen), strict=True)
        declared = [gradient for x, gradient in pairs if isinstance(x, Array)]
        return declared + [ArgumentError(UNDECLARED)] * len(others)

    positional = trees.arrays(frozen.args)
    made, taken = ([x for x in values if isinstance(x, Array)] for values in (trees.leaves(result), positional))
    known = {x.node for x in taken}
    below = toposort((x.node.args[0] for x in made), known)
    others = [Array(node) for node in below if isinstance(node, Input | Copy) and node not in known]
    others = [x for x in others if known.isdisjoint(toposort([x.node]))]
    differentiated(made, taken + others, rule, reads=())  # so the user's function runs only in the backward pass
    return result
