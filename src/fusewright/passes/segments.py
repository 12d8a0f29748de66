"""Prepares each segmented reduction, so that no segment's length can serialise it.

The rows are cut into chunks at fixed positions. Each chunk that lies inside one segment is reduced beforehand, and so
is each chunk of those partial results. A segment then reads fewer than two chunks from each level.
"""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.guards import Guards
from fusewright.ir.nodes import Cast, Elementwise, Gather, Node, View
from fusewright.ir.scatter import ScatterReduce, SegmentReduce
from fusewright.ops import casts, scatter
from fusewright.ops.array import Array
from fusewright.ops.creation import iota
from fusewright.ops.elementwise import where
from fusewright.passes.rewriting import Rewriter

#: The rows in a chunk. A short one bounds a thread's work best, so we take the first for which two levels are enough.
_GPU_CHUNK_ROWS, _CPU_CHUNK_ROWS = (32, 64, 128), (1024,)
#: The last level has at most this many chunks' worth of rows.
_LAST_CHUNKS = 8


def _regathered(values: Node, guards: Guards) -> Iterator[Node]:
    """The computed arrays whose elements the values gather several times each. They are better computed once."""
    found = [values]
    for node in found:
        if isinstance(node, Gather):
            source = node.args[0]
            while isinstance(source, View) or (isinstance(source, Cast) and dt.is_narrow(source.args[0].dtype)):
                source = source.args[0]
            if isinstance(source, Elementwise) and guards.prefers(2 * ix.product(source.shape), ix.product(node.shape)):
                yield source
            elif source not in found:
                found.append(source)
        elif isinstance(node, Elementwise | View):
            found += (arg for arg in dict.fromkeys(node.args) if arg not in found)


def must_be_serial(node: ScatterReduce | SegmentReduce, rewriter: Rewriter) -> bool:
    """Whether a target's bits may depend only on its own values."""
    return rewriter.choices.batch_invariant and node.dtype.kind == "f" and node.mode in ("add", "multiply")


def split(totals: Array, rewriter: Rewriter, keys: Array | None = None) -> Array:
    """Gives a segmented reduction its partial results. Sorted `keys`, one for each segment's rows, spare a search."""
    node, guards = totals.node, rewriter.guards
    if not isinstance(node, SegmentReduce):
        return totals
    values, starts, ends = node.args
    rewriter.stored += _regathered(values, guards)
    if must_be_serial(node, rewriter):
        return Array(SegmentReduce(node.args, node.shape, node.dtype, node.mode, 0, True))
    outer, rows, inner = values.shape
    *shorter, longest = _GPU_CHUNK_ROWS if rewriter.target.is_gpu else _CPU_CHUNK_ROWS
    chunk = next((size for size in shorter if guards.prefers(rows, _LAST_CHUNKS * size**3)), longest)
    levels, span = [values], 1
    while not guards.prefers(rows // span, _LAST_CHUNKS * chunk) and guards.at_most(span * chunk, rows):
        span *= chunk
        count = guards.extent(rows // span)
        number = casts.convert(iota((count,), 0), dt.int32)
        first, last = number * span, number * span + (span - 1)
        if keys is None:
            is_needed = last < scatter.rows_at(Array(ends), scatter.segment_of(first, Array(starts)))
        else:
            is_needed = scatter.rows_at(keys, first) == scatter.rows_at(keys, last)
        bounds = (number * chunk).node, (where(is_needed, number + 1, number) * chunk).node
        levels.append(SegmentReduce((levels[-1], *bounds), (outer, count, inner), node.dtype, node.mode, 0, False))
    return Array(SegmentReduce((*node.args, *levels[1:]), node.shape, node.dtype, node.mode, chunk, False))
