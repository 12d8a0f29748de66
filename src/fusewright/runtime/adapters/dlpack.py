"""Any other array that offers DLPack. On a GPU, work goes to the legacy default stream."""

from __future__ import annotations

import ctypes
from typing import Any

from fusewright.ir.buffer import VECTOR_BYTES, dense_strides
from fusewright.ir.dtypes import DType, as_dtype
from fusewright.ir.errors import ArgumentError
from fusewright.runtime.adapters import numpy
from fusewright.runtime.adapters.base import Adapter, Caller, Loan, alignment
from fusewright.runtime.memory import HOST, Device, Layout

_LEGACY_STREAM = 1
_DEVICES = {1: "cpu", 2: "cuda", 3: "cpu"}  # 3 is pinned host memory
_TYPES = {
    0: "int{}",
    1: "uint{}",
    2: "float{}",
    4: "bfloat{}",
    5: "complex{}",
    6: "bool",
    10: "float8_e4m3fn",
    12: "float8_e5m2",
}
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


def describe(capsule: Any) -> tuple[int, Layout]:
    """The capsule is not consumed, so the memory lives as long as it does."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        tensor, flags = _Tensor.from_address(address), _READ_ONLY  # the old protocol cannot promise more
    else:
        tensor, flags = _Versioned.from_address(address).tensor, _Versioned.from_address(address).flags
    if tensor.device_type not in _DEVICES or tensor.lanes != 1:
        raise ArgumentError("a DLPack array must hold scalars, on the CPU or an NVIDIA GPU. Convert it first.")
    dtype = as_dtype(_TYPES.get(tensor.code, f"of DLPack code {tensor.code}").format(tensor.bits))
    device = HOST if _DEVICES[tensor.device_type] == "cpu" else Device("cuda", tensor.device_id)
    shape = tuple(tensor.shape[: tensor.ndim])
    strides: Any = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    pointer = tensor.data + tensor.byte_offset
    writable = not flags & (_READ_ONLY | _COPIED)
    return pointer, Layout(dtype, shape, strides, device, alignment(pointer % VECTOR_BYTES, dtype, device), writable)


class DLPack(Adapter):
    row_major_only = True

    def __init__(self, kind: type) -> None:
        self.name = kind.__name__

    def borrow(self, array: Any) -> Loan:
        stream = _LEGACY_STREAM if _DEVICES.get(array.__dlpack_device__()[0]) == "cuda" else None
        try:
            capsule = array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            capsule = array.__dlpack__(stream=stream)
        pointer, layout = describe(capsule)
        return (self, layout), pointer, array, capsule

    def caller(self, device: Device, like: Any) -> Caller:
        if not hasattr(like, "__array_namespace__"):
            if device != HOST:
                raise ArgumentError(
                    f"{self.name} has no array API namespace to allocate results with. Pass PyTorch or CuPy arrays."
                )
            return numpy.NUMPY.caller(device, like)
        namespace, place = like.__array_namespace__(), like.device

        def empty(shape: tuple[int, ...], _: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
            if not hasattr(namespace, dtype.name):
                raise ArgumentError(f"{self.name} has no dtype {dtype} for a result. Convert it with fw.astype.")
            array = namespace.empty(shape, dtype=getattr(namespace, dtype.name), device=place)
            return array, self.borrow(array)[1]

        return lambda run, pointers, numbers, _: run(pointers, numbers, empty, _LEGACY_STREAM)


adapter = DLPack
