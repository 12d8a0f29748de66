"""The primitive for convolutions whose groups are too narrow for an implicit GEMM. Only the planner makes it."""

from __future__ import annotations

from typing import NamedTuple

from fusewright.ir.nodes import TemplateOp


class FilterAxis(NamedTuple):
    """A convolution's geometry along one spatial axis."""

    taps: int
    stride: int
    dilation: int
    padding: int  # before the axis
    transposed: bool  # whether the windows lie over the convolution's output, as in its data gradient


class Fused(NamedTuple):
    """What a prologue and an epilogue keep in registers. Only the choice of a tile depends on it."""

    in_prologue: int = 0  # constants for each channel
    in_epilogue: int = 0  # constants and running totals for each channel
    arrays: int = 0  # that the epilogue loads an element of for each result

    @property
    def per_channel(self) -> int:
        return self.in_prologue + self.in_epilogue


class DirectSpec(NamedTuple):
    rows: FilterAxis
    columns: FilterAxis
    terms: int  # the channels of x in each group
    filters: int  # the channels that each group makes of them
    is_weight_gradient: bool
    channels_last: bool  # whether threads take vectors of channels, or else of columns
    uses_mma: bool = False
    tf32: bool = False
    #: For MMAs, this many of the user's groups are packed into each group here, whose weight is then block-diagonal.
    #: The zeros off the diagonal are not multiplied.
    packed: int = 1
    fused: Fused = Fused()


class DirectConv(TemplateOp, op="direct_conv"):
    """A 2-D convolution of x [N, C, H, W] with a weight [K, terms, rows' taps, columns' taps].

    For a weight gradient, the second argument is the gradient of the output [N, K, H', W']. The result is then
    [parts, rows' taps, columns' taps, terms, K], and is still to be summed over its first axis.
    """

    spec: DirectSpec
