"""Rewrites that get each attention ready for its template."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Sequence

from fusewright.fusion.layouts import in_order
from fusewright.ir import attention
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.attention import (
    KEY,
    QUERY,
    ROW_MAX,
    ROW_SUM,
    VALUE,
    Attention,
    AttentionSpec,
    B,
    DecodeAttention,
    Element,
    J,
    Result,
)
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.graph import Graph, cost, toposort, viewed
from fusewright.ir.guards import Guards
from fusewright.ir.index import Index
from fusewright.ir.nodes import Anchor, Check, InOrder, Input, Node
from fusewright.ir.target import Target
from fusewright.ops import casts, indexing, quick, reductions, views
from fusewright.ops.array import Array
from fusewright.ops.attention.nodes import attention_results, finished, length_of, place
from fusewright.ops.attention.scalars import on_grid
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import where
from fusewright.passes.operands import cheaply_from
from fusewright.passes.rewriting import Context, Rewriter
from fusewright.templates.attention.operands import operand_array
from fusewright.templates.decode import problem as decode

#: Up to 128 queries count as decoding too, if there are 32 times as many keys.
_SOME_QUERIES, _LONG_CACHE = 128, 32
#: The decode template computes an operand as it loads it, if that takes at most this many instructions.
_CHEAP_LOAD = 24
#: Split-KV aims at one tile for each SM, or at several if the sequences' lengths differ.
_UNEVEN_TILES, _MOST_SPLITS = 4, 64
#: With fewer heads of keys in the whole batch, their gradients would not keep the SMs busy.
_ENOUGH_HEADS = 8
#: The keys of a tile in the backward pass, and the largest head whose dK, dV and dQ fit the registers together.
_TILE_KEYS, _MOST_IN_SINGLE_PASS = 128, 128
#: With this many queries for each key, a kernel for dQ has far more tiles than one for dK and dV.
_TALL = 4


def _up_to_last_sequence(spec: AttentionSpec, which: int, operand: Node) -> Node:
    """An operand for which a copy reads no row after the last sequence, where such a row may not exist."""
    if not (start := spec.own_start(which)):
        return operand
    length, shape = length_of(spec, which in (KEY, VALUE)), operand.shape
    ends = on_grid(where(length > 0, Array(start) + length, 0).node, {B: place(spec.grid[0], 0, 1)})
    at = [iota(shape, axis) for axis in range(4)]
    at[2] = where(at[2] < reductions.max(ends), at[2], 0)
    return indexing.gather(Array(operand), at, shape).node


def _prepared_operand(spec: AttentionSpec, which: int, operand: Node, rewriter: Rewriter) -> Node:
    """A GPU needs an operand in memory with aligned rows. Speculation takes a computed one's likely layout."""
    stored = rewriter.stored
    source = viewed(operand, stored)
    if not rewriter.target.is_gpu:
        if cheaply_from(source, stored) is None:
            stored.append(source)
        return operand
    may_lie_well = isinstance(source, Input) or (rewriter.is_speculative and source.args and source.shape)
    if may_lie_well and operand_array(operand, {source: rewriter.layouts.likely_buffer(source)}, rewriter.guards):
        if not isinstance(source, Input):
            stored.append(source)
        return operand
    whole = VECTOR_BYTES // operand.dtype.itemsize
    operand = _up_to_last_sequence(spec, which, operand)
    stored.append(in_order(operand, InOrder((0, 1, 2, 3), ix.ceil_div(operand.shape[3], whole) * whole)))
    return stored[-1]


def _in_place(operand: Node, rewriter: Rewriter) -> Node:
    """Decoding reads an operand once, so it takes any layout, and does a gather or a little arithmetic as it loads."""
    source = viewed(operand, rewriter.stored)
    in_memory = {node for node in toposort([source]) if isinstance(node, Anchor)} | set(rewriter.stored)
    if sum(cost(node) for node in toposort([source], in_memory) if node not in in_memory) > _CHEAP_LOAD:
        rewriter.stored.append(source)
    return operand


def _serves_another_pass(node: Attention) -> bool:
    """Whether it is a row's statistic other than the first, which is the log-sum-exp.

    A kernel that computes the scores again subtracts those, so its scores must have the same bits.
    """
    kinds = [result.kind for result in node.spec.results]
    return kinds[node.result] == "row" and "row" in kinds[: node.result]


def _is_decoding(spec: AttentionSpec, guards: Guards) -> bool:
    batch, _, queries, keys = spec.grid
    sequences = batch if spec.starts[0] else 1
    if guards.at_most(queries, attention.FEW_QUERIES * sequences):
        return True
    is_short = guards.at_most(queries, _SOME_QUERIES * sequences)
    key_sequences = batch if spec.starts[1] else 1
    return is_short and guards.at_most(queries * key_sequences * _LONG_CACHE, keys * sequences)


def _splits(spec: AttentionSpec, guards: Guards, target: Target) -> int:
    """The number of splits for split-KV. It is a power of two, and does not depend on the keys' length."""
    layers, splits = spec.grid[0] * spec.grid[1] // spec.group, 1
    most = target.sm_count * (_UNEVEN_TILES if spec.lengths[1] and spec.grid[0] != 1 else 1)
    while splits < _MOST_SPLITS and guards.at_most(layers * splits * 2, most):
        splits *= 2
    return splits


def _with_split_kv(spec: AttentionSpec, kernel: Callable[[AttentionSpec], list[Array]], result: Result) -> Array:
    """Each split of the keys leaves its own row max, row sum and unnormalised result for a second kernel."""
    assert spec.gain
    raw = [Result("row", dt.float32, finish=ROW_MAX), Result("row", dt.float32, finish=ROW_SUM)]
    raw += (x._replace(dtype=dt.float32, finish=None) for x in spec.results if x.kind == "weighted")
    maxima, row_sums, *sums = kernel(spec._replace(results=tuple(raw)))
    if result.kind == "weighted":  # each column works out the shares again, so that one kernel does it all
        maxima, row_sums = (views.expanded(x[..., None], sums[0].extents) for x in (maxima, row_sums))
    row_max = reductions.max(maxima, 0)
    shares = quick.decay((maxima - where(row_max == -math.inf, 0, row_max)) * on_grid(spec.gain, {}))
    whole = reductions.sum(sums[0] * shares, 0) if result.kind == "weighted" else None
    return finished(spec, result, whole, {ROW_MAX: row_max, ROW_SUM: reductions.sum(row_sums * shares, 0)})


def _has_few_tiles(spec: AttentionSpec, heads: Index, guards: Guards, target: Target) -> bool:
    """Whether the tiles of keys, for this many heads in each sequence, would leave many SMs idle.

    Under a mask, the longest tile may take twice the mean.
    """
    batch, _, _, keys = spec.grid
    enough = target.sm_count * (3 if any((spec.mask, *spec.window)) else 1) // 2
    all_keys = keys if spec.starts[1] else batch * keys
    return guards.prefers(heads * all_keys, enough * _TILE_KEYS - 1)


def _splits_heads(spec: AttentionSpec, guards: Guards, target: Target) -> bool:
    if not (spec.side and spec.joined and spec.group > 1):
        return False
    has_few_heads = guards.at_most(spec.grid[0] * spec.grid[1], (_ENOUGH_HEADS - 1) * spec.group)
    return has_few_heads or _has_few_tiles(spec, spec.grid[1] // spec.group, guards, target)


def _by_heads(spec: AttentionSpec, operands: Sequence[Array], number: int) -> Array:
    """Computes dK or dV for each query head, and then sums over each group of heads."""
    is_summed = [result.kind != "each" and not spec.is_shared(result) for result in spec.results]
    wide = tuple(x._replace(dtype=dt.float32) if does else x for x, does in zip(spec.results, is_summed, strict=True))
    each = attention_results(spec._replace(results=wide, joined=False), operands)[number]
    if not is_summed[number]:
        return each
    groups = views.reshaped(each, (each.extents[0], each.extents[1] // spec.group, spec.group, *each.extents[2:]))
    over_heads = reductions.max if spec.results[number].kind == "max" else reductions.sum
    return casts.convert(over_heads(groups, 2), spec.results[number].dtype)


def _sequence_checks(spec: AttentionSpec) -> list[Node]:
    """The checks of the lengths, offsets and pages, as nodes of the graph."""
    givens = {B: place(spec.grid[0], 0, 2), J: place(spec.grid[3], 1, 2)}
    scalars = toposort(attention.scalars_in((spec.lengths, spec.starts, spec.pages)))
    return [on_grid(node, givens).node for node in scalars if isinstance(node, Check)]


def _prepared(recomputed: Container[Node], node: Attention, rewriter: Rewriter) -> Array:
    """For decoding, a group's heads share a tile, and a GPU splits the keys."""
    guards, target, stored = rewriter.guards, rewriter.target, rewriter.stored
    spec = attention.opened(node, guards.resolve)
    # The decode template sums in an order that depends on the batch, and that differs from the other kernels'.
    needs_same_scores = rewriter.choices.batch_invariant or rewriter.originals[node] in recomputed
    decodes = not needs_same_scores and decode.suits(spec, node.args, guards, target)
    count = attention.operand_count(spec)
    kind = DecodeAttention if decodes else Attention
    operands = [
        Array(_in_place(arg, rewriter) if decodes else _prepared_operand(spec, which, arg, rewriter))
        for which, arg in enumerate(node.args[:count])
    ]
    spec = spec._replace(block_mask=None) if decodes else spec
    used = {x.source for x in toposort(attention.scalars_in(spec)) if isinstance(x, Element)}
    sources = [viewed(arg, stored) for arg in node.args[count:] if arg in used]
    stored += [source for source in sources if cheaply_from(source, stored) is None]
    may_split = target.is_gpu and not rewriter.choices.batch_invariant
    if decodes:
        spec = spec._replace(joined=True, split_kv=decode.split_of(spec, node.args, guards, target).kernel)
    elif spec.logit and _is_decoding(spec, guards):
        spec = spec._replace(joined=True, split_kv=_splits(spec, guards, target) if may_split else 1)
    if may_split and _splits_heads(spec, guards, target):
        return _by_heads(spec, operands, node.result)
    # On the CPU, a failed check must raise before any input is written. Only a node can be ordered like that.
    checks = _sequence_checks(spec) if rewriter.graph.writes and not target.is_gpu else []

    def kernel(spec: AttentionSpec) -> list[Array]:
        return [Array(x.node.with_args([*x.node.args, *checks])) for x in attention_results(spec, operands, kind)]

    return _with_split_kv(spec, kernel, spec.results[node.result]) if spec.split_kv > 1 else kernel(spec)[node.result]


def _suits_single_pass(of_keys: Attention, guards: Guards, target: Target) -> bool:
    """Where few tiles of keys each see many queries, a kernel of its own for dQ uses more of the GPU."""
    spec = attention.opened(of_keys, guards.resolve)
    if of_keys.args[0].dtype.bits != 16 or any((*spec.lengths, *spec.starts, *spec.pages)):
        return False
    fits = all(guards.at_most(x.shape[3], _MOST_IN_SINGLE_PASS) for x in of_keys.args[:3])
    _, heads, queries, keys = spec.grid
    is_tall = not any(spec.window) and not guards.has_changed(queries, keys) and guards.prefers(keys * _TALL, queries)
    return fits and not (is_tall and _has_few_tiles(spec, heads, guards, target))


def _with_single_pass(graph: Graph, found: Sequence[Attention], context: Context) -> Graph:
    """Moves dQ into the kernel of dK, which has the same dS, wherever that leaves dQ's own kernel nothing to do."""
    guards, target = context.guards, context.target
    if not (target.has_async_mma and target.has_tma) or context.choices.batch_invariant:
        return graph

    def weighs(node: Attention, side: int, factor: int) -> bool:
        result = node.spec.results[node.result]
        return (node.spec.side, result.kind, result.factor) == (side, "weighted", factor)

    def ds_of(node: Attention) -> Hashable:
        spec = attention.opened(node, guards.resolve)
        result = spec.results[node.result]
        return node.args[:4], spec._replace(side=0, joined=False, results=()), result.value

    # A sum along a query's row needs the kernel that keeps the queries.
    staying = {x.call for x in found if not weighs(x, 0, KEY) and x.spec.results[x.result].kind != "each"}
    dks = {ds_of(x): x for x in found if weighs(x, 1, QUERY) and _suits_single_pass(x, guards, target)}
    pairs: dict[Hashable, tuple[Attention, Attention]] = {}
    for dq in (x for x in found if weighs(x, 0, KEY) and x.call not in staying):
        # The arrays that only one of the two reads, such as a descale, must be the same after this rewrite.
        dk = dks.pop(ds_of(dq), None)
        if dk and not _attentions(set(dk.args) ^ set(dq.args)):
            pairs[dq.call] = pairs[dk.call] = dq, dk

    def merged(node: Attention, rewriter: Rewriter) -> Array | None:
        original = rewriter.originals[node]
        if not isinstance(original, Attention) or original.call not in pairs:
            return None
        rebuilt = dict(zip(original.args, node.args, strict=True))
        halves = (x.with_args([rebuilt.get(arg, arg) for arg in x.args]) for x in pairs[original.call])
        of_queries, of_keys = (attention.opened(x, guards.resolve) for x in halves)
        moved = [x for x in of_queries.results if x.kind in ("weighted", "each")]
        spec = of_keys._replace(results=(*of_keys.results, *moved))
        number = node.result if node.spec.side else len(of_keys.results) + moved.index(of_queries.results[node.result])
        return attention_results(spec, list(map(Array, node.args[:4])))[number]

    return Rewriter(graph, context).apply(Attention, merged) if pairs else graph


def _attentions(roots: Iterable[Node]) -> list[Attention]:
    return [node for node in toposort(roots) if isinstance(node, Attention)]


def prepare_attention(graph: Graph, context: Context) -> Graph:
    if not (found := _attentions(graph.results)):
        return graph
    graph = _with_single_pass(graph, found, context)
    found = _attentions(graph.results)
    calls = {node.call for node in found if _serves_another_pass(node)}
    recomputed = {node for node in found if node.call in calls}
    return Rewriter(graph, context).apply(Attention, functools.partial(_prepared, recomputed))
