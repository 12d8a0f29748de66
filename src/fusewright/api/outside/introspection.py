"""The builtins that the user's code gets while it is traced. `type`, `hasattr` and `id` answer for the real value."""

from __future__ import annotations

from typing import Any

from fusewright.ops.array import Array
from fusewright.ops.trace import ACTIVE, active_library, current


class _TypeMeta(type):
    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return type(*args, **kwargs)
        (value,) = args
        kind = type(value)
        return value.__class__ if kind.__module__.startswith("fusewright.") else kind

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, type)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, type)

    def __getitem__(cls, item: Any) -> Any:
        return type[item]


class _Type(metaclass=_TypeMeta):
    pass


def _hasattr(value: Any, name: str) -> bool:
    library = active_library()
    if library and issubclass(type(value), Array):
        return hasattr(library.class_of(value), name) or current().original_with(value, name) is not None
    return hasattr(value, name)


def _id(value: Any) -> int:
    trace = ACTIVE.get()
    real = trace.original(value) if trace and issubclass(type(value), Array) else None
    return id(value if real is None else real)


def _print(*values: Any, **options: Any) -> None:
    """A traced array has no values to make text of, so this shows its dtype and shape."""
    print(*(repr(value) if issubclass(type(value), Array) else value for value in values), **options)


BUILTINS: dict[str, Any] = {"type": _Type, "hasattr": _hasattr, "id": _id, "print": _print}


def original(value: Any) -> Any:
    return type if value is _Type else value
