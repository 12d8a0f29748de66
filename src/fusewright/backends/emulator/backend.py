"""A GPU on the host: the generated CUDA source itself, built by the C++ compiler, with threads as fibers.

Each launch runs twice, with its threads in opposite orders and with different poison in the memory that
nothing has written yet. A right kernel gives the same bits both times.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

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
_ONE_AT_A_TIME = forks.lock()


@functools.cache
def _source(*names: str) -> str:
    return "\n".join(Path(__file__).with_name(name).read_text() for name in ("machine.h", *names))


@functools.cache
def _machine() -> Any:
    source = _source("machine.cpp", "proxies.cpp", "units.cpp")
    run = compiler.library(compiler.compile_library(source, "-O2", "-U_FORTIFY_SOURCE")).run
    run.argtypes = (ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_int] * 8, ctypes.c_char_p)
    return run


def build(code: KernelCode) -> bytes:
    if len(code.source) > _LONGEST_SOURCE:
        raise ToolchainError(f"{code.name} is too long for the emulator's stacks. Emulate smaller fusions.")
    entry = f'extern "C" void entry(Machine* gpu, const u64* slots) {{ machine = gpu; call({code.name}, slots); }}'
    return compiler.compile_library(
        "\n".join([_source("prelude.h", "template_prelude.h"), code.source, entry]), *_FLAGS
    )


def _tensor_map(address: int, layout: MapLayout) -> bytes:
    """Encodes machine.h's `TensorMap`. A layout that the driver would refuse is an error here too."""
    size, shape, strides, box, _ = layout
    steps, ones = [stride * size for stride in strides], [1] * (5 - len(shape))
    if any(x % 16 or x <= 0 for x in (address, *steps[1:])) or strides[0] != 1 or box[0] * size != 128 or box[1] > 256:
        raise MismatchError(
            f"TMA cannot copy an array of layout {layout}. This is a bug in fusewright; please report it."
        )
    return struct.pack("=12q32x", address, *shape, *ones, *steps, *ones, box[1])


def _launcher(code: KernelCode, binary: bytes) -> Launcher:
    entry, count = ctypes.cast(compiler.library(binary).entry, ctypes.c_void_p), len(code.buffers)
    numbers = "".join(argument.code for argument in code.arguments)
    pack = struct.Struct("=" + "Qqq8x" * count + numbers + "128s" * len(code.maps)).pack

    def fault(text: str) -> MismatchError:
        return MismatchError(f"on the emulator, {code.name}: {text}. This is a bug in fusewright; please report it.")

    def launch(_stream: int, blocks: int, *arguments: Any) -> None:
        slots: list[int] = []
        written = []
        for buffer, (pointer, shape, strides) in zip(code.buffers, arguments, strict=False):
            first, end = addresses.span(shape, strides, buffer.dtype.itemsize)
            slots += pointer, first // buffer.dtype.itemsize, end // buffer.dtype.itemsize
            if buffer in code.written and first < end:
                written.append(np.ctypeslib.as_array((ctypes.c_uint8 * (end - first)).from_address(pointer + first)))
        packed, text = pack(*slots, *arguments[count:]), ctypes.create_string_buffer(512)

        def run(backwards: bool) -> None:
            shape = (blocks, code.cluster, *code.threads, code.shared_bytes)
            with _ONE_AT_A_TIME:
                status = _machine()(entry, packed, *shape, backwards, _POISONS[backwards], code.target.warp_size, text)
            message = text.value.decode()
            if status:
                raise next((f.error(message) for f in code.failures if f.message == message), fault(message))

        others = [memory.copy() for memory in written]
        run(backwards=True)
        for memory, other in zip(written, others, strict=True):
            memory[:], other[:] = other, memory.copy()
        run(backwards=False)
        if not all(map(np.array_equal, written, others)):
            raise fault("the result depends on the order of the threads, or on memory that nothing has written")

    return launch


class EmulatorBackend(Backend):
    """It has the CPU's memory and compiler, and a GPU's target. It builds a saved plan's kernels from their source."""

    checks_bounds = True
    #: The GPU that is emulated. Tests assign another: one of the CUDA back end, or `codegen.MADE_UP_GPU`.
    emulated = cuda_target(90)

    def device_name(self, device: int) -> str:
        return "the emulator"

    def tuning_key(self, device: int) -> Hashable | None:
        return None

    def target(self, device: int) -> Target:
        return self.emulated

    def named_targets(self) -> Mapping[str, Target]:
        return {}

    def target_name(self, target: Target) -> str:
        return "made-up" if target.kind == "emulator" else backend(target.kind).target_name(target)

    def make_target(self, arch: int, sm_count: int, shared_bytes: int) -> Target:
        return backend("cuda").make_target(arch, sm_count, shared_bytes)

    def has_compiler(self) -> bool:
        return compiler.compiler() is not None

    def build(self, code: KernelCode, name: str | None = None) -> bytes:
        return build(code)

    def launcher(self, code: KernelCode, binary: bytes, device: int) -> Launcher:
        return _launcher(code, binary)

    def tensor_map(self, device: int, address: int, layout: MapLayout) -> bytes:
        return _tensor_map(address, layout)


BACKEND = EmulatorBackend()
