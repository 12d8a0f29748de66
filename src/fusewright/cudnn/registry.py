"""A node is a formula: a function of `ops` arrays, with the parameters of its method and a `Call` before them.

The annotations say what each argument may be. `Array` is a tensor, whose value the formula gets. `Link` is a tensor
that it reads or writes through the call. `Scores` is a user's function. A parameter without one is an `Array`.
The parameter `options` stands for several of the method's, which `SharedOptions` names.
"""

from __future__ import annotations

import enum
import functools
import inspect
import numbers
import operator
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple, TypeVar

from fusewright.cudnn.arguments import fits_float, items_of, shown
from fusewright.cudnn.description import Link, Ref, Scores
from fusewright.cudnn.enums import data_type
from fusewright.cudnn.errors import GraphError, cudnnGraphNotSupportedError
from fusewright.cudnn.tensors import tensor
from fusewright.ops.array import Array

F = TypeVar("F", bound=Callable[..., Any])
NOT_SET = data_type.NOT_SET
#: The parameters that every node has. A formula lists them only if other parameters follow them.
_OWN = {"compute_data_type": NOT_SET, "name": ""}
KINDS: dict[str, Kind] = {}


class _Signature(inspect.Signature):
    """A signature in which, as in cuDNN, a parameter with no default may follow one that has a default."""

    def __init__(self, parameters: Any, *, return_annotation: Any = inspect.Signature.empty) -> None:
        super().__init__(list(parameters), return_annotation=return_annotation, __validate_parameters__=False)


class SharedOptions(NamedTuple):
    """Parameters whose types and defaults are the fields of a named tuple. The formula gets that tuple as `options`."""

    table: Any
    names: str = ""  # those that the method has, in its order; by default all
    required: tuple[str, ...] = ()  # those that have no default in this method

    def defaults(self) -> dict[str, Any]:
        known = _OWN | self.table._field_defaults | dict.fromkeys(self.required, inspect.Parameter.empty)
        return {name: known[name] for name in self.names.split() or self.table._fields}


class _Mismatch(Exception):
    pass


def _type_description(hint: Any) -> str:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(_type_description, parts))
    if origin is list:
        return f"a list of ({_type_description(parts[0])})"
    if origin:
        return f"({', '.join(map(_type_description, parts))})"
    names = {Array: "a tensor", Link: "a tensor", Scores: "a function", type(None): "None"}
    return names.get(hint) or str(hint.__name__)


def _converted(value: Any, hint: Any, position_of: Callable[[Any], int]) -> Any:
    """Checks an argument against its annotation, and converts it to the form that a description stores.

    A saved document has a `Ref` for a tensor and `Scores` for a function. A user's function is returned uncalled.
    """
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        if value is None and type(None) in parts:  # `bool` would take it as False
            return None
        for part in parts:
            try:
                return _converted(value, part, position_of)
            except _Mismatch:
                pass
    elif origin and isinstance(value, Iterable) and not isinstance(value, str | Scores):
        # A list of anything but tensors has an item for each axis.
        items = items_of(value, "the list", are_axes=origin is list and parts[0] not in (Array, Link))
        if origin is list or len(items) == len(parts):
            return tuple(_converted(item, parts[i % len(parts)], position_of) for i, item in enumerate(items))
    elif hint in (Array, Link) and isinstance(value, tensor | Ref):
        return (Ref if hint is Array else Link)(position_of(value))
    elif hint is Scores and (callable(value) or isinstance(value, Scores)):
        return value
    elif hint is slice and isinstance(value, slice):
        return slice(*(_converted(x, int | None, position_of) for x in (value.start, value.stop, value.step)))
    elif hint is bool and (value is None or isinstance(value, numbers.Integral) or type(value).__name__ == "bool"):
        return bool(value)
    elif hint is int and isinstance(value, numbers.Integral) and abs(operator.index(value)) < 2**63:
        return operator.index(value)
    elif hint is float and fits_float(value):
        return float(value)
    elif (hint is Fraction or isinstance(hint, enum.EnumType)) and isinstance(value, hint):
        return value
    raise _Mismatch


@dataclass(frozen=True)
class Kind:
    name: str
    formula: Callable[..., Any]
    suffixes: tuple[str, ...]  # of its outputs' names
    #: The suffixes of the outputs that are None for these arguments. It may refuse the arguments.
    omitted: Callable[[Mapping[str, Any]], Collection[str]] = lambda arguments: ()
    computes: bool = True  # whether it has a compute type
    is_pointwise: bool = False  # whether it can be part of a function of the scores
    is_view: bool = False  # whether its output takes the input's data type, unless the tensor or the graph sets one
    shorthand: tuple[str, tuple[str, ...]] | None = None  # in another overload, one parameter stands for these
    options: SharedOptions | None = None

    @functools.cached_property
    def hints(self) -> dict[str, Any]:
        hints = typing.get_type_hints(inspect.unwrap(self.formula))
        if self.options:
            hints |= typing.get_type_hints(self.options.table)
        return {name: hints.get(name, Array) for name in self.signatures[-1].parameters if name not in _OWN}

    @functools.cached_property
    def signatures(self) -> tuple[inspect.Signature, ...]:
        """The method's overloads. A shorthand's comes first."""
        own = inspect.signature(self.formula).parameters
        defaults = {name: parameter.default for name, parameter in own.items() if name not in ("call", "options")}
        if self.options:
            defaults |= self.options.defaults()
        defaults |= {name: _OWN[name] for name in _OWN if name not in defaults and (self.computes or name == "name")}
        forms = [defaults]
        if self.shorthand:
            short, (first, *others) = self.shorthand
            forms.insert(0, {short if name == first else name: x for name, x in defaults.items() if name not in others})
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return tuple(_Signature(inspect.Parameter(name, kind, default=form[name]) for name in form) for form in forms)

    def converted_arguments(self, given: Mapping[str, Any], position_of: Callable[[Any], int]) -> dict[str, Any]:
        found = {}
        for name, hint in self.hints.items():
            try:
                found[name] = _converted(given[name], hint, position_of)
            except cudnnGraphNotSupportedError as error:
                raise cudnnGraphNotSupportedError(f"in {self.name}'s {name}, {error}") from None
            except _Mismatch:
                raise GraphError(
                    f"{self.name}'s {name} must be {_type_description(hint)}, got {shown(given[name])}."
                ) from None
        return found

    def for_formula(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """The method's arguments, with the shared ones gathered into `options`."""
        if not self.options:
            return arguments
        own, table = dict(arguments), self.options.table
        options = table(**{name: own.pop(name) for name in table._fields if name in own})
        return own | {"options": options}

    def present(self, arguments: Mapping[str, Any]) -> list[bool]:
        """Whether a node with these arguments has each output."""
        omitted = self.omitted(self.for_formula(arguments))
        return [suffix not in omitted for suffix in self.suffixes]

    def bound(self, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise GraphError(f"{self.name}{signature}: {error}.") from None
        given = _OWN | {name: parameter.default for name, parameter in signature.parameters.items()} | given
        if self.shorthand and self.shorthand[0] in given:
            given |= dict.fromkeys(self.shorthand[1], given[self.shorthand[0]])
        return given


def node(*suffixes: str, names: Sequence[str] = (), **fields: Any) -> Callable[[F], F]:
    """Makes the formula a method of `pygraph`, under its own name or under these. `fields` are those of `Kind`."""

    def register(formula: F) -> F:
        for name in names or [formula.__name__]:
            KINDS[name] = Kind(name, formula, suffixes, **fields)
        return formula

    return register
