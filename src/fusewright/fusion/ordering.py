"""Tells whether one node depends on another, without walking the whole of a deep graph each time."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from fusewright.ir.nodes import Node

T = TypeVar("T")


def walk(starts: Iterable[T], edges: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """All that `starts` reach, breadth first. It is lazy, so `goal in walk(...)` stops at the goal."""
    waiting = deque(starts)
    seen = set(waiting)
    while waiting:
        yield (item := waiting.popleft())
        fresh = [other for other in edges(item) if other not in seen]
        seen.update(fresh)
        waiting += fresh


def reached(starts: Iterable[T], edges: Callable[[T], Iterable[T]]) -> set[T]:
    return set(walk(starts, edges))


def inverted(edges: Mapping[T, Iterable[T]]) -> defaultdict[T, list[T]]:
    found = defaultdict(list)
    for item, others in edges.items():
        for other in others:
            found[other].append(item)
    return found


class Spans:
    """Bounds the search for a dependency.

    Most nodes depend only on earlier ones. Those that break this rule, or share a kernel, tie the nodes between them.
    """

    def __init__(self, positions: Mapping[Node, int]) -> None:
        self._positions = positions
        self._tied = bytearray(len(positions))  # for each position, whether it is tied to the one before

    def tie(self, nodes: Iterable[Node]) -> None:
        positions = [self._positions[node] for node in nodes]
        first, last = min(positions), max(positions)
        self._tied[first + 1 : last + 1] = b"\1" * (last - first)

    def start(self, nodes: Iterable[Node]) -> int:
        """A position before which no node depends on any of these."""
        return self._tied.rfind(0, 0, min(self._positions[node] for node in nodes) + 1)
