"""Kernels with no reduction."""

from collections.abc import Sequence

from fusewright.ir import index as ix
from fusewright.ir.target import SECTOR_BYTES
from fusewright.schedule.auto.caches import Caches
from fusewright.schedule.auto.dims import Dim, size
from fusewright.schedule.auto.domain import Access, Domain, contiguous
from fusewright.schedule.auto.gpu import sizes
from fusewright.schedule.auto.tiling import Cut, Loops, ceil_div, evenly, power_of_two, tile_flat, tile_stages
from fusewright.schedule.auto.transposes import Transpose, find_transpose

#: A tile of a transpose has this many elements, and a side of 64 where both axes are long.
_TILE, _SIDE = 4096, 64
#: A tile of whole rows that are longer than this would take too much shared memory.
_SHORT_ROW = 160
#: With narrow accesses, a thread that takes 16 rows at once is a tenth slower than one that takes this many.
_MOST_ROWS = 6


def schedule(domain: Domain) -> str:
    caches = Caches(domain)
    if transpose := find_transpose(domain, caches):
        if not _with_whole_rows(domain, caches, transpose):
            _through_shared_memory(domain, caches, transpose)
        return "transposing"
    dims, width = domain.dims(domain.leader), sizes.vector_width(domain, ragged=True)
    alike, accesses = all(domain.dims(stage) == dims for stage in domain.bodies), domain.element_accesses
    if len(domain.bodies) > 1:
        caches.keep(caches.streams() + caches.shared(least_cost=1))
    run, threads = contiguous(dims, accesses), sizes.block_threads(domain, 128)
    unroll = sizes.in_flight(domain, width)
    others = [dim for dim in dims if dim not in run and domain.guards.value(dim.extent) >= 4] if alike else []
    across = min(others, key=lambda dim: _changes(accesses, [dim]), default=None)
    saved = _changes(accesses, run) - _changes(accesses, [across]) if across else 0
    if across and (saved > 0 or (saved == 0 and width < 4)):
        least = 4 if saved and _has_heavy_weights(accesses, run) else 1
        most = min(sizes.in_flight(domain, width, least=least), _MOST_ROWS)
        _down_the_rows(domain, across, evenly(domain.about(across.extent, most**2), most), threads, width)
    elif alike and width < 4 and len(run) < len(dims) and domain.guards.value(size(run)) >= 24 * width:
        _along_the_rows(domain, run, unroll, threads, width)
    else:
        cuts = (("block.x", None), ("unroll", unroll), ("thread.x", threads), ("vector", width))
        tile_stages(domain, [Cut("outer", *cut) for cut in cuts])
    return "pointwise"


def _changes(accesses: Sequence[Access], dims: Sequence[Dim]) -> int:
    """How many small operands and conditions differ along the dimensions."""
    indices = [access.address for access in accesses if not access.streams]
    indices += [condition for access in accesses for condition in access.when]
    return sum(any(dim.name in ix.names(x) for dim in dims) for x in indices)


def _has_heavy_weights(accesses: Sequence[Access], run: Sequence[Dim]) -> bool:
    """Whether the weights that an element loads are more bytes than it streams."""
    along = {access.buffer: access.streams for access in accesses if run[-1].name in ix.names(access.address)}
    return sum(buffer.dtype.itemsize * (-1 if streams else 1) for buffer, streams in along.items()) > 0


def _down_the_rows(domain: Domain, rows: Dim, unroll: int, threads: int, width: int) -> None:
    """A thread takes one column of several rows, so it computes that column's index and loads its weights once."""
    far, near = Cut("rows", "unroll", unroll), Cut("rows", "serial")
    block, *lanes = Cut("all", "block.x"), Cut("all", "thread.x", threads), Cut("all", "vector", width)
    for stage in domain.digits:
        rest = [near if dim is rows else dim for dim in domain.dims(stage)]
        Loops(domain, stage).cut([rows], [far, near]).cut(rest, [block, *lanes]).bind([block, far, *lanes])


def _along_the_rows(domain: Domain, run: Sequence[Dim], unroll: int, threads: int, width: int) -> None:
    """A warp stays in one row, so it computes that row's index and loads its per-row values once."""
    warp = domain.target.warp_size
    steps = ceil_div(domain.about(size(run), 8 * unroll * warp * width), warp * width)
    tile = [
        Cut("rows", "block.y"),
        Cut("rows", "thread.y", threads // warp),
        Cut("run", "block.x"),
        Cut("run", "unroll", evenly(steps, unroll)),
        Cut("run", "thread.x", warp),
        Cut("run", "vector", width),
    ]
    for stage in domain.digits:
        Loops(domain, stage).tile(tile, {"rows": [dim for dim in domain.dims(stage) if dim not in run], "run": run})


def _with_whole_rows(domain: Domain, caches: Caches, transpose: Transpose) -> bool:
    """Transposes by tiles of whole rows, if one side has short unaligned rows. Such a tile is one contiguous run."""
    batch, read, written, crossing, straight = transpose
    guards, size_of = domain.guards, sizes.element_bytes(domain)
    if any(not access.streams and ix.varies(access.address) for access in straight):
        return False  # finding a weight from a position in the run would take a division for each element
    for row, others, accesses in ((written, [*batch, *read], straight), (read, [*batch, *written], crossing)):
        streams, dims = [access for access in accesses if access.streams], [*others, *row]
        is_run = all(ix.slope(access.address, row[-1].name) == 1 for access in streams)
        is_run = is_run and contiguous(dims, streams) == dims
        is_run = is_run and not guards.is_varying(size(row))
        is_short = is_run and guards.prefers(size(row), _SHORT_ROW) and guards.prefers(size(row), size(others))
        if is_short and guards.assume_multiple(guards.resolve(size(row)), 4) < 4:
            break
    else:
        return False
    length, threads = guards.fix(size(row)), sizes.block_threads(domain, 512)
    # A store to part of a sector costs more than a load of it, so the side that stores has longer segments.
    count = max(power_of_two(_TILE * domain.choices.work / length), 128 if row is read else 128 // size_of)
    across = min(threads, count)
    loaders = caches.keep(transpose.nodes(domain, caches), "shared")
    for stage in domain.digits:
        if (stage in loaders) == (row is read):
            tile_flat(domain, stage, dims, count * length, across, threads // across)
            continue
        tile = [Cut("others", *cut) for cut in (("block.x", None), ("unroll", count // across), ("thread.x", across))]
        tile += Cut("row", "unroll"), Cut("row", "thread.y", threads // across)
        Loops(domain, stage).tile(tile, {"others": others, "row": row})
    return True


def _through_shared_memory(domain: Domain, caches: Caches, transpose: Transpose) -> None:
    """A block loads a tile along the operand's contiguous axis, and stores it along the result's."""
    batch, read, written, crossing, straight = transpose
    if domain.about(size(read), 4 * _SIDE) < 4 * _SIDE:  # a short side would leave its last tile half empty
        batch, read = [], [*batch, *read]
    load_width = sizes.width_along(domain, {domain.leader: (read, crossing)})
    store_width = sizes.width_along(domain, {domain.leader: (written, straight)})
    is_narrow = min(load_width, store_width) * sizes.element_bytes(domain) < 4
    splits_sectors = domain.value(written) * sizes.element_bytes(domain) % SECTOR_BYTES != 0
    area = power_of_two(_TILE * domain.choices.work / (2 if is_narrow or splits_sectors else 1))
    tall = power_of_two(domain.about(size(read), area // _SIDE))
    wide = power_of_two(domain.about(size(written), area // tall))
    tall = power_of_two(domain.about(size(read), area // wide))
    load_width, store_width = min(load_width, tall), min(store_width, wide)
    threads = sizes.block_threads(domain, 256)
    blocks = Cut("batch", "block.z"), Cut("read", "block.y"), Cut("written", "block.x")
    down, across = Cut("read", "serial", tall), Cut("written", "serial", wide)
    loaders = caches.keep(transpose.nodes(domain, caches), "shared")
    for stage in domain.digits:
        order, width = ([across, down], load_width) if stage in loaders else ([down, across], store_width)
        inside = Cut("tile", "unroll"), Cut("tile", "thread.x", threads), Cut("tile", "vector", width)
        loops = Loops(domain, stage).cut(batch, blocks[:1]).cut(read, [blocks[1], down])
        loops.cut(written, [blocks[2], across]).cut(order, inside).bind([*blocks, *inside])
