"""What the caller may ask of the automatic schedules."""

from typing import Any, NamedTuple


class Choices(NamedTuple):
    """`work`, `threads` and `blocks` scale what the heuristics would choose. Tuning tries other factors than 1."""

    batch_invariant: bool = False
    work: float = 1  # the elements that a thread takes at a time; on the CPU, those of a tile
    threads: float = 1  # the threads in a block
    blocks: float = 1  # the blocks that share a long reduction
    tile: int = 0  # the rank of a matmul's tile, where 0 is the one that the cost model finds fastest


#: The versions of a plan that are worth timing. The first is the heuristics' own.
CANDIDATES: tuple[dict[str, Any], ...] = (
    {},
    *({name: factor} for name in ("work", "threads", "blocks") for factor in (0.5, 2)),
    {"work": 2, "threads": 0.5},
    {"work": 0.5, "threads": 2},
    *({"tile": rank} for rank in range(1, 6)),
)
