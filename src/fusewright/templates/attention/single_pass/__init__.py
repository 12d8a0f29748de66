"""The backward pass in one kernel, with five matmuls: the dK/dV kernel, whose steps also multiply dS by K.

That gives one term of a tile of dQ. The terms are added in the order of the keys, so the bits never vary. Blocks draw
their tiles of keys from a counter in that order too, so none waits for a block that has not started.
"""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.ir import dtypes as dt
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.kernel import intrinsics
from fusewright.kernel.ir import Program
from fusewright.kernel.logic import at_most, equal, less
from fusewright.kernel.pipeline import warp_roles
from fusewright.kernel.tma import StridedArray
from fusewright.templates.attention.config import TileConfig, register_budgets
from fusewright.templates.attention.pipelines import Pipelines
from fusewright.templates.attention.scheduler import TileScheduler
from fusewright.templates.attention.single_pass.consumer import SinglePassConsumer
from fusewright.templates.attention.single_pass.dq import DqSums
from fusewright.templates.attention.single_pass.producer import SinglePassProducer


def program(
    scheduler: TileScheduler,
    tile: TileConfig,
    arrays: Mapping[int, StridedArray],
    staged: Mapping[Node, StridedArray],
    blocks: Index,
) -> Program:
    """The warps after the producer each empty one stage of dQ."""
    kb = scheduler.kb
    sums, pipelines = DqSums(scheduler, tile), Pipelines(kb, scheduler.problem, tile, staged)
    drawn = kb.shared("first_tile", dt.int32, 1)[0]
    with kb.when(equal(kb.thread, 0)):
        kb.store(drawn, kb.apply(intrinsics.ATOMIC_INCREMENT, sums.counter, dtype=dt.int32))
    for consumes in warp_roles(kb, at_most(kb.warp, tile.warps - 1), register_budgets(scheduler.problem, tile)):
        first = kb.let("first", kb.apply(intrinsics.UNIFORM, drawn))
        if consumes:
            with kb.when(less(first, kb.parameter("tiles", scheduler.count))):
                SinglePassConsumer(scheduler, pipelines, kb.let("consumer_warp", kb.warp, tile.warps), sums).run()
            continue
        for produces in kb.either(equal(kb.warp, tile.warps)):
            if produces:
                SinglePassProducer(scheduler, pipelines, arrays, sums).run(first, 0, sums.counter)
            else:
                with kb.when(at_most(kb.warp, tile.warps + tile.dq_stages)):
                    sums.accumulate(kb.let("dq_stage", kb.warp - tile.warps - 1, tile.dq_stages))
    return kb.program(blocks, failure_flag=sums.failure_flag)
