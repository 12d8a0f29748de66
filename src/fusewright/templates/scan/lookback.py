"""Scans across a warp's lanes, and across blocks by a decoupled look-back whose tree is fixed.

Merrill and Garland's look-back stops at the first tile that has finished, so timing decides the order of its sums.
Here the tiles are the leaves of a tree. Each tile publishes its total, and the last tile under a node publishes that
node's. A tile's prefix combines the earlier siblings of each of its ancestors. No total depends on a prefix, so the
longest chain of waits is the height of the tree.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir.dtypes import DType
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Bitcast, Node
from fusewright.ir.scan import ScanSpec
from fusewright.ir.target import LINE_BYTES
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element
from fusewright.kernel.logic import all_of, at_most, equal, less
from fusewright.ops.casts import cast
from fusewright.ops.pointwise import mapped
from fusewright.templates.scan.config import words
from fusewright.templates.scan.problem import Tuples, combined

#: Each 64-bit entry has a word of data below this flag. One access moves both, so no fence is needed.
_WORD_BITS = constant(32, dt.uint64)
_READY = constant(1 << 32, dt.uint64)


class Lanes(NamedTuple):
    """Groups of `size` lanes of a warp, which lie `stride` apart. This thread has `rank` in its group."""

    kb: Builder
    rank: Index
    size: int
    stride: int = 1

    def of_rank(self, values: Sequence[Node], rank: Index) -> list[Node]:
        """The tuple that another lane of the group holds. A rank outside the group gives any lane's."""
        kb, warp_size = self.kb, self.kb.target.warp_size
        if self.size == 1:
            return kb.evaluate("own", values)
        lane = (kb.lane + (rank - self.rank) * self.stride + warp_size) % warp_size
        return kb.evaluate("shuffled", [kb.apply(intrinsics.FROM_LANE, value, lane) for value in values])

    def scanned(self, spec: ScanSpec, values: Sequence[Node]) -> list[Node]:
        """The combination of this lane's tuple with those of lower rank, by Kogge and Stone's network."""
        found = list(values)
        for gap in (1 << bit for bit in range((self.size - 1).bit_length())):
            earlier = self.of_rank(found, self.rank - gap)
            found = self.kb.evaluate("scanned", combined(spec, earlier, found, at_most(gap, self.rank)))
        return found


def _entries(values: Sequence[Node]) -> Iterator[Node]:
    for value in values:
        bits = cast(Bitcast((value,), (), dt.unsigned(value.dtype.bits)), dt.uint64)
        halves = [bits, mapped("bitwise_right_shift", bits, _WORD_BITS)][: words([value.dtype])]
        yield from (mapped("bitwise_or", cast(cast(half, dt.uint32), dt.uint64), _READY) for half in halves)


def _from_entries(entries: Iterator[Node], dtype: DType) -> Node:
    bits = cast(cast(next(entries), dt.uint32), dt.uint64)
    if words([dtype]) > 1:
        bits = mapped("bitwise_or", bits, mapped("bitwise_left_shift", next(entries), _WORD_BITS))
    return Bitcast((cast(bits, dt.unsigned(dtype.bits)),), (), dtype)


class LookBack:
    """The trees of `strips` groups of `sequences`, which each have `steps` tiles. A node has `radix` children."""

    def __init__(self, kb: Builder, spec: ScanSpec, strips: Index, steps: Index, sequences: int, radix: int) -> None:
        self.kb, self.spec, self.sequences, self.radix = kb, spec, sequences, radix
        self.words, nodes = words(spec.dtypes), steps + steps // (radix - 1)
        self.steps, self.nodes = kb.parameter("leaves", steps), kb.parameter("nodes", nodes)
        # The counter and each node have cache lines of their own, or the polls would hold up each other and the stores.
        self.pitch = max(self.words * sequences, LINE_BYTES // dt.uint64.itemsize)
        self.scratch = kb.scratch(dt.uint64, (1 + strips * nodes) * self.pitch)

    def next_tile(self) -> Index:
        """Tiles are numbered as their blocks start, so a block waits only for blocks that are running or done."""
        kb = self.kb
        ticket = kb.shared("ticket", dt.int32, 1)[0]
        with kb.when(equal(kb.thread, 0)):
            drawn = kb.value("drawn", kb.apply(intrinsics.FETCH_ADD, self.scratch[0], constant(1, dt.uint64)))
            kb.store(ticket, cast(drawn, dt.int32))
        kb.barrier()
        return kb.let("tile", ticket, bound=2**31)

    def _places(self, strip: Index, node: Index, sequence: Index) -> list[Element]:
        first = (1 + strip * self.nodes + node) * self.pitch + sequence
        return [self.scratch[first + word * self.sequences] for word in range(self.words)]

    def _publish(self, places: Sequence[Element], values: Sequence[Node]) -> None:
        for place, entry in zip(places, _entries(self.kb.evaluate("published", values)), strict=True):
            self.kb.call(intrinsics.STORE_RELAXED, place, entry)

    def _wait_for(self, places: Sequence[Element]) -> list[Node]:
        kb = self.kb
        entries = Tuples(kb, "entry", [dt.uint64] * self.words, 1)
        with kb.loop():
            entries[0] = [kb.apply(intrinsics.LOAD_RELAXED, place) for place in places]
            kb.break_if(all_of(*(mapped("less_equal", _READY, entry) for entry in entries[0])))
            kb.call(intrinsics.SPIN)
        each = iter(entries[0])
        return kb.evaluate("sibling", [_from_entries(each, dtype) for dtype in self.spec.dtypes])

    def prefix(self, strip: Index, step: Index, sequence: Index, lanes: Lanes, total: Sequence[Node]) -> list[Element]:
        """Publishes a tile's total, and gives that of the tiles before it, if there are any.

        `radix` lanes work on each sequence. A tree's nodes are stored level by level, from the leaves.
        """
        kb, spec, radix = self.kb, self.spec, self.radix
        prefix, has_prefix = Tuples(kb, "prefix", spec.dtypes, 1).zeroed(), kb.variable("has_prefix", 0)
        start, count, node = (kb.variable(*x) for x in (("level_start", 0), ("level_size", self.steps), ("node", step)))
        is_last = kb.variable("is_last_leaf", 1)  # under the node
        with kb.when(equal(lanes.rank, 0)):
            self._publish(self._places(strip, node, sequence), total)
        with kb.loop(less(0, node)):
            earlier = kb.let("earlier_siblings", kb.scalar(node), bound=2**31) % radix
            with kb.when(less(0, earlier)):
                sibling = start + node - earlier + kb.let("sibling_rank", kb.minimum(lanes.rank, earlier - 1))
                totals = lanes.scanned(spec, self._wait_for(self._places(strip, sibling, sequence)))
                siblings = lanes.of_rank(totals, earlier - 1)
                for is_known in kb.either(less(0, has_prefix)):
                    prefix[0] = combined(spec, siblings, prefix[0]) if is_known else siblings
                kb.assign(has_prefix, 1)
            kb.assign(is_last, kb.select(equal(earlier, radix - 1), is_last, 0))
            kb.assign_all((start, count, node), (start + count, count // radix, node // radix))
            with kb.when(all_of(less(0, is_last), equal(lanes.rank, 0))):
                self._publish(self._places(strip, start + node, sequence), combined(spec, prefix[0], total))
        return prefix[0]
