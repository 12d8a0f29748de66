"""A build as a program's tables and its part of the document, and back. Reading checks each layout and lifetime."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusewright.explain.summary import Kernel
from fusewright.ir import host
from fusewright.ir.buffer import Buffer
from fusewright.ir.code import SLOT_FORMATS, Argument, KernelCode, TensorMap
from fusewright.ir.guards import Guards
from fusewright.ir.target import Target
from fusewright.plan.saved import expressions, tables
from fusewright.plan.saved.bounds import at, identifier, require
from fusewright.plan.saved.entries import Build, Weight
from fusewright.runtime.executable import Executable, Signature
from fusewright.runtime.host_program import Allocate, Free, Launch, Reuse
from fusewright.system import addresses

#: The attributes of a kernel that the document holds, by key. Its schedule, its nodes and its times are not saved.
_KERNEL_KEYS = {name.lstrip("_"): name for name in ("ops", "bytes_moved", "_pattern", "_boundaries", "_cost")}


def packed(
    build: Build, weights: tuple[tables.Weight, ...], blob_of: Callable[[bytes | None], int]
) -> tuple[list[bytes], dict[str, Any]]:
    """The bytes of each table, and what the document holds. `blob_of` stores a binary, and returns its blob."""
    executable = build.executable
    groups = executable.inputs, executable.outputs, executable.temporaries
    values = expressions.Writer(executable.guards, executable.signature.numbers)
    sources = list(dict.fromkeys(kernel.source for kernel in build.kernels))
    strings = {"memory": [x.name for group in groups for x in group], "source": sources, "symbols": values.defined}
    binaries, reported = tuple(blob_of(build.binaries.get(x)) for x in sources), executable.signature.reported
    program = tables.Program(build.name, build.target, *groups, executable.steps, reported, weights, binaries)
    kernels = [{key: getattr(kernel, name) for key, name in _KERNEL_KEYS.items()} for kernel in build.kernels]
    described = {"strings": strings, "hints": executable.guards.hints, "kernels": kernels}
    return tables.packed(program, values, strings), described


def _require_valid(record: object) -> None:
    match record:
        case Buffer():
            identifier(record.name)
            require(len(record.shape) == len(record.strides) and record.alignment > 0, "a tensor has no layout")
        case TensorMap():
            has_box = len(record.box) in (2, 2 + 3 * max(0, len(record.shape) - 2)) and isinstance(record.box[0], int)
            require(has_box and len(record.shape) == len(record.strides), "a tensor map has no layout")
        case Argument(value, dtype):
            kind = float if dtype.kind == "f" else int
            require(dtype in SLOT_FORMATS and host.kind(value) is kind, f"{value} cannot be an argument of {dtype}")
        case KernelCode():
            identifier(record.name)
            has_threads = len(record.threads) == 2 and min(*record.threads, record.cluster) > 0
            require(has_threads and record.shared_bytes >= 0, "a kernel has no threads")
            require(set(record.written) <= set(record.buffers), "a kernel writes a tensor that it is not given")
            require(not record.scratch or record.scratch.dtype.itemsize >= 4, "a scratch buffer is not made of words")
            require(host.kind(record.uses_scratch) is bool, "a scratch buffer has no condition")


def _require_lifetimes(program: tables.Program) -> None:
    live, temporaries = ({buffer.name for buffer in group} for group in (program.inputs, program.temporaries))

    def require_memory(*buffers: Buffer | None) -> None:
        for buffer in filter(None, buffers):
            require(buffer.name in live, f"{buffer.name} is used while it has no memory")

    for step in program.steps:
        if isinstance(step, Launch):
            require_memory(*step.code.buffers, step.code.scratch, *(found.buffer for found in step.code.maps))
            continue
        name = step.buffer.name
        require(isinstance(step, Allocate) or name in temporaries, f"{name} is not a temporary")
        if isinstance(step, Free):
            require_memory(step.buffer)
            live.remove(name)
        else:
            require_memory(step.donor if isinstance(step, Reuse) else None)
            require(name not in live, f"{name} gets memory twice")
            live.add(name)
    require_memory(*program.outputs)


def _weight(record: tables.Weight, blobs: Sequence[bytes]) -> Weight:
    blob, dtype, shape, strides = record
    image = None if blob == tables.NONE else at(blobs, blob)
    first, end = addresses.span(shape, strides, dtype.itemsize)
    fits = min(shape, default=0) >= 0 and (image is None or len(image) == end - first)
    require(fits, f"a weight of shape {shape} has the wrong number of bytes")
    return Weight(dtype, shape, strides, image)


def unpacked(blobs: Sequence[bytes], first: int, described: Mapping[str, Any]) -> tuple[Build, list[Weight]]:
    """The build and the weights of the program whose tables start at this blob."""
    strings = described["strings"]
    records, values = tables.unpacked(blobs[first:], strings)
    program: tables.Program = records[-1]
    groups = program.inputs, program.outputs, program.temporaries
    names = [buffer.name for group in groups for buffer in group]
    require(tuple(names) == strings["memory"] and len(set(names)) == len(names), "the tensors are out of order")
    for record in records:
        _require_valid(record)
    kinds = {record.kind for record in records if isinstance(record, Target)}
    require(len(kinds) == 1, "a kernel is for another back end than its program")
    for position, axis in values.axes:
        require(0 <= axis < len(at(program.inputs, position).shape), "an axis is not an input's")
    _require_lifetimes(program)

    guards = Guards(values.steps, described["hints"], values.numbers)
    executable = Executable(guards, Signature(tuple(values.numbers), program.reported), *groups, program.steps)
    kernels = []
    for launch, kernel in zip(executable.launches, described["kernels"], strict=True):
        code, saved = launch.code, {name: kernel[key] for key, name in _KERNEL_KEYS.items()}
        kernels.append(Kernel(code.name, code.source, _code=code, **saved))
    pairs = zip(strings["source"], program.binaries, strict=True)
    binaries = {source: at(blobs, blob) for source, blob in pairs if blob != tables.NONE}
    build = Build(program.name, program.target, tuple(kernels), executable, binaries)
    return build, [_weight(weight, blobs) for weight in program.weights]
