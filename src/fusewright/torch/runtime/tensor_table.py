"""A launch table whose inputs and allocations are PyTorch's tensors. tensor_table.cpp has the loop that runs it."""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusewright.backends.cpu import compiler, openmp
from fusewright.ir.errors import ToolchainError
from fusewright.runtime import building, launch_table
from fusewright.runtime.adapters import torch as adapter
from fusewright.runtime.launch_table import LaunchTable, Memory
from fusewright.system import forks
from fusewright.torch.metadata import device_of
from fusewright.torch.report import first_line, log
from fusewright.torch.runtime import matching

_PYTHON_API = (
    *("PyList_GetItem", "PyList_SetItem", "PyObject_CallObject", "Py_IncRef", "PyErr_CheckSignals"),
    *("PyEval_SaveThread", "PyEval_RestoreThread"),
)
_DOES_NOT_FIT = -1


def _address(words: array.array[int]) -> int:
    return words.buffer_info()[0]


class Loop(NamedTuple):
    run: Callable[[int, list[Any], Any, int], int]
    api: array.array[int]


def _built() -> Loop | None:
    if not matching.has_tensor_handles() or compiler.compiler() is None:
        return None
    try:
        source = launch_table.SOURCE.read_text() + Path(__file__).with_suffix(".cpp").read_text()
        library = compiler.library(compiler.compile_library(source, "-O1"))
        functions = [ctypes.pythonapi[name] for name in _PYTHON_API]
        functions.append(ctypes.CDLL(torch._C.__file__).aoti_torch_get_data_ptr)
    except (AttributeError, OSError, ToolchainError) as error:
        log.info("kernels are launched from Python, since the loop in C++ cannot be built: %s", first_line(error))
        return None
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions]
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
    return Loop(prototype(("run", library)), array.array("q", [*addresses, id(None), matching.HEADER_BYTES]))


@functools.cache
def loop() -> Future[Loop | None]:
    """Starts to build the loop in the background. The result is None without a C++ compiler."""
    return building.in_background(_built)


forks.in_child(loop.cache_clear)


class Failure(NamedTuple):
    """A command has failed, after this many others were completed."""

    completed: int
    status: int


class TensorTable:
    """`records` are as `input_records` gives them."""

    def __init__(self, table: LaunchTable, records: Iterable[Sequence[int]], place: torch.device, loop: Loop) -> None:
        records = list(records)
        self._table, self._place, self._run = table, place, loop.run
        self._device = device_of(place)
        self._is_current = functools.partial(self._device.backend.is_current, self._device.number)
        self._allocations = [x and (x.shape, x.strides, adapter.torch_dtype(x.dtype)) for x in table.allocations]
        self._inputs = array.array("q", itertools.chain.from_iterable(records))
        addresses = map(_address, (loop.api, table.steps, self._inputs))
        self._head = array.array("q", [*addresses, len(records), len(self._allocations), id(self._allocations)])
        self._address, self._is_on_gpu = _address(self._head), place.type != "cpu"
        self._empty_slots = [None] * len(self._allocations)

    def run(self, slots: list[Any]) -> bool | Failure:
        """Extends the list of inputs with the other slots. False, with nothing done, if the inputs do not fit."""
        if not self._is_current():
            with self._device.backend.made_current(self._device.number):
                return self.run(slots)
        count = len(slots)
        slots += self._empty_slots[count:]
        stream = adapter.current_stream(self._device.number) if self._is_on_gpu else openmp.this_thread.may_start_team
        outcome = self._run(self._address, slots, adapter.allocator(self._place), stream)
        if outcome == len(self._table.commands):
            return True
        if outcome == _DOES_NOT_FIT:
            del slots[count:]
            return False
        status, completed = divmod(outcome, 1 << 32)
        return Failure(completed, status)

    def raise_error(self, failure: Failure) -> None:
        fail = self._table.commands[failure.completed].fail
        if fail and failure.status:
            fail(failure.status)
        raise ToolchainError("PyTorch has allocated a tensor whose address cannot be read.")

    def tensor(self, memory: Memory, slots: Sequence[Any]) -> Any:
        """The tensor in a slot, or a view of a temporary in the arena."""
        if memory.offset is None or memory.allocation is None:
            return slots[memory.slot]
        shape, strides, dtype = memory.allocation
        empty = torch.empty(0, dtype=adapter.torch_dtype(dtype), device=self._place)
        return empty.set_(slots[memory.slot].untyped_storage(), memory.offset // dtype.itemsize, shape, strides)
