"""An array library that fusewright knows only through DLPack and the array API."""

import ctypes

import numpy as np

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
#: Of DLManagedTensorVersioned in dlpack.h: each field's offset and type.
FIELDS = {
    "major": (0, ctypes.c_uint32),
    "minor": (4, ctypes.c_uint32),
    "flags": (24, ctypes.c_uint64),
    "device_type": (40, ctypes.c_int32),
    "bits": (53, ctypes.c_uint8),
}


class Library:
    """Wraps the arrays of `xp`. Their capsules get other `fields`, and `allocate` stands for `empty`."""

    def __init__(self, xp=np, allocate=None, **fields):
        self.xp, self.allocate, self.fields = xp, allocate or xp.empty, fields
        self.float32, self.int64 = xp.float32, xp.int64

    def empty(self, shape, dtype, device):
        return Array(self.allocate(shape, dtype), self)

    def from_dlpack(self, array):
        return Array(self.xp.from_dlpack(array), self)


class Array:
    def __init__(self, inner, library):
        self.inner, self.library, self.dtype, self.device = inner, library, inner.dtype, None

    def __array_namespace__(self):
        return self.library

    def __dlpack_device__(self):
        kind, number = self.inner.__dlpack_device__()
        return self.library.fields.get("device_type", kind), number

    def __dlpack__(self, stream=None, **options):
        capsule = self.inner.__dlpack__(stream=None if self.library.xp is np else stream, **options)
        for name, value in self.library.fields.items():
            offset, kind = FIELDS[name]
            kind.from_address(_capsule_pointer(capsule, b"dltensor_versioned") + offset).value = value
        return capsule
