"""The CPU patterns. Threads share the blocks, and SIMD lanes run along a contiguous axis."""

import math

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.errors import ScheduleError
from fusewright.ir.target import CPU_LINE_BYTES
from fusewright.schedule.auto import tiling
from fusewright.schedule.auto.caches import Caches
from fusewright.schedule.auto.dims import size
from fusewright.schedule.auto.domain import Domain, contiguous
from fusewright.schedule.auto.tiling import Cut, Groups, Loops, evenly, power_of_two, with_run
from fusewright.schedule.auto.transposes import Transpose, find_transpose

#: Several SIMD registers' worth of lanes, so that a reduction has independent chains to hide its latency.
_LANES = 32
#: Computing a value again beats storing and loading it, up to about this many instructions.
_WORTH_KEEPING = 6
#: The elements of a pointwise block, and of the longest row whose column sums fit the nearest caches.
_TILE, _SUMMED_ROW = 2048, 32768
#: This many elements are still in a core's own cache when a second pass comes for them.
_IN_CACHE = 2**17
#: Enough blocks for any thread pool. Their number fixes the order of sums, so it cannot follow the pool's size.
_BLOCKS = 32
#: The terms that one accumulator takes in each piece of a long reduction.
_PIECE = 256
#: Below this length, finishing a row's reductions takes longer than its elements do, so a block takes several rows.
#: The shortest rows come `_LANES` to a block.
_SHORT_ROW, _SHORT_ROWS = 256, 8
#: A transposed tile takes a cache line from each of at most this many of its operand's rows, or twice as many
#: if they are narrow and that is all of them.
_WIDE = 64


def schedule(domain: Domain) -> str:
    """Schedules the domain, and returns the pattern's name."""
    caches = Caches(domain)
    if domain.pattern == "pointwise":
        if transpose := find_transpose(domain, caches):
            _transposing(domain, caches, transpose)
            return "transposing"
        _pointwise(domain, caches)
        return "pointwise"
    if domain.across_rows:
        _with_column_sums(domain)
        return "rows and columns"
    if domain.pattern == "columns" or _has_tiny_rows(domain):
        _columns(domain)
        return "columns"
    is_short = domain.guards.prefers(domain.extent(domain.leader, "inner"), _SHORT_ROW)
    if is_short and not domain.dims(domain.leader, "middle"):
        _short_rows(domain, caches)
    else:
        _rows(domain, caches)
    return "rows"


def _is_narrow(domain: Domain) -> bool:
    return any(buffer.dtype.itemsize < 4 for buffer in domain.schedule.fusion.reads.values())


def _lanes(domain: Domain, groups: Groups) -> int:
    """The vector loop's length. Narrow elements get twice as many lanes, and so do runs that fill them many times."""
    is_narrow, run = _is_narrow(domain), size(groups(domain.leader)["run"])
    lanes = _LANES if not is_narrow and domain.guards.prefers(run, _SHORT_ROW - 1) else 2 * _LANES
    while lanes > 2 and domain.guards.prefers(run, lanes - 1):
        lanes //= 2
    is_ragged = is_narrow and not domain.reductions and lanes in (4, 8) and not domain.guards.prefers(run, lanes)
    return 2 * lanes if is_ragged else lanes  # one masked vector beats two that fill a quarter of a register


def _steps(domain: Domain, groups: Groups, most: float) -> list[Cut]:
    """Cuts the contiguous run into blocks of about `most` elements."""
    lanes = _lanes(domain, groups)
    most = max(1, int(most * domain.choices.work) // lanes)
    steps = evenly(domain.about(ix.ceil_div(size(groups(domain.leader)["run"]), lanes), 4 * most), most)
    return [Cut("run", "block.x"), Cut("run", "serial", steps), Cut("run", "vector", lanes)]


def _by_lanes(loops: Loops, lanes: Cut) -> list[Loops]:
    """Gives each lane of a reduction an accumulator of its own, and combines those in rounds of four."""
    stage = loops.stage
    if (lanes,) not in loops.keys or stage.nest.loops[loops.position(lanes)].kind != "reduction":
        return [loops]
    found = [loops.rfactor({lanes}), loops] if len(stage.nest.leading) < len(loops.keys) - 1 else [loops]
    loops.schedule.parallelize(stage, -1, "serial")
    for few in (Cut("lanes", "vector", count) for count in (16, 4) if count < (lanes.extent or 1)):
        found.append(loops.cut(loops.keys[-1], [Cut("lanes", "serial"), few]).rfactor({few}))
        loops.schedule.parallelize(found[-1].stage, -1, "vector")
    return found


def _interleaved(domain: Domain) -> int:
    """How many of the last dimensions hold pairs or fours, as `stack` on the last axis makes. Lanes run across them.

    The compiler vectorises such short runs of wide elements well enough, unless they are joined from pieces.
    """
    dims, accesses = domain.dims(domain.leader, "outer"), domain.element_accesses
    run = contiguous(dims, accesses)
    if run == dims or domain.guards.resolve(size(run)) not in (2, 4):
        return 0
    gains = _is_narrow(domain) or any(access.when for access in accesses)
    before = contiguous(dims[: -len(run)], accesses)
    return len(run) if gains and not domain.guards.prefers(size(before), _LANES // 2 - 1) else 0


def _pointwise(domain: Domain, caches: Caches) -> None:
    # Two stores that overwrite each other's operands need those loaded first.
    overwritten = sum(map(domain.schedule.fusion.overwrites, domain.schedule.fusion.writes))
    caches.keep([operand.node for operand in caches.operands() if overwritten > 1] + caches.shared(_WORTH_KEEPING))
    groups = with_run(domain, "outer", _interleaved(domain))
    lanes, length = _lanes(domain, groups), size(groups(domain.leader)["run"])
    # Where the length is static, the last iteration takes only the lanes that it needs.
    steps = ix.ceil_div(min(length, _TILE) if isinstance(length, int) else _TILE, lanes)
    run = [Cut("run", "block.x"), Cut("run", "serial", ix.content(steps)), Cut("run", "vector", lanes)]
    is_short = domain.guards.prefers(length, _TILE // 8)
    rows = [Cut("outer", "block.y"), Cut("outer", "serial", 8 if is_short else 1)]
    tiling.tile_stages(domain, rows + run, groups=groups)


def _transposing(domain: Domain, caches: Caches, transpose: Transpose) -> None:
    """Copies a tile in the operand's own order, so that the transposed reads stay in the L1 cache."""
    batch, read, written, _, _ = transpose
    # Consecutive blocks go on along the operand's rows, and so finish the cache lines that a tile's edge cuts.
    blocks = Cut("batch", "block.z"), Cut("written", "block.y"), Cut("read", "block.x")
    nodes = transpose.nodes(domain, caches)
    is_narrow = all(node.dtype.itemsize < 4 for node in nodes)
    takes_whole_rows = is_narrow and domain.guards.prefers(size(written), 2 * _WIDE)
    most = int((2 * _WIDE if takes_whole_rows else _WIDE) * domain.choices.work)
    line = CPU_LINE_BYTES // (2 if is_narrow else 4)
    tall, wide = (power_of_two(domain.about(size(dims), side)) for dims, side in ((read, line), (written, most)))
    if wide > _LANES:
        wide = _LANES * evenly(math.ceil(domain.about(size(written), 8 * most) / _LANES), wide // _LANES)
    loaders = caches.keep(nodes)
    for stage in domain.digits:
        down = Cut("read", "vector" if stage in loaders else "serial", tall)
        across = Cut("written", "serial" if stage in loaders else "vector", wide)
        tile = [*blocks, *([across, down] if stage in loaders else [down, across])]
        Loops(domain, stage).tile(tile, {"batch": batch, "read": read, "written": written})


def _has_tiny_rows(domain: Domain) -> bool:
    """Whether the rows are so short that the lanes should run across them, as for a pooling window."""
    leader, guards = domain.leader, domain.guards
    if domain.keeps_order or domain.dims(leader, "middle"):
        return False
    run = contiguous(domain.dims(leader, "inner"), domain.accesses[leader])
    return guards.prefers(size(run), 7) and not guards.prefers(domain.extent(leader, "outer"), 7)


def _drifts(domain: Domain) -> bool:
    """Whether a long sum must be taken in pieces: float32 can accumulate in float64, but float64 has nothing wider."""
    return any(stage.node.dtype in (dt.float64, dt.TRIPLES[dt.float64]) for stage in domain.reductions)


def _finishing(lanes: int) -> list[Cut]:
    return [Cut("results", "block.x"), Cut("parts", "serial"), Cut("results", "vector", lanes)]


def _columns(domain: Domain) -> None:
    """Lanes run along the results. A block walks down a tile that is wide enough for the hardware to prefetch."""
    groups, length, guards = with_run(domain, "outer"), domain.extent(domain.leader, "inner"), domain.guards
    rest, walk = Cut("outer", "block.z"), Cut("inner", "serial")
    if domain.rereads and not domain.folded and not domain.keeps_order:
        if not guards.prefers(length, _PIECE if _drifts(domain) else _IN_CACHE // _LANES):
            raise ScheduleError(f"the input of the {domain.leader} would leave the cache before it is read again.")
        block, *inside = _steps(domain, groups, min(_TILE, _IN_CACHE / domain.about(length, _IN_CACHE)))
        tiling.tile_stages(domain, [rest, block, walk, *inside], groups=groups)
        return
    block, *inside = _steps(domain, groups, _TILE)
    if guards.prefers(length, _PIECE) and not domain.folded:
        nests = tiling.tile_stages(domain, [rest, block, walk, *inside], groups=groups)
    else:
        parts, walk = Cut("inner", "block.y"), Cut("inner", "serial", _PIECE)
        nests = tiling.tile_in_parts(domain, [rest, block, parts, walk, *inside], _finishing(_LANES), groups)
    tiling.share_first_pass(domain, nests, walk)


def _kept_steps(domain: Domain, caches: Caches, groups: Groups, lanes: Cut) -> Cut:
    """The loop along a row. It also caches the values that are worth it, if the rows are short enough."""
    shared, count = caches.shared(_WORTH_KEEPING), lanes.extent or 1
    lengths = [domain.extent(stage, "inner") for stage in domain.element_stages]
    whole = not any(groups(stage)["inner"] or groups(stage)["middle"] for stage in domain.element_stages)
    if not shared or not whole or not all(domain.guards.prefers(length, _PIECE * count) for length in lengths):
        return Cut("run", "serial")
    caches.keep(shared)
    steps = ix.ceil_div(max(lengths, key=domain.guards.value), count)
    return Cut("run", "serial", power_of_two(domain.about(steps, _PIECE)))


def _short_lanes(domain: Domain, groups: Groups) -> Cut:
    """The vector loop of a short row. Fewer lanes take less work to combine."""
    most = _LANES // 2 if domain.guards.prefers(size(groups(domain.leader)["run"]), 2 * _LANES - 1) else _LANES
    return Cut("run", "vector", min(most, _lanes(domain, groups)))


def _lanes_across(loops: Loops, rows: Cut) -> None:
    """Makes the rows a stage's vector loop, if it has none and keeps a result for each."""
    if (rows,) not in loops.keys or loops.stage.nest.loops[loops.position(rows)].kind == "reduction":
        return
    if (last := loops.stage.nest.loops[-1]).binding != "vector":
        if last.kind == "reduction":
            loops.schedule.parallelize(loops.stage, -1, "unroll")
        loops.schedule.parallelize(loops.bind([rows]).stage, -1, "vector")


def _short_rows(domain: Domain, caches: Caches) -> None:
    """Each stage takes all of a block's rows in turn. Where little is left of each, the lanes run across them."""
    groups = with_run(domain, "inner")
    are_shortest = domain.guards.prefers(domain.extent(domain.leader, "inner"), 2 * _LANES - 1)
    rows = Cut("outer", "serial", _LANES if are_shortest else _SHORT_ROWS)
    lanes = _short_lanes(domain, groups)
    steps = _kept_steps(domain, caches, groups, lanes)
    caches.keep_statistics()
    tile = [Cut("outer", "block.x"), rows, Cut("inner", "serial"), steps, lanes]
    for loops in tiling.tile_stages(domain, tile, groups=groups):
        _by_lanes(loops, lanes)
        _lanes_across(loops, rows)


def _rows(domain: Domain, caches: Caches) -> None:
    """A block is a row, or a piece of one if they are few and long."""
    groups, guards, leader = with_run(domain, "inner"), domain.guards, domain.leader
    lanes, rows = Cut("run", "vector", _lanes(domain, groups)), domain.extent(leader, "outer")
    length, block = domain.extent(leader, "middle", "inner"), Cut("outer", "block.x")
    if domain.dims(leader, "middle") and guards.prefers(domain.extent(leader, "inner"), _SHORT_ROW):
        lanes = _short_lanes(domain, groups)
    drifts, middle = _drifts(domain), None
    is_whole = guards.prefers(length, 2 * _PIECE * _LANES if drifts else _IN_CACHE)
    is_whole = is_whole or (not drifts and (domain.keeps_order or not guards.prefers(rows, _BLOCKS // 4)))
    if is_whole:
        steps, pieces = _kept_steps(domain, caches, groups, lanes), guards.room(domain.extent(leader, "middle"))
        middle = Cut("middle", "serial", pieces)
        tile = [block, middle, Cut("inner", "serial"), steps, lanes]
        nests = tiling.tile_stages(domain, tile, groups=groups)
    elif domain.dims(leader, "middle"):
        raise ScheduleError(f"too few threads would share the work of the {leader}.")
    else:
        run, piece = size(groups(leader)["run"]), _PIECE * (lanes.extent or 1)
        if guards.prefers(run, piece):
            parts, each = Cut("inner", "block.y"), piece // domain.about(run, piece)
            tile = [block, parts, Cut("inner", "serial", each), Cut("run", "serial"), lanes]
        else:
            parts = Cut("run", "block.y")
            tile = [block, Cut("inner", "block.z"), parts, Cut("run", "serial", _PIECE), lanes]
        nests = tiling.tile_in_parts(domain, tile, _finishing(1), groups)
    for loops in nests:
        _by_lanes(loops, lanes)
        if middle and (middle.extent or 1) >= _SHORT_ROWS:
            _lanes_across(loops, middle)


def _with_column_sums(domain: Domain) -> None:
    """A block takes its rows in turn, so that each is read from memory once for both kinds of sum."""
    groups, length = with_run(domain, "inner"), domain.extent(domain.leader, "inner")
    if groups(domain.leader)["inner"] or not domain.guards.prefers(length, _SUMMED_ROW):
        raise ScheduleError(f"the accumulators of the {domain.across_rows[0]} would not fit the cache.")
    lanes = Cut("run", "vector", _lanes(domain, groups))
    steps = Cut("run", "serial", domain.about(ix.ceil_div(length, lanes.extent or 1), _SUMMED_ROW))
    each = max(8, domain.about(domain.extent(domain.leader, "outer"), _BLOCKS * _PIECE) // _BLOCKS)
    parts, walk = Cut("outer", "block.x"), Cut("outer", "serial", each)
    nests = tiling.tile_in_parts(domain, [parts, walk, steps, lanes], _finishing(_LANES), groups)
    tiling.share(domain, [part for loops in nests for part in _by_lanes(loops, lanes)], walk)
