"""The verifier's output: stages with flat addresses in terms of the loop variables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fusewright.ir.buffer import Buffer
from fusewright.ir.graph import toposort
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read
from fusewright.ir.target import Target
from fusewright.schedule.allreduce import AllReduce
from fusewright.schedule.nest import Loop
from fusewright.schedule.stage import Stage


@dataclass(frozen=True)
class Placed:
    """One loop nest. `dest` is a read of the element that it writes or, with `reduces`, accumulates into.

    `loops` are those that it runs itself: its threads and blocks are the kernel's. Each of `attached` is a stage that
    runs inside the given number of them. With `running`, a reduction accumulates in that wider buffer, and rounds to
    `dest` at the end. A reduction that `spans` some of its enclosing loops starts before them, and ends after them.
    """

    stage: Stage
    loops: tuple[Loop, ...]
    masks: tuple[Index, ...]
    dest: Read[Buffer]
    value: Node
    predicate: Node | None = None
    reduces: AllReduce | None = None
    attached: tuple[tuple[int, Placed], ...] = ()
    running: Buffer | None = None
    spans: int = 0

    @property
    def reads(self) -> list[Read[Buffer]]:
        roots = [self.value, *self.dest.args, *([self.predicate] if self.predicate else [])]
        return [node for node in toposort(roots) if isinstance(node, Read)]


def in_order(stages: Sequence[Placed]) -> Iterator[Placed]:
    """The stages and those inside their loops, in the order in which they first run."""
    for placed in stages:
        yield from in_order([inner for _, inner in placed.attached])
        yield placed


@dataclass(frozen=True)
class Verified:
    """One kernel. It is the only thing that lowering accepts."""

    stages: tuple[Placed, ...]
    parallel: Mapping[str, Index]  # the extent of each parallel binding in use
    target: Target
    wide_index: bool
    memories: Mapping[Stage, tuple[str, Index]]  # where each stage's results are, and how many elements
    contended: Mapping[str, str]  # arrays that one thread reads and another overwrites: the memory between them
    usual_blocks: int | None  # at the size hints, if the schedule chose one of the grid's lengths
