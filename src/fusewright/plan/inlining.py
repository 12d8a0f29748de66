"""What inlining would come to, found before a kernel is scheduled: the indices at which each node is computed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import TypeAlias

from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import ANCHORS, ELEMENTWISE, VIEWS, Node
from fusewright.ir.index import Index
from fusewright.schedule import Fusion
from fusewright.schedule.inline import is_tangled, padded_index, source_index

#: An element's index, and the conditions under which it is wanted.
Place: TypeAlias = tuple[tuple[Index, ...], tuple[Index, ...]]

#: Along a chain of stencils each root is computed at more places than the one after it. A kernel takes so many such.
_MOST_WIDENINGS = 4


def _anywhere(shape: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(ix.variable(f"a{axis}", extent) for axis, extent in enumerate(shape))


class Places:
    """Visit the nodes from the results back to the inputs."""

    def __init__(self) -> None:
        self.of: dict[Node, set[Place]] = defaultdict(set)

    def are_tangled(self, node: Node) -> bool:
        return node.op == "reshape" and any(is_tangled(node, at) for at, _ in self.of[node])

    def visit(self, node: Node, starts: bool) -> None:
        """Hand the node's places on to its arguments. One that `starts` a loop nest is computed at each element."""
        places = self.of.pop(node, set())
        if 0 in node.shape:
            return
        if starts:
            places.add((_anywhere(node.shape), ()))
        if node.op in ELEMENTWISE:
            for arg in node.args:
                self.of[arg] |= places
        elif node.op in VIEWS:
            for at, when in places:
                self._add(node.args[0], source_index(node, at), when)
        elif node.op == "pad":
            for at, when in places:
                index, inside = padded_index(node, at)
                self._add(node.args[0], index, ix.conditions(when + inside))
            self.of[node.args[1]] |= places
        elif node.op == "gather":
            for _, when in places:
                self._add(node.args[0], _anywhere(node.args[0].shape), when)
            for arg in node.args[1:]:
                self.of[arg] |= places
        else:
            for arg in node.args:
                self._add(arg, _anywhere(arg.shape), ())

    def forget(self, node: Node) -> None:
        """Its readers find it in memory."""
        self.of.pop(node, None)

    def _add(self, node: Node, at: Sequence[Index], when: tuple[Index, ...]) -> None:
        self.of[node].add((tuple(0 if n == 1 else i for i, n in zip(at, node.shape, strict=True)), when))


def require_modest(fusion: Fusion, roots: Container[Node]) -> None:
    """Raises ScheduleError if joining these roots would bring back the growth that they were chosen to stop."""
    places = Places()
    # On the way from the results to each node: how often a root had more places than all before, and the most places.
    growth = defaultdict[Node, tuple[int, int]](lambda: (0, 1))
    for node in (node for node in reversed(fusion.nodes) if node not in fusion.reads):
        widenings, widest = (0, 1) if node.op in ANCHORS else growth[node]
        if node in roots and len(places.of[node]) > widest:
            widenings, widest = widenings + 1, len(places.of[node])
        if widenings > _MOST_WIDENINGS:
            raise ScheduleError("one kernel would compute its values too often.")
        if places.are_tangled(node):
            raise ScheduleError("one kernel's indices would be too long.")
        places.visit(node, starts=node in fusion.writes)
        for arg in node.args:
            growth[arg] = max(growth[arg], (widenings, widest))
