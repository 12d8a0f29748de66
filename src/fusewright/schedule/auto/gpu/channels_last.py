"""Channels-last group reductions: groups are read interleaved and written whole, as in a channels-last group norm.

A block or a cluster keeps a few neighbouring groups in shared memory. It loads them in memory order, and then runs
along each one's spatial axes. With narrow accesses on either side, that would be slower than reading twice.
"""

import math

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import ScheduleError
from fusewright.ir.target import LINE_BYTES, SECTOR_BYTES
from fusewright.schedule.auto.caches import Caches
from fusewright.schedule.auto.dims import size
from fusewright.schedule.auto.domain import ChannelGroups, Domain
from fusewright.schedule.auto.gpu import sizes
from fusewright.schedule.auto.limits import BLOCK_BYTES, CLUSTER_BYTES
from fusewright.schedule.auto.tiling import Cut, Loops, ceil_div, evenly, power_of_two
from fusewright.schedule.nest import THREADS

#: The elements that a thread takes from shared memory at a time.
_AT_ONCE = 16


def _groups_in_a_tile(domain: Domain, dims: ChannelGroups, group_bytes: int, wide: int) -> int:
    """Enough groups for their channels to fill whole vectors and two sectors. Larger tiles need larger clusters."""
    guards = domain.guards
    channels, groups = guards.fix(size(dims.channels)), guards.fix(size(dims.groups))
    run_bytes, most = channels * sizes.element_bytes(domain), min(groups, 256, CLUSTER_BYTES // group_bytes)
    least = min(groups, ceil_div(2 * SECTOR_BYTES, run_bytes))
    counts = [n for n in range(least, most + 1) if n * channels % wide == 0 and groups % n == 0]
    if not counts:
        raise sizes.not_on_chip(domain)
    wanted = domain.choices.work * max(2 * SECTOR_BYTES / run_bytes, BLOCK_BYTES / 8 / group_bytes)
    return next((n for n in counts if n >= wanted), counts[-1])


def _halved(count: int, most: int) -> int:
    """Halves `count` until it fits. Each load then takes whole vectors of each group, and no index needs a division."""
    return ceil_div(count, power_of_two(count / max(1, most)))


def _along_spatial_axes(count: int, channels: int, vectors: int, threads: int, width: int) -> list[Cut]:
    """Neighbouring threads store a cache line of one channel. The next ones take the next channel, in other banks."""
    x = min(LINE_BYTES // VECTOR_BYTES, power_of_two(vectors))
    y = _halved(channels, threads // x)
    z = _halved(count, threads // (x * y))
    x = min(x * max(1, threads // (x * y * z)), power_of_two(vectors))
    steps, repeats = ceil_div(vectors, x), ceil_div(count, z)
    unroll = evenly(steps, max(1, _AT_ONCE // (width * repeats)))
    return [
        Cut("channels", "serial"),
        Cut("spatial", "serial", ceil_div(steps, unroll)),
        Cut("groups", "unroll", repeats),
        Cut("channels", "unroll", evenly(ceil_div(channels, y), max(1, _AT_ONCE // (width * unroll * repeats)))),
        Cut("spatial", "unroll", unroll),
        Cut("groups", "thread.z", z),
        Cut("channels", "thread.y", y),
        Cut("spatial", "thread.x", x),
        Cut("spatial", "vector", width),
    ]


def schedule(domain: Domain, dims: ChannelGroups) -> None:
    guards, caches = domain.guards, Caches(domain)
    stores = [stage for stage in domain.element_stages if stage.role == "store"]
    across = {stage: ([*dims.groups, *dims.channels], domain.accesses[stage]) for stage in domain.element_stages}
    wide = sizes.width_along(domain, across)
    width = sizes.width_along(domain, {stage: (dims.spatial, domain.accesses[stage][:1]) for stage in stores})
    kept, length = caches.streams(), guards.room(size(dims.spatial))
    if min(wide, width) < 4 or not kept:
        raise ScheduleError(
            f"the {domain.leader} and its consumers have different layouts, and cannot use whole vectors."
        )
    channels = guards.fix(size(dims.channels))
    count = _groups_in_a_tile(domain, dims, length * channels * sum(node.dtype.itemsize for node in kept), wide)
    tiles, pitch = size(dims.batch) * ix.ceil_div(size(dims.groups), count), count * channels
    # In a large cluster, more and smaller blocks overlap one's loads with another's slow transposition.
    spread = 1.5 if length * pitch * sum(node.dtype.itemsize for node in kept) > CLUSTER_BYTES / 2 else 1
    blocks, threads = sizes.on_chip(domain, kept, length * pitch, tiles, width, spread)
    guards.prefers(size(dims.spatial), length * 3 // 4)  # a much smaller group deserves less memory
    needed = power_of_two(length * pitch / blocks / sizes.MOST_ELEMENTS)
    threads = min(threads * 3 // 4, max(2 * domain.target.warp_size, needed))
    vectors = ceil_div(length, width) if blocks == 1 else 2 * ceil_div(length, 2 * blocks * width)  # whole sectors
    tile = _along_spatial_axes(count, channels, vectors, threads, width)

    lanes = [Cut("tile", cut.binding, cut.extent) for cut in tile if cut.binding in THREADS]
    lanes.append(Cut("tile", "vector", wide))
    places = math.prod(cut.extent or 1 for cut in lanes)
    down = max(1, places // pitch)  # whole spatial positions, so that a thread keeps its channels
    down -= down % width if down > width else 0
    steps, step = Cut("spatial", "unroll", ceil_div(vectors * width, down)), Cut("spatial", "serial", down)
    inside = [Cut("tile", "unroll", ceil_div(pitch, places)), *lanes]

    block, far, near = Cut("tiles", "block.x"), Cut("groups", "serial"), Cut("groups", "serial", count)
    cluster, along = Cut("parts", "cluster", blocks), Cut("spatial", "serial", vectors * width)
    loaders = caches.keep(kept, "shared")
    for stage in domain.digits:
        loops = Loops(domain, stage).cut(dims.groups, [far, near]).cut([*dims.batch, far], [block])
        loops.cut(dims.spatial, [cluster, along])
        if stage in loaders:
            loops.cut([along], [steps, step]).cut([step, near, *dims.channels], inside)
            loops.bind([block, cluster, steps, *inside])
        else:
            loops.tile([block, cluster, *tile], {"groups": [near], "channels": dims.channels, "spatial": [along]})
