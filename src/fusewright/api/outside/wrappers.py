"""Immutable objects that only hold other values, such as a bound method, and how to make one around new values."""

import functools
import types
from collections.abc import Callable
from typing import Any


class Wrapper:
    """A compiled function. Inside a trace it only calls the function that it wraps."""

    #: The attributes from which `_around` makes its equal.
    _parts: tuple[str, ...]

    def _around(self, *parts: Any) -> Callable[..., Any]:
        raise NotImplementedError


_WRAPPERS: dict[type, tuple[tuple[str, ...], Callable[..., Any]]] = {
    property: (("fget", "fset"), property),
    staticmethod: (("__func__",), staticmethod),
    classmethod: (("__func__",), classmethod),
    types.MethodType: (("__func__", "__self__"), types.MethodType),
    functools.partial: (
        ("func", "args", "keywords"),
        lambda func, args, named: functools.partial(func, *args, **named),
    ),
}


def parts_of(value: Any) -> tuple[tuple[str, ...], Callable[..., Any]] | None:
    """The names of the parts, and a function from new parts to the new wrapper."""
    if issubclass(type(value), Wrapper):
        return value._parts, value._around
    return _WRAPPERS.get(type(value))
