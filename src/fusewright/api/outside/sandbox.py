"""Tracing a function so that each of its outside reads becomes a guard, and none of its changes is real."""

import abc
import collections
import contextlib
import contextvars
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from fusewright.api import trees
from fusewright.api.outside import proxies, purity, wrappers
from fusewright.api.outside.proxies import SANDBOX, Target, target_of
from fusewright.api.outside.reads import MISSING, Reads, Source
from fusewright.ops.array import Array
from fusewright.ops.number import Number
from fusewright.ops.trace import is_library, users_line

#: The longest container that is copied and guarded item by item, and the most guards that one call checks.
MOST_ITEMS, _MOST_GUARDS = 1024, 65536
_CONTAINERS = (tuple, list, set, frozenset, dict, collections.OrderedDict, collections.defaultdict, collections.deque)
#: Reading an attribute through these runs none of the user's code.
_PLAIN_DESCRIPTORS = (types.FunctionType, staticmethod, classmethod, wrappers.Wrapper)


class Unguardable(BaseException):
    """The function must be traced on every call. It is not an Exception, so the user's handlers let it pass."""

    def __init__(self, reason: str, is_repeatable: bool = False) -> None:
        """A repeatable function only changes outside values, which can be undone."""
        self.reason, self.is_repeatable = reason, is_repeatable


class _Seen(NamedTuple):
    real: Any
    source: Source
    proxy: Any


def _class_member(name: str, after: type | None, kind: type) -> Any:
    bases = kind.__mro__[kind.__mro__.index(after) + 1 :] if after else kind.__mro__
    for base in bases:
        if name in vars(base):
            return vars(base)[name]
    return MISSING


def _instance_member(name: str, real: Any) -> Any:
    try:
        return object.__getattribute__(real, name)
    except AttributeError:
        return MISSING


def _is_native(member: Any) -> bool:
    """Whether it is missing or written in C, or is one of nn.Module's, which only look in the module's own dicts."""
    return type(member) is not types.FunctionType or purity.module_of(member) == "torch.nn.modules.module"


def contents(container: Any) -> list[Any]:
    if type(container) is types.CellType:
        with contextlib.suppress(ValueError):
            return [container.cell_contents]
        return []
    if type(container) is proxies.ArgumentDict:
        return [*dict.keys(container), *dict.values(container)]
    return [*container, *container.values()] if issubclass(type(container), dict) else list(container)


def is_unchanged(now: Sequence[Any], before: Sequence[Any]) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _call_cached(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    sandbox = SANDBOX.get()
    return function(*args, **kwargs) if sandbox is None else sandbox.call_cached(function, args, kwargs)


class Sandbox:
    def __init__(self, statics: int, on_array: Callable[[Any], Array]) -> None:
        self.reads, self._on_array = Reads(statics), on_array
        self._seen: dict[int, _Seen] = {}
        self._attributes: dict[tuple[int, str], Any] = {}  # by the real owner's id
        self._copies: list[tuple[Any, list[Any], str]] = []  # each with its first contents, and its name
        self._objects: dict[type, list[Source]] = collections.defaultdict(list)
        self._globals: dict[int, tuple[proxies.Globals, Source]] = {}  # by the real dict's id
        self._changed: list[str] = []
        self._failure: Unguardable | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Raises Unguardable, at once or at the end, unless the guards cover all that the function did."""
        token = SANDBOX.set(self)
        try:
            yield
        finally:
            SANDBOX.reset(token)
        if self._failure:
            raise self._failure
        for name in self._changes():
            raise Unguardable(f"it changes `{name}`", is_repeatable=True)
        for sources in self._objects.values():
            if len(sources) > 1:
                self.reads.require_distinct(sources)

    def fail(self, reason: str) -> NoReturn:
        self._failure = self._failure or Unguardable(users_line() + reason)
        raise self._failure

    def watch(self, container: Any, name: str) -> Any:
        """Registers a private copy of a container, which the function must leave as it is."""
        self._copies.append((container, contents(container), name))
        return container

    def _changes(self) -> Iterator[str]:
        yield from self._changed
        yield from (name for copy, first, name in self._copies if not is_unchanged(contents(copy), first))
        for assigned, _ in self._globals.values():
            names = (name for name in assigned if name not in ("__name__", "__builtins__"))
            yield from (name for name in names if assigned[name] is not self._attributes.get((id(assigned.real), name)))

    # From a real value to what the function gets

    def proxy_of(self, value: Any, name: str | None = None) -> Any:
        """What the function gets for a value that is the same object on every call."""
        is_proxied = proxies.is_proxy(value) or type(getattr(value, "__globals__", None)) is proxies.Globals
        if is_proxied or purity.is_pure(value):
            return value
        if id(value) in self._seen:
            return self._seen[id(value)].proxy
        return self.proxy(value, self.reads.root(value, name or getattr(value, "__name__", type(value).__name__)))

    def proxy(self, value: Any, source: Source) -> Any:
        reads, kind = self.reads, type(value)
        if reads.count > _MOST_GUARDS:
            self.fail(f"it reads too many outside values to guard, among them `{source.text}`")
        if value is MISSING or kind is object:
            reads.require_identity(source, value)
            return value
        if purity.is_constant(value):
            reads.require_value(source, value)
            return value
        if id(value) in self._seen:
            reads.require("{} is {}", source, self._seen[id(value)].source)
            return self._seen[id(value)].proxy
        if wrapper := wrappers.parts_of(value):
            return self._wrapper(value, source, *wrapper)
        if purity.is_real_array(value):
            reads.require_type(source, kind)
            reads.arrays.append(source)
            return self._remember(value, source, self._on_array(value))
        if purity.is_pure(value) or (kind is types.ModuleType and value.__name__.startswith("fusewright")):
            reads.require_identity(source, value)
            if purity.is_torch_operator(value):
                self.depend_on(sys.modules["torch"].get_default_dtype)
            return value
        if kind is types.FunctionType:
            return self._function(value, source)
        if kind is functools._lru_cache_wrapper and value.cache_parameters()["maxsize"] != 0:
            reads.require_identity(source._replace(path=None), value)
            return self._remember(value, source, functools.partial(_call_cached, value))
        if kind in _CONTAINERS or (issubclass(kind, tuple) and purity.is_inert(kind)):
            if len(value) <= MOST_ITEMS:
                return self._container(value, source)
            return self._opaque(value, source, f"it reads `{source.text}`, which has more than {MOST_ITEMS} items")
        return self._object(value, source)

    def depend_on(self, setting: Callable[[], Any]) -> Any:
        if (id(setting), "") not in self._attributes:
            self._attributes[id(setting), ""] = value = setting()
            self.reads.require("not settings or {}() == {}", setting, value)
        return self._attributes[id(setting), ""]

    def call_cached(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A call of a `functools.cache` is a read, which the guards repeat. It runs outside the trace."""
        args, kwargs = trees.map_leaves(lambda x: x.fixed() if isinstance(x, Number) else x, (args, kwargs))
        text = f"{getattr(function, '__name__', 'function')}(...)"
        if not all(map(purity.is_constant, trees.leaves((args, kwargs)))):
            self.fail(f"it calls the cached `{text}` with an argument that is not a constant")
        read = functools.partial(function, *args, **kwargs)
        return self.proxy(contextvars.Context().run(read), self.reads.applied(read, text=text))

    def _remember(self, value: Any, source: Source, proxy: Any) -> Any:
        self._seen[id(value)] = _Seen(value, source, proxy)
        return proxy

    def _part(self, value: Any, source: Source, name: str, text: str | None = None) -> Any:
        return self.proxy(getattr(value, name, MISSING), self.reads.attribute(source, name, text))

    def _wrapper(self, value: Any, source: Source, names: Sequence[str], make: Callable[..., Any]) -> Any:
        """A bound method is a new object at each read, so only its parts are guarded."""
        is_bound = type(value) is types.MethodType or "instance" in names
        if issubclass(type(value), wrappers.Wrapper) and not is_bound:
            self.reads.require_identity(source, value)
        else:
            self.reads.require_type(source, type(value))
        made = make(*(self._part(value, source, name, source.text) for name in names))
        return made if is_bound else self._remember(value, source, made)

    def _opaque(self, value: Any, source: Source, reason: str | None = None) -> Any:
        reason = reason or f"it uses `{source.text}`, whose behaviour cannot be guarded"
        if type(value) in (types.BuiltinMethodType, types.MethodWrapperType):  # a new object at each read
            self.reads.require_type(source, type(value))
        else:
            self.reads.require_identity(source._replace(path=None), value)
        return self._remember(value, source, proxies.make(Target(value, type(value), reason)))

    def _object(self, value: Any, source: Source) -> Any:
        kind = type(value)
        is_class = issubclass(kind, type)
        has_native_call = callable(value) and type(_class_member("__call__", None, kind)) is types.WrapperDescriptorType
        runs_hidden_code = kind not in (type, abc.ABCMeta) if is_class else has_native_call
        if runs_hidden_code or not _is_native(_class_member("__getattribute__", None, kind)) or purity.is_ours(value):
            return self._opaque(value, source)
        if is_class or issubclass(kind, types.ModuleType):
            self.reads.require_identity(source._replace(path=None), value)
            if is_library(purity.module_of(value) if is_class else value.__name__):
                source = source._replace(path=None)
        else:
            self.reads.require_type(source, kind)
            self._objects[kind].append(source)
        return self._remember(value, source, proxies.make(Target(value, kind)))

    def _function(self, function: Any, source: Source) -> Any:
        code, reads = function.__code__, self.reads
        impure = purity.IMPURE_METHODS.intersection(name for inner in purity.codes(code) for name in inner.co_names)
        if (purity.module_of(function), function.__name__) == ("torch._dynamo.mutation_guard", "tag"):
            return lambda *_: None  # Dynamo has every new nn.Module tagged, but it never sees one that is made here
        if purity.is_impure(function):
            return self._opaque(function, source)
        if is_library(purity.module_of(function)):
            source = source._replace(path=None)
        elif impure:
            return self._opaque(function, source, f"`{function.__name__}` may call `.{min(impure)}()`")
        reads.require_identity(source if "." not in function.__qualname__ else source._replace(path=None), function)
        reads.require("{}.__code__ is {}", source, code)
        cells = [
            self._seen[id(cell)].proxy if id(cell) in self._seen else cell if name == "__class__" else types.CellType()
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        ]
        twin = types.FunctionType(code, self._globals_of(function, source), function.__name__, None, tuple(cells))
        self._remember(function, source, twin)  # before its cells, which may lead back to it
        new = []
        for position, (real, cell) in enumerate(zip(function.__closure__ or (), cells, strict=True)):
            if id(real) not in self._seen and cell is not real:
                path = source.then(("attribute", "__closure__"), ("item", position))
                self._remember(real, reads.fixed(real, code.co_freevars[position], path), cell)
                new.append(self._seen[id(real)])
        for seen in new:
            self._fill(*seen)
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                setattr(twin, name, self._part(function, source, name))
        twin.__dict__ = self._part(function, source._replace(path=None), "__dict__", source.text)
        return twin

    def _globals_of(self, function: Any, source: Source) -> Any:
        real = function.__globals__
        if id(real) not in self._globals:
            place = self.reads.fixed(real, "globals", source.then(("attribute", "__globals__")))
            self._globals[id(real)] = proxies.Globals(real), place
        return self._globals[id(real)][0]

    def _fill(self, real: Any, source: Source, cell: Any) -> None:
        if contents(real):
            cell.cell_contents = self._part(real, source, "cell_contents", source.text)
        else:
            self.reads.require_value(self.reads.applied(lambda cell: len(contents(cell)), source, text=""), 0)
        self.watch(cell, source.text)

    def _container(self, value: Any, source: Source) -> Any:
        reads, kind = self.reads, type(value)
        reads.require_type(source, kind)
        reads.require_length(source, len(value))
        if issubclass(kind, tuple | frozenset):
            items = self._items(value, source)
            return self._remember(value, source, kind(items) if kind is frozenset else trees.rebuild(value, items))
        copy = self._remember(value, source, value.copy())  # before its items, which may lead back to it
        copy.clear()
        if not issubclass(kind, dict):
            (copy.update if kind is set else copy.extend)(self._items(value, source))
        elif all(type(key) is str for key in value):
            if value:
                reads.require("list({}) == {}", source, list(value))
            copy.update({key: self.proxy(item, reads.item(source, key)) for key, item in value.items()})
        else:
            keys = self._items(list(value), reads.applied(list, source, text=f"list({source.text})"))
            places = reads.applied(lambda x: list(x.values()), source, text=f"list({source.text}.values())")
            for position, (key, (real_key, item)) in enumerate(zip(keys, value.items(), strict=True)):
                path = source.then(("item", real_key)) if type(real_key) in (int, str) else None
                copy[key] = self.proxy(item, reads.item(places, position)._replace(path=path))
        if kind is collections.defaultdict:
            copy.default_factory = self._part(value, source, "default_factory")
        return self.watch(copy, source.text)

    def _items(self, value: Any, source: Source) -> list[Any]:
        if issubclass(type(value), set | frozenset) and value:
            source = self.reads.applied(list, source, text=f"list({source.text})")
        return [self.proxy(item, self.reads.item(source, position)) for position, item in enumerate(value)]

    # What the function does to a proxy

    def _source_of(self, real: Any) -> Source:
        """A proxy from an earlier trace, in a backward function's closure, makes its object a root."""
        if id(real) not in self._seen:
            self.proxy_of(real)
        return self._seen[id(real)].source

    def get_global(self, real: dict[str, Any], name: str) -> Any:
        if (id(real), name) not in self._attributes:
            place = self._globals[id(real)][1] if id(real) in self._globals else self.reads.root(real, "globals")
            self._attributes[id(real), name] = self.proxy(real.get(name, MISSING), self.reads.entry(place, name))
        return self._attributes[id(real), name]

    def get(self, proxy: Any, name: str) -> Any:
        real, kind, obstacle = target_of(proxy)
        if obstacle:
            self.fail(obstacle)
        member = _class_member(name, None, real if issubclass(kind, type) else kind)
        if type(member) is property and not issubclass(kind, type):
            value = self._bound(proxy, name)
        elif real is MISSING:
            own = object.__getattribute__(proxy, "__dict__")
            value = own if name == "__dict__" else own[name] if name in own else self._bound(proxy, name)
        else:
            value = self._stored(real, name, member)
        fallback = _class_member("__getattr__", None, kind)
        if value is MISSING and fallback is not MISSING and (real is MISSING or not _is_native(fallback)):
            return self._bound(proxy, "__getattr__")(name)
        if value is MISSING:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        return value

    def _stored(self, real: Any, name: str, member: Any) -> Any:
        """An attribute that can be read without running the user's code."""
        if (id(real), name) not in self._attributes:
            owner = self._source_of(real)
            has_getter = type(getattr(type(member), "__get__", None)) is types.FunctionType
            is_cached = type(member) is functools.cached_property and name in getattr(real, "__dict__", ())
            if has_getter and not is_cached and not isinstance(member, _PLAIN_DESCRIPTORS):
                self.fail(f"it reads `{owner.text}.{name}` through a {type(member).__name__}")
            if _is_native(_class_member("__getattr__", None, type(real))):
                value = self._part(real, owner, name)
            else:
                read, text = functools.partial(_instance_member, name), f"{owner.text}.{name}"
                source = self.reads.applied(read, owner, text=text, path=owner.then(("attribute", name)))
                value = self.proxy(read(real), source)
            self._attributes[id(real), name] = value
        return self._attributes[id(real), name]

    def _member(self, kind: type, name: str, after: type | None = None) -> tuple[Any, Any]:
        """A class's member as it is stored, and its proxy."""
        read = functools.partial(_class_member, name, after)
        member, key = read(kind), (id(kind), f"{id(after)}.{name}")
        if key not in self._attributes:
            owner = self._source_of(kind) if not purity.is_pure(kind) else self.reads.fixed(kind, kind.__name__)
            path = None if after else owner.then(("attribute", name))
            source = self.reads.applied(read, owner, text=f"{owner.text}.{name}", path=path)
            self._attributes[key] = self.proxy(member, source)
        return member, self._attributes[key]

    def _bound(self, proxy: Any, name: str, after: type | None = None) -> Any:
        """A class's member, as Python's descriptors would bind it to the object."""
        real, kind, _ = target_of(proxy)
        is_class = issubclass(kind, type)
        member, value = self._member(real if is_class else kind, name, after)
        if type(member) is types.MemberDescriptorType and real is MISSING:
            return MISSING
        if type(member) in (property, staticmethod, classmethod):
            owner = proxy if is_class else self.proxy_of(kind)
            return types.MethodType(value.__func__, owner) if type(member) is classmethod else value.__get__(proxy)
        is_objects = getattr(member, "__objclass__", None) is object and real is MISSING
        if isinstance(member, types.FunctionType | wrappers.Wrapper) or is_objects:
            return value if is_class else types.MethodType(value, proxy)
        if hasattr(type(member), "__get__"):
            self.fail(f"it uses `{kind.__name__}.{name}`, whose behaviour cannot be guarded")
        return value

    def get_inherited(self, proxy: Any, name: str, after: type) -> Any:
        value = self._bound(proxy, name, after)
        if value is MISSING:
            raise AttributeError(f"'super' object has no attribute {name!r}")
        return value

    def set(self, proxy: Any, name: str, value: Any) -> None:
        """Assigns to an attribute. The value MISSING deletes it."""
        real, kind, obstacle = target_of(proxy)
        member, setter = (_class_member(key, None, kind) for key in (name, "__setattr__"))
        if obstacle:
            self.fail(obstacle)
        if type(member) is property and value is not MISSING:
            self._member(kind, name)[1].__set__(proxy, value)
        elif real is MISSING and value is not MISSING:
            self._bound(proxy, "__setattr__")(name, value)
        elif real is MISSING or not _is_native(setter) or type(getattr(member, "__set__", None)) is types.MethodType:
            self.fail(f"it assigns to `{kind.__name__}.{name}`")
        else:
            is_own = issubclass(type(value), Array) or name in getattr(real, "__dict__", ())
            if self._stored(real, name, member) is not value or not is_own:  # `x.total += y` stores the array again
                self._changed.append(f"{self._source_of(real).text}.{name}")
                self._attributes[id(real), name] = value

    def construct(self, proxy: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        kind = target_of(proxy).real
        is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
        if not is_plain or not _is_native(_class_member("__getattribute__", None, kind)):
            self.fail(f"it makes a {kind.__name__}, whose behaviour cannot be guarded")
        made = proxies.make(Target(MISSING, kind))
        self._bound(made, "__init__")(*args, **kwargs)
        return made

    def argument(self, copy: Any, name: str) -> Any:
        """The containers among the arguments are copies too, but their classes are the real ones."""
        kind, children = type(copy), trees.items(copy)
        is_users = (children is not None or issubclass(kind, enum.Enum)) and not is_library(kind.__module__)
        if is_users and not purity.is_inert(kind):
            self.fail(f"`{name}` is a {kind.__name__}, whose attributes cannot be guarded")
        if children is None:
            return copy
        copy = trees.rebuild(copy, [self.argument(child, f"{name}[{key!r}]") for key, child in children])
        if isinstance(copy, tuple):
            return copy
        return self.watch(proxies.ArgumentDict(copy) if kind is dict else copy, name)

    @property
    def is_order_read(self) -> bool:
        """Whether the trace may depend on the order of a dict among the arguments."""
        return any(type(copy) is proxies.ArgumentDict and copy.is_order_read for copy, *_ in self._copies)
