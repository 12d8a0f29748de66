"""Every reader of an array that a schedule overwrites must see the old value."""

from collections.abc import Sequence

from fusewright.ir.buffer import Buffer
from fusewright.ir.errors import ScheduleError
from fusewright.schedule.frames import Frame, farthest, memory_across
from fusewright.schedule.place import Placer
from fusewright.schedule.placed import Placed, in_order
from fusewright.schedule.stage import Stage


def _alike(placer: Placer, reader: Frame, writer: Frame) -> bool:
    """Whether each thread reads exactly what it will itself write, in the same iteration of the same loops."""
    theirs, ours = placer.bodies[reader.stage], placer.bodies[writer.stage]
    name = ours.dest.source.name
    places = {(read.at, read.args) for read in theirs.reads if read.source.name == name}
    if places != {(ours.dest.at, ours.dest.args)}:
        return False
    outlines = [([(loop.name, loop.extent) for loop in (*f.scope, *f.loops)], f.masks) for f in (reader, writer)]
    covers = placer.parallel.keys() <= writer.parallel.keys() and ours.predicate is None
    return reader is writer or (outlines[0] == outlines[1] and covers)


def _separation(placer: Placer, reader: Frame, writer: Frame) -> str:
    """The memory that a barrier between the two must span; "global" if none would do."""
    if _alike(placer, reader, writer):
        return "registers"
    if reader is writer or writer.stage.scatters:
        return "global"
    name = placer.buffers[writer.stage].name
    found = [memory_across(binding) for binding in placer.parallel if binding not in writer.parallel]
    for read in reader.body.reads:
        if isinstance(read.source, Buffer) and read.source.name == name:
            iterations = writer.follow(reader, read.at)
            if not writer.is_same_iteration(iterations, writer.common_scope(reader)):
                return "global"
            found.append(writer.distance(reader, iterations))
    return farthest(found)


def check_overwrites(placer: Placer, stages: Sequence[Placed], writers: dict[str, Stage]) -> dict[str, str]:
    """The arrays that need a barrier before they are overwritten. `writers` has the earlier kernels' stores."""
    order = [placed.stage for placed in in_order(stages)]
    for stage in order:
        if stage.role == "store" and writers.setdefault(placer.buffers[stage].name, stage) is not stage:
            raise ScheduleError(
                f"the {stage} and the {writers[placer.buffers[stage].name]} write the same array. "
                "Put them in separate kernels, as fw.jit does; it takes a schedule for each."
            )
    contended: dict[str, str] = {}
    for reader in placer.frames:
        for name in dict.fromkeys(read.source.name for read in placer.bodies[reader.stage].reads):
            if (writer := writers.get(name)) is None:
                continue
            in_time = writer in order[order.index(reader.stage) :]
            memory = _separation(placer, reader, placer.edges.frames[writer]) if in_time else "global"
            if memory == "global":
                raise ScheduleError(
                    f"the {reader.stage} reads elements that the {writer} may have overwritten. Read each in the block "
                    "that writes it and cache it first, or compute the new value in an earlier kernel."
                )
            if memory != "registers" and placer.target.is_gpu:
                contended[name] = farthest([memory, contended.get(name, memory)])
    return contended
