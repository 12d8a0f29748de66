"""Turns a pattern's tile into scheduling steps, for stages that may have only some of the tile's dimensions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fusewright.ir import index as ix
from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.errors import ScheduleError
from fusewright.schedule import Stage
from fusewright.schedule.auto.dims import LEVELS, Dim, Level, size
from fusewright.schedule.auto.domain import Domain, contiguous
from fusewright.schedule.nest import BLOCKS

#: A stage's dimensions, under the names that a tile knows them by.
Groups: TypeAlias = Callable[[Stage], dict[str, list[Dim]]]


def ceil_div(a: float, b: float) -> int:
    return int(-(-a // b))


def power_of_two(least: float) -> int:
    return 1 << (max(1, ceil_div(least, 1)) - 1).bit_length()


def evenly(count: int, most: int) -> int:
    """A size from half of `most` up to it, whose pieces cover `count` with little to spare."""
    sizes = range(min(count, most), min(count, most) // 2, -1)
    return min(sizes, key=lambda size: ceil_div(count, size) * (size + most / 16))


@dataclass(frozen=True, eq=False)
class Cut:
    """One loop of a tile, over part of a `group` of dimensions. With no extent, it takes the remaining iterations."""

    group: str
    binding: str
    extent: int | None = None
    aligned: int = 1  # for a group's first cut, the factor that the group's loop is aligned to


class Loops:
    """A stage's loops, each known by the dimensions or the cut that it runs over."""

    def __init__(self, domain: Domain, stage: Stage, whole: Loops | None = None) -> None:
        """`whole` is the reduction that a partial one was cut from."""
        self.domain, self.stage, self.origin = domain, stage, whole.stage if whole else stage
        self.schedule = domain.schedule
        keys = whole.keys if whole else [domain.digits[stage].get(axis, ()) for axis in stage.axes]
        self.keys: list[tuple[Hashable, ...]] = list(keys)

    def position(self, cut: Cut) -> int:
        return self.keys.index((cut,))

    def _last(self, positions: Sequence[int]) -> None:
        count = len(self.keys)
        if list(positions) != list(range(count - len(positions), count)):
            self.schedule.reorder(self.stage, list(positions))
            staying = [key for at, key in enumerate(self.keys) if at not in positions]
            self.keys = staying + [self.keys[at] for at in positions]

    def _separate(self, members: Sequence[Hashable]) -> None:
        """Splits each axis whose dimensions are not neighbours among the members."""
        guards, neighbours = self.domain.guards, set(itertools.pairwise(members))
        for position in reversed(range(len(self.keys))):
            for at in reversed(range(1, len(self.keys[position]))):
                key = self.keys[position]
                if key[at - 1 : at + 1] not in neighbours and not set(members).isdisjoint(key[at - 1 : at + 1]):
                    fast = size(dim for dim in key[at:] if isinstance(dim, Dim))
                    for name in sorted(ix.names(guards.resolve(fast))):  # each by itself, for the algebra to see
                        guards.fix(ix.symbol(name))
                    self.schedule.split(self.stage, position, guards.fix(fast))
                    self.keys[position : position + 1] = [key[:at], key[at:]]

    def cut(self, members: Sequence[Hashable], cuts: Sequence[Cut]) -> Loops:
        """Merges the members' loops, and splits the result into the cuts, from the slowest."""
        self._separate(members)
        found = sorted((members.index(key[0]), at) for at, key in enumerate(self.keys) if key and key[0] in members)
        if not found:
            return self
        positions = [at for at, key in enumerate(self.keys) if not key] + [at for _, at in found]
        self._last(positions)
        start = len(self.keys) - len(positions)
        for _ in positions[1:]:
            self.schedule.merge(self.stage, start)
        if cuts[0].aligned > 1:
            self.schedule.align(self.stage, start, cuts[0].aligned)
        cuts = [cut for cut in cuts if cut.extent != 1] or cuts[:1]
        rest = next((at for at, cut in enumerate(cuts) if cut.extent is None), 0)
        if cuts[rest].extent:
            self.schedule.bound(self.stage, start, math.prod(cut.extent or 1 for cut in cuts))
        for at, cut in enumerate(cuts[:rest]):
            self.schedule.split(self.stage, start + at, cut.extent or 1, inner=False)
        for cut in reversed(cuts[rest + 1 :]):
            self.schedule.split(self.stage, start + rest, cut.extent or 1)
        self.keys[start:] = [(cut,) for cut in cuts]
        return self

    def rfactor(self, staying: Collection[Hashable]) -> Loops:
        """The loops of a new stage, which reduces all but these."""
        loops = self.stage.nest.loops
        moved = [at for at, key in enumerate(self.keys) if loops[at].kind == "reduction" and key[0] not in staying]
        partial = Loops(self.domain, self.schedule.rfactor(self.stage, moved), self)
        self.keys = [key for at, key in enumerate(self.keys) if at not in moved]
        return partial

    def bind(self, tile: Sequence[Cut]) -> Loops:
        """Puts the loops in the tile's order, and binds them."""
        cuts = [cut for cut in tile if (cut,) in self.keys]
        self._last([self.position(cut) for cut in cuts])
        for cut in cuts:
            if cut.binding != "serial":
                self.schedule.parallelize(self.stage, self.position(cut), cut.binding)
        return self

    def tile(self, tile: Sequence[Cut], groups: Mapping[str, Sequence[Hashable]]) -> Loops:
        for group, members in groups.items():
            self.cut(members, [cut for cut in tile if cut.group == group])
        return self.bind(tile)


def share(domain: Domain, nests: Sequence[Loops], cut: Cut) -> None:
    """Runs the stages in one loop, which the last of them owns."""
    order = domain.schedule.stages
    nests = sorted((loops for loops in nests if (cut,) in loops.keys), key=lambda loops: order.index(loops.stage))
    for loops in nests[:-1]:
        domain.schedule.compute_with(loops.stage, nests[-1].stage.name, nests[-1].position(cut))


def share_first_pass(domain: Domain, nests: Sequence[Loops], cut: Cut) -> None:
    """Runs in one loop the stages that are as long as the leader, and that need no reduction's result."""
    length = domain.extent(domain.leader, "inner")
    early = (loops for loops in nests if loops.stage not in domain.waiting)
    share(domain, [loops for loops in early if domain.extent(loops.origin, "inner") == length], cut)


def by_level(domain: Domain) -> Groups:
    return lambda stage: {level: domain.dims(stage, level) for level in LEVELS}


def _before_common_run(domain: Domain, level: Level) -> list[Dim]:
    """The dimensions before the shortest run, if the stages have dimensions of their own but of the same extents."""
    dims = {stage: domain.dims(stage, level) for stage in domain.element_stages}
    if len({tuple(dim.extent for dim in own) for own in dims.values()}) > 1:
        return []
    count = min(len(contiguous(own, domain.accesses[stage])) for stage, own in dims.items())
    return [dim for own in dims.values() for dim in own[:-count]]


def with_run(domain: Domain, level: Level, joined: int = 0) -> Groups:
    """Groups by level, with a further group "run": the level's last dimensions that are contiguous in every access.

    The last `joined` dimensions are part of the run anyway.
    """
    dims, others = domain.dims(domain.leader, level), []
    if not domain.keeps_order and all(domain.dims(stage, level) == dims for stage in domain.element_stages):
        rest = dims[: len(dims) - joined]
        run = [*contiguous(rest, domain.element_accesses), *dims[len(rest) :]]
        others = [dim for dim in dims if dim not in run]
    elif not domain.reductions and not joined:
        others = _before_common_run(domain, level)

    def groups(stage: Stage) -> dict[str, list[Dim]]:
        run = [dim for dim in domain.dims(stage, level) if dim not in others]
        return {name: [dim for dim in domain.dims(stage, name) if dim not in run] for name in LEVELS} | {"run": run}

    return groups


def tile_stages(
    domain: Domain, tile: Sequence[Cut], stages: Iterable[Stage] | None = None, groups: Groups | None = None
) -> list[Loops]:
    """Applies the tile to the stages, by default to all. By default the tile's groups are the levels."""
    members = groups or by_level(domain)
    return [Loops(domain, stage).tile(tile, members(stage)) for stage in (domain.digits if stages is None else stages)]


def tile_flat(domain: Domain, stage: Stage, dims: Sequence[Dim], count: int, across: int, down: int) -> None:
    """A block of `across` by `down` threads moves `count` consecutive elements, in whole vectors."""
    block, run = Cut("all", "block.x"), Cut("all", "serial", count)
    lanes = {"unroll": None, "thread.y": down, "thread.x": across, "vector": VECTOR_BYTES // stage.node.dtype.itemsize}
    inside = [Cut("run", *cut) for cut in lanes.items()]
    Loops(domain, stage).cut(dims, [block, run]).cut([run], inside).bind([block, *inside])


def tile_in_parts(
    domain: Domain, tile: Sequence[Cut], finish: Sequence[Cut], groups: Groups | None = None
) -> list[Loops]:
    """As `tile_stages`, but each block of a reduction has partial results of its own, which a second kernel combines.

    That kernel's tile is `finish`, whose groups are "parts" and "results". Its stages are not returned.
    """
    cut_up = domain.across_rows or domain.reductions
    later = set(cut_up)
    for stage, body in domain.bodies.items():
        if not later.isdisjoint(body.producers):
            if domain.spans_elements(stage):
                raise ScheduleError(f"the {stage} needs a reduction so long that a second kernel must finish it.")
            later.add(stage)
    nests = tile_stages(domain, tile, [stage for stage in domain.digits if stage not in later], groups)
    for stage in (stage for stage in domain.bodies if stage in later):
        loops, members, reduced = Loops(domain, stage), (groups or by_level(domain))(stage), domain.reduced(stage)
        apart: list[Hashable] = []
        if stage in cut_up:
            names = [name for name, dims in members.items() if {*dims} & {*reduced} - {*domain.folded}]
            apart = [*(cut for cut in tile if cut.group in names and cut.binding in BLOCKS), *domain.folded]
            for name in names:
                loops.cut(members.pop(name), [cut for cut in tile if cut.group == name])
            nests.append(loops.rfactor(apart).tile(tile, members))
        loops.tile(finish, {"parts": apart, "results": [dim for dim in domain.dims(stage) if dim not in reduced]})
    return nests
