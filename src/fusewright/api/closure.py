"""What a function reads besides its arguments.

Before tracing, the function's cells, globals and defaults are followed through containers, helper
functions and the attributes that their code names. Arrays found so become inputs, fetched again by the
same path on each call. Other values are watched, and the function is traced again when one changes.
The trace runs on copies, so the user's own objects never hold a traced array.
"""

from __future__ import annotations

import copy
import dis
import functools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fusewright.api import trees
from fusewright.ir import dtypes as dt
from fusewright.ir.errors import Deferred, FusewrightError, TracingError
from fusewright.ops.array import Array
from fusewright.ops.trace import is_library
from fusewright.runtime.adapters import adapter_for

_DEEPEST, _LONGEST = 32, 1024
_MISSING = object()
_CONTENTS = operator.attrgetter("cell_contents")

Getter = Callable[[Any], Any]
#: From the list of roots: each step is "attribute" or "item", and its name or key.
Path = tuple[tuple[str, Any], ...]


class _Watch(NamedTuple):
    """Fetch from an earlier value; `test` sees the result and all the values before it."""

    parent: int
    get: Getter
    test: Callable[[Any, list[Any]], bool]


def _is_array(value: Any) -> bool:
    try:
        return adapter_for(value) is not None and dt.dtype_name(getattr(value, "dtype", dt.bool_)) in dt.DTYPES
    except FusewrightError as error:
        return isinstance(error, Deferred)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """Every name that the code uses, and the globals that it reads."""
    steps = (step for inner in _codes(code) for step in dis.get_instructions(inner))
    read = dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    texts = (text for inner in _codes(code) for text in (*inner.co_names, *inner.co_consts))  # for getattr, too
    return frozenset(text for text in texts if isinstance(text, str) and text.isidentifier()), tuple(read)


def _fetch(get: Getter, value: Any) -> Any:
    try:
        return get(value)
    except (AttributeError, LookupError, ValueError):
        return _MISSING


def _class_attribute(name: str, kind: type) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _MISSING)


def _through(path: Sequence[Getter], value: Any) -> Any:
    return functools.reduce(lambda found, get: get(found), path, value)


def _at(*path: Getter) -> Getter:
    return functools.partial(_through, path)


def _steps(get: Any) -> Path:
    if isinstance(get, functools.partial):
        if get.func is _class_attribute:
            return (("attribute", get.args[0]),)
        return tuple(step for part in (get.args[0] if get.func is _through else get.args) for step in _steps(part))
    if get is type:
        return (("attribute", "__class__"),)
    return (("item" if isinstance(get, operator.itemgetter) else "attribute", get.__reduce__()[1][0]),)


class Closure:
    """`replaced` holds the roots with `on_array(array)` in place of each array that they reach."""

    def __init__(self, roots: Sequence[Any], on_array: Callable[[Any], Any]) -> None:
        self._roots, self._attributes = list(roots), {"__call__"}
        known = 0
        while known < (known := len(self._attributes)):  # a helper found late may name more attributes
            self._walk(lambda array: array)
        self._walk(on_array)

    def _walk(self, on_array: Callable[[Any], Any]) -> None:
        self._on_array, self._count = on_array, len(self._roots)
        self._watches: list[_Watch] = []
        self._arrays: list[int] = []
        self._seen: dict[int, tuple[int, Any, Any]] = {}
        self._planted: list[tuple[Any, Getter, Any]] = []
        self.replaced = [self._inside(root, slot, 0) for slot, root in enumerate(self._roots)]

    def _visit(self, parent: int, get: Getter, value: Any, depth: int) -> Any:
        if (
            value is _MISSING
            or depth > _DEEPEST
            or (isinstance(value, types.ModuleType) and is_library(value.__name__))
        ):
            return value
        slot, kind, self._count = self._count, type(value), self._count + 1

        def watch(test: Callable[[Any, list[Any]], bool]) -> None:
            self._watches.append(_Watch(parent, get, test))

        if trees.is_constant(value) or isinstance(value, int | float | bytes | slice) or dt.dtype_name(kind):
            key = trees.static_key(value)
            watch(lambda now, _: now is value or (type(now) is kind and trees.static_key(now) == key))
            return value
        if id(value) in self._seen:
            first, _, replacement = self._seen[id(value)]
            watch(lambda now, values: now is values[first])
            return replacement
        self._seen[id(value)] = slot, value, value
        if is_array := _is_array(value):
            watch(lambda now, _: type(now) is kind or _is_array(now))
            self._arrays.append(slot)
        elif isinstance(value, tuple | list | dict) and len(value) <= _LONGEST:
            outline = list(value) if isinstance(value, dict) else len(value)
            watch(lambda now, _: type(now) is kind and (list(now) if isinstance(now, dict) else len(now)) == outline)
        else:  # a bound method is a new object at each fetch; its parts are watched instead
            watch(lambda now, _: now is value or type(now) is kind is types.MethodType)
        replacement = self._on_array(value) if is_array else self._inside(value, slot, depth + 1)
        self._seen[id(value)] = slot, value, replacement
        return replacement

    def _changes(self, slot: int, owner: Any, getters: Mapping[Any, Getter], depth: int) -> dict[Any, Any]:
        old = {key: _fetch(get, owner) for key, get in getters.items()}
        new = {key: self._visit(slot, get, old[key], depth) for key, get in getters.items()}
        return {key: value for key, value in new.items() if value is not old[key]}

    def _plant(self, twin: Any, getters: Mapping[Any, Getter], changes: dict[Any, Any]) -> Any:
        self._planted += [(twin, getters[key], new) for key, new in changes.items() if isinstance(new, Array)]
        return twin

    def _inside(self, value: Any, slot: int, depth: int) -> Any:
        """The value itself, or a copy if it leads to arrays."""
        if isinstance(value, types.FunctionType):
            foreign = depth and is_library(value.__globals__.get("__name__"))
            return value if foreign else self._function(value, slot, depth)
        if (children := trees.items(value)) is not None:
            getters = {key: operator.itemgetter(key) for key, _ in children if len(children) <= _LONGEST}
            if not (changes := self._changes(slot, value, getters, depth)):
                return value
            return self._plant(trees.rebuild(value, [changes.get(key, old) for key, old in children]), getters, changes)
        for kind, fields, make in _WRAPPERS:
            if isinstance(value, kind):
                changes = self._changes(slot, value, {name: operator.attrgetter(name) for name in fields}, depth)
                return make(*(changes.get(name, getattr(value, name)) for name in fields)) if changes else value
        return self._class(value, slot, depth) if isinstance(value, type) else self._object(value, slot, depth)

    def _function(self, function: Any, slot: int, depth: int) -> Any:
        used, read = _names(function.__code__)
        self._attributes |= used
        cells = list(function.__closure__ or ())
        getters: dict[Any, Getter] = {
            i: _at(operator.attrgetter("__closure__"), operator.itemgetter(i), _CONTENTS)
            for i, name in enumerate(function.__code__.co_freevars)
            if name != "__class__"
        }
        getters |= {name: _at(operator.attrgetter("__globals__"), operator.itemgetter(name)) for name in read}
        getters |= {
            (name,): operator.attrgetter(name) for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)
        }
        changes = self._changes(slot, function, getters, depth)
        if not changes:
            return function
        new_globals = {name: changes[name] for name in read if name in changes}
        twin = types.FunctionType(
            function.__code__,
            function.__globals__ | new_globals if new_globals else function.__globals__,
            function.__name__,
            changes.get(("__defaults__",), function.__defaults__),
            tuple(types.CellType(changes[i]) if i in changes else cell for i, cell in enumerate(cells)),
        )
        twin.__kwdefaults__ = changes.get(("__kwdefaults__",), function.__kwdefaults__)
        return self._plant(twin, getters, changes)

    def _class(self, kind: type, slot: int, depth: int) -> type:
        """Methods and properties are followed as functions, and never called here."""
        owners = [base for base in kind.__mro__ if not is_library(base.__module__)]
        names = [name for name in sorted(self._attributes) if any(name in vars(base) for base in owners)]
        getters = {name: functools.partial(_class_attribute, name) for name in names}
        changes = self._changes(slot, kind, getters, depth)
        if not changes:
            return kind
        return self._plant(type(kind)(kind.__name__, (kind,), changes | {"__slots__": ()}), getters, changes)  # type: ignore[no-any-return]

    def _object(self, value: Any, slot: int, depth: int) -> Any:
        getters: dict[str, Getter] = {"__class__": type} if not is_library(type(value).__module__) else {}
        for name in sorted(self._attributes.intersection(dir(value))):
            on_class = _class_attribute(name, type(value))
            stored = on_class is _MISSING or isinstance(on_class, types.MemberDescriptorType)
            if not name.startswith("__") and (stored or name in getattr(value, "__dict__", ())):
                getters[name] = operator.attrgetter(name)
        changes = self._changes(slot, value, getters, depth)
        if not changes:
            return value
        twin = types.SimpleNamespace(**vars(value)) if isinstance(value, types.ModuleType) else copy.copy(value)
        for name, new in changes.items():
            object.__setattr__(twin, name, new)
        return self._plant(twin, getters, changes)

    def settle(self) -> None:
        """Call after tracing. What the function itself changed, such as a counter, is not watched."""
        if any(_fetch(get, twin) is not planted for twin, get, planted in self._planted):
            raise TracingError(
                "the function assigned a new array to a variable outside it, which a compiled call cannot do. "
                "Write into the old array with x[...] = value, or return the new one."
            )
        values = list(self._roots)
        for position, (parent, get, test) in enumerate(self._watches):
            values.append(_fetch(get, values[parent]))
            if not test(values[-1], values) and len(values) - 1 not in self._arrays:
                self._watches[position] = _Watch(parent, functools.partial(_fetch, get), lambda *_: True)
        self._seen, self._planted, self.replaced, self._on_array = {}, [], [], _CONTENTS

    @property
    def is_empty(self) -> bool:
        return not self._watches

    def paths(self) -> tuple[tuple[Path, ...], tuple[tuple[Path, Any], ...]]:
        """The way to each array, and to each plain constant with its value, for another tracer to follow."""
        values = list(self._roots)
        paths: list[Path] = [(("item", slot),) for slot in range(len(values))]
        for parent, get, _ in self._watches:
            values.append(_fetch(get, values[parent]))
            paths.append(paths[parent] + _steps(get))
        pairs = list(zip(paths, values, strict=True))[len(self._roots) :]
        constants = ((path, x) for path, x in pairs if (x is None or type(x) in (bool, int, float, str)) and x == x)
        return tuple(paths[slot] for slot in self._arrays), tuple(constants)

    def arrays(self) -> list[Any] | None:
        """The arrays as they are now; None if something watched has changed."""
        values = list(self._roots)
        for parent, get, test in self._watches:
            value = _fetch(get, values[parent])
            if not test(value, values):
                return None
            values.append(value)
        return [values[slot] for slot in self._arrays]


class Wrapper:
    """A callable that, inside a trace, only calls `_inlined`."""

    __wrapped__: Callable[..., Any]
    _inlined: Callable[..., Any]


_WRAPPERS: tuple[tuple[type, tuple[str, ...], Callable[..., Any]], ...] = (
    (Wrapper, ("_inlined",), lambda function: function),
    (property, ("fget", "fset"), property),
    (staticmethod, ("__func__",), staticmethod),
    (classmethod, ("__func__",), classmethod),
    (types.MethodType, ("__func__", "__self__"), types.MethodType),
    (
        functools.partial,
        ("func", "args", "keywords"),
        lambda func, args, keywords: functools.partial(func, *args, **keywords),
    ),
)
