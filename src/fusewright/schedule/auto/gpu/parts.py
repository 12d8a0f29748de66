"""A reduction that reads its elements once, split across as many blocks as it takes to keep the GPU busy."""

from fusewright.ir import index as ix
from fusewright.ir.index import Index
from fusewright.ir.target import BUSY_THREADS, MOST_BLOCKS_IN_CLUSTER
from fusewright.schedule.auto import tiling
from fusewright.schedule.auto.caches import Caches
from fusewright.schedule.auto.dims import size
from fusewright.schedule.auto.domain import Domain
from fusewright.schedule.auto.gpu import sizes
from fusewright.schedule.auto.tiling import Cut, Groups, ceil_div, evenly, power_of_two

#: A reduction of up to this many iterations is over before a second kernel could start.
_FEW_STEPS = 4
#: A reduction that also stores its elements runs in this many waves, if each block still has this many iterations.
_WAVES, _WAVE_STEPS = 4, 16


def count_parts(domain: Domain, length: Index, tiles: Index, threads: int, down: int, unroll: int) -> int:
    """How many blocks share a reduction. Each has `threads`, of which `down` each take `unroll` elements at a time."""
    busy = int(domain.target.sm_count * BUSY_THREADS * domain.choices.blocks) // threads
    steps = ix.ceil_div(length, down * unroll)
    if domain.guards.prefers(steps, _FEW_STEPS):
        return 1
    parts = max(1, busy // domain.about(tiles, busy))
    if any(stage.role == "store" for stage in domain.element_stages):
        # Its blocks have more work, and less alike. Several waves of them even that out.
        parts *= 1 if domain.guards.prefers(steps, _WAVES * parts * _WAVE_STEPS) else _WAVES
    parts = min(parts, domain.about(steps, 2 * parts) // 2) or 1
    while not domain.guards.prefers(steps, parts * (sizes.LONGEST_RUN // unroll)):
        parts *= 2
    return parts


def is_a_cluster(domain: Domain, parts: int) -> bool:
    return parts <= MOST_BLOCKS_IN_CLUSTER and domain.target.has_clusters and not domain.choices.batch_invariant


def finishing(domain: Domain, results: Index, parts: int, side_by_side: bool) -> list[Cut]:
    """The tile of the second kernel, which is so short that its time is the latency of its consecutive loads."""
    warp = domain.target.warp_size
    many = warp * domain.target.sm_count
    count = domain.about(results, many)
    across = min(power_of_two(count), warp if count == many else 8) if side_by_side else 1
    down = min(power_of_two(parts / 8), 512 // across)
    return [
        Cut("results", "block.x"),
        Cut("results", "thread.z", max(1, min(128 // (across * down), power_of_two(count / across)))),
        Cut("results", "thread.x", across),
        Cut("parts", "serial"),
        Cut("parts", "unroll", evenly(ceil_div(parts, down), 16)),
        Cut("parts", "thread.y", down),
    ]


def stream(
    domain: Domain, before: list[Cut], parts: int, after: list[Cut], groups: Groups | None = None, aligned: int = 1
) -> None:
    """Tiles the stages by `before`, a serial loop that they all share, the parts, and `after`.

    A few parts form a cluster. More than that leave their partial results to a second kernel.
    """
    caches, walk = Caches(domain), Cut("inner", "serial", aligned=aligned)
    if len(domain.element_stages) > 1:
        caches.keep(caches.streams() + [node for node in caches.shared(least_cost=8) if node in caches.whole])
    near = is_a_cluster(domain, parts)
    spread = Cut("inner", "cluster" if near and not domain.folded else "block.y", parts)
    tile = [*before, walk, spread, *after]
    if (near or parts == 1) and not domain.folded:
        nests = tiling.tile_stages(domain, tile, groups=groups)
    else:
        results = size(dim for dim in domain.dims(domain.leader, "outer") if dim not in domain.folded)
        count, side_by_side = parts * domain.value(domain.folded), domain.pattern == "columns"
        side_by_side &= not domain.choices.batch_invariant
        nests = tiling.tile_in_parts(domain, tile, finishing(domain, results, count, side_by_side), groups)
    tiling.share_first_pass(domain, nests, walk)
