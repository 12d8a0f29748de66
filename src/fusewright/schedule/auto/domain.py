"""What the patterns need to know of a fusion: its dimensions, what reduces them, and their strides."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer
from fusewright.ir.choices import Choices
from fusewright.ir.errors import ScheduleError
from fusewright.ir.index import Index
from fusewright.ir.target import Target
from fusewright.schedule import Schedule, Stage
from fusewright.schedule.auto.dims import Digits, Dim, Level, Matcher, number, size, step
from fusewright.schedule.inline import Body, inline

#: Up to this many elements, another launch costs more than poorly coalesced accesses do.
SMALL = 2**16
#: Runs of fewer elements than this waste most of each access, if a reduction has many of them far apart.
_SHORT_RUN, _MANY_RUNS = 32, 128


class Access(NamedTuple):
    """An access to memory at a flat address. One that `streams` touches a new element each time, unlike a weight."""

    buffer: Buffer
    address: Index
    when: tuple[Index, ...]
    streams: bool = False


class ChannelGroups(NamedTuple):
    """The dimensions of a channels-last group reduction, in memory order. It reduces `spatial` and `channels`."""

    batch: list[Dim]
    spatial: list[Dim]
    groups: list[Dim]
    channels: list[Dim]  # within one group


def contiguous(dims: Sequence[Dim], accesses: Sequence[Access]) -> list[Dim]:
    """The longest tail of the dimensions that every access covers with a single stride."""
    indices = [x for access in accesses for x in (access.address, *access.when)]
    for position in reversed(range(1, len(dims))):
        outer, inner = dims[position - 1 : position + 1]
        for x in indices:
            slow, fast = ix.slope(x, outer.name), ix.slope(x, inner.name)
            if fast is None or slow != fast * inner.extent:
                return list(dims[position:])
    return list(dims)


class Domain:
    """A fusion's iteration space. Its `leader` is the stage whose memory order sets the order of the loops.

    The pattern is "pointwise" with no reduction, "rows" if the fastest dimension is reduced, and otherwise "columns".
    """

    def __init__(self, schedule: Schedule, target: Target, choices: Choices, caching: bool) -> None:
        self.schedule, self.target, self.choices, self.caching = schedule, target, choices, caching
        self.guards, self._matcher = schedule.guards, Matcher(schedule.guards)
        self.bodies: dict[Stage, Body] = {stage: inline(stage) for stage in schedule.stages}
        self._axis_accesses = {stage: self._in_memory(stage, body) for stage, body in self.bodies.items()}
        self.reductions = [stage for stage in self.bodies if stage.role == "reduce"]
        self.leader = max(self.reductions or self.bodies, key=self._rank_as_leader)
        self.digits: dict[Stage, dict[str, Digits]] = {}
        self._match()
        self.accesses = {stage: self._in_dims(stage) for stage in self.bodies}
        self.channel_groups = self._find_channel_groups()
        #: Short runs that the reductions take last, so that until then they count as outer.
        self.folded = [] if self.channel_groups else self._fold()
        along_rows = any(dim.level == "inner" for dim in self.dims(self.leader)[-1:])
        self.pattern = "pointwise" if not self.reductions else "rows" if along_rows else "columns"
        if choices.batch_invariant and self.reductions:  # a batch of one must not change it
            self.pattern = "columns" if list(self.leader.axes)[-1] in self.leader.result_axes else "rows"
        #: The reductions across the rows, with a result for each column, such as the gradient of a norm's weight.
        self.across_rows = [stage for stage in self.reductions if self._levels(stage, reduced=True) == {"outer"}]
        self.across_rows = [stage for stage in self.across_rows if self._levels(stage, reduced=False) == {"inner"}]
        self._find_middle()
        self._require_one_domain()

    def value(self, dims: Iterable[Dim]) -> int:
        return self.guards.value(size(dims))

    def about(self, x: Index, most: int) -> int:
        """The size hint of `x`, up to `most`. A call outside the powers of two around it is planned again."""
        found = min(most, self.guards.room(x))
        above = 1 << (found - 1).bit_length()
        self.guards.prefers(x, above // 2)
        if found < most:
            self.guards.prefers(x, above)
        return found

    def dims(self, stage: Stage, *levels: Level) -> list[Dim]:
        """A stage's dimensions of these levels, by default of all, from the slowest to the fastest in the leader."""
        found = (dim for digits in self.digits[stage].values() for dim in digits)
        return sorted((dim for dim in found if not levels or dim.level in levels), key=lambda dim: dim.place)

    def along(self, stage: Stage, axes: Iterable[str]) -> list[Dim]:
        """The dimensions of these axes, in their order."""
        return [dim for axis in axes for dim in self.digits[stage].get(axis, ())]

    def extent(self, stage: Stage, *levels: Level) -> Index:
        return self.guards.resolve(size(self.dims(stage, *levels)))

    def reduced(self, stage: Stage) -> list[Dim]:
        return [dim for axis, digits in self.digits[stage].items() if axis not in stage.result_axes for dim in digits]

    def _levels(self, stage: Stage, reduced: bool) -> set[Level]:
        return {dim.level for dim in self.dims(stage) if (dim in self.reduced(stage)) == reduced}

    def _in_memory(self, stage: Stage, body: Body) -> list[Access]:
        """The stage's accesses to memory. The first moves the most bytes, and the store wins a tie."""
        reads = ((read.source, read) for read in body.reads if isinstance(read.source, Buffer))
        found = [Access(buffer, buffer.address(read.at), read.when + body.masks) for buffer, read in reads]
        dest, axes = body.dest.source if body.dest else None, stage.axes.keys()
        return sorted(found, key=lambda f: (-len(ix.names(f.address) & axes), f.buffer != dest, -f.buffer.dtype.bits))

    def _in_dims(self, stage: Stage) -> list[Access]:
        """The stage's accesses, in terms of its dimensions instead of its axes."""
        values = {axis: number(digits) for axis, digits in self.digits[stage].items()}
        dims, found = {dim.name for dim in self.dims(stage)}, []
        for buffer, address, when, _ in self._axis_accesses[stage]:
            address, *conditions = (ix.substitute(self.guards.resolve(x), values) for x in (address, *when))
            named = ix.names(address).difference(self.guards.hints)
            gathers = bool(named - dims) and bool(named & dims)
            found.append(Access(buffer, address, tuple(conditions), gathers or named >= dims))
        return found

    def _memory_order(self, stage: Stage) -> list[tuple[str, Index]]:
        """The axes in memory order, with their lengths. An axis that a reshape made of two appears twice."""
        address = self._axis_accesses[stage][0].address if self._axis_accesses[stage] and not self.keeps_order else 0
        parts: list[tuple[str, Index, int]] = []
        for axis, extent in self._matcher.extents.get(stage, {}).items():
            cuts = [a.args[1] for a in ix.atoms(address) if a.op == "%" and ix.lone_symbol(a.args[0]) == axis]
            if cuts and (count := ix.exact_quotient(extent, cuts[0])):
                slow = ix.substitute(address, {axis: ix.open_variable(axis) * cuts[0]})
                parts.append((axis, count, step(slow, axis, self.guards)))
                extent = cuts[0]
            parts.append((axis, extent, step(address, axis, self.guards)))
        steps = [distance for *_, distance in parts]
        for position in reversed(range(len(parts))):  # an axis that moves nothing keeps its place
            steps[position] = steps[position] or max(steps[position + 1 :], default=0)
        for position in range(1, len(parts)):  # and an axis's fast part stays the later one
            if parts[position][0] == parts[position - 1][0]:
                steps[position] = min(steps[position - 1 : position + 1])
        return [parts[at][:2] for at in sorted(range(len(parts)), key=lambda at: -steps[at])]

    @property
    def keeps_order(self) -> bool:
        """Whether the order of a sum must not depend on strides, or on anything outside its row."""
        return self.choices.batch_invariant and bool(self.reductions)

    def _rank_as_leader(self, stage: Stage) -> tuple[int, bool, int]:
        """Ranks the stages to lead: the largest wins, and then the reduction of the shortest contiguous runs."""
        self._matcher.add(stage, stage.axes)
        is_along = any(axis not in stage.result_axes for axis, _ in self._memory_order(stage)[-1:])
        kept, whole = (ix.product(stage.axes[axis] for axis in axes) for axes in (stage.result_axes, stage.axes))
        return self.guards.value(whole), is_along, self.guards.value(kept)

    def _match(self) -> None:
        matcher = self._matcher
        for stage in self.bodies:
            matcher.add(stage, stage.axes)
        reads = [(stage, read) for stage, body in self.bodies.items() for read in body.reads]
        for reader, read in sorted(reads, key=lambda pair: isinstance(pair[1].source, Buffer)):
            source, index = read.source, read.at
            names = source.result_axes if isinstance(source, Stage) else [f"a{axis}" for axis in range(len(index))]
            if isinstance(source, Buffer):
                matcher.add(source, dict(zip(names, source.shape, strict=True)))
            matcher.link(reader, source, dict(zip(names, index, strict=True)))
        for seed in (self.leader, *self.bodies):
            known = self.digits[seed] = matcher.digits[seed]
            if self.target.is_gpu and matcher.extents[seed].keys() - known.keys():
                self._match_by_shared_value(seed)
            if missing := matcher.extents[seed].keys() - known.keys():
                kept = seed.result_axes if seed.role == "reduce" or not self.reductions else ()
                for place, (axis, extent) in enumerate(self._memory_order(seed)):
                    if axis in missing:
                        dim = matcher.dim(extent, (place,), "outer" if axis in kept else "inner")
                        known[axis] = (*known.get(axis, ()), dim)
                matcher.spread()

    def _match_by_shared_value(self, stage: Stage) -> None:
        """Matches a stage through a value that the leader also computes, where views hide the operands' axes."""
        if stage is self.leader:
            return
        theirs = {use.node: use for use in self.bodies[self.leader].uses if not use.when}
        for node, at, when in reversed(self.bodies[stage].uses):
            if node in theirs and not when and ix.names(*at) >= self._matcher.extents[stage].keys():
                axes = [f"a{axis}" for axis in range(len(at))]
                self._matcher.add(node, dict(zip(axes, node.shape, strict=True)))
                for reader, index in ((self.leader, theirs[node].at), (stage, at)):
                    self._matcher.link(reader, node, dict(zip(axes, index, strict=True)))
                self._matcher.spread()
                return

    def adopt(self, stage: Stage, reader: Stage, at: Sequence[Index]) -> None:
        """Gives a new stage the dimensions by which its reader indexes it."""
        self._matcher.add(stage, stage.axes)
        self._matcher.link(reader, stage, dict(zip(stage.result_axes, at, strict=True)))
        self._matcher.spread()
        self.digits[stage] = self._matcher.digits[stage]
        if self.digits[stage].keys() != self._matcher.extents[stage].keys():
            raise ScheduleError(f"the {stage} has an axis that spans both the rows and the elements within them.")

    def _set_level(self, dims: Sequence[Dim], level: Level) -> None:
        for dim in (dim for digits in self._matcher.digits.values() for axis in digits.values() for dim in axis):
            dim.level = level if (dim.root or dim) in dims else dim.level

    def _find_channel_groups(self) -> ChannelGroups | None:
        """Detects a GPU reduction whose operands are all channels-last, and whose results are all channels-first."""
        dims = self.dims(self.leader)
        runs = [list(run) for _, run in itertools.groupby(dims, lambda dim: dim.level)]
        runs = [[], *runs] if dims and dims[0].level == "inner" else runs
        if not self.target.is_gpu or not self.caching or self.keeps_order or len(runs) not in (3, 4):
            return None
        found = ChannelGroups(*[*runs, []][:4])
        element_stages = [stage for stage in self.bodies if self.dims(stage, "inner")]
        if any(self.dims(stage) != dims for stage in element_stages):
            return None
        if any({*self.reduced(stage)} != {*found.spatial, *found.channels} for stage in self.reductions):
            return None
        written = {*self.schedule.fusion.writes.values()}
        streams = ((stage, access) for stage in element_stages for access in self.accesses[stage] if access.streams)
        orders = {(access.buffer in written, self.fastest_in(stage, access)) for stage, access in streams}
        is_transposed = orders == {(False, dims[-1]), (True, found.spatial[-1])}
        return found if is_transposed and not self._is_small(self.leader) else None

    def _fold(self) -> list[Dim]:
        """Makes a short contiguous run outer, if the reduction has many such runs, and returns its dimensions."""
        dims = self.dims(self.leader)
        last = max((at for at, dim in enumerate(dims) if dim.level == "outer"), default=-1)
        run, others = dims[last + 1 :], [dim for dim in dims[: last + 1] if dim.level == "inner"]
        if self.keeps_order or not run or not others or not self.guards.prefers(size(run), _SHORT_RUN - 1):
            return []
        if self.guards.prefers(size(others), _MANY_RUNS) or self._is_small(self.leader):
            return []
        self._set_level(run, "outer")
        return run

    def _find_middle(self) -> None:
        coarser = (stage for stage in self.reductions if stage not in self.across_rows)
        middle = [dim for s in coarser for dim in self.reduced(s) if dim.level == "outer" and dim not in self.folded]
        self._set_level([dim.root or dim for dim in middle], "middle")
        may_differ = self.pattern == "rows" and not self.keeps_order
        if (middle and self.across_rows) or ((middle or self.across_rows) and not may_differ):
            other = next(s for s in self.reductions if s in self.across_rows or {*middle} & {*self.reduced(s)})
            raise ScheduleError(f"the {other} and the {self.leader} do not run over the same rows.")

    def _require_one_domain(self) -> None:
        rows, length = self.extent(self.leader, "outer"), self.extent(self.leader, "inner")
        for stage in self.bodies:
            own = self.extent(stage, "outer")
            has_results = own * size(self.folded) == rows or (self.across_rows and own == 1)
            if own != rows and (self.spans_elements(stage) or not has_results):
                raise ScheduleError(f"the {stage} and the {self.leader} do not run over the same rows.")
            if stage is self.leader or not self.spans_elements(stage):
                continue
            own, main = self.extent(stage, "inner"), self.accesses[stage][:1]
            if own != length and stage.role == "reduce" and self.keeps_order:
                raise ScheduleError(
                    f"the {stage} would be summed in the order of the {self.leader}, which batch_invariant forbids."
                )
            if own != length and not (self.guards.prefers(own, length * 4) or self._is_small(stage)):
                raise ScheduleError(f"too few threads would share the work of the {stage}.")
            if main and main[0].streams and self.fastest(stage) and not self.keeps_order and not self.channel_groups:
                across = self.fastest_in(stage, main[0]) not in (None, self.fastest(stage)[-1])
                if across and not self._is_small(stage):
                    raise ScheduleError(f"the {stage} and the {self.leader} are contiguous along different axes.")

    def _is_small(self, stage: Stage) -> bool:
        return self.guards.prefers(self.extent(stage), SMALL)

    def spans_elements(self, stage: Stage) -> bool:
        """Whether the stage runs over all the elements, and not only over the reductions' results."""
        has_rows = not self.across_rows or bool(self.dims(stage, "outer"))
        return has_rows and (self.pattern == "pointwise" or bool(self.dims(stage, "inner")))

    @property
    def element_stages(self) -> list[Stage]:
        return [stage for stage in self.bodies if self.spans_elements(stage)]

    @property
    def element_accesses(self) -> list[Access]:
        """The accesses of the stages that run over all the elements."""
        return [access for stage in self.element_stages for access in self.accesses[stage]]

    @property
    def longest(self) -> Index:
        """The most elements that any stage has for each row or column."""
        return max((self.extent(stage, "inner") for stage in self.element_stages), key=self.guards.value)

    @functools.cached_property
    def waiting(self) -> set[Stage]:
        """The stages that need a reduction's result."""
        found: set[Stage] = set()
        for stage, body in self.bodies.items():
            if any(producer in found or producer in self.reductions for producer in body.producers):
                found.add(stage)
        return found

    @property
    def rereads(self) -> bool:
        """Whether the elements are read again after a reduction."""
        return any(map(self.spans_elements, self.waiting))

    def fastest(self, stage: Stage) -> list[Dim]:
        """The dimensions that vectors run along."""
        return self.dims(stage, "inner" if self.pattern == "rows" else "outer")

    def fastest_in(self, stage: Stage, access: Access) -> Dim | None:
        """The dimension along which an access moves least."""
        steps = {dim: step(access.address, dim.name, self.guards) for dim in reversed(self.dims(stage))}
        return min((dim for dim in steps if steps[dim]), key=steps.__getitem__, default=None)
