"""Records of a problem's sizes."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.cutlass.library import ConvMode

__all__ = ["Conv2DProblemSize", "GemmCoord", "MatrixCoord"]


@dataclass(frozen=True)
class MatrixCoord:
    row: int
    column: int


@dataclass(frozen=True)
class GemmCoord:
    m: int
    n: int
    k: int

    @property
    def mk(self) -> MatrixCoord:
        return MatrixCoord(self.m, self.k)

    @property
    def kn(self) -> MatrixCoord:
        return MatrixCoord(self.k, self.n)

    @property
    def mn(self) -> MatrixCoord:
        return MatrixCoord(self.m, self.n)


class Conv2DProblemSize:
    """An input of N, H, W, C and a weight of K, R, S, C give an output of N, P, Q, K."""

    def __init__(
        self,
        n: int,
        h: int,
        w: int,
        c: int,
        k: int,
        r: int,
        s: int,
        c_: int,
        pad_h: int,
        pad_w: int,
        stride_h: int,
        stride_w: int,
        dilation_h: int,
        dilation_w: int,
        mode: ConvMode = ConvMode.CrossCorrelation,
        split_k_slices: int = 1,
        groups: int = 1,
    ) -> None:
        self.N, self.H, self.W, self.C, self.K, self.R, self.S = n, h, w, c, k, r, s
        self.pad_h, self.pad_w, self.stride_h, self.stride_w = pad_h, pad_w, stride_h, stride_w
        self.dilation_h, self.dilation_w = dilation_h, dilation_w
        self.mode, self.split_k_slices, self.groups = mode, split_k_slices, groups
        self.P = (h + 2 * pad_h - (r - 1) * dilation_h - 1) // stride_h + 1
        self.Q = (w + 2 * pad_w - (s - 1) * dilation_w - 1) // stride_w + 1
