"""CUTLASS's Python API on fusewright's compiler. `fusewright run` provides it as `cutlass` and `cutlass_cppgen`."""

import logging as _logging

from fusewright.cutlass import backend, emit, epilogue, library, op, shape, swizzle, utils
from fusewright.cutlass._tensor import Tensor
from fusewright.cutlass.backend.utils.device import device_cc
from fusewright.cutlass.library import (
    DataType,
    EpilogueScheduleType,
    KernelScheduleType,
    LayoutType,
    MathOperation,
    OpcodeClass,
    TileSchedulerType,
)
from fusewright.cutlass.op import Conv2d, Conv2dDgrad, Conv2dFprop, Conv2dWgrad, Gemm, GroupedGemm

#: The release whose interface this follows.
__version__ = "4.2.0"

__all__ = [
    "Conv2d", "Conv2dDgrad", "Conv2dFprop", "Conv2dWgrad", "DataType", "EpilogueScheduleType", "Gemm", "GroupedGemm",
    "KernelScheduleType", "LayoutType", "MathOperation", "OpcodeClass", "Tensor", "TileSchedulerType", "backend",
    "device_cc", "emit", "epilogue", "library", "op", "set_log_level", "shape", "swizzle", "utils",
]  # fmt: skip


def set_log_level(level: int) -> None:
    """Sets the level of this package's logger."""
    _logging.getLogger(__name__).setLevel(level)
