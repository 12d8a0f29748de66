"""Any other array that offers DLPack. On a GPU, work goes to the legacy default stream."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from fusewright.backends.interface import backend
from fusewright.ir.buffer import VECTOR_BYTES, dense_strides
from fusewright.ir.dtypes import DType, as_dtype
from fusewright.ir.errors import ArgumentError
from fusewright.runtime.adapters import numpy
from fusewright.runtime.adapters.base import Adapter, Caller, Results, TensorView, alignment
from fusewright.runtime.executable import Run
from fusewright.runtime.memory import HOST, Device, Layout

#: Another major version has another layout, of which only the version may be read.
_MAJOR_VERSION = 1
_LEGACY_STREAM, _NO_STREAM = 1, -1
_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
#: The back end for each of DLPack's device types.
_DEVICES = {_CPU: "cpu", _CUDA: "cuda", _PINNED: "cpu", _MANAGED: "cuda"}
#: The dtype for each of DLPack's type codes. Some names end with the number of bits.
_TYPES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}"}
_TYPES |= {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}
_READ_ONLY, _COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _opened(capsule: Any) -> tuple[_Tensor, int]:
    """The tensor and its flags."""
    name = _capsule_name(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name == b"dltensor":
        return _Tensor.from_address(_capsule_pointer(capsule, name)), _READ_ONLY  # the old protocol cannot promise more
    if name != b"dltensor_versioned":
        raise ArgumentError(
            f"__dlpack__ gave {capsule!r}, and must give a new DLPack capsule. Convert the array first."
        )
    versioned = _Versioned.from_address(_capsule_pointer(capsule, name))
    major, minor = versioned.version
    if major != _MAJOR_VERSION:
        raise ArgumentError(
            f"an array came in DLPack {major}.{minor}, and fusewright reads only major version {_MAJOR_VERSION}. "
            "Convert it to a NumPy, PyTorch, CuPy or JAX array first."
        )
    return versioned.tensor, versioned.flags


def describe(capsule: Any) -> tuple[int, Layout]:
    """The address and layout of a capsule's tensor. The capsule is not consumed, and keeps the memory alive."""
    tensor, flags = _opened(capsule)
    if tensor.device_type not in _DEVICES or tensor.lanes != 1:
        raise ArgumentError("a DLPack array must hold scalars, on the CPU or an NVIDIA GPU. Convert it first.")
    dtype = as_dtype(_TYPES.get(tensor.code, f"of DLPack code {tensor.code}").format(tensor.bits))
    if tensor.bits != 8 * dtype.itemsize:
        raise ArgumentError(f"a DLPack array has {dtype} in {tensor.bits} bits, not whole bytes. Convert it first.")
    # DLPack numbers all managed memory 0, so the driver is asked which GPU it was allocated for.
    kind = _DEVICES[tensor.device_type]
    number = (tensor.device_type == _MANAGED and backend(kind).device_of(tensor.data)) or tensor.device_id
    device = HOST if kind == "cpu" else Device(kind, number)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides: Any = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    pointer = tensor.data + tensor.byte_offset
    writable = not flags & (_READ_ONLY | _COPIED)
    return pointer, Layout(dtype, shape, strides, device, alignment(pointer % VECTOR_BYTES, dtype, device), writable)


class Pending:
    """An array that our kernels on `stream` use. Whichever stream a library imports it on is made to wait for them."""

    def __init__(self, array: Any, device: Device, stream: int) -> None:
        self._array, self._gpu, self._stream = array, device.gpu, stream
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream: int | None = None, **options: Any) -> Any:
        waiting = _LEGACY_STREAM if stream is None else stream
        if self._gpu and waiting not in (self._stream, _NO_STREAM):
            self._gpu.wait_for(self._stream, waiting)
        return self._array.__dlpack__(stream=stream, **options)


class DLPack(Adapter):
    row_major_only = True

    def __init__(self, kind: type) -> None:
        self.name = kind.__name__

    def _exported(self, array: Any) -> Any:
        stream = None if _DEVICES.get(array.__dlpack_device__()[0], "cpu") == "cpu" else _LEGACY_STREAM
        try:
            try:
                return array.__dlpack__(stream=stream, max_version=(_MAJOR_VERSION, 0))
            except TypeError:
                return array.__dlpack__(stream=stream)
        except BufferError as error:
            raise ArgumentError(
                f"{self.name} cannot lend this array through DLPack ({error}). Copy it first."
            ) from error

    def borrow(self, array: Any) -> TensorView:
        capsule = self._exported(array)
        pointer, layout = describe(capsule)
        return (self, layout), pointer, array, capsule

    def _address_of_result(self, array: Any, wanted: Layout) -> int:
        """The address of a new result. Kernels need it to be dense, aligned, and exported without a copy."""
        capsule = self._exported(array)
        pointer, found = describe(capsule)
        is_alike = (found.dtype, found.device, found.walk) == (wanted.dtype, wanted.device, wanted.walk)
        is_aligned = wanted.device == HOST or found.alignment == VECTOR_BYTES
        if 0 not in wanted.shape and (_opened(capsule)[1] & _COPIED or not is_alike or not is_aligned):
            raise ArgumentError(
                f"{self.name} cannot hold results: its empty() must give a row-major, aligned {wanted.dtype} array "
                f"on {wanted.device}, which DLPack lends with no copy. Pass NumPy, PyTorch, CuPy or JAX arrays."
            )
        return pointer

    def caller(self, device: Device, like: Any) -> Caller:
        if not hasattr(like, "__array_namespace__"):
            if device != HOST:
                raise ArgumentError(
                    f"{self.name} has no array API namespace to allocate results with. Pass PyTorch or CuPy arrays."
                )
            return numpy.NUMPY.caller(device, like)
        namespace, place = like.__array_namespace__(), like.device
        token = None if device == HOST else namespace.empty((1,), dtype=like.dtype, device=place)

        def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
            if not hasattr(namespace, dtype.name):
                raise ArgumentError(f"{self.name} has no dtype {dtype} for a result. Convert it with fw.astype.")
            array = namespace.empty(shape, dtype=getattr(namespace, dtype.name), device=place)
            return array, self._address_of_result(array, Layout(dtype, shape, strides, device, VECTOR_BYTES))

        def call(run: Run, pointers: Sequence[int], numbers: Sequence[Any], _: Sequence[TensorView]) -> Results:
            results = run(pointers, numbers, empty, _LEGACY_STREAM)
            if token is not None:
                # A non-blocking stream does not wait for the legacy one, and only from_dlpack reveals a library's.
                namespace.from_dlpack(Pending(token, device, _LEGACY_STREAM))
            return results

        return call


adapter = DLPack
