"""Memory as a kernel sees it. Values have shapes; only buffers have strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fusewright.ir import index as ix
from fusewright.ir.dtypes import DType
from fusewright.ir.index import Index
from fusewright.ir.scalars import Read

#: The widest access that any target makes, and the alignment of the buffers that plans allocate.
VECTOR_BYTES = 16
#: "cluster" is shared memory that other blocks read too.
Space = Literal["global", "shared", "cluster", "local"]


@dataclass(frozen=True)
class Buffer:
    """Strides count elements; `alignment` is what is known of the first element's address, in bytes."""

    name: str
    dtype: DType
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    alignment: int = VECTOR_BYTES
    space: Space = "global"
    spare: Index = 0  # elements in the gaps of a buffer that a plan allocates

    @property
    def size(self) -> Index:
        return ix.product(self.shape)

    @property
    def static_bytes(self) -> int:
        """What an on-chip buffer takes. In shared memory the next one starts aligned, and registers are words."""
        grain = 4 if self.space == "local" else VECTOR_BYTES
        return -(-ix.evaluate(self.size, {}) * self.dtype.itemsize // grain) * grain

    def as_dtype(self, dtype: DType) -> Buffer:
        """The same memory, as elements of another dtype of the same size."""
        return replace(self, dtype=dtype)

    def address(self, index: Sequence[Index]) -> Index:
        return ix.dot(index, self.strides)

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Read[Buffer]:
        """An element inside a kernel, by an index for each axis or by one flat address."""
        return Read((), (), self.dtype, self, (self.address(index) if isinstance(index, tuple) else index,), ())

    __iter__ = None  # or Python would iterate by indexing, without end


def dense_strides(shape: Sequence[Index], order: Sequence[int] | None = None) -> tuple[Index, ...]:
    """Strides without gaps; `order` lists the axes from outermost to innermost."""
    strides: list[Index] = [1] * len(shape)
    step: Index = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step = step * (shape[axis] or 1)
    return tuple(strides)
