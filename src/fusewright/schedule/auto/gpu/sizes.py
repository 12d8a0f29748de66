"""The sizes that the GPU patterns share: vector widths, unroll factors and block sizes."""

from collections.abc import Mapping, Sequence

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import cost
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.target import SECTOR_BYTES
from fusewright.schedule import Stage
from fusewright.schedule.auto.dims import Dim, number, size
from fusewright.schedule.auto.domain import Access, Domain, contiguous
from fusewright.schedule.auto.limits import BLOCK_BYTES, cluster_for
from fusewright.schedule.auto.tiling import ceil_div
from fusewright.schedule.place import MOST_FLOAT32_TERMS

#: Loads of this many bytes from each thread, in flight together, keep the memory busy. It takes twice as
#: many where an op as slow as exp keeps the threads computing for longer.
_BYTES_IN_FLIGHT, _SLOW_OP = 32, 15
#: A thread that takes more elements, bytes or instructions than this at once only runs out of registers.
MOST_ELEMENTS, _MOST_BYTES, _MOST_WORK = 32, 256, 2048
#: A thread sums at most this many terms serially. More would need a float64 accumulator, which is slow.
LONGEST_RUN = MOST_FLOAT32_TERMS


def width_along(domain: Domain, runs: Mapping[Stage, tuple[list[Dim], list[Access]]], ragged: bool = False) -> int:
    """The vector width along these dimensions. With `ragged`, the last of one contiguous run may be partial.

    It is as wide as the lengths and addresses allow. Where they allow nothing, neighbouring threads take neighbouring
    elements, which is faster than wide accesses that must be shifted into place.
    """
    guards = domain.guards
    every = ((stage, access, dims[-1]) for stage, (dims, accesses) in runs.items() for access in accesses)
    consecutive = [(stage, access) for stage, access, last in every if ix.slope(access.address, last.name) == 1]
    itemsizes = [access.buffer.dtype.itemsize for _, access in consecutive if access.streams]
    if not itemsizes:
        return 1
    widest = max(access.buffer.dtype.itemsize for _, access in consecutive)
    # A thread's weights take at most a sector, or each load of a warp would touch a cache line for every thread.
    width = max(1, min(VECTOR_BYTES // max(itemsizes), SECTOR_BYTES // widest))
    tails = {stage: contiguous(dims, accesses) for stage, (dims, accesses) in runs.items()}
    for stage, run in tails.items():
        may_be_partial = ragged and len(run) == len(runs[stage][0])
        if not may_be_partial or domain.reductions:
            whole = guards.assume_multiple(guards.resolve(size(run)), width)
            width = width if may_be_partial else whole
    for stage, (buffer, address, when, streams) in sorted(consecutive, key=lambda pair: not pair[1].streams):
        at_start = {dim.name: 0 for dim in tails[stage]}
        masks = [mask for mask in when if not ix.names(mask).isdisjoint(at_start)]  # the others take whole runs
        for x in (address, *(mask + (ix.slope(mask, tails[stage][-1].name) == -1) for mask in masks)):
            aligned = guards.assume_multiple(ix.substitute(x, at_start), width)
            width = aligned if streams else width
        width = min(width, max(1, buffer.alignment // buffer.dtype.itemsize)) if streams else width
    return width


def vector_width(domain: Domain, ragged: bool = False) -> int:
    runs = {s: (domain.fastest(s), domain.accesses[s]) for s in domain.element_stages if domain.fastest(s)}
    return width_along(domain, runs, ragged)


def aligned_width(domain: Domain, width: int) -> int:
    """The vector width that `align` allows for unaligned rows, if all arrays have one row-major layout; else 0."""
    dims, accesses = domain.dims(domain.leader), domain.element_accesses
    rows = [dim for dim in dims if dim.level == "outer"]
    widest = max((access.buffer.dtype.itemsize for access in accesses if access.streams), default=VECTOR_BYTES)
    if not domain.caching or width * widest >= VECTOR_BYTES or not rows or dims[: len(rows)] != rows:
        return 0
    if any(domain.along(s, s.axes) != dims for s in domain.element_stages):
        return 0
    axes = (axis for stage in domain.element_stages for axis in domain.digits[stage].values())
    if any(len({dim.level for dim in axis}) > 1 for axis in axes):
        return 0  # `align` finds a row's start from whole axes
    place, resolve = domain.guards.resolve(number(dims)), domain.guards.resolve
    for access in accesses:
        is_alike = resolve(access.address) == place and access.buffer.alignment == VECTOR_BYTES and not access.when
        if not is_alike and any(dim.name in ix.names(access.address) for dim in dims[len(rows) :]):
            return 0
    return VECTOR_BYTES // widest


def _loaded_bytes(domain: Domain) -> list[int]:
    """The size of an element of each array that is streamed in."""
    is_masked = {access.buffer: bool(access.when) for access in domain.element_accesses if access.streams}
    read = [buffer for buffer in is_masked if buffer in domain.schedule.fusion.reads.values()]
    pieces = [buffer for buffer in read if is_masked[buffer]]  # of a concatenation, which count as one
    return [buffer.dtype.itemsize for buffer in read if buffer not in pieces[1:]]


def element_bytes(domain: Domain) -> int:
    """The size of the smallest element that is streamed in, or if there is none, streamed out."""
    streamed = (access.buffer.dtype.itemsize for access in domain.element_accesses if access.streams)
    return min(_loaded_bytes(domain) or streamed, default=4)


def in_flight(domain: Domain, width: int, eager: bool = False, least: int = 1, held: bool = False) -> int:
    """How many vectors a thread takes at once.

    An `eager` thread runs at low occupancy. Vectors that are `held` across a reduction occupy registers for longer.
    """
    nodes, loaded = domain.schedule.fusion.nodes, _loaded_bytes(domain)
    streamed = {(access.buffer, access.address) for access in domain.element_accesses if access.streams}
    each = sum(max(width * buffer.dtype.itemsize, 4) for buffer, _ in streamed)
    largest = max(domain.value(domain.dims(stage)) for stage in domain.bodies)
    work = width * sum(cost(node) for node in nodes if 2 * domain.guards.value(ix.product(node.shape)) > largest)
    elements = 2 * MOST_ELEMENTS if eager else MOST_ELEMENTS
    room = min(elements // width, MOST_ELEMENTS, _MOST_BYTES // max(1, each), _MOST_WORK // max(1, work))
    is_slow = not held and max(map(cost, nodes)) >= _SLOW_OP
    wanted = _BYTES_IN_FLIGHT * domain.choices.work * (2 if eager or is_slow else 1)
    return max(1, min(room, max(least, ceil_div(wanted, width * sum(loaded)) if loaded else 2)))


def on_chip_unroll(domain: Domain, width: int) -> int:
    """The vectors that a thread takes at once from shared memory. Many threads share an SM's registers."""
    accesses = ((access, domain.fastest(stage)) for stage in domain.waiting for access in domain.accesses[stage])
    weights = sum(
        max(4, width * access.buffer.dtype.itemsize)
        for access, dims in accesses
        if not access.streams and any(dim.name in ix.names(access.address) for dim in dims[-1:])
    )
    elements = int(16 * domain.choices.work)
    most = min(elements // width, 4 * elements // max(1, weights))
    return max(1, min(in_flight(domain, width, eager=True, least=16), most))


def block_threads(domain: Domain, usual: int) -> int:
    return max(domain.target.warp_size, min(domain.target.max_threads, int(usual * domain.choices.threads)))


def not_on_chip(domain: Domain) -> ScheduleError:
    return ScheduleError(f"the input of the {domain.leader} is too large to stay on chip until it is read again.")


def cluster_size(domain: Domain, total: int, tiles: Index, width: int, spread: float = 1) -> int | None:
    """The blocks that should keep a tile of `total` bytes, or None to read it twice."""
    count, access = domain.about(tiles, 3 * domain.target.sm_count), width * element_bytes(domain)
    return cluster_for(total, count, domain.target, access, spread * domain.choices.blocks)


def on_chip(
    domain: Domain, kept: Sequence[Node], elements: int, tiles: Index, width: int, spread: float = 1
) -> tuple[int, int]:
    """The blocks and the threads of a cluster whose shared memory holds a tile of this many elements."""
    total = elements * (sum(node.dtype.itemsize for node in kept) or element_bytes(domain))
    blocks = cluster_size(domain, total, tiles, width, spread)
    if blocks is None:
        raise not_on_chip(domain)
    each = total / blocks
    return blocks, block_threads(domain, 256 if each <= BLOCK_BYTES / 2.1 else 512)
