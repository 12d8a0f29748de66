"""The geometry of a strip: a run of outputs along one axis, and the inputs that they need, halo included.

A strip moves in steps. In a convolution, each step makes one output and advances by the stride. In a transposed one,
each step advances by one input and makes an output for each phase of the stride, from the taps of that phase alone.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from fusewright.ir import index as ix
from fusewright.ir.direct_conv import FilterAxis
from fusewright.ir.index import Index


class Phase(NamedTuple):
    """The taps of one output. The i-th of them multiplies the input in the i-th of the slots."""

    taps: range
    slots: range


def nth(run: range, i: Index) -> Index:
    return run.start + i * run.step


class Strip(NamedTuple):
    """The strip's inputs lie in numbered slots, which leave out the gaps of a dilation where that is possible."""

    axis: FilterAxis
    steps: int
    spacing: int  # the distance between its steps; strips that are spaced by the dilation interleave
    first: int  # the position of slot 0, relative to the first step
    run: int  # the slots for each tap, if the taps share none, and otherwise 0
    width: int  # the slots that one aligned vector can fill
    slots: int
    phases: tuple[Phase, ...]

    @property
    def period(self) -> int:
        """The outputs of one step."""
        return len(self.phases)

    @property
    def advance(self) -> int:
        """The slots that one step moves on by."""
        return 1 if self.axis.transposed else self.axis.stride

    @property
    def outputs(self) -> int:
        return self.steps * self.period

    def covering(self, length: Index) -> Index:
        """The number of strips that cover this many outputs."""
        return ix.ceil_div(length, self.outputs * self.spacing) * self.spacing

    def origin(self, number: Index) -> Index:
        """The first step of a strip."""
        return number // self.spacing * self.steps * self.spacing + number % self.spacing

    def input(self, origin: Index, slot: Index) -> Index:
        """The position along the axis of a slot's input. It may lie in the padding."""
        offset = slot // self.run * self.axis.dilation + slot % self.run if self.run else slot * self.spacing
        return origin * self.advance + self.first + offset

    def output(self, origin: Index, number: Index) -> Index:
        return origin * self.period + number * self.spacing


def _offsets(axis: FilterAxis) -> list[dict[int, int]]:
    """For each phase, the position of each tap's input relative to the step."""
    taps, stride, dilation, padding, transposed = axis
    if not transposed:
        return [{tap: tap * dilation - padding for tap in range(taps)}]
    distances = [{tap: phase + padding - tap * dilation for tap in range(taps)} for phase in range(stride)]
    return [{tap: x // stride for tap, x in found.items() if x % stride == 0} for found in distances]


def _progression(numbers: list[int]) -> range:
    step = numbers[1] - numbers[0] if len(numbers) > 1 else 1
    return range(numbers[0], numbers[-1] + step, step) if numbers else range(0)


@functools.lru_cache(maxsize=1024)
def strip_of(axis: FilterAxis, steps: int, width: int = 1, is_contiguous: bool = False, slides: bool = False) -> Strip:
    """A contiguous strip's outputs are adjacent. It starts at a multiple of `width`, which divides its advance.

    If a strip slides, the next step finds each input `advance` slots earlier, so its slots are evenly spaced.
    """
    offsets, dilation = _offsets(axis), axis.dilation
    low = min(offset for found in offsets for offset in found.values())
    reach = (steps - 1) * (1 if axis.transposed else axis.stride) + 1
    spacing = dilation if axis.stride == 1 and not is_contiguous else 1
    run = reach if len(offsets) == spacing == 1 and dilation > reach and not slides else 0
    if run:
        width = math.gcd(width, run, low, dilation)
    first = low - low % width

    def slot(offset: int) -> int:
        return (offset - first) // dilation * run if run else (offset - first) // spacing

    phases = tuple(Phase(_progression([*found]), _progression([*map(slot, found.values())])) for found in offsets)
    slots = max(last for phase in phases for last in phase.slots) + reach
    return Strip(axis, steps, spacing, first, run, width, ix.rounded_up(slots, width), phases)
