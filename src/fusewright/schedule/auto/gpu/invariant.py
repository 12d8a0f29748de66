"""Reductions whose order follows from their length alone, so that a row has the same bits in any batch."""

from fusewright.ir import index as ix
from fusewright.schedule.auto.caches import Caches
from fusewright.schedule.auto.domain import Domain
from fusewright.schedule.auto.gpu import parts, sizes
from fusewright.schedule.auto.limits import BLOCK_BYTES, IN_REGISTERS
from fusewright.schedule.auto.tiling import Cut, ceil_div, power_of_two, tile_stages

_WIDTH, _THREADS = 4, 256


def schedule(domain: Domain) -> str:
    (_rows if domain.pattern == "rows" else _columns)(domain)
    return f"batch-invariant {domain.pattern}"


def _parts(domain: Domain, each: int) -> int:
    """The number of parts to split the reduction into, so that none has more than `each` elements."""
    return power_of_two(domain.about(ix.ceil_div(domain.extent(domain.leader, "inner"), each), 2**20))


def _rows(domain: Domain) -> None:
    guards, caches, block = domain.guards, Caches(domain), Cut("outer", "block.x")
    width = guards.assume_multiple(domain.extent(domain.leader, "inner"), _WIDTH)
    sizes.vector_width(domain)  # for the alignment that it guards
    length, longest = domain.extent(domain.leader, "inner"), guards.value(domain.longest)
    threads = power_of_two(domain.about(ix.ceil_div(length, 16), _THREADS))
    unroll, lanes = sizes.MOST_ELEMENTS // width, [Cut("inner", "thread.x", threads), Cut("inner", "vector", width)]
    if guards.at_most(length, IN_REGISTERS["rows"]):
        caches.keep(caches.streams() + caches.shared(least_cost=1))
        steps = Cut("inner", "unroll", ceil_div(longest, threads * width))
        tile_stages(domain, [block, Cut("outer", "thread.y", max(1, 128 // threads)), steps, *lanes])
    elif (count := _parts(domain, _THREADS * sizes.LONGEST_RUN)) == 1 and domain.rereads:
        kept = caches.narrowest()
        fits = longest * sum(node.dtype.itemsize for node in kept) <= BLOCK_BYTES
        caches.keep(kept if fits else [], "shared")
        walk = Cut("inner", "serial", ceil_div(longest, threads * width * unroll))
        tile_stages(domain, [block, walk, Cut("inner", "unroll", unroll), *lanes])
    else:
        parts.stream(domain, [block], count, [Cut("inner", "unroll", unroll), *lanes])


def _columns(domain: Domain) -> None:
    """Each thread walks a column, or 256 elements of it."""
    lanes = [Cut("outer", "thread.x", 128), Cut("outer", "vector", min(_WIDTH, sizes.vector_width(domain)))]
    parts.stream(domain, [Cut("outer", "block.x")], _parts(domain, 256), [Cut("inner", "unroll", 8), *lanes])
