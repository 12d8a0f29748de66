"""Gives each materialised node its buffer, and orders the nodes so that overwriting an input is safe.

A scatter updates its destination in place, unless something must read the old value after it. Then that read is
materialised first if it is small, and otherwise the scatter updates a copy. Any other new value of an input is computed
into a temporary, and copied in after every reader of the old one. Fusion removes that copy wherever the verifier
allows, and an attention needs none if the old value has no readers.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from fusewright.fusion.cost import typical_bytes
from fusewright.fusion.layouts import Layouts
from fusewright.fusion.materialize import choose_materialized
from fusewright.fusion.ordering import Spans, inverted, reached, walk
from fusewright.ir.attention import Attention
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import Graph, tag_of, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Anchor, Broadcast, Check, Copy, Input, Node, Reshape, Scatter, View

#: The tag of a broadcast that is materialised so that its readers can load whole vectors. It never fuses.
WRITTEN_OUT = ("written out",)
#: The tag of a value that a stencil reads many times, as a resize does its weights. It never fuses.
STENCIL_OPERAND = ("stencil operand",)
_WHY_ALONE: dict[object, str] = {
    WRITTEN_OUT: "a broadcast is materialised first, so that it can be loaded as whole vectors.",
    STENCIL_OPERAND: "a stencil's operand is materialised first, since each of its elements is read many times.",
}
#: One scatter's copy may spare the next one its own, so the first few are given theirs one at a time.
_SINGLE_COPIES = 8


@dataclass(frozen=True)
class Storage:
    """The materialised nodes of a graph, with their buffers and their dependencies."""

    reads: Mapping[Node, list[Node]]  # for each of them, the materialised nodes and inputs that it reads
    after: Mapping[Node, list[Node]]  # for each of them, those that must have run before it
    buffers: Mapping[Node, Buffer]  # theirs and the inputs'
    outputs: tuple[Buffer, ...]
    kept: Collection[Node]  # those that are stored even if all their readers fuse with them
    alone: Mapping[Node, str]  # those that must not fuse, and why
    labels: Mapping[Node, str]
    stored: Collection[Node]  # those that the graph itself asked to have materialised

    @functools.cached_property
    def positions(self) -> dict[Node, int]:
        return {node: position for position, node in enumerate(self.reads)}

    @functools.cached_property
    def readers(self) -> dict[Node, list[Node]]:
        return inverted(self.reads)


def _copy(node: Node, *tag: object) -> Node:
    return Copy((node,), node.shape, node.dtype, tag)


def _bases(graph: Graph) -> dict[Node, Node]:
    """For each scatter, the first of the values that share its buffer."""
    found: dict[Node, Node] = {}
    for node in toposort(graph.results):
        if isinstance(node, Scatter):
            found[node] = found.get(node.args[0], node.args[0])
    return found


def _input_under(node: Node, bases: Mapping[Node, Node]) -> int | None:
    """The position of the input whose buffer holds the node, if one does."""
    base = bases.get(node, node)
    return base.position if isinstance(base, Input) else None


def _with_unit_axes_dropped(node: Node) -> Node:
    """The node's argument, if the node is a reshape that only adds axes of length 1 at the end."""
    rank = len(node.args[0].shape) if isinstance(node, Reshape) else 0
    return node.args[0] if rank and node.shape[:rank] == node.args[0].shape else node


def _shaped_like(buffer: Buffer, node: Node) -> Buffer:
    return replace(buffer, shape=buffer.shape[: len(node.shape)], strides=buffer.strides[: len(node.shape)])


def _with_copies(graph: Graph, in_place: Collection[Node], early: Collection[Node]) -> tuple[Graph, dict[Node, Node]]:
    """Adds the copies that the scatters and the `early` reads need. Also returns each node's replacement."""
    overwritten = {node.args[0] for node in in_place}
    exposed: set[Node] = set()  # what may be recomputed from a value that gets overwritten
    new: dict[Node, Node] = {}
    for position, node in enumerate(toposort(graph.results)):
        args = [new[arg] for arg in node.args]
        if isinstance(node, Scatter):
            args[0] = args[0] if node in in_place else _copy(args[0], "scatter", position)
            args[1:] = [_copy(new[arg], "operand") if arg in exposed else new[arg] for arg in node.args[1:]]
        new[node] = node.with_args(args)
        if node in early:
            new[node] = _copy(new[node], "operand")
        elif node in overwritten or (not isinstance(node, Anchor) and not exposed.isdisjoint(node.args)):
            exposed.add(node)
    return graph.with_nodes(new), new


class _Attempt:
    """The materialised nodes and their order, for one choice of in-place scatters."""

    def __init__(
        self, original: Graph, in_place: Collection[Node], early: Collection[Node], guards: Guards, checks_first: bool
    ) -> None:
        self.graph, self.new = _with_copies(original, in_place, early)
        self.bases = _bases(self.graph)
        taken, stored = {self.new[node].args[0] for node in in_place}, set(self.graph.stored)
        self.outputs: list[Node] = []
        for position, node in enumerate(self.graph.outputs):
            is_computed = node.args and (not isinstance(node, View) or node in stored)
            is_owned = is_computed and _input_under(node, self.bases) is None and node not in taken
            self.outputs.append(node if is_owned else _copy(node, "output", position))
            taken.add(node)
        self.stores: dict[Node, int] = {}
        required = [node for node in self.outputs if 0 not in node.shape]
        read = {node.position for node in toposort(self.graph.results) if isinstance(node, Input)}
        for position, node in self.graph.writes.items():
            source = _with_unit_axes_dropped(node)
            if isinstance(source, Attention) and not checks_first and position not in read and source not in required:
                node = source  # its kernel cannot fuse with a copy, but can store to any buffer
                self.stores[node] = position
            elif _input_under(node, self.bases) != position:
                node = node if node.args and not isinstance(node, View | Scatter) else _copy(node, "value")
                required.append(node)
                node = _copy(node, "store", position)
                self.stores[node] = position
            if not isinstance(node, Input):  # an input that ends as it began needs no kernel
                required.append(node)
        nodes = toposort(required)
        required += filter(set(nodes).__contains__, self.graph.stored)
        required += [node.args[0] for node in nodes if isinstance(node, Scatter) and isinstance(node.args[0], Copy)]
        required += [node for node in nodes if tag_of(node) in (("operand",), *_WHY_ALONE)]
        self.checks = [node for node in nodes if isinstance(node, Check)] if checks_first else []
        self.reads = choose_materialized(required + self.checks, guards)
        self.after = {node: [read for read in reads if read in self.reads] for node, reads in self.reads.items()}
        self._readers = inverted(self.reads)
        self._positions = {node: position for position, node in enumerate(self.reads)}
        self._spans = Spans(self._positions)

    def order_scatter(self, original: Node) -> bool:
        """Orders a scatter after every reader of what it overwrites. Returns False if one of them depends on it."""
        scatter = self.new[original]
        if scatter not in self.reads:
            return True
        readers = [consumer for consumer in self._readers[scatter.args[0]] if consumer is not scatter]
        start, positions = self._spans.start([scatter]), self._positions
        if scatter in walk(readers, lambda consumer: self.after[consumer] if positions[consumer] >= start else ()):
            return False
        self.after[scatter] += readers
        self._spans.tie([scatter, *(consumer for consumer in readers if positions[consumer] > positions[scatter])])
        return True

    def order_stores(self) -> None:
        """Orders each store after every reader of the input's old value. Nothing reads a store, so no cycle arises."""
        readers = defaultdict[int | None, dict[Node, None]](dict)
        for consumer, reads in self.reads.items():
            for node in reads:
                readers[_input_under(node, self.bases)][consumer] = None
        for store, position in self.stores.items():
            self.after[store] += (consumer for consumer in readers[position] if consumer is not store)

    def order_checks(self) -> None:
        """Orders each check before each write to an input, unless the check depends on what is written."""
        waiting = inverted(self.after)
        later: dict[Node, list[Node]] = {}  # the checks that a write could not wait for
        for write in self.reads:
            if write in self.stores or (isinstance(write, Scatter) and _input_under(write, self.bases) is not None):
                checks = later.get(write.args[0], self.checks)  # the previous write has waited for the others
                needing = reached([write], waiting.__getitem__) if checks else set()
                later[write] = [check for check in checks if check in needing]
                for check in (check for check in checks if check not in needing):
                    self.after[write].append(check)
                    waiting[check].append(write)


class _OldReads:
    """Finds what is read from a scatter's destination and then meets the scatter's result, as in `old[i] + new[j]`."""

    def __init__(self, graph: Graph, guards: Guards) -> None:
        nodes = toposort(graph.results)
        self._guards, self._users = guards, inverted({node: node.args for node in nodes})
        scatters: list[Node] = [node for node in nodes if isinstance(node, Scatter)]
        self._bits = {node: 1 << bit for bit, node in enumerate(scatters)}
        self._below: dict[Node, int] = {}  # the scatters that each node depends on
        for node in nodes:
            self._below[node] = self._bits.get(node, 0)
            for arg in node.args:
                self._below[node] |= self._below[arg]

    def worth_storing(self, scatter: Node) -> set[Node]:
        """The scatter's old reads, if they take at most half the bytes of a copy of its destination."""

        def is_later(node: Node) -> bool:
            return bool(self._below[node] & self._bits[scatter])

        def inlining(node: Node) -> list[Node]:
            return [user for user in self._users[node] if not isinstance(user, Anchor) and not is_later(user)]

        reads = reached(scatter.args[:1], inlining)
        met = (node for node in reads if any(is_later(user) and user is not scatter for user in self._users[node]))
        found = {node.args[0] if isinstance(node, Broadcast) else node for node in met}
        size = sum(typical_bytes(node, self._guards) for node in found)
        return found if 2 * size <= typical_bytes(scatter, self._guards) else set()


def _ordered(graph: Graph, guards: Guards, checks_first: bool) -> _Attempt:
    """Starts with every scatter in place that may be, and gives a copy to each that turns out to need one."""
    bases, into_inputs = _bases(graph), set[Node]()
    for position, node in graph.writes.items():
        while isinstance(node, Scatter) and _input_under(node, bases) == position:
            into_inputs.add(node)
            node = node.args[0]
    private = bases.keys() - into_inputs
    in_place = dict.fromkeys(node for node in bases if node in into_inputs or node.args[0] in private)
    copied, early, old_reads = 0, set[Node](), functools.cache(lambda: _OldReads(graph, guards))
    while True:
        attempt = _Attempt(graph, in_place, early, guards, checks_first)
        failing = (node for node in in_place if not attempt.order_scatter(node))
        conflicts = list(itertools.islice(failing, 1 if copied < _SINGLE_COPIES else None))
        if not conflicts:
            attempt.order_stores()
            attempt.order_checks()
            return attempt
        copied += len(conflicts)
        for node in conflicts:
            reads = old_reads().worth_storing(node) if node in into_inputs else set()
            if reads <= early:
                del in_place[node]
            early |= reads


def assign_storage(graph: Graph, guards: Guards, checks_first: bool = False, prefix: str = "") -> Storage:
    """With `checks_first`, every check runs before an input is written. `prefix` starts the new buffers' names."""
    attempt = _ordered(graph, guards, checks_first)
    layouts = Layouts(graph, guards)
    outputs = tuple(layouts.buffer(f"{prefix}out{i}", node, i) for i, node in enumerate(attempt.outputs))
    buffers = {attempt.bases.get(node, node): buffer for node, buffer in zip(attempt.outputs, outputs, strict=True)}
    buffers |= {store: _shaped_like(graph.inputs[position], store) for store, position in attempt.stores.items()}
    scattered = (link for node in attempt.reads if isinstance(node, Scatter) for link in (node, node.args[0]))
    kept = {*buffers, *attempt.checks, *scattered}
    for consumer, reads in attempt.reads.items():
        buffers |= {node: graph.inputs[node.position] for node in reads if isinstance(node, Input)}
        if isinstance(consumer, Scatter):
            buffers.setdefault(consumer, buffers[consumer.args[0]])
        elif consumer not in buffers:
            buffers[consumer] = layouts.buffer(f"{prefix}tmp{len(buffers)}", consumer)
    alone = {node: _WHY_ALONE[tag_of(node)] for node in attempt.reads if tag_of(node) in _WHY_ALONE}
    alone |= dict.fromkeys(attempt.checks, "values are checked before any of the caller's arrays is written.")
    labels, stored = attempt.graph.labels, set(attempt.graph.stored)
    return Storage(attempt.reads, attempt.after, buffers, outputs, kept, alone, labels, stored)
