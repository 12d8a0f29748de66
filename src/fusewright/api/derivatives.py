"""`fw.vjp`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from fusewright.api import snapshots, trees
from fusewright.api.flat import flat_of
from fusewright.api.function import Function, reached
from fusewright.api.pytorch import is_grad_enabled, with_gradients, without_gradients
from fusewright.api.specializations import Bound
from fusewright.ir import dtypes as dt
from fusewright.ir.errors import ArgumentError, ShapeError
from fusewright.ops.array import Array, as_array, with_identity
from fusewright.ops.gradients import pull_back
from fusewright.ops.trace import ACTIVE, active_library, current

_WRITES = "fw.vjp takes no function that writes into arrays. Return the new values instead."
_compiled = functools.lru_cache(maxsize=128)(Function)


def _is_float(value: Any) -> bool:
    """Whether it is an array that has a gradient. Codes of a few bits have none, even if they stand for floats."""
    name = (dt.dtype_name(value.dtype) or str(value.dtype)) if trees.is_array(value) else ""
    return "float" in name and name not in dt.CODES


def _matched(result: Any, cotangents: Any) -> list[Any]:
    """A cotangent or None for each array of the result."""
    if (children := trees.items(result)) is None:
        if cotangents is None or not _is_float(result):
            return [None] if trees.is_array(result) else []
        if not trees.is_array(cotangents) or tuple(cotangents.shape) != tuple(result.shape):
            given = getattr(cotangents, "shape", type(cotangents).__name__)
            raise ShapeError(f"a result of shape {tuple(result.shape)} needs a cotangent of that shape, got {given}.")
        return [cotangents]
    given = dict.fromkeys(dict(children)) if cotangents is None else dict(trees.items(cotangents) or ())
    if given.keys() != dict(children).keys():
        raise ArgumentError("the cotangents must have the form of the function's result, with None for any left out.")
    return [found for key, child in children for found in _matched(child, given[key])]


def _traced(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    library = active_library()
    own = trees.map_leaves(lambda x: with_identity(as_array(x)) if trees.is_array(x) else x, args)
    arrays = [x for x in trees.leaves(own) if isinstance(x, Array)]
    sources = [x.node for x in arrays]
    with library.recording_gradients() if library else contextlib.nullcontext():
        result = function(*own, **kwargs)
    if sources != [x.node for x in arrays]:
        raise ArgumentError(_WRITES)
    made = [as_array(x).node for x in trees.arrays(result)]

    def pullback(cotangents: Any) -> Any:
        with current().in_users_code(False):
            pairs = zip(made, _matched(result, cotangents), strict=True)
            given = [(node, as_array(g)) for node, g in pairs if g is not None]
            floats = [node for node in sources if node.dtype.kind == "f"]
            found = iter(pull_back([node for node, _ in given], [g for _, g in given], floats))
        return trees.map_leaves(lambda x: next(found).copy() if _is_float(x) else None, own)

    # Under `torch.no_grad()`, a copy is detached.
    return trees.map_leaves(lambda x: x.copy() if isinstance(x, Array) else x, result), pullback


def vjp(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Call the function. Returns its result, and a function from cotangents to gradients.

    The cotangents have the form of the result. The gradients are a tuple with the form of `args`, and None for
    whatever is not a float array. Inside `fw.jit`, both passes fuse with each other and with their neighbours.
    """
    if ACTIVE.get() is not None:
        return _traced(function, args, kwargs)
    compiled, every = reached(function, args, _compiled)
    # The pullback reads the arrays again, so it gets copies that nobody else can change.
    call = compiled._call_of(every, kwargs).mapped(lambda x: snapshots.snapshot(x) if trees.is_array(x) else x)
    positional = call._replace(kwargs={})
    floats = [_is_float(x) for x in trees.arrays(positional.leaves)]
    gradients_of: list[Callable[..., list[Any]]] = []

    def execute(bound: Bound) -> Any:
        if bound.specialization.traced.graph.writes:
            raise ArgumentError(_WRITES)
        given, flat = len(trees.arrays(call.leaves)), flat_of(compiled, bound.specialization)
        wanted = (*floats, *[False] * (len(bound.arrays) - len(floats)))
        with mode():
            arrays = bound.arrays[:given] + [snapshots.snapshot(x) for x in bound.arrays[given:]]
            if flat.residuals(wanted):
                result, _, saved = flat.saving(bound.arrays, bound.numbers, wanted, False)
            else:
                result, saved = compiled._execute(bound), []
        gradients_of.append(functools.partial(flat.gradients, arrays, bound.numbers, wanted=wanted, residuals=saved))
        return result

    mode = contextlib.nullcontext if is_grad_enabled() else without_gradients
    with with_gradients():  # so that only a `torch.no_grad()` inside the function stops a gradient
        result = compiled._with_call(call.args, call.kwargs, execute)

    def pullback(cotangents: Any) -> tuple[Any, ...]:
        found = iter(gradients_of[0](_matched(result, cotangents), fills=True))
        gradients = positional.mapped(lambda x: next(found) if trees.is_array(x) else None).args
        return tuple(None if at in call.static else x for at, x in enumerate(gradients))[len(every) - len(args) :]

    return result, pullback
