"""Reductions across the contiguous axis. Vectors and thread.x run along the results, and thread.y down the columns."""

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.index import Index
from fusewright.ir.target import BUSY_THREADS, LINE_BYTES, MOST_BLOCKS_IN_CLUSTER, SECTOR_BYTES
from fusewright.schedule.auto.caches import Caches
from fusewright.schedule.auto.dims import size
from fusewright.schedule.auto.domain import SMALL, Domain
from fusewright.schedule.auto.gpu import parts, sizes
from fusewright.schedule.auto.limits import CLUSTER_BYTES, IN_REGISTERS
from fusewright.schedule.auto.tiling import Cut, ceil_div, evenly, power_of_two, tile_stages, with_run

#: With this many vectors in a row, several for each thread still leave few lanes masked.
_MANY_COLUMNS = 1024


def schedule(domain: Domain) -> str:
    width, length = sizes.vector_width(domain), domain.longest
    if not domain.rereads or domain.folded:
        (_narrow if _is_narrow(domain, width) else _streamed)(domain, length, width)
        return "columns"
    # Narrow vectors give each thread few accumulators, and many elements of each.
    resident = _in_registers if domain.guards.prefers(length, IN_REGISTERS["columns"]) else _in_shared_memory
    resident(domain, length, min(width, max(1, 4 // sizes.element_bytes(domain))))
    return "resident columns"


def _columns(domain: Domain, width: int) -> Index:
    return ix.ceil_div(domain.extent(domain.leader, "outer"), width)


def _lanes(across: int, width: int) -> list[Cut]:
    return [Cut("outer", "thread.x", across), Cut("outer", "vector", width)]


def _vectors_beside(domain: Domain, width: int, columns: int, unroll: int) -> int:
    """How many narrow vectors a thread takes from each row, so that they share the work on that row's own operands."""
    names = {dim.name for dim in domain.dims(domain.leader, "outer")}
    addresses = (access.address for access in domain.element_accesses if not access.streams)
    has_row_operands = any(ix.varies(address) and names.isdisjoint(ix.names(address)) for address in addresses)
    if not has_row_operands or columns < _MANY_COLUMNS:
        return 1
    return max(1, min(VECTOR_BYTES // (width * sizes.element_bytes(domain)), unroll // 4))


def _streamed(domain: Domain, length: Index, width: int) -> None:
    threads, unroll = sizes.block_threads(domain, 256), sizes.in_flight(domain, width, eager=True)
    busy = domain.target.sm_count * BUSY_THREADS
    columns, rows = domain.about(_columns(domain, width), 2 * busy), domain.about(length, threads * unroll)
    beside = _vectors_beside(domain, width, columns, unroll)
    columns, unroll = ceil_div(columns, beside), unroll // beside
    narrowest = min(domain.target.warp_size, LINE_BYTES // power_of_two(width * sizes.element_bytes(domain)))
    down = min(power_of_two(2 * busy / columns), power_of_two(rows / unroll), threads // narrowest)
    if columns * down * MOST_BLOCKS_IN_CLUSTER < busy:  # it takes a second kernel, for which wide tiles are as good
        down = min(down, threads // domain.target.warp_size)
    across = min(threads // down, power_of_two(columns))
    down = min(threads // across, power_of_two(rows / unroll))
    steps = evenly(ceil_div(rows, down), unroll)
    tiles = ix.ceil_div(_columns(domain, width), across * beside)
    count = parts.count_parts(domain, length, tiles, across * down, down, steps)
    repeats = Cut("outer", "unroll", unroll // steps if columns == 2 * busy else beside)
    after = [repeats, Cut("inner", "unroll", steps), Cut("inner", "thread.y", down), *_lanes(across, width)]
    parts.stream(domain, [Cut("outer", "block.x")], count, after)


def _is_narrow(domain: Domain, width: int) -> bool:
    """Whether there are many sets of columns, each too few for a warp's access to fill its sectors."""
    others, run = (with_run(domain, "outer")(domain.leader)[name] for name in ("outer", "run"))
    if not others or domain.folded or width * sizes.element_bytes(domain) == VECTOR_BYTES:
        return False
    most = min(2 * SECTOR_BYTES // sizes.element_bytes(domain), domain.target.warp_size * width)
    return domain.guards.prefers(size(run), most) and not domain.guards.prefers(domain.extent(domain.leader), SMALL)


def _narrow(domain: Domain, length: Index, width: int) -> None:
    """Threads cover several whole rows of a set at once, which follow one another in memory."""
    groups = with_run(domain, "outer")
    across = ceil_div(domain.guards.room(size(groups(domain.leader)["run"])), width)
    unroll = sizes.in_flight(domain, width, eager=True)
    rows = domain.about(length, unroll * domain.target.warp_size)
    down = max(1, min(2 * domain.target.warp_size // across, rows // 8))
    sets, steps = max(1, sizes.block_threads(domain, 256) // (across * down)), evenly(ceil_div(rows, down), unroll)
    tiles = ix.ceil_div(size(groups(domain.leader)["outer"]), sets)
    count = parts.count_parts(domain, length, tiles, sets * across * down, down, steps)
    after = [Cut("inner", "unroll", steps), Cut("inner", "thread.y", down), Cut("run", "thread.x", across)]
    before = [Cut("outer", "block.x"), Cut("outer", "thread.z", sets)]
    parts.stream(domain, before, count, [*after, Cut("run", "vector", width)], groups)


def _in_registers(domain: Domain, length: Index, width: int) -> None:
    caches, warp = Caches(domain), domain.target.warp_size
    kept = caches.streams() + caches.shared(least_cost=1)
    rows = domain.about(length, IN_REGISTERS["columns"])
    elements = int(sizes.MOST_ELEMENTS * min(1, domain.choices.work))
    each = max(1, elements // (width * ceil_div(caches.words(kept) or 1, 2)))
    down = min(power_of_two(rows / each), 128)
    threads = sizes.block_threads(domain, 128 if width * sizes.element_bytes(domain) >= 4 else 512)
    across = max(threads // down, min(warp, 512 // down))
    across = min(across, power_of_two(domain.about(_columns(domain, width), across)))
    caches.keep(kept)
    inner = [Cut("inner", "unroll", ceil_div(rows, down)), Cut("inner", "thread.y", down)]
    tile_stages(domain, [Cut("outer", "block.x"), *inner, *_lanes(across, width)])


def _in_shared_memory(domain: Domain, length: Index, width: int) -> None:
    """A block or a cluster keeps as many whole columns as fill a cache line. Fewer are slower than two reads."""
    caches, rows = Caches(domain), domain.guards.room(length)
    kept, line = caches.narrowest(), LINE_BYTES // (width * sizes.element_bytes(domain))
    across = power_of_two(domain.about(_columns(domain, width), min(domain.target.warp_size, line)))
    if rows * across * width * sum(node.dtype.itemsize for node in kept) > CLUSTER_BYTES:
        raise sizes.not_on_chip(domain)
    tiles = ix.ceil_div(_columns(domain, width), across)
    blocks, threads = sizes.on_chip(domain, kept, rows * across * width, tiles, width)
    domain.guards.prefers(length, rows * 3 // 4)  # a much shorter column deserves less memory
    caches.keep(kept, "shared")
    down = threads // across
    steps = ceil_div(rows, blocks * down)
    unroll = evenly(steps, sizes.on_chip_unroll(domain, width))
    cuts = {"serial": ceil_div(steps, unroll), "unroll": unroll, "cluster": blocks, "thread.y": down}
    inner = [Cut("inner", *cut) for cut in cuts.items()]
    tile_stages(domain, [Cut("outer", "block.x"), *inner, *_lanes(across, width)])
