"""Which buffer each root lives in, and the order that makes overwriting safe.

A scatter updates its destination in place unless something must read the old value after it; then it
updates a copy. Any other new value of an input is computed apart and copied in after every reader of
the old one. Fusion removes that copy wherever the verifier allows, and an attention needs none if the old value has
no readers.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import ANCHORS, VIEWS, Graph, Node, toposort
from fusewright.ir.guards import Guards
from fusewright.plan.layouts import Layouts
from fusewright.plan.roots import choose_roots

T = TypeVar("T")
#: The tag of a copy that is made for the sake of its readers' addresses, and so stays in memory.
WRITTEN_OUT = ("written out",)


@dataclass(frozen=True)
class Storage:
    reads: Mapping[Node, list[Node]]  # the roots and inputs that each root reads
    after: Mapping[Node, list[Node]]  # the roots that must have run before each root
    buffers: Mapping[Node, Buffer]  # of roots and inputs
    outputs: tuple[Buffer, ...]
    kept: Collection[Node]  # roots that are stored even if all their readers fuse with them
    alone: Mapping[Node, str]  # roots that must not fuse, and why
    labels: Mapping[Node, str]
    stored: Collection[Node]  # roots that the graph asked for

    @functools.cached_property
    def positions(self) -> dict[Node, int]:
        return {root: position for position, root in enumerate(self.reads)}

    @functools.cached_property
    def readers(self) -> dict[Node, list[Node]]:
        found = defaultdict(list)
        for root, reads in self.reads.items():
            for node in reads:
                found[node].append(root)
        return found


def reaches(starts: Iterable[T], goal: T, edges: Callable[[T], Iterable[T]]) -> bool:
    stack = list(starts)
    seen = set(stack)
    while stack:
        item = stack.pop()
        if item is goal:
            return True
        fresh = [other for other in edges(item) if other not in seen]
        seen.update(fresh)
        stack += fresh
    return False


def _copy(node: Node, *tag: object) -> Node:
    return Node("copy", (node,), node.shape, node.dtype, tag)


def _chain(node: Node) -> list[Node]:
    """The values that share one buffer: the node, and what each scatter among them updated."""
    chain = [node]
    while chain[-1].op == "scatter":
        chain.append(chain[-1].args[0])
    return chain


def _with_unit_axes_dropped(node: Node) -> Node:
    """What it is a view of, if that only adds axes of length 1 at the end."""
    rank = len(node.args[0].shape) if node.op == "reshape" else 0
    return node.args[0] if rank and node.shape[:rank] == node.args[0].shape else node


def _shaped_like(buffer: Buffer, node: Node) -> Buffer:
    return replace(buffer, shape=buffer.shape[: len(node.shape)], strides=buffer.strides[: len(node.shape)])


def _with_copies(graph: Graph, in_place: Collection[Node]) -> tuple[Graph, dict[Node, Node]]:
    """Make the scatters' copies explicit; also returns each node's replacement."""
    overwritten = {node.args[0] for node in in_place}
    exposed: set[Node] = set()  # what may be recomputed from a value that gets overwritten
    new: dict[Node, Node] = {}
    for position, node in enumerate(toposort(graph.results)):
        args = [new[arg] for arg in node.args]
        if node.op == "scatter":
            args[0] = args[0] if node in in_place else _copy(args[0], "scatter", position)
            args[1:] = [_copy(new[arg], "operand") if arg in exposed else new[arg] for arg in node.args[1:]]
        new[node] = node.with_args(args)
        if node in overwritten or (node.op not in ANCHORS and not exposed.isdisjoint(node.args)):
            exposed.add(node)
    return graph.with_nodes(new), new


class _Attempt:
    """The roots and their order for one choice of in-place scatters."""

    def __init__(self, original: Graph, in_place: Collection[Node], guards: Guards, checks_first: bool) -> None:
        self.graph, self.new = _with_copies(original, in_place)
        updated = {self.new[node].args[0] for node in in_place}
        self.outputs: list[Node] = []
        for position, node in enumerate(self.graph.outputs):
            owned = node.args and (node.op not in VIEWS or node in self.graph.stored) and _chain(node)[-1].op != "input"
            self.outputs.append(
                node if owned and node not in (*self.outputs, *updated) else _copy(node, "output", position)
            )
        self.stores: dict[Node, int] = {}
        required = [node for node in self.outputs if 0 not in node.shape]
        read = {node.attr for node in toposort(self.graph.results) if node.op == "input"}
        for position, node in self.graph.writes.items():
            source = _with_unit_axes_dropped(node)
            if source.op == "sweep" and not checks_first and position not in read and source not in required:
                node = source  # its kernel fuses with no copy, but can store anywhere
                self.stores[node] = position
            elif not _holds_input(node, position):
                node = node if node.args and node.op not in (*VIEWS, "scatter") else _copy(node, "value")
                required.append(node)
                node = _copy(node, "store", position)
                self.stores[node] = position
            if node.op != "input":  # an input that ends as it began needs no kernel
                required.append(node)
        nodes = toposort(required)
        required += filter(set(nodes).__contains__, self.graph.stored)
        required += [node.args[0] for node in nodes if node.op == "scatter" and node.args[0].op == "copy"]
        required += [node for node in nodes if node.op == "copy" and node.attr in (("operand",), WRITTEN_OUT)]
        self.checks = [node for node in nodes if node.op == "check"] if checks_first else []
        self.reads = choose_roots(required + self.checks, guards)
        self.after = {root: [node for node in reads if node in self.reads] for root, reads in self.reads.items()}

    def precede(self, roots: Iterable[Node], later: Node) -> bool:
        """Order the roots before `later`, unless one of them needs it first."""
        roots = [root for root in roots if root is not later]
        if reaches(roots, later, self.after.__getitem__):
            return False
        self.after[later] += roots
        return True

    def order_scatter(self, original: Node) -> bool:
        """Put a scatter after every reader of what it overwrites, if that can be done."""
        scatter = self.new[original]
        readers = (root for root, reads in self.reads.items() if scatter.args[0] in reads)
        return scatter not in self.reads or self.precede(readers, scatter)

    def order_writes(self) -> None:
        for store, position in self.stores.items():  # nothing depends on a store, so this cannot fail
            self.precede(
                (root for root, reads in self.reads.items() if any(_holds_input(n, position) for n in reads)), store
            )
        for root in self.reads:
            if root in self.stores or (root.op == "scatter" and _chain(root)[-1].op == "input"):
                for check in self.checks:
                    self.precede([check], root)


def _ordered(graph: Graph, guards: Guards, checks_first: bool) -> _Attempt:
    """Start with every scatter in place that may be, and give a copy to each that turns out to need one."""
    into_inputs = {link for i, node in graph.writes.items() for link in _chain(node) if _holds_input(node, i)}
    scatters = [node for node in toposort(graph.results) if node.op == "scatter"]
    private = set(scatters) - into_inputs
    in_place = [node for node in scatters if node in into_inputs or node.args[0] in private]
    while True:
        attempt = _Attempt(graph, in_place, guards, checks_first)
        conflict = next((node for node in in_place if not attempt.order_scatter(node)), None)
        if conflict is None:
            attempt.order_writes()
            return attempt
        in_place.remove(conflict)


def assign_storage(
    graph: Graph, guards: Guards, row_major: bool = False, checks_first: bool = False, prefix: str = ""
) -> Storage:
    """With `row_major`, outputs are laid out so whatever their operands are. `prefix` starts new buffers' names.

    With `checks_first`, every check runs before an input is written.
    """
    attempt = _ordered(graph, guards, checks_first)
    layouts = Layouts(graph, guards, row_major=row_major)
    outputs = tuple(layouts.buffer(f"{prefix}out{i}", node, i) for i, node in enumerate(attempt.outputs))
    buffers = {_chain(node)[-1]: buffer for node, buffer in zip(attempt.outputs, outputs, strict=True)}
    buffers |= {store: _shaped_like(graph.inputs[position], store) for store, position in attempt.stores.items()}
    scattered = (link for root in attempt.reads if root.op == "scatter" for link in _chain(root))
    kept = {*buffers, *attempt.checks, *scattered}
    for root, reads in attempt.reads.items():
        buffers |= {node: graph.inputs[node.attr] for node in reads if node.op == "input"}
        if root not in buffers:
            name = f"{prefix}tmp{len(buffers)}"
            buffers[root] = buffers[root.args[0]] if root.op == "scatter" else layouts.buffer(name, root)
    written_out = (root for root in attempt.reads if root.op == "copy" and root.attr == WRITTEN_OUT)
    alone = dict.fromkeys(written_out, "a repeated value is written out first, so that whole vectors can load it.")
    alone |= dict.fromkeys(attempt.checks, "values are checked before anything of the caller's is written.")
    sweeps = (root for root in attempt.reads if root.op == "sweep")
    alone |= dict.fromkeys(sweeps, "an attention's kernel does only that.")
    return Storage(
        attempt.reads, attempt.after, buffers, outputs, kept, alone, attempt.graph.labels, set(attempt.graph.stored)
    )


def _holds_input(node: Node, position: int) -> bool:
    base = _chain(node)[-1]
    return base.op == "input" and base.attr == position
