"""Rows that lie in short pieces between each other's, as a group norm's do with the channels last.

A block or a cluster keeps a few neighbouring rows in shared memory. It loads them as they lie, reduces each along its
length, and stores in whichever of the two orders suits each result.
"""

from __future__ import annotations

import math
from collections.abc import Hashable

from fusewright.autoschedule.caches import Caches
from fusewright.autoschedule.dims import size
from fusewright.autoschedule.domain import Domain, Weave
from fusewright.autoschedule.gpu import sizes
from fusewright.autoschedule.limits import BLOCK_BYTES, CLUSTER_BYTES
from fusewright.autoschedule.tiling import Cut, Loops, ceil_div, evenly, power_of_two
from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import ScheduleError
from fusewright.ir.target import LINE_BYTES, SECTOR_BYTES
from fusewright.schedule.nest import THREADS

#: The elements that a thread takes from shared memory in one step.
_AT_ONCE = 16


def _rows_in_a_tile(domain: Domain, weave: Weave, piece: int, row_bytes: int, width: int) -> int:
    """Enough for their pieces to fill a line of the cache and whole vectors, if they fit."""
    guards, piece_bytes = domain.guards, piece * sizes.element_bytes(domain)
    most = CLUSTER_BYTES * domain.choices.work / row_bytes
    wanted = max(LINE_BYTES / piece_bytes, BLOCK_BYTES / 4 / row_bytes)
    if piece == 1:
        counts = [1 << n for n in range(power_of_two(domain.about(size(weave.rows), 256)).bit_length())]
    else:
        rows = guards.fix(size(weave.rows))
        counts = [n for n in range(1, min(rows, 256) + 1) if rows % n == 0]
    counts = [n for n in counts if n * piece_bytes >= VECTOR_BYTES] or counts[-1:]
    fitting = [n for n in counts if n <= most] or counts[:1]
    return max(fitting, key=lambda n: (math.gcd(n * piece, width), min(n, wanted), -n))


def _lengthwise(count: int, piece: int, vectors: int, threads: int, x: int, width: int) -> list[Cut]:
    """At least `x` threads run along a row. The next ones take neighbours in memory, and so other banks."""
    y = evenly(piece, max(1, threads // x))
    z = evenly(count, max(1, threads // (x * y)))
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


def _crosswise(loops: Loops, along: Cut, across: list[Hashable], pitch: int, lanes: list[Cut], most: int) -> list[Cut]:
    """The same threads, but running through memory. Each keeps its place among the `pitch` elements across."""
    places = math.prod(cut.extent or 1 for cut in lanes)
    down = Cut("along", "serial", max(1, places // pitch))
    steps, repeats = ceil_div(along.extent or 1, down.extent or 1), ceil_div(pitch, places)
    unroll = evenly(steps, max(1, most // repeats))
    walk = [Cut("along", "serial", ceil_div(steps, unroll)), Cut("along", "unroll", unroll)]
    inside = [Cut("across", "unroll", repeats), *lanes]
    loops.cut([along], [*walk, down]).cut([down, *across], inside)
    return walk + inside


def schedule(domain: Domain, weave: Weave) -> None:
    guards, caches, warp = domain.guards, Caches(domain), domain.target.warp
    stores = {stage: domain.flat[stage][:1] for stage in domain.walkers if stage.role == "store"}
    turned = [stage for stage, (flat,) in stores.items() if domain.fastest_in(stage, flat) is weave.along[-1]]
    kept, piece = caches.streams() if turned else caches.narrowest(), guards.fix(size(weave.piece))
    if not kept:
        raise ScheduleError(f"the elements of the {domain.leader} cannot be kept on chip.")
    sides = {stage: ([*weave.rows, *weave.piece], domain.flat[stage]) for stage in domain.walkers}
    wide, length = sizes.width_along(domain, sides, ragged=False), guards.value(size(weave.along))
    width = sizes.width_along(domain, {stage: (weave.along, stores[stage]) for stage in turned}, ragged=False)
    count = _rows_in_a_tile(domain, weave, piece, length * piece * sum(x.dtype.itemsize for x in kept), wide)
    tiles, pitch = size(weave.batch) * ix.ceil_div(size(weave.rows), count), count * piece
    blocks, threads = sizes.on_chip(domain, kept, length * pitch, tiles, VECTOR_BYTES)
    guards.at_most(size(weave.along), length * 3 // 4)  # a much shorter row deserves less memory
    threads = min(threads * 3 // 4, max(2 * warp, power_of_two(length * pitch / blocks / sizes.MOST_ELEMENTS)))
    sector = max(width, SECTOR_BYTES // sizes.element_bytes(domain)) if turned and blocks > 1 else width
    vectors, wide = ceil_div(length, blocks * sector) * sector // width, math.gcd(wide, pitch)
    side_by_side = min(warp, LINE_BYTES // (width * sizes.element_bytes(domain))) if turned else warp // 4
    tile = _lengthwise(count, piece, vectors, threads, min(side_by_side, power_of_two(vectors)), width)
    lanes = [Cut("across", cut.binding, cut.extent) for cut in tile if cut.binding in THREADS]
    lanes.append(Cut("across", "vector", wide))
    block, far, near = Cut("tiles", "block.x"), Cut("rows", "serial"), Cut("rows", "serial", count)
    cluster, along = Cut("parts", "cluster", blocks), Cut("along", "serial", vectors * width)
    for stage in domain.reductions if len(turned) < len(stores) else ():  # a vector's lanes may be of several rows
        stage.cache("shared")
    loaders = caches.keep(kept, "shared")
    for stage in domain.digits:
        loops = Loops(domain, stage).cut(weave.rows, [far, near]).cut([*weave.batch, far], [block])
        loops.cut(weave.along, [cluster, along])
        if stage in loaders or (stage in stores and stage not in turned):
            most = sizes.MOST_ELEMENTS if stage in loaders else _AT_ONCE // wide
            loops.bind([block, cluster, *_crosswise(loops, along, [near, *weave.piece], pitch, lanes, most)])
        else:
            loops.tile([block, cluster, *tile], {"rows": [near], "piece": weave.piece, "along": [along]})
