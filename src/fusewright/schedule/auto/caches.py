"""Which values a kernel keeps on chip instead of loading or computing them again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import dense_strides
from fusewright.ir.graph import cost, toposort, viewed
from fusewright.ir.index import Index
from fusewright.ir.nodes import Broadcast, Cast, Elementwise, Gather, Node, Reduce, View
from fusewright.schedule import Stage
from fusewright.schedule.auto.dims import Dim, size
from fusewright.schedule.auto.domain import Domain
from fusewright.schedule.auto.limits import EXPENSIVE
from fusewright.schedule.inline import Use


class Operand(NamedTuple):
    node: Node
    streams: bool  # every block reads its own part, as opposed to a weight that all share


def _bytes(nodes: Sequence[Node]) -> int:
    return sum(node.dtype.itemsize for node in nodes)


def _has_no_division(indices: Sequence[Index]) -> bool:
    return not any(atom.args and atom.varies for x in indices for atom in ix.atoms(x))


class Caches:
    """Finds the values to cache. A candidate has one element for each point of its reader's domain, or of one row."""

    def __init__(self, domain: Domain) -> None:
        self.domain, self.fusion = domain, domain.schedule.fusion
        self.uses: dict[Node, tuple[Stage, Use]] = {}
        self.whole: set[Node] = set()  # those that span the rows too
        unfit: set[Node] = set()
        for stage, body in domain.bodies.items() if domain.caching else ():
            every, row = frozenset(domain.dims(stage)), frozenset(domain.dims(stage, "middle", "inner"))
            spans = {dims: domain.guards.resolve(size(dims)) for dims in (every, row) if dims}
            spans_elements = domain.spans_elements(stage)
            for use in body.uses:
                named = ix.names(*use.at).difference(domain.guards.hints)
                dims = frozenset(domain.along(stage, named))
                first_stage, first = self.uses.setdefault(use.node, (stage, use))
                fits = spans_elements and not use.when and named <= stage.axes.keys()
                fits = fits and spans.get(dims) == domain.guards.resolve(ix.product(use.node.shape))
                if not fits or (first_stage is stage and first.at != use.at):
                    unfit.add(use.node)
                elif dims == every:
                    self.whole.add(use.node)
        self.uses = {node: found for node, found in self.uses.items() if node not in unfit}

    @functools.cached_property
    def _loaded(self) -> dict[Operand, list[Dim]]:
        """Each operand, as the view that its first op reads, with the dimensions along which it changes."""
        users = (node for node in self.fusion.computed if not isinstance(node, View) or node in self.fusion.writes)
        args = (arg for user in users for arg in user.args)
        found = {}
        for node in dict.fromkeys(arg for arg in args if arg in self.uses and self.fusion.operand(arg)):
            stage, buffer = self.uses[node][0], self.fusion.operand(node)
            accesses = [access for access in self.domain.accesses[stage] if access.buffer == buffer]
            named = ix.names(*(access.address for access in accesses))
            operand = Operand(node, any(access.streams for access in accesses))
            found[operand] = [dim for dim in self.domain.dims(stage) if dim.name in named]
        return found

    def operands(self) -> list[Operand]:
        """The operands that change along the fastest dimension."""
        fastest = {operand: self.domain.fastest(self.uses[operand.node][0])[-1:] for operand in self._loaded}
        return [operand for operand, dims in self._loaded.items() if any(dim in dims for dim in fastest[operand])]

    def of_rows(self) -> list[Node]:
        """The operands that have one number for each row."""
        return [operand.node for operand, dims in self._loaded.items() if {dim.level for dim in dims} == {"outer"}]

    def streams(self) -> list[Node]:
        """The streamed operands. One whose elements the views above it shuffle is replaced by those views."""
        return self.above_views([operand.node for operand in self.operands() if operand.streams], self._is_in_order)

    def _is_in_order(self, node: Node) -> bool:
        """Whether the element's flat position takes no division, though a reshape may have split its axes."""
        return _has_no_division([ix.dot(self.uses[node][1].at, dense_strides(node.shape))])

    def has_own_axes(self, node: Node) -> bool:
        """Whether each of the node's axes is one or more whole axes of its reader."""
        return _has_no_division(self.uses[node][1].at)

    def above_views(self, nodes: Sequence[Node], suits: Callable[[Node], bool]) -> list[Node]:
        """Replaces each node that does not suit by the nearest values that are made of it and do, if there are any."""

        def nearest(start: Node) -> list[Node]:
            below, found = {start}, list[Node]()
            for node in self.fusion.computed:
                if node in below or below.isdisjoint(node.args):
                    continue
                if isinstance(node, Reduce | Gather):
                    return [start]
                if node in self.whole and suits(node):
                    found.append(node)
                else:
                    below.add(node)
            return found if found and below.isdisjoint(self.fusion.writes) else [start]

        return list(
            dict.fromkeys(x for node in nodes for x in ([node] if node in self.uses and suits(node) else nearest(node)))
        )

    def _readers(self, is_kept: Callable[[Node, set[object]], bool]) -> dict[Node, set[object]]:
        """The stages that need each node. `is_kept` says whether a node with these readers has a stage of its own."""
        readers: dict[Node, set[object]] = {node: {("store", node)} for node in self.fusion.writes}
        for node in reversed(self.fusion.computed):
            has_stage = isinstance(node, Reduce) or is_kept(node, readers[node])
            for arg in node.args:
                readers.setdefault(arg, set()).update({node} if has_stage else readers[node])
        return readers

    def shared(self, least_cost: int, early: bool = False) -> list[Node]:
        """The last values that several stages need, and that cost at least `least_cost` to compute.

        With `early`, only those that depend on no reduction.
        """
        work: dict[Node, int] = {}
        late: set[Node] = set()
        for node in self.fusion.computed:
            own = cost(node) + isinstance(node, Gather) + sum(work.get(arg, 0) for arg in node.args)
            work[node] = min(own, least_cost) if not isinstance(node, Reduce | Broadcast) else 0
            if early and (isinstance(node, Reduce) or not late.isdisjoint(node.args)):
                late.add(node)

        def is_shared(node: Node, readers: set[object]) -> bool:
            fits = node in self.uses and not isinstance(node, View) and node not in late
            return len(readers) > 1 and fits and work[node] >= least_cost

        readers = self._readers(is_shared)
        return [node for node in reversed(self.fusion.computed) if is_shared(node, readers[node])]

    def narrowest(self, fits: Callable[[int], bool] = lambda _: False) -> list[Node]:
        """The smallest values that save the later stages from loading again: operands, or what is made of them.

        An expensive value is among them, if that takes no more room or `fits` accepts an element's bytes.
        """

        def unwidened(node: Node) -> Node:
            widens = isinstance(node, Cast) and node.args[0].dtype.bits < node.dtype.bits and node.args[0] in self.uses
            return node.args[0] if widens else node

        def with_operands(values: Sequence[Node]) -> list[Node]:
            readers = self._readers(lambda node, _: node in values)
            return list(dict.fromkeys([*(node for node in streams if len(readers[node]) > 1), *values]))

        def loads(node: Node) -> bool:
            return any(isinstance(part, Gather) or part in streams for part in toposort([node], self.fusion.reads))

        streams = self.streams()
        values = [unwidened(node) for node in self.shared(1, early=True) if node in self.whole and loads(node)]
        options = [option for option in (with_operands([]), with_operands(values)) if option]
        smallest = min(options, key=_bytes, default=[])
        work = {x: sum(map(cost, toposort([x], self.fusion.reads))) for x in values if self.has_own_axes(x)}
        if max(work.values(), default=0) < EXPENSIVE:
            return smallest
        costliest = with_operands([max(work, key=work.__getitem__)])
        return costliest if _bytes(costliest) <= _bytes(smallest) or fits(_bytes(costliest)) else smallest

    def keep_statistics(self) -> list[Stage]:
        """Gives a stage to each value that is computed once for a row, and then broadcast along it."""
        domain, found = self.domain, dict[Node, tuple[Stage, Use]]()
        repeated = {viewed(node) for node in self.fusion.nodes if isinstance(node, Broadcast)} - {*self.fusion.reads}
        for stage in domain.element_stages if domain.caching else ():
            rows = frozenset(domain.dims(stage, "outer"))
            for node, at, when in domain.bodies[stage].uses:
                dims = frozenset(domain.along(stage, ix.names(*at)))
                is_whole = domain.guards.resolve(ix.product(node.shape) - size(rows)) == 0
                if node in repeated and isinstance(node, Elementwise) and dims == rows and is_whole and not when:
                    found.setdefault(node, (stage, Use(node, at)))
        self.uses |= found
        return self.keep(list(found))

    def words(self, kept: list[Node]) -> int:
        """The most 4-byte words that one element of each of these values takes at the same time."""
        place = {node: position for position, node in enumerate(self.fusion.nodes)}
        last: dict[Node, int] = {}
        for node in reversed(self.fusion.nodes):
            staged = node in kept or isinstance(node, Reduce)
            needed = place[node] if staged or node not in last else last[node]
            for arg in node.args:
                last[arg] = max(last.get(arg, 0), needed)
        lives = [(0 if self.fusion.operand(n) else place[n], last.get(n, 0), -(-n.dtype.itemsize // 4)) for n in kept]
        return max((sum(size for start, end, size in lives if start <= now < end) for now, _, _ in lives), default=0)

    def keep(self, nodes: Sequence[Node], memory: str = "registers") -> list[Stage]:
        """Gives each node a stage, with its reader's dimensions."""
        stages = [self.domain.schedule.cache(self.domain.schedule.value(node), memory) for node in nodes]
        for stage in stages:
            reader, use = self.uses[stage.node]
            self.domain.adopt(stage, reader, use.at)
        return stages
