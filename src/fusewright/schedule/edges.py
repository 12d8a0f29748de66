"""Chooses the memory between each producer and its consumers, and cuts the schedule into kernels.

An element that one thread produces and consumes stays in registers. Within a block or a cluster it goes through
shared memory. Any other goes through global memory to a later kernel: there are no grid-wide barriers.
"""

from fusewright.ir.errors import ScheduleError
from fusewright.ir.index import Index
from fusewright.schedule.frames import Frame, farthest
from fusewright.schedule.schedule import Schedule
from fusewright.schedule.stage import Stage

_OTHER = {"shared": "thread", "cluster": "block of the cluster", "global": "block"}


class Edges:
    """The edges from each stage to its readers.

    With `single`, the only kernel boundary allowed is the one between a reduction and its partial results.
    """

    def __init__(self, schedule: Schedule, single: bool) -> None:
        self.schedule, self._single = schedule, single
        self._readers: dict[Stage, dict[Stage, str]] = {stage: {} for stage in schedule.stages}  # with their memory
        frames: dict[Stage, Frame] = {}
        for stage in reversed(self._readers):
            if stage.role == "store" or self._readers[stage]:  # padding can hide a value from all its readers
                frames[stage] = Frame(stage)
                for producer in frames[stage].body.producers:
                    self._readers[producer][stage] = "registers"
        self.frames = dict(reversed(frames.items()))
        for frame in self.frames.values():
            for read in frame.body.reads:
                if isinstance(read.source, Stage):
                    self._follow(self.frames[read.source], frame, read.at)
        self._boundaries = self._count_boundaries()
        #: Where the readers in a stage's own kernel find its results, and the stages that later kernels read.
        self.memory: dict[Stage, str] = {}
        self.exported: list[Stage] = []
        for stage in self.frames:
            near = [memory for reader, memory in self._readers[stage].items() if self._are_together(stage, reader)]
            self.memory[stage] = farthest([*near, stage.memory or "registers"]) if near else "global"
            for reader in self._readers[stage]:
                if not self._are_together(stage, reader) and stage not in self.exported:
                    self._allow(stage, "global", reader)
                    self.exported.append(stage)

    def _follow(self, producer: Frame, reader: Frame, at: tuple[Index, ...]) -> None:
        iterations, shared = producer.follow(reader, at), producer.outside
        if shared < min(producer.common_scope(reader), len(producer.scope)):
            owner, position = producer.places[shared]
            raise ScheduleError(
                f"the {reader.stage} runs in loop {position} of the {owner}, but the {producer.stage} that it needs is "
                "finished only after that loop. Give it loops of its own."
            )
        common = min(producer.common_scope(reader), shared)
        strays = next((at for at in range(common) if not producer.is_same_iteration(iterations, at + 1)), common)
        if strays < shared:
            owner, position = producer.places[strays]
            raise ScheduleError(
                f"the {producer.stage} is computed in loop {position} of the {owner}, but the {reader.stage} needs its "
                f"elements {'from other iterations of' if strays < common else 'outside'} that loop. "
                "Compute it further out, or compute both at the same loop."
            )
        distances = self._readers[producer.stage]
        distances[reader.stage] = farthest([distances[reader.stage], producer.distance(reader, iterations)])
        self._allow(producer.stage, distances[reader.stage], reader.stage)

    def _allow(self, producer: Stage, memory: str, reader: Stage) -> None:
        if memory == "global" and self._single and reader.partial is not producer:
            way_out = "Give both the same loops, or put them in separate kernels"
        elif memory == "global" and (producer.memory or self.frames[producer].outside):
            cause = "cache" if producer.memory else "compute_at"
            way_out = f"Blocks cannot wait for each other. Give both the same block loops, or leave out {cause}"
        elif memory != "registers" and producer.memory == "registers":
            way_out = 'Registers are private. Give both the same loops, or use cache("shared")'
        else:
            return
        raise ScheduleError(
            f"the {reader} needs elements of the {producer} that another {_OTHER[memory]} produces. {way_out}."
        )

    def overwrites(self, stage: Stage) -> bool:
        return stage.role == "store" and self.schedule.fusion.overwrites(stage.node)

    def _count_boundaries(self) -> dict[Stage, int]:
        """The number of kernel boundaries before each stage. A stage runs as late as its readers allow."""
        boundaries = dict.fromkeys(self.frames, 0)
        for stage in self.frames:
            for reader, memory in self._readers[stage].items():
                boundaries[reader] = max(boundaries[reader], boundaries[stage] + (memory == "global"))
        boundaries |= {stage: max(boundaries.values()) for stage in self.frames if self.overwrites(stage)}
        for stage in reversed(self.frames):
            latest = (boundaries[reader] - (memory == "global") for reader, memory in self._readers[stage].items())
            boundaries[stage] = min(latest, default=boundaries[stage])
        return boundaries

    def _are_together(self, a: Stage, b: Stage) -> bool:
        return self._boundaries[a] == self._boundaries.get(b)

    def kernels(self) -> list[list[Frame]]:
        """The kernels in running order. Stages with no edge between them still share a kernel if their grids agree."""
        tied = {stage: [stage] for stage in self.frames}
        for stage, frame in self.frames.items():
            owners = [owner for owner, _ in frame.places[: len(frame.scope)]]
            for owner in (owner for owner in owners if not self._are_together(stage, owner)):
                raise ScheduleError(
                    f"the {stage} is computed at the {owner}, but another kernel needs it. Leave out that compute_at."
                )
            for other in (*self._readers[stage], *owners):
                if self._are_together(stage, other) and tied[other] is not tied[stage]:
                    both = tied[other] + tied[stage]
                    tied |= dict.fromkeys(both, both)
        groups: dict[tuple[int, object], list[Stage]] = {}
        for stages in {id(group): group for group in tied.values()}.values():
            groups.setdefault((self._boundaries[stages[0]], frozenset(self._grid(stages).items())), []).extend(stages)
        firsts: dict[int, Stage] = {}
        for (number, _), (stage, *_) in groups.items() if self._single else ():
            if (first := firsts.setdefault(number, stage)) is not stage:
                raise ScheduleError(f"the {first} and the {stage} run over different blocks. Split both alike.")
        ordered = sorted(groups.values(), key=lambda part: (self._boundaries[part[0]], any(map(self.overwrites, part))))
        return [[frame for stage, frame in self.frames.items() if stage in stages] for stages in ordered]

    def _grid(self, stages: list[Stage]) -> dict[str, Index]:
        grid: dict[str, tuple[Index, Stage]] = {}
        for stage in stages:
            for binding, extent in self.frames[stage].grid.items():
                known, other = grid.setdefault(binding, (extent, stage))
                if known != extent:
                    raise ScheduleError(
                        f"the {stage} binds {extent} iterations to {binding}, but the {other}, in the same kernel, "
                        f"binds {known}. Split both alike."
                    )
        return {binding: extent for binding, (extent, _) in grid.items()}
