"""How much of a reduction's data a GPU keeps on chip, so that a second pass over it is cheap."""

import math

from fusewright.ir.target import MOST_BLOCKS_IN_CLUSTER, Target

#: The longest reductions that a block's registers hold.
IN_REGISTERS = {"rows": 8192, "columns": 512}
#: Three blocks that keep this much share an SM, so that one loads while the others compute.
BLOCK_BYTES = 64 * 1024
CLUSTER_BYTES = BLOCK_BYTES * MOST_BLOCKS_IN_CLUSTER
#: An element that takes this many instructions is worth keeping, in place of its operands.
EXPENSIVE = 16


def cluster_for(total: int, tiles: int, target: Target, access: int, spread: float = 1) -> int | None:
    """The size of the cluster whose shared memory should hold each tile of `total` bytes, or None to read it twice.

    A block that has an SM to itself cannot overlap its work with another's loads. That costs more than a second read
    if each `access` is only a few bytes, or if the last wave of such blocks leaves most SMs idle. Accesses below 4
    bytes take so many instructions that only small blocks are worth it, and large clusters only over many waves.
    """
    if access < 4:
        if total > (6 if tiles >= 3 * target.sm_count else 2) * BLOCK_BYTES:
            return None
        spread *= 2
    to_fill = min(math.ceil(2 * target.sm_count / tiles), 4 * total // BLOCK_BYTES)
    wanted = max(math.ceil(total * spread / BLOCK_BYTES), to_fill)
    blocks = min(wanted, MOST_BLOCKS_IN_CLUSTER if target.has_clusters else 1)
    each = total / blocks
    if each <= 1.125 * BLOCK_BYTES:
        return blocks
    waves = tiles * blocks / (0.9 * target.sm_count * max(1, target.shared_bytes // each))
    fits = each <= (0.45 if access < 8 else 0.8) * target.shared_bytes
    return blocks if fits and (waves > 2 or waves > 0.75 * math.ceil(waves)) else None
