"""Host arrays of any framework, lent to the emulator as if they were on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError
from fusewright.runtime.adapters import KNOWN, adapter_for
from fusewright.runtime.adapters.base import Adapter, Caller, Results, TensorView, alignment, layout_of
from fusewright.runtime.adapters.numpy import NUMPY
from fusewright.runtime.executable import Empty, Run
from fusewright.runtime.memory import EMULATOR, HOST, Device, Layout, poison


@dataclass(frozen=True)
class Emulated:
    array: Any


def _over_poison(run: Run, pointers: Sequence[int], numbers: Sequence[Any], empty: Empty, stream: int) -> Results:
    """Runs with poisoned new arrays."""

    def poisoned(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        array, pointer = empty(shape, strides, dtype)
        poison(pointer, shape, dtype, HOST)
        return array, pointer

    return run(pointers, numbers, poisoned, stream)


@dataclass(eq=False)
class _Emulated(Adapter):
    """Wraps one framework's adapter. Each of its tensor views holds the framework's own as its last item."""

    inner: Adapter
    name: str
    row_major_only: bool = False

    def borrow(self, array: Emulated) -> TensorView:
        """The key starts with the wrapper for the array's own framework, whichever wrapper was asked."""
        inner = adapter_for(array.array)
        if inner is None:
            raise ArgumentError(f"expected an array, got {type(array.array).__name__}.")
        view = inner.borrow(array.array)
        return (_wrapper(inner), view[0], view[1] % VECTOR_BYTES), view[1], array.array, view

    def layout(self, key: tuple[Any, ...]) -> Layout:
        layout = layout_of(key[1])
        if layout.device != HOST:
            raise ArgumentError(f"the emulator takes arrays on the CPU, but one is on {layout.device}. Move it first.")
        return layout._replace(device=EMULATOR, alignment=alignment(key[2], layout.dtype, EMULATOR))

    def caller(self, device: Device, like: Any) -> Caller:
        call = self.inner.caller(HOST, like)
        return lambda run, pointers, numbers, views: call(
            functools.partial(_over_poison, run), pointers, numbers, [view[3] for view in views]
        )

    def written(self, tensor_view: TensorView) -> None:
        self.inner.written(tensor_view[3])


@functools.cache
def _wrapper(inner: Adapter) -> Adapter:
    return _Emulated(inner, inner.name, inner.row_major_only)


KNOWN[Emulated] = _Emulated(NUMPY, "emulated")
