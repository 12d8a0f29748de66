"""What the caller may ask of the automatic schedules."""

from __future__ import annotations

from typing import Any, NamedTuple


class Choices(NamedTuple):
    """The factors scale what the heuristics would choose. Tuning tries others than 1."""

    batch_invariant: bool = False
    work: float = 1  # for each thread at a time; on the CPU, for each tile
    threads: float = 1  # in a block
    blocks: float = 1  # that share a long reduction
    tile: int = 0  # a matmul's, counted from the one that looks quickest


#: The versions of a plan that are worth timing. The first is the heuristics' own.
CANDIDATES: tuple[dict[str, Any], ...] = (
    {},
    *({name: factor} for name in ("work", "threads", "blocks") for factor in (0.5, 2)),
    {"work": 2, "threads": 0.5},
    {"work": 0.5, "threads": 2},
    *({"tile": rank} for rank in range(1, 6)),
)
