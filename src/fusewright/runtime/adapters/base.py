"""The interface of an adapter, which connects one framework's arrays to plans."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fusewright.ir.buffer import VECTOR_BYTES
from fusewright.ir.dtypes import DType
from fusewright.ir.errors import ArgumentError
from fusewright.runtime.executable import Run
from fusewright.runtime.memory import HOST, Device, Layout

#: (key, address, the array, what must stay alive while the address is used). The key starts with the
#: adapter, and arrays with equal keys have equal layouts. Plain tuples keep a warm call quick.
TensorView: TypeAlias = tuple[tuple[Any, ...], int, Any, Any]
#: What a `Run` returns.
Results: TypeAlias = tuple[Any, ...] | None
#: Calls a plan with a framework's allocator and current stream: (run, addresses, numbers, tensor_views).
Caller: TypeAlias = Callable[[Run, Sequence[int], Sequence[Any], Sequence[TensorView]], Results]
#: Returns the arrays' addresses if they have the layouts that it was made for, and otherwise None.
Recogniser: TypeAlias = Callable[[Sequence[Any]], "tuple[int, ...] | None"]


def recognise_none(_: Sequence[Any]) -> None:
    return None


class Adapter(abc.ABC):
    name: str
    row_major_only = False  # whether new arrays can have no other layout
    has_stream = True  # whether GPU arrays may have work queued on a stream that other frameworks do not know

    @abc.abstractmethod
    def borrow(self, array: Any) -> TensorView:
        """The array's tensor view. This runs on every call, so it must be quick."""

    def recogniser(self, arrays: Sequence[Any], any_size: bool = False) -> Recogniser:
        """A test that other arrays have the same keys as these, quicker than `borrow`, if the framework has one.

        With `any_size`, their lengths and strides may differ.
        """
        return recognise_none

    def layout(self, key: tuple[Any, ...]) -> Layout:
        """The layout for a key; by default its second item. It runs once for each key, and refuses unusable arrays."""
        layout: Layout = key[1]
        return layout

    def in_bytes(self, key: tuple[Any, ...]) -> Layout:
        """The layout of an array whose dtype we lack, as if each element were a byte. By default it is refused."""
        return self.layout(key)

    @abc.abstractmethod
    def caller(self, device: Device, like: Any) -> Caller:
        """A `Caller` for the device, which allocates results of the same kind as `like`."""

    def written(self, tensor_view: TensorView) -> None:  # noqa: B027 (most frameworks need not be told)
        """Tells the framework that a kernel has written into the array."""


def layout_of(key: tuple[Any, ...]) -> Layout:
    adapter: Adapter = key[0]
    return adapter.layout(key)


def alignment(address: int, dtype: DType, device: Device) -> int:
    """The alignment that a plan may assume of an address. CPU kernels need no more than the element size."""
    if address % dtype.itemsize:
        raise ArgumentError(
            f"an array of {dtype} does not start on a multiple of {dtype.itemsize} bytes. Copy it first."
        )
    return dtype.itemsize if device == HOST else math.gcd(address, VECTOR_BYTES)
