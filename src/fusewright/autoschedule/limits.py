"""How much of a reduction's data a GPU keeps on chip, so that a second pass over it is cheap."""

from __future__ import annotations

import math

from fusewright.ir.target import MOST_BLOCKS_IN_CLUSTER, Target

#: The longest reductions that a block's registers hold.
IN_REGISTERS = {"rows": 8192, "columns": 512}
#: Three blocks that keep this much share a processor, so that one loads while the others compute.
BLOCK_BYTES = 64 * 1024
CLUSTER_BYTES = BLOCK_BYTES * MOST_BLOCKS_IN_CLUSTER


def cluster_for(total: int, tiles: int, target: Target, spread: float = 1) -> int | None:
    """The blocks whose shared memory should hold each of some tiles of `total` bytes; None to read them twice."""
    to_fill = min(math.ceil(2 * target.processors / tiles), 4 * total // BLOCK_BYTES)
    wanted = max(math.ceil(total * spread / BLOCK_BYTES), to_fill)
    blocks = min(wanted, MOST_BLOCKS_IN_CLUSTER if target.has_clusters else 1)
    is_idle = total > blocks * BLOCK_BYTES and 2 * blocks * tiles < target.processors
    return None if total > blocks * 0.8 * target.shared_bytes or is_idle else blocks
