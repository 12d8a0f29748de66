"""The outside values that a trace read, as straight-line Python that reads them again and compares them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusewright.api import trees

MISSING = object()
#: A position among the roots, then steps. Each is "attribute" or "item" with its name or key, or "len".
Path = tuple[tuple[str, Any], ...]
_CHECK = """
def check(statics, is_same=is_same, settings=True):
    try:
        {body}
    except (LookupError, TypeError, ValueError):
        return None
"""


class Source(NamedTuple):
    """Where a value came from."""

    variable: str  # that holds it in the generated code
    text: str  # as the user would write it
    path: Path | None  # by which Dynamo can read it too

    def then(self, *steps: tuple[str, Any]) -> Path | None:
        return self.path and self.path + steps


def _is_same(now: Any, before: Any) -> bool:
    return type(now) is type(before) and bool(trees.static_key(now) == trees.static_key(before))


def _is_same_but_for_numbers(now: Any, before: Any) -> bool:
    is_number = type(now) in (int, float) or issubclass(type(now), np.number)
    return is_number or _is_same(now, before)


class Reads:
    """The first roots are a call's static arguments. The others are the same objects on every call."""

    def __init__(self, statics: int = 0) -> None:
        self.statics = statics
        self.roots: list[Any] = [None] * statics
        self.arrays: list[Source] = []  # in the order of the graph's inputs
        self.held: dict[int, Any] = {}  # the arrays that are the same on every call, by position among the arrays
        self.values: list[tuple[Path, Any]] = []  # what Dynamo must guard too
        self._lines: list[str] = []
        self._constants: dict[str, Any] = {"MISSING": MISSING}

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _assign(self, expression: str, text: str, path: Path | None) -> Source:
        variable = f"v{len(self._lines)}"
        self._lines.append(f"{variable} = {expression}")
        return Source(variable, text, path)

    # Reading

    def static(self, position: int, text: str) -> Source:
        return self._assign(f"statics[{position}]", text, (("root", position),))

    def root(self, value: Any, text: str) -> Source:
        self.roots.append(value)
        return self.fixed(value, text, (("root", len(self.roots) - 1),))

    def fixed(self, value: Any, text: str, path: Path | None = None) -> Source:
        return Source(self._constant(value), text, path)

    def attribute(self, owner: Source, name: str, text: str | None = None) -> Source:
        expression = f"getattr({owner.variable}, {self._constant(name)}, MISSING)"
        return self._assign(expression, text or f"{owner.text}.{name}", owner.then(("attribute", name)))

    def item(self, owner: Source, key: Any) -> Source:
        expression = f"{owner.variable}[{self._constant(key)}]"
        return self._assign(expression, f"{owner.text}[{key!r}]", owner.then(("item", key)))

    def entry(self, owner: Source, name: str) -> Source:
        """A variable among a module's globals, which may be missing."""
        expression = f"{owner.variable}.get({self._constant(name)}, MISSING)"
        return self._assign(expression, name, owner.then(("item", name)))

    def applied(self, function: Callable[..., Any], *owners: Source, text: str, path: Path | None = None) -> Source:
        arguments = ", ".join(owner.variable for owner in owners)
        return self._assign(f"{self._constant(function)}({arguments})", text, path)

    def hold(self, array: Any) -> None:
        """An input that is this very array on every call."""
        self.held[len(self.arrays)] = array
        self.arrays.append(self.fixed(array, "an array"))

    # Guards

    def require(self, condition: str, *operands: Any) -> None:
        """Adds a guard. Its condition is Python with a `{}` for each operand, which is a `Source` or a constant."""
        names = (x.variable if type(x) is Source else self._constant(x) for x in operands)
        self._lines.append(f"if not ({condition.format(*names)}): return None")

    def require_identity(self, source: Source, value: Any) -> None:
        if self._constants.get(source.variable, self) is not value:
            self.require("{} is {}", source, value)
        if source.path and callable(value):
            self.values.append((source.path, value))

    def require_value(self, source: Source, value: Any) -> None:
        self.require("{0} is {1} or is_same({0}, {1})", source, value)
        if source.path and (value is None or type(value) in (bool, int, float, str)) and value == value:
            self.values.append((source.path, value))

    def require_type(self, source: Source, kind: type) -> None:
        self.require("type({}) is {}", source, kind)

    def require_length(self, source: Source, length: int) -> None:
        self.require(f"len({source.variable}) == {length}")
        if source.path:
            self.values.append(((*source.path, ("len", None)), length))

    def require_distinct(self, sources: Sequence[Source]) -> None:
        identities = ", ".join(f"id({source.variable})" for source in sources)
        self._lines.append(f"if len({{{identities}}}) != {len(sources)}: return None")

    # Checking a call

    @property
    def is_empty(self) -> bool:
        return not self._lines and not self.arrays

    @property
    def count(self) -> int:
        return len(self._lines)

    @functools.cached_property
    def check(self) -> Callable[..., list[Any] | None]:
        """From a call's static arguments, the outside arrays as they are now; None if a guard fails.

        With `settings=False` it leaves out libraries' global settings, such as autocast.
        """
        if not self._lines:
            held = list(self.held.values())
            return lambda *_, **__: held
        body = [*self._lines, f"return [{', '.join(source.variable for source in self.arrays)}]"]
        source = _CHECK.format(body="\n        ".join(body))
        scope: dict[str, Any] = {**self._constants, "is_same": _is_same}
        exec(compile(source, "<fusewright outside values>", "exec"), scope)
        return scope["check"]  # type: ignore[no-any-return]

    def only_numbers_changed(self, statics: Sequence[Any]) -> bool:
        return self.check(statics) is None and self.check(statics, _is_same_but_for_numbers) is not None
