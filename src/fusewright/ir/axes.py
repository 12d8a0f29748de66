"""How the axes of a node relate to those of its arguments."""

import itertools
from collections.abc import Collection, Iterator, Sequence

from fusewright.ir import nodes
from fusewright.ir.nodes import Node


def matching_axes(node: Node, position: int) -> Iterator[tuple[int, int]]:
    """The axes of a node and of one of its arguments that have the same index."""
    arg = node.args[position]
    mine, theirs = ([axis for axis, extent in enumerate(x.shape) if extent != 1] for x in (node, arg))
    if isinstance(node, nodes.Reshape):
        for step in (1, -1):  # the axes before those that it regroups, and after them
            ends = zip(mine[::step], theirs[::step], strict=False)
            yield from itertools.takewhile(lambda pair: node.shape[pair[0]] == arg.shape[pair[1]], ends)
    elif isinstance(node, nodes.Window):
        yield from ((axis, axis) for axis in mine if not 0 <= axis - node.axis <= 1)
    elif isinstance(node, nodes.Permute):
        yield from ((axis, node.axes[axis]) for axis in mine)
    elif isinstance(node, nodes.Reduce):
        yield from zip(mine, (axis for axis in theirs if axis not in node.reduction.axes), strict=True)
    elif not isinstance(node, nodes.Scatter) and not (isinstance(node, nodes.Gather) and position == 0):
        same = (axis for axis in mine if node.shape[axis] == arg.shape[axis])
        yield from ((axis, axis) for axis in same if not isinstance(node, nodes.Slice) or node.steps[axis] == 1)


def varying_axes(order: Sequence[Node], reads: Collection[Node] = ()) -> dict[Node, set[int]]:
    """For each node, in order, the axes along which its elements may differ."""
    found: dict[Node, set[int]] = {}
    for node in order:
        found[node] = {axis for axis, extent in enumerate(node.shape) if extent != 1}
        if isinstance(node, nodes.Elementwise | nodes.View) and node not in reads:
            sources = [(dict(matching_axes(node, position)), arg) for position, arg in enumerate(node.args)]
            is_repeated = isinstance(node, nodes.Broadcast)  # an axis with no match
            for axis in list(found[node]):
                if all(pairs[axis] not in found[arg] if axis in pairs else is_repeated for pairs, arg in sources):
                    found[node].remove(axis)
    return found
