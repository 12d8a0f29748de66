"""What the caller may ask of the automatic schedules."""

from __future__ import annotations

from typing import NamedTuple


class Choices(NamedTuple):
    """The factors scale what the heuristics would choose. Tuning tries others than 1."""

    batch_invariant: bool = False
    work: float = 1  # for each thread at a time; on the CPU, for each tile
    threads: float = 1  # in a block
    blocks: float = 1  # that share a long reduction
    tile: int = 0  # a matmul's, counted from the one that looks quickest
