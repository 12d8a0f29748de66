"""Reasoning about declared strides. Each conclusion leaves a guard, since an output's layout follows from it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusewright.ir.buffer import dense_strides
from fusewright.ir.index import Index
from fusewright.ops.trace import guards


def holds(condition: str) -> bool:
    """Strides may be 0 or negative, so the algebra's proofs about lengths do not apply to them."""
    return guards().decide(condition, bool(eval(condition, {}, guards().typical)))


class Form(NamedTuple):
    dim: tuple[Index, ...]
    stride: tuple[Index, ...]

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost. Of two with one stride, that of one element is inside."""
        value = guards().value
        order = sorted(range(len(self.dim)), key=lambda axis: (-abs(value(self.stride[axis])), self.dim[axis] == 1))
        for outer, inner in itertools.pairwise(order):
            holds(f"abs({self.stride[outer]}) > abs({self.stride[inner]})") or holds(
                f"abs({self.stride[outer]}) == abs({self.stride[inner]})"
            )
        return order

    @property
    def walked(self) -> list[int]:
        """The order of the axes that have several elements."""
        return [axis for axis in self.order if self.dim[axis] != 1]

    @property
    def is_writable(self) -> bool:
        """Whether the strides are positive, and give each element a place of its own."""
        reach: Index = 0
        for axis in reversed(self.walked):
            if not holds(f"{self.stride[axis]} > {reach}"):
                return False
            reach = reach + self.stride[axis] * (self.dim[axis] - 1)
        return True

    @property
    def runs(self) -> list[tuple[Index, Index]]:
        """The length and stride of each axis from the innermost, with those that follow on joined."""
        found: list[tuple[Index, Index]] = []
        for axis in reversed(self.walked):
            if found and holds(f"{self.stride[axis]} == {found[-1][0] * found[-1][1]}"):
                found[-1] = found[-1][0] * self.dim[axis], found[-1][1]
            else:
                found.append((self.dim[axis], self.stride[axis]))
        return found


def dense(dim: Sequence[Index], order: Sequence[int] | None = None) -> Form:
    return Form(tuple(dim), dense_strides(dim, order))


def channels_last(dim: Sequence[Index]) -> Form:
    return dense(dim, [0, *range(2, len(dim)), 1] if len(dim) > 1 else None)


def ordered_like(dim: Sequence[Index], model: Form) -> Form:
    """Dense, with any further axes in front."""
    extra = len(dim) - len(model.dim)
    return dense(dim, [*range(extra), *(axis + extra for axis in model.order)] if extra >= 0 else None)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
