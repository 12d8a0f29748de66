"""Estimates the size of a kernel's inlined code, from the indices at which each node would be computed."""

import functools
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import TypeAlias

from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Anchor, Elementwise, Gather, Node, Pad, Reshape, View
from fusewright.schedule import Fusion
from fusewright.schedule.inline import is_tangled, padded_index, source_index

#: An element's index, and the conditions under which it is wanted.
Place: TypeAlias = tuple[tuple[Index, ...], tuple[Index, ...]]

#: Each level of a chain of stencils is computed at more indices than the next. One kernel takes this many levels.
_MOST_WIDENINGS = 4
#: A condition takes about as much source and compile time as this many arithmetic instructions.
_CONDITION_SIZE = 8
#: A merged kernel's size may be this many times that of its parts as separate kernels, plus a fixed allowance.
_MOST_GROWTH, _FREE_GROWTH = 2, 600


def _anywhere(shape: Sequence[Index], prefix: str = "a") -> tuple[Index, ...]:
    return tuple(ix.variable(f"{prefix}{axis}", extent) for axis, extent in enumerate(shape))


class Places:
    """The indices at which each node is needed. The nodes must be visited from the results back to the inputs."""

    def __init__(self) -> None:
        self.of: dict[Node, set[Place]] = defaultdict(set)
        self.size = 0  # of the code for the nodes so far, in instructions
        self._gathered: dict[tuple[tuple[Node, ...], Place], str] = {}  # names for the coordinates of gathers

    def conditions(self, node: Node) -> int:
        """How many conditions guard the node, at all of its places together."""
        return sum(len(when) for _, when in self.of[node])

    def are_tangled(self, node: Node) -> bool:
        return isinstance(node, Reshape) and any(is_tangled(node, at) for at, _ in self.of[node])

    def visit(self, node: Node, starts: bool) -> None:
        """Passes the node's places on to its arguments. One that `starts` a loop nest is computed at each element."""
        places = self.of.pop(node, set())
        if 0 in node.shape:
            return
        if starts:
            places.add((_anywhere(node.shape), ()))
        if not isinstance(node, View):
            self.size += len(places)
        if isinstance(node, Elementwise):
            for arg in node.args:
                self.of[arg] |= places
        elif isinstance(node, View):
            for at, when in places:
                self._add(node.args[0], source_index(node, at), when)
        elif isinstance(node, Pad):
            for at, when in places:
                index, inside = padded_index(node, at)
                is_outside = any(map(ix.nonnegative, inside))
                if not is_outside:
                    self._add(node.args[0], index, ix.conditions(when + inside))
                    self.size += _CONDITION_SIZE * len(inside)
                if inside:
                    self._add(node.args[1], at, when)
        elif isinstance(node, Gather):
            for place in places:
                prefix = self._gathered.setdefault((node.args[1:], place), f"g{len(self._gathered)}_")
                self._add(node.args[0], _anywhere(node.args[0].shape, prefix), place[1])
            for arg in node.args[1:]:
                self.of[arg] |= places
        else:
            for arg in node.args:
                self._add(arg, _anywhere(arg.shape), ())

    def load(self, node: Node) -> None:
        """Counts the node as loaded from memory wherever it is needed."""
        self.size += len(self.of[node]) + _CONDITION_SIZE * self.conditions(node)
        del self.of[node]

    def _add(self, node: Node, at: Sequence[Index], when: tuple[Index, ...]) -> None:
        self.of[node].add((tuple(0 if n == 1 else i for i, n in zip(at, node.shape, strict=True)), when))


def _unfused_size(fusion: Fusion, materialized: Container[Node]) -> int:
    """The size of the fusion's code if each materialised node had a kernel of its own."""
    places = Places()
    for node in reversed(fusion.nodes):
        if node in materialized or node in fusion.reads:
            places.load(node)
        if node not in fusion.reads:
            places.visit(node, starts=node in materialized)
    return places.size


def require_bounded_growth(fusion: Fusion, materialized: Container[Node]) -> None:
    """Raises ScheduleError if fusing would bring back the growth in code that materialising these nodes prevents."""
    places = Places()
    unfused_size = functools.cache(lambda: _unfused_size(fusion, materialized))
    # On the way from the results to each node: how often the number of places grew, and the most places.
    growth = defaultdict[Node, tuple[int, int]](lambda: (0, 1))
    for node in reversed(fusion.nodes):
        if node in fusion.reads:
            places.load(node)
        else:
            widenings, widest = (0, 1) if isinstance(node, Anchor) else growth[node]
            if node in materialized and len(places.of[node]) > widest:
                widenings, widest = widenings + 1, len(places.of[node])
            if widenings > _MOST_WIDENINGS:
                raise ScheduleError("each level of this chain of stencils would recompute the one before it.")
            if places.are_tangled(node):
                raise ScheduleError("the index arithmetic of its reshapes would become too long.")
            places.visit(node, starts=node in fusion.writes)
            for arg in node.args:
                growth[arg] = max(growth[arg], (widenings, widest))
        if places.size > _FREE_GROWTH and places.size > _FREE_GROWTH + _MOST_GROWTH * unfused_size():
            raise ScheduleError("inlining would more than double the code, since each result needs many elements.")
