"""Tracing a function on the real outside objects, so that all it does to them happens as in the plain function.

While it runs, a traced array is put in place of each real one that its code may reach. Afterwards the real ones are
put back, and the traced values that it stored are replaced with the call's results.
"""

import collections
import contextlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from fusewright.api import trees
from fusewright.api.outside import proxies, purity, wrappers
from fusewright.api.outside.reads import MISSING
from fusewright.api.outside.sandbox import MOST_ITEMS, is_unchanged
from fusewright.ops.array import Array
from fusewright.ops.number import Number
from fusewright.ops.trace import is_library
from fusewright.system import forks

#: Held from the trace until the results are stored, so that no two calls have stand-ins in the same objects.
LOCK = forks.lock()
#: With one of these among its names, code may reach any attribute.
_REFLECTIVE = {"getattr", "setattr", "vars", "__dict__", "parameters", "named_parameters", "buffers", "named_buffers"}
_SEQUENCES = (list, collections.deque, set)


class _Place:
    """Something that holds values under keys: a container, a cell, or the attributes of an object, class or module."""

    def __init__(self, owner: Any, name: str, attributes: Sequence[str] | None = None, is_namespace: bool = False):
        """In a namespace, only the keys that the code names are followed."""
        self.owner, self.name, self.is_namespace = owner, name, is_namespace
        self._attributes = attributes
        self.keys, self.values = self.read()

    def read(self) -> tuple[Sequence[Any], list[Any]]:
        owner = self.owner
        if self._attributes is not None:
            found = {}
            for name in self._attributes:
                with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
                    found[name] = object.__getattribute__(owner, name)
            return list(found), list(found.values())
        if isinstance(owner, _SEQUENCES):
            return range(len(owner)), list(owner)
        if isinstance(owner, type):
            return list(vars(owner)), list(vars(owner).values())
        return list(dict.keys(owner)), list(dict.values(owner))

    def put(self, key: Any, value: Any) -> None:
        """Stores a value under the key. The value MISSING deletes the key."""
        owner = self.owner
        if self._attributes is not None or isinstance(owner, type):
            base: Any = type if isinstance(owner, type) else object
            base.__delattr__(owner, key) if value is MISSING else base.__setattr__(owner, key, value)
        elif value is MISSING:
            del owner[key]
        elif not isinstance(owner, set):
            owner[key] = value

    def changes(self) -> Iterable[tuple[Any, Any]]:
        """Each key whose value is not the one that it had at first, with the new value."""
        (keys, values), count = self.read(), len(self.keys)
        if is_unchanged(values[:count], self.values) and keys[:count] == self.keys:
            return zip(keys[count:], values[count:], strict=True)
        old, new = dict(zip(self.keys, self.values, strict=True)), dict(zip(keys, values, strict=True))
        return ((key, new.get(key, MISSING)) for key in old | new if old.get(key, MISSING) is not new.get(key, MISSING))

    def reset(self, keys: Iterable[Any]) -> None:
        if isinstance(self.owner, _SEQUENCES):
            self.owner.clear()
            (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(self.values)
            return
        old = dict(zip(self.keys, self.values, strict=True))
        for key in keys:
            self.put(key, old.get(key, MISSING))

    def rekey(self, replace: Callable[[Any], Any]) -> None:
        """Replaces a dict's keys or a set's members, which may be tensors."""
        owner = self.owner
        if self.is_namespace or not isinstance(owner, dict | set) or len(owner) > MOST_ITEMS:
            return
        keys = list(map(replace, owner))
        if not is_unchanged(keys, list(owner)):
            items = keys if isinstance(owner, set) else dict(zip(keys, dict.values(owner), strict=True))
            owner.clear()
            owner.update(items)

    def describe(self, key: Any) -> str:
        if not self.is_namespace:
            return self.name
        return f"{self.name}.{key}" if self.name else str(key)


def _is_traced(value: Any) -> bool:
    return issubclass(type(value), Array | Number)


class _Walk:
    """Replaces the leaves that can be reached from some values. Mutable objects are changed, and tuples are rebuilt."""

    def __init__(self, is_leaf: Callable[[Any], bool], replace: Callable[[Any], Any], follows_code: bool) -> None:
        """A walk that follows code enters functions' globals and classes, and only the attributes that they name."""
        self._is_leaf, self._replace, self._follows_code = is_leaf, replace, follows_code
        self.seen: dict[int, tuple[Any, Any]] = {}  # by id, each value with its replacement
        self.places: list[_Place] = []
        self.names: set[str] = set()
        self._waiting: list[tuple[_Place, dict[Any, Any]]] = []  # with the items that have not been visited

    def is_followed(self, place: _Place, key: Any) -> bool:
        if not place.is_namespace or not self._follows_code or key in self.names:
            return True
        if isinstance(place.owner, type):
            return str(key).startswith("__") and key not in ("__dict__", "__weakref__", "__annotations__")
        return bool(place.name) and not self.names.isdisjoint(_REFLECTIVE)

    def visit(self, value: Any, name: str) -> Any:
        if type(value) in (types.NoneType, bool, int, float, str):
            return value
        if id(value) not in self.seen:
            self.seen[id(value)] = value, value
            self.seen[id(value)] = value, self._replacement(value, name)
        return self.seen[id(value)][1]

    def finish(self) -> None:
        """A function that is found late may name more attributes, so this goes on until none does."""
        progress = True
        while progress:
            progress = False
            for place, items in self._waiting:
                for key in [key for key in items if self.is_followed(place, key)]:
                    value, progress = items.pop(key), True
                    new = self.visit(value, place.describe(key))
                    if new is not value:
                        place.put(key, new)
            self._waiting = [(place, items) for place, items in self._waiting if items]
        self.rekey(self.places)

    def rekey(self, places: Iterable[_Place]) -> None:
        for place in places:
            place.rekey(lambda key: self.visit(key, place.name) if self._is_leaf(key) else key)  # noqa: B023

    def _replacement(self, value: Any, name: str) -> Any:
        if self._is_leaf(value):
            return self._replace(value)
        if _is_traced(value):
            return value
        if wrapper := wrappers.parts_of(value):
            parts = [getattr(value, part) for part in wrapper[0]]
            new = [self.visit(part, "self" if part is parts[-1] and len(parts) == 2 else name) for part in parts]
            return value if is_unchanged(new, parts) else wrapper[1](*new)
        if isinstance(value, tuple):
            new = [self.visit(item, name) for item in value] if len(value) <= MOST_ITEMS else list(value)
            return value if is_unchanged(new, value) else trees.rebuild(value, new)
        self._enter(value, name)
        return value

    def _add(self, owner: Any, name: str, attributes: Sequence[str] | None = None, is_namespace: bool = False) -> None:
        place = _Place(owner, name, attributes, is_namespace)
        self.places.append(place)
        if is_namespace or len(place.keys) <= MOST_ITEMS or not self._follows_code:
            self._waiting.append((place, dict(zip(place.keys, place.values, strict=True))))

    def _add_namespace(self, namespace: Any, name: str) -> None:
        if id(namespace) not in self.seen:
            self.seen[id(namespace)] = namespace, namespace
            self._add(namespace, name, is_namespace=True)

    def _enter(self, value: Any, name: str) -> None:
        if type(value) is types.FunctionType:
            self._enter_function(value, name)
        elif type(value) is types.CellType:
            self._add(value, name, ["cell_contents"])
        elif isinstance(value, types.ModuleType):
            if self._follows_code and not is_library(value.__name__):
                self._add_namespace(vars(value), "")
        elif isinstance(value, type):
            if self._follows_code and not is_library(value.__module__):
                self._add(value, value.__name__, is_namespace=True)
                for base in value.__bases__:
                    self.visit(base, base.__name__)
        else:
            self._enter_object(value, name)

    def _enter_function(self, function: Any, name: str) -> None:
        if purity.is_ours(function):
            return
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.visit(cell, variable)
        self._add(function, name, ["__defaults__", "__kwdefaults__"])
        if self._follows_code and not is_library(purity.module_of(function)):
            self.names |= purity.names_in(function.__code__)
            self._add_namespace(function.__globals__, "")
            self._add_namespace(vars(function), name)

    def _enter_object(self, value: Any, name: str) -> None:
        """Of libraries' objects, only containers and modules are entered. The others could not use traced arrays."""
        kind = type(value)
        if isinstance(value, (dict, *_SEQUENCES)):
            self._add(value, name)
        is_module = isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))
        is_record = kind.__name__ in ("SimpleNamespace", "Namespace", "UserDict", "UserList")
        if is_library(kind.__module__) and not (is_module or is_record):
            return
        self.visit(kind, kind.__name__)
        if is_module:
            self.names.add("forward")
            self.visit(vars(value).get("_modules"), name)
            for table in ("_parameters", "_buffers"):
                self._add_namespace(vars(value).get(table, {}), name)
        if isinstance(getattr(value, "__dict__", None), dict):
            self._add_namespace(vars(value), name)
        members = (item for base in kind.__mro__ for item in vars(base).items())
        slots = [key for key, member in members if type(member) is types.MemberDescriptorType and key != "__dict__"]
        if slots:
            self._add(value, name, slots, is_namespace=True)


class State:
    """The outside objects that one call may reach."""

    def __init__(self) -> None:
        self._walk = _Walk(purity.is_real_array, lambda array: array, follows_code=True)
        self.changed: str | None = None  # the first value that the function changed

    @contextlib.contextmanager
    def substituted(self, roots: Sequence[tuple[str, Any]], on_array: Callable[[Any], Any]) -> Iterator[list[Any]]:
        """Gives the roots, with `on_array(array)` in place of each array that they reach until the block ends."""
        walk = self._walk = _Walk(purity.is_real_array, on_array, follows_code=True)
        shadowed: list[tuple[dict[str, Any], str]] = []
        try:
            replaced = [walk.visit(root, name) for name, root in roots]
            walk.finish()
            for place in (place for place in walk.places if place.is_namespace and not place.name):
                for name in (proxies.BUILTINS.keys() & walk.names) - place.owner.keys():
                    place.owner[name] = proxies.BUILTINS[name]
                    shadowed.append((place.owner, name))
            yield replaced
        finally:
            for namespace, name in shadowed:
                namespace.pop(name, None)
            originals = {id(new): old for old, new in walk.seen.values() if new is not old}
            self._replace(lambda value: id(value) in originals, lambda value: originals[id(value)])
        self.changed = next((place.describe(key) for place, key, _ in self._changes()), None)

    def _changes(self) -> Iterator[tuple[_Place, Any, Any]]:
        for place in self._walk.places:
            for key, new in place.changes():
                if self._walk.is_followed(place, key) or _is_traced(new):
                    yield place, key, new

    def _replace(self, is_leaf: Callable[[Any], bool], replace: Callable[[Any], Any]) -> None:
        """Replaces the leaves in everything that has changed since the first walk."""
        walk = _Walk(is_leaf, replace, follows_code=False)
        walk.seen = {id(place.owner): (place.owner, place.owner) for place in self._walk.places}
        walk.rekey(self._walk.places)
        for place, key, value in list(self._changes()):
            new = walk.visit(value, "")
            if new is not value:
                place.put(key, new)
        walk.finish()

    def replace_traced(self, replace: Callable[[Any], Any]) -> None:
        """Replaces the traced arrays and numbers that the function stored."""
        if self.changed:
            self._replace(_is_traced, replace)

    def undo(self, only_traced: bool = False) -> None:
        """Takes back the function's changes: all of them, or those that stored a traced value."""
        keys: dict[_Place, list[Any]] = collections.defaultdict(list)
        for place, key, value in list(self._changes()):
            if not only_traced or _holds_traced(value):
                keys[place].append(key)
        for place, changed in keys.items():
            place.reset(changed)


def _holds_traced(value: Any) -> bool:
    walk = _Walk(_is_traced, lambda leaf: leaf, follows_code=False)
    walk.visit(value, "")
    walk.finish()
    return any(_is_traced(seen) for seen, _ in walk.seen.values())
