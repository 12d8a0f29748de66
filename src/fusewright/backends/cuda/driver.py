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

from fusewright.backends.cuda import nvrtc, toolkit
from fusewright.backends.cuda.targets import cuda_target
from fusewright.ir.code import KernelCode, MapLayout
from fusewright.ir.errors import ToolchainError
from fusewright.ir.target import Target

OLDEST_ARCH = 80
#: A kernel must ask for more than this.
_USUAL_SHARED_BYTES = 48 * 1024
_MAP_BYTES = 128
_MapRoom = ctypes.c_char * (2 * _MAP_BYTES)  # a map must be aligned
#: A CUlaunchConfig: the grid, the block, the shared bytes, the stream, and the attributes with their count.
_CONFIGURATION = "7I4xQQI4x"
#: The CUlaunchAttribute that lets a kernel start while the one before it ends.
_EARLY_START = (ctypes.c_uint64 * 9)(6, 1)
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
    try:
        return int(checked(driver().cuDeviceGetCount()))
    except ToolchainError:
        return 0


def current_device() -> int:
    """Asking for it with no context is an API error, which compute-sanitizer would report."""
    return int(checked(driver().cuCtxGetDevice())) if int(checked(driver().cuCtxGetCurrent())) else 0


def device_name(device: int) -> str:
    return str(checked(driver().cuDeviceGetName(128, device)).split(b"\0")[0].decode())


@functools.cache
def target(device: int) -> Target:
    names = ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    major, minor, processors, shared_bytes = (
        checked(
            driver().cuDeviceGetAttribute(getattr(driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
        )
        for name in (*names, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    )
    if 10 * major + minor < OLDEST_ARCH:
        raise ToolchainError(
            f"{device_name(device)} is sm_{major}{minor}, and fusewright needs sm_{OLDEST_ARCH} or later."
        )
    return cuda_target(10 * major + minor, processors, shared_bytes)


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


def synchronize(device: int) -> None:
    with on_device(device) as cu:
        checked(cu.cuCtxSynchronize())


def recorded_event(stream: int) -> Any:
    """The stream's device must be current."""
    cu = driver()
    event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    checked(cu.cuEventRecord(event, stream))
    return event


def wait_for(device: int, stream: int, waiting: int) -> None:
    """Later work on the `waiting` stream follows what is on `stream` now."""
    with on_device(device) as cu:
        event = recorded_event(stream)
        checked(cu.cuStreamWaitEvent(waiting, event, 0))
        cu.cuEventDestroy(event)


def is_capturing(device: int, stream: int) -> bool:
    with on_device(device) as cu:
        return bool(checked(cu.cuStreamIsCapturing(stream)))


@functools.cache
def _library() -> Any:
    """For the calls that each launch makes. The bindings take a microsecond more to convert their arguments."""
    driver()
    library, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
    library.cuMemsetD32Async.argtypes = pointer, ctypes.c_uint, ctypes.c_size_t, pointer
    return library


def _require(status: int) -> None:
    if status:
        checked((driver().CUresult(status),))


def milliseconds_between(start: Any, end: Any) -> float:
    """Of two events. CUDA 13's bindings would call a later form of this, which drivers before 570 lack."""
    elapsed, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, end))
    _require(_library().cuEventElapsedTime(ctypes.byref(elapsed), *events))
    return elapsed.value


def _is_current(device: int) -> bool:
    return int(driver().cuCtxGetCurrent()[1]) == int(_context(device))


def clear(device: int, address: int, size: int, stream: int) -> None:
    """Set so many bytes to 0, in the stream's order."""
    if not _is_current(device):
        with on_device(device):
            return clear(device, address, size, stream)
    _require(_library().cuMemsetD32Async(address, 0, size // 4, stream))


@contextlib.contextmanager
def scratch(device: int, size: int, stream: int) -> Iterator[int]:
    """The address of memory that lasts for what is put on the stream meanwhile."""
    with on_device(device) as cu:
        address = checked(cu.cuMemAllocAsync(size, stream))
        try:
            yield int(address)
        finally:
            checked(cu.cuMemFreeAsync(address, stream))


def device_of(address: int) -> int | None:
    """The GPU that has memory at the address, or for which that is mapped. This form of the question cannot fail."""
    cu = driver()
    names = (
        cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    )
    kind, device = checked(cu.cuPointerGetAttributes(len(names), list(names), address))
    return int(device) if int(kind) else None


@contextlib.contextmanager
def recording(device: int, graph: int) -> Iterator[int]:
    """A stream whose work becomes nodes of a CUDA graph."""
    with on_device(device) as cu:
        stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            checked(cu.cuStreamBeginCaptureToGraph(stream, cu.CUgraph(graph), None, None, 0, mode))
            try:
                yield int(stream)
            finally:
                checked(cu.cuStreamEndCapture(stream))
        finally:
            cu.cuStreamDestroy(stream)


def graph_nodes(graph: int) -> list[Any]:
    cu = driver()
    count = checked(cu.cuGraphGetNodes(cu.CUgraph(graph)))
    return list(cu.cuGraphGetNodes(cu.CUgraph(graph), count)[1]) if count else []


@functools.cache
def _module(binary: bytes, device: int) -> Any:
    with on_device(device) as cu:
        return checked(cu.cuModuleLoadData(binary))


@functools.lru_cache(maxsize=4096)
def _map_arguments(layout: MapLayout) -> tuple[Any, ...]:
    """Boxes arrive swizzled, with zeros for what lies outside the array."""
    (size, shape, strides, box, tf32), cu = layout, driver()
    kind = "TFLOAT32" if tf32 else {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}[size]
    rank = len(shape)
    return (
        int(getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")),
        rank,
        (ctypes.c_uint64 * rank)(*shape),
        (ctypes.c_uint64 * rank)(*(stride * size for stride in strides[1:])),
        (ctypes.c_uint32 * rank)(*box, *[1] * (rank - 2)),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        int(cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )


@functools.lru_cache(maxsize=4096)
def tensor_map(device: int, address: int, layout: MapLayout) -> bytes:
    """Allocators soon repeat their addresses."""
    if not _is_current(device):
        with on_device(device):
            return tensor_map(device, address, layout)
    (kind, rank, *others), room = _map_arguments(layout), _MapRoom()
    start = -ctypes.addressof(room) % _MAP_BYTES
    _require(
        _library().cuTensorMapEncodeTiled(ctypes.byref(room, start), kind, rank, ctypes.c_void_p(address), *others)
    )
    return room.raw[start : start + _MAP_BYTES]


class _Parameters(threading.local):
    """Each thread's memory for a launch's configuration and parameters, and the table of the parameters' addresses."""

    def __init__(self, codes: Sequence[str]) -> None:
        *starts, size = itertools.accumulate(struct.calcsize("=" + code) for code in (_CONFIGURATION, *codes))
        slots, context = (ctypes.c_uint64 * (size // 8))(), (ctypes.c_uint64 * 1)()
        table = (ctypes.c_void_p * len(codes))(*(ctypes.addressof(slots) + start for start in starts))
        self.all = slots, table, context


def launcher(code: KernelCode, binary: bytes, device: int) -> Callable[..., None]:
    binary = nvrtc.for_this_driver(code, binary)
    with on_device(device) as cu:
        function = checked(cu.cuModuleGetFunction(_module(binary, device), code.name.encode()))
        if code.shared_bytes > _USUAL_SHARED_BYTES:
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(function, limit, code.shared_bytes))
    codes = (
        ["Q"] * len(code.buffers) + [argument.code for argument in code.arguments] + [f"{_MAP_BYTES}s"] * len(code.maps)
    )
    pack_into, parameters = struct.Struct("".join(["=", _CONFIGURATION, *codes])).pack_into, _Parameters(codes)
    (width, height), shared_bytes, context = code.threads, code.shared_bytes, int(_context(device))
    attributes, count, kernel = ctypes.addressof(_EARLY_START), int(code.waits), ctypes.c_void_p(int(function))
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
