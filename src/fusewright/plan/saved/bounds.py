"""The checks that the readers share. `files.reading` reports their ValueError as damage to the file."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def at(items: Sequence[T], position: int) -> T:
    require(0 <= position < len(items), f"a record refers to item {position} of {len(items)}")
    return items[position]


def identifier(name: str) -> str:
    """The name of a symbol, buffer or kernel, which may appear in generated source."""
    require(name.isascii() and name.isidentifier(), f"{name!r} is not a name")
    return name
