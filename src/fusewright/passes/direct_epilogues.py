"""What fuses with a direct convolution: a cheap prologue, an epilogue, and the reductions to each channel."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fusewright.fusion.layouts import Layouts, in_order
from fusewright.fusion.ordering import inverted
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.axes import varying_axes
from fusewright.ir.direct_conv import DirectConv, Fused
from fusewright.ir.graph import Graph, cost, is_zero, toposort, viewed
from fusewright.ir.nodes import (
    Anchor,
    Broadcast,
    Cast,
    Check,
    Conv,
    Elementwise,
    InOrder,
    Node,
    Pad,
    Reduce,
    Scatter,
    TemplateOp,
    View,
)
from fusewright.ops.array import Array
from fusewright.ops.online import MOMENTS
from fusewright.passes.epilogues import from_partial_results, may_begin_reductions, narrowest_cut, outside_uses
from fusewright.passes.rewriting import Context, Rewriter
from fusewright.templates.convolution.gpu import parts_for
from fusewright.templates.convolution.problem import Shape, origin
from fusewright.templates.scalars import Placement, follow

#: A prologue has at most this many instructions.
_CHEAP = 16


def moving_axes(node: Node) -> set[int]:
    """The axes along which a value's elements may differ, as far as its last views tell."""
    source = {viewed(node)}
    return varying_axes(toposort([node], source), source)[node]


class Prologue(NamedTuple):
    """An operand as a function of one array's elements, and of constants for each channel."""

    array: Node
    constants: int = 0


def prologue_of(operand: Node, stored: Collection[Node]) -> Prologue:
    """If there is no cheap one, its array is what lies under the operand's views and its zero padding."""
    source = operand
    while source not in stored and (isinstance(source, View) or (isinstance(source, Pad) and is_zero(source.args[1]))):
        source = source.args[0]
    nodes, arrays, constants, work = [source], list[Node](), 0, 0
    for node in nodes:
        if isinstance(node, Broadcast) and len(axes := moving_axes(node)) <= 1:
            constants += len(axes)
        elif node in stored or isinstance(node, Check) or not isinstance(node, Elementwise):
            arrays.append(node)
        else:
            work += 1 if isinstance(node, Cast) else cost(node)
            nodes += (arg for arg in dict.fromkeys(node.args) if arg not in nodes)
        if work > _CHEAP or len(arrays) > 1:
            return Prologue(source)
    return Prologue(viewed(arrays[0], stored), constants) if arrays else Prologue(source)


def stored_for(operand: Node, stored: Collection[Node]) -> list[Node]:
    """What an earlier kernel must compute, so that the convolution's own loads give the operand."""
    array = prologue_of(operand, stored).array
    return [array] if array.args and array.shape and not isinstance(array, Anchor | Conv) else []


def _lies_across(node: Node, placement: Placement, conv: DirectConv, layouts: Layouts) -> bool:
    """Whether an array of the epilogue is contiguous along another axis than a depthwise kernel's threads are."""
    strides, moving = layouts.likely_buffer(node).strides, moving_axes(node)
    along = "channel" if conv.spec.channels_last else "column"
    contiguous = [ix.variables(placement.at[axis]) for axis in moving if strides[axis] == 1]
    is_followed = any(along in ix.variables(placement.at[axis]) for axis in moving)
    return len(moving) > 1 and is_followed and not conv.spec.uses_mma and any(along not in x for x in contiguous)


def _epilogues(
    order: Sequence[Node], free: Collection[Node], layouts: Layouts
) -> tuple[dict[DirectConv, dict[Node, Placement]], set[Node]]:
    """The nodes that each convolution's kernel could compute. A node belongs to the last template that it needs.

    Also gives the convolutions whose epilogues end early, since a transposing kernel is far faster at the rest.
    """
    cut_short: set[Node] = set()
    found: dict[DirectConv, dict[Node, Placement]] = {}
    last: dict[Node, tuple[int, Node]] = {}
    for position, node in enumerate(order):
        if isinstance(node, TemplateOp | Conv):
            last[node] = position, node
            if isinstance(node, DirectConv) and not node.spec.is_weight_gradient:
                found[node] = {node: origin(node)}
        elif earlier := [last[arg] for arg in node.args if arg in last]:
            last[node] = max(earlier, key=lambda pair: pair[0])
            conv = last[node][1]
            if isinstance(conv, DirectConv) and conv in found and not isinstance(node, Scatter):
                waits = any(last.get(arg) == last[node] for arg in node.args if arg not in found[conv])
                if not waits and (placement := follow(node, found[conv])):
                    arrays = [arg for arg in node.args if arg not in found[conv] and arg.shape == node.shape]
                    arrays += [node] if node in free and conv not in node.args else []
                    if any(_lies_across(x, placement, conv, layouts) for x in arrays):
                        cut_short.add(conv)
                    else:
                        found[conv][node] = placement
    return found, cut_short


def _is_per_channel(node: Node, placement: Placement) -> bool:
    """Whether the node reduces a value of the epilogue over everything but the channels."""
    if not isinstance(node, Reduce) or placement.when:
        return False
    has_moments = node.reduction.combine is MOMENTS and dt.field_of(node.dtype) is dt.float32
    names = [(axis in node.reduction.axes, ix.variables(i)) for axis, i in enumerate(placement.at)]
    is_apart = all("channel" not in found if is_reduced else found <= {"channel"} for is_reduced, found in names)
    return is_apart and (has_moments or node.dtype.kind == "f")


def _fused(nodes: Mapping[Node, Placement], roots: Iterable[Node], begun: Sequence[Node]) -> Fused:
    """Counts the other operands of the part of an epilogue that leads to the roots."""
    outside = {arg for node in nodes for arg in node.args if arg not in nodes} | {next(iter(nodes))}
    given = [len(moving_axes(x)) for x in toposort(roots, outside) if x in outside and x not in nodes]
    totals = sum(3 if node.dtype.kind == "t" else 1 for node in begun)
    return Fused(0, given.count(1) + totals, sum(count > 1 for count in given))


def with_direct_epilogues(graph: Graph, context: Context) -> Graph:
    """Each kernel begins the reductions to its channels, and stores as few bytes as later kernels need."""
    guards, order = context.guards, toposort(graph.results)
    reduces = may_begin_reductions(context)
    users = inverted({node: node.args for node in order})
    free, stored = {*graph.results, *graph.stored}, list(graph.stored)
    specs, parts = dict[Node, DirectConv](), dict[Node, int]()
    layouts, apart = Layouts(graph, guards, regrouping=True), dict[Node, InOrder]()
    epilogues, cut_short = _epilogues(order, free, layouts)
    for conv, nodes in epilogues.items():
        outside = outside_uses(nodes, users)
        begun = [user for node, user in outside if reduces and _is_per_channel(user, nodes[node])]
        cut = narrowest_cut([conv], nodes, [node for node, user in outside if user not in begun], free, guards)
        if conv in cut_short:  # no reader fuses with a stored copy
            apart |= {node: InOrder(tuple(layouts.order(node))) for node in cut if node not in free}
        stored += (node for node in cut if node not in apart)
        fused = _fused(nodes, [*cut, *(node.args[0] for node in begun)], begun)
        spec = conv.spec._replace(fused=fused._replace(in_prologue=conv.spec.fused.in_prologue))
        specs[conv] = DirectConv(conv.args, conv.shape, conv.dtype, spec)
        shape = Shape.of(spec, conv.args[0].dtype, conv.shape, conv.args[0].shape, guards)
        if begun:
            parts |= dict.fromkeys(begun, parts_for(shape, context.target))
            size = ix.product(conv.shape)
            guards.prefers(size, 2 * guards.value(size))  # with more for each block, its serial sums would be too long

    def rule(node: Node, rewriter: Rewriter) -> Array | None:
        old = rewriter.originals[node]
        if old in apart:
            rewriter.stored.append(in_order(node, apart[old]))
            return Array(rewriter.stored[-1])
        if old in specs:
            return Array(specs[old].with_args(node.args))
        if old not in parts or not isinstance(node, Reduce):
            return None
        shape = (1 if axis in node.reduction.axes else length for axis, length in enumerate(node.args[0].shape))
        return from_partial_results(node, (parts[old], *shape), "row")

    return Rewriter(replace(graph, stored=tuple(stored)), context).apply(Node, rule)
