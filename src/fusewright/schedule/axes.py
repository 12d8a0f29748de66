"""Matches the axes of two tensors, and copies a loop nest along the matches.

This is a heuristic. An axis without a match keeps loops of its own, and the verifier checks the result afterwards.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fusewright.ir import index as ix
from fusewright.ir.axes import matching_axes
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.schedule.nest import SEQUENTIAL, Nest


def matches(start: Node, through: Sequence[Node], upwards: bool) -> dict[Node, dict[int, int]]:
    """For each node in reach, its axes that are axes of `start`, by the path that keeps the most.

    Paths go from the nodes of `through` to their arguments, and with `upwards` also back.
    """
    edges: dict[Node, list[tuple[Node, dict[int, int]]]] = defaultdict(list)
    for node in through:
        for position, arg in enumerate(node.args):
            pairs = dict(matching_axes(node, position))
            edges[node].append((arg, pairs))
            if upwards:
                edges[arg].append((node, {theirs: mine for mine, theirs in pairs.items()}))
    found: dict[Node, dict[int, int]] = {}
    age = itertools.count()
    waiting = [(0, next(age), start, {axis: axis for axis, extent in enumerate(start.shape) if extent != 1})]
    while waiting:
        *_, node, axes = heapq.heappop(waiting)
        if found.setdefault(node, axes) is axes:
            for other, pairs in edges[node]:
                carried = {pairs[axis]: origin for axis, origin in axes.items() if axis in pairs}
                heapq.heappush(waiting, (-len(carried), next(age), other, carried))
    return found


def separable(model: Nest, same: Mapping[str, str], reduced: Collection[str]) -> dict[str, str]:
    """Drops the matches whose loops also move along an unmatched axis, or along both a reduced axis and a kept one."""
    left = dict(same)
    groups = [model.axes_of(loop) for loop in model.loops]
    for _ in model.index:
        for axes in groups:
            if not axes <= left.keys() or len({left[axis] in reduced for axis in axes}) > 1:
                left = {axis: own for axis, own in left.items() if axis not in axes}
    return left


def copy_loops(own: Nest, fresh: Nest, model: Nest, same: Mapping[str, str], shared: int, foreign: str) -> Nest:
    """`own` with the model's loops along the axes that `same` maps to its own. `fresh` is `own` untransformed.

    The model's first `shared` loops come first, whatever they move along. In coordinates, its unmatched
    axes are named with the prefix `foreign`.
    """
    model, own = model.renamed("theirs"), own.renamed("own")
    rest = own.index.keys() - same.values()
    is_mixed = any(axes & rest and axes - rest for axes in map(own.axes_of, own.loops))
    kept = (fresh if is_mixed else own).part(rest)
    broadcasts = [loop for loop in model.loops if loop.kind == "broadcast"]
    taken = model.part(same, also=[*model.loops[:shared], *broadcasts])
    axes: dict[str, Index] = {axis: ix.open_variable(same.get(axis, foreign + axis)) for axis in model.index}
    reduced = {loop.name for loop in fresh.loops if loop.kind == "reduction"}
    in_use = {loop.binding for loop in kept.loops}.difference(SEQUENTIAL)
    loops = []
    for position, loop in enumerate(taken.loops):
        if loop.kind != "broadcast":
            reduces = any(same[axis] in reduced for axis in taken.axes_of(loop))
            loop = replace(loop, kind="reduction" if reduces else "iteration")
        binding = "serial" if position >= shared and loop.binding in in_use else loop.binding
        loops.append(replace(loop, binding=binding, coordinate=ix.substitute(loop.coordinate, axes)))
    place = next((at for at in range(shared, len(loops)) if loops[at].binding == "vector"), len(loops))
    index = {same[axis]: value for axis, value in taken.index.items()} | dict(kept.index)
    whole = Nest((*loops[:place], *kept.loops, *loops[place:]), index, taken.masks + kept.masks)
    return whole.renamed("loop")
