"""Replacing some of a graph's nodes by what the ops make of their arguments."""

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
    """`rule` takes a node, that node with its arguments rebuilt, and the list of the nodes that must be stored.

    What it makes gets the old node's label.
    """
    trace, new, labels, stored = Trace(), dict[Node, Node](), dict[Node, str](), list[Node]()
    trace.guards, trace.inside_op, kept = guards, True, set(graph.stored)
    with trace.active():
        for node in toposort(graph.results):
            rebuilt = node.with_args([new[arg] for arg in node.args])
            made = rule(node, rebuilt, stored)
            new[node] = rebuilt if made is None else made.node
            stored += [new[node]] * (node in kept)
            if node in graph.labels:
                labels |= {part: graph.labels[node] for part in toposort([new[node]], labels) if part not in labels}
    return resolve_extents(replace(graph.with_nodes(new), labels=labels, stored=tuple(stored)), guards)
