"""A Python function with its options, and how a call of it is taken apart for tracing. `function` adds the plans."""

from __future__ import annotations

import abc
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from fusewright.api import invoking, trees
from fusewright.api.outside.wrappers import Wrapper
from fusewright.api.recorder import Recorder
from fusewright.api.saving import Form
from fusewright.api.specializations import Settings
from fusewright.api.tracing import Call, Recording, Scan, ScannedCall
from fusewright.ir.errors import ArgumentError
from fusewright.runtime.adapters import TensorView

_IDENTITIES = itertools.count()


class Traceable(Wrapper):
    __wrapped__: Callable[..., Any]
    _bound_arguments = 0
    _by_identity: ClassVar[weakref.WeakValueDictionary[str, Traceable]] = weakref.WeakValueDictionary()

    def __init__(self, function: Callable[..., Any], static: Iterable[str], settings: Settings) -> None:
        if not callable(function):
            raise ArgumentError(f"fw.jit needs a function, got {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self._static_names, self._settings = tuple(static), settings
        self._identity = str(next(_IDENTITIES))  # Dynamo takes a string for a constant
        self._by_identity[self._identity] = self
        self._static = _static_places(function, set(self._static_names))

    @abc.abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    @abc.abstractmethod
    def _continued(self, body: Callable[..., Any], recording: Recording, is_row_major: bool = False) -> Traceable:
        """Compiles `body` as a continuation of one of this function's traces, taking its arrays and numbers first."""

    def _recorder(self, call: Call, aliases: Mapping[int, int], lifts: bool) -> Recorder:
        return Recorder(aliases, lifts, invoking.is_users(self.__wrapped__))

    def _statics(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [value for place, value in (*enumerate(args), *kwargs.items()) if place in self._static]

    def _call_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call(args, kwargs, [place for place in (*range(len(args)), *kwargs) if place in self._static])

    def _form(self, scanned: ScannedCall) -> Form:
        call = scanned.call.mapped(trees.slot)
        return Form(self._identity, name_of(self), self.__wrapped__, call, self._bound_arguments)

    def _scan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Scan:
        key: list[Any] = []
        tensor_views: list[TensorView] = []
        numbers: list[Any] = []
        if not kwargs and not self._static:
            trees.scan(args, key, tensor_views, numbers)
            return tuple(key), tensor_views, numbers
        for place, value in (*enumerate(args), *kwargs.items()):
            key.append(place)
            if place in self._static:
                key.append(trees.static_key(value))
            else:
                trees.scan((value,), key, tensor_views, numbers)
        return tuple(key), tensor_views, numbers


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", None) or type(function).__name__)


def _static_places(function: Callable[..., Any], names: set[str]) -> set[int | str]:
    """The keywords and the positions by which the named parameters can arrive."""
    if not names:
        return set()
    parameters = list(inspect.signature(function).parameters.values())
    named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    if names - named and not any(p.kind is p.VAR_KEYWORD for p in parameters):
        raise ArgumentError(f"static names {sorted(names - named)}, but the function's parameters are {sorted(named)}.")
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return {*names, *(position for position, name in enumerate(positional) if name in names)}
