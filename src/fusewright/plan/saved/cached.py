"""The disk cache's entries, in the saved plans' encoding.

Only the version that wrote an entry ever reads it, since keys hold a digest of the source. So an entry may name this
package's dataclasses and named tuples, which a saved plan may not. Reading one calls nothing but their constructors.
"""

import dataclasses
import functools
import importlib
import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from fusewright.ir import host
from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import Graph
from fusewright.ir.nodes import Node, Primitive
from fusewright.plan.saved import archive, encoding
from fusewright.plan.saved.bounds import require

_HEADER = {"format": "fusewright cache", "version": archive.VERSION}
_PLAIN = (type(None), bool, int)
#: The encoding has forms of its own for these, whether they are dataclasses or not.
_HAVE_TAGS = (Node, Graph, Primitive, DType, ix.Expr, ix.Atom, host.Apply, *(x for x, _ in encoding.RECORDS.values()))


class Unstorable(FusewrightError):
    """A value has no form in the encoding."""


class Unreadable(FusewrightError):
    """An entry is damaged, or names something that this process lacks."""


@functools.cache
def _field_names(kind: type) -> tuple[str, ...] | None:
    """The fields of one of this package's dataclasses or named tuples. None for any other class."""
    if not kind.__module__.startswith("fusewright.") or issubclass(kind, _HAVE_TAGS):
        return None
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


class Encoder(encoding.Encoder):
    """It keeps lists apart from tuples, and an object that occurs twice is one object again when it is read."""

    def __init__(self) -> None:
        super().__init__()
        self._by_identity: dict[int, tuple[Any, dict[str, int]]] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is tuple:
            return self._items(value)
        if known := self._by_identity.get(id(value)):
            return known[1]
        return self._other(value)

    def _items(self, values: Any) -> list[Any]:
        return [x if type(x) in _PLAIN else self(x) for x in values]

    def _row(self, value: Any, tag: str, content: Any) -> Any:
        """Adds a row to the table, which stands for this very object from now on."""
        self.table.append({tag: content})
        reference = {"at": len(self.table) - 1}
        self._by_identity[id(value)] = value, reference
        return reference

    def _other(self, value: Any) -> Any:
        kind: type = type(value)
        if isinstance(value, list):
            return {"list": self._items(value)}
        if kind is frozenset:
            return {"frozenset": self._items(sorted(value))}
        if isinstance(value, type) and _field_names(value) is not None:
            return self._row(value, "class", [value.__module__, value.__qualname__])
        if (names := _field_names(kind)) is not None:
            return self._row(value, "record", [self(kind), *self._items([getattr(value, name) for name in names])])
        try:
            return super().__call__(value)
        except (AssertionError, KeyError):
            raise Unstorable(f"it holds a {kind.__name__}, which has no saved form.") from None


def _class(parts: tuple[str, str]) -> type:
    module, name = parts
    require(module.startswith("fusewright."), f"{module} is not a module of fusewright")
    kind: type = getattr(importlib.import_module(module), name)
    require(_field_names(kind) is not None, f"{name} is not a record")
    return kind


def _record(parts: tuple[Any, ...]) -> Any:
    kind, *fields = parts
    require(isinstance(kind, type) and _field_names(kind) is not None, "a record has no class")
    return kind(*fields)


READERS: dict[str, Callable[[Any], Any]] = {
    **encoding.READERS,
    "list": list,
    "frozenset": frozenset,
    "class": _class,
    "record": _record,
}


def dumps(value: Any, encoder: type[Encoder] = Encoder) -> bytes:
    encode = encoder()
    document = _HEADER | {"content": encode(value), "table": encode.table}
    return zlib.compress(json.dumps(document, separators=(",", ":"), check_circular=False).encode(), level=1)


def loads(data: bytes, readers: Mapping[str, Callable[[Any], Any]] = READERS) -> Any:
    try:
        document = json.loads(zlib.decompress(data))
        require(_HEADER.items() <= document.items(), "it has another format")
        return encoding.decoded(document, readers)
    except MemoryError:
        raise
    except Exception as error:  # zlib, json and the readers have many kinds between them
        raise Unreadable(f"a cache entry cannot be read ({type(error).__name__}: {str(error)[:200]}).") from error
