"""Reductions along the contiguous axis. Threads and vectors run along it too."""

from __future__ import annotations

import math
from dataclasses import replace

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import ScheduleError
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import LINE_BYTES, SECTOR_BYTES
from fusewright.schedule import Stage
from fusewright.schedule.auto import tiling
from fusewright.schedule.auto.caches import Caches
from fusewright.schedule.auto.domain import SMALL, Domain, contiguous
from fusewright.schedule.auto.gpu import parts, sizes
from fusewright.schedule.auto.limits import BLOCK_BYTES, IN_REGISTERS
from fusewright.schedule.auto.tiling import Cut, ceil_div, evenly, power_of_two, with_run

#: The registers that a row may fill: half of a block's, since its ops and addresses need some too.
_BLOCK_REGISTERS = 32 * 1024
#: Weights are loaded along with the row while a thread's values take no more registers than this.
_ROOMY_REGISTERS = 48
#: Rows of up to this many bytes are too short for a warp to take one at a time.
_SHORT_BYTES = 160
#: Vectors of this many elements are still efficient at half their width.
_HALVED_WIDTH = 8
#: An aligned row's iterations start where a cache line does.
_LINE_VECTORS = LINE_BYTES // VECTOR_BYTES


def schedule(domain: Domain) -> str:
    guards, caches, length = domain.guards, Caches(domain), domain.longest
    if domain.across_rows:
        _with_column_sums(domain, caches, length)
        return "rows and columns"
    if domain.dims(domain.leader, "middle"):
        _nested(domain, caches, length)
        return "nested rows"
    words = caches.words(caches.streams() + caches.shared(least_cost=1))
    if guards.prefers(length, min(IN_REGISTERS["rows"], _BLOCK_REGISTERS // max(1, words))):
        width = sizes.vector_width(domain)
        length = guards.resolve(length)
        if _is_staged(domain, length, width):
            _staged(domain, caches, guards.fix(length))
            return "short rows"
        _in_registers(domain, caches, ix.ceil_div(length, width), width, words)
        return "rows"
    if domain.rereads:
        _in_shared_memory(domain, caches, length)
        return "long rows"
    _streamed(domain, length)
    return "streamed rows"


def _row(steps: int, unroll: int, threads: int, width: int, blocks: int = 1) -> list[Cut]:
    unroll = evenly(steps, unroll)
    cuts = {"serial": ceil_div(steps, unroll), "unroll": unroll, "cluster": blocks, "thread.x": threads}
    return [*(Cut("inner", *cut) for cut in cuts.items()), Cut("inner", "vector", width)]


def _threads_for(domain: Domain, vectors: Index, each: int, width: int) -> int:
    """The threads for one row, if each takes about `each` vectors: part of a warp, or whole warps."""
    warp, count = domain.target.warp_size, domain.guards.room(vectors)
    if count <= warp * each:
        least = SECTOR_BYTES // (width * sizes.element_bytes(domain))
        return power_of_two(max(domain.about(ix.ceil_div(vectors, each), warp), min(least, count)))
    threads = ceil_div(count, each * warp) * warp
    domain.guards.prefers(vectors, (threads - warp) * each)  # a shorter row would leave warps idle
    return threads


def _in_registers(domain: Domain, caches: Caches, vectors: Index, width: int, words: int) -> None:
    """A row is spread over part of a warp or over several warps, whose registers keep what several stages read."""
    count, wanted = domain.guards.room(vectors), sizes.in_flight(domain, width, held=True)
    each = max(wanted, min(sizes.MOST_ELEMENTS // width, ceil_div(count, sizes.block_threads(domain, 256))))
    each = max(each, ceil_div(count, domain.target.max_threads))
    threads = _threads_for(domain, vectors, each, width)
    steps = ceil_div(count, threads)
    operands = caches.operands()
    weights = [operand.node for operand in operands if not operand.streams]
    roomy = steps * width * (words + len(weights)) <= _ROOMY_REGISTERS
    if len(domain.element_stages) > 1:
        caches.keep(caches.streams() + (weights if roomy else []) + caches.shared(least_cost=1))
    rows = [
        Cut("outer", "block.x"),
        Cut("outer", "unroll", max(1, wanted // steps)),
        Cut("outer", "thread.y", max(1, sizes.block_threads(domain, 128) // threads)),
    ]
    for wider in (1, 2) if threads > domain.target.warp_size else ():
        grid = _over_pieces(domain, width, 1, wider * power_of_two(threads), sizes.MOST_ELEMENTS // width)
        if grid and all(cut.extent == 1 for cut in grid if cut.binding == "serial"):
            tiling.tile_stages(domain, [rows[0], *grid], groups=with_run(domain, "inner"))
            return
    tiling.tile_stages(domain, rows + _row(steps, steps, threads, width))


def _is_staged(domain: Domain, length: Index, width: int) -> bool:
    """Whether the rows are many and short, and follow one another, but do not start where a vector can."""
    size, guards, dims = sizes.element_bytes(domain), domain.guards, domain.dims(domain.leader)
    streams = [access for access in domain.element_accesses if access.streams]
    return (
        domain.caching
        and not guards.is_varying(length)
        and width * size < VECTOR_BYTES
        and all(domain.dims(stage) == dims for stage in domain.element_stages)
        and all(contiguous(dims, [access]) == dims for access in streams)
        and all(ix.slope(access.address, dims[-1].name) == 1 for access in streams)
        and dims == sorted(dims, key=lambda dim: dim.level == "inner")
        and guards.prefers(length, _SHORT_BYTES // size)
        and not guards.prefers(length, width)
        and not guards.prefers(domain.extent(domain.leader), SMALL)
    )


def _staged(domain: Domain, caches: Caches, length: int) -> None:
    """A block moves its rows as one run of whole vectors through shared memory, where a few threads take each row."""
    threads, fusion = power_of_two(length / sizes.MOST_ELEMENTS), domain.schedule.fusion
    down = sizes.block_threads(domain, 128) // threads
    vectors = length * sizes.element_bytes(domain) / (threads * VECTOR_BYTES)
    # With one row of a few vectors for each thread, too many lanes of the last iteration would be masked.
    repeats = max(ceil_div(sizes.in_flight(domain, 1) * threads, length), 2 if vectors < 3.5 else 1)
    results = [stage for stage in domain.element_stages if stage.role == "store" and stage.node in caches.whole]
    movers = caches.keep(caches.streams(), "shared") + results
    caches.keep([stage.node for stage in results if not fusion.operand(stage.node)], "shared")
    rows = [Cut("outer", "block.x"), Cut("outer", "unroll", repeats), Cut("outer", "thread.y", down)]
    steps = ceil_div(length, threads)
    others = (stage for stage in domain.digits if stage not in movers)
    tiling.tile_stages(domain, rows + _row(steps, steps, threads, 1), others)
    for stage in movers:
        tiling.tile_flat(domain, stage, domain.dims(stage), repeats * down * length, threads, down)


def _kept_on_chip(domain: Domain, caches: Caches, count: int, width: int) -> list[Node]:
    """The values that shared memory keeps for a row of `count` elements."""
    rows = domain.extent(domain.leader, "outer")
    return caches.narrowest(lambda size: sizes.cluster_size(domain, count * size, rows, width) is not None)


def _in_shared_memory(domain: Domain, caches: Caches, length: Index) -> None:
    """A block or a cluster keeps the row, and walks it once for each stage."""
    guards, width = domain.guards, sizes.vector_width(domain, ragged=True)
    count, block = guards.room(length), Cut("outer", "block.x")
    wide = sizes.aligned_width(domain, width)
    width, line = wide or width, _LINE_VECTORS * wide or 1
    rows = domain.extent(domain.leader, "outer")
    kept = _kept_on_chip(domain, caches, count, width)
    blocks, threads = sizes.on_chip(domain, kept, count, rows, width)
    is_copied = width * sizes.element_bytes(domain) == VECTOR_BYTES and all(map(domain.schedule.fusion.operand, kept))
    if is_copied and count * sum(node.dtype.itemsize for node in kept) <= blocks * BLOCK_BYTES:
        threads = sizes.block_threads(domain, 256)  # async copies need few threads, and each one repeats the exchanges
    guards.prefers(length, count * 3 // 4)  # a much shorter row deserves less memory
    caches.keep(kept, "shared")
    unroll = sizes.on_chip_unroll(domain, width)
    if grid := _over_pieces(domain, width, blocks, threads, unroll):
        tiling.tile_stages(domain, [block, *grid], groups=with_run(domain, "inner"))
    else:
        walk, *row = _row(ceil_div(count + line - 1, blocks * threads * width), unroll, threads, width, blocks)
        tiling.tile_stages(domain, [block, replace(walk, aligned=line), *row])


def _over_pieces(domain: Domain, width: int, blocks: int, threads: int, unroll: int) -> list[Cut]:
    """The tile for a row that is several contiguous pieces. Whole warps take a piece, so no index needs a division.

    It is empty if a vector's lanes share their divisions anyway, or if too many of its elements would be masked.
    """
    if width >= 4 or threads > domain.target.max_threads or domain.guards.varying:
        return []
    groups = with_run(domain, "inner")(domain.leader)
    pieces, run = domain.value(groups["inner"]), ceil_div(domain.value(groups["run"]), width)

    def tile(across: int, apart: int) -> list[Cut]:
        steps, rounds = ceil_div(run, across * blocks // apart), ceil_div(pieces, apart * (threads // across))
        along = evenly(steps, unroll if blocks == 1 else min(8, unroll))
        down = evenly(rounds, unroll // along)
        return [
            Cut("inner", "serial", ceil_div(rounds, down)),
            Cut("run", "serial", ceil_div(steps, along)),
            Cut("inner", "unroll", down),
            Cut("inner", "cluster", apart),
            Cut("inner", "thread.y", threads // across),
            Cut("run", "unroll", along),
            Cut("run", "cluster", blocks // apart),
            Cut("run", "thread.x", across),
        ]

    def places(cuts: list[Cut]) -> int:
        return math.prod(cut.extent or 1 for cut in cuts)

    widths = [threads >> halvings for halvings in range((threads // domain.target.warp_size).bit_length())]
    best = min((tile(across, apart) for apart in (blocks, 1) for across in widths), key=places)
    return [*best, Cut("run", "vector", width)] if pieces > 1 and places(best) < 1.15 * pieces * run else []


def _streamed(domain: Domain, length: Index) -> None:
    """One pass over the row, which nothing needs twice."""
    usual, threads = sizes.vector_width(domain, ragged=True), sizes.block_threads(domain, 256)
    for width in filter(None, (sizes.aligned_width(domain, usual), usual)):
        unroll, rows = sizes.in_flight(domain, width, eager=True), domain.extent(domain.leader, "outer")
        if with_run(domain, "inner")(domain.leader)["inner"]:  # each load takes a division, and registers for it
            unroll = min(unroll, 8)
        line = 1 if width == usual else _LINE_VECTORS * width
        padded = domain.guards.resolve(length) + line - 1
        count = parts.count_parts(domain, padded, rows, threads, threads, unroll * width)
        if count == 1 or parts.is_a_cluster(domain, count):  # an aligned sum cannot be left to a second kernel
            break
    parts.stream(domain, [Cut("outer", "block.x")], count, _row(unroll, unroll, threads, width)[1:], aligned=line)


def _nested(domain: Domain, caches: Caches, length: Index) -> None:
    """Some reductions take a row's pieces one by one, and others the whole row. Threads are a grid over both."""
    guards, warp, width = domain.guards, domain.target.warp_size, sizes.vector_width(domain)
    pieces, vectors = guards.room(domain.extent(domain.leader, "middle")), ceil_div(guards.room(length), width)
    total = domain.extent(domain.leader, "middle") * guards.resolve(length)
    crossing: list[Stage] = []
    if guards.prefers(total, IN_REGISTERS["rows"]):
        each = max(sizes.in_flight(domain, width), ceil_div(pieces * vectors, sizes.block_threads(domain, 256)))
        blocks, threads, unroll = 1, ceil_div(pieces * vectors, each), vectors
        caches.keep(caches.streams() + caches.shared(least_cost=1) if domain.rereads else [])
    elif not domain.rereads and domain.dims(domain.leader)[0].level == "middle" and domain.dims(domain.leader, "outer"):
        raise ScheduleError(
            f"the results of the {domain.leader} would be too far apart in memory for one block to finish them."
        )
    else:
        count, tiles = guards.room(total), domain.extent(domain.leader, "outer")
        # With nothing to read again, it still leaves room for a stage that may yet fuse.
        kept = _kept_on_chip(domain, caches, count, width) if domain.rereads else caches.streams()
        blocks, threads = sizes.on_chip(domain, kept, count, tiles, width)
        threads = sizes.block_threads(domain, 256) if pieces <= warp * blocks else threads
        unroll = sizes.on_chip_unroll(domain, width)
        loaders = caches.keep(kept if domain.rereads else [], "shared")
        crossing = [stage for stage in loaders if _is_contiguous_across_pieces(domain, stage)]
    guards.prefers(total, guards.value(total) // 2)
    is_even = ceil_div(pieces, blocks) * blocks < 1.15 * pieces or (pieces > blocks and vectors < 8 * warp * blocks)
    apart, across = blocks if is_even and not crossing else 1, min(warp, power_of_two(vectors))
    repeats = ceil_div(pieces, apart * max(1, threads // across))
    down = ceil_div(pieces, apart * repeats)
    if repeats * width > 2 * sizes.MOST_ELEMENTS:
        raise ScheduleError(f"a block would finish too many results of the {domain.leader} for the next reduction.")
    warps = min(round(threads / down / warp), domain.target.max_threads // down // warp, ceil_div(vectors, warp))
    across = warps * warp if warps > 1 else across
    rows = max(1, 128 // (across * down)) if blocks == 1 else 1
    down = ceil_div(down * across, warp) * warp // across if down * across > warp else power_of_two(down)
    middle = [Cut("middle", *cut) for cut in (("cluster", apart), ("unroll", repeats), ("thread.y", down))]
    row = _row(ceil_div(vectors, across * blocks // apart), max(1, unroll // repeats), across, width, blocks // apart)
    outer = [Cut("outer", "block.x"), Cut("outer", "thread.z", rows)]
    tiling.tile_stages(domain, [*outer, *middle, *row], [stage for stage in domain.digits if stage not in crossing])
    for stage in crossing:
        walk, steps, cluster = row[:3]
        near = Cut("inner", "serial", across * width)
        inside = [Cut("tile", "unroll", ceil_div(pieces * width, down)), Cut("tile", "thread.y", down)]
        inside.append(Cut("tile", "thread.x", across))
        loops = tiling.Loops(domain, stage).cut(domain.dims(stage, "outer"), outer)
        loops.cut(domain.dims(stage, "inner"), [walk, steps, cluster, near])
        loops.cut([near, *domain.dims(stage, "middle")], inside).bind([*outer, walk, steps, cluster, *inside])


def _is_contiguous_across_pieces(domain: Domain, loader: Stage) -> bool:
    """Whether it loads an operand whose neighbours lie in different pieces, as a channels-last gradient's do."""
    buffer, leader = domain.schedule.fusion.operand(loader.node), domain.leader
    fastest = {domain.fastest_in(leader, access) for access in domain.element_accesses if access.buffer == buffer}
    return fastest == {domain.dims(leader, "middle")[-1]} and domain.dims(loader) == domain.dims(leader)


def _with_column_sums(domain: Domain, caches: Caches, length: Index) -> None:
    """Each block takes rows in turn, and keeps its share of the sums down the columns in registers meanwhile."""
    guards, width, most = domain.guards, sizes.vector_width(domain), 512
    if not guards.prefers(length, most * sizes.MOST_ELEMENTS):
        raise ScheduleError(f"the accumulators of the {domain.across_rows[0]} would not fit a block's registers.")

    def row(width: int) -> tuple[int, int]:
        """A row's threads, and the vectors that each takes."""
        vectors = ix.ceil_div(guards.resolve(length), width)
        each = max(1, int(16 * domain.choices.work) // width, ceil_div(guards.room(vectors), most))
        threads = _threads_for(domain, vectors, each, width)
        return threads, ceil_div(guards.room(vectors), threads)

    # Masked lanes take registers and instructions too. With half the width, a row of 3 * 2 ** k leaves none.
    if width >= _HALVED_WIDTH and 5 * math.prod(row(width // 2)) <= 8 * math.prod(row(width)):
        width //= 2
    (threads, steps), rows = row(width), domain.extent(domain.leader, "outer")
    down = max(1, sizes.block_threads(domain, 256) // threads)
    if 2 * threads == most:  # one block of two rows leaves half as many partial sums as two blocks do
        down *= 2
    busy = domain.target.sm_count * max(1, int(most * domain.choices.blocks) // (threads * down))
    rounds = ix.ceil_div(rows, down)
    count = max(1, domain.about(rounds, 2 * busy) // 2)
    while not guards.prefers(rounds, count * sizes.LONGEST_RUN):
        count *= 2
    roomy = steps * width <= 16
    each_round = caches.keep(caches.streams(), "registers" if roomy else "shared") + caches.keep(caches.of_rows())
    caches.keep([operand.node for operand in caches.operands() if roomy and not operand.streams])
    walk, spread = Cut("outer", "serial"), Cut("outer", "block.x", count)
    tile = [walk, spread, Cut("outer", "thread.y", down), *_row(steps, steps, threads, width)]
    nests = tiling.tile_in_parts(domain, tile, parts.finishing(domain, length, count, side_by_side=True))
    tiling.share(domain, [loops for loops in nests if loops.stage.role != "cache" or loops.stage in each_round], walk)
