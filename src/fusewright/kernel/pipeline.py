"""The producer-consumer pipeline of every GPU template: a ring of stages in shared memory, ordered by mbarriers.

A stage's "full" mbarrier completes a phase when its data has landed, and its "empty" one when every consumer has
released it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fusewright.ir import dtypes as dt
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.kernel import intrinsics
from fusewright.kernel.builder import Builder
from fusewright.kernel.ir import Barrier, Element
from fusewright.kernel.logic import equal, less


class Cursor(NamedTuple):
    """A position in a ring: the stage, and the phase, which flips at each wrap. Both are variables of the kernel."""

    kb: Builder
    stages: int
    stage: Index
    phase: Index

    def advance(self) -> None:
        self.kb.assign(self.stage, self.stage + 1)
        with self.kb.when(equal(self.stage, self.stages)):
            self.kb.assign(self.stage, 0)
            self.kb.assign(self.phase, 1 - self.phase)

    def skip(self, steps: Index) -> None:
        reached = self.kb.let("reached", self.stage + steps)
        self.kb.assign(self.phase, (self.phase + reached // self.stages) % 2)
        self.kb.assign(self.stage, reached % self.stages)

    def follow(self, other: Cursor) -> None:
        self.kb.assign(self.stage, other.stage)
        self.kb.assign(self.phase, other.phase)


class Pipeline:
    def __init__(self, kb: Builder, name: str, stages: int, producer_arrivals: int, consumer_arrivals: int) -> None:
        """Initialises the mbarriers. They can be used once `warp_roles` has begun."""
        self.kb, self.name, self.stages = kb, name, stages
        self._barriers = kb.shared(f"{name}_mbarriers", dt.uint64, 2, stages)
        with kb.when(less(kb.thread, stages)):
            kb.call(intrinsics.MBARRIER_INIT, self.full(kb.thread), producer_arrivals)
            kb.call(intrinsics.MBARRIER_INIT, self.empty(kb.thread), consumer_arrivals)

    def cursor(self) -> Cursor:
        stage, phase = (self.kb.variable(f"{self.name}_{part}", 0) for part in ("stage", "phase"))
        return Cursor(self.kb, self.stages, stage, phase)

    def full(self, stage: Index) -> Element:
        return self._barriers[0, stage]

    def empty(self, stage: Index) -> Element:
        return self._barriers[1, stage]

    def acquire(self, cursor: Cursor) -> Element:
        """The producer waits until a stage is free, and gets the mbarrier on which to signal its data."""
        self.kb.call(intrinsics.MBARRIER_WAIT, self.empty(cursor.stage), 1 - cursor.phase)
        return self.full(cursor.stage)

    def drain(self, cursor: Cursor) -> None:
        """The producer waits until every stage has been released."""
        for _ in self.kb.serial("drained", self.stages):
            self.acquire(cursor)
            cursor.advance()

    def wait(self, cursor: Cursor) -> None:
        """A consumer waits for a stage's data."""
        self.kb.call(intrinsics.MBARRIER_WAIT, self.full(cursor.stage), cursor.phase)

    def release(self, stage: Index, by_each_thread: bool, after_reading_tma: bool, cluster: int = 1) -> None:
        """A consumer warp frees a stage, in each block of the cluster.

        Where only an async MMA read the stage, one lane arrives for the warp. A thread that read it arrives itself,
        since racecheck does not follow an arrival on another thread's behalf.
        """
        kb = self.kb
        if after_reading_tma:  # TMA will overwrite what this thread read
            kb.call(intrinsics.PROXY_FENCE)
        with kb.when(less(kb.lane, kb.target.warp_size if by_each_thread else cluster)):
            if cluster > 1:
                kb.call(intrinsics.MBARRIER_ARRIVE_REMOTE, self.empty(stage), kb.lane)
            else:
                kb.call(intrinsics.MBARRIER_ARRIVE, self.empty(stage))


def warp_roles(kb: Builder, is_consumer: Node, registers: tuple[int, int] | None, cluster: int = 1) -> Iterator[bool]:
    """Waits for the mbarriers, then gives True to build the consumers' code and False for the producer's.

    `registers` are the counts that a consumer thread and a producer thread get, if the producer gives some up.
    """
    kb.call(intrinsics.MBARRIER_INIT_FENCE)
    kb.emit(Barrier(cluster=cluster > 1))
    for consumes in kb.either(is_consumer):
        if registers:
            kb.call(intrinsics.SET_REGISTERS, registers[not consumes], int(consumes))
        yield consumes
