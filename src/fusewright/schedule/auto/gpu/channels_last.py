"""Rows that are read in short pieces between each other's, and written whole, as a channels-last group norm's are.

A block or a cluster keeps a few neighbouring rows in shared memory. It loads them as they lie, and then walks each
along its length. With narrow accesses on either side, that would be slower than two reads.
"""

from __future__ import annotations

import math

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import ScheduleError
from fusewright.ir.target import LINE_BYTES, SECTOR_BYTES
from fusewright.schedule.auto.caches import Caches
from fusewright.schedule.auto.dims import size
from fusewright.schedule.auto.domain import Domain, Weave
from fusewright.schedule.auto.gpu import sizes
from fusewright.schedule.auto.limits import BLOCK_BYTES, CLUSTER_BYTES
from fusewright.schedule.auto.tiling import Cut, Loops, ceil_div, evenly, power_of_two
from fusewright.schedule.nest import THREADS

#: The elements that a thread takes from shared memory in one step.
_AT_ONCE = 16


def _rows_in_a_tile(domain: Domain, weave: Weave, row_bytes: int, wide: int) -> int:
    """Enough for their pieces to fill whole vectors and, if they fit, a line of the cache."""
    guards = domain.guards
    piece, rows = guards.fix(size(weave.piece)), guards.fix(size(weave.rows))
    piece_bytes, most = piece * sizes.element_bytes(domain), min(rows, 256, CLUSTER_BYTES // row_bytes)
    least = min(rows, ceil_div(2 * SECTOR_BYTES, piece_bytes))
    counts = [n for n in range(least, most + 1) if n * piece % wide == 0 and rows % n == 0]
    if not counts:
        raise sizes.not_on_chip(domain)
    wanted = domain.choices.work * max(LINE_BYTES / piece_bytes, BLOCK_BYTES / 4 / row_bytes)
    return next((n for n in counts if n >= wanted), counts[-1])


def _halved(count: int, most: int) -> int:
    """Halved until it fits. A step of the load then takes whole vectors of each row, and no index needs a division."""
    return ceil_div(count, power_of_two(count / max(1, most)))


def _lengthwise(count: int, piece: int, vectors: int, threads: int, width: int) -> list[Cut]:
    """Neighbouring threads store a line of a row. The next ones take its neighbour, and so other banks."""
    x = min(LINE_BYTES // VECTOR_BYTES, power_of_two(vectors))
    y = _halved(piece, threads // x)
    z = _halved(count, threads // (x * y))
    x = min(x * max(1, threads // (x * y * z)), power_of_two(vectors))
    steps, repeats = ceil_div(vectors, x), ceil_div(count, z)
    unroll = evenly(steps, max(1, _AT_ONCE // (width * repeats)))
    return [
        Cut("piece", "serial"),
        Cut("along", "serial", ceil_div(steps, unroll)),
        Cut("rows", "unroll", repeats),
        Cut("piece", "unroll", evenly(ceil_div(piece, y), max(1, _AT_ONCE // (width * unroll * repeats)))),
        Cut("along", "unroll", unroll),
        Cut("rows", "thread.z", z),
        Cut("piece", "thread.y", y),
        Cut("along", "thread.x", x),
        Cut("along", "vector", width),
    ]


def schedule(domain: Domain, weave: Weave) -> None:
    guards, caches = domain.guards, Caches(domain)
    stores = {stage: domain.flat[stage][:1] for stage in domain.walkers if stage.role == "store"}
    across = {stage: ([*weave.rows, *weave.piece], domain.flat[stage]) for stage in domain.walkers}
    wide = sizes.width_along(domain, across, ragged=False)
    width = sizes.width_along(domain, {stage: (weave.along, flats) for stage, flats in stores.items()}, ragged=False)
    kept, length = caches.streams(), guards.room(size(weave.along))
    if min(wide, width) < 4 or not kept:
        raise ScheduleError(f"the {domain.leader} and its readers lie differently in memory, without whole vectors.")
    piece = guards.fix(size(weave.piece))
    count = _rows_in_a_tile(domain, weave, length * piece * sum(node.dtype.itemsize for node in kept), wide)
    tiles, pitch = size(weave.batch) * ix.ceil_div(size(weave.rows), count), count * piece
    blocks, threads = sizes.on_chip(domain, kept, length * pitch, tiles, width)
    guards.prefers(size(weave.along), length * 3 // 4)  # a much shorter row deserves less memory
    threads = min(threads * 3 // 4, max(64, power_of_two(length * pitch / blocks / sizes.MOST_ELEMENTS)))
    vectors = ceil_div(length, width) if blocks == 1 else 2 * ceil_div(length, 2 * blocks * width)  # whole sectors
    tile = _lengthwise(count, piece, vectors, threads, width)

    lanes = [Cut("tile", cut.binding, cut.extent) for cut in tile if cut.binding in THREADS]
    lanes.append(Cut("tile", "vector", wide))
    places = math.prod(cut.extent or 1 for cut in lanes)
    down = max(1, places // pitch)  # whole steps along the rows, so that a thread keeps its place across them
    down -= down % width if down > width else 0
    steps, step = Cut("along", "unroll", ceil_div(vectors * width, down)), Cut("along", "serial", down)
    inside = [Cut("tile", "unroll", ceil_div(pitch, places)), *lanes]

    block, far, near = Cut("tiles", "block.x"), Cut("rows", "serial"), Cut("rows", "serial", count)
    cluster, along = Cut("parts", "cluster", blocks), Cut("along", "serial", vectors * width)
    loaders = caches.keep(kept, "shared")
    for stage in domain.digits:
        loops = Loops(domain, stage).cut(weave.rows, [far, near]).cut([*weave.batch, far], [block])
        loops.cut(weave.along, [cluster, along])
        if stage in loaders:
            loops.cut([along], [steps, step]).cut([step, near, *weave.piece], inside)
            loops.bind([block, cluster, steps, *inside])
        else:
            loops.tile([block, cluster, *tile], {"rows": [near], "piece": weave.piece, "along": [along]})
