"""Builds and loads native.cpp, whose loops over a call's tensors are too slow in Python. A GPU is idle during them."""

import array
import ctypes
import functools
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from fusewright.backends.cpu import compiler
from fusewright.ir.errors import ToolchainError
from fusewright.runtime import building, launch_table
from fusewright.system import forks
from fusewright.torch.report import first_line, log

#: In the order of native.cpp's `Api`.
_PYTHON_API = (
    *("PyList_GetItem", "PyList_SetItem", "PyObject_CallObject", "Py_IncRef", "PyType_IsSubtype"),
    *("PyErr_CheckSignals", "PyEval_SaveThread", "PyEval_RestoreThread"),
)
_GETTERS = ("data_ptr", "dtype", "dim", "sizes", "strides")
_HEADER_BYTES = object.__basicsize__
_POINTER, _OBJECT = ctypes.c_void_p, ctypes.py_object


def address_of(words: Any) -> int:
    """Of an `array.array`, which must outlive the address's uses."""
    return int(words.buffer_info()[0])


class Library:
    """Its functions are called with the GIL."""

    def __init__(self) -> None:
        self._torch = ctypes.CDLL(torch._C.__file__)
        functions = [ctypes.pythonapi[name] for name in _PYTHON_API]
        functions += (self._torch[f"aoti_torch_get_{name}"] for name in _GETTERS)
        api = array.array("q", [ctypes.cast(function, _POINTER).value or 0 for function in functions])
        api.extend([id(None), id(torch.Tensor), _HEADER_BYTES])
        source = launch_table.SOURCE.read_text() + Path(__file__).with_suffix(".cpp").read_text()
        library = compiler.library(compiler.compile_library(source, "-O1"))
        library.take_api(_POINTER(address_of(api)))
        test = ctypes.PYFUNCTYPE(ctypes.c_bool, _POINTER, _POINTER, _OBJECT)
        self.same_memory, self.same_overlap = test(("same_memory", library)), test(("same_overlap", library))
        self.run_table = ctypes.PYFUNCTYPE(ctypes.c_int64, _POINTER, _OBJECT, _OBJECT, _POINTER)(("run_table", library))

    def dtype_code(self, x: Any) -> int:
        code = ctypes.c_int()
        self._torch.aoti_torch_get_dtype(_POINTER(id(x) + _HEADER_BYTES), ctypes.byref(code))
        return code.value


def _built() -> Library | None:
    x = torch.empty(0, device="cpu")
    if ctypes.sizeof(_POINTER) != 8 or _POINTER.from_address(id(x) + _HEADER_BYTES).value != x._cdata:
        return None
    try:
        return Library()
    except (AttributeError, OSError, ToolchainError) as error:
        log.info("kernels are launched from Python, since the loop in C++ cannot be built: %s", first_line(error))
        return None


@functools.cache
def begin() -> Future[Library | None]:
    """Starts to build the library in the background."""
    return building.in_background(_built)


forks.in_child(begin.cache_clear)


def library() -> Library | None:
    """None without a C++ compiler, or if PyTorch is not built as native.cpp expects."""
    return begin().result()
