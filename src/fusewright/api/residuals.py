"""What a forward pass saves, so that its backward pass sees the same bits.

Two kernels may add a sum's terms in different orders. So the backward pass computes no sum again, and it computes the
pointwise ops after them with the instructions that the forward pass used.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from fusewright.ir.errors import FusewrightError
from fusewright.ir.graph import depends_on_order, replaced, toposort
from fusewright.ir.nodes import Elementwise, Node
from fusewright.ops import quick
from fusewright.ops.array import Array
from fusewright.ops.gradients import pull_back
from fusewright.ops.trace import Derivative, Trace, current, differentiated


class _Gradient(Node, op="gradient"):
    """Stands for a gradient that reads its arguments. It is never computed."""


def _unknown(like: Node, reads: Sequence[Node] = ()) -> Array:
    """A gradient of which we know only what it reads."""
    return Array(_Gradient(tuple(reads), like.shape, like.dtype))


def _as_declared(derivative: Derivative) -> Derivative:
    """Replaces a rule that declares what it reads with a stand-in. The real rule recomputes whatever else it needs."""
    if derivative.reads is None:
        return derivative
    reads = (*derivative.args, *derivative.reads)

    def rule(*cotangents: Array) -> list[Array]:
        return [_unknown(arg, [*reads, *(g.node for g in cotangents)]) for arg in derivative.args]

    return dataclasses.replace(derivative, rule=rule)


def _gradients(forward: Trace, results: Sequence[Node], sources: Sequence[Node]) -> list[Node]:
    """The backward pass's graph, in a trace that is then thrown away with its guards."""
    trace = Trace()
    trace.continue_from(forward)
    trace.guards = forward.guards.relaxed(without_strides=True)
    rules = {derivative: _as_declared(derivative) for derivative in forward.derivatives.values()}
    trace.derivatives = {node: rules[derivative] for node, derivative in forward.derivatives.items()}
    with trace.active():
        return [x.node for x in pull_back(results, [_unknown(node) for node in results], sources)]


def _narrowest(node: Node, users: Mapping[Node, set[Node]], forward: set[Node]) -> Node:
    """The narrowest float on the node's chain of sole users. So a 16-bit matmul is saved after its rounding."""
    best = node
    while len(users[node]) == 1 and (node := next(iter(users[node]))) in forward and isinstance(node, Elementwise):
        if node.dtype.kind == "f" and (best.dtype.kind != "f" or node.dtype.bits < best.dtype.bits):
            best = node
    return best


def to_save(trace: Trace, results: Sequence[Node], sources: Sequence[Node]) -> list[Node]:
    """The values that the gradients of the sources need from the forward pass."""
    forward = toposort([*results, *trace.residuals])
    candidates = {*filter(depends_on_order, forward), *trace.residuals}
    if not candidates or not sources:
        return []
    try:
        backward = toposort(_gradients(trace, results, sources), candidates)
    except FusewrightError:  # some result has no derivative, which matters only if it gets a cotangent
        return [node for node in forward if node in candidates and node.dtype.kind != "t"]
    users: dict[Node, set[Node]] = {node: set() for node in backward}
    for node in backward:
        for arg in () if node in candidates else node.args:
            users[arg].add(node)
    saved, computed = dict[Node, None](), set(forward)
    for node in filter(candidates.__contains__, backward):
        parts = [user for user in backward if user in users[node]] if node.dtype.kind == "t" else [node]
        saved |= {part if part in trace.residuals else _narrowest(part, users, computed): None for part in parts}
    return list(saved)


def with_forward_bits(results: Sequence[Node], nodes: Sequence[Node], saved: Mapping[Node, Node]) -> list[Node]:
    """The nodes, reading the saved values and using the instructions that a plan of the results alone would."""
    new, labels = replaced(nodes, saved, quick.forms_for(results)), current().labels
    for node in new:
        if node in labels and node not in saved:
            labels.setdefault(new[node], labels[node])
    for node in nodes:  # a higher derivative follows the original nodes, since saved values have no history
        differentiated([Array(new[node])], [Array(node)], lambda g: [g])
    return [new[node] for node in nodes]
