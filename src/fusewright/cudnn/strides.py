"""Tests on declared strides. Each leaves a guard, since an output's layout depends on the answer.

They use `Guards.holds`, which tries no proof: the algebra assumes positive symbols, and a stride may be 0.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ir import host
from fusewright.ir.buffer import dense_strides
from fusewright.ir.index import Index
from fusewright.ops.array import Array, described
from fusewright.ops.trace import guards


def listed(dim: Array | Sequence[Index]) -> list[Index]:
    """A dim, or an array's, as a message shows it."""
    return list(described(dim.extents if isinstance(dim, Array) else dim))


class Form(NamedTuple):
    dim: tuple[Index, ...]
    stride: tuple[Index, ...]

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost. If two have the same stride, one of length 1 is the inner."""
        value = guards().value
        order = sorted(range(len(self.dim)), key=lambda axis: (-abs(value(self.stride[axis])), self.dim[axis] == 1))
        for outer, inner in itertools.pairwise(order):
            sizes = host.absolute(self.stride[outer]), host.absolute(self.stride[inner])
            if not guards().holds(host.greater(*sizes)):  # these guard the order
                guards().holds(host.equal(*sizes))
        return order

    @property
    def strided_axes(self) -> list[int]:
        """`order` without the axes of length 1."""
        return [axis for axis in self.order if self.dim[axis] != 1]

    @property
    def is_writable(self) -> bool:
        """Whether the strides are positive, and no two elements share an address."""
        reach: Index = 0
        for axis in reversed(self.strided_axes):
            if not guards().holds(host.greater(self.stride[axis], reach)):
                return False
            reach = reach + self.stride[axis] * (self.dim[axis] - 1)
        return True

    @property
    def runs(self) -> list[tuple[Index, Index]]:
        """The length and stride of each axis from the innermost, after merging axes that are contiguous."""
        found: list[tuple[Index, Index]] = []
        for axis in reversed(self.strided_axes):
            if found and guards().holds(host.equal(self.stride[axis], found[-1][0] * found[-1][1])):
                found[-1] = found[-1][0] * self.dim[axis], found[-1][1]
            else:
                found.append((self.dim[axis], self.stride[axis]))
        return found


def dense(dim: Sequence[Index], order: Sequence[int] | None = None) -> Form:
    return Form(tuple(dim), dense_strides(dim, order))


def channels_last(dim: Sequence[Index]) -> Form:
    return dense(dim, [0, *range(2, len(dim)), 1] if len(dim) > 1 else None)


def ordered_like(dim: Sequence[Index], model: Form) -> Form:
    """A dense form whose axes are in the model's order. Any extra axes are the outermost."""
    extra = len(dim) - len(model.dim)
    return dense(dim, [*range(extra), *(axis + extra for axis in model.order)] if extra >= 0 else None)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
