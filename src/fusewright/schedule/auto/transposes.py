"""Finds the operands whose contiguous axis differs from the results'."""

from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.nodes import Node
from fusewright.schedule.auto.caches import Caches
from fusewright.schedule.auto.dims import Dim
from fusewright.schedule.auto.domain import Access, Domain, contiguous

#: Fewer elements than this are not worth a tile.
_LEAST = 4096


class Transpose(NamedTuple):
    """The results' dimensions in three parts. `crossing` accesses are contiguous along the `read` ones."""

    batch: list[Dim]
    read: list[Dim]
    written: list[Dim]
    crossing: list[Access]
    straight: list[Access]

    def nodes(self, domain: Domain, caches: Caches) -> list[Node]:
        """The nodes to compute in the operands' order: the operands, or the result if its weights have that order."""
        fusion, buffers = domain.schedule.fusion, {access.buffer for access in self.crossing}
        weights = [ix.names(access.address) for access in self.straight if not access.streams]
        along, across = (sum(side[-1].name in names for names in weights) for side in (self.read, self.written))
        results = [node for node in fusion.writes if node in caches.whole]
        streams = sum(access.streams for access in self.straight)
        if along > across and streams == len(results) == len(fusion.writes) == 1:
            return results
        operands = [node for node, streams in caches.operands() if streams and fusion.operand(node) in buffers]
        operands = operands or [node for node, buffer in fusion.reads.items() if buffer in buffers]  # pieces
        return caches.above_views(operands, caches.has_own_axes)


def find_transpose(domain: Domain, caches: Caches) -> Transpose | None:
    leader, dims = domain.leader, domain.dims(domain.leader)
    if len(dims) < 2 or any(domain.dims(stage) != dims for stage in domain.bodies):
        return None
    accesses = domain.element_accesses
    kept = {domain.schedule.fusion.operand(node) for node, streams in caches.operands() if streams}
    fastest = {access: domain.fastest_in(leader, access) for access in accesses if access.streams}
    pieces = {access: dim for access, dim in fastest.items() if access.when and access.buffer not in kept}
    fastest = {access: dim for access, dim in fastest.items() if access.buffer in kept}
    if domain.target.is_gpu and domain.caching and {*fastest.values()} <= {dims[-1]} and len({*pieces.values()}) == 1:
        fastest = pieces  # a concatenation whose large pieces all have one order is transposed as a whole
    other = next((dim for dim in fastest.values() if dim is not dims[-1]), None)
    if other is None or domain.guards.prefers(domain.extent(leader), _LEAST):
        return None
    crossing, end = [access for access, dim in fastest.items() if dim is other], dims.index(other) + 1
    read = contiguous(dims[:end], crossing)
    straight = [access for access in accesses if access not in crossing]
    found = Transpose(dims[: end - len(read)], read, dims[end:], crossing, straight)
    return found if all(node in caches.uses for node in found.nodes(domain, caches)) else None
