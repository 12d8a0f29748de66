"""The plans."""

from fusewright.cutlass.op.conv import Conv2d, Conv2dDgrad, Conv2dFprop, Conv2dWgrad
from fusewright.cutlass.op.gemm import Gemm, GroupedGemm

__all__ = ["Conv2d", "Conv2dDgrad", "Conv2dFprop", "Conv2dWgrad", "Gemm", "GroupedGemm"]
