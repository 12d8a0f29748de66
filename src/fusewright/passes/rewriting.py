"""What the passes share: their context, and a rewrite of the graph whose rules are written with the ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from fusewright.fusion.layouts import Layouts
from fusewright.ir.choices import Choices
from fusewright.ir.graph import Graph, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node, Pad, Slice
from fusewright.ir.target import Target
from fusewright.ops.array import Array
from fusewright.ops.trace import Trace

N = TypeVar("N", bound=Node)


class Context(NamedTuple):
    """What a pass knows besides the graph."""

    guards: Guards
    target: Target
    choices: Choices
    #: Whether a pass may assume what only scheduling can confirm: that a reduction fits a matmul's epilogue, or that a
    #: computed operand of an attention gets the expected layout. If that fails, the planner starts again without it.
    is_speculative: bool = True


def resolve_extents(graph: Graph, guards: Guards) -> Graph:
    """Writes the lengths that tracing found equal as the same expression."""

    def every(items: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(map(guards.resolve, items))

    def resolved(node: Node) -> Node:
        match node:
            case Slice():
                return Slice(node.args, every(node.shape), node.dtype, every(node.starts), node.steps)
            case Pad():
                return Pad(node.args, every(node.shape), node.dtype, every(node.starts))
        return node.rebuilt(node.args, every(node.shape))

    inputs = tuple(replace(buffer, shape=every(buffer.shape), strides=every(buffer.strides)) for buffer in graph.inputs)
    return replace(graph.rewritten(resolved), inputs=inputs)


class Rewriter:
    """Rewrites a graph inside a trace, so that a rule can call ops."""

    def __init__(self, graph: Graph, context: Context, regrouping: bool = False) -> None:
        self.guards, self.target, self.choices, self.is_speculative = context
        self.graph, self.layouts = graph, Layouts(graph, self.guards, regrouping)
        self.stored: list[Node] = []  # the new nodes that must be materialised, to which a rule may add
        self.originals: dict[Node, Node] = {}  # the graph's node that each one given to the rule was rebuilt from

    def apply(self, kind: type[N] | tuple[type[N], ...], rule: Callable[[N, Rewriter], Array | None]) -> Graph:
        """`rule` sees each node of this kind with its arguments rebuilt. What it returns gets the node's label."""
        graph, trace, new, labels = self.graph, Trace(), dict[Node, Node](), dict[Node, str]()
        trace.guards, trace.inside_op, kept = self.guards, True, set(graph.stored)
        with trace.active():
            for node in toposort(graph.results):
                rebuilt = node.with_args([new[arg] for arg in node.args])
                self.originals[rebuilt] = node
                made = rule(rebuilt, self) if isinstance(rebuilt, kind) else None
                new[node] = rebuilt if made is None else made.node
                if node in kept:
                    self.stored.append(new[node])
                if node in graph.labels:
                    labels |= {part: graph.labels[node] for part in toposort([new[node]], labels) if part not in labels}
        return resolve_extents(replace(graph.with_nodes(new), labels=labels, stored=tuple(self.stored)), self.guards)
