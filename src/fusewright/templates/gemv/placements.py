"""Where the elements of a GEMV's result go, in an epilogue that may combine two of its columns, as RoPE does.

A node has a list of placements for each range of the result's columns. Together they reach each of its elements once.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from fusewright.ir import index as ix
from fusewright.ir import nodes
from fusewright.ir.errors import ScheduleError
from fusewright.ir.nodes import Node, Pad, Scatter, Slice
from fusewright.schedule.inline import inside
from fusewright.templates.scalars import Placement, follow

Placements: TypeAlias = Mapping[Node, Sequence[Placement]]
#: The kinds of nodes that an epilogue can compute, besides the scatters that store its values.
EPILOGUE_NODES = (nodes.Elementwise, nodes.Copy, nodes.Permute, nodes.Reshape, Slice, Pad)


def is_impossible(conditions: Sequence[ix.Index]) -> bool:
    """Whether one of the conditions never holds, or two of them never hold together."""
    return any(ix.nonnegative(a + b + 1) for a in conditions for b in conditions)


def pair_distances(epilogue: Sequence[Node]) -> list[int]:
    """How far apart the two columns of a pair may lie, judging by how the epilogue slices its last axis."""
    slices = (node for node in epilogue if isinstance(node, Slice) and node.shape[-1] != node.args[0].shape[-1])
    distances = (node.shape[-1] if node.steps[-1] == 1 else 1 for node in slices)
    return sorted({distance for distance in distances if isinstance(distance, int)})


def column_ranges(epilogue: Sequence[Node], columns: int) -> list[range]:
    """The result's columns, cut wherever the epilogue slices them, as it does those of a fused QKV projection."""
    cuts = {0, columns}
    for node in (node for node in epilogue if isinstance(node, Slice) and node.args[0].shape[-1] == columns):
        ends = (node.starts[-1], node.starts[-1] + node.shape[-1]) if node.steps[-1] == 1 else ()
        cuts.update(end for end in ends if isinstance(end, int))
    return list(itertools.starmap(range, itertools.pairwise(sorted(cuts))))


def _sliced(node: Slice, placement: Placement) -> Iterator[Placement]:
    if min(node.steps) < 1:
        raise ScheduleError("the GEMV's epilogue cannot reverse an axis.")
    axes = zip(placement.at, node.starts, node.steps, strict=True)
    at, remainders = zip(*(ix.divide(i - start, step) for i, start, step in axes), strict=True)
    if not all(isinstance(remainder, int) for remainder in remainders):
        raise ScheduleError("the GEMV's epilogue cannot tell which elements a strided slice keeps.")
    when = ix.conditions(placement.when + inside(at, node.shape, node.args[0].shape))
    if not any(remainders) and not is_impossible(when):
        yield Placement(tuple(0 if n == 1 else i for i, n in zip(at, node.shape, strict=True)), when)


def _joined(pad: Pad, found: Placements) -> list[Placement] | None:
    """The placements of a concatenation whose pieces can all be followed. No other pad can be."""
    end, placements = list(pad.shape), list[Placement]()
    node: Node = pad
    while isinstance(node, Pad) and node.args[0] in found:
        piece, starts = node.args[0], node.starts
        is_cut = [length != whole for length, whole in zip(piece.shape, pad.shape, strict=True)]
        if sum(is_cut) != 1 or [start + length for start, length in zip(starts, piece.shape, strict=True)] != end:
            break
        for at, when in found[piece]:
            placements.append(Placement(tuple(i + start for i, start in zip(at, starts, strict=True)), when))
        axis = is_cut.index(True)
        if starts[axis] == 0:
            return placements
        end[axis], node = starts[axis], node.args[1]
    return None


def _followed(node: Node, found: Placements) -> list[Placement] | None:
    """Any one argument decides where an element goes, so the choice must not depend on the range of columns."""
    if isinstance(node, Pad):
        return _joined(node, found)
    source = next((arg for arg in node.args if arg in found), None)
    if source is None:
        return None
    if isinstance(node, Slice):
        return [new for old in found[source] for new in _sliced(node, old)]
    followed = [follow(node, {source: old}) for old in found[source]]
    if None in followed:
        raise ScheduleError("the index arithmetic of its reshapes would become too long.")
    return list(filter(None, followed))


def placements_in(epilogue: Sequence[Node], origins: Placements) -> Placements:
    """Follows the results through the nodes that depend on them. A node that cannot be followed is left out."""
    found, depends = dict(origins), {*origins, *epilogue}
    for node in epilogue:
        combines = isinstance(node, Scatter) and (node.mode != "set" or node.args[0] in depends)
        if combines or not isinstance(node, (*EPILOGUE_NODES, Scatter)):
            raise ScheduleError(f"the GEMV's epilogue works on one or two columns, and a {node.op} does not.")
        if any(isinstance(arg, Scatter) and arg in depends for arg in node.args):
            raise ScheduleError("the GEMV's epilogue reads what a scatter writes, which only a later kernel can do.")
        placements = _followed(node, found)
        if placements is not None:
            found[node] = placements
    return found
