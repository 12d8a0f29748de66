"""Rewrites that get each sweep ready for its template."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.fusion.layouts import Layouts, in_order
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import (
    ROW_MAX,
    ROW_SUM,
    Attention,
    AttentionSpec,
    B,
    J,
    Result,
    factor_count,
    opened,
    scalars_in,
)
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.choices import Choices
from fusewright.ir.graph import Graph, toposort
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Check, InOrder, Input, Node, View
from fusewright.ir.target import Target
from fusewright.ops import casts, quick, reductions, views
from fusewright.ops.array import Array
from fusewright.ops.attention.nodes import finished, place, swept
from fusewright.ops.attention.scalars import on_grid
from fusewright.ops.elementwise import where
from fusewright.passes.operands import cheaply_from
from fusewright.passes.rewriting import retraced
from fusewright.templates.attention.boxes import strided

#: So few queries are decoding; and so are somewhat more, if they have so many times as many keys.
_FEW_QUERIES, _SOME_QUERIES, _LONG_CACHE = 16, 128, 32
#: Keys are split until each processor has a tile, or up to so many if their lengths differ.
_UNEVEN_TILES, _MOST_PARTS = 4, 64
#: With fewer heads of keys in the whole batch, their gradients would not keep the processors busy.
_ENOUGH_HEADS = 8


def _source(node: Node, stored: Sequence[Node]) -> Node:
    while isinstance(node, View) and node not in stored:
        node = node.args[0]
    return node


def _settled(factor: Node, layouts: Layouts, guards: Guards, target: Target, stored: list[Node], trusts: bool) -> Node:
    """A GPU needs it in memory with aligned rows. It may trust that what is computed will lie as seems likely."""
    source = _source(factor, stored)
    if not target.is_gpu:
        stored += [source] * (cheaply_from(source, stored) is None)
        return factor
    may_lie_well = isinstance(source, Input) or (trusts and source.args and source.shape)
    if may_lie_well and strided(factor, {source: layouts.likely_buffer(source)}, guards):
        stored += [source] * (not isinstance(source, Input))
        return factor
    whole = VECTOR_BYTES // factor.dtype.itemsize
    stored.append(in_order(factor, InOrder((0, 1, 2, 3), ix.ceil_div(factor.shape[3], whole) * whole)))
    return stored[-1]


def _is_decoding(sweep: AttentionSpec, guards: Guards) -> bool:
    batch, _, queries, keys = sweep.grid
    sequences = batch if sweep.starts[0] else 1
    if guards.at_most(queries, _FEW_QUERIES * sequences):
        return True
    is_short = guards.at_most(queries, _SOME_QUERIES * sequences)
    return is_short and guards.at_most(queries * _LONG_CACHE, keys * sequences)


def _parts(sweep: AttentionSpec, guards: Guards, target: Target) -> int:
    """A power of two, which does not depend on the keys' length."""
    layers, parts = sweep.grid[0] * sweep.grid[1] // sweep.group, 1
    most = target.sm_count * (_UNEVEN_TILES if sweep.lengths[1] and sweep.grid[0] != 1 else 1)
    while parts < _MOST_PARTS and guards.at_most(layers * parts * 2, most):
        parts *= 2
    return parts


def _in_parts(sweep: AttentionSpec, factors: Sequence[Array], result: Result) -> Array:
    """Each part of the keys leaves its sums below its own peak."""
    assert sweep.gain
    raw = [Result("row", dt.float32, finish=ROW_MAX), Result("row", dt.float32, finish=ROW_SUM)]
    raw += (x._replace(dtype=dt.float32, finish=None) for x in sweep.results if x.kind == "weighted")
    peaks, totals, *sums = swept(sweep._replace(results=tuple(raw)), factors)
    if result.kind == "weighted":  # each column works out the shares again, so that one kernel does it all
        peaks, totals = (views.expanded(x[..., None], sums[0].extents) for x in (peaks, totals))
    peak = reductions.max(peaks, 0)
    shares = quick.decay((peaks - where(peak == -math.inf, 0, peak)) * on_grid(sweep.gain, {}))
    whole = reductions.sum(sums[0] * shares, 0) if result.kind == "weighted" else None
    return finished(sweep, result, whole, {ROW_MAX: peak, ROW_SUM: reductions.sum(totals * shares, 0)})


def _by_heads(sweep: AttentionSpec, factors: Sequence[Array], number: int) -> Array:
    """Each of a group's heads leaves its own sums."""
    wide = tuple(result._replace(dtype=dt.float32) for result in sweep.results)
    each = swept(sweep._replace(results=wide, joined=False), factors)[number]
    groups = views.reshaped(each, (each.extents[0], each.extents[1] // sweep.group, sweep.group, *each.extents[2:]))
    return casts.convert(reductions.sum(groups, 2), sweep.results[number].dtype)


def _sequence_checks(sweep: AttentionSpec) -> list[Node]:
    """Those of the lengths, offsets and pages, as nodes of the graph."""
    givens = {B: place(sweep.grid[0], 0, 2), J: place(sweep.grid[3], 1, 2)}
    scalars = toposort(scalars_in((sweep.lengths, sweep.starts, sweep.pages)))
    return [on_grid(node, givens).node for node in scalars if isinstance(node, Check)]


def prepare_sweeps(
    graph: Graph, guards: Guards, target: Target, choices: Choices, row_major: bool, trusts: bool
) -> Graph:
    """For decoding, a group's heads share a tile, and a GPU splits the keys."""
    if not any(isinstance(node, Attention) for node in toposort(graph.results)):
        return graph
    layouts = Layouts(graph, guards, row_major=row_major)

    def rule(_: Node, node: Node, stored: list[Node]) -> Array | None:
        if not isinstance(node, Attention):
            return None
        sweep = opened(node, guards.resolve)
        count = factor_count(sweep)
        factors = [Array(_settled(arg, layouts, guards, target, stored, trusts)) for arg in node.args[:count]]
        sources = [_source(arg, stored) for arg in node.args[count:]]
        stored += [source for source in sources if cheaply_from(source, stored) is None]
        if sweep.logit and _is_decoding(sweep, guards):
            splits = target.is_gpu and not choices.batch_invariant
            sweep = sweep._replace(joined=True, split_kv=_parts(sweep, guards, target) if splits else 1)
        may_part = sweep.side and sweep.joined and sweep.group > 1 and target.is_gpu and not choices.batch_invariant
        if may_part and guards.at_most(sweep.grid[0] * sweep.grid[1], (_ENOUGH_HEADS - 1) * sweep.group):
            return _by_heads(sweep, factors, node.attr[1])
        if sweep.split_kv > 1:
            return _in_parts(sweep, factors, sweep.results[node.attr[1]])
        made = swept(sweep, factors)[node.attr[1]].node
        # The CPU raises, and can do so before anything of the caller's is written only for checks that are nodes.
        return Array(
            made.with_args([*made.args, *(_sequence_checks(sweep) if graph.writes and not target.is_gpu else ())])
        )

    return retraced(graph, guards, rule)
