"""A launch table whose inputs and allocations are PyTorch's tensors."""

from __future__ import annotations

import array
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from fusewright.backends.cpu import openmp
from fusewright.ir.errors import ToolchainError
from fusewright.runtime.adapters import torch as adapter
from fusewright.runtime.launch_table import LaunchTable, Memory
from fusewright.torch.metadata import device_of
from fusewright.torch.runtime.native import Library, address_of

_DOES_NOT_FIT = -1


class Failure(NamedTuple):
    """A command has failed, after this many others were completed."""

    completed: int
    status: int


class TensorTable:
    """`records` are as `input_records` gives them."""

    def __init__(
        self, table: LaunchTable, records: Iterable[Sequence[int]], place: torch.device, library: Library
    ) -> None:
        records = list(records)
        self._table, self._place, self._run = table, place, library.run_table
        self._device = device_of(place)
        self._is_current = functools.partial(self._device.backend.is_current, self._device.number)
        self._allocations = [x and (x.shape, x.strides, adapter.torch_dtype(x.dtype)) for x in table.allocations]
        self._inputs = array.array("q", itertools.chain.from_iterable(records))
        addresses = map(address_of, (table.steps, self._inputs))
        self._head = array.array("q", [*addresses, len(records), len(self._allocations), id(self._allocations)])
        self._address, self._is_on_gpu = address_of(self._head), place.type != "cpu"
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
        """The tensor in a slot, or a view of a temporary that shares its slot."""
        if memory.offset is None or memory.allocation is None:
            return slots[memory.slot]
        shape, strides, dtype = memory.allocation
        empty = torch.empty(0, dtype=adapter.torch_dtype(dtype), device=self._place)
        return empty.set_(slots[memory.slot].untyped_storage(), memory.offset // dtype.itemsize, shape, strides)
