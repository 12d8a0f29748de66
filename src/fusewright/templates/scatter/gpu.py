"""A scatter to few targets on a GPU. Each warp has its own bins in shared memory, so floats need no atomics.

The lanes that have the same key combine their values in a fixed tree, and the first of them updates the bin.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.backends.generate import code_generator
from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.code import KernelCode
from fusewright.ir.graph import constant
from fusewright.ir.index import Index
from fusewright.ir.nodes import Cast, Node
from fusewright.ir.scalars import Accumulator
from fusewright.ir.scatter import identity
from fusewright.ir.target import Target
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Element
from fusewright.kernel.logic import all_of, equal, less, where
from fusewright.ops.pointwise import mapped
from fusewright.templates.epilogue import store_element
from fusewright.templates.interface import Configured
from fusewright.templates.scalars import outputs_for, with_host_addresses
from fusewright.templates.scatter.problem import MOST_BIN_BYTES, Bins

#: The values that a lane has in flight.
_BATCH = 8
#: The warps in a block, if their bins fit.
_MOST_WARPS = 4


def _lowest_bit(kb: Builder, mask: Node) -> Node:
    """Its position, or the number of bits if there is none."""
    below = mapped("bitwise_and", mapped("bitwise_invert", mask), mapped("subtract", mask, constant(1, mask.dtype)))
    return kb.apply(intrinsics.POPCOUNT, below, dtype=dt.int32)


def _combine_peers(kb: Builder, mode: str, total: Element, peers: Node) -> None:
    """Adds the values of each lane's later peers to its own. The links between them double in length at each step."""
    size, dtype = kb.target.warp_size, peers.dtype
    later = mapped(
        "bitwise_left_shift", constant(dt.limits(dtype)[1] - 1, dtype), Cast((kb.scalar(kb.lane),), (), dtype)
    )
    link = kb.variable("link", _lowest_bit(kb, mapped("bitwise_and", peers, later)))
    with kb.loop():
        is_linked = kb.value("is_linked", less(link, size))
        kb.break_if(mapped("equal", kb.apply(intrinsics.BALLOT, is_linked, dtype=dtype), constant(0, dtype)))
        source = kb.let("source", kb.select(is_linked, link, kb.lane))
        other = kb.value("other", kb.apply(intrinsics.FROM_LANE, total, source))
        kb.store(total, where(is_linked, mapped(mode, total, other), total))
        kb.assign(link, kb.apply(intrinsics.FROM_LANE, link, source))


@dataclass(frozen=True)
class BinKernel(Configured):
    problem: Bins
    room: int  # for one warp's bins

    @property
    def pattern(self) -> str:
        return "bins in shared memory, a warp for each row"

    def _update(self, kb: Builder, total: Element, key: Index, value: Element, is_wanted: Node) -> None:
        """Combines each lane's value with the total of its key."""
        mode = self.problem.mode
        if mode == "add" and value.dtype is dt.int32:  # such a sum is the same in any order
            with kb.when(is_wanted):
                kb.value("old", kb.apply(intrinsics.FETCH_ADD, total, value))
            return
        mask = dt.unsigned(self.target.warp_size)
        peers = kb.value("peers", kb.apply(intrinsics.MATCH, self.room.bit_length(), key, dtype=mask))
        _combine_peers(kb, mode, value, peers)
        with kb.when(all_of(is_wanted, equal(kb.let("leader", _lowest_bit(kb, peers)), kb.lane))):
            kb.update(total, mode, value)
        kb.call(intrinsics.WARP_BARRIER)

    def build(self, name: str) -> KernelCode:
        problem, size, dtype = self.problem, self.target.warp_size, self.problem.value.dtype
        warps = min(_MOST_WARPS, MOST_BIN_BYTES // (self.room * dtype.itemsize))
        kb = Builder(self.target, problem.wide_index, warps * size)
        key, value = with_host_addresses(kb, [problem.key, problem.value])
        outputs = outputs_for(kb, problem.outputs)
        elements, bins = kb.parameter("elements", problem.elements), kb.parameter("bins", problem.bins)
        totals = kb.shared("totals", dtype, warps, self.room)
        row = kb.let("own_row", kb.block * warps + kb.warp)
        with kb.when(less(row, kb.parameter("rows", problem.rows))):
            kb.define("row", row)
            for i in kb.stepping("i", kb.lane, bins, size):
                kb.store(totals[kb.warp, i], identity(problem.mode, dtype))
            kb.call(intrinsics.WARP_BARRIER)
            for first in kb.stepping("first", 0, elements, _BATCH * size):
                keys, values = kb.registers("keys", dt.int32, _BATCH), kb.registers("values", dtype, _BATCH)
                for step in kb.unroll("step", _BATCH):
                    element = first + step * size + kb.lane
                    kb.define("element", kb.minimum(element, elements - 1))
                    kb.store(keys[step], kb.select(less(element, elements), key, bins))
                    kb.store(values[step], value)
                for step in kb.unroll("step", _BATCH):
                    own = kb.let("key", keys[step], bound=self.room + 1)
                    self._update(kb, totals[kb.warp, own], own, values[step], less(own, bins))
            kb.call(intrinsics.WARP_BARRIER)
            for i in kb.stepping("i", kb.lane, bins, size):
                kb.define("bin", i)
                store_element(kb, outputs, {Accumulator((), (), dtype, 0): totals[kb.warp, i]})
        return code_generator(self.target).generate(kb.program(ix.ceil_div(problem.rows, warps), resident=1), name)


def configurations(problem: Bins, target: Target) -> list[BinKernel]:
    room = 1 << (problem.guards.value(problem.bins) - 1).bit_length()
    problem.guards.at_most(problem.bins, room)
    return [BinKernel(problem, target, room)]
