"""The memory that each edge goes through, and the kernels that this leaves.

An element that one thread makes and uses stays in registers. Within a block or a cluster it goes through
shared memory. Any other goes through global memory to a later kernel: there are no grid-wide barriers.
"""

from __future__ import annotations

from fusewright.ir.errors import ScheduleError
from fusewright.ir.index import Index
from fusewright.schedule.frames import Frame, farthest
from fusewright.schedule.schedule import Schedule
from fusewright.schedule.stage import Stage

_OTHER = {"shared": "thread", "cluster": "block of the cluster", "global": "block"}


class Edges:
    """With `single`, the only kernel boundary allowed is the one between a reduction and its partial results."""

    def __init__(self, schedule: Schedule, single: bool) -> None:
        self.schedule, self._single = schedule, single
        self._readers: dict[Stage, dict[Stage, str]] = {stage: {} for stage in schedule.stages}  # with their distance
        frames: dict[Stage, Frame] = {}
        for stage in reversed(self._readers):
            if stage.role == "store" or self._readers[stage]:  # padding can hide a value from all its readers
                frames[stage] = Frame(stage)
                for maker in frames[stage].body.producers:
                    self._readers[maker][stage] = "registers"
        self.frames = dict(reversed(frames.items()))
        for frame in self.frames.values():
            for read in frame.body.reads:
                if isinstance(read.source, Stage):
                    self._follow(self.frames[read.source], frame, read.at)
        self._rounds = self._count_rounds()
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

    def _follow(self, maker: Frame, reader: Frame, at: tuple[Index, ...]) -> None:
        steps, shared = maker.follow(reader, at), maker.outside
        if shared < min(maker.common_scope(reader), len(maker.scope)):
            owner, position = maker.places[shared]
            raise ScheduleError(
                f"the {reader.stage} runs in loop {position} of the {owner}, but the {maker.stage} that it needs is "
                "finished only after that loop. Give it loops of its own."
            )
        common = min(maker.common_scope(reader), shared)
        strays = next((count - 1 for count in range(1, common + 1) if not maker.in_step(steps, count)), common)
        if strays < shared:
            owner, position = maker.places[strays]
            raise ScheduleError(
                f"the {maker.stage} is computed in loop {position} of the {owner}, but the {reader.stage} needs its "
                f"elements {'from other steps of' if strays < common else 'outside'} that loop. "
                "Compute it further out, or compute both at the same loop."
            )
        distances = self._readers[maker.stage]
        distances[reader.stage] = farthest([distances[reader.stage], maker.distance(reader, steps)])
        self._allow(maker.stage, distances[reader.stage], reader.stage)

    def _allow(self, maker: Stage, memory: str, reader: Stage) -> None:
        if memory == "global" and self._single and reader.partial is not maker:
            way_out = "Give both the same loops, or put them in separate kernels"
        elif memory == "global" and (maker.memory or self.frames[maker].outside):
            cause = "cache" if maker.memory else "compute_at"
            way_out = f"Blocks cannot wait for each other. Give both the same block loops, or leave out {cause}"
        elif memory != "registers" and maker.memory == "registers":
            way_out = 'Registers are private. Give both the same loops, or use cache("shared")'
        else:
            return
        raise ScheduleError(
            f"the {reader} needs elements of the {maker} that another {_OTHER[memory]} makes. {way_out}."
        )

    def overwrites(self, stage: Stage) -> bool:
        return stage.role == "store" and self.schedule.fusion.overwrites(stage.node)

    def _count_rounds(self) -> dict[Stage, int]:
        """How many kernel boundaries lie before each stage. It runs as late as its readers let it."""
        rounds = dict.fromkeys(self.frames, 0)
        for stage in self.frames:
            for reader, memory in self._readers[stage].items():
                rounds[reader] = max(rounds[reader], rounds[stage] + (memory == "global"))
        rounds |= {stage: max(rounds.values()) for stage in self.frames if self.overwrites(stage)}
        for stage in reversed(self.frames):
            latest = (rounds[reader] - (memory == "global") for reader, memory in self._readers[stage].items())
            rounds[stage] = min(latest, default=rounds[stage])
        return rounds

    def _are_together(self, a: Stage, b: Stage) -> bool:
        return self._rounds[a] == self._rounds.get(b)

    def kernels(self) -> list[list[Frame]]:
        """In running order. Stages that no edge ties together still share a kernel if their grids agree."""
        tied = {stage: [stage] for stage in self.frames}
        for stage, frame in self.frames.items():
            owners = [owner for owner, _ in frame.places[: len(frame.scope)]]
            for owner in (owner for owner in owners if not self._are_together(stage, owner)):
                raise ScheduleError(
                    f"the {stage} is computed at the {owner}, but needed apart from it. Leave that out."
                )
            for other in (*self._readers[stage], *owners):
                if self._are_together(stage, other) and tied[other] is not tied[stage]:
                    both = tied[other] + tied[stage]
                    tied |= dict.fromkeys(both, both)
        groups: dict[tuple[int, object], list[Stage]] = {}
        for stages in {id(group): group for group in tied.values()}.values():
            groups.setdefault((self._rounds[stages[0]], frozenset(self._grid(stages).items())), []).extend(stages)
        firsts: dict[int, Stage] = {}
        for (number, _), (stage, *_) in groups.items() if self._single else ():
            if (first := firsts.setdefault(number, stage)) is not stage:
                raise ScheduleError(f"the {first} and the {stage} run over different blocks. Split both alike.")
        ordered = sorted(groups.values(), key=lambda group: (self._rounds[group[0]], any(map(self.overwrites, group))))
        return [[frame for stage, frame in self.frames.items() if stage in stages] for stages in ordered]

    def _grid(self, stages: list[Stage]) -> dict[str, Index]:
        grid: dict[str, tuple[Index, Stage]] = {}
        for stage in stages:
            for binding, extent in self.frames[stage].grid.items():
                known, other = grid.setdefault(binding, (extent, stage))
                if known != extent:
                    raise ScheduleError(
                        f"the {stage} binds {extent} steps to {binding}, but the {other}, in the same kernel, binds "
                        f"{known}. Split both alike."
                    )
        return {binding: extent for binding, (extent, _) in grid.items()}
