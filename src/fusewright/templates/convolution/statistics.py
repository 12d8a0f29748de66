"""Reductions of an epilogue's values to one for each channel, such as a batch norm's statistics and its backward sums.

A thread always has the same channels, so it keeps their totals in registers. Each block leaves one partial result.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, cast

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Map, Node, Pack
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element, read_at
from fusewright.kernel.logic import all_of, equal, less
from fusewright.ops.online import MOMENTS
from fusewright.ops.pointwise import PRIMITIVES, mapped
from fusewright.ops.quick import ROUGH
from fusewright.templates.scalars import Output, with_host_addresses

_ONE, _INVERSE = constant(1, dt.float32), ROUGH[PRIMITIVES["reciprocal"]]


class Share(NamedTuple):
    """A thread's place among the `threads` of a block that have the same channels."""

    rank: Index
    threads: int
    distance: int  # between the threads of adjacent ranks
    first_channel: Index
    channels: int
    is_active: Node


class Statistic:
    """One reduction. An epilogue stores its `term`, and then `add` takes that vector."""

    def __init__(self, kb: Builder, output: Output, width: int) -> None:
        assert output.partial
        self.kb, self.output, self.spec, self.width = kb, output, output.partial, width
        self.is_moments = self.spec.combine is MOMENTS
        value = output.value.args[1] if self.is_moments else output.value
        self.values, self.totals = (kb.registers(name, value.dtype, width) for name in ("terms", "channel_totals"))
        self.term = Output(self.values[ix.variable("lane", width)], value)
        kb.fill(self.totals, 0.0 if self.is_moments else self.spec.identity)
        if self.is_moments:
            self.squares, self.counts = (
                kb.registers("squares", dt.float32, width),
                kb.registers("counts", dt.float32, 2),
            )
            kb.fill(self.squares, 0.0)
            kb.fill(self.counts, 0.0)

    def _joined(self, a: Node, b: Node) -> Node:
        return Map((a, b), (), a.dtype, self.spec.combine)

    def add(self) -> None:
        kb = self.kb
        if self.is_moments:
            self._add_squares()
        for i in kb.unroll("i", self.width):
            total, value = self.totals[i], self.values[i]
            kb.store(total, mapped("add", total, value) if self.is_moments else self._joined(total, value))

    def _add_squares(self) -> None:
        """Welford's update, with the mean so far as the sum times the count's reciprocal."""
        kb, count, inverse = self.kb, self.counts[0], self.counts[1]
        new_inverse = kb.value("new_inverse", Map((mapped("add", count, _ONE),), (), dt.float32, _INVERSE))
        share = kb.value("share", mapped("multiply", count, new_inverse))
        for i in kb.unroll("i", self.width):
            deviation = mapped("fma", mapped("negative", self.totals[i]), inverse, self.values[i])
            kb.store(self.squares[i], mapped("fma", mapped("multiply", deviation, share), deviation, self.squares[i]))
        kb.update(count, "add", _ONE)
        kb.store(inverse, new_inverse)

    def result(self, lane: Index) -> Node:
        total = self.totals[lane]
        if not self.is_moments:
            return total
        squares = mapped("add", self.squares[lane], mapped("subtract", total, total))  # NaN if a value is not finite
        return Pack((self.counts[0], total, squares), (), self.output.value.dtype)

    def _tree(self, shared: Buffer, share: Share) -> None:
        """Combines the threads' totals in a fixed order."""
        kb = self.kb
        for level in reversed(range((share.threads - 1).bit_length())):
            kb.barrier()
            with kb.when(all_of(share.is_active, less(share.rank, min(1 << level, share.threads - (1 << level))))):
                for i in kb.serial("i", share.channels):
                    own, other = shared[i, kb.thread], shared[i, kb.thread + (share.distance << level)]
                    kb.store(own, self._joined(own, other))

    def store(self, share: Share, part: Index) -> None:
        """Leaves the block's result. It takes over the shared memory, so it comes last in a kernel."""
        kb, results = self.kb, [self.result(lane) for lane in range(self.width)]
        if share.channels == 1:  # the lanes are columns
            results = [functools.reduce(self._joined, results)]
        kb.barrier()
        kb.shared_bytes = 0
        shared = kb.shared("block_totals", self.output.value.dtype, share.channels, kb.threads)
        for number, result in enumerate(results):
            kb.store(shared[number, kb.thread], result)
        self._tree(shared, share)
        (dest,) = with_host_addresses(kb, [self.output.dest])
        with kb.when(all_of(share.is_active, equal(share.rank, 0))):
            for i in kb.serial("i", share.channels):
                at = {"part": part, "channel": share.first_channel + i}
                kb.store(read_at(cast(Element, dest), at), shared[i, kb.thread])
