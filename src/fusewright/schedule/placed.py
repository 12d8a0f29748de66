"""What the verifier gives out: stages with flat addresses in terms of the loop variables."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer, Space, dense_strides
from fusewright.ir.graph import Node, toposort
from fusewright.ir.index import Index
from fusewright.ir.target import Target
from fusewright.schedule.nest import THREADS, Loop
from fusewright.schedule.stage import Stage


class Exchange(NamedTuple):
    """One round of an all-reduce through shared memory. `slots` is [elements, parts, groups] in each block."""

    slots: Buffer
    part: Index  # which of its reduction's partial results a thread holds
    parts: int
    group: Index  # which of the block's independent reductions it takes part in
    replicas: tuple[Index, ...]  # these are 0 in the one thread that writes each slot


class AllReduce(NamedTuple):
    """Shuffles combine `lanes` neighbouring threads, and each exchange then combines what is left."""

    lanes: int = 1
    exchanges: tuple[Exchange, ...] = ()


def plan_all_reduce(totals: Buffer, across: set[str], parallel: Mapping[str, Index], warp: int) -> AllReduce:
    extents = {binding: ix.evaluate(parallel.get(binding, 1), {}) for binding in (*THREADS, "cluster")}
    threads = {binding: ix.variable(name, extents[binding]) for binding, name in THREADS.items()}
    lanes = math.gcd(extents["thread.x"], warp) if "thread.x" in across else 1
    part: Index = 0
    group: Index = 0
    parts = groups = 1
    for binding in reversed(THREADS):
        step = lanes if binding == "thread.x" else 1
        position, count = threads[binding] // step, extents[binding] // step
        if binding in across:
            part, parts = part * count + position, parts * count
        else:
            group, groups = group * count + position, groups * count

    def slots(count: int, space: Space) -> Buffer:
        shape = (totals.size, count, groups)
        return Buffer(f"{totals.name}_{space}", totals.dtype, shape, dense_strides(shape), space=space)

    exchanges = []
    if parts > 1:
        exchanges.append(Exchange(slots(parts, "shared"), part, parts, group, (threads["thread.x"] % lanes,)))
    if "cluster" in across:
        together = tuple(threads[binding] for binding in THREADS if binding in across)
        exchanges.append(Exchange(slots(1, "cluster"), 0, extents["cluster"], group, together))
    return AllReduce(lanes, tuple(exchanges))


@dataclass(frozen=True)
class Placed:
    """One loop nest. `dest` is a read of the element that it writes, or with `reduces`, accumulates into.

    `loops` are those that it runs itself: its threads and blocks are the kernel's. Each of `guests` runs
    inside so many of them. With `running`, a reduction accumulates there, and rounds to `dest` at the end.
    """

    stage: Stage
    loops: tuple[Loop, ...]
    masks: tuple[Index, ...]
    dest: Node
    value: Node
    predicate: Node | None = None
    reduces: AllReduce | None = None
    guests: tuple[tuple[int, Placed], ...] = ()
    running: Buffer | None = None

    @property
    def reads(self) -> list[Node]:
        roots = [self.value, *self.dest.args, *([self.predicate] if self.predicate else [])]
        return [node for node in toposort(roots) if node.op == "read"]


def in_order(stages: Sequence[Placed]) -> Iterator[Placed]:
    """With their guests, in the order in which they first run."""
    for placed in stages:
        yield from in_order([guest for _, guest in placed.guests])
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
