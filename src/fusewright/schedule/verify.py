"""The schedule verifier. It follows each element from where it is produced to where it is consumed.

`frames` names the loops, `edges` picks each value's memory and cuts the kernels, `place` gives the addresses, and
`overwrites` protects the old values of inputs. What is left to check here is that each kernel fits the target.
"""

import math
from collections.abc import Sequence

from fusewright.ir import index as ix
from fusewright.ir.buffer import Buffer, dense_strides
from fusewright.ir.errors import ScheduleError
from fusewright.ir.target import Target
from fusewright.schedule.edges import Edges
from fusewright.schedule.frames import Frame
from fusewright.schedule.nest import BLOCKS, THREADS
from fusewright.schedule.overwrites import check_overwrites
from fusewright.schedule.place import Placer
from fusewright.schedule.placed import Placed, Verified, in_order
from fusewright.schedule.schedule import Schedule
from fusewright.schedule.stage import Stage

#: Leaves 32-bit indices room for the masked lanes that run past an array's end.
_NARROW_INDEX_LIMIT = 2**30
_INT_LIMIT = 2**31 - 1
#: Compilers take minutes over more copies of a body than this.
_MOST_UNROLLED = 1024
#: A GPU kernel's parameters must fit 4 kB, and each array may bring some strides.
_MOST_ARRAYS = 128


def _check_loops(frame: Frame, target: Target) -> None:
    for loop in frame.loops:
        problem = None
        if loop.kind == "reduction" and loop.binding in BLOCKS:
            problem = (
                "blocks cannot wait for each other. Reduce over threads or a cluster; or rfactor the other "
                "reduction loops, and bind this one to blocks only in the partial stage, which makes two kernels"
            )
        elif loop.binding == "cluster" and target.is_gpu and not target.has_clusters:
            problem = f"{target} has no clusters. Use threads or a serial loop"
        if problem:
            raise ScheduleError(
                f"loop {frame.position(loop)} of the {frame.stage} cannot be {loop.binding}: {problem}."
            )
    unrolled = [loop for loop in (*frame.scope, *frame.loops) if loop.binding in ("unroll", "vector")]
    if (copies := math.prod(ix.content(loop.extent) for loop in unrolled)) > _MOST_UNROLLED:
        raise ScheduleError(
            f"loops {list(map(frame.position, unrolled))} of the {frame.stage} would unroll it {copies} times, and "
            f"{_MOST_UNROLLED} is the most. Leave an outer one serial."
        )


def _check_order(placer: Placer, stages: Sequence[Placed]) -> None:
    """A stage that runs inside another's loop cannot read what is finished only after that loop."""
    finished: set[Stage] = set()
    for reader in (placed.stage for placed in in_order(stages)):
        for producer in placer.edges.frames[reader].body.producers:
            if producer in placer.buffers and producer not in finished:
                raise ScheduleError(
                    f"the {reader} runs in the loops of the {reader.consumer}, before the {producer} that it needs is "
                    "finished. Give it loops of its own, and compute what it reads further out."
                )
        finished.add(reader)


def _check_launch(placer: Placer) -> None:
    guards, target, parallel = placer.edges.schedule.guards, placer.target, placer.parallel
    threads = {binding: guards.value(parallel[binding]) for binding in THREADS if binding in parallel}
    if math.prod(threads.values()) > target.max_threads:
        user = {(b, loop.extent): f.stage for f in reversed(placer.frames) for b, loop in f.parallel.items()}
        users = ", ".join(f"{count} on {binding} for the {user[binding, count]}" for binding, count in threads.items())
        raise ScheduleError(
            f"a block would have {math.prod(threads.values())} threads, and {target} allows {target.max_threads}: "
            f"{users}. Use the same thread indices in every stage, or split further."
        )
    blocks = ix.product(extent for binding, extent in parallel.items() if binding not in THREADS)
    if target.is_gpu and not guards.allows(blocks, _INT_LIMIT):
        raise ScheduleError(f"a grid may have {_INT_LIMIT} blocks at most. Give each block more work.")


def _check_memory(stages: Sequence[Placed], target: Target) -> None:
    owners: dict[Buffer, Stage] = {}
    for placed in in_order(stages):
        slots = placed.reduces.buffers if placed.reduces else []
        owners |= dict.fromkeys(filter(None, [placed.dest.source, placed.running, *slots]), placed.stage)
    arrays = {read.source for placed in in_order(stages) for read in (placed.dest, *placed.reads)}
    if (count := sum(buffer.space == "global" for buffer in arrays)) > _MOST_ARRAYS:
        raise ScheduleError(f"one kernel would take {count} arrays, and {_MOST_ARRAYS} is the most. Make two fusions.")
    for kind, spaces, limit in (
        ("private", {"local"}, target.local_bytes),
        ("shared", {"shared", "cluster"}, target.shared_bytes),
    ):
        sizes = {buffer: buffer.static_bytes for buffer in owners if buffer.space in spaces}
        if sum(sizes.values()) > limit:
            largest = max(sizes, key=sizes.__getitem__)
            raise ScheduleError(
                f"the kernel needs {sum(sizes.values())} bytes of {kind} memory, and {target} allows {limit}. The "
                f"{owners[largest]} takes {sizes[largest]}, as {largest.dtype}{list(largest.shape)}. Use smaller "
                "tiles, or share its outer loops with a consumer by compute_at."
            )


def _needs_wide_index(schedule: Schedule, frames: Sequence[Frame]) -> bool:
    fusion, guards = schedule.fusion, schedule.guards
    tiles = (ix.product(loop.extent for loop in (*frame.scope, *frame.loops)) for frame in frames)
    limits = dict.fromkeys(tiles, _INT_LIMIT) | dict.fromkeys(fusion.index_bounds(guards), _NARROW_INDEX_LIMIT)
    return not all(guards.allows(size, limit) for size, limit in limits.items())


def _temporary(frame: Frame, number: int) -> Buffer:
    """The buffer of a stage that a later kernel reads. Its axes lie in the order in which the loops write them."""
    stage = frame.stage
    shape = tuple(1 if axis in frame.repeats else frame.resolve(stage.axes[axis]) for axis in stage.result_axes)
    last = {axis: position for position, loop in enumerate(stage.nest.loops) for axis in stage.nest.axes_of(loop)}
    order = sorted(range(len(shape)), key=lambda axis: last.get(stage.result_axes[axis], 0))
    strides = (0 if extent == 1 else stride for extent, stride in zip(shape, dense_strides(shape, order), strict=True))
    first_write = next(iter(stage.schedule.fusion.writes.values()))
    return Buffer(f"{first_write.name}_via{number}", stage.node.dtype, shape, tuple(strides))


def verify(schedule: Schedule, target: Target, single: bool = False) -> tuple[Verified, ...]:
    """The kernels, in order. Raises ScheduleError unless they compute the fusion for every call within the guards.

    With `single`, there must be just one kernel, followed by those that finish its reductions.
    """
    edges = Edges(schedule, single)
    for frame in edges.frames.values():
        _check_loops(frame, target)
    kernels = edges.kernels()
    temporaries = {stage: _temporary(edges.frames[stage], number) for number, stage in enumerate(edges.exported)}
    verified = []
    writers: dict[str, Stage] = {}
    for frames in kernels:
        placer = Placer(edges, frames, target, temporaries)
        stages = placer.stages()
        _check_order(placer, stages)
        _check_launch(placer)
        contended = check_overwrites(placer, stages, writers)
        _check_memory(stages, target)
        memories = {stage: (edges.memory[stage], buffer.size) for stage, buffer in placer.buffers.items()}
        wide_index = not target.is_gpu or _needs_wide_index(schedule, frames)
        grid = {name: n for name, n in placer.parallel.items() if name not in THREADS}
        is_chosen = any(isinstance(n, int) and n > 1 for name, n in grid.items() if name in BLOCKS)
        blocks = schedule.guards.value(ix.product(grid.values())) if is_chosen else None
        verified.append(Verified(stages, placer.parallel, target, wide_index, memories, contended, blocks))
    return tuple(verified)
