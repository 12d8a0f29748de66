"""The order of axes in memory. A result follows its operands, so channels-last stays channels-last."""

import functools
from collections.abc import Sequence

from fusewright.ir import index as ix
from fusewright.ir import nodes
from fusewright.ir.attention import KEY, QUERY, VALUE, Attention
from fusewright.ir.buffer import Buffer, dense_strides
from fusewright.ir.graph import Graph, tag_of, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Copy, InOrder, Input, Node, Reshape
from fusewright.ir.scan import Scan
from fusewright.schedule.inline import regroups

#: The tag of a gather's source, if the result has the same axes and should have them in the same order in memory.
KEEPS_ORDER = ("keeps order",)


def in_order(node: Node, order: InOrder) -> Node:
    return Copy((node,), node.shape, node.dtype, order)


def _operand_like(node: Attention) -> Node | None:
    """The operand whose rows an attention's result has."""
    spec, result = node.spec, node.spec.results[node.result]
    if result.kind != "weighted" or spec.split_kv > 1 or (spec.side and spec.pages):
        return None
    return node.args[QUERY if not spec.around(result).side else KEY if result.factor == QUERY else VALUE]


def _source_axis(node: Node, axis: int) -> int | None:
    """The axis of the node's arguments that runs along this one, if it is easy to tell."""
    if isinstance(node, nodes.Permute):
        return node.axes[axis]
    if isinstance(node, Reshape):
        return len(node.args[0].shape) - 1 if axis == len(node.shape) - 1 and node.args[0].shape else None
    return axis if isinstance(node, nodes.Elementwise | nodes.Pad | Copy) else None


class Layouts:
    """Gives every node strides at the size hints. Only their order matters, and 0 means no preference."""

    def __init__(self, graph: Graph, guards: Guards, regrouping: bool = False) -> None:
        """A reshape that regroups axes is row-major, unless `regrouping` asks for its operand's real order."""
        self._graph, self._guards, self._regrouping = graph, guards, regrouping
        self._strides: dict[Node, list[int]] = {}

    def order(self, node: Node) -> list[int]:
        """The axes from outermost to innermost."""
        for new in toposort([node], self._strides):
            if new not in self._strides:
                pairs = zip(self._derive(new), new.shape, strict=True)
                self._strides[new] = [0 if n == 1 else stride for stride, n in pairs]
        strides = self._strides[node]
        ranked = iter(sorted((axis for axis, stride in enumerate(strides) if stride), key=lambda axis: -strides[axis]))
        return [next(ranked) if stride else axis for axis, stride in enumerate(strides)]

    def innermost(self, node: Node) -> int | None:
        return next((axis for axis in reversed(self.order(node)) if node.shape[axis] != 1), None)

    def buffer(self, name: str, node: Node, output: int | None = None) -> Buffer:
        """A new buffer for the node. `output` is its position among the graph's outputs, if it is one."""
        order: Sequence[int] = self.order(node)
        room, tag = list(node.shape), tag_of(node)
        if output is not None:
            order = self._graph.orders.get(output) or order
        elif isinstance(tag, InOrder) and tag.pitch:
            order, room[tag.axes[-1]] = tag.axes, tag.pitch
        elif node in self._pieces and not isinstance(tag, InOrder):
            order = sorted(order, key=lambda axis: axis == self._pieces[node])
        spare = ix.product(room) - ix.product(node.shape)
        return Buffer(name, node.dtype, node.shape, dense_strides(room, order), spare=spare)

    @functools.cached_property
    def _pieces(self) -> dict[Node, int]:
        """The pieces of concatenations, each with its axis that is innermost in the output that they go to."""
        graph, pieces = self._graph, dict[Node, int]()
        moving = ((graph.outputs[at], order) for at, order in graph.orders.items())
        wanted = {node: axis for node, order in moving for axis in order if node.shape[axis] != 1}
        for node in reversed(toposort(wanted)):
            if node not in wanted:
                continue
            if isinstance(node, nodes.Pad):
                pieces.setdefault(node.args[0], wanted[node])
            if (axis := _source_axis(node, wanted[node])) is not None:
                wanted |= {arg: axis for arg in node.args if arg not in wanted}
        return {node: axis for node, axis in pieces.items() if node.shape[axis] != 1}

    def likely_buffer(self, node: Node) -> Buffer:
        """The buffer that the node will probably have if it is materialised. Only speed may depend on that."""
        graph = self._graph
        written = next((position for position, value in graph.writes.items() if value is node), None)
        if written is not None:
            return graph.inputs[written]
        if isinstance(node, Input):
            return graph.inputs[node.position]
        return self.buffer("likely", node, graph.outputs.index(node) if node in graph.outputs else None)

    def _derive(self, node: Node) -> list[int]:
        value = self._guards.value
        if isinstance(node, Input):
            return [abs(value(stride)) for stride in self._graph.inputs[node.position].strides]
        if not node.args:
            return [0] * len(node.shape)
        source = self._strides[node.args[0]]
        if isinstance(node, nodes.Elementwise | nodes.Pad | Scan):
            return max((self._strides[arg] for arg in node.args), key=lambda strides: sum(map(bool, strides)))
        if isinstance(node, nodes.Permute):
            return [source[axis] for axis in node.axes]
        if isinstance(node, nodes.Reduce):
            return [stride for axis, stride in enumerate(source) if axis not in node.reduction.axes]
        if isinstance(node, Reshape) and not regroups(node):
            moved = (stride for stride, n in zip(source, node.args[0].shape, strict=True) if n != 1)
            return [0 if n == 1 else next(moved) for n in node.shape]
        if isinstance(node, Reshape) and self._regrouping and 0 not in node.shape:
            old = list(zip(map(value, dense_strides(node.args[0].shape)), source, strict=True))
            new = map(value, dense_strides(node.shape))
            return [next((step // size * stride for size, stride in old if size <= step and stride), 0) for step in new]
        if isinstance(node, Attention) and (like := _operand_like(node)):
            # The head's axis is always innermost, and the others follow the operand.
            outer = sorted(range(3), key=self.order(like).index)
            return list(map(value, dense_strides(node.shape, [*outer, 3])))
        if isinstance(node, nodes.Gather) and tag_of(node.args[0]) == KEEPS_ORDER:
            return source
        if isinstance(node, Reshape | nodes.Gather | nodes.PartialReduce | nodes.TemplateOp):
            return list(map(value, dense_strides(node.shape)))
        if isinstance(node, Copy) and isinstance(node.tag, InOrder):
            return list(map(value, dense_strides(node.shape, node.tag.axes)))
        return source
