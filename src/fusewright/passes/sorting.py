"""Turns each sort that one kernel cannot do well into several nodes."""

import math
from collections.abc import Hashable
from typing import cast

from fusewright.fusion.layouts import in_order
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.graph import Graph, constant, filled, toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import InOrder, Node
from fusewright.ir.sorting import LONGEST_NETWORK, DigitCounts, Merge, Order, RadixPass, Select, Sort
from fusewright.ir.target import Target
from fusewright.ops import casts, indexing, keys, number, reductions, views
from fusewright.ops.array import Array
from fusewright.ops.creation import full
from fusewright.ops.sorting import first_in_order, sort_by_index
from fusewright.ops.trace import guards
from fusewright.passes.rewriting import Context, Rewriter
from fusewright.schedule.auto.tiling import power_of_two

#: Up to these lengths, a top-k is quickest as one kernel: on the CPU, and on a GPU.
_SHORT_ON_CPU, _SHORT_ON_GPU = 48, 1024
#: Up to this k, a sorting network drops elements as quickly as a radix select.
_SMALL_K = 16
#: Top-k first chooses groups if a row has this many elements for each result, or the second where a block could
#: select from the whole row. Otherwise the groups would leave most of the work.
_LEAST_PER_RESULT, _MANY_PER_RESULT = 8, 128
#: The keys that a block's registers hold for a radix select.
_SELECTED_BYTES = 128 * 1024
#: A merge searches every run for each element, so runs are few. Shorter ones than this do not fill a block.
_FEW_RUNS = 32
_SHORTEST_RUN = 1024
#: This many searches take about as long as the launches of one radix pass.
_SEARCHES_A_PASS = 2**19
#: The digits are counted by this many blocks for each SM, if each gets enough elements.
_COUNTING_BLOCKS, _LEAST_COUNTED = 4, 4096
#: The first tile of a radix pass adds up this many histograms itself.
_FEW_PARTS = 8


def _next_power_of_two(x: Index) -> int:
    """The least power of two that is not below the size hint. The plan is for sizes near it."""
    power = power_of_two(guards().value(x))
    guards().prefers(x, power)
    guards().prefers(x, power // 2)
    return power


def _last_element(dtype: dt.DType, order: Order) -> float:
    """An element that no other follows."""
    if dtype.kind == "f":
        least = casts.finfo(dtype).min if dtype is dt.float8_e4m3fn else -math.inf
        return least if order.descending else math.nan
    least, greatest = dt.limits(dtype) if order.bits == dtype.bits else (0, (1 << order.bits) - 1)
    return int(least if order.descending else greatest)


def _in_runs(x: Array, runs: Index, run: int, order: Order) -> Array:
    """Fills the last axis up to so many runs, and splits it. A stable sort leaves the filling at the end."""
    *batch, length = x.extents
    runs = guards().extent(runs)
    if guards().resolve(runs * run - length) != 0:
        last = filled(constant(_last_element(x.dtype, order), x.dtype), (*batch, runs * run))
        x = views.padded(x, [0] * x.ndim, Array(last))
    return views.reshaped(x, (*batch, runs, run))


def _whole_runs(length: Index, run: int) -> tuple[Index, bool]:
    """The number of whole runs in a row, and whether elements may be left over."""
    if guards().value(length) % run == 0:
        guards().assume_multiple(length, run)
    runs, rest = ix.divide(guards().resolve(length), run)
    return runs, rest != 0


def _joined(x: Array) -> Array:
    return views.reshaped(x, (*x.extents[:-2], x.extents[-2] * x.extents[-1]))


def _taken(x: Array, indices: Array, axis: int) -> Array:
    return indexing.gather(x, indexing.along_axis(indices, axis), indices.extents)


def _can_select(x: Array, order: Order, target: Target) -> bool:
    return target.is_gpu and guards().at_most(x.extents[-1], _SELECTED_BYTES // keys.key_dtype(order).itemsize)


def _selected(x: Array, order: Order, count: Index, target: Target) -> Array:
    """The indices of the first elements, in ascending order. So equal elements keep their order in a later sort."""
    if _can_select(x, order, target):
        return Array(Select((x.node,), (*x.extents[:-1], count), dt.int32, order))
    return sort_by_index(first_in_order(x, order, count)[1], x.extents[-1])[0]


def _by_selecting(x: Array, order: Order, count: Index, target: Target) -> tuple[Array, Array]:
    chosen = _selected(x, order, count, target)
    values, indices = first_in_order(_taken(x, chosen, x.ndim - 1), order, count)
    return values, _taken(chosen, indices, x.ndim - 1)


def _by_groups(x: Array, order: Order, count: Index, target: Target) -> tuple[Array, Array]:
    """The first k elements lie in the k groups whose own first elements come first, so only those are sorted."""
    *batch, length = x.extents
    axis, size_bits = len(batch), (_next_power_of_two(length) // _next_power_of_two(count)).bit_length() // 2
    size = 1 << size_bits
    whole, has_rest = _whole_runs(length, size)
    whole = guards().extent(whole)
    guards().at_most(count, whole)  # true of these sizes, and needed of any others that share the plan
    groups = views.reshaped(views.sliced(x, axis, 0, whole * size), (*batch, whole, size))
    firsts = reductions.min(Array(keys.key_of(groups.node, order)), -1)
    chosen = _selected(firsts, Order(False, order.bits), count, target)
    if has_rest:  # what is left over is always taken
        groups = _in_runs(x, whole + 1, size, order)
        chosen = views.concat([chosen, full((*batch, 1), number.wrap(whole), dtype=dt.int32)], axis=axis)
    places = views.expanded(views.expand_dims(chosen, -1), (*chosen.extents, size))
    values, indices = first_in_order(_joined(_taken(groups, places, axis)), order, count)
    return values, _taken(chosen, indices >> size_bits, axis) * size + (indices & size - 1)


def _by_merging(x: Array, order: Order, run: int, has_indices: bool) -> Merge:
    whole, has_rest = _whole_runs(x.extents[-1], run)
    runs = _in_runs(x, whole + has_rest, run, order)
    values, indices = (_joined(part).node for part in first_in_order(runs, order, run))
    return Merge((values, indices) if has_indices else (values,), x.extents, x.dtype, order, "values", run)


def _by_radix(x: Array, order: Order, blocks: int, has_indices: bool) -> RadixPass:
    """One kernel counts every digit. Then each digit takes one kernel, as in onesweep (Adinets and Merrill, 2022)."""
    *batch, length = x.extents
    parts = max(1, min(blocks // _next_power_of_two(ix.product(batch)), _next_power_of_two(length) // _LEAST_COUNTED))
    bins = order.digits * order.radix
    counts = Array(DigitCounts((x.node,), (*batch, parts * bins), dt.int32, order))
    if parts > _FEW_PARTS:
        counts = reductions.sum(views.reshaped(counts, (*batch, parts, bins)), -2, dtype=dt.int32)
    node = RadixPass((x.node, counts.node), x.extents, x.dtype, order, "values", 0)
    for digit in range(1, order.digits):
        args = (node, counts.node, node.sibling("indices")) if has_indices else (node, counts.node)
        node = RadixPass(args, x.extents, x.dtype, order, "values", digit)
    return node


def _long_sort(node: Sort, rewriter: Rewriter, has_indices: bool) -> Array:
    """The node's result for whole rows, on a GPU."""
    x, order = Array(node.args[0]), node.order
    length = x.extents[-1]
    run = min(max(_next_power_of_two(length) // _FEW_RUNS, _SHORTEST_RUN), LONGEST_NETWORK)
    if guards().prefers(ix.product(x.extents) * length, run * _SEARCHES_A_PASS * order.digits):
        return Array(_by_merging(x, order, run, has_indices).sibling(node.result))
    # Radix passes would move a whole sector for each element of a strided row, so such rows are transposed twice.
    is_strided = rewriter.layouts.innermost(rewriter.originals[node].args[0]) != x.ndim - 1

    def in_rows(value: Node) -> Array:
        if is_strided:
            value = in_order(value, InOrder(tuple(range(x.ndim))))
            rewriter.stored.append(value)
        return Array(value)

    last = _by_radix(in_rows(x.node), order, _COUNTING_BLOCKS * rewriter.target.sm_count, has_indices)
    return in_rows(last.sibling(node.result))


def _narrows(length: Index, count: Index, target: Target) -> bool:
    """Whether it pays to set most of a row aside before sorting."""
    at_most = guards().at_most
    if at_most(length, _SHORT_ON_GPU if target.is_gpu else _SHORT_ON_CPU):
        return False
    if target.is_gpu and at_most(length, LONGEST_NETWORK):
        return not at_most(count, _SMALL_K) and at_most(4 * count, length)
    return at_most(2 * count, length)


def _split(node: Sort, rewriter: Rewriter, has_indices: bool) -> Array | None:
    x, order, count, target = Array(node.args[0]), node.order, Array(node).extents[-1], rewriter.target
    length, result = x.extents[-1], node.result == "indices"
    if _narrows(length, count, target):
        can_select = _can_select(x, order, target)
        if guards().at_most(count * (_MANY_PER_RESULT if can_select else _LEAST_PER_RESULT), length):
            return _by_groups(x, order, count, target)[result]
        if can_select:
            return _by_selecting(x, order, count, target)[result]
    if not target.is_gpu or guards().at_most(length, LONGEST_NETWORK):
        return None
    return views.sliced(_long_sort(node, rewriter, has_indices), x.ndim - 1, 0, count)


def split_sorts(graph: Graph, context: Context) -> Graph:
    """Repeats until nothing changes, since the sorts that select groups may be long too."""
    while sorts := [node for node in toposort(graph.results) if isinstance(node, Sort)]:
        with_indices: set[Hashable] = {node.call for node in sorts if node.result == "indices"}

        def rule(node: Sort, rewriter: Rewriter, wanted: set[Hashable] = with_indices) -> Array | None:
            return _split(node, rewriter, cast(Sort, rewriter.originals[node]).call in wanted)

        before, graph = graph, Rewriter(graph, context).apply(Sort, rule)
        if graph.results == before.results:
            break
    return graph
