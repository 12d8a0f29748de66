"""Which values a kernel keeps on chip instead of loading or computing them again."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.autoschedule.domain import Domain, labels_of_source
from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import VIEWS, Node, cost
from fusewright.schedule import Stage
from fusewright.schedule.inline import Use


class Operand(NamedTuple):
    node: Node
    streams: bool  # every block reads its own part, as opposed to a weight that all share


class Caches:
    """A candidate has one element for each point of its reader's domain, or of one row of it."""

    def __init__(self, domain: Domain) -> None:
        self.domain, self.fusion = domain, domain.schedule.fusion
        self.uses: dict[Node, tuple[Stage, Use]] = {}
        unfit: set[Node] = set()
        for stage, body in domain.bodies.items() if domain.caching else ():
            outer, inner = domain.axes[stage]
            spans = {frozenset(names): domain.extent(stage, names) for names in (outer + inner, inner) if names}
            for use in body.uses:
                named = ix.names(*use.at).difference(domain.guards.typical)
                first_stage, first = self.uses.setdefault(use.node, (stage, use))
                size = domain.guards.resolve(ix.product(use.node.shape))
                fits = domain.fastest(stage) and not use.when and spans.get(named) == size
                if not fits or (first_stage is stage and first.at != use.at):
                    unfit.add(use.node)
        self.uses = {node: found for node, found in self.uses.items() if node not in unfit}

    def operands(self) -> list[Operand]:
        """What is loaded from memory along the fastest axes, as the first op on it sees it."""
        users = [
            node
            for node in self.fusion.nodes
            if node not in self.fusion.reads and (node.op not in VIEWS or node in self.fusion.writes)
        ]
        found = []
        for node in dict.fromkeys(
            arg for user in users for arg in user.args if arg in self.uses and self.fusion.operand(arg)
        ):
            stage, buffer = self.uses[node][0], self.fusion.operand(node)
            names = {
                name for flat in self.domain.flat[stage] if flat.buffer == buffer for name in ix.names(flat.address)
            }
            if self.domain.fastest(stage)[-1] in names:
                found.append(Operand(node, names.issuperset(self.domain.axes[stage].outer)))
        return found

    def shared(self, least_cost: int) -> list[Node]:
        """The last values that several stages need, if they take at least that much work."""
        inner = [node for node in self.fusion.nodes if node not in self.fusion.reads]
        work: dict[Node, int] = {}
        for node in inner:
            own = cost(node) + (node.op == "gather") + sum(work.get(arg, 0) for arg in node.args)
            work[node] = min(own, least_cost) if node.op not in ("reduce", "broadcast") else 0
        readers: dict[Node, set[object]] = {node: {("store", node)} for node in self.fusion.writes}
        found = []
        for node in reversed(inner):
            mine = readers[node]
            if len(mine) > 1 and node in self.uses and node.op not in VIEWS and work[node] >= least_cost:
                found.append(node)
            for arg in node.args:
                readers.setdefault(arg, set()).update({node} if node.op == "reduce" or found[-1:] == [node] else mine)
        return found

    def words(self, kept: list[Node]) -> int:
        """The most 4-byte words that one element of each of these values takes at the same time."""
        place = {node: position for position, node in enumerate(self.fusion.nodes)}
        last: dict[Node, int] = {}
        for node in reversed(self.fusion.nodes):
            staged = node in kept or node.op == "reduce"
            needed = place[node] if staged or node not in last else last[node]
            for arg in node.args:
                last[arg] = max(last.get(arg, 0), needed)
        lives = [(0 if self.fusion.operand(n) else place[n], last.get(n, 0), -(-n.dtype.itemsize // 4)) for n in kept]
        return max((sum(size for start, end, size in lives if start <= now < end) for now, _, _ in lives), default=0)

    def keep(self, nodes: list[Node]) -> None:
        """Give each node a stage, with its axes arranged as its reader's."""
        for node in nodes:
            (reader, use), stage = self.uses[node], self.domain.schedule.value(node).cache("registers")
            axes = self.domain.axes[reader]
            theirs = {name: (name in axes.inner, (float(place),)) for place, name in enumerate(axes.outer + axes.inner)}
            labels = labels_of_source(theirs, stage.result_axes, use.at)
            if any(extent != 1 and name not in labels for name, extent in stage.axes.items()):
                raise ScheduleError(f"the {stage} mixes rows with their elements.")
            self.domain.axes[stage] = self.domain.arrange(stage, labels)
