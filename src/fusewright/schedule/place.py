"""Gives each stage of one kernel its buffer, and each read its address."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusewright.ir import dtypes as dt
from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer, Space
from fusewright.ir.errors import ScheduleError
from fusewright.ir.graph import rewrite, viewed
from fusewright.ir.index import Index
from fusewright.ir.nodes import Node
from fusewright.ir.scalars import Read
from fusewright.ir.target import Target
from fusewright.schedule.allreduce import AllReduce, plan_all_reduce
from fusewright.schedule.edges import Edges
from fusewright.schedule.frames import Frame
from fusewright.schedule.fusion import op_name
from fusewright.schedule.inline import map_conditions, map_indices
from fusewright.schedule.nest import BLOCKS, PARALLEL, SEQUENTIAL, THREADS, Loop
from fusewright.schedule.placed import Placed, in_order
from fusewright.schedule.stage import Stage

_SPACES: dict[str, Space] = {"registers": "local", "shared": "shared", "cluster": "cluster"}
#: A serial float32 sum drifts over more terms than this, and in the end stops growing, so it accumulates in float64.
#: On the CPU that costs next to nothing.
MOST_FLOAT32_TERMS, _MOST_FLOAT32_TERMS_ON_CPU = 512, 32
_WIDER = {dt.float32: dt.float64, dt.TRIPLES[dt.float32]: dt.TRIPLES[dt.float64]}


def _element(buffer: Buffer, index: Sequence[Index]) -> Read[Buffer]:
    return Read((), (), buffer.dtype, buffer, (buffer.address(index),), ())


def _source_name(stage: Stage) -> str:
    """What generated source calls the stage: the op that computes it.

    Kernels that do the same work must have the same source, so views, labels and the arrays' names play no part.
    """
    reads = stage.schedule.fusion.reads
    node = viewed(stage.node, reads)
    name = "operand" if node in reads else op_name(node)
    return name if name.isascii() and name.isidentifier() else "value"


def _packed_strides(loops: Sequence[Loop], masks: Sequence[Index]) -> tuple[Index, ...]:
    """Dense strides that leave out the masked iterations past a row's end, so that rows lie as they do in memory."""
    strides: list[Index] = []
    address: Index = 0
    size: Index = 1
    for loop in reversed(loops):
        strides.insert(0, size)
        address, size = address + loop.counter * size, size * loop.extent
        ends = (end for mask in masks if isinstance(end := address - mask, int) and 0 < end < ix.content(size))
        size = next(ends, size)
    return tuple(strides)


class Placer:
    """Places the stages of one kernel.

    The CPU runs a whole block or cluster on one thread, so there the bindings within a block are loops of each stage.
    """

    def __init__(
        self, edges: Edges, frames: Sequence[Frame], target: Target, temporaries: Mapping[Stage, Buffer]
    ) -> None:
        self.edges, self.frames, self.target, self.temporaries = edges, frames, target, temporaries
        self.parallel: dict[str, Index] = {}
        for frame in frames:
            for binding, loop in frame.parallel.items():
                if binding in BLOCKS:
                    self.parallel[binding] = loop.extent
                elif target.is_gpu:  # a stage with fewer threads than the kernel leaves the others idle
                    self.parallel[binding] = max(self.parallel.get(binding, 1), loop.extent, key=ix.content)
        self._numbered = [frame.stage for frame in frames if frame.stage.role != "store"]
        self.buffers = {frame.stage: self._buffer(frame) for frame in frames}
        self.bodies = {frame.stage: self._body(frame) for frame in frames}

    def _storage(self, frame: Frame, memory: str) -> list[Loop]:
        """The loops that index an on-chip buffer: those whose iterations each keep an element of their own."""
        spanned = () if memory == "registers" else THREADS
        apart = [binding for binding in self.parallel if binding not in spanned]
        return [loop for loop in frame.loops if loop.kind == "iteration" and loop.binding not in apart]

    def _on_chip(self, frame: Frame, loops: Sequence[Loop], role: str, memory: str) -> Buffer:
        for loop in loops:
            if not isinstance(loop.extent, int):
                raise ScheduleError(
                    f"the {frame.stage} needs a buffer of unknown size: it keeps an element for each iteration of loop "
                    f"{frame.position(loop)}, which runs to {loop.extent}, and an on-chip buffer needs a static size. "
                    "Bind the loop to blocks, bound it, or share it with a consumer by compute_at."
                )
        shape, space = tuple(loop.extent for loop in loops), _SPACES[memory] if self.target.is_gpu else "local"
        strides = _packed_strides(loops, frame.masks if space != "local" and frame.stage.role == "cache" else ())
        name = f"{_source_name(frame.stage)}_{role}{self._numbered.index(frame.stage)}"
        return Buffer(name, frame.stage.node.dtype, shape, strides, space=space)

    def _buffer(self, frame: Frame) -> Buffer:
        """The buffer in which a stage's readers find its results."""
        stage = frame.stage
        if stage.role == "store":
            return self.edges.schedule.fusion.writes[stage.node]
        memory = self.edges.memory[stage]
        if memory == "global":
            return self.temporaries[stage]
        accumulates = stage.role == "reduce" and not (self.target.is_gpu and memory != "registers")
        return self._on_chip(frame, self._storage(frame, memory), "acc" if accumulates else "cache", memory)

    def _locate(self, reader: Frame, source: Buffer | Stage, at: Sequence[Index]) -> tuple[Buffer, tuple[Index, ...]]:
        """The buffer and the flat address for a read whose index is in the reader's axes."""
        if isinstance(source, Buffer) or source not in self.buffers:
            buffer = source if isinstance(source, Buffer) else self.temporaries[source]
            return buffer, (reader.from_axes(buffer.address(at)),)
        producer, buffer = self.edges.frames[source], self.buffers[source]
        iterations = {name: step or 0 for name, step in producer.follow(reader, at).items()}
        address = buffer.address([iterations[loop.name] for loop in self._storage(producer, self.edges.memory[source])])
        is_remote = buffer.space == "cluster" and producer.distance(reader, iterations) == "cluster"
        return buffer, (address, iterations[PARALLEL["cluster"]]) if is_remote else (address,)

    def _exported(self, frame: Frame) -> Read[Buffer]:
        return _element(self.temporaries[frame.stage], [frame.index[axis] for axis in frame.stage.result_axes])

    def _body(self, frame: Frame) -> Placed:
        """The stage without those attached to it, writing straight to its buffer."""
        stage, body = frame.stage, frame.body

        def placed(node: Node) -> Node:
            if not isinstance(node, Read):
                return map_indices(node, frame.from_axes, frame.masks)
            when = map_conditions(node.when, frame.from_axes, frame.masks)
            return Read(node.args, (), node.dtype, *self._locate(frame, node.source, node.at), when)

        new, buffer = rewrite(body.roots, placed), self.buffers[stage]
        if body.dest is not None:
            dest = new[body.dest]
            assert isinstance(dest, Read)
        elif buffer.space == "global":
            dest = self._exported(frame)
        else:
            dest = _element(buffer, [loop.counter for loop in self._storage(frame, self.edges.memory[stage])])
        loops = tuple(frame.loops)
        return Placed(stage, loops, frame.masks, dest, new[body.value], body.predicate and new[body.predicate])

    def _threads(self, frame: Frame, buffer: Buffer, finished: bool) -> tuple[Index, ...]:
        """Masks for the threads that have no work. If several threads hold a value, only one stores it."""
        masks = []
        for binding, extent in self.parallel.items():
            loop = frame.parallel.get(binding)
            if loop and not (finished and loop.kind == "reduction"):
                masks.append(ix.variable(PARALLEL[binding], extent) - loop.extent)
            elif buffer.space == "global" or (buffer.space != "local" and binding in THREADS):
                masks.append(ix.variable(PARALLEL[binding], extent) - 1)
        return ix.conditions(masks)

    def _own_loops(self, loops: Sequence[Loop], outer: int) -> tuple[Loop, ...]:
        """The loops that are not the kernel's, with the first `outer` sequential ones outermost."""
        own = [loop for loop in loops if loop.binding not in self.parallel]
        first = [loop for loop in own if loop.binding in SEQUENTIAL][:outer]
        ordered = first + [loop for loop in own if loop not in first]

        def on_cpu(loop: Loop) -> Loop:
            """The innermost threads become SIMD lanes, unless they share an accumulator."""
            are_lanes = loop is ordered[-1] and loop.kind == "iteration"
            return loop if loop.binding in SEQUENTIAL else replace(loop, binding="vector" if are_lanes else "serial")

        return tuple(ordered if self.target.is_gpu else map(on_cpu, ordered))

    def _running(self, stage: Stage, accumulators: Buffer, loops: Sequence[Loop]) -> Buffer | None:
        """A wider accumulator, if the sum has too many serial terms for its own dtype."""
        sums = stage.reduction.combine.name == "add" or accumulators.dtype.kind == "t"
        wider = _WIDER.get(accumulators.dtype) if sums else None
        terms = ix.product(loop.extent for loop in loops if loop.kind == "reduction")
        most = MOST_FLOAT32_TERMS if self.target.is_gpu else _MOST_FLOAT32_TERMS_ON_CPU
        if wider is None or self.edges.schedule.guards.allows(terms, most):
            return None
        return replace(accumulators, name=f"{accumulators.name}_running", dtype=wider)

    def _all_reduce(self, frame: Frame, accumulators: Buffer) -> AllReduce:
        across = {loop.binding for loop in frame.loops if loop.kind == "reduction" and loop.binding in self.parallel}
        if not across:
            return AllReduce()
        readers = [other for other in self.frames if frame.stage in other.body.producers]
        stored = all(other.stage.role == "store" and across.isdisjoint(other.parallel) for other in readers)
        stored = stored and self.buffers[frame.stage].space in ("local", "global")
        cost = frame.stage.reduction.combine.cost
        return plan_all_reduce(accumulators, across, self.parallel, self.target.warp_size, stored, cost)

    def _stage(self, frame: Frame) -> Placed:
        stage, placed, buffer = frame.stage, self.bodies[frame.stage], self.buffers[frame.stage]
        inside = (other for other in self.frames if other.scope and other.places[len(other.scope) - 1][0] is stage)
        attached = sorted(((len(g.scope) - len(frame.scope), self._stage(g)) for g in inside), key=lambda pair: pair[0])
        outer = max((depth for depth, _ in attached), default=0)
        if stage.role != "reduce":
            masks = placed.masks + self._threads(frame, buffer, finished=True)
            return replace(placed, loops=self._own_loops(frame.loops, outer), masks=masks, attached=tuple(attached))
        # A result for memory is accumulated in registers, one iteration of the leading loops at a time.
        sequential = [loop for loop in frame.loops if loop.binding in SEQUENTIAL]
        spanned = frame.scope[frame.outside :]
        kinds = [*(loop.kind for loop in (*spanned, *sequential)), "reduction"]
        leading = 0 if buffer.space == "local" else kinds.index("reduction")
        kept = [loop for loop in self._storage(frame, "registers") if loop not in sequential[:leading]]
        accumulators = buffer if buffer.space == "local" else self._on_chip(frame, kept, "acc", "registers")
        loops = self._own_loops(frame.loops, max(outer, leading))[leading:]
        reduction = replace(
            placed,
            loops=loops,
            running=self._running(stage, accumulators, (*spanned, *loops)),
            spans=len(spanned),
            masks=placed.masks + self._threads(frame, accumulators, finished=False),
            dest=_element(accumulators, [loop.counter for loop in kept]),
            reduces=self._all_reduce(frame, accumulators),
            attached=tuple((depth - leading, inner) for depth, inner in attached if depth > leading),
        )
        if accumulators is buffer:
            return reduction
        outside = tuple((depth, inner) for depth, inner in attached if depth <= leading)
        copy = self._copy(frame, placed.dest, reduction.dest, leading)
        return replace(copy, attached=(*outside, (leading, reduction)), spans=len(spanned))

    def _copy(self, frame: Frame, dest: Read[Buffer], source: Node, outer: int = 0) -> Placed:
        """A nest that copies a stage's finished results."""
        loops = self._own_loops([loop for loop in frame.loops if loop.kind == "iteration"], outer)
        return Placed(frame.stage, loops, frame.bounds + self._threads(frame, dest.source, True), dest, source)

    def stages(self) -> tuple[Placed, ...]:
        """The top-level nests in the schedule's order, except that each follows those that its stages read."""
        nests = {frame.stage: self._stage(frame) for frame in self.frames if not frame.scope}
        top = {inner.stage: stage for stage, nest in nests.items() for inner in in_order([nest])}
        members = {stage: [self.edges.frames[inner] for inner in top if top[inner] is stage] for stage in nests}
        placed: list[Placed] = []

        def add(stage: Stage) -> None:
            nest = nests.pop(stage)
            for producer in (top.get(source) for frame in members[stage] for source in frame.body.producers):
                if producer in nests:
                    add(producer)
            placed.append(nest)
            for frame in members[stage]:
                if frame.stage in self.temporaries and self.buffers[frame.stage].space != "global":
                    placed.append(self._copy(frame, self._exported(frame), self.bodies[frame.stage].dest))

        while nests:
            add(next(iter(nests)))
        return tuple(placed)
