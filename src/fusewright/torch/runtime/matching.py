"""Tests of whether a call's tensors are like an earlier call's. They keep none of the earlier tensors alive.

A GPU is idle while a model's hundreds of weights are compared. So that is one loop in C++, if there is a compiler.
"""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch

from fusewright.backends.cpu import compiler
from fusewright.ir.errors import ToolchainError

#: Takes a call's list of inputs.
Matcher: TypeAlias = Callable[[list[Any]], bool]
#: For fewer tensors, the loop in C++ saves too little to be worth building.
_FEWEST_FOR_CPP = 16
_GETTERS = ("data_ptr", "dtype", "dim", "sizes", "strides")
#: A tensor's handle for PyTorch's stable C ABI follows this header of its Python object.
HEADER_BYTES = object.__basicsize__
_POINTER = ctypes.c_void_p


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """As `operator.itemgetter`, but it gives a sequence for any number of positions."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda values: [values[at] for at in positions]


def same_layouts(tensors: Sequence[Any]) -> Callable[..., bool]:
    """A test of whether its arguments have these tensors' types, devices, dtypes, sizes and strides."""
    if len(set(map(id, tensors))) < len(tensors):  # as subclasses that share a table; TensorGuards rejects a repeat
        checks = [same_layouts([x]) for x in tensors]
        return lambda *others: all(map(operator.call, checks, others))
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


class _Loop:
    """The loop in matching.cpp."""

    def __init__(self) -> None:
        self._torch = ctypes.CDLL(torch._C.__file__)
        functions = [ctypes.pythonapi.PyList_GetItem, *(self._torch[f"aoti_torch_get_{name}"] for name in _GETTERS)]
        self._api = (_POINTER * (len(functions) + 1))(*(ctypes.cast(x, _POINTER) for x in functions), HEADER_BYTES)
        library = compiler.library(compiler.compile_library(Path(__file__).with_suffix(".cpp").read_text()))
        prototype = ctypes.PYFUNCTYPE(ctypes.c_bool, _POINTER, _POINTER, _POINTER, ctypes.py_object)  # keeps the GIL
        self._match = prototype(("match", library))

    def _record(self, position: int, x: Any) -> list[int]:
        dtype = ctypes.c_int()
        self._torch.aoti_torch_get_dtype(_POINTER(id(x) + HEADER_BYTES), ctypes.byref(dtype))
        return [position, id(type(x)), x.data_ptr(), dtype.value, x.ndim, *x.shape, *x.stride()]

    def matcher(self, args: Sequence[Any], positions: Sequence[int]) -> Matcher:
        words = [word for at in positions for word in self._record(at, args[at])]
        records = (ctypes.c_int64 * len(words))(*words)
        vars(records)["types"] = {type(args[at]) for at in positions}  # so that no other type takes their ids
        return functools.partial(self._match, self._api, records, ctypes.addressof(records) + ctypes.sizeof(records))


def has_tensor_handles() -> bool:
    """Whether PyTorch is built so that C++ finds a tensor's handle at `HEADER_BYTES`."""
    x = torch.empty(0, device="cpu")
    return ctypes.sizeof(_POINTER) == 8 and _POINTER.from_address(id(x) + HEADER_BYTES).value == x._cdata


@functools.cache
def _loop() -> _Loop | None:
    """None without a compiler, or if PyTorch is not built as matching.cpp expects."""
    if not has_tensor_handles():
        return None
    try:
        return _Loop()
    except (AttributeError, OSError, ToolchainError):
        return None


def same_memory(args: Sequence[Any], positions: Sequence[int]) -> Matcher:
    """A test of whether the tensors at these positions have the types, addresses and layouts that they have now."""
    if len(positions) >= _FEWEST_FOR_CPP and (loop := _loop()):
        return loop.matcher(args, positions)
    pick, address = picker(positions), torch.Tensor.data_ptr
    fits, addresses = same_layouts(pick(args)), list(map(address, pick(args)))

    def match(others: list[Any]) -> bool:
        tensors = pick(others)
        return fits(*tensors) and list(map(address, tensors)) == addresses

    return match
