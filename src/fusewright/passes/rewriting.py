"""A rewrite of the graph whose rules are written with the ops."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fusewright.ir.graph import Graph, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Node
from fusewright.ops.array import Array
from fusewright.ops.trace import Trace
from fusewright.passes.simplify import resolve_extents


def retraced(graph: Graph, guards: Guards, rule: Callable[[Node, Node, list[Node]], Array | None]) -> Graph:
    """Rewrites the graph inside a trace, so that `rule` can call ops.

    `rule` takes a node, that node with its arguments rebuilt, and the list of nodes that must be materialised, to which
    it may add. It returns a replacement, which gets the old node's label, or None.
    """
    trace, new, labels, stored = Trace(), dict[Node, Node](), dict[Node, str](), list[Node]()
    trace.guards, trace.inside_op, kept = guards, True, set(graph.stored)
    with trace.active():
        for node in toposort(graph.results):
            rebuilt = node.with_args([new[arg] for arg in node.args])
            made = rule(node, rebuilt, stored)
            new[node] = rebuilt if made is None else made.node
            if node in kept:
                stored.append(new[node])
            if node in graph.labels:
                labels |= {part: graph.labels[node] for part in toposort([new[node]], labels) if part not in labels}
    return resolve_extents(replace(graph.with_nodes(new), labels=labels, stored=tuple(stored)), guards)
