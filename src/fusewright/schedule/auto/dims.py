"""Matches the axes of a fusion's stages. An axis that a reshape merged is several dimensions, its digits."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from fusewright.ir import index as ix
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index

#: The kernel's reductions keep the outer dimensions and reduce the inner ones. Only some reduce a middle one.
Level: TypeAlias = Literal["outer", "middle", "inner"]
LEVELS: tuple[Level, ...] = ("outer", "middle", "inner")


@dataclass(eq=False)
class Dim:
    """A dimension of the iteration space. Sorting by `place` gives the loop order.

    A dimension that only resembles another, as a slice of it does, has that one as its `root`.
    """

    name: str
    extent: Index
    place: tuple[int, ...]
    level: Level
    root: Dim | None = None

    @property
    def variable(self) -> Index:
        return ix.variable(self.name, self.extent)


#: An axis's dimensions, from the slowest.
Digits: TypeAlias = tuple[Dim, ...]


def size(dims: Iterable[Dim]) -> Index:
    return ix.product(dim.extent for dim in dims)


def number(digits: Sequence[Dim]) -> Index:
    return ix.dot((dim.variable for dim in digits), (size(digits[at + 1 :]) for at in range(len(digits))))


def step(x: Index, name: str, guards: Guards) -> int:
    """How far `x` moves, at the size hints, when a variable goes from 0 to 1."""
    start = {variable: guards.hints.get(variable, 0) for variable in ix.names(x)}
    return abs(ix.evaluate(x, start | {name: 1}) - ix.evaluate(x, start))


class Matcher:
    """Assigns dimensions to the axes of owners, which are stages and buffers.

    This is a heuristic: the verifier checks the resulting schedule.
    """

    def __init__(self, guards: Guards) -> None:
        self.guards, self._numbers = guards, itertools.count()
        self.extents: dict[Hashable, dict[str, Index]] = {}
        self.digits: dict[Hashable, dict[str, Digits]] = {}
        self._links: list[tuple[Hashable, Index, Hashable, str]] = []

    def dim(self, extent: Index, place: tuple[int, ...], level: Level, root: Dim | None = None) -> Dim:
        return Dim(f"dim{next(self._numbers)}", self.guards.resolve(extent), place, level, root)

    def add(self, owner: Hashable, axes: Mapping[str, Index]) -> None:
        self.extents.setdefault(owner, {name: self.guards.resolve(n) for name, n in axes.items() if n != 1})
        self.digits.setdefault(owner, {})

    def link(self, reader: Hashable, source: Hashable, index: Mapping[str, Index]) -> None:
        self._links += ((reader, x, source, axis) for axis, x in index.items() if axis in self.extents[source])

    def _give(self, owner: Hashable, axis: str, digits: Digits) -> bool:
        known = self.digits[owner]
        if axis in known or any(dim in others for others in known.values() for dim in digits):
            return False
        known[axis] = digits
        return True

    def _variables(self, reader: Hashable, x: Index) -> list[str]:
        """The reader's axes in an index, from the slowest."""
        names = sorted(ix.names(x) & self.extents[reader].keys())
        return sorted(names, key=lambda name: -step(x, name, self.guards)) if len(names) > 1 else names

    def _exactly(self, reader: Hashable, x: Index, source: Hashable, axis: str) -> bool:
        """Matches an axis of the source that the reader's axes cover exactly. Returns whether anything was new."""
        names, extents, mine = self._variables(reader, x), self.extents[reader], self.digits[reader]
        if self.guards.resolve(ix.product(extents[name] for name in names) - self.extents[source][axis]) != 0:
            return False
        if all(name in mine for name in names):
            return self._give(source, axis, tuple(dim for name in names for dim in mine[name]))
        left, found = self.digits[source].get(axis, ()), False
        for name in names:
            counts = (n for n in range(1, len(left) + 1) if self.guards.resolve(size(left[:n]) - extents[name]) == 0)
            count = next(counts, 0)
            found |= count > 0 and self._give(reader, name, left[:count])
            left = left[count:] if count else ()
        return found

    def _loosely(self, reader: Hashable, x: Index, source: Hashable, axis: str) -> bool:
        names, mine, theirs = self._variables(reader, x), self.digits[reader], self.digits[source].get(axis)

        def like(model: Dim, extent: Index, rank: int) -> Digits:
            return (self.dim(extent, (*model.place, rank), model.level, model.root or model),)

        if theirs is None:
            used = [dim for name in names for dim in mine.get(name, ())]
            alike = len({dim.level for dim in used}) == 1
            return alike and self._give(source, axis, like(used[0], self.extents[source][axis], int(axis[1:])))
        missing = [name for name in names if name not in mine]
        for name in missing:
            self._give(reader, name, like(theirs[-1], self.extents[reader][name], -step(x, name, self.guards)))
        return bool(missing)

    def spread(self) -> None:
        """Follows the links in both directions, and settles for a resemblance only where nothing exact is left."""
        while True:
            self._links = [link for link in self._links if self._is_open(*link)]
            exact = [self._exactly(*link) for link in self._links]
            if not any(exact) and not any(self._loosely(*link) for link in self._links):
                return

    def _is_open(self, reader: Hashable, x: Index, source: Hashable, axis: str) -> bool:
        """Whether an axis at either end of the link has no dimensions yet."""
        names = ix.names(x) & self.extents[reader].keys()
        return axis not in self.digits[source] or not names <= self.digits[reader].keys()
