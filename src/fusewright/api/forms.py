"""A call's arguments and its result as plain data, which a file can hold without the user's classes.

A form is (kind, detail): an "array", an "int" or a "float"; a "value", with its spelling; a "sequence" of forms; or a
"dict" of keys' spellings with forms. That is an "ordered dict" if the function saw the order of its items.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusewright.api import trees
from fusewright.api.tracing import Call, Leaf
from fusewright.api.trees import Slot
from fusewright.ir import dtypes as dt
from fusewright.ir.errors import ArgumentError

Form: TypeAlias = tuple[str, Any]
#: The position and the name by which an argument may come, and its form.
Parameter: TypeAlias = tuple[int | None, str | None, Form]
_ABSENT = object()
#: The position of an argument that goes into **kwargs, where the function may see their order.
_COLLECTED = -1


def _spelling(value: Any) -> str | None:
    """Text that is equal only for values that trace alike, in any process. None if the value has no such text."""
    if name := dt.dtype_name(value):
        return name
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, np.bool_ | np.number):
        return repr(value.item())
    if value is None or value is ... or type(value) in (bool, int, float, str, bytes, slice, range):
        return repr(value)
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, type)
    fields = [(x.name, getattr(value, x.name)) for x in dataclasses.fields(value)] if is_record else trees.items(value)
    parts = [(_spelling(key), _spelling(x)) for key, x in fields or ()]
    if fields is None or any(None in pair for pair in parts):
        return None
    items = (str(x) if isinstance(value, tuple | list) else f"{key}: {x}" for key, x in parts)
    return f"{type(value).__name__}({', '.join(items)})"


def _spelled(value: Any) -> str:
    if (spelling := _spelling(value)) is None:
        raise ArgumentError(
            f"a plan for a {type(value).__name__} cannot be saved, since a later call's could not be compared "
            "with it. Save the plan of a function that passes it, as in fw.jit(lambda x: function(x, value))."
        )
    return spelling


def _form(value: Any, numbers: Iterator[Any], dicts: str) -> Form:
    if isinstance(value, Slot):
        return ("array" if value is Slot.ARRAY else type(next(numbers)).__name__), None
    if isinstance(value, dict):
        kind = dicts if type(value) is dict else "ordered dict"
        return kind, tuple((_spelled(key), _form(x, numbers, dicts)) for key, x in value.items())
    if isinstance(value, tuple | list):
        return "sequence", tuple(_form(x, numbers, dicts) for x in value)
    return "value", _spelled(value)


def parameters(
    function: Callable[..., Any], call: Call, numbers: Sequence[Any], skipped: int, is_order_read: bool
) -> tuple[Parameter, ...]:
    """`call` has slots for its leaves. The first `skipped` arguments, such as a method's object, are left out."""
    try:
        declared = list(inspect.signature(function).parameters.values())
    except ValueError:
        declared = []
    names = {at: x.name for at, x in enumerate(declared) if x.kind is x.POSITIONAL_OR_KEYWORD}
    positions, given, found = {name: at for at, name in names.items()}, iter(numbers), []
    dicts = "ordered dict" if is_order_read else "dict"
    for place, value in list(call.by_place.items())[skipped:]:
        position, name = (place, names.get(place)) if isinstance(place, int) else (positions.get(place), place)
        form = ("value", _spelled(value)) if place in call.static else _form(value, given, dicts)
        is_collected = position is None and all(x.name != name for x in declared)
        found.append((_COLLECTED if is_collected else None if position is None else position - skipped, name, form))
    return tuple(found)


def _collect(form: Form, value: Any, leaves: list[Any]) -> bool:
    kind, detail = form
    if kind == "value":
        return bool(_spelling(value) == detail)
    if kind == "sequence":
        fits = isinstance(value, tuple | list) and len(value) == len(detail)
        return fits and all(_collect(part, x, leaves) for part, x in zip(detail, value, strict=True))
    if kind in ("dict", "ordered dict"):
        if not isinstance(value, dict) or len(value) != len(detail):
            return False
        given = {_spelling(key): x for key, x in value.items()}
        is_in_order = kind == "dict" or list(given) == [key for key, _ in detail]
        return is_in_order and all(_collect(part, given.get(key, _ABSENT), leaves) for key, part in detail)
    leaves.append(value)
    if kind == "array":
        return trees.is_array(value)
    return not trees.is_constant(value) and type(trees.python_number(value)).__name__ == kind


def flattened(expected: Sequence[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | None:
    """The arrays and numbers, in the order that they had when saved. None if the call has another form."""
    collected = [name for position, name, _ in expected if position == _COLLECTED]
    if collected != [name for name in kwargs if name in collected]:
        return None
    leaves: list[Any] = []
    for position, name, form in expected:
        is_positional = position is not None and 0 <= position < len(args)
        if not _collect(form, args[position or 0] if is_positional else kwargs.get(name or "", _ABSENT), leaves):
            return None
    return leaves if len(args) + len(kwargs) == len(expected) else None


def described(expected: Sequence[Parameter]) -> str:
    def text(form: Form) -> str:
        kind, detail = form
        if kind in ("dict", "ordered dict"):
            return f"{{{', '.join(f'{key}: {text(part)}' for key, part in detail)}}}"
        return f"[{', '.join(map(text, detail))}]" if kind == "sequence" else detail or f"<{kind}>"

    return f"({', '.join(f'{name}={text(form)}' if name else text(form) for _, name, form in expected)})"


def plain_result(result: Any) -> tuple[Any, ...]:
    """A result that has a Leaf for each leaf, as nested tuples of a kind, a detail and any children."""
    if isinstance(result, Leaf):
        return result.source, _plain_constant(result.which)
    children = [plain_result(child) for _, child in trees.items(result) or ()]
    if isinstance(result, dict):
        return "dict", tuple(map(_plain_constant, result)), *children
    if hasattr(result, "_fields"):
        return "named", (type(result).__name__, tuple(result._fields)), *children
    return "list" if isinstance(result, list) else "tuple", None, *children


def _plain_constant(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_plain_constant, value))
    if dt.dtype_name(value):
        return dt.as_dtype(value)
    value = value.item() if isinstance(value, np.generic) else value
    if value is not None and type(value) not in (bool, int, float, str):
        raise ArgumentError(f"a result that holds a {type(value).__name__} cannot be saved. Return a string instead.")
    return value


def rebuilt_result(plain: tuple[Any, ...]) -> Any:
    kind, detail, *parts = plain
    children = list(map(rebuilt_result, parts))
    if kind == "named":
        return collections.namedtuple(*detail, rename=True)(*children)
    if kind == "dict":
        return dict(zip(detail, children, strict=True))
    return children if kind == "list" else tuple(children) if kind == "tuple" else Leaf(kind, detail)
