"""A GPU on the host: the generated CUDA source itself, built by the C++ compiler, with threads as fibers.

Each launch runs twice, with its threads in opposite orders and with different poison in the memory that
nothing has written yet. A right kernel gives the same bits both times.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.backends.commands import Command, Parameters
from fusewright.backends.cpu import compiler
from fusewright.backends.cuda.targets import cuda_target
from fusewright.backends.interface import Backend, Launcher, backend
from fusewright.ir.code import KernelCode, MapLayout
from fusewright.ir.errors import MismatchError, ToolchainError
from fusewright.ir.target import Target
from fusewright.system import addresses, forks

#: The bytes that fill unwritten memory. 0xFF is NaN in every float format. The other run uses a number, since two runs
#: that both spread a NaN would agree.
_POISONS = (0xFF, 0x5A)
#: Unoptimised code takes less than a byte of stack for each character, and a fiber has a megabyte.
_LONGEST_SOURCE = 900_000
_FLAGS = ("-O0", "-fno-openmp", "-fno-strict-aliasing")
#: Kernels that were saved in plan format 1 bring their own wait, which the emulator cannot observe.
_RELEASED_WAIT = "fw_wait_for_earlier()"
_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))
_ONE_AT_A_TIME = forks.lock()
#: The ranges of addresses that earlier launches may still be writing when the next one starts, if it has PDL.
_being_written: list[tuple[int, int]] = []


class _Overlap(ctypes.Structure):
    """As in machine.h."""

    _fields_ = (
        ("uses_pdl", ctypes.c_bool),
        ("launches_dependents_early", ctypes.c_bool),
        ("count", ctypes.c_int),
        ("written", ctypes.c_char_p),
    )


@functools.cache
def _source(*names: str) -> str:
    return "\n".join(Path(__file__).with_name(name).read_text() for name in ("machine.h", *names))


@functools.cache
def _machine() -> Any:
    source = _source("machine.cpp", "proxies.cpp", "units.cpp")
    run = compiler.library(compiler.compile_library(source, "-O2", "-U_FORTIFY_SOURCE")).run
    run.argtypes = (ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_int] * 8, ctypes.c_void_p, ctypes.c_char_p)
    return run


def _fault(text: str) -> MismatchError:
    return MismatchError(f"{text}. This is a bug in fusewright; please report it.")


def _launch(code: KernelCode, entry: ctypes.c_void_p, _stream: int, blocks: int, *arguments: Any) -> None:
    slots, written = b"", []
    for buffer, (pointer, shape, strides) in zip(code.buffers, arguments, strict=False):
        first, end = addresses.span(shape, strides, buffer.dtype.itemsize)
        slots += struct.pack("=Qqq8x", pointer, first // buffer.dtype.itemsize, end // buffer.dtype.itemsize)
        if buffer in code.written and first < end:
            written.append(np.ctypeslib.as_array((ctypes.c_uint8 * (end - first)).from_address(pointer + first)))
    numbers = "".join(argument.code for argument in code.arguments)
    slots += struct.pack("=" + numbers + "128s" * len(code.maps), *arguments[len(code.buffers) :])
    text, where = ctypes.create_string_buffer(512), f"on the emulator, {code.name}"
    assert code.shared_bytes <= code.target.shared_bytes, f"{where} takes more shared memory than its GPU has"
    ranges = np.array(_being_written, np.uint64)
    overlap = _Overlap(code.waits and _RELEASED_WAIT not in code.source, False, len(ranges), ranges.tobytes())

    def run(backwards: bool) -> None:
        shape = (blocks, code.cluster, *code.threads, code.shared_bytes)
        settings = (backwards, _POISONS[backwards], code.target.warp_size, ctypes.byref(overlap))
        with _ONE_AT_A_TIME:
            status = _machine()(entry, slots, *shape, *settings, text)
        message = text.value.decode()
        if status:
            raise next((f.error(message) for f in code.failures if f.message == message), _fault(f"{where}: {message}"))

    others = [memory.copy() for memory in written]
    run(backwards=True)
    for memory, other in zip(written, others, strict=True):
        memory[:], other[:] = other, memory.copy()
    run(backwards=False)
    if not overlap.launches_dependents_early:
        _being_written.clear()
    _being_written.extend((memory.ctypes.data, memory.ctypes.data + memory.size) for memory in written)
    if not all(map(np.array_equal, written, others)):
        raise _fault(f"{where}: the result depends on the order of the threads, or on memory that nothing has written")


class EmulatorBackend(Backend):
    """It has the CPU's memory and compiler, and a GPU's target. It builds a saved plan's kernels from their source."""

    checks_bounds = True
    #: The GPU that is emulated. Tests assign another: one of the CUDA back end, or `codegen.MADE_UP_GPU`.
    emulated = cuda_target(90)

    def device_name(self, device: int) -> str:
        return "the emulator"

    def target(self, device: int) -> Target:
        return self.emulated

    def target_name(self, target: Target) -> str:
        return "made-up"  # a CUDA target is named by its own back end

    def make_target(self, arch: int, sm_count: int, shared_bytes: int) -> Target:
        return backend("cuda").make_target(arch, sm_count, shared_bytes)

    def has_compiler(self) -> bool:
        return compiler.compiler() is not None

    def build(self, code: KernelCode, name: str | None = None) -> bytes:
        if len(code.source) > _LONGEST_SOURCE:
            raise ToolchainError(f"{code.name} is too long for the emulator's stacks. Emulate smaller fusions.")
        entry = f'extern "C" void entry(Machine* gpu, const u64* slots) {{ machine = gpu; call({code.name}, slots); }}'
        source = "\n".join([_source("prelude.h", "template_prelude.h"), code.source, entry])
        return compiler.compile_library(source, *_FLAGS)

    def launcher(self, code: KernelCode, binary: bytes, device: int) -> Launcher:
        entry = ctypes.cast(compiler.library(binary).entry, ctypes.c_void_p)
        return functools.partial(_launch, code, entry)

    def add_launch(self, command: Command, code: KernelCode, binary: bytes, device: int, given: Parameters) -> None:
        """The command calls back into Python, and leaves an error there for `fail` to raise."""
        launch, raised = self.launcher(code, binary, device), threading.local()

        def start(addresses: Any) -> int:
            try:
                buffers = [(addresses[at], *layout) for at, layout in enumerate(given.layouts)]
                maps = [self.tensor_map(device, addresses[at], x) for at, (_, x) in enumerate(given.maps, len(buffers))]
                launch(0, given.size, *buffers, *given.arguments, *maps)
            except BaseException as error:
                raised.error = error
                return 1
            return 0

        def fail(_status: int) -> None:
            raise vars(raised).pop("error")

        command.call(_Callback(start), command.store(*given.buffers, *(address for address, _ in given.maps)))
        command.fail = fail

    def tensor_map(self, device: int, address: int, layout: MapLayout) -> bytes:
        """Encodes machine.h's `TensorMap`. A layout that the driver would refuse is an error here too."""
        size, shape, strides, (width, height, *im2col), _ = layout
        steps, ones = [stride * size for stride in strides], [1] * (5 - len(shape))
        is_aligned = all(x > 0 and x % 16 == 0 for x in (address, *steps[1:]))
        spatial, corners = len(im2col) // 3, (*im2col[0::3], *im2col[1::3])
        fits = all(-1 <= x >> 16 // spatial - 1 <= 0 for x in corners) and all(0 < x <= 8 for x in im2col[2::3])
        if not is_aligned or not fits or strides[0] != 1 or width * size != 128 or height > 256:
            raise _fault(f"TMA cannot copy an array of layout {layout}")
        return struct.pack(
            f"=11q2i{len(im2col)}h", address, *shape, *ones, *steps, *ones, height, spatial, *im2col
        ).ljust(128)


BACKEND = EmulatorBackend()
