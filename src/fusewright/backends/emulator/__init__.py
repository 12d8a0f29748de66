"""A GPU on the host: the generated CUDA source itself, built by the C++ compiler, with threads as fibers.

Each launch runs twice, with its threads in opposite orders and with different poison in the memory that
nothing has written yet. A right kernel gives the same bits both times.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.backends.cpu import compiler
from fusewright.ir import dtypes as dt
from fusewright.ir.code import KernelCode, MapLayout
from fusewright.ir.errors import MismatchError, ToolchainError
from fusewright.runtime.memory import HOST, Layout, view
from fusewright.system import forks

#: NaN in every float format; then a number, since NaN in and NaN out would agree.
_POISONS = (0xFF, 0x5A)
#: Unoptimised code takes less than a byte of stack for each character, and a fiber has a megabyte.
_LONGEST_SOURCE = 900_000
_FLAGS = ("-O0", "-fno-openmp", "-fno-strict-aliasing")
_ONE_AT_A_TIME = forks.lock()


@functools.cache
def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


@functools.cache
def _machine() -> Any:
    source = "".join(map(_text, ("machine.h", "machine.cpp", "proxies.cpp", "engines.cpp")))
    run = compiler.library(compiler.compile_library(source, "-O2", "-U_FORTIFY_SOURCE")).run
    run.argtypes = (ctypes.c_void_p, ctypes.c_char_p, *[ctypes.c_int] * 7, ctypes.c_char_p)
    return run


def build(code: KernelCode) -> bytes:
    if len(code.source) > _LONGEST_SOURCE:
        raise ToolchainError(f"{code.name} is too long for the emulator's stacks. Emulate smaller fusions.")
    entry = f'extern "C" void entry(Machine* gpu, const u64* slots) {{ machine = gpu; call({code.name}, slots); }}'
    preludes = [
        "prelude.h",
        *["products.h"] * ("barrier_wait" in code.source),
        *["sweeps.h"] * ("fw_sweep" in code.source),
    ]
    return compiler.compile_library("\n".join([_text("machine.h"), *map(_text, preludes), code.source, entry]), *_FLAGS)


def clear(address: int, size: int, _stream: int) -> None:
    ctypes.memset(address, 0, size)


def tensor_map(address: int, layout: MapLayout) -> bytes:
    """As machine.h has it. What the driver would refuse is a fault."""
    size, shape, strides, box, _ = layout
    steps, ones = [stride * size for stride in strides], [1] * (5 - len(shape))
    if any(x % 16 or x <= 0 for x in (address, *steps[1:])) or strides[0] != 1 or box[0] * size != 128 or box[1] > 256:
        raise MismatchError(f"no GPU could copy boxes of {layout}. This is a bug in fusewright; please report it.")
    return struct.pack("=12q32x", address, *shape, *ones, *steps, *ones, box[1])


def launcher(code: KernelCode, binary: bytes) -> Callable[..., None]:
    """Each array comes as (address, shape, strides), so that its accesses can be checked."""
    entry, count = ctypes.cast(compiler.library(binary).entry, ctypes.c_void_p), len(code.buffers)
    numbers = "".join(argument.code for argument in code.arguments)
    pack = struct.Struct("=" + "Qqq8x" * count + numbers + "128s" * len(code.maps)).pack

    def fault(text: str) -> MismatchError:
        return MismatchError(f"on the emulator, {code.name}: {text}. This is a bug in fusewright; please report it.")

    def launch(_stream: int, blocks: int, *arguments: Any) -> None:
        slots: list[int] = []
        written = []
        for buffer, (pointer, shape, strides) in zip(code.buffers, arguments, strict=False):
            first, end = Layout(buffer.dtype, shape, strides, HOST, 1).span
            slots += pointer, first // buffer.dtype.itemsize, end // buffer.dtype.itemsize
            if buffer in code.written:
                written.append(view(pointer + first, Layout(dt.uint8, (end - first,), (1,), HOST, 1)))
        packed, text = pack(*slots, *arguments[count:]), ctypes.create_string_buffer(512)

        def run(backwards: bool) -> None:
            shape = (blocks, code.cluster, *code.threads, code.shared_bytes)
            with _ONE_AT_A_TIME:
                status = _machine()(entry, packed, *shape, backwards, _POISONS[backwards], text)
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
