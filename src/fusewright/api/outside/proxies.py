"""What a function in the sandbox holds in place of real objects, classes, modules, globals and builtins.

A proxy only passes each access to the active sandbox, which records it. With none active it acts as the real object.
"""

from __future__ import annotations

import builtins
import functools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, Protocol

from fusewright.api.outside.reads import MISSING
from fusewright.ops.array import Array
from fusewright.ops.trace import ACTIVE, active_library, current


class Observer(Protocol):
    """What traced code asks of the active sandbox."""

    def fail(self, reason: str) -> NoReturn: ...
    def proxy_of(self, value: Any) -> Any: ...
    def depend_on(self, setting: Callable[[], Any]) -> Any: ...
    def get_global(self, real: dict[str, Any], name: str) -> Any: ...
    def get(self, proxy: Any, name: str) -> Any: ...
    def get_inherited(self, proxy: Any, name: str, after: type) -> Any: ...
    def set(self, proxy: Any, name: str, value: Any) -> None: ...
    def construct(self, proxy: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...
    def call_cached(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...


SANDBOX: ContextVar[Observer | None] = ContextVar("fusewright sandbox", default=None)
#: The special methods that are not passed on to the real class.
_OWN = {
    *("__class__", "__class_getitem__", "__del__", "__delattr__", "__getattr__", "__getattribute__", "__init__"),
    *("__init_subclass__", "__new__", "__prepare__", "__set_name__", "__setattr__", "__subclasshook__"),
}


class Target(NamedTuple):
    real: Any  # MISSING for an object that the function made, which keeps its attributes in the proxy
    kind: type
    obstacle: str | None = None  # if set, any use of it makes the function retrace on every call, for this reason


def target_of(proxy: Any) -> Target:
    return object.__getattribute__(proxy, "_fusewright_target")  # type: ignore[no-any-return]


def is_proxy(value: Any) -> bool:
    return issubclass(type(value), Proxy)


def unwrapped(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(unwrapped, value))
    if is_proxy(value):
        return target_of(value).real
    return type if value is _Type else value


class Proxy:
    __slots__ = ("__weakref__", "_fusewright_target")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        sandbox = SANDBOX.get()
        return target_of(self).kind if sandbox is None else sandbox.proxy_of(target_of(self).kind)

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return object.__getattribute__(self, name)
        sandbox = SANDBOX.get()
        return getattr(target_of(self).real, name) if sandbox is None else sandbox.get(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        sandbox = SANDBOX.get()
        return setattr(target_of(self).real, name, value) if sandbox is None else sandbox.set(self, name, value)

    def __delattr__(self, name: str) -> None:
        sandbox = SANDBOX.get()
        return delattr(target_of(self).real, name) if sandbox is None else sandbox.set(self, name, MISSING)


class ClassProxy(Proxy):
    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox = SANDBOX.get()
        return unwrapped(self)(*args, **kwargs) if sandbox is None else sandbox.construct(self, args, kwargs)

    def __or__(self, other: Any) -> Any:
        return unwrapped(self) | unwrapped(other)

    __ror__ = __or__


def _special_method(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: getattr(self, name)(*args, **kwargs)


@functools.lru_cache(maxsize=256)
def _proxy_class(names: frozenset[str], is_hashable: bool, has_dict: bool) -> type:
    """Python looks special methods up on the class, so a proxy's class has just those of the real one."""
    members: dict[str, Any] = {name: _special_method(name) for name in names}
    members.setdefault("__hash__", object.__hash__ if is_hashable else None)
    return type("Proxy", (Proxy,), members if has_dict else members | {"__slots__": ()})


def make(target: Target) -> Any:
    if issubclass(target.kind, type) and not target.obstacle:
        kind: type = ClassProxy
    else:
        bases = (base for base in target.kind.__mro__ if base not in (object, types.ModuleType))
        members = (item for base in bases for item in vars(base).items())
        names = {name for name, member in members if name[:2] == name[-2:] == "__" and callable(member)}
        kind = _proxy_class(frozenset(names - _OWN), target.kind.__hash__ is not None, target.real is MISSING)
    proxy: Any = object.__new__(kind)
    object.__setattr__(proxy, "_fusewright_target", target)
    return proxy


class Globals(dict[str, Any]):
    """A module's globals. It holds only what the function assigns, and asks the sandbox for all else."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(__name__=real.get("__name__"), __builtins__={"__import__": self._import})
        self.real = real

    def __missing__(self, name: str) -> Any:
        sandbox = SANDBOX.get()
        value = self.real.get(name, MISSING) if sandbox is None else sandbox.get_global(self.real, name)
        if value is not MISSING:
            return value
        value = _SANDBOXED.get(name) or vars(builtins)[name]
        return value if sandbox is None else sandbox.proxy_of(value)

    def _import(self, name: str, _: Any = None, __: Any = None, members: Any = (), level: int = 0) -> Any:
        module, sandbox = builtins.__import__(name, self.real, None, members, level), SANDBOX.get()
        return module if sandbox is None else sandbox.proxy_of(module)


class ArgumentDict(dict[Any, Any]):
    """A dict among the arguments. It notes whether the function saw the order of its items."""

    is_order_read = False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return dict


def _noting_order(name: str) -> Callable[..., Any]:
    def method(self: ArgumentDict, *args: Any) -> Any:
        self.is_order_read = True
        return getattr(dict, name)(self, *args)

    return method


for _name in ("__iter__", "__reversed__", "keys", "values", "items", "popitem", "copy", "__or__", "__ror__"):
    setattr(ArgumentDict, _name, _noting_order(_name))


class _Super:
    def __init__(self, *given: Any) -> None:
        if not given:
            frame = sys._getframe(1)
            given = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        object.__setattr__(self, "given", given)

    def __getattribute__(self, name: str) -> Any:
        (after, instance), sandbox = object.__getattribute__(self, "given"), SANDBOX.get()
        if sandbox is None or not is_proxy(instance):
            return getattr(super(unwrapped(after), unwrapped(instance)), name)
        return sandbox.get_inherited(instance, name, unwrapped(after))


def _isinstance(value: Any, classes: Any) -> bool:
    if is_proxy(value) and target_of(value).real is MISSING:
        return issubclass(target_of(value).kind, unwrapped(classes))
    return isinstance(unwrapped(value), unwrapped(classes))


def _issubclass(kind: Any, classes: Any) -> bool:
    return issubclass(unwrapped(kind), unwrapped(classes))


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


#: The builtins that traced code gets on the real objects. `type`, `hasattr` and `id` answer for the real value.
BUILTINS: dict[str, Any] = {"type": _Type, "hasattr": _hasattr, "id": _id, "print": _print}
#: Those that it gets in the sandbox.
_SANDBOXED = {"type": _Type, "hasattr": _hasattr, "isinstance": _isinstance, "issubclass": _issubclass, "super": _Super}
