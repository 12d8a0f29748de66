"""The one verifier. It follows each element from where it is made to where it is used.

Verifying also places every value: what comes out has flat addresses in terms of the loop variables,
and is the only thing that lowering accepts.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer, dense_strides
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import Node, Reduction, rewrite, toposort
from fusewright.ir.index import Index
from fusewright.ir.target import Target
from fusewright.schedule.inline import Access, inline, map_indices
from fusewright.schedule.nest import PARALLEL, Loop
from fusewright.schedule.schedule import Schedule, Stage

#: Leaves 32-bit indices room for the masked lanes that run past an array's end.
_NARROW_INDEX_LIMIT = 2**30
_MAX_BLOCKS = 2**31 - 1


@dataclass(frozen=True)
class Placed:
    """A stage in terms of its loop variables. `dest` is a read of the element that it writes."""

    stage: Stage
    loops: tuple[Loop, ...]
    masks: tuple[Index, ...]
    dest: Node
    value: Node
    predicate: Node | None

    @property
    def reduction(self) -> Reduction | None:
        return self.stage.node.attr if self.stage.role == "reduce" else None

    @property
    def reads(self) -> list[Node]:
        roots = [self.value, *self.dest.args, *([self.predicate] if self.predicate else [])]
        return [node for node in toposort(roots) if node.op == "read"]


@dataclass(frozen=True)
class Verified:
    stages: tuple[Placed, ...]
    parallel: Mapping[str, Index]  # the extent of each parallel binding in use
    target: Target
    wide_index: bool


def _final_loops(stage: Stage, schedule: Schedule) -> tuple[list[Loop], dict[str, Index]]:
    """The loops under their names in the kernel, and the old variables in terms of the new."""
    loops: list[Loop] = []
    renamed: dict[str, Index] = {}
    for loop in stage.nest.loops:
        if loop.kind != "broadcast":  # a broadcast axis owns no loop and no storage
            name = PARALLEL.get(loop.binding) or f"i{sum(other.binding not in PARALLEL for other in loops)}"
            loops.append(replace(loop, name=name, extent=schedule.guards.resolve(loop.extent)))
            renamed[loop.name] = loops[-1].counter
    return loops, renamed


def _storage_loops(loops: Sequence[Loop]) -> list[Loop]:
    return [loop for loop in loops if loop.kind == "iteration" and loop.binding not in PARALLEL]


def _check_loops(stage: Stage, loops: Sequence[Loop], target: Target) -> None:
    for loop in loops:
        problem = None
        if loop.binding == "vector" and loop is not loops[-1]:
            problem = "a vector loop must be innermost. Reorder it"
        elif not isinstance(loop.extent, int) and loop.binding not in ("serial", "block.x"):
            problem = "only serial and block loops may have a run-time extent. Split or bound it"
        elif not isinstance(loop.extent, int) and stage.role != "store" and loop in _storage_loops(loops):
            problem = "an on-chip buffer needs a static size. Bound the loop, or bind it to blocks"
        elif loop.kind == "reduction" and loop.binding == "block.x":
            problem = "blocks cannot wait for each other. Reduce over threads, or in two kernels"
        elif loop.kind == "reduction" and loop.binding == "vector" and not target.is_gpu:
            problem = "SIMD lanes need an accumulator each. rfactor the other reduction loops"
        if problem:
            raise ScheduleError(f"{stage} cannot have the loop {loop}: {problem}.")


def _parallel_extents(nests: Mapping[Stage, Sequence[Loop]], schedule: Schedule, target: Target) -> dict[str, Index]:
    extents: dict[str, Index] = {}
    shuffles = False
    for stage, loops in nests.items():
        for loop in loops:
            shuffles |= loop.kind == "reduction" and loop.binding == "thread.x"
            if loop.binding in PARALLEL and extents.setdefault(loop.binding, loop.extent) != loop.extent:
                raise ScheduleError(
                    f"{stage} binds {loop.extent} iterations to {loop.binding}, but another stage binds "
                    f"{extents[loop.binding]}. Split both alike."
                )
    width, height = (schedule.guards.value(extents.get(binding, 1)) for binding in ("thread.x", "thread.y"))
    if width * height > target.max_threads:
        raise ScheduleError(
            f"a block of {width * height} threads is more than the {target.max_threads} of {target}. Split further."
        )
    if shuffles and (width * height % target.warp or (width % target.warp and target.warp % width)):
        raise ScheduleError(
            f"cannot reduce over {width} threads in a block of {width * height}: the block must be whole warps, "
            f"and thread.x must divide {target.warp} or be a multiple of it."
        )
    if target.is_gpu and not schedule.guards.at_most(extents.get("block.x", 1), _MAX_BLOCKS):
        raise ScheduleError(f"a grid may have {_MAX_BLOCKS} blocks at most. Give each block more work.")
    return extents


class _Placer:
    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.schedule, self.target = schedule, target
        final = {stage: _final_loops(stage, schedule) for stage in schedule.stages}
        self.loops = {stage: loops for stage, (loops, _) in final.items()}
        self.renamed = {stage: renamed for stage, (_, renamed) in final.items()}
        self.buffers: dict[Stage, Buffer] = {}
        for stage, loops in self.loops.items():
            _check_loops(stage, loops, target)
            if stage.role != "store":
                shape = tuple(loop.extent for loop in _storage_loops(loops))
                name = f"{'acc' if stage.role == 'reduce' else 'kept'}{len(self.buffers)}"
                self.buffers[stage] = Buffer(name, stage.node.dtype, shape, dense_strides(shape), space="local")

    def locate(self, reader: Stage, access: Access) -> Access:
        """The place in its own thread's storage at which a reader finds another stage's element."""
        maker: Stage = access.source
        element = dict(zip(maker.result_axes, access.at, strict=True))
        coordinates = {}
        for loop in self.loops[maker]:
            if loop.kind == "reduction":  # after an all-reduce, every participant holds the result
                continue
            found = coordinates[loop.name] = ix.substitute(self.schedule.guards.resolve(loop.coordinate), element)
            if loop.binding in PARALLEL and found != loop.counter:
                raise ScheduleError(
                    f"{reader} needs elements of the {maker} that another {loop.binding} makes. "
                    "Give both the same loops, or put them in separate kernels."
                )
        own = [coordinates[loop.name] for loop in _storage_loops(self.loops[maker])]
        unrolled = {loop.name for loop in self.loops[reader] if loop.binding in ("unroll", "vector")}
        if self.target.is_gpu and not ix.names(*own) <= unrolled:
            raise ScheduleError(f"{reader} would index the registers of the {maker} at run time. Unroll its loops.")
        return Access(self.buffers[maker], (self.buffers[maker].address(own),), access.when)

    def place(self, stage: Stage) -> Placed:
        resolve, body = self.schedule.guards.resolve, inline(self.schedule, stage)

        def in_loops(x: Index) -> Index:
            return ix.substitute(resolve(x), self.renamed[stage])

        axes = {name: in_loops(value) for name, value in stage.nest.index.items()}

        def from_axes(x: Index) -> Index:
            return ix.substitute(resolve(x), axes)

        masks = ix.conditions([*map(in_loops, stage.nest.masks), *map(from_axes, body.masks)])

        def placed(node: Node) -> Node:
            if node.op == "read" and isinstance(node.attr.source, Buffer):
                buffer, index, when = node.attr
                node = Node("read", node.args, (), node.dtype, Access(buffer, (buffer.address(index),), when))
            node = map_indices(node, from_axes, masks)
            if node.op == "read" and isinstance(node.attr.source, Stage):
                return Node("read", node.args, (), node.dtype, self.locate(stage, node.attr))
            return node

        new = rewrite(body.roots, placed)
        if body.dest is None:
            buffer = self.buffers[stage]
            address = buffer.address([loop.counter for loop in _storage_loops(self.loops[stage])])
            dest = Node("read", (), (), buffer.dtype, Access(buffer, (address,)))
        else:
            dest = new[body.dest]
        return Placed(
            stage, tuple(self.loops[stage]), masks, dest, new[body.value], body.predicate and new[body.predicate]
        )


def _check_overwrites(stages: Sequence[Placed], parallel: Mapping[str, Index]) -> None:
    """An element that the kernel overwrites may be read only by the thread that writes it, and earlier."""
    stores = [placed for placed in stages if placed.stage.role == "store"]
    writers = {store.dest.attr.source.name: store for store in stores}
    if len(writers) < len(stores):
        raise ScheduleError("two stores of one kernel write the same array. Put them in separate kernels.")

    def outline(placed: Placed) -> object:
        return [(loop.name, loop.extent) for loop in placed.loops], placed.masks

    for position, reader in enumerate(stages):
        for read in reader.reads:
            writer = writers.get(read.attr.source.name)
            if writer is None:
                continue
            same_place = (read.attr.at, read.args) == (writer.dest.attr.at, writer.dest.args)
            in_step = reader is writer or (
                writer in stages[position:]
                and outline(reader) == outline(writer)
                and parallel.keys() <= {loop.binding for loop in writer.loops}
                and writer.predicate is None
            )
            if not (same_place and in_step):
                raise ScheduleError(
                    f"the {reader.stage} reads elements that the {writer.stage} may have overwritten. "
                    "Compute the new value in an earlier kernel."
                )


def _check_memory(placer: _Placer, stages: Sequence[Placed], parallel: Mapping[str, Index]) -> None:
    value, target = placer.schedule.guards.value, placer.target
    local = sum(value(buffer.size) * buffer.dtype.itemsize for buffer in placer.buffers.values())
    shared = 0
    for placed in stages:
        across = {loop.binding for loop in placed.loops if loop.kind == "reduction" and loop.binding in PARALLEL}
        if across:
            threads = math.prod(value(parallel.get(binding, 1)) for binding in ("thread.x", "thread.y"))
            slots = threads // (min(value(parallel["thread.x"]), target.warp) if "thread.x" in across else 1)
            shared += slots * value(placer.buffers[placed.stage].size) * placed.dest.dtype.itemsize
    for kind, needed, limit in (("private", local, target.local_bytes), ("shared", shared, target.shared_bytes)):
        if needed > limit:
            raise ScheduleError(
                f"the kernel needs {needed} bytes of {kind} memory, and {target} allows {limit}. Use smaller tiles."
            )


def _needs_wide_index(schedule: Schedule) -> bool:
    fusion, guards = schedule.fusion, schedule.guards
    sizes = [ix.product(shape) for shape in dict.fromkeys(node.shape for node in fusion.nodes)]
    for buffer in (*fusion.reads.values(), *fusion.writes.values()):
        steps = [stride if guards.value(stride) >= 0 else -stride for stride in buffer.strides]
        sizes.append(buffer.size if buffer.strides == dense_strides(buffer.shape) else ix.dot(buffer.shape, steps))
    return not all(guards.at_most(size, _NARROW_INDEX_LIMIT) for size in dict.fromkeys(sizes))


def verify(schedule: Schedule, target: Target) -> Verified:
    """Raises ScheduleError unless the schedule computes its fusion, for every call within its guards."""
    placer = _Placer(schedule, target)
    parallel = _parallel_extents(placer.loops, schedule, target)
    stages = tuple(map(placer.place, placer.loops))
    _check_overwrites(stages, parallel)
    _check_memory(placer, stages, parallel)
    return Verified(stages, parallel, target, wide_index=not target.is_gpu or _needs_wide_index(schedule))
