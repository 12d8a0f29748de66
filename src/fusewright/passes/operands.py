"""Where a matmul's factors come from: memory as it is, their own arithmetic, or a copy that loads quickly."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.fusion.layouts import Layouts, in_order
from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import cost, viewed
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Anchor, Broadcast, Constant, InOrder, Input, Node, Pad, Permute, View, Window
from fusewright.ir.target import LINE_BYTES, Target
from fusewright.templates.matmul import loaders, tiles
from fusewright.templates.matmul.lanes import piece
from fusewright.templates.matmul.problem import Scalars, lengths_of, reads_in

#: A factor is computed as it is loaded if that takes so few instructions, and if the other is so narrow that few
#: tiles need it.
_CHEAP, NARROW = 24, 128
#: Loading one element at a time for so many steps costs less than the launch of a copy.
_FEW_STEPS = 3
#: Views and pads count as no work, so their number has a limit of its own.
_MOST_NODES = 256


def _is_zero(node: Node) -> bool:
    return isinstance(viewed(node), Constant) and not any(viewed(node).attr)


def cheaply_from(source: Node, stored: Sequence[Node]) -> list[Node] | None:
    """The inputs that it is made of, if that takes little work and nothing else that has memory."""
    nodes, work = [source], 0
    for node in nodes:
        work += cost(node)
        if work > _CHEAP or len(nodes) > _MOST_NODES or isinstance(node, Anchor) or node in stored:
            return None
        nodes += (arg for arg in dict.fromkeys(node.args) if arg not in nodes)
    return [node for node in nodes if isinstance(node, Input)]


class Factors:
    """The left factor's side is 0. `stored` gains the nodes that must be in memory."""

    def __init__(self, product: Node, layouts: Layouts, guards: Guards, target: Target, stored: list[Node]) -> None:
        self.product, self.layouts, self.guards, self.target, self.stored = product, layouts, guards, target, stored
        work = self.work = tiles.work_of(product.attr, product.args[0].dtype, lengths_of(product), guards, target)
        waves = math.ceil(work.batch * work.rows * work.columns / (NARROW**2 * target.sm_count))
        self.is_tiny = waves * work.steps <= _FEW_STEPS

    def _source(self, factor: Node) -> tuple[Node, bool]:
        """What lies under its views and its frames of zeros, and whether a window repeats that."""
        repeats = False
        while factor not in self.stored and (
            isinstance(factor, View) or (isinstance(factor, Pad) and _is_zero(factor.args[1]))
        ):
            factor, repeats = factor.args[0], repeats or isinstance(factor, Window)
        return factor, repeats

    def _loads(self, side: int, sources: Sequence[Node]) -> tuple[bool, bool]:
        """Whether it is quick from those, and whether it is turned."""
        factor, trial = self.product.args[side], self.guards.trial()
        scalars = Scalars({node: self.layouts.likely_buffer(node) for node in sources}, [factor], trial)
        try:
            value = scalars.factor(factor, side)
        except ScheduleError:  # it has too many views to inline, and some of them will be stored
            return False, False
        if not self.target.is_gpu:
            addresses = (read.attr.at[0] for read in reads_in([value]))
            return any(ix.slope(address, name) == 1 for address in addresses for name in ("place", "term")), False
        (loader,) = loaders.loaders_for([value], side, factor.shape, self.product.attr, trial, self.target)
        self.guards.adopt(trial)
        in_vectors = loader.width > 1 and any(piece(read, loader.width) for read in reads_in([loader.value]))
        return loader.is_quick or (loader.kind == "values" and in_vectors), loader.turned

    def _copied(self, side: int, turned: bool) -> Node:
        """With aligned rows, and once for a whole batch that repeats it."""
        factor = self.product.args[side]
        is_repeated = isinstance(factor, Broadcast) and factor.args[0].shape[-2:] == factor.shape[-2:]
        alone, whole = factor.args[0] if is_repeated else factor, LINE_BYTES // 2 // factor.dtype.itemsize
        *batch, outer, inner = range(len(factor.shape))
        outer, inner = (outer, inner) if side == turned else (inner, outer)
        pitch = self.guards.extent(ix.ceil_div(alone.shape[inner], whole)) * whole
        axes = (*batch, outer, inner)
        if isinstance(alone, Permute):  # so that a matrix and its transpose share a copy
            self.stored.append(in_order(alone.args[0], InOrder(tuple(alone.attr[axis] for axis in axes), pitch)))
            copied: Node = alone.with_args(self.stored[-1:])
        else:
            self.stored.append(copied := in_order(alone, InOrder(axes, pitch)))
        return factor.with_args([copied]) if is_repeated else copied

    def settled(self, side: int) -> Node:
        factor = self.product.args[side]
        (source, repeats), is_narrow = self._source(factor), (self.work.columns, self.work.rows)[side] <= NARROW
        inputs = (
            cheaply_from(source, self.stored) if is_narrow and not repeats and not isinstance(source, Input) else None
        )
        is_computed = inputs is not None and (self.is_tiny or self._loads(side, inputs)[0])
        if is_computed or repeats:
            (left, right), kind = self.work.loaders, "values" if is_computed else "copies"
            self.work = self.work._replace(loaders=(left, kind) if side else (kind, right))
        if is_computed:
            return factor
        is_quick, turned = self._loads(side, [source])
        if not (is_quick or repeats or self.is_tiny or (is_narrow and not self.target.is_gpu)):
            return self._copied(side, turned)
        self.stored += [source] * (not isinstance(source, Input))
        return factor
