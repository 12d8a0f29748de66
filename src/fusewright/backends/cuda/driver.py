"""The CUDA driver: devices, modules and launches, in each device's primary context."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import itertools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fusewright.backends.commands import STREAM, Blank, Command, Parameters
from fusewright.backends.cuda import nvrtc, toolkit
from fusewright.backends.cuda.targets import cuda_target
from fusewright.ir.code import KernelCode, MapLayout
from fusewright.ir.errors import ToolchainError
from fusewright.ir.target import Target

OLDEST_ARCH = 80
#: Every GPU gives a block this much shared memory. A kernel that needs more must opt in.
DEFAULT_SHARED_BYTES = 48 * 1024
_MAP_BYTES = 128
_MapBuffer = ctypes.c_char * (2 * _MAP_BYTES)  # twice the size, so that an aligned map fits
#: Drivers before this version set a bit of every tensor map that is only right for arrays of at least this size.
#: Blackwell then accesses memory beyond a smaller one. Hopper ignores the bit.
_SMALL_MAPS_FIXED, _SMALL_MAP_BYTES, _LARGE_MAP_BIT = (13, 2), 128 * 1024, 85
#: For a tensor map whose address will be replaced. The driver checks only its alignment.
_ANY_ADDRESS = 1 << 40
#: A CUlaunchConfig: the grid, the block, the shared bytes, the stream, and the attributes with their count.
_SIZES = "7I4x"
_CONFIGURATION = _SIZES + "QQI4x"
#: The CUlaunchAttribute for programmatic dependent launch (PDL).
_PDL_ATTRIBUTE = (ctypes.c_uint64 * 9)(6, 1)
_ADVICE = {
    "CUDA_ERROR_NOT_INITIALIZED": ' A GPU cannot be used after a fork. Start processes with the "spawn" method.',
    "CUDA_ERROR_INVALID_IMAGE": " The driver may be too old for the NVRTC that built the kernel. Upgrade it.",
}


def _bindings() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        with contextlib.suppress(ImportError):
            return importlib.import_module("cuda.cuda")  # its name in cuda-python, up to 12.6.0
        raise ToolchainError(f"the cuda-bindings package is missing. {toolkit.how_to_install()}") from error


@functools.cache
def driver() -> Any:
    bindings, version = _bindings(), toolkit.driver_version()
    way_out = f"Install NVIDIA's driver, version {toolkit.DRIVERS[12]} or later, or use arrays on the CPU."
    if version and version < toolkit.OLDEST:
        raise ToolchainError(f"the driver is for CUDA {version}, and fusewright needs {toolkit.OLDEST}. {way_out}")
    try:
        checked(bindings.cuInit(0))
    except Exception as error:  # the bindings raise several kinds when the library is missing
        reason = str(error).rstrip(".")
        raise ToolchainError(f"no usable NVIDIA driver and GPU were found ({reason}). {way_out}") from error
    return bindings


def checked(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned, if it succeeded."""
    if result[0]:
        error = MemoryError if "OUT_OF_MEMORY" in result[0].name else ToolchainError
        raise error(f"the CUDA driver reported {result[0].name}.{_ADVICE.get(result[0].name, '')}")
    return result[-1]


def device_count() -> int:
    return int(checked(driver().cuDeviceGetCount()))


def current_device() -> int:
    """Checks for a context first: cuCtxGetDevice without one is an API error, which compute-sanitizer reports."""
    return int(checked(driver().cuCtxGetDevice())) if int(checked(driver().cuCtxGetCurrent())) else 0


def device_name(device: int) -> str:
    return str(checked(driver().cuDeviceGetName(128, device)).split(b"\0")[0].decode())


@functools.cache
def target(device: int) -> Target:
    def attribute(name: str) -> int:
        key = getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(driver().cuDeviceGetAttribute(key, device)))

    arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    if arch < OLDEST_ARCH:
        raise ToolchainError(f"{device_name(device)} is sm_{arch}, and fusewright needs sm_{OLDEST_ARCH} or later.")
    return cuda_target(arch, attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))


@functools.cache
def _context(device: int) -> Any:
    return checked(driver().cuDevicePrimaryCtxRetain(device))


@contextlib.contextmanager
def on_device(device: int) -> Iterator[Any]:
    checked(driver().cuCtxPushCurrent(_context(device)))
    try:
        yield driver()
    finally:
        driver().cuCtxPopCurrent()


@functools.cache
def _library() -> Any:
    """libcuda through ctypes, for the calls of each launch. The bindings take a microsecond longer for each."""
    driver()
    library, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
    library.cuMemsetD32Async.argtypes = pointer, ctypes.c_uint, ctypes.c_size_t, pointer
    return library


def _require(status: int) -> None:
    if status:
        checked((driver().CUresult(status),))


def milliseconds_between(start: Any, end: Any) -> float:
    """The time between two events. CUDA 13's bindings would call a newer entry point, which drivers before 570 lack."""
    elapsed, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, end))
    _require(_library().cuEventElapsedTime(ctypes.byref(elapsed), *events))
    return elapsed.value


def is_current(device: int) -> bool:
    return int(driver().cuCtxGetCurrent()[1]) == int(_context(device))


def clear(device: int, address: int, size: int, stream: int) -> None:
    if not is_current(device):
        with on_device(device):
            return clear(device, address, size, stream)
    _require(_library().cuMemsetD32Async(address, 0, size // 4, stream))


def device_of(address: int) -> int | None:
    """Uses cuPointerGetAttributes, since cuPointerGetAttribute fails on an address that the driver does not know."""
    keys = driver().CUpointer_attribute
    wanted = [keys.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, keys.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
    kind, device = checked(driver().cuPointerGetAttributes(len(wanted), wanted, address))
    return int(device) if int(kind) else None


@functools.cache
def _module(binary: bytes, device: int) -> Any:
    with on_device(device) as cu:
        return checked(cu.cuModuleLoadData(binary))


@functools.lru_cache(maxsize=4096)
def _map_arguments(layout: MapLayout) -> tuple[Any, ...]:
    """TMA writes each box with the 128-byte swizzle, and fills what lies outside the array with zeros."""
    (size, shape, strides, box, tf32), cu = layout, driver()
    kind = "TFLOAT32" if tf32 else {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}[size]
    rank, box, im2col = len(shape), box[:2], box[2:]
    if im2col:
        boxes: tuple[Any, ...] = (*((ctypes.c_int * (rank - 2))(*im2col[corner::3]) for corner in (0, 1)), *box)
    else:
        boxes = ((ctypes.c_uint32 * rank)(*box, *[1] * (rank - 2)),)
    return (
        int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")),
        rank,
        (ctypes.c_uint64 * rank)(*shape),
        (ctypes.c_uint64 * rank)(*(stride * size for stride in strides[1:])),
        *boxes,
        (ctypes.c_uint32 * rank)(*((1, *im2col[2::3], 1) if im2col else [1] * rank)),
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )


@functools.lru_cache(maxsize=4096)
def tensor_map(device: int, address: int, layout: MapLayout) -> bytes:
    """Cached by address, since caching allocators soon hand out the same addresses again."""
    if not is_current(device):
        with on_device(device):
            return tensor_map(device, address, layout)
    (kind, rank, *others), buffer = _map_arguments(layout), _MapBuffer()
    start = -ctypes.addressof(buffer) % _MAP_BYTES
    size, shape, strides, box, _ = layout
    encode = _library().cuTensorMapEncodeIm2col if len(box) > 2 else _library().cuTensorMapEncodeTiled
    _require(encode(ctypes.byref(buffer, start), kind, rank, ctypes.c_void_p(address), *others))
    encoded = bytearray(buffer.raw[start : start + _MAP_BYTES])
    last_byte = size * sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if last_byte + size < _SMALL_MAP_BYTES and (toolkit.driver_version() or (0, 0)) < _SMALL_MAPS_FIXED:
        encoded[_LARGE_MAP_BIT // 8] &= ~(1 << _LARGE_MAP_BIT % 8)
    return bytes(encoded)


class _Parameters(threading.local):
    """Each thread's memory for a launch's configuration and parameters, and the table of the parameters' addresses."""

    def __init__(self, codes: Sequence[str]) -> None:
        *starts, size = itertools.accumulate(struct.calcsize("=" + code) for code in (_CONFIGURATION, *codes))
        slots, context = (ctypes.c_uint64 * (size // 8))(), (ctypes.c_uint64 * 1)()
        table = (ctypes.c_void_p * len(codes))(*(ctypes.addressof(slots) + start for start in starts))
        self.all = slots, table, context


def _function(code: KernelCode, binary: bytes, device: int) -> int:
    binary = nvrtc.for_this_driver(code, binary)
    with on_device(device) as cu:
        function = checked(cu.cuModuleGetFunction(_module(binary, device), code.name.encode()))
        if code.shared_bytes > DEFAULT_SHARED_BYTES:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(function, limit, code.shared_bytes))
    return int(function)


def add_clear(command: Command, address: Blank, size: int) -> None:
    command.call(_library().cuMemsetD32Async, address, 0, size // 4, STREAM)


def add_launch(command: Command, code: KernelCode, binary: bytes, device: int, given: Parameters) -> None:
    """Each tensor map is encoded once, and a run only replaces its address."""
    numbers = (struct.pack("=" + x.code, value) for x, value in zip(code.arguments, given.arguments, strict=True))
    parameters = [*map(command.store, given.buffers), *map(command.store, numbers)]
    for address, layout in given.maps:
        parameters.append(command.store(tensor_map(device, _ANY_ADDRESS, layout), alignment=_MAP_BYTES))
        command.call(_library().cuTensorMapReplaceAddress, parameters[-1], address)
    sizes = struct.pack("=" + _SIZES, given.size, 1, 1, *code.threads, 1, code.shared_bytes)
    configuration = command.store(sizes, STREAM, ctypes.addressof(_PDL_ATTRIBUTE), int(code.waits))
    command.call(
        _library().cuLaunchKernelEx, configuration, _function(code, binary, device), command.store(*parameters)
    )
    command.fail = _require


def launcher(code: KernelCode, binary: bytes, device: int) -> Callable[..., None]:
    function = _function(code, binary, device)
    numbers = [argument.code for argument in code.arguments]
    codes = ["Q"] * len(code.buffers) + numbers + [f"{_MAP_BYTES}s"] * len(code.maps)
    pack_into, parameters = struct.Struct("".join(["=", _CONFIGURATION, *codes])).pack_into, _Parameters(codes)
    (width, height), shared_bytes, context = code.threads, code.shared_bytes, int(_context(device))
    attributes, count, kernel = ctypes.addressof(_PDL_ATTRIBUTE), int(code.waits), ctypes.c_void_p(function)
    find_context, start = _library().cuCtxGetCurrent, _library().cuLaunchKernelEx

    def launch(stream: int, blocks: int, *arguments: Any) -> None:
        slots, table, current = parameters.all
        if find_context(current) or current[0] != context:
            with on_device(device):
                return launch(stream, blocks, *arguments)
        pack_into(slots, 0, blocks, 1, 1, width, height, 1, shared_bytes, stream, attributes, count, *arguments)
        if status := start(slots, kernel, table, None):
            _require(status)

    return launch
